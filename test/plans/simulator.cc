// The event loop. A short message leaves when it is posted, and a long one after a round trip that
// waits for its receive.
#include "simulator.h"

#include <algorithm>
#include <queue>
#include <utility>

namespace plans
{
namespace
{

struct Lane {
    uint32_t fragment = 0, next = 0;
    uint32_t pending = 0; // Messages under way.
    bool     waits   = false;
};

struct Host {
    uint64_t cpu = 0, out = 0, in = 0; // When each is free again.
    Lane     lanes[TUTTI_ACTIVE_LANES];
};

enum class Kind : uint8_t {
    run,    // A lane goes on.
    meet,   // A receive is posted, or hears from its sender.
    depart, // A send's data may leave.
    arrive, // Its first byte reaches the receiver's link.
    done    // A send or a receive ends.
};

struct Event {
    uint64_t time;
    uint32_t rank, fragment, step;
    Kind     kind;

    bool operator<(const Event &other) const
    {
        return time != other.time ? time > other.time : fragment > other.fragment;
    }
};

class Network
{
public:
    Network(const World &world, const tutti_estimate_t &chosen, const tutti_link_t &parameters)
        : link(parameters), hosts(world.shape.size), plans(world.fragments(chosen.slice)),
          met(plans.size()), reached(plans.size())
    {
        for (uint32_t fragment = 0; fragment < plans.size(); fragment++) {
            plans[fragment] =
                world.build(*chosen.choice.algorithm, chosen.choice.radix, chosen.slice, fragment);
            match(plans[fragment]);
            for (uint32_t rank = 0; rank < hosts.size(); rank++) {
                met[fragment].emplace_back(plans[fragment][rank].steps.count);
                reached[fragment].emplace_back(plans[fragment][rank].steps.count);
                if (fragment < TUTTI_MAX_LANES)
                    post_early(0, rank, fragment);
                if (fragment < TUTTI_ACTIVE_LANES) {
                    hosts[rank].lanes[fragment].fragment = fragment;
                    events.push({0, rank, fragment, 0, Kind::run});
                }
            }
        }
    }

    uint64_t run()
    {
        while (!events.empty()) {
            const Event event = events.top();
            events.pop();
            if (event.kind == Kind::run)
                advance(event);
            else if (event.kind == Kind::meet)
                meet(event);
            else if (event.kind == Kind::depart)
                depart(event);
            else if (event.kind == Kind::arrive)
                arrive(event);
            else
                finish(event);
        }
        uint64_t end = 0;
        for (const Host &host : hosts)
            end = std::max(end, host.cpu);
        return end;
    }

private:
    const tutti_link_t             link;
    std::vector<Host>              hosts;
    std::vector<std::vector<Plan>> plans; // By fragment and rank.
    // For each receive: whether it or its sender's first packet is there, and waits for the other.
    std::vector<std::vector<std::vector<bool>>> met;
    // For each early receive: whether it has ended or has had its turn, and waits for the other.
    std::vector<std::vector<std::vector<bool>>> reached;
    std::priority_queue<Event>                  events;

    const tutti_step_t &step_of(const Event &event) const
    {
        return plans[event.fragment][event.rank].steps.items[event.step];
    }

    Event other_end(const Event &event, uint64_t time, Kind kind) const
    {
        return {time, step_of(event).peer, event.fragment,
                plans[event.fragment][event.rank].partner[event.step], kind};
    }

    bool is_eager(const Event &event) const { return step_of(event).bytes <= link.eager_bytes; }

    void post_early(uint64_t time, uint32_t rank, size_t fragment)
    {
        for (uint32_t step = 0; fragment < plans.size() && step < plans[fragment][rank].early_end;
             step++)
            if (const Event receive = {time, rank, uint32_t(fragment), step, Kind::meet};
                step_of(receive).early)
                events.push(receive);
    }

    // Returns whether the other of an early receive's end and its turn has come before.
    bool comes_second(const Event &receive)
    {
        auto       first  = reached[receive.fragment][receive.rank][receive.step];
        const bool second = first;
        first             = true;
        return second;
    }

    void meet(Event receive)
    {
        auto first = met[receive.fragment][receive.rank][receive.step];
        if (!first) {
            first = true;
            return;
        }
        receive.kind = Kind::done;
        events.push(is_eager(receive)
                        ? receive
                        : other_end(receive, receive.time + 2 * link.per_message + link.latency,
                                    Kind::depart));
    }

    void depart(const Event &send)
    {
        Host          &host  = hosts[send.rank];
        const uint64_t start = std::max(send.time, host.out);
        host.out             = start + step_of(send).bytes * link.per_byte;
        if (!link.overlaps)
            host.cpu = std::max(host.cpu, host.out);
        events.push({is_eager(send) ? send.time : host.out, send.rank, send.fragment, send.step,
                     Kind::done});
        events.push({start + link.latency, send.rank, send.fragment, send.step, Kind::arrive});
    }

    void arrive(const Event &send)
    {
        Host &host = hosts[step_of(send).peer];
        host.in    = std::max(send.time, host.in) + step_of(send).bytes * link.per_byte;
        events.push(other_end(send, host.in, is_eager(send) ? Kind::meet : Kind::done));
    }

    void finish(const Event &end)
    {
        Host &host = hosts[end.rank];
        Lane &lane = host.lanes[end.fragment % TUTTI_ACTIVE_LANES];
        if (step_of(end).kind == TUTTI_STEP_RECV)
            host.cpu = std::max(host.cpu, end.time) + link.per_message;
        if (step_of(end).early && !comes_second(end))
            return;
        if (--lane.pending == 0 && std::exchange(lane.waits, false))
            events.push({end.time, end.rank, end.fragment, 0, Kind::run});
    }

    void advance(const Event &event)
    {
        Host &host = hosts[event.rank];
        Lane &lane = host.lanes[event.fragment % TUTTI_ACTIVE_LANES];
        host.cpu   = std::max(host.cpu, event.time);
        for (; lane.next < plans[lane.fragment][event.rank].steps.count; lane.next++) {
            Event               now  = {host.cpu, event.rank, lane.fragment, lane.next, Kind::meet};
            const tutti_step_t &step = step_of(now);
            if (step.kind == TUTTI_STEP_WAIT) {
                if ((lane.waits = lane.pending > 0))
                    return;
            } else if (step.early) {
                lane.pending += !comes_second(now);
            } else if (step.kind == TUTTI_STEP_RECV) {
                lane.pending++;
                events.push(now);
            } else if (step.kind == TUTTI_STEP_SEND) {
                lane.pending++;
                now.time = host.cpu += link.per_message;
                now.kind = Kind::depart;
                events.push(is_eager(now) ? now
                                          : other_end(now, now.time + link.latency, Kind::meet));
            } else if (step.kind == TUTTI_STEP_COPY) {
                host.cpu += step.bytes * link.copy_per_byte;
            } else {
                host.cpu += tutti_step_input_bytes(&step) * (std::max(step.inputs, 2U) - 1) *
                            link.reduce_per_byte;
            }
        }
        post_early(host.cpu, event.rank, size_t{lane.fragment} + TUTTI_MAX_LANES);
        lane.next = 0;
        lane.fragment += TUTTI_ACTIVE_LANES;
        if (lane.fragment < plans.size())
            events.push({host.cpu, event.rank, lane.fragment, 0, Kind::run});
    }
};

} // namespace

uint64_t simulate(const World &world, const tutti_estimate_t &chosen, const tutti_link_t &link)
{
    return Network(world, chosen, link).run();
}

} // namespace plans
