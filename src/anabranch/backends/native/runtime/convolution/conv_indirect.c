/* Convolution and its two transposes, as one matrix product that finds its elements through tables of offsets.
 *
 * The left operand is the images, or a padded copy of them, whose elements are read one by one where they lie: no
 * window is copied. Vectors run along the channels of the result (conv_product.c), so no lane is lost at the edge of a
 * small image. For a result of few channels they run along its rows (conv_runs.c).
 *
 *                    rows            steps of a sum     columns
 * convolution        output pixels   inputs and taps    outputs
 * transpose          input pixels    outputs and taps   inputs      (once for each remainder of the strides)
 * weight gradient    inputs, taps    output pixels      outputs
 */
#include <stdlib.h>
#include <string.h>

#include "conv_product.h"

enum { LANES = AB_LANES_f32, PANEL = AB_TILE_VECTORS * LANES };
enum { SLAB_ELEMENTS = 1 << 17, MOST_SCRATCH_BYTES = 16 << 20, MOST_SHARES = 16, FEW_CHANNELS = 8 };
typedef ab_vec_f32 vec;
typedef ab_indirect_product product;

/* Some images at a time, with zeros around each plane, and room for the tables. A volume counts as one plane. */
typedef struct {
    int64_t channels, size[AB_AXES], front[AB_AXES], padded[AB_AXES], pitch[AB_AXES];
    int64_t plane, images, planes, planes_per_chunk;
    const float *from;
    float *copy, *spare; /* There is no copy if the images serve as they are. */
    int64_t *tables;
    void *owned;
} slab;

/* A slab fits the second cache, unless it then has too few pixels to pay for packing the weights. */
static int open_slab(slab *s, int64_t batch, int64_t pixels, int64_t per_image, int64_t entries, int64_t spare,
                     int has_runs) {
    ab_dense_pitches(s->padded, s->pitch);
    s->plane = ab_volume(s->padded);
    /* Many planes that lie a round number apart would push each other out of the cache. */
    int is_aligned = s->plane % 64 == 0 && s->channels > FEW_CHANNELS;
    int copies = is_aligned || has_runs || s->plane != ab_volume(s->size);
    s->plane += 16 * is_aligned;
    s->images = SLAB_ELEMENTS / (s->channels * s->plane + 1) + 1;
    if (s->images * pixels < AB_INDIRECT_ROWS) s->images = ab_parts(AB_INDIRECT_ROWS, pixels + !pixels);
    s->images = batch ? ab_parts(batch, ab_parts(batch, s->images)) : 0;
    entries += s->images * per_image;
    int64_t floats = spare + copies * s->images * s->channels * s->plane + LANES;
    size_t bytes = entries * sizeof(int64_t) + floats * sizeof(float);
    s->tables = bytes > MOST_SCRATCH_BYTES ? s->owned = malloc(bytes) : ab_scratch(AB_SHARED_SCRATCH, bytes);
    if (!s->tables) return -1;
    s->spare = (float *)(s->tables + entries), s->copy = copies ? s->spare + spare : NULL;
    return 0;
}

static void pad_planes(void *context, int64_t chunk) {
    const slab s = *(slab *)context;
    int64_t first = chunk * s.planes_per_chunk, end = ab_least(first + s.planes_per_chunk, s.planes);
    int64_t size = ab_volume(s.size), width = s.size[1];
    const float *from = s.from + first * size;
    if (size == ab_volume(s.padded)) {
        for (; first < end; first++, from += size) memcpy(s.copy + first * s.plane, from, size * sizeof(float));
        return;
    }
    memset(s.copy + first * s.plane, 0, (end - first) * s.plane * sizeof(float));
    for (int64_t plane = first; plane < end; plane++) {
        for (int64_t z = s.front[2]; z < s.front[2] + s.size[2]; z++) {
            float *to = s.copy + plane * s.plane + z * s.pitch[2] + s.front[0] * s.pitch[0] + s.front[1];
            for (int64_t row = 0; row < s.size[0]; row++, from += width, to += s.pitch[0]) {
                int64_t last = width - LANES;
                for (int64_t j = 0; j < last; j += LANES) ab_store_f32(to + j, ab_load_f32(from + j));
                if (last >= 0) ab_store_f32(to + last, ab_load_f32(from + last));
                else ab_store_part_f32(to, ab_load_part_f32(from, width, 0), width);
            }
        }
    }
}

/* Gives the place of `count` images, from image `first` on. */
static const float *fill_slab(slab *s, const float *images, int64_t first, int64_t count) {
    s->from = images + first * s->channels * ab_volume(s->size);
    if (!s->copy) return s->from;
    s->planes = count * s->channels, s->planes_per_chunk = 4096 / (s->plane + 1) + 1;
    ab_parallel(pad_planes, s, ab_parts(s->planes, s->planes_per_chunk), s->planes * s->plane / 4);
    return s->copy;
}

/* Append a table of offsets: of some planes, and within each of `counts` places that lie `steps` pitches apart. */
static __attribute__((noinline)) const int64_t *table(int64_t **end, int64_t start, int64_t planes, int64_t plane,
                                                      const int64_t *counts, const int64_t *steps,
                                                      const int64_t *pitches) {
    int64_t *first = *end, *to = first, columns = counts[1], column = steps[1] * pitches[1];
    for (int64_t i = 0; i < planes; i++) {
        for (int64_t z = 0; z < counts[2]; z++) {
            for (int64_t y = 0; y < counts[0]; y++) {
                int64_t at = start + i * plane + z * steps[2] * pitches[2] + y * steps[0] * pitches[0];
                for (int64_t x = 0; x < columns; x++, at += column) *to++ = at;
            }
        }
    }
    *end = to;
    return first;
}

static const int64_t ones[AB_AXES] = {1, 1, 1};

static int multiply(const product *p, int64_t count) {
    for (int64_t i = 0; p->run && i < count; i++) ab_multiply_runs(p + i);
    return p->run ? 0 : ab_multiply_indirect(p, count);
}

/* The slab of a convolution's inputs, and the product that computes its outputs from that. */
static int plan_forward(const ab_convolution *c, slab *s, product *p, int64_t spare, int64_t run) {
    const ab_windows *w = &c->windows;
    int64_t inputs = c->inputs / c->groups, outputs = c->outputs / c->groups, pixels = ab_volume(w->output);
    int64_t depth = inputs * ab_volume(w->kernel), rows[] = {w->output[0], run ? 1 : w->output[1], w->output[2]};
    *s = (slab){c->inputs};
    for (int axis = 0; axis < AB_AXES; axis++) {
        s->size[axis] = w->input[axis], s->front[axis] = w->padding[axis];
        s->padded[axis] = w->input[axis] + 2 * w->padding[axis];
    }
    if (open_slab(s, c->batch, pixels, 2 * ab_volume(rows), 2 * depth, spare, run > 0)) return -1;
    *p = (product){.m = ab_volume(rows), .n = outputs, .k = depth, .groups = c->groups, .shares = 1, .b = c->weight,
                   .b_column = depth, .c_column = pixels, .a_group = inputs * s->plane, .b_group = outputs * depth,
                   .c_group = outputs * pixels, .run = run, .c_step = 1};
    int64_t *end = s->tables, c_pitches[AB_AXES];
    ab_dense_pitches(w->output, c_pitches);
    p->a_rows = table(&end, 0, s->images, c->inputs * s->plane, rows, w->stride, s->pitch);
    p->a_steps = table(&end, 0, inputs, s->plane, w->kernel, w->dilation, s->pitch);
    p->b_steps = table(&end, 0, depth, 1, ones, ones, ones);
    p->c_rows = table(&end, 0, s->images, c->outputs * pixels, rows, ones, c_pitches);
    return 0;
}

int ab_indirect_conv_f32(const ab_convolution *c) {
    slab s;
    product one_image;
    const ab_windows *w = &c->windows;
    int64_t run = w->stride[1] == 1 && ab_prefers_runs(w->output[1], c->outputs / c->groups) ? w->output[1] : 0;
    int failed = plan_forward(c, &s, &one_image, 0, run);
    for (int64_t first = 0; first < c->batch && !failed; first += s.images) {
        int64_t images = ab_least(s.images, c->batch - first);
        product p = one_image;
        p.m *= images, p.a = fill_slab(&s, c->x, first, images);
        p.c = c->y + first * c->outputs * p.c_column, p.epilogue = c;
        failed = multiply(&p, 1);
    }
    return free(s.owned), failed;
}

int ab_indirect_conv_weight_gradient_f32(const ab_convolution *c) {
    const ab_windows *w = &c->windows;
    int64_t pixels = ab_volume(w->output), depth = c->inputs / c->groups * ab_volume(w->kernel);
    int64_t count = c->outputs * depth;
    /* Few weights make few chunks, so their long sums are cut into shares. */
    int64_t chunks = c->groups * ab_parts(c->outputs / c->groups, PANEL) * ab_parts(depth, AB_INDIRECT_ROWS);
    int64_t shares = 1, steps = ab_least(c->batch * pixels, 3 * AB_INDIRECT_ROWS + pixels);
    while (shares * chunks < MOST_SHARES && 2 * shares * AB_INDIRECT_DEPTH <= steps) shares *= 2;
    if (!c->batch || !count) return memset(c->y, 0, count * sizeof(float)), 0;
    slab s;
    product f;
    if (plan_forward(c, &s, &f, shares > 1 ? shares * count : 0, 0)) return -1;
    product p = {.m = depth, .n = f.n, .groups = c->groups, .shares = shares, .c = shares > 1 ? s.spare : c->y,
                 .a_rows = f.a_steps, .a_steps = f.a_rows, .b_steps = f.c_rows, .c_rows = f.b_steps, .b_column = pixels,
                 .c_column = depth, .a_group = f.a_group, .b_group = f.c_group, .c_group = f.b_group, .c_share = count};
    int failed = 0;
    for (int64_t first = 0; first < c->batch && !failed; first += s.images, p.accumulate = 1) {
        int64_t images = ab_least(s.images, c->batch - first);
        p.k = images * pixels, p.a = fill_slab(&s, c->x, first, images), p.b = c->weight + first * c->outputs * pixels;
        failed = multiply(&p, 1);
    }
    for (int64_t at = 0; shares > 1 && !failed && at < count; at += LANES) {
        int lanes = ab_least(LANES, count - at);
        vec sum = ab_splat_f32(0);
        for (int64_t share = 0; share < shares; share++) sum += ab_load_part_f32(s.spare + share * count + at, lanes, 0);
        ab_store_part_f32(c->y + at, sum, lanes);
    }
    return free(s.owned), failed;
}

/* The inputs that leave the same remainders by the strides, and the taps that reach them. */
typedef struct {
    int64_t inputs[AB_AXES], taps[AB_AXES], tap_steps[AB_AXES], output_steps[AB_AXES];
    int64_t first_input, first_tap, first_output; /* Offsets within a plane, a kernel and a plane of the slab. */
} phase;

/* Phases are numbered along the width first. Along each axis there are so many `remainders`. */
static phase find_phase(const ab_windows *w, const slab *s, const int64_t *remainders, int64_t number) {
    int64_t input_pitches[AB_AXES], tap_pitches[AB_AXES];
    int64_t row = number / remainders[1], own[] = {row % remainders[0], number % remainders[1], row / remainders[0]};
    ab_dense_pitches(w->input, input_pitches), ab_dense_pitches(w->kernel, tap_pitches);
    phase found = {0};
    for (int axis = 0; axis < AB_AXES; axis++) {
        int64_t stride = w->stride[axis], dilation = w->dilation[axis], at = own[axis] + w->padding[axis];
        int64_t tap = 0, step = 1;
        while (step * dilation % stride) step++;
        while (tap < w->kernel[axis] && (at - tap * dilation) % stride) tap++;
        found.inputs[axis] = ab_parts(w->input[axis] - own[axis], stride);
        found.taps[axis] = ab_parts(w->kernel[axis] - tap, step);
        found.tap_steps[axis] = step, found.output_steps[axis] = -step * dilation / stride;
        found.first_input += own[axis] * input_pitches[axis], found.first_tap += tap * tap_pitches[axis];
        found.first_output += (s->front[axis] + (at - tap * dilation) / stride) * s->pitch[axis];
    }
    return found;
}

/* The product for one phase of a transpose, but for the operands that change from slab to slab. `m` is of one image. */
static product plan_phase(const ab_convolution *c, const slab *s, phase of, int has_runs, int64_t **tables) {
    const ab_windows *w = &c->windows;
    int64_t inputs = c->inputs / c->groups, outputs = c->outputs / c->groups;
    int64_t taps = ab_volume(w->kernel), plane = ab_volume(w->input), input_pitches[AB_AXES], tap_pitches[AB_AXES];
    int64_t rows[] = {of.inputs[0], has_runs ? 1 : of.inputs[1], of.inputs[2]};
    ab_dense_pitches(w->input, input_pitches), ab_dense_pitches(w->kernel, tap_pitches);
    product p = {ab_volume(rows), inputs, outputs * ab_volume(of.taps), c->groups, 1, .b = c->weight, .b_column = taps,
                 .c_column = plane, .a_group = outputs * s->plane, .b_group = outputs * inputs * taps,
                 .c_group = inputs * plane, .run = has_runs ? of.inputs[1] : 0, .c_step = w->stride[1]};
    p.a_rows = table(tables, 0, s->images, c->outputs * s->plane, rows, ones, s->pitch);
    p.a_steps = table(tables, of.first_output, outputs, s->plane, of.taps, of.output_steps, s->pitch);
    p.b_steps = table(tables, of.first_tap, outputs, inputs * taps, of.taps, of.tap_steps, tap_pitches);
    p.c_rows = table(tables, of.first_input, s->images, c->inputs * plane, rows, w->stride, input_pitches);
    return p;
}

/* The phases of some rows share their lines of the cache, so one chunk runs them all. */
int ab_indirect_conv_transpose_f32(const ab_convolution *c) {
    const ab_windows *w = &c->windows;
    int64_t plane = ab_volume(w->input), remainders[AB_AXES], longest[AB_AXES];
    if (!plane) return 0;
    slab s = {c->outputs};
    for (int axis = 0; axis < AB_AXES; axis++) {
        int64_t before = (w->kernel[axis] - 1) * w->dilation[axis] - w->padding[axis];
        int64_t reached = (w->input[axis] - 1 + w->padding[axis]) / w->stride[axis] + 1;
        s.size[axis] = w->output[axis], s.front[axis] = before > 0 ? before / w->stride[axis] : 0;
        s.padded[axis] = s.front[axis] + (reached > s.size[axis] ? reached : s.size[axis]);
        remainders[axis] = ab_least(w->stride[axis], w->input[axis]);
        longest[axis] = ab_parts(w->input[axis], w->stride[axis]);
    }
    int has_runs = ab_prefers_runs(longest[1], c->inputs / c->groups);
    int64_t count = ab_volume(remainders), steps = c->outputs / c->groups * ab_volume(w->kernel);
    int64_t rows = has_runs ? plane / w->input[1] * remainders[1] : plane;
    product *phases = malloc(2 * count * sizeof *phases), *products = phases + count;
    int failed = !phases || open_slab(&s, c->batch, ab_volume(longest), 2 * rows, 2 * steps, 0, has_runs);
    int64_t *tables = s.tables;
    for (int64_t i = 0; i < count && !failed; i++)
        phases[i] = plan_phase(c, &s, find_phase(w, &s, remainders, i), has_runs, &tables);
    for (int64_t first = 0; first < c->batch && !failed; first += s.images) {
        int64_t images = ab_least(s.images, c->batch - first);
        const float *a = fill_slab(&s, c->x, first, images);
        for (int64_t i = 0; i < count; i++) {
            products[i] = phases[i];
            products[i].m *= images, products[i].a = a, products[i].c = c->y + first * c->inputs * plane;
        }
        failed = multiply(products, count);
    }
    if (!failed) ab_mend_transpose(c);
    return free(phases), free(s.owned), failed ? -1 : 0;
}
