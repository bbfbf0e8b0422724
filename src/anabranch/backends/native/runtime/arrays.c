/* Operations on dense arrays that are not worth generating. One copy per process. */
#include <string.h>

#include "core.h"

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

#define COPY_MATRIX(type)                                                                                            \
    for (i64 first = 0; first < columns; first += 16)                                                                \
        for (i64 row = 0; row < rows; row++)                                                                         \
            for (i64 column = first; column < first + 16 && column < columns; column++)                              \
                ((type *)to)[row * columns + column] = ((const type *)from)[row * row_step + column * column_step]

void *ab_matrix_copy(ab_context *cx, ab_block **slot, const void *from, int itemsize, i64 rows, i64 columns, i64 row_step,
                     i64 column_step) {
    if (*slot) return (*slot)->words;
    void *to = ab_new(cx, slot, rows * columns * itemsize);
    if (to && itemsize == 4) COPY_MATRIX(i32);
    else if (to) COPY_MATRIX(i64);
    return to;
}
