/* Matrix products of float32. Defines ab_matmul_f32, ab_pack_f32 and ab_multiply_panel_f32. */
#include "matmul.h"

#define AB_SUFFIX f32
#include "matmul_paths.h"
