/* A call that is on the GPU ahead of its turn keeps its place in the queue. It still starts once it
 * is first and its mark has come, and is then watched, timed and failed like any other. */
#include "core/coll/ahead.h"

#include "core/coll/enqueued.h"

static const tutti_gpu_ops_t *ahead_gpu(const void *argument, const char *caller)
{
    const tutti_mc_t *mc = tutti_mc_for(UCC_MEMORY_TYPE_CUDA);
    if (!argument)
        tutti_fail(UCC_ERR_INVALID_PARAM, "%s: the mark is NULL", caller);
    else if (!mc || !mc->gpu)
        tutti_fail(UCC_ERR_INVALID_PARAM,
                   "%s: no usable component serves CUDA streams; ucc_info says why", caller);
    return argument && mc ? mc->gpu : NULL;
}

ucc_status_t tutti_stream_mark(void *stream, tutti_mark_t *mark)
{
    const tutti_gpu_ops_t *gpu = ahead_gpu(mark, __func__);
    if (!gpu)
        return UCC_ERR_INVALID_PARAM;
    *mark = (tutti_mark_t){0};
    return gpu->stream_mark(stream, mark);
}

ucc_status_t tutti_stream_wait(void *stream, const tutti_mark_t *mark)
{
    if (mark && !mark->word)
        return UCC_OK;
    const tutti_gpu_ops_t *gpu = ahead_gpu(mark, __func__);
    return gpu ? gpu->stream_wait(stream, mark) : UCC_ERR_INVALID_PARAM;
}

ucc_status_t tutti_mark_test(const tutti_mark_t *mark)
{
    if (mark && !mark->word)
        return UCC_OK;
    const tutti_gpu_ops_t *gpu = ahead_gpu(mark, __func__);
    return gpu ? gpu->mark_test(mark) : UCC_ERR_INVALID_PARAM;
}

ucc_status_t tutti_collective_end_mark(ucc_coll_req_h handle, tutti_mark_t *mark)
{
    const tutti_request_t *request = (const tutti_request_t *)handle;
    if (!request || !mark)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: an argument is NULL", __func__);
    const ucc_status_t status = TUTTI_ACQUIRE(request->user.status);
    *mark                     = (tutti_mark_t){0};
    /* Partner: tutti_ahead_advance. */
    if (status != UCC_INPROGRESS || TUTTI_ACQUIRE(request->trigger.ahead) != TUTTI_AHEAD_ON_GPU)
        return status;
    *mark = request->trigger.end;
    return UCC_OK;
}

static const tutti_team_tl_t *ahead_taker(const tutti_request_t *request)
{
    const bool first_tl = request->state == TUTTI_REQUEST_QUEUED ||
                          (request->state == TUTTI_REQUEST_DIRECT && request->stage == 0);
    if (!request->call.after || request->trigger.ahead == TUTTI_AHEAD_DECLINED || !first_tl ||
        request->failure || request->fault || request->packing || !request->route->n_direct ||
        tutti_enqueued_verdict(request->team, request->call.seq) != TUTTI_PASS)
        return NULL;
    return request->route->direct[0]->tl->coll_ahead ? request->route->direct[0] : NULL;
}

void tutti_ahead_advance(ucc_team_h team, bool *moved)
{
    tutti_request_t *request;
    if (team->status != UCC_OK || team->hierarchy)
        return;
    TAILQ_FOREACH (request, &team->ordered, entry) {
        tutti_trigger_t *trigger = &request->trigger;
        if (trigger->ahead == TUTTI_AHEAD_ON_GPU)
            continue;
        const tutti_team_tl_t *tl = ahead_taker(request);
        if (!tl)
            return;
        const ucc_status_t status = tl->tl->coll_ahead(tl->state, &request->call, &trigger->end);
        TUTTI_RELEASE(trigger->ahead, status == UCC_OK           ? TUTTI_AHEAD_ON_GPU
                                      : status == UCC_INPROGRESS ? TUTTI_AHEAD_OFFERED
                                                                 : TUTTI_AHEAD_DECLINED);
        if (status < 0 && status != TUTTI_PASS)
            tutti_request_fail(request, status);
        if (status != UCC_OK)
            return;
        *moved = true;
        team->context->ends++; /* A thread may wait for its end mark. */
    }
}
