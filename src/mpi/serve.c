/* Decides who runs a call, and runs a blocking one. */
#include "mpi/serve.h"

#include "mpi/fold.h"
#include "mpi/progress.h"
#include "mpi/request.h"

static verdict_t serve_find_team(comm_t *comm, form_t form)
{
    if (TUTTI_LIKELY(comm->ready))
        return SERVED;
    if (form == FORM_NONBLOCKING)
        return comm_start_team(comm);
    comm_make_teams(comm);
    return comm->verdict;
}

/* Ranks may start their persistent collectives in different orders, so each has a tag. */
static verdict_t serve_take_tag(job_t *job)
{
    if (job->comm->tags > UINT16_MAX)
        return LEFT_NO_TAG;
    job->args.mask |= UCC_COLL_ARGS_FIELD_TAG;
    job->args.flags |= UCC_COLL_ARGS_FLAG_PERSISTENT;
    job->args.tag = job->comm->tags++;
    return SERVED;
}

static verdict_t serve_prepare(job_t *job, comm_t *comm, const call_t *call)
{
    verdict_t verdict = job_plan(job, comm, call);
    /* A blocking call without data returns at once, as in the MPIs, so some ranks may skip it. */
    job->empty &= call->form == FORM_BLOCKING && !job->failure;
    if (verdict != SERVED || job->empty || (verdict = serve_find_team(comm, call->form)) != SERVED)
        return verdict;
    if (call->form != FORM_BLOCKING && !call->request)
        return LEFT_ARGUMENT;
    if (call->form == FORM_PERSISTENT)
        return serve_take_tag(job);
    const int code = job->failure ? MPI_SUCCESS : job_load(job);
    if (code == MPI_SUCCESS)
        return SERVED;
    if (layer_error_class(code) == MPI_ERR_TYPE) /* It is not committed, as the MPI will say. */
        return LEFT_ARGUMENT;
    job->failure = tutti_fail(UCC_ERR_NO_RESOURCE, "MPI cannot pack a buffer: error class %d",
                              layer_error_class(code));
    return SERVED;
}

ucc_status_t serve_blocking(comm_t *comm, ucc_coll_args_t *args)
{
    ucc_coll_req_h request;
    progress_lock();
    ucc_status_t status = ucc_collective_init(args, &request, comm->teams[TEAM_BLOCKING]);
    if (TUTTI_LIKELY(status == UCC_OK)) {
        if ((status = ucc_collective_post(request)) == UCC_OK &&
            (status = ucc_collective_test(request)) != UCC_OK)
            status = progress_wait(request);
        ucc_collective_finalize(request);
        if (TUTTI_UNLIKELY(status == UCC_ERR_NOT_SUPPORTED)) /* Only init's holds on all ranks. */
            status = UCC_ERR_NO_MESSAGE;
    }
    progress_unlock();
    return status;
}

verdict_t serve_failure(const call_t *call, ucc_status_t status, int *code)
{
    if (status == UCC_ERR_NOT_SUPPORTED)
        return LEFT_NO_TRANSPORT;
    if (status == UCC_ERR_NO_MEMORY || status == UCC_ERR_NO_RESOURCE)
        comm_abort(comm_find(call->comm), "it cannot prepare a call");
    *code = layer_raise(call->comm, layer_error(status));
    return SERVED;
}

verdict_t serve_call(const call_t *call, int *code)
{
    comm_t      *comm   = comm_find(call->comm);
    ucc_status_t status = UCC_OK;
    job_t        job;

    if (comm->verdict != SERVED)
        return comm->verdict;
    const verdict_t verdict = serve_prepare(&job, comm, call);
    if (verdict != SERVED) {
        job_free(&job);
        return verdict;
    }
    if (job.failure)
        status = job.failure;
    else if (call->form != FORM_BLOCKING)
        status = request_create(&job, call);
    else if (job.in_shares)
        status = fold_in_shares(&job, call);
    else if (!job.empty)
        status = serve_blocking(comm, &job.args);

    *code = status == UCC_OK && call->form == FORM_BLOCKING ? job_store(&job) : MPI_SUCCESS;
    if (status != UCC_OK || call->form == FORM_BLOCKING)
        job_free(&job);
    if (status != UCC_OK)
        return serve_failure(call, status, code);
    layer_raise(call->comm, *code);
    return SERVED;
}
