/* The functions of substitution.c, for one float type. */

static void AB_TYPED(run_chunk)(void *context, int64_t chunk) {
    plan *whole = context;
    const ab_linalg p = *whole->system;
    const ab_matrices a = p.operands[0], b = p.operands[1];
    int64_t index = chunk / whole->parts, first = chunk % whole->parts * whole->sides;
    AB_VEC *solved = ab_scratch(AB_CHUNK_SCRATCH, p.n * VECTORS * sizeof *solved);
    if (!solved) {
        whole->out_of_memory = 1;
        return;
    }
    for (int64_t side = first; side < first + whole->sides && side < p.r; side += VECTORS * AB_WIDTH) {
        int lanes[VECTORS];
        for (int64_t j = 0, left = p.r - side; j < VECTORS; left -= lanes[j++])
            lanes[j] = left < AB_WIDTH ? left : AB_WIDTH;
        for (int64_t step = 0; step < p.n; step++) {
            int64_t i = p.upper ? p.n - 1 - step : step;
            const AB_REAL *row = AB_MATRIX(a, index) + i * a.row, *from = AB_MATRIX(b, index) + i * b.row + side;
            AB_REAL *to = (AB_REAL *)p.results[0] + (index * p.n + i) * p.r + side;
            AB_VEC sums[VECTORS];
            AB_UNROLL for (int j = 0; j < VECTORS; j++)
                sums[j] = AB_TYPED(ab_load_part)(from + j * AB_WIDTH, lanes[j], 0);
            for (int64_t k = p.upper ? i + 1 : 0, end = k + step; k < end; k++) {
                AB_VEC scale = AB_TYPED(ab_splat)(-row[k * a.column]);
                AB_UNROLL for (int j = 0; j < VECTORS; j++)
                    sums[j] = AB_TYPED(ab_fma)(scale, solved[k * VECTORS + j], sums[j]);
            }
            AB_UNROLL for (int j = 0; j < VECTORS; j++)
                solved[i * VECTORS + j] = p.unit ? sums[j] : sums[j] / row[i * a.column];
            for (int j = 0; j < VECTORS; j++)
                AB_TYPED(ab_store_part)(to + j * AB_WIDTH, solved[i * VECTORS + j], lanes[j]);
        }
    }
}

int AB_TYPED(ab_substitute_rows)(const ab_linalg *p) {
    int64_t width = VECTORS * AB_WIDTH, products = p->n * (p->n + 8) / 2;
    plan whole = {p, (CHUNK_PRODUCTS / (products * width + 1) + 1) * width};
    whole.parts = (p->r + whole.sides - 1) / whole.sides;
    ab_parallel(AB_TYPED(run_chunk), &whole, p->batch * whole.parts, p->batch * p->r * products / 16);
    return -whole.out_of_memory;
}
