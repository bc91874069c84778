/* Each rank's input repeats a row of values, so the output must repeat a row of results. */
#include "bits.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace
{

constexpr size_t ROW = 251;

struct Format {
    ucc_datatype_t datatype;
    size_t         bytes;
    int            digits, bias; /* Of a float below 32 bits: those stored, and the exponent's. */
    double         most;

    /* To the nearest even. The inputs are such that nothing overflows but a product. */
    double round(double x) const
    {
        if (bytes >= 4 || x == 0)
            return accumulate(x);
        const int    last = std::max(std::ilogb(x), 1 - bias) - digits;
        const double near = std::ldexp(std::nearbyint(std::ldexp(x, -last)), last);
        return std::fabs(near) <= most
                   ? near
                   : std::copysign(datatype == TUTTI_DT_FLOAT8_E4M3 ? most : INFINITY, x);
    }
    double accumulate(double x) const { return bytes == 8 ? x : static_cast<float>(x); }

    void store(double x, char *at) const
    {
        const auto single = static_cast<float>(x);
        if (bytes >= 4) {
            memcpy(at, bytes == 4 ? static_cast<const void *>(&single) : &x, bytes);
            return;
        }
        const double   size     = std::isinf(x) ? std::ldexp(1, bias + 1) : std::fabs(x);
        const int      exponent = size == 0 ? 1 - bias : std::max(std::ilogb(size), 1 - bias);
        const unsigned bits     = ((exponent + bias - 1) << digits) +
                              static_cast<unsigned>(std::ldexp(size, digits - exponent)) +
                              (std::signbit(x) << (8 * bytes - 1));
        memcpy(at, &bits, bytes);
    }
};

constexpr Format FORMATS[] = {
    {TUTTI_DT_FLOAT8_E4M3, 1, 3, 7, 448}, {TUTTI_DT_FLOAT8_E5M2, 1, 2, 15, 57344},
    {UCC_DT_FLOAT16, 2, 10, 15, 65504},   {UCC_DT_BFLOAT16, 2, 7, 127, 0x1.fep127},
    {UCC_DT_FLOAT32, 4, 0, 0, 0x1p127},   {UCC_DT_FLOAT64, 8, 0, 0, 0x1p127}};

const Format &format_of(ucc_datatype_t datatype)
{
    return *std::find_if(std::begin(FORMATS), std::end(FORMATS),
                         [&](const Format &format) { return format.datatype == datatype; });
}

class Reference
{
public:
    Reference(const BitsCall &call, std::vector<unsigned> machines)
        : call(call), format(format_of(call.datatype)), machines(std::move(machines))
    {
    }

    static float factor(unsigned rank) { return 0.3F + 0.1F * static_cast<float>(rank % 5); }

    /* Some averages are of values so large that no sum of them fits the type. */
    double input(unsigned rank, size_t column) const
    {
        const uint64_t random   = mix(rank, column);
        const double   fraction = std::ldexp(static_cast<double>(random >> 11), -53);
        const double   sign     = random & 1 ? -1 : 1;
        if (call.op == UCC_OP_PROD)
            return format.round(sign * (0.8 + 0.45 * fraction));
        if (call.op == UCC_OP_AVG && format.most < 1e5 && column % 8 == 0)
            return format.round(format.most * (column % 16 ? 1 : 0.5 + fraction / 2));
        return format.round(sign * std::ldexp(fraction, 1 - static_cast<int>((random >> 1) % 12)));
    }

    double result(size_t column) const
    {
        std::vector<unsigned>            names;
        std::vector<std::vector<double>> terms;
        for (unsigned rank = 0; rank < machines.size(); rank++) {
            const size_t machine =
                std::find(names.begin(), names.end(), machines[rank]) - names.begin();
            if (machine == names.size()) {
                names.push_back(machines[rank]);
                terms.emplace_back();
            }
            const double x = input(rank, column);
            terms[machine].push_back(
                call.premultiplied ? format.round(format.accumulate(x * factor(rank))) : x);
        }
        std::vector<double> results;
        for (const std::vector<double> &own : terms)
            results.push_back(terms.size() == 1 ? fold(own, 8) : leaving(fold(own, 8), own.size()));
        const double all = fold(results, 2);
        return format.round(call.op == UCC_OP_AVG ? format.accumulate(all / machines.size()) : all);
    }

private:
    const BitsCall             &call;
    const Format               &format;
    const std::vector<unsigned> machines;

    double join(double a, double b) const
    {
        return format.accumulate(call.op == UCC_OP_PROD ? a * b : a + b);
    }

    double fold(const std::vector<double> &terms, size_t most) const
    {
        const auto middle = terms.end() - static_cast<ptrdiff_t>(terms.size() / 2);
        if (terms.size() > most)
            return join(fold({terms.begin(), middle}, most), fold({middle, terms.end()}, most));
        return std::accumulate(terms.begin() + 1, terms.end(), terms[0],
                               [&](double a, double b) { return join(a, b); });
    }

    double leaving(double sum, size_t ranks) const
    {
        if (call.op != UCC_OP_AVG || format.most > 1e5)
            return format.round(sum);
        const double by = format.bytes == 2 ? std::exp2(std::ceil(std::log2(ranks))) : ranks;
        return format.accumulate(format.round(format.accumulate(sum / by)) * by);
    }
};

/* Elements [first, first + count) of an endless repetition of a row. */
template <typename Value>
std::string repeated(const Format &format, size_t first, size_t count, Value value_at)
{
    std::string bytes(count * format.bytes, 0);
    for (size_t i = 0; i < std::min(count, ROW); i++)
        format.store(value_at((first + i) % ROW), &bytes[i * format.bytes]);
    for (size_t done = ROW * format.bytes; done < bytes.size(); done *= 2)
        memcpy(&bytes[done], bytes.data(), std::min(done, bytes.size() - done));
    return bytes;
}

/* Where each rank's block starts, and the last one ends. */
std::vector<uint64_t> edges_of(const BitsCall &call, unsigned ranks)
{
    std::vector<uint64_t> edges = {0};
    for (unsigned rank = 1; rank < ranks; rank++)
        edges.push_back(call.type == UCC_COLL_TYPE_REDUCE_SCATTERV
                            ? mix(call.seed, rank) % (call.count + 1)
                            : rank * (call.count / ranks) +
                                  std::min<size_t>(rank, call.count % ranks));
    edges.push_back(call.count);
    std::sort(edges.begin(), edges.end());
    return edges;
}

ucc_status_t run(const Rank &rank, ucc_coll_args_t &args, const BitsCall &call, float factor)
{
    const double   wide = factor;
    ucc_coll_req_h request;
    ucc_status_t   status = ucc_collective_init(&args, &request, rank.world.handle);
    if (status != UCC_OK)
        return status;
    if (call.premultiplied)
        status = tutti_collective_premultiply(
            request, call.datatype == UCC_DT_FLOAT64 ? static_cast<const void *>(&wide) : &factor);
    if (status == UCC_OK && (status = ucc_collective_post(request)) == UCC_OK)
        status = rank.wait(request);
    ucc_collective_finalize(request);
    return status;
}

} // namespace

std::string BitsCall::text() const
{
    return std::string(collective_name(type)) + " of " + std::to_string(count) + ", datatype " +
           std::to_string(datatype >> UCC_DATATYPE_SHIFT) + ", " + op_name(op) + ", root " +
           std::to_string(root) + (in_place ? ", in place" : "") +
           (premultiplied ? ", premultiplied" : "") + (tagged ? ", tagged" : "") +
           (timed ? ", timed" : "") + (odd_ranks ? ", on an active set" : "");
}

BitsCall random_bits_call(Random &random, unsigned ranks, size_t count, size_t most_bytes)
{
    constexpr ucc_coll_type_t    TYPES[] = {UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_ALLREDUCE,
                                            UCC_COLL_TYPE_REDUCE, UCC_COLL_TYPE_REDUCE_SCATTER,
                                            UCC_COLL_TYPE_REDUCE_SCATTERV};
    constexpr ucc_reduction_op_t OPS[]   = {UCC_OP_SUM, UCC_OP_SUM, UCC_OP_SUM,
                                            UCC_OP_AVG, UCC_OP_AVG, UCC_OP_PROD};
    size_t                       format  = random.below(std::size(FORMATS));
    while (format > 1 && count * FORMATS[format].bytes > most_bytes)
        format = random.below(format);

    BitsCall call      = {TYPES[random.below(std::size(TYPES))], count, FORMATS[format].datatype};
    call.op            = OPS[random.below(std::size(OPS))];
    call.in_place      = random.one_in(2);
    call.premultiplied = call.op == UCC_OP_SUM && random.one_in(3);
    call.tagged        = random.one_in(4);
    call.timed         = random.one_in(8);
    call.odd_ranks     = call.tagged && random.one_in(3);
    call.root          = random.below(call.odd_ranks ? (ranks + 1) / 2 : ranks);
    call.seed          = random.next();
    return call;
}

void check_bits(const Rank &rank, const std::vector<unsigned> &machines, const BitsCall &call,
                Allocator &memory)
{
    Members               members = rank.everyone();
    std::vector<unsigned> places;
    if (call.odd_ranks) {
        members.resize((rank.size + 1) / 2);
        for (unsigned i = 0; i < members.size(); i++)
            members[i] = rank.size - 1 - 2 * i;
    }
    for (const unsigned member : members)
        places.push_back(machines.empty() ? 0 : machines[member]);
    const unsigned me = std::find(members.begin(), members.end(), rank.id) - members.begin();
    if (me == members.size())
        return;
    rank.doing(call.text());

    const Reference reference(call, places);
    const Format   &format = format_of(call.datatype);
    const bool scatters = call.type != UCC_COLL_TYPE_ALLREDUCE && call.type != UCC_COLL_TYPE_REDUCE;
    const bool receives = call.type != UCC_COLL_TYPE_REDUCE || me == call.root;
    const bool in_place = call.in_place && receives;
    const std::vector<uint64_t> edges = edges_of(call, members.size());
    std::vector<uint64_t>       counts(members.size());
    std::transform(edges.begin() + 1, edges.end(), edges.begin(), counts.begin(), std::minus<>());
    const size_t first = scatters ? edges[me] : 0, count = scatters   ? counts[me]
                                                           : receives ? call.count
                                                                      : 0;
    const size_t shift = call.seed % ROW, bytes = call.count * format.bytes;

    auto *const src = static_cast<char *>(memory.allocate(bytes));
    auto *const dst =
        in_place ? src : static_cast<char *>(memory.allocate(count * format.bytes + 1));
    memory.copy(src,
                repeated(format, shift, call.count,
                         [&](size_t column) { return reference.input(me, column); })
                    .data(),
                bytes);

    ucc_coll_args_t args = {UCC_COLL_ARGS_FIELD_FLAGS, call.type};
    args.mask |= (call.tagged ? UCC_COLL_ARGS_FIELD_TAG : 0) |
                 (call.odd_ranks ? UCC_COLL_ARGS_FIELD_ACTIVE_SET : 0);
    args.flags = UCC_COLL_ARGS_FLAG_COUNT_64BIT | (in_place ? UCC_COLL_ARGS_FLAG_IN_PLACE : 0) |
                 (call.timed ? UCC_COLL_ARGS_FLAG_TIMEOUT : 0);
    args.op         = call.op;
    args.root       = members[call.root];
    args.timeout    = 1000;
    args.active_set = {rank.size - 1, -2, members.size()};
    args.src.info   = {src, call.count, call.datatype, memory.mem_type()};
    if (call.type == UCC_COLL_TYPE_REDUCE_SCATTERV)
        args.dst.info_v = {dst, counts.data(), nullptr, call.datatype, memory.mem_type()};
    else
        args.dst.info = {dst, in_place ? call.count : count, call.datatype, memory.mem_type()};
    ASSERT_OK(run(rank, args, call, Reference::factor(me)));

    const std::string wanted = repeated(format, shift + first, count,
                                        [&](size_t column) { return reference.result(column); });
    std::string       got(wanted.size(), 0);
    if (count)
        memory.copy(got.data(), dst + (in_place ? first * format.bytes : 0), got.size());
    ASSERT_TRUE(got == wanted) << "element "
                               << (std::mismatch(got.begin(), got.end(), wanted.begin()).first -
                                   got.begin()) /
                                      format.bytes
                               << " has other bits";
    memory.release(src, bytes);
    if (!in_place)
        memory.release(dst, count * format.bytes + 1);
}
