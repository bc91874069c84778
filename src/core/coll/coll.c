/* The path of a call: init, post, progress and finalize. */
#include "core/coll/ahead.h"
#include "core/coll/args.h"
#include "core/coll/run.h"
#include "core/coll/sequence.h"
#include "core/fault/watchdog.h"
#include "core/mem/buffers.h"
#include "core/open_mpi.h"

#include <ucc/api/tutti_ext.h>

#include <math.h>
#include <time.h>

/* Empty polls before a waiter with a core of its own yields: about 100 us. */
#define COLL_PATIENCE 2048
/* Polls in one progress call, while each moves a call on. A client may yield between two calls, and
 * one poll reads only one segment from a socket. */
#define COLL_STREAK 32

static inline void context_leave(ucc_context_h context)
{
    const bool due = !STAILQ_EMPTY(&context->finished);
    tutti_context_unlock(context);
    if (due)
        tutti_requests_call_back(context);
}

/* ---- The fast path ----
 *
 * A fast-path call that is alone on a plain team needs none of the tests in request.c while its
 * first TL serves it. As soon as anything else happens, it is handed over to them. */

static inline bool fast_init(const ucc_coll_args_t *args, ucc_team_h team)
{
    tutti_request_t *request = team->spare;
    return team->fast && request &&
           !(args->mask & (TUTTI_FIELDS_TAGGED | UCC_COLL_ARGS_FIELD_CB)) &&
           tutti_args_read_fast(request, args) &&
           (request->fast = tutti_request_find_route(request)->n_direct);
}

static inline void fast_end(tutti_request_t *request, ucc_team_h team)
{
    const uint64_t seq = request->call.seq;
    tutti_recorder_end(team->recorder, seq, UCC_OK);
    tutti_pulse_beat(team->pulse, seq);
    request->state = TUTTI_REQUEST_IDLE;
    TUTTI_RELEASE(request->user.status, UCC_OK);
}

static inline void fast_post(tutti_request_t *request, ucc_team_h team)
{
    const tutti_team_tl_t *tl = request->route->direct[0];

    team->context->calls++;
    tutti_recorder_start(team->recorder, request->call.seq = tutti_team_next_seq(team),
                         request->signature);
    const ucc_status_t verdict = tl->tl->coll_post(tl->state, &request->call);
    if (verdict == UCC_OK) {
        fast_end(request, team);
        return;
    }
    request->user.status = UCC_INPROGRESS;
    request->state       = TUTTI_REQUEST_DIRECT;
    request->failure     = UCC_OK;
    request->stage       = 0;
    request->since = request->hold_until    = 0;
    team->context->wanted |= request->polls = tl->polls;
    TAILQ_INSERT_TAIL(&team->ordered, request, entry);
    tutti_team_wake(team);
    if (TUTTI_UNLIKELY(verdict != UCC_INPROGRESS))
        tutti_request_resume(request, verdict);
}

/* As tutti_team_advance. */
static inline bool fast_advance(ucc_team_h team, bool *moved)
{
    tutti_request_t *request = TAILQ_FIRST(&team->ordered);
    bool             stirred = false;
    if (!team->fast || !request || !request->fast || request->state != TUTTI_REQUEST_DIRECT ||
        request->failure || request->trigger.armed || request->call.seq != team->seq ||
        !TAILQ_EMPTY(&team->tagged))
        return tutti_team_advance(team, moved);

    const ucc_status_t verdict = tutti_request_poll_direct(request, &stirred);
    *moved |= stirred || verdict != UCC_INPROGRESS;
    if (verdict == UCC_OK) {
        TAILQ_INIT(&team->ordered);
        fast_end(request, team);
        return false;
    }
    if (stirred)
        request->since = 0;
    team->context->wanted |= request->polls;
    if (TUTTI_UNLIKELY(verdict != UCC_INPROGRESS))
        tutti_request_resume(request, verdict);
    return true;
}

/* ---- The API ---- */

/* A call that is refused still takes its place, so that peers that have made it fail. */
TUTTI_COLD static void coll_skip(ucc_team_h team, bool tagged, tutti_sequence_t *sequence)
{
    if (!tagged)
        tutti_request_skip(team);
    else if (sequence)
        tutti_sequence_note_failure(
            sequence, (tutti_record_t){.seq = ++sequence->seq, .status = UCC_ERR_INVALID_PARAM});
    team->untidy = true;
}

static ucc_status_t coll_read(const ucc_coll_args_t *args, ucc_team_h team,
                              tutti_request_t *request)
{
    if (TUTTI_UNLIKELY(team->saw_gpu))
        request->call.entered = tutti_now();
    ucc_status_t status = tutti_args_read(request, args);
    if (TUTTI_UNLIKELY(status != UCC_OK) || (status = tutti_request_route(request)) != UCC_OK)
        return status;
    if (TUTTI_UNLIKELY(request->call.src.mem_type != UCC_MEMORY_TYPE_HOST ||
                       request->call.dst.mem_type != UCC_MEMORY_TYPE_HOST))
        team->saw_gpu = true;
    team->fast &= !team->saw_gpu;
    if (TUTTI_UNLIKELY(request->tagged) && !(request->sequence = tutti_sequence_for(team, args)))
        return UCC_ERR_NO_MEMORY;
    if (args->mask & UCC_COLL_ARGS_FIELD_CB)
        request->callback = args->cb;
    request->fast = !request->tagged && isinf(request->timeout) && !request->callback.cb &&
                    !request->packing && !request->fault && request->route->n_direct;
    if (TUTTI_LIKELY(!request->fault))
        return UCC_OK;
    tutti_error_save(request->error);
    if (team->size == 1 ||
        (request->tagged &&
         !tutti_buffers_replace(&request->call, request->spans, &request->packing)))
        return request->fault;
    return UCC_OK;
}

TUTTI_NOINLINE static ucc_status_t coll_init(const ucc_coll_args_t *args, ucc_coll_req_h *result,
                                             ucc_team_h team)
{
    /* On a team that has lost a member, the request fails instead: a client would fall back. */
    if (!team->routes[0])
        return tutti_open_mpi_is_hollow(team) ? UCC_ERR_NOT_SUPPORTED
                                              : tutti_team_refuse(team, "ucc_collective_init");
    tutti_request_t   *request = tutti_request_take(team);
    const ucc_status_t status  = request ? coll_read(args, team, request) : UCC_ERR_NO_MEMORY;
    if (TUTTI_LIKELY(status == UCC_OK)) {
        *result = &request->user;
        return UCC_OK;
    }
    if (status == UCC_ERR_NO_MEMORY) /* Other refusals follow from what all ranks share. */
        tutti_open_mpi_guard(&team->context->lib->variables, status);
    team->context->refused++;
    const bool tagged = args->mask & TUTTI_FIELDS_TAGGED;
    coll_skip(team, tagged, tagged ? tutti_sequence_for(team, args) : NULL);
    if (request)
        tutti_request_release(request);
    return status;
}

ucc_status_t ucc_collective_init(ucc_coll_args_t *args, ucc_coll_req_h *result, ucc_team_h team)
{
    if (TUTTI_UNLIKELY(!team || !team->context))
        return tutti_team_refuse(team, "ucc_collective_init");
    if (TUTTI_UNLIKELY(!args || !result))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_collective_init: an argument is NULL");
    ucc_status_t status = UCC_OK;

    tutti_context_lock(team->context);
    TUTTI_PREFETCH_WRITE(team->next_write);
    if (TUTTI_LIKELY(fast_init(args, team)))
        *result = &tutti_request_reuse(team)->user;
    else
        status = coll_init(args, result, team);
    tutti_context_unlock(team->context);
    return status;
}

TUTTI_COLD static ucc_status_t coll_misuse(const tutti_request_t *request, const char *caller)
{
    return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: the request %s", caller,
                      !request                                ? "is NULL"
                      : request->state == TUTTI_REQUEST_SPARE ? "has been finalized"
                                                              : "is still running");
}

ucc_status_t ucc_collective_post(ucc_coll_req_h handle)
{
    tutti_request_t *request = (tutti_request_t *)handle;
    if (TUTTI_UNLIKELY(!request))
        return coll_misuse(request, "ucc_collective_post");
    ucc_team_h    team    = request->team;
    ucc_context_h context = team->context;
    ucc_status_t  status  = UCC_OK;
    if (TUTTI_UNLIKELY(!context || team->destroyed))
        return tutti_team_refuse(team, "ucc_collective_post");

    tutti_context_lock(context);
    if (TUTTI_UNLIKELY(request->state != TUTTI_REQUEST_IDLE))
        status = coll_misuse(request, "ucc_collective_post");
    else if (TUTTI_LIKELY(request->fast && team->fast && TAILQ_EMPTY(&team->ordered)))
        fast_post(request, team);
    else
        tutti_request_post(request);
    context_leave(context);
    return status;
}

ucc_status_t ucc_collective_triggered_post(ucc_ee_h engine, ucc_ev_t *event)
{
    static const char caller[] = "ucc_collective_triggered_post";
    if (!engine || !event || event->ev_type != UCC_EVENT_COMPUTE_COMPLETE)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "%s: it takes an engine and a UCC_EVENT_COMPUTE_COMPLETE", caller);
    tutti_request_t *request = (tutti_request_t *)event->req;
    if (!request)
        return coll_misuse(request, caller);
    ucc_context_h context = request->team->context;
    ucc_status_t  status;
    if (!context || request->team->destroyed)
        return tutti_team_refuse(request->team, caller);

    tutti_context_lock(context);
    if (request->state != TUTTI_REQUEST_IDLE)
        status = coll_misuse(request, caller);
    else if ((status = tutti_trigger_arm(&request->trigger, engine, event->req)) == UCC_OK)
        tutti_request_post(request);
    else
        coll_skip(request->team, request->tagged, request->sequence);
    context_leave(context);
    return status;
}

ucc_status_t tutti_collective_post_after(ucc_coll_req_h handle, const tutti_mark_t *after)
{
    tutti_request_t *request = (tutti_request_t *)handle;
    if (!request)
        return coll_misuse(request, __func__);
    if (!after)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: the mark is NULL", __func__);
    ucc_team_h    team    = request->team;
    ucc_context_h context = team->context;
    ucc_status_t  status  = UCC_OK;
    bool          moved;
    if (!context || team->destroyed)
        return tutti_team_refuse(team, __func__);

    tutti_context_lock(context);
    if (request->state == TUTTI_REQUEST_IDLE) {
        request->trigger    = (tutti_trigger_t){.armed = true, .start = *after};
        request->call.after = &request->trigger.start;
        tutti_request_post(request);
        tutti_ahead_advance(team, &moved);
    } else {
        status = coll_misuse(request, __func__);
    }
    context_leave(context);
    return status;
}

ucc_status_t ucc_collective_init_and_post(ucc_coll_args_t *args, ucc_coll_req_h *request,
                                          ucc_team_h team)
{
    const ucc_status_t status = ucc_collective_init(args, request, team);
    return status == UCC_OK ? ucc_collective_post(*request) : status;
}

TUTTI_NOINLINE static ucc_status_t coll_finalize(tutti_request_t *request)
{
    ucc_context_h context = request ? request->team->context : NULL;
    ucc_status_t  status  = UCC_OK;

    if (context)
        tutti_context_lock(context);
    if (TUTTI_LIKELY(request && request->state == TUTTI_REQUEST_IDLE))
        tutti_request_release(request);
    else
        status = coll_misuse(request, "ucc_collective_finalize");
    if (context)
        tutti_context_unlock(context);
    return status;
}

ucc_status_t ucc_collective_finalize(ucc_coll_req_h handle)
{
    tutti_request_t *request = (tutti_request_t *)handle;
    if (TUTTI_UNLIKELY(!request || !request->team->context || request->team->context->threaded ||
                       !request->fast || request->state != TUTTI_REQUEST_IDLE))
        return coll_finalize(request);
    tutti_request_put(request);
    return UCC_OK;
}

const char *tutti_request_error(ucc_coll_req_h handle)
{
    const tutti_request_t *request = (const tutti_request_t *)handle;
    return request && TUTTI_ACQUIRE(request->user.status) < 0 ? request->error : "";
}

typedef enum { PROGRESS_IDLE, PROGRESS_DONE, PROGRESS_GO_ON, PROGRESS_YIELD } progress_t;

static inline progress_t context_progress(ucc_context_h context)
{
    tutti_context_lock(context);
    bool moved      = context->wanted && tutti_context_poll(context, context->wanted);
    context->wanted = 0;
    for (ucc_team_h team = TAILQ_FIRST(&context->busy), next; team; team = next) {
        const bool busy = fast_advance(team, &moved);
        next            = TAILQ_NEXT(team, busy_entry);
        if (!busy) {
            TAILQ_REMOVE(&context->busy, team, busy_entry);
            team->busy = false;
        }
    }
    const bool waiting = !TAILQ_EMPTY(&context->busy);
    if (waiting || !moved) {
        /* The coarse clock is read without a system call, and steps every few milliseconds. */
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
        if (TUTTI_UNLIKELY(now.tv_nsec != context->tick)) {
            context->tick = now.tv_nsec;
            tutti_watchdog_tick(context);
        }
    }
    context->idle_polls = waiting && !moved ? context->idle_polls + 1 : 0;
    const bool yield    = context->idle_polls > (context->crowded ? 0 : COLL_PATIENCE);
    context_leave(context);
    if (moved)
        return waiting ? PROGRESS_GO_ON : PROGRESS_DONE;
    return yield ? PROGRESS_YIELD : PROGRESS_IDLE;
}

ucc_status_t ucc_context_progress(ucc_context_h context)
{
    if (TUTTI_UNLIKELY(!context))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_context_progress: the context is NULL");
    if (TUTTI_UNLIKELY(context->forked))
        return UCC_OK;

    progress_t next = PROGRESS_GO_ON;
    for (unsigned polls = 0; next == PROGRESS_GO_ON && polls < COLL_STREAK; polls++) {
        if ((next = context_progress(context)) == PROGRESS_YIELD) {
            sched_yield();
            next = context_progress(context); /* What we waited for has usually happened by now. */
        }
    }
    return UCC_OK;
}

int tutti_context_advance(ucc_context_h context)
{
    const progress_t next = context && !context->forked ? context_progress(context) : PROGRESS_IDLE;
    return next == PROGRESS_DONE || next == PROGRESS_GO_ON;
}
