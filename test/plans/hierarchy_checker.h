// Runs all ranks' hierarchical plans on symbols. A part does what its collective promises, which
// checker.h proves of the flat plans.
#ifndef TUTTI_TEST_PLANS_HIERARCHY_CHECKER_H
#define TUTTI_TEST_PLANS_HIERARCHY_CHECKER_H

#include "world.h"

extern "C" {
#include "algorithms/hierarchy_plan.h"
}

#include <optional>

namespace plans
{

// Ways to seed a fault.
struct Tampering {
    std::function<void(uint32_t rank, tutti_hierarchy_plan_t &)>      plan{};
    std::function<void(uint32_t rank, tutti_phase_t, tutti_call_t &)> part{};
    decltype(&tutti_hierarchy_next_phase) next_phase = tutti_hierarchy_next_phase;
};

// An earlier call on the same team, of which one plan is still in the cache.
struct Earlier {
    Case        shape;
    tutti_cut_t cut;
    size_t      fragment = 0;
};

// Throws a Flaw unless
//  - each output holds each of its inputs exactly once, and nothing else has been written;
//  - a reduction is bracketed, rounded, weighed and divided as docs/algorithms.md says;
//  - nobody leaves a barrier before all have entered it;
//  - each part is a valid call, on whose arguments its subteam agrees;
//  - under any timing, a subteam's ranks start the same parts in the same order, and two phases
//  that
//    run at once on a rank share no memory that either writes;
//  - a fragment keeps to its own slices, and to the staging memory that has been reserved;
//  - every rank comes to its end, though no part ends before all its ranks have started it.
// Of an alltoallv, that covers the blocks that fit a cell.
void check_hierarchy(const Case &shape, tutti_cut_t cut, const Tampering &tampering = {},
                     const std::optional<Earlier> &earlier = {});

// The call that a rank of the world would post.
tutti_call_t posted_call(const World &world, uint32_t rank);

} // namespace plans

#endif
