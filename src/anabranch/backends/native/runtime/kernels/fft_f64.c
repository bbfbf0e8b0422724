/* Fourier transforms of float64. Defines ab_fft_f64. */
#include "kernels.h"
#include "vector.h"

#define AB_SUFFIX f64
#include "fft.h"
