// All ranks' buffers, with symbols in place of numbers, and what they must hold after a call. Sets
// and expressions stand as 64-bit hashes.
#ifndef TUTTI_TEST_PLANS_SYMBOLS_H
#define TUTTI_TEST_PLANS_SYMBOLS_H

#include "checker.h"

#include <algorithm>
#include <numeric>

namespace plans
{

inline void require(bool holds, uint32_t rank, const char *otherwise)
{
    if (!holds)
        throw Flaw("rank " + std::to_string(rank) + " " + otherwise);
}

struct Value {
    uint64_t terms      = 0; // The sum of its inputs' hashes; 0 for garbage.
    uint64_t expression = 0;
    uint16_t first = 0, last = 0;   // The ranks of its leftmost and rightmost term.
    bool     ascending     = false; // Its terms are of consecutive ranks.
    uint8_t  finals        = 0;
    uint8_t  slice_of_wide = 0; // Which of a wide value's cells this is, from 1.
};

struct Cell {
    Value    value;
    int32_t  users    = 0; // Sends under way, or -1 for a receive.
    uint16_t fragment = 0; // In a caller's block: the one that may touch it, from 1.
    bool     writable = false;
};

inline uint64_t input_hash(uint32_t rank, uint32_t block, size_t index)
{
    return mix(static_cast<uint64_t>(rank) << 32 | block, index) | 1;
}

// What is done to one expression. Each gives it another hash.
enum class Mark : uint8_t { rounded, divided, weighed, premultiplied };

inline uint64_t marked(uint64_t expression, Mark mark, uint32_t by = 0)
{
    const bool is_idle = (mark == Mark::divided || mark == Mark::weighed) && by == 1;
    return is_idle ? expression : mix(expression, uint64_t{by} << 8 | static_cast<uint8_t>(mark));
}

// Runs of more than `fold` terms are cut in two, of which the first is never the shorter.
template <typename Term, typename Join>
Term bracket(const Term *terms, size_t n, size_t fold, Join join)
{
    if (n > fold)
        return join(bracket(terms, n - n / 2, fold, join),
                    bracket(terms + n - n / 2, n / 2, fold, join));
    return std::accumulate(terms + 1, terms + n, terms[0], join);
}

inline Value combine(const Value &left, const Value &right)
{
    return {left.terms && right.terms ? left.terms + right.terms : 0,
            mix(left.expression, right.expression),
            left.first,
            right.last,
            left.ascending && right.ascending && left.last + 1 == right.first,
            static_cast<uint8_t>(left.finals || right.finals ? 2 : 0)};
}

class Symbols
{
public:
    Symbols(const Case &shape, size_t slice_bytes)
        : world(shape), unit(shape.element_bytes()), slice(slice_bytes), user(shape.size),
          heard(shape.size)
    {
        for (uint32_t rank = 0; rank < shape.size; rank++)
            fill(rank);
    }

    void judge(Order order)
    {
        for (uint32_t rank = 0; rank < world.shape.size; rank++) {
            if (world.shape.type & SIGNALS)
                judge_signal(rank);
            each_cell(rank, TUTTI_SPACE_DST, [&](const Cell &cell, uint32_t block, size_t index) {
                if (world.shape.type & REDUCING)
                    judge_reduction(rank, cell.value, index, order);
                else
                    require(cell.value.terms == moved_input(rank, block, index), rank,
                            "has a wrong output");
            });
        }
    }

protected:
    const World                    world;
    const size_t                   unit, slice;
    std::vector<std::vector<Cell>> user; // By rank: the caller's buffers, a cell for each element.
    std::vector<std::vector<uint64_t>>
        heard; // By rank: a bit for each that it knows to have begun.

    bool is_small_float() const { return unit < 4; }

    // What a machine's sum is divided by, so that it fits its type.
    uint32_t shrinkage(uint32_t ranks) const
    {
        uint32_t power = 1;
        while (power < ranks)
            power *= 2;
        if (world.shape.op != UCC_OP_AVG || world.shape.datatype == UCC_DT_BFLOAT16)
            return 1;
        return world.shape.datatype == UCC_DT_FLOAT16 ? power : ranks;
    }

private:
    std::vector<Value> expected; // A vector's reduction as first seen, by element.

    template <typename Visit> void each_cell(uint32_t rank, tutti_space_t space, Visit visit)
    {
        const Member         &member = world.members[rank];
        const bool            is_src = space == TUTTI_SPACE_SRC;
        const tutti_buffer_t &side   = is_src ? member.call.src : member.call.dst;
        for (uint32_t block = 0; block < side.blocks; block++) {
            const size_t bytes = tutti_block_bytes(&side, block);
            if (bytes < world.shape.least_bytes || bytes > world.shape.most_bytes)
                continue;
            const size_t at = (is_src ? member.src_at : member.dst_at) +
                              (side.spans ? side.spans[block].offset : block * side.block_bytes);
            for (size_t index = 0; index < bytes / unit; index++)
                visit(user[rank][at / unit + index], block, index);
        }
    }

    void fill(uint32_t rank)
    {
        const Case &shape = world.shape;
        // The root of a bcast, or of a scatter in place, has its output already.
        const bool only_sends =
            rank == shape.root && world.members[rank].call.in_place &&
            (shape.type & (UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_SCATTER | UCC_COLL_TYPE_SCATTERV));
        const auto own = static_cast<uint16_t>(rank);
        user[rank].resize(world.members[rank].bytes / unit);
        each_cell(rank, TUTTI_SPACE_SRC, [&](Cell &cell, uint32_t block, size_t index) {
            const uint64_t hash = input_hash(rank, block, index);
            cell.value          = {hash, hash, own, own, true, 0};
            cell.fragment       = static_cast<uint16_t>(index * unit / slice + 1);
        });
        each_cell(rank, TUTTI_SPACE_DST, [&](Cell &cell, uint32_t, size_t index) {
            cell.writable = !only_sends;
            cell.fragment = static_cast<uint16_t>(index * unit / slice + 1);
        });
        if (shape.type & SIGNALS) {
            heard[rank].resize(shape.size / 64 + 1);
            heard[rank][rank / 64] = 1ULL << rank % 64;
        }
    }

    uint64_t moved_input(uint32_t rank, uint32_t block, size_t index) const
    {
        const uint64_t type = world.shape.type;
        if (type == UCC_COLL_TYPE_BCAST)
            return input_hash(world.shape.root, 0, index);
        if (type & (UCC_COLL_TYPE_SCATTER | UCC_COLL_TYPE_SCATTERV))
            return input_hash(world.shape.root, rank, index);
        const bool personal = type & (UCC_COLL_TYPE_ALLTOALL | UCC_COLL_TYPE_ALLTOALLV);
        return input_hash(block, personal ? rank : 0, index);
    }

    // The expression that the team's grouping gives. It shares no code with the library.
    uint64_t grouped_expression(uint32_t block, size_t index) const
    {
        const Case &shape   = world.shape;
        const bool  average = shape.op == UCC_OP_AVG;
        const bool  by_rank = shape.datatype == USERS_TYPE &&
                             !std::is_sorted(shape.machine_of.begin(), shape.machine_of.end());
        std::vector<std::vector<uint64_t>> machines(shape.size);
        for (uint32_t rank = 0; rank < shape.size; rank++) {
            const uint64_t input = input_hash(rank, block, index);
            machines[by_rank || shape.machine_of.empty() ? rank : shape.machine_of[rank]].push_back(
                shape.premultiplied ? marked(input, Mark::premultiplied) : input);
        }
        while (machines.back().empty())
            machines.pop_back();

        std::vector<uint64_t> results;
        for (const std::vector<uint64_t> &own : machines) {
            const auto ranks = static_cast<uint32_t>(own.size());
            uint64_t   sum   = bracket(own.data(), ranks, 8, mix);
            if (machines.size() > 1 && ranks > 1 && is_small_float()) {
                const uint32_t by = shrinkage(ranks);
                sum = marked(marked(marked(sum, Mark::divided, by), Mark::rounded), Mark::weighed,
                             by);
            }
            results.push_back(
                shape.weights.empty()
                    ? sum
                    : marked(sum, Mark::weighed, shrinkage(shape.weights[results.size()])));
        }
        const uint64_t sum = marked(bracket(results.data(), results.size(), 2, mix), Mark::divided,
                                    average ? shape.size : 1);
        return is_small_float() && shape.size > 1 ? marked(sum, Mark::rounded) : sum;
    }

    void judge_reduction(uint32_t rank, const Value &value, size_t index, Order order)
    {
        const uint32_t size   = world.shape.size;
        const bool     vector = world.shape.type & TUTTI_VECTOR_TYPES;
        if (vector && index < expected.size()) {
            require(value.terms == expected[index].terms && value.finals == expected[index].finals,
                    rank, "has a wrong output");
            require(value.expression == expected[index].expression, rank,
                    "sums in another order than its peers");
            return;
        }
        uint64_t all = 0;
        for (uint32_t from = 0; from < size; from++)
            all += input_hash(from, vector ? 0 : rank, index);
        require(value.terms == all && !value.slice_of_wide, rank, "has a wrong output");
        require(value.finals == (size > 1), rank, "does not end with one final reduction");
        require(!order.of_ranks || value.ascending, rank, "sums out of rank order");
        require(!order.grouped || value.expression == grouped_expression(vector ? 0 : rank, index),
                rank, "does not keep the team's grouping");
        expected.push_back(value);
    }

    void judge_signal(uint32_t rank) const
    {
        const Case &shape = world.shape;
        for (uint32_t other = 0; other < shape.size; other++) {
            const bool must = shape.type == UCC_COLL_TYPE_BARRIER ||
                              (shape.type == UCC_COLL_TYPE_FANIN ? rank : other) == shape.root;
            require(!must || (heard[rank][other / 64] >> other % 64 & 1), rank, "leaves too early");
        }
    }
};

} // namespace plans

#endif
