/* Random numbers: from the host's sampler if it has one, and else from Philox-4x32-10 (Salmon and others, "Parallel
 * random numbers: as easy as 1, 2, 3", 2011).
 *
 * Each counter gives two words of 64 bits, and so two draws. Chunks need no state but their place.
 */
#include <float.h>
#include <math.h>
#include <stdatomic.h>

#include "random.h"
#include "team.h"

enum { CHUNK_PAIRS = 1024 };

typedef struct {
    ab_draw draw;
    ab_generator generator;
    _Atomic int out_of_range;
} plan;

static inline void philox(uint64_t seed, uint64_t counter, uint64_t words[2]) {
    uint32_t x0 = counter, x1 = counter >> 32, x2 = 0, x3 = 0, k0 = seed, k1 = seed >> 32;
    for (int round = 0; round < 10; round++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
        uint64_t first = (uint64_t)0xD2511F53u * x0, second = (uint64_t)0xCD9E8D57u * x2;
        x0 = (second >> 32) ^ x1 ^ k0, x1 = second;
        x2 = (first >> 32) ^ x3 ^ k1, x3 = first;
    }
    words[0] = (uint64_t)x1 << 32 | x0;
    words[1] = (uint64_t)x3 << 32 | x2;
}

/* In [0, 1). */
static double fraction(uint64_t word) { return (int64_t)(word >> 11) * 0x1p-53; }

static uint64_t below(uint64_t word, uint64_t range) { return (unsigned __int128)word * range >> 64; }

static void put_draw(plan *p, int64_t at, uint64_t word, double normal) {
    const ab_draw *d = &p->draw;
    int narrow = d->element == AB_ELEMENT_F32;
    double value = fraction(word), chance = d->a;
    if (d->kind == AB_CHANCES) {
        chance = narrow ? ((const float *)d->chances)[at] : ((const double *)d->chances)[at];
        if (!(chance >= 0 && chance <= 1)) p->out_of_range = 1;
    }
    if (d->kind == AB_INTEGER) {
        ab_put_integer(d->element, d->y, at, d->low + below(word, (uint64_t)d->high - (uint64_t)d->low));
    } else if (d->kind == AB_BERNOULLI || d->kind == AB_CHANCES) {
        ab_put_integer(d->element, d->y, at, value < chance);
    } else if (d->kind == AB_UNIFORM) {
        value = d->a + (d->b - d->a) * value;
        if (narrow ? (float)value == (float)d->b : value == d->b) value = d->a; /* Rounding must not reach the bound. */
        ab_put_real(d->element, d->y, at, value);
    } else {
        value = d->kind == AB_EXPONENTIAL ? -log(value + 0x1p-54) / d->a : d->a + d->b * normal;
        ab_put_real(d->element, d->y, at, value);
    }
}

static int is_normal(int kind) { return kind == AB_NORMAL || kind == AB_SERIAL_NORMAL; }

static void fill_chunk(void *context, int64_t chunk) {
    plan *p = context;
    int64_t count = p->draw.count;
    for (int64_t pair = chunk * CHUNK_PAIRS; pair < (chunk + 1) * CHUNK_PAIRS && 2 * pair < count; pair++) {
        uint64_t words[2];
        double normals[2] = {0, 0};
        philox(p->generator.seed, p->generator.counter + pair, words);
        if (is_normal(p->draw.kind)) { /* Box and Muller's method. */
            double radius = sqrt(-2 * log(1 - fraction(words[0]))), angle = 6.283185307179586 * fraction(words[1]);
            int narrow = p->draw.element == AB_ELEMENT_F32;
            normals[0] = radius * (narrow ? cosf(angle) : cos(angle));
            normals[1] = radius * (narrow ? sinf(angle) : sin(angle));
        }
        for (int i = 0; i < 2 && 2 * pair + i < count; i++) put_draw(p, 2 * pair + i, words[i], normals[i]);
    }
}

static void fill_permutation(ab_generator *generator, const ab_draw *d) {
    uint64_t words[2] = {0, 0};
    for (int64_t i = 0; i < d->count; i++) {
        if (i % 2 == 0) philox(generator->seed, generator->counter++, words);
        ab_shuffle_in(d->element, d->y, i, below(words[i % 2], i + 1));
    }
}

static int fill(ab_generator *generator, ab_draw draw) {
    if (generator->counter == AB_HOSTED) {
        const ab_sampler *sampler = (const ab_sampler *)(uintptr_t)generator->seed;
        return sampler->fill(sampler, &draw);
    }
    if (draw.kind == AB_PERMUTATION) return fill_permutation(generator, &draw), 0;
    plan p = {draw, *generator};
    int64_t pairs = (draw.count + 1) / 2;
    generator->counter += pairs;
    ab_parallel(fill_chunk, &p, (pairs + CHUNK_PAIRS - 1) / CHUNK_PAIRS, 8 * draw.count);
    return p.out_of_range;
}

int ab_random_real(ab_generator *generator, int kind, double a, double b, int element, void *y, int64_t count) {
    double most = element == AB_ELEMENT_F32 ? FLT_MAX : DBL_MAX;
    int valid = kind == AB_UNIFORM       ? -most <= a && a <= b && b <= most && b - a <= most
                : is_normal(kind)        ? b >= 0
                : kind == AB_EXPONENTIAL ? a > 0
                                         : a >= 0 && a <= 1;
    return !valid || fill(generator, (ab_draw){kind, element, .a = a, .b = b, .y = y, .count = count});
}

int ab_random_integer(ab_generator *generator, int64_t low, int64_t high, int element, void *y, int64_t count) {
    static const int64_t most[] = {UINT8_MAX, INT8_MAX, INT16_MAX, INT32_MAX, INT64_MAX, INT64_MAX, INT64_MAX};
    if (low >= high || high - 1 > most[element] || low < (element == AB_ELEMENT_U8 ? 0 : -most[element] - 1)) return 1;
    return fill(generator, (ab_draw){AB_INTEGER, element, .low = low, .high = high, .y = y, .count = count});
}

int ab_random_bernoulli(ab_generator *generator, int element, const void *chances, void *y, int64_t count) {
    return fill(generator, (ab_draw){AB_CHANCES, element, .chances = chances, .y = y, .count = count});
}

int ab_random_permutation(ab_generator *generator, int element, void *y, int64_t count) {
    return fill(generator, (ab_draw){AB_PERMUTATION, element, .y = y, .count = count});
}
