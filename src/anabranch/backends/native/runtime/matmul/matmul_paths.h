/* The matrix product of the current float type, by one of three paths that sizes and strides alone choose.
 *
 * - Dots, for few rows times dense columns (x @ weight.T). Nothing is copied, and the weight is read once, in order.
 * - Sweeps, for very few rows times a large matrix with dense rows. Each chunk sums a run of those rows.
 * - Panels, for all else: some columns of b are packed, and every row of a passes over them. If a is large or
 *   lies by columns, a chunk keeps one block of it in the second cache while several panels pass.
 *
 * Threads change which chunk computes an element, but never the order of its sum.
 */
#include <stdatomic.h>
#include <stdlib.h>

#include "matmul_panel.h"
#include "matmul_tiles.h"

enum { MOST_DOT_ROWS = 32, MOST_SWEEP_ROWS = 6, SWEEP_STEP = 8, SWEEP_COLUMNS = 4096, CACHED_BYTES = 256 << 10 };
enum { FETCH_AHEAD = 1024 / sizeof(real), BLOCK_ELEMENTS = (AB_VECTOR_BYTES * 7 << 10) / sizeof(real) };
enum { BLOCK_DEPTH = AB_PANEL_DEPTH / 2, LEAST_BLOCK_COLUMNS = 256, LEAST_PACKED_ROWS = 4 };

typedef struct {
    ab_product p;
    int transposed; /* The one column of c is computed as a row, so the bias is one number. */
    int64_t rows, columns, row_parts, column_parts; /* A chunk's size, and how many make one matrix. */
    int64_t depth; /* Of a panel. */
    int packs_a;
    real *partial;
    _Atomic int out_of_memory;
} plan;

/* The operands of one chunk. */
typedef struct {
    int64_t m, n, column;
    const real *a, *b;
    real *c;
    ab_epilogue epilogue;
} block;

static __attribute__((noinline)) block find_block(const plan *plan, int64_t chunk) {
    const ab_product *p = &plan->p;
    int64_t column = chunk % plan->column_parts * plan->columns, strip = chunk / plan->column_parts;
    int64_t row = strip % plan->row_parts * plan->rows, matrix = strip / plan->row_parts;
    int64_t c_at = (matrix * p->m + row) * p->c_row + column, a_at = row * p->a_row, b_at = column * p->b_column;
    for (int axis = p->batch_rank - 1; axis >= 0; matrix /= p->batch[axis--].size) {
        const ab_batch_axis *along = &p->batch[axis];
        a_at += matrix % along->size * (plan->transposed ? along->b : along->a);
        b_at += matrix % along->size * (plan->transposed ? along->a : along->b);
    }
    block found = {ab_least(plan->rows, p->m - row), ab_least(plan->columns, p->n - column), column,
                   (const real *)p->a + a_at, (const real *)p->b + b_at, (real *)p->c + c_at,
                   {.activation = p->activation}};
    if (plan->transposed) found.epilogue.row_bias = p->bias;
    else if (p->bias) found.epilogue.column_bias = (const real *)p->bias + column;
    if (p->addend) found.epilogue.addend = (const real *)p->addend + c_at;
    return found;
}

static int is_large(const ab_product *p) { return p->n * p->k * (int64_t)sizeof(real) > CACHED_BYTES; }

/* When reading b is all the cost, each column of a tile comes from its own part of the chunk: memory delivers a few
 * long streams faster than many short ones. */
static int streams(const ab_product *p) { return p->m == 1 && is_large(p); }

static void run_dots(void *context, int64_t chunk) {
    const ab_product *p = &((plan *)context)->p;
    block at = find_block(context, chunk);
    int64_t tiles = at.m / DOT_ROWS + at.m % DOT_ROWS, apart = streams(p) ? at.n / DOT_COLUMNS : 0;
    int each = ab_parts(DOT_COLUMNS, tiles);
    for (int64_t strip = 0; strip * DOT_COLUMNS < at.n; strip++) {
        int spread = strip < apart, unfetched = is_large(p) ? DOT_COLUMNS : 0;
        int64_t j = spread ? strip : strip * DOT_COLUMNS, step = spread ? apart * p->b_column : p->b_column;
        int columns = ab_least(DOT_COLUMNS, at.n - j);
        const real *b = at.b + j * p->b_column, *next = b + (spread ? FETCH_AHEAD : DOT_COLUMNS * step);
        real sums[DOT_COLUMNS];
        for (int64_t i = 0; i < at.m;) {
            int lines = ab_least(each, unfetched);
            const real *a = at.a + i * p->a_row;
            real *c = spread ? sums : at.c + i * p->c_row + j;
            if (at.m - i >= DOT_ROWS) {
                dot_tile(DOT_ROWS, columns, p->k, a, p->a_row, b, step, c, p->c_row, next, lines);
                i += DOT_ROWS;
            } else {
                dot_tile(1, columns, p->k, a, p->a_row, b, step, c, p->c_row, next, lines);
                i++;
            }
            next += lines * step;
            unfetched -= lines;
        }
        for (int i = 0; spread && i < DOT_COLUMNS; i++) at.c[j + i * apart] = sums[i];
    }
    finish(&at.epilogue, at.c, p->c_row, 0, at.m, at.n);
}

/* Processors with the widest vectors do better with one stream. Short columns pay for it only from further away. */
static int is_one_stream(int64_t m, int64_t n, int64_t k) {
    int64_t least = m > 1 ? 2 * CACHED_BYTES : k >= 8 * AB_WIDTH ? CACHED_BYTES / 2 : CACHED_BYTES;
    return AB_VECTOR_BYTES == 64 && m <= STREAM_ROWS && k >= 4 * AB_WIDTH && n * k * (int64_t)sizeof(real) > least;
}

static void run_stream(void *context, int64_t chunk) {
    const ab_product *p = &((plan *)context)->p;
    block at = find_block(context, chunk);
    for (int64_t j = 0; j < at.n; j += DOT_COLUMNS) {
        int columns = ab_least(DOT_COLUMNS, at.n - j);
        const real *b = at.b + j * p->b_column;
        AB_UNROLL for (int rows = 1; rows <= STREAM_ROWS; rows++)
            if (at.m == rows) stream_tile(rows, columns, p->k, at.a, p->a_row, b, p->b_column, at.c + j, p->c_row);
    }
    finish(&at.epilogue, at.c, p->c_row, 0, at.m, at.n);
}

static void run_panel(void *context, int64_t chunk) {
    plan *whole = context;
    const ab_product *p = &whole->p;
    block at = find_block(whole, chunk);
    int64_t depth = whole->depth, pitch = (ab_parts(depth, LINE) | 1) * LINE, done = 0;
    real *room = ab_scratch(AB_PANEL_SCRATCH, (depth * PANEL + whole->packs_a * at.m * pitch) * sizeof(real));
    if (!room) {
        whole->out_of_memory = 1;
        return;
    }
    do {
        int64_t k = ab_least(depth, p->k - done);
        int last = done + k == p->k;
        ab_epilogue epilogue = at.epilogue;
        ab_panel panel = {at.m, k, 0, at.a + done * p->a_column, p->a_row, p->a_column, .c_row = p->c_row,
                          .accumulate = done > 0, .epilogue = last ? &epilogue : NULL};
        if (whole->packs_a) {
            pack_rows(room + depth * PANEL, pitch, panel.a, at.m, k, p->a_row, p->a_column);
            panel.a = room + depth * PANEL, panel.a_row = pitch, panel.a_column = 1;
        }
        for (int64_t j = 0; j < at.n; j += PANEL) {
            const real *b = at.b + done * p->b_row + j * p->b_column, *next = NULL;
            int goes_right = j + PANEL < at.n;
            panel.width = ab_least(PANEL, at.n - j), panel.c = at.c + j;
            panel.b = room, panel.b_row = panel.next_row = PANEL;
            if (at.epilogue.column_bias) epilogue.column_bias = (const real *)at.epilogue.column_bias + j;
            if (at.epilogue.addend) epilogue.addend = (const real *)at.epilogue.addend + j;
            if (p->packed) {
                panel.b = (const real *)p->packed + (at.column + j) * p->k + done * PANEL;
                next = (const real *)panel.b + (goes_right ? p->k : k) * PANEL;
            } else {
                int in_place = p->b_column == 1 && panel.width % AB_WIDTH == 0 && (at.m <= 12 || p->b_row <= 2 * PANEL);
                if (in_place) panel.b = b, panel.b_row = p->b_row;
                else pack_panel(room, b, k, panel.width, p->b_row, p->b_column);
                if (p->b_column == 1) {
                    next = goes_right ? b + PANEL : last ? at.b + at.n : at.b + (done + k) * p->b_row;
                    panel.next_row = p->b_row;
                } else if (p->b_row == 1 && at.n > PANEL) {
                    next = goes_right ? b + PANEL * p->b_column : at.b + done + k;
                    panel.next_row = 1, panel.next_column = p->b_column;
                } else if (p->b_column == p->k) {
                    next = at.b + (p->k + done) * PANEL;
                }
            }
            panel.next = is_large(p) ? next : NULL;
            AB_TYPED(ab_multiply_panel)(&panel);
        }
        done += k;
    } while (done < p->k);
}

static int64_t even_depth(int64_t k, int64_t most) {
    return k > most ? ab_parts(ab_parts(k, ab_parts(k, most)), 16) * 16 : k;
}

/* Blocks of a, each with as many columns as leaves the threads equal shares. */
static void plan_blocks(plan *whole, int64_t matrices) {
    const ab_product *p = &whole->p;
    whole->depth = even_depth(p->k, BLOCK_DEPTH), whole->packs_a = p->a_column != 1;
    int64_t rows = ab_parts(p->m * whole->depth, BLOCK_ELEMENTS), columns = 1, threads = ab_threads();
    while (matrices * rows * columns % threads && matrices * rows * columns < 8 * threads) {
        if (p->n / (columns + 1) >= LEAST_BLOCK_COLUMNS || p->m / (rows + 1) < 48) columns++;
        else rows++;
    }
    whole->rows = ab_parts(ab_parts(p->m, rows), AB_TILE_ROWS) * AB_TILE_ROWS;
    whole->columns = ab_parts(ab_parts(p->n, columns), PANEL) * PANEL;
}

/* Add multiples of `k` rows of b to `count` columns of each row of c. */
AB_INLINE void sweep_tile(int m, int k, int count, const real *factors, const real *b, int64_t b_row, real *c,
                          int64_t c_row) {
    vec y[SWEEP_STEP];
    AB_UNROLL for (int at = 0; at < k; at++) y[at] = load_part(b + at * b_row, count, 0);
    for (int i = 0; i < m; i++, c += c_row, factors += SWEEP_STEP) {
        vec sum = splat(0);
        AB_UNROLL for (int at = 0; at < k; at++) sum = AB_ADD_PRODUCTS(splat(factors[at]), y[at], sum);
        store_part(c, load_part(c, count, 0) + sum, count);
    }
}

/* One pass of `k` rows, `apart` rows from each other, over `width` columns. It fetches ahead into the next pass. */
AB_INLINE void sweep_pass(const ab_product *p, int k, const real *a, const real *b, int64_t apart, int64_t width,
                          real *c) {
    real factors[MOST_SWEEP_ROWS * SWEEP_STEP];
    int64_t m = p->m, n = p->n, step = apart * p->b_row, gap = p->b_row - width, j = 0;
    for (int i = 0; i < m; i++)
        for (int at = 0; at < k; at++) factors[i * SWEEP_STEP + at] = a[i * p->a_row + at * apart * p->a_column];
    for (; j + LINE <= width; j += LINE) {
        const real *next = b + j + FETCH_AHEAD + (j + FETCH_AHEAD < width ? 0 : gap);
        AB_UNROLL for (int at = 0; at < k; at++) __builtin_prefetch(next + at * step, 0, 2);
        AB_UNROLL for (int at = 0; at < LINE; at += AB_WIDTH)
            sweep_tile(m, k, AB_WIDTH, factors, b + j + at, step, c + j + at, n);
    }
    for (; j < width; j += AB_WIDTH) sweep_tile(m, k, ab_least(AB_WIDTH, width - j), factors, b + j, step, c + j, n);
}

/* Here `rows` and `row_parts` count the rows of b. The rows of one pass lie far apart, to make long streams. */
static void run_sweep(void *context, int64_t chunk) {
    const plan *whole = context;
    const ab_product *p = &whole->p;
    int64_t part = chunk / whole->column_parts, first = part * whole->rows, end = ab_least(first + whole->rows, p->k);
    int64_t left = chunk % whole->column_parts * SWEEP_COLUMNS, width = ab_least(SWEEP_COLUMNS, p->n - left);
    int64_t apart = (end - first) / SWEEP_STEP;
    const real *a = p->a, *b = (const real *)p->b + left;
    real *c = whole->partial + part * p->m * p->n + left;
    for (int64_t i = 0; i < p->m; i++) __builtin_memset(c + i * p->n, 0, width * sizeof(real));
    for (int64_t at = first; at < first + apart; at++)
        sweep_pass(p, SWEEP_STEP, a + at * p->a_column, b + at * p->b_row, apart, width, c);
    for (int64_t at = first + apart * SWEEP_STEP; at < end; at++)
        sweep_pass(p, 1, a + at * p->a_column, b + at * p->b_row, 0, width, c);
}

static int sweep(plan *whole, int64_t work) {
    const ab_product *p = &whole->p;
    whole->rows = p->m, whole->columns = p->n, whole->row_parts = whole->column_parts = 1;
    block at = find_block(whole, 0);
    whole->rows = ab_parts(ab_parts(p->k, ab_least(8, ab_parts(p->k, 64))), SWEEP_STEP) * SWEEP_STEP;
    whole->row_parts = ab_parts(p->k, whole->rows);
    whole->column_parts = ab_parts(p->n, SWEEP_COLUMNS);
    whole->partial = ab_scratch(AB_SHARED_SCRATCH, whole->row_parts * p->m * p->n * sizeof(real));
    if (!whole->partial) return -1;
    ab_parallel(run_sweep, whole, whole->row_parts * whole->column_parts, work);
    for (int64_t i = 0; i < p->m; i++) {
        for (int64_t j = 0; j < p->n; j += AB_WIDTH) {
            int count = ab_least(AB_WIDTH, p->n - j);
            vec sum = splat(0);
            for (int64_t part = 0; part < whole->row_parts; part++)
                sum += load_part(whole->partial + (part * p->m + i) * p->n + j, count, 0);
            store_part(at.c + i * p->c_row + j, sum, count);
        }
    }
    finish(&at.epilogue, at.c, p->c_row, 0, p->m, p->n);
    return 0;
}

/* Put the product in its simplest form, and give the number of matrices. */
static int64_t simplify(plan *whole) {
    ab_product *p = &whole->p;
    for (; p->batch_rank; p->batch_rank--) { /* Matrices that follow one another and share b are one matrix. */
        const ab_batch_axis *last = &p->batch[p->batch_rank - 1];
        if (last->size == 1) continue;
        if (last->b || (p->m != 1 && last->a != p->m * p->a_row)) break;
        if (p->m == 1) p->a_row = last->a;
        p->m *= last->size;
    }
    if (p->n == 1 && p->m > 1 && p->c_row == 1 && !p->packed) {
        ab_product q = *p;
        p->m = 1, p->n = p->c_row = q.m;
        p->a = q.b, p->a_column = q.b_row;
        p->b = q.a, p->b_row = q.a_column, p->b_column = q.a_row;
        whole->transposed = 1;
    }
    int64_t matrices = 1;
    for (int axis = 0; axis < p->batch_rank; axis++) matrices *= p->batch[axis].size;
    return matrices;
}

int AB_TYPED(ab_matmul)(const ab_product *product) {
    plan whole = {.p = *product};
    const ab_product *p = &whole.p;
    int64_t matrices = simplify(&whole), work = matrices * ab_product_work(p->m, p->n, p->k);
    if (!matrices || !p->m || !p->n) return 0;
    ab_chunk_body *path = run_panel;
    whole.columns = PANEL;
    if (p->m < LEAST_PACKED_ROWS && (p->b_row == 1 || is_large(p))) whole.p.packed = NULL;
    if (!p->packed && p->a_column == 1 && p->b_row == 1 && p->k >= AB_WIDTH &&
        (p->m <= ab_least(MOST_DOT_ROWS, p->k / 8) || p->n < AB_WIDTH)) {
        path = is_one_stream(p->m, p->n, p->k) ? run_stream : run_dots;
        int64_t elements = streams(p) && p->n * p->k >= 1 << 18 ? 65536 : p->m > 4 ? 8192 : 16384;
        if (path == run_stream) elements = 8192; /* A thread's chunks follow one another, so the stream goes on. */
        whole.columns = ab_parts(elements, p->k * LINE) * LINE;
    } else if (!p->packed && p->b_column == 1 && p->m <= MOST_SWEEP_ROWS && p->n >= 2 * PANEL && is_large(p) &&
               matrices == 1) {
        return sweep(&whole, work);
    }
    whole.rows = ab_chunk_rows(p->m, matrices * ab_parts(p->n, whole.columns));
    whole.depth = even_depth(p->k, AB_PANEL_DEPTH);
    int is_far = p->m * p->k > (p->a_column == 1 ? 2 * BLOCK_ELEMENTS : BLOCK_ELEMENTS / 4);
    if (path == run_panel && is_far && p->m >= 48 && (p->n > PANEL || p->a_column != 1)) plan_blocks(&whole, matrices);
    whole.column_parts = ab_parts(p->n, whole.columns);
    whole.row_parts = ab_parts(p->m, whole.rows);
    ab_parallel(path, &whole, matrices * whole.row_parts * whole.column_parts, work);
    return -whole.out_of_memory;
}

static void run_packing(void *context, int64_t panel) {
    const ab_product *p = context;
    int64_t j = panel * PANEL;
    pack_panel((real *)p->c + j * p->k, (const real *)p->b + j * p->b_column, p->k, ab_least(PANEL, p->n - j), p->b_row,
               p->b_column);
}

void *AB_TYPED(ab_pack)(real *to, const real *b, int64_t k, int64_t n, int64_t b_row, int64_t b_column) {
    if (!to) to = aligned_alloc(64, (ab_parts(n, PANEL) * PANEL * k * sizeof(real) / 64 + 1) * 64);
    ab_product p = {.n = n, .k = k, .b = b, .b_row = b_row, .b_column = b_column, .c = to};
    if (to) ab_parallel(run_packing, &p, ab_parts(n, PANEL), n * k / 4);
    return to;
}
