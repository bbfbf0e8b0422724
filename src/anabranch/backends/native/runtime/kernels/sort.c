/* Sorting and top-k. Elements become unsigned keys of the same order, so one algorithm serves every type. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "sort_ties.h"
#include "thread_pool.h"
#include "vector.h"

enum { FEW = 48, CHUNK_ELEMENTS = 2048, MOST_SCRATCH_BYTES = 1 << 20 };
enum { HEAP_SHARE = 64 }; /* PyTorch's `topk` uses a heap if the line is so many times as long as the selection. */

typedef struct {
    int element, descending, ties;
    const void *x;
    int64_t lines, length, inner, count, lines_per_chunk, *positions;
    _Atomic int out_of_memory;
} plan;

/* Adding zero makes the two zeros equal. */
static inline uint64_t key_of(int element, const void *x, int64_t at) {
    uint32_t narrow;
    uint64_t wide;
    switch (element) {
    case AB_ELEMENT_U8: return ((const uint8_t *)x)[at];
    case AB_ELEMENT_I8: return ((const uint8_t *)x)[at] ^ 0x80u;
    case AB_ELEMENT_I16: return ((const uint16_t *)x)[at] ^ 0x8000u;
    case AB_ELEMENT_I32: return ((const uint32_t *)x)[at] ^ 0x80000000u;
    case AB_ELEMENT_I64: return ((const uint64_t *)x)[at] ^ (uint64_t)1 << 63;
    case AB_ELEMENT_F32: {
        float value = ((const float *)x)[at] + 0.0f;
        memcpy(&narrow, &value, sizeof narrow);
        return value != value ? UINT32_MAX : narrow ^ (-(narrow >> 31) | 0x80000000u);
    }
    default: {
        double value = ((const double *)x)[at] + 0.0;
        memcpy(&wide, &value, sizeof wide);
        return value != value ? UINT64_MAX : wide ^ (-(wide >> 63) | (uint64_t)1 << 63);
    }
    }
}

/* Sort by each byte in which the keys differ, from the lowest. Gives the one of the two arrays that has the result. */
static item *radix_sort(item *items, item *spare, int64_t count) {
    uint64_t differing = 0;
    for (int64_t i = 0; i < count; i++) differing |= items[i].key ^ items[0].key;
    for (int shift = 0; shift < 64; shift += 8) {
        if (!(differing >> shift & 255)) continue;
        int64_t starts[257] = {0};
        for (int64_t i = 0; i < count; i++) starts[(items[i].key >> shift & 255) + 1]++;
        for (int digit = 1; digit < 256; digit++) starts[digit] += starts[digit - 1];
        for (int64_t i = 0; i < count; i++) spare[starts[items[i].key >> shift & 255]++] = items[i];
        item *sorted = spare;
        spare = items, items = sorted;
    }
    return items;
}

/* Moves to the front, in their order, items among which are the first `count`. Gives how many those are. */
static int64_t shortlist(item *items, int64_t length, int64_t count) {
    uint64_t least = UINT64_MAX, most = 0;
    for (int64_t i = 0; i < length; i++) {
        least = items[i].key < least ? items[i].key : least;
        most = items[i].key > most ? items[i].key : most;
    }
    int shift = (most - least) >> 8 ? 56 - __builtin_clzll(most - least) : 0;
    int64_t sizes[256] = {0}, kept = 0;
    uint64_t last = 0;
    for (int64_t i = 0; i < length; i++) sizes[(items[i].key - least) >> shift]++;
    for (int64_t total = sizes[0]; total < count;) total += sizes[++last];
    for (int64_t i = 0; i < length; i++) {
        item next = items[i];
        items[kept] = next, kept += (next.key - least) >> shift <= last;
    }
    return kept;
}

/* The first place from `at` on whose vector of floats may have one that comes before `worst`. */
static inline int64_t next_candidate(const plan *p, int64_t first, int64_t at, item worst) {
    if (p->element != AB_ELEMENT_F32 || p->inner != 1) return at;
    const float *x = (const float *)p->x + first, last = x[worst.position];
    for (; at + AB_LANES_f32 < p->length; at += AB_LANES_f32) {
        ab_vec_f32 next = ab_load_f32(x + at);
        if (ab_mask_bits_f32(~(p->descending ? next <= last : next >= last))) break;
    }
    return at;
}

static inline item item_at(const plan *p, int64_t first, int64_t i) {
    return (item){key_of(p->element, p->x, first + i * p->inner) ^ (p->descending ? UINT64_MAX : 0), i};
}

/* The first `count` items of a stable sort. Few are kept in order as the elements go by; most elements then cost one
 * comparison. */
static item *stable_sort(const plan *p, int64_t first, int64_t count, item *items) {
    int64_t length = p->length;
    for (int64_t i = 0, kept = 0; i < length; i++) {
        if (i % AB_LANES_f32 == 0 && kept == count) i = next_candidate(p, first, i, items[count - 1]);
        item next = item_at(p, first, i);
        if (count > FEW) {
            items[i] = next;
        } else if (kept < count || next.key < items[count - 1].key) {
            int64_t place = kept < count ? kept++ : count - 1;
            for (; place > 0 && next.key < items[place - 1].key; place--) items[place] = items[place - 1];
            items[place] = next;
        }
    }
    if (count > FEW && 3 * count < 2 * length) length = shortlist(items, length, count);
    return count > FEW ? radix_sort(items, items + length, length) : items;
}

static item *by_heap(const plan *p, int64_t first, item *heap) {
    for (int64_t i = 0; i < p->count; i++) heap[i] = item_at(p, first, i);
    make_heap(heap, p->count);
    for (int64_t i = p->count; i < p->length; i++) {
        if (i % AB_LANES_f32 == 0) i = next_candidate(p, first, i, heap[0]);
        item next = item_at(p, first, i);
        if (next.key < heap[0].key) fill_hole(heap, p->count, 0, next);
    }
    sort_heap(heap, p->count);
    return heap;
}

/* The stable sort is the faster, and it has the only answer unless it meets a tie, perhaps with the next item. */
static item *by_sorting(const plan *p, int64_t first, item *room) {
    int64_t length = p->length, count = p->count, seen = count + (p->ties && count < length);
    item *sorted = p->ties == AB_TIES_AS_UNSORTED_TOPK ? NULL : stable_sort(p, first, seen, room);
    if (sorted && !(p->ties && has_ties(sorted, seen))) return sorted;
    item *items = sorted == room ? room + length : room;
    for (int64_t i = 0; i < length; i++) items[i] = item_at(p, first, i);
    if (p->ties != AB_TIES_AS_SORT) select_first(items, length, count, p->ties == AB_TIES_AS_TOPK);
    else introsort(items, 0, length, depth_limit(length), count == length ? sorted : NULL, length);
    return items;
}

static int takes_a_heap(const plan *p) { return p->ties >= AB_TIES_AS_TOPK && p->count * HEAP_SHARE <= p->length; }

static void sort_line(const plan *p, int64_t line, item *room) {
    int64_t inner = p->inner, first = line / inner * p->length * inner + line % inner;
    const item *items = takes_a_heap(p) ? by_heap(p, first, room) : by_sorting(p, first, room);
    int64_t *to = p->positions + line / inner * p->count * inner + line % inner;
    for (int64_t i = 0; i < p->count; i++) to[i * inner] = items[i].position;
}

static void sort_lines(void *context, int64_t chunk) {
    plan *p = context;
    size_t bytes = (takes_a_heap(p) ? p->count : p->count > FEW || p->ties ? 2 * p->length : FEW) * sizeof(item);
    item *items = bytes > MOST_SCRATCH_BYTES ? malloc(bytes) : ab_scratch(AB_CHUNK_SCRATCH, bytes);
    if (!items) p->out_of_memory = 1;
    for (int64_t line = chunk * p->lines_per_chunk; items && line < (chunk + 1) * p->lines_per_chunk; line++)
        if (line < p->lines) sort_line(p, line, items);
    if (bytes > MOST_SCRATCH_BYTES) free(items);
}

int ab_argsort(int element, const void *x, int64_t outer, int64_t length, int64_t inner, int64_t count, int descending,
               int ties, int64_t *positions) {
    if (!count) return 0;
    int64_t lines_per_chunk = CHUNK_ELEMENTS / length + 1;
    plan p = {element, descending, ties, x, outer * inner, length, inner, count, lines_per_chunk, positions, 0};
    ab_parallel(sort_lines, &p, (p.lines + p.lines_per_chunk - 1) / p.lines_per_chunk, p.lines * (length + 10 * count));
    return -p.out_of_memory;
}
