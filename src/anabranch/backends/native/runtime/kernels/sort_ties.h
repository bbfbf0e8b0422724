/* The order in which PyTorch leaves equal elements. It promises none, but seeded programs depend on it.
 *
 * Its Linux builds use the GNU C++ library: Musser's introsort and introselect, and Floyd's bottom-up heap. Which of
 * two equal keys ends up first depends on every comparison and move, so these make the same ones. */
#pragma once

typedef struct {
    uint64_t key;
    int64_t position;
} item;

enum { LEFT_TO_INSERTION = 16, SELECTED_BY_INSERTION = 3 };

static inline void exchange(item *a, item *b) {
    item old = *a;
    *a = *b, *b = old;
}

static void insertion_sort(item *items, int64_t length) {
    for (int64_t i = 1; i < length; i++) {
        item next = items[i];
        int64_t place = i;
        for (; place > 0 && next.key < items[place - 1].key; place--) items[place] = items[place - 1];
        items[place] = next;
    }
}

/* The hole at `top` of a max-heap sinks to a leaf, and `entering` rises from there. */
static void fill_hole(item *heap, int64_t size, int64_t top, item entering) {
    int64_t hole = top;
    for (int64_t child; (child = 2 * hole + 1) < size; hole = child) {
        child += child + 1 < size && heap[child + 1].key >= heap[child].key;
        heap[hole] = heap[child];
    }
    for (; hole > top && heap[(hole - 1) / 2].key < entering.key; hole = (hole - 1) / 2) heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = entering;
}

static void exchange_with_root(item *heap, int64_t size, item *outside) {
    item entering = *outside;
    *outside = heap[0];
    fill_hole(heap, size, 0, entering);
}

static void make_heap(item *items, int64_t size) {
    for (int64_t top = size / 2; top-- > 0;) fill_hole(items, size, top, items[top]);
}

/* The first `count` items become a max-heap of the smallest. */
static void heap_select(item *items, int64_t length, int64_t count) {
    make_heap(items, count);
    for (int64_t i = count; i < length; i++)
        if (items[i].key < items[0].key) exchange_with_root(items, count, items + i);
}

static void sort_heap(item *heap, int64_t size) {
    while (--size > 0) exchange_with_root(heap, size, heap + size);
}

/* Hoare's partition around the median of the second, middle and last items. Gives the length of the lower part. */
static int64_t partition(item *items, int64_t length) {
    item *a = items + 1, *b = items + length / 2, *c = items + length - 1;
    if (a->key < b->key) exchange(items, b->key < c->key ? b : a->key < c->key ? c : a);
    else exchange(items, a->key < c->key ? a : b->key < c->key ? c : b);
    uint64_t pivot = items[0].key;
    for (int64_t low = 1, high = length - 1;; low++, high--) {
        while (items[low].key < pivot) low++;
        while (pivot < items[high].key) high--;
        if (low >= high) return low;
        exchange(items + low, items + high);
    }
}

static int depth_limit(int64_t length) { return length ? 2 * (63 - __builtin_clzll(length)) : 0; }

static int has_ties(const item *sorted, int64_t length) {
    for (int64_t i = 1; i < length; i++)
        if (sorted[i].key == sorted[i - 1].key) return 1;
    return 0;
}

/* Sorts items[low, high). If the keys are known in order, as sorted[0, length), parts without ties are copied. */
static void introsort(item *items, int64_t low, int64_t high, int depth, const item *sorted, int64_t length) {
    while (high - low > LEFT_TO_INSERTION) {
        int64_t before = low - (low > 0), after = high + (high < length);
        if (sorted && !has_ties(sorted + before, after - before)) {
            memcpy(items + low, sorted + low, (high - low) * sizeof(item));
            return;
        }
        if (!depth--) {
            make_heap(items + low, high - low);
            sort_heap(items + low, high - low);
            return;
        }
        int64_t cut = low + partition(items + low, high - low);
        introsort(items, cut, high, depth, sorted, length);
        high = cut;
    }
    insertion_sort(items + low, high - low);
}

/* Puts the item of this rank in its place, with none larger before it. */
static void introselect(item *items, int64_t length, int64_t rank) {
    for (int depth = depth_limit(length); length > SELECTED_BY_INSERTION;) {
        if (!depth--) {
            heap_select(items, length, rank + 1);
            exchange(items, items + rank);
            return;
        }
        int64_t cut = partition(items, length);
        if (cut > rank) length = cut;
        else items += cut, length -= cut, rank -= cut;
    }
    insertion_sort(items, length);
}

static void select_first(item *items, int64_t length, int64_t count, int is_sorted) {
    introselect(items, length, count - 1);
    if (is_sorted) introsort(items, 0, count - 1, depth_limit(count - 1), NULL, 0);
}
