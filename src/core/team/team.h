/* A team's life. */
#ifndef TUTTI_CORE_TEAM_TEAM_H
#define TUTTI_CORE_TEAM_TEAM_H

#include "core/team/service.h"
#include "core/wireup/members.h"

/* The calls below are made under the context's lock. */

/* A team with room for `size` members, none of them set. */
ucc_team_h tutti_team_new(ucc_context_h context, uint32_t size);

/* Ends the caller's hold on a team that runs no call. */
void tutti_team_retire(ucc_team_h team);

/* Every few milliseconds: frees the retiring teams that nothing needs any more, and looks at the
 * creations and calls that stand still. */
void tutti_teams_tick(ucc_context_h context);

/* The context is ending. The first call comes before its transports go, and the second after. */
void tutti_teams_end(ucc_context_h context);
void tutti_teams_free(ucc_context_h context);

#endif
