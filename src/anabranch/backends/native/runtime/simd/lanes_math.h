/* exp, log, tanh, sigmoid, erf, sin, cos and atan2 of one float type. Only vector.h includes this, once for each type.
 *
 * Each is within 4 units in the last place over its whole range, and treats NaN, infinities, signed zeros and
 * subnormal numbers as the C library does. The float32 polynomials are Chebyshev fits; the float64 ones are series.
 */

#if AB_WIDE
#define AB_BY_TYPE(narrow, wide) (wide)
#else
#define AB_BY_TYPE(narrow, wide) (narrow)
#endif
#define AB_FRACTION_BITS AB_BY_TYPE(23, 52)
#define AB_EXPONENT_BIAS AB_BY_TYPE(127, 1023)
/* Adding this rounds a small number to an integer, which then stands in the low bits of the sum. */
#define AB_ROUNDER AB_BY_TYPE(0x1.8p23f, 0x1.8p52)
/* log(2) in two parts. A product of the first with an exponent is exact. */
#define AB_LN2_HIGH AB_BY_TYPE(0x1.62e4p-1f, 0x1.62e42feep-1)
#define AB_LN2_LOW AB_BY_TYPE(1.42860677e-6f, 1.90821492927058770002e-10)
#define AB_ALL(x) AB_TYPED(ab_splat)(x)
#define AB_FMA AB_TYPED(ab_fma)
#define AB_POLYNOMIAL(x, ...)                                                                                        \
    AB_TYPED(ab_horner)(x, (const AB_REAL[]){__VA_ARGS__}, sizeof((const AB_REAL[]){__VA_ARGS__}) / sizeof(AB_REAL))

/* The highest coefficient comes first. */
AB_INLINE AB_VEC AB_TYPED(ab_horner)(AB_VEC x, const AB_REAL *coefficients, int count) {
    AB_VEC sum = AB_ALL(coefficients[0]);
    AB_UNROLL for (int i = 1; i < count; i++) sum = AB_FMA(sum, x, AB_ALL(coefficients[i]));
    return sum;
}

/* 2 to the power of an integer within the normal exponents. */
AB_INLINE AB_VEC AB_TYPED(ab_power_of_two)(AB_VEC n) {
    return (AB_VEC)((AB_TYPED(ab_bits))(n + (AB_ROUNDER + AB_EXPONENT_BIAS)) << AB_FRACTION_BITS);
}

/* Finds the integer n and gives the q with exp(x) = 2^n (1 + q). */
AB_INLINE AB_VEC AB_TYPED(ab_exp_parts)(AB_VEC x, AB_VEC *n) {
    *n = AB_FMA(x, AB_ALL(1.4426950408889634), AB_ALL(AB_ROUNDER)) - AB_ROUNDER;
    AB_VEC r = AB_FMA(*n, AB_ALL(-AB_LN2_LOW), AB_FMA(*n, AB_ALL(-AB_LN2_HIGH), x));
#if AB_WIDE
    AB_VEC rest = AB_POLYNOMIAL(r, 1 / 6227020800., 1 / 479001600., 1 / 39916800., 1 / 3628800., 1 / 362880.,
                                1 / 40320., 1 / 5040., 1 / 720., 1 / 120., 1 / 24., 1 / 6., 0.5);
#else
    AB_VEC rest = AB_POLYNOMIAL(r, 0.00139261818f, 0.00836317763f, 0.0416665546f, 0.16666577f, 0.5f);
#endif
    return AB_FMA(rest, r * r, r);
}

/* result * 2^n, for an integer n within twice the normal exponents. */
AB_INLINE AB_VEC AB_TYPED(ab_scaled)(AB_VEC result, AB_VEC n) {
#if AB_VECTOR_BYTES == 64 && AB_WIDE
    __asm__("vscalefpd %2, %1, %0" : "=v"(result) : "v"(result), "v"(n));
#elif AB_VECTOR_BYTES == 64
    __asm__("vscalefps %2, %1, %0" : "=v"(result) : "v"(result), "v"(n));
#else
    /* In two steps, so that results may overflow or be subnormal. */
    AB_VEC half = AB_FMA(n, AB_ALL(0.5), AB_ALL(AB_ROUNDER)) - AB_ROUNDER;
    result = result * AB_TYPED(ab_power_of_two)(half) * AB_TYPED(ab_power_of_two)(n - half);
#endif
    return result;
}

AB_INLINE AB_VEC AB_TYPED(ab_exp)(AB_VEC x) {
    /* Masked scores vanish. Many processors take ten times as long to get there by underflow. */
    AB_MASK vanishes = x < AB_BY_TYPE(-104, -746);
    x = AB_TYPED(ab_smaller)(AB_ALL(AB_BY_TYPE(89, 710)), x);
    if (AB_VECTOR_BYTES < 64) x = AB_TYPED(ab_select)(vanishes, AB_ALL(0), x);
    AB_VEC n, result = AB_TYPED(ab_select)(vanishes, AB_ALL(0), AB_TYPED(ab_exp_parts)(x, &n) + 1);
    return AB_TYPED(ab_scaled)(result, n);
}

#if !AB_WIDE
/* 2^(a b), within a rounding or two of 1. Before AVX-512, the product must lie from -127 to 128.4. */
AB_INLINE AB_VEC ab_exp2_of_product_f32(AB_VEC a, AB_VEC b) {
#if AB_VECTOR_BYTES == 64
    AB_VEC power = a * b, fraction;
    __asm__("vreduceps $9, %1, %0" : "=v"(fraction) : "v"(power)); /* power - floor(power), and 0 for infinities. */
    AB_VEC x = AB_POLYNOMIAL(fraction, 0.00186713021f, 0.00901702996f, 0.0557999134f, 0.24016445f, 0.693151312f, 1);
    uint16_t counts; /* Lanes that would underflow become 0, which is far quicker. */
    __asm__("vcmpnltps %2, %1, %0" : "=Yk"(counts) : "v"(power), "v"(AB_ALL(-126)));
    __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(x) : "v"(x), "v"(power), "Yk"(counts));
    return x;
#else
    AB_VEC rounder = AB_ALL(AB_ROUNDER + AB_EXPONENT_BIAS);
    AB_VEC exponent = AB_FMA(a, b, rounder), fraction = AB_FMA(a, b, rounder - exponent);
    AB_VEC x = AB_POLYNOMIAL(fraction, 0.00132257096f, 0.00967176259f, 0.0555089153f, 0.240222365f, 0.693146825f, 1);
    return x * (AB_VEC)((ab_bits_f32)exponent << AB_FRACTION_BITS);
#endif
}
#endif

/* exp for the terms of a sum whose largest term is 1. Its error grows with |x|, but stays within a rounding or two of 1. */
AB_INLINE AB_VEC AB_TYPED(ab_exp_term)(AB_VEC x) {
#if AB_WIDE
    return ab_exp_f64(x);
#else
    /* These give the exponents of 0 and of infinity. */
    if (AB_VECTOR_BYTES < 64) x = ab_larger_f32(AB_ALL(-88), ab_smaller_f32(AB_ALL(89), x));
    return ab_exp2_of_product_f32(x, AB_ALL(1.4426950408889634));
#endif
}

/* 1 + exp(x). No power has to be subnormal here, so one scaling does, by 2^(n - 1), which never overflows. */
AB_INLINE AB_VEC AB_TYPED(ab_one_plus_exp)(AB_VEC x) {
    if (AB_VECTOR_BYTES == 64) return 1 + AB_TYPED(ab_exp)(x);
    x = AB_TYPED(ab_larger)(AB_ALL(-40), AB_TYPED(ab_smaller)(AB_ALL(AB_BY_TYPE(89, 710)), x));
    AB_VEC n, q = AB_TYPED(ab_exp_parts)(x, &n);
    return AB_FMA(AB_FMA(q, AB_ALL(2), AB_ALL(2)), AB_TYPED(ab_power_of_two)(n - 1), AB_ALL(1));
}

AB_INLINE AB_VEC AB_TYPED(ab_sigmoid)(AB_VEC x) { return 1 / AB_TYPED(ab_one_plus_exp)(-x); }

/* t / (t + 2) with t = exp(2|x|) - 1, which keeps its precision near 0. */
AB_INLINE AB_VEC AB_TYPED(ab_tanh)(AB_VEC x) {
    AB_VEC n, q = AB_TYPED(ab_exp_parts)(AB_TYPED(ab_smaller)(AB_ALL(40), AB_TYPED(ab_abs)(x + x)), &n);
    AB_VEC scale = AB_TYPED(ab_power_of_two)(n), t = AB_FMA(q, scale, scale - 1);
    return AB_TYPED(ab_copysign)(t / (t + 2), x);
}

/* For a positive x: finds the integer n and gives the r with log(x) = n log(2) + r. */
AB_INLINE AB_VEC AB_TYPED(ab_log_parts)(AB_VEC x, AB_VEC *n) {
    typedef AB_TYPED(ab_bits) bits;
    AB_MASK subnormal = x < AB_BY_TYPE(0x1p-126f, 0x1p-1022);
    bits normal = (bits)AB_TYPED(ab_select)(subnormal, x * AB_BY_TYPE(0x1p23f, 0x1p52), x);
    /* x = 2^n (1 + f), with 1 + f between the roots of 1/2 and 2. */
    bits exponent = (normal + ((bits)AB_ALL(1) - (bits)AB_ALL(0.7071067811865476))) >> AB_FRACTION_BITS;
    AB_VEC f = (AB_VEC)(normal - (exponent << AB_FRACTION_BITS) + (bits)AB_ALL(1)) - 1;
    *n = (AB_VEC)(exponent + (bits)AB_ALL(AB_ROUNDER)) - (AB_ROUNDER + AB_EXPONENT_BIAS);
    *n -= (AB_VEC)(subnormal & (AB_MASK)AB_ALL(AB_FRACTION_BITS));
#if AB_WIDE
    AB_VEC s = f / (2 + f), z = s * s;
    AB_VEC rest =
        AB_POLYNOMIAL(z, 2 / 21., 2 / 19., 2 / 17., 2 / 15., 2 / 13., 2 / 11., 2 / 9., 2 / 7., 2 / 5., 2 / 3.);
    return AB_FMA(s, AB_FMA(rest, z, -f), f);
#else
    AB_VEC rest = AB_POLYNOMIAL(f, 0.0696975398f, -0.114791881f, 0.116857959f, -0.124257767f, 0.142490327f,
                                -0.166677983f, 0.200007163f, -0.24999997f, 0.333333312f, -0.5f);
    return AB_FMA(rest, f * f, f);
#endif
}

/* A logarithm of x, given what it is if x is positive and finite. */
AB_INLINE AB_VEC AB_TYPED(ab_log_with_ends)(AB_VEC x, AB_VEC result) {
    result = AB_TYPED(ab_select)(x < AB_ALL(__builtin_inf()), result, x);
    result = AB_TYPED(ab_select)(x == 0, AB_ALL(-__builtin_inf()), result);
    return AB_TYPED(ab_select)(x < 0, AB_ALL(__builtin_nan("")), result);
}

AB_INLINE AB_VEC AB_TYPED(ab_log)(AB_VEC x) {
    AB_VEC n, r = AB_TYPED(ab_log_parts)(x, &n);
    return AB_TYPED(ab_log_with_ends)(x, AB_FMA(n, AB_ALL(AB_LN2_HIGH), AB_FMA(n, AB_ALL(AB_LN2_LOW), r)));
}

AB_INLINE AB_VEC AB_TYPED(ab_erf)(AB_VEC x) {
#if AB_WIDE
    for (int i = 0; i < AB_WIDTH; i++) x[i] = __builtin_erf(x[i]);
    return x;
#else
    AB_VEC size = ab_smaller_f32(AB_ALL(4), ab_abs_f32(x));
    AB_VEC near = AB_POLYNOMIAL(size * size, 7.87587506e-05f, -0.000801686429f, 0.00518908742f, -0.026854212f,
                                0.112835947f, -0.376126267f, 0.128379166f);
    /* log(1 - erf) is smooth from 1 on. */
    AB_VEC far = AB_POLYNOMIAL(size - 1, 1.63715141e-06f, -3.29608314e-05f, 0.000320239566f, -0.00205430096f,
                               0.010077808f, -0.0415757404f, -0.843104742f, -2.6389677f, -1.84960551f);
    AB_VEC n, q = ab_exp_parts_f32(far, &n), scale = ab_power_of_two_f32(n);
    return ab_copysign_f32(ab_select_f32(size > 1, 1 - AB_FMA(q, scale, scale), AB_FMA(near, size, size)), x);
#endif
}

/* erf for a sum with 1, in half the time. Its error is a rounding or two of 1, however small x is. */
AB_INLINE AB_VEC AB_TYPED(ab_erf_term)(AB_VEC x) {
#if AB_WIDE
    return ab_erf_f64(x);
#else
    AB_VEC size = ab_smaller_f32(AB_ALL(4.25), ab_abs_f32(x));
    AB_VEC slope = AB_POLYNOMIAL(size, -4.53608376e-05f, 0.000445523504f, -0.00148948559f, -0.000774568745f,
                                 0.0282536365f, -0.148481598f, -0.918416397f, -1.62790859f);
    return (AB_VEC)((AB_MASK)(1 - ab_exp2_of_product_f32(size, slope)) | ((AB_MASK)x & ab_sign_bit_f32()));
#endif
}

/* sin(x + turns * pi / 2) */
AB_INLINE AB_VEC AB_TYPED(ab_wave)(AB_VEC x, int turns) {
    typedef AB_TYPED(ab_bits) bits;
    if (__builtin_expect(!AB_TYPED(ab_mask_bits)(AB_TYPED(ab_abs)(x) > AB_BY_TYPE(8192, 1 << 20)), 1)) {
        AB_VEC rounded = AB_FMA(x, AB_ALL(0.6366197723675814), AB_ALL(AB_ROUNDER)), n = rounded - AB_ROUNDER, r = x;
        /* pi / 2 in parts, of which all but the last give exact products with n. */
        const AB_REAL parts[] = {AB_BY_TYPE(0x1.92p+0f, 0x1.921fb544p0), AB_BY_TYPE(0x1.fb4p-12f, 0x1.0b4611a6p-34),
                                 AB_BY_TYPE(0x1.444p-24f, 0x1.3198a2ep-69),
                                 AB_BY_TYPE(0x1.68c234p-39f, 0x1.b839a252049c1p-104)};
        AB_UNROLL for (int i = 0; i < 4; i++) r = AB_FMA(n, AB_ALL(-parts[i]), r);
        AB_VEC z = r * r;
#if AB_WIDE
        AB_VEC odd = AB_POLYNOMIAL(z, 1 / 355687428096000., -1 / 1307674368000., 1 / 6227020800., -1 / 39916800.,
                                   1 / 362880., -1 / 5040., 1 / 120., -1 / 6.);
        AB_VEC even = AB_POLYNOMIAL(z, 1 / 20922789888000., -1 / 87178291200., 1 / 479001600., -1 / 3628800.,
                                    1 / 40320., -1 / 720., 1 / 24., -0.5, 1);
#else
        AB_VEC odd = AB_POLYNOMIAL(z, -0.000195868828f, 0.0083327436f, -0.166666646f);
        AB_VEC even = AB_POLYNOMIAL(z, 2.45469318e-05f, -0.00138882984f, 0.0416666646f, -0.5f, 1);
#endif
        bits quarter = (bits)rounded + turns;
        AB_VEC y = AB_TYPED(ab_select)((quarter & 1) != 0, even, r * AB_FMA(odd, z, AB_ALL(1)));
        return AB_TYPED(ab_select)((x == 0) & -!turns, x, (AB_VEC)((bits)y ^ quarter >> 1 << AB_BY_TYPE(31, 63)));
    }
    for (int i = 0; i < AB_WIDTH; i++) x[i] = turns ? __builtin_cos(x[i]) : __builtin_sin(x[i]);
    return x;
}
AB_INLINE AB_VEC AB_TYPED(ab_sin)(AB_VEC x) { return AB_TYPED(ab_wave)(x, 0); }
AB_INLINE AB_VEC AB_TYPED(ab_cos)(AB_VEC x) { return AB_TYPED(ab_wave)(x, 1); }

AB_INLINE AB_VEC AB_TYPED(ab_atan2)(AB_VEC y, AB_VEC x) {
#if AB_WIDE
    for (int i = 0; i < AB_WIDTH; i++) y[i] = __builtin_atan2(y[i], x[i]);
    return y;
#else
    AB_VEC rise = ab_abs_f32(y), run = ab_abs_f32(x);
    ab_mask_f32 is_steep = rise > run;
    AB_VEC t = ab_select_f32(is_steep, run, rise) / ab_select_f32(is_steep, rise, run);
    t = ab_select_f32(rise == run, ab_select_f32(run == 0, AB_ALL(0), AB_ALL(1)), t);
    AB_VEC tail = AB_POLYNOMIAL(t * t, -0.00238699731f, 0.0135077714f, -0.0358715389f, 0.0625016944f, -0.0865688043f,
                                0.110337641f, -0.142785687f, 0.199997393f, -0.333333317f);
    AB_VEC angle = AB_FMA(t * t * t, tail, t);
    angle = ab_select_f32(is_steep, 1.57079633f - angle, angle);
    return ab_copysign_f32(ab_select_f32((ab_mask_f32)x < 0, 3.14159265f - angle, angle), y);
#endif
}

#include "lanes_derived.h"

#undef AB_BY_TYPE
#undef AB_FRACTION_BITS
#undef AB_EXPONENT_BIAS
#undef AB_ROUNDER
#undef AB_LN2_HIGH
#undef AB_LN2_LOW
#undef AB_ALL
#undef AB_FMA
#undef AB_POLYNOMIAL
