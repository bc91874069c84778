/* What each name in the table of reductions does to one element, for C and for CUDA.
 *
 * An element E takes E_BYTES in memory. load_E reads it, at any alignment, as an accumulator of
 * type E_t. store_E writes every one of its bytes: padding as zeros, and any NaN as the positive
 * quiet one, since processors differ in the NaN that they make. */
#ifndef TUTTI_UTILS_ELEMENTS_H
#define TUTTI_UTILS_ELEMENTS_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define ELEMENT_FN __device__ __forceinline__
#else
#define ELEMENT_FN static inline
#endif

/* The `finish` of every row but AVG's. */
#define keep(x, ranks) ((void)(ranks), (x))

/* ---- Integers ---- */

#define INTEGER_STORAGE(E, T)                    \
    typedef T E##_t;                             \
    enum { E##_BYTES = sizeof(T) };              \
    ELEMENT_FN E##_t load_##E(const char *at)    \
    {                                            \
        E##_t x;                                 \
        memcpy(&x, at, sizeof(x));               \
        return x;                                \
    }                                            \
    ELEMENT_FN void store_##E(char *at, E##_t x) \
    {                                            \
        memcpy(at, &x, sizeof(x));               \
    }

#define COMBINE(op, E, expression)              \
    ELEMENT_FN E##_t op##_##E(E##_t a, E##_t b) \
    {                                           \
        return (E##_t)(expression);             \
    }

/* Both elements are held unsigned, so that sums and products wrap. */
#define INTEGERS(U, I, unsigned_type, signed_type)                            \
    INTEGER_STORAGE(U, unsigned_type)                                         \
    INTEGER_STORAGE(I, unsigned_type)                                         \
    COMBINE(sum, U, a + b)                                                    \
    COMBINE(prod, U, 1U * a * b)                                              \
    COMBINE(land, U, (a != 0) & (b != 0))                                     \
    COMBINE(lor, U, (a | b) != 0)                                             \
    COMBINE(lxor, U, (a != 0) != (b != 0))                                    \
    COMBINE(max, U, a > b ? a : b)                                            \
    COMBINE(min, U, a < b ? a : b)                                            \
    COMBINE(max, I, (signed_type)a > (signed_type)b ? a : b)                  \
    COMBINE(min, I, (signed_type)a < (signed_type)b ? a : b)                  \
    ELEMENT_FN U##_t divide_##U(U##_t x, uint32_t ranks)                      \
    {                                                                         \
        return (U##_t)(x / ranks);                                            \
    }                                                                         \
    ELEMENT_FN I##_t divide_##I(I##_t x, uint32_t ranks)                      \
    {                                                                         \
        const bool  negative = (signed_type)x < 0;                            \
        const U##_t quotient = divide_##U((U##_t)(negative ? -x : x), ranks); \
        return (I##_t)(negative ? -quotient : quotient);                      \
    }

INTEGERS(u8, i8, uint8_t, int8_t)
INTEGERS(u16, i16, uint16_t, int16_t)
INTEGERS(u32, i32, uint32_t, int32_t)
INTEGERS(u64, i64, uint64_t, int64_t)
INTEGERS(u128, i128, __uint128_t, __int128_t)

COMBINE(band, u8, (a & b))
COMBINE(bor, u8, (a | b))
COMBINE(bxor, u8, (a ^ b))

/* ---- Floats ---- */

#define F16_NAN  0x7e00U
#define BF16_NAN 0x7fc0U
#define F32_NAN  0x7fc00000U
#define F64_NAN  0x7ff8000000000000U

/* A NaN wins MAX and MIN, and -0 is less than +0, so the order of the inputs never matters. */
#define FLOAT(F, T)                                                            \
    typedef T F##_t;                                                           \
    enum { F##_BYTES = sizeof(T) };                                            \
    ELEMENT_FN F##_t load_##F(const char *at)                                  \
    {                                                                          \
        F##_t x;                                                               \
        memcpy(&x, at, sizeof(x));                                             \
        return x;                                                              \
    }                                                                          \
    COMBINE(sum, F, a + b)                                                     \
    COMBINE(prod, F, (a * b))                                                  \
    COMBINE(max, F, a > b || isnan(a) || (a == b && !signbit(a)) ? a : b)      \
    COMBINE(min, F, a < b || isnan(a) || (a == b && signbit(a)) ? a : b)       \
    ELEMENT_FN F##_t divide_##F(F##_t x, uint32_t ranks)                       \
    {                                                                          \
        if (x == 0) /* A GPU divides zeros slowly, and gradients hold many. */ \
            return x;                                                          \
        return x / (F##_t)ranks;                                               \
    }

FLOAT(f32, float)
FLOAT(f64, double)

ELEMENT_FN uint32_t f32_bits(float x)
{
    return load_u32((const char *)&x);
}

ELEMENT_FN float f32_from_bits(uint32_t bits)
{
    return load_f32((const char *)&bits);
}

ELEMENT_FN void store_f32(char *at, float x)
{
    store_u32(at, isnan(x) ? F32_NAN : f32_bits(x));
}

ELEMENT_FN void store_f64(char *at, double x)
{
    store_u64(at, isnan(x) ? F64_NAN : load_u64((const char *)&x));
}

/* ---- Half types: they accumulate as float, and round to the nearest even once ---- */

typedef float f16_t, bf16_t;
enum { f16_BYTES = 2, bf16_BYTES = 2 };

ELEMENT_FN float load_bf16(const char *at)
{
    return f32_from_bits((uint32_t)load_u16(at) << 16);
}

ELEMENT_FN void store_bf16(char *at, float x)
{
    const uint32_t bits = f32_bits(x);
    store_u16(at, (uint16_t)(isnan(x) ? BF16_NAN : (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}

#ifdef __CUDACC__

ELEMENT_FN float load_f16(const char *at)
{
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(load_u16(at)));
    return x;
}

ELEMENT_FN void store_f16(char *at, float x)
{
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    store_u16(at, isnan(x) ? F16_NAN : half);
}

#else

#define F16_REBIAS ((127U - 15U) << 23)

ELEMENT_FN float load_f16(const char *at)
{
    const uint32_t half = load_u16(at), size = half & 0x7fff;
    uint32_t       bits = (size << 13) + F16_REBIAS;
    if (size >= 0x7c00) /* Infinite or NaN. */
        bits += F16_REBIAS;
    else if (size < 0x400) /* Subnormal. */
        bits = f32_bits((float)size * 0x1p-24F);
    return f32_from_bits(bits | (half & 0x8000) << 16);
}

ELEMENT_FN void store_f16(char *at, float x)
{
    const float    size = fabsf(x);
    const uint32_t bits = f32_bits(size);
    uint32_t       half = 0x7c00;
    if (size < 0x1p-14F) /* Beside 0.5, a float's last bit is worth a subnormal half's. */
        half = f32_bits(size + 0.5F) - f32_bits(0.5F);
    else if (size < 65520.0F)
        half = (bits - F16_REBIAS + 0xfff + (bits >> 13 & 1)) >> 13;
    store_u16(at, (uint16_t)(isnan(x) ? F16_NAN : half | (f32_bits(x) >> 16 & 0x8000)));
}

#endif

/* ---- 8-bit floats: they accumulate as float too, and convert by way of float16 ----
 *
 * An e5m2 is the upper byte of a float16. The bits of an e4m3, one place lower, are a float16 of a
 * 256th of its value. An e4m3 has no infinity, and its one NaN has all bits set but the sign. */

typedef float e4m3_t, e5m2_t;
enum { e4m3_BYTES = 1, e5m2_BYTES = 1 };

#define F32_EXPONENT 0x7f800000U
#define E4M3_NAN     0x7fU
/* The stored digits, the least normal value, and the value at which rounding is cut off. */
#define E4M3_GRID 3, 0x1p-6F, 448.0F
#define E5M2_GRID 2, 0x1p-14F, 0x1p16F /* As a float16, that is infinite. */

/* Rounds to the nearest even with so few digits. A sum with the right power of two drops the rest.
 */
ELEMENT_FN float f32_to_grid(float x, unsigned digits, float least, float most)
{
    const float size  = fabsf(x) > most ? most : fabsf(x);
    const float power = f32_from_bits((f32_bits(size > least ? size : least) & F32_EXPONENT) +
                                      ((FLT_MANT_DIG - 1 - digits) << (FLT_MANT_DIG - 1)));
    return copysignf(size + power - power, x);
}

ELEMENT_FN float f16_from_bits(unsigned bits)
{
    const uint16_t half = (uint16_t)bits;
    return load_f16((const char *)&half);
}

ELEMENT_FN unsigned f16_bits(float x)
{
    uint16_t half;
    store_f16((char *)&half, x);
    return half;
}

ELEMENT_FN float load_e5m2(const char *at)
{
    return f16_from_bits((unsigned)load_u8(at) << 8);
}

ELEMENT_FN void store_e5m2(char *at, float x)
{
    store_u8(at, (uint8_t)(f16_bits(f32_to_grid(x, E5M2_GRID)) >> 8));
}

ELEMENT_FN float load_e4m3(const char *at)
{
    const unsigned byte = load_u8(at), size = byte & 0x7f;
    return f16_from_bits(size == E4M3_NAN ? F16_NAN : size << 7 | (byte & 0x80) << 8) * 256.0F;
}

ELEMENT_FN void store_e4m3(char *at, float x)
{
    const unsigned half = f16_bits(f32_to_grid(x, E4M3_GRID) * 0x1p-8F);
    store_u8(at, (uint8_t)(isnan(x) ? E4M3_NAN : (half >> 7 & 0x7f) | (half >> 8 & 0x80)));
}

/* ---- Complex numbers: the schoolbook product, with each operation rounded ---- */

#define COMPLEX(C, F)                                                           \
    typedef struct {                                                            \
        F##_t re, im;                                                           \
    } C##_t;                                                                    \
    enum { C##_BYTES = sizeof(C##_t) };                                         \
    ELEMENT_FN C##_t load_##C(const char *at)                                   \
    {                                                                           \
        const C##_t x = {load_##F(at), load_##F(at + F##_BYTES)};               \
        return x;                                                               \
    }                                                                           \
    ELEMENT_FN void store_##C(char *at, C##_t x)                                \
    {                                                                           \
        store_##F(at, x.re);                                                    \
        store_##F(at + F##_BYTES, x.im);                                        \
    }                                                                           \
    ELEMENT_FN C##_t prod_##C(C##_t a, C##_t b)                                 \
    {                                                                           \
        const C##_t x = {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; \
        return x;                                                               \
    }

COMPLEX(c32, f32)
COMPLEX(c64, f64)

/* ---- Pairs of a value and an index. A NaN wins, and a tie goes to the lower index ---- */

#define PAIR_COMBINE(op, V, beats, is_nan)                                                  \
    ELEMENT_FN V##_pair_t op##_##V(V##_pair_t a, V##_pair_t b)                              \
    {                                                                                       \
        const bool a_wins = a.value beats b.value || (is_nan(a.value) && !is_nan(b.value)); \
        const bool b_wins = b.value beats a.value || (is_nan(b.value) && !is_nan(a.value)); \
        return b_wins || (!a_wins && b.index < a.index) ? b : a;                            \
    }

#define PAIR(V, T, is_nan)                                                                      \
    typedef struct {                                                                            \
        T       value;                                                                          \
        int32_t index;                                                                          \
    } V##_pair_t;                                                                               \
    enum { V##_pair_BYTES = sizeof(V##_pair_t), V##_pair_INDEX = offsetof(V##_pair_t, index) }; \
    ELEMENT_FN V##_pair_t load_##V##_pair(const char *at)                                       \
    {                                                                                           \
        const V##_pair_t x = {(T)load_##V(at), (int32_t)load_u32(at + V##_pair_INDEX)};         \
        return x;                                                                               \
    }                                                                                           \
    ELEMENT_FN void store_##V##_pair(char *at, V##_pair_t x)                                    \
    {                                                                                           \
        memset(at, 0, V##_pair_BYTES);                                                          \
        store_##V(at, (V##_t)x.value);                                                          \
        store_u32(at + V##_pair_INDEX, (uint32_t)x.index);                                      \
    }                                                                                           \
    PAIR_COMBINE(maxloc, V, >, is_nan)                                                          \
    PAIR_COMBINE(minloc, V, <, is_nan)

#define NEVER_NAN(x) false

PAIR(f32, float, isnan)
PAIR(f64, double, isnan)
PAIR(i16, int16_t, NEVER_NAN)
PAIR(i32, int32_t, NEVER_NAN)
PAIR(i64, int64_t, NEVER_NAN)

/* ---- long double, which a GPU lacks ---- */

#ifndef __CUDACC__

FLOAT(f128, long double)

ELEMENT_FN void store_f128(char *at, long double x)
{
    const size_t      used  = LDBL_MANT_DIG == 64 ? 10 : sizeof(x); /* x87's format is padded. */
    const long double value = isnan(x) ? (long double)NAN : x;
    memcpy(at, &value, used);
    memset(at + used, 0, sizeof(x) - used);
}

COMPLEX(c128, f128)
PAIR(f128, long double, isnan)

#endif

#endif
