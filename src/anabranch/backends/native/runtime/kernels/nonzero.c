/* The positions at which a mask is true. One copy per process. */
#include "core.h"
#include "wide.h"

#if V_LANES == 16
/* Without a branch on the mask. It may write a vector's worth past the last place. */
static void places_in_row(i64 *places, const b8 *mask, i32 length) {
    for (i32 at = 0; at < length; at += V_LANES) {
        unsigned bits = ab_mask_bits_f32(v_load_b8(mask + at, v_count(length - at)));
        v_i32 found = __builtin_ia32_compresssi512_mask(ab_lane_numbers_f32() + at, ab_lane_numbers_f32(), bits);
        v_store_i64(places, v_i64_i32(found), V_LANES);
        places += __builtin_popcount(bits);
    }
}
#endif

int ab_nonzero(ab_context *cx, const b8 *mask, int rank, const i64 *sizes, ab_word *result) {
    i64 total = 1, count = 0, at = 0;
    for (int axis = 0; axis < rank; axis++) total *= sizes[axis];
    for (; at + V_LANES <= total; at += V_LANES)
        count += __builtin_popcount(ab_mask_bits_f32(v_load_b8(mask + at, V_LANES)));
    if (at < total) count += __builtin_popcount(ab_mask_bits_f32(v_load_b8(mask + at, total - at)));
    i64 *places = result[1].p = ab_new(cx, (ab_block **)&result->p, ab_times(count + V_LANES, rank * sizeof *places));
    if (!places) return 1;
    result[2].i64 = count, result[3].i64 = rank;
    if (!rank) return 0;
#if V_LANES == 16
    if (rank == 1 && total < 1 << 30) return places_in_row(places, mask, total), 0;
#endif
    i64 length = sizes[rank - 1], *next = places + rank - 1;
    for (i64 row = 0; row * length < total; row++, mask += length) {
        i64 *first = next;
        for (at = 0; at < length; at += V_LANES) {
            int n = v_count(length - at);
            for (unsigned bits = ab_mask_bits_f32(v_load_b8(mask + at, n)); bits; bits &= bits - 1, next += rank)
                *next = at + __builtin_ctz(bits);
        }
        for (i64 axis = 1, rest = row; axis < rank && first < next; rest /= sizes[rank - 1 - axis++])
            for (i64 *place = first, position = rest % sizes[rank - 1 - axis]; place < next; place += rank)
                place[-axis] = position;
    }
    return 0;
}
