/* Cholesky and LU factors, and solutions from them, for sizes that only a run knows or that are large. */
#define AB_UNROLL_SMALL
#include "lapack.h"
#include "linalg.h"

/* LAPACK is the quicker from here on: rows or columns of a factorisation, and multiplications of a solution. */
enum { LARGE_MATRIX = 13, LARGE_SOLUTION = 1025 };

#define AB_SUFFIX f32
#include "solvers_typed.h"
#undef AB_SUFFIX
#define AB_SUFFIX f64
#include "solvers_typed.h"
