/* The basic vector functions of one float type. Only vector.h includes this, once for each type. */

#if AB_WIDE
#define AB_X86(before, after) before##pd##after
#define AB_PACKED "pd"
#else
#define AB_X86(before, after) before##ps##after
#define AB_PACKED "ps"
#endif

AB_INLINE AB_VEC AB_TYPED(ab_splat)(AB_REAL x) { return x - (AB_VEC){0}; }

/* 0, 1, 2, ... */
AB_INLINE AB_MASK AB_TYPED(ab_lane_numbers)(void) {
    AB_MASK numbers = {0};
    AB_UNROLL for (int i = 0; i < AB_WIDTH; i++) numbers[i] = i;
    return numbers;
}

/* The mask of the first `count` lanes. */
AB_INLINE AB_MASK AB_TYPED(ab_first_lanes)(int count) { return AB_TYPED(ab_lane_numbers)() < count; }

AB_INLINE AB_VEC AB_TYPED(ab_select)(AB_MASK mask, AB_VEC yes, AB_VEC no) {
    return (AB_VEC)((mask & (AB_MASK)yes) | (~mask & (AB_MASK)no));
}

/* Loads and stores need only the alignment of an element. */
AB_INLINE AB_VEC AB_TYPED(ab_load)(const AB_REAL *from) {
    typedef AB_REAL loose __attribute__((vector_size(AB_VECTOR_BYTES), aligned(sizeof(AB_REAL))));
    return *(const loose *)from;
}

AB_INLINE void AB_TYPED(ab_store)(AB_REAL *to, AB_VEC x) {
    typedef AB_REAL loose __attribute__((vector_size(AB_VECTOR_BYTES), aligned(sizeof(AB_REAL))));
    *(loose *)to = x;
}

/* For a vector that several products use. GCC would load it again for each, and loads are what limits them. */
AB_INLINE AB_VEC AB_TYPED(ab_in_register)(AB_VEC x) {
#if AB_VECTOR_BYTES > 16
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* Each of four neighbours in all lanes. Where loads are what limits a product, one of them does for all four. */
AB_INLINE void AB_TYPED(ab_splat_four)(const AB_REAL *from, AB_VEC *to) {
#if AB_VECTOR_BYTES == 64 && !AB_WIDE
    __asm__("vbroadcastf32x4 %4, %3; vpermilps $0, %3, %0; vpermilps $0x55, %3, %1; vpermilps $0xaa, %3, %2;"
            "vpermilps $0xff, %3, %3"
            : "=v"(to[0]), "=v"(to[1]), "=v"(to[2]), "=v"(to[3]) : "m"(*(const float (*)[4])from));
#else
    AB_UNROLL for (int i = 0; i < 4; i++) to[i] = AB_TYPED(ab_splat)(from[i]);
#endif
}

/* Before AVX-512, a branch around the access to part of a vector costs less than its mask. */
#define AB_IS_WHOLE(count)                                                                                           \
    ((__builtin_constant_p(count) || AB_VECTOR_BYTES < 64) && __builtin_expect(count == AB_WIDTH, 1))

/* The first `count` lanes, from none to all, and `fill` in the others. No memory past them is touched. */
AB_INLINE AB_VEC AB_TYPED(ab_load_part)(const AB_REAL *from, int count, AB_REAL fill) {
    AB_VEC x = AB_TYPED(ab_splat)(fill);
    if (AB_IS_WHOLE(count)) return AB_TYPED(ab_load)(from);
#if AB_VECTOR_BYTES == 64
    return AB_X86(__builtin_ia32_loadu, 512_mask)(from, x, (1u << count) - 1);
#elif AB_VECTOR_BYTES == 32
    AB_MASK mask = AB_TYPED(ab_first_lanes)(count);
    typedef __typeof__(__builtin_choose_expr(AB_WIDE, 0LL, 0)) operand __attribute__((vector_size(32)));
    return AB_TYPED(ab_select)(mask, AB_X86(__builtin_ia32_maskload, 256)((const AB_VEC *)from, (operand)mask), x);
#else
    AB_UNROLL for (int i = 0; i < AB_WIDTH; i++) if (i < count) x[i] = from[i];
    return x;
#endif
}

AB_INLINE void AB_TYPED(ab_store_part)(AB_REAL *to, AB_VEC x, int count) {
    if (AB_IS_WHOLE(count)) {
        AB_TYPED(ab_store)(to, x);
        return;
    }
#if AB_VECTOR_BYTES == 64
    AB_X86(__builtin_ia32_storeu, 512_mask)(to, x, (1u << count) - 1);
#else
    AB_UNROLL for (int i = 0; i < AB_WIDTH; i++) if (i < count) to[i] = x[i];
#endif
}

/* As `ab_load_part`, from elements that lie `step` apart. */
AB_INLINE AB_VEC AB_TYPED(ab_load_strided)(const AB_REAL *from, int64_t step, int count, AB_REAL fill) {
    AB_VEC x = AB_TYPED(ab_splat)(fill);
    for (int i = 0; i < count; i++) x[i] = from[i * step];
    return x;
}

/* a * b + c, with one rounding where the host can. The compiler is told never to fuse these on its own. */
AB_INLINE AB_VEC AB_TYPED(ab_fma)(AB_VEC a, AB_VEC b, AB_VEC c) {
#if AB_HAS_BUILTIN(__builtin_elementwise_fma) && (defined(__FMA__) || defined(__aarch64__))
    return __builtin_elementwise_fma(a, b, c);
#elif AB_VECTOR_BYTES == 64
    return AB_X86(__builtin_ia32_vfmadd, 512_mask)(a, b, c, -1, 4);
#elif AB_VECTOR_BYTES == 32
    return AB_X86(__builtin_ia32_vfmadd, 256)(a, b, c);
#elif defined(__aarch64__)
    __asm__(
#if AB_WIDE
        "fmla %0.2d, %1.2d, %2.2d"
#else
        "fmla %0.4s, %1.4s, %2.4s"
#endif
        : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    return a * b + c;
#endif
}

AB_INLINE AB_MASK AB_TYPED(ab_sign_bit)(void) { return (AB_MASK)AB_TYPED(ab_splat)(-0.0); }

AB_INLINE AB_VEC AB_TYPED(ab_abs)(AB_VEC x) { return (AB_VEC)((AB_MASK)x & ~AB_TYPED(ab_sign_bit)()); }

AB_INLINE AB_VEC AB_TYPED(ab_copysign)(AB_VEC x, AB_VEC sign) {
    return AB_TYPED(ab_select)(AB_TYPED(ab_sign_bit)(), sign, x);
}

/* `a > b ? a : b` and `a < b ? a : b`: one instruction, which gives b where either is NaN. */
AB_INLINE AB_VEC AB_TYPED(ab_larger)(AB_VEC a, AB_VEC b) {
#if AB_VECTOR_BYTES > 16
    AB_VEC result;
    __asm__("vmax" AB_PACKED " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
    return result;
#else
    return AB_TYPED(ab_select)(a > b, a, b);
#endif
}

AB_INLINE AB_VEC AB_TYPED(ab_smaller)(AB_VEC a, AB_VEC b) {
#if AB_VECTOR_BYTES > 16
    AB_VEC result;
    __asm__("vmin" AB_PACKED " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
    return result;
#else
    return AB_TYPED(ab_select)(a < b, a, b);
#endif
}

/* PyTorch's maximum and minimum, which pass NaN on. In a fold, put the running value second: its path is shorter. */
AB_INLINE AB_VEC AB_TYPED(ab_max)(AB_VEC a, AB_VEC b) {
    return (AB_VEC)((AB_MASK)AB_TYPED(ab_larger)(a, b) | (a != a));
}

AB_INLINE AB_VEC AB_TYPED(ab_min)(AB_VEC a, AB_VEC b) {
    return (AB_VEC)((AB_MASK)AB_TYPED(ab_smaller)(a, b) | (a != a));
}

AB_INLINE AB_VEC AB_TYPED(ab_sqrt)(AB_VEC x) {
#if AB_VECTOR_BYTES > 16
    __asm__("vsqrt" AB_PACKED " %1, %0" : "=v"(x) : "v"(x));
#else
    AB_UNROLL for (int i = 0; i < AB_WIDTH; i++) x[i] = AB_WIDE ? __builtin_sqrt(x[i]) : __builtin_sqrtf(x[i]);
#endif
    return x;
}

/* Lane i of the result is lane `f(i, n)` of a followed by b. */
#undef AB_SHUFFLE
#undef AB_EACH_LANE
#if AB_WIDTH == 2
#define AB_EACH_LANE(f, n) f(0, n), f(1, n)
#elif AB_WIDTH == 4
#define AB_EACH_LANE(f, n) f(0, n), f(1, n), f(2, n), f(3, n)
#elif AB_WIDTH == 8
#define AB_EACH_LANE(f, n) f(0, n), f(1, n), f(2, n), f(3, n), f(4, n), f(5, n), f(6, n), f(7, n)
#else
#define AB_EACH_LANE(f, n)                                                                                           \
    f(0, n), f(1, n), f(2, n), f(3, n), f(4, n), f(5, n), f(6, n), f(7, n), f(8, n), f(9, n), f(10, n), f(11, n),      \
        f(12, n), f(13, n), f(14, n), f(15, n)
#endif
#if defined(__clang__)
#define AB_SHUFFLE(a, b, f, n) __builtin_shufflevector(a, b, AB_EACH_LANE(f, n))
#else
#define AB_SHUFFLE(a, b, f, n) __builtin_shuffle(a, b, (AB_MASK){AB_EACH_LANE(f, n)})
#endif
#define AB_PARTNER(i, n) ((i ^ n) % AB_WIDTH)
#define AB_EVERY_SECOND(i, n) (2 * i + n)

/* The even or the odd lanes of a followed by b. */
AB_INLINE AB_VEC AB_TYPED(ab_evens)(AB_VEC a, AB_VEC b) { return AB_SHUFFLE(a, b, AB_EVERY_SECOND, 0); }
AB_INLINE AB_VEC AB_TYPED(ab_odds)(AB_VEC a, AB_VEC b) { return AB_SHUFFLE(a, b, AB_EVERY_SECOND, 1); }

#define AB_MIRRORED(i, n) (AB_WIDTH - 1 - i)
AB_INLINE AB_VEC AB_TYPED(ab_reversed)(AB_VEC x) { return AB_SHUFFLE(x, x, AB_MIRRORED, 0); }

/* Every second, third or fourth of `step` vectors' lanes, from the first on. */
#define AB_THIRDS(i, n) (3 * i < 2 * AB_WIDTH ? (n ? i : 3 * i) : (3 * i - AB_WIDTH) * n)
AB_INLINE AB_VEC AB_TYPED(ab_every)(int step, const AB_VEC *x) {
    if (step == 3) return AB_SHUFFLE(AB_SHUFFLE(x[0], x[1], AB_THIRDS, 0), x[2], AB_THIRDS, 1);
    AB_VEC evens = AB_TYPED(ab_evens)(x[0], x[1]);
    return step == 2 ? evens : AB_TYPED(ab_evens)(evens, AB_TYPED(ab_evens)(x[2], x[3]));
}

/* Transpose a square of as many vectors as there are lanes. Shuffles inside blocks of 16 bytes are the quick ones,
 * so the small squares that those form are transposed first, and then change places. */
#define AB_BLOCK (AB_WIDE ? 2 : 4)
#define AB_ZIP_IN_BLOCKS(i, n) (i - i % AB_BLOCK + i % AB_BLOCK / 2 + i % 2 * AB_WIDTH + n * AB_BLOCK / 2)
#define AB_PICK_BLOCKS(i, n) ((i / AB_BLOCK * 2 + n) * AB_BLOCK + i % AB_BLOCK)
AB_INLINE void AB_TYPED(ab_transpose)(AB_VEC *rows) {
    AB_UNROLL for (int round = 0; round < __builtin_ctz(AB_WIDTH); round++) {
        AB_VEC next[AB_WIDTH];
        AB_UNROLL for (int pair = 0; pair < AB_WIDTH / 2; pair++) {
            if (1 << round < AB_BLOCK) {
                int at = pair / (AB_BLOCK / 2) * AB_BLOCK + pair % (AB_BLOCK / 2);
                next[2 * pair] = AB_SHUFFLE(rows[at], rows[at + AB_BLOCK / 2], AB_ZIP_IN_BLOCKS, 0);
                next[2 * pair + 1] = AB_SHUFFLE(rows[at], rows[at + AB_BLOCK / 2], AB_ZIP_IN_BLOCKS, 1);
            } else {
                int at = pair / AB_BLOCK * 2 * AB_BLOCK + pair % AB_BLOCK;
                next[pair] = AB_SHUFFLE(rows[at], rows[at + AB_BLOCK], AB_PICK_BLOCKS, 0);
                next[pair + AB_WIDTH / 2] = AB_SHUFFLE(rows[at], rows[at + AB_BLOCK], AB_PICK_BLOCKS, 1);
            }
        }
        AB_UNROLL for (int i = 0; i < AB_WIDTH; i++) rows[i] = next[i];
    }
}

/* Lane i of the result is the sum of vector i, for a `count` that is a power of two. The vectors are overwritten. */
#define AB_PICK_IN_BLOCKS(i, n) (i - i % AB_BLOCK + (2 * i + n) % AB_BLOCK + 2 * i / AB_BLOCK % 2 * AB_WIDTH)
#define AB_ADD_PAIRS(a, b, pick) (AB_SHUFFLE(a, b, pick, 0) + AB_SHUFFLE(a, b, pick, 1))
AB_INLINE AB_VEC AB_TYPED(ab_sum_each)(AB_VEC *sums, int count) {
    AB_UNROLL for (int round = 0; round < __builtin_ctz(AB_WIDTH); round++) {
        int left = count >> round, pairs = left > 1 ? left / 2 : 1;
        AB_UNROLL for (int i = 0; i < pairs; i++) {
            AB_VEC a = sums[2 * i], b = left > 1 ? sums[2 * i + 1] : a;
            if (1 << round < AB_BLOCK) sums[i] = AB_ADD_PAIRS(a, b, AB_PICK_IN_BLOCKS);
            else sums[i] = AB_ADD_PAIRS(a, b, AB_PICK_BLOCKS);
        }
    }
    return sums[0];
}

/* Folds across the lanes. */
#define AB_FOLD(name, step)                                                                                          \
    AB_INLINE AB_REAL AB_TYPED(name)(AB_VEC a) {                                                                     \
        AB_VEC b;                                                                                                    \
        if (AB_WIDTH > 8) b = AB_SHUFFLE(a, a, AB_PARTNER, 8), a = step;                                             \
        if (AB_WIDTH > 4) b = AB_SHUFFLE(a, a, AB_PARTNER, 4), a = step;                                             \
        if (AB_WIDTH > 2) b = AB_SHUFFLE(a, a, AB_PARTNER, 2), a = step;                                             \
        b = AB_SHUFFLE(a, a, AB_PARTNER, 1), a = step;                                                               \
        return a[0];                                                                                                 \
    }
AB_FOLD(ab_fold_sum, a + b)
AB_FOLD(ab_fold_prod, a * b)
AB_FOLD(ab_fold_max, AB_TYPED(ab_max)(a, b))
AB_FOLD(ab_fold_min, AB_TYPED(ab_min)(a, b))

/* Bit i of the result tells whether lane i of the mask is set. */
AB_INLINE unsigned AB_TYPED(ab_mask_bits)(AB_MASK mask) {
#if AB_VECTOR_BYTES == 64 && AB_WIDE
    typedef long long operand __attribute__((vector_size(64)));
    return __builtin_ia32_cvtq2mask512((operand)mask);
#elif AB_VECTOR_BYTES == 64
    return __builtin_ia32_cvtd2mask512(mask);
#elif AB_VECTOR_BYTES == 32
    return AB_X86(__builtin_ia32_movmsk, 256)((AB_VEC)mask);
#else
    unsigned bits = 0;
    AB_UNROLL for (int i = 0; i < AB_WIDTH; i++) bits |= (unsigned)(mask[i] & 1) << i;
    return bits;
#endif
}

#undef AB_ADD_PAIRS
#undef AB_BLOCK
#undef AB_FOLD
#undef AB_IS_WHOLE
#undef AB_X86
#undef AB_PACKED
#undef AB_SHUFFLE
#undef AB_EACH_LANE
