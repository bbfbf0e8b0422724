/* Draws that take a varying number of uniform ones. They use those in the order that PyTorch's kernels do, and round
 * where those do, so that the same generator gives the same numbers.
 */
#ifndef AB_REJECTION_H
#define AB_REJECTION_H

#include <float.h>
#include <math.h>

#include "random.h"

typedef struct {
    double (*fraction)(void *state), (*normal)(void *state); /* In [0, 1), and standard. */
    void *state;
    int element;
} ab_source;

#define FRACTION() source->fraction(source->state)
#define ROUNDED(x) (source->element == AB_ELEMENT_F32 ? (float)(x) : (double)(x))

/* Marsaglia and Tsang, "A simple method for generating gamma variables" (2000). */
static inline double ab_gamma(const ab_source *source, double shape) {
    double boost = 1;
    if (shape == 0) return 0;
    if (shape < 1) boost = pow(1 - FRACTION(), ROUNDED(1 / shape)), shape = ROUNDED(shape + 1);
    double mode = ROUNDED(shape - 1.0f / 3), spread = 1 / sqrt(9 * mode);
    for (;;) {
        double z = source->normal(source->state), root = 1 + spread * z;
        if (root <= 0) continue;
        double cube = root * root * root, height = 1 - FRACTION(), square = z * z;
        if (height < 1 - 0.0331f * square * square || log(height) < square / 2 + mode * (1 - cube + log(cube)))
            return boost * mode * cube;
    }
}

/* The hat of Hoermann's transformed rejection (1993). A point under it is a whole number, a height, and how far the
 * point is from the nearer end. */
typedef struct {
    double a, b, centre;
} ab_hat;

static inline double ab_under_hat(const ab_source *source, ab_hat hat, double *height, double *margin) {
    double place = FRACTION() - 0.5;
    *height = FRACTION(), *margin = 0.5 - fabs(place);
    return floor((2 * hat.a / *margin + hat.b) * place + hat.centre);
}

static inline double ab_poisson(const ab_source *source, double rate) {
    double count = 0, height, margin;
    if (rate == 0) return 0;
    if (rate < 10) {
        for (double least = exp(-rate), product = FRACTION(); product > least; count++) product *= FRACTION();
        return count;
    }
    double b = 0.931 + 2.53 * sqrt(rate), scale = 1.1239 + 1.1328 / (b - 3.4);
    ab_hat hat = {0.02483 * b - 0.059, b, rate + 0.43};
    for (;;) {
        count = ab_under_hat(source, hat, &height, &margin);
        if (margin >= 0.07 && height <= 0.9277 - 3.6224 / (b - 2)) return count;
        if (count < 0 || (margin < 0.013 && height > margin)) continue;
        double level = log(height) + log(scale) - log(hat.a / (margin * margin) + b);
        if (level <= count * log(rate) - rate - lgamma_r(count + 1, &(int){0})) return count;
    }
}

/* What Stirling's formula lacks of log(k!). */
static inline double ab_stirling_rest(double k) {
    double n = k + 1;
    if (k < 10) return lgamma_r(n, &(int){0}) - (k + 0.5) * log(n) + n - 0.9189385332046727;
    return (1.0 / 12 - (1.0 / 360 - 1.0 / 1260 / (n * n)) / (n * n)) / n;
}

static inline double ab_binomial(const ab_source *source, double n, double p) {
    if (n <= 0 || p <= 0) return 0;
    if (p >= 1) return n;
    if (!isfinite(n + p)) return NAN;
    if (p > 0.5) return n - ab_binomial(source, n, ROUNDED(1 - p));
    double mean = ROUNDED(n * p), count = 0, height, margin;
    if (mean < 10) { /* Add up the waits between successes. */
        double step = ROUNDED(log1p(-p));
        for (double trials = 0; (trials += ceil(log(FRACTION()) / step)) <= n;) count++;
        return count;
    }
    double deviation = ROUNDED(sqrt(ROUNDED(mean * ROUNDED(1 - p)))), b = 1.15 + 2.53 * deviation;
    double odds = ROUNDED(p / ROUNDED(1 - p)), mode = floor(ROUNDED(ROUNDED(n + 1) * p));
    ab_hat hat = {0.0248 * b - 0.0873 + 0.01 * p, b, mean + 0.5};
    for (;;) {
        count = ROUNDED(ab_under_hat(source, hat, &height, &margin));
        if (count < 0 || count > n) continue;
        if (margin >= 0.07 && height <= 0.92 - 4.2 / b) return count;
        double level = log(height * (2.83 + 5.1 / b) * deviation / (hat.a / (margin * margin) + b));
        double failures = ROUNDED(ROUNDED(n - count) + 1), usual_failures = n - mode + 1;
        double bound = (mode + 0.5) * log((mode + 1) / (odds * usual_failures)) +
                       ROUNDED(n + 1) * log(usual_failures / failures) +
                       (count + 0.5) * log(odds * failures / ROUNDED(count + 1));
        bound += ab_stirling_rest(mode) + ab_stirling_rest(n - mode);
        if (level <= bound - ab_stirling_rest(count) - ab_stirling_rest(n - count)) return count;
    }
}

/* Gives 0, or 1 at a rate that is negative or NaN. */
static inline int ab_fill_by_rejection(const ab_source *source, const ab_draw *d) {
    double least = d->element == AB_ELEMENT_F32 ? FLT_MIN : DBL_MIN;
    for (int64_t i = 0; i < d->count; i++) {
        double first = ab_get_real(d->element, d->parameters[0], i), value;
        if (d->kind == AB_POISSON && !(first >= 0)) return 1;
        if (d->kind == AB_POISSON) value = ab_poisson(source, first);
        else if (d->kind == AB_GAMMA) value = fmax(least, ab_gamma(source, first));
        else value = ab_binomial(source, first, ab_get_real(d->element, d->parameters[1], i));
        ab_put_real(d->element, d->y, i, value);
    }
    return 0;
}

#undef FRACTION
#undef ROUNDED
#endif
