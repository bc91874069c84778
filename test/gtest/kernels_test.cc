/* The host's kernels, for each instruction set of this processor, against a scalar reference that
 * shares no code with them. It needs no library, so that it also runs under an emulator. */
#include "components/mc/cpu/kernels.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

namespace
{

using Op      = ucc_reduction_op_t;
using Bytes   = std::vector<char>;
using Inputs  = std::vector<const char *>;
using Source  = std::mt19937_64;
using Wide    = __uint128_t;
using Longest = long double;

/* ---- The reference ---- */

template <class T> T get(const char *at)
{
    T value;
    memcpy(&value, at, sizeof(value));
    return value;
}

/* Leaves x87's padding alone. */
template <class T> void put(char *at, T value)
{
    memcpy(at, &value, std::numeric_limits<T>::digits == 64 && sizeof(T) == 16 ? 10 : sizeof(T));
}

/* Two's complement of any width, worked in 128 bits. */
template <size_t size, bool is_signed> struct Integer {
    using Value                     = Wide;
    static constexpr size_t   bytes = size, spare = 128 - 8 * size;
    static constexpr unsigned ops = (1U << UCC_OP_MAXLOC) - 1 + (1U << UCC_OP_AVG);

    static Wide wrap(Wide x)
    {
        return is_signed ? Wide(__int128_t(x << spare) >> spare) : x << spare >> spare;
    }
    static bool less(Wide a, Wide b) { return is_signed ? __int128_t(a) < __int128_t(b) : a < b; }
    static bool is_nan(Wide /*unused*/) { return false; }
    static Wide read(const char *at)
    {
        Wide x = 0;
        memcpy(&x, at, size);
        return wrap(x);
    }
    static void write(char *at, Wide x) { memcpy(at, &x, size); }
    static void draw(Source &source, char *at)
    {
        const Wide any = Wide(source()) << 64 | source(), top = Wide(1) << (8 * size - 1);
        const Wide choices[] = {
            0,   1,       Wide(-1), top, top - 1, any % 7, Wide(1) << any % (8 * size),
            any, any | 1, any | 1};
        write(at, choices[source() % std::size(choices)]);
    }
    static Wide combine(Op op, Wide a, Wide b)
    {
        const Wide results[] = {a + b,  a * b,  less(a, b) ? b : a, less(a, b) ? a : b,
                                a && b, a || b, !a != !b,           a & b,
                                a | b,  a ^ b};
        return wrap(results[op == UCC_OP_AVG ? UCC_OP_SUM : op]);
    }
    static Wide divide(Wide x, uint32_t ranks)
    {
        return is_signed ? Wide(__int128_t(x) / ranks) : x / ranks;
    }
};

constexpr unsigned ARITHMETIC = 1U << UCC_OP_SUM | 1U << UCC_OP_PROD | 1U << UCC_OP_AVG;

template <class T> struct Float {
    using Value                     = T;
    using Limits                    = std::numeric_limits<T>;
    static constexpr size_t   bytes = sizeof(T);
    static constexpr unsigned ops   = ARITHMETIC | 1U << UCC_OP_MAX | 1U << UCC_OP_MIN;

    static bool less(T a, T b) { return a < b; }
    static bool is_nan(T x) { return std::isnan(x); }
    static T    read(const char *at) { return get<T>(at); }
    static void write(char *at, T x) { put(at, std::isnan(x) ? Limits::quiet_NaN() : x); }
    static void draw(Source &source, char *at)
    {
        const T special[] = {0,
                             0,
                             0,
                             1,
                             1,
                             Limits::infinity(),
                             Limits::max(),
                             Limits::min(),
                             Limits::denorm_min(),
                             Limits::quiet_NaN(),
                             T(std::nanf("0x1234"))};
        const T x         = source() % 4 ? T(std::ldexp(Longest(source()), int(source() % 5) - 65))
                                         : special[source() % std::size(special)];
        put(at, source() % 2 ? x : -x);
    }
    static T combine(Op op, T a, T b)
    {
        if (op != UCC_OP_MAX && op != UCC_OP_MIN)
            return op == UCC_OP_PROD ? a * b : a + b;
        if (std::isnan(a) || std::isnan(b))
            return Limits::quiet_NaN();
        return (a == b ? std::signbit(a) : a < b) == (op == UCC_OP_MAX) ? b : a;
    }
    static T divide(T x, uint32_t ranks) { return x / T(ranks); }
};

/* A 16-bit float with `digits` stored digits, converted by arithmetic on its definition. */
template <int digits> struct Half : Float<float> {
    static constexpr size_t bytes = 2;
    static constexpr int    one = 1 << digits, infinity = 0x8000 - one, bias = infinity / one / 2;

    static float read(const char *at)
    {
        const int bits = get<uint16_t>(at) % 0x8000, exponent = bits / one;
        float     size = bits == infinity ? INFINITY : NAN;
        if (bits < infinity)
            size = std::ldexp(float(bits % one + (exponent ? one : 0)),
                              std::max(exponent, 1) - bias - digits);
        return get<int16_t>(at) < 0 ? -size : size;
    }
    static void write(char *at, float x)
    {
        int bits = std::isnan(x) ? infinity + one / 2 : infinity;
        if (std::isfinite(x)) {
            const int exponent = x == 0 ? 1 - bias : std::max(std::ilogb(x), 1 - bias);
            const int steps =
                int(std::nearbyint(std::ldexp(std::fabs(double(x)), digits - exponent)));
            bits = std::min((exponent + bias - 1) * one + steps, infinity);
        }
        put(at, uint16_t(bits + (std::signbit(x) && !std::isnan(x) ? 0x8000 : 0)));
    }
    static void draw(Source &source, char *at)
    {
        char single[sizeof(float)];
        Float<float>::draw(source, single);
        write(at, get<float>(single));
        if (source() % 4 == 0)
            put(at, uint16_t(source()));
    }
};

/* An 8-bit float with `digits` stored digits, whose nearest value is found by search. */
template <int digits> struct Quarter : Float<float> {
    static constexpr size_t bytes        = 1;
    static constexpr bool   has_infinity = digits == 2;
    static constexpr int    one = 1 << digits, bias = (64 >> digits) - 1,
                         last = has_infinity ? 0x7c : 0x7e;

    static float size_of(int bits)
    {
        return std::ldexp(float(bits % one + (bits >= one ? one : 0)),
                          std::max(bits / one, 1) - bias - digits);
    }
    static float read(const char *at)
    {
        const int   bits = *at & 0x7f;
        const float size = bits > last                    ? NAN
                           : has_infinity && bits == last ? INFINITY
                                                          : size_of(bits);
        return *at & 0x80 ? -size : size;
    }
    static void write(char *at, float x)
    {
        int bits = 0;
        for (int step = 64; step; step /= 2) {
            const int   next     = bits + step;
            const float midpoint = (size_of(next - 1) + size_of(next)) / 2;
            if (next <= last &&
                (std::fabs(x) > midpoint || (std::fabs(x) == midpoint && next % 2 == 0)))
                bits = next;
        }
        *at = char(std::isnan(x) ? 0x7f - has_infinity : bits + (std::signbit(x) ? 0x80 : 0));
    }
    static void draw(Source &source, char *at)
    {
        char single[sizeof(float)];
        Float<float>::draw(source, single);
        write(at, get<float>(single));
        if (source() % 4 == 0)
            *at = char(source());
    }
};

template <class T> struct Complex {
    struct Value {
        T re, im;
    };
    static constexpr size_t   bytes = sizeof(Value);
    static constexpr unsigned ops   = ARITHMETIC;

    static Value read(const char *at) { return get<Value>(at); }
    static void  write(char *at, Value x)
    {
        Float<T>::write(at, x.re);
        Float<T>::write(at + sizeof(T), x.im);
    }
    static void draw(Source &source, char *at)
    {
        Float<T>::draw(source, at);
        Float<T>::draw(source, at + sizeof(T));
    }
    static Value combine(Op op, Value a, Value b)
    {
        if (op != UCC_OP_PROD)
            return {a.re + b.re, a.im + b.im};
        const volatile T rounded[] = {a.re * b.re, a.im * b.im, a.re * b.im, a.im * b.re};
        return {rounded[0] - rounded[1], rounded[2] + rounded[3]};
    }
    static Value divide(Value x, uint32_t ranks) { return {x.re / T(ranks), x.im / T(ranks)}; }
};

template <class Of> struct Pair {
    struct Value {
        typename Of::Value value;
        int                index;
    };
    static constexpr size_t   offset = std::max(Of::bytes, sizeof(int)), bytes = 2 * offset;
    static constexpr unsigned ops = 1U << UCC_OP_MAXLOC | 1U << UCC_OP_MINLOC;

    static Value read(const char *at) { return {Of::read(at), get<int>(at + offset)}; }
    static void  write(char *at, Value x)
    {
        Of::write(at, x.value);
        put(at + offset, x.index);
    }
    static void draw(Source &source, char *at)
    {
        Of::draw(source, at);
        put(at + offset, int(source() % 16) - 4);
    }
    static Value combine(Op op, Value a, Value b)
    {
        if (Of::is_nan(a.value) != Of::is_nan(b.value))
            return Of::is_nan(a.value) ? a : b;
        if (Of::less(a.value, b.value) || Of::less(b.value, a.value))
            return Of::less(a.value, b.value) == (op == UCC_OP_MAXLOC) ? b : a;
        return a.index <= b.index ? a : b;
    }
    static Value divide(Value x, uint32_t /*unused*/) { return x; }
};

struct Type {
    const char    *name;
    ucc_datatype_t datatype;
    size_t         bytes;
    unsigned       ops;
    void (*draw)(Source &source, char *at);
    /* Of the elements at `at`, into zeroed memory. */
    void (*reduce)(Op op, const Inputs &inputs, size_t at, uint32_t divisor, size_t fold,
                   char *result);
};

/* Runs of more than `fold` inputs are cut in two, of which the first is never the shorter. */
template <class Kind>
typename Kind::Value grouped(Op op, const char *const *inputs, size_t n, size_t at, size_t fold)
{
    if (n > fold)
        return Kind::combine(op, grouped<Kind>(op, inputs, n - n / 2, at, fold),
                             grouped<Kind>(op, inputs + n - n / 2, n / 2, at, fold));
    auto x = Kind::read(inputs[0] + at);
    for (size_t k = 1; k < n; k++)
        x = Kind::combine(op, x, Kind::read(inputs[k] + at));
    return x;
}

template <class Kind> constexpr Type type_of(const char *name, ucc_datatype_t datatype)
{
    return {
        name,
        datatype,
        Kind::bytes,
        Kind::ops,
        Kind::draw,
        [](Op op, const Inputs &inputs, size_t at, uint32_t divisor, size_t fold, char *result) {
            const auto x = grouped<Kind>(op, inputs.data(), inputs.size(), at, fold);
            Kind::write(result + at, Kind::divide(x, divisor));
        }};
}

#define TYPE(datatype, ...) type_of<__VA_ARGS__>(#datatype, datatype)
constexpr Type TYPES[] = {
    TYPE(UCC_DT_INT8, Integer<1, true>),
    TYPE(UCC_DT_INT16, Integer<2, true>),
    TYPE(UCC_DT_INT32, Integer<4, true>),
    TYPE(UCC_DT_INT64, Integer<8, true>),
    TYPE(UCC_DT_INT128, Integer<16, true>),
    TYPE(UCC_DT_UINT8, Integer<1, false>),
    TYPE(UCC_DT_UINT16, Integer<2, false>),
    TYPE(UCC_DT_UINT32, Integer<4, false>),
    TYPE(UCC_DT_UINT64, Integer<8, false>),
    TYPE(UCC_DT_UINT128, Integer<16, false>),
    TYPE(UCC_DT_FLOAT16, Half<10>),
    TYPE(UCC_DT_BFLOAT16, Half<7>),
    TYPE(TUTTI_DT_FLOAT8_E4M3, Quarter<3>),
    TYPE(TUTTI_DT_FLOAT8_E5M2, Quarter<2>),
    TYPE(UCC_DT_FLOAT32, Float<float>),
    TYPE(UCC_DT_FLOAT64, Float<double>),
    TYPE(UCC_DT_FLOAT128, Float<Longest>),
    TYPE(UCC_DT_FLOAT32_COMPLEX, Complex<float>),
    TYPE(UCC_DT_FLOAT64_COMPLEX, Complex<double>),
    TYPE(UCC_DT_FLOAT128_COMPLEX, Complex<Longest>),
    TYPE(TUTTI_DT_FLOAT32_INDEX, Pair<Float<float>>),
    TYPE(TUTTI_DT_FLOAT64_INDEX, Pair<Float<double>>),
    TYPE(TUTTI_DT_FLOAT128_INDEX, Pair<Float<Longest>>),
    TYPE(TUTTI_DT_INT16_INDEX, Pair<Integer<2, true>>),
    TYPE(TUTTI_DT_INT32_INDEX, Pair<Integer<4, true>>),
    TYPE(TUTTI_DT_INT64_INDEX, Pair<Integer<8, true>>),
};

const Type &type_for(ucc_datatype_t datatype)
{
    size_t at = 0;
    while (TYPES[at].datatype != datatype)
        at++;
    return TYPES[at];
}

/* ---- Running kernels ---- */

const std::vector<cpu_isa_t> &isas()
{
    static std::vector<cpu_isa_t> usable;
    if (usable.empty())
        for (const cpu_isa_t isa : {CPU_AVX512, CPU_AVX2, CPU_NEON, CPU_PORTABLE})
            if (cpu_isa_usable(isa))
                usable.push_back(isa);
    return usable;
}

struct Case {
    const Type &type;
    Op          op;
    Inputs      inputs;
    size_t      count;
    uint32_t    ranks    = 1;
    unsigned    flags    = TUTTI_REDUCE_FINAL;
    size_t      offset   = 0;        /* Of the result, from a margin of 64 bytes. */
    size_t      in_place = SIZE_MAX; /* The input that the result overwrites. */

    Bytes expected() const
    {
        const uint32_t divisor = op == UCC_OP_AVG && (flags & TUTTI_REDUCE_FINAL) ? ranks : 1;
        Bytes          result(count * type.bytes);
        if (inputs.size() == 1 && divisor == 1)
            return {inputs[0], inputs[0] + result.size()};
        for (size_t at = 0; at < result.size(); at += type.bytes)
            type.reduce(op, inputs, at, divisor, flags & TUTTI_REDUCE_IN_PAIRS ? 2 : 8,
                        result.data());
        return result;
    }

    /* Whether each instruction set gives `result`, and writes nothing around it. */
    testing::AssertionResult gives(const Bytes &result) const
    {
        const size_t start = 64 + offset;
        Bytes        wanted(start + result.size() + 64, 0x5a);
        std::copy(result.begin(), result.end(), &wanted[start]);
        for (const cpu_isa_t isa : isas()) {
            Bytes                     got(wanted.size(), 0x5a);
            std::vector<const void *> srcs(inputs.begin(), inputs.end());
            if (in_place < srcs.size())
                srcs[in_place] = memcpy(&got[start], inputs[in_place], result.size());
            const tutti_reduction_t reduction = {cpu_kernel_find(isa, type.datatype, op),
                                                 type.datatype, type.bytes, op, ranks};
            const ucc_status_t      status    = reduction.run(&reduction, &got[start], srcs.data(),
                                                              unsigned(srcs.size()), count, flags);
            if (status != UCC_OK || got != wanted)
                return testing::AssertionFailure()
                       << cpu_isa_names[isa] << ", " << type.name << ", op " << op << ", "
                       << srcs.size() << " inputs of " << count << ", ranks " << ranks << ", flags "
                       << flags << ": byte "
                       << std::mismatch(got.begin(), got.end(), wanted.begin()).first -
                              got.begin() - ptrdiff_t(start)
                       << " is wrong";
        }
        return testing::AssertionSuccess();
    }

    testing::AssertionResult correct() const { return gives(expected()); }
};

class Kernels : public testing::Test
{
protected:
    static uint64_t seed()
    {
        const char *text = getenv("TUTTI_TEST_SEED");
        return text ? strtoull(text, nullptr, 0) : 1;
    }

    /* Random values with random padding. */
    Bytes values(const Type &type, size_t count)
    {
        Bytes bytes(count * type.bytes);
        for (char &byte : bytes)
            byte = char(source());
        for (size_t at = 0; at < bytes.size(); at += type.bytes)
            type.draw(source, &bytes[at]);
        return bytes;
    }

    /* With inputs that start at any element of a pool. */
    void check_shapes(const Type &type, Op op, const char *pool, size_t pool_count)
    {
        constexpr uint32_t RANKS[] = {1,   2,   3,    7,     15,    28,        128,
                                      129, 256, 1000, 65536, 70001, UINT32_MAX};
        for (unsigned round = 0; round < 60; round++) {
            const size_t n     = round == 0  ? 3000
                                 : round % 2 ? 2
                                             : 1 + source() % (round % 8 ? 9 : 20);
            const size_t bytes = round == 0   ? 96
                                 : round < 12 ? round * 500 + source() % 500
                                              : source() % 200;
            Case         shape = {type, op, {}, bytes / type.bytes};
            for (size_t k = 0; k < n; k++)
                shape.inputs.push_back(pool + source() % (pool_count - shape.count) * type.bytes);
            shape.ranks = RANKS[source() % std::size(RANKS)];
            shape.flags = (source() % 4 ? TUTTI_REDUCE_FINAL : 0) |
                          (source() % 2 ? TUTTI_REDUCE_STREAM : 0) |
                          (source() % 4 ? 0 : TUTTI_REDUCE_IN_PAIRS);
            shape.offset =
                source() % 64 / (round % 3 ? type.bytes : 1) * (round % 3 ? type.bytes : 1);
            shape.in_place = source() % (2 * n);
            ASSERT_TRUE(shape.correct());
        }
    }

    Source                     source{seed()};
    const testing::ScopedTrace trace{__FILE__, __LINE__, "seed " + std::to_string(seed())};
};

/* Reduces one element from each rank, repeated so as to fill vectors and a tail. */
template <class T>
testing::AssertionResult yields(ucc_datatype_t datatype, Op op, std::initializer_list<T> inputs,
                                T result)
{
    std::vector<Bytes> filled;
    Case               shape = {type_for(datatype), op, {}, 0, uint32_t(inputs.size())};
    for (const T input : inputs) {
        filled.emplace_back(67 * sizeof(T));
        for (size_t at = 0; at < 67; at++)
            put(&filled.back()[at * sizeof(T)], input);
        shape.inputs.push_back(filled.back().data());
    }
    for (const size_t count : {1, 8, 67}) {
        Bytes wanted(count * sizeof(T));
        for (size_t at = 0; at < count; at++)
            put(&wanted[at * sizeof(T)], result);
        shape.count = count;
        if (testing::AssertionResult verdict = shape.gives(wanted); !verdict)
            return verdict;
    }
    return testing::AssertionSuccess();
}

TEST_F(Kernels, EachTypeHasExactlyItsOperations)
{
    for (const cpu_isa_t isa : isas()) {
        RecordProperty(cpu_isa_names[isa], "tested");
        for (const Type &type : TYPES)
            for (unsigned op = 0; op <= UCC_OP_LAST; op++)
                EXPECT_EQ(bool(type.ops >> op & 1),
                          cpu_kernel_find(isa, type.datatype, Op(op)) != nullptr)
                    << type.name << ", op " << op;
        for (const ucc_datatype_t other :
             {UCC_PREDEFINED_DT(18), UCC_PREDEFINED_DT(32), ucc_datatype_t(1)})
            EXPECT_EQ(nullptr, cpu_kernel_find(isa, other, UCC_OP_SUM));
    }
}

TEST_F(Kernels, RandomShapesMatchTheReference)
{
    for (const Type &type : TYPES) {
        const size_t count = 8192 / type.bytes + 512;
        const Bytes  drawn = values(type, count);
        for (unsigned op = 0; op < UCC_OP_LAST; op++) {
            Bytes pool(source() % 64); /* So that the inputs have any alignment. */
            pool.insert(pool.end(), drawn.begin(), drawn.end());
            if (type.ops >> op & 1)
                check_shapes(type, Op(op), &pool[pool.size() - drawn.size()], count);
        }
    }
}

TEST_F(Kernels, EverySixteenBitValueConvertsAndDivides)
{
    std::vector<uint16_t> all(65536);
    for (size_t value = 0; value < all.size(); value++)
        all[value] = uint16_t(value);
    const char *every = reinterpret_cast<const char *>(all.data());
    for (const ucc_datatype_t datatype :
         {UCC_DT_FLOAT16, UCC_DT_BFLOAT16, UCC_DT_INT16, UCC_DT_UINT16}) {
        const Type &type   = type_for(datatype);
        const Bytes others = values(type, all.size());
        EXPECT_TRUE((Case{type, UCC_OP_SUM, {every, others.data()}, all.size()}.correct()));
        for (const uint32_t ranks : {2, 7, 32768, 65535})
            EXPECT_TRUE((Case{type, UCC_OP_AVG, {every}, all.size(), ranks}.correct()));
    }
    for (const ucc_datatype_t datatype : {UCC_DT_INT8, UCC_DT_UINT8})
        for (uint32_t ranks = 1; ranks < 260; ranks++)
            EXPECT_TRUE((Case{type_for(datatype), UCC_OP_AVG, {every}, 512, ranks}.correct()));
}

TEST_F(Kernels, IntegersWrapAndAverageTowardsZero)
{
    EXPECT_TRUE(yields<int16_t>(UCC_DT_INT16, UCC_OP_SUM, {16384, 16384}, -32768));
    EXPECT_TRUE(yields<uint8_t>(UCC_DT_UINT8, UCC_OP_PROD, {16, 17}, 16));
    EXPECT_TRUE(yields<int32_t>(UCC_DT_INT32, UCC_OP_AVG, {-3, -4}, -3));
    EXPECT_TRUE(yields<int8_t>(UCC_DT_INT8, UCC_OP_AVG, {100, 100}, -28));
    EXPECT_TRUE(yields<int32_t>(UCC_DT_INT32, UCC_OP_LAND, {2, 4}, 1));
    EXPECT_TRUE(yields<int32_t>(UCC_DT_INT32, UCC_OP_LAND, {5}, 5));
}

TEST_F(Kernels, NanAndZeroHaveOneResult)
{
    const uint32_t one = 0x3f800000, nan = 0x7fc00000, odd_nan = 0xff800001, minus = 0x80000000;
    for (const Op op : {UCC_OP_SUM, UCC_OP_PROD, UCC_OP_MAX, UCC_OP_MIN, UCC_OP_AVG}) {
        EXPECT_TRUE(yields<uint32_t>(UCC_DT_FLOAT32, op, {one, odd_nan}, nan));
        EXPECT_TRUE(yields<uint32_t>(UCC_DT_FLOAT32, op, {odd_nan, one}, nan));
    }
    EXPECT_TRUE(yields<uint32_t>(UCC_DT_FLOAT32, UCC_OP_SUM, {0x7f800000, 0xff800000}, nan));
    EXPECT_TRUE(yields<uint32_t>(UCC_DT_FLOAT32, UCC_OP_MAX, {minus, 0, minus}, 0));
    EXPECT_TRUE(yields<uint32_t>(UCC_DT_FLOAT32, UCC_OP_MIN, {0, minus, 0}, minus));
    EXPECT_TRUE(yields<uint32_t>(UCC_DT_FLOAT32, UCC_OP_SUM, {minus, minus}, minus));
}

TEST_F(Kernels, HalfTypesRoundOnce)
{
    /* 2048 + 1 + 1, 256 + 1 + 1, and the mean of twice the largest float16. */
    EXPECT_TRUE(yields<uint16_t>(UCC_DT_FLOAT16, UCC_OP_SUM, {0x6800, 0x3c00, 0x3c00}, 0x6801));
    EXPECT_TRUE(yields<uint16_t>(UCC_DT_BFLOAT16, UCC_OP_SUM, {0x4380, 0x3f80, 0x3f80}, 0x4381));
    EXPECT_TRUE(yields<uint16_t>(UCC_DT_FLOAT16, UCC_OP_AVG, {0x7bff, 0x7bff}, 0x7bff));
}

TEST_F(Kernels, EveryPairOfEightBitFloats)
{
    Bytes left(65536), right(65536);
    for (size_t at = 0; at < left.size(); at++) {
        left[at]  = char(at);
        right[at] = char(at >> 8);
    }
    for (const ucc_datatype_t datatype : {TUTTI_DT_FLOAT8_E4M3, TUTTI_DT_FLOAT8_E5M2})
        for (const Op op : {UCC_OP_SUM, UCC_OP_PROD, UCC_OP_MAX, UCC_OP_MIN, UCC_OP_AVG})
            EXPECT_TRUE((Case{type_for(datatype), op, {left.data(), right.data()}, left.size(), 3}
                             .correct()));
}

TEST_F(Kernels, EightBitFloatsRoundOnceAndOverflowAsDocumented)
{
    /* 16 + 1 + 1 = 18, 448 + 448 = 448, and 1 and a NaN. */
    EXPECT_TRUE(yields<uint8_t>(TUTTI_DT_FLOAT8_E4M3, UCC_OP_SUM, {0x58, 0x38, 0x38}, 0x59));
    EXPECT_TRUE(yields<uint8_t>(TUTTI_DT_FLOAT8_E4M3, UCC_OP_SUM, {0x7e, 0x7e}, 0x7e));
    EXPECT_TRUE(yields<uint8_t>(TUTTI_DT_FLOAT8_E4M3, UCC_OP_MIN, {0x38, 0xff}, 0x7f));
    /* 8 + 1 + 1 = 10, and twice 57,344 is infinite, though its mean is not. */
    EXPECT_TRUE(yields<uint8_t>(TUTTI_DT_FLOAT8_E5M2, UCC_OP_SUM, {0x48, 0x3c, 0x3c}, 0x49));
    EXPECT_TRUE(yields<uint8_t>(TUTTI_DT_FLOAT8_E5M2, UCC_OP_SUM, {0x7b, 0x7b}, 0x7c));
    EXPECT_TRUE(yields<uint8_t>(TUTTI_DT_FLOAT8_E5M2, UCC_OP_AVG, {0x7b, 0x7b}, 0x7b));
}

/* As ranks on four machines, each with an instruction set of its own, would share the work. */
TEST_F(Kernels, WidePartialResultsGiveTheBitsOfOneStep)
{
    constexpr unsigned FROM = TUTTI_REDUCE_FROM_WIDE, TO = TUTTI_REDUCE_TO_WIDE;
    for (const ucc_datatype_t datatype :
         {UCC_DT_FLOAT16, UCC_DT_BFLOAT16, TUTTI_DT_FLOAT8_E4M3, TUTTI_DT_FLOAT8_E5M2}) {
        const Type &type = type_for(datatype);
        for (unsigned round = 0; round < 90; round++) {
            const Op     op    = std::array{UCC_OP_SUM, UCC_OP_PROD, UCC_OP_AVG}[round % 3];
            const size_t count = 1 + source() % (round < 3 ? 3000 : 150);
            const Bytes  pool  = values(type, count + 12);
            Case         shape = {type, op, {}, count, 12};
            for (size_t k = 0; k < 12; k++)
                shape.inputs.push_back(&pool[k * type.bytes]);
            const auto step = [&](const Inputs &inputs, unsigned flags) {
                const cpu_isa_t         isa       = isas()[source() % isas().size()];
                const tutti_reduction_t reduction = {cpu_kernel_find(isa, datatype, op), datatype,
                                                     type.bytes, op, 12};
                const std::vector<const void *> srcs(inputs.begin(), inputs.end());
                Bytes result(count * (flags & TO ? sizeof(float) : type.bytes) + 1, 0x5a);
                reduction.run(&reduction, result.data(), srcs.data(), unsigned(srcs.size()), count,
                              flags);
                EXPECT_EQ(0x5a, result.back());
                result.pop_back();
                return result;
            };
            const auto  in    = shape.inputs.begin();
            const Bytes first = step({in, in + 5}, TO), sixth = step({in + 5, in + 6}, TO);
            const Bytes left  = step({first.data(), sixth.data()}, FROM | TO);
            const Bytes right = step({in + 6, in + 12}, TO);
            ASSERT_TRUE(shape.expected() ==
                        step({left.data(), right.data()}, FROM | TUTTI_REDUCE_FINAL))
                << type.name << ", op " << op << ", count " << count;
        }
    }
}

template <class Kind, class Factor>
void check_scale(ucc_datatype_t datatype, const Bytes &src, Factor factor)
{
    uint64_t word = 0;
    memcpy(&word, &factor, sizeof(factor));
    for (const size_t bytes : {size_t{8}, size_t{72}, src.size()}) {
        Bytes wanted = src;
        for (size_t at = 0; at < bytes; at += Kind::bytes)
            Kind::write(&wanted[at], Kind::combine(UCC_OP_PROD, Kind::read(&src[at]), factor));
        for (const cpu_isa_t isa : isas()) {
            Bytes got = src;
            cpu_scale_find(isa, datatype)(got.data(), bytes % 16 ? src.data() : got.data(), bytes,
                                          word);
            EXPECT_TRUE(got == wanted) << cpu_isa_names[isa] << ", " << type_for(datatype).name;
        }
    }
}

TEST_F(Kernels, ScalingRoundsEachProductOnce)
{
    const Bytes any = values(type_for(UCC_DT_FLOAT16), 4096);
    for (const float factor : {1 / 3.0F, -7.5F, 0.0F, 1e-4F, INFINITY}) {
        check_scale<Float<float>>(UCC_DT_FLOAT32_COMPLEX, any, factor);
        check_scale<Float<double>>(UCC_DT_FLOAT64, any, double(factor) / 3);
        check_scale<Half<10>>(UCC_DT_FLOAT16, any, factor);
        check_scale<Half<7>>(UCC_DT_BFLOAT16, any, factor);
        check_scale<Quarter<3>>(TUTTI_DT_FLOAT8_E4M3, any, factor);
        check_scale<Quarter<2>>(TUTTI_DT_FLOAT8_E5M2, any, factor);
    }
    check_scale<Integer<1, true>>(UCC_DT_INT8, any, int8_t{-3});
    check_scale<Integer<2, false>>(UCC_DT_UINT16, any, uint16_t{40000});
    check_scale<Integer<4, true>>(UCC_DT_INT32, any, int32_t{-70000});
    check_scale<Integer<8, true>>(UCC_DT_INT64, any, INT64_MAX - 5);
    for (const ucc_datatype_t other : {UCC_DT_INT128, UCC_DT_FLOAT128, TUTTI_DT_INT32_INDEX})
        EXPECT_EQ(nullptr, cpu_scale_find(CPU_PORTABLE, other));
}

TEST_F(Kernels, NothingIsReadPastEitherEndOfAnInput)
{
    constexpr size_t PAGE = 65536;
    void *const      area = mmap(nullptr, 3 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(MAP_FAILED, area);
    char *const open = static_cast<char *>(area) + PAGE;
    ASSERT_EQ(0, mprotect(open, PAGE, PROT_READ | PROT_WRITE));
    const Type &type = type_for(UCC_DT_UINT8);
    memcpy(open, values(type, PAGE).data(), PAGE);
    for (size_t count = 0; count < 2200; count += count < 200 ? 1 : 37) {
        const char *last = open + PAGE - count;
        for (const Inputs &inputs : {Inputs{open, last, last}, Inputs{last}, Inputs{open}})
            EXPECT_TRUE((Case{type, UCC_OP_SUM, inputs, count, 1, 0, count % 61}.correct()));
    }
    munmap(area, 3 * PAGE);
}

TEST_F(Kernels, CopiesOfAnySizeAndAlignmentAreExact)
{
    const Bytes from = values(type_for(UCC_DT_UINT8), 300000);
    for (size_t round = 0; round < 700; round++) {
        const size_t   bytes = round < 300 ? round : source() % (round % 50 ? 9000 : 290000);
        const char    *src   = &from[source() % 64];
        const size_t   start = 64 + source() % 64;
        const unsigned flags = source() % 2 ? TUTTI_COPY_STREAM : 0;
        Bytes          wanted(bytes + 192);
        memcpy(&wanted[start], src, bytes);
        for (const cpu_isa_t isa : isas()) {
            Bytes got(wanted.size());
            ASSERT_EQ(UCC_OK, cpu_isas[isa]->copy(&got[start], src, bytes, flags));
            ASSERT_TRUE(got == wanted) << cpu_isa_names[isa] << ", " << bytes << " bytes";
        }
    }
}

TEST_F(Kernels, ACopyThatHandsItsSourceBackTouchesNothingAroundIt)
{
    const Bytes from = values(type_for(UCC_DT_UINT8), 10000);
    for (size_t round = 0; round < 500; round++) {
        const size_t   bytes = source() % 9000, start = 64 + source() % 64, shift = source() % 64;
        const unsigned flags = TUTTI_COPY_HAND_BACK | (source() % 2 ? TUTTI_COPY_STREAM : 0);
        for (const cpu_isa_t isa : isas()) {
            Bytes window = from, got(bytes + 64);
            ASSERT_EQ(UCC_OK, cpu_isas[isa]->copy(&got[shift], &window[start], bytes, flags));
            ASSERT_EQ(0, memcmp(&got[shift], &from[start], bytes)) << cpu_isa_names[isa];
            memcpy(&window[start], &from[start], bytes);
            ASSERT_TRUE(window == from) << cpu_isa_names[isa];
        }
    }
}

} // namespace
