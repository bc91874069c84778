/* Moves and reduces bytes, at any alignment. */
#ifndef TUTTI_MC_CUDA_PROTOCOL_MOVER_H
#define TUTTI_MC_CUDA_PROTOCOL_MOVER_H

#include "components/mc/cuda/protocol/block.h"

namespace protocol
{

template <class Machine> struct Mover {
    /* A thread has several loads in flight before its first store. */
    template <class Unit>
    static PROTOCOL_FN void copy_units(Copy copy, unsigned thread, unsigned threads)
    {
        constexpr unsigned DEPTH = 4;
        const uint64_t     step  = threads * sizeof(Unit);
        for (uint64_t at = thread * sizeof(Unit); at < copy.bytes; at += DEPTH * step) {
            Unit units[DEPTH] = {};
            PROTOCOL_UNROLL
            for (unsigned k = 0; k < DEPTH; k++)
                if (at + k * step < copy.bytes)
                    units[k] = Machine::template load<Unit>(copy.from + at + k * step);
            PROTOCOL_UNROLL
            for (unsigned k = DEPTH; k < 2 * DEPTH && sizeof(Unit) == CHUNK; k++)
                if (at + k * step < copy.bytes)
                    Machine::prefetch(copy.from + at + k * step);
            PROTOCOL_UNROLL
            for (unsigned k = 0; k < DEPTH; k++)
                if (at + k * step < copy.bytes)
                    Machine::store(copy.to + at + k * step, units[k]);
        }
    }

    static PROTOCOL_OUTLINE void copy(Copy all, unsigned thread, unsigned threads)
    {
        const uint64_t apart = all.to - all.from;
        const unsigned unit  = apart % CHUNK == 0 ? CHUNK : apart % 4 == 0 ? 4 : 1;
        const uint64_t head  = least(-all.to & (unit - 1), all.bytes);
        const Copy body = {all.to + head, all.from + head, (all.bytes - head) & -uint64_t(unit)};
        if (unit == CHUNK)
            copy_units<Chunk>(body, thread, threads);
        else if (unit == 4)
            copy_units<uint32_t>(body, thread, threads);
        else
            copy_units<uint8_t>(body, thread, threads);
        for (uint64_t k = thread; k < all.bytes - body.bytes; k += threads) {
            const uint64_t at = k < head ? k : k + body.bytes;
            Machine::store(all.to + at, Machine::template load<uint8_t>(all.from + at));
        }
    }

    /* All threads copy a structure. */
    static PROTOCOL_FN void copy_words(uint64_t to, uint64_t from, unsigned bytes)
    {
        for (unsigned at = 8 * Machine::thread(); at < bytes; at += 8 * Machine::THREADS)
            Machine::store(to + at, Machine::template load<uint64_t>(from + at));
    }

    /* One thread copies up to a chunk. */
    static PROTOCOL_FN void copy_chunk(uint64_t to, uint64_t from, unsigned bytes)
    {
        if (bytes == CHUNK && (to | from) % CHUNK == 0)
            Machine::store(to, Machine::template load<Chunk>(from));
        else if (bytes)
            copy({to, from, bytes}, 0, 1);
    }

    /* Runs the first `count` of the block's copies side by side, each on its own warps. */
    static PROTOCOL_FN void copy_all(const Shared &shared, unsigned count)
    {
        unsigned busy = 0;
        for (unsigned k = 0; k < count; k++)
            busy += shared.copies[k].bytes != 0;
        if (!busy)
            return;
        const unsigned warps   = Machine::THREADS / Machine::WARP;
        const unsigned threads = (warps > busy ? warps / busy : 1) * Machine::WARP;
        const unsigned groups = Machine::THREADS / threads, ours = Machine::thread() / threads;
        for (unsigned k = 0, group = 0; k < count; k++) {
            if (!shared.copies[k].bytes)
                continue;
            if (group == ours)
                copy(shared.copies[k], Machine::thread() - ours * threads, threads);
            group = group + 1 < groups ? group + 1 : 0;
        }
    }

    static PROTOCOL_FN uint64_t stage(Shared &shared, unsigned k)
    {
        return reinterpret_cast<uint64_t>(shared.stage[k]);
    }

    /* Does a part of the job in the stage, which is aligned. Source k may lie in stage k already.
     */
    static PROTOCOL_OUTLINE void bounce(Shared &shared, const gpu_call_t &call, uint64_t at,
                                        uint64_t end)
    {
        const Job &job = shared.job;
        for (; at < end; at += GPU_STAGE_BYTES) {
            const uint64_t bytes = least(end - at, GPU_STAGE_BYTES);
            Machine::barrier();
            for (unsigned k = 0; k < job.n_sources; k++)
                if (job.sources[k] + at != stage(shared, k))
                    copy({stage(shared, k), job.sources[k] + at, bytes}, Machine::thread(),
                         Machine::THREADS);
            for (unsigned k = Machine::thread(); k < job.n_sources; k += Machine::THREADS) {
                shared.staged.sources[k] = stage(shared, k);
                shared.staged.factors[k] = job.factors[k];
            }
            if (Machine::thread() == 0) {
                shared.staged.n_sources  = job.n_sources;
                shared.staged.n_targets  = 1;
                shared.staged.targets[0] = stage(shared, 0);
            }
            Machine::barrier();
            Machine::reduce(call, shared.staged, 0, (bytes + CHUNK - 1) / CHUNK * CHUNK);
            Machine::barrier();
            for (unsigned k = 0; k < job.n_targets; k++)
                copy({job.targets[k] + at, stage(shared, 0), bytes}, Machine::thread(),
                     Machine::THREADS);
        }
    }

    /* Runs the block's job. Machine::reduce takes only whole chunks that are aligned. */
    static PROTOCOL_OUTLINE void run(Shared &shared, const gpu_call_t &call)
    {
        const Job &job = shared.job;
        if (!job.bytes || !job.n_targets)
            return;
        uint64_t head = least(-job.sources[0] % CHUNK, job.bytes), apart = 0;
        for (unsigned k = 1; k < job.n_sources; k++)
            apart |= job.sources[k] - job.sources[0];
        for (unsigned k = 0; k < job.n_targets; k++)
            apart |= job.targets[k] - job.sources[0];
        if (apart % CHUNK || (head & (call.element_bytes - 1)))
            head = job.bytes;
        const uint64_t tail = head + (job.bytes - head) / CHUNK * CHUNK;
        if (head)
            bounce(shared, call, 0, head);
        if (head < tail)
            Machine::reduce(call, job, head, tail);
        if (tail < job.bytes)
            bounce(shared, call, tail, job.bytes);
    }
};

} // namespace protocol

#endif
