// The symbolic machine that runs flat plans.
#include "checker.h"

#include "symbols.h"

#include <algorithm>

namespace plans
{
namespace
{

constexpr size_t ALIGNMENT = alignof(max_align_t);

struct Process {
    std::vector<Cell>     scratch;
    std::vector<uint64_t> news; // What it will have heard after its next wait.
    uint32_t              next = 0, round_start = 0, unmatched = 0;
};

class Machine : public Symbols
{
public:
    Machine(const Case &shape, size_t slice_bytes)
        : Symbols(shape, slice_bytes), processes(shape.size)
    {
    }

    void run(const tutti_algorithm_t &algorithm, unsigned radix)
    {
        const tutti_problem_t problem = world.problem(TUTTI_NET_BETWEEN_MACHINES);
        const size_t          slices  = tutti_cost_room(&problem, {&algorithm, radix});
        const size_t          count   = world.fragments(slice);
        for (fragment = 0; fragment < count; fragment++) {
            plans = world.build(algorithm, radix, slice, fragment);
            match(plans);
            for (uint32_t rank = 0; rank < plans.size(); rank++)
                load(rank, slices * slice);
            while (!ready.empty()) {
                const uint32_t rank = ready.back();
                ready.pop_back();
                advance(rank);
            }
            for (uint32_t rank = 0; rank < plans.size(); rank++)
                require(processes[rank].next == plans[rank].steps.count, rank, "deadlocks");
        }
    }

private:
    std::vector<Process>      processes;
    std::vector<Plan>         plans;
    std::vector<uint32_t>     ready;
    std::vector<const Cell *> inputs;
    std::vector<Value>        terms;
    size_t                    fragment = 0;

    void load(uint32_t rank, size_t declared)
    {
        const Plan  &plan    = plans[rank];
        const size_t bytes   = plan.kept_bytes + plan.round_bytes;
        const size_t padding = 2 * ALIGNMENT * (plan.most_messages + plan.most_inputs + 4);
        Process     &process = processes[rank];
        require(bytes <= declared + padding, rank, "takes more scratch than is declared");
        process.scratch.assign(bytes / unit,
                               Cell{{}, 0, static_cast<uint16_t>(fragment + 1), true});
        process.next = process.round_start = 0;
        require(plan.steps.count == 0 || !ends_with_message(plan), rank, "ends without a wait");
        post_early(rank);
        ready.push_back(rank);
    }

    // An early receive holds its buffer from the start. It may as well match in its turn.
    void post_early(uint32_t rank)
    {
        const Plan           &plan = plans[rank];
        std::vector<uint32_t> overtaken;
        for (size_t i = 0; i < plan.steps.count; i++) {
            const tutti_step_t &step = plan.steps.items[i];
            if (step.early) {
                require(i < plan.early_end && step.kind == TUTTI_STEP_RECV, rank,
                        "has an early step that is never posted");
                require(std::count(overtaken.begin(), overtaken.end(), step.peer) == 0, rank,
                        "posts receives out of order");
                claim(rank, step);
            } else if (step.kind == TUTTI_STEP_RECV && i < plan.early_end) {
                overtaken.push_back(step.peer);
            }
        }
    }

    static bool ends_with_message(const Plan &plan)
    {
        size_t end = plan.steps.count;
        while (end > 0 && plan.steps.items[end - 1].kind > TUTTI_STEP_WAIT)
            end--;
        return end > 0 && plan.steps.items[end - 1].kind != TUTTI_STEP_WAIT;
    }

    Cell *cells(uint32_t rank, tutti_place_t place, size_t bytes)
    {
        const Member &member  = world.members[rank];
        const size_t  bases[] = {member.src_at, member.dst_at, 0, plans[rank].kept_bytes};
        auto        &memory = place.space <= TUTTI_SPACE_DST ? user[rank] : processes[rank].scratch;
        const size_t at     = bases[place.space] + place.offset;
        require(at % unit == 0 && bytes % unit == 0, rank, "splits an element");
        require(at <= at + bytes && at + bytes <= memory.size() * unit, rank, "is out of bounds");
        return memory.data() + at / unit;
    }

    const Value &read(uint32_t rank, const Cell &cell) const
    {
        require(cell.fragment == fragment + 1, rank, "reads outside its fragment");
        require(cell.users >= 0, rank, "reads what a receive is filling");
        return cell.value;
    }

    Value &write(uint32_t rank, Cell &cell) const
    {
        require(cell.fragment == fragment + 1 && cell.writable, rank, "writes outside its output");
        require(cell.users == 0, rank, "overwrites a buffer in use");
        return cell.value;
    }

    void claim(uint32_t rank, const tutti_step_t &step)
    {
        const Member &member = world.members[rank];
        const bool    local  = world.layout.machine_of[step.peer] == world.layout.machine_of[rank];
        require(step.at.space > TUTTI_SPACE_DST ||
                    !(local ? member.off_local : member.off_wire)[step.at.space],
                rank, "puts unsuitable memory on the wire");
        const bool sends = step.kind == TUTTI_STEP_SEND;
        Cell      *ours  = cells(rank, step.at, step.bytes);
        for (size_t i = 0; i < step.bytes / unit; i++) {
            sends ? read(rank, ours[i]) : write(rank, ours[i]);
            ours[i].users += sends ? 1 : -1;
        }
    }

    void post(uint32_t rank, const tutti_step_t &step)
    {
        if (!step.early)
            claim(rank, step);
        const bool     sends   = step.kind == TUTTI_STEP_SEND;
        Cell          *ours    = cells(rank, step.at, step.bytes);
        Process       &peer    = processes[step.peer];
        const uint32_t partner = plans[rank].partner[processes[rank].next];
        if (partner >= peer.next) {
            processes[rank].unmatched++;
            return;
        }
        Cell *theirs = cells(step.peer, plans[step.peer].steps.items[partner].at, step.bytes);
        for (size_t i = 0; i < step.bytes / unit; i++)
            (sends ? theirs : ours)[i].value = (sends ? ours : theirs)[i].value;
        if (world.shape.type & SIGNALS)
            sends ? tell(rank, step.peer) : tell(step.peer, rank);
        if (--peer.unmatched == 0)
            ready.push_back(step.peer);
    }

    void tell(uint32_t from, uint32_t to)
    {
        processes[to].news.resize(heard[from].size());
        for (size_t word = 0; word < processes[to].news.size(); word++)
            processes[to].news[word] |= heard[from][word];
    }

    void end_round(uint32_t rank)
    {
        Process &process  = processes[rank];
        size_t   messages = 0;
        for (; process.round_start < process.next; process.round_start++) {
            const tutti_step_t &step = plans[rank].steps.items[process.round_start];
            if (step.kind > TUTTI_STEP_RECV)
                continue;
            messages++;
            std::for_each_n(cells(rank, step.at, step.bytes), step.bytes / unit,
                            [](Cell &cell) { cell.users = 0; });
        }
        require(messages <= plans[rank].most_messages, rank, "has uncounted messages");
        for (size_t word = 0; word < process.news.size(); word++)
            heard[rank][word] |= process.news[word];
    }

    void require_host(uint32_t rank, tutti_place_t place) const
    {
        const tutti_call_t &call = world.members[rank].call;
        require(place.space > TUTTI_SPACE_DST || world.members[rank].on_gpu ||
                    (place.space == TUTTI_SPACE_SRC ? call.src : call.dst).mem_type ==
                        UCC_MEMORY_TYPE_HOST,
                rank, "reduces memory that is not the host's");
    }

    void compute(uint32_t rank, const tutti_step_t &step)
    {
        const size_t count = step.bytes / unit, input_bytes = tutti_step_input_bytes(&step);
        Cell        *out = cells(rank, step.at, step.bytes);
        require(step.inputs <= plans[rank].most_inputs, rank, "has uncounted inputs");
        inputs.clear();
        for (uint32_t i = 0; i < step.inputs; i++) {
            const tutti_place_t place = plans[rank].inputs.items[step.first_input + i];
            const Cell         *in    = cells(rank, place, input_bytes);
            require((in == out && input_bytes == step.bytes) ||
                        place.space / 2 != step.at.space / 2 || in + input_bytes / unit <= out ||
                        out + count <= in,
                    rank, "has a result that straddles an input");
            if (step.kind != TUTTI_STEP_COPY) {
                require_host(rank, place);
                require_host(rank, step.at);
            }
            inputs.push_back(in);
        }
        if (step.kind != TUTTI_STEP_COPY) {
            reduce(rank, step, out);
            return;
        }
        const bool scales = world.shape.premultiplied &&
                            plans[rank].inputs.items[step.first_input].space == TUTTI_SPACE_SRC;
        if (scales)
            require_host(rank, step.at);
        for (size_t i = 0; i < count && (scales || inputs[0] != out); i++) {
            Value value = read(rank, inputs[0][i]);
            if (scales)
                value.expression = marked(value.expression, Mark::premultiplied);
            write(rank, out[i]) = value;
        }
    }

    // One element of a reduction's input, which takes `width` cells.
    Value term_at(uint32_t rank, const Cell *at, size_t width) const
    {
        for (size_t i = 0; i < width; i++)
            require(read(rank, at[i]).slice_of_wide == (width > 1 ? i + 1 : 0) &&
                        at[i].value.terms == at[0].value.terms,
                    rank, "reads a term at the wrong width");
        return at[0].value;
    }

    // As a kernel does it.
    void reduce(uint32_t rank, const tutti_step_t &step, Cell *out)
    {
        const size_t from  = step.flags & TUTTI_REDUCE_FROM_WIDE ? 4 / unit : 1;
        const size_t to    = step.flags & TUTTI_REDUCE_TO_WIDE ? 4 / unit : 1;
        const bool   final = step.flags & TUTTI_REDUCE_FINAL;
        for (size_t i = 0; i < step.bytes / unit / to; i++) {
            terms.clear();
            for (const Cell *input : inputs)
                terms.push_back(term_at(rank, input + i * from, from));
            Value sum = bracket(terms.data(), terms.size(),
                                step.flags & TUTTI_REDUCE_IN_PAIRS ? 2 : 8, combine);
            if (final && world.shape.op == UCC_OP_AVG)
                sum.expression = marked(sum.expression, Mark::divided,
                                        step.ranks ? step.ranks : world.shape.size);
            if (is_small_float() && to == 1)
                sum.expression = marked(sum.expression, Mark::rounded);
            if (final && !step.ranks)
                sum.finals = sum.finals ? 2 : 1;
            for (size_t cell = 0; cell < to; cell++) {
                sum.slice_of_wide               = static_cast<uint8_t>(to > 1 ? cell + 1 : 0);
                write(rank, out[i * to + cell]) = sum;
            }
        }
    }

    void weigh(uint32_t rank, const tutti_step_t &step)
    {
        std::for_each_n(cells(rank, step.at, step.bytes), step.bytes / unit, [&](Cell &cell) {
            require(cell.value.slice_of_wide, rank, "reads a term at the wrong width");
            write(rank, cell).expression = marked(cell.value.expression, Mark::weighed, step.ranks);
        });
    }

    void advance(uint32_t rank)
    {
        Process &process = processes[rank];
        for (; process.next < plans[rank].steps.count; process.next++) {
            const tutti_step_t &step = plans[rank].steps.items[process.next];
            if (step.kind <= TUTTI_STEP_RECV)
                post(rank, step);
            else if (step.kind == TUTTI_STEP_WEIGH)
                weigh(rank, step);
            else if (step.kind != TUTTI_STEP_WAIT)
                compute(rank, step);
            else if (process.unmatched == 0)
                end_round(rank);
            else
                return;
        }
    }
};

} // namespace

void check(const Case &shape, const tutti_algorithm_t &algorithm, unsigned radix, size_t slice,
           Order order)
{
    Machine machine(shape, slice);
    machine.run(algorithm, radix);
    machine.judge(order);
}

} // namespace plans
