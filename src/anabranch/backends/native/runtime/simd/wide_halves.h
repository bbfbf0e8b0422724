/* Vectors of float16 and bfloat16. Their lanes hold float32, so only a load or a store changes the width, and a cast
 * from float32 only rounds. Only wide.h includes this. */

typedef struct { v_f32 wide; } v_f16;
typedef struct { v_f32 wide; } v_bf16;
typedef ab_bits_f32 v_u32;
typedef uint16_t v_u16 __attribute__((vector_size(2 * V_LANES), aligned(2)));

#if V_LANES == 16 && defined(__AVX512BW__) && defined(__AVX512VL__)
typedef short v_shorts __attribute__((vector_size(32)));
AB_INLINE v_u16 v_load_u16(const void *p, int n) {
    if (__builtin_constant_p(n) && n == V_LANES) return *(const v_u16 *)p;
    return (v_u16)__builtin_ia32_loaddquhi256_mask(p, (v_shorts){0}, (1u << n) - 1);
}
AB_INLINE void v_store_u16(void *p, v_u16 x, int n) {
    if (__builtin_constant_p(n) && n == V_LANES) *(v_u16 *)p = x;
    else __builtin_ia32_storedquhi256_mask(p, (v_shorts)x, (1u << n) - 1);
}
#else
AB_INLINE v_u16 v_load_u16(const void *p, int n) {
    if (n == V_LANES) return *(const v_u16 *)p;
    v_u16 x = {0};
    for (int lane = 0; lane < n; lane++) x[lane] = ((const uint16_t *)p)[lane];
    return x;
}
AB_INLINE void v_store_u16(void *p, v_u16 x, int n) {
    if (n == V_LANES) *(v_u16 *)p = x;
    else
        for (int lane = 0; lane < n; lane++) ((uint16_t *)p)[lane] = x[lane];
}
#endif

/* Between vectors and the bits that memory holds. */
AB_INLINE v_f32 v_unpack_bf16(v_u16 bits) { return (v_f32)(V_FROM_8("vpmovzxwd", bits, v_u32) << 16); }
AB_INLINE v_u16 v_pack_bf16(v_f32 rounded) { return __builtin_convertvector((v_u32)rounded >> 16, v_u16); }

#if V_LANES == 16 || (V_LANES == 8 && defined(__F16C__))
AB_INLINE v_f32 v_unpack_f16(v_u16 bits) { return V_BY_HAND("vcvtph2ps", bits, v_f32); }
AB_INLINE v_u16 v_pack_f16(v_f32 x) { return V_BY_HAND("vcvtps2ph $0,", x, v_u16); }
#else /* As in halves.h. */
AB_INLINE v_f32 v_unpack_f16(v_u16 bits) {
    v_u32 whole = __builtin_convertvector(bits, v_u32);
    v_i32 size = (v_i32)(whole & 0x7FFF);
    v_u32 normal = ((v_u32)size << 13) + AB_F16_REBIAS + ((v_u32)(size >= 0x7C00) & AB_F16_REBIAS);
    v_f32 magnitude = ab_select_f32(size < 0x400, v_f32_i32(size) * 0x1p-24f, (v_f32)normal);
    return (v_f32)((v_u32)magnitude | (whole & 0x8000) << 16);
}
AB_INLINE v_u16 v_pack_f16(v_f32 x) {
    v_u32 size = (v_u32)ab_abs_f32(x), normal = (size - AB_F16_REBIAS + 0xFFF + (size >> 13 & 1)) >> 13;
    v_i32 subnormal = (v_i32)((v_u32)((v_f32)size + 0.5f) - ab_bits_of(0.5f));
    v_i32 finite = v_where_i32(size < AB_F16_LEAST_NORMAL, subnormal, (v_i32)normal);
    v_i32 bits = v_where_i32(size < AB_F16_TOO_LARGE, finite, 0x7C00 | ((x != x) & 0x200));
    return __builtin_convertvector((v_u32)bits | ((v_u32)x >> 16 & 0x8000), v_u16);
}
#endif

AB_INLINE v_f16 v_f16_f32(v_f32 x) { return (v_f16){v_unpack_f16(v_pack_f16(x))}; }
AB_INLINE v_bf16 v_bf16_f32(v_f32 x) {
    v_u32 bits = (v_u32)x;
    return (v_bf16){(v_f32)(((bits + 0x7FFF + (bits >> 16 & 1)) | (v_u32)(x != x)) & 0xFFFF0000)};
}

#define V_HALF_PRECISION(T)                                                                                          \
    AB_INLINE v_f32 v_f32_##T(v_##T x) { return x.wide; }                                                            \
    AB_INLINE v_##T v_splat_##T(T x) { return (v_##T){ab_splat_f32(s_f32_##T(x))}; }                                 \
    AB_INLINE v_##T v_where_##T(v_b8 c, v_##T a, v_##T b) { return (v_##T){ab_select_f32(c, a.wide, b.wide)}; }      \
    AB_INLINE v_##T v_load_##T(const T *p, int n) { return (v_##T){v_unpack_##T(v_load_u16(p, n))}; }                \
    AB_INLINE void v_store_##T(T *p, v_##T x, int n) { v_store_u16(p, v_pack_##T(x.wide), n); }                      \
    static __attribute__((unused, noinline)) v_##T v_gather_##T(const T *p, v_i64 at, int n) {                       \
        v_u16 bits = {0};                                                                                            \
        for (int lane = 0; lane < n; lane++) bits[lane] = p[V_LANE(i64, at, lane)].bits;                             \
        return (v_##T){v_unpack_##T(bits)};                                                                          \
    }                                                                                                                \
    V_STRIDED(T, f32, s_##T##_f32)
V_HALF_PRECISION(f16) V_HALF_PRECISION(bf16)
