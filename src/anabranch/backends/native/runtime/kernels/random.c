/* Random numbers: from the host's sampler if it has one, and else from Philox-4x32-10 (Salmon and others, "Parallel
 * random numbers: as easy as 1, 2, 3", 2011).
 *
 * Each counter gives two words of 64 bits, and so two draws. Chunks need no state but their place.
 */
#include <float.h>
#include <math.h>
#include <stdatomic.h>

#include "rejection.h"
#include "thread_pool.h"
#include "vector.h"

enum { CHUNK_PAIRS = 1024, BATCH_PAIRS = 16, BATCH = 2 * BATCH_PAIRS };
#define TWO_PI 6.283185307179586

typedef struct {
    ab_draw draw;
    ab_generator generator;
    _Atomic int out_of_range;
} plan;

/* The words of up to a batch of counters, which go through each round side by side. */
AB_INLINE void philox(uint64_t seed, uint64_t counter, int pairs, uint64_t *words) {
    uint32_t x0[BATCH_PAIRS], x1[BATCH_PAIRS], x2[BATCH_PAIRS] = {0}, x3[BATCH_PAIRS] = {0}, k0 = seed, k1 = seed >> 32;
    for (int i = 0; i < pairs; i++) x0[i] = counter + i, x1[i] = (counter + i) >> 32;
    for (int round = 0; round < 10; round++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u)
        for (int i = 0; i < pairs; i++) {
            uint64_t first = (uint64_t)0xD2511F53u * x0[i], second = (uint64_t)0xCD9E8D57u * x2[i];
            x0[i] = (uint32_t)(second >> 32) ^ x1[i] ^ k0, x1[i] = second;
            x2[i] = (uint32_t)(first >> 32) ^ x3[i] ^ k1, x3[i] = first;
        }
    for (int i = 0; i < pairs; i++)
        words[2 * i] = (uint64_t)x1[i] << 32 | x0[i], words[2 * i + 1] = (uint64_t)x3[i] << 32 | x2[i];
}

/* In [0, 1). */
static double fraction(uint64_t word) { return (int64_t)(word >> 11) * 0x1p-53; }

static uint64_t below(uint64_t word, uint64_t range) { return (unsigned __int128)word * range >> 64; }

static int is_normal(int kind) { return kind == AB_NORMAL || kind == AB_SERIAL_NORMAL; }

/* Box and Muller's method: each pair of fractions becomes a pair of standard normal samples. */
static void normalise(double values[BATCH], int pairs, int narrow) {
    double radii[BATCH_PAIRS] = {0};
    float angles[BATCH_PAIRS] = {0}, cosines[BATCH_PAIRS], sines[BATCH_PAIRS];
    for (int i = 0; i < pairs; i++) radii[i] = 1 - values[2 * i], angles[i] = TWO_PI * values[2 * i + 1];
    for (int i = 0; i < pairs; i += AB_LANES_f64)
        ab_store_f64(radii + i, ab_sqrt_f64(-2 * ab_log_f64(ab_load_f64(radii + i))));
    for (int i = 0; narrow && i < pairs; i += AB_LANES_f32) {
        ab_store_f32(cosines + i, ab_cos_f32(ab_load_f32(angles + i)));
        ab_store_f32(sines + i, ab_sin_f32(ab_load_f32(angles + i)));
    }
    for (int i = 0; i < pairs; i++) {
        double angle = TWO_PI * values[2 * i + 1];
        values[2 * i] = radii[i] * (narrow ? cosines[i] : cos(angle));
        values[2 * i + 1] = radii[i] * (narrow ? sines[i] : sin(angle));
    }
}

static void fill_batch(plan *p, int64_t start, int count) {
    const ab_draw d = p->draw;
    int narrow = d.element != AB_ELEMENT_F64;
    uint64_t words[BATCH];
    double values[BATCH];
    uint64_t seed = p->generator.seed, counter = p->generator.counter + start / 2;
    int pairs = (count + 1) / 2;
    if (pairs == BATCH_PAIRS) philox(seed, counter, BATCH_PAIRS, words);
    else
        for (int i = 0; i < pairs; i++) philox(seed, counter + i, 1, words + 2 * i);
    for (int i = 0; i < 2 * pairs; i++) values[i] = fraction(words[i]);
    if (is_normal(d.kind)) {
        normalise(values, pairs, narrow);
        for (int i = 0; i < count; i++) ab_put_real(d.element, d.y, start + i, d.a + d.b * values[i]);
    } else if (d.kind == AB_UNIFORM) {
        for (int i = 0; i < count; i++) {
            double value = d.a + (d.b - d.a) * values[i];
            int reaches_bound = ab_rounded(d.element, value) == ab_rounded(d.element, d.b);
            ab_put_real(d.element, d.y, start + i, reaches_bound ? d.a : value);
        }
    } else if (d.kind == AB_EXPONENTIAL) {
        for (int i = 0; i < count; i++) ab_put_real(d.element, d.y, start + i, -log(values[i] + 0x1p-54) / d.a);
    } else if (d.kind == AB_BERNOULLI) {
        for (int i = 0; i < count; i++) ab_put_integer(d.element, d.y, start + i, values[i] < d.a);
    } else if (d.kind == AB_INTEGER) {
        uint64_t range = (uint64_t)d.high - (uint64_t)d.low;
        for (int i = 0; i < count; i++) ab_put_integer(d.element, d.y, start + i, d.low + below(words[i], range));
    } else {
        for (int i = 0; i < count; i++) {
            double chance = ab_get_real(d.element, d.parameters[0], start + i);
            if (!(chance >= 0 && chance <= 1)) p->out_of_range = 1;
            ab_put_real(d.element, d.y, start + i, values[i] < chance);
        }
    }
}

static void fill_chunk(void *context, int64_t chunk) {
    plan *p = context;
    int64_t count = p->draw.count, first = 2 * CHUNK_PAIRS * chunk;
    for (int64_t start = first; start < first + 2 * CHUNK_PAIRS && start < count; start += BATCH)
        fill_batch(p, start, count - start < BATCH ? count - start : BATCH);
}

static void fill_permutation(ab_generator *generator, const ab_draw *d) {
    uint64_t words[2] = {0, 0};
    for (int64_t i = 0; i < d->count; i++) {
        if (i % 2 == 0) philox(generator->seed, generator->counter++, 1, words);
        ab_shuffle_in(d->element, d->y, i, below(words[i % 2], i + 1));
    }
}

static double next_fraction(void *state) {
    ab_generator *generator = state;
    uint64_t words[2];
    philox(generator->seed, generator->counter++, 1, words);
    return fraction(words[0]);
}

static double next_normal(void *state) {
    double radius = sqrt(-2 * log1p(-next_fraction(state)));
    return radius * cos(TWO_PI * next_fraction(state));
}

static int fill(ab_generator *generator, ab_draw draw) {
    if (generator->counter == AB_HOSTED) {
        const ab_sampler *sampler = (const ab_sampler *)(uintptr_t)generator->seed;
        return sampler->fill(sampler, &draw);
    }
    if (draw.kind == AB_PERMUTATION) return fill_permutation(generator, &draw), 0;
    if (draw.kind >= AB_GAMMA && draw.kind <= AB_BINOMIAL)
        return ab_fill_by_rejection(&(ab_source){next_fraction, next_normal, generator, draw.element}, &draw);
    plan p = {draw, *generator};
    int64_t pairs = (draw.count + 1) / 2;
    generator->counter += pairs;
    ab_parallel(fill_chunk, &p, (pairs + CHUNK_PAIRS - 1) / CHUNK_PAIRS, 8 * draw.count);
    return p.out_of_range;
}

int ab_random_real(ab_generator *generator, int kind, double a, double b, int element, void *y, int64_t count) {
    double most = element == AB_ELEMENT_F32   ? FLT_MAX
                  : element == AB_ELEMENT_F64 ? DBL_MAX
                  : element == AB_ELEMENT_F16 ? 0x1.FFCp15
                                              : 0x1.FEp127;
    int valid = kind == AB_UNIFORM       ? -most <= a && a <= b && b <= most && b - a <= most
                : is_normal(kind)        ? b >= 0
                : kind == AB_EXPONENTIAL ? a > 0
                                         : a >= 0 && a <= 1;
    return !valid || fill(generator, (ab_draw){kind, element, .a = a, .b = b, .y = y, .count = count});
}

int ab_random_integer(ab_generator *generator, int64_t low, int64_t high, int element, void *y, int64_t count) {
    static const int64_t most[] = {UINT8_MAX, INT8_MAX, INT16_MAX, INT32_MAX, INT64_MAX, INT64_MAX, INT64_MAX,
                                   65504, INT64_MAX};
    int64_t least = element == AB_ELEMENT_U8 ? 0 : -most[element] - (element != AB_ELEMENT_F16);
    if (low >= high || high - 1 > most[element] || low < least) return 1;
    return fill(generator, (ab_draw){AB_INTEGER, element, .low = low, .high = high, .y = y, .count = count});
}

int ab_random_sample(ab_generator *generator, int kind, int element, const void *first, const void *second, void *y,
                     int64_t count) {
    return fill(generator, (ab_draw){kind, element, .parameters = {first, second}, .y = y, .count = count});
}

int ab_random_bernoulli(ab_generator *generator, int element, const void *chances, void *y, int64_t count) {
    return fill(generator, (ab_draw){AB_CHANCES, element, .parameters = {chances}, .y = y, .count = count});
}

int ab_random_permutation(ab_generator *generator, int element, void *y, int64_t count) {
    if (element == AB_ELEMENT_F16 && count > 2049) return 1; /* PyTorch refuses to round its numbers. */
    return fill(generator, (ab_draw){AB_PERMUTATION, element, .y = y, .count = count});
}
