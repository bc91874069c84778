/* Turns a sum into a premultiplied one. Whatever first reads a rank's input then multiplies it. */
#include "core/coll/request.h"
#include "core/mem/datatype.h"
#include "utils/reductions.h"

#include <math.h>
#include <string.h>

/* As a tutti_scale_fn takes it. */
static uint64_t premultiply_factor(const tutti_reduction_t *reduction, const void *factor)
{
    const bool is_complex =
        TUTTI_TYPE_BIT(reduction->datatype) & (TUTTI_COMPLEX(32) | TUTTI_COMPLEX(64));
    uint64_t word = 0;
    if (tutti_reduction_widening(reduction) == 1) {
        memcpy(&word, factor, reduction->element_bytes / (is_complex ? 2 : 1));
        return word;
    }
    float single;
    memcpy(&single, factor, sizeof(single));
    if (isnan(single)) /* A payload could round away to a number. */
        single = NAN;
    memcpy(&word, &single, sizeof(single));
    return word;
}

static ucc_status_t premultiply(tutti_request_t *request, const void *factor)
{
    tutti_call_t *call = &request->call;
    if (request->state != TUTTI_REQUEST_IDLE)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "tutti_collective_premultiply: the request %s",
                          request->state == TUTTI_REQUEST_SPARE ? "has been finalized"
                                                                : "is still running");
    if (!call->reduction.run || call->reduction.op != UCC_OP_SUM)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "tutti_collective_premultiply: this %s is no sum",
                          tutti_coll_name(call->type));
    const tutti_mc_t    *host = tutti_mc_for(UCC_MEMORY_TYPE_HOST);
    const tutti_scale_fn run =
        host && host->scale_find ? host->scale_find(call->reduction.datatype) : NULL;
    if (!run)
        return tutti_fail(UCC_ERR_NOT_SUPPORTED, "the datatype %s has no premultiplied sum",
                          tutti_datatype_name(tutti_datatype_code(call->reduction.datatype)));
    /* It takes other paths than a plain sum, so ranks that disagree on it must find out. */
    if (!call->scale.run)
        request->check ^= (UCC_OP_SUM ^ TUTTI_OP_PREMULTIPLIED) << TUTTI_CHECK_OP_SHIFT;
    request->signature.op = TUTTI_OP_PREMULTIPLIED;
    request->fast         = false;
    call->scale.run       = run;
    call->scale.factor    = premultiply_factor(&call->reduction, factor);
    return UCC_OK;
}

ucc_status_t tutti_collective_premultiply(ucc_coll_req_h handle, const void *factor)
{
    tutti_request_t *request = (tutti_request_t *)handle;
    if (!request || !factor)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: the %s is NULL", __func__,
                          request ? "factor" : "request");
    ucc_context_h context = request->team->context;
    if (!context)
        return tutti_team_refuse(request->team, __func__);
    tutti_context_lock(context);
    const ucc_status_t status = premultiply(request, factor);
    tutti_context_unlock(context);
    return status;
}
