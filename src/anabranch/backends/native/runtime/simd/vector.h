/* Vectors of the host's width, on the vector extensions of GCC and Clang.
 *
 * The operators + - * / & | ^ ~ << >> work lane by lane, also with a scalar on one side. A comparison gives a mask:
 * an integer vector with all bits set where it holds. lanes.h and lanes_math.h have the functions, for f32 and f64.
 * <immintrin.h> is avoided because it takes longer to parse than most programs take to compile.
 */
#ifndef AB_VECTOR_H
#define AB_VECTOR_H

#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__) && defined(__AVX512DQ__)
#define AB_VECTOR_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__)
#define AB_VECTOR_BYTES 32
#else
#define AB_VECTOR_BYTES 16
#endif

#if AB_VECTOR_BYTES == 64 || defined(__aarch64__)
#define AB_VECTOR_REGISTERS 32
#else
#define AB_VECTOR_REGISTERS 16
#endif

#define AB_LANES_f32 (AB_VECTOR_BYTES / 4)
#define AB_LANES_f64 (AB_VECTOR_BYTES / 8)

#define AB_INLINE static inline __attribute__((always_inline, unused))
#define AB_UNROLL _Pragma("GCC unroll 16")
#define AB_JOIN_(a, b) a##_##b
#define AB_JOIN(a, b) AB_JOIN_(a, b)
/* In a file that is written once for both float types: the name for the current one. */
#define AB_TYPED(name) AB_JOIN(name, AB_SUFFIX)

#if defined(__has_builtin)
#define AB_HAS_BUILTIN(name) __has_builtin(name)
#else
#define AB_HAS_BUILTIN(name) 0
#endif

typedef float ab_real_f32;
typedef double ab_real_f64;
typedef float ab_vec_f32 __attribute__((vector_size(AB_VECTOR_BYTES)));
typedef double ab_vec_f64 __attribute__((vector_size(AB_VECTOR_BYTES)));
typedef int32_t ab_mask_f32 __attribute__((vector_size(AB_VECTOR_BYTES)));
typedef int64_t ab_mask_f64 __attribute__((vector_size(AB_VECTOR_BYTES)));
typedef uint32_t ab_bits_f32 __attribute__((vector_size(AB_VECTOR_BYTES)));
typedef uint64_t ab_bits_f64 __attribute__((vector_size(AB_VECTOR_BYTES)));

/* Short names for the current type, in such a file. */
#define AB_REAL AB_TYPED(ab_real)
#define AB_VEC AB_TYPED(ab_vec)
#define AB_MASK AB_TYPED(ab_mask)
#define AB_WIDTH AB_TYPED(AB_LANES)

#define AB_SUFFIX f32
#define AB_WIDE 0
#include "lanes.h"
#include "lanes_math.h"
#undef AB_SUFFIX
#undef AB_WIDE

#define AB_SUFFIX f64
#define AB_WIDE 1
#include "lanes.h"
#include "lanes_math.h"
#undef AB_SUFFIX
#undef AB_WIDE

#endif
