/* What each name in the table of reductions does to a whole vector. It mirrors utils/elements.h.
 *
 * The file that includes this defines VEC_BYTES and VEC_FN first, and afterwards the few functions
 * declared here that the compiler's vector extensions cannot express. */
#ifndef TUTTI_MC_CPU_LANES_H
#define TUTTI_MC_CPU_LANES_H

#include "utils/elements.h"

#define LANES(name, type) typedef type name __attribute__((vector_size(VEC_BYTES)))
LANES(u8_v, uint8_t);
LANES(u16_v, uint16_t);
LANES(u32_v, uint32_t);
LANES(u64_v, uint64_t);
LANES(i8_v, int8_t);
LANES(i16_v, int16_t);
LANES(i32_v, int32_t);
LANES(i64_v, int64_t);
LANES(f32_v, float);
LANES(f64_v, double);

/* Lanes of any type. */
typedef u64_v vec_t;

/* Swaps each even 64-bit lane with the next. */
VEC_FN vec_t vec_swap64(vec_t x);
/* Takes the even 64-bit lanes from one, and the odd ones from the other. */
VEC_FN vec_t vec_blend64(vec_t even, vec_t odd);
/* The 64-bit products of each lane's low 32 bits. */
VEC_FN vec_t vec_multiply32(vec_t a, vec_t b);
/* Between one vector of float16 and two of float32. */
VEC_FN vec_t vec_f16_low(vec_t x);
VEC_FN vec_t vec_f16_high(vec_t x);
VEC_FN vec_t vec_f16_round(vec_t low, vec_t high);
/* Interleaves two vectors of 32-bit lanes in place, and undoes that. */
VEC_FN void vec_zip32(vec_t *even, vec_t *odd);
VEC_FN void vec_unzip32(vec_t *low, vec_t *high);

#define LOW32 0xffffffffU

#define VEC_COMBINE(op, E, expression)                   \
    VEC_FN vec_t vec_##op##_##E(vec_t left, vec_t right) \
    {                                                    \
        const E##_v a = (E##_v)left, b = (E##_v)right;   \
        return (vec_t)(expression);                      \
    }

#define VEC_PICK(op, E, beats)                           \
    VEC_FN vec_t vec_##op##_##E(vec_t left, vec_t right) \
    {                                                    \
        const E##_v a = (E##_v)left, b = (E##_v)right;   \
        const vec_t wins = (vec_t)(a beats b);           \
        return (left & wins) | (right & ~wins);          \
    }

/* ---- Integers ---- */

/* Vector units cannot divide integers, so they multiply: Granlund and Montgomery, "Division by
 * invariant integers using multiplication", figure 4.1. */
typedef struct vec_divisor {
    uint32_t ranks;    /* Where it is 1, the rest is unset. */
    unsigned log;      /* Of `ranks`, rounded up. */
    uint64_t fraction; /* 2^log / ranks - 1, in 64 binary places. */
} vec_divisor_t;

VEC_FN vec_divisor_t vec_divisor(uint32_t ranks)
{
    vec_divisor_t divisor = {.ranks = ranks};
    if (ranks > 1) {
        divisor.log      = 32 - (unsigned)__builtin_clz(ranks - 1);
        divisor.fraction = (uint64_t)(((u128_t)((1ULL << divisor.log) - ranks) << 64) / ranks);
    }
    return divisor;
}

/* The upper half of each lane's product with `m`. */
VEC_FN u8_v vec_upper_u8(u8_v x, uint8_t m)
{
    const u16_v pairs = (u16_v)x;
    return (u8_v)((pairs & 0xff) * (uint16_t)m >> 8 | ((pairs >> 8) * (uint16_t)m & 0xff00));
}

VEC_FN u16_v vec_upper_u16(u16_v x, uint16_t m)
{
    const u32_v pairs = (u32_v)x;
    return (u16_v)((pairs & 0xffff) * (uint32_t)m >> 16 |
                   ((pairs >> 16) * (uint32_t)m & 0xffff0000));
}

VEC_FN u32_v vec_upper_u32(u32_v x, uint32_t m)
{
    const vec_t pairs = (vec_t)x, factor = (vec_t){0} + m;
    return (u32_v)(vec_multiply32(pairs, factor) >> 32 |
                   (vec_multiply32(pairs >> 32, factor) & ~(uint64_t)LOW32));
}

VEC_FN u64_v vec_upper_u64(u64_v x, uint64_t m)
{
    const vec_t low = (vec_t){0} + m, high = low >> 32;
    const vec_t first  = vec_multiply32(x >> 32, low) + (vec_multiply32(x, low) >> 32);
    const vec_t second = vec_multiply32(x, high) + (first & LOW32);
    return vec_multiply32(x >> 32, high) + (first >> 32) + (second >> 32);
}

#define VEC_INTEGERS(U, I, bits)                                                                \
    VEC_COMBINE(sum, U, a + b)                                                                  \
    VEC_COMBINE(prod, U, (a * b))                                                               \
    VEC_COMBINE(land, U, ((a != 0) & (b != 0) & 1))                                             \
    VEC_COMBINE(lor, U, (((a | b) != 0) & 1))                                                   \
    VEC_COMBINE(lxor, U, (((a == 0) ^ (b == 0)) & 1))                                           \
    VEC_PICK(max, U, >)                                                                         \
    VEC_PICK(min, U, <)                                                                         \
    VEC_PICK(max, I, >)                                                                         \
    VEC_PICK(min, I, <)                                                                         \
    VEC_FN vec_t vec_divide_##U(vec_t sum, vec_divisor_t divisor)                               \
    {                                                                                           \
        if (divisor.log > (bits))                                                               \
            return (vec_t){0};                                                                  \
        const U##_v x     = (U##_v)sum;                                                         \
        const U##_v upper = vec_upper_##U(x, (U##_t)((divisor.fraction >> (64 - (bits))) + 1)); \
        return (vec_t)((upper + ((x - upper) >> 1)) >> (U##_t)(divisor.log - 1));               \
    }                                                                                           \
    VEC_FN vec_t vec_divide_##I(vec_t sum, vec_divisor_t divisor)                               \
    {                                                                                           \
        const U##_v sign = (U##_v)((I##_v)sum < 0), size = ((U##_v)sum ^ sign) - sign;          \
        return (vec_t)(((U##_v)vec_divide_##U((vec_t)size, divisor) ^ sign) - sign);            \
    }

VEC_INTEGERS(u8, i8, 8)
VEC_INTEGERS(u16, i16, 16)
VEC_INTEGERS(u32, i32, 32)
VEC_INTEGERS(u64, i64, 64)

VEC_COMBINE(band, u8, (a & b))
VEC_COMBINE(bor, u8, (a | b))
VEC_COMBINE(bxor, u8, (a ^ b))

/* ---- Floats ---- */

/* Where neither input is the greater, they are equal, zeros of either sign, or one is a NaN. For
 * MIN the OR of their bits is right in each case: it is -0 if either is, and a NaN if either is. */
#define VEC_FLOATS(F, U, nan)                                                 \
    VEC_COMBINE(sum, F, a + b)                                                \
    VEC_COMBINE(prod, F, (a * b))                                             \
    VEC_COMBINE(min, F, (left & ~(vec_t)(b < a)) | (right & ~(vec_t)(a < b))) \
    VEC_COMBINE(max, F, -(F##_v)vec_min_##F((vec_t)-a, (vec_t)-b))            \
    VEC_FN vec_t vec_divide_##F(vec_t sum, vec_divisor_t divisor)             \
    {                                                                         \
        return (vec_t)((F##_v)sum / (F##_t)divisor.ranks);                    \
    }                                                                         \
    VEC_FN vec_t vec_one_nan_##F(vec_t x)                                     \
    {                                                                         \
        const U##_v is_nan = (U##_v)((F##_v)x != (F##_v)x);                   \
        return (vec_t)(((U##_v)x & ~is_nan) | (is_nan & (nan)));              \
    }

VEC_FLOATS(f32, u32, F32_NAN)
VEC_FLOATS(f64, u64, F64_NAN)

VEC_FN vec_t vec_swap32(vec_t x)
{
    return x << 32 | x >> 32;
}

VEC_FN vec_t vec_blend32(vec_t even, vec_t odd)
{
    return (even & LOW32) | (odd & ~(uint64_t)LOW32);
}

#define VEC_COMPLEX(bits)                                                                          \
    VEC_FN vec_t vec_prod_c##bits(vec_t a, vec_t b)                                                \
    {                                                                                              \
        const vec_t like = vec_prod_f##bits(a, b), mixed = vec_prod_f##bits(a, vec_swap##bits(b)); \
        return vec_blend##bits((vec_t)((f##bits##_v)like - (f##bits##_v)vec_swap##bits(like)),     \
                               vec_sum_f##bits(vec_swap##bits(mixed), mixed));                     \
    }

VEC_COMPLEX(32)
VEC_COMPLEX(64)

/* ---- Small floats. A vector of them widens into two or four parts of float32 ---- */

VEC_FN vec_t vec_f16_widen(vec_t x, size_t part)
{
    return part ? vec_f16_high(x) : vec_f16_low(x);
}

VEC_FN vec_t vec_f16_narrow(const vec_t *parts)
{
    return vec_f16_round(parts[0], parts[1]);
}

/* A bfloat16 is the upper half of a float32, so its even and odd lanes widen where they lie. */
VEC_FN vec_t vec_bf16_widen(vec_t x, size_t part)
{
    return (vec_t)(part ? (u32_v)x & 0xffff0000 : (u32_v)x << 16);
}

/* A NaN stays one: its lower half is zero, as an input's is. */
VEC_FN vec_t vec_bf16_narrow(const vec_t *parts)
{
    const u32_v even = (u32_v)parts[0], odd = (u32_v)parts[1];
    const u16_v kept = (u16_v)(even >> 16 | (odd & 0xffff0000));
    const u16_v rest = (u16_v)((even & 0xffff) | odd << 16);
    return (vec_t)(kept - (u16_v)((rest | (kept & 1)) > 0x8000));
}

#define VEC_HALF_NAN(H, infinity, nan)                                  \
    VEC_FN vec_t vec_one_nan_##H(vec_t x)                               \
    {                                                                   \
        const u16_v is_nan = (u16_v)(((i16_v)x & 0x7fff) > (infinity)); \
        return (vec_t)(((u16_v)x & ~is_nan) | (is_nan & (nan)));        \
    }

VEC_HALF_NAN(f16, 0x7c00, F16_NAN)
VEC_HALF_NAN(bf16, 0x7f80, BF16_NAN)

/* Parts 0 and 2 come from the even bytes, and 1 and 3 from the odd ones. */
VEC_FN u16_v vec_upper_bytes(vec_t x, size_t part)
{
    return part % 2 ? (u16_v)x & 0xff00 : (u16_v)x << 8;
}

VEC_FN vec_t vec_e5m2_widen(vec_t x, size_t part)
{
    return vec_f16_widen((vec_t)vec_upper_bytes(x, part), part / 2);
}

VEC_FN vec_t vec_e4m3_widen(vec_t x, size_t part)
{
    const u16_v upper = vec_upper_bytes(x, part), size = upper & 0x7f00;
    const u16_v half = size >> 1 | (upper & 0x8000) | ((u16_v)(size == E4M3_NAN << 8) & F16_NAN);
    return (vec_t)((f32_v)vec_f16_widen((vec_t)half, part / 2) * 256.0F);
}

/* As f32_to_grid. A NaN fails both comparisons, and stays one. */
VEC_FN f32_v vec_to_grid(vec_t x, unsigned digits, float least, float most)
{
    const u32_v sign = (u32_v)x & 0x80000000, any = (u32_v)x ^ sign;
    const u32_v over = (u32_v)((f32_v)any > most), normal = (u32_v)((f32_v)any > least);
    const u32_v size  = (any & ~over) | (over & f32_bits(most));
    const f32_v power = (f32_v)(((size & normal & F32_EXPONENT) | (~normal & f32_bits(least))) +
                                ((FLT_MANT_DIG - 1 - digits) << (FLT_MANT_DIG - 1)));
    return (f32_v)((u32_v)((f32_v)size + power - power) | sign);
}

/* These two leave each result in the upper byte of a 16-bit lane, and zero in the lower. */
VEC_FN u16_v vec_e5m2_round(vec_t low, vec_t high)
{
    return (u16_v)vec_one_nan_f16(
        vec_f16_round((vec_t)vec_to_grid(low, E5M2_GRID), (vec_t)vec_to_grid(high, E5M2_GRID)));
}

VEC_FN u16_v vec_e4m3_round(vec_t low, vec_t high)
{
    const u16_v half   = (u16_v)vec_f16_round((vec_t)(vec_to_grid(low, E4M3_GRID) * 0x1p-8F),
                                              (vec_t)(vec_to_grid(high, E4M3_GRID) * 0x1p-8F));
    const u16_v is_nan = (u16_v)((half & 0x4000) != 0);
    return ((half << 1 | (half & 0x8000)) & ~is_nan) | (is_nan & E4M3_NAN << 8);
}

#define VEC_FLOAT8_NARROW(E)                                      \
    VEC_FN vec_t vec_##E##_narrow(const vec_t *parts)             \
    {                                                             \
        return (vec_t)(vec_##E##_round(parts[0], parts[2]) >> 8 | \
                       vec_##E##_round(parts[1], parts[3]));      \
    }

VEC_FLOAT8_NARROW(e4m3)
VEC_FLOAT8_NARROW(e5m2)

/* ---- How elements become accumulators, and back. A NULL entry changes nothing ---- */

#define VEC_MOST_PARTS 4

typedef struct vec_format {
    size_t parts;
    vec_t (*one_nan)(vec_t x);
    vec_t (*widen)(vec_t x, size_t part);
    vec_t (*narrow)(const vec_t *parts);
    bool unzips; /* Each even part holds even elements, and the next one those between them. */
    /* Optional: has bits set if either holds a NaN, at half the cost of one_nan for one. */
    vec_t (*unordered)(vec_t a, vec_t b);
} vec_format_t;

#if VEC_BYTES == 32
VEC_FN vec_t vec_unordered_f32(vec_t a, vec_t b)
{
    return (vec_t)_mm256_cmp_ps((__m256)a, (__m256)b, _CMP_UNORD_Q);
}

VEC_FN vec_t vec_unordered_f64(vec_t a, vec_t b)
{
    return (vec_t)_mm256_cmp_pd((__m256d)a, (__m256d)b, _CMP_UNORD_Q);
}
#else
#define vec_unordered_f32 NULL
#define vec_unordered_f64 NULL
#endif

#define VEC_FLOAT_FORMAT(F)                                                    \
    {                                                                          \
        .parts = 1, .one_nan = vec_one_nan_##F, .unordered = vec_unordered_##F \
    }

static const vec_format_t vec_u8 = {.parts = 1}, vec_u16 = {.parts = 1}, vec_u32 = {.parts = 1},
                          vec_u64 = {.parts = 1}, vec_i8 = {.parts = 1}, vec_i16 = {.parts = 1},
                          vec_i32 = {.parts = 1}, vec_i64 = {.parts = 1};
static const vec_format_t vec_f32  = VEC_FLOAT_FORMAT(f32);
static const vec_format_t vec_c32  = VEC_FLOAT_FORMAT(f32);
static const vec_format_t vec_f64  = VEC_FLOAT_FORMAT(f64);
static const vec_format_t vec_c64  = VEC_FLOAT_FORMAT(f64);
static const vec_format_t vec_f16  = {2, vec_one_nan_f16, vec_f16_widen, vec_f16_narrow,
                                      .unzips = false};
static const vec_format_t vec_bf16 = {2, vec_one_nan_bf16, vec_bf16_widen, vec_bf16_narrow,
                                      .unzips = true};
static const vec_format_t vec_e4m3 = {4, NULL, vec_e4m3_widen, vec_e4m3_narrow, .unzips = true};
static const vec_format_t vec_e5m2 = {4, NULL, vec_e5m2_widen, vec_e5m2_narrow, .unzips = true};

#define vec_keep NULL

#endif
