/* The steps of a call on the context's queue. */
#ifndef TUTTI_TL_CUDA_STEP_H
#define TUTTI_TL_CUDA_STEP_H

#include "components/tl/cuda/team.h"

/* Whether every rank has ended the call. */
bool cuda_all_ended(const cuda_team_t *team, uint64_t seq);

/* Starts the jobs that were added, as step `step` of the call. */
ucc_status_t cuda_step_launch(cuda_team_t *team, uint32_t step);
bool         cuda_step_ended(const cuda_team_t *team, uint32_t rank, uint32_t step);
/* UCC_OK once our own launches have ended, UCC_INPROGRESS until then, or their error. */
ucc_status_t cuda_step_watch(cuda_team_t *team);

#endif
