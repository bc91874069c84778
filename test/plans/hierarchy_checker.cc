// Each rank's timings are explored on their own. If none has a race or changes the order of a
// subteam's parts, all timings give the same result, so one run of all ranks together decides.
#include "hierarchy_checker.h"

#include "symbols.h"

#include <array>
#include <deque>
#include <set>

namespace plans
{
namespace
{

constexpr uint64_t GATHERS    = UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_GATHERV;
constexpr uint64_t ALLGATHERS = UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLGATHERV;
constexpr uint64_t SCATTERS   = UCC_COLL_TYPE_SCATTER | UCC_COLL_TYPE_SCATTERV;
constexpr uint64_t MANY_IN    = TUTTI_ALLTOALL_TYPES | SCATTERS | (REDUCING & ~TUTTI_VECTOR_TYPES);
constexpr uint64_t MANY_OUT   = TUTTI_ALLTOALL_TYPES | GATHERS | ALLGATHERS;

using Cells = std::vector<Cell *>;

struct Copy {
    Cells from, to;
    // A cell's first byte, which stands for the length of the block that follows it.
    Cell  *length_out = nullptr, *length_in = nullptr;
    size_t length = 0;
};

struct Part {
    tutti_call_t       call{};
    std::vector<Cells> src, dst; // By block.
};

// One phase of one fragment on one rank, with its buffers resolved.
struct Phase {
    std::vector<Copy> before, after;
    std::vector<Part> parts;
    Cells             touched, written;
};

struct Fragment {
    Fragment()                 = default;
    Fragment(const Fragment &) = delete;
    ~Fragment() { tutti_hierarchy_plan_free(&plan); }

    tutti_hierarchy_plan_t          plan{};
    std::array<Phase, TUTTI_PHASES> phases;
};

struct Rank {
    tutti_call_t               call;
    tutti_hierarchy_progress_t progress{};
    std::deque<Fragment>       fragments;
    // The library gets addresses in these, and never reads them. Each element has a Cell.
    std::vector<char> user_bytes, staging_bytes;
    std::vector<Cell> staging;
    size_t            reserved = 0; // For each staging buffer.
};

class Hierarchy : public Symbols
{
public:
    Hierarchy(const Case &shape, tutti_cut_t chosen, const Tampering &seeded,
              const std::optional<Earlier> &earlier)
        : Symbols(shape, chosen.slice), cut(chosen), tampering(seeded), ranks(shape.size)
    {
        const std::optional<World> before(earlier ? std::optional<Case>(earlier->shape)
                                                  : std::nullopt);
        for (uint32_t rank = 0; rank < shape.size; rank++) {
            Fragment &first = ranks[rank].fragments.emplace_back();
            if (before)
                build(first, posted_call(*before, rank), earlier->cut, earlier->fragment);
            load(rank);
        }
    }

    void run()
    {
        const tutti_layout_t &layout = world.layout;
        for (uint32_t rank = 0; rank < layout.size; rank++) {
            std::set<std::array<size_t, TUTTI_PHASES>> seen;
            explore(rank, ranks[rank].progress, seen);
        }
        for (bool moved = true; moved;) {
            moved = false;
            for (uint32_t rail = 0; rail < cut.rails; rail++) {
                std::vector<uint32_t> team(layout.spread.machines);
                for (uint32_t machine = 0; machine < team.size(); machine++)
                    team[machine] = layout.rank_at[layout.first_place[machine] + rail];
                moved |= advance(team, true);
            }
            for (uint32_t machine = 0; machine < layout.spread.machines; machine++)
                moved |= advance({layout.rank_at + layout.first_place[machine],
                                  layout.rank_at + layout.first_place[machine + 1]},
                                 false);
        }
        for (uint32_t rank = 0; rank < layout.size; rank++)
            require(ranks[rank].progress.done[TUTTI_PHASE_DOWN] == ranks[rank].progress.fragments,
                    rank, "deadlocks");
    }

private:
    const tutti_cut_t cut;
    const Tampering  &tampering;
    std::vector<Rank> ranks;

    // ---- From plans to cells ----

    void build(Fragment &fragment, const tutti_call_t &call, tutti_cut_t how, size_t index) const
    {
        if (tutti_hierarchy_plan_build(&fragment.plan, &world.layout, &call, how, index) != UCC_OK)
            throw std::bad_alloc();
    }

    void load(uint32_t rank)
    {
        const Member &member = world.members[rank];
        Rank         &own    = ranks[rank];
        own.user_bytes.resize(member.bytes + 1);
        own.call               = posted_call(world, rank);
        own.call.src.base      = own.user_bytes.data() + member.src_at;
        own.call.dst.base      = own.user_bytes.data() + member.dst_at;
        own.progress.fragments = tutti_hierarchy_fragments(&own.call, slice);
        own.progress.leads     = tutti_layout_local(&world.layout, rank) < cut.rails;
        own.fragments.resize(own.progress.fragments);
        for (size_t index = 0; index < own.fragments.size(); index++) {
            if (index > 0 || !tutti_hierarchy_plan_fits(&own.fragments[0].plan, &own.call, cut))
                build(own.fragments[index], own.call, cut, index);
            if (tampering.plan)
                tampering.plan(rank, own.fragments[index].plan);
        }
        own.reserved         = own.fragments[0].plan.staging_bytes;
        const size_t buffers = own.fragments.size() > 1 ? TUTTI_STAGING_BUFFERS : 1;
        own.staging_bytes.resize(buffers * own.reserved + 1);
        own.staging.resize(buffers * own.reserved / unit);
        for (size_t index = 0; index < own.fragments.size(); index++) {
            require(own.fragments[index].plan.staging_index < buffers, rank, "is out of bounds");
            for (const tutti_phase_t phase : {TUTTI_PHASE_UP, TUTTI_PHASE_ACROSS, TUTTI_PHASE_DOWN})
                resolve(rank, index, phase);
        }
    }

    char *staging_of(uint32_t rank, size_t fragment)
    {
        Rank &own = ranks[rank];
        return own.staging_bytes.data() + own.fragments[fragment].plan.staging_index * own.reserved;
    }

    // On rails it lies beside the input, so no copy may touch it.
    ucc_memory_type_t staging_type(uint32_t rank) const
    {
        return cut.rails > 1 ? ranks[rank].call.src.mem_type : UCC_MEMORY_TYPE_HOST;
    }

    static bool lies_in(const char *at, size_t bytes, const char *base, size_t room)
    {
        const size_t offset = reinterpret_cast<uintptr_t>(at) - reinterpret_cast<uintptr_t>(base);
        return offset <= room && bytes <= room - offset;
    }

    Cells cells(uint32_t rank, size_t fragment, const char *at, size_t bytes,
                ucc_memory_type_t mem_type)
    {
        if (bytes == 0)
            return {};
        const Member &member = world.members[rank];
        Rank         &own    = ranks[rank];
        const bool    staged = lies_in(at, bytes, staging_of(rank, fragment), own.reserved);
        require(staged || lies_in(at, bytes, own.user_bytes.data(), member.bytes), rank,
                "is out of bounds");
        const size_t offset = at - (staged ? own.staging_bytes : own.user_bytes).data();
        require(offset % unit == 0 && bytes % unit == 0, rank, "splits an element");
        require(mem_type == (staged
                                 ? staging_type(rank)
                                 : (offset < member.dst_at ? own.call.src : own.call.dst).mem_type),
                rank, "mistakes a buffer's kind of memory");
        Cells result(bytes / unit);
        std::iota(result.begin(), result.end(),
                  &(staged ? own.staging : user[rank])[offset / unit]);
        for (Cell *cell : result) {
            cell->writable |= staged;
            require(staged || cell->fragment == fragment + 1, rank, "leaves its fragment");
        }
        return result;
    }

    Cells staged_cells(uint32_t rank, size_t fragment, size_t offset, size_t bytes)
    {
        return cells(rank, fragment, staging_of(rank, fragment) + offset, bytes,
                     UCC_MEMORY_TYPE_HOST);
    }

    Cells block(uint32_t rank, size_t fragment, const tutti_buffer_t &side, uint32_t index)
    {
        return cells(rank, fragment, tutti_block_at(&side, index), tutti_block_bytes(&side, index),
                     side.mem_type);
    }

    Copy resolve_cell(uint32_t rank, const tutti_copy_t &copy, Phase &phase)
    {
        const bool            fills = copy.kind == TUTTI_COPY_PACK_CELL;
        const tutti_buffer_t &side  = fills ? ranks[rank].call.src : ranks[rank].call.dst;
        const size_t length = std::min(tutti_block_bytes(&side, copy.peer), TUTTI_CELL_BYTES);
        const Cells  cell   = staged_cells(rank, 0, fills ? copy.to : copy.from, TUTTI_CELL_BYTES);
        const Cells  own    = length < TUTTI_CELL_BYTES ? block(rank, 0, side, copy.peer) : Cells{};
        const Cells  body(cell.begin() + 1, cell.begin() + 1 + static_cast<ptrdiff_t>(own.size()));
        use(rank, phase, cell, fills);
        return fills ? Copy{own, body, cell[0], nullptr, length}
                     : Copy{body, own, nullptr, cell[0], length};
    }

    std::vector<Copy> resolve_copies(uint32_t rank, size_t fragment, tutti_copies_t list,
                                     Phase &phase)
    {
        std::vector<Copy> copies;
        for (size_t i = list.first; i < list.first + list.count; i++) {
            const tutti_copy_t &copy   = ranks[rank].fragments[fragment].plan.copies[i];
            const auto          staged = [&](size_t offset) {
                return staged_cells(rank, fragment, offset, copy.bytes);
            };
            const auto callers = [&](const tutti_buffer_t &side, ptrdiff_t offset) {
                return cells(rank, fragment, side.base + offset, copy.bytes, side.mem_type);
            };
            if (copy.kind == TUTTI_COPY_PACK) {
                copies.push_back({callers(ranks[rank].call.src, copy.from), staged(copy.to)});
            } else if (copy.kind == TUTTI_COPY_UNPACK) {
                copies.push_back({staged(copy.from), callers(ranks[rank].call.dst, copy.to)});
            } else if (copy.kind == TUTTI_COPY_TRANSPOSE) {
                for (size_t piece = 0; piece < copy.pieces; piece++)
                    copies.push_back({staged(copy.from + piece * copy.from_stride),
                                      staged(copy.to + piece * copy.to_stride)});
            } else {
                copies.push_back(resolve_cell(rank, copy, phase));
            }
        }
        for (const Copy &copy : copies) {
            require(!overlap(copy.from, copy.to), rank, "copies a range onto itself");
            use(rank, phase, copy.from, false);
            use(rank, phase, copy.to, true);
        }
        return copies;
    }

    static bool overlap(const Cells &a, const Cells &b)
    {
        const std::less<> below;
        return !a.empty() && !b.empty() && !below(a.back(), b[0]) && !below(b.back(), a[0]);
    }

    static void use(uint32_t rank, Phase &phase, const Cells &range, bool writes)
    {
        phase.touched.insert(phase.touched.end(), range.begin(), range.end());
        if (!writes)
            return;
        phase.written.insert(phase.written.end(), range.begin(), range.end());
        for (const Cell *cell : range)
            require(cell->writable, rank, "writes outside its output");
    }

    void resolve(uint32_t rank, size_t fragment, tutti_phase_t which)
    {
        const tutti_hierarchy_plan_t &plan  = ranks[rank].fragments[fragment].plan;
        Phase                        &phase = ranks[rank].fragments[fragment].phases[which];
        phase.before = resolve_copies(rank, fragment, plan.phases[which].before, phase);
        phase.after  = resolve_copies(rank, fragment, plan.phases[which].after, phase);
        phase.parts.resize(tutti_hierarchy_plan_parts(&plan, which, &world.layout));
        for (uint32_t index = 0; index < phase.parts.size(); index++) {
            Part &part = phase.parts[index];
            tutti_hierarchy_plan_part(&plan, which, index, &world.layout, &ranks[rank].call,
                                      {staging_of(rank, fragment), staging_type(rank)}, &part.call);
            if (tampering.part)
                tampering.part(rank, which, part.call);
            resolve_part(rank, fragment, phase, part);
        }
    }

    void resolve_part(uint32_t rank, size_t fragment, Phase &phase, Part &resolved)
    {
        const tutti_call_t &part = resolved.call;
        for (uint32_t i = 0; i < part.src.blocks; i++)
            use(rank, phase, resolved.src.emplace_back(block(rank, fragment, part.src, i)), false);
        for (uint32_t i = 0; i < part.dst.blocks; i++)
            resolved.dst.push_back(block(rank, fragment, part.dst, i));
        validate(rank, resolved);
        // A root's block that is in its place already is not written.
        const bool only_sends = part.in_place && part.rank == part.root &&
                                (part.type & (UCC_COLL_TYPE_BCAST | SCATTERS));
        for (const Cells &range : resolved.dst)
            use(rank, phase, range, !only_sends);
    }

    // What tutti_tl.h promises a transport of one rank's call.
    static void validate(uint32_t rank, const Part &cells)
    {
        const tutti_call_t &part  = cells.call;
        const uint64_t      type  = part.type;
        const bool          root  = part.rank == part.root;
        const bool          gives = !(type & SIGNALS) && (root || !(type & SCATTERS));
        const bool gets = !(type & SIGNALS) && (root || !(type & (GATHERS | UCC_COLL_TYPE_REDUCE)));
        require(part.src.blocks == gives * (type & MANY_IN ? part.size : 1) &&
                    part.dst.blocks == gets * (type & MANY_OUT ? part.size : 1) &&
                    ((type & UNEVEN) || !(part.src.spans || part.dst.spans)) &&
                    !part.reduction.run == !(type & REDUCING) && part.root < part.size,
                rank, "makes a malformed part");
        const tutti_buffer_t &larger = type & MANY_OUT ? part.dst : part.src;
        size_t                bytes  = 0;
        for (uint32_t i = 0; i < larger.blocks && !(type & TUTTI_PRIVATE_TYPES); i++)
            bytes += tutti_block_bytes(&larger, i);
        require(!larger.blocks || part.bytes == bytes, rank, "misstates a part's size");
        for (size_t to = 0; to < cells.dst.size(); to++) {
            for (size_t other = 0; other < to; other++)
                require(!overlap(cells.dst[other], cells.dst[to]), rank,
                        "has outputs that overlap");
            for (size_t from = 0; from < cells.src.size(); from++) {
                const bool ours = from == (type & MANY_IN ? part.rank : 0) &&
                                  to == (type & MANY_OUT ? part.rank : 0);
                require(ours && part.in_place ? cells.src[from] == cells.dst[to]
                                              : !overlap(cells.src[from], cells.dst[to]),
                        rank, "has a part that is neither in place nor apart");
            }
        }
    }

    // ---- One rank's timings ----

    tutti_phase_t next_phase(const tutti_hierarchy_progress_t &progress, bool leaders) const
    {
        return progress.done[TUTTI_PHASE_DOWN] == progress.fragments
                   ? TUTTI_PHASES
                   : tampering.next_phase(&progress, leaders);
    }

    Phase &phase_of(uint32_t rank, const tutti_hierarchy_progress_t &progress, tutti_phase_t phase)
    {
        return ranks[rank].fragments[progress.done[phase]].phases[phase];
    }

    static bool writes_into(const Phase &writer, const Phase &other)
    {
        for (Cell *cell : writer.written)
            cell->users = 1;
        const bool meets = std::any_of(other.touched.begin(), other.touched.end(),
                                       [](const Cell *cell) { return cell->users; });
        for (Cell *cell : writer.written)
            cell->users = 0;
        return meets;
    }

    // Each subteam is within its next phase, and either may end first.
    void explore(uint32_t rank, const tutti_hierarchy_progress_t &now,
                 std::set<std::array<size_t, TUTTI_PHASES>> &seen)
    {
        if (!seen.insert({now.done[0], now.done[1], now.done[2]}).second)
            return;
        const tutti_phase_t next[] = {next_phase(now, false), next_phase(now, true)};
        for (const bool leaders : {false, true}) {
            const tutti_phase_t phase = next[leaders];
            require(phase == TUTTI_PHASES ||
                        ((phase == TUTTI_PHASE_ACROSS) == leaders && (now.leads || !leaders) &&
                         now.done[phase] < now.fragments),
                    rank, "starts a phase that it does not have");
            require(phase == TUTTI_PHASES ||
                        now.done[phase] < now.done[TUTTI_PHASE_DOWN] + TUTTI_STAGING_BUFFERS,
                    rank, "has too many fragments under way");
        }
        if (next[0] != TUTTI_PHASES && next[1] != TUTTI_PHASES) {
            const Phase &a = phase_of(rank, now, next[0]), &b = phase_of(rank, now, next[1]);
            require(now.done[next[0]] != now.done[next[1]], rank,
                    "runs two phases of one fragment at once");
            require(!writes_into(a, b) && !writes_into(b, a), rank, "has fragments that race");
        }
        for (const bool leaders : {false, true}) {
            if (next[leaders] == TUTTI_PHASES)
                continue;
            tutti_hierarchy_progress_t later = now;
            later.done[next[leaders]]++;
            require(next[!leaders] == TUTTI_PHASES || next[!leaders] == next_phase(later, !leaders),
                    rank, "starts parts in an order that depends on timing");
            explore(rank, later, seen);
        }
    }

    // ---- All ranks together ----

    static void run_copies(uint32_t rank, const std::vector<Copy> &copies)
    {
        for (const Copy &copy : copies) {
            if (copy.length_out)
                copy.length_out->value = {~uint64_t{copy.length}};
            require(!copy.length_in || copy.length_in->value.terms == ~uint64_t{copy.length}, rank,
                    "finds a cell of the wrong length");
            for (size_t i = 0; i < copy.to.size(); i++)
                copy.to[i]->value = copy.from[i]->value;
        }
    }

    // Runs the subteam's next phase, if all its ranks have come to it.
    bool advance(const std::vector<uint32_t> &team, bool leaders)
    {
        std::vector<tutti_phase_t> next;
        std::vector<const Phase *> phases;
        for (const uint32_t rank : team) {
            if (next.emplace_back(next_phase(ranks[rank].progress, leaders)) == TUTTI_PHASES)
                return false;
            phases.push_back(&phase_of(rank, ranks[rank].progress, next.back()));
        }
        for (uint32_t i = 0; i < team.size(); i++) {
            require(next[i] == next[0], team[i], "starts parts in another order than its subteam");
            require(phases[i]->parts.size() == phases[0]->parts.size(), team[i],
                    "disagrees with its subteam on a part");
            run_copies(team[i], phases[i]->before);
        }
        for (size_t index = 0; index < phases[0]->parts.size(); index++) {
            std::vector<const Part *> parts(team.size());
            for (uint32_t i = 0; i < team.size(); i++)
                parts[i] = &phases[i]->parts[index];
            run_part(team, parts, leaders);
        }
        for (uint32_t i = 0; i < team.size(); i++) {
            run_copies(team[i], phases[i]->after);
            ranks[team[i]].progress.done[next[i]]++;
        }
        return true;
    }

    void run_part(const std::vector<uint32_t> &team, const std::vector<const Part *> &parts,
                  bool leaders)
    {
        const tutti_call_t &first = parts[0]->call;
        for (uint32_t i = 0; i < team.size(); i++) {
            const tutti_call_t &ours = parts[i]->call;
            require(ours.type == first.type && ours.root == first.root &&
                        ours.bytes == first.bytes &&
                        ours.reduction.ranks == first.reduction.ranks &&
                        ours.weights == first.weights && ours.rank == i && ours.size == team.size(),
                    team[i], "disagrees with its subteam on a part");
        }
        if (first.type & SIGNALS)
            signal(team, first);
        else
            transfer(team, parts, leaders);
    }

    void signal(const std::vector<uint32_t> &team, const tutti_call_t &part)
    {
        for (uint32_t to = 0; to < team.size(); to++) {
            for (uint32_t from = 0; from < team.size(); from++) {
                const bool waits = part.type == UCC_COLL_TYPE_BARRIER ||
                                   (part.type == UCC_COLL_TYPE_FANIN ? to : from) == part.root;
                for (size_t word = 0; waits && word < heard[team[to]].size(); word++)
                    heard[team[to]][word] |= heard[team[from]][word];
            }
        }
    }

    // All of the part's outputs are worked out before any is written.
    void transfer(const std::vector<uint32_t> &team, const std::vector<const Part *> &parts,
                  bool leaders)
    {
        const tutti_call_t                   &part = parts[0]->call;
        std::vector<std::pair<Cell *, Value>> outputs;
        std::vector<const Cells *>            inputs;
        for (uint32_t to = 0; to < team.size(); to++) {
            for (uint32_t index = 0; index < parts[to]->dst.size(); index++) {
                const Cells &output = parts[to]->dst[index];
                inputs.clear();
                for (uint32_t from = 0; from < team.size(); from++) {
                    if (!(part.type & REDUCING) &&
                        from != (part.type & MANY_OUT ? index : part.root))
                        continue;
                    inputs.push_back(&parts[from]->src[part.type & MANY_IN ? to : 0]);
                    require(inputs.back()->size() == output.size(), team[to],
                            "gets a block of the wrong length");
                }
                for (size_t i = 0; i < output.size(); i++)
                    outputs.emplace_back(output[i], part.type & REDUCING
                                                        ? reduce(parts, inputs, i, leaders)
                                                        : (*inputs[0])[i]->value);
            }
        }
        for (const auto &[cell, value] : outputs)
            cell->value = value;
    }

    // As the grouping has it on one machine, or among ranks that each have their own.
    Value reduce(const std::vector<const Part *> &parts, const std::vector<const Cells *> &inputs,
                 size_t index, bool leaders) const
    {
        const tutti_call_t &part = parts[0]->call;
        std::vector<Value>  terms;
        for (uint32_t from = 0; from < part.size; from++) {
            uint64_t &term = terms.emplace_back((*inputs[from])[index]->value).expression;
            if (parts[from]->call.scale.run)
                term = marked(term, Mark::premultiplied);
            if (part.weights)
                term = marked(term, Mark::weighed, shrinkage(part.weights[from]));
        }
        Value sum = bracket(terms.data(), terms.size(), leaders ? 2 : 8, combine);
        if (part.size > 1 && part.reduction.op == UCC_OP_AVG)
            sum.expression = marked(sum.expression, Mark::divided, part.reduction.ranks);
        if (part.size > 1 && is_small_float())
            sum.expression = marked(sum.expression, Mark::rounded);
        sum.finals += leaders;
        return sum;
    }
};

} // namespace

tutti_call_t posted_call(const World &world, uint32_t rank)
{
    tutti_call_t call = world.members[rank].call;
    call.bytes        = world.problem(TUTTI_NET_BETWEEN_MACHINES).bytes;
    return call;
}

void check_hierarchy(const Case &shape, tutti_cut_t cut, const Tampering &tampering,
                     const std::optional<Earlier> &earlier)
{
    Case through_leaders = shape;
    if (shape.type == UCC_COLL_TYPE_ALLTOALLV) {
        through_leaders.most_bytes = TUTTI_CELL_BYTES - 1;
        cut.slice                  = std::max(cut.slice, TUTTI_CELL_BYTES);
    }
    Hierarchy hierarchy(through_leaders, cut, tampering, earlier);
    hierarchy.run();
    hierarchy.judge({shape.datatype == USERS_TYPE, true});
}

} // namespace plans
