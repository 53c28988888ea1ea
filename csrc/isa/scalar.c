#include "simd/scalar.h"

#define KERNELS_SYMBOL fs_scalar_kernels
#define KERNELS_NAME "scalar"
#include "kernels/all.h"
