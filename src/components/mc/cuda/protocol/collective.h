/* The kernel that can do every collective. After the headers of its first round:
 *
 * - small: the data has come in packets with the header, and the call ends.
 * - one slot: the same, but the data has come in the slots, behind a fence.
 * - direct: all buffers are mapped. Each rank does its share on them, and a second round ends it.
 * - in slots: the data passes through the regions, a slot's worth in each round.
 *
 * Where ranks take turns on one GPU, the last to come to a large call does it for all: see
 * worker.h. */
#ifndef TUTTI_MC_CUDA_PROTOCOL_COLLECTIVE_H
#define TUTTI_MC_CUDA_PROTOCOL_COLLECTIVE_H

#include "components/mc/cuda/protocol/rounds.h"

namespace protocol
{

template <class Machine> class Collective : Rounds<Machine, Shared>
{
    using Base = Rounds<Machine, Shared>;
    using Move = Mover<Machine>;
    using Base::at, Base::call, Base::lost, Base::round, Base::shared, Base::sound, Base::team;
    using Base::end_round, Base::meet, Base::meet_with_headers;
    using Base::for_chunks, Base::for_ranks, Base::packets, Base::put;

public:
    PROTOCOL_FN Collective(const gpu_call_t &call, Shared &shared) : Base(call, shared) {}

    PROTOCOL_FN void run()
    {
        Base::open();
        if (call.small && !team.wary)
            stage_input();
        const bool opened = sound();
        if (call.small && team.wary && opened) {
            stage_input();
            Machine::barrier();
        }
        round           = shared.state / 2;
        const bool well = opened && (call.small ? run_small() : run_large());
        Base::close(well, 2 * round, opened && call.mapped);
    }

private:
    /* This channel's part. */
    static PROTOCOL_FN gpu_range_t part(uint64_t address, uint64_t bytes)
    {
        return block_part<Machine>(address, bytes);
    }
    static PROTOCOL_FN gpu_range_t part(gpu_range_t range)
    {
        return part(range.address, range.bytes);
    }

    /* ---- Gates ---- */

    /* One thread says that we have come to this round. Exactly one rank learns that it was last. */
    PROTOCOL_FN bool arrive() const
    {
        gpu_page_t *page = Base::page_of(team);
        Machine::poke(&page->ranks[team.rank].timeout, call.timeout);
        Machine::poke(&page->ranks[team.rank].arrived, round);
        Machine::fence(false);
        for (unsigned p = 0; p < team.size; p++)
            if (Machine::peek(&page->ranks[p].arrived) < round)
                return false;
        return !team.one_gpu ||
               Machine::swap(&Base::region_of(team, 0)->last_round, round) != round;
    }

    PROTOCOL_FN void close_gate() const
    {
        gpu_page_rank_t *ours = &Base::page_of(team)->ranks[team.rank];
        if (call.phase != GPU_AFTER_GATE || Machine::channel() || Machine::thread())
            return;
        Machine::poke(&ours->passed, round);
        Machine::poke(&ours->gate, 0);
    }

    /* Leaves a large call where the last rank's worker finds it. */
    PROTOCOL_FN bool offer()
    {
        gpu_region_t *ours = Base::region_of(team, team.rank);
        Move::copy_words(reinterpret_cast<uint64_t>(&ours->call), reinterpret_cast<uint64_t>(&call),
                         sizeof(call));
        Machine::barrier();
        if (Machine::thread() == 0) {
            Machine::poke(&ours->served, 0);
            Machine::poke(&ours->call_round, ++round);
            Machine::fence(true);
            Machine::poke(&ours->works, arrive() ? round : 0);
            round--;
        }
        return true;
    }

    /* ---- Jobs ---- */

    static PROTOCOL_FN unsigned count(unsigned bits)
    {
        bits = (bits & 0x55) + (bits >> 1 & 0x55);
        bits = (bits & 0x33) + (bits >> 2 & 0x33);
        return (bits & 0x0f) + (bits >> 4);
    }

    /* Fills the block's job, with sources in rank order. A barrier must follow. */
    template <class Source, class Target>
    PROTOCOL_FN void describe_job(uint8_t from, uint8_t to, uint64_t bytes, Source source,
                                  Target target)
    {
        for_ranks([&](unsigned p) {
            const unsigned below = (1U << p) - 1;
            if (has(from, p)) {
                shared.job.sources[count(from & below)] = source(p);
                shared.job.factors[count(from & below)] = shared.headers[p][GPU_HEADER_FACTOR];
            }
            if (has(to, p))
                shared.job.targets[count(to & below)] = target(p);
            if (p == 0) {
                shared.job.n_sources = count(from);
                shared.job.n_targets = count(to);
                shared.job.bytes     = bytes;
            }
        });
    }

    /* Those who get our share, we too. */
    PROTOCOL_FN uint8_t takers() const
    {
        return uint8_t(call.to | (call.recv[team.rank].bytes != 0) << team.rank);
    }

    /* Makes one copy for each rank. */
    template <class Each> PROTOCOL_FN void copy_each(Each each)
    {
        for_ranks([&](unsigned p) {
            shared.copies[p] = each(p);
            if (shared.copies[p].to == shared.copies[p].from)
                shared.copies[p].bytes = 0;
        });
        Machine::barrier();
        Move::copy_all(shared, team.size);
        Machine::barrier();
    }

    /* ---- Small calls ---- */

    /* What a range has of the `most` bytes from `at` on. */
    static PROTOCOL_FN unsigned within(uint64_t bytes, unsigned at, unsigned most = CHUNK)
    {
        const unsigned left = unsigned(bytes) > at ? unsigned(bytes) - at : 0;
        return left < most ? left : most;
    }

    PROTOCOL_FN void stage_input()
    {
        for_chunks([&](unsigned p, unsigned k, unsigned at) {
            Move::copy_chunk(Move::stage(shared, p) + k * CHUNK, call.send[p].address + at,
                             within(call.send[p].bytes, at));
        });
    }

    /* Writes stage p to `recv[p]`. */
    PROTOCOL_FN void unstage_output()
    {
        for_chunks([&](unsigned p, unsigned k, unsigned at) {
            Move::copy_chunk(call.recv[p].address + at, Move::stage(shared, p) + k * CHUNK,
                             within(call.recv[p].bytes, at));
        });
    }

    PROTOCOL_FN bool run_small()
    {
        round++;
        for_chunks([&](unsigned p, unsigned k, unsigned at) {
            if (p == team.rank || call.phase == GPU_AFTER_GATE || at >= call.send[p].bytes)
                return;
            put(packets(p, team.rank) + 2 * k, shared.stage[p][k].low);
            put(packets(p, team.rank) + 2 * k + 1, shared.stage[p][k].high);
        });
        for_ranks([&](unsigned p) { this->template send_header<GPU_HEADER_MOST>(p); });
        if (call.phase == GPU_BEFORE_GATE) {
            if (Machine::channel() == 0 && Machine::thread() == 0 && arrive())
                open_gates<Machine>(team);
            round--;
            return true;
        }

        if (!call.moves && Machine::thread() == team.rank << team.thread_bits)
            Machine::rehearse(call, shared);

        const gpu_range_t output  = call.recv[team.rank];
        const bool        aligned = (output.address | output.bytes) % CHUNK == 0;
        for_ranks([&](unsigned p) {
            shared.job.sources[p] = Move::stage(shared, p);
            if (p == team.rank) {
                shared.job.targets[0] = aligned ? output.address + Machine::channel() * call.part
                                                : Move::stage(shared, p);
                shared.job.n_sources  = team.size;
                shared.job.n_targets  = 1;
            }
            this->template receive_header<GPU_HEADER_MOST>(p);
            shared.job.factors[p] = shared.headers[p][GPU_HEADER_FACTOR];
        });
        for_chunks([&](unsigned p, unsigned k, unsigned at) {
            uint64_t words[2] = {};
            if (p == team.rank || at >= bytes_due(call, p) || lost)
                return;
            this->template get<2>(packets(team.rank, p) + 2 * k, words, p);
            shared.stage[p][k] = {words[0], words[1]};
        });
        if (!end_round())
            return false;
        close_gate();

        if (!call.moves) {
            const unsigned bytes = within(output.bytes, Machine::channel() * call.part, call.part);
            Machine::reduce(call, shared.job, 0, (bytes + CHUNK - 1) / CHUNK * CHUNK);
            if (aligned)
                return true;
            Machine::barrier();
        }
        unstage_output();
        return true;
    }

    /* ---- Large calls ---- */

    /* A call that a worker has done still takes a round, which the gates count by. */
    PROTOCOL_FN bool run_large()
    {
        if (call.phase == GPU_BEFORE_GATE)
            return offer();
        if (call.one_slot)
            return run_in_slots(1);
        round++;
        close_gate();
        if (call.phase == GPU_AFTER_GATE &&
            Machine::any(Machine::peek(&Base::region_of(team, team.rank)->served)))
            return end_round();
        for_ranks([&](unsigned p) { this->template send_header<GPU_HEADER_WORDS>(p); });
        for_ranks([&](unsigned p) { this->template receive_header<GPU_HEADER_WORDS>(p); });
        if (!end_round())
            return false;
        uint64_t most = 0, unmapped = 0;
        for (unsigned p = 0; p < team.size; p++) {
            const uint64_t its = shared.headers[p][GPU_HEADER_MOST];
            unmapped |= its & GPU_UNMAPPED;
            most = (its & ~GPU_UNMAPPED) > most ? its & ~GPU_UNMAPPED : most;
        }
        return unmapped ? run_in_slots(part_bytes(most, Machine::channels())) : run_direct();
    }

    /* Kernels that have ended wrote the inputs, so the first round needs no fence. */
    PROTOCOL_FN bool run_direct()
    {
        if (call.moves && !call.same) {
            copy_each([&](unsigned p) {
                const gpu_range_t input = part(call.send[p]);
                return Copy{part(shared.headers[p][GPU_HEADER_DST], call.send[p].bytes).address,
                            input.address, input.bytes};
            });
            return meet(false);
        }
        /* One range for all ranks is read once. */
        const uint8_t  self  = uint8_t(1U << team.rank);
        const bool     stays = call.send[team.rank].address == call.recv[team.rank].address;
        const uint64_t bytes = call.moves ? call.send[team.rank].bytes : call.share;
        describe_job(
            call.moves ? self : call.from,
            call.moves ? uint8_t((1U << team.size) - 1 - (stays ? self : 0)) : takers(),
            part(0, bytes).bytes,
            [&](unsigned p) { return part(shared.headers[p][GPU_HEADER_SRC], bytes).address; },
            [&](unsigned p) { return part(shared.headers[p][GPU_HEADER_DST], bytes).address; });
        Machine::barrier();
        Move::run(shared, call);
        return meet(false);
    }

    PROTOCOL_FN uint64_t slot(unsigned owner, unsigned writer, uint64_t for_round) const
    {
        return Base::place(GPU_STATE_AREA + GPU_PACKET_AREA, team.slot_bytes, owner, writer,
                           for_round);
    }

    /* Results that are forwarded take the second half of a slot, and travel a round later. */
    PROTOCOL_FN bool run_in_slots(uint64_t most)
    {
        const unsigned me   = team.rank;
        const uint64_t step = call.forwards ? team.slot_bytes / 2 : team.slot_bytes;
        for (uint64_t at = 0; at < most + (call.forwards ? step : 0); at += step) {
            copy_each([&](unsigned p) {
                const gpu_range_t input = cut(part(call.send[p]), at, step);
                return p == me ? Copy{} : Copy{slot(p, me, round + 1), input.address, input.bytes};
            });
            if (!(call.one_slot ? meet_with_headers() : meet(true)))
                return false;
            if (!call.moves) {
                describe_job(
                    call.from, takers(), cut(part(0, call.share), at, step).bytes,
                    [&](unsigned p) {
                        return p == me ? part(call.send[p]).address + at : slot(me, p, round);
                    },
                    [&](unsigned p) {
                        return p == me ? part(call.recv[p]).address + at
                                       : slot(p, me, round + 1) + step;
                    });
                Machine::barrier();
                Move::run(shared, call);
            }
            copy_each([&](unsigned p) {
                if (!call.moves && (p == me || !at))
                    return Copy{};
                const gpu_range_t output =
                    call.moves ? cut(part(call.recv[p].address, shared.headers[p][GPU_HEADER_SENT]),
                                     at, step)
                               : cut(part(call.recv[p]), at - step, step);
                return Copy{output.address,
                            p == me ? part(call.send[p]).address + at
                                    : slot(me, p, round) + (call.moves ? 0 : step),
                            output.bytes};
            });
        }
        return true;
    }
};

} // namespace protocol

#endif
