/* Powers, remainders and lgamma of float32, computed in float64. So whatever has an exact result gets it, as
 * 10 ** 2 does. Only wide.h includes this. */

/* Horner's rule on pairs of terms, in both halves at once: one long chain of steps would leave the processor idle. */
AB_INLINE void v_polynomials(half_f64 *x, const f64 *coefficients, int count) {
    half_f64 sums[2];
    AB_UNROLL for (int i = 0; i < count; i += 2) AB_UNROLL for (int half = 0; half < 2; half++) {
        half_f64 pair = ab_horner_f64(x[half], coefficients + i, 2);
        sums[half] = i ? ab_fma_f64(sums[half], x[half] * x[half], pair) : pair;
    }
    x[0] = sums[0], x[1] = sums[1];
}

/* For positive, finite sizes. It has 9 digits or more before it is rounded. */
AB_INLINE v_f32 v_power_of_size(v_f32 size, v_f32 y) {
    static const f64 odd[] = {2 / 11., 2 / 9., 2 / 7., 2 / 5., 2 / 3., 2};
    static const f64 series[] = {1 / 362880., 1 / 40320., 1 / 5040., 1 / 720., 1 / 120., 1 / 24., 1 / 6., 0.5, 1, 1};
    const f64 rounder = 0x1.8p52, ln2 = 0.6931471805599453;
    const ab_bits_f64 one = (ab_bits_f64)ab_splat_f64(1), root = (ab_bits_f64)ab_splat_f64(0.7071067811865476);
    v_f64 sizes = v_f64_f32(size), exponents = v_f64_f32(y);
    half_f64 whole[2], ratio[2], x[2];
    AB_UNROLL for (int half = 0; half < 2; half++) {
        ab_bits_f64 bits = (ab_bits_f64)(half ? sizes.high : sizes.low), exponent = (bits + (one - root)) >> 52;
        half_f64 fraction = (half_f64)(bits - (exponent << 52) + one);
        whole[half] = (half_f64)(exponent + (ab_bits_f64)ab_splat_f64(rounder)) - (rounder + 1023);
        ratio[half] = (fraction - 1) / (fraction + 1), x[half] = ratio[half] * ratio[half];
    }
    v_polynomials(x, odd, 6);
    AB_UNROLL for (int half = 0; half < 2; half++) {
        half_f64 power = ab_fma_f64(ratio[half] * (1 / ln2), x[half], whole[half]);
        power *= half ? exponents.high : exponents.low;
        power = ab_larger_f64(ab_splat_f64(-200), ab_smaller_f64(ab_splat_f64(200), power));
        whole[half] = power + rounder - rounder, x[half] = (power - whole[half]) * ln2;
    }
    v_polynomials(x, series, 10);
    return v_f32_f64((v_f64){x[0] * ab_power_of_two_f64(whole[0]), x[1] * ab_power_of_two_f64(whole[1])});
}

static __attribute__((unused, noinline)) v_f32 v_pow_f32(v_f32 x, v_f32 y) {
    v_f32 size = ab_abs_f32(x), one = v_splat_f32(1), infinity = v_splat_f32(__builtin_inff());
    v_f32 result = v_power_of_size(size, y);
    if (!ab_mask_bits_f32(~((x > 0) & (x < infinity) & (ab_abs_f32(y) < infinity)))) return result;
    v_f32 extreme = v_where_f32((size == 0) ^ (y > 0), infinity, one - 1);
    result = v_where_f32((size == 0) | (size == infinity), extreme, result);
    v_b8 is_whole = v_round_f32(y) == y, is_odd = is_whole & (v_round_f32(y / 2) != y / 2);
    result = v_where_f32(size == 1, one, result);
    result = v_where_f32(is_odd, ab_copysign_f32(result, x), result);
    result = v_where_f32((x != x) | (y != y) | ((x < 0) & (size < infinity) & ~is_whole), infinity - infinity, result);
    return v_where_f32((y == 0) | (x == 1), one, result);
}

/* A quotient of up to 26 bits leaves an exact remainder. */
AB_INLINE half_f64 v_rest(half_f64 a, half_f64 b) { return a - v_trunc_f64(a / b) * b; }

static __attribute__((unused, noinline)) v_f32 v_fmod_f32(v_f32 a, v_f32 b) {
    v_f64 wide_a = v_f64_f32(a), wide_b = v_f64_f32(b);
    v_f32 rest = ab_copysign_f32(v_f32_f64(W_ZIP(f64, v_rest, wide_a, wide_b)), a);
    unsigned others = ab_mask_bits_f32(~((ab_abs_f32(a / b) < 0x1p26f) & (ab_abs_f32(b) < __builtin_inff())));
    for (; others; others &= others - 1) {
        int lane = __builtin_ctz(others);
        rest[lane] = __builtin_fmodf(a[lane], b[lane]);
    }
    return rest;
}

/* These follow `s_mod_f32` and `s_floordiv_f32`. */
AB_INLINE v_f32 v_mod_f32(v_f32 a, v_f32 b) {
    v_f32 rest = v_fmod_f32(a, b);
    return v_where_f32((rest != 0) & ((b < 0) ^ (rest < 0)), rest + b, rest);
}

AB_INLINE v_f32 v_floordiv_f32(v_f32 a, v_f32 b) {
    v_f32 rest = v_fmod_f32(a, b), whole = (a - rest) / b;
    whole = v_where_f32((rest != 0) & ((b < 0) ^ (rest < 0)), whole - 1, whole);
    v_f32 low = v_floor_f32(whole), near = v_where_f32(whole - low > 0.5f, low + 1, low);
    return v_where_f32(b == 0, a / b, v_where_f32(whole == 0, ab_copysign_f32(v_splat_f32(0), a / b), near));
}

/* Stirling's series at x + 8, less the logarithm of the eight factors between. */
AB_INLINE half_f64 v_stirling(half_f64 x) {
    static const f64 series[] = {-691 / 360360., 1 / 1188., -1 / 1680., 1 / 1260., -1 / 360., 1 / 12.};
    half_f64 z = x + 8, step = 1 / z, ends = x * (x + 7), factors = ends * (ends + 6) * ((ends + 10) * (ends + 12));
    half_f64 tail = ab_fma_f64(ab_horner_f64(step * step, series, 6), step, 0.9189385332046727 - z);
    return ab_fma_f64(z - 0.5, ab_log_f64(z), tail) - ab_log_f64(factors);
}

static __attribute__((unused, noinline)) v_f32 v_lgamma_f32(v_f32 x) {
    v_f64 wide = v_f64_f32(x);
    v_f32 result = v_f32_f64((v_f64){v_stirling(wide.low), v_stirling(wide.high)});
    result = v_where_f32((x == 1) | (x == 2), v_splat_f32(0), result);
    for (unsigned others = ab_mask_bits_f32(~((x > 0) & (x < 1e30f))); others; others &= others - 1) {
        int lane = __builtin_ctz(others);
        result[lane] = __builtin_lgammaf(x[lane]);
    }
    return result;
}
