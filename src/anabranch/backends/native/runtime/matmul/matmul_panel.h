/* What convolution shares with the matrix product: one panel of columns, times any number of rows. */
#ifndef AB_MATMUL_PANEL_H
#define AB_MATMUL_PANEL_H

#include "matmul.h"
#include "thread_pool.h"

/* A tile of sums fills three quarters of the registers. A panel is as wide as a tile, and stays in the second cache. */
enum { AB_TILE_ROWS = 6, AB_TILE_VECTORS = AB_VECTOR_REGISTERS / 8, AB_PANEL_DEPTH = 768 };
/* The terms of a partial sum in a convolution. Longer sums round worse than eager does. */
enum { AB_SUM_DEPTH = 144 };

/* c = activation(c * scale[row] + bias + addend). The addend has the strides of c. Each pointer may be NULL. */
typedef struct {
    const void *scale, *row_bias, *column_bias, *addend;
    int activation;
} ab_epilogue;

typedef struct {
    int64_t m, k;
    int width; /* The rows of b may be read up to a whole number of vectors. */
    const void *a;
    int64_t a_row, a_column;
    const void *b;
    int64_t b_row;
    void *c;
    int64_t c_row;
    int accumulate; /* Add to c. */
    const ab_epilogue *epilogue; /* Or NULL. */
    const void *next; /* Or NULL: k rows of a panel's width to fetch meanwhile. */
    int64_t next_row;
    int64_t next_column; /* If not 0, those lie by columns this far apart, and each tile fetches one. */
} ab_panel;

void ab_multiply_panel_f32(const ab_panel *panel);
void ab_multiply_panel_f64(const ab_panel *panel);

/* Apply an epilogue to c[rows, columns]. */
void ab_finish_f32(const ab_epilogue *epilogue, float *c, int64_t c_row, int64_t rows, int64_t columns);

AB_INLINE int64_t ab_parts(int64_t total, int64_t part) { return (total + part - 1) / part; }
AB_INLINE int64_t ab_least(int64_t a, int64_t b) { return a < b ? a : b; }

/* The time of a product, as `ab_parallel` counts it. With few rows, reading b is what costs. */
AB_INLINE int64_t ab_product_work(int64_t m, int64_t n, int64_t k) { return (m + 3) * n * (k + 8) / 48; }

/* How many rows a chunk takes. Rows are split only when there are too few panels, since each part packs its own. */
AB_INLINE int64_t ab_chunk_rows(int64_t m, int64_t panels) {
    int64_t threads = ab_threads(), parts = ab_parts(m, 1536);
    if (parts * panels < 8 * threads && m >= 48) parts = ab_least(threads, m / 24);
    return ab_parts(ab_parts(m, parts), AB_TILE_ROWS) * AB_TILE_ROWS;
}

#endif
