/* What attention and its gradient share: the weights of a block of queries. */
#ifndef AB_ATTENTION_H
#define AB_ATTENTION_H

#include "kernels.h"
#include "matmul_panel.h"
#include "wide.h"

enum { LANES = AB_LANES_f32, BLOCK = 96 };

static int64_t offset(const int64_t *strides, int64_t batch, int64_t head, int64_t row) {
    return batch * strides[0] + head * strides[1] + row * strides[2];
}

static ab_vec_f32 apply_mask(const ab_attention *a, int64_t at, ab_vec_f32 scores, int count) {
    int64_t step = a->mask.strides[3];
    if (!a->mask_is_bool) {
        const float *from = (const float *)a->mask.data + at;
        return scores + (step == 1 ? ab_load_part_f32(from, count, 0) : ab_load_strided_f32(from, step, count, 0));
    }
    uint32_t bits = 0;
    for (int i = 0; i < count; i++) bits |= (uint32_t)(((const uint8_t *)a->mask.data)[at + i * step] != 0) << i;
    ab_mask_f32 kept = (((ab_mask_f32){0} + (int32_t)bits) >> ab_lane_numbers_f32() & 1) != 0;
    return scores + ab_select_f32(kept, ab_splat_f32(0), ab_splat_f32(-__builtin_inff())); /* A NaN stays one. */
}

/* Scale and mask a vector of scores where it lies. Lanes past `count` become the lowest. */
AB_INLINE ab_vec_f32 prepare(const ab_attention *a, float *row, int64_t at, int count, int64_t mask_at) {
    ab_vec_f32 scores = ab_load_part_f32(row + at, count, 0) * a->scale;
    if (a->mask.data) scores = apply_mask(a, mask_at + at * a->mask.strides[3], scores, count);
    if (count < LANES) scores = ab_select_f32(ab_first_lanes_f32(count), scores, ab_splat_f32(-__builtin_inff()));
    return ab_store_f32(row + at, scores), scores;
}

/* Turn a row of scores into weights, and give the factor that normalises them. The first `seen` count, and the row has
 * room for `keys` in whole vectors. For values of half precision the weights are rounded to that, as in PyTorch. */
static float soften(const ab_attention *restrict a, int element, float *row, int64_t seen, int64_t keys,
                    int64_t mask_at) {
    const ab_vec_f32 lowest = ab_splat_f32(-__builtin_inff());
    ab_vec_f32 peaks = lowest, others = lowest, sums = ab_splat_f32(0);
    int64_t j = 0;
    for (; j + 2 * LANES <= seen; j += 2 * LANES) { /* A NaN is lost here, and comes back in the sum. */
        peaks = ab_larger_f32(prepare(a, row, j, LANES, mask_at), peaks);
        others = ab_larger_f32(prepare(a, row, j + LANES, LANES, mask_at), others);
    }
    for (; j < seen; j += LANES) peaks = ab_larger_f32(prepare(a, row, j, ab_least(LANES, seen - j), mask_at), peaks);
    float peak = ab_fold_max_f32(ab_larger_f32(peaks, others));
    if (a->mask.data && peak == lowest[0]) peak = 0; /* A row that is masked whole gives zeros. */
    for (j = 0; j < seen; j += LANES) {
        /* A weight below 1e-37 becomes 0: many processors are very slow on subnormal numbers. */
        ab_vec_f32 shifted = ab_load_f32(row + j) - peak, powers = ab_larger_f32(ab_splat_f32(-85), shifted);
        powers = element == AB_ELEMENT_F32 ? ab_exp_term_f32(powers) : ab_exp_f32(powers);
        powers = ab_select_f32(shifted < -85, ab_splat_f32(0), powers);
        sums += powers;
        if (element == AB_ELEMENT_BF16) powers = v_bf16_f32(powers).wide;
        if (element == AB_ELEMENT_F16) powers = v_f16_f32(powers).wide;
        ab_store_f32(row + j, powers);
    }
    for (; j < keys; j += LANES) ab_store_f32(row + j, ab_splat_f32(0));
    float total = ab_fold_sum_f32(sums);
    return total == 0 ? 0 : 1 / total;
}

#endif
