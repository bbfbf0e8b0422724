/* Matrix products of float64. Defines ab_matmul_f64, ab_pack_f64 and ab_multiply_panel_f64. */
#include "matmul.h"

#define AB_SUFFIX f64
#include "matmul_paths.h"
