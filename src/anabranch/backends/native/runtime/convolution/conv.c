/* Convolution as a matrix product: the weights as they lie, times panels of input windows packed on the way. */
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

/* Some lanes of one vector of a panel, which a single load from each input channel provides. */
typedef struct {
    ab_mask_f32 lanes;
    int64_t to, from; /* `from` is where lane 0 would lie, which may be outside the channel. */
    int32_t continues; /* All ones if the piece before is of the same vector. */
} piece;

/* Add to the pieces that end at `end` the places `to` up to `to + count` of the panel. Gives the new end. */
static piece *add_run(piece *end, int64_t to, int64_t count, int64_t from, int64_t step) {
    for (int64_t stop = to + count, lanes; to < stop; to += lanes, from += lanes * step) {
        int lane = to % LANES;
        lanes = step > 2 ? 1 : ab_least(LANES - lane, stop - to);
        piece next = {ab_first_lanes_f32(lane + lanes) & ~ab_first_lanes_f32(lane), to - lane,
                      from - lane * (step == 2 ? 2 : 1), -(end[-1].to == to - lane)};
        if (end[-1].to == next.to && end[-1].from == next.from) end[-1].lanes |= next.lanes;
        else *end++ = next;
    }
    return end;
}

/* The pieces for `width` output pixels from `first` on, in the panel's order. What none provides is padding. */
static piece *find_pieces(piece *end, const ab_windows *w, int64_t first, int width) {
    int64_t step = w->stride[1], columns = w->output[1], first_row = first / columns, to = 0;
    for (int64_t down = 0; down < w->kernel[0]; down++) {
        for (int64_t across = 0; across < w->kernel[1]; across++, to += PANEL) {
            int64_t left = across * w->dilation[1] - w->padding[1], low = left < 0 ? ab_parts(-left, step) : 0;
            int64_t high = left < w->input[1] ? ab_least(columns, ab_parts(w->input[1] - left, step)) : 0;
            for (int64_t row = first_row, at = row * columns - first; at < width; row++, at += columns) {
                int64_t y = row * w->stride[0] + down * w->dilation[0] - w->padding[0];
                int64_t start = at + low < 0 ? -at : low, count = ab_least(high, width - at) - start;
                if (y >= 0 && y < w->input[0])
                    end = add_run(end, to + at + start, count, y * w->input[1] + left + start * step, step);
            }
        }
    }
    return end;
}

/* Pack one channel. Near the ends of x, a load must read only its own lanes. */
AB_INLINE void pack_channel(float *panel, const piece *part, const piece *end, const float *x, int64_t ahead, int step,
                            int is_near_end) {
    for (ab_mask_f32 sum = {0}; part < end; part++) {
        const float *from = x + part->from;
        ab_vec_f32 y;
        if (is_near_end) {
            float edge[LANES];
            for (int lane = 0; lane < LANES; lane++) edge[lane] = part->lanes[lane] ? from[lane * step] : 0;
            y = ab_load_f32(edge);
        } else {
            __builtin_prefetch(from + ahead);
            y = step == 1 ? ab_load_f32(from) : ab_evens_f32(ab_load_f32(from), ab_load_f32(from + LANES));
        }
        sum = (part->lanes & (ab_mask_f32)y) | (sum & part->continues);
        ab_store_f32(panel + part->to, (ab_vec_f32)sum);
    }
}

/* Pack `channels` input channels from element `at` of x on. */
static void pack_windows(float *panel, const plan *p, const piece *pieces, const piece *end, int64_t at,
                         int64_t channels) {
    const ab_windows *w = &p->c.windows;
    int64_t taps = w->kernel[0] * w->kernel[1], plane = w->input[0] * w->input[1], ahead = 4 * plane + LANES - 1;
    int64_t total = p->c.batch * p->c.inputs * plane, step = w->stride[1] == 2 ? 2 : 1, lowest = 0, highest = 0;
    for (const piece *part = pieces; part < end; part++)
        lowest = ab_least(lowest, part->from), highest = part->from > highest ? part->from : highest;
    for (; channels > 0; channels--, at += plane, panel += taps * PANEL) {
        const float *x = p->c.x + at;
        if (at + lowest < 0 || at + highest + 2 * LANES > total) pack_channel(panel, pieces, end, x, ahead, step, 1);
        else if (step == 1) pack_channel(panel, pieces, end, x, ahead, 1, 0);
        else pack_channel(panel, pieces, end, x, ahead, 2, 0);
    }
}

/* Clear the vectors of the panel that are all padding. */
static void clear_gaps(float *panel, const piece *part, const piece *end, int64_t taps, int width, int64_t channels) {
    for (int64_t to = 0; to < taps * PANEL; to += LANES) {
        while (part < end && part->to < to) part++;
        if (to % PANEL < width && (part == end || part->to > to))
            for (int64_t i = 0; i < channels; i++) ab_store_f32(panel + i * taps * PANEL + to, ab_splat_f32(0));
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
    piece *pieces = ab_scratch(AB_CHUNK_SCRATCH, (1 + taps * PANEL) * sizeof(piece));
    if (!room || !pieces) {
        p->out_of_memory = 1;
        return;
    }
    *pieces++ = (piece){.to = -1}; /* So that every piece has one before it. */
    const piece *end = find_pieces(pieces, w, first, width);
    clear_gaps(room, pieces, end, taps, width, p->channels);
    ab_epilogue epilogue = {c->scale ? c->scale + output : NULL, c->bias ? c->bias + output : NULL, NULL,
                            c->addend ? c->addend + y_at : NULL, c->activation};
    do {
        int64_t channels = ab_least(p->channels, p->inputs - done);
        pack_windows(room, p, pieces, end, (matrix * p->inputs + done) * plane, channels);
        ab_panel panel = {.m = ab_least(p->rows, p->outputs - row), .k = channels * taps, .width = width,
                          .a = c->weight + output * depth + done * taps, .a_row = depth, .a_column = 1,
                          .b = room, .b_row = PANEL, .c = c->y + y_at, .c_row = p->pixels, .accumulate = done > 0,
                          .epilogue = done + channels == p->inputs ? &epilogue : NULL};
        ab_multiply_panel_f32(&panel);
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
    p.channels = depth ? ab_parts(p.inputs, ab_parts(depth, AB_SUM_DEPTH)) : p.inputs;
    ab_parallel(run_chunk, &p, matrices * p.row_parts * p.panels,
                matrices * ab_product_work(p.outputs, p.pixels, depth));
    return -p.out_of_memory;
}
