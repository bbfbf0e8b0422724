/* PyTorch's draws: its CPU generator, a Mersenne Twister (Matsumoto and Nishimura, 1998), and its distributions.
 * One copy per process.
 *
 * The generator is advanced where it lies and under its own mutex, as PyTorch's kernels do it. So there is no copy of
 * its state to write back, and other threads, calls into Python and failures need no care. twister.py checks the layout
 * and each distribution against the running PyTorch before they are used.
 */
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "rejection.h"
#include "wide.h"

enum { WORDS = 624, SHIFT = 397, BLOCK = 16, HALF_BLOCK = BLOCK / 2, LANES = AB_LANES_f32, BATCH = 256 };
typedef uint32_t lanes __attribute__((vector_size(AB_VECTOR_BYTES), aligned(4)));
#define TWO_PI 6.283185307179586

/* `at::CPUGeneratorImpl`. */
typedef struct {
    uint64_t header[2];
    pthread_mutex_t mutex;
    uint64_t description[3];
    uint64_t seed;
    int32_t left; /* One more than the words that remain before the next twist. */
    char seeded;
    uint32_t next, words[WORDS];
    _Alignas(8) float unused_normal[2];
    double normal; /* The second of a pair of normal samples. */
    char has_normal;
} twister;

/* What `Generator.get_state` gives. */
typedef struct {
    uint64_t seed;
    int32_t left, seeded;
    uint64_t next, words[WORDS];
    double unused, normal, also_unused;
    int32_t has_normal;
} saved_state;

/* Held around the generator's mutex, so that no child is forked with that mutex locked by a draw of ours. */
static pthread_mutex_t drawing = PTHREAD_MUTEX_INITIALIZER;
static void begin_drawing(void) { pthread_mutex_lock(&drawing); }
static void end_drawing(void) { pthread_mutex_unlock(&drawing); }
__attribute__((constructor)) static void wait_at_forks(void) {
    pthread_atfork(begin_drawing, end_drawing, end_drawing);
}

/* Whether a generator that is not in use has the layout above, given its saved state. It only reads. */
int ab_twister_matches(const twister *g, const saved_state *state) {
    static const pthread_mutex_t unlocked = PTHREAD_MUTEX_INITIALIZER;
    if (memcmp(&g->mutex, &unlocked, sizeof unlocked) || g->seed != state->seed) return 0;
    if (g->left != state->left || g->next != state->next) return 0;
    for (int i = 0; i < WORDS; i++)
        if (g->words[i] != state->words[i]) return 0;
    return g->has_normal == state->has_normal && (!g->has_normal || g->normal == state->normal);
}

/* These take words, or vectors of them. */
#define TWISTED(word, following, far)                                                                                \
    ((far) ^ (((word) & 0x80000000u) | ((following) & 0x7FFFFFFFu)) >> 1 ^ (-((following) & 1) & 0x9908B0DFu))
#define TEMPER(y) (y ^= y >> 11, y ^= y << 7 & 0x9D2C5680u, y ^= y << 15 & 0xEFC60000u, y ^= y >> 18)

static void twist_range(uint32_t *words, int at, int end, int reach) {
    for (; at + LANES <= end; at += LANES)
        *(lanes *)(words + at) =
            TWISTED(*(lanes *)(words + at), *(lanes *)(words + at + 1), *(lanes *)(words + at + reach));
    for (; at < end; at++) words[at] = TWISTED(words[at], words[at + 1], words[at + reach]);
}

static void twist(uint32_t *words) {
    twist_range(words, 0, WORDS - SHIFT, SHIFT);
    twist_range(words, WORDS - SHIFT, WORDS - 1, SHIFT - WORDS);
    words[WORDS - 1] = TWISTED(words[WORDS - 1], words[0], words[SHIFT - 1]);
}

/* The generator's position, kept in registers for the length of one draw. */
typedef struct {
    uint32_t *words;
    int32_t left;
    uint32_t next;
} stream;

AB_INLINE uint32_t next32(stream *s) {
    if (__builtin_expect(--s->left == 0, 0)) twist(s->words), s->left = WORDS, s->next = 0;
    uint32_t y = s->words[s->next++];
    return TEMPER(y);
}

/* The next words, for a long draw. */
static void next_words(stream *s, uint32_t *to, int count) {
    while (count) {
        if (s->left == 1) twist(s->words), s->left = WORDS + 1, s->next = 0;
        int taken = count < s->left ? count : s->left - 1, at = 0;
        const uint32_t *from = s->words + s->next;
        for (lanes y; at + LANES <= taken; at += LANES) y = *(lanes *)(from + at), *(lanes *)(to + at) = TEMPER(y);
        for (uint32_t y; at < taken; at++) y = from[at], to[at] = TEMPER(y);
        s->left -= taken, s->next += taken, to += taken, count -= taken;
    }
}

AB_INLINE uint64_t next64(stream *s) {
    uint64_t high = next32(s);
    return high << 32 | next32(s);
}

/* In [0, 1). */
AB_INLINE float next_float(stream *s) { return (int32_t)(next32(s) & 0xFFFFFF) * 0x1p-24f; }
AB_INLINE double next_double(stream *s) { return (int64_t)(next64(s) & ((1ull << 53) - 1)) * 0x1p-53; }

/* PyTorch's kernels are compiled to round these once where the processor can. */
#ifdef __FP_FAST_FMA
#define SCALED(x, scale, shift) _Generic((x), float: __builtin_fmaf, double: __builtin_fma)(x, scale, shift)
#else
#define SCALED(x, scale, shift) ((x) * (scale) + (shift))
#endif

/* The whole batches of a draw of float32, on vectors. Gives the number of elements that it has filled. */
static int64_t fill_batches(stream *s, int kind, float *y, int64_t count, double a) {
    int is_wide = kind != AB_UNIFORM; /* It takes a double for each element, whose high word comes first. */
    uint64_t limit = kind == AB_BERNOULLI ? ceil(a * 0x1p53) : 0;
    uint32_t words[2 * BATCH];
    for (int64_t done = 0; done + BATCH <= count; done += BATCH) {
        next_words(s, words, BATCH << is_wide);
        for (int at = 0; at < BATCH; at += LANES, y += LANES) {
            lanes *pair = (lanes *)(words + (at << is_wide));
            if (kind == AB_UNIFORM) {
                ab_store_f32(y, __builtin_convertvector((ab_mask_f32)(*pair & 0xFFFFFF), ab_vec_f32) * 0x1p-24f);
                continue;
            }
            lanes high = (lanes)ab_evens_f32((ab_vec_f32)pair[0], (ab_vec_f32)pair[1]) & 0x1FFFFF;
            lanes low = (lanes)ab_odds_f32((ab_vec_f32)pair[0], (ab_vec_f32)pair[1]);
            if (kind == AB_BERNOULLI) {
                uint32_t top = limit >> 32, bottom = limit;
                ab_mask_f32 is_hit = (high < top) | ((high == top) & (low < bottom));
                ab_store_f32(y, ab_select_f32(is_hit, ab_splat_f32(1), ab_splat_f32(0)));
                continue;
            }
            v_f64 upper = v_f64_i32((v_i32)high), lower = v_f64_i32((v_i32)(low ^ 0x80000000u));
            v_f64 logs = {ab_log1p_f64((upper.low * 0x1p32 + (lower.low + 0x1p31)) * -0x1p-53),
                          ab_log1p_f64((upper.high * 0x1p32 + (lower.high + 0x1p31)) * -0x1p-53)};
            ab_store_f32(y, v_f32_f64((v_f64){-1 / a * logs.low, -1 / a * logs.high}));
        }
    }
    return count / BATCH * BATCH;
}

/* It works on a copy of the stream, which the rest of the draw can then keep in registers. */
AB_INLINE int64_t fill_in_bulk(stream *s, int kind, const ab_draw *d) {
    if (d->element != AB_ELEMENT_F32 || d->count < BATCH) return 0;
    stream copy = *s;
    int64_t done = fill_batches(&copy, kind, d->y, d->count, d->a);
    return *s = copy, done;
}

#define FILL_UNIFORM(type, next)                                                                                       \
    for (int64_t i = 0, drawn = fill_in_bulk(s, AB_UNIFORM, d); i < d->count; i++) {                                 \
        type low = d->a, high = d->b, fraction = i < drawn ? ((type *)d->y)[i] : next(s);                              \
        type value = SCALED(fraction, high - low, low);                                                                \
        ((type *)d->y)[i] = excludes_bound && value == high ? low : value;                                             \
    }

AB_INLINE void fill_uniform(stream *s, const ab_draw *d, int excludes_bound) {
    if (d->element == AB_ELEMENT_F32) FILL_UNIFORM(float, next_float)
    else if (d->element == AB_ELEMENT_F64) FILL_UNIFORM(double, next_double)
    else
        for (int64_t i = 0; i < d->count; i++) {
            float low = d->a, high = d->b, value = SCALED(next_float(s), high - low, low);
            int reaches_bound = ab_rounded(d->element, value) == ab_rounded(d->element, high);
            ab_put_real(d->element, d->y, i, excludes_bound && reaches_bound ? low : value);
        }
}

/* Box and Muller's method, one element at a time. The second sample of a pair waits in the generator. */
AB_INLINE double next_normal(stream *s, twister *g) {
    g->has_normal = !g->has_normal;
    if (!g->has_normal) return g->normal;
    double angle = TWO_PI * next_double(s), radius = sqrt(-2 * log1p(-next_double(s)));
    g->normal = radius * sin(angle);
    return radius * cos(angle);
}

AB_INLINE void fill_normal_serially(stream *s, twister *g, const ab_draw *d) {
    for (int64_t i = 0; i < d->count; i++) ab_put_real(d->element, d->y, i, SCALED(next_normal(s, g), d->b, d->a));
}

/* The same on a block of uniform draws: its first half gives the radii, and its second the angles. */
static void normalise_block(const ab_draw *d, int64_t start) {
    if (d->element == AB_ELEMENT_F64) {
        double *y = (double *)d->y + start;
        for (int i = 0; i < HALF_BLOCK; i++) {
            double radius = sqrt(-2 * log(1 - y[i])), angle = TWO_PI * y[i + HALF_BLOCK];
            y[i] = SCALED(radius * cos(angle), d->b, d->a);
            y[i + HALF_BLOCK] = SCALED(radius * sin(angle), d->b, d->a);
        }
        return;
    }
    enum { LANES = AB_LANES_f32 < HALF_BLOCK ? AB_LANES_f32 : HALF_BLOCK };
    float *y = (float *)d->y + start, mean = d->a, deviation = d->b;
    for (int i = 0; i < HALF_BLOCK; i += LANES) {
        ab_vec_f32 radius = ab_sqrt_f32(-2 * ab_log_f32(1 - ab_load_part_f32(y + i, LANES, 0)));
        ab_vec_f32 angle = (float)TWO_PI * ab_load_part_f32(y + i + HALF_BLOCK, LANES, 0);
        ab_store_part_f32(y + i, radius * ab_cos_f32(angle) * deviation + mean, LANES);
        ab_store_part_f32(y + i + HALF_BLOCK, radius * ab_sin_f32(angle) * deviation + mean, LANES);
    }
}

AB_INLINE void fill_fractions(stream *s, const ab_draw *d, int64_t start) {
    if (d->element == AB_ELEMENT_F32)
        for (int64_t i = start ? start : fill_in_bulk(s, AB_UNIFORM, d); i < d->count; i++)
            ((float *)d->y)[i] = next_float(s);
    else
        for (int64_t i = start; i < d->count; i++) ((double *)d->y)[i] = next_double(s);
}

/* Half precision draws each block in float32, and nothing for the rest until its turn comes. */
AB_INLINE void fill_rounded_blocks(stream *s, const ab_draw *d) {
    float block[BLOCK];
    ab_draw wide = {d->kind, AB_ELEMENT_F32, d->a, d->b, .y = block, .count = BLOCK};
    for (int64_t start = 0; start < d->count; start += BLOCK) {
        int64_t first = start + BLOCK <= d->count ? start : d->count - BLOCK;
        fill_fractions(s, &wide, 0), normalise_block(&wide, 0);
        for (int i = 0; i < BLOCK; i++) ab_put_real(d->element, d->y, first + i, block[i]);
    }
}

/* Where the blocks leave a rest, the last block's worth of elements is drawn again. */
AB_INLINE void fill_normal_by_blocks(stream *s, const ab_draw *d) {
    if (d->element >= AB_ELEMENT_F16) return fill_rounded_blocks(s, d);
    fill_fractions(s, d, 0);
    for (int64_t start = 0; start + BLOCK <= d->count; start += BLOCK) normalise_block(d, start);
    if (d->count % BLOCK) fill_fractions(s, d, d->count - BLOCK), normalise_block(d, d->count - BLOCK);
}

/* The whole number that a float dtype makes of this one, and the distance between its numbers there. */
static int64_t rounded(int element, int64_t value) {
    double nearest = element == AB_ELEMENT_F64 ? (double)value : ab_rounded(element, (float)value);
    return nearest < 0x1p63 ? (int64_t)nearest : INT64_MIN;
}

static int64_t spacing(int element, int64_t value) {
    static const int digits[] = {[AB_ELEMENT_F32] = 24, 53, 11, 8};
    int excess = 64 - __builtin_clzll((value < 0 ? -value : value) | 1) - digits[element];
    return (int64_t)1 << (excess > 0 ? excess : 0);
}

AB_INLINE int fill_integers(stream *s, const ab_draw *d) {
    int64_t low = d->low, high = d->high;
    if (d->element >= AB_ELEMENT_F32) { /* The bounds move inwards, so that no draw rounds to outside them. */
        int64_t first = rounded(d->element, low + 1), last = rounded(d->element, high - 1);
        if (first < low) low = first + spacing(d->element, low + 1);
        if (last >= high) high = last - spacing(d->element, high - 1);
        if (low >= high) return 1;
    }
    uint64_t range = (uint64_t)high - (uint64_t)low;
    for (int64_t i = 0; i < d->count; i++)
        ab_put_integer(d->element, d->y, i, low + (range >> 28 ? next64(s) % range : next32(s) % (uint32_t)range));
    return 0;
}

/* A chance outside its range ends the draw there, as in PyTorch. */
AB_INLINE int fill_by_chances(stream *s, const ab_draw *d) {
    int narrow = d->element != AB_ELEMENT_F64;
    for (int64_t i = 0; i < d->count; i++) {
        double chance = ab_get_real(d->element, d->parameters[0], i);
        if (!(chance >= 0 && chance <= 1)) return 1;
        ab_put_real(d->element, d->y, i, (narrow ? next_float(s) : next_double(s)) < chance);
    }
    return 0;
}

typedef struct {
    stream s;
    twister *g;
} rejection_state;

static double source_fraction(void *state) { return next_double(&((rejection_state *)state)->s); }
static double source_normal(void *state) {
    rejection_state *own = state;
    return next_normal(&own->s, own->g);
}

/* It works on a copy of the stream, which the other draws can then keep in registers. */
AB_INLINE int fill_by_rejection(stream *s, twister *g, const ab_draw *d) {
    rejection_state state = {*s, g};
    int failed = ab_fill_by_rejection(&(ab_source){source_fraction, source_normal, &state, d->element}, d);
    return *s = state.s, failed;
}

/* Fisher and Yates's shuffle. A very long one needs 64 bits for each place, and runs from the inside out. */
AB_INLINE void fill_permutation(stream *s, const ab_draw *d) {
    if (d->count >= UINT32_MAX / 20) {
        for (int64_t i = 0; i < d->count; i++) ab_shuffle_in(d->element, d->y, i, next64(s) % (i + 1));
        return;
    }
    for (int64_t i = 0; i < d->count; i++) ab_put_integer(d->element, d->y, i, i);
    for (int64_t i = 0; i + 1 < d->count; i++) {
        int64_t other = i + next32(s) % (uint32_t)(d->count - i), moved = ab_get_integer(d->element, d->y, other);
        ab_put_integer(d->element, d->y, other, ab_get_integer(d->element, d->y, i));
        ab_put_integer(d->element, d->y, i, moved);
    }
}

/* The `fill` of an `ab_sampler` whose generator is PyTorch's. */
int ab_twister_fill(const ab_sampler *sampler, const ab_draw *draw) {
    twister *g = sampler->generator;
    const ab_draw d = *draw; /* No store of an element can change a copy. */
    int failed = 0;
    begin_drawing();
    pthread_mutex_lock(&g->mutex);
    stream s = {g->words, g->left, g->next};
    switch (d.kind) {
    case AB_UNIFORM: fill_uniform(&s, &d, sampler->excludes_bound); break;
    case AB_NORMAL:
    case AB_SERIAL_NORMAL:
        if (d.kind == AB_NORMAL && d.count >= BLOCK) fill_normal_by_blocks(&s, draw);
        else fill_normal_serially(&s, g, &d);
        break;
    case AB_EXPONENTIAL:
        for (int64_t i = fill_in_bulk(&s, d.kind, &d); i < d.count; i++)
            ab_put_real(d.element, d.y, i, -1 / d.a * log1p(-next_double(&s)));
        break;
    case AB_BERNOULLI:
        for (int64_t i = fill_in_bulk(&s, d.kind, &d); i < d.count; i++)
            ab_put_integer(d.element, d.y, i, next_double(&s) < d.a);
        break;
    case AB_INTEGER: failed = fill_integers(&s, &d); break;
    case AB_GAMMA:
    case AB_POISSON:
    case AB_BINOMIAL: failed = fill_by_rejection(&s, g, draw); break;
    case AB_CHANCES: failed = fill_by_chances(&s, &d); break;
    case AB_PERMUTATION: fill_permutation(&s, &d); break;
    }
    g->left = s.left, g->next = s.next;
    pthread_mutex_unlock(&g->mutex);
    end_drawing();
    return failed;
}
