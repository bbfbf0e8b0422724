/* What generated control code needs: values, memory, lists, errors, and the way out to the host.
 *
 * Values cross functions, lists and the host as rows of words. A row is described by a string with, for each value:
 *   'I', 'F' or 'B'   a Python int, float or bool: one word, in i64, f64 or b8;
 *   a dtype and '0'   a tensor of rank 0: one word that holds the element;
 *   a dtype and '0'+n a row-major tensor of rank n: its block, its data and n sizes;
 *   'L' and a type    a list: one word that holds its block.
 * The dtypes are the letters of AB_DTYPES. A tensor without a block lives in memory that outlasts the run, such as an
 * input. A tensor without data and a list without a block are undefined. A row owns its blocks, unless it says not.
 * A function that returns int gives 0, or else has described its failure in the context.
 */
#ifndef AB_CORE_H
#define AB_CORE_H

#include <stddef.h>
#include <stdint.h>

#include "halves.h"

#define AB_DTYPES "?ucsilfdhb" /* bool, uint8, int8, int16, int32, int64, float32, float64, float16, bfloat16 */
#define AB_RARE(condition) __builtin_expect(!!(condition), 0)

typedef uint8_t b8, u8;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef float f32;
typedef double f64;

typedef union {
    i64 i64;
    f64 f64;
    f32 f32;
    f16 f16;
    bf16 bf16;
    i32 i32;
    i16 i16;
    i8 i8;
    u8 u8, b8;
    void *p;
} ab_word;

/* Counted memory. It is changed in place only while `owners` is 1. */
typedef struct ab_block {
    i64 owners, capacity; /* The capacity is in bytes. */
    i64 length;           /* Of a list: its items, of `width` words each. */
    int width, owning;    /* Whether the first word of each item is a block. */
    int size_class;
    struct ab_block *next;
    _Alignas(64) ab_word words[];
} ab_block;

/* The first seven are also what a probe gives. */
enum {
    AB_INDEX_ERROR = 1,
    AB_ZERO_DIVISION_ERROR,
    AB_OVERFLOW_ERROR,
    AB_VALUE_ERROR,
    AB_TYPE_ERROR,
    AB_RUNTIME_ERROR,
    AB_OTHER_ERROR,
    AB_RECURSION_ERROR,
    AB_SITE_ERROR, /* A failed check: the host makes the error from `site` and `row`. */
    AB_HOST_ERROR  /* The host knows what it is. */
};

typedef struct {
    int kind, probed; /* `probed` is 0 for an error that no probe may catch. */
    int site, place; /* `place` numbers a line of the source, or is 0. */
    const char *types;
    ab_block *row;
    char message[200];
} ab_error;

typedef struct ab_context ab_context;

/* The small blocks that one thread has freed, by size. */
#define AB_SMALL_CLASSES 36
#define AB_THREAD_SPARE ((i64)16 << 20)
typedef struct ab_heap ab_heap;
struct ab_heap {
    ab_block *free[AB_SMALL_CLASSES];
    i64 spare, live;
    ab_heap *next;
};

/* Capacities are 64, 128, 192, 256, and then four to each doubling. */
static inline int ab_class_of(i64 bytes) {
    i64 lines = bytes ? (bytes - 1) >> 6 : 0;
    if (lines < 4) return lines;
    int shift = 61 - __builtin_clzll(lines);
    return 4 * shift + (lines >> shift);
}

/* Under AddressSanitizer nothing is reused or rounded up, so that it sees every stray access. */
#if defined(__SANITIZE_ADDRESS__)
#define AB_EXACT 1
#else
#define AB_EXACT 0
#endif

static inline int ab_alone(const ab_block *block) { return __atomic_load_n(&block->owners, __ATOMIC_ACQUIRE) == 1; }

/* What a generated library exports, under the name `ab_entry`. */
typedef struct {
    int (*main)(ab_context *, ab_word *inputs, ab_word *results); /* It takes over the inputs' blocks. */
    const char *inputs, *results;
    int caches;
} ab_program;

/* One call of a program. The host fills in the first two paragraphs, and zeroes the rest. */
typedef struct {
    /* Carry out an emit or an opaque node. `row` is only lent. */
    int (*call)(ab_context *, int site, const char *types, const ab_word *row, const char *gives, ab_word *results);
    int (*poll)(ab_context *); /* Called now and then on the thread that began the run. May be null. */
    int (*seed)(ab_context *, uint64_t *seed);
    void *host;

    void *const *constants;
    void **caches; /* Packed constants, shared by all runs: `ab_program.caches` of them, null at first. */
    int max_depth;
    ab_word *stores; /* Zeroed room for a row of results, and */
    char *stored;    /* a flag for each result that holds a value there. */
    struct ab_profile *profile;

    uint64_t generator[2];
    int seeded, interrupted;
    i64 polled;
    const void *first_thread;
} ab_run;

/* One thread's part in a run. */
struct ab_context {
    ab_run *run;
    ab_heap *heap;
    char *stack_floor;
    int depth, in_task;
    int is_private; /* No other thread can reach its blocks, so their counts need not be atomic. */
    int turn;       /* Which way the last product read its narrow panels. */
    i64 fuel; /* Work left before the next look for an interruption. */
    ab_error error;
};

int ab_enter(ab_context *cx, ab_run *run, ab_context *parent);
void ab_trim(void); /* After a run: give back spare memory beyond a fixed amount. */

/* Memory. `slot` holds one count of a block, or null. */
void *ab_new(ab_context *cx, ab_block **slot, i64 bytes);
void ab_release(ab_heap *heap, ab_block *block);
void ab_release_all(ab_context *cx, ab_block **slots, int count);
ab_block *ab_retain(ab_block *block);
ab_heap *ab_own_heap(void);
i64 ab_live_blocks(void); /* Exact only while no run is going on. */
i64 ab_system_allocations(void);
#define AB_DROP(slot) (slot ? ab_release(cx->heap, slot), slot = 0 : 0)
#define AB_SHARE(slot) (slot ? ab_retain(slot) : 0)
#define AB_MOVE(slot) ({ ab_block *moved = slot; slot = 0; moved; })
/* Data that may be written: `data` itself where the slot is the only owner, else a copy. Null on failure. */
void *ab_writable(ab_context *cx, ab_block **slot, void *data, i64 bytes);
/* The same for `rows` rows of `length` items of `item` bytes, each in `room` items, that are to be `wanted` items long.
 * A copy gets spare room for the next time, which changes `room`. `ab_close_up` gives the rows without gaps. */
void *ab_extend(ab_context *cx, ab_block **slot, void *data, i64 rows, i64 item, i64 length, i64 wanted, i64 *room);
void *ab_close_up(ab_context *cx, ab_block **slot, void *data, i64 rows, i64 item, i64 length, i64 room);
/* A part of a tensor that is to be kept: copied if it is small, so that it neither pins nor shares the whole. */
void *ab_detach(ab_context *cx, ab_block **slot, void *data, i64 bytes);
/* A product of sizes, which saturates. */
static inline i64 ab_times(i64 a, i64 b) { return __builtin_mul_overflow(a, b, &a) ? INT64_MAX : a; }

/* Rows. */
int ab_itemsize(char dtype);
int ab_type_words(const char *type);
int ab_type_owns(const char *type);
const char *ab_next_type(const char *type);
int ab_row_words(const char *types);
void ab_release_row(ab_heap *heap, const char *types, ab_word *row);

/* Lists. Those that change one copy it first if it has other owners. Positions are already in range. */
int ab_list_new(ab_context *cx, ab_block **slot, int width, int owning, i64 room);
ab_word *ab_list_insert(ab_context *cx, ab_block **slot, i64 position); /* Gives the new item, to be filled. */
ab_word *ab_list_replace(ab_context *cx, ab_block **slot, i64 position);
/* Release an item that is about to be replaced, if the list has no other owner. */
void ab_list_vacate(ab_context *cx, ab_block *list, i64 position);
int ab_list_delete(ab_context *cx, ab_block **slot, i64 position);
int ab_list_extend(ab_context *cx, ab_block **slot, const ab_block *from, i64 start, i64 count, i64 step);
/* Stack (axis -1) or concatenate a list of tensors into a row. */
int ab_list_join(ab_context *cx, const ab_block *list, int itemsize, int rank, int axis, ab_word *result);

/* Errors. All give 1. */
int ab_raise(ab_context *cx, int kind, const char *format, ...) __attribute__((cold));
int ab_raise_site(ab_context *cx, int site, int probed, const char *types, const ab_word *row) __attribute__((cold));
int ab_no_memory(ab_context *cx) __attribute__((cold));
int ab_int_overflow(ab_context *cx) __attribute__((cold));
void ab_clear_error(ab_context *cx);
/* An error keeps the place where it began. */
#define AB_FAIL_AT(number) ({ cx->error.place = cx->error.place ?: number; goto fail; })

#ifndef __OPTIMIZE__ /* Only very long functions are built like this, and calls are quicker to compile than branches. */
static inline void ab_drop(ab_context *cx, void *slot) { AB_DROP(*(ab_block **)slot); }
static inline void ab_note_place(ab_context *cx, int number) { cx->error.place = cx->error.place ?: number; }
#undef AB_DROP
#undef AB_FAIL_AT
#undef AB_RARE
#define AB_DROP(slot) ab_drop(cx, &(slot))
#define AB_FAIL_AT(number) ({ ab_note_place(cx, number); goto fail; })
#define AB_RARE(condition) (!!(condition))
#endif

/* Fill up `fuel`, and fail if the run has been interrupted or the task is no longer wanted. */
int ab_refuel(ab_context *cx);
i64 ab_now(void);

int ab_seed(ab_context *cx); /* Make `generator` ready for draws. */

/* Run the tasks of an `ab_task_graph`, each in a context of its own. The error is that of the first task that fails. */
typedef int ab_stage_body(ab_context *cx, void *frame, int task);
int ab_run_stage(ab_context *cx, const void *graph, ab_stage_body *body, void *frame, i64 saving);

/* Run a kernel on pieces of its first axis, which depend on the sizes alone. Each piece leaves `folds` words in
 * `partial`. Gives the number of pieces. */
enum { AB_MAX_CHUNKS = 32 };
typedef void ab_kernel_body(const ab_word *arguments, i64 low, i64 high, ab_word *partial);
int ab_split(ab_kernel_body *body, const ab_word *arguments, i64 extent, i64 grain, i64 work, ab_word *partial,
             int folds);

/* What the cache holds, after it has been offered `made` unless that is null. It frees an offer that comes too late. */
void *ab_cached(void **cache, void *made);
void ab_free_caches(void **caches, int count);

/* For a timed build: `events` has room for `capacity` of (timer, thread, start, duration). Those that do not fit are
 * added up in `totals`, as (count, duration) for each timer. */
struct ab_profile {
    i64 capacity, count, *events, *totals;
};
void ab_record(ab_context *cx, int timer, i64 began);

/* The places of the true elements, as a row that holds an int64 matrix. */
int ab_nonzero(ab_context *cx, const b8 *mask, int rank, const i64 *sizes, ab_word *result);
/* b[k, n] as the panels of panels.h, for products of m rows. Without a slot, the caller releases it with `free`. */
void *ab_panels(ab_context *cx, ab_block **slot, const void *b, int itemsize, i64 m, int narrow, i64 k, i64 n,
                i64 row_step, i64 column_step);

/* Python's arithmetic, where it can fail. */
int ab_int_pow(ab_context *cx, i64 a, i64 b, i64 *result);
int ab_int_shl(ab_context *cx, i64 a, i64 b, i64 *result);
int ab_float_pow(ab_context *cx, f64 a, f64 b, f64 *result);
int ab_not_an_int(ab_context *cx, f64 x) __attribute__((cold));
int ab_math_failed(ab_context *cx, f64 result, f64 a, f64 b, int overflows);

#endif
