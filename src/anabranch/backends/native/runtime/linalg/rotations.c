/* See rotations.h. The methods are those of Golub and Van Loan, "Matrix Computations", chapters 5 and 8. */
#include <math.h>
#include <string.h>

#include "linalg.h"
#include "rotations.h"

enum { MOST_SWEEPS = 60 };
#define TINY 0x1p-900 /* Beside elements near 1, a sum of squares below this counts as zero. */

static double dot(int64_t count, const double *x, const double *y) {
    ab_vec_f64 sums = {0};
    double total = 0;
    int64_t i = 0;
    for (; i + AB_LANES_f64 <= count; i += AB_LANES_f64) sums += ab_load_f64(x + i) * ab_load_f64(y + i);
    for (int lane = 0; i && lane < AB_LANES_f64; lane++) total += sums[lane];
    for (; i < count; i++) total += x[i] * y[i];
    return total;
}

static void eliminate(int64_t count, double scale, const double *x, double *y) { ab_eliminate_f64(count, scale, x, y); }

/* (x, y) becomes (c x + s y, c y - s x). */
static void rotate(int64_t count, double c, double s, double *x, double *y) {
    int64_t i = 0;
    for (; i + AB_LANES_f64 <= count; i += AB_LANES_f64) {
        ab_vec_f64 first = ab_load_f64(x + i), second = ab_load_f64(y + i);
        ab_store_f64(x + i, c * first + s * second), ab_store_f64(y + i, c * second - s * first);
    }
    for (; i < count; i++) {
        double first = x[i];
        x[i] = c * first + s * y[i], y[i] = c * y[i] - s * first;
    }
}

static void exchange(int64_t count, double *x, double *y) {
    for (int64_t i = 0; i < count; i++) {
        double moved = x[i];
        x[i] = y[i], y[i] = moved;
    }
}

static void reverse(int64_t count, double *x) {
    for (int64_t i = 0; i < count / 2; i++) exchange(1, x + i, x + count - 1 - i);
}

static void set_identity(int64_t m, int64_t n, double *a) {
    for (int64_t j = 0; j < n; j++)
        for (int64_t i = 0; i < m; i++) a[j * m + i] = i == j;
}

/* Make the reflection I - tau v v' that clears all of x but its first element. x gets that element, then the rest of v,
 * whose first element is 1. Gives tau. */
static double make_reflection(int64_t count, double *x) {
    double rest = dot(count - 1, x + 1, x + 1), first = x[0];
    if (rest < TINY) return 0;
    x[0] = -copysign(sqrt(first * first + rest), first);
    for (int64_t i = 1; i < count; i++) x[i] /= first - x[0];
    return (x[0] - first) / x[0];
}

static void reflect(int64_t count, const double *v, double tau, double *y) {
    if (tau == 0) return;
    double scale = tau * (y[0] + dot(count - 1, v + 1, y + 1));
    y[0] -= scale;
    eliminate(count - 1, scale, v + 1, y + 1);
}

int ab_householder(int64_t m, int64_t n, double *a, double *tau, double doubt) {
    int is_doubtful = 0;
    for (int64_t j = 0; j < m && j < n; j++) {
        double *x = a + j * m + j, noise = doubt * doubt * dot(m, x - j, x - j);
        is_doubtful |= j + 1 < m && !(x[0] * x[0] > noise && dot(m - j - 1, x + 1, x + 1) > noise);
        tau[j] = make_reflection(m - j, x);
        for (int64_t k = j + 1; k < n; k++) reflect(m - j, x, tau[j], a + k * m + j);
    }
    return is_doubtful;
}

void ab_form_q(int64_t m, int64_t count, int64_t k, const double *a, const double *tau, double *q) {
    set_identity(m, count, q);
    for (int64_t column = 0; column < count; column++)
        for (int64_t j = column < k ? column : k - 1; j >= 0; j--)
            reflect(m - j, a + j * m + j, tau[j], q + column * m + j);
}

void ab_reflect_all(int64_t m, int64_t k, const double *a, const double *tau, double *b) {
    for (int64_t j = 0; j < k; j++) reflect(m - j, a + j * m + j, tau[j], b + j);
}

/* Reflect the lower triangle into a diagonal d and a subdiagonal e. */
static void tridiagonalise(int64_t n, double *a, double *d, double *e, double *tau, double *w) {
    for (int64_t j = 0; j < n; j++) {
        int64_t count = n - 1 - j;
        double *v = a + j * n + j + 1, *rest = v + n;
        d[j] = v[-1];
        if (!count) break;
        tau[j] = make_reflection(count, v), e[j] = v[0], v[0] = 1;
        if (tau[j] == 0) continue;
        memset(w, 0, count * sizeof *w);
        for (int64_t k = 0; k < count; k++) {
            double *below = rest + k * n + k;
            w[k] += tau[j] * dot(count - k, below, v + k);
            eliminate(count - k - 1, -tau[j] * v[k], below + 1, w + k + 1);
        }
        eliminate(count, tau[j] / 2 * dot(count, w, v), v, w);
        for (int64_t k = 0; k < count; k++) {
            eliminate(count - k, w[k], v + k, rest + k * n + k);
            eliminate(count - k, v[k], w + k, rest + k * n + k);
        }
    }
}

/* Diagonalise the block of two at i, with the eigenvalue of larger size first. */
static void split_pair(int64_t i, double *d, double *e, int64_t n, double *z) {
    double sum = d[i] + d[i + 1], gap = d[i] - d[i + 1], twice = 2 * e[i], root = hypot(gap, twice);
    double larger = (sum < 0 ? sum - root : sum + root) / 2, side = gap < 0 ? gap - root : gap + root;
    double length = copysign(hypot(side, twice), side), c = -twice / length, s = side / length;
    if (fabs(side) <= fabs(twice) && c < 0) c = -c, s = -s;
    if (z && (sum < 0) == (gap < 0)) rotate(n, -s, c, z + i * n, z + (i + 1) * n);
    else if (z) rotate(n, c, s, z + i * n, z + (i + 1) * n);
    d[i + 1] = d[i] / larger * d[i + 1] - e[i] / larger * e[i], d[i] = larger, e[i] = 0;
}

/* One implicit step with Wilkinson's shift, which chases a bulge from `far` to `near`. `step` points to `far`. */
static void chase(int64_t near, int64_t far, int64_t step, double *d, double *e, int64_t n, double *z) {
    int64_t side = step > 0 ? 0 : -1; /* e[i + side] lies between i and i + step. */
    double g = (d[near + step] - d[near]) / (2 * e[near + side]), s = 1, c = 1, p = 0;
    g = d[far] - d[near] + e[near + side] / (g + copysign(hypot(g, 1), g));
    for (int64_t i = far - step; i != near - step; i -= step) {
        double f = s * e[i + side], b = c * e[i + side], r = copysign(hypot(f, g), g);
        c = r ? g / r : 1, s = r ? f / r : 0;
        if (i != far - step) e[i + step + side] = r;
        g = d[i + step] - p, r = (d[i] - g) * s + 2 * c * b, p = s * r;
        d[i + step] = g + p, g = c * r - b;
        if (z) rotate(n, c, s, z + (i + step) * n, z + i * n);
    }
    d[near] -= p, e[near + side] = g;
}

/* Each block converges at the end whose diagonal element is smaller. Gives whether it failed to. */
static int diagonalise(int64_t n, double *d, double *e, double epsilon, double *z) {
#define IS_NEGLIGIBLE(i) (e[i] * e[i] <= epsilon * epsilon * fabs(d[i] * d[(i) + 1]) + TINY)
    int64_t sweeps = MOST_SWEEPS * n;
    for (int64_t first = 0, last = 0; first < n; first = ++last) {
        while (last + 1 < n && !IS_NEGLIGIBLE(last)) last++;
        int64_t step = fabs(d[last]) < fabs(d[first]) ? -1 : 1, near = step > 0 ? first : last;
        int64_t end = first + last - near;
        while ((end - near) * step > 0) {
            int64_t far = near;
            while (far != end && !IS_NEGLIGIBLE(far - (step < 0))) far += step;
            if (far != end) e[far - (step < 0)] = 0;
            if (far == near + step) split_pair(near - (step < 0), d, e, n, z);
            if (far == near || far == near + step) near = far + step;
            else if (!sweeps--) return 1;
            else chase(near, far, step, d, e, n, z);
        }
    }
    return 0;
}

int ab_symmetric_eigen(int64_t n, double *a, int upper, double epsilon, double *values, double *vectors, double *work) {
    double *e = work, *tau = work + n;
    if (!n) return 0;
    if (upper) reverse(n * n, a); /* The upper triangle is the lower one, read from the end. */
    tridiagonalise(n, a, values, e, tau, work + 2 * n);
    if (vectors) set_identity(n, n, vectors);
    for (int64_t column = 1; vectors && column < n; column++)
        for (int64_t j = column - 1; j >= 0; j--)
            reflect(n - 1 - j, a + j * n + j + 1, tau[j], vectors + column * n + j + 1);
    if (upper) reverse(n, values), reverse(n - 1, e), reverse(vectors ? n * n : 0, vectors);
    if (diagonalise(n, values, e, epsilon, vectors)) return 1;
    for (int64_t i = 0; i < n; i++) {
        int64_t least = i;
        for (int64_t j = i + 1; j < n; j++) least = values[j] < values[least] ? j : least;
        exchange(1, values + i, values + least);
        if (vectors) exchange(n, vectors + i * n, vectors + least * n);
    }
    return 0;
}

/* Rotate pairs of columns until all are orthogonal. Gives whether that was not reached. */
static int orthogonalise(int64_t m, int64_t n, double *a, double *squares, double *v) {
    double tolerance = 0x1p-52 * (2 + sqrt(m));
    for (int sweep = 0; sweep < MOST_SWEEPS; sweep++) {
        int has_rotated = 0;
        for (int64_t j = 0; j < n; j++) squares[j] = dot(m, a + j * m, a + j * m);
        for (int64_t i = 0; i < n; i++)
            for (int64_t j = i + 1; j < n; j++) {
                double *x = a + i * m, *y = a + j * m, shared = dot(m, x, y);
                if (squares[i] < TINY || squares[j] < TINY) continue;
                if (fabs(shared) <= tolerance * sqrt(squares[i]) * sqrt(squares[j])) continue;
                double ratio = (squares[i] - squares[j]) / (2 * shared);
                double tangent = copysign(1, ratio) / (fabs(ratio) + hypot(1, ratio)), c = 1 / hypot(1, tangent);
                rotate(m, c, c * tangent, x, y);
                if (v) rotate(n, c, c * tangent, v + i * n, v + j * n);
                squares[i] = dot(m, x, x), squares[j] = dot(m, y, y), has_rotated = 1;
            }
        if (!has_rotated) return 0;
    }
    return 1;
}

int ab_jacobi_svd(int64_t m, int64_t n, double *a, double *values, int64_t count, double *u, double *v, double *work) {
    if (count) set_identity(n, n, v);
    if (orthogonalise(m, n, a, values, count ? v : 0)) return 1;
    for (int64_t i = 0; i < n; i++) {
        int64_t most = i;
        for (int64_t j = i + 1; j < n; j++) most = values[j] > values[most] ? j : most;
        exchange(1, values + i, values + most), exchange(m, a + i * m, a + most * m);
        if (count) exchange(n, v + i * n, v + most * n);
        values[i] = sqrt(values[i]);
    }
    if (!count) return 0;
    /* The columns are those of u times the values. Their Q is u, also where a value is zero, up to signs. */
    ab_householder(m, n, a, work, 0);
    ab_form_q(m, count, n, a, work, u);
    for (int64_t j = 0; j < n; j++)
        for (int64_t i = 0; a[j * m + j] < 0 && i < n; i++) v[j * n + i] = -v[j * n + i];
    return 0;
}
