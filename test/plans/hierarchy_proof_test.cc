// Puts the hierarchy's plans before their checker, and shows that it finds seeded faults.
#include "checker.h"
#include "hierarchy_checker.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace plans
{
namespace
{

using Machines = std::vector<uint32_t>; // By rank.

constexpr tutti_fabric_t EIGHT_CARDS     = {TUTTI_FABRIC_RDMA, 400000, 0, 8};
constexpr uint64_t       BLOCKS_ON_RAILS = UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLGATHERV |
                                     UCC_COLL_TYPE_REDUCE_SCATTER | UCC_COLL_TYPE_REDUCE_SCATTERV;

tutti_hierarchy_estimate_t estimate(const World &world, tutti_fabric_t fabric = {})
{
    tutti_problem_t problem = world.problem(TUTTI_NET_BETWEEN_MACHINES);
    problem.sharing         = world.layout.spread.most;
    problem.fabric          = fabric;
    return tutti_hierarchy_estimate(&problem, world.layout.spread);
}

Case on(Machines machines, ucc_coll_type_t type, size_t count, uint32_t root = 0)
{
    Case shape       = {type, static_cast<uint32_t>(machines.size()), count, root};
    shape.machine_of = std::move(machines);
    return shape;
}

// Those that the cost model can send through the leaders.
std::vector<ucc_coll_type_t> collectives()
{
    std::vector<ucc_coll_type_t> types;
    for (unsigned bit = 0; bit < 16; bit++) {
        const auto type = static_cast<ucc_coll_type_t>(1U << bit);
        if (estimate(World(on({0, 0, 1, 1}, type, 1))).cut.slice)
            types.push_back(type);
    }
    return types;
}

bool has_root(ucc_coll_type_t type)
{
    return type & (UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_GATHER |
                   UCC_COLL_TYPE_SCATTER);
}

// The rails that a long call of this kind would take.
uint32_t rails_of(const Case &shape)
{
    const tutti_spread_t spread = World(shape).layout.spread;
    const bool           even   = spread.least == spread.most;
    return shape.type & (TUTTI_VECTOR_TYPES | (even ? BLOCKS_ON_RAILS : 0)) ? spread.least : 1;
}

// Slices of `slice` elements stand for the real ones, which are far longer.
void prove_on(uint32_t rails, const Case &shape, size_t slice,
              const std::optional<Earlier> &earlier = {})
{
    try {
        check_hierarchy(shape, {slice * shape.element_bytes(), rails}, {}, earlier);
    } catch (const Flaw &flaw) {
        FAIL() << flaw.what() << ": collective bit " << __builtin_ctz(shape.type) << ", machines "
               << testing::PrintToString(shape.machine_of) << ", count " << shape.count
               << ", slice " << slice << ", root " << shape.root << ", in place " << shape.in_place
               << ", seed " << shape.seed << ", datatype " << shape.datatype << ", op " << shape.op
               << ", premultiplied " << shape.premultiplied << ", rails " << rails;
    }
}

void prove(const Case &shape, size_t slice, const std::optional<Earlier> &earlier = {})
{
    prove_on(1, shape, slice, earlier);
    if (const uint32_t rails = rails_of(shape); rails > 1)
        prove_on(rails, shape, slice, earlier);
}

// Draws the reduction, the memory types and a v-collective's counts from `seed`.
Case drawn(Case shape, bool in_place, uint64_t seed)
{
    constexpr ucc_datatype_t DATATYPES[] = {UCC_DT_FLOAT32,       UCC_DT_FLOAT16, UCC_DT_BFLOAT16,
                                            TUTTI_DT_FLOAT8_E4M3, UCC_DT_INT32,   USERS_TYPE};
    shape.in_place                       = in_place;
    shape.seed                           = seed;
    shape.staging                        = mix(seed, 100) % 2;
    if (shape.type == UCC_COLL_TYPE_ALLTOALLV) // So that some blocks do not fit their cells.
        shape.count *= 40;
    if (!(shape.type & REDUCING))
        return shape;
    shape.datatype = DATATYPES[mix(seed, 101) % std::size(DATATYPES)];
    if (!estimate(World(shape)).cut.slice) // A user's reduction needs consecutive ranks.
        shape.datatype = UCC_DT_FLOAT16;
    const uint64_t kind = shape.datatype == USERS_TYPE ? 0 : mix(seed, 102) % 3;
    shape.op            = kind == 1 ? UCC_OP_AVG : UCC_OP_SUM;
    shape.premultiplied = kind == 2;
    return shape;
}

// Each way to share out `size` ranks among several machines, of which one has several.
void each_layout(uint32_t size, const std::function<void(const Machines &)> &visit,
                 Machines first = {0})
{
    const uint32_t machines = *std::max_element(first.begin(), first.end()) + 1;
    if (first.size() == size) {
        if (machines > 1 && machines < size)
            visit(first);
        return;
    }
    first.push_back(0);
    for (; first.back() <= machines && !testing::Test::HasFailure(); first.back()++)
        each_layout(size, visit, first);
}

// With slices of 2: nothing, one fragment, and four, of which the last is short.
void prove_every_layout(uint32_t size)
{
    const std::vector<ucc_coll_type_t> types = collectives();
    uint64_t                           seed  = 0;
    each_layout(size, [&](const Machines &machines) {
        for (const ucc_coll_type_t type : types) {
            for (uint32_t root = 0; root < (has_root(type) ? size : 1); root++) {
                for (const size_t count : {0, 2, 7}) {
                    prove(drawn(on(machines, type, count, root), false, seed++), 2);
                    prove(drawn(on(machines, type, count, root), true, seed++), 2);
                }
            }
        }
    });
}

// Even runs of ranks, uneven runs, round robin, or any scatter.
Machines machines_drawn(uint32_t size, uint64_t seed)
{
    const uint64_t some = 2 + mix(seed, 0) % (size / 2 - 1);
    Machines       machine_of, seen;
    for (uint32_t rank = 0, run = 0; rank < size; rank++) {
        run += rank == size - 1 || (rank > 1 && mix(seed, rank) % some == 0);
        const uint64_t scattered = rank < 2 ? rank : mix(seed, rank) % some;
        const uint64_t names[]   = {rank / some, run, rank % some, scattered};
        const auto     known     = std::find(seen.begin(), seen.end(), names[seed % 4]);
        machine_of.push_back(static_cast<uint32_t>(known - seen.begin()));
        if (known == seen.end())
            seen.push_back(static_cast<uint32_t>(names[seed % 4]));
    }
    return machine_of;
}

void prove_drawn(uint32_t size, unsigned draws)
{
    for (const ucc_coll_type_t type : collectives()) {
        for (unsigned draw = 0; draw < draws && !testing::Test::HasFailure(); draw++) {
            const uint64_t seed  = mix(size, type) / 8 * 4 + draw;
            const size_t   slice = 1 + mix(seed, 200) % 3;
            const auto     root = static_cast<uint32_t>(has_root(type) ? mix(seed, 201) % size : 0);
            const size_t   count = 1 + mix(seed, 202) % (mix(seed, 203) % 2 ? slice : 6 * slice);
            prove(
                drawn(on(machines_drawn(size, seed), type, count, root), mix(seed, 204) % 2, seed),
                slice);
        }
    }
}

TEST(HierarchyProof, EveryLayoutAndRootTo5Ranks)
{
    ASSERT_EQ(12U, collectives().size());
    for (uint32_t size = 3; size <= 5; size++)
        prove_every_layout(size);
}

TEST(HierarchyProof, HeavyDrawnLayoutsTo40Ranks)
{
    for (const uint32_t size : {6, 8, 9, 12, 18, 27, 40})
        prove_drawn(size, size <= 18 ? 16 : 4);
}

// Slices that give each rail several elements, and ones whose shares are rounded to the grain.
TEST(HierarchyProof, RailsShareOutLongSlices)
{
    uint64_t seed = 0;
    for (const Machines &machines :
         {Machines{0, 0, 0, 1, 1, 1, 2, 2, 2}, {0, 1, 2, 0, 1, 2}, {0, 1, 1, 0, 1, 0, 1, 1}}) {
        for (const ucc_coll_type_t type : collectives()) {
            const auto root  = static_cast<uint32_t>(has_root(type) ? seed % machines.size() : 0);
            const auto rails = rails_of(on(machines, type, 1));
            for (const size_t slice : {6, 7, 3100}) {
                if (rails > 1 && (slice < 100 || (type & TUTTI_VECTOR_TYPES)))
                    prove_on(rails, drawn(on(machines, type, 2 * slice + 4, root), seed & 1, seed),
                             slice);
                seed++;
            }
        }
    }
}

TEST(HierarchyProof, DISABLED_LongRun)
{
    prove_every_layout(6);
    prove_every_layout(7);
    for (uint32_t size = 8; size <= 40; size++)
        prove_drawn(size, 16);
    for (const uint32_t size : {64, 100, 130})
        prove_drawn(size, 4);
}

TEST(HierarchyProof, AnAlltoallvsFlatPlanMovesExactlyTheBlocksThatFitNoCell)
{
    const tutti_algorithm_t *pairwise = tutti_algorithm_at(UCC_COLL_TYPE_ALLTOALLV, 0);
    for (uint64_t seed = 0; seed < 60; seed++) {
        Case shape        = drawn(on({0, 0, 1, 1, 1}, UCC_COLL_TYPE_ALLTOALLV, 7), seed % 2, seed);
        shape.least_bytes = TUTTI_CELL_BYTES;
        EXPECT_NO_THROW(check(shape, *pairwise, 1 + seed % 4, 50 + seed * 5, {})) << seed;
    }
}

TEST(HierarchyProof, ACachedPlanServesNoCallThatNeedsAnother)
{
    const std::vector<ucc_coll_type_t> types = collectives();
    for (const Machines &machines : {Machines{0, 0, 1, 1}, Machines{0, 1, 0, 1, 1}}) {
        for (const ucc_coll_type_t type : types) {
            const Case   shape = drawn(on(machines, type, 4, has_root(type) ? 3 : 0), false, 5);
            const size_t slice = 4 * shape.element_bytes();
            std::vector<Earlier> others(8, {shape, {slice, rails_of(shape)}});
            others[1].cut.slice /= 2;
            others[2].shape.count--;
            others[3].shape.root     = 0;
            others[4].shape.in_place = true;
            others[5].shape          = drawn(on(machines, type, 4, shape.root), false, 6);
            others[6].fragment       = 1;
            others[7].cut.rails      = 1;
            for (const ucc_coll_type_t other : types)
                others.push_back({on(machines, other, 4, shape.root), {slice, 1}});
            for (const Earlier &other : others)
                prove(shape, 4, other);
        }
    }
    // Here the earlier call is the same but for which ranks have the longer blocks.
    const Case shape = on({0, 0, 1}, UCC_COLL_TYPE_ALLGATHERV, 1);
    for (uint64_t seed = 0; seed < 20; seed++)
        prove(drawn(shape, false, seed), 4, Earlier{drawn(shape, false, seed + 1), {4, 1}});
}

// The proofs above take short slices. These are the cost model's own, for calls of up to 1 GiB.
TEST(HierarchyProof, RealFragmentsFitTheirStagingBuffers)
{
    for (const ucc_coll_type_t type : collectives()) {
        for (uint64_t seed = 0; seed < 24; seed++) {
            const uint32_t size  = seed < 16 ? 4 + mix(seed, 1) % 20 : 100 + mix(seed, 1) % 200;
            const size_t   count = (size_t{1} << (10 + mix(seed, 2) % 19)) / size + 1;
            const auto     root  = static_cast<uint32_t>(has_root(type) ? mix(seed, 3) % size : 0);
            const World    world(
                   drawn(on(machines_drawn(size, seed), type, count, root), seed & 4, seed));
            const tutti_cut_t cut = estimate(world, seed & 8 ? EIGHT_CARDS : tutti_fabric_t{}).cut;
            for (uint32_t rank = 0; cut.slice && rank < size; rank++) {
                const tutti_call_t     call = posted_call(world, rank);
                tutti_hierarchy_plan_t plan = {};
                EXPECT_EQ(UCC_OK, tutti_hierarchy_plan_build(&plan, &world.layout, &call, cut, 0));
                tutti_hierarchy_plan_free(&plan);
                ASSERT_LE(plan.staging_bytes,
                          cut.rails > 1 ? TUTTI_RAIL_STAGING_BYTES : TUTTI_STAGING_BYTES)
                    << type << ", seed " << seed;
            }
        }
    }
}

// ---- Seeded faults, in four fragments unless they say otherwise ----

const Machines EVEN = {0, 0, 1, 1}, INTERLEAVED = {0, 1, 0, 1, 0};
const Case     SUM = on(EVEN, UCC_COLL_TYPE_ALLREDUCE, 8),
           GATHER  = on(INTERLEAVED, UCC_COLL_TYPE_ALLGATHER, 8);

void expect_flaw(const Case &shape, const Tampering &tampering, const std::string &words,
                 uint32_t rails = 1)
{
    const tutti_cut_t cut = {2 * shape.element_bytes(), rails};
    EXPECT_NO_THROW(check_hierarchy(shape, cut));
    try {
        check_hierarchy(shape, cut, tampering);
        ADD_FAILURE() << "accepted a plan that should be found to be one that " << words;
    } catch (const Flaw &flaw) {
        EXPECT_NE(std::string(flaw.what()).find(words), std::string::npos) << flaw.what();
    }
}

template <typename Change> Tampering in_plan(Change change)
{
    return {[=](uint32_t, tutti_hierarchy_plan_t &plan) { change(plan); }};
}

template <typename Change> Tampering in_part(tutti_phase_t phase, Change change)
{
    return {{}, [=](uint32_t, tutti_phase_t which, tutti_call_t &part) {
                if (which == phase)
                    change(part);
            }};
}

Tampering without(tutti_phase_t phase)
{
    return in_plan([=](auto &plan) { plan.phases[phase].type = {}; });
}

TEST(HierarchyChecker, RejectsWrongData)
{
    expect_flaw(SUM, without(TUTTI_PHASE_ACROSS), "wrong output");
    expect_flaw(SUM, without(TUTTI_PHASE_DOWN), "wrong output");
    expect_flaw(on(EVEN, UCC_COLL_TYPE_BARRIER, 0), without(TUTTI_PHASE_UP), "leaves too early");
    expect_flaw(GATHER,
                in_plan([](auto &plan) { std::swap(plan.copies[1].to, plan.copies[2].to); }),
                "wrong output");
    expect_flaw(on(EVEN, UCC_COLL_TYPE_ALLTOALL, 8),
                in_plan([](auto &plan) { plan.phases[TUTTI_PHASE_DOWN].before.count /= 2; }),
                "wrong output");
    expect_flaw(on(EVEN, UCC_COLL_TYPE_ALLTOALLV, 100),
                in_plan([](auto &plan) { std::swap(plan.copies[0].peer, plan.copies[1].peer); }),
                "cell of the wrong length");
}

TEST(HierarchyChecker, RejectsOtherGroupings)
{
    Case average = SUM, scaled = SUM;
    average.datatype     = UCC_DT_FLOAT16;
    average.op           = UCC_OP_AVG;
    scaled.premultiplied = true;
    expect_flaw(average, in_part(TUTTI_PHASE_UP, [](auto &part) { part.reduction.ranks = 1; }),
                "the team's grouping");
    expect_flaw(average, in_part(TUTTI_PHASE_ACROSS, [](auto &part) { part.weights = nullptr; }),
                "the team's grouping");
    expect_flaw(average,
                in_part(TUTTI_PHASE_ACROSS, [](auto &part) { part.reduction.ranks = part.size; }),
                "the team's grouping");
    expect_flaw(scaled, in_part(TUTTI_PHASE_UP, [](auto &part) { part.scale.run = nullptr; }),
                "the team's grouping");
}

TEST(HierarchyChecker, RejectsWrongUseOfMemory)
{
    expect_flaw(GATHER, in_plan([](auto &plan) { plan.staging_index = 0; }), "fragments that race");
    expect_flaw(GATHER, in_plan([](auto &plan) { plan.staging_bytes--; }), "out of bounds");
    expect_flaw(SUM, in_plan([](auto &plan) { plan.phases[TUTTI_PHASE_UP].src.at.offset = 0; }),
                "leaves its fragment");
    expect_flaw(
        GATHER,
        in_part(TUTTI_PHASE_DOWN, [](auto &part) { part.dst.mem_type = UCC_MEMORY_TYPE_CUDA; }),
        "kind of memory");
    Case scatter     = on(EVEN, UCC_COLL_TYPE_SCATTER, 2, 1);
    scatter.in_place = true;
    expect_flaw(scatter, in_plan([](auto &plan) {
                    plan.phases[TUTTI_PHASE_DOWN].dst.at = {TUTTI_SPACE_DST, 0};
                }),
                "outside its output");
}

TEST(HierarchyChecker, RejectsPartsThatNoTransportCouldRun)
{
    expect_flaw(SUM, in_part(TUTTI_PHASE_ACROSS, [](auto &part) { part.in_place = false; }),
                "neither in place nor apart");
    expect_flaw(SUM, in_part(TUTTI_PHASE_UP, [](auto &part) { part.dst.blocks = 0; }), "malformed");
    expect_flaw(SUM, in_part(TUTTI_PHASE_UP, [](auto &part) { part.bytes *= 2; }), "misstates");
    expect_flaw(SUM, in_part(TUTTI_PHASE_DOWN, [](auto &part) { part.root = part.rank; }),
                "disagrees");
    expect_flaw(GATHER,
                in_part(TUTTI_PHASE_UP, [](auto &part) { part.src.block_bytes -= part.rank; }),
                "wrong length");
}

TEST(HierarchyChecker, RejectsFaultsOnRails)
{
    const Case blocks       = on(EVEN, UCC_COLL_TYPE_REDUCE_SCATTER, 8);
    const auto second_idles = [](uint32_t rank, tutti_hierarchy_plan_t &plan) {
        if (rank % 2)
            plan.phases[TUTTI_PHASE_ACROSS].type = {};
    };
    expect_flaw(SUM, {second_idles}, "wrong output", 2);
    expect_flaw(blocks, in_plan([](auto &plan) { plan.staging_index = 0; }), "race", 2);
    expect_flaw(blocks, in_plan([](auto &plan) {
                    std::swap(plan.machine_spans[0], plan.machine_spans[2]);
                }),
                "wrong output", 2);
}

using Progress = tutti_hierarchy_progress_t;

// The real order on the leaders' subteam, and `on_machine`'s on the others.
template <tutti_phase_t (*on_machine)(const Progress &, tutti_phase_t real)> Tampering in_order()
{
    return {{}, {}, [](const Progress *progress, bool leaders) {
                const tutti_phase_t real = tutti_hierarchy_next_phase(progress, leaders);
                return leaders ? real : on_machine(*progress, real);
            }};
}

tutti_phase_t down_once_it_can(const Progress &now, tutti_phase_t real)
{
    return now.done[TUTTI_PHASE_DOWN] < now.done[TUTTI_PHASE_ACROSS] ? TUTTI_PHASE_DOWN : real;
}

tutti_phase_t only_leaders_go_ahead(const Progress &now, tutti_phase_t real)
{
    return !now.leads && now.done[TUTTI_PHASE_DOWN] < now.done[TUTTI_PHASE_UP] ? TUTTI_PHASE_DOWN
                                                                               : real;
}

tutti_phase_t down_without_waiting(const Progress &, tutti_phase_t real)
{
    return real == TUTTI_PHASES ? TUTTI_PHASE_DOWN : real;
}

tutti_phase_t all_up_first(const Progress &now, tutti_phase_t real)
{
    return now.done[TUTTI_PHASE_UP] < now.fragments ? TUTTI_PHASE_UP : real;
}

tutti_phase_t down_after_all_have_crossed(const Progress &now, tutti_phase_t real)
{
    const bool waits = now.leads && now.done[TUTTI_PHASE_ACROSS] < now.fragments;
    return real == TUTTI_PHASE_DOWN && waits ? TUTTI_PHASES : real;
}

TEST(HierarchyChecker, RejectsOrdersThatRaceOrHang)
{
    expect_flaw(SUM, in_order<down_once_it_can>(), "depends on timing");
    expect_flaw(SUM, in_order<only_leaders_go_ahead>(), "another order than its subteam");
    expect_flaw(SUM, in_order<down_without_waiting>(), "two phases of one fragment");
    expect_flaw(SUM, in_order<all_up_first>(), "too many fragments");
    expect_flaw(SUM, in_order<down_after_all_have_crossed>(), "deadlocks");
}

} // namespace
} // namespace plans
