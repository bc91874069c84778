/* The address exchange. The client's allgather is slow, so one round serves unless some address is
 * too long for it; every address starts with its length, which then sizes a second round. */
#include "core/wireup/oob.h"

#include "utils/macros.h"

#include <stdlib.h>
#include <string.h>

/* Holds UCX's address with shared memory, TCP and a few cards. */
#define OOB_FIRST_STRIDE 1024

ucc_status_t tutti_oob_check(const ucc_oob_coll_t *coll)
{
    if (!coll->allgather || !coll->req_test || !coll->req_free)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "the out-of-band allgather lacks a function");
    if (coll->oob_ep >= coll->n_oob_eps)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "out-of-band endpoint %u is not below n_oob_eps, %u", coll->oob_ep,
                          coll->n_oob_eps);
    return UCC_OK;
}

static const tutti_address_t *oob_address(const tutti_oob_t *oob, uint32_t endpoint)
{
    return (const tutti_address_t *)(oob->buffer + (endpoint + (size_t)1) * oob->stride);
}

static ucc_status_t oob_start(tutti_oob_t *oob, const tutti_address_t *mine, size_t stride)
{
    free(oob->buffer);
    oob->stride = stride;
    if (!(oob->buffer = calloc(oob->coll.n_oob_eps + (size_t)1, stride)))
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for %u addresses of %zu bytes",
                          oob->coll.n_oob_eps, stride);
    memcpy(oob->buffer, mine, MIN(mine->bytes, stride));
    ((tutti_address_t *)oob->buffer)->nonce = oob->nonce;
    const ucc_status_t status = oob->coll.allgather(oob->buffer, oob->buffer + stride, stride,
                                                    oob->coll.coll_info, &oob->request);
    if (status < 0)
        return tutti_fail(status, "the client's allgather did not start: %s",
                          ucc_status_string(status));
    oob->running = true;
    return UCC_INPROGRESS;
}

ucc_status_t tutti_oob_exchange(tutti_oob_t *oob, const tutti_address_t *mine, double timeout)
{
    if (!oob->buffer) {
        oob->deadline = tutti_now() + timeout;
        return oob_start(oob, mine, OOB_FIRST_STRIDE);
    }
    const ucc_status_t status = oob->coll.req_test(oob->request);
    if (status > 0 && tutti_now() < oob->deadline)
        return UCC_INPROGRESS;
    if (status > 0)
        return tutti_fail(UCC_ERR_TIMED_OUT,
                          "the client's allgather of %u endpoints has not ended after %g s "
                          "(UCC_SETUP_TIMEOUT): one of them has died or never called",
                          oob->coll.n_oob_eps, timeout);
    oob->coll.req_free(oob->request);
    oob->running = false;
    if (status < 0)
        return tutti_fail(status, "the client's allgather failed: %s", ucc_status_string(status));

    size_t longest = 0;
    for (uint32_t i = 0; i < oob->coll.n_oob_eps; i++) {
        const tutti_address_t *address = oob_address(oob, i);
        if (address->bytes < sizeof(*address))
            return tutti_fail(UCC_ERR_INVALID_PARAM,
                              "the client's allgather delivered no address of endpoint %u", i);
        if (address->failed && !mine->failed)
            return tutti_fail(UCC_ERR_NO_RESOURCE,
                              "endpoint %u (host %s, pid %d) could not create its context", i,
                              address->host, address->pid);
        longest = MAX(longest, address->bytes);
    }
    oob->nonce = oob_address(oob, 0)->nonce;
    return longest > oob->stride && !mine->failed ? oob_start(oob, mine, longest) : UCC_OK;
}

ucc_status_t tutti_oob_proc(const tutti_oob_t *oob, ucc_context_h context, uint32_t endpoint,
                            tutti_proc_t **proc)
{
    if (!(*proc = tutti_proc_add(context, oob_address(oob, endpoint))))
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for %u contacts", oob->coll.n_oob_eps);
    return UCC_OK;
}

void tutti_oob_free(tutti_oob_t *oob)
{
    /* The API cannot cancel an allgather, so one that we gave up on keeps its buffer. */
    if (!oob->running)
        free(oob->buffer);
    oob->buffer = NULL;
}
