/* The thread pool: loops split into chunks, and graphs of tasks.
 *
 * Every function may be called from any thread, from inside a task, and after a fork. When the pool is busy with
 * another caller, the work runs on the calling thread.
 */
#ifndef AB_THREAD_POOL_H
#define AB_THREAD_POOL_H

#include <stddef.h>
#include <stdint.h>

#define AB_MAX_THREADS 256

/* How many threads the process uses. The host sets it, and until then it is 1. */
void ab_set_threads(int count);
int ab_threads(void);

/* Work is counted in nanoseconds of one core, roughly. Less than this is not worth handing to another thread. */
#define AB_HAND_OFF_WORK 12000

/* Call `body(context, chunk)` once for each chunk below `count`, and wait for all. `work` is that of all chunks.
 *
 * Each thread starts on its own run of neighbouring chunks, so a repeated loop finds its data in the same caches.
 * For results that do not depend on the threads, let chunks depend on sizes only, and fold partial sums in order.
 */
typedef void ab_chunk_body(void *context, int64_t chunk);
void ab_parallel(ab_chunk_body *body, void *context, int64_t count, int64_t work);

/* A task waits for `waits` others. Its successors are `successors[first]` up to `successors[last - 1]`. */
typedef struct {
    int32_t waits, first, last;
    int32_t priority; /* Among ready tasks the highest goes first. */
} ab_task;

/* Tasks are numbered in program order, so every edge leads to a higher number. */
typedef struct {
    int32_t count;
    const ab_task *tasks;
    const int32_t *successors;
} ab_task_graph;

/* Call `body(context, task)` for every task, which gives 0 or fails. `work` is the time that overlap could save.
 *
 * Returns -1, or the first task in program order that failed. Then all earlier tasks have run, each later one has
 * either run or not been started, and none is still running.
 */
typedef int ab_task_body(void *context, int task);
int ab_run_tasks(const ab_task_graph *graph, ab_task_body *body, void *context, int64_t work);

/* Whether an earlier task has failed. A loop in a task must ask, and fail: the serial program never reached it. */
int ab_cancelled(void);

/* While this thread waits for others' tasks, it calls `poll(context)` many times a second. NULL stops that. */
void ab_set_poll(void (*poll)(void *context), void *context);

/* Below `ab_threads()`, and different for the threads that work for one caller. The caller's own number is 0. */
int ab_thread_number(void);

/* Memory of the calling thread, aligned for vectors and good until it asks for that slot again. NULL if there is none.
 * A kernel takes what it shares with its chunks from the first slot. */
enum { AB_SHARED_SCRATCH, AB_CHUNK_SCRATCH, AB_PANEL_SCRATCH, AB_SCRATCH_SLOTS };
void *ab_scratch(int slot, size_t bytes);

/* For tests. `hand_off` ignores the estimates of work; a `seed` other than 0 takes ready tasks in random order. */
void ab_set_test_mode(int hand_off, uint64_t seed);

/* Run on this OpenMP team when it has the right size: its idle threads would spin against any other pool. */
typedef void ab_openmp_parallel(void (*body)(void *), void *context, unsigned threads, unsigned flags);
void ab_use_openmp(ab_openmp_parallel *parallel, int (*max_threads)(void), int (*thread_number)(void));

#endif
