/* Who writes and who reads in each collective. */
#ifndef TUTTI_TL_SHM_ROLES_H
#define TUTTI_TL_SHM_ROLES_H

#include <ucc/api/tutti_tl.h>

enum {
    SHM_FROM_ROOT =
        UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_FANOUT | UCC_COLL_TYPE_SCATTER | UCC_COLL_TYPE_SCATTERV,
    SHM_TO_ROOT =
        UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_GATHERV,
    /* A sender has a block for each rank. */
    SHM_PERSONAL = UCC_COLL_TYPE_ALLTOALL | UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_SCATTER |
                   UCC_COLL_TYPE_SCATTERV | UCC_COLL_TYPE_REDUCE_SCATTER |
                   UCC_COLL_TYPE_REDUCE_SCATTERV,
    /* Only a pair's two ranks know its count. */
    SHM_PRIVATE = UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_GATHERV | UCC_COLL_TYPE_SCATTERV,
    /* These need no more than one value from all ranks, so a tree can serve them. */
    SHM_COMBINING =
        UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_BARRIER | UCC_COLL_TYPE_FANIN
};

static inline bool shm_sends(const tutti_call_t *call)
{
    return call->rank == call->root ? !(call->type & SHM_TO_ROOT) : !(call->type & SHM_FROM_ROOT);
}

static inline bool shm_receives(const tutti_call_t *call)
{
    return call->rank == call->root ? !(call->type & SHM_FROM_ROOT) : !(call->type & SHM_TO_ROOT);
}

/* Whether each rank reduces one block of the call, and not all of it. That pays for its second
 * handshake above 16 KiB (12% at 1 MiB on two ranks), until a pair is bound by memory. */
static inline bool shm_two_phases(const tutti_call_t *call)
{
    if (!(call->type & SHM_COMBINING))
        return false;
    if (call->size == 2)
        return call->type == UCC_COLL_TYPE_ALLREDUCE && call->bytes > 16 << 10 &&
               call->bytes < 8 << 20;
    return call->bytes * (call->size - 1) > 48 << 10;
}

/* The block of `buffer` that belongs with a rank: its own, or the only one. */
static inline uint32_t shm_part(const tutti_buffer_t *buffer, uint32_t rank)
{
    return buffer->blocks > 1 ? rank : 0;
}

/* The bytes that go from this rank's input to its own output. */
static inline size_t shm_own_bytes(const tutti_call_t *call)
{
    if (call->in_place || call->reduction.run || !call->src.blocks || !call->dst.blocks)
        return 0;
    return tutti_block_bytes(&call->src, shm_part(&call->src, call->rank));
}

#endif
