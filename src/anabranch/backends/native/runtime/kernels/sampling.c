/* Bilinear sampling and its gradients, for a block of points at a time.
 *
 * If a pixel's channels lie side by side, vectors run along them. In planes they run along the points, except in the
 * transpose, where two points may add to one pixel.
 */
#include <string.h>

#include "kernels.h"
#include "matmul_panel.h"

enum { LANES = AB_LANES_f32, BLOCK = 256, LINE = 16, CORNERS = 4 };
typedef ab_vec_f32 vec;
typedef ab_mask_f32 ints;
typedef enum { SAMPLE, TRANSPOSE, SLOPES } job;

typedef struct {
    ab_sampling s;
    int64_t parts; /* The chunks of one image. */
    int64_t channels; /* Of one chunk of the transpose. */
} plan;

/* Along one axis: the pixel before each point, and how far past it the point lies. */
typedef struct {
    int32_t before[BLOCK];
    float past[BLOCK];
} places;

static void find_places(places *to, const float *from, int count) {
    for (int at = 0; at < count; at += LANES) {
        vec x = ab_load_part_f32(from + at, ab_least(LANES, count - at), 0);
        ints is_small = ab_abs_f32(x) < 0x1p31f;
        ints whole = __builtin_convertvector(ab_select_f32(is_small, x, (vec){0}), ints);
        whole += (__builtin_convertvector(whole, vec) > x) & is_small;
        ab_store_f32(to->past + at, x - ab_select_f32(is_small, __builtin_convertvector(whole, vec), x));
        whole = (is_small & whole) | (~is_small & -2);
        memcpy(to->before + at, &whole, sizeof whole);
    }
}

/* The value between four pixels, and its slopes, for numbers and vectors alike. */
#define BLEND(x, down, right)                                                                                        \
    (x[0] * ((1 - down) * (1 - right)) + x[1] * ((1 - down) * right) + x[2] * (down * (1 - right)) +                 \
     x[3] * (down * right))
#define DOWNWARDS(x, right) ((x[2] - x[0]) * (1 - right) + (x[3] - x[1]) * right)
#define ACROSS(x, down) ((x[1] - x[0]) * (1 - down) + (x[3] - x[2]) * down)

/* The four pixels around one point, row by row. Those outside the image are -1. */
typedef struct {
    int64_t pixel[CORNERS];
    float weight[CORNERS], down, right;
} point;

AB_INLINE point point_at(const ab_sampling *s, const places *rows, const places *columns, int i) {
    point p = {.down = rows->past[i], .right = columns->past[i]};
    AB_UNROLL for (int k = 0; k < CORNERS; k++) {
        uint64_t row = (int64_t)rows->before[i] + k / 2, column = (int64_t)columns->before[i] + k % 2;
        int64_t is_outside = (row >= (uint64_t)s->height) | (column >= (uint64_t)s->width);
        p.pixel[k] = (row * s->width + column) | -is_outside;
        p.weight[k] = (k / 2 ? p.down : 1 - p.down) * (k % 2 ? p.right : 1 - p.right);
    }
    return p;
}

/* One point, for the channels from `first` up to `end` of planes. Gives its slopes. */
AB_INLINE void in_planes(job job, int is_inside, const ab_sampling *s, const point *p, float *image, float *value,
                         int64_t first, int64_t end, float *slopes) {
    int64_t area = s->height * s->width, step = s->points;
    image += first * area, value += first * step;
    for (int64_t channel = first; channel < end; channel++, image += area, value += step) {
        float x[CORNERS], g = job == SAMPLE ? 0 : *value;
        AB_UNROLL for (int k = 0; k < CORNERS; k++) {
            int counts = is_inside || p->pixel[k] >= 0;
            x[k] = counts ? image[p->pixel[k]] : 0;
            if (job == TRANSPOSE && counts) image[p->pixel[k]] = x[k] + g * p->weight[k];
        }
        if (job == SAMPLE) *value = BLEND(x, p->down, p->right);
        slopes[0] += g * DOWNWARDS(x, p->right), slopes[1] += g * ACROSS(x, p->down);
    }
}

/* The same for `count` channels that lie side by side. */
AB_INLINE void in_lanes(job job, const point *p, float *const *pixels, int64_t channel, float *value, int count,
                        vec *slopes) {
    vec x[CORNERS], g = job == SAMPLE ? (vec){0} : ab_load_part_f32(value + channel, count, 0);
    AB_UNROLL for (int k = 0; k < CORNERS; k++) {
        float *at = pixels[k] + (p->pixel[k] < 0 ? 0 : channel);
        x[k] = ab_load_part_f32(at, count, 0);
        if (job == TRANSPOSE) ab_store_part_f32(at, ab_fma_f32(g, ab_splat_f32(p->weight[k]), x[k]), count);
    }
    if (job == SAMPLE) ab_store_part_f32(value + channel, BLEND(x, p->down, p->right), count);
    slopes[0] += g * DOWNWARDS(x, p->right), slopes[1] += g * ACROSS(x, p->down);
}

AB_INLINE void in_pixels(job job, const ab_sampling *s, const point *p, float *image, float *value, int64_t first,
                         int64_t end, float *slopes) {
    float outside[LANES] = {0}, *pixels[CORNERS];
    vec sums[2] = {0};
    AB_UNROLL for (int k = 0; k < CORNERS; k++)
        pixels[k] = p->pixel[k] < 0 ? outside : image + p->pixel[k] * s->channels;
    for (; first + LANES <= end; first += LANES) in_lanes(job, p, pixels, first, value, LANES, sums);
    if (first < end) in_lanes(job, p, pixels, first, value, end - first, sums);
    slopes[0] = ab_fold_sum_f32(sums[0]), slopes[1] = ab_fold_sum_f32(sums[1]);
}

AB_INLINE double pair_at(const float *from) {
    double pair;
    memcpy(&pair, from, sizeof pair);
    return pair;
}

/* The pixel at each of some offsets, and the one to its right. Plain loads of both are quicker than gathers. */
AB_INLINE void load_pairs(const float *plane, const uint32_t *offsets, ints *bits) {
    vec halves[2];
    AB_UNROLL for (int half = 0; half < 2; half++, offsets += LANES / 2) {
#define TWO(i) pair_at(plane + offsets[i]), pair_at(plane + offsets[i + 1])
#if AB_VECTOR_BYTES == 64
        halves[half] = (vec)(ab_vec_f64){TWO(0), TWO(2), TWO(4), TWO(6)};
#elif AB_VECTOR_BYTES == 32
        halves[half] = (vec)(ab_vec_f64){TWO(0), TWO(2)};
#else
        halves[half] = (vec)(ab_vec_f64){TWO(0)};
#endif
#undef TWO
    }
    bits[0] = (ints)ab_evens_f32(halves[0], halves[1]), bits[1] = (ints)ab_odds_f32(halves[0], halves[1]);
}

/* A vector of points from place `i` of their block, in planes. A pair that sticks out at a side is read one pixel in. */
AB_INLINE void along_points(job job, const ab_sampling *s, const places *rows, const places *columns, int i,
                            const float *image, float *value, float *slopes) {
    int32_t height = s->height, width = s->width;
    ints top, left, has_row[2];
    memcpy(&top, rows->before + i, sizeof top), memcpy(&left, columns->before + i, sizeof left);
    ints is_whole = (left >= 0) & (left < width - 1), is_first = left == -1, is_last = left == width - 1;
    uint32_t offsets[2][LANES];
    AB_UNROLL for (int k = 0; k < 2; k++) {
        has_row[k] = (top + k >= 0) & (top + k < height);
        ints found = (has_row[k] & (top + k)) * width + ((is_whole & left) | (is_last & (width - 2)));
        memcpy(offsets[k], &found, sizeof found);
    }
    vec down = ab_load_f32(rows->past + i), right = ab_load_f32(columns->past + i), x[CORNERS], sums[2] = {0};
    for (int64_t channel = 0; channel < s->channels; channel++, image += s->height * s->width, value += s->points) {
        AB_UNROLL for (int k = 0; k < 2; k++) {
            ints pair[2];
            load_pairs(image, offsets[k], pair);
            x[2 * k] = (vec)(has_row[k] & ((is_whole & pair[0]) | (is_last & pair[1])));
            x[2 * k + 1] = (vec)(has_row[k] & ((is_whole & pair[1]) | (is_first & pair[0])));
        }
        if (job == SAMPLE) ab_store_f32(value, BLEND(x, down, right));
        else sums[0] += ab_load_f32(value) * DOWNWARDS(x, right), sums[1] += ab_load_f32(value) * ACROSS(x, down);
    }
    if (job == SLOPES) ab_store_f32(slopes, sums[0]), ab_store_f32(slopes + s->batch * s->points, sums[1]);
}

/* The points of one image from `start` on, up to a block of them. */
AB_INLINE void run_block(job job, const ab_sampling *given, int64_t number, int64_t start, int64_t first, int64_t end) {
    const ab_sampling copy = *given, *s = &copy; /* No store can change this one. */
    places rows, columns;
    int count = ab_least(BLOCK, s->points - start);
    find_places(&rows, s->rows + number * s->points + start, count);
    find_places(&columns, s->columns + number * s->points + start, count);
    int64_t area = s->height * s->width;
    float *image = s->image + number * s->channels * area;
    float *values = s->values + number * s->channels * s->points + start * (s->by_pixels ? s->channels : 1);
    float *slopes = job == SLOPES ? s->slopes + number * s->points + start : NULL;
    int has_vectors = job != TRANSPOSE && !s->by_pixels && s->width > 1 && area <= INT32_MAX;
    for (int i = 0; i < count; i += LANES) {
        if (has_vectors && i + LANES <= count) {
            along_points(job, s, &rows, &columns, i, image, values + i, slopes ? slopes + i : NULL);
            continue;
        }
        for (int at = i; at < ab_least(i + LANES, count); at++) {
            point p = point_at(s, &rows, &columns, at);
            float found[2] = {0};
            if (s->by_pixels) in_pixels(job, s, &p, image, values + at * s->channels, first, end, found);
            else if ((p.pixel[0] | p.pixel[3]) >= 0) in_planes(job, 1, s, &p, image, values + at, first, end, found);
            else in_planes(job, 0, s, &p, image, values + at, first, end, found);
            if (job == SLOPES) slopes[at] = found[0], slopes[s->batch * s->points + at] = found[1];
        }
    }
}

static void sample(void *context, int64_t chunk) {
    const plan *p = context;
    run_block(SAMPLE, &p->s, chunk / p->parts, chunk % p->parts * BLOCK, 0, p->s.channels);
}

static void find_slopes(void *context, int64_t chunk) {
    const plan *p = context;
    run_block(SLOPES, &p->s, chunk / p->parts, chunk % p->parts * BLOCK, 0, p->s.channels);
}

/* A chunk takes all points of an image, since any two may meet, and some of its channels. */
static void transpose(void *context, int64_t chunk) {
    const plan *p = context;
    const ab_sampling *s = &p->s;
    int64_t number = chunk / p->parts, area = s->height * s->width;
    int64_t first = chunk % p->parts * p->channels, end = ab_least(first + p->channels, s->channels);
    float *image = s->image + number * s->channels * area;
    int is_one_run = !s->by_pixels || p->parts == 1;
    if (is_one_run) memset(image + first * area, 0, (end - first) * area * sizeof *image);
    for (int64_t at = 0; at < area && !is_one_run; at++)
        memset(image + at * s->channels + first, 0, (end - first) * sizeof *image);
    for (int64_t start = 0; start < s->points; start += BLOCK) run_block(TRANSPOSE, s, number, start, first, end);
}

static int64_t work(const ab_sampling *s) { return s->batch * s->points * (4 + s->channels / (s->by_pixels ? 4 : 1)); }

static void by_blocks(ab_chunk_body *body, const ab_sampling *s) {
    plan p = {*s, ab_parts(s->points, BLOCK)};
    ab_parallel(body, &p, s->batch * p.parts, work(s));
}

void ab_bilinear_f32(const ab_sampling *s) { by_blocks(sample, s); }
void ab_bilinear_slopes_f32(const ab_sampling *s) { by_blocks(find_slopes, s); }

void ab_bilinear_transpose_f32(const ab_sampling *s) {
    if (!s->batch || !s->channels) return;
    int64_t threads = ab_threads(), parts = 1, unit = s->by_pixels ? LINE : 1;
    while (s->batch * parts % threads && s->batch * parts < 4 * threads) parts++;
    plan p = {*s, .channels = ab_parts(s->channels, parts * unit) * unit};
    p.parts = ab_parts(s->channels, p.channels);
    ab_parallel(transpose, &p, s->batch * p.parts, work(s));
}
