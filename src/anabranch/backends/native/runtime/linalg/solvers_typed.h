/* The functions of solvers.c, for one float type. */

#define WIDE (sizeof(AB_REAL) == 8)

static void AB_TYPED(copy)(ab_matrices x, int64_t index, int64_t m, int64_t n, AB_REAL *to) {
    AB_TYPED(ab_copy_matrix)(x, index, m, n, to);
}

int AB_TYPED(ab_cholesky)(const ab_linalg *p) {
    int64_t n = p->n;
    const ab_lapack *lapack = ab_find_lapack(n, n, 0);
    for (int64_t index = 0; index < p->batch; index++) {
        AB_REAL *a = (AB_REAL *)p->results[0] + index * n * n;
        int32_t *info = (int32_t *)p->results[1] + index;
        if (!lapack || n < LARGE_MATRIX) {
            AB_TYPED(copy)(p->operands[0], index, n, n, a);
            if (!AB_TYPED(ab_factor_cholesky)(n, a, info) || !lapack) continue;
        }
        AB_TYPED(copy)(p->operands[0], index, n, n, a);
        ab_potrf(lapack, WIDE, n, a, info);
        AB_TYPED(ab_clear_upper)(n, a);
    }
    return 0;
}

int AB_TYPED(ab_lu)(const ab_linalg *p) {
    int64_t m = p->m, n = p->n;
    const ab_lapack *lapack = ab_find_lapack(m, n, 0);
    for (int64_t index = 0; index < p->batch; index++) {
        AB_REAL *a = (AB_REAL *)p->results[0] + index * m * n;
        int32_t *pivots = (int32_t *)p->results[1] + index * (m < n ? m : n), *info = (int32_t *)p->results[2] + index;
        if (!lapack || (m < LARGE_MATRIX && n < LARGE_MATRIX)) {
            AB_TYPED(copy)(p->operands[0], index, m, n, a);
            if (!AB_TYPED(ab_factor_lu)(m, n, a, pivots, info) || !lapack) continue;
        }
        AB_TYPED(copy)(p->operands[0], index, m, n, a);
        if (ab_getrf(lapack, WIDE, m, n, a, pivots, info)) return -1;
    }
    return 0;
}

/* By LU factors if there are pivots, and else by a triangle. */
static int AB_TYPED(solve_by_lapack)(const ab_lapack *lapack, const ab_linalg *p, const ab_matrices *pivots) {
    int64_t n = p->n, r = p->r;
    ab_matrices a = p->operands[0];
    int by_rows = !pivots && a.row == n && a.column == 1, is_dense = by_rows || (a.row == 1 && a.column == n);
    int failed = 0;
    ab_workspace space;
    AB_REAL *copy = ab_reserve(&space, is_dense ? 0 : n * n, sizeof *copy);
    if (!copy) return -1;
    for (int64_t index = 0; index < p->batch && !failed; index++) {
        AB_REAL *x = (AB_REAL *)p->results[0] + index * n * r;
        const AB_REAL *matrix = is_dense ? AB_MATRIX(a, index) : copy;
        if (!is_dense && (a.batch || !index)) AB_TYPED(copy)(a, index, n, n, copy);
        AB_TYPED(copy)(p->operands[pivots ? 2 : 1], index, n, r, x);
        if (pivots) {
            const int32_t *order = (const int32_t *)pivots->data + index * pivots->batch;
            failed = ab_getrs(lapack, WIDE, p->transposed, n, r, matrix, order, pivots->row, x);
        } else {
            ab_trsm(lapack, WIDE, p->upper != by_rows, by_rows, p->unit, n, r, matrix, x);
        }
    }
    return free(space.heap), failed;
}

static const ab_lapack *AB_TYPED(lapack_to_solve)(const ab_linalg *p) {
    return (double)p->n * p->n * p->r < LARGE_SOLUTION ? 0 : ab_find_lapack(p->n, p->n, p->r);
}

int AB_TYPED(ab_lu_solve)(const ab_linalg *p) {
    const ab_lapack *lapack = AB_TYPED(lapack_to_solve)(p);
    return lapack ? AB_TYPED(solve_by_lapack)(lapack, p, &p->operands[1]) : (AB_TYPED(ab_small_lu_solve)(p), 0);
}

int AB_TYPED(ab_triangular_solve)(const ab_linalg *p) {
    const ab_lapack *lapack = AB_TYPED(lapack_to_solve)(p);
    return lapack ? AB_TYPED(solve_by_lapack)(lapack, p, 0) : (AB_TYPED(ab_small_triangular_solve)(p), 0);
}
