// ARM cores with the dot-product instructions, which phones have had since about 2018.
#include "kernels.h"
#ifdef __aarch64__
#ifdef __clang__
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#include "neon.h"

INLINE int32x4_t dot_signed_fours(int32x4_t sums, int8x16_t a, int8x16_t b) { return vdotq_s32(sums, a, b); }

const Kernels neon_dot_kernels = KERNEL_TABLE("neon-dot");
#endif
