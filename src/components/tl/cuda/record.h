/* Our record of a call, and the reasons for a slower path. */
#ifndef TUTTI_TL_CUDA_RECORD_H
#define TUTTI_TL_CUDA_RECORD_H

#include "components/tl/cuda/team.h"

typedef enum {
    CUDA_WHY_HOST_BUFFER,
    CUDA_WHY_NO_KERNEL,
    CUDA_WHY_OTHER_CONTEXT,
    CUDA_WHY_PEER_PASSED,
    CUDA_WHY_SOME_IN_PLACE,
    CUDA_WHY_SMALL_UNSHAREABLE,
    CUDA_WHY_NOT_MAPPED,
    CUDA_WHY_SCRATCH_SHORT,
    CUDA_WHY_IN_DOUBT,
    CUDA_WHY_UNSHAREABLE
} cuda_why_t;

/* Fills team->record, unless the call is not for the GPU. */
bool cuda_record_call(cuda_team_t *team, const tutti_call_t *call);
/* Logs each reason once for a team. */
void cuda_explain(cuda_team_t *team, cuda_why_t reason);
/* The same, and returns TUTTI_PASS. */
ucc_status_t cuda_pass(cuda_team_t *team, cuda_why_t reason);

#endif
