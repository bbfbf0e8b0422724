/* Operations on dense arrays that are not worth generating. One copy per process. */
#include <stdlib.h>

#include "core.h"
#include "panels.h"
#include "wide.h"

#if V_LANES == 16
/* Without a branch on the mask. It may write a vector's worth past the last place. */
static void places_in_row(i64 *places, const b8 *mask, i32 length) {
    for (i32 at = 0; at < length; at += V_LANES) {
        unsigned bits = ab_mask_bits_f32(v_load_b8(mask + at, v_count(length - at)));
        v_i32 found = __builtin_ia32_compresssi512_mask(ab_lane_numbers_f32() + at, ab_lane_numbers_f32(), bits);
        v_store_i64(places, v_i64_i32(found), V_LANES);
        places += __builtin_popcount(bits);
    }
}
#endif

int ab_nonzero(ab_context *cx, const b8 *mask, int rank, const i64 *sizes, ab_word *result) {
    i64 total = 1, count = 0, at = 0;
    for (int axis = 0; axis < rank; axis++) total *= sizes[axis];
    for (; at + V_LANES <= total; at += V_LANES)
        count += __builtin_popcount(ab_mask_bits_f32(v_load_b8(mask + at, V_LANES)));
    if (at < total) count += __builtin_popcount(ab_mask_bits_f32(v_load_b8(mask + at, total - at)));
    i64 *places = result[1].p = ab_new(cx, (ab_block **)&result->p, ab_times(count + V_LANES, rank * sizeof *places));
    if (!places) return 1;
    result[2].i64 = count, result[3].i64 = rank;
    if (!rank) return 0;
#if V_LANES == 16
    if (rank == 1 && total < 1 << 30) return places_in_row(places, mask, total), 0;
#endif
    i64 length = sizes[rank - 1], *next = places + rank - 1;
    for (i64 row = 0; row * length < total; row++, mask += length) {
        i64 *first = next;
        for (at = 0; at < length; at += V_LANES) {
            int n = v_count(length - at);
            for (unsigned bits = ab_mask_bits_f32(v_load_b8(mask + at, n)); bits; bits &= bits - 1, next += rank)
                *next = at + __builtin_ctz(bits);
        }
        for (i64 axis = 1, rest = row; axis < rank && first < next; rest /= sizes[rank - 1 - axis++])
            for (i64 *place = first, position = rest % sizes[rank - 1 - axis]; place < next; place += rank)
                place[-axis] = position;
    }
    return 0;
}

/* Squares are turned in registers where the columns are dense. */
#define TO_PANELS(T)                                                                                                 \
    static void square_##T(T *to, i64 to_row, const T *from, i64 row_step, i64 column_step, int high, int wide) {    \
        enum { W = AB_LANES_##T };                                                                                   \
        if (row_step == 1 && high == W && wide == W) {                                                               \
            ab_vec_##T square[W];                                                                                    \
            AB_UNROLL for (int j = 0; j < W; j++) square[j] = ab_load_##T(from + j * column_step);                   \
            ab_transpose_##T(square);                                                                                \
            AB_UNROLL for (int i = 0; i < W; i++) ab_store_##T(to + i * to_row, square[i]);                          \
            return;                                                                                                  \
        }                                                                                                            \
        for (int i = 0; i < high; i++, from += row_step)                                                             \
            ab_store_##T(to + i * to_row, column_step == 1 ? ab_load_part_##T(from, wide, 0)                         \
                                                           : ab_load_strided_##T(from, column_step, wide, 0));       \
    }                                                                                                                \
    static void panels_##T(T *to, const T *b, i64 full, i64 k, i64 n, i64 row_step, i64 column_step) {               \
        enum { W = AB_LANES_##T };                                                                                   \
        for (i64 column = 0; column < n; column += W) {                                                              \
            i64 first = column / full * full, width = least(full, (n - first + W - 1) / W * W);                      \
            for (i64 row = 0; row < k; row += W)                                                                     \
                square_##T(to + first * k + row * width + column - first, width,                                     \
                           b + row * row_step + column * column_step, row_step, column_step, least(W, k - row),      \
                           least(W, n - column));                                                                    \
        }                                                                                                            \
    }
static i64 least(i64 a, i64 b) { return a < b ? a : b; }
TO_PANELS(f32)
TO_PANELS(f64)

void *ab_panels(ab_context *cx, ab_block **slot, const void *b, int itemsize, i64 m, int narrow, i64 k, i64 n,
                i64 row_step, i64 column_step) {
    i64 bytes = k * (n * itemsize + AB_VECTOR_BYTES);
    void *to = NULL;
    if (slot) to = ab_new(cx, slot, bytes);
    else if (posix_memalign(&to, 64, bytes)) return ab_no_memory(cx), NULL;
    if (to && itemsize == 4) panels_f32(to, b, AB_PANEL(f32, m, narrow), k, n, row_step, column_step);
    else if (to) panels_f64(to, b, AB_PANEL(f64, m, narrow), k, n, row_step, column_step);
    return to;
}
