/* Attention, one block of queries of one head at a time, so that the scores stay in the cache. */
#include <stdatomic.h>

#include "attention.h"

typedef struct {
    ab_attention a;
    ab_cache cache;
    int64_t blocks;
    _Atomic int out_of_memory;
} plan;

static const void *cached_head(const plan *p, const ab_strided *x, int64_t heads, int64_t batch, int64_t head) {
    int itemsize = p->cache.element == AB_ELEMENT_F32 ? 4 : 2;
    return (const char *)x->data + offset(x->strides, batch, head * heads / p->a.heads, 0) * itemsize;
}

static void attend(void *context, int64_t chunk) {
    plan *p = context;
    const ab_attention *a = &p->a;
    int64_t first = chunk % p->blocks * BLOCK, head = chunk / p->blocks % a->heads,
            batch = chunk / p->blocks / a->heads;
    int64_t rows = ab_least(BLOCK, a->queries - first), keys = a->causal ? ab_least(a->keys, first + rows) : a->keys;
    int64_t width = ab_parts(keys, LANES) * LANES;
    float *scores = ab_scratch(AB_CHUNK_SCRATCH, rows * width * sizeof(float));
    ab_product compare = {.m = rows, .n = keys, .k = a->depth, .c = scores, .c_row = width,
                          .a = (const float *)a->q.data + offset(a->q.strides, batch, head, first),
                          .a_row = a->q.strides[2], .a_column = a->q.strides[3],
                          .b = cached_head(p, &a->k, p->cache.key_heads, batch, head),
                          .b_row = a->k.strides[3], .b_column = a->k.strides[2]};
    ab_product mix = {.m = rows, .n = a->values, .k = keys, .a = scores, .a_row = width, .a_column = 1,
                      .b = cached_head(p, &a->v, p->cache.value_heads, batch, head),
                      .b_row = a->v.strides[2], .b_column = a->v.strides[3],
                      .c = a->y + offset(a->y_strides, batch, head, first), .c_row = a->y_strides[2]};
    if (!scores || p->cache.multiply(&compare)) {
        p->out_of_memory = 1;
        return;
    }
    float shares[BLOCK];
    for (int64_t i = first; i < first + rows; i++)
        shares[i - first] = soften(a, p->cache.element, scores + (i - first) * width,
                                   a->causal ? ab_least(keys, i + 1) : keys, keys,
                                   offset(a->mask.strides, batch, head, i));
    if (p->cache.multiply(&mix)) p->out_of_memory = 1;
    else ab_finish_f32(&(ab_epilogue){.scale = shares}, mix.c, mix.c_row, rows, a->values);
}

int ab_attend(const ab_attention *a, const ab_cache *cache) {
    plan p = {*a, *cache, ab_parts(a->queries, BLOCK), 0};
    int64_t heads = a->batch * a->heads;
    ab_parallel(attend, &p, heads * p.blocks, heads * 2 * ab_product_work(a->queries, a->keys, a->depth + a->values));
    return -p.out_of_memory;
}

int ab_attention_f32(const ab_attention *a) {
    return ab_attend(a, &(ab_cache){a->heads, a->heads, AB_ELEMENT_F32, ab_matmul_f32});
}
