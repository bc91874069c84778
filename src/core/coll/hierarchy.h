/* Runs a team's calls through its machines' leaders or along rails, as parts on two smaller teams.
 *
 * Only the whole call is watched, traced and reported. All of this runs under the context's lock.
 */
#ifndef TUTTI_CORE_HIERARCHY_H
#define TUTTI_CORE_HIERARCHY_H

#include "algorithms/executor.h"
#include "core/coll/request.h"

/* Sets team->layout if the team spans machines and one of them has several ranks. Unless a member's
 * UCC_CLS objects, it then sets team->hierarchy and starts team->subteams. */
ucc_status_t tutti_hierarchy_create(ucc_team_h team);
void         tutti_hierarchy_free(ucc_team_h team);

/* The answer is the same on all ranks whose arguments agree. */
bool         tutti_hierarchy_takes(const tutti_request_t *request);
ucc_status_t tutti_hierarchy_post(tutti_request_t *request);
ucc_status_t tutti_hierarchy_test(tutti_request_t *request, bool *moved);
ucc_status_t tutti_hierarchy_abort(tutti_request_t *request, bool force);

/* Fills in what a plan's wire says of the hierarchy, for any request. */
void tutti_hierarchy_describe(const tutti_request_t *request, tutti_wire_t *wire);

/* Tells the subteams that the team's calls up to `seq` have ended, whichever way they went. */
void tutti_hierarchy_beat(ucc_team_h team, uint64_t seq);

/* The request's part that runs on a subteam, or NULL. */
tutti_request_t *tutti_hierarchy_part(const tutti_request_t *request, tutti_subteam_t which);

#endif
