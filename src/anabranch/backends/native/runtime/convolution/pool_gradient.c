/* The gradient of max pooling. A vector of windows searches at a time, and then each adds to the place that it found.
 * As in PyTorch, that is the first largest element, or the last NaN.
 */
#include <stdatomic.h>
#include <string.h>

#include "conv.h"

enum { LANES = AB_LANES_f32 };
typedef ab_vec_f32 vec;
typedef ab_mask_f32 ints;

typedef struct {
    ab_windows w;
    const float *gradient, *x;
    float *y;
    _Atomic int out_of_memory;
} plan;

static void run_plane(void *context, int64_t plane) {
    plan *p = context;
    const ab_windows w = p->w;
    int64_t size = w.input[0] * w.input[1], step = w.stride[1], taps = w.kernel[0] * w.kernel[1];
    int64_t margin = w.padding[1] + 2 * LANES; /* Loads reach this far outside the plane, in lanes that do not count. */
    int64_t *offsets = ab_scratch(AB_CHUNK_SCRATCH, taps * sizeof(int64_t) + (size + 2 * margin) * sizeof(float));
    if (!offsets) {
        p->out_of_memory = 1;
        return;
    }
    float *x = (float *)(offsets + taps) + margin, *y = p->y + plane * size;
    const float *gradient = p->gradient + plane * w.output[0] * w.output[1];
    memcpy(x, p->x + plane * size, size * sizeof(float));
    memset(y, 0, size * sizeof(float));
    for (int64_t down = 0, tap = 0; down < w.kernel[0]; down++)
        for (int64_t across = 0; across < w.kernel[1]; across++)
            offsets[tap++] = down * w.dilation[0] * w.input[1] + across * w.dilation[1];
    for (int64_t row = 0; row < w.output[0]; row++, gradient += w.output[1]) {
        for (int64_t j = 0; j < w.output[1]; j += LANES) {
            int64_t top = row * w.stride[0] - w.padding[0], left = j * step - w.padding[1];
            int64_t corner = top * w.input[1] + left;
            int count = ab_least(LANES, w.output[1] - j);
            ints found = (ints){0} - 1, along = ab_lane_numbers_f32() * (int32_t)step;
            vec best = ab_splat_f32(0);
            for (int64_t down = 0; down < w.kernel[0]; down++) {
                if ((uint64_t)(top + down * w.dilation[0]) >= (uint64_t)w.input[0]) continue;
                for (int64_t across = 0, tap = down * w.kernel[1]; across < w.kernel[1]; across++, tap++) {
                    const float *from = x + corner + offsets[tap];
                    int64_t column = left + across * w.dilation[1];
                    vec next = step == 2 ? ab_evens_f32(ab_load_f32(from), ab_load_f32(from + LANES))
                             : step == 1 ? ab_load_f32(from)
                                         : ab_load_strided_f32(from, step, count, 0);
                    ints inside = (along >= (int32_t)ab_least(-column * (column < 0), INT32_MAX)) &
                                  (along < (int32_t)ab_least(w.input[1] - column, INT32_MAX));
                    ints better = inside & ((next > best) | (next != next) | (found < 0));
                    best = ab_select_f32(better, next, best);
                    found = (better & (int32_t)tap) | (~better & found);
                }
            }
            for (int i = 0; i < count; i++)
                if (found[i] >= 0) y[corner + i * step + offsets[found[i]]] += gradient[j + i];
        }
    }
}

int ab_max_pool_gradient_f32(const ab_windows *windows, int64_t planes, const float *gradient, const float *x, float *y) {
    plan p = {*windows, gradient, x, y, 0};
    ab_parallel(run_plane, &p, planes, planes * windows->input[0] * windows->input[1] / 2);
    return -p.out_of_memory;
}
