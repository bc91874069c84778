/* A kernel for the small calls that programs make most: whole, aligned chunks that are moved or
 * summed. Its packets are those of collective.h, so each rank picks its kernel alone.
 *
 * At this size, fetching instructions costs more than the memory's latency. So this one is short,
 * and has a warp of its own for the headers. */
#ifndef TUTTI_MC_CUDA_PROTOCOL_LEAN_H
#define TUTTI_MC_CUDA_PROTOCOL_LEAN_H

#include "components/mc/cuda/protocol/rounds.h"

namespace protocol
{

template <class Machine> class Lean : Rounds<Machine, Meeting>
{
    using Base = Rounds<Machine, Meeting>;
    using Base::call, Base::lost, Base::round, Base::shared, Base::team;
    using Base::for_chunks, Base::for_ranks, Base::packets;

public:
    /* `stage` is shared too, and has GPU_THREADS chunks. */
    PROTOCOL_FN Lean(const gpu_call_t &call, Meeting &shared, Chunk *stage)
        : Base(call, shared), stage(stage)
    {
    }

    PROTOCOL_FN void run()
    {
        Base::open();
        for_chunks([&](unsigned p, unsigned k, unsigned at) {
            if (at < unsigned(call.send[p].bytes))
                staged(p, k) = Machine::template load<Chunk>(call.send[p].address + at);
        });
        const bool well = Base::sound() && exchange();
        if (well)
            for_chunks([&](unsigned p, unsigned k, unsigned at) { write_output(p, k, at); });
        Base::close(well, 2 * round, false);
    }

private:
    PROTOCOL_FN Chunk &staged(unsigned p, unsigned k) const
    {
        return stage[(p << team.thread_bits) + k];
    }

    PROTOCOL_FN bool exchange()
    {
        round = shared.state / 2 + 1;
        for_chunks([&](unsigned p, unsigned k, unsigned at) {
            if (p == team.rank || at >= unsigned(call.send[p].bytes))
                return;
            Base::put(packets(p, team.rank) + 2 * k, staged(p, k).low);
            Base::put(packets(p, team.rank) + 2 * k + 1, staged(p, k).high);
        });
        for_ranks([&](unsigned p) { this->template send_header<GPU_HEADER_MOST>(p); });
        for_ranks([&](unsigned p) { this->template receive_header<GPU_HEADER_MOST>(p); });
        for_chunks([&](unsigned p, unsigned k, unsigned at) {
            uint64_t words[2] = {};
            if (p == team.rank || at >= unsigned(bytes_due(call, p)) || lost)
                return;
            this->template get<2>(packets(team.rank, p) + 2 * k, words, p);
            staged(p, k) = {words[0], words[1]};
        });
        return Base::end_round();
    }

    /* Of a sum, only our own `recv` has bytes. */
    PROTOCOL_FN void write_output(unsigned p, unsigned k, unsigned at) const
    {
        if (at < unsigned(call.recv[p].bytes))
            Machine::store(call.recv[p].address + at,
                           call.moves ? staged(p, k)
                                      : Machine::sum(call.row, &staged(0, k),
                                                     1U << team.thread_bits, team.size));
    }

    Chunk *const stage;
};

} // namespace protocol

#endif
