/* Read-only mappings of the files that hold peers' buffers. */
#ifndef TUTTI_TL_SHM_VIEWS_H
#define TUTTI_TL_SHM_VIEWS_H

#include "components/tl/shm/shm.h"

/* The first is local, and the second follows the agreement. */
void shm_views_post(shm_team_t *team);
void shm_views_probe(shm_team_t *team);
/* Whether every member is known to be able to open the others' files. */
bool shm_views_work(shm_team_t *team);

/* Finds `bytes` of a member's buffer, from `offset` on. The address is valid until the next
 * shm_views_sweep. */
ucc_status_t shm_view(shm_team_t *team, uint32_t rank, const tutti_file_place_t *place,
                      uint64_t offset, size_t bytes, const char **address);

/* Now and then, unmaps the files that their owners have closed. */
void shm_views_sweep(shm_context_t *context);
void shm_views_free(shm_team_t *team);

#endif
