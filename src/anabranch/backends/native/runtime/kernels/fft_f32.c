/* Fourier transforms of float32. Defines ab_fft_f32. */
#include "kernels.h"
#include "vector.h"

#define AB_SUFFIX f32
#include "fft.h"
