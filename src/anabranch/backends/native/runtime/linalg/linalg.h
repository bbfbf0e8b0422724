/* Dense linear algebra: the operations of ir/ops/linalg.py, on batches of matrices.
 *
 * Small matrices are worked on here, and large ones by LAPACK where the process has one. So is a small matrix for which
 * rounding could decide something that a program sees, such as a failure, a pivot or a sign: it is called doubtful.
 */
#ifndef AB_LINALG_H
#define AB_LINALG_H

#include <stdint.h>

#include "vector.h"

/* An operand. Strides count elements and may be anything. A vector is one column, and a number one element. */
typedef struct {
    const void *data;
    int64_t batch, row, column;
} ab_matrices;

enum { AB_NO_VECTORS, AB_REDUCED_VECTORS, AB_FULL_VECTORS };

/* One call. The first operand is m by n, and right-hand sides have r columns. Results are dense, by columns. */
typedef struct {
    int64_t batch, m, n, r;
    int upper, unit, transposed, vectors;
    ab_matrices operands[3];
    void *results[4];
} ab_linalg;

/* All give 0, or -1 when memory runs out. The first four need no memory for the sizes that linalg_small.h takes. */
int ab_cholesky_f32(const ab_linalg *), ab_cholesky_f64(const ab_linalg *);
int ab_lu_f32(const ab_linalg *), ab_lu_f64(const ab_linalg *);
int ab_lu_solve_f32(const ab_linalg *), ab_lu_solve_f64(const ab_linalg *);
int ab_triangular_solve_f32(const ab_linalg *), ab_triangular_solve_f64(const ab_linalg *);
int ab_qr_f32(const ab_linalg *), ab_qr_f64(const ab_linalg *);
int ab_least_squares_f32(const ab_linalg *), ab_least_squares_f64(const ab_linalg *);
int ab_eigh_f32(const ab_linalg *), ab_eigh_f64(const ab_linalg *);
int ab_svd_f32(const ab_linalg *), ab_svd_f64(const ab_linalg *);

/* As `ab_triangular_solve`, for right-hand sides and a result whose rows are dense. */
int ab_substitute_rows_f32(const ab_linalg *), ab_substitute_rows_f64(const ab_linalg *);

/* A difference that is this much smaller than its terms has lost half its digits, which makes a matrix doubtful. */
#define AB_DOUBT_f32 0x1p-10f
#define AB_DOUBT_f64 0x1p-24

#ifndef AB_UNROLL_SMALL
#define AB_UNROLL_SMALL _Pragma("GCC unroll 8")
#endif

#define AB_SUFFIX f32
#include "linalg_small.h"
#undef AB_SUFFIX
#define AB_SUFFIX f64
#include "linalg_small.h"
#undef AB_SUFFIX

#endif
