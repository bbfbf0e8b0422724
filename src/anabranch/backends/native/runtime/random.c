/* Random numbers from Philox-4x32-10 (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3", 2011).
 *
 * Each counter gives two words of 64 bits, and so two draws. Chunks need no state but their place.
 */
#include <float.h>
#include <math.h>
#include <stdatomic.h>

#include "kernels.h"
#include "team.h"

enum { CHUNK_PAIRS = 1024, INTEGER = AB_BERNOULLI + 1, CHANCES };

typedef struct {
    int kind, element;
    double a, b;
    int64_t low;
    uint64_t range;
    const void *chances;
    void *y;
    int64_t count;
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

static void put_integer(int element, void *y, int64_t at, int64_t value) {
    switch (element) {
    case AB_ELEMENT_F32: ((float *)y)[at] = value; break;
    case AB_ELEMENT_F64: ((double *)y)[at] = value; break;
    case AB_ELEMENT_I64: ((int64_t *)y)[at] = value; break;
    case AB_ELEMENT_I32: ((int32_t *)y)[at] = value; break;
    case AB_ELEMENT_I16: ((int16_t *)y)[at] = value; break;
    default: ((uint8_t *)y)[at] = value;
    }
}

static int64_t get_integer(int element, const void *y, int64_t at) {
    switch (element) {
    case AB_ELEMENT_F32: return ((const float *)y)[at];
    case AB_ELEMENT_F64: return ((const double *)y)[at];
    case AB_ELEMENT_I64: return ((const int64_t *)y)[at];
    case AB_ELEMENT_I32: return ((const int32_t *)y)[at];
    case AB_ELEMENT_I16: return ((const int16_t *)y)[at];
    default: return ((const uint8_t *)y)[at];
    }
}

static void put_draw(plan *p, int64_t at, uint64_t word, double normal) {
    int narrow = p->element == AB_ELEMENT_F32;
    double value = fraction(word), chance = p->a;
    if (p->kind == CHANCES) {
        chance = narrow ? ((const float *)p->chances)[at] : ((const double *)p->chances)[at];
        if (!(chance >= 0 && chance <= 1)) p->out_of_range = 1;
    }
    if (p->kind >= AB_BERNOULLI) {
        put_integer(p->element, p->y, at,
                    p->kind == INTEGER ? (int64_t)(p->low + below(word, p->range)) : value < chance);
        return;
    }
    if (p->kind == AB_UNIFORM) {
        value = p->a + (p->b - p->a) * value;
        if (narrow ? (float)value == (float)p->b : value == p->b) value = p->a; /* Rounding must not reach the bound. */
    } else {
        value = p->kind == AB_NORMAL ? p->a + p->b * normal : -log(value + 0x1p-54) / p->a;
    }
    if (narrow) ((float *)p->y)[at] = value;
    else ((double *)p->y)[at] = value;
}

static void fill_chunk(void *context, int64_t chunk) {
    plan *p = context;
    for (int64_t pair = chunk * CHUNK_PAIRS; pair < (chunk + 1) * CHUNK_PAIRS && 2 * pair < p->count; pair++) {
        uint64_t words[2];
        double normals[2] = {0, 0};
        philox(p->generator.seed, p->generator.counter + pair, words);
        if (p->kind == AB_NORMAL) { /* Box and Muller's method. */
            double radius = sqrt(-2 * log(1 - fraction(words[0]))), angle = 6.283185307179586 * fraction(words[1]);
            int narrow = p->element == AB_ELEMENT_F32;
            normals[0] = radius * (narrow ? cosf(angle) : cos(angle));
            normals[1] = radius * (narrow ? sinf(angle) : sin(angle));
        }
        for (int i = 0; i < 2 && 2 * pair + i < p->count; i++) put_draw(p, 2 * pair + i, words[i], normals[i]);
    }
}

static int fill(ab_generator *generator, plan *p) {
    int64_t pairs = (p->count + 1) / 2;
    p->generator = *generator;
    generator->counter += pairs;
    ab_parallel(fill_chunk, p, (pairs + CHUNK_PAIRS - 1) / CHUNK_PAIRS, 8 * p->count);
    return p->out_of_range;
}

int ab_random_real(ab_generator *generator, int kind, double a, double b, int element, void *y, int64_t count) {
    double most = element == AB_ELEMENT_F32 ? FLT_MAX : DBL_MAX;
    int valid = kind == AB_UNIFORM       ? -most <= a && a <= b && b <= most && b - a <= most
                : kind == AB_NORMAL      ? b >= 0
                : kind == AB_EXPONENTIAL ? a > 0
                                         : a >= 0 && a <= 1;
    return !valid || fill(generator, &(plan){.kind = kind, .element = element, .a = a, .b = b, .y = y, .count = count});
}

int ab_random_integer(ab_generator *generator, int64_t low, int64_t high, int element, void *y, int64_t count) {
    static const int64_t most[] = {UINT8_MAX, INT8_MAX, INT16_MAX, INT32_MAX, INT64_MAX, INT64_MAX, INT64_MAX};
    if (low >= high || high - 1 > most[element] || low < (element == AB_ELEMENT_U8 ? 0 : -most[element] - 1)) return 1;
    uint64_t range = (uint64_t)high - (uint64_t)low;
    return fill(generator,
                &(plan){.kind = INTEGER, .element = element, .low = low, .range = range, .y = y, .count = count});
}

int ab_random_bernoulli(ab_generator *generator, int element, const void *chances, void *y, int64_t count) {
    return fill(generator, &(plan){.kind = CHANCES, .element = element, .chances = chances, .y = y, .count = count});
}

int ab_random_permutation(ab_generator *generator, int element, void *y, int64_t count) {
    uint64_t words[2] = {0, 0};
    for (int64_t i = 0; i < count; i++) {
        if (i % 2 == 0) philox(generator->seed, generator->counter++, words);
        int64_t other = below(words[i % 2], i + 1);
        if (other < i) put_integer(element, y, i, get_integer(element, y, other));
        put_integer(element, y, other, i);
    }
    return 0;
}
