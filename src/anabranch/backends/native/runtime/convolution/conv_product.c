/* The product of an indirect convolution, with vectors along its columns. */
#include <stdatomic.h>

#include "conv_product.h"

enum { LANES = AB_LANES_f32, PANEL = AB_TILE_VECTORS * LANES, BLOCK = 48 };
typedef ab_vec_f32 vec;
typedef ab_indirect_product product;

/* How some products of the same width are cut into chunks. */
typedef struct {
    const product *products;
    int64_t count, panels, rows, row_parts;
    _Atomic int out_of_memory;
} plan;

/* The part of an epilogue that is applied to a vector of channels before it is stored. */
typedef struct {
    vec scale, bias, least;
} affine;

/* Rows past `last` repeat it. The rows of b and of the sums are `vectors` long. */
AB_INLINE void tile(int rows, int vectors, const float *a, const int64_t *a_rows, int64_t last, const int64_t *steps,
                    int64_t k, const vec *b, vec *to, int accumulate) {
    const float *from[8];
    vec sums[8][AB_TILE_VECTORS], y[AB_TILE_VECTORS];
    AB_UNROLL for (int i = 0; i < rows; i++) {
        from[i] = a + a_rows[ab_least(i, last)];
        __asm__("" : "+r"(from[i])); /* Or the compiler adds `a` again at each step. */
        AB_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = ab_splat_f32(0);
    }
#pragma GCC unroll 2
    for (const int64_t *end = steps + k; steps < end; steps++, b += vectors) {
        AB_UNROLL for (int j = 0; j < vectors; j++) y[j] = b[j];
        AB_UNROLL for (int i = 0; i < rows; i++) {
            vec x = ab_splat_f32(from[i][*steps]);
            AB_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = ab_fma_f32(x, y[j], sums[i][j]);
        }
    }
    AB_UNROLL for (int i = 0; i < rows; i++) AB_UNROLL for (int j = 0; j < vectors; j++, to++)
        *to = accumulate ? *to + sums[i][j] : sums[i][j]; /* Partial sums round less than one long sum. */
}

typedef void block_function(const float *a, const int64_t *a_rows, int64_t count, const int64_t *steps, int64_t k,
                            const vec *b, vec *to, int accumulate);
#define BLOCK_FUNCTION(vectors)                                                                                      \
    static void block_##vectors(const float *a, const int64_t *a_rows, int64_t count, const int64_t *steps,          \
                                int64_t k, const vec *b, vec *to, int accumulate) {                                  \
        enum { ROWS = vectors < AB_TILE_VECTORS ? 8 : 6 };                                                           \
        for (int64_t i = 0; i < count; i += ROWS)                                                                    \
            tile(ROWS, vectors, a, a_rows + i, count - i - 1, steps, k, b, to + i * vectors, accumulate);            \
    }
BLOCK_FUNCTION(1) BLOCK_FUNCTION(2)
#if AB_VECTOR_REGISTERS == 32
BLOCK_FUNCTION(3) BLOCK_FUNCTION(4)
static block_function *const blocks[] = {0, block_1, block_2, block_3, block_4};
#else
static block_function *const blocks[] = {0, block_1, block_2};
#endif

/* One vector of columns of b. The steps that lie within a vector's length of each other are transposed together. */
static void pack_columns(vec *to, int vectors, const float *b, const int64_t *steps, int64_t k, int64_t b_column,
                         int columns) {
    for (int64_t at = 0, end; at < k; at = end) {
        for (end = at + 1; b_column != 1 && end < k && steps[end] - steps[at] < LANES;) end++;
        const float *from = b + steps[at];
        if (b_column == 1) {
            to[at * vectors] = ab_load_part_f32(from, columns, 0);
            continue;
        }
        vec square[LANES];
        int span = steps[end - 1] - steps[at] + 1;
        AB_UNROLL for (int j = 0; j < LANES; j++, from += j < columns ? b_column : 0) {
            __builtin_prefetch(from + 4 * LANES);
            square[j] = ab_load_part_f32(from, span, 0);
        }
        ab_transpose_f32(square);
        for (int64_t step = at; step < end; step++) to[step * vectors] = square[steps[step] - steps[at]];
    }
}

/* Up to a square of sums. Rows that follow each other in c are stored as vectors. */
static void store_square(const product *p, const vec *sums, int vectors, const affine *then, float *c,
                         const int64_t *rows, int count, int columns) {
    int64_t c_column = p->c_column;
    int accumulates = p->accumulate;
    vec square[LANES];
    AB_UNROLL for (int i = 0; i < LANES; i++) square[i] = sums[i * vectors];
    if (then) {
        AB_UNROLL for (int i = 0; i < LANES; i++)
            square[i] = ab_larger_f32(then->least, ab_fma_f32(square[i], then->scale, then->bias));
    }
    ab_transpose_f32(square);
    if (rows[count - 1] - rows[0] == count - 1) {
        c += rows[0];
        for (int j = 0; j < columns; j++, c += c_column) {
            __builtin_prefetch(c + BLOCK + LANES - 1, 1);
            ab_store_part_f32(c, accumulates ? square[j] + ab_load_part_f32(c, count, 0) : square[j], count);
        }
        return;
    }
    for (int j = 0; j < columns; j++) __builtin_prefetch(c + j * c_column + rows[count - 1], 1);
    for (int i = 0; i < count; i++) {
        float *to = c + rows[i];
        const float *from = (const float *)square + i;
        if (accumulates) for (int j = 0; j < columns; j++, to += c_column) *to += from[j * LANES];
        else for (int j = 0; j < columns; j++, to += c_column) *to = from[j * LANES];
    }
}

static void store_block(const product *p, const vec *sums, int vectors, float *c, const int64_t *rows, int count,
                        int64_t channel, int width) {
    const ab_convolution *e = p->epilogue;
    int is_fused = e && !e->addend && e->activation <= AB_RELU;
    for (int j = 0; j < width; j += LANES) {
        int columns = ab_least(LANES, width - j);
        float least = is_fused && e->activation ? 0 : -__builtin_inff();
        affine then = {ab_splat_f32(1), ab_splat_f32(0), ab_splat_f32(least)};
        if (is_fused && e->scale) then.scale = ab_load_part_f32(e->scale + channel + j, columns, 0);
        if (is_fused && e->bias) then.bias = ab_load_part_f32(e->bias + channel + j, columns, 0);
        for (int i = 0; i < count; i += LANES)
            store_square(p, sums + i * vectors + j / LANES, vectors, is_fused ? &then : NULL, c + j * p->c_column,
                         rows + i, ab_least(LANES, count - i), columns);
    }
    for (int i = 0, end; e && !is_fused && i < count; i = end) {
        for (end = i + 1; end < count && rows[end] == rows[end - 1] + 1;) end++;
        ab_finish_channels(e, channel, width, c + rows[i], p->c_column, end - i);
    }
}

static void multiply_part(plan *whole, const product *p, int64_t chunk) {
    int64_t first = chunk % whole->row_parts * whole->rows, m = ab_least(whole->rows, p->m - first);
    int64_t rest = chunk / whole->row_parts, panels = whole->panels;
    int64_t panel = rest % panels, group = rest / panels % p->groups, share = rest / panels / p->groups;
    int64_t all = ab_parts(p->n, LANES), column = all * panel / panels * LANES;
    int width = ab_least(all * (panel + 1) / panels * LANES, p->n) - column, vectors = ab_parts(width, LANES);
    int64_t done = p->k * share / p->shares, end = p->k * (share + 1) / p->shares;
    int64_t passes = ab_parts(end - done, p->epilogue ? AB_SUM_DEPTH : AB_INDIRECT_DEPTH);
    int64_t depth = passes ? ab_parts(end - done, passes) : 0;
    vec *packed = ab_scratch(AB_PANEL_SCRATCH, depth * vectors * sizeof(vec));
    vec *sums = ab_scratch(AB_CHUNK_SCRATCH, (passes > 1 ? whole->rows : BLOCK) * vectors * sizeof(vec));
    if (!packed || !sums) {
        whole->out_of_memory = 1;
        return;
    }
    const float *a = p->a + group * p->a_group, *b = p->b + group * p->b_group + column * p->b_column;
    float *c = p->c + group * p->c_group + share * p->c_share + column * p->c_column;
    for (int pass = 0; !pass || done < end; pass++, done += depth) {
        int64_t k = ab_least(depth, end - done);
        for (int j = 0; j < vectors; j++)
            pack_columns(packed + j, vectors, b + j * LANES * p->b_column, p->b_steps + done, k, p->b_column,
                         ab_least(LANES, width - j * LANES));
        for (int64_t i = 0; i < m; i += BLOCK) {
            vec *to = sums + (passes > 1 ? i * vectors : 0);
            int count = ab_least(BLOCK, m - i);
            blocks[vectors](a, p->a_rows + first + i, count, p->a_steps + done, k, packed, to, pass > 0);
            if (done + k == end)
                store_block(p, to, vectors, c, p->c_rows + first + i, count, group * p->n + column, width);
        }
    }
}

static void run_chunk(void *context, int64_t chunk) {
    plan *whole = context;
    for (int64_t i = 0; i < whole->count; i++) multiply_part(whole, whole->products + i, chunk);
}

int ab_multiply_indirect(const product *p, int64_t count) {
    if (!p->m || !p->n) return 0;
    plan whole = {p, count, ab_parts(p->n, PANEL)};
    int64_t others = p->shares * p->groups * whole.panels, threads = ab_threads(), work = 0;
    int64_t parts = ab_parts(p->m, AB_INDIRECT_ROWS);
    if (parts * others < 4 * threads) /* Each part packs b again, so there are more only to fill the threads. */
        while (parts * others % threads && (parts + 1) * BLOCK <= p->m) parts++;
    whole.rows = ab_parts(ab_parts(p->m, parts), BLOCK) * BLOCK;
    whole.row_parts = ab_parts(p->m, whole.rows);
    for (int64_t i = 0; i < count; i++) work += p->groups * ab_product_work(p[i].m, whole.panels * PANEL, p[i].k);
    ab_parallel(run_chunk, &whole, others * whole.row_parts, work);
    return -whole.out_of_memory;
}
