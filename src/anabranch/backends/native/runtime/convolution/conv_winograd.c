/* The two gradients of a convolution by 3 x 3 taps with strides of 1, by Winograd's algorithm F(2 x 2, 3 x 3).
 * The convolution itself is left to other kernels: here like patches at odd and even places round differently, which
 * would break the ties that a maximum or a pooling sees.
 *
 * A tile of 2 x 2 outputs reads 4 x 4 inputs. Sums and differences turn those inputs into 16 terms, and the taps too.
 * Each term then takes one matrix product over the channels: 16 multiplications, where the definition has 36.
 * Vectors run along the channels, so rows of pixels are transposed on their way in and out.
 *
 * A result carries the rounding of its terms, in which large pixels meet all the taps. So one that is far smaller than
 * they are is in doubt, and is summed again by the definition. The indirect kernel takes over if there are many such,
 * if a result is not finite, since differences turn infinities into NaN, or if the weights have a mask of zeros, since
 * a masked pixel would cancel only up to rounding. Larger tiles would mix in pixels from outside a result's window.
 */
#include <stdatomic.h>

#include "conv.h"

enum { LANES = AB_LANES_f32, PANEL = AB_TILE_VECTORS * LANES, TAPS = 9, TERMS = 16 };
enum { TILES = 48, CHANNELS = 64 }; /* That are worked on together. */
enum { FEWEST_TILES = 48, TILES_PER_SHARE = 4 * TILES, MOST_SHARES = 16, MOST_SCRATCH_BYTES = 16 << 20 };
enum { SUM_DEPTH = 32, MOST_DEPTH = 12 * SUM_DEPTH }; /* Longer sums round worse than eager does. */
enum { MOST_ZEROS = 8 }; /* So few taps of 0 come by chance. */
enum { DOUBT = 1 << 10, MOST_IN_DOUBT = 32 }; /* How much smaller such a result is. One in so many may be. */
enum { DONE, OUT_OF_MEMORY, DECLINED };
typedef ab_vec_f32 vec;

/* Dense planes. `padding` places the first tile, and may be negative. */
typedef struct {
    float *data;
    int64_t channels, height, width, padding[2];
} images;

/* Neighbouring tiles in one row of one image. */
typedef struct {
    int64_t image, y, x, count;
} run;

/* One matrix for each term. Their rows are whole vectors. */
typedef struct {
    float *data;
    int64_t row, term;
} terms;

typedef struct {
    images from, to;
    int64_t down, across, tiles; /* In one image, and in all. */
    const ab_convolution *c;
    float *shared; /* The terms of the weights, or the shares of their gradient after the first. */
    int64_t shares; /* Into which the tiles are cut. */
    _Atomic int status;
    _Atomic int64_t zeros;
} plan;

AB_INLINE int64_t whole_vectors(int64_t floats) { return ab_parts(floats, LANES) * LANES; }
AB_INLINE vec *term_at(terms t, int term, int64_t row, int64_t column) {
    return (vec *)(t.data + term * t.term + row * t.row + column);
}

/* The extra vector keeps the matrices from pushing each other out of the cache. */
AB_INLINE terms terms_of(float *data, int64_t rows, int64_t columns) {
    return (terms){data, whole_vectors(columns), rows * whole_vectors(columns) + LANES};
}

AB_INLINE size_t terms_bytes(int64_t rows, int64_t columns) {
    return TERMS * terms_of(NULL, rows, columns).term * sizeof(float);
}

static run find_run(const plan *p, int64_t tile, int64_t end) {
    int64_t x = tile % p->across, row = tile / p->across;
    return (run){row / p->down, row % p->down * 2, x * 2, ab_least(p->across - x, end - tile)};
}

/* to[i] holds element i of each of up to LANES rows. A whole number of squares is written. */
static __attribute__((noinline)) void to_lanes(vec *to, const float *from, int64_t row, int rows, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) {
        vec square[LANES];
        const float *next = from + at;
        int used = ab_least(LANES, count - at);
        AB_UNROLL for (int i = 0; i < LANES; i++, next += i < rows ? row : 0)
            square[i] = ab_load_part_f32(next, used, 0);
        ab_transpose_f32(square);
        AB_UNROLL for (int i = 0; i < LANES; i++) to[at + i] = square[i];
    }
}

static __attribute__((noinline)) void from_lanes(const vec *from, float *to, int64_t row, int rows, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) {
        vec square[LANES];
        AB_UNROLL for (int i = 0; i < LANES; i++) square[i] = from[at + i];
        ab_transpose_f32(square);
        for (int i = 0; i < rows; i++) ab_store_part_f32(to + i * row + at, square[i], ab_least(LANES, count - at));
    }
}

typedef vec pixel_row[2 * TILES + 2 + LANES];

/* A square of `size` pixels for each tile of the run, with zeros outside the image. */
static void read_pixels(pixel_row *rows, int size, const images *m, run r, int64_t channel) {
    int64_t plane = m->height * m->width, x = r.x - m->padding[1], count = 2 * r.count + size - 2;
    int64_t first = x < 0 ? ab_least(-x, count) : 0, last = ab_least(count, m->width - x);
    for (int i = 0; i < size; i++) {
        int64_t y = r.y - m->padding[0] + i, end = y >= 0 && y < m->height && last > first ? last : first;
        if (end > first)
            to_lanes(rows[i] + first, m->data + (r.image * m->channels + channel) * plane + y * m->width + x + first,
                     plane, ab_least(LANES, m->channels - channel), end - first);
        for (int64_t at = 0; at < first; at++) rows[i][at] = ab_splat_f32(0);
        for (int64_t at = end; at < count; at++) rows[i][at] = ab_splat_f32(0);
    }
}

/* The transforms along one axis, which run down the columns (`HALF`) and then along the rows.
 * Those of the gradients are the transposes of those of the outputs and the taps. */
#define OF_INPUTS(a, b, c, d) {a - c, b + c, c - b, b - d}
#define OF_TAPS(a, b, c) {a, (a + c + b) * 0.5f, (a + c - b) * 0.5f, c}
#define TO_OUTPUTS(a, b, c, d) {a + b + c, b - c - d}
#define OF_GRADIENTS(a, b) {a, a + b, a - b, -b}
#define TO_TAPS(a, b, c, d) {a + (b + c) * 0.5f, (b - c) * 0.5f, (b + c) * 0.5f + d}

/* Row i of `to` gets the terms of tile `first + i`, for `channels` from `channel` on. */
static void transform_inputs(terms to, const plan *p, int64_t first, int64_t end, int64_t channel, int64_t channels) {
    pixel_row rows[4];
    for (int64_t tile = first; tile < end;) {
        run r = find_run(p, tile, end);
        for (int64_t j = 0; j < channels; j += LANES) {
            read_pixels(rows, 4, &p->from, r, channel + j);
            for (int64_t i = 0; i < r.count; i++) {
#define HALF(x) OF_INPUTS(rows[0][2 * i + x], rows[1][2 * i + x], rows[2][2 * i + x], rows[3][2 * i + x])
                vec half[4][4] = {HALF(0), HALF(1), HALF(2), HALF(3)};
#undef HALF
                AB_UNROLL for (int y = 0; y < 4; y++) {
                    vec four[4] = OF_INPUTS(half[0][y], half[1][y], half[2][y], half[3][y]);
                    AB_UNROLL for (int x = 0; x < 4; x++) *term_at(to, 4 * y + x, tile - first + i, j) = four[x];
                }
            }
        }
        tile += r.count;
    }
}

static void transform_gradients(terms to, const plan *p, int64_t first, int64_t end, int64_t channel, int64_t channels) {
    pixel_row rows[2];
    for (int64_t tile = first; tile < end;) {
        run r = find_run(p, tile, end);
        for (int64_t j = 0; j < channels; j += LANES) {
            read_pixels(rows, 2, &p->to, r, channel + j);
            for (int64_t i = 0; i < r.count; i++) {
                vec left[4] = OF_GRADIENTS(rows[0][2 * i], rows[1][2 * i]);
                vec right[4] = OF_GRADIENTS(rows[0][2 * i + 1], rows[1][2 * i + 1]);
                AB_UNROLL for (int y = 0; y < 4; y++) {
                    vec four[4] = OF_GRADIENTS(left[y], right[y]);
                    AB_UNROLL for (int x = 0; x < 4; x++) *term_at(to, 4 * y + x, tile - first + i, j) = four[x];
                }
            }
        }
        tile += r.count;
    }
}

AB_INLINE void decline_unless_finite(plan *p, vec sum) {
    if (ab_mask_bits_f32(sum - sum != 0)) p->status = DECLINED;
}

/* A transform of column x of the 4 x 4 terms at one place in their matrices. */
#define DOWN(transform, x, t, i, j)                                                                                  \
    transform(*term_at(t, x, i, j), *term_at(t, 4 + x, i, j), *term_at(t, 8 + x, i, j), *term_at(t, 12 + x, i, j))

/* Sum those outputs of tile i of a run again that are below `least`. Gives how many there were. */
static __attribute__((noinline)) int redo_outputs(const plan *p, pixel_row *rows, run r, int64_t i, int64_t channel,
                                                  vec least) {
    int count = 0;
    for (int y = 0; y < ab_least(2, p->to.height - r.y); y++) {
        for (int64_t x = 2 * i; x < ab_least(2 * i + 2, p->to.width - r.x); x++) {
            for (unsigned lanes = ab_mask_bits_f32(ab_abs_f32(rows[y][x]) < least); lanes; lanes &= lanes - 1) {
                int lane = __builtin_ctz(lanes);
                if (channel + lane >= p->to.channels) break;
                rows[y][x][lane] = ab_transpose_at(p->c, r.image, channel + lane, 0, r.y + y, r.x + x), count++;
            }
        }
    }
    return count;
}

/* The corner terms are left out, since each is a plain product of a pixel and its own tap. */
AB_INLINE vec least_trusted_output(terms t, int64_t row, int64_t column) {
    vec largest[2] = {0};
    AB_UNROLL for (int term = 1; term < TERMS - 1; term++)
        if (term != 3 && term != 12)
            largest[term % 2] = ab_larger_f32(largest[term % 2], ab_abs_f32(*term_at(t, term, row, column)));
    return ab_larger_f32(largest[0], largest[1]) * (1.0f / DOUBT);
}

static void write_outputs(terms from, plan *p, int64_t first, int64_t end, int64_t channel, int64_t channels) {
    const images *m = &p->to;
    int64_t plane = m->height * m->width, spare = 4 * (end - first) * channels / MOST_IN_DOUBT;
    pixel_row rows[2];
    vec sum = ab_splat_f32(0);
    for (int64_t tile = first; tile < end && spare >= 0;) {
        run r = find_run(p, tile, end);
        float *to = m->data + (r.image * m->channels + channel) * plane + r.y * m->width + r.x;
        int64_t width = ab_least(2 * r.count, m->width - r.x), height = ab_least(2, m->height - r.y);
        for (int64_t j = 0; j < channels; j += LANES) {
            for (int64_t i = 0, row = tile - first; i < r.count; i++, row++) {
#define HALF(x) DOWN(TO_OUTPUTS, x, from, row, j)
                vec half[4][2] = {HALF(0), HALF(1), HALF(2), HALF(3)};
#undef HALF
                vec least = least_trusted_output(from, row, j), smallest = least;
                AB_UNROLL for (int y = 0; y < 2; y++) {
                    vec two[2] = TO_OUTPUTS(half[0][y], half[1][y], half[2][y], half[3][y]);
                    rows[y][2 * i] = two[0], rows[y][2 * i + 1] = two[1], sum += two[0] + two[1];
                    smallest = ab_smaller_f32(smallest, ab_smaller_f32(ab_abs_f32(two[0]), ab_abs_f32(two[1])));
                }
                if (ab_mask_bits_f32(smallest < least)) spare -= redo_outputs(p, rows, r, i, channel + j, least);
            }
            for (int y = 0; y < height; y++)
                from_lanes(rows[y], to + j * plane + y * m->width, plane, ab_least(LANES, channels - j), width);
        }
        tile += r.count;
    }
    if (spare < 0) p->status = DECLINED;
    decline_unless_finite(p, sum);
}

static terms weight_panel(const plan *p, int64_t panel) {
    int64_t rows = p->from.channels, columns = ab_least(PANEL, p->to.channels - panel * PANEL);
    return terms_of(p->shared + panel * TERMS * terms_of(NULL, rows, PANEL).term, rows, columns);
}

/* A chunk takes CHANNELS rows of one panel. The transpose swaps the channels, and turns the taps round. */
static void transform_weights(void *context, int64_t chunk) {
    plan *p = context;
    int64_t parts = ab_parts(p->from.channels, CHANNELS), first = chunk % parts * CHANNELS, panel = chunk / parts;
    terms to = weight_panel(p, panel);
    vec taps[TAPS + LANES];
    ab_mask_f32 zeros = {0};
    for (int64_t row = first; row < ab_least(first + CHANNELS, p->from.channels); row++) {
        for (int64_t j = 0, column = panel * PANEL; j < to.row; j += LANES, column += LANES) {
            to_lanes(taps, p->c->weight + (row * p->to.channels + column) * TAPS, TAPS,
                     ab_least(LANES, p->to.channels - column), TAPS);
            AB_UNROLL for (int tap = 0; tap < TAPS; tap++) zeros -= taps[tap] == 0;
#define HALF(x) OF_TAPS(taps[8 - x], taps[5 - x], taps[2 - x])
            vec half[3][4] = {HALF(0), HALF(1), HALF(2)};
#undef HALF
            AB_UNROLL for (int y = 0; y < 4; y++) {
                vec four[4] = OF_TAPS(half[0][y], half[1][y], half[2][y]);
                AB_UNROLL for (int x = 0; x < 4; x++) *term_at(to, 4 * y + x, row, j) = four[x];
            }
        }
    }
    for (int lane = 0; lane < LANES; lane++)
        if (zeros[lane]) p->zeros += zeros[lane];
}

static void convolve_tiles(void *context, int64_t chunk) {
    plan *p = context;
    int64_t first = p->tiles * chunk / p->shares, end = p->tiles * (chunk + 1) / p->shares, depth = p->from.channels;
    int64_t passes = ab_parts(depth, SUM_DEPTH), most = ab_least(CHANNELS, p->to.channels);
    terms inputs = terms_of(ab_scratch(AB_PANEL_SCRATCH, terms_bytes(TILES, depth)), TILES, depth);
    terms sums = terms_of(ab_scratch(AB_CHUNK_SCRATCH, terms_bytes(TILES, most)), TILES, most);
    if (!inputs.data || !sums.data) p->status = OUT_OF_MEMORY;
    if (p->status) return;
    transform_inputs(inputs, p, first, end, 0, depth);
    for (int64_t channel = 0; channel < p->to.channels; channel += CHANNELS) {
        int64_t channels = ab_least(CHANNELS, p->to.channels - channel);
        for (int64_t j = 0; j < channels; j += PANEL) {
            terms weights = weight_panel(p, (channel + j) / PANEL);
            for (int term = 0; term < TERMS; term++) {
                for (int64_t pass = 0, done = 0, k; pass < passes; pass++, done += k) {
                    k = depth * (pass + 1) / passes - done;
                    const float *b = (float *)term_at(weights, term, done, 0);
                    ab_multiply_panel_f32(&(ab_panel){
                        .m = end - first, .k = k, .width = ab_least(PANEL, weights.row), .a_row = inputs.row,
                        .a = inputs.data + term * inputs.term + done, .a_column = 1, .b = b, .b_row = weights.row,
                        .c = term_at(sums, term, 0, j), .c_row = sums.row, .accumulate = pass > 0,
                        .next = depth > CHANNELS ? b + k * weights.row : NULL, .next_row = weights.row});
                }
            }
        }
        write_outputs(sums, p, first, end, channel, channels);
    }
}

/* Gives whether there are enough to pay for the work on the weights, and they lie mostly inside the images. */
static int count_tiles(plan *p) {
    p->down = ab_parts(p->to.height, 2), p->across = ab_parts(p->to.width, 2);
    p->tiles = p->c->batch * p->down * p->across;
    if (p->c->windows.kernel[0] != 3 || p->c->windows.kernel[1] != 3) return 0;
    return p->tiles >= FEWEST_TILES && 3 * p->down * p->across <= p->to.height * p->to.width && p->from.channels
           && p->to.channels;
}

AB_INLINE int64_t work(const plan *p) { return TERMS * ab_product_work(p->tiles, p->to.channels, p->from.channels); }

static int convolve(plan *p) {
    if (!count_tiles(p)) return DECLINED;
    int64_t panels = ab_parts(p->to.channels, PANEL);
    size_t bytes = panels * terms_bytes(p->from.channels, PANEL);
    if (bytes > MOST_SCRATCH_BYTES || p->from.channels > MOST_DEPTH) return DECLINED;
    if (!(p->shared = ab_scratch(AB_SHARED_SCRATCH, bytes))) return OUT_OF_MEMORY;
    int64_t rows = p->from.channels;
    ab_parallel(transform_weights, p, panels * ab_parts(rows, CHANNELS), 2 * rows * p->to.channels);
    if (p->zeros > MOST_ZEROS) return DECLINED;
    p->shares = ab_parts(ab_parts(p->tiles, TILES), 2) * 2;
    ab_parallel(convolve_tiles, p, p->shares, work(p));
    return p->status;
}

static images inputs_of(const ab_convolution *c, const float *data, int64_t above, int64_t left) {
    return (images){(float *)data, c->inputs, c->windows.input[0], c->windows.input[1], {above, left}};
}

static images outputs_of(const ab_convolution *c, const float *data, int64_t above, int64_t left) {
    return (images){(float *)data, c->outputs, c->windows.output[0], c->windows.output[1], {above, left}};
}

int ab_winograd_conv_transpose_f32(const ab_convolution *c) {
    const int64_t *padding = c->windows.padding;
    images gradients = outputs_of(c, c->x, 2 - padding[0], 2 - padding[1]);
    int status = convolve(&(plan){gradients, inputs_of(c, c->y, 0, 0), .c = c});
    return status == DECLINED ? ab_indirect_conv_transpose_f32(c) : -status;
}

/* A chunk sums one share of the tiles, for CHANNELS inputs and as many outputs. */
static void sum_weight_gradient(void *context, int64_t chunk) {
    plan *p = context;
    int64_t all_inputs = p->from.channels, all_outputs = p->to.channels;
    int64_t input_parts = ab_parts(all_inputs, CHANNELS), output_parts = ab_parts(all_outputs, CHANNELS);
    int64_t input = chunk % input_parts * CHANNELS, output = chunk / input_parts % output_parts * CHANNELS;
    int64_t m = ab_least(CHANNELS, all_inputs - input), n = ab_least(CHANNELS, all_outputs - output);
    int64_t share = chunk / input_parts / output_parts;
    int64_t first = p->tiles * share / p->shares, count = p->tiles * (share + 1) / p->shares - first;
    float *room = ab_scratch(AB_PANEL_SCRATCH, terms_bytes(TILES, m) + terms_bytes(TILES, n));
    terms sums = terms_of(ab_scratch(AB_CHUNK_SCRATCH, terms_bytes(m, n)), m, n);
    if (!room || !sums.data) p->status = OUT_OF_MEMORY;
    if (p->status) return;
    terms inputs = terms_of(room, TILES, m), gradients = terms_of(room + TERMS * inputs.term, TILES, n);
    for (int64_t done = 0; done < count; done += TILES) {
        int64_t k = ab_least(TILES, count - done);
        transform_inputs(inputs, p, first + done, first + done + k, input, m);
        transform_gradients(gradients, p, first + done, first + done + k, output, n);
        for (int term = 0; term < TERMS; term++)
            for (int64_t j = 0; j < n; j += PANEL)
                ab_multiply_panel_f32(&(ab_panel){
                    .m = m, .k = k, .width = ab_least(PANEL, sums.row - j), .a = term_at(inputs, term, 0, 0), .a_row = 1,
                    .a_column = inputs.row, .b = term_at(gradients, term, 0, j), .b_row = gradients.row,
                    .c = term_at(sums, term, 0, j), .c_row = sums.row, .accumulate = done > 0});
    }
    float *to = (share ? p->shared + (share - 1) * all_outputs * all_inputs * TAPS : p->c->y) + input * TAPS;
    vec *taps = (vec *)room, sum = ab_splat_f32(0);
    for (int64_t j = 0; j < n; j += LANES) {
        for (int64_t i = 0; i < m; i++) {
#define HALF(x) DOWN(TO_TAPS, x, sums, i, j)
            vec half[4][3] = {HALF(0), HALF(1), HALF(2), HALF(3)};
#undef HALF
            AB_UNROLL for (int y = 0; y < 3; y++) {
                vec three[3] = TO_TAPS(half[0][y], half[1][y], half[2][y], half[3][y]);
                AB_UNROLL for (int x = 0; x < 3; x++) sum += taps[i * TAPS + 3 * y + x] = three[x];
            }
        }
        from_lanes(taps, to + (output + j) * all_inputs * TAPS, all_inputs * TAPS, ab_least(LANES, n - j), m * TAPS);
    }
    decline_unless_finite(p, sum);
}

/* The gradient of one tap, by the definition. */
static float tap_gradient(const plan *p, int64_t output, int64_t input, int tap) {
    const images *x = &p->from, *g = &p->to;
    int64_t down = tap / 3 - x->padding[0], across = tap % 3 - x->padding[1];
    int64_t first = across < 0 ? -across : 0, end = ab_least(g->width, x->width - across);
    double total = 0;
    for (int64_t image = 0; image < p->c->batch; image++) {
        vec sum = ab_splat_f32(0);
        for (int64_t y = down < 0 ? -down : 0; y < ab_least(g->height, x->height - down); y++) {
            const float *a = x->data + ((image * x->channels + input) * x->height + y + down) * x->width;
            const float *b = g->data + ((image * g->channels + output) * g->height + y) * g->width;
            for (int64_t at = first; at < end; at += LANES) {
                int lanes = ab_least(LANES, end - at);
                sum += ab_load_part_f32(a + at + across, lanes, 0) * ab_load_part_f32(b + at, lanes, 0);
            }
        }
        for (int lane = 0; lane < LANES; lane++) total += sum[lane];
    }
    return total;
}

/* A tap has the rounding of the largest beside it, so one that is far smaller cannot be trusted. */
AB_INLINE float least_trusted(const float *taps, int64_t count) {
    vec largest = ab_splat_f32(0);
    for (int64_t at = 0; at < count; at += LANES)
        largest = ab_larger_f32(largest, ab_abs_f32(ab_load_part_f32(taps + at, ab_least(LANES, count - at), 0)));
    return ab_fold_max_f32(largest) / DOUBT;
}

AB_INLINE int has_doubtful(const float *taps, int64_t count) {
    float least = least_trusted(taps, count);
    ab_mask_f32 found = {0};
    for (int64_t at = 0; at < count; at += LANES)
        found |= ab_abs_f32(ab_load_part_f32(taps + at, ab_least(LANES, count - at), least)) < least;
    return ab_mask_bits_f32(found) != 0;
}

/* Add up the shares of one output, and redo the taps that are in doubt. */
static void finish_weight_gradient(void *context, int64_t output) {
    plan *p = context;
    int64_t count = p->from.channels * TAPS, spare = count / MOST_IN_DOUBT + TAPS;
    float *row = p->c->y + output * count;
    for (int64_t share = 1; share < p->shares; share++) {
        const float *more = p->shared + ((share - 1) * p->to.channels + output) * count;
        for (int64_t at = 0; at < count; at += LANES) {
            int lanes = ab_least(LANES, count - at);
            vec sum = ab_load_part_f32(row + at, lanes, 0) + ab_load_part_f32(more + at, lanes, 0);
            ab_store_part_f32(row + at, sum, lanes);
        }
    }
    for (int64_t first = 0; first < p->from.channels; first += LANES) {
        int64_t end = ab_least(first + LANES, p->from.channels);
        if (!has_doubtful(row + first * TAPS, (end - first) * TAPS)) continue;
        for (int64_t input = first; input < end; input++) {
            float *taps = row + input * TAPS, least = least_trusted(taps, TAPS);
            for (int tap = 0; tap < TAPS && !p->status; tap++) {
                if (__builtin_fabsf(taps[tap]) >= least) continue;
                if (spare--) taps[tap] = tap_gradient(p, output, input, tap);
                else p->status = DECLINED;
            }
        }
    }
}

int ab_winograd_conv_weight_gradient_f32(const ab_convolution *c) {
    const int64_t *padding = c->windows.padding;
    plan p = {inputs_of(c, c->x, padding[0], padding[1]), outputs_of(c, c->weight, 0, 0), .c = c, .shares = 1};
    if (!count_tiles(&p)) return ab_indirect_conv_weight_gradient_f32(c);
    /* Few weights make few chunks, so their long sums are cut into shares. */
    int64_t blocks = ab_parts(c->inputs, CHANNELS) * ab_parts(c->outputs, CHANNELS);
    int64_t count = c->outputs * c->inputs * TAPS;
    while (p.shares * blocks < MOST_SHARES && 2 * p.shares * TILES_PER_SHARE <= p.tiles) p.shares *= 2;
    if (p.shares > 1 && !(p.shared = ab_scratch(AB_SHARED_SCRATCH, (p.shares - 1) * count * sizeof(float)))) return -1;
    ab_parallel(sum_weight_gradient, &p, p.shares * blocks, work(&p));
    if (!p.status) ab_parallel(finish_weight_gradient, &p, c->outputs, count * (p.shares + 2) / 16 + work(&p) / 64);
    return p.status == DECLINED ? ab_indirect_conv_weight_gradient_f32(c) : -p.status;
}
