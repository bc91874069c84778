/* The exchange of memory handles. */
#ifndef TUTTI_TL_CUDA_EXCHANGE_H
#define TUTTI_TL_CUDA_EXCHANGE_H

#include "components/tl/cuda/team.h"

/* `slots` may hold CUDA_NO_SLOT. The test answers TUTTI_PASS if any rank has failed to map. */

void         cuda_exchange_begin(cuda_team_t *team, const uint16_t slots[CUDA_SIDES], bool failed);
ucc_status_t cuda_exchange_test(cuda_team_t *team, bool *moved);
void         cuda_exchange_cancel(cuda_team_t *team);

#endif
