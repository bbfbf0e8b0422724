/* QR, least squares, symmetric eigenvalues and singular values: by LAPACK, or in doubles by rotations.c.
 *
 * The signs of eigenvectors and singular vectors depend on every rounding, so those come from LAPACK at any size.
 */
#include <float.h>
#include <math.h>
#include <string.h>

#define AB_UNROLL_SMALL
#include "lapack.h"
#include "linalg.h"
#include "rotations.h"

enum { LARGE_QR = 2049 }; /* Multiplications from which LAPACK is the quicker. */
enum { HAS_NAN = -4 };    /* What `gesdd` reports. */

/* One matrix of a call. */
typedef struct {
    const ab_linalg *p;
    const ab_lapack *lapack;
    int wide;
    int64_t index, m, n, k;
} job;

static double element(const job *j, int operand, int64_t row, int64_t column) {
    const ab_matrices *x = &j->p->operands[operand];
    int64_t at = j->index * x->batch + row * x->row + column * x->column;
    return j->wide ? ((const double *)x->data)[at] : ((const float *)x->data)[at];
}

static void *result(const job *j, int place, int64_t count) {
    return (char *)j->p->results[place] + j->index * count * (4 << j->wide);
}

static int32_t *status(const job *j, int place) { return (int32_t *)j->p->results[place] + j->index; }

static void put(const job *j, void *to, int64_t at, double value) {
    if (j->wide) ((double *)to)[at] = value;
    else ((float *)to)[at] = value;
}

static void put_all(const job *j, int place, int64_t count, const double *values, double scale) {
    for (int64_t i = 0; i < count; i++) put(j, result(j, place, count), i, values ? values[i] * scale : scale);
}

/* An operand in its own type, for LAPACK. */
static void copy(const job *j, int operand, int64_t m, int64_t n, void *to) {
    if (j->wide) ab_copy_matrix_f64(j->p->operands[operand], j->index, m, n, to);
    else ab_copy_matrix_f32(j->p->operands[operand], j->index, m, n, to);
}

/* 0 if all elements are finite, NaN if one is NaN, and else infinity. Some LAPACKs never return from those. */
static double worst(const job *j, const void *a, int64_t count) {
    int has_nan = 0, has_infinity = 0;
    for (int64_t i = 0; i < count; i++) {
        double x = j->wide ? ((const double *)a)[i] : ((const float *)a)[i];
        has_nan |= x != x, has_infinity |= fabs(x) == INFINITY;
    }
    return has_nan ? NAN : has_infinity ? INFINITY : 0;
}

/* Divide by a power of two, so that the largest element is near 1. Gives that power, or NaN, or infinity. */
static double normalise(int64_t count, double *a) {
    double largest = 0;
    for (int64_t i = 0; i < count; i++) largest = fabs(a[i]) > largest || isnan(a[i]) ? fabs(a[i]) : largest;
    if (!isfinite(largest)) return largest;
    if (largest == 0 || (largest > 0x1p-30 && largest < 0x1p30)) return 1;
    double scale = ldexp(1, ilogb(largest));
    for (int64_t i = 0; i < count; i++) a[i] /= scale;
    return scale;
}

/* An operand or its transpose, as normalised doubles. */
static double load(const job *j, int operand, int64_t m, int64_t n, int transposed, double *to) {
    for (int64_t row = 0; row < m; row++)
        for (int64_t column = 0; column < n; column++)
            to[transposed ? row * n + column : column * m + row] = element(j, operand, row, column);
    return normalise(m * n, to);
}

static int64_t vector_count(const job *j, int64_t full) {
    return j->p->vectors == AB_FULL_VECTORS ? full : j->p->vectors ? j->k : 0;
}

static double epsilon(const job *j) { return (j->wide ? DBL_EPSILON : FLT_EPSILON) / 2; }

static int is_small(const job *j, int64_t columns) { return (double)j->m * j->k * columns < LARGE_QR; }

/* Each method is given working memory. It gives 0, -1 when memory runs out, or UNDECIDED to leave it to the next. */
enum { UNDECIDED = 1 };

static int own_qr(const job *j, double *a) {
    int64_t m = j->m, n = j->n, k = j->k, count = vector_count(j, m);
    double *tau = a + m * n, *q = tau + k, scale = load(j, 0, m, n, 0, a);
    int is_doubtful = ab_householder(m, n, a, tau, j->wide ? AB_DOUBT_f64 : AB_DOUBT_f32) || !isfinite(scale);
    if (is_doubtful && j->lapack) return UNDECIDED;
    ab_form_q(m, count, k, a, tau, q);
    for (int64_t column = 0; column < n && isfinite(scale); column++)
        for (int64_t row = 0; row <= column && row < m; row++) a[column * m + row] *= scale;
    put_all(j, 0, m * count, q, 1), put_all(j, 1, m * n, a, 1), put_all(j, 2, k, tau, 1);
    return 0;
}

static int lapack_qr(const job *j, void *unused) {
    int64_t m = j->m, count = vector_count(j, m);
    void *q = result(j, 0, m * count), *a = result(j, 1, m * j->n), *tau = result(j, 2, j->k);
    copy(j, 0, m, j->n, a);
    if (ab_geqrf(j->lapack, j->wide, m, j->n, a, tau)) return -1;
    if (!count) return 0;
    memcpy(q, a, m * j->k * (4 << j->wide));
    return ab_orgqr(j->lapack, j->wide, m, count, j->k, q, tau);
}

static int own_eigh(const job *j, double *a) {
    int64_t n = j->n;
    double *values = a + n * n, *work = values + n, *vectors = j->p->vectors ? work + 3 * n : 0;
    for (int64_t column = 0; column < n; column++)
        for (int64_t row = 0; row < n; row++)
            a[column * n + row] = (j->p->upper ? row <= column : row >= column) ? element(j, 0, row, column) : 0;
    double scale = normalise(n * n, a);
    if (!isfinite(scale) && j->lapack) return UNDECIDED;
    int failed = !isfinite(scale) || ab_symmetric_eigen(n, a, j->p->upper, epsilon(j), values, vectors, work);
    *status(j, 2) = failed && !isinf(scale);
    put_all(j, 0, n, failed ? 0 : values, failed ? NAN : scale);
    put_all(j, 1, n * vector_count(j, n), failed ? 0 : vectors, failed ? NAN : 1);
    return 0;
}

static int lapack_eigh(const job *j, void *work) {
    void *a = j->p->vectors ? result(j, 1, j->n * j->n) : work;
    copy(j, 0, j->n, j->n, a);
    return ab_syevd(j->lapack, j->wide, j->p->vectors, j->p->upper, j->n, a, result(j, 0, j->n), status(j, 2));
}

static int fail_svd(const job *j, int code) {
    put_all(j, 0, j->m * vector_count(j, j->m), 0, NAN), put_all(j, 1, j->k, 0, NAN);
    put_all(j, 2, j->n * vector_count(j, j->n), 0, NAN);
    return *status(j, 3) = code, 0;
}

/* A wide matrix is transposed, which exchanges its left and right vectors. */
static int own_svd(const job *j, double *a) {
    int64_t m = j->m, n = j->n, k = j->k, length = m + n - k;
    int64_t count = vector_count(j, length), rows = vector_count(j, n);
    double *values = a + m * n, *shorter = values + k, *longer = shorter + k * k, *work = longer + length * count;
    double scale = load(j, 0, m, n, m < n, a), *u = m < n ? shorter : longer, *v = m < n ? longer : shorter;
    if (!isfinite(scale)) return fail_svd(j, isnan(scale) ? HAS_NAN : 0);
    if (ab_singular(length, k, a, m < n, epsilon(j), values, count, longer, shorter, work)) return fail_svd(j, 1);
    put_all(j, 0, m * vector_count(j, m), u, 1), put_all(j, 1, k, values, scale);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < n; column++)
            put(j, result(j, 2, rows * n), column * rows + row, v[row * n + column]);
    return *status(j, 3) = 0, 0;
}

static int lapack_svd(const job *j, void *a) {
    int64_t m = j->m, n = j->n;
    void *u = result(j, 0, m * vector_count(j, m)), *vh = result(j, 2, n * vector_count(j, n));
    copy(j, 0, m, n, a);
    double found = worst(j, a, m * n);
    if (found != 0) return fail_svd(j, isnan(found) ? HAS_NAN : 0);
    return ab_gesdd(j->lapack, j->wide, j->p->vectors, m, n, a, result(j, 1, j->k), u, vh, status(j, 3));
}

/* An upper bound on the condition number of the triangle of a QR factorisation. */
static double condition(int64_t m, int64_t n, const double *a, double *x) {
    double size = 0, inverse_size = 0;
    for (int64_t column = 0; column < n; column++) {
        for (int64_t row = 0; row <= column; row++) x[row] = row == column;
        ab_substitute_f64(column + 1, a, 1, m, 1, 0, x);
        for (int64_t row = 0; row <= column; row++)
            size += a[column * m + row] * a[column * m + row], inverse_size += x[row] * x[row];
    }
    return sqrt(size * inverse_size);
}

static int fail_least_squares(const job *j) { return put_all(j, 0, j->n * j->p->r, 0, NAN), *status(j, 1) = -1, 0; }

/* By QR where the rank is clearly full, and else by singular values. */
static int own_least_squares(const job *j, double *a) {
    int64_t m = j->m, n = j->n, k = j->k, r = j->p->r, rank = 0;
    double *b = a + m * n, *x = b + m * r, *values = x + n * r, *shorter = values + k;
    double *longer = shorter + k * k, *work = longer + m * n;
    double scale = load(j, 0, m, n, 0, a), b_scale = load(j, 1, m, r, 0, b), rcond = element(j, 2, 0, 0);
    if (!isfinite(scale)) return fail_least_squares(j);
    if (!isfinite(b_scale) && j->lapack) return UNDECIDED;
    if (m >= n && (ab_householder(m, n, a, values, 0), condition(m, n, a, work) * rcond < 0.25)) {
        for (double *column = b, *to = x; column < x; column += m, to += n) {
            ab_reflect_all(m, n, a, values, column);
            ab_substitute_f64(n, a, 1, m, 1, 0, column);
            memcpy(to, column, n * sizeof *to);
        }
        return put_all(j, 0, n * r, m ? x : 0, m ? b_scale / scale : 0), *status(j, 1) = n, 0;
    }
    if (j->lapack) return UNDECIDED;
    double *u = m < n ? shorter : longer, *v = m < n ? longer : shorter;
    load(j, 0, m, n, m < n, a);
    if (ab_singular(m + n - k, k, a, m < n, epsilon(j), values, k, longer, shorter, work)) return fail_least_squares(j);
    memset(x, 0, n * r * sizeof *x);
    for (; rank < k && values[rank] > fmax(rcond, 0) * values[0]; rank++)
        for (int64_t column = 0; column < r; column++) {
            double share = 0;
            for (int64_t row = 0; row < m; row++) share += u[rank * m + row] * b[column * m + row];
            ab_eliminate_f64(n, -share / values[rank], v + rank * n, x + column * n);
        }
    return put_all(j, 0, n * r, x, b_scale / scale), *status(j, 1) = rank, 0;
}

static int lapack_least_squares(const job *j, void *a) {
    int64_t m = j->m, n = j->n, r = j->p->r, size = 4 << j->wide, length = m + n - j->k;
    char *b = (char *)a + ((m * n * size + 63) & -64);
    double rcond;
    copy(j, 0, m, n, a), copy(j, 2, 1, 1, &rcond);
    if (worst(j, a, m * n) != 0) return fail_least_squares(j);
    for (int64_t column = 0; column < r; column++)
        for (int64_t row = 0; row < length; row++)
            put(j, b, column * length + row, row < m ? element(j, 1, row, column) : 0);
    if (ab_gelsy(j->lapack, j->wide, m, n, r, a, b, &rcond, status(j, 1))) return -1;
    for (int64_t column = 0; column < r; column++)
        memcpy((char *)result(j, 0, n * r) + column * n * size, b + column * length * size, n * size);
    return 0;
}

static job first_job(const ab_linalg *p, int wide) {
    return (job){p, ab_find_lapack(p->m, p->n, p->r), wide, 0, p->m, p->n, p->m < p->n ? p->m : p->n};
}

/* The own method goes first if it is `preferred`. Each comes with the number of elements that it works in. */
static int run(job j, int preferred, int (*own)(const job *, double *), int64_t own_room,
               int (*lapack)(const job *, void *), int64_t lapack_room) {
    ab_workspace space;
    int tries_own = preferred || !j.lapack, failed = 0;
    void *work = ab_reserve(&space, lapack_room + (tries_own ? own_room : 0), tries_own || j.wide ? 8 : 4);
    if (!work) return -1;
    for (; j.index < j.p->batch && !failed; j.index++)
        if (!tries_own || (failed = own(&j, work)) == UNDECIDED) failed = lapack(&j, work);
    return free(space.heap), failed;
}

static int qr(job j) {
    int64_t count = vector_count(&j, j.m);
    return run(j, is_small(&j, j.n + count), own_qr, j.m * (j.n + count) + j.k, lapack_qr, 0);
}

static int eigh(job j) {
    int64_t room = j.n * (j.n + 4 + vector_count(&j, j.n));
    return run(j, !j.p->vectors && is_small(&j, j.n), own_eigh, room, lapack_eigh, j.p->vectors ? 0 : j.n * j.n);
}

static int svd(job j) {
    int64_t length = j.m + j.n - j.k, room = j.m * j.n + j.k * (j.k + 1) + length * vector_count(&j, length);
    return run(j, 0, own_svd, room + AB_SINGULAR_WORK(length, j.k), lapack_svd, j.m * j.n);
}

static int least_squares(job j) {
    int64_t sides = (j.m + j.n) * j.p->r, room = 2 * j.m * j.n + sides + j.k * (j.k + 1);
    room += AB_SINGULAR_WORK(j.m + j.n, j.k);
    int preferred = j.m >= j.n && is_small(&j, j.n + j.p->r);
    return run(j, preferred, own_least_squares, room, lapack_least_squares, j.m * j.n + sides + 16);
}

#define FOR_BOTH_TYPES(name)                                                                                           \
    int ab_##name##_f32(const ab_linalg *p) { return name(first_job(p, 0)); }                                          \
    int ab_##name##_f64(const ab_linalg *p) { return name(first_job(p, 1)); }
FOR_BOTH_TYPES(qr)
FOR_BOTH_TYPES(eigh)
FOR_BOTH_TYPES(svd)
FOR_BOTH_TYPES(least_squares)
