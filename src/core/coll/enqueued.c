/* A plain enqueued call has no request that runs, so only its team learns of a failure. Two kinds
 * do have one: a triggered post, and a posted call that joins its peers' kernels. */
#include "core/coll/enqueued.h"

#include "core/coll/transfer.h"
#include "core/mem/buffers.h"

#include <inttypes.h>
#include <stdio.h>

const tutti_team_tl_t *tutti_enqueued_tl(ucc_team_h team)
{
    if (tutti_enqueued_needs_proxy(team))
        return TUTTI_ACQUIRE(team->proxied); /* Partner: tutti_proxy_open. */
    for (unsigned i = 0; team->routes[0] && i < team->context->n_transports; i++)
        if (team->tls[i].tl && team->tls[i].tl->stream_enqueue)
            return &team->tls[i];
    return NULL;
}

/* ---- Failures ---- */

static ucc_status_t enqueued_say_mismatch(ucc_team_h team, const tutti_stream_fault_t *fault)
{
    const tutti_signature_t ours   = {.what = fault->ours[0], .bytes = fault->ours[1]};
    const tutti_signature_t theirs = {.what = fault->theirs[0], .bytes = fault->theirs[1]};
    char                    our_text[TUTTI_CALL_TEXT], their_text[TUTTI_CALL_TEXT];
    return tutti_team_error(team, UCC_ERR_INVALID_PARAM,
                            "ranks disagree on an enqueued call: rank %u called %s; %s called %s%s",
                            tutti_job_rank(team, fault->rank),
                            tutti_signature_text(team, ours, our_text),
                            tutti_rank_text(team, fault->peer, TUTTI_RANK_PROCESS).text,
                            tutti_signature_text(team, theirs, their_text),
                            ours.what == theirs.what && ours.bytes == theirs.bytes
                                ? ", with other counts or after other failed calls"
                                : "");
}

ucc_status_t tutti_enqueued_say(ucc_team_h team, const tutti_stream_fault_t *fault,
                                const char *reason)
{
    const uint32_t          rank = tutti_job_rank(team, fault->rank);
    const tutti_rank_text_t peer =
        tutti_rank_text(team, fault->peer, TUTTI_RANK_OF_TEAM | TUTTI_RANK_PROCESS);
    char tags[64] = "";
    switch (fault->kind) {
    case TUTTI_STREAM_MISMATCH:
        return enqueued_say_mismatch(team, fault);
    case TUTTI_STREAM_COUNTS:
        if (fault->ours[0] != fault->theirs[0])
            snprintf(tags, sizeof(tags), ", with tag %" PRIu64 " and not %" PRIu64,
                     fault->theirs[0], fault->ours[0]);
        return tutti_team_error(team, UCC_ERR_INVALID_PARAM,
                                "ranks disagree on an enqueued call: rank %u expects %" PRIu64
                                " bytes, but %s sends %" PRIu64 "%s",
                                rank, fault->ours[1], peer.text, fault->theirs[1], tags);
    case TUTTI_STREAM_TIMED_OUT:
        if (fault->peer == fault->rank)
            return tutti_team_error(team, UCC_ERR_TIMED_OUT,
                                    "an enqueued call has timed out after %g s: the stream of "
                                    "rank %u has not come to it",
                                    (double)fault->ours[0] * 1e-9, rank);
        return tutti_team_error(team, UCC_ERR_TIMED_OUT,
                                "an enqueued call has timed out after %g s: rank %u waited for %s",
                                (double)fault->ours[0] * 1e-9, rank, peer.text);
    case TUTTI_STREAM_OVERLAP:
        return tutti_team_error(team, UCC_ERR_INVALID_PARAM,
                                "two enqueued calls of a team ran at once on rank %u: a graph's "
                                "stream must wait for the team's other calls, and theirs for it",
                                rank);
    case TUTTI_STREAM_EXPLAINED:
        tutti_error_restore(reason);
        return (ucc_status_t) - (int)fault->ours[0];
    case TUTTI_STREAM_ABORTED:
        return tutti_team_error(team, UCC_ERR_IO_ERROR, "%s has aborted it: %s", peer.text, reason);
    default:
        return tutti_team_error(team, UCC_ERR_IO_ERROR, "%s has %s, so its enqueued calls fail",
                                peer.text, fault->kind == TUTTI_STREAM_DIED ? "died" : "left");
    }
}

ucc_status_t tutti_enqueued_report(ucc_team_h team, bool foreseen)
{
    const tutti_team_tl_t      *tl     = team->streams;
    const char                 *reason = NULL;
    const tutti_stream_fault_t *fault =
        tl ? tl->tl->stream_fault(tl->state, foreseen, &reason) : NULL;
    return fault ? tutti_enqueued_say(team, fault, reason) : UCC_OK;
}

bool tutti_enqueued_poll(ucc_team_h team)
{
    /* Partner: enqueue_begin. */
    const tutti_team_tl_t *tl = TUTTI_ACQUIRE(team->streams);
    const char            *reason;
    if (!tl || team->context->forked || team->destroyed)
        return false;
    const bool busy = tl->tl->stream_busy(tl->state);
    if (!tl->tl->stream_fault(tl->state, false, &reason) ||
        TUTTI_ACQUIRE(team->detached.status) != UCC_OK)
        return busy;
    tutti_context_lock(team->context);
    const bool first = team->detached.status == UCC_OK;
    if (first) {
        const ucc_status_t status = tutti_enqueued_report(team, false);
        tutti_error_save(team->detached.error);
        TUTTI_RELEASE(team->detached.status, status); /* Partner: tutti_team_wait. */
    }
    tutti_context_unlock(team->context);
    if (first)
        tutti_team_abort(team, team->detached.error);
    return busy;
}

void tutti_enqueued_abort(ucc_team_h team, const char *reason)
{
    const tutti_team_tl_t *tl =
        TUTTI_ACQUIRE(team->status) == UCC_INPROGRESS ? NULL : tutti_enqueued_tl(team);
    if (tl)
        tl->tl->stream_abort(tl->state, reason);
}

/* ---- Requests ---- */

tutti_stream_call_t tutti_enqueued_describe(tutti_request_t *request, uint64_t seq,
                                            uint32_t history)
{
    tutti_stream_call_t call = {.call        = &request->call,
                                .signature   = {request->signature.what, request->signature.bytes},
                                .timeout     = request->timeout,
                                .is_transfer = tutti_request_is_transfer(request),
                                .late_after  = request->team->context->settings->late_after};
    if (call.is_transfer) {
        call.peer = request->transfer->rank;
        call.tag  = request->transfer->tag;
    } else {
        request->call.seq   = seq;
        request->call.check = request->check ^ history;
    }
    return call;
}

ucc_status_t tutti_enqueued_launch(tutti_request_t *request, const tutti_stream_call_t *call,
                                   void *stream)
{
    const tutti_team_tl_t *tl = request->team->streams;
    bool                   captures;
    const ucc_status_t     status = tl->tl->stream_enqueue(tl->state, call, 1, stream, &captures);
    if (status != UCC_OK) { /* Our peers' kernels must not wait for ours. */
        tutti_enqueued_abort(request->team, tutti_last_error());
        return status;
    }
    request->trigger.armed = true;
    TUTTI_RELEASE(request->trigger.ahead, TUTTI_AHEAD_ENQUEUED);
    return UCC_OK;
}

bool tutti_enqueued_host_needs_gpu(const tutti_request_t *request)
{
    for (const tutti_request_t *earlier         = TAILQ_FIRST(&request->team->ordered);
         earlier && earlier != request; earlier = TAILQ_NEXT(earlier, entry)) {
        if (!tutti_enqueued_is_launched(earlier) && tutti_buffers_on_gpu(&earlier->call))
            return true;
    }
    return false;
}

static ucc_status_t enqueued_join(tutti_request_t *request)
{
    if (tutti_enqueued_host_needs_gpu(request))
        return UCC_INPROGRESS;
    ucc_team_h          team = request->team;
    tutti_stream_call_t call =
        tutti_enqueued_describe(request, request->call.seq, request->history);
    call.end               = &request->trigger.end;
    request->trigger.start = (tutti_mark_t){0};
    ucc_status_t status    = tutti_enqueued_report(team, true);
    if (status == UCC_OK)
        status = team->streams->tl->stream_prepare(team->streams->state, &call, NULL, NULL);
    if (status == UCC_ERR_NOT_SUPPORTED)
        return tutti_team_error(team, UCC_ERR_INVALID_PARAM,
                                "a peer has enqueued a call that rank %u cannot run on its GPU",
                                tutti_job_rank(team, team->rank));
    return status == UCC_OK ? tutti_enqueued_launch(request, &call, NULL) : status;
}

ucc_status_t tutti_enqueued_test(tutti_request_t *request, bool *moved)
{
    ucc_status_t status;
    if (!tutti_enqueued_is_launched(request)) {
        if ((status = tutti_enqueued_verdict(request->team, request->call.seq)) != UCC_OK ||
            (status = enqueued_join(request)) != UCC_OK)
            return status;
        *moved = true;
    }
    request->since = 0; /* Its peers' hosts have moved on, so their recorders say nothing of it. */
    status         = tutti_mark_test(&request->trigger.end);
    return status == UCC_OK ? tutti_enqueued_report(request->team, false) : status;
}

/* A kernel that starts after its mark sees the abort, and touches nothing. */
ucc_status_t tutti_enqueued_cancel(const tutti_request_t *request)
{
    if (!tutti_enqueued_is_launched(request))
        return UCC_OK;
    tutti_enqueued_abort(request->team, request->error);
    return tutti_mark_test(&request->trigger.start) == UCC_OK &&
                   tutti_mark_test(&request->trigger.end) == UCC_INPROGRESS
               ? UCC_INPROGRESS
               : UCC_OK;
}
