/* The matrix product that a convolution becomes, whose elements are found through tables of offsets. */
#ifndef AB_CONV_PRODUCT_H
#define AB_CONV_PRODUCT_H

#include "conv.h"

/* c[c_rows[i] + j * c_column] = the sum over l of a[a_rows[i] + a_steps[l]] * b[b_steps[l] + j * b_column].
 * `b_steps` and `c_rows` ascend. Each group moves the three pointers, and each share of the sum has its own c. */
typedef struct {
    int64_t m, n, k, groups, shares;
    const float *a, *b;
    float *c;
    const int64_t *a_rows, *a_steps, *b_steps, *c_rows;
    int64_t b_column, c_column, a_group, b_group, c_group, c_share;
    int64_t run, c_step; /* With a run, each row stands for so many, which lie 1 apart in a and `c_step` apart in c. */
    int accumulate;
    const ab_convolution *epilogue; /* Or NULL. */
} ab_indirect_product;

/* The most rows of a chunk, and steps of one pass over them. */
enum { AB_INDIRECT_ROWS = 768, AB_INDIRECT_DEPTH = 640 };

/* Some products without runs, which differ only in `m`, `k` and their tables. The first has the most rows. */
int ab_multiply_indirect(const ab_indirect_product *products, int64_t count);

/* Whether vectors are fuller along runs of this length than along n columns, by enough to pay for more loads. */
AB_INLINE int ab_prefers_runs(int64_t run, int64_t n) {
    return run && 4 * n * ab_parts(run, AB_LANES_f32) <= 3 * run;
}

/* For a product with a run, one share, and nothing to accumulate. It may read a vector's length past the end of a. */
void ab_multiply_runs(const ab_indirect_product *p);

#endif
