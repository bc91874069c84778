/* The sums between machines that are no plain fold: those of many terms, which follow the team's
 * grouping, and those that read or write partial results in float32. */
#ifndef TUTTI_MC_CUDA_PROTOCOL_TREE_H
#define TUTTI_MC_CUDA_PROTOCOL_TREE_H

#include "components/mc/cuda/protocol/block.h"
#include "components/mc/cuda/protocol/rows.h"
#include "utils/gpu_agent.h"

#include <type_traits>

namespace protocol
{

/* A job's sources lie in a ring, from word `first` on. */
struct Sources {
    const uint64_t *ring;
    uint32_t        first;

    template <class Machine> PROTOCOL_FN uint64_t at(uint32_t k) const
    {
        return Machine::template load<uint64_t>(
            reinterpret_cast<uint64_t>(&ring[(first + k) % GPU_AGENT_WORDS]));
    }
};

/* Which of the blocks that share a job this one is. */
struct Share {
    unsigned block, blocks;

    PROTOCOL_FN gpu_range_t of(uint64_t length) const
    {
        const uint64_t each = part_bytes(length, blocks);
        return cut({0, length}, block * each, each);
    }
};

template <class Machine> class Tree
{
public:
    static PROTOCOL_OUTLINE void run(const gpu_job_t &job, Sources sources, Share share)
    {
#define TREE_CASE(OP, element, combine, finish, datatypes) \
    case TUTTI_ROW_##OP##_##element:                       \
        return reduce<OP##_##element>(job, sources, share);
        switch (job.row) {
            TUTTI_GPU_REDUCTIONS(TREE_CASE)
        default:
            return;
        }
#undef TREE_CASE
    }

private:
    template <unsigned BYTES> struct alignas(BYTES) Element {
        char bytes[BYTES];
    };

    /* The slow way, for a buffer that is not aligned to its elements. */
    static PROTOCOL_OUTLINE void copy_bytes(char *ours, uint64_t address, unsigned bytes, bool out)
    {
        for (unsigned k = 0; k < bytes; k++) {
            if (out)
                Machine::store(address + k, ours[k]);
            else
                ours[k] = Machine::template load<char>(address + k);
        }
    }

    template <class Row> static PROTOCOL_FN typename Row::Value read(uint64_t base, uint64_t index)
    {
        using Raw = Element<Row::BYTES>;
        if (base % Row::BYTES == 0)
            return Row::load(Machine::template load<Raw>(base + index * Row::BYTES).bytes);
        Raw raw;
        copy_bytes(raw.bytes, base + index * Row::BYTES, Row::BYTES, false);
        return Row::load(raw.bytes);
    }

    template <class Row>
    static PROTOCOL_FN void write(uint64_t base, uint64_t index, typename Row::Value value)
    {
        Element<Row::BYTES> raw;
        Row::store(raw.bytes, value);
        if (base % Row::BYTES == 0)
            Machine::store(base + index * Row::BYTES, raw);
        else
            copy_bytes(raw.bytes, base + index * Row::BYTES, Row::BYTES, true);
    }

    template <class Row> static constexpr bool WIDENS = Row::BYTES < sizeof(typename Row::Value);

    template <class Row>
    static PROTOCOL_FN typename Row::Value input(const gpu_job_t &job, uint64_t base,
                                                 uint64_t index)
    {
        if constexpr (WIDENS<Row>)
            if (job.from_wide)
                return read<SUM_f32>(base, index);
        return read<Row>(base, index);
    }

    template <class Row>
    static PROTOCOL_FN void output(const gpu_job_t &job, uint64_t index, typename Row::Value value)
    {
        if constexpr (WIDENS<Row>)
            if (job.to_wide)
                return write<SUM_f32>(job.target, index, value);
        write<Row>(job.target, index, job.divisor > 1 ? Row::divide(value, job.divisor) : value);
    }

    /* Terms may lie across the PCIe bus, so a thread has several floats' loads in flight. */
    template <class Row>
    static PROTOCOL_OUTLINE void reduce(const gpu_job_t &job, Sources sources, Share share)
    {
        using Value              = typename Row::Value;
        constexpr unsigned DEPTH = std::is_same_v<Value, float> ? 4 : 1;
        constexpr uint64_t STEP  = Machine::THREADS;
        const gpu_range_t  part =
            share.of(job.to_wide ? job.bytes / sizeof(float) : job.bytes / Row::BYTES);
        const uint64_t end = part.address + part.bytes;

        for (uint64_t at = part.address + Machine::thread(); at < end; at += DEPTH * STEP) {
            Value    partials[GPU_JOB_LEVELS][DEPTH], terms[DEPTH] = {};
            unsigned top = 0;
            for (uint32_t k = 0; k < job.n_sources; k++) {
                const uint64_t source = sources.at<Machine>(k);
                const uint64_t base   = source & ((1ULL << GPU_JOB_JOINS_SHIFT) - 1);
                PROTOCOL_UNROLL
                for (unsigned d = 0; d < DEPTH; d++)
                    if (at + d * STEP < end)
                        terms[d] = input<Row>(job, base, at + d * STEP);
                for (unsigned joins = source >> GPU_JOB_JOINS_SHIFT; joins; joins--) {
                    top--;
                    PROTOCOL_UNROLL
                    for (unsigned d = 0; d < DEPTH; d++)
                        terms[d] = Row::fold(partials[top][d], terms[d]);
                }
                PROTOCOL_UNROLL
                for (unsigned d = 0; d < DEPTH; d++)
                    partials[top][d] = terms[d];
                top++;
            }
            PROTOCOL_UNROLL
            for (unsigned d = 0; d < DEPTH; d++)
                if (at + d * STEP < end)
                    output<Row>(job, at + d * STEP, terms[d]);
        }
    }
};

} // namespace protocol

#endif
