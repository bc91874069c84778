/* The vector kernels for AVX-512. */
#ifdef __x86_64__

#include <immintrin.h>

#define VEC_BYTES    64
#define VEC_TARGET   __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,bmi2")))
#define VEC_REGISTER "v"
#include "components/mc/cpu/vector.h"

static bool avx512_usable(void)
{
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("bmi2");
}

/* Even its masked bytes can draw a cache line in, which another core may be writing. So a short
 * range takes a short vector. */
VEC_FN vec_t vec_load_part(const char *at, size_t bytes)
{
    const uint64_t mask = _bzhi_u64(UINT64_MAX, (unsigned)bytes);
    if (bytes <= 32)
        return (vec_t)_mm512_zextsi256_si512(_mm256_maskz_loadu_epi8((__mmask32)mask, at));
    return (vec_t)_mm512_maskz_loadu_epi8(mask, at);
}

VEC_FN void vec_store_part(char *at, vec_t x, size_t bytes)
{
    const uint64_t mask = _bzhi_u64(UINT64_MAX, (unsigned)bytes);
    if (bytes <= 32)
        _mm256_mask_storeu_epi8(at, (__mmask32)mask, _mm512_castsi512_si256((__m512i)x));
    else
        _mm512_mask_storeu_epi8(at, mask, (__m512i)x);
}

VEC_FN void vec_stream(char *at, vec_t x)
{
    _mm512_stream_si512((void *)at, (__m512i)x);
}

VEC_FN void vec_stream_fence(void)
{
    _mm_sfence();
}

/* A string move takes whole lines without reading them first. On Zen 5 that is three times as fast
 * as vector stores into lines that another core has read, and it wins from 2 KiB on; glibc uses it
 * for fewer sizes. It is slow where the target lies just ahead of the source within a page. On
 * Intel's Skylake, calls of 4 to 128 KiB take a tenth longer with it. */
VEC_FN void vec_copy_cached(char *dst, const char *src, size_t bytes)
{
    const uintptr_t ahead = ((uintptr_t)dst - (uintptr_t)src) % 4096;
    if (bytes < 2048)
        memcpy(dst, src, bytes);
    else if ((ahead > 0 && ahead < 64) || !__builtin_cpu_is("amd"))
        vec_copy_lines(dst, src, bytes, 0);
    else
        __asm__ volatile("rep movsb" : "+D"(dst), "+S"(src), "+c"(bytes) : : "memory");
}

VEC_FN vec_t vec_swap64(vec_t x)
{
    return (vec_t)_mm512_permute_pd((__m512d)x, 0x55);
}

VEC_FN vec_t vec_blend64(vec_t even, vec_t odd)
{
    return (vec_t)_mm512_mask_blend_pd(0xaa, (__m512d)even, (__m512d)odd);
}

VEC_FN vec_t vec_multiply32(vec_t a, vec_t b)
{
    return (vec_t)_mm512_mul_epu32((__m512i)a, (__m512i)b);
}

VEC_FN vec_t vec_f16_low(vec_t x)
{
    return (vec_t)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)x));
}

VEC_FN vec_t vec_f16_high(vec_t x)
{
    return (vec_t)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)x, 1));
}

VEC_FN vec_t vec_f16_round(vec_t low, vec_t high)
{
    const __m256i first  = _mm512_maskz_cvtps_ph(0xffff, (__m512)low, _MM_FROUND_TO_NEAREST_INT);
    const __m256i second = _mm512_maskz_cvtps_ph(0xffff, (__m512)high, _MM_FROUND_TO_NEAREST_INT);
    return (vec_t)_mm512_inserti64x4(_mm512_castsi256_si512(first), second, 1);
}

/* Lanes 0 to 15 are those of `a`, and 16 to 31 those of `b`. */
VEC_FN vec_t vec_pick32(vec_t a, vec_t b, u32_v lanes)
{
    return (vec_t)_mm512_permutex2var_epi32((__m512i)a, (__m512i)lanes, (__m512i)b);
}

VEC_FN void vec_zip32(vec_t *even, vec_t *odd)
{
    const u32_v lanes = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    const vec_t low   = vec_pick32(*even, *odd, lanes);
    *odd              = vec_pick32(*even, *odd, lanes + 8);
    *even             = low;
}

VEC_FN void vec_unzip32(vec_t *low, vec_t *high)
{
    const u32_v lanes = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    const vec_t even  = vec_pick32(*low, *high, lanes);
    *high             = vec_pick32(*low, *high, lanes + 1);
    *low              = even;
}

const cpu_kernels_t cpu_avx512 = VEC_KERNELS(avx512_usable);

#endif
