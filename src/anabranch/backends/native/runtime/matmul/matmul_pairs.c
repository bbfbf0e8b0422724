/* Products of bfloat16 by the processor's own instruction, which multiplies two pairs and adds both to a float32.
 *
 * Two neighbours along k take the place of one float, so the paths of the float32 product serve as they are, with half
 * the depth. As in PyTorch on such a processor, operands below 2^-126 count as zero.
 */
#include "matmul_panel.h"

#if !defined(__AVX512BF16__) || AB_VECTOR_BYTES != 64
int ab_matmul_pairs(const ab_product *product) { return (void)product, AB_DECLINED; }
#else
#include <string.h>

#include "wide.h"

typedef uint32_t v_pairs __attribute__((vector_size(64)));
typedef uint16_t v_singles __attribute__((vector_size(32)));

AB_INLINE v_f32 add_pair_products(v_f32 x, v_f32 y, v_f32 sums) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(y));
    return sums;
}

#define AB_SUFFIX f32
#define AB_ADD_PRODUCTS add_pair_products
#define ab_matmul_f32 ab_matmul_of_pairs
#define ab_multiply_panel_f32 ab_multiply_panel_of_pairs
#define ab_finish_f32 ab_finish_of_pairs
#define ab_pack_f32 ab_pack_of_pairs
#include "matmul_paths.h"

/* With fewer rows, only a b from memory gains; or a copy of b costs more than it saves. */
enum { LEAST_ROWS = 4, LEAST_ROWS_FOR_A_COPY = 24 };
enum { LEAST_DEPTH = 32, LINES_IN_A_CHUNK = 32, MOST_BATCH_AXES = 8 };

/* An operand on its way into pairs. Its dense lines run along k, or else across it, and two of them then make one. */
typedef struct {
    const ab_product *product;
    int is_b, is_along;
    int64_t lines, length, stride; /* Of the lines of one matrix, as they are given. */
    int64_t new_lines, pitch, matrices;
    float *to;
    _Atomic int is_inexact;
} pairing;

/* Some elements of a line, each in the upper half of a lane. Those past its end, or past the last line, are zeros. */
AB_INLINE v_pairs upper_halves(const pairing *p, int64_t start, int64_t line, int64_t at) {
    int count = line < p->lines && at < p->length ? v_count(p->length - at) : 0;
    int64_t place = start + (count ? line * p->stride + at : 0);
    if (!p->is_b) return (v_pairs)load_part((const float *)p->product->a + place, count, 0);
    return count ? (v_pairs)v_load_bf16((const bf16 *)p->product->b + place, count).wide : (v_pairs){0};
}

static void pair_lines(void *context, int64_t chunk) {
    pairing *p = context;
    int64_t parts = ab_parts(p->new_lines, LINES_IN_A_CHUNK), first = chunk % parts * LINES_IN_A_CHUNK, start = 0;
    for (int64_t axis = p->product->batch_rank - 1, matrix = chunk / parts; axis >= 0; axis--) {
        const ab_batch_axis *along = &p->product->batch[axis];
        int64_t step = p->is_b ? along->b : along->a;
        if (step) start += matrix % along->size * step, matrix /= along->size;
    }
    v_pairs seen = {0};
    for (int64_t line = first; line < ab_least(first + LINES_IN_A_CHUNK, p->new_lines) && !p->is_inexact; line++) {
        float *to = p->to + (chunk / parts * p->new_lines + line) * p->pitch;
        for (int64_t at = 0; p->is_along && at < 2 * p->pitch; at += V_LANES) {
            v_pairs x = upper_halves(p, start, line, at);
            v_singles narrow = __builtin_convertvector(x >> 16, v_singles);
            memcpy(to + at / 2, &narrow, sizeof narrow), seen |= x;
        }
        for (int64_t at = 0; !p->is_along && at < p->pitch; at += V_LANES) {
            v_pairs x = upper_halves(p, start, 2 * line, at), y = upper_halves(p, start, 2 * line + 1, at);
            store(to + at, (vec)(x >> 16 | y)), seen |= x | y;
        }
    }
    for (int lane = 0; lane < V_LANES; lane++)
        if (seen[lane] & 0xFFFF) p->is_inexact = 1;
}

/* `along` and `across` are the operand's strides, and become those of its copy, as do the steps of the batch. */
static pairing plan_pairing(const ab_product *p, int is_b, int64_t *along, int64_t *across, ab_batch_axis *batch) {
    int64_t other = is_b ? p->n : p->m;
    pairing made = {p, is_b, *along == 1, .matrices = 1};
    if (made.is_along) made.lines = made.new_lines = other, made.length = p->k, made.stride = *across;
    else made.lines = p->k, made.new_lines = ab_parts(p->k, 2), made.length = other, made.stride = *along;
    made.pitch = (ab_parts(made.length, made.is_along ? 2 * LINE : LINE) | 1) * LINE; /* Odd, to use all of a cache. */
    *(made.is_along ? across : along) = made.pitch;
    for (int axis = p->batch_rank - 1; axis >= 0; axis--) {
        int64_t *step = is_b ? &batch[axis].b : &batch[axis].a;
        if (*step) *step = made.matrices * made.new_lines * made.pitch, made.matrices *= batch[axis].size;
    }
    return made;
}

static int64_t size_of(const pairing *p) { return p->matrices * p->new_lines * p->pitch; }

static void pair(pairing *p, float *to) {
    p->to = to;
    ab_parallel(pair_lines, p, p->matrices * ab_parts(p->new_lines, LINES_IN_A_CHUNK), size_of(p) / 4);
}

static int lies_in_pairs(const ab_product *p) {
    int64_t odd = p->k | p->b_column | (uintptr_t)p->b / sizeof(bf16);
    for (int axis = 0; axis < p->batch_rank; axis++) odd |= p->batch[axis].b;
    return p->b_row == 1 && p->b_column >= p->k && !(odd & 1);
}

int ab_matmul_pairs(const ab_product *p) {
    int copies_b = !lies_in_pairs(p);
    int has_rows = p->m >= (copies_b ? LEAST_ROWS_FOR_A_COPY : LEAST_ROWS);
    if (!(has_rows || (!copies_b && is_one_stream(p->m, p->n, p->k / 2))) || p->k < LEAST_DEPTH) return AB_DECLINED;
    int are_dense = (p->a_column == 1 || p->a_row == 1) && (p->b_row == 1 || p->b_column == 1);
    if (!are_dense || p->batch_rank > MOST_BATCH_AXES) return AB_DECLINED;
    ab_product q = *p;
    ab_batch_axis batch[MOST_BATCH_AXES];
    for (int axis = 0; axis < p->batch_rank; axis++) batch[axis] = p->batch[axis], batch[axis].b /= copies_b ? 1 : 2;
    pairing a = plan_pairing(p, 0, &q.a_column, &q.a_row, batch), b = {0};
    if (copies_b) b = plan_pairing(p, 1, &q.b_row, &q.b_column, batch);
    else q.b_column /= 2;
    /* The product leaves this slot alone: only a sweep takes it, which is for fewer rows than a copy of b. */
    float *room = ab_scratch(AB_SHARED_SCRATCH, (size_of(&a) + size_of(&b)) * sizeof *room);
    if (!room) return -1;
    pair(&a, room);
    if (a.is_inexact) return AB_DECLINED;
    if (copies_b) pair(&b, room + size_of(&a)), q.b = b.to;
    q.a = room, q.k = ab_parts(p->k, 2), q.batch = batch;
    return ab_matmul_of_pairs(&q);
}
#endif
