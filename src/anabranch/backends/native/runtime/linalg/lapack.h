/* The LAPACK of the process, if it has one, behind functions that hide its float type, integer width and workspaces. */
#ifndef AB_LAPACK_H
#define AB_LAPACK_H

#include <stdint.h>
#include <stdlib.h>

/* In the order of `_ROUTINES` in host/lapack.py. */
#define AB_LAPACK_ROUTINES(X) X(potrf) X(getrf) X(getrs) X(trsm) X(geqrf) X(orgqr) X(gelsy) X(syevd) X(gesdd)
#define AB_LAPACK_NUMBER(name) AB_##name,
enum { AB_LAPACK_ROUTINES(AB_LAPACK_NUMBER) AB_LAPACK_COUNT };

typedef struct {
    void *routines[AB_LAPACK_COUNT][2]; /* For float, then for double. */
    int64_t integer_bytes;
    int (*max_threads)(void), (*set_local_threads)(int); /* MKL's, or null. */
} ab_lapack;

/* The host may replace the table, and keeps every table alive. */
void ab_use_lapack(const ab_lapack *table);
/* Null if there is none that takes these sizes. */
const ab_lapack *ab_find_lapack(int64_t m, int64_t n, int64_t r);

/* Each works on one matrix, by columns and in place, as the routine of its name does. `wide` means double.
 * Those that return an int give 0, or -1 when memory runs out. */
void ab_potrf(const ab_lapack *, int wide, int64_t n, void *a, int32_t *info);
int ab_getrf(const ab_lapack *, int wide, int64_t m, int64_t n, void *a, int32_t *pivots, int32_t *info);
int ab_getrs(const ab_lapack *, int wide, int transposed, int64_t n, int64_t r, const void *lu, const int32_t *pivots,
             int64_t pivot_stride, void *b);
void ab_trsm(const ab_lapack *, int wide, int upper, int transposed, int unit, int64_t n, int64_t r, const void *a,
             void *b);
int ab_geqrf(const ab_lapack *, int wide, int64_t m, int64_t n, void *a, void *tau);
int ab_orgqr(const ab_lapack *, int wide, int64_t m, int64_t n, int64_t k, void *a, const void *tau);
/* The columns of b are as long as the larger of m and n. */
int ab_gelsy(const ab_lapack *, int wide, int64_t m, int64_t n, int64_t r, void *a, void *b, const void *rcond,
             int32_t *rank);
int ab_syevd(const ab_lapack *, int wide, int vectors, int upper, int64_t n, void *a, void *values, int32_t *info);
int ab_gesdd(const ab_lapack *, int wide, int vectors, int64_t m, int64_t n, void *a, void *values, void *u, void *vh,
             int32_t *info);

/* Working memory, which is on the stack where that is enough. */
typedef struct {
    void *heap;
    _Alignas(64) char stack[8192];
} ab_workspace;

/* Call it once, and then `free(workspace->heap)`. It gives null when memory runs out. */
static inline void *ab_reserve(ab_workspace *workspace, int64_t count, int64_t size) {
    workspace->heap = 0;
    if (count > (INT64_MAX - 64) / size) return 0;
    if (count * size <= (int64_t)sizeof workspace->stack) return workspace->stack;
    return workspace->heap = aligned_alloc(64, (count * size + 63) & -64);
}

#endif
