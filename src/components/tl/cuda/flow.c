/* Lists a collective's flows, and finds their blocks. */
#include "components/tl/cuda/flow.h"

uint32_t cuda_flow_count(const tutti_call_t *call)
{
    if (call->type & (UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_BCAST))
        return 1;
    return call->type & CUDA_ALLTOALLS ? call->size * call->size : call->size;
}

static cuda_flow_t flow_ends(const tutti_call_t *call, uint32_t i)
{
    switch (call->type) {
    case UCC_COLL_TYPE_ALLREDUCE:
        return (cuda_flow_t){.from = CUDA_EVERYONE, .to = CUDA_EVERYONE};
    case UCC_COLL_TYPE_REDUCE:
        return (cuda_flow_t){.from = CUDA_EVERYONE, .to = call->root};
    case UCC_COLL_TYPE_BCAST:
        return (cuda_flow_t){.from = call->root, .to = CUDA_EVERYONE};
    case UCC_COLL_TYPE_ALLGATHER:
    case UCC_COLL_TYPE_ALLGATHERV:
        return (cuda_flow_t){.from = i, .to = CUDA_EVERYONE, .blocks = {0, i}};
    case UCC_COLL_TYPE_GATHER:
    case UCC_COLL_TYPE_GATHERV:
        return (cuda_flow_t){.from = i, .to = call->root, .blocks = {0, i}};
    case UCC_COLL_TYPE_SCATTER:
    case UCC_COLL_TYPE_SCATTERV:
        return (cuda_flow_t){.from = call->root, .to = i, .blocks = {i, 0}};
    case UCC_COLL_TYPE_REDUCE_SCATTER:
    case UCC_COLL_TYPE_REDUCE_SCATTERV:
        return (cuda_flow_t){.from = CUDA_EVERYONE, .to = i, .blocks = {i, 0}};
    default: {
        const uint32_t from = i / call->size, to = i % call->size;
        return (cuda_flow_t){.from = from, .to = to, .blocks = {to, from}};
    }
    }
}

static tutti_span_t flow_span(const cuda_team_t *team, const cuda_flow_t *flow, uint32_t rank,
                              cuda_role_t role)
{
    const cuda_side_t *side  = &cuda_rank_block(team, rank)->record.sides[role];
    const uint32_t     block = flow->blocks[role];
    return side->has_spans
               ? cuda_spans(team, rank, role)[block]
               : (tutti_span_t){(ptrdiff_t)(block * side->block_bytes), side->block_bytes};
}

cuda_flow_t cuda_flow(const cuda_team_t *team, const tutti_call_t *call, uint32_t index)
{
    cuda_flow_t flow = flow_ends(call, index);
    flow.bytes = flow_span(team, &flow, flow.from == CUDA_EVERYONE ? 0 : flow.from, CUDA_SRC).bytes;
    return flow;
}

static bool flow_end_agrees(const cuda_team_t *team, const cuda_flow_t *flow, uint32_t who,
                            cuda_role_t role)
{
    if (who != CUDA_EVERYONE)
        return flow_span(team, flow, who, role).bytes == flow->bytes;
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (flow_span(team, flow, rank, role).bytes != flow->bytes)
            return false;
    return true;
}

bool cuda_flows_agree(const cuda_team_t *team, const tutti_call_t *call)
{
    for (uint32_t i = 0, count = cuda_flow_count(call); i < count; i++) {
        const cuda_flow_t flow = cuda_flow(team, call, i);
        if (!flow_end_agrees(team, &flow, flow.from, CUDA_SRC) ||
            !flow_end_agrees(team, &flow, flow.to, CUDA_DST))
            return false;
    }
    return true;
}

uint64_t cuda_flow_address(const cuda_team_t *team, const tutti_call_t *call,
                           const cuda_flow_t *flow, uint32_t rank, cuda_role_t role)
{
    if (rank == team->rank)
        return (uintptr_t)tutti_block_at(role == CUDA_SRC ? &call->src : &call->dst,
                                         flow->blocks[role]);
    const cuda_side_t *side = &cuda_rank_block(team, rank)->record.sides[role];
    return team->imports[rank].slots[side->slot].address + side->offset +
           (uint64_t)flow_span(team, flow, rank, role).offset;
}

const uint64_t *cuda_flow_factors(const cuda_team_t *team, const tutti_call_t *call,
                                  uint64_t *factors)
{
    if (!call->scale.run)
        return NULL;
    for (uint32_t rank = 0; rank < team->size; rank++)
        factors[rank] = cuda_rank_block(team, rank)->record.factor;
    return factors;
}
