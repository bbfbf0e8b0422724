/* Small products of constant size, whose right operand has been copied into panels: runs of columns that are summed in
 * registers together, each stored row after row and padded with zeros to whole vectors. */
#ifndef AB_PANELS_H
#define AB_PANELS_H

#include "vector.h"

/* The columns of a panel, for a product of `m` rows. Eight sums at a time keep the multipliers busy.
 * A matrix that just overflows the first cache gets `narrow` panels, which are read forwards and backwards in turn, so
 * that each product begins with those that are still there. */
#define AB_PANEL_ROWS(m) ((m) < 4 ? (m) : 4)
#define AB_PANEL(T, m, narrow) (AB_LANES_##T * (narrow ? 2 : m == 1 ? 8 : m == 2 || AB_VECTOR_REGISTERS == 32 ? 4 : 3))

#define AB_PANEL_PRODUCT(T)                                                                                            \
    AB_INLINE void ab_panel_tile_##T(int rows, int columns, int k, const T *a, int64_t a_row, int64_t a_column,        \
                                     const T *panel, T *c, int c_row, const T *bias) {                                 \
        enum { W = AB_LANES_##T };                                                                                     \
        int vectors = (columns + W - 1) / W, count = rows * vectors;                                                   \
        int ways = count <= 2 && k % 4 == 0 ? 4 : count <= 4 && k % 2 == 0 ? 2 : 1;                                    \
        ab_vec_##T sums[16] = {{0}};                                                                                   \
        for (int at = 0, by_fours = ways == 4 && rows == 1 && a_column == 1; at < k; at += ways) {                     \
            ab_vec_##T four[4];                                                                                        \
            if (by_fours) ab_splat_four_##T(a + at, four);                                                             \
            AB_UNROLL for (int s = 0; s < ways * count; s++) {                                                         \
                int step = at + s / count, i = s % count / vectors, j = s % vectors;                                   \
                ab_vec_##T x = by_fours ? four[s / count] : ab_splat_##T(a[i * a_row + step * a_column]);              \
                sums[s] = ab_fma_##T(x, ab_load_##T(panel + (step * vectors + j) * W), sums[s]);                       \
            }                                                                                                          \
        }                                                                                                              \
        AB_UNROLL for (int s = 0; s < count; s++) {                                                                    \
            int i = s / vectors, j = s % vectors, used = j + 1 < vectors ? W : columns - j * W;                        \
            if (ways > 1) sums[s] += sums[count + s];                                                                  \
            if (ways > 2) sums[s] += sums[2 * count + s] + sums[3 * count + s];                                        \
            if (bias) sums[s] += ab_load_part_##T(bias + j * W, used, 0);                                              \
            ab_store_part_##T(c + i * c_row + j * W, sums[s], used);                                                   \
        }                                                                                                              \
    }                                                                                                                  \
    AB_INLINE void ab_panel_rows_##T(int m, int columns, int k, const T *a, int64_t a_row, int64_t a_column,           \
                                     const T *panel, T *c, int n, const T *bias) {                                     \
        int rows = AB_PANEL_ROWS(m), whole = m / rows * rows;                                                          \
        for (int i = 0; i < whole; i += rows)                                                                          \
            ab_panel_tile_##T(rows, columns, k, a + i * a_row, a_row, a_column, panel, c + i * n, n, bias);            \
        if (whole < m)                                                                                                 \
            ab_panel_tile_##T(m - whole, columns, k, a + whole * a_row, a_row, a_column, panel, c + whole * n, n,      \
                              bias);                                                                                   \
    }                                                                                                                  \
    /* c[m, n] = a[m, k] @ b + bias. The bias may be null. */                                                          \
    AB_INLINE void ab_panel_matmul_##T(int m, int n, int k, const T *a, int64_t a_row, int64_t a_column, const T *b,   \
                                       T *c, const T *bias, int narrow, int backwards) {                               \
        int width = AB_PANEL(T, m, narrow), whole = n / width * width;                                                 \
        for (int done = 0; done < whole; done += width) {                                                              \
            int j = narrow && backwards ? whole - width - done : done;                                                 \
            ab_panel_rows_##T(m, width, k, a, a_row, a_column, b + j * k, c + j, n, bias ? bias + j : bias);           \
        }                                                                                                              \
        if (whole < n)                                                                                                 \
            ab_panel_rows_##T(m, n - whole, k, a, a_row, a_column, b + whole * k, c + whole, n,                        \
                              bias ? bias + whole : bias);                                                             \
    }
AB_PANEL_PRODUCT(f32)
AB_PANEL_PRODUCT(f64)

#endif
