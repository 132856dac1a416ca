// x86 with AVX-512 and its integer dot product (VNNI): a whole group in one register.
#include "kernels.h"
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,fma,f16c")))
enum { LANES = 16, DOT_TOKENS = 6, PANEL_VECTORS = 4 };
#include "vectors.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats broadcast(float x) { return _mm512_set1_ps(x); }
INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE __mmask16 first_lanes(int lanes) { return (__mmask16)((1u << lanes) - 1); }

INLINE Words load_words(const void *from, int lanes) {
    return (Words)_mm512_maskz_loadu_epi32(first_lanes(lanes), from);
}

INLINE Floats load_halves(const void *from, int lanes) {
    return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(lanes), from));
}

INLINE void store_halves(void *to, Floats x) {
    _mm256_storeu_si256(to, _mm512_maskz_cvtps_ph(first_lanes(LANES), x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints dot_fours(Format format, Ints sums, Words codes, Words inputs) {
    (void)format;
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
}

INLINE Floats finish_sums(Format format, Ints sums) {
    (void)format;
    return __builtin_convertvector(sums, Floats);
}

INLINE float pending_zero(Format format) { return zero_code(format); }

INLINE Floats level(Format format, Words words, int field) {
    if (format == Q8) return __builtin_convertvector((Ints)((words ^ 0x80808080) << (24 - 8 * field)) >> 24, Floats);
    // The permutation looks only at a lane's low four bits, so it masks, subtracts and converts in one step.
    Floats levels = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    return _mm512_permutexvar_ps((__m512i)(words >> (4 * field)), levels);
}

INLINE float level_unit(Format format) {
    (void)format;
    return 1;
}

#include "simd.h"
const Kernels avx512_kernels = KERNEL_TABLE("avx512");
#endif
