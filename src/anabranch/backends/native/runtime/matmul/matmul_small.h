/* Products that inline into their caller. Only matmul.h includes this, once for each float type. */

/* `count` lanes of one row of c, plus the bias if there is one. */
AB_INLINE void AB_TYPED(ab_store_biased)(AB_REAL *c, int64_t column, AB_VEC x, int count, const AB_REAL *bias) {
    AB_TYPED(ab_store_part)(c + column, bias ? x + AB_TYPED(ab_load_part)(bias + column, count, 0) : x, count);
}

/* `rows` rows (at most 3) by `columns` columns (at most 8, and at most the lanes) of c, as dot products. */
AB_INLINE void AB_TYPED(ab_dot_tile)(int rows, int columns, int64_t k, const AB_REAL *a, int64_t a_row,
                                     const AB_REAL *b, int64_t b_column, AB_REAL *c, int64_t c_row,
                                     const AB_REAL *bias) {
    AB_VEC sums[3][8] = {{{0}}}, x[3];
    int64_t at = 0;
#define AB_ADD_PRODUCTS(lanes)                                                                                       \
    AB_UNROLL for (int i = 0; i < rows; i++) x[i] = AB_TYPED(ab_load_part)(a + i * a_row + at, lanes, 0);            \
    AB_UNROLL for (int j = 0; j < columns; j++) {                                                                    \
        AB_VEC y = AB_TYPED(ab_load_part)(b + j * b_column + at, lanes, 0);                                          \
        AB_UNROLL for (int i = 0; i < rows; i++) sums[i][j] = AB_TYPED(ab_fma)(x[i], y, sums[i][j]);                 \
    }
    for (; at + AB_WIDTH <= k; at += AB_WIDTH) { AB_ADD_PRODUCTS(AB_WIDTH) }
    if (at < k) { AB_ADD_PRODUCTS(k - at) }
#undef AB_ADD_PRODUCTS
    AB_UNROLL for (int i = 0; i < rows; i++) {
        AB_VEC dots = AB_TYPED(ab_sum_each)(sums[i], columns > 4 ? 8 : columns > 2 ? 4 : columns);
        AB_TYPED(ab_store_biased)(c + i * c_row, 0, dots, columns, bias);
    }
}

AB_INLINE void AB_TYPED(ab_dot_rows)(int rows, int64_t n, int64_t k, const AB_REAL *a, int64_t a_row, const AB_REAL *b,
                                     int64_t b_column, AB_REAL *c, int64_t c_row, const AB_REAL *bias) {
    int group = AB_WIDTH < 8 ? AB_WIDTH : rows > 1 && AB_VECTOR_REGISTERS < 32 ? 4 : 8;
    int64_t whole = n / group * group;
    for (int64_t j = 0; j < whole; j += group)
        AB_TYPED(ab_dot_tile)(rows, group, k, a, a_row, b + j * b_column, b_column, c + j, c_row,
                              bias ? bias + j : bias);
    if (whole < n)
        AB_TYPED(ab_dot_tile)(rows, n - whole, k, a, a_row, b + whole * b_column, b_column, c + whole, c_row,
                              bias ? bias + whole : bias);
}

/* `rows` rows (at most 4) by `columns` columns (at most 4 vectors) of c, summed as multiples of the rows of b. */
AB_INLINE void AB_TYPED(ab_small_tile)(int rows, int columns, int64_t k, const AB_REAL *a, int64_t a_row,
                                       int64_t a_column, const AB_REAL *b, int64_t b_row, int64_t b_column, AB_REAL *c,
                                       int64_t c_row, const AB_REAL *bias) {
    AB_VEC sums[4][4] = {{{0}}};
    int vectors = (columns + AB_WIDTH - 1) / AB_WIDTH;
    for (int64_t at = 0; at < k; at++) {
        AB_UNROLL for (int j = 0; j < vectors; j++) {
            int count = j + 1 < vectors ? AB_WIDTH : columns - j * AB_WIDTH;
            const AB_REAL *from = b + at * b_row + j * AB_WIDTH * b_column;
            AB_VEC y = b_column == 1 ? AB_TYPED(ab_load_part)(from, count, 0)
                                     : AB_TYPED(ab_load_strided)(from, b_column, count, 0);
            AB_UNROLL for (int i = 0; i < rows; i++)
                sums[i][j] = AB_TYPED(ab_fma)(AB_TYPED(ab_splat)(a[i * a_row + at * a_column]), y, sums[i][j]);
        }
    }
    AB_UNROLL for (int i = 0; i < rows; i++) AB_UNROLL for (int j = 0; j < vectors; j++) {
        int count = j + 1 < vectors ? AB_WIDTH : columns - j * AB_WIDTH;
        AB_TYPED(ab_store_biased)(c + i * c_row, j * AB_WIDTH, sums[i][j], count, bias);
    }
}

AB_INLINE void AB_TYPED(ab_small_rows)(int rows, int64_t n, int64_t k, const AB_REAL *a, int64_t a_row,
                                       int64_t a_column, const AB_REAL *b, int64_t b_row, int64_t b_column, AB_REAL *c,
                                       int64_t c_row, const AB_REAL *bias) {
    int width = (rows > 2 && AB_VECTOR_REGISTERS < 32 ? 2 : 4) * AB_WIDTH;
    int64_t whole = n / width * width;
    for (int64_t j = 0; j < whole; j += width)
        AB_TYPED(ab_small_tile)(rows, width, k, a, a_row, a_column, b + j * b_column, b_row, b_column, c + j, c_row,
                                bias ? bias + j : bias);
    if (whole < n)
        AB_TYPED(ab_small_tile)(rows, n - whole, k, a, a_row, a_column, b + whole * b_column, b_row, b_column,
                                c + whole, c_row, bias ? bias + whole : bias);
}

/* c = a @ b + bias on this thread, with the fields of `ab_product`. The bias may be NULL.
 *
 * Meant for constant sizes and strides, which leave only the code of that shape. It is fast when the rows of b are
 * dense, or when its columns and the rows of a are.
 */
AB_INLINE void AB_TYPED(ab_small_matmul)(int64_t m, int64_t n, int64_t k, const AB_REAL *a, int64_t a_row,
                                         int64_t a_column, const AB_REAL *b, int64_t b_row, int64_t b_column,
                                         AB_REAL *c, int64_t c_row, const AB_REAL *bias) {
    if (a_column == 1 && b_row == 1 && (b_column != 1 || n == 1)) {
        int64_t whole = m / 3 * 3;
        for (int64_t i = 0; i < whole; i += 3)
            AB_TYPED(ab_dot_rows)(3, n, k, a + i * a_row, a_row, b, b_column, c + i * c_row, c_row, bias);
        if (whole < m)
            AB_TYPED(ab_dot_rows)(m % 3, n, k, a + whole * a_row, a_row, b, b_column, c + whole * c_row, c_row, bias);
        return;
    }
    int64_t i = 0;
    for (; i + 4 <= m; i += 4)
        AB_TYPED(ab_small_rows)(4, n, k, a + i * a_row, a_row, a_column, b, b_row, b_column, c + i * c_row, c_row,
                                bias);
    if (m % 4)
        AB_TYPED(ab_small_rows)(m % 4, n, k, a + i * a_row, a_row, a_column, b, b_row, b_column, c + i * c_row, c_row,
                                bias);
}
