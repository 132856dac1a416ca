// The vector kernels, written once. An instruction set defines the operations of `vectors.h` and includes this file,
// with DOT_TOKENS and PANEL_VECTORS set to what its registers can hold.
#include "simd_accumulate.h"
#include "simd_attention.h"
#include "simd_dot.h"
#include "simd_expand.h"
