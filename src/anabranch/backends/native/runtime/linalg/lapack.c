/* Calls of LAPACK. One copy per process.
 *
 * An integer is passed as the address of an int64_t, whose first half a LAPACK with 32-bit integers reads and writes.
 * After the last argument, Fortran takes the length of each letter.
 */
#include <string.h>

#include "lapack.h"
#include "linalg.h"
#include "thread_pool.h"

/* An export links with a LAPACK only if it is built with one. */
#ifdef AB_LINKS_LAPACK
#define DECLARE(name) void s##name##_(void), d##name##_(void);
#define BOTH(name) {(void *)s##name##_, (void *)d##name##_},
AB_LAPACK_ROUTINES(DECLARE)
static const ab_lapack linked = {{AB_LAPACK_ROUTINES(BOTH)}, 4};
static const ab_lapack *current = &linked;
#else
static const ab_lapack *current;
#endif

void ab_use_lapack(const ab_lapack *table) { __atomic_store_n(&current, table, __ATOMIC_RELEASE); }

const ab_lapack *ab_find_lapack(int64_t m, int64_t n, int64_t r) {
    return (m | n | r) >> 31 || !m || !n ? 0 : __atomic_load_n(&current, __ATOMIC_ACQUIRE);
}

typedef const void *P;
#define LETTER ((size_t)1)

/* MKL would take as many threads as PyTorch has, which may be more than ours. Gives the setting to restore. */
static int limit_threads(const ab_lapack *l) {
    return l->max_threads && l->max_threads() > ab_threads() ? l->set_local_threads(ab_threads()) : -1;
}

#define CALL(name, parameters, ...)                                                                                    \
    do {                                                                                                               \
        int before = limit_threads(l);                                                                                 \
        ((void(*) parameters)l->routines[AB_##name][wide])(__VA_ARGS__);                                               \
        if (before >= 0) l->set_local_threads(before);                                                                 \
    } while (0)

typedef union {
    float narrow;
    double wide;
} number;

/* The length of workspace that a query asked for, or -1 if this LAPACK's integers cannot hold it. */
static int64_t asked(const ab_lapack *l, int wide, number answer) {
    double length = wide ? answer.wide : answer.narrow * (1 + 0x1p-23);
    return length < 0 || (l->integer_bytes == 4 && length > INT32_MAX) ? -1 : length < 1 ? 1 : length;
}

/* Room for some floats, after room for some integers. Gives the latter. */
static void *reserve(ab_workspace *space, int64_t integers, int wide, int64_t floats, void **work) {
    int64_t first = (8 * integers + 63) & -64;
    space->heap = 0;
    char *start = floats < 0 ? 0 : ab_reserve(space, first + floats * (4 << wide), 1);
    *work = start ? start + first : 0;
    return start;
}

void ab_potrf(const ab_lapack *l, int wide, int64_t n, void *a, int32_t *info) {
    int64_t status = 0;
    CALL(potrf, (P, P, P, P, P, size_t), "L", &n, a, &n, &status, LETTER);
    *info = status;
}

int ab_getrf(const ab_lapack *l, int wide, int64_t m, int64_t n, void *a, int32_t *pivots, int32_t *info) {
    ab_workspace space;
    int64_t status = 0, k = m < n ? m : n, *longer = ab_reserve(&space, k, 8);
    if (!longer) return -1;
    CALL(getrf, (P, P, P, P, P, P), &m, &n, a, &m, l->integer_bytes == 8 ? (P)longer : pivots, &status);
    for (int64_t i = 0; l->integer_bytes == 8 && i < k; i++) pivots[i] = longer[i];
    return *info = status, free(space.heap), 0;
}

int ab_getrs(const ab_lapack *l, int wide, int transposed, int64_t n, int64_t r, const void *lu, const int32_t *pivots,
             int64_t pivot_stride, void *b) {
    ab_workspace space;
    int64_t status = 0;
    char *order = ab_reserve(&space, n + 1, 8);
    if (!order) return -1;
    for (int64_t i = 0; i < n; i++) {
        int64_t pivot = pivots[i * pivot_stride];
        memcpy(order + i * l->integer_bytes, &(int64_t){pivot < 1 || pivot > n ? i + 1 : pivot}, 8);
    }
    CALL(getrs, (P, P, P, P, P, P, P, P, P, size_t), transposed ? "T" : "N", &n, &r, lu, &n, order, b, &n, &status,
         LETTER);
    return free(space.heap), 0;
}

void ab_trsm(const ab_lapack *l, int wide, int upper, int transposed, int unit, int64_t n, int64_t r, const void *a,
             void *b) {
    number one = wide ? (number){.wide = 1} : (number){.narrow = 1};
    CALL(trsm, (P, P, P, P, P, P, P, P, P, P, P, size_t, size_t, size_t, size_t), "L", upper ? "U" : "L",
         transposed ? "T" : "N", unit ? "U" : "N", &n, &r, &one, a, &n, b, &n, LETTER, LETTER, LETTER, LETTER);
}

/* Each of the rest asks how much workspace it wants, and is then called with that. */
#define WITH_WORKSPACE(integer_count, call)                                                                            \
    ab_workspace space;                                                                                                \
    number answer = {0};                                                                                               \
    int64_t status = 0, length = -1, no_integers = 0;                                                                  \
    void *work = &answer, *integers = &no_integers;                                                                    \
    call;                                                                                                              \
    int64_t count = integer_count;                                                                                     \
    if (!(integers = reserve(&space, count, wide, length = asked(l, wide, answer), &work))) return -1;                 \
    memset(integers, 0, 8 * count);                                                                                    \
    call;                                                                                                              \
    free(space.heap)

int ab_geqrf(const ab_lapack *l, int wide, int64_t m, int64_t n, void *a, void *tau) {
    WITH_WORKSPACE(0, CALL(geqrf, (P, P, P, P, P, P, P, P), &m, &n, a, &m, tau, work, &length, &status));
    return 0;
}

int ab_orgqr(const ab_lapack *l, int wide, int64_t m, int64_t n, int64_t k, void *a, const void *tau) {
    WITH_WORKSPACE(0, CALL(orgqr, (P, P, P, P, P, P, P, P, P), &m, &n, &k, a, &m, tau, work, &length, &status));
    return 0;
}

int ab_gelsy(const ab_lapack *l, int wide, int64_t m, int64_t n, int64_t r, void *a, void *b, const void *rcond,
             int32_t *rank) {
    int64_t found = 0, longest = m > n ? m : n;
    WITH_WORKSPACE(n, CALL(gelsy, (P, P, P, P, P, P, P, P, P, P, P, P, P), &m, &n, &r, a, &m, b, &longest, integers,
                           rcond, &found, work, &length, &status));
    return *rank = (int32_t)status ? -1 : found, 0;
}

int ab_syevd(const ab_lapack *l, int wide, int vectors, int upper, int64_t n, void *a, void *values, int32_t *info) {
    int64_t integer_length = -1;
    WITH_WORKSPACE(integer_length = no_integers > 1 ? no_integers : 1,
                   CALL(syevd, (P, P, P, P, P, P, P, P, P, P, P, size_t, size_t), &"NV"[!!vectors], &"LU"[upper],
                        &n, a, &n, values, work, &length, integers, &integer_length, &status, LETTER, LETTER));
    return *info = status, 0;
}

int ab_gesdd(const ab_lapack *l, int wide, int vectors, int64_t m, int64_t n, void *a, void *values, void *u, void *vh,
             int32_t *info) {
    int64_t k = m < n ? m : n, rows = vectors == AB_FULL_VECTORS ? n : k;
    WITH_WORKSPACE(8 * k, CALL(gesdd, (P, P, P, P, P, P, P, P, P, P, P, P, P, P, size_t), &"NSA"[vectors], &m, &n, a,
                               &m, values, u, &m, vh, &rows, work, &length, integers, &status, LETTER));
    return *info = status, 0;
}
