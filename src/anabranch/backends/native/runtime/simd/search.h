/* The steps of a search for an extreme and its place, in each lane of a vector.
 *
 * `v_search` lets a NaN win, and closes its lane to all that follows. `v_speculate` overlooks NaN, which saves a
 * comparison in every other step: it only tells a watch, and if that was alarmed the search must be made again.
 */
#ifndef AB_SEARCH_H
#define AB_SEARCH_H

#include "wide.h"

#if V_LANES == 16
typedef uint16_t v_open;
#define V_ALL_OPEN 0xffff
AB_INLINE v_open v_still_open(v_open open, v_f32 a, v_f32 b) { return __builtin_ia32_cmpps512_mask(a, b, 7, open, 4); }
AB_INLINE v_b8 v_closed(v_open open) { return ~__builtin_ia32_cvtmask2d512(open); }
AB_INLINE int v_any_closed(v_open open) { return open != V_ALL_OPEN; }
/* A register whose lower half is named with %t. Clang prints the name of another register for those past 15. */
#ifdef __clang__
#define V_HALVED "x"
#else
#define V_HALVED "v"
#endif
#define V_IMPROVE(name, better, loses, wins)                                                                         \
    AB_INLINE void v_improve_##name(v_f32 *best, v_i32 *place, v_open open, v_f32 x, i32 at) {                       \
        uint16_t won = __builtin_ia32_cmpps512_mask(x, *best, wins, open, 4);                                        \
        __asm__("vpbroadcastd %2, %0%{%1%}" : "+v"(*place) : "Yk"(won), "m"(at));                                    \
        *best = better(x, *best);                                                                                    \
    }                                                                                                                \
    /* Half a vector takes some processors half the time. */                                                         \
    AB_INLINE void v_improve_half_##name(v_f32 *best, v_i32 *place, v_f32 x, i32 at) {                               \
        uint16_t won;                                                                                                \
        __asm__("vcmpps $" #wins ", %t2, %t1, %0" : "=Yk"(won) : V_HALVED(x), V_HALVED(*best));                      \
        __asm__("vpbroadcastd %2, %t0%{%1%}" : "+" V_HALVED(*place) : "Yk"(won), "m"(at));                           \
        __asm__("v" #name "ps %t2, %t1, %t0" : "=" V_HALVED(*best) : V_HALVED(x), V_HALVED(*best));                  \
    }
#else
typedef v_b8 v_open;
#define V_ALL_OPEN v_splat_i32(-1)
#if V_LANES == 8
AB_INLINE v_open v_still_open(v_open open, v_f32 a, v_f32 b) { return open & (v_b8)__builtin_ia32_cmpps256(a, b, 7); }
/* From memory this takes no arithmetic unit. */
AB_INLINE v_i32 v_splat_place(i32 at) {
    v_i32 places;
    __asm__("vpbroadcastd %1, %0" : "=x"(places) : "m"(at));
    return places;
}
#else
AB_INLINE v_open v_still_open(v_open open, v_f32 a, v_f32 b) { return open & (a == a) & (b == b); }
#define v_splat_place v_splat_i32
#endif
AB_INLINE v_b8 v_closed(v_open open) { return ~open; }
AB_INLINE int v_any_closed(v_open open) { return ab_mask_bits_f32(~open) != 0; }
#define V_IMPROVE(name, better, loses, wins)                                                                         \
    AB_INLINE void v_improve_##name(v_f32 *best, v_i32 *place, v_open open, v_f32 x, i32 at) {                       \
        *place = v_where_i32(open & ~(x loses *best), v_splat_place(at), *place);                                    \
        *best = better(x, *best);                                                                                    \
    }                                                                                                                \
    AB_INLINE void v_improve_half_##name(v_f32 *best, v_i32 *place, v_f32 x, i32 at) {                               \
        v_improve_##name(best, place, V_ALL_OPEN, x, at);                                                            \
    }
#endif

AB_INLINE v_f32 v_end_search(v_f32 best, v_open open) { return (v_f32)((v_i32)best | v_closed(open)); }

typedef struct {
    v_open open;
    int is_waiting; /* `last` has not been looked at. */
    v_f32 last;
} v_watch;

AB_INLINE int v_is_alarmed(v_watch watch) {
    return AB_RARE(v_any_closed(watch.is_waiting ? v_still_open(watch.open, watch.last, watch.last) : watch.open));
}

#define V_SEARCH(name, ...)                                                                                          \
    V_IMPROVE(name, __VA_ARGS__)                                                                                     \
    AB_INLINE void v_search_##name(v_f32 *best, v_i32 *place, v_open *open, v_f32 x, i32 at) {                       \
        v_improve_##name(best, place, *open, x, at);                                                                 \
        *open = v_still_open(*open, x, x);                                                                           \
    }                                                                                                                \
    AB_INLINE void v_speculate_##name(v_f32 *best, v_i32 *place, v_watch *watch, v_f32 x, i32 at, int n) {           \
        if (__builtin_constant_p(n) && n <= V_HALF) v_improve_half_##name(best, place, x, at);                       \
        else v_improve_##name(best, place, V_ALL_OPEN, x, at);                                                       \
        if (watch->is_waiting ^= 1) watch->last = x;                                                                 \
        else watch->open = v_still_open(watch->open, watch->last, x);                                                \
    }
V_SEARCH(max, ab_larger_f32, <=, 22)
V_SEARCH(min, ab_smaller_f32, >=, 25)

#endif
