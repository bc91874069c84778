/* Takes a request from its post to its end. All of it runs under the context's lock. */
#ifndef TUTTI_CORE_SCHEDULE_H
#define TUTTI_CORE_SCHEDULE_H

#include "core/coll/request.h"

/* How often one poll tests a TL in shared memory. That takes about 50 ns, and an answer is seen 10
 * ns sooner than with one test. */
#define TUTTI_SPINS 16

static inline ucc_status_t tutti_schedule_poll_direct(const tutti_request_t *request, bool *moved)
{
    const tutti_team_tl_t *tl   = request->route->direct[request->stage];
    ucc_team_h             team = request->team;
    unsigned     spins = tl->polls || team->context->crowded || team->running > 1 ? 1 : TUTTI_SPINS;
    ucc_status_t status;
    do
        status = tl->tl->coll_test(tl->state, &request->call, moved);
    while (status == UCC_INPROGRESS && !*moved && --spins);
    return status;
}

/* When a team is allocated, and when it has been made. */
void tutti_schedule_init(ucc_team_h team);
void tutti_schedule_open(ucc_team_h team);

/* Puts it on the list of those that progress visits. */
static inline void tutti_team_wake(ucc_team_h team)
{
    if (!team->busy) {
        team->busy = true;
        TAILQ_INSERT_TAIL(&team->context->busy, team, busy_entry);
    }
}

static inline void tutti_team_rest(ucc_team_h team)
{
    if (team->busy)
        TAILQ_REMOVE(&team->context->busy, team, busy_entry);
    team->busy = false;
}

/* Has the next progress poll these transports. */
static inline void tutti_schedule_want(ucc_context_h context, uint32_t transports)
{
    context->wanted = transports;
}

void tutti_schedule_post(tutti_request_t *request);

/* Posts a call that has been checked on a team of the same ranks. Its spans must stay. */
ucc_status_t tutti_schedule_post_described(ucc_team_h team, const tutti_stream_call_t *what,
                                           struct tutti_offload *offload, tutti_request_t **posted);

/* Takes over a call from the fast path. Its first TL has given `verdict`, at its post or since. */
void tutti_schedule_adopt(tutti_request_t *request, ucc_status_t verdict, bool posting);

/* Takes the team's calls as far as they go, and returns whether any is left. */
bool tutti_schedule_advance(ucc_team_h team, bool *moved);

/* Ends the team's requests at once, since its context is going. */
void tutti_schedule_abandon(ucc_team_h team);

/* A part is a request on a subteam, which only its whole advances. `call` lacks its check. NULL if
 * memory runs out. */
tutti_request_t *tutti_part_create(tutti_request_t *whole, ucc_team_h subteam,
                                   const tutti_call_t *call);
/* An error comes at once, and abort must follow. After UCC_OK, release it. */
ucc_status_t tutti_part_advance(tutti_request_t *part, bool *moved);
/* Returns whether it has ended, and has been released. */
bool tutti_part_abort(tutti_request_t *part, bool force);

#endif
