/* The path through scratch memory. */
#ifndef TUTTI_TL_CUDA_STAGED_H
#define TUTTI_TL_CUDA_STAGED_H

#include "components/tl/cuda/team.h"

/* False where the scratch memory is too small for this team and call. */
bool         cuda_staged_begin(cuda_team_t *team, const tutti_call_t *call);
ucc_status_t cuda_staged_test(cuda_team_t *team, const tutti_call_t *call, bool *moved);

#endif
