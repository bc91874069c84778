/* A request: one collective, from init to finalize. */
#ifndef TUTTI_CORE_REQUEST_H
#define TUTTI_CORE_REQUEST_H

#include "core/coll/ee.h"
#include "core/fault/awaited.h"
#include "core/mem/packing.h"
#include "core/team/team.h"
#include "utils/log.h"

typedef enum {
    TUTTI_REQUEST_IDLE,
    TUTTI_REQUEST_QUEUED,    /* Behind an earlier call, or its trigger. */
    TUTTI_REQUEST_DIRECT,    /* route->direct[stage] runs it. */
    TUTTI_REQUEST_PLAN,      /* `run` does. */
    TUTTI_REQUEST_HIERARCHY, /* Its parts do, on the subteams. */
    TUTTI_REQUEST_ENDED,     /* Its callback is due. */
    TUTTI_REQUEST_SPARE      /* Finalized. */
} tutti_request_state_t;

/* The team's ranks that a call spans: start, start + stride, and so on. */
typedef struct tutti_rank_set {
    uint32_t start;
    int32_t  stride;
} tutti_rank_set_t;

typedef struct tutti_request {
    ucc_coll_req_t        user; /* Its status changes last, after which the caller may finalize. */
    tutti_request_state_t state;
    ucc_team_h            team;
    TAILQ_ENTRY(tutti_request) entry;
    struct tutti_request *next_spare;

    tutti_call_t      call;
    tutti_signature_t signature;
    tutti_rank_set_t  set;
    bool              tagged;
    bool fast; /* It has no tag, timeout, callback, packing or fault, and a direct route. */
    struct tutti_sequence *sequence; /* Of a tagged call. */
    const tutti_route_t   *route;
    ucc_coll_callback_t    callback;
    double                 timeout; /* Infinite if the caller set none. */
    ucc_status_t           fault;   /* In this rank's own arguments. Each post ends with it. */

    unsigned          stage;
    struct tutti_run *run;
    uint32_t          polls;   /* The transports that it waits for. */
    ucc_status_t      failure; /* It is being aborted, or has ended, with this. */
    double            since;   /* When the watchdog first saw it stand still; 0 after any move. */

    /* The rest is set only by what uses it. */
    tutti_choice_t  choice; /* Of its plan. */
    double          deadline, ask_at, hold_until, started_at, polled_at, waited;
    uint32_t        asked, waited_for;
    bool            said_late;
    tutti_awaited_t awaited;
    STAILQ_ENTRY(tutti_request) finished_entry;
    tutti_span_t         *spans; /* Room for both sides of a call on this team. */
    tutti_packing_t      *packing;
    struct tutti_request *whole;   /* Set in all requests of a subteam: what they are part of. */
    tutti_transport_t    *carrier; /* For the trace: what served its farthest part. */
    tutti_trigger_t       trigger;
    bool                  explained; /* `error` is that of the failure under way. */
    char                  error[TUTTI_REASON_BYTES];
} tutti_request_t;

/* Walks a team's ordered calls and then its tagged ones. NULL stands before the first. */
static inline tutti_request_t *tutti_request_after(ucc_team_h team, const tutti_request_t *request)
{
    tutti_request_t *next = request ? TAILQ_NEXT(request, entry) : TAILQ_FIRST(&team->ordered);
    return next || (request && request->tagged) ? next : TAILQ_FIRST(&team->tagged);
}

static inline uint32_t tutti_request_member(const tutti_request_t *request, uint32_t rank)
{
    return request->set.start + rank * (uint32_t)request->set.stride;
}

/* Messages speak of the caller's request and ranks, not of the hierarchy's. */
static inline const tutti_request_t *tutti_request_whole(const tutti_request_t *request,
                                                         uint32_t              *rank)
{
    if (!request->whole)
        return request;
    *rank = (uint32_t)request->team->eps[*rank];
    return request->whole;
}

/* The calls below are made under the context's lock. */

static inline void tutti_request_put(tutti_request_t *request)
{
    ucc_team_h team     = request->team;
    request->state      = TUTTI_REQUEST_SPARE;
    request->next_spare = team->spare;
    team->spare         = request;
    team->requests--;
}

/* There must be a spare one. */
static inline tutti_request_t *tutti_request_reuse(ucc_team_h team)
{
    tutti_request_t *request = team->spare;
    team->spare              = request->next_spare;
    team->requests++;
    request->user.status = UCC_OPERATION_INITIALIZED;
    request->state       = TUTTI_REQUEST_IDLE;
    return request;
}

static inline const tutti_route_t *tutti_request_find_route(tutti_request_t *request)
{
    const tutti_route_t *route = request->team->routes[__builtin_ctz(request->call.type)];
    while (route->max_bytes < request->call.bytes)
        route++;
    return request->route = route;
}

/* Looks at shared memory in one poll, about 50 ns: an answer is seen 10 ns sooner for it. */
#define TUTTI_SPINS 16

static inline ucc_status_t tutti_request_poll_direct(const tutti_request_t *request, bool *moved)
{
    const tutti_team_tl_t *tl    = request->route->direct[request->stage];
    unsigned               spins = tl->polls || request->team->context->crowded ? 1 : TUTTI_SPINS;
    ucc_status_t           status;
    do
        status = tl->tl->coll_test(tl->state, &request->call, moved);
    while (status == UCC_INPROGRESS && !*moved && --spins);
    return status;
}

/* NULL, with a line, if memory runs out. */
tutti_request_t *tutti_request_take(ucc_team_h team);
void             tutti_request_release(tutti_request_t *request);

/* Finds its route, and fails if no transport is on it. */
ucc_status_t tutti_request_route(tutti_request_t *request);
void         tutti_request_post(tutti_request_t *request);
/* Goes on with a running request whose direct TL has passed or failed. */
void tutti_request_resume(tutti_request_t *request, ucc_status_t verdict);

/* A part is a request on a subteam, which only its whole advances. `call` lacks its seq and check.
 * NULL if memory runs out. */
tutti_request_t *tutti_part_create(tutti_request_t *whole, ucc_team_h subteam,
                                   const tutti_call_t *call);
/* An error comes at once, and abort must follow. After UCC_OK, release it. */
ucc_status_t tutti_part_advance(tutti_request_t *part, bool *moved);
/* Returns whether it has ended, and has been released. */
bool tutti_part_abort(tutti_request_t *part, bool force);
/* Uses up the subteam's next place without a part, for a whole call that has this status. */
void tutti_part_omit(ucc_team_h subteam, tutti_signature_t signature, ucc_status_t status);

/* Gives the team's next place to a call that this rank cannot make, which fails its peers'. */
void tutti_request_skip(ucc_team_h team);

/* Aborts a request that has been posted, for the cause that this thread has just logged. The first
 * cause stays. */
void tutti_request_fail(tutti_request_t *request, ucc_status_t status);
/* Keeps the line that this thread has just logged, for a request that is going to fail. */
void tutti_request_explain(tutti_request_t *request);
/* Fails the team and all its calls. `report` logs the cause. */
void tutti_requests_fail(ucc_team_h team, ucc_status_t (*report)(ucc_team_h));

/* Takes the team's calls as far as they go, and returns whether any is left. */
bool tutti_team_advance(ucc_team_h team, bool *moved);

/* Ends the team's requests at once, since its context is going. */
void tutti_requests_abandon(ucc_team_h team);
void tutti_requests_free(ucc_team_h team);

/* Runs the callbacks that are due. It takes the lock itself. */
void tutti_requests_call_back(ucc_context_h context);

#endif
