/* Vectors of uint8, int8 and int16. Their lanes hold int32, so only a load or a store changes the width, and a cast
 * from int32 only wraps around. Only wide.h includes this. */

typedef v_i32 v_u8, v_i8, v_i16;

AB_INLINE v_u8 v_u8_i32(v_i32 x) { return x & 0xFF; }
AB_INLINE v_i8 v_i8_i32(v_i32 x) { return (v_i32)((v_u32)x << 24) >> 24; }
AB_INLINE v_i16 v_i16_i32(v_i32 x) { return (v_i32)((v_u32)x << 16) >> 16; }

AB_INLINE v_i32 v_load_shorts(const void *p, int n) { return (v_i32)V_FROM_8("vpmovzxwd", v_load_u16(p, n), v_u32); }
AB_INLINE void v_store_shorts(void *p, v_i32 x, int n) { v_store_u16(p, __builtin_convertvector(x, v_u16), n); }

/* S is the signed type of that width. */
#define V_SMALL_INTEGER(T, elements, S)                                                                              \
    AB_INLINE v_##T v_splat_##T(T x) { return v_splat_i32(x); }                                                      \
    AB_INLINE v_##T v_load_##T(const T *p, int n) { return v_##T##_i32(v_load_##elements(p, n)); }                   \
    AB_INLINE void v_store_##T(T *p, v_##T x, int n) { v_store_##elements(p, v_##S##_i32(x), n); }                   \
    static __attribute__((unused, noinline)) v_##T v_gather_##T(const T *p, v_i64 at, int n) {                       \
        v_i32 x = {0};                                                                                               \
        AB_UNROLL for (int lane = 0; lane < V_LANES; lane++) if (lane < n) x[lane] = p[V_LANE(i64, at, lane)];       \
        return x;                                                                                                    \
    }                                                                                                                \
    V_STRIDED(T, i32, )
V_SMALL_INTEGER(u8, bytes, i8) V_SMALL_INTEGER(i8, bytes, i8) V_SMALL_INTEGER(i16, shorts, i16)
