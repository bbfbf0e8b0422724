/* Matrix products of integers. Unsigned sums wrap around to the same bits as signed ones. */
#include "matmul_panel.h"

#define ROW_OF(type)                                                                                                 \
    static void row_of_##type(void *context, int64_t row) {                                                          \
        const ab_product p = *(const ab_product *)context;                                                           \
        const type *a = (const type *)p.a + row % p.m * p.a_row, *b = p.b, *bias = p.bias, *addend = p.addend;       \
        type *restrict c = (type *)p.c + row * p.c_row;                                                              \
        for (int64_t axis = p.batch_rank - 1, matrix = row / p.m; axis >= 0; matrix /= p.batch[axis--].size) {       \
            a += matrix % p.batch[axis].size * p.batch[axis].a;                                                      \
            b += matrix % p.batch[axis].size * p.batch[axis].b;                                                      \
        }                                                                                                            \
        for (int64_t j = 0; j < p.n; j++) c[j] = (bias ? bias[j] : 0) + (addend ? addend[row * p.c_row + j] : 0);    \
        for (int64_t at = 0; at < p.k; at++, a += p.a_column, b += p.b_row)                                          \
            for (int64_t j = 0; j < p.n; j++) c[j] += (uint64_t)*a * b[j * p.b_column];                              \
    }
ROW_OF(uint8_t)
ROW_OF(uint16_t)
ROW_OF(uint32_t)
ROW_OF(uint64_t)

int ab_matmul_integer(const ab_product *product, int bytes) {
    static ab_chunk_body *const by_size[] = {row_of_uint8_t, row_of_uint16_t, row_of_uint32_t, row_of_uint64_t};
    int64_t rows = product->m;
    for (int axis = 0; axis < product->batch_rank; axis++) rows *= product->batch[axis].size;
    ab_parallel(by_size[__builtin_ctz(bytes)], (void *)product, rows, rows * product->n * product->k / 2);
    return 0;
}
