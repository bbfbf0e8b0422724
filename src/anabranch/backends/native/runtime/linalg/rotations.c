/* See rotations.h. The methods are those of Golub and Van Loan, "Matrix Computations", chapters 5 and 8, and of Demmel
 * and Kahan, "Accurate singular values of bidiagonal matrices" (1990). Where a choice decides a sign, it is LAPACK's.
 */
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

/* The rotation that turns (x, y) into (length, 0). */
typedef struct {
    double c, s, length;
} rotation;

static rotation clearing(double x, double y) {
    double length = x == 0 ? fabs(y) : copysign(hypot(x, y), x);
    return length == 0 ? (rotation){1, 0, 0} : (rotation){x / length, y / length, length};
}

/* The columns of an orthogonal factor. Without rows, it is not wanted. */
typedef struct {
    double *data;
    int64_t rows;
} basis;

static void turn(basis x, int64_t first, int64_t second, rotation by) {
    if (x.rows) rotate(x.rows, by.c, by.s, x.data + first * x.rows, x.data + second * x.rows);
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

/* The product of reflections that each begin one row below the diagonal. */
static void form_shifted_q(int64_t n, const double *a, const double *tau, double *q) {
    set_identity(n, n, q);
    for (int64_t column = 1; column < n; column++)
        for (int64_t j = column - 1; j >= 0; j--)
            reflect(n - 1 - j, a + j * n + j + 1, tau[j], q + column * n + j + 1);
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
        double f = s * e[i + side], b = c * e[i + side], r = hypot(f, g);
        r = fabs(g) > fabs(f) ? copysign(r, g) : r; /* This sign, unlike that of `clearing`, gives MKL's vectors. */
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
    if (vectors) form_shifted_q(n, a, tau, vectors);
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

/* An upper bidiagonal matrix, and the factors on its left and right. */
typedef struct {
    double *d, *e;
    basis left, right;
} bidiagonal;

/* The matrix as seen from one end of a block. From the last row it is transposed, so its factors change sides. */
#define D(i) b->d[start + (i) * step]
#define E(i) b->e[start + (i) * step - (step < 0)]
#define TURN(near, far, i, by) turn(step > 0 ? b->near : b->far, start + (i) * step, start + ((i) + 1) * step, by)

/* Diagonalise the block of two at i, with the value of larger size first. */
static void split_triangle(const bidiagonal *b, int64_t i) {
    int is_rising = fabs(b->d[i + 1]) > fabs(b->d[i]);
    double f = b->d[i + is_rising], g = b->e[i], h = b->d[i + !is_rising];
    double angle = atan2(2 * f * g, (f - h) * (f + h) - g * g) / 2, c = cos(angle), s = sin(angle);
    double larger = copysign(hypot(f * c + g * s, h * s), f), x = (f * c + g * s) / larger, y = h * s / larger;
    turn(b->left, i, i + 1, is_rising ? (rotation){s, c} : (rotation){x, y});
    turn(b->right, i, i + 1, is_rising ? (rotation){y, x} : (rotation){c, s});
    b->d[i] = larger, b->d[i + 1] = f / larger * h, b->e[i] = 0;
}

/* Each of the next two is one sweep over a block whose last place is `last`. This one keeps tiny values exact. */
static void sweep_unshifted(const bidiagonal *b, int64_t start, int64_t step, int64_t last) {
    rotation right = {1}, left = {1};
    for (int64_t i = 0; i < last; i++) {
        right = clearing(D(i) * right.c, E(i));
        if (i) E(i - 1) = left.s * right.length;
        left = clearing(left.c * right.length, D(i + 1) * right.s), D(i) = left.length;
        TURN(right, left, i, right), TURN(left, right, i, left);
    }
    E(last - 1) = D(last) * right.c * left.s, D(last) *= right.c * left.c;
}

static void sweep_shifted(const bidiagonal *b, int64_t start, int64_t step, int64_t last, double shift) {
    double lead = (fabs(D(0)) - shift) * (copysign(1, D(0)) + shift / D(0)), bulge = E(0);
    for (int64_t i = 0; i < last; i++) {
        rotation right = clearing(lead, bulge);
        if (i) E(i - 1) = right.length;
        rotation left = clearing(right.c * D(i) + right.s * E(i), right.s * D(i + 1));
        double beside = right.c * E(i) - right.s * D(i), next = right.c * D(i + 1);
        D(i) = left.length, lead = left.c * beside + left.s * next, D(i + 1) = left.c * next - left.s * beside;
        if (i + 1 < last) bulge = left.s * E(i + 1), E(i + 1) *= left.c;
        TURN(right, left, i, right), TURN(left, right, i, left);
    }
    E(last - 1) = lead;
}

/* Split the block where an element has become negligible, or else sweep it. */
static void advance(const bidiagonal *b, int64_t start, int64_t step, int64_t last, int64_t n, double epsilon,
                    double tolerance) {
    double bound = fabs(D(0)), least = bound, most = bound; /* The first two estimate the smallest value. */
    if (fabs(E(last - 1)) <= tolerance * fabs(D(last))) return (void)(E(last - 1) = 0);
    for (int64_t i = 0; i < last; i++) {
        if (fabs(E(i)) <= tolerance * bound) return (void)(E(i) = 0);
        bound = fabs(D(i + 1)) * (bound / (bound + fabs(E(i))));
        least = fmin(least, bound), most = fmax(most, fmax(fabs(D(i + 1)), fabs(E(i))));
    }
    double f = fabs(D(last - 1)), g = E(last - 1), h = fabs(D(last));
    double shift = 2 * f * h / (hypot(f + h, g) + hypot(f - h, g)), share = shift / D(0);
    if (n * tolerance * (least / most) > epsilon && share * share >= epsilon)
        sweep_shifted(b, start, step, last, shift);
    else sweep_unshifted(b, start, step, last);
}

/* Each block is swept from its larger end. Gives whether it failed to converge. */
static int diagonalise_bidiagonal(const bidiagonal *b, int64_t n, double epsilon) {
    double *d = b->d, *e = b->e, bound = fabs(d[0]), least = bound;
    double tolerance = fmax(10, fmin(100, pow(epsilon, -0.125))) * epsilon;
    for (int64_t i = 1; i < n && least > 0; i++)
        bound = fabs(d[i]) * (bound / (bound + fabs(e[i - 1]))), least = fmin(least, bound);
    double negligible = fmax(tolerance * least / sqrt(n), sqrt(TINY));
    int64_t step = 1, first_before = n, sweeps = MOST_SWEEPS * n;
    for (int64_t last = n - 1; last > 0;) {
        int64_t first = last;
        while (first > 0 && fabs(e[first - 1]) > negligible) first--;
        if (first > 0) e[first - 1] = 0;
        if (first == last - 1) split_triangle(b, first);
        if (first >= last - 1) {
            last = first - 1;
            continue;
        }
        if (last < first_before) step = fabs(d[first]) >= fabs(d[last]) ? 1 : -1;
        if (!sweeps--) return 1;
        advance(b, step > 0 ? first : last, step, last - first, n, epsilon, tolerance);
        first_before = first;
    }
    return 0;
}

/* Reflect columns and rows in turn. The vectors for the rows become the columns of p. */
static void bidiagonalise(int64_t m, int64_t n, double *a, const bidiagonal *b, double *column_tau, double *p,
                          double *row_tau, double *w) {
    for (int64_t j = 0; j < n; j++) {
        int64_t count = n - 1 - j, below = m - 1 - j;
        double *x = a + j * m + j, *v = p + j * n + j + 1;
        column_tau[j] = make_reflection(m - j, x), b->d[j] = x[0];
        if (!count) break;
        for (int64_t k = 0; k < count; k++) reflect(m - j, x, column_tau[j], x + (k + 1) * m), v[k] = x[(k + 1) * m];
        row_tau[j] = make_reflection(count, v), b->e[j] = v[0], v[0] = 1;
        memset(w, 0, below * sizeof *w);
        for (int64_t k = 0; k < count; k++) eliminate(below, -row_tau[j] * v[k], x + (k + 1) * m + 1, w);
        for (int64_t k = 0; k < count; k++) eliminate(below, v[k], w, x + (k + 1) * m + 1);
    }
}

static int singular_directly(int64_t m, int64_t n, double *a, int is_transposed, double epsilon, double *values,
                             int64_t count, double *u, double *v, double *work) {
    double *column_tau = work + n, *row_tau = column_tau + n, *p = row_tau + n;
    basis longer = {u, count ? m : 0}, shorter = {v, count ? n : 0};
    bidiagonal b = {values, work, is_transposed ? shorter : longer, is_transposed ? longer : shorter};
    bidiagonalise(m, n, a, &b, column_tau, p, row_tau, p + n * n);
    if (count) ab_form_q(m, count, n, a, column_tau, u), form_shifted_q(n, p, row_tau, v);
    for (int64_t i = 0; is_transposed && i + 1 < n; i++) { /* The transpose is lower bidiagonal. */
        rotation by = clearing(b.d[i], b.e[i]);
        b.d[i] = by.length, b.e[i] = by.s * b.d[i + 1], b.d[i + 1] *= by.c;
        turn(b.left, i, i + 1, by);
    }
    if (diagonalise_bidiagonal(&b, n, epsilon)) return 1;
    for (int64_t i = 0; i < n; i++) {
        basis flipped = n == 1 ? b.left : b.right;
        for (int64_t row = 0; values[i] < 0 && row < flipped.rows; row++) flipped.data[i * flipped.rows + row] *= -1;
        values[i] = fabs(values[i]);
    }
    for (int64_t i = 0; i < n; i++) {
        int64_t most = i;
        for (int64_t j = i + 1; j < n; j++) most = values[j] > values[most] ? j : most;
        exchange(1, values + i, values + most);
        if (count) exchange(m, u + i * m, u + most * m), exchange(n, v + i * n, v + most * n);
    }
    return 0;
}

/* A long matrix is first reduced to the triangle of its QR factorisation. That changes signs, so what counts as long
 * is what does in MKL, which is PyTorch's LAPACK on x86. */
int ab_singular(int64_t m, int64_t n, double *a, int is_transposed, double epsilon, double *values, int64_t count,
                double *u, double *v, double *work) {
    if (!n) return set_identity(m, count, u), 0;
    if (m < (is_transposed ? 20 * n : 3 * n / 2))
        return singular_directly(m, n, a, is_transposed, epsilon, values, count, u, v, work);
    double *tau = work, *r = tau + n, *small = r + n * n;
    ab_householder(m, n, a, tau, 0);
    for (int64_t j = 0; j < n; j++)
        for (int64_t i = 0; i < n; i++) r[is_transposed ? i * n + j : j * n + i] = i <= j ? a[j * m + i] : 0;
    double *left = is_transposed ? v : small, *right = is_transposed ? small : v;
    if (singular_directly(n, n, r, 0, epsilon, values, count ? n : 0, left, right, small + n * n)) return 1;
    set_identity(m, count, u);
    for (int64_t column = 0; column < count; column++) {
        if (column < n) memcpy(u + column * m, small + column * n, n * sizeof *u);
        for (int64_t j = n - 1; j >= 0; j--) reflect(m - j, a + j * m + j, tau[j], u + column * m + j);
    }
    return 0;
}
