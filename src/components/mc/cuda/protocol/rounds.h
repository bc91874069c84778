/* A collective is a run of rounds. In each, a channel sends packets to all peers and waits for
 * theirs. No rank can be two rounds ahead of another, so two places that alternate need no credits.
 * The first round carries a header, which shows whether the ranks agree. */
#ifndef TUTTI_MC_CUDA_PROTOCOL_ROUNDS_H
#define TUTTI_MC_CUDA_PROTOCOL_ROUNDS_H

#include "components/mc/cuda/protocol/channel.h"

namespace protocol
{

template <class Machine, class Common> class Rounds : protected Channel<Machine, Common>
{
    using Base = Channel<Machine, Common>;

protected:
    using Base::at, Base::lost, Base::shared, Base::sound, Base::team;

    PROTOCOL_FN Rounds(const gpu_call_t &call, Common &shared)
        : Base(call.team, call.timeout, shared), call(call)
    {
    }

    /* Calls `each` for every rank, on the block's last threads. */
    template <class Each> PROTOCOL_FN void for_ranks(Each each) const
    {
        for (unsigned p = Machine::THREADS - 1 - Machine::thread(); p < team.size;
             p += Machine::THREADS)
            each(p);
    }

    /* In a small call, a thread has chunk k of this channel's part for one rank p. */
    template <class Each> PROTOCOL_FN void for_chunks(Each each) const
    {
        for (unsigned first = 0; first < GPU_THREADS; first += Machine::THREADS) {
            const unsigned thread = first + Machine::thread(), p = thread >> team.thread_bits;
            const unsigned k = thread - (p << team.thread_bits);
            if (p < team.size && k * CHUNK < call.part)
                each(p, k, Machine::channel() * call.part + k * CHUNK);
        }
    }

    PROTOCOL_FN void put(gpu_packet_t *place, uint64_t word) const
    {
        Base::put(place, word, round);
    }

    template <unsigned COUNT>
    PROTOCOL_FN void get(const gpu_packet_t *place, uint64_t *words, unsigned peer)
    {
        Spin spin = {};
        while (!Base::template try_get<COUNT>(place, words, round) &&
               Base::keep_waiting(spin, peer))
            ;
    }

    PROTOCOL_FN gpu_packet_t *header(unsigned owner, unsigned writer) const
    {
        return at(owner)->headers[writer][round % 2];
    }

    PROTOCOL_FN gpu_packet_t *packets(unsigned owner, unsigned writer) const
    {
        return reinterpret_cast<gpu_packet_t *>(
            Base::place(GPU_STATE_AREA, 2 * team.packet_bytes, owner, writer, round));
    }

    template <unsigned WORDS> PROTOCOL_FN void send_header(unsigned p)
    {
        const uint64_t words[GPU_HEADER_WORDS] = {
            call.signature[0],  call.signature[1], call.check,
            call.send[p].bytes, call.factor,       call.most | (call.mapped ? 0 : GPU_UNMAPPED),
            call.peer_src[p],   call.peer_dst[p]};
        gpu_packet_t *const place = header(p, team.rank);
        PROTOCOL_UNROLL
        for (unsigned k = 0; k < WORDS; k++)
            if (p != team.rank && !(call.small && call.phase == GPU_AFTER_GATE))
                put(place + k, words[k]);
        PROTOCOL_UNROLL
        for (unsigned k = GPU_HEADER_SENT; k < WORDS; k++)
            shared.headers[p][k] = words[k]; /* Ours stays. */
    }

    template <unsigned WORDS> PROTOCOL_FN void receive_header(unsigned p)
    {
        uint64_t words[WORDS] = {};
        if (p == team.rank)
            return;
        const uint64_t expected = bytes_due(call, p);
        get<WORDS>(header(team.rank, p), words, p);
        PROTOCOL_UNROLL
        for (unsigned k = GPU_HEADER_SENT; k < WORDS; k++)
            shared.headers[p][k] = words[k];
        const uint64_t what = words[GPU_HEADER_WHAT], bytes = words[GPU_HEADER_BYTES],
                       sent = words[GPU_HEADER_SENT];
        const bool same     = what == call.signature[0] && bytes == call.signature[1];
        const bool fits     = call.room ? sent <= expected : sent == expected;
        if (lost || (same && fits && words[GPU_HEADER_CHECK] == call.check))
            return;
        lost = true;
        if (same && !fits)
            Base::report(team, {TUTTI_STREAM_COUNTS, 0, p, {0, expected}, {0, sent}});
        else
            Base::report(team, {TUTTI_STREAM_MISMATCH,
                                0,
                                p,
                                {call.signature[0], call.signature[1]},
                                {what, bytes}});
    }

    /* This round's places are ours until we send the next. */
    PROTOCOL_FN bool end_round()
    {
        if (!sound())
            return false;
        if (round % WIPE_ROUNDS >= 2)
            return true;
        for (unsigned p = 0; p < team.size; p++) {
            for (unsigned k = Machine::thread(); k < team.packet_bytes / 8 && p != team.rank;
                 k += Machine::THREADS) {
                Machine::put(packets(team.rank, p) + k, {});
                if (k < GPU_HEADER_WORDS)
                    Machine::put(header(team.rank, p) + k, {});
            }
        }
        Machine::fence(team.one_gpu);
        return sound();
    }

    /* A round without data. After it, each rank sees what the others wrote before it: at once if
     * it `reads` that, and else in its next kernel. */
    PROTOCOL_FN bool meet(bool reads)
    {
        round++;
        Machine::barrier();
        for_ranks([&](unsigned p) {
            Machine::fence(team.one_gpu);
            if (p != team.rank)
                put(header(p, team.rank), 0);
        });
        for_ranks([&](unsigned p) {
            uint64_t word;
            if (p != team.rank)
                get<1>(header(team.rank, p), &word, p);
            if (reads)
                Machine::fence(team.one_gpu);
        });
        return end_round();
    }

    /* The same as a call's first round. */
    PROTOCOL_FN bool meet_with_headers()
    {
        round++;
        for_ranks([&](unsigned p) {
            Machine::fence(team.one_gpu);
            send_header<GPU_HEADER_MOST>(p);
        });
        for_ranks([&](unsigned p) {
            receive_header<GPU_HEADER_MOST>(p);
            Machine::fence(team.one_gpu);
        });
        return end_round();
    }

    const gpu_call_t &call;
    uint64_t          round = 0;
};

} // namespace protocol

#endif
