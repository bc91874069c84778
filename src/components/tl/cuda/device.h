/* What a context and its teams hold on the GPU. */
#ifndef TUTTI_TL_CUDA_DEVICE_H
#define TUTTI_TL_CUDA_DEVICE_H

#include "components/tl/cuda/team.h"

/* Makes sure that the team can work in the CUDA context of `attr`, unless we already work in
 * another. `attr` may be NULL. */
bool cuda_team_bind(cuda_team_t *team, const tutti_mem_attr_t *attr);
void cuda_team_unbind(cuda_team_t *team);

/* Closes the queue if the caller has destroyed its CUDA context. */
void cuda_context_check(cuda_context_t *context);
/* Closes it in any case. It must be open. */
void cuda_context_close_queue(cuda_context_t *context);

/* Takes the context's scratch memory for this call, unless another team has it. */
bool cuda_scratch_take(cuda_team_t *team);
void cuda_scratch_return(const cuda_team_t *team);

#endif
