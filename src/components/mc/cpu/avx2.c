/* The vector kernels for AVX2. */
#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

#define VEC_BYTES    32
#define VEC_TARGET   __attribute__((target("avx2,f16c")))
#define VEC_REGISTER "x"
#include "components/mc/cpu/words.h"

static bool avx2_usable(void)
{
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}

VEC_FN void vec_stream(char *at, vec_t x)
{
    _mm256_stream_si256((void *)at, (__m256i)x);
}

VEC_FN void vec_stream_fence(void)
{
    _mm_sfence();
}

VEC_FN void vec_copy_cached(char *dst, const char *src, size_t bytes)
{
    vec_copy_lines(dst, src, bytes, 0);
}

VEC_FN vec_t vec_swap64(vec_t x)
{
    return (vec_t)_mm256_permute_pd((__m256d)x, 0x5);
}

VEC_FN vec_t vec_blend64(vec_t even, vec_t odd)
{
    return (vec_t)_mm256_blend_pd((__m256d)even, (__m256d)odd, 0xa);
}

VEC_FN vec_t vec_multiply32(vec_t a, vec_t b)
{
    return (vec_t)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}

VEC_FN vec_t vec_f16_low(vec_t x)
{
    return (vec_t)_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)x));
}

VEC_FN vec_t vec_f16_high(vec_t x)
{
    return (vec_t)_mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)x, 1));
}

VEC_FN vec_t vec_f16_round(vec_t low, vec_t high)
{
    return (vec_t)_mm256_set_m128i(_mm256_cvtps_ph((__m256)high, _MM_FROUND_TO_NEAREST_INT),
                                   _mm256_cvtps_ph((__m256)low, _MM_FROUND_TO_NEAREST_INT));
}

VEC_FN void vec_zip32(vec_t *even, vec_t *odd)
{
    const __m256i low  = _mm256_unpacklo_epi32((__m256i)*even, (__m256i)*odd);
    const __m256i high = _mm256_unpackhi_epi32((__m256i)*even, (__m256i)*odd);
    *even              = (vec_t)_mm256_permute2x128_si256(low, high, 0x20);
    *odd               = (vec_t)_mm256_permute2x128_si256(low, high, 0x31);
}

VEC_FN void vec_unzip32(vec_t *low, vec_t *high)
{
    const __m256 first  = _mm256_permute2f128_ps((__m256)*low, (__m256)*high, 0x20);
    const __m256 second = _mm256_permute2f128_ps((__m256)*low, (__m256)*high, 0x31);
    *low                = (vec_t)_mm256_shuffle_ps(first, second, 0x88);
    *high               = (vec_t)_mm256_shuffle_ps(first, second, 0xdd);
}

const cpu_kernels_t cpu_avx2 = VEC_KERNELS(avx2_usable);

#endif
