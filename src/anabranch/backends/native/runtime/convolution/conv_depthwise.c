/* Convolutions in which each channel has its own kernel, and their transposes.
 *
 * A band of rows is copied with one channel in each lane and zeros around it. Every tap is then one multiplication of
 * whole vectors, whatever the strides and the size of the image. The transpose is the same on a copy that is spread out.
 */
#include <stdatomic.h>
#include <string.h>

#include "conv.h"

enum { LANES = AB_LANES_f32, CHAINS = LANES < 8 ? LANES : 8, BAND_VECTORS = 512, LEAST_ROWS = 8 };
typedef ab_vec_f32 vec;

typedef struct {
    const ab_convolution *c;
    /* Element i of the source lies at `front + i * spread` in the copy, and a result's window starts at `i * stride`. */
    int64_t source[2], result[2], front[2], spread[2], stride[2];
    int is_flipped;
    int64_t pitch, rows, bands, blocks;
    vec *sums; /* For the gradient of the weights: those of each chunk. */
    _Atomic int out_of_memory;
} plan;

/* Up to a square of the pixels of some planes, with one pixel in each vector. Missing planes repeat the last. */
AB_INLINE void load_square(vec *square, const float *from, int64_t plane, int channels, int pixels) {
    AB_UNROLL for (int j = 0; j < LANES; j++, from += j < channels ? plane : 0) {
        __builtin_prefetch(from + 3 * LANES);
        square[j] = ab_load_part_f32(from, pixels, 0);
    }
    ab_transpose_f32(square);
}

/* Fill the copy's `rows`, from row `top` on. */
static void copy_band(const plan *p, vec *copy, int64_t top, int64_t rows, const float *x, int channels) {
    int64_t width = p->source[1], pitch = p->pitch, left = p->front[1], step = p->spread[1];
    int64_t above = top - p->front[0], first = above > 0 ? ab_parts(above, p->spread[0]) : 0;
    int64_t end = above + rows > 0 ? ab_least(p->source[0], ab_parts(above + rows, p->spread[0])) * width : 0;
    int64_t row = (first * p->spread[0] - above) * pitch, column = 0, down = p->spread[0] * pitch;
    memset(copy, 0, rows * pitch * sizeof(vec));
    for (int64_t at = first * width; at < end; at += LANES) {
        vec square[LANES];
        int count = ab_least(LANES, end - at);
        load_square(square, x + at, p->source[0] * width, channels, count);
        for (int i = 0; i < count; i++) {
            if ((uint64_t)(left + column * step) < (uint64_t)pitch) copy[row + left + column * step] = square[i];
            if (++column == width) column = 0, row += down;
        }
    }
}

/* The windows of a whole square of results. */
AB_INLINE void convolve(vec *square, const vec *const *windows, const vec *weights, const int64_t *offsets,
                        int64_t taps) {
    for (int first = 0; first < LANES; first += CHAINS) {
        vec sums[CHAINS];
        AB_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = ab_splat_f32(0);
        for (int64_t tap = 0; tap < taps; tap++)
            AB_UNROLL for (int i = 0; i < CHAINS; i++)
                sums[i] = ab_fma_f32(windows[first + i][offsets[tap]], weights[tap], sums[i]);
        AB_UNROLL for (int i = 0; i < CHAINS; i++) square[first + i] = sums[i];
    }
}

AB_INLINE void correlate(vec *sums, const vec *square, int count, const vec *const *windows, const int64_t *offsets,
                         int64_t taps) {
    for (int64_t tap = 0; tap < taps; tap++) {
        vec even = ab_splat_f32(0), odd = even;
        int i = 0;
        for (; i + 1 < count; i += 2) {
            even = ab_fma_f32(windows[i][offsets[tap]], square[i], even);
            odd = ab_fma_f32(windows[i + 1][offsets[tap]], square[i + 1], odd);
        }
        sums[tap] += even + (i < count ? ab_fma_f32(windows[i][offsets[tap]], square[i], odd) : odd);
    }
}

static void run_band(void *context, int64_t chunk) {
    plan *p = context;
    const ab_convolution *c = p->c;
    const ab_windows *w = &c->windows;
    int64_t top = chunk % p->bands * p->rows, rows = ab_least(p->rows, p->result[0] - top), width = p->result[1];
    int64_t channel = chunk / p->bands % p->blocks * LANES, plane = chunk / p->bands / p->blocks * c->inputs + channel;
    int64_t taps = w->kernel[0] * w->kernel[1], pixels = p->result[0] * width, start = plane * pixels + top * width;
    int64_t height = (rows - 1) * p->stride[0] + (w->kernel[0] - 1) * w->dilation[0] + 1;
    int channels = ab_least(LANES, c->inputs - channel);
    vec *weights = ab_scratch(AB_CHUNK_SCRATCH, (2 * taps + height * p->pitch) * sizeof(vec));
    if (!weights) {
        p->out_of_memory = 1;
        return;
    }
    vec *copy = weights + 2 * taps, *sums = p->sums ? p->sums + chunk * taps : NULL;
    int64_t *offsets = (int64_t *)(weights + taps);
    for (int64_t down = 0, tap = 0; down < w->kernel[0]; down++) {
        for (int64_t across = 0; across < w->kernel[1]; across++, tap++) {
            offsets[p->is_flipped ? taps - 1 - tap : tap] = down * w->dilation[0] * p->pitch + across * w->dilation[1];
            if (sums) sums[tap] = ab_splat_f32(0);
            else weights[tap] = ab_load_strided_f32(c->weight + channel * taps + tap, taps, channels, 0);
        }
    }
    copy_band(p, copy, top * p->stride[0], height, c->x + plane * p->source[0] * p->source[1], channels);
    for (int64_t at = 0, column = 0, row = 0; at < rows * width; at += LANES) {
        int count = ab_least(LANES, rows * width - at);
        const vec *windows[LANES];
        vec square[LANES];
        for (int i = 0; i < LANES; i++) {
            windows[i] = i < count ? copy + row + column * p->stride[1] : copy;
            if (++column == width) column = 0, row += p->stride[0] * p->pitch;
        }
        if (sums) {
            load_square(square, c->weight + start + at, pixels, channels, count);
            correlate(sums, square, count, windows, offsets, taps);
        } else {
            convolve(square, windows, weights, offsets, taps);
            ab_transpose_f32(square);
            for (int j = 0; j < channels; j++) ab_store_part_f32(c->y + start + j * pixels + at, square[j], count);
        }
    }
    if (!sums) ab_finish_channels(c, channel, channels, c->y + start, pixels, rows * width);
}

/* Gives the number of chunks. */
static int64_t make_plan(plan *p, const ab_convolution *c, int is_transposed) {
    const ab_windows *w = &c->windows;
    *p = (plan){c, .is_flipped = is_transposed, .blocks = ab_parts(c->inputs, LANES)};
    for (int axis = 0; axis < 2; axis++) {
        int64_t reach = (w->kernel[axis] - 1) * w->dilation[axis];
        p->source[axis] = is_transposed ? w->output[axis] : w->input[axis];
        p->result[axis] = is_transposed ? w->input[axis] : w->output[axis];
        p->front[axis] = is_transposed ? reach - w->padding[axis] : w->padding[axis];
        p->spread[axis] = is_transposed ? w->stride[axis] : 1;
        p->stride[axis] = is_transposed ? 1 : w->stride[axis];
        p->pitch = (p->result[axis] - 1) * p->stride[axis] + reach + 1;
    }
    if (!p->result[0] || !p->result[1]) return 0;
    p->bands = ab_parts(p->result[0], LEAST_ROWS + BAND_VECTORS / (p->pitch * p->stride[0] + 1));
    p->rows = ab_parts(p->result[0], p->bands);
    p->bands = ab_parts(p->result[0], p->rows);
    return c->batch * p->blocks * p->bands;
}

static int run(plan *p, int64_t chunks) {
    const int64_t *kernel = p->c->windows.kernel;
    ab_parallel(run_band, p, chunks, chunks * p->rows * p->result[1] * (kernel[0] * kernel[1] + 24) / 4);
    return -p->out_of_memory;
}

int ab_depthwise_conv_f32(const ab_convolution *c) {
    plan p;
    int64_t chunks = make_plan(&p, c, 0);
    return run(&p, chunks);
}

int ab_depthwise_conv_transpose_f32(const ab_convolution *c) {
    plan p;
    if (run(&p, make_plan(&p, c, 1))) return -1;
    ab_mend_transpose(c);
    return 0;
}

int ab_depthwise_conv_weight_gradient_f32(const ab_convolution *c) {
    plan p;
    int64_t chunks = make_plan(&p, c, 0), taps = c->windows.kernel[0] * c->windows.kernel[1];
    if (!(p.sums = ab_scratch(AB_SHARED_SCRATCH, chunks * taps * sizeof(vec))) || run(&p, chunks)) return -1;
    for (int64_t block = 0; block < p.blocks; block++) {
        for (int64_t tap = 0; tap < taps; tap++) {
            vec sum = ab_splat_f32(0);
            for (int64_t image = 0; image < c->batch; image++)
                for (int64_t band = 0; band < p.bands; band++)
                    sum += p.sums[((image * p.blocks + block) * p.bands + band) * taps + tap];
            for (int j = 0; j < ab_least(LANES, c->inputs - block * LANES); j++)
                c->y[(block * LANES + j) * taps + tap] = sum[j];
        }
    }
    return 0;
}
