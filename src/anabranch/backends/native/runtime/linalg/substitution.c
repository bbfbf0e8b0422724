/* Triangular systems with many right-hand sides, one in each lane of a vector. */
#include "linalg.h"
#include "thread_pool.h"

enum { VECTORS = 4, CHUNK_PRODUCTS = 1 << 16 };

typedef struct {
    const ab_linalg *system;
    int64_t sides, parts; /* Of one chunk, and how many make one matrix. */
    _Atomic int out_of_memory;
} plan;

#define AB_SUFFIX f32
#include "substitution_typed.h"
#undef AB_SUFFIX
#define AB_SUFFIX f64
#include "substitution_typed.h"
