/* Factorisations by reflections and rotations, without LAPACK. Matrices are of doubles, dense and by columns, and their
 * largest element is near 1.
 */
#ifndef AB_ROTATIONS_H
#define AB_ROTATIONS_H

#include <stdint.h>

/* Householder's QR, in place and in the form that LAPACK's `geqrf` leaves. Gives whether the matrix is doubtful. */
int ab_householder(int64_t m, int64_t n, double *a, double *tau, double doubt);
/* The first `count` columns of Q, from k reflections. */
void ab_form_q(int64_t m, int64_t count, int64_t k, const double *a, const double *tau, double *q);
/* Replace the vector b by the transpose of Q times it. */
void ab_reflect_all(int64_t m, int64_t k, const double *a, const double *tau, double *b);

/* The ascending eigenvalues of a symmetric matrix, which is destroyed, and its vectors unless `vectors` is null.
 * `work` has 3 n elements. Gives whether it failed to converge. */
int ab_symmetric_eigen(int64_t n, double *a, int upper, double epsilon, double *values, double *vectors, double *work);

/* The descending singular values of a matrix with m >= n, which is destroyed. Unless `count` is 0, also that many
 * columns of u, and all of v. With `is_transposed`, their signs are those for the transpose. Gives whether it failed
 * to converge. */
int ab_singular(int64_t m, int64_t n, double *a, int is_transposed, double epsilon, double *values, int64_t count,
                double *u, double *v, double *work);
#define AB_SINGULAR_WORK(m, n) ((m) + (n) * (3 * (n) + 4))

#endif
