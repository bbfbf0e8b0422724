/* Max pooling: down the rows of a window first, in whole vectors, and then along them. */
#include <stdatomic.h>

#include "kernels.h"
#include "thread_pool.h"
#include "vector.h"

enum { LANES = AB_LANES_f32 };

typedef struct {
    ab_windows w;
    const float *x;
    float *y;
    _Atomic int out_of_memory;
} plan;

static void pool_plane(void *context, int64_t plane) {
    plan *p = context;
    const ab_windows w = p->w;
    const float *x = p->x + plane * w.input[0] * w.input[1], lowest = -__builtin_inff();
    float *y = p->y + plane * w.output[0] * w.output[1];
    int64_t step = w.stride[1], padded = w.input[1] + 2 * w.padding[1] + 2 * LANES;
    float *line = ab_scratch(AB_CHUNK_SCRATCH, padded * sizeof(float));
    if (!line) {
        p->out_of_memory = 1;
        return;
    }
    for (int64_t j = 0; j < w.padding[1]; j++) line[j] = lowest;
    for (int64_t j = w.padding[1] + w.input[1]; j < padded; j++) line[j] = lowest;
    for (int64_t row = 0; row < w.output[0]; row++, y += w.output[1]) {
        for (int64_t j = 0; j < w.input[1]; j += LANES) {
            int count = w.input[1] - j < LANES ? w.input[1] - j : LANES;
            ab_vec_f32 best = ab_splat_f32(lowest);
            for (int64_t tap = 0, at = row * w.stride[0] - w.padding[0]; tap < w.kernel[0]; tap++, at += w.dilation[0])
                if (at >= 0 && at < w.input[0])
                    best = ab_max_f32(ab_load_part_f32(x + at * w.input[1] + j, count, lowest), best);
            ab_store_f32(line + w.padding[1] + j, best);
        }
        for (int64_t j = 0; j < w.output[1]; j += LANES) {
            int count = w.output[1] - j < LANES ? w.output[1] - j : LANES;
            ab_vec_f32 best = ab_splat_f32(lowest);
            for (int64_t tap = 0; tap < w.kernel[1]; tap++) {
                const float *from = line + j * step + tap * w.dilation[1];
                ab_vec_f32 next = step == 2 ? ab_evens_f32(ab_load_f32(from), ab_load_f32(from + LANES))
                                : step == 1 ? ab_load_f32(from)
                                            : ab_load_strided_f32(from, step, count, lowest);
                best = ab_max_f32(next, best);
            }
            ab_store_part_f32(y + j, best, count);
        }
    }
}

int ab_max_pool_f32(const ab_windows *windows, int64_t planes, const float *x, float *y) {
    plan p = {*windows, x, y, 0};
    ab_parallel(pool_plane, &p, planes, planes * windows->input[0] * windows->input[1] / 4);
    return -p.out_of_memory;
}
