/* A request's life: it is taken from a pool, queued, run by TLs or a plan, and ended. */
#include "core/coll/request.h"

#include "core/coll/ahead.h"
#include "core/coll/hierarchy.h"
#include "core/coll/run.h"
#include "core/coll/sequence.h"
#include "core/coll/trace.h"
#include "core/fault/watchdog.h"
#include "core/open_mpi.h"
#include "core/team/setup.h"
#include "utils/hash.h"

#include <math.h>
#include <stdlib.h>

/* A post that comes this soon after its init is the same visit to the library. */
#define REQUEST_ONE_VISIT_SECONDS 10e-6

/* ---- Requests ---- */

/* Sets what a fast-path call leaves alone. */
static void request_clear(tutti_request_t *request, ucc_team_h team)
{
    if (request->packing)
        tutti_packing_free(request->packing);
    request->packing        = NULL;
    request->team           = team;
    request->call.rank      = team->rank;
    request->call.size      = team->size;
    request->call.scale.run = NULL;
    request->call.weights   = NULL;
    request->set            = (tutti_rank_set_t){0, 1};
    request->tagged         = false;
    request->callback.cb    = NULL;
    request->timeout        = INFINITY;
    request->fault          = UCC_OK;
}

tutti_request_t *tutti_request_take(ucc_team_h team)
{
    if (!team->spare) {
        if (!(team->spare = calloc(1, sizeof(tutti_request_t)))) {
            tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a request");
            return NULL;
        }
        request_clear(team->spare, team);
    }
    team->spare->fast = false;
    return tutti_request_reuse(team);
}

void tutti_request_release(tutti_request_t *request)
{
    ucc_team_h team = request->team;
    request_clear(request, team);
    tutti_request_put(request);
    if (!team->context)
        tutti_team_collect(team);
}

void tutti_requests_free(ucc_team_h team)
{
    for (tutti_request_t *request = team->spare, *next; request; request = next) {
        next = request->next_spare;
        free(request->spans);
        free(request);
    }
}

ucc_status_t tutti_request_route(tutti_request_t *request)
{
    const tutti_route_t *route = tutti_request_find_route(request);
    request->call.can_pass     = route->remote;
    if (TUTTI_LIKELY(route->remote || (route->n_direct && !request->tagged) ||
                     (request->tagged && request->call.size == 1)))
        return UCC_OK;
    return tutti_fail(UCC_ERR_NOT_SUPPORTED, "%s: UCC_TLS and the TUNE settings leave no transport",
                      tutti_coll_name(request->call.type));
}

/* ---- Ending ---- */

/* Every call before the first one in the queue has ended. */
static inline void team_beat(ucc_team_h team)
{
    const tutti_request_t *first = TAILQ_FIRST(&team->ordered);
    const uint64_t         ended = first ? first->call.seq - 1 : team->seq;
    tutti_pulse_beat(team->pulse, ended);
    if (TUTTI_UNLIKELY(team->hierarchy))
        tutti_hierarchy_catch_up(team, ended);
}

TUTTI_COLD static void team_note_failure(ucc_team_h team, uint64_t seq)
{
    uint64_t *failed = reallocarray(team->failed, team->n_failed + 1, sizeof(*failed));
    if (failed) {
        team->failed                   = failed;
        team->failed[team->n_failed++] = seq;
    }
}

void tutti_request_skip(ucc_team_h team)
{
    team->untidy = true;
    team_note_failure(team, tutti_team_next_seq(team));
    team_beat(team);
}

static inline void request_publish(tutti_request_t *request, ucc_status_t status)
{
    if (request->tagged)
        request->sequence->last.status = status;
    else
        tutti_recorder_end(request->team->recorder, request->call.seq, status);
}

static inline void request_end(tutti_request_t *request, ucc_status_t status)
{
    ucc_team_h team = request->team;
    if (TUTTI_UNLIKELY(request->packing) && status == UCC_OK)
        status = tutti_packing_unpack(request->packing, &request->call);
    if (request->state != TUTTI_REQUEST_QUEUED)
        request_publish(request, status);
    if (request->tagged) {
        TAILQ_REMOVE(&team->tagged, request, entry);
    } else {
        if (TUTTI_UNLIKELY(status != UCC_OK) && team->hierarchy)
            tutti_hierarchy_failed(request, status);
        TAILQ_REMOVE(&team->ordered, request, entry);
        team_beat(team);
    }
    if (TUTTI_UNLIKELY(status != UCC_OK)) {
        team->untidy = true;
        if (!request->explained)
            tutti_request_explain(request);
        request->explained = false;
        if (request->tagged)
            tutti_sequence_note_failure(
                request->sequence,
                (tutti_record_t){request->call.seq, request->signature, status, 0});
        else
            team_note_failure(team, request->call.seq);
    }
    if (TUTTI_UNLIKELY(team->context->trace))
        tutti_trace_call(request, status);
    if (TUTTI_UNLIKELY(request->trigger.armed)) {
        request->call.after = NULL;
        tutti_trigger_release(&request->trigger);
    }
    if (request->callback.cb) {
        request->state   = TUTTI_REQUEST_ENDED;
        request->failure = status;
        STAILQ_INSERT_TAIL(&team->context->finished, request, finished_entry);
    } else {
        request->state = TUTTI_REQUEST_IDLE;
        TUTTI_RELEASE(request->user.status, status);
    }
}

/* A callback may call anything, finalize and progress included, so it runs outside the lock. */
void tutti_requests_call_back(ucc_context_h context)
{
    for (;;) {
        tutti_context_lock(context);
        tutti_request_t *request = STAILQ_FIRST(&context->finished);
        if (!request) {
            tutti_context_unlock(context);
            return;
        }
        const ucc_coll_callback_t callback = request->callback;
        const ucc_status_t        status   = request->failure;
        STAILQ_REMOVE_HEAD(&context->finished, finished_entry);
        request->state = TUTTI_REQUEST_IDLE;
        TUTTI_RELEASE(request->user.status, status);
        tutti_context_unlock(context);
        callback.cb(callback.data, status);
    }
}

static ucc_status_t request_abort(tutti_request_t *request, bool force)
{
    if (request->state == TUTTI_REQUEST_PLAN)
        return tutti_run_abort(request, force);
    if (request->state == TUTTI_REQUEST_HIERARCHY)
        return tutti_hierarchy_abort(request, force);
    if (request->state != TUTTI_REQUEST_DIRECT)
        return UCC_OK;
    const tutti_team_tl_t *tl = request->route->direct[request->stage];
    return tl->tl->coll_abort ? tl->tl->coll_abort(tl->state, &request->call) : UCC_OK;
}

void tutti_request_explain(tutti_request_t *request)
{
    if (!request->fault) /* That one's line is kept from its init. */
        tutti_error_save(request->error);
    request->explained = true;
}

void tutti_request_fail(tutti_request_t *request, ucc_status_t status)
{
    if (request->failure)
        return;
    if (!request->explained)
        tutti_request_explain(request);
    if (!request->whole && tutti_under_open_mpi(request->team->context)) {
        tutti_error_restore(request->error);
        tutti_open_mpi_abort();
    }
    request->failure = status;
    request->ask_at  = 0;
    if (request->state != TUTTI_REQUEST_QUEUED)
        request_publish(request, status); /* Our peers learn of it now, though we take a while. */
    else if (!request->trigger.ahead)     /* Or else its TL must abort it, in its turn. */
        request_end(request, status);
}

void tutti_requests_fail(ucc_team_h team, ucc_status_t (*report)(ucc_team_h))
{
    team->status = UCC_ERR_IO_ERROR;
    team->fast   = false;
    for (tutti_request_t *request = tutti_request_after(team, NULL), *next; request;
         request                  = next) {
        next = tutti_request_after(team, request);
        tutti_request_fail(request, report(team));
    }
}

void tutti_requests_abandon(ucc_team_h team)
{
    tutti_request_t *request;
    while ((request = tutti_request_after(team, NULL))) {
        request_abort(request, true);
        request_end(request, tutti_fail(UCC_ERR_INVALID_PARAM,
                                        "a running %s lost its context, "
                                        "which has been destroyed",
                                        tutti_coll_name(request->call.type)));
    }
}

/* ---- Running ---- */

/* Offers the call to its route's TLs from `stage` on, and then runs a plan. */
static inline ucc_status_t request_offer(tutti_request_t *request)
{
    const tutti_route_t *route = request->route;

    for (; request->stage < route->n_direct && !request->tagged; request->stage++) {
        const tutti_team_tl_t *tl = route->direct[request->stage];
        if (TUTTI_UNLIKELY(request->call.weights ||
                           (request->call.scale.run && !tl->tl->premultiplies)))
            continue;
        request->state             = TUTTI_REQUEST_DIRECT;
        request->polls             = tl->polls;
        const ucc_status_t verdict = tl->tl->coll_post(tl->state, &request->call);
        if (verdict != TUTTI_PASS)
            return verdict;
    }
    request->state = TUTTI_REQUEST_PLAN;
    if (!route->remote && request->call.size > 1)
        return tutti_fail(UCC_ERR_NO_RESOURCE, "%s: no transport takes this call; check UCC_TLS",
                          tutti_coll_name(request->call.type));
    return tutti_run_post(request, route->choice);
}

static inline void request_begin(tutti_request_t *request)
{
    ucc_team_h team = request->team;
    team->context->calls++;
    request->state = TUTTI_REQUEST_PLAN; /* With no run yet, so there is nothing to abort. */
    request->stage = 0;
    if (request->tagged)
        request->sequence->last = (tutti_record_t){
            .seq = request->call.seq, .signature = request->signature, .status = UCC_INPROGRESS};
    else
        tutti_recorder_start(team->recorder, request->call.seq, request->signature);
}

/* For a triggered call that has failed before its start. */
TUTTI_COLD static void request_begin_failed(tutti_request_t *request)
{
    request_begin(request);
    if (request->failure)
        request_publish(request, request->failure);
    if (request->trigger.ahead)
        request->state = TUTTI_REQUEST_DIRECT;
}

static inline ucc_status_t request_start(tutti_request_t *request)
{
    ucc_team_h   team   = request->team;
    ucc_status_t status = request->tagged ? UCC_OK : request->fault;

    request_begin(request);
    if (TUTTI_UNLIKELY(team->status != UCC_OK))
        return team->status;
    if (TUTTI_UNLIKELY(request->packing) && status == UCC_OK)
        status = tutti_packing_pack(request->packing, &request->call);
    if (TUTTI_UNLIKELY(team->hierarchy) && status == UCC_OK && tutti_hierarchy_takes(request))
        return tutti_hierarchy_post(request);
    return TUTTI_LIKELY(status == UCC_OK) ? request_offer(request) : status;
}

/* Follows up what the direct TL at `stage` has answered. */
static inline ucc_status_t request_pass_on(tutti_request_t *request, ucc_status_t verdict,
                                           bool *moved)
{
    if (TUTTI_LIKELY(verdict != TUTTI_PASS))
        return verdict;
    *moved = true;
    request->stage++;
    return request_offer(request);
}

static inline ucc_status_t request_test(tutti_request_t *request, bool *moved)
{
    if (request->state == TUTTI_REQUEST_PLAN)
        return tutti_run_test(request, moved);
    if (TUTTI_UNLIKELY(request->state == TUTTI_REQUEST_HIERARCHY))
        return tutti_hierarchy_test(request, moved);
    return request_pass_on(request, tutti_request_poll_direct(request, moved), moved);
}

/* Acts on the outcome of one step. Returns whether the request has ended. */
static bool request_conclude(tutti_request_t *request, ucc_status_t status, bool stirred,
                             bool *moved)
{
    if (TUTTI_UNLIKELY(status < 0)) {
        if (!request->failure)
            tutti_request_fail(request, tutti_watchdog_explain(request, status));
        const bool held = tutti_now() < request->hold_until;
        status          = request_abort(request, false) == UCC_INPROGRESS || held ? UCC_INPROGRESS
                                                                                  : request->failure;
    }
    if (status != UCC_INPROGRESS) {
        request_end(request, status);
        return *moved = true;
    }
    if (stirred) {
        request->since = 0;
        *moved         = true;
    }
    if (TUTTI_UNLIKELY(request->team->context->trace))
        tutti_trace_wait(request, stirred);
    request->team->context->wanted |= request->polls;
    return false;
}

/* Takes a request that is first in its order as far as it goes. Returns whether it has ended. */
static bool request_advance(tutti_request_t *request, bool *moved)
{
    ucc_status_t status  = request->failure;
    bool         stirred = request->state == TUTTI_REQUEST_QUEUED;

    if (TUTTI_UNLIKELY(request->trigger.armed) && stirred) {
        if (!status && request->team->status == UCC_OK &&
            (status = tutti_trigger_test(&request->trigger)) == UCC_INPROGRESS)
            return false;
        if (status)
            request_begin_failed(request);
    }
    if (TUTTI_LIKELY(!status))
        status = stirred ? request_start(request) : request_test(request, &stirred);
    return request_conclude(request, status, stirred, moved);
}

void tutti_request_resume(tutti_request_t *request, ucc_status_t verdict)
{
    bool moved = false;
    request_conclude(request, request_pass_on(request, verdict, &moved), true, &moved);
}

/* Calls with one tag and active set match in order. */
static bool request_may_start(const tutti_request_t *request)
{
    const tutti_request_t *earlier = TAILQ_FIRST(&request->team->tagged);
    while (earlier != request && earlier->sequence != request->sequence)
        earlier = TAILQ_NEXT(earlier, entry);
    return earlier == request;
}

bool tutti_team_advance(ucc_team_h team, bool *moved)
{
    tutti_request_t *request, *next;
    if (TUTTI_UNLIKELY(team->status == UCC_INPROGRESS)) {
        *moved |= tutti_setup_advance(team);
        team->context->wanted = UINT32_MAX;
        return team->status == UCC_INPROGRESS;
    }
    while ((request = TAILQ_FIRST(&team->ordered)) && request_advance(request, moved))
        ;
    if (TUTTI_UNLIKELY(request && request->call.after))
        tutti_ahead_advance(team, moved);
    for (request = TAILQ_FIRST(&team->tagged); request; request = next) {
        next = TAILQ_NEXT(request, entry);
        if (request->state != TUTTI_REQUEST_QUEUED || request_may_start(request))
            request_advance(request, moved);
    }
    return !TAILQ_EMPTY(&team->ordered) || !TAILQ_EMPTY(&team->tagged);
}

void tutti_request_post(tutti_request_t *request)
{
    ucc_team_h team  = request->team;
    bool       moved = false;

    request->user.status = UCC_INPROGRESS;
    request->state       = TUTTI_REQUEST_QUEUED;
    request->failure     = UCC_OK;
    request->polls       = 0;
    request->since = request->hold_until = 0;
    if (TUTTI_UNLIKELY(team->saw_gpu)) {
        const double now = tutti_now();
        if (now > request->call.entered + REQUEST_ONE_VISIT_SECONDS)
            request->call.entered = now;
    }
    if (TUTTI_UNLIKELY(!isinf(request->timeout)))
        request->deadline = tutti_now() + request->timeout;
    if (TUTTI_UNLIKELY(team->context->trace))
        tutti_trace_post(request);
    if (request->tagged) {
        request->call.seq = ++request->sequence->seq;
        TAILQ_INSERT_TAIL(&team->tagged, request, entry);
    } else {
        request->call.seq = tutti_team_next_seq(team);
        TAILQ_INSERT_TAIL(&team->ordered, request, entry);
    }
    const bool first =
        request->tagged ? request_may_start(request) : TAILQ_FIRST(&team->ordered) == request;
    if (!first || !request_advance(request, &moved))
        tutti_team_wake(team);
}

/* ---- Parts of a call that goes through the hierarchy ---- */

tutti_request_t *tutti_part_create(tutti_request_t *whole, ucc_team_h subteam,
                                   const tutti_call_t *call)
{
    tutti_request_t *part = tutti_request_take(subteam);
    if (!part)
        return NULL;
    part->whole        = whole;
    part->timeout      = whole->timeout; /* So that it stages. Only the whole is watched. */
    part->signature    = whole->signature;
    part->call         = *call;
    part->call.seq     = tutti_team_next_seq(subteam);
    part->call.check   = (uint32_t)tutti_hash(whole->call.seq, whole->call.check);
    part->call.entered = whole->call.entered;
    part->call.after   = NULL;
    part->fault        = tutti_request_route(part);
    part->state        = TUTTI_REQUEST_QUEUED;
    part->failure      = UCC_OK;
    part->polls        = 0;
    TAILQ_INSERT_TAIL(&subteam->ordered, part, entry);
    return part;
}

ucc_status_t tutti_part_advance(tutti_request_t *part, bool *moved)
{
    request_advance(part, moved);
    return part->failure                       ? part->failure
           : part->state == TUTTI_REQUEST_IDLE ? UCC_OK
                                               : UCC_INPROGRESS;
}

bool tutti_part_abort(tutti_request_t *part, bool force)
{
    if (part->state != TUTTI_REQUEST_IDLE) {
        tutti_request_fail(part, force ? UCC_ERR_INVALID_PARAM : part->whole->failure);
        part->team->context->wanted |= part->polls;
        if (request_abort(part, force) == UCC_INPROGRESS && !force)
            return false;
        request_end(part, part->failure);
    }
    tutti_request_release(part);
    return true;
}

void tutti_part_omit(ucc_team_h subteam, tutti_signature_t signature, ucc_status_t status)
{
    tutti_recorder_start(subteam->recorder, subteam->seq + 1, signature);
    tutti_recorder_end(subteam->recorder, subteam->seq + 1, status);
    if (status != UCC_OK) {
        tutti_request_skip(subteam);
        return;
    }
    tutti_team_next_seq(subteam);
    team_beat(subteam);
}
