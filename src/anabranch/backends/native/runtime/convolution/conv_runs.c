/* The product of an indirect convolution whose result has few channels, as a filter's or a last layer's has.
 * Vectors run along a row of pixels, and are loaded from the padded images at each tap's offset. */
#include "conv_product.h"

enum { LANES = AB_LANES_f32, VECTORS = 8, COLUMNS = 3, CHUNK_STEPS = 1 << 13 };
typedef ab_vec_f32 vec;

/* sums[j * VECTORS + i] for `vectors` places and `columns` columns. Columns past `last` repeat it. */
AB_INLINE void tile(int vectors, int columns, const ab_indirect_product *p, const float *const *places, const float *b,
                    int64_t last, vec *to) {
    const int64_t *a_steps = p->a_steps, *b_steps = p->b_steps;
    const float *from[VECTORS], *column[COLUMNS];
    AB_UNROLL for (int i = 0; i < vectors; i++) from[i] = places[i];
    AB_UNROLL for (int j = 0; j < columns; j++) column[j] = b + ab_least(j, last) * p->b_column;
    int64_t step = 0;
    do { /* Partial sums round less than one long sum. */
        vec sums[COLUMNS][VECTORS], weights[COLUMNS];
        int accumulates = step > 0;
        AB_UNROLL for (int j = 0; j < columns; j++) AB_UNROLL for (int i = 0; i < vectors; i++) sums[j][i] = (vec){0};
        for (int64_t end = ab_least(step + AB_SUM_DEPTH, p->k); step < end; step++) {
            AB_UNROLL for (int j = 0; j < columns; j++) weights[j] = ab_splat_f32(column[j][b_steps[step]]);
            AB_UNROLL for (int i = 0; i < vectors; i++) {
                vec x = ab_load_f32(from[i] + a_steps[step]);
                if (columns > 1) x = ab_in_register_f32(x);
                AB_UNROLL for (int j = 0; j < columns; j++) sums[j][i] = ab_fma_f32(x, weights[j], sums[j][i]);
            }
        }
        AB_UNROLL for (int j = 0; j < columns; j++) AB_UNROLL for (int i = 0; i < vectors; i++)
            to[j * VECTORS + i] = accumulates ? to[j * VECTORS + i] + sums[j][i] : sums[j][i];
    } while (step < p->k);
}

/* A chunk has so many vectors, counted through all runs. */
typedef struct {
    const ab_indirect_product *product;
    int64_t vectors, parts;
} plan;

static void run_chunk(void *context, int64_t chunk) {
    const plan *whole = context;
    const ab_indirect_product *p = whole->product;
    int64_t group = chunk / whole->parts, first = chunk % whole->parts * whole->vectors;
    int64_t per_run = ab_parts(p->run, LANES);
    int64_t end = ab_least(first + whole->vectors, p->m * per_run), row = first / per_run, at = first % per_run * LANES;
    const float *a = p->a + group * p->a_group, *b = p->b + group * p->b_group;
    float *c = p->c + group * p->c_group;
    for (int64_t next = first; next < end; next += VECTORS) {
        const float *from[VECTORS];
        float *to[VECTORS];
        int lanes[VECTORS], count = ab_least(VECTORS, end - next);
        for (int i = 0; i < count; i++) {
            from[i] = a + p->a_rows[row] + at, to[i] = c + p->c_rows[row] + at * p->c_step;
            lanes[i] = ab_least(LANES, p->run - at);
            if ((at += LANES) >= p->run) at = 0, row++;
        }
        for (int i = count; i < VECTORS; i++) from[i] = from[0];
        for (int64_t column = 0; column < p->n; column += COLUMNS) {
            vec sums[COLUMNS * VECTORS];
            int columns = ab_least(COLUMNS, p->n - column);
            if (columns == 1) tile(VECTORS, 1, p, from, b + column * p->b_column, 0, sums);
            for (int i = 0; columns > 1 && i < count; i += VECTORS / 2)
                tile(VECTORS / 2, COLUMNS, p, from + i, b + column * p->b_column, columns - 1, sums + i);
            for (int j = 0; j < columns; j++) {
                for (int i = 0; i < count; i++) {
                    float *y = to[i] + (column + j) * p->c_column;
                    const vec *sum = sums + j * VECTORS + i;
                    if (p->c_step == 1) ab_store_part_f32(y, *sum, lanes[i]);
                    else for (int lane = 0; lane < lanes[i]; lane++) y[lane * p->c_step] = (*sum)[lane];
                }
            }
        }
    }
    for (row = first / per_run; p->epilogue && row * per_run < end; row++) {
        int64_t start = row * per_run < first ? (first - row * per_run) * LANES : 0;
        int64_t stop = ab_least(p->run, (end - row * per_run) * LANES);
        ab_finish_channels(p->epilogue, group * p->n, p->n, c + p->c_rows[row] + start, p->c_column, stop - start);
    }
}

void ab_multiply_runs(const ab_indirect_product *p) {
    if (!p->n) return;
    int64_t vectors = p->m * ab_parts(p->run, LANES), steps = p->n * (p->k + 8);
    plan whole = {p, ab_parts(CHUNK_STEPS, steps * VECTORS) * VECTORS};
    whole.parts = ab_parts(vectors, whole.vectors);
    ab_parallel(run_chunk, &whole, p->groups * whole.parts, p->groups * vectors * steps / 4);
}
