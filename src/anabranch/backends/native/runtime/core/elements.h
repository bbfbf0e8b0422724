/* What all generated code includes: PyTorch's arithmetic on single elements, where a C operator is not enough.
 * Integers are computed in 64 bits.
 * Division by zero has been ruled out before, and gives 0 here so that no stray lane can trap. */
#ifndef AB_ELEMENTS_H
#define AB_ELEMENTS_H

#include "core.h"

/* Loops and calls burn fuel, in rough proportion to their work. */
#define AB_STOPPED(work) (AB_RARE((cx->fuel -= (work)) < 0) && ab_refuel(cx))
#define AB_TOO_DEEP() AB_RARE(++cx->depth > cx->run->max_depth || (char *)__builtin_frame_address(0) < cx->stack_floor)

#define S_INLINE static inline __attribute__((unused))

/* The usual cases of the functions of core.h, without a call. Loops and called functions use these. */
S_INLINE void *hot_new(ab_context *cx, ab_block **slot, i64 bytes) {
    ab_heap *heap = cx->heap;
    int size = __builtin_constant_p(bytes) ? ab_class_of(bytes) : AB_SMALL_CLASSES;
    ab_block *block = size < AB_SMALL_CLASSES ? heap->free[size] : NULL;
    if (!block) return ab_new(cx, slot, bytes);
    heap->free[size] = block->next, heap->spare -= block->capacity, heap->live++;
    block->owners = 1, block->owning = 0;
    return (*slot = block)->words;
}

S_INLINE ab_block *hot_retain(ab_context *cx, ab_block *block) {
    return cx->is_private ? block->owners++, block : ab_retain(block);
}
#define HOT_SHARE(slot) (slot ? hot_retain(cx, slot) : 0)

S_INLINE void hot_release(ab_context *cx, ab_block *block) {
    ab_heap *heap = cx->heap;
    int size = block->size_class;
    if (cx->is_private && block->owners > 1) return (void)block->owners--;
    if (AB_EXACT || !ab_alone(block) || block->owning || size >= AB_SMALL_CLASSES || heap->spare >= AB_THREAD_SPARE)
        return ab_release(heap, block);
    block->next = heap->free[size], heap->free[size] = block, heap->spare += block->capacity, heap->live--;
}
#define HOT_DROP(slot) (slot ? hot_release(cx, slot), slot = 0 : 0)

S_INLINE void *hot_writable(ab_context *cx, ab_block **slot, void *data, i64 bytes) {
    return *slot && ab_alone(*slot) ? data : ab_writable(cx, slot, data, bytes);
}

S_INLINE ab_word *hot_list_insert(ab_context *cx, ab_block **slot, i64 position) {
    ab_block *list = *slot;
    if (position != list->length || !ab_alone(list) || (position + 1) * list->width * 8 > list->capacity)
        return ab_list_insert(cx, slot, position);
    return list->words + list->length++ * list->width;
}

S_INLINE ab_word *hot_list_replace(ab_context *cx, ab_block **slot, i64 position) {
    ab_block *list = *slot;
    if (!ab_alone(list)) return ab_list_replace(cx, slot, position);
    ab_word *item = list->words + position * list->width;
    if (list->owning) HOT_DROP(item->p);
    return item;
}

S_INLINE void hot_list_vacate(ab_context *cx, ab_block *list, i64 position) {
    if (ab_alone(list)) HOT_DROP(list->words[position * list->width].p);
}

S_INLINE int hot_list_delete(ab_context *cx, ab_block **slot, i64 position) {
    if (position + 1 != (*slot)->length || !ab_alone(*slot)) return ab_list_delete(cx, slot, position);
    return hot_list_replace(cx, slot, position), (*slot)->length--, 0;
}

S_INLINE i64 s_fmod(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }

S_INLINE i64 s_mod(i64 a, i64 b) {
    i64 rest = s_fmod(a, b);
    return rest && (rest ^ b) < 0 ? rest + b : rest;
}

S_INLINE i64 s_floordiv(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b && (a ^ b) < 0); }

S_INLINE i64 s_pow(i64 a, i64 b) {
    if (b < 0) return a == 1 ? 1 : a != -1 ? 0 : b & 1 ? -1 : 1;
    i64 result = 1;
    for (; b; b >>= 1, a *= a) result *= b & 1 ? a : 1;
    return result;
}

S_INLINE i64 s_shl(i64 a, i64 b) { return (uint64_t)b > 63 ? 0 : (i64)((uint64_t)a << b); }
S_INLINE i64 s_shr(i64 a, i64 b) { return a >> ((uint64_t)b > 63 ? 63 : b); }

/* An extreme that passes NaN on. GCC would branch on which operand wins, which no processor can guess. */
#ifdef __AVX__
#define S_PICK(T, instruction, op) ({ T won; __asm__(instruction " %2, %1, %0" : "=x"(won) : "x"(a), "x"(b)); won; })
#else
#define S_PICK(T, instruction, op) (a op b ? a : b)
#endif
#define S_EXTREME(T, name, ...)                                                                                      \
    S_INLINE T s_pick_##name##_##T(T a, T b) { return S_PICK(T, __VA_ARGS__); } /* `b` if either is NaN. */           \
    S_INLINE T s_##name##_##T(T a, T b) { return AB_RARE(a != a) ? a : s_pick_##name##_##T(a, b); }                   \
    S_INLINE T s_##name##3_##T(T a, T b, T c) {                                                                       \
        return AB_RARE(__builtin_isunordered(a, b)) ? a + b : s_pick_##name##_##T(s_pick_##name##_##T(a, b), c);      \
    }
S_EXTREME(f32, max, "vmaxss", >) S_EXTREME(f32, min, "vminss", <)
S_EXTREME(f64, max, "vmaxsd", >) S_EXTREME(f64, min, "vminsd", <)

#define S_FLOAT(T, f)                                                                                                \
    S_INLINE T s_mod_##T(T a, T b) {                                                                                 \
        T rest = __builtin_fmod##f(a, b);                                                                            \
        return rest != 0 && (b < 0) != (rest < 0) ? rest + b : rest;                                                 \
    }                                                                                                                \
    S_INLINE T s_floordiv_##T(T a, T b) {                                                                            \
        if (b == 0) return a / b;                                                                                    \
        T rest = __builtin_fmod##f(a, b), whole = (a - rest) / b - (rest != 0 && (b < 0) != (rest < 0));             \
        T low = __builtin_floor##f(whole);                                                                           \
        return whole == 0 ? __builtin_copysign##f(0, a / b) : whole - low > (T)0.5 ? low + 1 : low;                  \
    }
S_FLOAT(f32, f)
S_FLOAT(f64, )

S_INLINE f32 s_gelu_slope_f32(f32 x) {
    return 0.5f * (1 + __builtin_erff(x * 0.70710678f)) + 0.39894228f * x * __builtin_expf(-0.5f * x * x);
}

#endif
