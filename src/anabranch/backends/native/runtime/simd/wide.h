/* The vectors of generated kernels: V_LANES elements of any type, so that types mix freely in one loop.
 *
 * A type of 64 bits takes two of the host's vectors, and a bool is a mask of 32 bits. `n` counts the lanes that are in
 * use: no memory is touched for the others, and they may hold anything.
 */
#ifndef AB_WIDE_H
#define AB_WIDE_H

#include "elements.h"
#include "vector.h"

#define V_LANES AB_LANES_f32
#define V_HALF AB_LANES_f64
#define V_LANE(T, v, lane) ((T *)&v)[lane]

typedef ab_vec_f32 v_f32;
typedef ab_mask_f32 v_i32, v_b8;
typedef ab_vec_f64 half_f64;
typedef ab_mask_f64 half_i64;
typedef struct { half_f64 low, high; } v_f64;
typedef struct { half_i64 low, high; } v_i64;
typedef f32 half_f32 __attribute__((vector_size(AB_VECTOR_BYTES / 2)));
typedef i32 half_i32 __attribute__((vector_size(AB_VECTOR_BYTES / 2)));
typedef i8 v_bytes __attribute__((vector_size(V_LANES), aligned(1)));

AB_INLINE int v_count(i64 left) { return left < V_LANES ? left : V_LANES; }
AB_INLINE int v_low(int n) { return n < V_HALF ? n : V_HALF; }
AB_INLINE int v_high(int n) { return n < V_HALF ? 0 : n - V_HALF; }
AB_INLINE v_b8 v_first(int n) { return ab_first_lanes_f32(n); }

/* Casts: v_TO_FROM. */
#define V_SAME(to, from) AB_INLINE v_##to v_##to##_##from(v_##from x) { return __builtin_convertvector(x, v_##to); }
#define V_BOTH(to, from)                                                                                             \
    AB_INLINE v_##to v_##to##_##from(v_##from x) {                                                                   \
        return (v_##to){__builtin_convertvector(x.low, half_##to), __builtin_convertvector(x.high, half_##to)};      \
    }
/* GCC would convert in small pieces, so the instruction is named for vectors of 8 lanes and more, or of 16. */
#define V_BY_COMPILER(instruction, x, T) __builtin_convertvector(x, T)
#define V_BY_HAND(instruction, x, T) ({ T to; __asm__(instruction " %1, %0" : "=v"(to) : "v"(x)); to; })
#if V_LANES >= 8
#define V_FROM_8 V_BY_HAND
#else
#define V_FROM_8 V_BY_COMPILER
#endif
#if V_LANES == 16
#define V_FROM_16 V_BY_HAND
#else
#define V_FROM_16 V_BY_COMPILER
#endif
#define V_WIDEN(narrow, wide, convert, instruction)                                                                  \
    AB_INLINE v_##wide v_##wide##_##narrow(v_##narrow x) {                                                           \
        union { v_##narrow whole; half_##narrow parts[2]; } u = {x};                                                 \
        half_##wide low = convert(instruction, u.parts[0], half_##wide);                                             \
        return (v_##wide){low, convert(instruction, u.parts[1], half_##wide)};                                       \
    }
#define V_SHORTEN(narrow, wide, convert, instruction)                                                                \
    AB_INLINE v_##narrow v_##narrow##_##wide(v_##wide x) {                                                           \
        half_##narrow low = convert(instruction, x.low, half_##narrow);                                              \
        half_##narrow high = convert(instruction, x.high, half_##narrow);                                            \
        return V_JOIN(narrow, low, high);                                                                            \
    }
#if AB_HAS_BUILTIN(__builtin_shufflevector) && V_LANES == 16
#define V_JOIN(T, low, high) __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#elif AB_HAS_BUILTIN(__builtin_shufflevector) && V_LANES == 8
#define V_JOIN(T, low, high) __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7)
#else
#define V_JOIN(T, low, high) (union { half_##T parts[2]; v_##T whole; }){{low, high}}.whole
#endif
V_SAME(f32, i32) V_SAME(i32, f32) V_BOTH(f64, i64) V_BOTH(i64, f64)
V_WIDEN(f32, f64, V_FROM_8, "vcvtps2pd") V_SHORTEN(f32, f64, V_FROM_8, "vcvtpd2ps")
V_WIDEN(i32, f64, V_FROM_8, "vcvtdq2pd") V_SHORTEN(i32, f64, V_FROM_8, "vcvttpd2dq")
V_WIDEN(f32, i64, V_FROM_16, "vcvttps2qq") V_SHORTEN(f32, i64, V_FROM_16, "vcvtqq2ps")
V_WIDEN(i32, i64, V_FROM_8, "vpmovsxdq")
#if V_LANES == 8
AB_INLINE v_i32 v_i32_i64(v_i64 x) { return (v_i32)ab_evens_f32((v_f32)x.low, (v_f32)x.high); }
#else
V_SHORTEN(i32, i64, V_FROM_16, "vpmovqd")
#endif

/* Operators and functions on both halves of a type of 64 bits. `op` is a C operator, and `f` a function. */
#define W_OP(T, op, a, b) ((v_##T){(a).low op (b).low, (a).high op (b).high})
#define V_SWAP(T, a) ((v_##T){(a).high, (a).low})
#define W_MAP(T, f, a) ((v_##T){f((a).low), f((a).high)})
#define W_ZIP(T, f, a, b) ((v_##T){f((a).low, (b).low), f((a).high, (b).high)})

/* Comparisons of such types. `whole` and `real` are the numbers that AVX-512 has for them. */
#if V_LANES == 16
typedef long long v_longs __attribute__((vector_size(64)));
#define W_BITS_i64(a, b, whole, real) __builtin_ia32_cmpq512_mask((v_longs)a, (v_longs)b, whole, -1)
#define W_BITS_f64(a, b, whole, real) __builtin_ia32_cmppd512_mask(a, b, real, -1, 4)
#define W_RESULT(T, op, ...)                                                                                         \
    __builtin_ia32_cvtmask2d512(                                                                                     \
        __builtin_ia32_kunpckhi(W_BITS_##T(a.high, b.high, __VA_ARGS__), W_BITS_##T(a.low, b.low, __VA_ARGS__)))
#else
#define W_RESULT(T, op, ...) v_i32_i64(W_OP(i64, op, a, b))
#endif
#define W_TEST(T, name, ...) AB_INLINE v_b8 v_##name##_##T(v_##T a, v_##T b) { return W_RESULT(T, __VA_ARGS__); }
#define W_TESTS(T) W_TEST(T, eq, ==, 0, 0) W_TEST(T, ne, !=, 4, 4) W_TEST(T, lt, <, 1, 17) W_TEST(T, le, <=, 2, 18)
W_TESTS(i64) W_TESTS(f64)

AB_INLINE v_f32 v_splat_f32(f32 x) { return ab_splat_f32(x); }
AB_INLINE v_i32 v_splat_i32(i32 x) { return x + (v_i32){0}; }
AB_INLINE v_b8 v_splat_b8(b8 x) { return v_splat_i32(-(x != 0)); }
AB_INLINE v_f64 v_splat_f64(f64 x) { return (v_f64){ab_splat_f64(x), ab_splat_f64(x)}; }
AB_INLINE v_i64 v_splat_i64(i64 x) { return (v_i64){x + (half_i64){0}, x + (half_i64){0}}; }
AB_INLINE v_i64 v_steps(i64 step) {
    return (v_i64){ab_lane_numbers_f64() * step, (ab_lane_numbers_f64() + V_HALF) * step};
}

AB_INLINE v_f32 v_where_f32(v_b8 c, v_f32 a, v_f32 b) { return ab_select_f32(c, a, b); }
AB_INLINE v_i32 v_where_i32(v_b8 c, v_i32 a, v_i32 b) { return (c & a) | (~c & b); }
#define v_where_b8 v_where_i32
#define V_WHERE(T)                                                                                                   \
    AB_INLINE v_##T v_where_##T(v_b8 c, v_##T a, v_##T b) {                                                          \
        v_i64 m = v_i64_i32(c);                                                                                      \
        return (v_##T){(half_##T)ab_select_f64(m.low, (half_f64)a.low, (half_f64)b.low),                             \
                       (half_##T)ab_select_f64(m.high, (half_f64)a.high, (half_f64)b.high)};                         \
    }
V_WHERE(f64) V_WHERE(i64)

#define V_ORDER(suffix, V)                                                                                           \
    AB_INLINE V v_max_##suffix(V a, V b) { return (a & (a > b)) | (b & ~(a > b)); }                                  \
    AB_INLINE V v_min_##suffix(V a, V b) { return (a & (a < b)) | (b & ~(a < b)); }                                  \
    AB_INLINE V v_abs_##suffix(V a) { return v_max_##suffix(a, -a); }
V_ORDER(i32, v_i32) V_ORDER(i64, half_i64)

/* Folds of integers across the lanes, by way of the shuffles that floats have. */
#define V_FOLD(name, T, V, F, step)                                                                                  \
    AB_INLINE T v_fold_##name##_##T(V a) {                                                                           \
        AB_UNROLL for (int round = 0; round < __builtin_ctz(AB_LANES_##F); round++) {                                \
            V b = (V)ab_odds_##F((ab_vec_##F)a, (ab_vec_##F)a);                                                      \
            a = (V)ab_evens_##F((ab_vec_##F)a, (ab_vec_##F)a), a = step;                                             \
        }                                                                                                            \
        return a[0];                                                                                                 \
    }
#define V_FOLDS(T, V, F)                                                                                             \
    V_FOLD(sum, T, V, F, a + b) V_FOLD(prod, T, V, F, a * b) V_FOLD(max, T, V, F, v_max_##T(a, b))                   \
    V_FOLD(min, T, V, F, v_min_##T(a, b))
V_FOLDS(i32, v_i32, f32) V_FOLDS(i64, half_i64, f64)

/* Adding and taking away a large power of two rounds to even. */
#define V_ROUND(T, V, large)                                                                                         \
    AB_INLINE V v_round_##T(V x) {                                                                                   \
        V size = ab_abs_##T(x);                                                                                      \
        return ab_select_##T(size < large, ab_copysign_##T(size + large - large, x), x);                             \
    }                                                                                                                \
    AB_INLINE V v_floor_##T(V x) { V near = v_round_##T(x); return ab_select_##T(near > x, near - 1, near); }        \
    AB_INLINE V v_ceil_##T(V x) { return -v_floor_##T(-x); }                                                         \
    AB_INLINE V v_trunc_##T(V x) { return ab_copysign_##T(v_floor_##T(ab_abs_##T(x)), x); }                          \
    AB_INLINE V v_rsqrt_##T(V x) { return 1 / ab_sqrt_##T(x); }
V_ROUND(f32, v_f32, 0x1p23f) V_ROUND(f64, half_f64, 0x1p52)

/* Dense loads and stores. A masked store is avoided where possible, because a load that follows must wait for it. */
#define V_NARROW(T)                                                                                                  \
    AB_INLINE v_##T v_load_##T(const T *p, int n) {                                                                  \
        half_##T low, high = {0};                                                                                    \
        if (!__builtin_constant_p(n) || n != V_HALF) return (v_##T)ab_load_part_f32((const f32 *)p, n, 0);           \
        return __builtin_memcpy(&low, p, sizeof low), V_JOIN(T, low, high);                                          \
    }                                                                                                                \
    AB_INLINE void v_store_##T(T *p, v_##T x, int n) {                                                               \
        union { v_##T whole; half_##T parts[2]; } u = {x};                                                           \
        if (__builtin_constant_p(n) && n == V_HALF) __builtin_memcpy(p, u.parts, sizeof *u.parts);                   \
        else ab_store_part_f32((f32 *)p, (v_f32)x, n);                                                               \
    }
#define V_WIDE(T)                                                                                                      \
    AB_INLINE v_##T v_load_##T(const T *p, int n) {                                                                    \
        return (v_##T){(half_##T)ab_load_part_f64((const f64 *)p, v_low(n), 0),                                        \
                       (half_##T)ab_load_part_f64((const f64 *)p + V_HALF, v_high(n), 0)};                             \
    }                                                                                                                  \
    AB_INLINE void v_store_##T(T *p, v_##T x, int n) {                                                                 \
        ab_store_part_f64((f64 *)p, (half_f64)x.low, v_low(n));                                                        \
        if (n > V_HALF) ab_store_part_f64((f64 *)p + V_HALF, (half_f64)x.high, v_high(n));                             \
    }
V_NARROW(f32) V_NARROW(i32) V_WIDE(f64) V_WIDE(i64)

/* The first widens with zeros. The second takes lanes from -128 to 127. GCC would move each byte on its own. */
#if V_LANES == 16
AB_INLINE v_i32 v_from_bytes(v_bytes bytes) { return V_BY_HAND("vpmovzxbd", bytes, v_i32); }
AB_INLINE v_bytes v_to_bytes(v_i32 x) { return V_BY_HAND("vpmovdb", x, v_bytes); }
#elif V_LANES == 8
typedef union { v_bytes bytes; f64 word; } v_eight;
AB_INLINE v_i32 v_from_bytes(v_bytes bytes) {
    v_i32 x;
    __asm__("vpmovzxbd %1, %0" : "=x"(x) : "xm"((v_eight){bytes}.word));
    return x;
}
AB_INLINE v_bytes v_to_bytes(v_i32 x) {
    v_eight to;
    __asm__("vextracti128 $1, %1, %0; vpackssdw %0, %x1, %0; vpacksswb %0, %0, %0" : "=&x"(to.word) : "x"(x));
    return to.bytes;
}
#else
AB_INLINE v_i32 v_from_bytes(v_bytes bytes) { return __builtin_convertvector(bytes, v_i32) & 0xFF; }
AB_INLINE v_bytes v_to_bytes(v_i32 x) { return __builtin_convertvector(x, v_bytes); }
#endif

AB_INLINE v_i32 v_load_bytes(const void *p, int n) {
    if (n == V_LANES) return v_from_bytes(*(const v_bytes *)p);
    v_bytes bytes = {0};
    for (int lane = 0; lane < n; lane++) bytes[lane] = ((const i8 *)p)[lane];
    return v_from_bytes(bytes);
}
AB_INLINE void v_store_bytes(void *p, v_i32 x, int n) {
    v_bytes bytes = v_to_bytes(x);
    if (n == V_LANES) __builtin_memcpy(p, &bytes, V_LANES);
    else
        for (int lane = 0; lane < n; lane++) ((i8 *)p)[lane] = bytes[lane];
}

#if V_LANES == 16 && defined(__AVX512BW__) && defined(__AVX512VL__)
typedef char v_chars __attribute__((vector_size(16)));
AB_INLINE v_b8 v_load_b8(const b8 *p, int n) {
    v_chars bytes = __builtin_ia32_loaddquqi128_mask((const void *)p, (v_chars){0}, (1u << n) - 1);
    return __builtin_ia32_cvtmask2d512(__builtin_ia32_cvtb2mask128((v_chars)(bytes != 0)));
}
AB_INLINE void v_store_b8(b8 *p, v_b8 x, int n) { __builtin_ia32_pmovdb512mem_mask((void *)p, -x, (1u << n) - 1); }
#else
AB_INLINE v_b8 v_load_b8(const b8 *p, int n) { return v_load_bytes(p, n) != 0; }
AB_INLINE void v_store_b8(b8 *p, v_b8 x, int n) { v_store_bytes(p, -x, n); }
#endif

/* Loads from any places. */
static __attribute__((unused, noinline)) v_b8 v_gather_b8(const b8 *p, v_i64 at, int n) {
    v_b8 x = {0};
    for (int lane = 0; lane < n; lane++) V_LANE(i32, x, lane) = -!!p[V_LANE(i64, at, lane)];
    return x;
}
#if V_LANES == 16
AB_INLINE v_f32 v_gather_f32(const f32 *p, v_i64 at, int n) {
    unsigned used = (1u << n) - 1;
    half_f32 low = __builtin_ia32_gatherdiv16sf((half_f32){0}, p, (v_longs)at.low, used, 4);
    half_f32 high = __builtin_ia32_gatherdiv16sf((half_f32){0}, p, (v_longs)at.high, used >> 8, 4);
    return V_JOIN(f32, low, high);
}
AB_INLINE v_f64 v_gather_f64(const f64 *p, v_i64 at, int n) {
    unsigned used = (1u << n) - 1;
    return (v_f64){__builtin_ia32_gatherdiv8df((half_f64){0}, p, (v_longs)at.low, used, 8),
                   __builtin_ia32_gatherdiv8df((half_f64){0}, p, (v_longs)at.high, used >> 8, 8)};
}
#else
/* These are put together in registers, since a vector load would have to wait for stores of single lanes. */
#define V_HALVES(T)                                                                                                  \
    half_##T low = {0}, high = {0};                                                                                  \
    AB_UNROLL for (int lane = 0; lane < V_HALF; lane++) {                                                            \
        if (lane < n) low[lane] = p[at.low[lane]];                                                                   \
        if (lane + V_HALF < n) high[lane] = p[at.high[lane]];                                                        \
    }
#if V_LANES == 8 && !defined(__SANITIZE_ADDRESS__)
/* A call would have to save all vector registers, and as C this is slow to compile. Spare lanes repeat the first. */
AB_INLINE v_f32 v_gather_apart(const f32 *p, v_i64 at, int n) {
    if (__builtin_expect(n < V_LANES, 0)) at = v_where_i64(v_first(n), at, v_splat_i64(at.low[0]));
    v_f32 low, high;
    i64 place;
#define V_PAIR(lane, instruction)                                                                                    \
    "movq " #lane "*8(%4), %2; " instruction(lane, "%x0") "movq 32+" #lane "*8(%4), %2; " instruction(lane, "%x1")
#define V_BEGIN(lane, to) "vmovss (%3,%2,4), " to "; "
#define V_INSERT(lane, to) "vinsertps $" #lane "*16, (%3,%2,4), " to ", " to "; "
    __asm__(V_PAIR(0, V_BEGIN) V_PAIR(1, V_INSERT) V_PAIR(2, V_INSERT) V_PAIR(3, V_INSERT) "vinsertf128 $1, %x1, %0, %0"
            : "=x"(low), "=x"(high), "=&r"(place) : "r"(p), "r"(&at) : "memory");
    return low;
}
#else
static __attribute__((unused, noinline)) v_f32 v_gather_apart(const f32 *p, v_i64 at, int n) {
    V_HALVES(f32)
    return V_JOIN(f32, low, high);
}
#endif
/* The places are often neighbours, as inside an image that is padded or rolled. */
AB_INLINE v_f32 v_gather_f32(const f32 *p, v_i64 at, int n) {
    v_i64 steps = v_steps(1);
    half_i64 off = ((at.low - steps.low) ^ at.low[0]) | ((at.high - steps.high) ^ at.low[0]);
    return n == V_LANES && !ab_mask_bits_f64(off != 0) ? v_load_f32(p + at.low[0], n) : v_gather_apart(p, at, n);
}
static __attribute__((unused, noinline)) v_f64 v_gather_f64(const f64 *p, v_i64 at, int n) {
    V_HALVES(f64)
    return (v_f64){low, high};
}
#endif
AB_INLINE v_i32 v_gather_i32(const i32 *p, v_i64 at, int n) { return (v_i32)v_gather_f32((const f32 *)p, at, n); }
AB_INLINE v_i64 v_gather_i64(const i64 *p, v_i64 at, int n) {
    v_f64 x = v_gather_f64((const f64 *)p, at, n);
    return W_MAP(i64, (half_i64), x);
}

/* Loads and stores of elements that lie `step` apart. A step of 0 is a broadcast that only the run knows of. */
#define V_STRIDED(T, lane_type, convert)                                                                             \
    AB_INLINE v_##T v_strided_##T(const T *p, i64 step, int n) {                                                     \
        return __builtin_expect(step == 1, 1) ? v_load_##T(p, n) : v_gather_##T(p, v_steps(step), n);                \
    }                                                                                                                \
    AB_INLINE v_##T v_stretched_##T(const T *p, i64 step, int n) { return step ? v_load_##T(p, n) : v_splat_##T(*p); } \
    AB_INLINE void v_spread_##T(T *p, i64 step, v_##T x, int n) {                                                    \
        if (step == 1) return v_store_##T(p, x, n);                                                                  \
        for (int lane = 0; lane < n; lane++) p[lane * step] = convert(V_LANE(lane_type, x, lane));                   \
    }
V_STRIDED(f32, f32, ) V_STRIDED(i32, i32, ) V_STRIDED(f64, f64, ) V_STRIDED(i64, i64, ) V_STRIDED(b8, i32, -)

#include "wide_halves.h"
#include "wide_integers.h"
#include "wide_powers.h"

/* The same for floats and a constant step of -1, or 2 to 4, by way of whole vectors. No element in between is written. */
AB_INLINE v_f32 v_load_close(const f32 *p, int step, int n) {
    if (step < 0) return n == V_LANES ? ab_reversed_f32(ab_load_f32(p + 1 - V_LANES)) : v_strided_f32(p, step, n);
    v_f32 parts[4];
    AB_UNROLL for (int i = 0; i < step; i++) {
        int left = (n - 1) * step + 1 - i * V_LANES;
        parts[i] = ab_load_part_f32(p + i * V_LANES, left < 0 ? 0 : v_count(left), 0);
    }
    return ab_every_f32(step, parts);
}

AB_INLINE void v_store_close(f32 *p, int step, v_f32 x, int n) {
    if (step < 0) {
        n == V_LANES ? ab_store_f32(p + 1 - V_LANES, ab_reversed_f32(x)) : v_spread_f32(p, step, x, n);
        return;
    }
#if V_LANES == 16 && !defined(__clang__)
    AB_UNROLL for (int i = 0; i < step; i++) {
        uint64_t places = step == 2 ? 0x55555555 : step == 3 ? 0x249249249249 : 0x1111111111111111;
        places &= ~(uint64_t)0 >> (64 - n * step);
        v_f32 spread = __builtin_shuffle(x, (ab_lane_numbers_f32() + i * V_LANES) / step);
        __builtin_ia32_storeups512_mask(p + i * V_LANES, spread, places >> i * V_LANES);
    }
#else
    v_spread_f32(p, step, x, n);
#endif
}

/* Between `n` dense rows that lie `step` apart, and a vector for each of their columns. */
static __attribute__((unused, noinline)) void v_load_columns(v_f32 *to, const f32 *p, i64 step, int n, int columns) {
    for (; columns > 0; columns -= V_LANES, p += V_LANES, to += V_LANES) {
        v_f32 square[V_LANES];
        int count = v_count(columns);
        AB_UNROLL for (int i = 0; i < V_LANES; i++) square[i] = v_load_f32(p + (i < n ? i : 0) * step, count);
        ab_transpose_f32(square);
        AB_UNROLL for (int i = 0; i < V_LANES; i++) to[i] = square[i];
    }
}

static __attribute__((unused, noinline)) void v_store_columns(const v_f32 *from, f32 *p, i64 step, int n, int columns) {
    for (; columns > 0; columns -= V_LANES, p += V_LANES, from += V_LANES) {
        v_f32 square[V_LANES];
        AB_UNROLL for (int i = 0; i < V_LANES; i++) square[i] = from[i];
        ab_transpose_f32(square);
        AB_UNROLL for (int i = 0; i < V_LANES; i++) if (i < n) v_store_f32(p + i * step, square[i], v_count(columns));
    }
}

#endif
