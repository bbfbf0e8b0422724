/* Contexts, errors, interruption, work for the thread pool, and Python's arithmetic where it can fail.
 * One copy per process.
 */
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/resource.h>
#endif

#include "core.h"
#include "thread_pool.h"

enum { FUEL = 1 << 22, POLL_NANOSECONDS = 20 * 1000 * 1000, STACK_MARGIN = 512 << 10, CHUNK_NANOSECONDS = 4000 };
/* A kernel's work is estimated for the widest vectors. */
#ifdef __AVX512F__
enum { SLOWDOWN = 1 };
#else
enum { SLOWDOWN = 2 };
#endif

/* The address below which no further call begins. */
static char *stack_floor(void) {
    static _Thread_local char *floor;
    if (floor) return floor;
    size_t size = 256 << 10;
    void *low = (void *)((uintptr_t)__builtin_frame_address(0) - size);
#if defined(__APPLE__)
    size = pthread_get_stacksize_np(pthread_self());
    low = (char *)pthread_get_stackaddr_np(pthread_self()) - size;
#elif defined(__linux__)
    pthread_attr_t attributes;
    if (!pthread_getattr_np(pthread_self(), &attributes)) {
        pthread_attr_getstack(&attributes, &low, &size);
        pthread_attr_destroy(&attributes);
    }
    /* The first thread's stack grows on demand, and musl reports only the part that has been used so far.
     * That stack ends with the program's name, and Linux maps nothing else into the 128 MiB below. */
    struct rlimit limit;
    uintptr_t top = getauxval(AT_EXECFN), here = (uintptr_t)__builtin_frame_address(0);
    size_t allowed = getrlimit(RLIMIT_STACK, &limit) ? 0 : limit.rlim_cur < 128 << 20 ? limit.rlim_cur : 128 << 20;
    if (top - here < allowed && size < allowed) low = (void *)(top - allowed), size = allowed;
#endif
    return floor = (char *)low + (size / 2 < STACK_MARGIN ? size / 2 : STACK_MARGIN);
}

static _Thread_local char thread_mark;

int ab_enter(ab_context *cx, ab_run *run, ab_context *parent) {
    if (!run->first_thread) run->first_thread = &thread_mark;
    cx->run = run, cx->in_task = parent != NULL, cx->is_private = cx->turn = 0;
    cx->heap = ab_own_heap(), cx->stack_floor = stack_floor();
    cx->depth = parent ? parent->depth : 0, cx->fuel = FUEL;
    cx->error.kind = cx->error.place = 0, cx->error.row = NULL;
    return cx->heap ? 0 : ab_raise(cx, AB_RUNTIME_ERROR, "can't allocate memory");
}

int ab_raise(ab_context *cx, int kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cx->error.message, sizeof cx->error.message, format, arguments);
    va_end(arguments);
    cx->error.kind = kind;
    cx->error.probed = kind == AB_RECURSION_ERROR ? AB_RUNTIME_ERROR : kind < AB_RECURSION_ERROR ? kind : 0;
    return 1;
}

int ab_raise_site(ab_context *cx, int site, int probed, const char *types, const ab_word *row) {
    int words = ab_row_words(types);
    ab_word *kept = ab_new(cx, &cx->error.row, words * sizeof *row);
    if (!kept) return 1;
    if (words) memcpy(kept, row, words * sizeof *row);
    cx->error.kind = AB_SITE_ERROR, cx->error.site = site, cx->error.probed = probed, cx->error.types = types;
    for (; *types; kept += ab_type_words(types), types = ab_next_type(types))
        if (ab_type_owns(types)) ab_retain(kept->p);
    return 1;
}

int ab_no_memory(ab_context *cx) { return ab_raise(cx, AB_RUNTIME_ERROR, "can't allocate memory"); }

/* Python would go on with a longer int, so a handler in the program must not hide this. */
int ab_int_overflow(ab_context *cx) {
    ab_raise(cx, AB_OVERFLOW_ERROR, "an int does not fit in the 64 bits that native code has");
    cx->error.probed = 0;
    return 1;
}

void ab_clear_error(ab_context *cx) {
    if (cx->error.row) ab_release_row(cx->heap, cx->error.types, cx->error.row->words), AB_DROP(cx->error.row);
    cx->error.kind = cx->error.place = 0;
}

i64 ab_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (i64)1000000000 + now.tv_nsec;
}

/* Ask the host whether to stop, if this is the thread that may and some time has passed. */
static void look_up(void *context) {
    ab_context *cx = context;
    ab_run *run = cx->run;
    if (!run->poll || run->first_thread != &thread_mark || run->interrupted) return;
    i64 now = ab_now();
    if (!run->polled) run->polled = now;
    if (now - run->polled < POLL_NANOSECONDS) return;
    run->polled = now;
    if (run->poll(cx)) __atomic_store_n(&run->interrupted, 1, __ATOMIC_RELAXED);
}

int ab_refuel(ab_context *cx) {
    cx->fuel = FUEL;
    look_up(cx);
    int stopped = __atomic_load_n(&cx->run->interrupted, __ATOMIC_RELAXED) || ab_cancelled();
    return stopped && ab_raise(cx, AB_HOST_ERROR, "interrupted");
}

void ab_record(ab_context *cx, int timer, i64 began) {
    struct ab_profile *profile = cx->run->profile;
    i64 duration = ab_now() - began, place = __atomic_fetch_add(&profile->count, 1, __ATOMIC_RELAXED);
    if (place < profile->capacity) {
        memcpy(profile->events + 4 * place, (i64[]){timer, ab_thread_number(), began, duration}, 4 * sizeof(i64));
    } else {
        __atomic_fetch_add(profile->totals + 2 * timer, 1, __ATOMIC_RELAXED);
        __atomic_fetch_add(profile->totals + 2 * timer + 1, duration, __ATOMIC_RELAXED);
    }
}

int ab_seed(ab_context *cx) {
    ab_run *run = cx->run;
    if (run->seeded) return 0;
    run->generator[1] = 0;
    return !(run->seeded = !run->seed(cx, run->generator));
}

typedef struct {
    ab_context *cx;
    ab_stage_body *body;
    void *frame;
    pthread_mutex_t lock;
    int first_failed;
} stage;

static int run_task(void *shared, int task) {
    stage *s = shared;
    ab_context own;
    if (!ab_enter(&own, s->cx->run, s->cx) && !s->body(&own, s->frame, task)) return 0;
    pthread_mutex_lock(&s->lock);
    if (task < s->first_failed) {
        ab_error later = s->cx->error;
        s->cx->error = own.error, own.error = later, s->first_failed = task;
    }
    pthread_mutex_unlock(&s->lock);
    ab_clear_error(&own);
    return 1;
}

/* The stage's own context collects errors from other threads meanwhile, so waiting uses another. */
static void look_up_waiting(void *run) {
    ab_context own;
    ab_enter(&own, run, NULL);
    look_up(&own);
}

int ab_run_stage(ab_context *cx, const void *graph, ab_stage_body *body, void *frame, i64 saving) {
    stage s = {cx, body, frame, PTHREAD_MUTEX_INITIALIZER, INT32_MAX};
    int outermost = !cx->in_task;
    if (outermost) ab_set_poll(look_up_waiting, cx->run);
    int failed = ab_run_tasks(graph, run_task, &s, saving) >= 0;
    if (outermost) ab_set_poll(NULL, NULL);
    if (!failed && __atomic_load_n(&cx->run->interrupted, __ATOMIC_RELAXED))
        return ab_raise(cx, AB_HOST_ERROR, "interrupted");
    return failed;
}

typedef struct {
    ab_kernel_body *body;
    const ab_word *arguments;
    i64 extent, length;
    ab_word *partial;
    int folds;
} split;

static void run_chunk(void *shared, int64_t chunk) {
    const split *s = shared;
    i64 low = chunk * s->length, high = s->extent - low < s->length ? s->extent : low + s->length;
    s->body(s->arguments, low, high, s->partial + chunk * s->folds);
}

int ab_split(ab_kernel_body *body, const ab_word *arguments, i64 extent, i64 grain, i64 work, ab_word *partial,
             int folds) {
    i64 chunks = work / CHUNK_NANOSECONDS < AB_MAX_CHUNKS ? work / CHUNK_NANOSECONDS : AB_MAX_CHUNKS;
    if (chunks < 2 || extent <= grain) return body(arguments, 0, extent, partial), 1;
    split s = {body, arguments, extent, ((extent - 1) / chunks / grain + 1) * grain, partial, folds};
    chunks = (extent - 1) / s.length + 1;
    ab_parallel(run_chunk, &s, chunks, SLOWDOWN * work);
    return chunks;
}

int ab_int_pow(ab_context *cx, i64 a, i64 b, i64 *result) {
    if (b < 0 && !a) return ab_raise(cx, AB_ZERO_DIVISION_ERROR, "0.0 cannot be raised to a negative power");
    if (b < 0)
        return ab_raise(cx, AB_VALUE_ERROR, "%lld ** %lld is not of type int, as the graph needs it to be",
                        (long long)a, (long long)b);
    for (*result = 1; b; b >>= 1)
        if (((b & 1) && __builtin_mul_overflow(*result, a, result)) || (b > 1 && __builtin_mul_overflow(a, a, &a)))
            return ab_int_overflow(cx);
    return 0;
}

int ab_int_shl(ab_context *cx, i64 a, i64 b, i64 *result) {
    if (b < 0) return ab_raise(cx, AB_VALUE_ERROR, "negative shift count");
    *result = b < 64 ? (i64)((uint64_t)a << b) : 0;
    return a && (b > 63 || *result >> b != a) ? ab_int_overflow(cx) : 0;
}

int ab_float_pow(ab_context *cx, f64 a, f64 b, f64 *result) {
    *result = pow(a, b);
    if (isfinite(*result) || !isfinite(a) || !isfinite(b)) return 0;
    if (a == 0) return ab_raise(cx, AB_ZERO_DIVISION_ERROR, "0.0 cannot be raised to a negative power");
    if (isinf(*result)) return ab_raise(cx, AB_OVERFLOW_ERROR, "Numerical result out of range");
    return ab_raise(cx, AB_VALUE_ERROR, "%g ** %g is not of type float, as the graph needs it to be", a, b);
}

int ab_not_an_int(ab_context *cx, f64 x) {
    if (isnan(x)) return ab_raise(cx, AB_VALUE_ERROR, "cannot convert float NaN to integer");
    return isinf(x) ? ab_raise(cx, AB_OVERFLOW_ERROR, "cannot convert float infinity to integer") : ab_int_overflow(cx);
}

int ab_math_failed(ab_context *cx, f64 result, f64 a, f64 b, int overflows) {
    if (isnan(result) ? isnan(a) || isnan(b) : !isfinite(a) || !isfinite(b)) return 0;
    if (isinf(result) && overflows) return ab_raise(cx, AB_OVERFLOW_ERROR, "math range error");
    return ab_raise(cx, AB_VALUE_ERROR, "math domain error");
}
