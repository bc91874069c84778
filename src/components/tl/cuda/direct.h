/* The path straight between the callers' buffers. */
#ifndef TUTTI_TL_CUDA_DIRECT_H
#define TUTTI_TL_CUDA_DIRECT_H

#include "components/tl/cuda/team.h"

/* Claims an unclaimed call for a rank, CUDA_EVERYONE or one of these. Returns who has it. */
enum { CUDA_CLAIM_AHEAD = 253, CUDA_CLAIM_WITHDRAWN };
uint32_t cuda_claim(const cuda_team_t *team, uint32_t who);
/* Adds the jobs of our GPU. Returns the bytes that they read and write. */
size_t cuda_direct_add_share(const cuda_team_t *team, const tutti_call_t *call,
                             tutti_queue_t *queue);

void         cuda_direct_begin(cuda_team_t *team);
ucc_status_t cuda_direct_test(cuda_team_t *team, const tutti_call_t *call, bool *moved);
/* Gives up the call that `worker` has claimed. Returns whether no peer touches our buffers for it
 * any more, or ever will. */
bool cuda_direct_withdraw(cuda_team_t *team, uint32_t worker);

#endif
