/* Further kernels for sliding windows. They use the thread pool, with results that do not depend on it, and give 0, or -1
 * when memory runs out.
 *
 * The sizes are always those of a forward convolution. Its two transposes read other tensors from the same fields,
 * and have no epilogue:
 * - `transpose` takes `x` in the shape of the outputs, and gives `y` in the shape of the inputs;
 * - `weight_gradient` takes `weight` in the shape of the outputs, and gives `y` in the shape of the weights.
 */
#ifndef AB_CONV_H
#define AB_CONV_H

#include "kernels.h"
#include "matmul_panel.h"

int ab_indirect_conv_f32(const ab_convolution *convolution);
int ab_indirect_conv_transpose_f32(const ab_convolution *convolution);
int ab_indirect_conv_weight_gradient_f32(const ab_convolution *convolution);

int ab_scatter_conv_transpose_f32(const ab_convolution *convolution);

/* For one group, with strides and dilations of 1. They call the indirect kernels unless there are 3 x 3 taps. */
int ab_winograd_conv_transpose_f32(const ab_convolution *convolution);
int ab_winograd_conv_weight_gradient_f32(const ab_convolution *convolution);

/* For as many groups as there are inputs and outputs. */
int ab_depthwise_conv_f32(const ab_convolution *convolution);
int ab_depthwise_conv_transpose_f32(const ab_convolution *convolution);
int ab_depthwise_conv_weight_gradient_f32(const ab_convolution *convolution);

/* Add each element of `gradient` to the place in `y` where its window of `x` is largest. The rest of `y` becomes 0. */
int ab_max_pool_gradient_f32(const ab_windows *windows, int64_t planes, const float *gradient, const float *x, float *y);

AB_INLINE int64_t ab_volume(const int64_t *sizes) { return sizes[0] * sizes[1] * sizes[2]; }

/* How far apart neighbours lie along each axis of a dense volume. */
AB_INLINE void ab_dense_pitches(const int64_t *sizes, int64_t *pitches) {
    pitches[0] = sizes[1], pitches[1] = 1, pitches[2] = sizes[0] * sizes[1];
}

/* One element of a transpose by the definition, which multiplies no tap by a zero of the padding. */
static inline float ab_transpose_at(const ab_convolution *c, int64_t image, int64_t input, int64_t z, int64_t y,
                                    int64_t x) {
    const ab_windows *w = &c->windows;
    int64_t inputs = c->inputs / c->groups, outputs = c->outputs / c->groups, taps = ab_volume(w->kernel);
    int64_t first = input / inputs * outputs, plane = ab_volume(w->output), place[] = {y, x, z};
    int64_t tap_pitches[AB_AXES], pitches[AB_AXES];
    ab_dense_pitches(w->kernel, tap_pitches), ab_dense_pitches(w->output, pitches);
    double sum = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
        const float *from = c->x + image * c->outputs * plane;
        for (int axis = 0; axis < AB_AXES && from; axis++) {
            int64_t at = place[axis] + w->padding[axis] - tap / tap_pitches[axis] % w->kernel[axis] * w->dilation[axis];
            int reaches = at >= 0 && at % w->stride[axis] == 0 && at / w->stride[axis] < w->output[axis];
            from = reaches ? from + at / w->stride[axis] * pitches[axis] : NULL;
        }
        for (int64_t output = first; from && output < first + outputs && sum == sum; output++)
            sum += (double)from[output * plane] * c->weight[(output * inputs + input % inputs) * taps + tap];
    }
    return sum;
}

/* The kernels of a transpose pad with zeros, of which a tap that is not finite makes NaN. Such a tap shows in the first
 * pixels of its channel, whose NaNs are then summed again. */
static inline void ab_mend_transpose(const ab_convolution *c) {
    const ab_windows *w = &c->windows;
    int64_t width = w->input[1], area = w->input[0] * width, plane = area * w->input[2];
    for (int64_t input = 0; input < c->inputs && c->batch; input++) {
        float zero = 0;
        for (int64_t z = 0; z < ab_least(w->stride[2], w->input[2]); z++)
            for (int64_t y = 0; y < ab_least(w->stride[0], w->input[0]); y++)
                for (int64_t x = 0; x < ab_least(w->stride[1], width); x++)
                    zero *= c->y[input * plane + z * area + y * width + x];
        for (int64_t image = 0; image < c->batch && zero != 0; image++) {
            float *to = c->y + (image * c->inputs + input) * plane;
            for (int64_t at = 0; at < plane; at++)
                if (to[at] != to[at])
                    to[at] = ab_transpose_at(c, image, input, at / area, at % area / width, at % width);
        }
    }
}

/* Apply the epilogue to `pixels` outputs from `y` on, in each of some channels that lie `plane` apart. */
AB_INLINE void ab_finish_channels(const ab_convolution *c, int64_t first, int64_t channels, float *y, int64_t plane,
                                  int64_t pixels) {
    ab_epilogue epilogue = {c->scale ? c->scale + first : NULL, c->bias ? c->bias + first : NULL, NULL,
                            c->addend ? c->addend + (y - c->y) : NULL, c->activation};
    ab_finish_f32(&epilogue, y, plane, channels, pixels);
}

#endif
