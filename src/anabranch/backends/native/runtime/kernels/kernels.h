/* Kernels that take a composite operation whole. Strides count elements, and results are dense.
 *
 * The caller has checked the shapes. Those that return an int give 0, or -1 when memory runs out.
 */
#ifndef AB_KERNELS_H
#define AB_KERNELS_H

#include <stdint.h>

/* Sliding windows over height, width and depth, in that order. An absent axis has size 1. Only the indirect kernels of
 * conv.h take a depth. */
enum { AB_AXES = 3 };
typedef struct {
    int64_t input[AB_AXES], output[AB_AXES], kernel[AB_AXES], stride[AB_AXES], padding[AB_AXES], dilation[AB_AXES];
} ab_windows;

/* y = activation(conv(x, weight) * scale[output] + bias[output] + addend). All are dense, with PyTorch's axes.
 */
typedef struct {
    int64_t batch, inputs, outputs, groups; /* The channels of all groups together. */
    ab_windows windows;
    const float *x, *weight;
    const float *scale, *bias, *addend; /* Each may be NULL. */
    int activation; /* See matmul.h. */
    float *y;
} ab_convolution;
int ab_conv_f32(const ab_convolution *convolution);

/* The largest element of each window of `planes` dense planes. NaN is passed on. */
int ab_max_pool_f32(const ab_windows *windows, int64_t planes, const float *x, float *y);

/* The operations of ir/ops/sampling.py, each of which fills one of the last three fields. With `by_pixels`, the
 * channels are the last axis of the image and of the values. */
typedef struct {
    int64_t batch, channels, height, width, points;
    int by_pixels;
    const float *rows, *columns;
    float *image, *values, *slopes;
} ab_sampling;
void ab_bilinear_f32(const ab_sampling *sampling);
void ab_bilinear_transpose_f32(const ab_sampling *sampling);
void ab_bilinear_slopes_f32(const ab_sampling *sampling);

/* A tensor of rank 4. The stride of an axis that broadcasts is 0. */
typedef struct {
    const void *data;
    int64_t strides[4];
} ab_strided;

/* y[batch, heads, queries, values] = softmax(q @ k.T * scale + mask) @ v, as the operation `attention` defines it. */
typedef struct {
    int64_t batch, heads, queries, keys, depth, values;
    ab_strided q, k, v, mask; /* The mask's data may be NULL. */
    int mask_is_bool, causal;
    float scale;
    float *y;
    int64_t y_strides[3]; /* Of the first three axes, so that the heads may be written side by side. */
} ab_attention;
int ab_attention_f32(const ab_attention *attention);

/* The operation `attention_gradient`, whose result `y` is dense. */
int ab_attention_gradient_f32(const ab_attention *attention, const ab_strided *gradient);

/* Attention for k and v of an AB_ELEMENT type (F32, F16 or BF16), each of whose heads serves a run of the others. */
int ab_grouped_attention(const ab_attention *attention, int element, int64_t key_heads, int64_t value_heads);

/* What those two share. `multiply` is the matrix product for a b of that type. */
struct ab_product;
typedef struct {
    int64_t key_heads, value_heads;
    int element;
    int (*multiply)(const struct ab_product *);
} ab_cache;
int ab_attend(const ab_attention *attention, const ab_cache *cache);

/* The operation `fft`, on `rows` dense signals. */
enum { AB_FORWARD, AB_INVERSE, AB_REAL_FORWARD, AB_REAL_INVERSE };
int ab_fft_f32(int kind, int64_t rows, int64_t length, const float *x, float *y);
int ab_fft_f64(int kind, int64_t rows, int64_t length, const double *x, double *y);

/* Element types of the kernels below. */
enum { AB_ELEMENT_U8, AB_ELEMENT_I8, AB_ELEMENT_I16, AB_ELEMENT_I32, AB_ELEMENT_I64, AB_ELEMENT_F32, AB_ELEMENT_F64,
       AB_ELEMENT_F16, AB_ELEMENT_BF16 };

/* The order of equal elements, as `ties` of the graph's `argsort` has it. */
enum { AB_TIES_STABLE, AB_TIES_AS_SORT, AB_TIES_AS_TOPK, AB_TIES_AS_UNSORTED_TOPK };

/* The first `count` positions of a sort of the middle axis of x[outer, length, inner], which is dense.
 * NaN is the largest value. The result is [outer, count, inner]. The type is not F16 or BF16. */
int ab_argsort(int element, const void *x, int64_t outer, int64_t length, int64_t inner, int64_t count, int descending,
               int ties, int64_t *positions);

/* Philox-4x32-10: a draw depends only on the seed and on how many came before it. Each function advances `counter`.
 * If that is AB_HOSTED, the host draws instead, and `seed` is the address of its `ab_sampler`: see random.h. */
typedef struct {
    uint64_t seed, counter;
} ab_generator;
#define AB_HOSTED UINT64_MAX

enum { AB_UNIFORM, AB_NORMAL, AB_EXPONENTIAL, AB_BERNOULLI, AB_SERIAL_NORMAL, AB_GAMMA, AB_POISSON, AB_BINOMIAL };

/* These give 0, or 1 when a parameter is outside the range of the distribution. See the operation `random`. */
int ab_random_real(ab_generator *generator, int kind, double a, double b, int element, void *y, int64_t count);
int ab_random_integer(ab_generator *generator, int64_t low, int64_t high, int element, void *y, int64_t count);
int ab_random_permutation(ab_generator *generator, int element, void *y, int64_t count);
int ab_random_sample(ab_generator *generator, int kind, int element, const void *first, const void *second, void *y,
                     int64_t count);
int ab_random_bernoulli(ab_generator *generator, int element, const void *chances, void *y, int64_t count);

#endif
