/* The cache of mappings: our ranges that peers have, and theirs that we have. */
#ifndef TUTTI_TL_CUDA_RANGES_H
#define TUTTI_TL_CUDA_RANGES_H

#include "components/tl/cuda/team.h"

/* The slot that holds the range, which it may have to be given. */
uint16_t cuda_export_find(cuda_team_t *team, const tutti_mem_attr_t *range, uint64_t seq);
void     cuda_export_set_live(cuda_team_t *team, unsigned slot, bool live);
/* For all teams: tells the peers which ranges the caller has freed, and unmaps what they have. */
void cuda_ranges_sweep(cuda_context_t *context);
/* The same, if some time has passed since the last. */
void cuda_ranges_sweep_if_due(cuda_context_t *context, double now);
/* Unmaps what peers have freed, or everything. */
void cuda_imports_sweep(cuda_team_t *team, bool everything);

#endif
