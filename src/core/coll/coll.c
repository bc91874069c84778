/* The path of a call: init, post and finalize. */
#include "core/coll/ahead.h"
#include "core/coll/args.h"
#include "core/coll/enqueue.h"
#include "core/coll/fast.h"
#include "core/coll/open_mpi.h"
#include "core/coll/transfer.h"
#include "core/mem/buffers.h"

#include <ucc/api/tutti_ext.h>

#include <math.h>

/* A collective that is refused still takes its place, so that peers that have made it fail. */
TUTTI_COLD static void coll_skip(ucc_team_h team, bool tagged, tutti_sequence_t *sequence)
{
    if (!tagged || (sequence && sequence->key.kind == TUTTI_KEY_TAGGED))
        tutti_request_skip(team, sequence);
}

static ucc_status_t coll_read(const ucc_coll_args_t *args, ucc_team_h team,
                              tutti_request_t *request)
{
    if (TUTTI_UNLIKELY(team->saw_gpu))
        request->call.entered = tutti_now();
    ucc_status_t status = tutti_args_read(request, args);
    if (TUTTI_UNLIKELY(status != UCC_OK) || (status = tutti_request_route(request)) != UCC_OK)
        return status;
    if (TUTTI_UNLIKELY(tutti_buffers_on_gpu(&request->call)))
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
    return team->size == 1 ? request->fault : UCC_OK;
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
    if (TUTTI_LIKELY(tutti_fast_init(args, team)))
        *result = &tutti_request_reuse(team)->user;
    else
        status = coll_init(args, result, team);
    tutti_context_unlock(team->context);
    return status;
}

static ucc_status_t transfer_init(ucc_coll_type_t type, const tutti_transfer_args_t *args,
                                  ucc_coll_req_h *result, ucc_team_h team, const char *caller)
{
    if (TUTTI_UNLIKELY(!team || !team->context || !team->routes[0]))
        return tutti_team_refuse(team, caller);
    if (TUTTI_UNLIKELY(!args || !result))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: an argument is NULL", caller);

    tutti_context_lock(team->context);
    tutti_request_t   *request = tutti_request_take(team);
    const ucc_status_t status =
        request ? tutti_transfer_read(request, type, args) : UCC_ERR_NO_MEMORY;
    if (status == UCC_OK)
        *result = &request->user;
    else if (request)
        tutti_request_release(request);
    tutti_context_unlock(team->context);
    return status;
}

ucc_status_t tutti_send_init(const tutti_transfer_args_t *args, ucc_coll_req_h *request,
                             ucc_team_h team)
{
    return transfer_init(TUTTI_CALL_SEND, args, request, team, __func__);
}

ucc_status_t tutti_recv_init(const tutti_transfer_args_t *args, ucc_coll_req_h *request,
                             ucc_team_h team)
{
    return transfer_init(TUTTI_CALL_RECV, args, request, team, __func__);
}

ucc_status_t tutti_recv_result(ucc_coll_req_h handle, uint32_t *rank, size_t *bytes)
{
    const tutti_request_t *request = (const tutti_request_t *)handle;
    if (!request || TUTTI_ACQUIRE(request->user.status) != UCC_OK ||
        request->call.type != TUTTI_CALL_RECV)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "%s: the request is no receive that has ended well", __func__);
    if (rank)
        *rank = request->transfer->message.header.key.source;
    if (bytes)
        *bytes = request->transfer->message.got_bytes;
    return UCC_OK;
}

TUTTI_COLD static ucc_status_t coll_misuse(const tutti_request_t *request, const char *caller)
{
    return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: the request %s", caller,
                      !request                                ? "is NULL"
                      : request->state == TUTTI_REQUEST_SPARE ? "has been finalized"
                      : request->detached                     ? "has been detached"
                                                              : "is still running");
}

/* Every kind of post. A call waits for the engine or the mark, if it has one. */
static ucc_status_t coll_post(tutti_request_t *request, ucc_ee_h engine, const tutti_mark_t *after,
                              const char *caller)
{
    ucc_status_t status = UCC_OK;
    bool         moved;
    if (request->state != TUTTI_REQUEST_IDLE || request->detached)
        return coll_misuse(request, caller);
    if (tutti_request_is_transfer(request) &&
        (status = tutti_transfer_find_sequence(request, engine || after)) != UCC_OK)
        return status;
    if (engine && (status = tutti_enqueue_triggered(request, engine)) == TUTTI_PASS)
        status = tutti_trigger_arm(&request->trigger, engine, &request->user);
    if (status != UCC_OK) {
        coll_skip(request->team, request->tagged, request->sequence);
        return status;
    }
    if (after) {
        request->trigger    = (tutti_trigger_t){.armed = true, .start = *after};
        request->call.after = &request->trigger.start;
    }
    ucc_team_h team = request->team;
    tutti_schedule_post(request);
    if (after)
        tutti_ahead_advance(team, &moved);
    return UCC_OK;
}

static TUTTI_INLINE ucc_status_t coll_enter_post(ucc_coll_req_h handle, ucc_ee_h engine,
                                                 const tutti_mark_t *after, const char *caller)
{
    tutti_request_t *request = (tutti_request_t *)handle;
    if (TUTTI_UNLIKELY(!request))
        return coll_misuse(request, caller);
    ucc_team_h    team    = request->team;
    ucc_context_h context = team->context;
    ucc_status_t  status  = UCC_OK;
    if (TUTTI_UNLIKELY(!context || team->destroyed))
        return tutti_team_refuse(team, caller);

    tutti_context_lock(context);
    if (TUTTI_LIKELY(!engine && !after && request->state == TUTTI_REQUEST_IDLE && request->fast &&
                     team->fast && TAILQ_EMPTY(&team->ordered)))
        tutti_fast_post(request, team);
    else
        status = coll_post(request, engine, after, caller);
    if (TUTTI_UNLIKELY(context->thread.running) && team->busy &&
        (context->thread.idle || request->callback.cb || engine || after))
        tutti_doorbell_ring_own(context);
    tutti_context_leave(context);
    return status;
}

ucc_status_t ucc_collective_post(ucc_coll_req_h request)
{
    return coll_enter_post(request, NULL, NULL, __func__);
}

ucc_status_t ucc_collective_triggered_post(ucc_ee_h engine, ucc_ev_t *event)
{
    if (!engine || !event || event->ev_type != UCC_EVENT_COMPUTE_COMPLETE)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "%s: it takes an engine and a UCC_EVENT_COMPUTE_COMPLETE", __func__);
    const ucc_status_t status = tutti_enqueue_captured(event->req, engine);
    return status == TUTTI_PASS ? coll_enter_post(event->req, engine, NULL, __func__) : status;
}

ucc_status_t tutti_collective_post_after(ucc_coll_req_h request, const tutti_mark_t *after)
{
    if (request && !after)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: the mark is NULL", __func__);
    return coll_enter_post(request, NULL, after, __func__);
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
    if (request && request->detached && request->holders &&
        (--request->holders || request->state != TUTTI_REQUEST_IDLE))
        status = UCC_OK; /* Its callback frees it. */
    else if (TUTTI_LIKELY(request && request->state == TUTTI_REQUEST_IDLE))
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
