// Vector types of LANES 32-bit lanes, and what an instruction set must supply to use `simd.h`.
// Arithmetic on them is written with ordinary operators, through the compilers' vector extensions.
#include "kernels.h"
#include "portable.h"

#define UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c);
INLINE Floats broadcast(float x);
INLINE float sum_lanes(Floats x);
// These two read `lanes` lanes, touch no byte beyond them, and give zeros in the rest.
INLINE Words load_words(const void *from, int lanes);
INLINE Floats load_halves(const void *from, int lanes);
INLINE void store_halves(void *to, Floats x);
// In each lane, add the products of four unsigned `codes` and four signed `inputs` to `sums`, which start at zero.
INLINE Ints dot_fours(Format format, Ints sums, Words codes, Words inputs);
// Finish such sums, after the eight calls that make up a block.
INLINE Floats finish_sums(Format format, Ints sums);
// The zero that those sums still have to be corrected for.
INLINE float pending_zero(Format format);
// Code number `field` of each lane, less the format's zero, times `level_unit`, which is a power of two.
INLINE Floats level(Format format, Words words, int field);
INLINE float level_unit(Format format);

INLINE Floats load_floats(const float *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store_floats(float *to, Floats x) { memcpy(to, &x, sizeof x); }
