/* Calls that follow a mark on a stream, and that a TL may put on the GPU ahead of their turn. */
#ifndef TUTTI_CORE_AHEAD_H
#define TUTTI_CORE_AHEAD_H

#include <ucc/api/ucc.h>

#include <stdbool.h>

/* Offers the team's calls in order, as long as each is taken. Under the context's lock. */
void tutti_ahead_advance(ucc_team_h team, bool *moved);

#endif
