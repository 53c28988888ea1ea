/* Compiles the quantised matmul again, for a processor that has u_fused_dot_bytes. Its results are identical. */
#include <math.h>
#include <string.h>

#include "kernels/dispatch.h"
#include "simd/control.h"

#define u_dot_bytes u_fused_dot_bytes
#include "kernels/quantized_matmul.h"

void USE_FUSED_DOT_SYMBOL(fs_kernels *kernels) { kernels->multiply_quantized = multiply_quantized; }
