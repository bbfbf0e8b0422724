/* One tensor of random numbers, as random.c asks it of either generator. The parameters have been checked. */
#ifndef AB_RANDOM_H
#define AB_RANDOM_H

#include "halves.h"
#include "kernels.h"

enum { AB_INTEGER = AB_BINOMIAL + 1, AB_CHANCES, AB_PERMUTATION };

typedef struct {
    int kind, element;
    double a, b;
    int64_t low, high;
    const void *parameters[2]; /* Tensors: the chances, or those of a draw by rejection. */
    void *y;
    int64_t count;
} ab_draw;

/* A generator of the host's. `fill` gives 0, or 1 when a parameter turns out to be outside its range. */
typedef struct ab_sampler {
    int (*fill)(const struct ab_sampler *sampler, const ab_draw *draw);
    void *generator;
    int excludes_bound; /* A uniform draw that rounds up to its upper bound becomes the lower one. */
} ab_sampler;

static inline void ab_put_real(int element, void *y, int64_t at, double value) {
    if (element == AB_ELEMENT_F32) ((float *)y)[at] = value;
    else if (element == AB_ELEMENT_F64) ((double *)y)[at] = value;
    else if (element == AB_ELEMENT_F16) ((f16 *)y)[at] = s_f16_f32(value);
    else ((bf16 *)y)[at] = s_bf16_f32(value);
}

static inline double ab_get_real(int element, const void *y, int64_t at) {
    if (element == AB_ELEMENT_F32) return ((const float *)y)[at];
    if (element == AB_ELEMENT_F64) return ((const double *)y)[at];
    return element == AB_ELEMENT_F16 ? s_f32_f16(((const f16 *)y)[at]) : s_f32_bf16(((const bf16 *)y)[at]);
}

/* The nearest number that a float type holds. */
static inline double ab_rounded(int element, double value) {
    if (element == AB_ELEMENT_F32) return (float)value;
    if (element == AB_ELEMENT_F64) return value;
    return element == AB_ELEMENT_F16 ? s_f32_f16(s_f16_f32(value)) : s_f32_bf16(s_bf16_f32(value));
}

static inline void ab_put_integer(int element, void *y, int64_t at, int64_t value) {
    switch (element) {
    case AB_ELEMENT_F16:
    case AB_ELEMENT_BF16: ab_put_real(element, y, at, (float)value); break;
    case AB_ELEMENT_F32: ((float *)y)[at] = value; break;
    case AB_ELEMENT_F64: ((double *)y)[at] = value; break;
    case AB_ELEMENT_I64: ((int64_t *)y)[at] = value; break;
    case AB_ELEMENT_I32: ((int32_t *)y)[at] = value; break;
    case AB_ELEMENT_I16: ((int16_t *)y)[at] = value; break;
    default: ((uint8_t *)y)[at] = value;
    }
}

static inline int64_t ab_get_integer(int element, const void *y, int64_t at) {
    switch (element) {
    case AB_ELEMENT_F16:
    case AB_ELEMENT_BF16:
    case AB_ELEMENT_F32:
    case AB_ELEMENT_F64: return ab_get_real(element, y, at);
    case AB_ELEMENT_I64: return ((const int64_t *)y)[at];
    case AB_ELEMENT_I32: return ((const int32_t *)y)[at];
    case AB_ELEMENT_I16: return ((const int16_t *)y)[at];
    default: return ((const uint8_t *)y)[at];
    }
}

/* Put `at` in a place that is not after it, and what was there in its own. */
static inline void ab_shuffle_in(int element, void *y, int64_t at, int64_t place) {
    if (place < at) ab_put_integer(element, y, at, ab_get_integer(element, y, place));
    ab_put_integer(element, y, place, at);
}

#endif
