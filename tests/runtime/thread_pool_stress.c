/* Random nested graphs and loops from several callers at once, against their serial results. Exits with 0 if all agree.
 * Tasks share plain memory, so ThreadSanitizer sees any ordering that the pool fails to give. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "matmul.h"
#include "thread_pool.h"

enum { TASKS = 7, CHUNKS = 9, CALLERS = 3, ROUNDS = 40 };

typedef struct {
    uint64_t seed, values[TASKS];
    int depth, serial, before[TASKS][TASKS];
} program;

static uint64_t mix(uint64_t x) { return (x ^ x >> 29) * 0xBF58476D1CE4E5B9u + 1; }
static void mix_chunk(void *cells, int64_t chunk) { ((uint64_t *)cells)[chunk] = mix(((uint64_t *)cells)[chunk]); }
static uint64_t run_program(uint64_t seed, int depth, int serial);

static int run_task(void *context, int task) {
    program *p = context;
    uint64_t value = mix(p->seed + task), cells[CHUNKS];
    for (int earlier = 0; earlier < task; earlier++)
        if (p->before[earlier][task]) value = mix(value + p->values[earlier]);
    if (p->depth && (value >> 40) % 4 == 0) value = run_program(value, p->depth - 1, p->serial);
    for (int i = 0; i < CHUNKS; i++) cells[i] = value + i;
    if (p->serial) for (int i = 0; i < CHUNKS; i++) mix_chunk(cells, i);
    else ab_parallel(mix_chunk, cells, CHUNKS, 0);
    for (int i = 0; i < CHUNKS; i++) value += cells[i];
    p->values[task] = value;
    return (value >> 40) % 23 == 0;
}

static uint64_t run_program(uint64_t seed, int depth, int serial) {
    program p = {.seed = seed, .depth = depth, .serial = serial};
    ab_task tasks[TASKS] = {{0}};
    int32_t successors[TASKS * TASKS], edges = 0;
    for (int task = 0; task < TASKS; task++) {
        tasks[task].first = edges;
        tasks[task].priority = (seed = mix(seed)) >> 60;
        for (int later = task + 1; later < TASKS; later++)
            if ((p.before[task][later] = (seed = mix(seed)) >> 62 == 0))
                successors[edges++] = later, tasks[later].waits++;
        tasks[task].last = edges;
    }
    int failed = -1;
    if (!serial) failed = ab_run_tasks(&(ab_task_graph){TASKS, tasks, successors}, run_task, &p, 0);
    for (int task = 0; serial && failed < 0 && task < TASKS; task++)
        if (run_task(&p, task)) failed = task;
    uint64_t result = failed;
    for (int task = 0; task < (failed < 0 ? TASKS : failed); task++) result = mix(result + p.values[task]);
    return result;
}

/* Task 1 fails; those after it have the higher priority, and never end unless they are cancelled. */
static int fail_or_spin(void *context, int task) {
    while (task > 1 && !ab_cancelled()) {}
    return task > 0;
}

static int failure_stops_endless_tasks(void) {
    ab_task tasks[] = {{0, 0, 1, 0}, {1, 1, 1, 0}, {0, 1, 1, 9}, {0, 1, 1, 9}, {0, 1, 1, 9}, {0, 1, 1, 9}};
    return ab_run_tasks(&(ab_task_graph){6, tasks, (int32_t[]){1}}, fail_or_spin, NULL, 0) == 1;
}

static int product_is_right(int m, int transposed) {
    enum { N = 300, K = 260 };
    float *a = malloc(4 * m * K), *b = malloc(4 * K * N), *c = malloc(4 * m * N);
    for (int i = 0; i < m * K; i++) a[i] = 2;
    for (int i = 0; i < K * N; i++) b[i] = 3;
    int right = !ab_matmul_f32(&(ab_product){m, N, K, a, K, 1, b, transposed ? 1 : N, transposed ? K : 1, c, N});
    for (int i = 0; i < m * N; i++) right &= c[i] == 6 * K;
    free(a), free(b), free(c);
    return right;
}

static void *call(void *first) {
    for (uint64_t seed = (uintptr_t)first; seed < (uintptr_t)first + ROUNDS; seed++)
        if (run_program(seed, 5, 0) != run_program(seed, 5, 1)) return "a graph differs from its serial run";
    if (!product_is_right(1, 0) || !product_is_right(3, 1) || !product_is_right(50, 0)) return "a product is wrong";
    return NULL;
}

int main(void) {
    for (int round = 0; round < 6; round++) {
        pthread_t callers[CALLERS];
        ab_set_threads((int[]){4, 1, 2}[round % 3]);
        ab_set_test_mode(1, round / 3);
        void *fault = call(NULL);
        if (round < 3 && !failure_stops_endless_tasks()) fault = "the wrong failure was reported";
        for (uintptr_t i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, (void *)(1000 * (i + round)));
        for (int i = 0; i < CALLERS; i++) {
            void *found;
            pthread_join(callers[i], &found);
            if (found) fault = found;
        }
        if (fault) return fprintf(stderr, "round %d: %s\n", round, (char *)fault), 1;
    }
    return 0;
}
