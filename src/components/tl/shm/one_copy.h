/* Reads a peer's ordinary buffer with one copy, which the kernel makes. */
#ifndef TUTTI_TL_SHM_ONE_COPY_H
#define TUTTI_TL_SHM_ONE_COPY_H

#include "components/tl/shm/shm.h"

typedef enum { SHM_ONE_COPY_AUTO, SHM_ONE_COPY_ALWAYS, SHM_ONE_COPY_NEVER } shm_one_copy_t;

bool shm_one_copy_is_wanted(shm_one_copy_t setting);

/* Whether one copy wins for this call, and the kernel lets this rank take part. */
bool shm_one_copy_suits(shm_team_t *team, const tutti_call_t *call);

/* Sets errno if it fails. */
bool shm_one_copy_read(const shm_team_t *team, uint32_t rank, uint64_t address, size_t bytes,
                       void *to);

#endif
