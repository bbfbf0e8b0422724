/* The transpose of a convolution whose kernel spans most of an axis, where the other kernels would multiply mostly
 * padding. A matrix product gives each output's patch of inputs, and the patches are added where they belong. */
#include <stdlib.h>
#include <string.h>

#include "conv.h"

enum { LANES = AB_LANES_f32, PATCH_ELEMENTS = 1 << 19, CHUNK_ELEMENTS = 1 << 13 };

typedef struct {
    const ab_convolution *c;
    const float *patches; /* [images, output pixels, inputs of the group, taps] */
    float *y; /* The group's first plane in the first of those images. */
    int64_t inputs, planes, planes_per_chunk;
} plan;

/* Add the taps of one row of a patch to a row of the result. The first lies at `left`. */
AB_INLINE void add_row(const ab_windows *w, float *row, int64_t left, const float *taps) {
    int64_t gap = w->dilation[1], at = left < 0 ? ab_parts(-left, gap) : 0, end = w->kernel[1];
    if (left + (end - 1) * gap >= w->input[1]) end = ab_parts(w->input[1] - left, gap);
    for (; gap == 1 && at + LANES <= end; at += LANES)
        ab_store_f32(row + left + at, ab_load_f32(row + left + at) + ab_load_f32(taps + at));
    for (; at < end; at++) row[left + at * gap] += taps[at];
}

static void add_patches(void *context, int64_t chunk) {
    const plan *p = context;
    const ab_windows geometry = p->c->windows, *w = &geometry;
    int64_t taps = w->kernel[0] * w->kernel[1], size = w->input[0] * w->input[1], first = chunk * p->planes_per_chunk;
    for (int64_t plane = first; plane < ab_least(first + p->planes_per_chunk, p->planes); plane++) {
        int64_t image = plane / p->inputs, input = plane % p->inputs;
        const float *patch = p->patches + (image * w->output[0] * w->output[1] * p->inputs + input) * taps;
        float *y = memset(p->y + (image * p->c->inputs + input) * size, 0, size * sizeof(float));
        for (int64_t row = 0; row < w->output[0]; row++) {
            for (int64_t column = 0; column < w->output[1]; column++, patch += p->inputs * taps) {
                for (int64_t down = 0; down < w->kernel[0]; down++) {
                    int64_t at = row * w->stride[0] + down * w->dilation[0] - w->padding[0];
                    int64_t left = column * w->stride[1] - w->padding[1];
                    if (at >= 0 && at < w->input[0])
                        add_row(w, y + at * w->input[1], left, patch + down * w->kernel[1]);
                }
            }
        }
    }
}

int ab_scatter_conv_transpose_f32(const ab_convolution *c) {
    const ab_windows *w = &c->windows;
    int64_t inputs = c->inputs / c->groups, outputs = c->outputs / c->groups, taps = w->kernel[0] * w->kernel[1];
    int64_t pixels = w->output[0] * w->output[1], size = w->input[0] * w->input[1], depth = inputs * taps;
    int64_t most = ab_least(c->batch, PATCH_ELEMENTS / (pixels * depth + 1) + 1);
    float *patches = malloc((most * pixels * depth + 1) * sizeof(float));
    int failed = !patches;
    for (int64_t first = 0; first < c->batch && !failed; first += most) {
        for (int64_t group = 0; group < c->groups && !failed; group++) {
            ab_batch_axis images = {ab_least(most, c->batch - first), c->outputs * pixels};
            ab_product product = {pixels, depth, outputs, c->x + (first * c->outputs + group * outputs) * pixels,
                                  1, pixels, c->weight + group * outputs * depth, depth, 1, patches, depth,
                                  .batch_rank = 1, .batch = &images};
            plan p = {c, patches, c->y + (first * c->inputs + group * inputs) * size, inputs, images.size * inputs,
                      CHUNK_ELEMENTS / (pixels * taps + 1) + 1};
            if (!(failed = ab_matmul_f32(&product)))
                ab_parallel(add_patches, &p, ab_parts(p.planes, p.planes_per_chunk), p.planes * pixels * taps);
        }
    }
    return free(patches), -!!failed;
}
