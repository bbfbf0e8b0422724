/* Convolution and its two transposes, as one matrix product that finds its elements through tables of offsets.
 *
 * The left operand is a padded copy of the images, whose elements are read one by one where they lie: no window is
 * copied. Vectors run along the channels of the result, so no lane is lost at the edge of a small image. For a
 * result of few channels they run along its rows: see conv_runs.c.
 *
 *                    rows            steps of a sum     columns
 * convolution        output pixels   inputs and taps    outputs
 * transpose          input pixels    outputs and taps   inputs      (once for each remainder of the strides)
 * weight gradient    inputs, taps    output pixels      outputs
 */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "conv_product.h"

enum { LANES = AB_LANES_f32, PANEL = AB_TILE_VECTORS * LANES, BLOCK = 48, MOST_ROWS = 16 * BLOCK, DEPTH = 640 };
enum { SLAB_ELEMENTS = 1 << 17, MOST_SCRATCH_BYTES = 16 << 20, MOST_SHARES = 16 };
typedef ab_vec_f32 vec;
typedef ab_indirect_product product;

/* Rows past `last` repeat it. The rows of b and of the sums are `vectors` long. */
AB_INLINE void tile(int rows, int vectors, const float *a, const int64_t *a_rows, int64_t last, const int64_t *steps,
                    int64_t k, const vec *b, vec *to, int accumulate) {
    const float *from[8];
    vec sums[8][AB_TILE_VECTORS], y[AB_TILE_VECTORS];
    AB_UNROLL for (int i = 0; i < rows; i++) {
        from[i] = a + a_rows[ab_least(i, last)];
        __asm__("" : "+r"(from[i])); /* Or the compiler adds `a` again at each step. */
        AB_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = ab_splat_f32(0);
    }
#pragma GCC unroll 2
    for (const int64_t *end = steps + k; steps < end; steps++, b += vectors) {
        AB_UNROLL for (int j = 0; j < vectors; j++) y[j] = b[j];
        AB_UNROLL for (int i = 0; i < rows; i++) {
            vec x = ab_splat_f32(from[i][*steps]);
            AB_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = ab_fma_f32(x, y[j], sums[i][j]);
        }
    }
    AB_UNROLL for (int i = 0; i < rows; i++) AB_UNROLL for (int j = 0; j < vectors; j++, to++)
        *to = accumulate ? *to + sums[i][j] : sums[i][j]; /* Partial sums round less than one long sum. */
}

typedef void block_function(const float *a, const int64_t *a_rows, int64_t count, const int64_t *steps, int64_t k,
                            const vec *b, vec *to, int accumulate);
#define BLOCK_FUNCTION(vectors)                                                                                      \
    static void block_##vectors(const float *a, const int64_t *a_rows, int64_t count, const int64_t *steps,          \
                                int64_t k, const vec *b, vec *to, int accumulate) {                                  \
        enum { ROWS = vectors < AB_TILE_VECTORS ? 8 : 6 };                                                           \
        for (int64_t i = 0; i < count; i += ROWS)                                                                    \
            tile(ROWS, vectors, a, a_rows + i, count - i - 1, steps, k, b, to + i * vectors, accumulate);            \
    }
BLOCK_FUNCTION(1) BLOCK_FUNCTION(2)
#if AB_VECTOR_REGISTERS == 32
BLOCK_FUNCTION(3) BLOCK_FUNCTION(4)
static block_function *const blocks[] = {0, block_1, block_2, block_3, block_4};
#else
static block_function *const blocks[] = {0, block_1, block_2};
#endif

/* One vector of columns of b. The steps that lie within a vector's length of each other are transposed together. */
static void pack_columns(vec *to, int vectors, const float *b, const int64_t *steps, int64_t k, int64_t b_column,
                         int columns) {
    for (int64_t at = 0, end; at < k; at = end) {
        for (end = at + 1; b_column != 1 && end < k && steps[end] - steps[at] < LANES;) end++;
        const float *from = b + steps[at];
        if (b_column == 1) {
            to[at * vectors] = ab_load_part_f32(from, columns, 0);
            continue;
        }
        vec square[LANES];
        int span = steps[end - 1] - steps[at] + 1;
        AB_UNROLL for (int j = 0; j < LANES; j++, from += j < columns ? b_column : 0) {
            __builtin_prefetch(from + 4 * LANES);
            square[j] = ab_load_part_f32(from, span, 0);
        }
        ab_transpose_f32(square);
        for (int64_t step = at; step < end; step++) to[step * vectors] = square[steps[step] - steps[at]];
    }
}

/* Up to a square of sums. Rows that follow each other in c are stored as vectors. */
static void store_square(const product *p, const vec *sums, int vectors, float *c, const int64_t *rows, int count,
                         int columns) {
    int is_dense = 1;
    for (int i = 1; i < count; i++) is_dense &= rows[i] == rows[0] + i;
    if (!is_dense) {
        int64_t c_column = p->c_column;
        for (int j = 0; j < columns; j++)
            for (int i = count - 1; i >= 0; i -= 5) __builtin_prefetch(c + j * c_column + rows[i], 1);
        for (int j = 0; j < columns; j++, c += c_column) {
            const float *from = (const float *)sums + j;
            if (p->accumulate) for (int i = 0; i < count; i++) c[rows[i]] += from[i * vectors * LANES];
            else for (int i = 0; i < count; i++) c[rows[i]] = from[i * vectors * LANES];
        }
        return;
    }
    vec square[LANES];
    AB_UNROLL for (int i = 0; i < LANES; i++) square[i] = sums[i * vectors];
    ab_transpose_f32(square);
    c += rows[0];
    for (int j = 0; j < columns; j++, c += p->c_column) {
        __builtin_prefetch(c + BLOCK + LANES - 1, 1);
        ab_store_part_f32(c, p->accumulate ? square[j] + ab_load_part_f32(c, count, 0) : square[j], count);
    }
}

static void store_block(const product *p, const vec *sums, int vectors, float *c, const int64_t *rows, int count,
                        int64_t channel, int width) {
    for (int j = 0; j < width; j += LANES)
        for (int i = 0; i < count; i += LANES)
            store_square(p, sums + i * vectors + j / LANES, vectors, c + j * p->c_column, rows + i,
                         ab_least(LANES, count - i), ab_least(LANES, width - j));
    const ab_convolution *e = p->epilogue;
    for (int i = 0, end; e && i < count; i = end) {
        for (end = i + 1; end < count && rows[end] == rows[end - 1] + 1;) end++;
        ab_finish_channels(e, channel, width, c + rows[i], p->c_column, end - i);
    }
}

static void run_chunk(void *context, int64_t chunk) {
    product *p = context;
    int64_t first = chunk % p->row_parts * p->rows, m = ab_least(p->rows, p->m - first), rest = chunk / p->row_parts;
    int64_t panel = rest % p->panels, group = rest / p->panels % p->groups, share = rest / p->panels / p->groups;
    int64_t all = ab_parts(p->n, LANES), column = all * panel / p->panels * LANES;
    int width = ab_least(all * (panel + 1) / p->panels * LANES, p->n) - column, vectors = ab_parts(width, LANES);
    int64_t done = p->k * share / p->shares, end = p->k * (share + 1) / p->shares;
    int64_t passes = ab_parts(end - done, p->epilogue ? AB_SUM_DEPTH : DEPTH), depth = passes ? ab_parts(end - done, passes) : 0;
    vec *packed = ab_scratch(AB_PANEL_SCRATCH, depth * vectors * sizeof(vec));
    vec *sums = ab_scratch(AB_CHUNK_SCRATCH, (passes > 1 ? p->rows : BLOCK) * vectors * sizeof(vec));
    if (!packed || !sums) {
        p->out_of_memory = 1;
        return;
    }
    const float *a = p->a + group * p->a_group, *b = p->b + group * p->b_group + column * p->b_column;
    float *c = p->c + group * p->c_group + share * p->c_share + column * p->c_column;
    for (int pass = 0; !pass || done < end; pass++, done += depth) {
        int64_t k = ab_least(depth, end - done);
        for (int j = 0; j < vectors; j++)
            pack_columns(packed + j, vectors, b + j * LANES * p->b_column, p->b_steps + done, k, p->b_column,
                         ab_least(LANES, width - j * LANES));
        for (int64_t i = 0; i < m; i += BLOCK) {
            vec *to = sums + (passes > 1 ? i * vectors : 0);
            int count = ab_least(BLOCK, m - i);
            blocks[vectors](a, p->a_rows + first + i, count, p->a_steps + done, k, packed, to, pass > 0);
            if (done + k == end)
                store_block(p, to, vectors, c, p->c_rows + first + i, count, group * p->n + column, width);
        }
    }
}

static int multiply(product *p) {
    if (!p->m || !p->n) return 0;
    if (p->run) return ab_multiply_runs(p), 0;
    p->panels = ab_parts(p->n, PANEL);
    int64_t others = p->shares * p->groups * p->panels, parts = ab_parts(p->m, MOST_ROWS), threads = ab_threads();
    if (parts * others < 4 * threads) /* Each part packs b again, so there are more only to fill the threads. */
        while (parts * others % threads && (parts + 1) * BLOCK <= p->m) parts++;
    p->rows = ab_parts(ab_parts(p->m, parts), BLOCK) * BLOCK;
    p->row_parts = ab_parts(p->m, p->rows);
    ab_parallel(run_chunk, p, others * p->row_parts, p->groups * ab_product_work(p->m, p->panels * PANEL, p->k));
    return -p->out_of_memory;
}

/* Some images at a time, with zeros around each plane, and room for the tables. */
typedef struct {
    int64_t channels, size[2], front[2], padded[2];
    int64_t plane, images, planes, planes_per_chunk;
    const float *from;
    float *copy, *spare;
    int64_t *tables;
    void *owned;
} slab;

/* A slab fits the second cache, unless it then has too few pixels to pay for packing the weights. */
static int open_slab(slab *s, int64_t batch, int64_t pixels, int64_t per_image, int64_t entries, int64_t spare) {
    s->plane = s->padded[0] * s->padded[1];
    if (s->plane % 64 == 0) s->plane += 16; /* Or the planes would push each other out of the cache. */
    s->images = SLAB_ELEMENTS / (s->channels * s->plane + 1) + 1;
    if (s->images * pixels < MOST_ROWS) s->images = ab_parts(MOST_ROWS, pixels + !pixels);
    s->images = batch ? ab_parts(batch, ab_parts(batch, s->images)) : 0;
    int64_t floats = s->images * s->channels * s->plane;
    entries += s->images * per_image;
    size_t bytes = entries * sizeof(int64_t) + (floats + spare + LANES) * sizeof(float);
    s->tables = bytes > MOST_SCRATCH_BYTES ? s->owned = malloc(bytes) : ab_scratch(AB_SHARED_SCRATCH, bytes);
    if (!s->tables) return -1;
    s->copy = (float *)(s->tables + entries), s->spare = s->copy + floats;
    return 0;
}

static void pad_planes(void *context, int64_t chunk) {
    const slab s = *(slab *)context;
    int64_t first = chunk * s.planes_per_chunk, end = ab_least(first + s.planes_per_chunk, s.planes);
    memset(s.copy + first * s.plane, 0, (end - first) * s.plane * sizeof(float));
    const float *from = s.from + first * s.size[0] * s.size[1];
    for (int64_t plane = first; plane < end; plane++) {
        float *to = s.copy + plane * s.plane + s.front[0] * s.padded[1] + s.front[1];
        for (int64_t row = 0; row < s.size[0]; row++, from += s.size[1], to += s.padded[1]) {
            int64_t j = 0;
            for (; j + LANES <= s.size[1]; j += LANES) ab_store_f32(to + j, ab_load_f32(from + j));
            if (j < s.size[1]) ab_store_part_f32(to + j, ab_load_part_f32(from + j, s.size[1] - j, 0), s.size[1] - j);
        }
    }
}

/* Gives the number of images that it took, from image `first` on. */
static int64_t fill_slab(slab *s, const float *images, int64_t first, int64_t batch) {
    int64_t count = ab_least(s->images, batch - first);
    s->from = images + first * s->channels * s->size[0] * s->size[1];
    s->planes = count * s->channels, s->planes_per_chunk = 4096 / (s->plane + 1) + 1;
    ab_parallel(pad_planes, s, ab_parts(s->planes, s->planes_per_chunk), s->planes * s->plane / 4);
    return count;
}

/* Append a table of the offsets of three nested loops, given as counts and steps. */
static __attribute__((noinline)) const int64_t *table(int64_t **end, int64_t start, int64_t planes, int64_t plane,
                                                      int64_t rows, int64_t row, int64_t columns, int64_t column) {
    int64_t *first = *end, *to = first;
    for (int64_t i = 0; i < planes; i++)
        for (int64_t y = 0; y < rows; y++)
            for (int64_t x = 0; x < columns; x++) *to++ = start + i * plane + y * row + x * column;
    *end = to;
    return first;
}

/* The slab of a convolution's inputs, and the product that computes its outputs from that. */
static int plan_forward(const ab_convolution *c, slab *s, product *p, int64_t spare, int64_t run) {
    const ab_windows *w = &c->windows;
    int64_t inputs = c->inputs / c->groups, outputs = c->outputs / c->groups, pixels = w->output[0] * w->output[1];
    int64_t depth = inputs * w->kernel[0] * w->kernel[1];
    *s = (slab){c->inputs, {w->input[0], w->input[1]}, {w->padding[0], w->padding[1]},
                {w->input[0] + 2 * w->padding[0], w->input[1] + 2 * w->padding[1]}};
    int64_t width = run ? 1 : w->output[1];
    if (open_slab(s, c->batch, pixels, 2 * w->output[0] * width, 2 * depth, spare)) return -1;
    *p = (product){.n = outputs, .k = depth, .groups = c->groups, .shares = 1, .a = s->copy, .b = c->weight,
                   .b_column = depth, .c_column = pixels, .a_group = inputs * s->plane, .b_group = outputs * depth,
                   .c_group = outputs * pixels, .run = run, .c_step = 1};
    int64_t *end = s->tables, pitch = s->padded[1];
    p->a_rows = table(&end, 0, s->images, c->inputs * s->plane, w->output[0], w->stride[0] * pitch, width,
                      w->stride[1]);
    p->a_steps = table(&end, 0, inputs, s->plane, w->kernel[0], w->dilation[0] * pitch, w->kernel[1], w->dilation[1]);
    p->b_steps = table(&end, 0, 1, 0, 1, 0, depth, 1);
    p->c_rows = table(&end, 0, s->images, c->outputs * pixels, w->output[0], w->output[1], width, 1);
    return 0;
}

int ab_indirect_conv_f32(const ab_convolution *c) {
    slab s;
    product p;
    const ab_windows *w = &c->windows;
    int64_t run = w->stride[1] == 1 && ab_prefers_runs(w->output[1], c->outputs / c->groups) ? w->output[1] : 0;
    int failed = plan_forward(c, &s, &p, 0, run);
    for (int64_t first = 0; first < c->batch && !failed; first += s.images) {
        p.m = fill_slab(&s, c->x, first, c->batch) * (run ? w->output[0] : p.c_column);
        p.c = c->y + first * c->outputs * p.c_column, p.epilogue = c;
        failed = multiply(&p);
    }
    return free(s.owned), failed;
}

int ab_indirect_conv_weight_gradient_f32(const ab_convolution *c) {
    const ab_windows *w = &c->windows;
    int64_t pixels = w->output[0] * w->output[1], depth = c->inputs / c->groups * w->kernel[0] * w->kernel[1];
    int64_t count = c->outputs * depth;
    /* Few weights make few chunks, so their long sums are cut into shares. */
    int64_t chunks = c->groups * ab_parts(c->outputs / c->groups, PANEL) * ab_parts(depth, MOST_ROWS);
    int64_t shares = 1;
    while (shares * chunks < MOST_SHARES && 2 * shares * DEPTH <= ab_least(c->batch * pixels, 3 * MOST_ROWS + pixels))
        shares *= 2;
    if (!c->batch || !count) return memset(c->y, 0, count * sizeof(float)), 0;
    slab s;
    product f;
    if (plan_forward(c, &s, &f, shares > 1 ? shares * count : 0, 0)) return -1;
    product p = {.m = depth, .n = f.n, .groups = c->groups, .shares = shares, .a = s.copy,
                 .c = shares > 1 ? s.spare : c->y, .a_rows = f.a_steps, .a_steps = f.a_rows, .b_steps = f.c_rows,
                 .c_rows = f.b_steps, .b_column = pixels, .c_column = depth, .a_group = f.a_group,
                 .b_group = f.c_group, .c_group = f.b_group, .c_share = count};
    int failed = 0;
    for (int64_t first = 0; first < c->batch && !failed; first += s.images, p.accumulate = 1) {
        p.k = fill_slab(&s, c->x, first, c->batch) * pixels;
        p.b = c->weight + first * c->outputs * pixels;
        failed = multiply(&p);
    }
    for (int64_t at = 0; shares > 1 && !failed && at < count; at += LANES) {
        int lanes = ab_least(LANES, count - at);
        vec sum = ab_splat_f32(0);
        for (int64_t share = 0; share < shares; share++) sum += ab_load_part_f32(s.spare + share * count + at, lanes, 0);
        ab_store_part_f32(c->y + at, sum, lanes);
    }
    return free(s.owned), failed;
}

/* Along one axis, the inputs that leave one remainder by the stride, and the taps that reach them. */
typedef struct {
    int64_t inputs, taps, first_tap, tap_step, first_output, output_step;
} phase;

static phase find_phase(const ab_windows *w, int axis, int64_t remainder) {
    int64_t stride = w->stride[axis], dilation = w->dilation[axis], at = remainder + w->padding[axis];
    phase found = {.inputs = ab_parts(w->input[axis] - remainder, stride), .tap_step = 1};
    while (found.tap_step * dilation % stride) found.tap_step++;
    while (found.first_tap < w->kernel[axis] && (at - found.first_tap * dilation) % stride) found.first_tap++;
    found.taps = ab_parts(w->kernel[axis] - found.first_tap, found.tap_step);
    found.first_output = (at - found.first_tap * dilation) / stride;
    found.output_step = -found.tap_step * dilation / stride;
    return found;
}

int ab_indirect_conv_transpose_f32(const ab_convolution *c) {
    const ab_windows *w = &c->windows;
    int64_t inputs = c->inputs / c->groups, outputs = c->outputs / c->groups, taps = w->kernel[0] * w->kernel[1];
    int64_t plane = w->input[0] * w->input[1];
    int64_t pixels = ab_parts(w->input[0], w->stride[0]) * ab_parts(w->input[1], w->stride[1]);
    slab s = {c->outputs, {w->output[0], w->output[1]}};
    for (int axis = 0; axis < 2; axis++) {
        int64_t before = (w->kernel[axis] - 1) * w->dilation[axis] - w->padding[axis];
        int64_t reached = (w->input[axis] - 1 + w->padding[axis]) / w->stride[axis] + 1;
        s.front[axis] = before > 0 ? before / w->stride[axis] : 0;
        s.padded[axis] = s.front[axis] + (reached > s.size[axis] ? reached : s.size[axis]);
    }
    int failed = open_slab(&s, c->batch, pixels, 2 * pixels, 2 * outputs * taps, 0);
    for (int64_t first = 0; first < c->batch && !failed; first += s.images) {
        int64_t images = fill_slab(&s, c->x, first, c->batch), pitch = s.padded[1];
        for (int64_t down = 0; down < ab_least(w->stride[0], w->input[0]); down++) {
            for (int64_t across = 0; across < ab_least(w->stride[1], w->input[1]) && !failed; across++) {
                phase y = find_phase(w, 0, down), x = find_phase(w, 1, across);
                int64_t run = ab_prefers_runs(x.inputs, inputs) ? x.inputs : 0, width = run ? 1 : x.inputs;
                product p = {images * y.inputs * width, inputs, outputs * y.taps * x.taps, c->groups, 1, s.copy,
                             c->weight, c->y + first * c->inputs * plane, .b_column = taps, .c_column = plane,
                             .a_group = outputs * s.plane, .b_group = outputs * inputs * taps,
                             .c_group = inputs * plane, .run = run, .c_step = w->stride[1]};
                int64_t *end = s.tables, corner = (s.front[0] + y.first_output) * pitch + s.front[1] + x.first_output;
                p.a_rows = table(&end, 0, images, c->outputs * s.plane, y.inputs, pitch, width, 1);
                p.a_steps = table(&end, corner, outputs, s.plane, y.taps, y.output_step * pitch, x.taps, x.output_step);
                p.b_steps = table(&end, y.first_tap * w->kernel[1] + x.first_tap, outputs, inputs * taps, y.taps,
                                  y.tap_step * w->kernel[1], x.taps, x.tap_step);
                p.c_rows = table(&end, down * w->input[1] + across, images, c->inputs * plane, y.inputs,
                                 w->stride[0] * w->input[1], width, w->stride[1]);
                failed = multiply(&p);
            }
        }
    }
    if (!failed) ab_mend_transpose(c);
    return free(s.owned), failed;
}
