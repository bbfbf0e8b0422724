/* The gradient of attention. The weights of a block of queries are computed again and used while they are in the cache,
 * so that memory never holds all of them, and a causal block stops at its last key. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "attention.h"

enum { LEAST_CHUNKS = 8, FEW_KEYS = 384 };

/* Where heads are few, the blocks of each are dealt into `shares`. All but the first sum into `spare`. */
typedef struct {
    ab_attention a;
    ab_strided g;
    int64_t block, shares;
    float *spare;
    _Atomic int out_of_memory;
} plan;

static void add(float *to, const float *from, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) {
        int lanes = ab_least(LANES, count - at);
        ab_store_part_f32(to + at, ab_load_part_f32(to + at, lanes, 0) + ab_load_part_f32(from + at, lanes, 0), lanes);
    }
}

/* Normalise a row of weights, and turn their gradient into that of the scores before they were scaled. */
static void pull_back(float *weights, float *gradient, int64_t keys, float share, float scale) {
    ab_vec_f32 sums = ab_splat_f32(0);
    if (keys % LANES) ab_store_f32(gradient + keys, ab_splat_f32(0));
    for (int64_t j = 0; j < keys; j += LANES)
        sums = ab_fma_f32(ab_load_f32(weights + j), ab_load_f32(gradient + j), sums);
    float mean = ab_fold_sum_f32(sums) * share;
    for (int64_t j = 0; j < keys; j += LANES) {
        ab_vec_f32 weight = ab_load_f32(weights + j) * share;
        ab_store_f32(weights + j, weight);
        ab_store_f32(gradient + j, weight * (ab_load_f32(gradient + j) - mean) * scale);
    }
}

typedef struct {
    const float *data;
    int64_t row, column;
} matrix;

static matrix rows_of(const ab_strided *x, int64_t batch, int64_t head, int64_t first) {
    return (matrix){(const float *)x->data + offset(x->strides, batch, head, first), x->strides[2], x->strides[3]};
}

static matrix transposed(matrix x) { return (matrix){x.data, x.column, x.row}; }

static int multiply(int64_t m, int64_t n, int64_t k, matrix a, matrix b, float *c, int64_t c_row) {
    return ab_matmul_f32(&(ab_product){m, n, k, a.data, a.row, a.column, b.data, b.row, b.column, c, c_row});
}

static void run_share(void *context, int64_t chunk) {
    plan *p = context;
    const ab_attention *a = &p->a;
    int64_t share = chunk % p->shares, number = chunk / p->shares, head = number % a->heads, batch = number / a->heads;
    int64_t depth = a->depth, size = a->keys * depth, pitch = (ab_parts(a->keys + LANES, 16) | 1) * 16;
    float *dq = a->y + number * (a->queries * depth + 2 * size);
    float *dk = share ? p->spare + (chunk - number - 1) * 2 * size : dq + a->queries * depth, *dv = dk + size;
    float *weights = ab_scratch(AB_CHUNK_SCRATCH, (2 * p->block * pitch + size) * sizeof(float));
    if (!weights) {
        p->out_of_memory = 1;
        return;
    }
    float *scores = weights + p->block * pitch, *term = scores + p->block * pitch;
    matrix k = rows_of(&a->k, batch, head, 0), v = rows_of(&a->v, batch, head, 0);
    memset(dk, 0, 2 * size * sizeof(float));
    for (int64_t first = share * p->block; first < a->queries; first += p->shares * p->block) {
        int64_t rows = ab_least(p->block, a->queries - first);
        int64_t keys = a->causal ? ab_least(a->keys, first + rows) : a->keys;
        matrix q = rows_of(&a->q, batch, head, first), g = rows_of(&p->g, batch, head, first);
        int failed = multiply(rows, keys, depth, q, transposed(k), weights, pitch);
        failed |= multiply(rows, keys, depth, g, transposed(v), scores, pitch);
        for (int64_t i = 0; i < rows; i++) {
            int64_t seen = a->causal ? ab_least(keys, first + i + 1) : keys;
            float factor = soften(a, AB_ELEMENT_F32, weights + i * pitch, seen, keys,
                                  offset(a->mask.strides, batch, head, first + i));
            pull_back(weights + i * pitch, scores + i * pitch, keys, factor, a->scale);
        }
        failed |= multiply(rows, depth, keys, (matrix){scores, pitch, 1}, k, dq + first * depth, depth);
        failed |= multiply(keys, depth, rows, (matrix){scores, 1, pitch}, q, term, depth);
        add(dk, term, keys * depth);
        failed |= multiply(keys, depth, rows, (matrix){weights, 1, pitch}, g, term, depth);
        add(dv, term, keys * depth);
        if (failed) p->out_of_memory = 1;
    }
}

int ab_attention_gradient_f32(const ab_attention *a, const ab_strided *gradient) {
    int64_t heads = a->batch * a->heads, size = 2 * a->keys * a->depth;
    if (!heads) return 0;
    plan p = {*a, *gradient, a->causal && a->keys <= FEW_KEYS ? BLOCK / 2 : BLOCK};
    p.shares = a->queries ? ab_least(ab_parts(LEAST_CHUNKS, heads), ab_parts(a->queries, p.block)) : 1;
    if (!(p.spare = malloc((heads * (p.shares - 1) * size + 1) * sizeof(float)))) return -1;
    ab_parallel(run_share, &p, heads * p.shares, heads * 5 * ab_product_work(a->queries, a->keys, a->depth));
    for (int64_t at = 0; at < heads * (p.shares - 1) && !p.out_of_memory; at++)
        add(a->y + (at / (p.shares - 1) + 1) * (a->queries * a->depth + size) - size, p.spare + at * size, size);
    return free(p.spare), -p.out_of_memory;
}
