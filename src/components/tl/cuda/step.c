/* Launches the steps of a call on our queue, and tells when those of any rank have ended. */
#include "components/tl/cuda/step.h"

#define STEP_CHECK_POLLS (1U << 14) /* About a millisecond. */

ucc_status_t cuda_step_launch(cuda_team_t *team, uint32_t step)
{
    const ucc_status_t status =
        team->context->gpu->queue_flush(team->context->queue, &team->ticket);
    if (status != UCC_OK)
        return status;
    cuda_store(&team->own->ticket, team->ticket);
    cuda_store(&team->own->step, cuda_stamp(team, step));
    return UCC_OK;
}

bool cuda_step_ended(const cuda_team_t *team, uint32_t rank, uint32_t step)
{
    const cuda_rank_block_t *block = cuda_rank_block(team, rank);
    return cuda_load(&block->step) >= cuda_stamp(team, step) &&
           cuda_load(team->done[rank]) >= cuda_load(&block->ticket);
}

ucc_status_t cuda_step_watch(cuda_team_t *team)
{
    const cuda_context_t *context = team->context;
    if (cuda_load(context->done) >= team->ticket)
        return UCC_OK;
    const ucc_status_t status =
        ++team->polls % STEP_CHECK_POLLS ? UCC_OK : context->gpu->queue_check(context->queue);
    if (status == UCC_OK)
        return UCC_INPROGRESS;
    team->ticket = 0;
    return status;
}

bool cuda_all_ended(const cuda_team_t *team, uint64_t seq)
{
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (rank != team->rank && cuda_load(&team->params->pulses[rank].ended) < seq)
            return false;
    return true;
}
