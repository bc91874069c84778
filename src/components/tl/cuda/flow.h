/* Every collective as a set of flows. A flow takes a block from one rank, or reduces one from each,
 * and gives it to one rank or to all. */
#ifndef TUTTI_TL_CUDA_FLOW_H
#define TUTTI_TL_CUDA_FLOW_H

#include "components/tl/cuda/team.h"

#define CUDA_ALLTOALLS (UCC_COLL_TYPE_ALLTOALL | UCC_COLL_TYPE_ALLTOALLV)
#define CUDA_SCATTERS  (UCC_COLL_TYPE_SCATTER | UCC_COLL_TYPE_SCATTERV)
#define CUDA_V_TYPES                                                              \
    (UCC_COLL_TYPE_ALLGATHERV | UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_GATHERV | \
     UCC_COLL_TYPE_SCATTERV | UCC_COLL_TYPE_REDUCE_SCATTERV)

typedef struct cuda_flow {
    uint32_t from, to; /* Ranks, or CUDA_EVERYONE. */
    uint32_t blocks[CUDA_SIDES];
    size_t   bytes;
} cuda_flow_t;

static inline bool cuda_includes(uint32_t who, uint32_t rank)
{
    return who == CUDA_EVERYONE || who == rank;
}

uint32_t cuda_flow_count(const tutti_call_t *call);

/* The rest read every rank's record. */

cuda_flow_t cuda_flow(const cuda_team_t *team, const tutti_call_t *call, uint32_t index);

/* Whether both ends of each flow give it the same length. */
bool cuda_flows_agree(const cuda_team_t *team, const tutti_call_t *call);

/* Fills and returns `factors`, by rank, for a premultiplied sum. NULL for any other call. */
const uint64_t *cuda_flow_factors(const cuda_team_t *team, const tutti_call_t *call,
                                  uint64_t *factors);

/* Where the flow's block of `rank` lies in our address space. */
uint64_t cuda_flow_address(const cuda_team_t *team, const tutti_call_t *call,
                           const cuda_flow_t *flow, uint32_t rank, cuda_role_t role);

#endif
