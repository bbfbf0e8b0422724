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

/* For one group, with strides and dilations of 1. They call the indirect kernels unless there are 3 x 3 taps. */
int ab_winograd_conv_f32(const ab_convolution *convolution);
int ab_winograd_conv_transpose_f32(const ab_convolution *convolution);
int ab_winograd_conv_weight_gradient_f32(const ab_convolution *convolution);

/* For as many groups as there are inputs and outputs. */
int ab_depthwise_conv_f32(const ab_convolution *convolution);
int ab_depthwise_conv_transpose_f32(const ab_convolution *convolution);
int ab_depthwise_conv_weight_gradient_f32(const ab_convolution *convolution);

/* Add each element of `gradient` to the place in `y` where its window of `x` is largest. The rest of `y` becomes 0. */
int ab_max_pool_gradient_f32(const ab_windows *windows, int64_t planes, const float *gradient, const float *x, float *y);

/* Apply the epilogue to `pixels` outputs from `y` on, in each of some channels that lie `plane` apart. */
AB_INLINE void ab_finish_channels(const ab_convolution *c, int64_t first, int64_t channels, float *y, int64_t plane,
                                  int64_t pixels) {
    ab_epilogue epilogue = {c->scale ? c->scale + first : NULL, c->bias ? c->bias + first : NULL, NULL,
                            c->addend ? c->addend + (y - c->y) : NULL, c->activation};
    ab_finish_f32(&epilogue, y, plane, channels, pixels);
}

#endif
