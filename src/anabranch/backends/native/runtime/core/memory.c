/* The allocator. Freed blocks wait on lists by size, so that a steady loop never calls malloc.
 * Small blocks wait with the thread that freed them; large ones in one pool, which follows the peak of what is in use.
 * One copy per process.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "core.h"

enum { CLASSES = 232, REUSE_SPAN = 4, HUGE_PAGE = 2 << 20 };
enum { MOST_SLACK = 32 << 20 }; /* By which the blocks in use and the spare ones may together exceed the peak. */
#define POOL_SPARE ((i64)256 << 20)
#define TOO_LARGE ((i64)1 << 60)

static struct {
    pthread_mutex_t lock;
    ab_block *free[CLASSES];
    i64 spare, used, peak, allocations, live_of_ended;
    ab_heap *heaps;
} shared = {.lock = PTHREAD_MUTEX_INITIALIZER};
static pthread_key_t heap_key;
static pthread_once_t started = PTHREAD_ONCE_INIT;
static _Thread_local ab_heap *own_heap;

static void lock(void) { pthread_mutex_lock(&shared.lock); }
static void unlock(void) { pthread_mutex_unlock(&shared.lock); }

static void end_heap(void *ended) {
    ab_heap *heap = ended, **link = &shared.heaps;
    for (int size = 0; size < AB_SMALL_CLASSES; size++)
        for (ab_block *block = heap->free[size], *next; block; block = next) next = block->next, free(block);
    lock();
    while (*link != heap) link = &(*link)->next;
    *link = heap->next, shared.live_of_ended += heap->live;
    unlock();
    own_heap = NULL;
    free(heap);
}

static void start(void) {
    pthread_key_create(&heap_key, end_heap);
    pthread_atfork(lock, unlock, unlock);
}

ab_heap *ab_own_heap(void) {
    if (own_heap || !(own_heap = calloc(1, sizeof *own_heap))) return own_heap;
    pthread_once(&started, start);
    pthread_setspecific(heap_key, own_heap);
    lock();
    own_heap->next = shared.heaps, shared.heaps = own_heap;
    unlock();
    return own_heap;
}

i64 ab_live_blocks(void) {
    lock();
    i64 live = shared.live_of_ended;
    for (ab_heap *heap = shared.heaps; heap; heap = heap->next) live += heap->live;
    unlock();
    return live;
}

i64 ab_system_allocations(void) { return __atomic_load_n(&shared.allocations, __ATOMIC_RELAXED); }

static i64 capacity_of(int size) { return size < 4 ? 64 * (size + 1) : (i64)(5 + size % 4) << (size / 4 + 5); }

static ab_block *from_system(int size, i64 capacity) {
    void *memory;
    if (posix_memalign(&memory, 64, sizeof(ab_block) + capacity)) return NULL;
#ifdef MADV_HUGEPAGE /* Filling new memory takes several times as long in small pages. It is only advice. */
    uintptr_t first = ((uintptr_t)memory + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    if (capacity >= 2 * HUGE_PAGE) madvise((void *)first, (uintptr_t)memory + capacity - first, MADV_HUGEPAGE);
#endif
    __atomic_fetch_add(&shared.allocations, 1, __ATOMIC_RELAXED);
    ab_block *block = memory;
    block->size_class = size, block->capacity = capacity;
    return block;
}

static void shrink_pool(i64 spare) {
    for (int size = AB_SMALL_CLASSES; size < CLASSES && shared.spare > spare; size++)
        for (ab_block *block; shared.spare > spare && (block = shared.free[size]); free(block))
            shared.free[size] = block->next, shared.spare -= block->capacity;
}

static ab_block *from_pool(int size) {
    ab_block *block = NULL;
    lock();
    for (int larger = size; larger <= size + REUSE_SPAN && !block; larger++)
        if ((block = shared.free[larger])) shared.free[larger] = block->next, shared.spare -= block->capacity;
    if (!block) {
        i64 used = shared.used + capacity_of(size), peak = used > shared.peak ? used : shared.peak;
        shrink_pool(peak + (peak / 2 < MOST_SLACK ? peak / 2 : MOST_SLACK) + (1 << 20) - used);
        block = from_system(size, capacity_of(size));
    }
    if (block && (shared.used += block->capacity) > shared.peak) shared.peak = shared.used;
    unlock();
    return block;
}

void ab_trim(void) {
    lock();
    if (shared.spare > POOL_SPARE) shrink_pool(POOL_SPARE), shared.peak = shared.used + shared.spare;
    unlock();
}

void *ab_new(ab_context *cx, ab_block **slot, i64 bytes) {
    ab_heap *heap = cx->heap;
    ab_block *block = NULL;
    if (!AB_RARE((uint64_t)bytes >= TOO_LARGE)) {
        int size = ab_class_of(bytes);
        if (AB_EXACT) block = from_system(size, bytes);
        else if (size >= AB_SMALL_CLASSES) block = from_pool(size);
        else if ((block = heap->free[size])) heap->free[size] = block->next, heap->spare -= block->capacity;
        else block = from_system(size, capacity_of(size));
    }
    if (AB_RARE(!block)) {
        cx->error.kind = cx->error.probed = AB_RUNTIME_ERROR;
        snprintf(cx->error.message, sizeof cx->error.message, "can't allocate memory: you tried to allocate %lld bytes",
                 (long long)bytes);
        return NULL;
    }
    heap->live++;
    block->owners = 1, block->owning = 0;
    *slot = block;
    return block->words;
}

ab_block *ab_retain(ab_block *block) {
    if (block) __atomic_fetch_add(&block->owners, 1, __ATOMIC_RELAXED);
    return block;
}

void ab_release(ab_heap *heap, ab_block *block) {
    if (!block || (!ab_alone(block) && __atomic_sub_fetch(&block->owners, 1, __ATOMIC_ACQ_REL))) return;
    if (block->owning)
        for (i64 item = block->length; item--;) ab_release(heap, block->words[item * block->width].p);
    int size = block->size_class;
    heap->live--;
    if (!AB_EXACT && size >= AB_SMALL_CLASSES) {
        lock();
        block->next = shared.free[size], shared.free[size] = block;
        shared.used -= block->capacity, shared.spare += block->capacity;
        unlock();
    } else if (!AB_EXACT && heap->spare < AB_THREAD_SPARE) {
        block->next = heap->free[size], heap->free[size] = block;
        heap->spare += block->capacity;
    } else {
        free(block);
    }
}

void ab_release_all(ab_context *cx, ab_block **slots, int count) {
    for (int i = 0; i < count; i++) AB_DROP(slots[i]);
}

void *ab_cached(void **cache, void *made) {
    void *found = __atomic_load_n(cache, __ATOMIC_ACQUIRE);
    if (!made) return found;
    if (!found && __atomic_compare_exchange_n(cache, &found, made, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) return made;
    return free(made), found;
}

void ab_free_caches(void **caches, int count) {
    for (int i = 0; i < count; i++) free(caches[i]);
}

static void *copied(ab_context *cx, ab_block **slot, const void *data, i64 bytes, i64 room) {
    ab_block *old = *slot;
    void *copy = ab_new(cx, slot, room);
    if (!copy) return NULL;
    if (bytes) memcpy(copy, data, bytes);
    ab_release(cx->heap, old);
    return copy;
}

void *ab_writable(ab_context *cx, ab_block **slot, void *data, i64 bytes) {
    return *slot && ab_alone(*slot) ? data : copied(cx, slot, data, bytes, bytes);
}

static void *respaced(ab_context *cx, ab_block **slot, const char *data, i64 rows, i64 bytes, i64 from, i64 to) {
    ab_block *old = *slot;
    char *copy = ab_new(cx, slot, ab_times(rows, to));
    if (!copy) return NULL;
    for (i64 row = 0; bytes && row < rows; row++) memcpy(copy + row * to, data + row * from, bytes);
    ab_release(cx->heap, old);
    return copy;
}

void *ab_extend(ab_context *cx, ab_block **slot, void *data, i64 rows, i64 item, i64 length, i64 wanted, i64 *room) {
    ab_block *block = *slot;
    if (block && ab_alone(block)) {
        i64 bytes = (char *)block->words + block->capacity - (char *)data;
        if (rows == 1 ? ab_times(wanted, item) <= bytes : wanted <= *room) return data;
    }
    i64 from = *room * item;
    *room = wanted < TOO_LARGE ? wanted + length / 2 : wanted;
    return respaced(cx, slot, data, rows, length * item, from, ab_times(*room, item));
}

void *ab_close_up(ab_context *cx, ab_block **slot, void *data, i64 rows, i64 item, i64 length, i64 room) {
    return room == length || rows == 1 ? data
                                       : respaced(cx, slot, data, rows, length * item, room * item, length * item);
}

void *ab_detach(ab_context *cx, ab_block **slot, void *data, i64 bytes) {
    return !*slot || 2 * bytes > (*slot)->capacity ? data : copied(cx, slot, data, bytes, bytes);
}

/* What a row holds, as core.h describes it. */

int ab_itemsize(char dtype) {
    switch (dtype) {
    case 'l': case 'd': return 8;
    case 'i': case 'f': return 4;
    case 's': case 'h': case 'b': return 2;
    default: return 1;
    }
}

static int is_number(const char *type) { return *type == 'I' || *type == 'F' || *type == 'B'; }

int ab_type_owns(const char *type) { return *type == 'L' || (!is_number(type) && type[1] != '0'); }

int ab_type_words(const char *type) { return *type != 'L' && ab_type_owns(type) ? 2 + type[1] - '0' : 1; }

const char *ab_next_type(const char *type) {
    while (*type == 'L') type++;
    return type + (is_number(type) ? 1 : 2);
}

int ab_row_words(const char *types) {
    int words = 0;
    for (; *types; types = ab_next_type(types)) words += ab_type_words(types);
    return words;
}

void ab_release_row(ab_heap *heap, const char *types, ab_word *row) {
    for (; *types; row += ab_type_words(types), types = ab_next_type(types))
        if (ab_type_owns(types)) ab_release(heap, row->p), row->p = NULL;
}
