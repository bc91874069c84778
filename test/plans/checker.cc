// The symbolic machine. Sets and expressions stand as 64-bit hashes.
#include "checker.h"

#include <algorithm>
#include <numeric>

namespace plans
{
namespace
{

constexpr size_t ALIGNMENT = alignof(max_align_t);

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

uint64_t input_hash(uint32_t rank, uint32_t block, size_t index)
{
    return mix(static_cast<uint64_t>(rank) << 32 | block, index) | 1;
}

// What is done to one expression. Each gives it another hash.
enum class Mark : uint8_t { rounded, divided, weighed, premultiplied };

uint64_t marked(uint64_t expression, Mark mark, uint32_t by = 0)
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

struct Process {
    std::vector<Cell>     user, scratch;
    std::vector<uint64_t> heard; // A bit for each rank that is known to have begun the call.
    std::vector<uint64_t> news;  // What it will have heard after its next wait.
    uint32_t              next = 0, round_start = 0, unmatched = 0;
};

class Machine
{
public:
    Machine(const Case &shape, size_t slice_bytes)
        : world(shape), processes(shape.size), unit(shape.element_bytes()), slice(slice_bytes)
    {
        for (uint32_t rank = 0; rank < shape.size; rank++)
            fill(rank);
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

    void judge(Order order)
    {
        for (uint32_t rank = 0; rank < processes.size(); rank++) {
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

private:
    const World               world;
    std::vector<Process>      processes;
    std::vector<Plan>         plans;
    std::vector<uint32_t>     ready;
    std::vector<const Cell *> inputs;
    std::vector<Value>        terms;
    std::vector<Value>        expected; // A vector's reduction as first seen, by element.
    const size_t              unit, slice;
    size_t                    fragment = 0;

    static void require(bool holds, uint32_t rank, const char *otherwise)
    {
        if (!holds)
            throw Flaw("rank " + std::to_string(rank) + " " + otherwise);
    }

    template <typename Visit> void each_cell(uint32_t rank, tutti_space_t space, Visit visit)
    {
        const Member         &member = world.members[rank];
        const bool            is_src = space == TUTTI_SPACE_SRC;
        const tutti_buffer_t &side   = is_src ? member.call.src : member.call.dst;
        for (uint32_t block = 0; block < side.blocks; block++) {
            const size_t at = (is_src ? member.src_at : member.dst_at) +
                              (side.spans ? side.spans[block].offset : block * side.block_bytes);
            for (size_t index = 0; index < tutti_block_bytes(&side, block) / unit; index++)
                visit(processes[rank].user[at / unit + index], block, index);
        }
    }

    void fill(uint32_t rank)
    {
        const Case &shape    = world.shape;
        const bool  is_bcast = shape.type == UCC_COLL_TYPE_BCAST;
        const auto  own      = static_cast<uint16_t>(rank);
        processes[rank].user.resize(world.members[rank].bytes / unit);
        each_cell(rank, TUTTI_SPACE_SRC, [&](Cell &cell, uint32_t block, size_t index) {
            const uint64_t hash = input_hash(rank, block, index);
            cell.value          = {hash, hash, own, own, true, 0};
            cell.fragment       = static_cast<uint16_t>(index * unit / slice + 1);
        });
        each_cell(rank, TUTTI_SPACE_DST, [&](Cell &cell, uint32_t, size_t index) {
            cell.writable = !is_bcast || rank != shape.root;
            cell.fragment = static_cast<uint16_t>(index * unit / slice + 1);
        });
        if (shape.type & SIGNALS) {
            processes[rank].heard.resize(shape.size / 64 + 1);
            processes[rank].heard[rank / 64] = 1ULL << rank % 64;
        }
    }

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
        auto         &memory =
            place.space <= TUTTI_SPACE_DST ? processes[rank].user : processes[rank].scratch;
        const size_t at = bases[place.space] + place.offset;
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
        require(step.at.space > TUTTI_SPACE_DST || !world.members[rank].off_wire[step.at.space],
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
        processes[to].news.resize(processes[from].heard.size());
        for (size_t word = 0; word < processes[to].news.size(); word++)
            processes[to].news[word] |= processes[from].heard[word];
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
            process.heard[word] |= process.news[word];
    }

    void require_host(uint32_t rank, tutti_place_t place) const
    {
        const tutti_call_t &call = world.members[rank].call;
        require(place.space > TUTTI_SPACE_DST ||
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

    static Value combine(const Value &left, const Value &right)
    {
        return {left.terms && right.terms ? left.terms + right.terms : 0,
                mix(left.expression, right.expression),
                left.first,
                right.last,
                left.ascending && right.ascending && left.last + 1 == right.first,
                static_cast<uint8_t>(left.finals || right.finals ? 2 : 0)};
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
            require(!must || (processes[rank].heard[other / 64] >> other % 64 & 1), rank,
                    "leaves too early");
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
