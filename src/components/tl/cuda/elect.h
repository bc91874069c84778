/* The choice of the rank that works on a shared GPU. */
#ifndef TUTTI_TL_CUDA_ELECT_H
#define TUTTI_TL_CUDA_ELECT_H

#include "components/tl/cuda/team.h"

/* Fills team->election, alike on all ranks. */
void cuda_elect(cuda_team_t *team);
/* The worker has found whether it had the GPU. */
void cuda_election_learn(const cuda_team_t *team, bool right);
void cuda_election_note_work(const cuda_team_t *team, double now);
/* Whether the guesses have lately failed. Ranks may differ in this. */
bool cuda_election_in_doubt(const cuda_team_t *team, uint64_t seq, double now);

#endif
