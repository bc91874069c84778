/* What a block does in every kernel that meets its peers: it takes its channel, waits, and gives
 * up. */
#ifndef TUTTI_MC_CUDA_PROTOCOL_CHANNEL_H
#define TUTTI_MC_CUDA_PROTOCOL_CHANNEL_H

#include "components/mc/cuda/protocol/mover.h"

namespace protocol
{

template <class Machine> PROTOCOL_FN void open_gates(const gpu_team_t &team)
{
    for (unsigned p = 0; p < team.size; p++)
        Machine::poke(&reinterpret_cast<gpu_page_t *>(team.page)->ranks[p].gate, 1);
}

template <class Machine, class Common = Shared> class Channel
{
protected:
    PROTOCOL_FN Channel(const gpu_team_t &team, uint64_t timeout, Common &shared)
        : team(team), timeout(timeout), shared(shared)
    {
    }

    /* These pointers only name addresses. */
    static PROTOCOL_FN gpu_region_t *region_of(const gpu_team_t &team, unsigned rank)
    {
        return reinterpret_cast<gpu_region_t *>(team.regions[rank]);
    }
    PROTOCOL_FN gpu_channel_t *at(unsigned rank) const
    {
        return &region_of(team, rank)->channels[Machine::channel()];
    }
    static PROTOCOL_FN gpu_page_t *page_of(const gpu_team_t &team)
    {
        return reinterpret_cast<gpu_page_t *>(team.page);
    }

    /* The place in an area of `owner`'s region that `writer` fills in that round. */
    PROTOCOL_FN uint64_t place(uint32_t area, uint32_t bytes, unsigned owner, unsigned writer,
                               uint64_t round) const
    {
        const unsigned pair = Machine::channel() * (team.size - 1) + writer - (writer > owner);
        return team.regions[owner] + (area + (2 * pair + unsigned(round) % 2) * bytes);
    }

    static PROTOCOL_OUTLINE void report(const gpu_team_t &team, tutti_stream_fault_t fault)
    {
        gpu_page_t *page = page_of(team);
        if (Machine::claim(&region_of(team, team.rank)->reported) || Machine::peek(&page->stop))
            return;
        fault.rank = team.rank;
        Machine::store(reinterpret_cast<uint64_t>(page->ranks[team.rank].faults), fault);
        Machine::fence(false);
        Machine::poke(&page->stop, 1 + 2 * team.rank);
        Machine::fence(false);
    }

    /* Returns the time since which we wait, or 0 to give up. */
    static PROTOCOL_OUTLINE uint64_t look_up(const gpu_team_t &team, uint64_t timeout,
                                             uint64_t since, unsigned peer)
    {
        gpu_region_t  *ours = region_of(team, team.rank);
        const uint64_t now = Machine::now(), last = Machine::peek(&ours->looked_at[peer]);
        if (now - last > LOOK_NANOSECONDS && Machine::swap(&ours->looked_at[peer], now) == last) {
            Machine::poke(&page_of(team)->ranks[team.rank].waits[peer],
                          since ? now - since : now % LOOK_NANOSECONDS);
            if (Machine::peek(&page_of(team)->stop))
                Machine::poke(&ours->stopped, 1);
        }
        if (Machine::peek(&ours->stopped))
            return 0;
        if (!since || now - since < timeout)
            return since ? since : now;
        report(team, {TUTTI_STREAM_TIMED_OUT, 0, peer, {timeout, 0}, {0, 0}});
        return 0;
    }

    /* After a poll in vain. */
    PROTOCOL_FN bool keep_waiting(Spin &spin, unsigned peer)
    {
        Machine::pause();
        if (++spin.polls % Machine::POLLS == 0)
            lost = lost || !(spin.since = look_up(team, timeout, spin.since, peer));
        return !lost;
    }

    /* The first threads copy meanwhile, so the last does this. A barrier must follow. A rank that
     * comes late must not touch the buffers of peers that have given up. */
    PROTOCOL_FN void open()
    {
        if (Machine::thread() != Machine::THREADS - 1)
            return;
        const bool stopped = Machine::peek(&region_of(team, team.rank)->stopped) ||
                             (team.wary && Machine::peek(&page_of(team)->stop));
        const uint64_t state = Machine::claim(&at(team.rank)->state);
        shared.state         = state;
        lost                 = stopped || state % 2;
        if (state % 2)
            report(team, {TUTTI_STREAM_OVERLAP, 0, team.rank, {0, 0}, {0, 0}});
    }

    /* A barrier. Returns whether all threads go on. */
    PROTOCOL_FN bool sound() const { return !Machine::any(lost); }

    /* A channel that has failed stays taken, so later kernels end at once. */
    PROTOCOL_FN void close(bool well, uint64_t state, bool lingers)
    {
        if (team.ticket)
            Machine::barrier();
        if (Machine::thread() != 0)
            return;
        if (well)
            Machine::poke(&at(team.rank)->state, state);
        else
            give_up(team, lingers);
        if (team.ticket)
            sign_off(team);
    }

    /* The last block tells the host, and other streams. An event after each launch would do the
     * same, but under MPS that takes longer than a small call. */
    static PROTOCOL_FN void sign_off(const gpu_team_t &team)
    {
        uint64_t *count = &region_of(team, team.rank)->blocks_ended;
        Machine::fence(true);
        if (Machine::channels() > 1 && Machine::count(count) + 1 < Machine::channels())
            return;
        if (Machine::channels() > 1) {
            Machine::poke(count, 0);
            Machine::fence(true);
        }
        Machine::poke(&page_of(team)->ranks[team.rank].ended, team.ticket);
    }

    static PROTOCOL_OUTLINE void give_up(const gpu_team_t &team, bool lingers)
    {
        for (unsigned p = 0; p < team.size; p++)
            if (team.regions[p])
                Machine::poke(&region_of(team, p)->stopped, 1);
        Machine::poke(&page_of(team)->ranks[team.rank].failed, 1);
        Machine::poke(&page_of(team)->ranks[team.rank].gate, 1);
        Machine::fence(false);
        for (const uint64_t start = Machine::now();
             lingers && Machine::now() - start < LINGER_NANOSECONDS;)
            Machine::pause();
    }

    static PROTOCOL_FN void put(gpu_packet_t *place, uint64_t word, uint64_t round)
    {
        Machine::put(place, {uint32_t(word), flag(round), uint32_t(word >> 32), flag(round)});
    }

    /* Returns whether all of them are of that round. */
    template <unsigned COUNT>
    static PROTOCOL_FN bool try_get(const gpu_packet_t *place, uint64_t *words, uint64_t round)
    {
        bool whole = true;
        PROTOCOL_UNROLL
        for (unsigned k = 0; k < COUNT; k++) {
            const gpu_packet_t packet = Machine::get(place + k);
            whole &= packet.low_round == flag(round) && packet.high_round == flag(round);
            words[k] = packet.low | uint64_t(packet.high) << 32;
        }
        return whole;
    }

    static PROTOCOL_FN uint32_t flag(uint64_t round) { return uint32_t(round) | 1U << 31; }

    const gpu_team_t &team;
    const uint64_t    timeout;
    Common           &shared;
    bool              lost = false; /* This thread has given up. */
};

} // namespace protocol

#endif
