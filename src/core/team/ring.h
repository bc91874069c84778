/* Finds a team's members where each rank is given only the next one's address. */
#ifndef TUTTI_CORE_TEAM_RING_H
#define TUTTI_CORE_TEAM_RING_H

#include "core/objects/setup.h"

/* The client has given the next rank's address. */
ucc_status_t tutti_ring_start(ucc_team_h team, const void *address, size_t bytes);

/* The step TUTTI_SETUP_RING. While it is in progress, setup->awaited is set. */
ucc_status_t tutti_ring_advance(ucc_team_h team);

/* Whether the step still waits for that peer, once all that has come has been read. */
bool tutti_ring_awaits(ucc_team_h team, const tutti_proc_t *proc);

/* The step stands still, so a letter may have been lost. */
void tutti_ring_repeat(ucc_team_h team);

#endif
