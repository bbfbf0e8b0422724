/* Copies a matrix into the panels of panels.h. One copy per process. */
#include <stdlib.h>

#include "core.h"
#include "panels.h"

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
