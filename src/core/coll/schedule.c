/* A request's state machine.
 *
 *   QUEUED -> DIRECT, for each TL of its route in turn (DEFERRED while that one has no room)
 *          -> PLAN, if all of them pass
 *          -> HIERARCHY
 *          -> OFFLOADED or PLAN, in a proxy, where only the GPU touches its buffers
 *          -> TRANSFER
 *          -> ENQUEUED, on a team that enqueues calls. If no rank has enqueued this one, as above
 *
 * Ordered calls start in their order, so the oldest open one runs on every rank, and no two can
 * wait for each other. Progress visits only the team's `ready` list. A request that waits for
 * messages alone is off that list until one of them ends, so idle calls cost nothing. */
#include "core/coll/schedule.h"

#include "core/coll/ahead.h"
#include "core/coll/enqueued.h"
#include "core/coll/hierarchy.h"
#include "core/coll/run.h"
#include "core/coll/trace.h"
#include "core/coll/transfer.h"
#include "core/mem/buffers.h"

#include <math.h>

/* A team's ordered calls that run at once. Each may hold scratch memory. */
#define SCHEDULE_MOST_RUNNING   16
#define SCHEDULE_CATCH_UP_POSTS 32
/* A post that comes this soon after its init is the same visit to the library. */
#define SCHEDULE_ONE_VISIT_SECONDS 10e-6

typedef enum {
    SCHEDULE_ENDED,
    SCHEDULE_POLL, /* It must be looked at again. */
    SCHEDULE_IDLE  /* Something will wake it. */
} schedule_next_t;

static inline tutti_team_tl_t *schedule_tl(const tutti_request_t *request)
{
    return request->route->direct[request->stage];
}

static inline bool schedule_has_room(const tutti_team_tl_t *tl)
{
    return tl->running < MAX(tl->tl->max_calls, 1);
}

/* ---- Starting ---- */

/* We cannot tell where the buffers of a type that packs lie. */
static bool schedule_conflicts(const tutti_request_t *request)
{
    for (const tutti_request_t *earlier = TAILQ_FIRST(&request->team->ordered); earlier != request;
         earlier                        = TAILQ_NEXT(earlier, entry)) {
        if (request->packing || earlier->packing || request->one_sided || earlier->one_sided ||
            tutti_buffers_conflict(&earlier->call, &request->call))
            return true;
    }
    return false;
}

/* Whether the request may start. If not, the end of an earlier call wakes it. */
static inline bool schedule_is_due(const tutti_request_t *request)
{
    ucc_team_h team = request->team;
    if (request->tagged)
        return !request->sequence || TAILQ_FIRST(&request->sequence->open) == request;
    if (request->whole || team->head != request)
        return request->whole;
    return !team->running ||
           (team->running < SCHEDULE_MOST_RUNNING &&
            (!request->route->n_direct || schedule_has_room(request->route->direct[0])) &&
            !schedule_conflicts(request));
}

/* Follows up what the direct TL at `stage` has answered, or offers the call to it. Each that passes
 * hands it to the next, and the last to a plan. */
static inline ucc_status_t schedule_offer(tutti_request_t *request, ucc_status_t verdict)
{
    const tutti_route_t *route = request->route;

    for (;; request->stage++) {
        if (request->state == TUTTI_REQUEST_DEFERRED) {
            if (request->stage == route->n_direct || request->tagged)
                break;
            tutti_team_tl_t *tl = schedule_tl(request);
            if (TUTTI_UNLIKELY(request->call.weights ||
                               (request->call.scale.run && !tl->tl->premultiplies)))
                continue;
            if (!schedule_has_room(tl))
                return UCC_INPROGRESS;
            request->state = TUTTI_REQUEST_DIRECT;
            tl->running++;
            request->team->polls |= tl->polls;
            verdict = tl->tl->coll_post(tl->state, &request->call);
        }
        if (TUTTI_LIKELY(verdict != TUTTI_PASS && verdict != TUTTI_DEFER))
            return verdict;
        schedule_tl(request)->running--;
        request->state = TUTTI_REQUEST_DEFERRED;
        if (verdict == TUTTI_DEFER)
            return UCC_INPROGRESS;
    }
    request->state = TUTTI_REQUEST_PLAN;
    if (!route->remote && request->call.size > 1)
        return tutti_fail(UCC_ERR_NO_RESOURCE, "%s: no transport takes this call; check UCC_TLS",
                          tutti_coll_name(request->call.type));
    return tutti_run_post(request, route->choice);
}

static ucc_status_t schedule_test_enqueued(tutti_request_t *request, bool *moved)
{
    const ucc_status_t status = tutti_enqueued_test(request, moved);
    if (status != TUTTI_PASS)
        return status;
    *moved         = true;
    request->state = TUTTI_REQUEST_DEFERRED;
    return schedule_offer(request, UCC_OK);
}

/* Starts a proxy's call. It skips the direct TLs, since they would touch its buffers. */
static ucc_status_t schedule_offload(tutti_request_t *request)
{
    if (request->whole && request->team->one_machine) {
        request->state = TUTTI_REQUEST_OFFLOADED;
        return request->offload->meet(request->offload, &request->call);
    }
    request->state = TUTTI_REQUEST_PLAN;
    return tutti_run_post(request, request->route->choice);
}

/* `status` is that of its trigger, or its failure so far. */
static inline ucc_status_t schedule_start(tutti_request_t *request, ucc_status_t status)
{
    ucc_team_h team = request->team;

    team->context->calls++;
    team->running += !request->tagged && !request->whole;
    request->state = TUTTI_REQUEST_DEFERRED;
    request->stage = 0;
    tutti_request_publish(request, status ? status : UCC_INPROGRESS);
    if (TUTTI_UNLIKELY(tutti_request_is_transfer(request)) && status == UCC_OK)
        return tutti_transfer_post(request);
    if (status == UCC_OK)
        status = team->status != UCC_OK ? team->status : request->fault;
    if (TUTTI_UNLIKELY(request->packing) && status == UCC_OK)
        status = tutti_packing_pack(request->packing, &request->call);
    if (TUTTI_UNLIKELY(status != UCC_OK)) {
        if (tutti_enqueued_is_launched(request)) {
            request->state = TUTTI_REQUEST_ENQUEUED;
        } else if (request->trigger.ahead) { /* Its TL has it already. */
            request->state = TUTTI_REQUEST_DIRECT;
            schedule_tl(request)->running++;
        }
        return status;
    }
    if (TUTTI_UNLIKELY(team->hierarchy) && tutti_hierarchy_takes(request))
        return tutti_hierarchy_post(request);
    if (TUTTI_UNLIKELY(request->offload))
        return schedule_offload(request);
    if (TUTTI_UNLIKELY(team->streams) && !request->tagged) {
        request->state = TUTTI_REQUEST_ENQUEUED;
        return schedule_test_enqueued(request, &(bool){false});
    }
    return schedule_offer(request, UCC_OK);
}

/* A TL must get its calls in their order, so the next starts once this one can reach no other. */
static inline void schedule_settle(tutti_request_t *request)
{
    ucc_team_h team = request->team;
    if (team->head != request || request->state == TUTTI_REQUEST_DEFERRED ||
        (request->state == TUTTI_REQUEST_ENQUEUED && !tutti_enqueued_is_launched(request)) ||
        (request->state == TUTTI_REQUEST_DIRECT && request->stage + 1 < request->route->n_direct))
        return;
    if ((team->head = TAILQ_NEXT(request, entry)))
        tutti_request_wake(team->head);
}

/* ---- Running and ending ---- */

static inline ucc_status_t schedule_test(tutti_request_t *request, bool *moved)
{
    ucc_status_t verdict = UCC_OK;
    switch (request->state) {
    case TUTTI_REQUEST_PLAN:
        return tutti_run_test(request, moved);
    case TUTTI_REQUEST_HIERARCHY:
        return tutti_hierarchy_test(request, moved);
    case TUTTI_REQUEST_OFFLOADED:
        return request->offload->meet(request->offload, &request->call);
    case TUTTI_REQUEST_TRANSFER:
        return tutti_transfer_test(request);
    case TUTTI_REQUEST_ENQUEUED:
        return schedule_test_enqueued(request, moved);
    case TUTTI_REQUEST_DIRECT:
        verdict = tutti_schedule_poll_direct(request, moved);
        *moved |= verdict == TUTTI_PASS;
        return schedule_offer(request, verdict);
    default:
        request->since = 0; /* It waits for an earlier call, which the watchdog looks after. */
        verdict        = schedule_offer(request, verdict);
        *moved |= request->state != TUTTI_REQUEST_DEFERRED;
        return verdict;
    }
}

/* Returns the status to end with, or UCC_INPROGRESS while something may touch its buffers. */
static ucc_status_t schedule_abort(tutti_request_t *request, bool force)
{
    const tutti_team_tl_t *tl =
        request->state == TUTTI_REQUEST_DIRECT ? schedule_tl(request) : NULL;
    ucc_status_t status = UCC_OK;
    if (request->state == TUTTI_REQUEST_TRANSFER)
        return tutti_transfer_abort(request, force);
    if (request->state == TUTTI_REQUEST_PLAN)
        status = tutti_run_abort(request, force);
    else if (request->state == TUTTI_REQUEST_HIERARCHY)
        status = tutti_hierarchy_abort(request, force);
    else if (request->state == TUTTI_REQUEST_ENQUEUED)
        status = tutti_enqueued_cancel(request);
    else if (tl && tl->tl->coll_abort)
        status = tl->tl->coll_abort(tl->state, &request->call);
    return status == UCC_INPROGRESS && !force ? UCC_INPROGRESS : request->failure;
}

static inline void schedule_end(tutti_request_t *request, ucc_status_t status)
{
    if (request->state == TUTTI_REQUEST_DIRECT)
        schedule_tl(request)->running--;
    tutti_request_end(request, status);
}

/* Acts on the outcome of one step. On a working team, a call never fails within its post: calls
 * that are posted in a row then have the same history on every rank. */
static schedule_next_t schedule_conclude(tutti_request_t *request, ucc_status_t status,
                                         bool stirred, bool posting, bool *moved)
{
    ucc_team_h team = request->team;
    if (TUTTI_UNLIKELY(status < 0)) {
        if (!request->failure)
            tutti_request_fail(request, tutti_watchdog_explain(request, status));
        status = (posting && team->status == UCC_OK) || tutti_now() < request->hold_until
                     ? UCC_INPROGRESS
                     : schedule_abort(request, false);
    }
    if (status != UCC_INPROGRESS) {
        schedule_end(request, status);
        *moved = true;
        return SCHEDULE_ENDED;
    }
    if (stirred) {
        request->since = 0;
        *moved         = true;
        if (request->state == TUTTI_REQUEST_DIRECT)
            tutti_team_ring(team);
    }
    schedule_settle(request);
    if (TUTTI_UNLIKELY(team->context->trace)) {
        tutti_trace_wait(request, stirred);
        return SCHEDULE_POLL;
    }
    const bool on_messages =
        (request->state == TUTTI_REQUEST_PLAN && !request->offload) ||
        (request->state == TUTTI_REQUEST_TRANSFER && !tutti_transfer_needs_polling(request));
    return on_messages && !request->failure ? SCHEDULE_IDLE : SCHEDULE_POLL;
}

/* On a team that has failed, a call does not wait for its trigger: it fails too. */
static ucc_status_t schedule_test_trigger(const tutti_request_t *request)
{
    const ucc_status_t status = tutti_trigger_test(&request->trigger);
    return status == UCC_INPROGRESS && request->team->status != UCC_OK ? request->team->status
                                                                       : status;
}

/* Takes a request as far as it goes. */
static schedule_next_t schedule_step(tutti_request_t *request, bool posting, bool *moved)
{
    ucc_status_t status  = request->failure;
    bool         stirred = request->state == TUTTI_REQUEST_QUEUED;

    if (!stirred)
        status = status ? status : schedule_test(request, &stirred);
    else if (!schedule_is_due(request))
        return SCHEDULE_IDLE;
    else if (TUTTI_UNLIKELY(request->trigger.armed) && !status &&
             (status = schedule_test_trigger(request)) == UCC_INPROGRESS)
        return SCHEDULE_POLL;
    else
        status = schedule_start(request, status);
    return schedule_conclude(request, status, stirred, posting, moved);
}

/* One that is polled goes to the end of the ready list, so this pass does not see it again. */
static inline void schedule_file(tutti_request_t *request, ucc_team_h team, schedule_next_t next)
{
    if (next == SCHEDULE_ENDED)
        return;
    if (request->ready)
        TAILQ_REMOVE(&team->ready, request, ready_entry);
    request->pass = team->pass;
    if ((request->ready = next == SCHEDULE_POLL))
        TAILQ_INSERT_TAIL(&team->ready, request, ready_entry);
}

bool tutti_schedule_advance(ucc_team_h team, bool *moved)
{
    tutti_request_t *request;
    team->posts_in_a_row = 0;
    team->pass++;
    while ((request = TAILQ_FIRST(&team->ready)) && request->pass != team->pass)
        schedule_file(request, team, schedule_step(request, false, moved));
    request = TAILQ_FIRST(&team->ordered);
    if (TUTTI_UNLIKELY(request && request->call.after))
        tutti_ahead_advance(team, moved);
    if (!request && TAILQ_EMPTY(&team->tagged)) {
        team->polls = 0;
        return false;
    }
    team->context->wanted |= team->polls;
    return true;
}

static inline void schedule_follow_post(tutti_request_t *request, ucc_team_h team,
                                        schedule_next_t next)
{
    schedule_file(request, team, next);
    if (next != SCHEDULE_ENDED) {
        tutti_team_wake(team);
        team->context->wakes++;
    }
    team->context->wanted |= team->polls;
}

void tutti_schedule_adopt(tutti_request_t *request, ucc_status_t verdict, bool posting)
{
    ucc_team_h team  = request->team;
    bool       moved = false;
    schedule_follow_post(
        request, team,
        schedule_conclude(request, schedule_offer(request, verdict), true, posting, &moved));
}

/* Any number of tagged calls may run, each with a plan's state. Thousands of those outgrow the
 * cache, so a long row of posts now and then ends the ones whose messages have come. */
static void schedule_catch_up(ucc_team_h team)
{
    bool moved = false;
    team->pass++;
    tutti_context_poll(team->context, team->polls);
    for (tutti_request_t *request; (request = TAILQ_FIRST(&team->ready)) &&
                                   request->pass != team->pass && request->tagged &&
                                   request->state == TUTTI_REQUEST_PLAN && !request->callback.cb;)
        schedule_file(request, team, schedule_step(request, true, &moved));
}

void tutti_schedule_post(tutti_request_t *request)
{
    ucc_team_h        team     = request->team;
    tutti_sequence_t *sequence = request->sequence;
    bool              moved    = false;

    request->user.status = UCC_INPROGRESS;
    request->state       = TUTTI_REQUEST_QUEUED;
    request->failure     = UCC_OK;
    request->culprit     = 0;
    request->remnant     = false;
    request->since = request->hold_until = 0;
    if (TUTTI_UNLIKELY(team->saw_gpu)) {
        const double now = tutti_now();
        if (now > request->call.entered + SCHEDULE_ONE_VISIT_SECONDS)
            request->call.entered = now;
    }
    if (TUTTI_UNLIKELY(!isinf(request->timeout)))
        request->deadline = tutti_now() + request->timeout;
    if (TUTTI_UNLIKELY(team->context->trace))
        tutti_trace_post(request);
    if (sequence)
        TAILQ_INSERT_TAIL(&sequence->open, request, queue_entry);
    if (request->tagged) {
        request->call.seq = sequence ? ++sequence->seq : 0;
        request->history  = sequence ? sequence->history : 0;
        TAILQ_INSERT_TAIL(&team->tagged, request, entry);
    } else {
        request->call.seq = ++team->seq;
        request->history  = team->history;
        TAILQ_INSERT_TAIL(&team->ordered, request, entry);
        if (!team->head)
            team->head = request;
        tutti_enqueued_note(team);
    }
    request->call.check = request->check ^ request->history;
    schedule_follow_post(request, team, schedule_step(request, true, &moved));
    if (sequence && ++team->posts_in_a_row % SCHEDULE_CATCH_UP_POSTS == 0)
        schedule_catch_up(team);
}

ucc_status_t tutti_schedule_post_described(ucc_team_h team, const tutti_stream_call_t *what,
                                           tutti_offload_t *offload, tutti_request_t **posted)
{
    tutti_request_t *request = *posted = tutti_request_take(team);
    if (!request)
        return UCC_ERR_NO_MEMORY;
    request->call  = *what->call;
    request->check = what->call->check;
    request->signature =
        (tutti_signature_t){.what = what->signature[0], .bytes = what->signature[1]};
    request->timeout          = what->timeout;
    request->offload          = offload;
    const ucc_status_t status = tutti_request_route(request);
    if (status == UCC_OK)
        tutti_schedule_post(request);
    return status;
}

void tutti_schedule_init(ucc_team_h team)
{
    team->recorder = &team->own_recorder;
    TAILQ_INIT(&team->ordered);
    TAILQ_INIT(&team->tagged);
    TAILQ_INIT(&team->ready);
}

/* With a hierarchy, our recorder lies where the machine's other ranks can read it. */
void tutti_schedule_open(ucc_team_h team)
{
    ucc_team_h local = tutti_team_local(team);
    if (local)
        team->recorder = &local->recorders[local->rank];
    team->fast = team->size && !team->hierarchy && !team->context->trace;
}

void tutti_schedule_abandon(ucc_team_h team)
{
    for (tutti_request_t *request; (request = tutti_request_after(team, NULL));) {
        request->failure = tutti_fail(UCC_ERR_INVALID_PARAM,
                                      "a running %s lost its context, which has been destroyed",
                                      tutti_coll_name(request->call.type));
        schedule_end(request, schedule_abort(request, true));
    }
}

/* ---- Parts of a call that goes through the hierarchy ---- */

tutti_request_t *tutti_part_create(tutti_request_t *whole, ucc_team_h subteam,
                                   const tutti_call_t *call)
{
    tutti_request_t *part = tutti_request_take(subteam);
    if (!part)
        return NULL;
    part->whole        = whole;
    part->offload      = whole->offload;
    part->timeout      = whole->timeout; /* For its staging. Only the whole is watched. */
    part->signature    = whole->signature;
    part->history      = whole->history;
    part->call         = *call;
    part->call.check   = whole->call.check;
    part->call.entered = whole->call.entered;
    part->call.after   = NULL;
    part->fault        = tutti_request_route(part);
    part->state        = TUTTI_REQUEST_QUEUED;
    part->failure      = UCC_OK;
    return part;
}

ucc_status_t tutti_part_advance(tutti_request_t *part, bool *moved)
{
    const schedule_next_t next = schedule_step(part, false, moved);
    part->whole->team->polls |= part->team->polls;
    return part->failure ? part->failure : next == SCHEDULE_ENDED ? UCC_OK : UCC_INPROGRESS;
}

bool tutti_part_abort(tutti_request_t *part, bool force)
{
    if (part->state != TUTTI_REQUEST_IDLE) {
        if (!part->failure)
            part->failure = part->whole->failure;
        if (schedule_abort(part, force) == UCC_INPROGRESS)
            return false;
        schedule_end(part, part->failure);
    }
    tutti_request_release(part);
    return true;
}
