/* The thread pool. One copy per process.
 *
 * All sharing goes through offers. A thread opens an offer, works on it, closes it, and waits for its visitors to
 * leave; so nobody ever waits for a thread that has not turned up. The outermost loop or graph of a caller is offered
 * to the pool. Loops and graphs inside its tasks are offered to the members that find no task to run.
 */
#define _GNU_SOURCE
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { GRAPH_LEVELS = 3, LOOP_LEVEL = GRAPH_LEVELS, WORKER_STACK = 16 << 20, CACHE_LINE = 64 };
/* A waiting thread spins, then yields its core, and then sleeps. */
enum { SPINS = 1000, YIELDS = 3000, NAP_NANOSECONDS = 100000 };

/* Does what work there is now, and tells whether there was any. */
typedef int helper(void *job);

/* The gate counts visitors below OPEN, and openings above it. */
#define OPEN ((uint64_t)1 << 16)
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t gate;
    helper *help;
    void *job;
} offer;

static struct {
    _Atomic int threads, hand_off, sleepers;
    _Atomic uint64_t seed;
    ab_openmp_parallel *openmp;
    int (*openmp_threads)(void), (*openmp_number)(void);
    _Alignas(CACHE_LINE) _Atomic int busy; /* Its holder may change the next two. */
    int workers;
    _Alignas(CACHE_LINE) _Atomic int members;
    offer outermost, inner[AB_MAX_THREADS][GRAPH_LEVELS + 1];
} pool;

static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;
static pthread_once_t prepared = PTHREAD_ONCE_INIT;
static pthread_key_t scratch_key;

typedef struct graph_run graph_run;

/* A task that some thread is running. */
typedef struct {
    graph_run *run;
    int task;
} turn;

static _Thread_local struct {
    int number, in_pool, in_loop, graphs;
    turn current;
    void (*poll)(void *);
    void *poll_context;
    void *scratch[AB_SCRATCH_SLOTS];
    size_t scratch_bytes[AB_SCRATCH_SLOTS];
} self;

#define PEEK(place) atomic_load_explicit(&(place), memory_order_relaxed)

static void back_off(int *rounds) {
    if (*rounds < SPINS) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    } else if (*rounds < SPINS + YIELDS) {
        sched_yield();
    } else {
        nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
        return;
    }
    ++*rounds;
}

/* ---- Offers ---- */

static void open_offer(offer *o, helper *help, void *job) {
    o->help = help;
    o->job = job;
    atomic_fetch_add(&o->gate, 3 * OPEN);
}

static void close_offer(offer *o) {
    uint64_t gate = atomic_fetch_sub(&o->gate, OPEN);
    for (int rounds = 0; gate & (OPEN - 1); gate = atomic_load(&o->gate)) back_off(&rounds);
}

static int visit(offer *o) {
    for (uint64_t gate = PEEK(o->gate); gate & OPEN;) {
        if (atomic_compare_exchange_weak(&o->gate, &gate, gate + 1)) {
            int worked = o->help(o->job);
            atomic_fetch_sub(&o->gate, 1);
            return worked;
        }
    }
    return 0;
}

/* ---- Members ---- */

static void after_fork(void) {
    pool.openmp = NULL;
    pool.busy = pool.sleepers = pool.workers = 0;
    memset(&pool.outermost, 0, sizeof pool.outermost);
    memset(pool.inner, 0, sizeof pool.inner);
    pthread_mutex_init(&sleep_lock, NULL);
    pthread_cond_init(&wake_up, NULL);
}

static void release_scratch(void *blocks) {
    for (int slot = 0; slot < AB_SCRATCH_SLOTS; slot++) free(((void **)blocks)[slot]);
    free(blocks);
}

static void prepare(void) {
    pthread_atfork(NULL, NULL, after_fork);
    pthread_key_create(&scratch_key, release_scratch);
}

static uint64_t openings(void) { return atomic_load(&pool.outermost.gate) / (2 * OPEN); }

static void *work_for_ever(void *number) {
    self.number = (int)(intptr_t)number;
    self.in_pool = 1;
    for (uint64_t seen = 0;;) {
        int rounds = self.number < PEEK(pool.members) ? 0 : SPINS + YIELDS;
        while (openings() == seen && rounds < SPINS + YIELDS) back_off(&rounds);
        if (openings() == seen) {
            pthread_mutex_lock(&sleep_lock);
            pool.sleepers++;
            while (openings() == seen) pthread_cond_wait(&wake_up, &sleep_lock);
            pool.sleepers--;
            pthread_mutex_unlock(&sleep_lock);
        }
        seen = openings();
        visit(&pool.outermost);
    }
    return NULL;
}

/* Workers inherit the caller's affinity, and take no signals. If one cannot start, the others do its share. */
static void hire(int workers) {
    sigset_t all, before;
    pthread_attr_t attributes;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, WORKER_STACK);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    while (pool.workers < workers && !pthread_create(&thread, &attributes, work_for_ever, (char *)1 + pool.workers))
        pool.workers++;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

typedef struct {
    helper *help;
    void *job;
} errand;

static int help_if_member(void *context) {
    const errand *e = context;
    return self.number < PEEK(pool.members) && e->help(e->job);
}

static void help_as_openmp_member(void *context) {
    const errand *e = context;
    self.number = pool.openmp_number();
    self.in_pool = 1;
    e->help(e->job);
    self.number = self.in_pool = 0;
}

/* Run `help` here, and on each other member that turns up. Gives 0, having done nothing, if the pool is busy. */
static int call_pool(helper *help, void *job, int members) {
    pthread_once(&prepared, prepare);
    if (PEEK(pool.busy) || atomic_exchange(&pool.busy, 1)) return 0;
    errand e = {help, job};
    if (PEEK(pool.members) != members) pool.members = members;
    if (pool.openmp && pool.openmp_threads() == members) {
        pool.openmp(help_as_openmp_member, &e, members, 0);
    } else {
        if (pool.workers < members - 1) hire(members - 1);
        open_offer(&pool.outermost, help_if_member, &e);
        if (pool.sleepers) {
            pthread_mutex_lock(&sleep_lock);
            pthread_cond_broadcast(&wake_up);
            pthread_mutex_unlock(&sleep_lock);
        }
        self.in_pool = 1;
        help(job);
        self.in_pool = 0;
        close_offer(&pool.outermost);
    }
    atomic_store_explicit(&pool.busy, 0, memory_order_release);
    return 1;
}

/* How many threads should share this much work. */
static int sharers(int64_t work) {
    if (self.in_loop || (work < AB_HAND_OFF_WORK && !PEEK(pool.hand_off))) return 1;
    return self.in_pool ? PEEK(pool.members) : ab_threads();
}

/* ---- Loops ---- */

typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    int64_t end;
} share;

typedef struct {
    ab_chunk_body *body;
    void *context;
    int count;
    share *shares;
} loop_run;

static int run_chunks(void *job) {
    const loop_run loop = *(loop_run *)job;
    int worked = 0;
    self.in_loop = 1;
    for (int i = 0; i < loop.count; i++) {
        share *s = &loop.shares[(self.number + i) % loop.count];
        for (int64_t chunk; PEEK(s->next) < s->end && (chunk = s->next++) < s->end; worked = 1)
            loop.body(loop.context, chunk);
    }
    self.in_loop = 0;
    return worked;
}

static int share_loop(ab_chunk_body *body, void *context, int64_t count, int members) {
    int parts = count < members ? (int)count : members;
    share shares[parts];
    for (int i = 0; i < parts; i++) {
        atomic_init(&shares[i].next, count * i / parts);
        shares[i].end = count * (i + 1) / parts;
    }
    loop_run loop = {body, context, parts, shares};
    if (!self.in_pool) return call_pool(run_chunks, &loop, members);
    offer *o = &pool.inner[self.number][LOOP_LEVEL];
    open_offer(o, run_chunks, &loop);
    run_chunks(&loop);
    close_offer(o);
    return 1;
}

void ab_parallel(ab_chunk_body *body, void *context, int64_t count, int64_t work) {
    int members = count > 1 ? sharers(work) : 1;
    if (members == 1 || !share_loop(body, context, count, members))
        for (int64_t chunk = 0; chunk < count; chunk++) body(context, chunk);
}

/* ---- Graphs ---- */

enum { RUNNING = -1, ENDED = -2 };

struct graph_run {
    const ab_task_graph *graph;
    ab_task_body *body;
    void *context;
    turn parent;
    pthread_mutex_t lock;
    int32_t *states; /* How many tasks each still waits for, or one of the two above. */
    uint64_t random;
    _Atomic int ready, running;
    _Atomic int earliest; /* The first task that has not ended. */
    _Atomic int failed; /* The first task that failed, or the count. */
};

/* The critical path goes first, except that the earliest task never waits: later ones may be loops that only end
 * when its failure cancels them. */
static int choose(graph_run *run) {
    int best = -1, seen = 0;
    if (!run->random && run->earliest < run->failed && run->states[run->earliest] == 0) return run->earliest;
    for (int task = run->earliest; task < run->failed && seen < run->ready; task++) {
        if (run->states[task] != 0) continue;
        seen++;
        if (run->random) {
            run->random = run->random * 6364136223846793005u + 1442695040888963407u;
            if ((run->random >> 33) % seen == 0) best = task;
        } else if (best < 0 || run->graph->tasks[task].priority > run->graph->tasks[best].priority) {
            best = task;
        }
    }
    return best;
}

static void finish(graph_run *run, int task, int failed) {
    const ab_task *ended = &run->graph->tasks[task];
    run->states[task] = ENDED;
    if (failed && task < run->failed) run->failed = task;
    for (int edge = ended->first; edge < ended->last; edge++)
        run->ready += !--run->states[run->graph->successors[edge]];
    while (run->earliest < run->failed && run->states[run->earliest] == ENDED) run->earliest++;
    run->running--;
}

static int run_ready_tasks(void *job) {
    graph_run *run = job;
    turn outer = self.current;
    int worked = 0;
    if (!PEEK(run->ready)) return 0;
    pthread_mutex_lock(&run->lock);
    for (int task; (task = choose(run)) >= 0; worked = 1) {
        run->states[task] = RUNNING;
        run->ready--;
        run->running++;
        pthread_mutex_unlock(&run->lock);
        self.current = (turn){run, task};
        int failed = run->body(run->context, task);
        self.current = outer;
        pthread_mutex_lock(&run->lock);
        finish(run, task, failed);
    }
    run->ready = 0; /* Any that are left come after a failure. */
    pthread_mutex_unlock(&run->lock);
    return worked;
}

/* Work until the graph has ended. Inside a task, others' tasks are left alone: one could hold up this one's failure. */
static int see_through(void *job) {
    graph_run *run = job;
    int members = self.in_pool ? PEEK(pool.members) : 0, lowest = self.current.run ? LOOP_LEVEL : 0;
    for (int rounds = 0; run->earliest < run->failed || run->running;) {
        int worked = run_ready_tasks(run);
        for (int other = 0; other < members && !worked; other++)
            for (int level = LOOP_LEVEL; level >= lowest && !worked; level--) worked = visit(&pool.inner[other][level]);
        if (worked) rounds = 0;
        else back_off(&rounds);
        if (rounds >= SPINS + YIELDS && self.poll) self.poll(self.poll_context);
    }
    return 1;
}

static int run_in_order(const ab_task_graph *graph, ab_task_body *body, void *context) {
    for (int task = 0; task < graph->count; task++)
        if (body(context, task)) return task;
    return -1;
}

int ab_run_tasks(const ab_task_graph *graph, ab_task_body *body, void *context, int64_t work) {
    int members = graph->count > 1 && self.graphs < GRAPH_LEVELS ? sharers(work) : 1;
    uint64_t seed = PEEK(pool.seed) ? atomic_fetch_add(&pool.seed, 2) : 0;
    if ((members == 1 && !seed) || graph->count == 0) return run_in_order(graph, body, context);

    int32_t states[graph->count];
    graph_run run = {
        graph, body, context, self.current, PTHREAD_MUTEX_INITIALIZER, states, seed, .failed = graph->count};
    int ready = 0;
    for (int task = 0; task < graph->count; task++) ready += !(states[task] = graph->tasks[task].waits);
    run.ready = ready;
    if (members == 1) {
        run_ready_tasks(&run);
    } else if (self.in_pool) {
        offer *o = &pool.inner[self.number][self.graphs++];
        open_offer(o, run_ready_tasks, &run);
        see_through(&run);
        close_offer(o);
        self.graphs--;
    } else if (!call_pool(see_through, &run, members)) {
        run_ready_tasks(&run);
    }
    pthread_mutex_destroy(&run.lock);
    return run.failed < graph->count ? run.failed : -1;
}

int ab_cancelled(void) {
    for (turn t = self.current; t.run; t = t.run->parent)
        if (PEEK(t.run->failed) < t.task) return 1;
    return 0;
}

/* ---- Settings and scratch memory ---- */

void ab_set_threads(int count) {
    count = count < 1 ? 1 : count > AB_MAX_THREADS ? AB_MAX_THREADS : count;
    if (PEEK(pool.threads) != count) pool.threads = count;
}

int ab_threads(void) { return PEEK(pool.threads) ? PEEK(pool.threads) : 1; }

int ab_thread_number(void) { return self.number; }

void ab_set_poll(void (*poll)(void *context), void *context) {
    self.poll = poll;
    self.poll_context = context;
}

void ab_set_test_mode(int hand_off, uint64_t seed) {
    pool.hand_off = hand_off;
    pool.seed = seed ? seed * 0x9E3779B97F4A7C15u | 1 : 0;
}

void ab_use_openmp(ab_openmp_parallel *parallel, int (*max_threads)(void), int (*thread_number)(void)) {
    pthread_once(&prepared, prepare);
    pool.openmp_threads = max_threads;
    pool.openmp_number = thread_number;
    pool.openmp = parallel;
}

void *ab_scratch(int slot, size_t bytes) {
    if (bytes < self.scratch_bytes[slot]) return self.scratch[slot];
    pthread_once(&prepared, prepare);
    void **blocks = pthread_getspecific(scratch_key);
    if (!blocks && (!(blocks = calloc(AB_SCRATCH_SLOTS, sizeof *blocks)) || pthread_setspecific(scratch_key, blocks))) {
        free(blocks);
        return NULL;
    }
    free(blocks[slot]);
    bytes = (bytes + bytes / 8 + 4096) / 4096 * 4096;
    self.scratch[slot] = blocks[slot] = aligned_alloc(4096, bytes);
    self.scratch_bytes[slot] = blocks[slot] ? bytes : 0;
    return blocks[slot];
}
