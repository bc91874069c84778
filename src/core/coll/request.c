/* Where requests come from, and how they end. */
#include "core/coll/request.h"

#include "core/coll/enqueued.h"
#include "core/coll/hierarchy.h"
#include "core/coll/one_sided.h"
#include "core/coll/trace.h"
#include "core/config/client.h"
#include "utils/hash.h"

#include <math.h>
#include <stdlib.h>

/* ---- Requests ---- */

/* Sets what a fast-path call leaves alone. */
static void request_clear(tutti_request_t *request, ucc_team_h team)
{
    if (request->packing)
        tutti_packing_free(request->packing);
    free(request->one_sided);
    request->one_sided      = NULL;
    request->offload        = NULL;
    request->packing        = NULL;
    request->team           = team;
    request->call.rank      = team->rank;
    request->call.size      = team->size;
    request->call.scale.run = NULL;
    request->call.weights   = NULL;
    request->set            = (tutti_rank_set_t){0, 1};
    request->tagged         = false;
    request->sequence       = NULL;
    request->detached       = false;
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

static void requests_free(ucc_team_h team)
{
    for (tutti_request_t *request = team->spare, *next; request; request = next) {
        next = request->next_spare;
        free(request->spans);
        free(request->transfer);
        free(request);
    }
}

ucc_status_t tutti_request_route(tutti_request_t *request)
{
    const tutti_route_t *route = tutti_request_find_route(request);
    if (TUTTI_UNLIKELY(request->one_sided))
        request->route = &request->one_sided->route;
    request->call.can_pass = route->remote;
    if (TUTTI_LIKELY(route->remote || (route->n_direct && !request->tagged) ||
                     (request->tagged && request->call.size == 1)))
        return UCC_OK;
    return tutti_fail(UCC_ERR_NOT_SUPPORTED, "%s: UCC_TLS and the TUNE settings leave no transport",
                      tutti_coll_name(request->call.type));
}

tutti_request_t *tutti_request_find(ucc_team_h team, const tutti_key_t *key)
{
    const tutti_sequence_t *sequence =
        key->kind == TUTTI_KEY_TAGGED ? tutti_sequence_find(team, key) : NULL;
    tutti_request_t *request = sequence ? TAILQ_FIRST(&sequence->open) : NULL;
    if (key->kind == TUTTI_KEY_ORDERED) {
        request = TAILQ_FIRST(&team->ordered);
        while (request && request->state != TUTTI_REQUEST_QUEUED && request->call.seq < key->seq)
            request = TAILQ_NEXT(request, entry);
    }
    return request && request->state != TUTTI_REQUEST_QUEUED && request->call.seq == key->seq
               ? request
               : NULL;
}

/* ---- Ending ---- */

void tutti_request_publish(const tutti_request_t *request, ucc_status_t status)
{
    const tutti_record_t record = tutti_request_record(request, status);
    if (!request->tagged && !request->whole)
        tutti_recorder_write(request->team->recorder, &record);
}

/* Tells our peers that every call before the first open one has ended. */
static inline void team_beat(ucc_team_h team)
{
    const tutti_request_t *first = TAILQ_FIRST(&team->ordered);
    const uint64_t         ended = first ? first->call.seq - 1 : team->seq;
    tutti_pulse_beat(team->pulse, ended);
    tutti_team_ring(team);
    if (TUTTI_UNLIKELY(team->hierarchy))
        tutti_hierarchy_beat(team, ended);
    if (TUTTI_UNLIKELY(team->sweep_at) && ended >= team->sweep_at) {
        tutti_messages_mark_stale(team->context);
        team->sweep_at = 0;
    }
}

/* Each later post carries the history, so a rank that retries the call never meets one that has
 * gone on. It is a sum, since calls fail in any order. */
TUTTI_COLD static void request_note_failure(ucc_team_h team, tutti_sequence_t *sequence,
                                            uint64_t seq)
{
    *(sequence ? &sequence->history : &team->history) += (uint32_t)tutti_hash(0, seq);
    if (sequence) {
        tutti_messages_mark_stale(team->context);
        return;
    }
    team->sweep_at     = MAX(team->sweep_at, seq);
    team->first_failed = team->first_failed ? MIN(team->first_failed, seq) : seq;
    if (tutti_enqueued_verdict(team, seq) == UCC_OK)
        tutti_enqueued_abort(team, "it has refused or failed a call that a peer had enqueued");
}

void tutti_request_skip(ucc_team_h team, tutti_sequence_t *sequence)
{
    const tutti_record_t record = {.seq    = sequence ? ++sequence->seq : ++team->seq,
                                   .status = UCC_ERR_INVALID_PARAM};
    request_note_failure(team, sequence, record.seq);
    if (sequence) {
        tutti_sequence_record(sequence, &record);
        return;
    }
    tutti_recorder_write(team->recorder, &record);
    tutti_enqueued_note(team);
    team_beat(team);
}

void tutti_request_note_enqueued(const tutti_request_t *request)
{
    ucc_team_h           team   = request->team;
    const tutti_record_t record = {++team->seq, request->signature, team->history, UCC_OK, 0};
    team->context->calls++;
    if (team->context->trace)
        tutti_trace_enqueued(request);
    if (!team->first_enqueued)
        team->first_enqueued = team->seq;
    tutti_recorder_write(team->recorder, &record);
    tutti_enqueued_note(team);
    team_beat(team);
}

static inline void request_leave_order(tutti_request_t *request, ucc_status_t status)
{
    ucc_team_h team = request->team;
    tutti_request_publish(request, status);
    team->running -= request->state != TUTTI_REQUEST_QUEUED;
    if (team->head == request)
        team->head = TAILQ_NEXT(request, entry);
    if (team->head)
        tutti_request_wake(team->head);
    TAILQ_REMOVE(&team->ordered, request, entry);
    team_beat(team);
}

void tutti_request_leave_sequence(tutti_request_t *request)
{
    tutti_sequence_t *sequence = request->sequence;
    TAILQ_REMOVE(&sequence->open, request, queue_entry);
    if (!TAILQ_EMPTY(&sequence->open))
        tutti_request_wake(TAILQ_FIRST(&sequence->open));
    if (!tutti_request_is_transfer(request))
        return;
    if (TAILQ_EMPTY(&sequence->open))
        tutti_sequence_remove(request->team, sequence);
    request->sequence = NULL;
}

void tutti_request_end(tutti_request_t *request, ucc_status_t status)
{
    ucc_team_h team       = request->team;
    const bool collective = !tutti_request_is_transfer(request);
    if (TUTTI_UNLIKELY(request->packing) && status == UCC_OK)
        status = tutti_packing_unpack(request->packing, &request->call);
    if (TUTTI_UNLIKELY(status != UCC_OK) && !request->explained)
        tutti_request_explain(request);
    request->explained = false;
    if (TUTTI_UNLIKELY(team->context->trace) && collective)
        tutti_trace_call(request, status);
    if (request->whole) {
        request->state = TUTTI_REQUEST_IDLE;
        return;
    }
    if (request->ready)
        TAILQ_REMOVE(&team->ready, request, ready_entry);
    request->ready = false;
    if (TUTTI_UNLIKELY(status != UCC_OK) && collective)
        request_note_failure(team, request->sequence, request->call.seq);
    if (request->tagged) {
        const tutti_record_t record = tutti_request_record(request, status);
        if (collective)
            tutti_sequence_record(request->sequence, &record);
        if (request->sequence)
            tutti_request_leave_sequence(request);
        TAILQ_REMOVE(&team->tagged, request, entry);
    } else {
        request_leave_order(request, status);
    }
    if (TUTTI_UNLIKELY(request->trigger.armed)) {
        request->call.after = NULL;
        tutti_trigger_release(&request->trigger);
    }
    team->context->ends++;
    if (TUTTI_UNLIKELY(request->detached))
        tutti_detached_end(request, status);
    if (request->callback.cb) {
        request->state   = TUTTI_REQUEST_ENDED;
        request->failure = status;
        STAILQ_INSERT_TAIL(&team->context->finished, request, finished_entry);
    } else {
        request->state = TUTTI_REQUEST_IDLE;
        TUTTI_RELEASE(request->user.status, status);
    }
}

static _Thread_local ucc_context_h request_calling_back;

ucc_context_h tutti_context_calling_back(void)
{
    return request_calling_back;
}

/* A callback may call the library, finalize and progress included, so it runs outside the lock. */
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
        context->ends++;
        request->state = TUTTI_REQUEST_IDLE;
        TUTTI_RELEASE(request->user.status, status);
        tutti_context_unlock(context);

        ucc_context_h outer  = request_calling_back;
        request_calling_back = context;
        callback.cb(callback.data, status);
        request_calling_back = outer;
    }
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

    if (request->state != TUTTI_REQUEST_QUEUED) {
        tutti_request_publish(request,
                              status); /* Our peers learn of it now, though we take a while. */
        tutti_request_wake(request);
    } else if (!request->trigger.ahead) { /* Or else its TL must abort it, in its turn. */
        tutti_request_end(request, status);
    }
}

void tutti_requests_fail(ucc_team_h team, ucc_status_t (*report)(ucc_team_h))
{
    team->fast = false;
    for (tutti_request_t *request = tutti_request_after(team, NULL), *next; request;
         request                  = next) {
        next = tutti_request_after(team, request);
        tutti_request_fail(request, report(team));
    }
}

void tutti_team_collect(ucc_team_h team)
{
    if (team->context || !team->destroyed || team->requests)
        return;
    requests_free(team);
    free(team);
}
