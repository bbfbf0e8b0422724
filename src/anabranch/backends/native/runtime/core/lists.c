/* Lists, as core.h describes them. One copy per process. */
#include <string.h>

#include "core.h"
#include "thread_pool.h"

enum { BYTES_PER_NANOSECOND = 16 }; /* Of a copy. */

int ab_list_new(ab_context *cx, ab_block **slot, int width, int owning, i64 room) {
    if (!ab_new(cx, slot, ab_times(room, width * sizeof(ab_word)))) return 1;
    (*slot)->length = 0, (*slot)->width = width, (*slot)->owning = owning;
    return 0;
}

/* Make the slot the only owner of its list, with room for more items. */
static int make_room(ab_context *cx, ab_block **slot, i64 more) {
    ab_block *old = *slot;
    i64 item = old->width * sizeof(ab_word), length = old->length;
    int alone = ab_alone(old);
    if (alone && (length + more) * item <= old->capacity) return 0;
    if (ab_list_new(cx, slot, old->width, old->owning, more ? 2 * length + more : length)) return 1;
    memcpy((*slot)->words, old->words, length * item);
    (*slot)->length = length;
    if (alone) old->length = 0;
    else if (old->owning)
        for (i64 i = 0; i < length; i++) ab_retain(old->words[i * old->width].p);
    ab_release(cx->heap, old);
    return 0;
}

ab_word *ab_list_insert(ab_context *cx, ab_block **slot, i64 position) {
    if (make_room(cx, slot, 1)) return NULL;
    ab_block *list = *slot;
    ab_word *item = list->words + position * list->width;
    i64 after = list->length++ - position;
    if (after) memmove(item + list->width, item, after * list->width * sizeof *item);
    item->p = NULL;
    return item;
}

ab_word *ab_list_replace(ab_context *cx, ab_block **slot, i64 position) {
    if (make_room(cx, slot, 0)) return NULL;
    ab_word *item = (*slot)->words + position * (*slot)->width;
    if ((*slot)->owning) AB_DROP(item->p);
    return item;
}

void ab_list_vacate(ab_context *cx, ab_block *list, i64 position) {
    if (ab_alone(list)) AB_DROP(list->words[position * list->width].p);
}

int ab_list_delete(ab_context *cx, ab_block **slot, i64 position) {
    ab_word *item = ab_list_replace(cx, slot, position);
    if (!item) return 1;
    i64 after = --(*slot)->length - position;
    if (after) memmove(item, item + (*slot)->width, after * (*slot)->width * sizeof *item);
    return 0;
}

int ab_list_extend(ab_context *cx, ab_block **slot, const ab_block *from, i64 start, i64 count, i64 step) {
    if (make_room(cx, slot, count)) return 1;
    ab_block *list = *slot;
    for (i64 i = 0; i < count; i++) {
        ab_word *item = list->words + list->length++ * list->width;
        for (int word = 0; word < list->width; word++)
            item[word] = from->words[(start + i * step) * list->width + word];
        if (list->owning) ab_retain(item->p);
    }
    return 0;
}

static int stack_elements(ab_context *cx, const ab_block *list, int itemsize, ab_word *result) {
    char *to = result[1].p = ab_new(cx, (ab_block **)&result->p, list->length * itemsize);
    if (!to) return 1;
    result[2].i64 = list->length;
    if (itemsize == 8) memcpy(to, list->words, 8 * list->length);
    else
        for (i64 i = 0; i < list->length; i++) memcpy(to + i * itemsize, list->words + i, itemsize);
    return 0;
}

typedef struct {
    const ab_block *list;
    int axis;
    i64 rows, inner, row_bytes; /* Each item has so many rows, and `inner` bytes for each place along the axis. */
    char *to;
    i64 parts;
} joining;

/* Copy one run of neighbouring items into its place. */
static void join_items(void *context, i64 part) {
    const joining *job = context;
    const ab_block *list = job->list;
    i64 first = list->length * part / job->parts, end = list->length * (part + 1) / job->parts;
    char *to = job->to;
    for (i64 i = 0; i < end; i++) {
        const ab_word *item = list->words + i * list->width;
        i64 bytes = job->axis < 0 ? job->inner : item[2 + job->axis].i64 * job->inner;
        for (i64 row = 0; i >= first && bytes && row < job->rows; row++)
            memcpy(to + row * job->row_bytes, (char *)item[1].p + row * bytes, bytes);
        to += bytes;
    }
}

int ab_list_join(ab_context *cx, const ab_block *list, int itemsize, int rank, int axis, ab_word *result) {
    if (!list->length && axis < 0) return ab_raise(cx, AB_RUNTIME_ERROR, "stack expects a non-empty TensorList");
    if (!list->length) return ab_raise(cx, AB_VALUE_ERROR, "torch.cat(): expected a non-empty list of Tensors");
    if (!rank) return stack_elements(cx, list, itemsize, result);
    const ab_word *first = list->words + 2;
    i64 total = 0, rows = 1, inner = itemsize;
    for (i64 i = 0; i < list->length; i++) {
        const ab_word *sizes = first + i * list->width;
        for (int at = 0; at < rank; at++)
            if (at != axis && sizes[at].i64 != first[at].i64)
                return ab_raise(cx, AB_RUNTIME_ERROR,
                                "%s, but got %lld at entry 0 and %lld at entry %lld in dimension %d",
                                axis < 0 ? "stack expects each tensor to be equal size" : "Sizes of tensors must match",
                                (long long)first[at].i64, (long long)sizes[at].i64, (long long)i, at);
        total += axis < 0 ? 1 : sizes[axis].i64;
    }
    for (int at = 0; at < rank; at++) {
        result[2 + (axis < 0) + at] = first[at];
        if (at < axis) rows = ab_times(rows, first[at].i64);
        if (at > axis) inner = ab_times(inner, first[at].i64);
    }
    result[2 + (axis < 0 ? 0 : axis)].i64 = total;
    char *to = result[1].p = ab_new(cx, (ab_block **)&result->p, ab_times(ab_times(rows, total), inner));
    if (!to) return 1;
    joining job = {list, axis, rows, inner, total * inner, to, ab_threads()};
    if (rows && total && inner) ab_parallel(join_items, &job, job.parts, rows * job.row_bytes / BYTES_PER_NANOSECOND);
    return 0;
}
