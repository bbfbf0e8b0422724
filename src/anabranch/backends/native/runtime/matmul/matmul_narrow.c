/* Products with a b of 8 or 16 bits. It is read as it lies, and widened in registers or a panel at a time.
 *
 * A *line* is a row or a column of b, whichever is dense. The paths are those of matmul_paths.h. Dots and sweeps, where
 * reading b is all the cost, have code for each usual form of b. Panels take any form.
 */
#include <stdatomic.h>
#include <string.h>

#include "kernels.h"
#include "matmul_panel.h"
#include "wide.h"

enum { PANEL = AB_TILE_VECTORS * V_LANES, CACHE_LINE = 64, FETCH_AHEAD = 1024, CHUNK_BYTES = 128 << 10, RUN = 256 };
enum { ROWS = AB_VECTOR_REGISTERS / 8, LINES = 4, SWEEP_LINES = 8 };
enum { MOST_DOT_ROWS = 8 * ROWS, MOST_SCALED_DOT_ROWS = 4 * ROWS, MOST_SWEEP_ROWS = 12 };

/* The last three are int8 times a scale: as it is; rounded to bfloat16; and that for a scale which is bfloat16 too. */
enum { BF16, F16, I8, SCALED, ROUNDED, ROUNDED_SHORT, OTHER_FORM };
#define EACH_FORM(f) f(BF16) f(F16) f(I8) f(SCALED) f(ROUNDED) f(ROUNDED_SHORT)

/* Across the lines of b, or along them. */
typedef struct {
    i64 bytes;        /* From one element to the next. */
    i64 group, scale; /* So many elements share a scale, and the next group's is this far on. */
} direction;

typedef struct {
    ab_product p;
    ab_decoding d;
    int form, by_columns; /* Whether the lines are columns. */
    direction across, along;
    i64 rows, columns, row_parts, column_parts; /* A chunk's size, and how many make one matrix. */
    float *partial;
    _Atomic int out_of_memory;
} plan;

/* The operands of one chunk. `b` is its whole matrix. */
typedef struct {
    i64 m, n, column;
    const float *a;
    const char *b;
    float *c;
} block;

static int bytes_of(int element) { return element == AB_ELEMENT_F16 || element == AB_ELEMENT_BF16 ? 2 : 1; }

static block find_block(const plan *whole, i64 chunk) {
    const ab_product *p = &whole->p;
    i64 column = chunk % whole->column_parts * whole->columns, strip = chunk / whole->column_parts;
    i64 row = strip % whole->row_parts * whole->rows, matrix = strip / whole->row_parts;
    i64 c_at = (matrix * p->m + row) * p->c_row + column, a_at = row * p->a_row, b_at = 0;
    for (int axis = p->batch_rank - 1; axis >= 0; matrix /= p->batch[axis--].size) {
        a_at += matrix % p->batch[axis].size * p->batch[axis].a;
        b_at += matrix % p->batch[axis].size * p->batch[axis].b;
    }
    return (block){ab_least(whole->rows, p->m - row), ab_least(whole->columns, p->n - column), column,
                   (const float *)p->a + a_at, (const char *)p->b + b_at * bytes_of(whole->d.element),
                   (float *)p->c + c_at};
}

AB_INLINE i64 scale_offset(direction way, i64 at) {
    return !way.scale ? 0 : way.group == 1 ? at * way.scale : at / way.group * way.scale;
}

AB_INLINE v_f32 load_bf16(const char *from, int count) {
#if V_LANES == 8
    /* Loading into both halves of a vector and shuffling inside them takes half the time of widening and shifting. */
    if (count == V_LANES) {
        v_i32 both, order = ab_lane_numbers_f32() * 0x02020000 + 0x01008080; /* A byte of 0x80 gives 0. */
        __asm__("vbroadcasti128 %1, %0" : "=x"(both) : "m"(*(const v_u16 *)from));
        __asm__("vpshufb %2, %1, %0" : "=x"(both) : "x"(both), "x"(order));
        return (v_f32)both;
    }
#endif
    return v_load_bf16((const bf16 *)from, count).wide;
}

AB_INLINE v_f32 load_i8(const char *from, int count) {
    v_bytes bytes = {0};
    if (count == V_LANES) bytes = *(const v_bytes *)from;
    else memcpy(&bytes, from, count);
#if V_LANES >= 8
    v_i32 wide;
    __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*(count == V_LANES ? (const v_bytes *)from : &bytes)));
    return v_f32_i32(wide);
#else
    return __builtin_convertvector(bytes, v_f32);
#endif
}

/* Multiplying by 2^16 + 1 and taking away the larger part leaves the leading 8 bits, rounded to even (Veltkamp). The
 * product of an int8 and a bfloat16 is exact, which saves two steps. Very large scales give NaN. */
AB_INLINE v_f32 decode(int form, const char *from, int count, v_f32 scale) {
    if (form == BF16) return load_bf16(from, count);
    if (form == F16) return v_load_f16((const f16 *)from, count).wide;
    v_f32 x = load_i8(from, count);
    if (form == I8) return x;
    if (form == SCALED) return x * scale;
    if (form == ROUNDED_SHORT) return ab_fma_f32(x, scale * -65536, x * (scale * 65537));
    v_f32 scaled = x * scale, spread = scaled * 65537;
    return spread - (spread - scaled);
}

/* Dots. */

AB_INLINE void dot_step(int form, int rows, int count, const float *const *a, const char *const *b, i64 at,
                        const v_f32 *scales, v_f32 sums[ROWS][LINES]) {
    v_f32 x[ROWS];
    AB_UNROLL for (int i = 0; i < rows; i++) x[i] = ab_in_register_f32(v_load_f32(a[i] + at, count));
    AB_UNROLL for (int j = 0; j < LINES; j++) {
        v_f32 y = decode(form, b[j] + at * (form < I8 ? 2 : 1), count, scales[j]);
        AB_UNROLL for (int i = 0; i < rows; i++) sums[i][j] = ab_fma_f32(x[i], y, sums[i][j]);
    }
}

/* Some rows of a, from `row` on, times the columns `j`, `j + apart`, ... of a chunk. Past an edge, the last repeats.
 * Meanwhile it fetches what lies `ahead` bytes further on in each column. */
AB_INLINE void dot_tile(int form, int rows, const plan *whole, const block *at, i64 row, i64 j, i64 apart,
                        const i64 *ahead) {
    const float *a[ROWS], *scales[LINES];
    const char *b[LINES];
    v_f32 sums[ROWS][LINES], scale[LINES] = {0};
    AB_UNROLL for (int i = 0; i < rows; i++) a[i] = at->a + ab_least(row + i, at->m - 1) * whole->p.a_row;
    AB_UNROLL for (int i = 0; i < rows; i++) AB_UNROLL for (int l = 0; l < LINES; l++) sums[i][l] = ab_splat_f32(0);
    AB_UNROLL for (int l = 0; l < LINES; l++) {
        i64 line = at->column + ab_least(j + l * apart, at->n - 1);
        b[l] = at->b + line * whole->across.bytes;
        scales[l] = whole->d.scales ? whole->d.scales + scale_offset(whole->across, line) : NULL;
    }
    int size = form < I8 ? 2 : 1;
    i64 k = whole->p.k, group = form > I8 ? whole->along.group : k, done = 0;
    for (i64 end = group, offset = 0; end <= k; end += group, offset += whole->along.scale) {
        AB_UNROLL for (int l = 0; l < LINES; l++) if (form > I8) scale[l] = ab_splat_f32(scales[l][offset]);
        for (; done + V_LANES <= end; done += V_LANES) {
            if (done * size % CACHE_LINE == 0)
                AB_UNROLL for (int l = 0; l < LINES; l++) __builtin_prefetch(b[l] + done * size + ahead[l]);
            dot_step(form, rows, V_LANES, a, b, done, scale, sums);
        }
    }
    if (done < k) dot_step(form, rows, (k - done) % V_LANES, a, b, done, scale, sums);
    v_f32 totals[ROWS];
    AB_UNROLL for (int i = 0; i < rows; i++) totals[i] = ab_sum_each_f32(sums[i], LINES);
    AB_UNROLL for (int l = 0; l < LINES; l++) {
        float factor = form == I8 && whole->d.scales ? *scales[l] : 1;
        float *c = at->c + row * whole->p.c_row + ab_least(j + l * apart, at->n - 1);
        AB_UNROLL for (int i = 0; i < rows; i++) /* Adding 0 keeps a negative scale from making -0. */
            if (!i || row + i < at->m) c[i * whole->p.c_row] = form == I8 ? totals[i][l] * factor + 0 : totals[i][l];
    }
}

/* Each column of a tile comes from its own part of the chunk: memory delivers a few long streams fastest.
 * Several tiles over the same columns share the fetching of the next ones, so memory is read while they compute. */
AB_INLINE void dots(int form, const plan *whole, i64 chunk) {
    block at = find_block(whole, chunk);
    i64 tiles = ab_parts(at.m, ROWS), ahead[MOST_DOT_ROWS / ROWS][LINES] = {0};
    for (int l = 0; l < LINES; l++) ahead[l * tiles / LINES][l] = tiles > 1 ? whole->across.bytes : FETCH_AHEAD;
    for (i64 j = 0, apart = ab_parts(at.n, LINES); j < apart; j++) {
        i64 row = 0;
        for (; row + 1 < at.m; row += ROWS) dot_tile(form, ROWS, whole, &at, row, j, apart, ahead[row / ROWS]);
        if (row < at.m) dot_tile(form, 1, whole, &at, row, j, apart, ahead[row / ROWS]);
    }
}

/* Sweeps. Here `rows` and `row_parts` count the rows of b. */

AB_INLINE void sweep_step(int form, int count, const plan *whole, const char *const *b, const float *const *scales,
                          const float *factors, float *sums, i64 at) {
    v_f32 y[SWEEP_LINES];
    AB_UNROLL for (int l = 0; l < SWEEP_LINES; l++) {
        i64 step = whole->along.scale;
        v_f32 scale = form > I8 ? v_stretched_f32(scales[l] + at * step, step, count) : (v_f32){0};
        y[l] = decode(form, b[l] + at * (form < I8 ? 2 : 1), count, scale);
    }
    for (i64 i = 0; i < whole->p.m; i++, factors += SWEEP_LINES, sums += whole->columns) {
        v_f32 sum = ab_load_f32(sums + at);
        AB_UNROLL for (int l = 0; l < SWEEP_LINES; l++) sum = ab_fma_f32(ab_splat_f32(factors[l]), y[l], sum);
        ab_store_f32(sums + at, sum);
    }
}

AB_INLINE void sweep(int form, const plan *whole, i64 part) {
    const ab_product *p = &whole->p;
    i64 first = part * whole->rows, apart = ab_least(whole->rows, p->k - first) / SWEEP_LINES;
    float *sums = memset(whole->partial + part * p->m * whole->columns, 0, p->m * whole->columns * sizeof *sums);
    int size = form < I8 ? 2 : 1;
    for (i64 pass = 0; pass < apart; pass++) {
        const char *b[SWEEP_LINES];
        const float *scales[SWEEP_LINES];
        float factors[MOST_SWEEP_ROWS * SWEEP_LINES];
        for (int l = 0; l < SWEEP_LINES; l++) {
            i64 line = first + pass + l * apart;
            b[l] = (const char *)p->b + line * whole->across.bytes;
            scales[l] = form > I8 ? whole->d.scales + scale_offset(whole->across, line) : NULL;
            for (i64 i = 0; i < p->m; i++)
                factors[i * SWEEP_LINES + l] = ((const float *)p->a)[i * p->a_row + line * p->a_column];
        }
        i64 at = 0;
        for (; at + V_LANES <= p->n; at += V_LANES) {
            if (at * size % CACHE_LINE == 0)
                AB_UNROLL for (int l = 0; l < SWEEP_LINES; l++) __builtin_prefetch(b[l] + at * size + FETCH_AHEAD);
            sweep_step(form, V_LANES, whole, b, scales, factors, sums, at);
        }
        if (at < p->n) sweep_step(form, (p->n - at) % V_LANES, whole, b, scales, factors, sums, at);
    }
}

#define BODIES(form)                                                                                                 \
    static void dots_##form(void *whole, i64 chunk) { dots(form, whole, chunk); }                                    \
    static void sweep_##form(void *whole, i64 chunk) { sweep(form, whole, chunk); }
#define BOTH(form) {dots_##form, sweep_##form},
EACH_FORM(BODIES)
static const struct { ab_chunk_body *dots, *sweep; } bodies[] = {EACH_FORM(BOTH)};

/* Panels. */

static float element_at(int element, const char *from) {
    if (element == AB_ELEMENT_BF16) return s_f32_bf16(*(const bf16 *)from);
    if (element == AB_ELEMENT_F16) return s_f32_f16(*(const f16 *)from);
    return element == AB_ELEMENT_I8 ? *(const i8 *)from : *(const u8 *)from;
}

static void apply_scales(const plan *whole, i64 line, i64 first, i64 count, float *to) {
    direction along = whole->along;
    const float *scale = whole->d.scales + scale_offset(whole->across, line) + scale_offset(along, first);
    if (along.group == 1) {
        for (i64 at = 0; at < count; at += V_LANES) {
            v_f32 factors = v_strided_f32(scale + at * along.scale, along.scale, v_count(count - at));
            ab_store_f32(to + at, ab_load_f32(to + at) * factors);
        }
        return;
    }
    i64 at = 0, end = along.scale ? along.group - first % along.group : count;
    for (; at < count; end += along.group, scale += along.scale) {
        i64 last = ab_least(end, count);
        for (; at + V_LANES <= last; at += V_LANES) ab_store_f32(to + at, ab_load_f32(to + at) * *scale);
        for (; at < last; at++) to[at] *= *scale;
    }
}

/* Some elements of a line as float32, with zeros up to a whole number of vectors. */
static void decode_run(const plan *whole, const char *b, i64 line, i64 first, i64 count, float *to) {
    int element = whole->d.element, size = bytes_of(element);
    const char *from = b + line * whole->across.bytes + first * whole->along.bytes;
    i64 at = 0, dense = whole->along.bytes == size ? count / V_LANES * V_LANES : 0;
#define WIDEN(form) \
    for (; at < dense; at += V_LANES) ab_store_f32(to + at, decode(form, from + at * size, V_LANES, (v_f32){0}))
    if (element == AB_ELEMENT_BF16) WIDEN(BF16);
    if (element == AB_ELEMENT_F16) WIDEN(F16);
    if (element == AB_ELEMENT_I8) WIDEN(I8);
    if (element == AB_ELEMENT_U8)
        for (; at < dense; at += V_LANES) {
            v_f32 x = load_i8(from + at, V_LANES);
            ab_store_f32(to + at, ab_select_f32(x < 0, x + 256, x));
        }
    for (; at < count; at++) to[at] = element_at(element, from + at * whole->along.bytes);
    for (; at % V_LANES; at++) to[at] = 0;
    if (whole->d.scales) apply_scales(whole, line, first, count, to);
    if (whole->d.rounding == AB_ELEMENT_BF16)
        for (at = 0; at < count; at += V_LANES) ab_store_f32(to + at, v_bf16_f32(ab_load_f32(to + at)).wide);
    if (whole->d.rounding == AB_ELEMENT_F16)
        for (at = 0; at < count; at += V_LANES) ab_store_f32(to + at, v_f16_f32(ab_load_f32(to + at)).wide);
}

/* The rows of a chunk's columns from `first` on, `PANEL` apart. There is room up to a whole number of squares. */
static void decode_panel(const plan *whole, const block *at, i64 first, i64 k, float *to) {
    if (!whole->by_columns) {
        for (i64 row = 0; row < k; row++) decode_run(whole, at->b, first + row, at->column, at->n, to + row * PANEL);
        return;
    }
    v_f32 runs[V_LANES][RUN / V_LANES], square[V_LANES];
    for (i64 j = 0; j < at->n; j += V_LANES) {
        for (i64 done = 0; done < k; done += RUN) {
            i64 count = ab_least(RUN, k - done);
            for (int i = 0; i < V_LANES; i++) {
                i64 line = at->column + ab_least(j + i, at->n - 1);
                decode_run(whole, at->b, line, first + done, count, (float *)runs[i]);
            }
            for (i64 row = 0; row < count; row += V_LANES) {
                AB_UNROLL for (int i = 0; i < V_LANES; i++) square[i] = runs[i][row / V_LANES];
                ab_transpose_f32(square);
                AB_UNROLL for (int i = 0; i < V_LANES; i++) ab_store_f32(to + (done + row + i) * PANEL + j, square[i]);
            }
        }
    }
}

static void run_panel(void *context, i64 chunk) {
    plan *whole = context;
    const ab_product *p = &whole->p;
    block at = find_block(whole, chunk);
    i64 depth = ab_parts(ab_parts(p->k + !p->k, ab_parts(p->k + !p->k, AB_PANEL_DEPTH)), 16) * 16, done = 0;
    float *room = ab_scratch(AB_PANEL_SCRATCH, depth * PANEL * sizeof *room);
    if (!room) {
        whole->out_of_memory = 1;
        return;
    }
    int size = bytes_of(whole->d.element);
    do {
        i64 k = ab_least(depth, p->k - done);
        ab_panel panel = {at.m, k, at.n, at.a + done * p->a_column, p->a_row, p->a_column, room, PANEL,
                          at.c, p->c_row, done > 0};
        if (whole->by_columns && p->b_column == p->k) { /* The next columns follow these. */
            panel.next = at.b + ((at.column + PANEL) * p->k + done * PANEL) * size;
            panel.next_row = PANEL * size / sizeof *room;
        } else if (!whole->by_columns) {
            panel.next = at.b + (done * p->b_row + at.column + PANEL) * size;
            panel.next_row = p->b_row * size / (i64)sizeof *room;
        }
        decode_panel(whole, &at, done, k, room);
        ab_multiply_panel_f32(&panel);
        done += k;
    } while (done < p->k);
}

/* The choice of a path. */

static direction direction_of(const ab_decoding *d, int axis, i64 length, i64 stride) {
    int varies = d->scales && d->parts[axis] > 1;
    i64 group = varies ? length / d->parts[axis] : length;
    return (direction){stride * bytes_of(d->element), group, varies ? d->strides[axis] : 0};
}

static int form_of(const plan *whole) {
    const ab_decoding *d = &whole->d;
    int is_rounded = d->rounding != AB_ELEMENT_F32;
    if (whole->along.bytes != bytes_of(d->element) || d->element == AB_ELEMENT_U8) return OTHER_FORM;
    if (!d->scales && is_rounded) return OTHER_FORM;
    if (!d->scales) return d->element == AB_ELEMENT_I8 ? I8 : d->element == AB_ELEMENT_F16 ? F16 : BF16;
    if (d->element != AB_ELEMENT_I8 || d->rounding == AB_ELEMENT_F16) return OTHER_FORM;
    direction along = whole->along;
    int has_vectors = whole->by_columns ? along.group % V_LANES == 0 : along.group == 1 && along.scale == 1;
    if (along.scale && !has_vectors) return OTHER_FORM;
    if (is_rounded) return d->scale_element == AB_ELEMENT_BF16 ? ROUNDED_SHORT : ROUNDED;
    return whole->by_columns && !along.scale ? I8 : SCALED; /* One scale for a whole dot product is applied to that. */
}

static int run_chunks(plan *whole, ab_chunk_body *body, i64 columns, i64 matrices, i64 work) {
    whole->columns = columns;
    whole->column_parts = ab_parts(whole->p.n, columns);
    whole->rows = ab_chunk_rows(whole->p.m, matrices * whole->column_parts);
    whole->row_parts = ab_parts(whole->p.m, whole->rows);
    ab_parallel(body, whole, matrices * whole->row_parts * whole->column_parts, work);
    return -whole->out_of_memory;
}

/* The last few rows of b, which fill no pass, are added to the sums of the parts. */
static int run_sweeps(plan *whole, i64 work) {
    const ab_product *p = &whole->p;
    whole->rows = ab_parts(ab_parts(p->k, ab_least(8, ab_parts(p->k, 64))), SWEEP_LINES) * SWEEP_LINES;
    whole->row_parts = ab_parts(p->k, whole->rows);
    whole->columns = ab_parts(p->n, V_LANES) * V_LANES;
    i64 sums = whole->row_parts * p->m * whole->columns, swept = p->k - p->k % SWEEP_LINES;
    whole->partial = ab_scratch(AB_SHARED_SCRATCH, (sums + SWEEP_LINES * whole->columns) * sizeof(float));
    if (!whole->partial) return -1;
    ab_parallel(bodies[whole->form].sweep, whole, whole->row_parts, work);
    float *rest = whole->partial + sums;
    for (i64 line = swept; line < p->k; line++)
        decode_run(whole, p->b, line, 0, p->n, rest + (line - swept) * whole->columns);
    for (i64 i = 0; i < p->m; i++) {
        for (i64 j = 0; j < p->n; j += V_LANES) {
            v_f32 sum = ab_splat_f32(0);
            for (i64 part = 0; part < whole->row_parts; part++)
                sum += ab_load_f32(whole->partial + (part * p->m + i) * whole->columns + j);
            for (i64 line = swept; line < p->k; line++) {
                float factor = ((const float *)p->a)[i * p->a_row + line * p->a_column];
                sum += factor * ab_load_f32(rest + (line - swept) * whole->columns + j);
            }
            v_store_f32((float *)p->c + i * p->c_row + j, sum, v_count(p->n - j));
        }
    }
    return 0;
}

static int is_finite(const ab_product *p, i64 rows) {
    v_f32 zeros = ab_splat_f32(0);
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0; j < p->n; j += V_LANES)
            zeros += 0 * v_load_f32((float *)p->c + i * p->c_row + j, v_count(p->n - j));
    return ab_fold_sum_f32(zeros) == 0;
}

int ab_narrow_matmul(const ab_product *product, const ab_decoding *decoding) {
    plan whole = {*product, *decoding, .by_columns = product->b_row == 1 || product->b_column != 1};
    const ab_product *p = &whole.p;
    i64 matrices = 1;
    for (int axis = 0; axis < p->batch_rank; axis++) matrices *= p->batch[axis].size;
    if (!matrices || !p->m || !p->n) return 0;
    int is_plain = decoding->element == AB_ELEMENT_BF16 && !decoding->scales && decoding->rounding == AB_ELEMENT_F32;
    int outcome = is_plain ? ab_matmul_pairs(p) : AB_DECLINED;
    if (outcome != AB_DECLINED) return outcome;
    direction down = direction_of(decoding, 0, p->k, p->b_row), right = direction_of(decoding, 1, p->n, p->b_column);
    whole.along = whole.by_columns ? down : right, whole.across = whole.by_columns ? right : down;
    whole.form = p->k < V_LANES ? OTHER_FORM : form_of(&whole);

    i64 work = matrices * ab_product_work(p->m, p->n, p->k);
    int few = !whole.by_columns ? MOST_SWEEP_ROWS : whole.form <= I8 ? MOST_DOT_ROWS : MOST_SCALED_DOT_ROWS;
    int fits = whole.by_columns ? p->a_column == 1 : matrices == 1;
    if (whole.form != OTHER_FORM && p->m <= few && fits) {
        i64 columns = ab_parts(CHUNK_BYTES, p->k * bytes_of(decoding->element) * 16) * 16;
        ab_chunk_body *body = bodies[whole.form].dots;
        if (whole.by_columns ? run_chunks(&whole, body, columns, matrices, work) : run_sweeps(&whole, work)) return -1;
        /* The shortcuts for scales hold only while nothing overflows. */
        if (!decoding->scales || is_finite(p, matrices * p->m)) return 0;
    }
    return run_chunks(&whole, run_panel, PANEL, matrices, work);
}
