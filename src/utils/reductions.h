/* The table of reductions, from which the CPU's kernels and the GPU's are generated.
 *
 * A row is one kernel: X(OP, element, combine, finish, datatypes).
 *   OP         UCC_OP_<OP>. The kernel is named after it and the element.
 *   element    How a value is loaded and stored: see utils/elements.h.
 *   combine    Folds the next input into the accumulator.
 *   finish     Divides by the number of ranks, or is `keep`.
 *   datatypes  A mask of the types that it serves. Types whose bits behave alike share a kernel:
 *              signed and unsigned sums, complex and real sums, bitwise operations of any width. */
#ifndef TUTTI_UTILS_REDUCTIONS_H
#define TUTTI_UTILS_REDUCTIONS_H

#include "utils/grouping.h"

#include <ucc/api/tutti_ext.h>
#include <ucc/api/tutti_mc.h>

#define TUTTI_TYPE_BIT(datatype) (1U << ((datatype) >> UCC_DATATYPE_SHIFT))

#define TUTTI_INT(bits)     TUTTI_TYPE_BIT(UCC_DT_INT##bits)
#define TUTTI_UINT(bits)    TUTTI_TYPE_BIT(UCC_DT_UINT##bits)
#define TUTTI_INTS(bits)    (TUTTI_INT(bits) | TUTTI_UINT(bits))
#define TUTTI_FLOAT(bits)   TUTTI_TYPE_BIT(UCC_DT_FLOAT##bits)
#define TUTTI_FLOAT8(kind)  TUTTI_TYPE_BIT(TUTTI_DT_FLOAT8_##kind)
#define TUTTI_COMPLEX(bits) TUTTI_TYPE_BIT(UCC_DT_FLOAT##bits##_COMPLEX)
#define TUTTI_ALL_INTS \
    (TUTTI_INTS(8) | TUTTI_INTS(16) | TUTTI_INTS(32) | TUTTI_INTS(64) | TUTTI_INTS(128))
#define TUTTI_BFLOAT16 TUTTI_TYPE_BIT(UCC_DT_BFLOAT16)

#define TUTTI_INTEGER_ROWS(X, bits)                                \
    X(SUM, u##bits, sum_u##bits, keep, TUTTI_INTS(bits))           \
    X(PROD, u##bits, prod_u##bits, keep, TUTTI_INTS(bits))         \
    X(LAND, u##bits, land_u##bits, keep, TUTTI_INTS(bits))         \
    X(LOR, u##bits, lor_u##bits, keep, TUTTI_INTS(bits))           \
    X(LXOR, u##bits, lxor_u##bits, keep, TUTTI_INTS(bits))         \
    X(MAX, u##bits, max_u##bits, keep, TUTTI_UINT(bits))           \
    X(MIN, u##bits, min_u##bits, keep, TUTTI_UINT(bits))           \
    X(AVG, u##bits, sum_u##bits, divide_u##bits, TUTTI_UINT(bits)) \
    X(MAX, i##bits, max_i##bits, keep, TUTTI_INT(bits))            \
    X(MIN, i##bits, min_i##bits, keep, TUTTI_INT(bits))            \
    X(AVG, i##bits, sum_u##bits, divide_i##bits, TUTTI_INT(bits))

/* `wide` is the type that accumulates. */
#define TUTTI_FLOAT_ROWS(X, element, wide, real, complex)          \
    X(SUM, element, sum_##wide, keep, (real) | (complex))          \
    X(AVG, element, sum_##wide, divide_##wide, (real) | (complex)) \
    X(PROD, element, prod_##wide, keep, real)                      \
    X(MAX, element, max_##wide, keep, real)                        \
    X(MIN, element, min_##wide, keep, real)

#define TUTTI_COMPLEX_ROWS(X, bits)                                               \
    TUTTI_FLOAT_ROWS(X, f##bits, f##bits, TUTTI_FLOAT(bits), TUTTI_COMPLEX(bits)) \
    X(PROD, c##bits, prod_c##bits, keep, TUTTI_COMPLEX(bits))

#define TUTTI_PAIR_ROWS(X, value, datatype)                                 \
    X(MAXLOC, value##_pair, maxloc_##value, keep, TUTTI_TYPE_BIT(datatype)) \
    X(MINLOC, value##_pair, minloc_##value, keep, TUTTI_TYPE_BIT(datatype))

/* What a CPU's vector unit can do. */
#define TUTTI_VECTOR_REDUCTIONS(X)                        \
    TUTTI_COMPLEX_ROWS(X, 32)                             \
    TUTTI_COMPLEX_ROWS(X, 64)                             \
    TUTTI_FLOAT_ROWS(X, f16, f32, TUTTI_FLOAT(16), 0)     \
    TUTTI_FLOAT_ROWS(X, bf16, f32, TUTTI_BFLOAT16, 0)     \
    TUTTI_FLOAT_ROWS(X, e4m3, f32, TUTTI_FLOAT8(E4M3), 0) \
    TUTTI_FLOAT_ROWS(X, e5m2, f32, TUTTI_FLOAT8(E5M2), 0) \
    TUTTI_INTEGER_ROWS(X, 8)                              \
    TUTTI_INTEGER_ROWS(X, 16)                             \
    TUTTI_INTEGER_ROWS(X, 32)                             \
    TUTTI_INTEGER_ROWS(X, 64)                             \
    X(BAND, u8, band_u8, keep, TUTTI_ALL_INTS)            \
    X(BOR, u8, bor_u8, keep, TUTTI_ALL_INTS)              \
    X(BXOR, u8, bxor_u8, keep, TUTTI_ALL_INTS)

/* What a GPU can do: all but `long double`. */
#define TUTTI_GPU_REDUCTIONS(X)                     \
    TUTTI_VECTOR_REDUCTIONS(X)                      \
    TUTTI_INTEGER_ROWS(X, 128)                      \
    TUTTI_PAIR_ROWS(X, f32, TUTTI_DT_FLOAT32_INDEX) \
    TUTTI_PAIR_ROWS(X, f64, TUTTI_DT_FLOAT64_INDEX) \
    TUTTI_PAIR_ROWS(X, i16, TUTTI_DT_INT16_INDEX)   \
    TUTTI_PAIR_ROWS(X, i32, TUTTI_DT_INT32_INDEX)   \
    TUTTI_PAIR_ROWS(X, i64, TUTTI_DT_INT64_INDEX)

#define TUTTI_REDUCTIONS(X)    \
    TUTTI_GPU_REDUCTIONS(X)    \
    TUTTI_COMPLEX_ROWS(X, 128) \
    TUTTI_PAIR_ROWS(X, f128, TUTTI_DT_FLOAT128_INDEX)

/* Each list starts with the one above it, so a row has the same number in all. */
#define TUTTI_ROW_NUMBER(OP, element, combine, finish, datatypes) TUTTI_ROW_##OP##_##element,
typedef enum { TUTTI_REDUCTIONS(TUTTI_ROW_NUMBER) TUTTI_ROWS } tutti_row_t;

/* TUTTI_TYPE_BIT, but 0 for a handle that is not a predefined type's. */
static inline unsigned tutti_type_bit(ucc_datatype_t datatype)
{
    return datatype & ~UCC_PREDEFINED_DT(31) ? 0 : TUTTI_TYPE_BIT(datatype);
}

/* TUTTI_ROWS where the datatype lacks the operation. */
static inline tutti_row_t tutti_row_find(ucc_datatype_t datatype, ucc_reduction_op_t op)
{
#define TUTTI_ROW_KEY(OP, element, combine, finish, datatypes) {UCC_OP_##OP, (datatypes)},
    static const struct {
        ucc_reduction_op_t op;
        unsigned           datatypes;
    } keys[] = {TUTTI_REDUCTIONS(TUTTI_ROW_KEY)};

    unsigned row = 0;
    while (row < TUTTI_ROWS &&
           !(keys[row].op == op && (keys[row].datatypes & tutti_type_bit(datatype))))
        row++;
    return (tutti_row_t)row;
}

/* The types of a premultiplied sum: X(element, the element that accumulates, datatypes). */
#define TUTTI_SCALES(X)                              \
    X(u8, u8, TUTTI_INTS(8))                         \
    X(u16, u16, TUTTI_INTS(16))                      \
    X(u32, u32, TUTTI_INTS(32))                      \
    X(u64, u64, TUTTI_INTS(64))                      \
    X(f32, f32, TUTTI_FLOAT(32) | TUTTI_COMPLEX(32)) \
    X(f64, f64, TUTTI_FLOAT(64) | TUTTI_COMPLEX(64)) \
    X(f16, f32, TUTTI_FLOAT(16))                     \
    X(bf16, f32, TUTTI_BFLOAT16)                     \
    X(e4m3, f32, TUTTI_FLOAT8(E4M3))                 \
    X(e5m2, f32, TUTTI_FLOAT8(E5M2))

#define TUTTI_SCALE_NUMBER(element, wide, datatypes) TUTTI_SCALE_##element,
typedef enum { TUTTI_SCALES(TUTTI_SCALE_NUMBER) TUTTI_SCALE_ROWS } tutti_scale_row_t;

/* TUTTI_SCALE_ROWS where the datatype has none. */
static inline tutti_scale_row_t tutti_scale_row_find(ucc_datatype_t datatype)
{
#define TUTTI_SCALE_KEY(element, wide, datatypes) (datatypes),
    static const unsigned keys[] = {TUTTI_SCALES(TUTTI_SCALE_KEY)};

    unsigned row = 0;
    while (row < TUTTI_SCALE_ROWS && !(keys[row] & tutti_type_bit(datatype)))
        row++;
    return (tutti_scale_row_t)row;
}

/* Whether the order of its terms can change a result, so that it follows utils/grouping.h. A user's
 * type counts whatever its `op`, and pairs do since zeros of either sign can tie. */
static inline bool tutti_reduction_is_grouped(const tutti_reduction_t *reduction)
{
    const unsigned type = tutti_type_bit(reduction->datatype);
    return !type ||
           !((type & TUTTI_ALL_INTS) || reduction->op == UCC_OP_MAX || reduction->op == UCC_OP_MIN);
}

/* How many times as long a partial result is as an input: small floats accumulate in float32. */
static inline unsigned tutti_reduction_widening(const tutti_reduction_t *reduction)
{
    const unsigned type = tutti_type_bit(reduction->datatype);
    if (!tutti_reduction_is_grouped(reduction))
        return 1;
    if (type & (TUTTI_FLOAT8(E4M3) | TUTTI_FLOAT8(E5M2)))
        return 4;
    return type & (TUTTI_FLOAT(16) | TUTTI_BFLOAT16) ? 2 : 1;
}

/* Whether a machine's sum is divided before it is rounded, since it may not fit the type. */
static inline bool tutti_reduction_shrinks(const tutti_reduction_t *reduction)
{
    return reduction->op == UCC_OP_AVG && reduction->datatype != UCC_DT_BFLOAT16 &&
           tutti_reduction_widening(reduction) > 1;
}

/* By what: for float16 a power of two, which is exact. An 8-bit float gets the machine's mean, as
 * any other quotient could round up by so much that the team's average overflows. */
static inline uint32_t tutti_reduction_shrinkage(const tutti_reduction_t *reduction, uint32_t ranks)
{
    if (ranks == 1 || !tutti_reduction_shrinks(reduction))
        return 1;
    return reduction->datatype == UCC_DT_FLOAT16 ? 2U << (31 - __builtin_clz(ranks - 1)) : ranks;
}

/* What a kernel divides its result by. */
static inline uint32_t tutti_reduction_divisor(const tutti_reduction_t *reduction, unsigned flags)
{
    return reduction->op == UCC_OP_AVG && (flags & TUTTI_REDUCE_FINAL) ? reduction->ranks : 1;
}

#endif
