/* The operations `load`, `snapshot` and `overwrite` of ir/ops/inputs.py, which need no Python.
 * One copy per process.
 */
#include "inputs.h"

#include <stdlib.h>
#include <string.h>

enum { SET, ADD, MUL, MAXIMUM, MINIMUM };

/* A tensor in a row. */
typedef struct {
    char *data;
    const ab_word *sizes;
    int rank;
    i64 count, bytes;
} tensor;

static tensor tensor_at(const char *type, const ab_word *row) {
    int rank = type[1] - '0';
    tensor x = {rank ? row[1].p : (char *)row, row + 2, rank, 1, 0};
    for (int axis = 0; axis < rank; axis++) x.count *= x.sizes[axis].i64;
    x.bytes = x.count * ab_itemsize(*type);
    return x;
}

static int outside(ab_context *cx) { return ab_raise(cx, AB_RUNTIME_ERROR, "a place lies outside its input"); }

static int load(ab_context *cx, const ab_span *input, const ab_word *sizes, const char *type, ab_word *result) {
    int rank = type[1] - '0';
    for (int axis = 0; axis < rank; axis++) result[2 + axis] = sizes[axis];
    if (tensor_at(type, result).bytes != input->bytes) return outside(cx);
    if (rank) result[1].p = input->bytes ? input->data : (char *)input;
    else memcpy(result, input->data, input->bytes);
    return 0;
}

/* A tensor with a block is the run's own. One without is in an input, a constant or the stack. */
static int snapshot(ab_context *cx, const char *type, const ab_word *row, ab_word *result) {
    memcpy(result, row, ab_type_words(type) * sizeof *row);
    if (!ab_type_owns(type) || ab_retain(row->p) || !row[1].p) return 0;
    return !(result[1].p = ab_writable(cx, (ab_block **)&result->p, row[1].p, tensor_at(type, row).bytes));
}

/* Integers wrap around. NaN wins a maximum and a minimum. */
#define COMBINE(T, WIDE)                                                                        \
    for (T *a = (T *)to, *b = (T *)from, *end = b + count; b < end; a += step, b++)             \
        *a = how == SET   ? *b                                                                  \
             : how == ADD ? (T)((WIDE)*a + (WIDE)*b)                                            \
             : how == MUL ? (T)((WIDE)*a * (WIDE)*b)                                            \
             : *b != *b || (how == MAXIMUM ? *b > *a : *b < *a) ? *b                            \
                                                                : *a;                           \
    break

#define COMBINE_IN_FLOAT32(T)                                                                   \
    for (T *a = (T *)to, *b = (T *)from, *end = b + count; b < end; a += step, b++) {           \
        f32 x = s_f32_##T(*a), y = s_f32_##T(*b);                                               \
        combine('f', how, (char *)&x, 1, (const char *)&y, 1);                                  \
        *a = how == SET ? *b : s_##T##_f32(x);                                                  \
    }                                                                                           \
    break

static void combine(char dtype, int how, char *to, i64 step, const char *from, i64 count) {
    switch (dtype) {
    case 'h': COMBINE_IN_FLOAT32(f16);
    case 'b': COMBINE_IN_FLOAT32(bf16);
    case 'f': COMBINE(f32, f32);
    case 'd': COMBINE(f64, f64);
    case 'l': COMBINE(i64, uint64_t);
    case 'i': COMBINE(i32, uint64_t);
    case 's': COMBINE(i16, uint64_t);
    case 'c': COMBINE(i8, uint64_t);
    default: COMBINE(u8, uint64_t);
    }
}

/* The axes of a place that have strides. Those that continue each other are merged. */
typedef struct {
    char dtype;
    int how, rank;
    i64 item, sizes[AB_MAX_RANK], strides[AB_MAX_RANK];
} window;

/* Gives the first element that it has not read. */
static const char *fill(const window *w, int axis, char *to, const char *from) {
    i64 size = w->sizes[axis], stride = w->strides[axis];
    if (axis + 1 < w->rank) {
        for (i64 at = 0; at < size; at++) from = fill(w, axis + 1, to + at * stride * w->item, from);
        return from;
    }
    if (w->how == SET && stride == 1) memcpy(to, from, size * w->item);
    else combine(w->dtype, w->how, to, stride, from, size);
    return from + size * w->item;
}

/* A copy in `slot` of what the writes to the input could change while it is read. Null on failure. */
static char *apart_from(ab_context *cx, const ab_span *input, const tensor *x, ab_block **slot) {
    int overlaps = (uintptr_t)x->data - (uintptr_t)input->data < (uint64_t)input->bytes;
    return overlaps ? ab_writable(cx, slot, x->data, x->bytes) : x->data;
}

static int overwrite(ab_context *cx, ab_span *input, int how, const char *type, const ab_word *row) {
    tensor value = tensor_at(type, row);
    window w = {.dtype = *type, .how = how, .item = ab_itemsize(*type)};
    row += ab_type_words(type), type = ab_next_type(type);
    input->is_changed = 1;
    if (!value.count) return 0;
    if (!*type) return value.bytes != input->bytes ? outside(cx) : (memmove(input->data, value.data, value.bytes), 0);

    tensor starts = tensor_at(*type == 'I' ? "l0" : type, row);
    const ab_word *strides = row + ab_type_words(type);
    i64 lowest = 0, highest = 0;
    for (int axis = starts.rank; axis < value.rank; axis++) {
        i64 size = value.sizes[axis].i64, stride = strides[axis - starts.rank].i64;
        if (size == 1) continue;
        *(stride < 0 ? &lowest : &highest) += (size - 1) * stride;
        if (w.rank && w.strides[w.rank - 1] == size * stride) size *= w.sizes[--w.rank];
        w.sizes[w.rank] = size, w.strides[w.rank++] = stride;
    }
    if (!w.rank) w.sizes[0] = w.strides[0] = w.rank = 1;

    ab_block *copies[2] = {NULL, NULL};
    const char *from = apart_from(cx, input, &value, copies);
    const i64 *start = (i64 *)apart_from(cx, input, &starts, copies + 1);
    int failed = !from || !start;
    for (i64 at = 0, length = input->bytes / w.item; !failed && at < starts.count; at++) {
        if (start[at] + lowest < 0 || start[at] + highest >= length) failed = outside(cx);
        else from = fill(&w, 0, input->data + start[at] * w.item, from);
    }
    ab_release_all(cx, copies, 2);
    return failed;
}

int ab_access(ab_context *cx, const ab_site *site, const ab_inputs *inputs, const char *types, const ab_word *row,
              const char *gives, ab_word *results) {
    if (site->op == AB_SNAPSHOT) return snapshot(cx, types, row, results);
    i64 number = inputs->firsts[site->first] + row->i64;
    if (row->i64 < 0 || number >= inputs->written) return outside(cx);
    if (site->op == AB_LOAD) return load(cx, inputs->spans + number, row + 1, gives, results);
    return overwrite(cx, inputs->spans + number, site->combine, types + 1, row + 1);
}

static int by_address(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)((const ab_span *)a)->data, second = (uintptr_t)((const ab_span *)b)->data;
    return (first > second) - (first < second);
}

int ab_inputs_overlap(const ab_inputs *inputs) {
    ab_span *sorted = malloc(inputs->count * sizeof *sorted + 1);
    if (!sorted) return 1;
    for (i64 at = 0; at < inputs->count; at++) sorted[at] = inputs->spans[at], sorted[at].is_changed = at < inputs->written;
    qsort(sorted, inputs->count, sizeof *sorted, by_address);
    uintptr_t ends[2] = {0, 0}; /* Of those that are only read, and of those that are written. */
    int found = 0;
    for (const ab_span *span = sorted; span < sorted + inputs->count && !found; span++) {
        uintptr_t low = (uintptr_t)span->data, *end = ends + span->is_changed;
        found = span->bytes && (low < ends[1] || (span->is_changed && low < ends[0]));
        if (span->bytes && low + span->bytes > *end) *end = low + span->bytes;
    }
    return free(sorted), found;
}
