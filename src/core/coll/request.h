/* A request: one collective, send or receive, from init to finalize. */
#ifndef TUTTI_CORE_REQUEST_H
#define TUTTI_CORE_REQUEST_H

#include "core/coll/ee.h"
#include "core/coll/sequence.h"
#include "core/mem/packing.h"
#include "core/objects/awaited.h"
#include "core/wireup/members.h"
#include "utils/log.h"

typedef enum {
    TUTTI_REQUEST_IDLE,
    TUTTI_REQUEST_QUEUED,    /* Behind an earlier call, or its trigger. */
    TUTTI_REQUEST_DEFERRED,  /* route->direct[stage] has no room for it yet. */
    TUTTI_REQUEST_DIRECT,    /* That TL runs it. */
    TUTTI_REQUEST_PLAN,      /* `run` does. */
    TUTTI_REQUEST_HIERARCHY, /* Its parts do, on the subteams. */
    TUTTI_REQUEST_ENQUEUED,  /* A kernel does, or will if it turns out that a peer has enqueued it.
                              */
    TUTTI_REQUEST_OFFLOADED, /* It is a part, which its machine's GPUs run among themselves. */
    TUTTI_REQUEST_TRANSFER,  /* It is a send or a receive, and under way. */
    TUTTI_REQUEST_ENDED,     /* Its callback is due. */
    TUTTI_REQUEST_SPARE      /* Finalized. */
} tutti_request_state_t;

/* The team's ranks that a call spans: start, start + stride, and so on. */
typedef struct tutti_rank_set {
    uint32_t start;
    int32_t  stride;
} tutti_rank_set_t;

typedef struct tutti_request {
    /* ---- Written by coll/ ---- */
    ucc_coll_req_t        user; /* Its status changes last, after which the caller may finalize. */
    tutti_request_state_t state;
    ucc_team_h            team;
    TAILQ_ENTRY(tutti_request) entry, ready_entry;
    bool     ready; /* It is on the team's list of those that may have something to do. */
    uint64_t pass;  /* The last walk through that list which has seen it. */
    struct tutti_request *next_spare;

    tutti_call_t      call;
    tutti_signature_t signature;
    uint32_t         check, history; /* Of its arguments, and at its post. `call.check` has both. */
    tutti_rank_set_t set;
    bool             tagged; /* It has no place in the team's order. So are sends and receives. */
    bool fast; /* It has no tag, timeout, callback, packing or fault, and a direct route. */
    struct tutti_sequence *sequence; /* Of a tagged call. */
    const tutti_route_t   *route;
    ucc_coll_callback_t    callback;
    double                 timeout; /* Infinite if the caller set none. */
    ucc_status_t           fault;   /* In this rank's own arguments. Each post ends with it. */

    unsigned          stage;
    struct tutti_run *run;

    ucc_status_t failure;    /* It is being aborted, or has ended, with this. */
    double       since;      /* When the watchdog first saw it stand still; 0 after any move. */
    uint32_t     culprit;    /* As in a record. */
    double       hold_until; /* It has failed, and waits so long for a peer to say why. */

    /* The rest is set only by what uses it. */
    tutti_choice_t choice; /* Of its plan. */
    double         deadline, started_at, polled_at, waited;
    uint32_t       waited_for;
    bool           remnant; /* An alltoallv whose short blocks have gone through the hierarchy. */
    STAILQ_ENTRY(tutti_request) finished_entry;
    TAILQ_ENTRY(tutti_request) queue_entry; /* In its sequence, or its track of the hierarchy. */
    struct tutti_transfer  *transfer;       /* Room for a send or a receive. */
    tutti_span_t           *spans;          /* Room for both sides of a call on this team. */
    struct tutti_one_sided *one_sided;
    struct tutti_offload   *offload; /* Of a proxy's call whose buffers only the GPU touches. */
    tutti_packing_t        *packing;
    struct tutti_request   *whole;   /* Set in all requests of a subteam: what they are part of. */
    tutti_transport_t      *carrier; /* For the trace: what served its farthest part. */
    tutti_trigger_t         trigger;
    bool                    detached;
    uint8_t                 holders;   /* Of a detached one: its caller, and its callback. */
    bool                    explained; /* `error` is that of the failure under way. */
    char                    error[TUTTI_REASON_BYTES];

    /* ---- Written by fault/ ---- */
    double   ask_at;
    double   cut_off_at;  /* Out of time: when peers that hold its buffers are given up. Or 0. */
    double   deserted_at; /* When we saw that a send's or receive's peer has destroyed the team. */
    uint32_t asked;
    bool     said_late, recalling;
    tutti_awaited_t awaited;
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

static inline bool tutti_request_is_transfer(const tutti_request_t *request)
{
    return request->call.type & (TUTTI_CALL_SEND | TUTTI_CALL_RECV);
}

/* The key of its messages, without the team, the source and the part. */
static inline tutti_key_t tutti_request_key(const tutti_request_t *request)
{
    if (!request->tagged)
        return (tutti_key_t){.kind = TUTTI_KEY_ORDERED, .seq = request->call.seq};
    if (tutti_request_is_transfer(request))
        return (tutti_key_t){.kind = TUTTI_KEY_SEND};
    return (tutti_key_t){.kind = TUTTI_KEY_TAGGED,
                         .seq  = request->call.seq,
                         .tag  = request->sequence->key.tag,
                         .set  = request->sequence->key.set};
}

static inline tutti_record_t tutti_request_record(const tutti_request_t *request,
                                                  ucc_status_t           status)
{
    return (tutti_record_t){request->call.seq, request->signature, request->history, status,
                            request->culprit};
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

/* Has the next progress look at it. A part needs none, since its whole is polled. */
static inline void tutti_request_wake(tutti_request_t *request)
{
    request->team->context->wakes++;
    if (request->ready || request->whole)
        return;
    request->ready = true;
    request->pass  = 0;
    TAILQ_INSERT_HEAD(&request->team->ready, request, ready_entry);
}

/* For the watchdog. A move or a new post undoes each of these. */
static inline void tutti_request_stands_still(tutti_request_t *request, double now)
{
    request->since = now;
}

static inline void tutti_request_blame(tutti_request_t *request, uint32_t rank)
{
    request->culprit = rank + 1;
}

static inline void tutti_request_hold(tutti_request_t *request, double until)
{
    request->hold_until = until;
}

/* NULL, with a line, if memory runs out. */
tutti_request_t *tutti_request_take(ucc_team_h team);
void             tutti_request_release(tutti_request_t *request);

/* Releases it now, or once it has ended. Its team answers for it meanwhile, as for a detached one.
 */
void tutti_request_abandon(tutti_request_t *request);

/* Finds its route, and fails if no transport is on it. */
ucc_status_t tutti_request_route(tutti_request_t *request);

/* The open collective that has started and has this key, or NULL. */
tutti_request_t *tutti_request_find(ucc_team_h team, const tutti_key_t *key);

/* Tells peers how an ordered call stands. */
void tutti_request_publish(const tutti_request_t *request, ucc_status_t status);

/* Gives the next place of the team, or of `sequence`, to a call that this rank cannot make. That
 * fails its peers' calls. */
void tutti_request_skip(ucc_team_h team, tutti_sequence_t *sequence);

/* Gives the team's next place to a call that has been enqueued, of which the host sees no more. */
void tutti_request_note_enqueued(const tutti_request_t *request);

/* Aborts a request that has been posted, for the cause that this thread has just logged. The first
 * cause stays. */
void tutti_request_fail(tutti_request_t *request, ucc_status_t status);
/* Keeps the line that this thread has just logged, for a request that is going to fail. */
void tutti_request_explain(tutti_request_t *request);
/* Fails all calls of a team that has failed. `report` logs the cause. */
void tutti_requests_fail(ucc_team_h team, ucc_status_t (*report)(ucc_team_h));

/* The next of its sequence may start. */
void tutti_request_leave_sequence(tutti_request_t *request);

/* Nothing touches its buffers any more: gives the caller the status, or queues the callback. */
void tutti_request_end(tutti_request_t *request, ucc_status_t status);

/* Runs the callbacks that are due. It takes the lock itself. */
void tutti_requests_call_back(ucc_context_h context);

/* The context whose callback this thread is in, or NULL. */
ucc_context_h tutti_context_calling_back(void);

/* Lets go of the lock, and runs the callbacks that are due. */
static inline void tutti_context_leave(ucc_context_h context)
{
    const bool due = !STAILQ_EMPTY(&context->finished);
    tutti_context_unlock(context);
    if (due)
        tutti_requests_call_back(context);
}

/* Frees a destroyed team's remains once its last request is gone. */
void tutti_team_collect(ucc_team_h team);

#endif
