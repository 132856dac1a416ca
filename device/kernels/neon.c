// ARM cores without the dot-product instructions, such as the Cortex-A53.
#include "kernels.h"
#ifdef __aarch64__
#define TARGET
#include "neon.h"

// Inputs stay within 127, so two products fit 16 bits.
INLINE int32x4_t dot_signed_fours(int32x4_t sums, int8x16_t a, int8x16_t b) {
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

const Kernels neon_kernels = KERNEL_TABLE("neon");
#endif
