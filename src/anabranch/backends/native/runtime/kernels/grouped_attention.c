/* Attention on keys and values as a decoder's cache holds them: with fewer heads than the queries, or in 16 bits. */
#include "kernels.h"
#include "matmul.h"

static int times_f16(const ab_product *p) {
    return ab_narrow_matmul(p, &(ab_decoding){AB_ELEMENT_F16, .rounding = AB_ELEMENT_F32});
}

static int times_bf16(const ab_product *p) {
    return ab_narrow_matmul(p, &(ab_decoding){AB_ELEMENT_BF16, .rounding = AB_ELEMENT_F32});
}

/* The heads of a group become the queries of one head. */
static void heads_as_rows(int64_t *strides, int64_t group) { strides[2] = strides[1], strides[1] *= group; }

int ab_grouped_attention(const ab_attention *attention, int element, int64_t key_heads, int64_t value_heads) {
    ab_attention a = *attention;
    ab_cache cache = {key_heads, value_heads, element, ab_matmul_f32};
    if (element == AB_ELEMENT_F16) cache.multiply = times_f16;
    if (element == AB_ELEMENT_BF16) cache.multiply = times_bf16;
    if (a.queries == 1 && !a.causal && key_heads == value_heads && key_heads) { /* Then the cache is read only once. */
        a.queries = a.heads / key_heads, a.heads = key_heads;
        heads_as_rows(a.q.strides, a.queries);
        heads_as_rows(a.mask.strides, a.queries);
        heads_as_rows(a.y_strides, a.queries);
    }
    return ab_attend(&a, &cache);
}
