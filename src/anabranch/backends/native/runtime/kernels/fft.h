/* Fourier transforms of any length, written once for both float types.
 *
 * A block of signals is transposed so that each lane of a vector holds one, with real and imaginary parts apart.
 * Stockham's algorithm then makes one pass for each prime factor of the length. A length with a large prime factor
 * becomes a convolution of a longer, smooth length (Bluestein's algorithm). A real signal of even length is transformed
 * as a complex one of half that length. Signals never mix, so a NaN stays in its own.
 *
 * Stores are of whole vectors, in an order in which a later store replaces what an earlier one wrote past its end.
 */
#include <stdatomic.h>

#include "thread_pool.h"

#define LOAD AB_TYPED(ab_load)
#define STORE AB_TYPED(ab_store)

enum { LARGEST_RADIX = 61, BLOCK_BYTES = 1 << 20 };

typedef struct {
    AB_REAL *re, *im;
} signals;

typedef struct {
    AB_VEC re, im;
} lanes;

/* The transform of one length. `roots` holds exp(-2 pi i k / period), and the length divides the period. */
typedef struct {
    int64_t length, period;
    signals roots;
} transform;

typedef struct {
    int kind;
    int64_t rows, length, block;
    const AB_REAL *x;
    AB_REAL *y;
    int is_packed; /* Two real elements make one complex one. */
    int64_t capacity;
    transform own, padded; /* The second is for Bluestein's algorithm, and else has the length 0. */
    signals chirp, response;
    _Atomic int out_of_memory;
} plan;

static signals swapped(signals z) { return (signals){z.im, z.re}; }
AB_INLINE lanes get(signals z, int64_t at) { return (lanes){LOAD(z.re + at), LOAD(z.im + at)}; }
AB_INLINE void put(signals z, int64_t at, lanes v) { STORE(z.re + at, v.re), STORE(z.im + at, v.im); }
AB_INLINE lanes plus(lanes a, lanes b) { return (lanes){a.re + b.re, a.im + b.im}; }
AB_INLINE lanes minus(lanes a, lanes b) { return (lanes){a.re - b.re, a.im - b.im}; }
AB_INLINE lanes over_i(lanes a) { return (lanes){a.im, -a.re}; }
AB_INLINE lanes conjugate(lanes a) { return (lanes){a.re, -a.im}; }
AB_INLINE lanes splat(signals z, int64_t at) {
    return (lanes){AB_TYPED(ab_splat)(z.re[at]), AB_TYPED(ab_splat)(z.im[at])};
}
AB_INLINE lanes product(lanes a, lanes b) {
    return (lanes){AB_TYPED(ab_fma)(a.re, b.re, -(a.im * b.im)), AB_TYPED(ab_fma)(a.re, b.im, a.im * b.re)};
}
AB_INLINE lanes times(lanes a, signals by, int64_t at) { return product(a, splat(by, at)); }

static signals take(AB_REAL **memory, int64_t count) {
    signals taken = {*memory, *memory + count};
    *memory += 2 * count;
    return taken;
}

/* Each root is the product of two in double precision, so only about the root of their number needs a sine. */
static void fill_roots(signals roots, int64_t period) {
    enum { MOST_FINE = 256 };
    double fine[MOST_FINE][2], turn = -6.283185307179586476925 / (double)period;
    int64_t count = 1;
    while (count < MOST_FINE && count * count < period) count++;
    for (int64_t k = 0; k < count; k++) fine[k][0] = __builtin_cos(turn * k), fine[k][1] = __builtin_sin(turn * k);
    for (int64_t start = 0; start < period; start += count) {
        double re = __builtin_cos(turn * start), im = __builtin_sin(turn * start);
        for (int64_t k = 0; k < count && start + k < period; k++) {
            roots.re[start + k] = re * fine[k][0] - im * fine[k][1];
            roots.im[start + k] = re * fine[k][1] + im * fine[k][0];
        }
    }
    for (int64_t quarter = 1; quarter < 4; quarter++)
        if (quarter * period % 4 == 0) {
            roots.re[quarter * period / 4] = quarter == 2 ? -1 : 0;
            roots.im[quarter * period / 4] = quarter - 2;
        }
}

/* The transform of `radix` points: 2, 4 or an odd number. */
AB_INLINE void butterfly(const transform *t, int radix, const lanes *a, lanes *b) {
    if (radix == 2) {
        b[0] = plus(a[0], a[1]), b[1] = minus(a[0], a[1]);
    } else if (radix == 4) {
        lanes even = plus(a[0], a[2]), odd = plus(a[1], a[3]), near = minus(a[0], a[2]), far = over_i(minus(a[1], a[3]));
        b[0] = plus(even, odd), b[1] = plus(near, far), b[2] = minus(even, odd), b[3] = minus(near, far);
    } else {
        int64_t step = t->period / radix;
        b[0] = a[0];
        for (int k = 1; 2 * k < radix; k++) b[0] = plus(b[0], plus(a[k], a[radix - k]));
        for (int j = 1; 2 * j < radix; j++) {
            lanes cosines = a[0], sines = {{0}, {0}};
            for (int k = 1, at = j; 2 * k < radix; k++, at = at + j < radix ? at + j : at + j - radix) {
                lanes sum = plus(a[k], a[radix - k]), gap = minus(a[k], a[radix - k]);
                AB_REAL cosine = t->roots.re[at * step], sine = -t->roots.im[at * step];
                cosines = plus(cosines, (lanes){sum.re * cosine, sum.im * cosine});
                sines = plus(sines, (lanes){gap.re * sine, gap.im * sine});
            }
            b[j] = plus(cosines, over_i(sines)), b[radix - j] = minus(cosines, over_i(sines));
        }
    }
}

/* The loops over a radix that the compiler knows are written out, so that the points stay in registers. */
#define EACH_POINT(j, statement)                                                                                     \
    if (__builtin_constant_p(radix)) AB_UNROLL for (int j = 0; j < radix; j++) statement;                            \
    else for (int j = 0; j < radix; j++) statement

/* One pass: `width` transforms of `length` points, side by side, become `radix` times as many shorter ones. */
AB_INLINE void pass(const transform *t, int radix, int64_t length, int64_t width, signals from, signals to) {
    int64_t rest = length / radix, step = t->period / length, apart = width * rest;
    const signals roots = t->roots;
    for (int64_t p = 0; p < rest; p++) {
        lanes twiddles[LARGEST_RADIX];
        EACH_POINT(j, twiddles[j] = splat(roots, p * j * step));
        for (int64_t q = (width - 1) / AB_WIDTH * AB_WIDTH; q >= 0; q -= AB_WIDTH) {
            lanes a[LARGEST_RADIX], b[LARGEST_RADIX];
            EACH_POINT(j, a[j] = get(from, q + width * p + j * apart));
            butterfly(t, radix, a, b);
            if (p) { EACH_POINT(j, b[j] = j ? product(b[j], twiddles[j]) : b[j]); }
            EACH_POINT(j, put(to, q + width * (radix * p + j), b[j]));
        }
    }
}

/* The next factor of a length, or 0 if all are too large. */
static int radix_of(int64_t length) {
    if (length % 4 == 0) return 4;
    for (int radix = 2; radix <= LARGEST_RADIX; radix++)
        if (length % radix == 0) return radix;
    return 0;
}

static int is_smooth(int64_t length, int largest) {
    for (int factor = 2; factor <= largest && length > 1; factor++)
        while (length % factor == 0) length /= factor;
    return length == 1;
}

/* Transform `width` signals forward. The two buffers may trade places. */
static void stockham(const transform *t, int64_t width, signals *z, signals *spare) {
    for (int64_t length = t->length; length > 1;) {
        int radix = radix_of(length);
        signals from = *z, to = *spare;
        switch (radix) {
        case 2: pass(t, 2, length, width, from, to); break;
        case 3: pass(t, 3, length, width, from, to); break;
        case 4: pass(t, 4, length, width, from, to); break;
        case 5: pass(t, 5, length, width, from, to); break;
        default: pass(t, radix, length, width, from, to);
        }
        *z = to, *spare = from, length /= radix, width *= radix;
    }
}

/* Multiply each of the first `count` points by its factor, and make the rest zero. The buffers trade places. */
static void weigh(signals factors, int64_t count, int64_t length, int64_t width, signals *z, signals *spare) {
    signals from = *z, to = *spare;
    for (int64_t k = 0; k < length; k++)
        put(to, k * width, k < count ? times(get(from, k * width), factors, k) : (lanes){{0}, {0}});
    *z = to, *spare = from;
}

/* With its parts swapped before and after, a forward transform is an inverse one. */
static void swap_parts(signals *z) { *z = swapped(*z); }

static void forward(const plan *p, int64_t width, signals *z, signals *spare) {
    int64_t count = p->own.length, padded = p->padded.length;
    if (!padded) {
        stockham(&p->own, width, z, spare);
        return;
    }
    weigh(p->chirp, count, padded, width, z, spare);
    stockham(&p->padded, width, z, spare);
    weigh(p->response, padded, padded, width, z, spare);
    swap_parts(z);
    stockham(&p->padded, width, z, spare);
    swap_parts(z);
    weigh(p->chirp, count, count, width, z, spare);
}

/* Between the transform of a packed signal and the first half of the real signal's. It serves both ways. */
static void untangle(const plan *p, int64_t width, signals *z, signals *spare) {
    signals from = *z, to = *spare;
    int64_t half = p->own.length;
    for (int64_t k = 0; k <= half; k++) {
        lanes a = get(from, k * width), b = conjugate(get(from, (half - k) * width));
        lanes even = plus(a, b), gap = minus(a, b);
        if (p->kind == AB_REAL_INVERSE) {
            put(to, k * width, minus(even, over_i(conjugate(times(conjugate(gap), p->own.roots, k)))));
        } else {
            lanes twice = plus(even, times(over_i(gap), p->own.roots, k));
            put(to, k * width, (lanes){twice.re * (AB_REAL)0.5, twice.im * (AB_REAL)0.5});
        }
    }
    *z = to, *spare = from;
}

/* A whole block goes square by square, each of which has half a vector's worth of points. */
static void read_pairs(signals z, const AB_REAL *x, int64_t stride, int64_t count, int64_t width) {
    int64_t done = 0;
    for (AB_VEC square[AB_WIDTH]; width == AB_WIDTH && done + AB_WIDTH / 2 <= count; done += AB_WIDTH / 2) {
        AB_UNROLL for (int row = 0; row < AB_WIDTH; row++) square[row] = LOAD(x + row * stride + 2 * done);
        AB_TYPED(ab_transpose)(square);
        AB_UNROLL for (int k = 0; k < AB_WIDTH / 2; k++)
            put(z, (done + k) * AB_WIDTH, (lanes){square[2 * k], square[2 * k + 1]});
    }
    for (int64_t row = 0; row < width; row++, x += stride)
        for (int64_t k = done; k < count; k++) z.re[k * width + row] = x[2 * k], z.im[k * width + row] = x[2 * k + 1];
}

static void write_pairs(signals z, AB_REAL *y, int64_t stride, int64_t count, int64_t width) {
    int64_t done = 0;
    for (AB_VEC square[AB_WIDTH]; width == AB_WIDTH && done + AB_WIDTH / 2 <= count; done += AB_WIDTH / 2) {
        AB_UNROLL for (int k = 0; k < AB_WIDTH; k++)
            square[k] = LOAD((k % 2 ? z.im : z.re) + (done + k / 2) * AB_WIDTH);
        AB_TYPED(ab_transpose)(square);
        AB_UNROLL for (int row = 0; row < AB_WIDTH; row++) STORE(y + row * stride + 2 * done, square[row]);
    }
    for (int64_t row = 0; row < width; row++, y += stride)
        for (int64_t k = done; k < count; k++) y[2 * k] = z.re[k * width + row], y[2 * k + 1] = z.im[k * width + row];
}

/* The frequencies that are their own mirror images are real. */
static void clear_ends(const plan *p, signals z, int64_t width) {
    for (int64_t row = 0; row < width; row++) {
        z.im[row] = 0;
        if (p->is_packed) z.im[p->own.length * width + row] = 0;
    }
}

static void real_forward(const plan *p, int64_t first, int64_t width, signals z, signals spare) {
    int64_t n = p->length, kept = n / 2 + 1;
    const AB_REAL *x = p->x + first * n;
    if (p->is_packed) read_pairs(z, x, n, n / 2, width);
    for (int64_t row = 0; row < width && !p->is_packed; row++)
        for (int64_t k = 0; k < n; k++) z.re[k * width + row] = x[row * n + k], z.im[k * width + row] = 0;
    forward(p, width, &z, &spare);
    if (p->is_packed) {
        put(z, n / 2 * width, get(z, 0));
        untangle(p, width, &z, &spare);
    }
    clear_ends(p, z, width);
    write_pairs(z, p->y + first * 2 * kept, 2 * kept, kept, width);
}

static void real_inverse(const plan *p, int64_t first, int64_t width, signals z, signals spare) {
    int64_t n = p->length, kept = n / 2 + 1;
    AB_REAL *y = p->y + first * n;
    read_pairs(z, p->x + first * 2 * kept, 2 * kept, kept, width);
    clear_ends(p, z, width);
    if (p->is_packed) untangle(p, width, &z, &spare);
    for (int64_t k = kept; k < n && !p->is_packed; k++) put(z, k * width, conjugate(get(z, (n - k) * width)));
    swap_parts(&z);
    forward(p, width, &z, &spare);
    swap_parts(&z);
    if (p->is_packed) write_pairs(z, y, n, n / 2, width);
    for (int64_t row = 0; row < width && !p->is_packed; row++)
        for (int64_t k = 0; k < n; k++) y[row * n + k] = z.re[k * width + row];
}

/* Two buffers for a block. Lanes that hold no signal must not hold subnormal numbers either, which are slow. */
static int buffers(const plan *p, int64_t width, signals *z, signals *spare) {
    int64_t count = (p->capacity * width / AB_WIDTH + 3) * AB_WIDTH;
    AB_REAL *memory = ab_scratch(AB_CHUNK_SCRATCH, 4 * count * sizeof(AB_REAL));
    if (!memory) return 0;
    if (width < AB_WIDTH) __builtin_memset(memory, 0, 4 * count * sizeof(AB_REAL));
    *z = take(&memory, count), *spare = take(&memory, count);
    return 1;
}

static void transform_block(void *context, int64_t block) {
    plan *p = context;
    int64_t first = block * p->block, width = p->rows - first < p->block ? p->rows - first : p->block, n = p->length;
    signals z, spare;
    if (!buffers(p, width, &z, &spare)) {
        p->out_of_memory = 1;
    } else if (p->kind == AB_REAL_FORWARD) {
        real_forward(p, first, width, z, spare);
    } else if (p->kind == AB_REAL_INVERSE) {
        real_inverse(p, first, width, z, spare);
    } else {
        read_pairs(p->kind == AB_INVERSE ? swapped(z) : z, p->x + first * 2 * n, 2 * n, n, width);
        forward(p, width, &z, &spare);
        write_pairs(p->kind == AB_INVERSE ? swapped(z) : z, p->y + first * 2 * n, 2 * n, n, width);
    }
}

/* The chirp exp(-pi i k^2 / length), and the scaled transform of the sequence that it is convolved with. */
static int prepare_bluestein(plan *p, AB_REAL *memory) {
    int64_t count = p->own.length, padded = p->padded.length;
    signals z, spare;
    if (!buffers(p, 1, &z, &spare)) return 0;
    p->padded.roots = take(&memory, padded), p->response = take(&memory, padded), p->chirp = take(&memory, count);
    fill_roots(p->padded.roots, padded);
    fill_roots(spare, 2 * count);
    for (int64_t k = 0, square = 0; k < count; square = (square + 2 * k++ + 1) % (2 * count)) {
        z.re[k] = z.re[(padded - k) % padded] = p->chirp.re[k] = spare.re[square];
        z.im[k] = z.im[(padded - k) % padded] = -(p->chirp.im[k] = spare.im[square]);
    }
    stockham(&p->padded, 1, &z, &spare);
    for (int64_t k = 0; k < padded; k++) p->response.re[k] = z.re[k] / padded, p->response.im[k] = z.im[k] / padded;
    return 1;
}

int AB_TYPED(ab_fft)(int kind, int64_t rows, int64_t length, const AB_REAL *x, AB_REAL *y) {
    if (!rows) return 0;
    plan p = {kind, rows, length, AB_WIDTH, x, y, kind >= AB_REAL_FORWARD && length % 2 == 0};
    int64_t count = p.is_packed ? length / 2 : length, padded = is_smooth(count, LARGEST_RADIX) ? 0 : 2 * count;
    while (padded && !is_smooth(padded, 5)) padded++;
    AB_REAL *memory = ab_scratch(AB_SHARED_SCRATCH, 2 * (length + 2 * padded + count) * sizeof(AB_REAL));
    if (!memory) return -1;
    p.own = (transform){count, length, take(&memory, length)};
    p.padded = (transform){padded, padded};
    p.capacity = (padded ? padded : count) + 1;
    fill_roots(p.own.roots, length);
    if (padded && !prepare_bluestein(&p, memory)) return -1;
    while (p.block > 1 && 4 * p.capacity * p.block * (int64_t)sizeof(AB_REAL) > BLOCK_BYTES) p.block /= 2;
    ab_parallel(transform_block, &p, (rows + p.block - 1) / p.block, 3 * rows * p.capacity);
    return -p.out_of_memory;
}
