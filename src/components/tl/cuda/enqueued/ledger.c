/* Lets each rank choose for itself whether it enqueues a collective or posts it.
 *
 * A rank that enqueues a call enters its number in the team's ledger, and goes on. One that posts
 * it waits until that entry is there, or until all ranks have made the call without it. In the
 * first case it joins in with a kernel of its own, and in the second the host runs the call. */
#include "components/tl/cuda/enqueued/group.h"

#include <sys/param.h>

ucc_status_t cuda_ledger_admits(cuda_group_t *group, uint64_t seq)
{
    uint64_t ended = UINT64_MAX - CUDA_LEDGER_CALLS;
    if (seq <= group->free_until)
        return UCC_OK;
    for (uint32_t rank = 0; rank < group->size; rank++) {
        if (seq < cuda_load(&group->members[rank].joins_from))
            return tutti_unusable("rank %u has posted it",
                                  tutti_job_rank(group->params->team, rank));
        ended = MIN(ended, cuda_load(&group->params->pulses[rank].ended));
    }
    group->free_until = ended + CUDA_LEDGER_CALLS; /* Nobody looks for the entries up to `ended`. */
    return seq <= group->free_until ? UCC_OK : UCC_INPROGRESS;
}

void cuda_ledger_enter(const cuda_group_t *group, uint64_t seq)
{
    cuda_store(&group->ledger[seq % CUDA_LEDGER_CALLS], seq);
}

void cuda_stream_note(void *team, uint64_t seq)
{
    cuda_group_t *group = ((cuda_team_t *)team)->group;
    if (!group)
        return;
    group->waiting_since = 0;
    cuda_store(&group->own->made, seq);
    if (!group->own->joins_from)
        cuda_group_map_peers(group);
}

/* A rank writes the ledger before its `made`. We read `made` first, so an entry cannot be
 * missed. */
ucc_status_t cuda_stream_verdict(void *team, uint64_t seq)
{
    const cuda_group_t *group    = ((cuda_team_t *)team)->group;
    bool                all_made = true;
    if (!group || !group->own->joins_from || seq < group->own->joins_from)
        return TUTTI_PASS;
    for (uint32_t rank = 0; rank < group->size && all_made; rank++)
        all_made = cuda_load(&group->members[rank].made) >= seq;
    if (cuda_load(&group->ledger[seq % CUDA_LEDGER_CALLS]) == seq)
        return UCC_OK;
    return all_made ? TUTTI_PASS : UCC_INPROGRESS;
}
