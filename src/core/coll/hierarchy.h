/* Runs a team's calls through its machines' leaders, as parts on two smaller teams.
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

/* 1 + the fragments for which calls before `seq` have had extra numbers, or 0 if we cannot tell. */
uint64_t tutti_hierarchy_count(ucc_team_h team, uint64_t seq);
/* Whether the request waits to hear a peer's count. Rank 0 can always tell. */
bool tutti_hierarchy_in_doubt(const tutti_request_t *request);
/* Returns false if the request has started from too low a count, and must fail. The next will not.
 */
bool tutti_hierarchy_hear(const tutti_request_t *request, uint64_t count);

/* These two keep the subteams in step, whichever way a call went. The first is for an ordered call
 * that fails, and the second for when the team's calls up to `seq` have ended. */
void tutti_hierarchy_failed(const tutti_request_t *request, ucc_status_t status);
void tutti_hierarchy_catch_up(ucc_team_h team, uint64_t seq);

/* The part that runs on a subteam, or NULL. */
static inline tutti_request_t *tutti_hierarchy_part(const tutti_request_t *request,
                                                    tutti_subteam_t        which)
{
    ucc_team_h subteam = request->team->subteams[which];
    return request->state == TUTTI_REQUEST_HIERARCHY && subteam ? TAILQ_FIRST(&subteam->ordered)
                                                                : NULL;
}

#endif
