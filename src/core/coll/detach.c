/* A detached request that fails, or that its caller has finalized, ends in a callback. That aborts
 * the team or frees the request, which the lock forbids at the request's end. It counts as open
 * until then, so that nobody destroys the team under the callback. */
#include "core/coll/detach.h"

#include "core/coll/request.h"

#include <string.h>

static void detached_call_back(void *data, ucc_status_t status)
{
    tutti_request_t *request = data;
    ucc_team_h       team    = request->team;
    ucc_context_h    context = team->context;
    if (status != UCC_OK && context && !team->destroyed)
        tutti_team_abort(team, team->detached.error);
    if (context)
        tutti_context_lock(context);
    TUTTI_RELEASE(team->detached.open, team->detached.open - 1);
    if (!--request->holders)
        tutti_request_release(request);
    if (context) {
        context->ends++;
        tutti_context_unlock(context);
    }
}

static void detached_note(tutti_detached_t *detached, const tutti_request_t *request,
                          ucc_status_t status)
{
    if (status == UCC_OK || detached->status != UCC_OK)
        return;
    memcpy(detached->error, request->error, sizeof(detached->error));
    TUTTI_RELEASE(detached->status, status); /* Partner: tutti_team_wait. */
}

void tutti_detached_end(tutti_request_t *request, ucc_status_t status)
{
    tutti_detached_t *detached = &request->team->detached;
    detached_note(detached, request, status);
    if (status != UCC_OK || !request->holders) {
        request->holders++;
        request->callback = (ucc_coll_callback_t){detached_call_back, request};
    } else {
        TUTTI_RELEASE(detached->open, detached->open - 1);
    }
}

void tutti_request_abandon(tutti_request_t *request)
{
    tutti_detached_t *detached = &request->team->detached;
    if (request->state == TUTTI_REQUEST_IDLE) {
        tutti_request_release(request);
        return;
    }
    request->detached = true;
    request->holders  = 0;
    TUTTI_RELEASE(detached->open, detached->open + 1);
}

ucc_status_t tutti_request_detach(ucc_coll_req_h handle)
{
    tutti_request_t *request = (tutti_request_t *)handle;
    ucc_team_h       team    = request ? request->team : NULL;
    if (!team || !team->context || team->destroyed)
        return tutti_team_refuse(team, __func__);

    tutti_context_lock(team->context);
    const ucc_status_t status = request->user.status;
    const bool         fits   = status != UCC_OPERATION_INITIALIZED && !request->callback.cb &&
                      !request->detached && request->state != TUTTI_REQUEST_SPARE;
    tutti_detached_note_made(&team->detached);
    if (fits && status == UCC_INPROGRESS) {
        request->detached = true;
        request->holders  = 1;
        request->fast     = false;
        TUTTI_RELEASE(team->detached.open, team->detached.open + 1);
    } else if (fits) {
        detached_note(&team->detached, request, status);
    }
    tutti_context_unlock(team->context);
    if (!fits)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "%s: it takes a request once, after its post, and with no callback",
                          __func__);
    if (status < 0)
        tutti_team_abort(team, team->detached.error);
    return UCC_OK;
}
