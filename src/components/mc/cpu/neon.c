/* The vector kernels for NEON, which every 64-bit Arm processor has. */
#ifdef __aarch64__

#include <arm_neon.h>

#define VEC_BYTES 16
#define VEC_TARGET
#define VEC_REGISTER "w"
#include "components/mc/cpu/words.h"

static bool neon_usable(void)
{
    return true;
}

/* The only store with a non-temporal hint takes a pair of registers. */
VEC_FN void vec_stream(char *at, vec_t x)
{
    __asm__("stnp %d1, %d2, %0"
            : "=Q"(*(char(*)[VEC_BYTES])at)
            : "w"(vget_low_u64((uint64x2_t)x)), "w"(vget_high_u64((uint64x2_t)x)));
}

/* Arm orders such a store as it does any other. */
VEC_FN void vec_stream_fence(void) {}

VEC_FN void vec_copy_cached(char *dst, const char *src, size_t bytes)
{
    memcpy(dst, src, bytes);
}

VEC_FN vec_t vec_swap64(vec_t x)
{
    return (vec_t){x[1], x[0]};
}

VEC_FN vec_t vec_blend64(vec_t even, vec_t odd)
{
    return (vec_t){even[0], odd[1]};
}

VEC_FN vec_t vec_multiply32(vec_t a, vec_t b)
{
    return (vec_t)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}

VEC_FN vec_t vec_f16_low(vec_t x)
{
    return (vec_t)vcvt_f32_f16(vget_low_f16((float16x8_t)x));
}

VEC_FN vec_t vec_f16_high(vec_t x)
{
    return (vec_t)vcvt_high_f32_f16((float16x8_t)x);
}

VEC_FN vec_t vec_f16_round(vec_t low, vec_t high)
{
    return (vec_t)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)low), (float32x4_t)high);
}

VEC_FN void vec_zip32(vec_t *even, vec_t *odd)
{
    const uint32x4x2_t both = vzipq_u32((uint32x4_t)*even, (uint32x4_t)*odd);
    *even                   = (vec_t)both.val[0];
    *odd                    = (vec_t)both.val[1];
}

VEC_FN void vec_unzip32(vec_t *low, vec_t *high)
{
    const uint32x4x2_t both = vuzpq_u32((uint32x4_t)*low, (uint32x4_t)*high);
    *low                    = (vec_t)both.val[0];
    *high                   = (vec_t)both.val[1];
}

const cpu_kernels_t cpu_neon = VEC_KERNELS(neon_usable);

#endif
