/* Test data whose right result is known exactly, for any datatype, operation and team size. */
#include "pattern.h"

#include "tool.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    PATTERN_PERIOD     = 1021, /* a prime, so data that moved by a power of two never fits */
    PATTERN_RANK_SHIFT = 389,
    PATTERN_READ       = 4096, /* periods fetched from a GPU at a time */
};

/* The 8-bit floats have the numbers of tutti_ext.h, which the timers lack: they use UCC's headers.
 */
const pattern_type_t pattern_types[PATTERN_TYPES] = {
    {"float32", UCC_DT_FLOAT32, 4, PATTERN_REAL, 24},
    {"float16", UCC_DT_FLOAT16, 2, PATTERN_REAL, 11},
    {"bfloat16", UCC_DT_BFLOAT16, 2, PATTERN_REAL, 8},
    {"float8_e4m3", UCC_PREDEFINED_DT(22), 1, PATTERN_REAL, 4},
    {"float8_e5m2", UCC_PREDEFINED_DT(23), 1, PATTERN_REAL, 3},
    {"float64", UCC_DT_FLOAT64, 8, PATTERN_REAL, 24},
    {"float128", UCC_DT_FLOAT128, 16, PATTERN_REAL, 24},
    {"float32_complex", UCC_DT_FLOAT32_COMPLEX, 8, PATTERN_COMPLEX, 24},
    {"float64_complex", UCC_DT_FLOAT64_COMPLEX, 16, PATTERN_COMPLEX, 24},
    {"float128_complex", UCC_DT_FLOAT128_COMPLEX, 32, PATTERN_COMPLEX, 24},
    {"int8", UCC_DT_INT8, 1, PATTERN_INTEGER, 7},
    {"int16", UCC_DT_INT16, 2, PATTERN_INTEGER, 15},
    {"int32", UCC_DT_INT32, 4, PATTERN_INTEGER, 24},
    {"int64", UCC_DT_INT64, 8, PATTERN_INTEGER, 24},
    {"int128", UCC_DT_INT128, 16, PATTERN_INTEGER, 24},
    {"uint8", UCC_DT_UINT8, 1, PATTERN_INTEGER, 8},
    {"uint16", UCC_DT_UINT16, 2, PATTERN_INTEGER, 16},
    {"uint32", UCC_DT_UINT32, 4, PATTERN_INTEGER, 24},
    {"uint64", UCC_DT_UINT64, 8, PATTERN_INTEGER, 24},
    {"uint128", UCC_DT_UINT128, 16, PATTERN_INTEGER, 24},
};

const pattern_op_t pattern_ops[PATTERN_OPS] = {
    {"sum", UCC_OP_SUM}, {"prod", UCC_OP_PROD}, {"min", UCC_OP_MIN},
    {"max", UCC_OP_MAX}, {"avg", UCC_OP_AVG},
};

const char *const pattern_names[PATTERN_KINDS] = {"ramp", "walking-bit"};

/* One real number: a whole element, or half of a complex one. */
typedef union {
    __int128    integer;
    uint32_t    word;
    float       single;
    double      twice;
    long double extended;
} pattern_scalar_t;

static size_t pattern_scalar_bytes(const pattern_type_t *type)
{
    return type->number == PATTERN_COMPLEX ? type->bytes / 2 : type->bytes;
}

/* A float below 32 bits is a float32 that lacks the last digits, and whose exponent is smaller by
 * this. */
static int pattern_rebias(const pattern_type_t *type)
{
    return 128 - (1 << (8 * (int)type->bytes - type->digits - 1));
}

static void pattern_encode(const pattern_type_t *type, double value, char *to)
{
    const size_t     bytes = pattern_scalar_bytes(type);
    pattern_scalar_t scalar;
    memset(&scalar, 0, sizeof(scalar));
    if (type->number == PATTERN_INTEGER)
        scalar.integer = (int64_t)value;
    else if (bytes == 16)
        scalar.extended = value;
    else if (bytes == 8)
        scalar.twice = value;
    else
        scalar.single = (float)(bytes == 4 ? value : ldexp(fabs(value), -pattern_rebias(type)));

    if (type->number == PATTERN_REAL && bytes < 4)
        scalar.word = scalar.word >> (24 - type->digits) | (uint32_t)(value < 0) << (8 * bytes - 1);
    memcpy(to, &scalar, bytes);
}

static double pattern_decode_real(const pattern_type_t *type, const char *from)
{
    const size_t     bytes  = pattern_scalar_bytes(type);
    pattern_scalar_t scalar = {0};
    memcpy(&scalar, from, bytes);
    if (bytes > 2)
        return bytes == 4 ? scalar.single : bytes == 8 ? scalar.twice : (double)scalar.extended;
    const uint32_t sign = scalar.word & 1U << (8 * bytes - 1);
    scalar.word         = (scalar.word ^ sign) << (24 - type->digits);
    return ldexp(sign ? -scalar.single : scalar.single, pattern_rebias(type));
}

/* Complex numbers lie on the diagonal, or for a product on the real axis. */
static void pattern_store(const pattern_t *pattern, char *period, size_t index, double value)
{
    const pattern_type_t *type = pattern->type;
    char                 *to   = period + index * type->bytes;
    pattern_encode(type, value, to);
    if (type->number == PATTERN_COMPLEX)
        pattern_encode(type, pattern->op->op == UCC_OP_PROD ? 0 : value, to + type->bytes / 2);
}

/* An operand, small enough that no order of operations rounds or overflows. */
static double pattern_operand(const pattern_t *pattern, pattern_kind_t kind, size_t index)
{
    const size_t exact = ((size_t)1 << pattern->type->digits) - 1;
    const size_t most  = exact / pattern->ranks;
    if (pattern->op->op == UCC_OP_PROD)
        return index % 256 == 0 && pattern->ranks <= PATTERN_PERIOD ? 2 : index % 3 ? 1 : -1;
    if (most == 0) /* More ranks than the type can count: only a few contribute. */
        return index < exact / (pattern->ranks / PATTERN_PERIOD + 1);
    if (kind == PATTERN_RAMP)
        return (double)(index % (most + 1));
    return (double)((size_t)1 << index % (ilogb((double)most) + 2) >> 1); /* 0, 1, 2, 4, ... */
}

static double pattern_combine(ucc_reduction_op_t op, double a, double b)
{
    if (op == UCC_OP_MIN || op == UCC_OP_MAX)
        return (a < b) == (op == UCC_OP_MIN) ? a : b;
    return op == UCC_OP_PROD ? a * b : a + b;
}

static void pattern_make_operands(const pattern_t *pattern, pattern_kind_t kind)
{
    const ucc_reduction_op_t op = pattern->op->op;
    double                   operands[PATTERN_PERIOD];
    for (size_t i = 0; i < PATTERN_PERIOD; i++)
        operands[i] = pattern_operand(pattern, kind, i);
    for (size_t i = 0; i < PATTERN_PERIOD; i++) {
        double result = operands[i];
        for (size_t rank = 1; rank < (size_t)pattern->ranks; rank++)
            result = pattern_combine(op, result,
                                     operands[(i + rank * PATTERN_RANK_SHIFT) % PATTERN_PERIOD]);
        pattern_store(pattern, pattern->input, i, operands[i]);
        pattern_store(pattern, pattern->reduced, i,
                      op == UCC_OP_AVG ? result / pattern->ranks : result);
    }
}

/* Data that is only moved uses every bit. */
static void pattern_make_bytes(const pattern_t *pattern, pattern_kind_t kind)
{
    const size_t bytes = pattern->type->bytes;
    for (size_t at = 0; at < PATTERN_PERIOD * bytes; at++) {
        const size_t bit   = at / bytes % (8 * bytes);
        const int    walk  = bit / 8 == at % bytes ? 1 << bit % 8 : 0;
        pattern->input[at] = (char)(kind == PATTERN_RAMP ? (int)(at + at / 256) : walk);
    }
}

pattern_t pattern_create(pattern_kind_t kind, const pattern_type_t *type, const pattern_op_t *op,
                         int ranks)
{
    const size_t    period  = PATTERN_PERIOD * type->bytes;
    const pattern_t pattern = {type, op, ranks, tool_alloc(2, period), tool_alloc(2, period)};
    if (op)
        pattern_make_operands(&pattern, kind);
    else
        pattern_make_bytes(&pattern, kind);
    memcpy(pattern.input + period, pattern.input, period);
    memcpy(pattern.reduced + period, pattern.reduced, period);
    return pattern;
}

void pattern_destroy(pattern_t *pattern)
{
    free(pattern->input);
    free(pattern->reduced);
    *pattern = (pattern_t){0};
}

/* The first period of a span. */
static const char *pattern_period(const pattern_t *pattern, pattern_span_t span)
{
    if (span.rank == PATTERN_REDUCED)
        return pattern->reduced + span.first % PATTERN_PERIOD * pattern->type->bytes;
    const size_t first = span.first + (size_t)span.rank * PATTERN_RANK_SHIFT;
    return pattern->input + first % PATTERN_PERIOD * pattern->type->bytes;
}

void pattern_write(const pattern_t *pattern, const buffer_t *buffer, pattern_span_t span)
{
    const size_t bytes = pattern->type->bytes;
    buffer_tile(buffer, span.offset * bytes, span.count * bytes, pattern_period(pattern, span),
                PATTERN_PERIOD * bytes);
}

/* Reduced floats may differ in padding and in the sign of zero, and an average in its rounding. */
static bool pattern_same_number(const pattern_t *pattern, const char *found, const char *expected)
{
    const pattern_type_t *type = pattern->type;
    if (!pattern->op || type->number == PATTERN_INTEGER)
        return false;
    const double right = pattern_decode_real(type, expected);
    /* An 8-bit float's average may be subnormal. */
    const double least = type->bytes == 1 ? pattern_decode_real(type, "\1") : 0;
    const double slack = pattern->op->op == UCC_OP_AVG ? ldexp(right, 3 - type->digits) + least : 0;
    return fabs(pattern_decode_real(type, found) - right) <= slack;
}

/* The first wrong byte, or `bytes` if there is none. */
static size_t pattern_compare(const pattern_t *pattern, const char *found, const char *expected,
                              size_t bytes)
{
    const size_t scalar = pattern_scalar_bytes(pattern->type);
    if (!memcmp(found, expected, bytes))
        return bytes;
    for (size_t at = 0; at < bytes; at++) {
        const size_t start = at - at % scalar;
        if (found[at] != expected[at] &&
            !pattern_same_number(pattern, found + start, expected + start))
            return at;
    }
    return bytes;
}

bool pattern_check(const pattern_t *pattern, const buffer_t *buffer, pattern_span_t span,
                   pattern_fault_t *fault)
{
    const char  *expected = pattern_period(pattern, span);
    const size_t period   = PATTERN_PERIOD * pattern->type->bytes;
    const size_t start    = span.offset * pattern->type->bytes;
    const size_t total    = span.count * pattern->type->bytes;
    const size_t batch    = period * (buffer->kind == BUFFER_HOST ? 1 : PATTERN_READ);
    char        *copy     = tool_alloc(total < batch ? total : batch, 1);
    bool         right    = true;

    for (size_t done = 0; done < total && right; done += period) {
        const size_t left = total - done, bytes = left < period ? left : period;
        if (done % batch == 0)
            buffer_read(buffer, start + done, copy, left < batch ? left : batch);
        const char  *found = copy + done % batch;
        const size_t wrong = pattern_compare(pattern, found, expected, bytes);
        if (!(right = wrong == bytes))
            *fault = (pattern_fault_t){start + done + wrong, found[wrong], expected[wrong]};
    }
    free(copy);
    return right;
}
