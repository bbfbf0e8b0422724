/* Convolution as a matrix product: the weights as they lie, times panels of input windows that are packed on the way. */
#include <stdatomic.h>

#include "kernels.h"
#include "matmul_panel.h"

enum { LANES = AB_LANES_f32, PANEL = AB_TILE_VECTORS * LANES };

typedef struct {
    ab_convolution c;
    int64_t inputs, outputs; /* Of one group. */
    int64_t pixels, panels, rows, row_parts, channels; /* A panel is packed for so many input channels at a time. */
    _Atomic int out_of_memory;
} plan;

/* Neighbouring places of a panel's row that come from one row of the input. */
typedef struct {
    int to, count;
    int64_t from;
} run;

/* The runs that one tap of the kernel reads, for `width` output pixels from `first` on. The rest is padding. */
static int find_runs(const ab_windows *w, int64_t tap, int64_t first, int width, run *runs) {
    int64_t top = tap / w->kernel[1] * w->dilation[0] - w->padding[0];
    int64_t left = tap % w->kernel[1] * w->dilation[1] - w->padding[1], step = w->stride[1];
    int64_t low = left < 0 ? ab_parts(-left, step) : 0;
    int64_t high = left < w->input[1] ? ab_least(w->output[1], ab_parts(w->input[1] - left, step)) : 0;
    int count = 0;
    for (int64_t row = first / w->output[1], at = row * w->output[1] - first; at < width; row++, at += w->output[1]) {
        int64_t y = top + row * w->stride[0], start = at + low < 0 ? -at : low, end = ab_least(high, width - at);
        if (y < 0 || y >= w->input[0] || start >= end) continue;
        run next = {at + start, end - start, y * w->input[1] + left + start * step}, *last = runs + count - 1;
        if (count && last->to + last->count == next.to && last->from + last->count * step == next.from)
            last->count += next.count;
        else
            runs[count++] = next;
    }
    return count;
}

AB_INLINE ab_vec_f32 gather(const float *from, int64_t step, int count) {
    if (step == 1) return ab_load_part_f32(from, count, 0);
    if (step > 2) return ab_load_strided_f32(from, step, count, 0);
    int span = 2 * count - 1;
    ab_vec_f32 low = ab_load_part_f32(from, ab_least(span, LANES), 0);
    return ab_evens_f32(low, span > LANES ? ab_load_part_f32(from + LANES, span - LANES, 0) : low);
}

static void pack_windows(float *panel, const ab_windows *w, const float *x, int64_t channels, int64_t first, int width) {
    int64_t taps = w->kernel[0] * w->kernel[1], plane = w->input[0] * w->input[1], step = w->stride[1];
    run runs[PANEL];
    for (int64_t tap = 0; tap < taps; tap++) {
        int count = find_runs(w, tap, first, width, runs);
        for (int64_t channel = 0; channel < channels; channel++) {
            float *to = panel + (channel * taps + tap) * PANEL;
            AB_UNROLL for (int j = 0; j < PANEL; j += LANES) ab_store_f32(to + j, ab_splat_f32(0));
            for (const run *r = runs; r < runs + count; r++) {
                const float *from = x + channel * plane + r->from;
                for (int j = 0; j < r->count; j += LANES) {
                    int lanes = ab_least(LANES, r->count - j);
                    if (tap == 0) __builtin_prefetch(from + 8 * plane + j * step);
                    ab_store_part_f32(to + r->to + j, gather(from + j * step, step, lanes), lanes);
                }
            }
        }
    }
}

static void run_chunk(void *context, int64_t chunk) {
    plan *p = context;
    const ab_convolution *c = &p->c;
    const ab_windows *w = &c->windows;
    int64_t index = chunk % p->panels, row = chunk / p->panels % p->row_parts * p->rows;
    int64_t matrix = chunk / p->panels / p->row_parts, output = matrix % c->groups * p->outputs + row;
    /* Panels share the vectors evenly: a narrow last one would run slowly. */
    int64_t vectors = ab_parts(p->pixels, LANES), first = vectors * index / p->panels * LANES;
    int width = ab_least(vectors * (index + 1) / p->panels * LANES, p->pixels) - first;
    int64_t taps = w->kernel[0] * w->kernel[1], plane = w->input[0] * w->input[1], depth = p->inputs * taps;
    int64_t y_at = (matrix * p->outputs + row) * p->pixels + first, done = 0;
    float *room = ab_scratch(AB_PANEL_SCRATCH, p->channels * taps * PANEL * sizeof(float));
    if (!room) {
        p->out_of_memory = 1;
        return;
    }
    ab_epilogue epilogue = {c->scale ? c->scale + output : NULL, c->bias ? c->bias + output : NULL, NULL,
                            c->addend ? c->addend + y_at : NULL, c->activation};
    do {
        int64_t channels = ab_least(p->channels, p->inputs - done);
        pack_windows(room, w, c->x + (matrix * p->inputs + done) * plane, channels, first, width);
        ab_multiply_panel_f32(&(ab_panel){ab_least(p->rows, p->outputs - row), channels * taps, width,
                                          c->weight + output * depth + done * taps, depth, 1, room, PANEL, c->y + y_at,
                                          p->pixels, done > 0, done + channels == p->inputs ? &epilogue : NULL, NULL, 0});
        done += channels;
    } while (done < p->inputs);
}

int ab_conv_f32(const ab_convolution *c) {
    const ab_windows *w = &c->windows;
    plan p = {.c = *c, c->inputs / c->groups, c->outputs / c->groups, w->output[0] * w->output[1]};
    int64_t matrices = c->batch * c->groups, taps = w->kernel[0] * w->kernel[1], depth = p.inputs * taps;
    if (!matrices || !p.outputs || !p.pixels) return 0;
    p.panels = ab_parts(p.pixels, PANEL);
    p.rows = ab_chunk_rows(p.outputs, matrices * p.panels);
    p.row_parts = ab_parts(p.outputs, p.rows);
    p.channels = depth ? ab_parts(p.inputs, ab_parts(depth, 2 * AB_PANEL_DEPTH)) : p.inputs;
    ab_parallel(run_chunk, &p, matrices * p.row_parts * p.panels, matrices * ab_product_work(p.outputs, p.pixels, depth));
    return -p.out_of_memory;
}
