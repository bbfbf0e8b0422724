/* Elimination and substitution without blocks, for one float type. Where the sizes are constants, the C compiler turns
 * an `ab_small_*` function into straight code. solvers.c uses the same steps for any size.
 */

#define AB_ABS(x) _Generic((x), float: __builtin_fabsf, double: __builtin_fabs)(x)
#define AB_MATRIX(x, index) ((const AB_REAL *)(x).data + (index) * (x).batch)

/* y -= scale * x */
AB_INLINE void AB_TYPED(ab_eliminate)(int64_t count, AB_REAL scale, const AB_REAL *x, AB_REAL *y) {
    int64_t i = 0;
    for (; count >= 16 && i + AB_TYPED(AB_LANES) <= count; i += AB_TYPED(AB_LANES))
        AB_TYPED(ab_store)(y + i, AB_TYPED(ab_load)(y + i) - scale * AB_TYPED(ab_load)(x + i));
    AB_UNROLL_SMALL for (; i < count; i++) y[i] -= scale * x[i];
}

/* One matrix of a batch, by columns. Tiles keep a transposition in the cache. */
AB_INLINE void AB_TYPED(ab_copy_matrix)(ab_matrices x, int64_t index, int64_t m, int64_t n, AB_REAL *restrict to) {
    const AB_REAL *from = AB_MATRIX(x, index);
    int64_t tile = x.row == 1 ? m : 32;
    for (int64_t top = 0; top < m; top += tile) {
        int64_t bottom = m - top < tile ? m : top + tile;
        for (int64_t j = 0; j < n; j++)
            AB_UNROLL_SMALL for (int64_t i = top; i < bottom; i++) to[j * m + i] = from[i * x.row + j * x.column];
    }
}

AB_INLINE void AB_TYPED(ab_clear_upper)(int64_t n, AB_REAL *a) {
    AB_UNROLL_SMALL for (int64_t j = 1; j < n; j++) AB_UNROLL_SMALL for (int64_t i = 0; i < j; i++) a[j * n + i] = 0;
}

/* The next two work in place, and give whether the matrix is doubtful. */
AB_INLINE int AB_TYPED(ab_factor_cholesky)(int64_t n, AB_REAL *restrict a, int32_t *info) {
    int is_doubtful = 0;
    AB_TYPED(ab_clear_upper)(n, a);
    AB_UNROLL_SMALL for (int64_t j = 0; j < n; j++) {
        AB_REAL *column = a + j * n, first = column[j];
        AB_UNROLL_SMALL for (int64_t k = 0; k < j; k++)
            AB_TYPED(ab_eliminate)(n - j, a[k * n + j], a + k * n + j, column + j);
        if (!(column[j] > 0)) return *info = j + 1, 1;
        is_doubtful |= !(column[j] > AB_TYPED(AB_DOUBT) * first);
        AB_REAL root = column[j] = _Generic(first, float: __builtin_sqrtf, double: __builtin_sqrt)(column[j]);
        AB_UNROLL_SMALL for (int64_t i = j + 1; i < n; i++) column[i] /= root;
    }
    return *info = 0, is_doubtful;
}

AB_INLINE int AB_TYPED(ab_factor_lu)(int64_t m, int64_t n, AB_REAL *restrict a, int32_t *pivots, int32_t *info) {
    int is_doubtful = 0, first_zero = 0;
    AB_UNROLL_SMALL for (int64_t j = 0; j < (m < n ? m : n); j++) {
        AB_REAL *column = a + j * m, best = AB_ABS(column[j]), second = 0, subtracted = 0;
        int64_t row = j;
        AB_UNROLL_SMALL for (int64_t i = j + 1; i < m; i++) {
            AB_REAL size = AB_ABS(column[i]);
            if (size > best) second = best, best = size, row = i;
            else if (!(size <= second)) second = size;
        }
        pivots[j] = row + 1;
        if (row != j)
            for (int64_t k = 0; k < n; k++) {
                AB_REAL moved = a[k * m + j];
                a[k * m + j] = a[k * m + row], a[k * m + row] = moved;
            }
        AB_UNROLL_SMALL for (int64_t k = 0; k < j; k++) subtracted += AB_ABS(a[k * m + j] * column[k]);
        is_doubtful |= !(best - best == 0 && best > AB_TYPED(AB_DOUBT) * subtracted);
        is_doubtful |= !(best - second >= AB_TYPED(AB_DOUBT) / 64 * subtracted);
        if (best == 0) first_zero = first_zero ? first_zero : j + 1;
        else AB_UNROLL_SMALL for (int64_t i = j + 1; i < m; i++) column[i] /= column[j];
        AB_UNROLL_SMALL for (int64_t k = j + 1; k < n; k++)
            AB_TYPED(ab_eliminate)(m - j - 1, a[k * m + j], column + j + 1, a + k * m + j + 1);
    }
    return *info = first_zero, is_doubtful;
}

/* Replace the vector x by the solution of a triangular system. */
AB_INLINE void AB_TYPED(ab_substitute)(int64_t n, const AB_REAL *restrict a, int64_t row, int64_t column, int upper,
                                       int unit, AB_REAL *restrict x) {
    AB_UNROLL_SMALL for (int64_t step = 0; step < n; step++) {
        int64_t j = upper ? n - 1 - step : step, solved = upper ? j + 1 : 0, open = upper ? 0 : j + 1;
        AB_REAL value = x[j];
        if (row != 1)
            AB_UNROLL_SMALL for (int64_t k = 0; k < step; k++)
                value -= a[j * row + (solved + k) * column] * x[solved + k];
        x[j] = value = unit ? value : value / a[j * (row + column)];
        if (row == 1) AB_TYPED(ab_eliminate)(n - 1 - step, value, a + j * column + open, x + open);
    }
}

/* A pivot out of range moves nothing. */
AB_INLINE void AB_TYPED(ab_interchange)(int64_t n, const int32_t *pivots, int64_t stride, int backwards, AB_REAL *x) {
    AB_UNROLL_SMALL for (int64_t step = 0; step < n; step++) {
        int64_t i = backwards ? n - 1 - step : step, other = (int64_t)pivots[i * stride] - 1;
        if (other == i || other < 0 || other >= n) continue;
        AB_REAL moved = x[i];
        x[i] = x[other], x[other] = moved;
    }
}

AB_INLINE void AB_TYPED(ab_small_triangular_solve)(const ab_linalg *given) {
    const ab_linalg p = *given; /* No store of an element can change a copy. */
    const ab_matrices a = p.operands[0];
    for (int64_t index = 0; index < p.batch; index++) {
        AB_REAL *x = (AB_REAL *)p.results[0] + index * p.n * p.r;
        AB_TYPED(ab_copy_matrix)(p.operands[1], index, p.n, p.r, x);
        for (int64_t j = 0; j < p.r; j++)
            AB_TYPED(ab_substitute)(p.n, AB_MATRIX(a, index), a.row, a.column, p.upper, p.unit, x + j * p.n);
    }
}

AB_INLINE void AB_TYPED(ab_small_lu_solve)(const ab_linalg *given) {
    const ab_linalg p = *given;
    const ab_matrices a = p.operands[0], pivots = p.operands[1];
    int64_t row = p.transposed ? a.column : a.row, column = p.transposed ? a.row : a.column;
    for (int64_t index = 0; index < p.batch; index++) {
        const int32_t *order = (const int32_t *)pivots.data + index * pivots.batch;
        AB_REAL *x = (AB_REAL *)p.results[0] + index * p.n * p.r;
        AB_TYPED(ab_copy_matrix)(p.operands[2], index, p.n, p.r, x);
        for (int64_t j = 0; j < p.r; j++, x += p.n) {
            if (!p.transposed) AB_TYPED(ab_interchange)(p.n, order, pivots.row, 0, x);
            AB_TYPED(ab_substitute)(p.n, AB_MATRIX(a, index), row, column, 0, !p.transposed, x);
            AB_TYPED(ab_substitute)(p.n, AB_MATRIX(a, index), row, column, 1, p.transposed, x);
            if (p.transposed) AB_TYPED(ab_interchange)(p.n, order, pivots.row, 1, x);
        }
    }
}

AB_INLINE void AB_TYPED(ab_small_cholesky)(const ab_linalg *given) {
    const ab_linalg p = *given;
    int is_doubtful = 0;
    for (int64_t index = 0; index < p.batch; index++) {
        AB_REAL *a = (AB_REAL *)p.results[0] + index * p.n * p.n;
        AB_TYPED(ab_copy_matrix)(p.operands[0], index, p.n, p.n, a);
        is_doubtful |= AB_TYPED(ab_factor_cholesky)(p.n, a, (int32_t *)p.results[1] + index);
    }
    if (__builtin_expect(is_doubtful, 0)) AB_TYPED(ab_cholesky)((ab_linalg[]){p});
}

AB_INLINE void AB_TYPED(ab_small_lu)(const ab_linalg *given) {
    const ab_linalg p = *given;
    int is_doubtful = 0;
    for (int64_t index = 0; index < p.batch; index++) {
        AB_REAL *a = (AB_REAL *)p.results[0] + index * p.m * p.n;
        int32_t *pivots = (int32_t *)p.results[1] + index * (p.m < p.n ? p.m : p.n);
        AB_TYPED(ab_copy_matrix)(p.operands[0], index, p.m, p.n, a);
        is_doubtful |= AB_TYPED(ab_factor_lu)(p.m, p.n, a, pivots, (int32_t *)p.results[2] + index);
    }
    if (__builtin_expect(is_doubtful, 0)) AB_TYPED(ab_lu)((ab_linalg[]){p});
}
