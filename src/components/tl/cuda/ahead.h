/* Calls that are queued on the GPU ahead of their turn. */
#ifndef TUTTI_TL_CUDA_AHEAD_H
#define TUTTI_TL_CUDA_AHEAD_H

#include "components/tl/cuda/team.h"

size_t cuda_ahead_shared_bytes(uint32_t size);
void   cuda_ahead_place(cuda_team_t *team, char *shared);
/* Whether we have a team queue that works. */
bool cuda_ahead_open(cuda_team_t *team);
/* Whether it will touch the team's memory no more. */
bool cuda_ahead_quiet(const cuda_team_t *team);
void cuda_ahead_close(cuda_team_t *team);

/* Whether it is time to queue a call whose stream is still busy. */
bool cuda_ahead_is_due(cuda_team_t *team, const tutti_call_t *call);
/* For an early rank, before its record is shown. */
ucc_status_t cuda_ahead_follow(cuda_team_t *team, const tutti_mark_t *after);
void         cuda_ahead_begin(cuda_team_t *team);
/* Polled until the call is all queued. The test then takes any call up to `ahead.seq`. */
ucc_status_t cuda_ahead_enqueue(cuda_team_t *team, const tutti_call_t *call);
ucc_status_t cuda_ahead_test(cuda_team_t *team, const tutti_call_t *call);
/* As cuda_direct_withdraw, for a call that the team queues have claimed. */
bool cuda_ahead_abandon(cuda_team_t *team, uint64_t seq);

#endif
