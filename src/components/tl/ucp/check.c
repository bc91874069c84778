/* Finds out whether UCX's queue in our shared memory still moves. A sender claims a place in it
 * before it writes there, so one that dies in between blocks it for good. UCX cannot tell that from
 * an empty queue, so a second worker of ours sends a message through it. */
#include "components/tl/ucp/ucp.h"

/* The wait for a living sender that was descheduled between those two steps. */
#define UCP_CHECK_SECONDS 0.3

static bool ucp_check_begin(ucp_state_t *state)
{
    const ucp_request_param_t nothing = {0};
    const ucp_ep_params_t     params  = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                         .address    = (const ucp_address_t *)state->card->worker};
    ucp_ep_h                  endpoint;

    if (state->card->queues == UCP_QUEUES_NONE ||
        ucp_open_worker(state->networks->context, &state->checker) != UCS_OK ||
        ucp_ep_create(state->checker, &params, &endpoint) != UCS_OK)
        return false;
    state->check_arrived     = false;
    ucs_status_ptr_t request = ucp_am_send_nbx(endpoint, UCP_ID_CHECK, NULL, 0, NULL, 0, &nothing);
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request);
    state->check_ends = tutti_now() + UCP_CHECK_SECONDS;
    return !UCS_PTR_IS_ERR(request);
}

void ucp_check_end(ucp_state_t *state)
{
    if (state->checker)
        ucp_worker_destroy(state->checker);
    state->checker = NULL;
}

ucc_status_t ucp_check(void *context)
{
    ucp_state_t *state = context;

    bool       arrived = !state->checker && !ucp_check_begin(state);
    const bool late    = tutti_now() > state->check_ends;

    for (bool moved = true; moved && !arrived;) {
        moved =
            ucp_worker_progress(state->checker) + ucp_worker_progress(state->networks->worker) > 0;
        arrived = state->check_arrived;
    }
    if (!arrived && !late)
        return UCC_INPROGRESS;

    ucp_check_end(state);
    return arrived ? UCC_OK : UCC_ERR_IO_ERROR;
}
