/* Matrix products. Strides count elements, and may be anything unless a comment says otherwise. */
#ifndef AB_MATMUL_H
#define AB_MATMUL_H

#include "vector.h"

enum { AB_IDENTITY, AB_RELU, AB_GELU, AB_GELU_TANH, AB_SILU, AB_TANH, AB_SIGMOID };

/* One leading axis of a batch: its size, and how far a step along it moves each operand. */
typedef struct {
    int64_t size, a, b;
} ab_batch_axis;

/* c[m, n] = activation(a[m, k] @ b[k, n] + bias[n] + addend[m, n]). Fields left at zero are unused. */
typedef struct ab_product {
    int64_t m, n, k;
    const void *a;
    int64_t a_row, a_column;
    const void *b;
    int64_t b_row, b_column;
    void *c; /* Its rows are dense, and it overlaps nothing else. The matrices of a batch lie m rows apart. */
    int64_t c_row;
    const void *bias; /* Dense. */
    const void *addend; /* Laid out as c. */
    int activation;
    const void *packed; /* What `ab_pack_*` made of b. Not for a batch. */
    int batch_rank;
    const ab_batch_axis *batch;
} ab_product;

/* These use the thread pool, with results that do not depend on it. They give 0, or -1 when memory runs out. */
int ab_matmul_f32(const ab_product *product);
int ab_matmul_f64(const ab_product *product);

/* How a b of a narrow type becomes float32: each element is converted, multiplied by its scale, and then rounded. */
typedef struct {
    int element;         /* An AB_ELEMENT of kernels.h: U8, I8, F16 or BF16. */
    const float *scales; /* Or NULL. Not for a batch. */
    int64_t parts[2];    /* Each scale serves one of parts[0] by parts[1] equal blocks of b. */
    int64_t strides[2];  /* Of the scales. */
    int scale_element;   /* The type that the scales had before they became float32. */
    int rounding;        /* F32 for none, F16 or BF16. */
} ab_decoding;

/* c = a @ b for float32 a and c, with no bias, addend, activation or packed copy. Otherwise as above. */
int ab_narrow_matmul(const ab_product *product, const ab_decoding *decoding);

/* The same for a b of bfloat16. It declines unless the processor has an instruction for it, and a is bfloat16. */
enum { AB_DECLINED = 1 };
int ab_matmul_pairs(const ab_product *product);

/* A copy of b[k, n] in the order in which products read it. `to` has room for rows that are 256 bytes longer. If it is
 * NULL, the copy is to be released with `free`, and is NULL if memory runs out. */
void *ab_pack_f32(float *to, const float *b, int64_t k, int64_t n, int64_t b_row, int64_t b_column);
void *ab_pack_f64(double *to, const double *b, int64_t k, int64_t n, int64_t b_row, int64_t b_column);

#define AB_SUFFIX f32
#include "matmul_small.h"
#undef AB_SUFFIX
#define AB_SUFFIX f64
#include "matmul_small.h"
#undef AB_SUFFIX

#endif
