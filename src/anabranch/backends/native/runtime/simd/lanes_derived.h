/* The functions that follow from those of lanes_math.h, with the same precision. Only that file includes this. */

/* Exact for integers. */
AB_INLINE AB_VEC AB_TYPED(ab_exp2)(AB_VEC x) {
    AB_VEC limit = AB_ALL(AB_BY_TYPE(160, 1100)), zero;
    x = AB_TYPED(ab_larger)(-limit, AB_TYPED(ab_smaller)(limit, x));
    AB_VEC n = x + AB_ROUNDER - AB_ROUNDER, q = AB_TYPED(ab_exp_parts)((x - n) * (AB_REAL)0.6931471805599453, &zero);
    return AB_TYPED(ab_scaled)(q + 1, n + zero);
}

/* Exact for powers of two. */
AB_INLINE AB_VEC AB_TYPED(ab_log2)(AB_VEC x) {
    AB_VEC n, r = AB_TYPED(ab_log_parts)(x, &n);
    return AB_TYPED(ab_log_with_ends)(x, AB_FMA(r, AB_ALL(1.4426950408889634), n));
}

/* What the sum with 1 has lost comes back through the slope of the logarithm. */
AB_INLINE AB_VEC AB_TYPED(ab_log1p)(AB_VEC x) {
    AB_VEC sum = 1 + x, n, r = AB_TYPED(ab_log_parts)(sum, &n) + (x - (sum - 1)) / sum;
    r = AB_FMA(n, AB_ALL(AB_LN2_HIGH), AB_FMA(n, AB_ALL(AB_LN2_LOW), r));
    return AB_TYPED(ab_select)(x == 0, x, AB_TYPED(ab_log_with_ends)(sum, r));
}

/* A quarter of exp(x) - 1, which is still finite where twice that overflows. */
AB_INLINE AB_VEC AB_TYPED(ab_quarter_expm1)(AB_VEC x) {
    x = AB_TYPED(ab_larger)(AB_ALL(-40), AB_TYPED(ab_smaller)(AB_ALL(AB_BY_TYPE(89.5f, 710.6)), x));
    AB_VEC n, q = AB_TYPED(ab_exp_parts)(x, &n), scale = AB_TYPED(ab_power_of_two)(n - 2);
    return AB_FMA(q, scale, scale - (AB_REAL)0.25);
}

/* For a function that leaves tiny numbers as they are. */
AB_INLINE AB_VEC AB_TYPED(ab_unless_tiny)(AB_VEC x, AB_VEC result) {
    return AB_TYPED(ab_select)(AB_TYPED(ab_abs)(x) < (AB_REAL)0x1p-60, x, result);
}

AB_INLINE AB_VEC AB_TYPED(ab_expm1)(AB_VEC x) { return AB_TYPED(ab_unless_tiny)(x, 4 * AB_TYPED(ab_quarter_expm1)(x)); }

AB_INLINE AB_VEC AB_TYPED(ab_sinh)(AB_VEC x) {
    AB_VEC t = AB_TYPED(ab_quarter_expm1)(AB_TYPED(ab_abs)(x));
    return AB_TYPED(ab_unless_tiny)(x, AB_TYPED(ab_copysign)(t + t + t / (t + t + (AB_REAL)0.5), x));
}

AB_INLINE AB_VEC AB_TYPED(ab_cosh)(AB_VEC x) {
    AB_VEC half = 2 * AB_TYPED(ab_quarter_expm1)(AB_TYPED(ab_abs)(x)) + (AB_REAL)0.5;
    return half + (AB_REAL)0.25 / half;
}

/* log1p(near), or log(2 x) where the square in `near` might overflow. */
AB_INLINE AB_VEC AB_TYPED(ab_area)(AB_VEC x, AB_VEC near) {
    AB_MASK is_large = x > (AB_REAL)0x1p56;
    AB_VEC doubling = AB_TYPED(ab_select)(is_large, AB_ALL(0.6931471805599453), AB_ALL(0));
    return AB_TYPED(ab_log1p)(AB_TYPED(ab_select)(is_large, x, near)) + doubling;
}

AB_INLINE AB_VEC AB_TYPED(ab_asinh)(AB_VEC x) {
    AB_VEC size = AB_TYPED(ab_abs)(x), near = size + x * x / (1 + AB_TYPED(ab_sqrt)(AB_FMA(x, x, AB_ALL(1))));
    return AB_TYPED(ab_copysign)(AB_TYPED(ab_area)(size, near), x);
}

AB_INLINE AB_VEC AB_TYPED(ab_acosh)(AB_VEC x) {
    AB_VEC result = AB_TYPED(ab_area)(x, x - 1 + AB_TYPED(ab_sqrt)((x - 1) * (x + 1)));
    return AB_TYPED(ab_select)(x < 1, AB_ALL(__builtin_nan("")), result);
}

AB_INLINE AB_VEC AB_TYPED(ab_atanh)(AB_VEC x) {
    AB_VEC size = AB_TYPED(ab_abs)(x);
    return AB_TYPED(ab_copysign)(AB_TYPED(ab_log1p)((size + size) / (1 - size)) / 2, x);
}

AB_INLINE AB_VEC AB_TYPED(ab_tan)(AB_VEC x) { return AB_TYPED(ab_sin)(x) / AB_TYPED(ab_cos)(x); }

#if !AB_WIDE
/* (1 + 2 x) exp(x x) erfc(x) is smooth in (x - 2) / (x + 2). The square of x's first 12 bits is exact. */
AB_INLINE AB_VEC ab_erfc_f32(AB_VEC x) {
    AB_VEC size = ab_smaller_f32(AB_ALL(10.1f), ab_abs_f32(x)), head = (AB_VEC)((AB_MASK)size & -0x1000), zero;
    AB_VEC t = ab_select_f32(size < 2, size * 2 / (size + 2) - 1, 1 - 4 / (size + 2));
    AB_VEC smooth = AB_POLYNOMIAL(t, 2.33502471e-05f, -0.000369445531f, -0.00125115798f, 0.0012787801f, 0.0086382057f,
                                  -0.00804668875f, -0.0542052235f, 0.164053471f, -0.166031351f, -0.0927639095f, 0.27697839f);
    AB_VEC rest = ab_exp_parts_f32((head - size) * (head + size), &zero);
    AB_VEC tail = ab_exp_f32(-head * head) * ((1 + AB_FMA(smooth, rest, smooth + rest)) / (1 + 2 * size));
    return ab_select_f32(x < 0, 2 - tail, tail);
}

/* The derivative of the GELU, within a rounding or two of 1. One density serves both its terms, since the normal
 * distribution's tail is that times a polynomial in 1 / (1 + p |x|): formula 26.2.17 of Abramowitz and Stegun. */
AB_INLINE AB_VEC ab_gelu_slope_f32(AB_VEC x) {
    AB_VEC size = ab_abs_f32(x), t = 1 / AB_FMA(size, AB_ALL(0.2316419f), AB_ALL(1));
    AB_VEC ratio = AB_POLYNOMIAL(t, 1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f);
    AB_VEC below = 0.39894228f * AB_FMA(ratio, t, -size) * ab_exp_term_f32(-0.5f * x * x);
    return ab_select_f32(x < 0, below, 1 - below);
}

AB_INLINE AB_VEC ab_atan_f32(AB_VEC x) { return ab_atan2_f32(x, AB_ALL(1)); }
AB_INLINE AB_VEC ab_asin_f32(AB_VEC x) { return ab_atan2_f32(x, ab_sqrt_f32((1 - x) * (1 + x))); }
AB_INLINE AB_VEC ab_acos_f32(AB_VEC x) { return ab_atan2_f32(ab_sqrt_f32((1 - x) * (1 + x)), x); }
#endif
