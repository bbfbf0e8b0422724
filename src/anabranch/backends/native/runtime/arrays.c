/* Operations on dense arrays that are not worth generating. One copy per process. */
#include <string.h>

#include "core.h"
#include "vector.h"

int ab_nonzero(ab_context *cx, const b8 *mask, int rank, const i64 *sizes, ab_word *result) {
    i64 total = 1, count = 0, at = 0;
    for (int axis = 0; axis < rank; axis++) total *= sizes[axis];
    for (uint64_t eight; at + 8 <= total; at += 8) {
        memcpy(&eight, mask + at, 8);
        count += (eight & 0x0101010101010101) * 0x0101010101010101 >> 56;
    }
    for (; at < total; at++) count += mask[at] & 1;
    i64 *places = result[1].p = ab_new(cx, (ab_block **)&result->p, ab_times(count, rank * sizeof *places));
    if (!places) return 1;
    result[2].i64 = count, result[3].i64 = rank;
    if (!rank) return 0;
    /* No branch depends on the mask: a place is overwritten until it is a true one. */
    for (i64 found = 0, flat = 0; found < count; flat++) places[found * rank] = flat, found += mask[flat] & 1;
    for (i64 *place = places; rank > 1 && place < places + count * rank; place += rank)
        for (int axis = rank - 1; axis; axis--) place[axis] = *place % sizes[axis], *place /= sizes[axis];
    return 0;
}

/* Squares are turned in registers where the columns are dense. */
#define COPY_MATRIX(T)                                                                                               \
    static void copy_matrix_##T(T *to, const T *from, i64 rows, i64 columns, i64 row_step, i64 column_step) {        \
        enum { SIDE = AB_LANES_##T };                                                                                \
        for (i64 column = 0; column < columns; column += SIDE)                                                       \
            for (i64 row = 0; row < rows; row += SIDE) {                                                             \
                int high = rows - row < SIDE ? rows - row : SIDE, wide = columns - column < SIDE ? columns - column : SIDE; \
                const T *corner = from + row * row_step + column * column_step;                                      \
                if (row_step == 1 && high == SIDE && wide == SIDE) {                                                 \
                    ab_vec_##T square[SIDE];                                                                         \
                    AB_UNROLL for (int j = 0; j < SIDE; j++) square[j] = ab_load_##T(corner + j * column_step);      \
                    ab_transpose_##T(square);                                                                        \
                    AB_UNROLL for (int i = 0; i < SIDE; i++) ab_store_##T(to + (row + i) * columns + column, square[i]); \
                    continue;                                                                                        \
                }                                                                                                    \
                for (int i = 0; i < high; i++)                                                                       \
                    for (int j = 0; j < wide; j++) to[(row + i) * columns + column + j] = corner[i * row_step + j * column_step]; \
            }                                                                                                        \
    }
COPY_MATRIX(f32)
COPY_MATRIX(f64)

void *ab_matrix_copy(ab_context *cx, ab_block **slot, const void *from, int itemsize, i64 rows, i64 columns, i64 row_step,
                     i64 column_step) {
    void *to = ab_new(cx, slot, rows * columns * itemsize);
    if (to && itemsize == 4) copy_matrix_f32(to, from, rows, columns, row_step, column_step);
    else if (to) copy_matrix_f64(to, from, rows, columns, row_step, column_step);
    return to;
}
