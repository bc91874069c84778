/* The cost model for many machines: whether a call goes through their leaders, and in what slices.
 */
#ifndef TUTTI_ALGORITHMS_HIERARCHY_COST_H
#define TUTTI_ALGORITHMS_HIERARCHY_COST_H

#include "algorithms/cost.h"
#include "algorithms/layout.h"

/* Fragments under way at once: one goes across while another goes down or up. Each has its own
 * staging buffer. */
#define TUTTI_STAGING_BUFFERS 2
/* The most that a fragment stages. */
#define TUTTI_STAGING_BYTES (TUTTI_LANE_BYTES / TUTTI_STAGING_BUFFERS)
/* An alltoallv's blocks go through the leaders if they are shorter than this, else directly. */
#define TUTTI_CELL_BYTES ((size_t)129)

typedef struct tutti_hierarchy_estimate {
    size_t           slice; /* 0 where the call cannot go through leaders. */
    uint64_t         picoseconds;
    tutti_estimate_t across; /* What the leaders run for each fragment. */
    bool             wins;   /* It is faster than any flat algorithm. */
} tutti_hierarchy_estimate_t;

/* `flat` is the call as a whole, whose `sharing` is the spread's `most`. */
tutti_hierarchy_estimate_t tutti_hierarchy_estimate(const tutti_problem_t *flat,
                                                    tutti_spread_t         spread);

#endif
