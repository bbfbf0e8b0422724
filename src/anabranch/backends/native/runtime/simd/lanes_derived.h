/* The functions that follow from those of lanes_math.h, with the same precision. Only that file includes this. */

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
AB_INLINE AB_VEC ab_atan_f32(AB_VEC x) { return ab_atan2_f32(x, AB_ALL(1)); }
AB_INLINE AB_VEC ab_asin_f32(AB_VEC x) { return ab_atan2_f32(x, ab_sqrt_f32((1 - x) * (1 + x))); }
AB_INLINE AB_VEC ab_acos_f32(AB_VEC x) { return ab_atan2_f32(ab_sqrt_f32((1 - x) * (1 + x)), x); }
#endif
