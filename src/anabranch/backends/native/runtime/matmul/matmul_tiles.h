/* The inner kernels of the matrix product, for the current float type. Only matmul_paths.h includes this. */

#define PANEL (AB_TILE_VECTORS * AB_WIDTH)
#define LINE (64 / (int)sizeof(AB_REAL))
#define DOT_ROWS 3
#define DOT_COLUMNS (AB_VECTOR_REGISTERS == 32 && AB_WIDTH >= 8 ? 8 : AB_WIDTH >= 4 ? 4 : 2)

typedef AB_REAL real;
typedef AB_VEC vec;
#define load AB_TYPED(ab_load)
#define load_part AB_TYPED(ab_load_part)
#define store AB_TYPED(ab_store)
#define store_part AB_TYPED(ab_store_part)
#define splat AB_TYPED(ab_splat)
#define multiply_add AB_TYPED(ab_fma)
#ifndef AB_ADD_PRODUCTS
#define AB_ADD_PRODUCTS multiply_add
#endif

AB_INLINE vec activate(vec x, int activation) {
    if (activation == AB_GELU) return (real)0.5 * x * (1 + AB_TYPED(ab_erf_term)(x * (real)0.7071067811865476));
    if (activation == AB_TANH) return AB_TYPED(ab_tanh)(x);
    /* (1 + tanh(u)) / 2 is sigmoid(2u). */
    vec u = activation == AB_GELU_TANH ? (real)1.5957691216057308 * (x + (real)0.044715 * x * x * x) : x;
    return (activation == AB_SIGMOID ? splat(1) : x) / AB_TYPED(ab_one_plus_exp)(-u);
}

/* Activations other than ReLU each have a loop of their own, over whole vectors, with its constants in registers. */
static __attribute__((noinline)) void activate_rows(real *c, int64_t c_row, int64_t rows, int64_t columns, int kind) {
#define CASE(kind)                                                                                                   \
    case kind:                                                                                                       \
        for (; rows--; c += c_row)                                                                                   \
            for (int64_t j = 0; j < columns; j += AB_WIDTH) store(c + j, activate(load(c + j), kind));               \
        break;
    switch (kind) { CASE(AB_GELU) CASE(AB_GELU_TANH) CASE(AB_SILU) CASE(AB_TANH) CASE(AB_SIGMOID) }
#undef CASE
}

AB_INLINE int has_work(const ab_epilogue *e) {
    return e->scale || e->row_bias || e->column_bias || e->addend || e->activation;
}

/* Apply the epilogue to some rows of c, from row `first` on. */
static __attribute__((noinline)) void finish(const ab_epilogue *epilogue, real *c, int64_t c_row, int64_t first,
                                             int64_t rows, int64_t columns) {
    const real *scale = epilogue->scale, *row_bias = epilogue->row_bias;
    const real *column_bias = epilogue->column_bias, *addend = epilogue->addend;
    int activation = epilogue->activation;
    if (!has_work(epilogue)) return;
    int64_t whole = columns / AB_WIDTH * AB_WIDTH;
    vec least = splat(activation == AB_RELU ? 0 : -__builtin_inf());
    for (int64_t i = first; i < first + rows; i++) {
        vec factor = splat(scale ? scale[i] : 1), offset = splat(row_bias ? row_bias[i] : 0);
        real *row = c + i * c_row;
        for (int64_t j = 0; j < whole; j += AB_WIDTH) {
            vec x = multiply_add(load(row + j), factor, offset);
            if (column_bias) x += load(column_bias + j);
            if (addend) x += load(addend + i * c_row + j);
            store(row + j, AB_TYPED(ab_larger)(least, x));
        }
        if (whole < columns) {
            int count = columns - whole;
            vec x = multiply_add(load_part(row + whole, count, 0), factor, offset);
            if (column_bias) x += load_part(column_bias + whole, count, 0);
            if (addend) x += load_part(addend + i * c_row + whole, count, 0);
            vec edge = AB_TYPED(ab_larger)(least, x);
            if (activation > AB_RELU) activate_rows((real *)&edge, 0, 1, AB_WIDTH, activation);
            store_part(row + whole, edge, count);
        }
    }
    if (activation > AB_RELU) activate_rows(c + first * c_row, c_row, rows, whole, activation);
}

void AB_TYPED(ab_finish)(const ab_epilogue *epilogue, real *c, int64_t c_row, int64_t rows, int64_t columns) {
    finish(epilogue, c, c_row, 0, rows, columns);
}

/* An epilogue that a tile applies in its registers. A step is 0 where all rows have the same number. */
typedef struct {
    vec column_bias[AB_TILE_VECTORS], least;
    const real *scale, *row_bias;
    int64_t scale_step, bias_step;
} affine;

static __attribute__((noinline)) void store_edge(real *c, int64_t c_row, const vec *sums, int rows, int count) {
    for (int i = 0; i < rows; i++) store_part(c + i * c_row, sums[i], count);
}

/* Sums of multiples of the rows of b, for rows of c from `first` on. Each step fetches `lines` lines from `next`. */
AB_INLINE void tile(int rows, int vectors, const ab_panel *p, const affine *then, int64_t first, const real *next,
                    int lines) {
    const real *a = (const real *)p->a + first * p->a_row, *b = p->b;
    real *c = (real *)p->c + first * p->c_row;
    int64_t a_row = p->a_row, a_column = p->a_column, b_row = p->b_row, c_row = p->c_row, next_row = p->next_row;
    int last = p->width - (vectors - 1) * AB_WIDTH;
    if (PANEL <= LINE) next_row *= lines, lines = 1; /* Fetching one line again and again costs less than a branch. */
    vec sums[AB_TILE_ROWS][AB_TILE_VECTORS], y[AB_TILE_VECTORS];
    AB_UNROLL for (int i = 0; i < rows; i++) AB_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
    int64_t left = p->k;
    if (rows == AB_TILE_ROWS && vectors == 4 && a_column == 1 && (!lines || p->next_column)) {
        /* Most of a large product runs here, where four steps share their counting and fetching. With only 16
         * registers, GCC runs out of them in this loop and loads b again for each row. */
        int64_t at = 0;
        for (next = lines ? next : a; at + 4 <= left; at += 4) {
            __builtin_prefetch(next + at, 0, 2);
            AB_UNROLL for (int step = 0; step < 4; step++, b += b_row) {
                AB_UNROLL for (int j = 0; j < vectors; j++) y[j] = load(b + j * AB_WIDTH);
                AB_UNROLL for (int i = 0; i < rows; i++) {
                    vec x = splat(a[i * a_row + at + step]);
                    AB_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = AB_ADD_PRODUCTS(x, y[j], sums[i][j]);
                }
            }
        }
        a += at, left -= at;
    }
#if AB_VECTOR_BYTES == 32
#pragma GCC unroll 2
#endif
    for (; left > 0; left--, a += a_column, b += b_row, next += next_row) {
        for (int line = 0; line < lines; line++) __builtin_prefetch(next + line * LINE, 0, 2);
        AB_UNROLL for (int j = 0; j < vectors; j++) y[j] = load(b + j * AB_WIDTH);
        AB_UNROLL for (int i = 0; i < rows; i++) {
            vec x = splat(a[i * a_row]);
            AB_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = AB_ADD_PRODUCTS(x, y[j], sums[i][j]);
        }
    }
    if (p->accumulate) {
        AB_UNROLL for (int i = 0; i < rows; i++) AB_UNROLL for (int j = 0; j < vectors; j++)
            sums[i][j] += load_part(c + i * c_row + j * AB_WIDTH, j + 1 < vectors ? AB_WIDTH : last, 0);
    }
    if (then) {
        AB_UNROLL for (int i = 0; i < rows; i++) {
            vec factor = splat(then->scale[(first + i) * then->scale_step]);
            vec offset = splat(then->row_bias[(first + i) * then->bias_step]);
            AB_UNROLL for (int j = 0; j < vectors; j++) {
                vec x = multiply_add(sums[i][j], factor, offset) + then->column_bias[j];
                sums[i][j] = AB_TYPED(ab_larger)(then->least, x);
            }
        }
    }
    AB_UNROLL for (int i = 0; i < rows; i++) AB_UNROLL for (int j = 0; j + 1 < vectors; j++)
        store(c + i * c_row + j * AB_WIDTH, sums[i][j]);
    c += (vectors - 1) * AB_WIDTH;
    if (last == AB_WIDTH) {
        AB_UNROLL for (int i = 0; i < rows; i++) store(c + i * c_row, sums[i][vectors - 1]);
    } else {
        vec edge[AB_TILE_ROWS];
        AB_UNROLL for (int i = 0; i < rows; i++) edge[i] = sums[i][vectors - 1];
        store_edge(c, c_row, edge, rows, last);
    }
}

typedef void tile_function(const ab_panel *p, const affine *then, int64_t first, const real *next, int lines);
#define TILE(rows, vectors)                                                                                          \
    static void tile_##rows##_##vectors(const ab_panel *p, const affine *then, int64_t first, const real *next,      \
                                        int lines) {                                                                 \
        tile(rows, vectors, p, then, first, next, lines);                                                            \
    }
/* By the number of rows. A whole panel has every height; one at the edge has few, to be compiled sooner. */
#define TILES(n) TILE(1, n) TILE(2, n) TILE(6, n)
#define EDGE(n) {0, tile_1_##n, tile_2_##n, 0, 0, 0, tile_6_##n}
#define WHOLE(n) {0, tile_1_##n, tile_2_##n, tile_3_##n, tile_4_##n, tile_5_##n, tile_6_##n}
#if AB_VECTOR_REGISTERS == 32
TILES(1) TILES(2) TILES(3) TILES(4) TILE(3, 4) TILE(4, 4) TILE(5, 4)
static tile_function *const tiles[][AB_TILE_ROWS + 1] = {EDGE(1), EDGE(2), EDGE(3), WHOLE(4)};
#else
TILES(1) TILES(2) TILE(3, 2) TILE(4, 2) TILE(5, 2)
static tile_function *const tiles[][AB_TILE_ROWS + 1] = {EDGE(1), WHOLE(2)};
#endif

__attribute__((noinline)) void AB_TYPED(ab_multiply_panel)(const ab_panel *p) {
    tile_function *const *by_rows = tiles[(p->width - 1) / AB_WIDTH];
    static const real zero = 0, one = 1;
    const ab_epilogue *after = p->epilogue && has_work(p->epilogue) ? p->epilogue : NULL;
    const real *addend = after ? after->addend : NULL;
    int is_fused = after && !addend && (after->activation <= AB_RELU || p->width % AB_WIDTH == 0);
    affine then;
    if (is_fused) {
        then.least = splat(after->activation == AB_RELU ? 0 : -__builtin_inf());
        then.scale = after->scale ? after->scale : &one, then.scale_step = !!after->scale;
        then.row_bias = after->row_bias ? after->row_bias : &zero, then.bias_step = !!after->row_bias;
        for (int j = 0; j < p->width; j += AB_WIDTH) {
            const real *bias = after->column_bias;
            then.column_bias[j / AB_WIDTH] = bias ? load_part(bias + j, ab_least(AB_WIDTH, p->width - j), 0) : splat(0);
        }
    }
    /* The first tiles share the fetching, so that memory is read while they compute. */
    int unfetched = p->next ? ab_parts(PANEL, LINE) : 0, each = p->m >= 18 ? 1 : p->m >= 7 ? 2 : unfetched;
    for (int64_t i = 0, activated = 0, rows; i < p->m; i += rows) {
        int lines = ab_least(each, unfetched);
        int64_t left = p->m - i; /* The last two tiles share their rows, since a low one has too few sums under way. */
        rows = by_rows[3] && left > AB_TILE_ROWS && left < 2 * AB_TILE_ROWS ? left / 2 : ab_least(left, AB_TILE_ROWS);
        if (!by_rows[rows]) rows = 2;
        for (int64_t row = i; row < i + rows && p->m > AB_TILE_ROWS && p->k >= 32; row++) {
            for (int j = 0; j < p->width; j += LINE) {
                __builtin_prefetch((real *)p->c + row * p->c_row + j, 1);
                if (addend) __builtin_prefetch(addend + row * p->c_row + j);
            }
        }
        unfetched -= lines;
        const real *next = p->next ? p->next : p->b;
        if (p->next && p->next_column) next += i / AB_TILE_ROWS * p->next_column, lines = i < AB_TILE_ROWS * PANEL;
        else next += unfetched * LINE;
        by_rows[rows](p, is_fused ? &then : NULL, i, next, lines);
        if (after && !is_fused) finish(after, p->c, p->c_row, i, rows, p->width);
        /* A run of several tiles hides the latency of an activation, and is still in the first cache. */
        int64_t waiting = i + rows - activated;
        if (is_fused && after->activation > AB_RELU && (waiting >= 8 * AB_TILE_ROWS || i + rows == p->m)) {
            activate_rows((real *)p->c + activated * p->c_row, p->c_row, waiting, p->width, after->activation);
            activated += waiting;
        }
    }
}

/* Dot products of dense rows of a with dense columns of b. Meanwhile `lines` columns are fetched from `next`. */
AB_INLINE void dot_tile(int rows, int columns, int64_t k, const real *a, int64_t a_row, const real *b, int64_t b_column,
                        real *c, int64_t c_row, const real *next, int lines) {
    vec sums[DOT_ROWS][DOT_COLUMNS], x[DOT_ROWS];
    const real *column[DOT_COLUMNS];
    AB_UNROLL for (int j = 0; j < DOT_COLUMNS; j++) column[j] = j < columns ? b + j * b_column : b;
    int64_t whole = k / AB_WIDTH * AB_WIDTH;
    AB_UNROLL for (int i = 0; i < rows; i++) AB_UNROLL for (int j = 0; j < DOT_COLUMNS; j++) sums[i][j] = splat(0);
    for (int64_t at = 0; at < whole; at += AB_WIDTH) {
        for (int line = 0; line < lines; line++) __builtin_prefetch(next + line * b_column + at, 0, 2);
        AB_UNROLL for (int i = 0; i < rows; i++) x[i] = load(a + i * a_row + at);
        AB_UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
            vec y = load(column[j] + at);
            if (rows > 1) y = AB_TYPED(ab_in_register)(y);
            AB_UNROLL for (int i = 0; i < rows; i++) sums[i][j] = AB_ADD_PRODUCTS(x[i], y, sums[i][j]);
        }
    }
    if (whole < k) {
        AB_UNROLL for (int i = 0; i < rows; i++) x[i] = load_part(a + i * a_row + whole, k - whole, 0);
        AB_UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
            vec y = load_part(column[j] + whole, k - whole, 0);
            AB_UNROLL for (int i = 0; i < rows; i++) sums[i][j] = AB_ADD_PRODUCTS(x[i], y, sums[i][j]);
        }
    }
    AB_UNROLL for (int i = 0; i < rows; i++)
        store_part(c + i * c_row, AB_TYPED(ab_sum_each)(sums[i], DOT_COLUMNS), columns);
}

enum { STREAM_ROWS = 3, STREAM_AHEAD = 4096 / sizeof(real) };

/* The same products, with the columns read one after another and fetched a page ahead. */
AB_INLINE void stream_tile(int rows, int columns, int64_t k, const real *a, int64_t a_row, const real *b,
                           int64_t b_column, real *c, int64_t c_row) {
    vec totals[STREAM_ROWS][DOT_COLUMNS];
    for (int j = 0; j < DOT_COLUMNS; j++, b += b_column) {
        vec sums[STREAM_ROWS][2] = {0};
        int64_t at = j < columns ? 0 : k;
        for (; at + 2 * AB_WIDTH <= k; at += 2 * AB_WIDTH) {
            AB_UNROLL for (int half = 0; half < 2; half++) {
                int64_t place = at + half * AB_WIDTH;
                __builtin_prefetch(b + place + STREAM_AHEAD);
                vec y = AB_TYPED(ab_in_register)(load(b + place));
                AB_UNROLL for (int i = 0; i < rows; i++)
                    sums[i][half] = AB_ADD_PRODUCTS(load(a + i * a_row + place), y, sums[i][half]);
            }
        }
        for (; at < k; at += AB_WIDTH) {
            int count = ab_least(AB_WIDTH, k - at);
            __builtin_prefetch(b + at + STREAM_AHEAD);
            vec y = load_part(b + at, count, 0);
            AB_UNROLL for (int i = 0; i < rows; i++)
                sums[i][0] = AB_ADD_PRODUCTS(load_part(a + i * a_row + at, count, 0), y, sums[i][0]);
        }
        AB_UNROLL for (int i = 0; i < rows; i++) totals[i][j] = sums[i][0] + sums[i][1];
    }
    AB_UNROLL for (int i = 0; i < rows; i++)
        store_part(c + i * c_row, AB_TYPED(ab_sum_each)(totals[i], DOT_COLUMNS), columns);
}

/* Columns b[k, width] as dense rows `pitch` apart, with zeros up to a whole number of vectors. */
static __attribute__((noinline)) void pack_rows(real *to, int64_t pitch, const real *b, int64_t k, int width,
                                                int64_t b_row, int64_t b_column) {
    if (b_column == 1 && width == PANEL) {
        for (int64_t at = 0; at < k; at++, to += pitch, b += b_row)
            AB_UNROLL for (int j = 0; j < PANEL; j += AB_WIDTH) store(to + j, load(b + j));
        return;
    }
    if (b_column == 1) {
        for (int64_t at = 0; at < k; at++)
            for (int j = 0; j < width; j += AB_WIDTH)
                store(to + at * pitch + j, load_part(b + at * b_row + j, ab_least(AB_WIDTH, width - j), 0));
        return;
    }
    for (int j = 0; j < width; j += AB_WIDTH) {
        int64_t at = 0;
        for (int columns = ab_least(AB_WIDTH, width - j); b_row == 1 && at < k; at += AB_WIDTH) {
            int rows = ab_least(AB_WIDTH, k - at);
            const real *from = b + j * b_column + at;
            vec square[AB_WIDTH];
            if (AB_VECTOR_BYTES == 32 && rows == AB_WIDTH && columns == AB_WIDTH) { /* One test for all loads. */
                AB_UNROLL for (int i = 0; i < AB_WIDTH; i++) square[i] = load(from + i * b_column);
            } else {
                AB_UNROLL for (int i = 0; i < AB_WIDTH; i++, from += b_column)
                    square[i] = load_part(from, i < columns ? rows : 0, 0);
            }
            AB_TYPED(ab_transpose)(square);
            AB_UNROLL for (int i = 0; i < AB_WIDTH; i++) if (i < rows) store(to + (at + i) * pitch + j, square[i]);
        }
        for (; at < k; at++) {
            store(to + at * pitch + j, splat(0));
            for (int i = j; i < ab_least(j + AB_WIDTH, width); i++) to[at * pitch + i] = b[at * b_row + i * b_column];
        }
    }
}

AB_INLINE void pack_panel(real *to, const real *b, int64_t k, int width, int64_t b_row, int64_t b_column) {
    pack_rows(to, PANEL, b, k, width, b_row, b_column);
}
