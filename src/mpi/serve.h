/* Runs a call, unless it is the MPI's. */
#ifndef TUTTI_MPI_SERVE_H
#define TUTTI_MPI_SERVE_H

#include "mpi/summary.h"
#include "mpi/types.h"

#define SERVE_NOT_TRIED UCC_OPERATION_INITIALIZED

/* With the verdict SERVED, `*code` is what the MPI function returns. */
verdict_t serve_call(const call_t *call, int *code);

/* UCC_ERR_NOT_SUPPORTED means that the call has not run on any rank. */
ucc_status_t serve_blocking(comm_t *comm, ucc_coll_args_t *args);

/* As serve_call, for a call that the library has refused or failed. */
verdict_t serve_failure(const call_t *call, ucc_status_t status, int *code);

static const ucc_coll_type_t serve_fast_colls[N_KINDS] = {
    [KIND_BARRIER]              = UCC_COLL_TYPE_BARRIER,
    [KIND_BCAST]                = UCC_COLL_TYPE_BCAST,
    [KIND_ALLGATHER]            = UCC_COLL_TYPE_ALLGATHER,
    [KIND_ALLTOALL]             = UCC_COLL_TYPE_ALLTOALL,
    [KIND_REDUCE]               = UCC_COLL_TYPE_REDUCE,
    [KIND_ALLREDUCE]            = UCC_COLL_TYPE_ALLREDUCE,
    [KIND_REDUCE_SCATTER_BLOCK] = UCC_COLL_TYPE_REDUCE_SCATTER,
};

/* The fast path, for the commonest blocking calls on dense types. It fills `args` just as job_plan
 * would, since each rank decides alone whether to take it. Returns false for any other call. */
static TUTTI_INLINE bool serve_plan_fast(const call_t *call, const comm_t *comm,
                                         ucc_coll_args_t *args)
{
    const kind_t kind = call->kind;
    args->mask        = UCC_COLL_ARGS_FIELD_FLAGS;
    args->flags       = 0;
    args->coll_type   = serve_fast_colls[kind];
    if (kind == KIND_BARRIER)
        return true;
    const type_t *type = types_recall(call->recv.type);
    if (!type || !type->dense || call->recv.count <= 0 || call->recv.count > INT32_MAX ||
        call->recv.buffer == MPI_IN_PLACE || call->root < 0 || call->root >= comm->size)
        return false;
    ucc_coll_buffer_info_t src = {call->send.buffer, call->recv.count * type->size, UCC_DT_UINT8,
                                  UCC_MEMORY_TYPE_UNKNOWN};
    ucc_coll_buffer_info_t dst = src;
    dst.buffer                 = call->recv.buffer;
    args->root                 = call->root;
    if (kind == KIND_BCAST) {
        src = dst;
    } else if (src.buffer == MPI_IN_PLACE) {
        if (kind == KIND_REDUCE_SCATTER_BLOCK || (kind == KIND_REDUCE && call->root != comm->rank))
            return false;
        args->flags = UCC_COLL_ARGS_FLAG_IN_PLACE;
    } else if (kind < KIND_REDUCE &&
               (call->send.type != call->recv.type || call->send.count != call->recv.count)) {
        return false;
    }
    if (kind >= KIND_REDUCE) {
        args->op = types_op(call->op);
        if (type->folded || !(type->ops & UCC_BIT(args->op)))
            return false;
        src.datatype = dst.datatype = type->kernel;
        src.count = dst.count = call->recv.count;
    }
    if (kind == KIND_ALLTOALL || kind == KIND_REDUCE_SCATTER_BLOCK)
        src.count *= comm->size;
    if (kind == KIND_ALLTOALL || kind == KIND_ALLGATHER)
        dst.count *= comm->size;
    args->src.info = src;
    args->dst.info = dst;
    return true;
}

/* Returns SERVE_NOT_TRIED for a call that is not the fast path's, and else what
 * serve_blocking does. It is inlined so that `call` never lies in memory. */
static TUTTI_INLINE ucc_status_t serve_fast(const call_t *call)
{
    ucc_coll_args_t args;
    if (!serve_fast_colls[call->kind])
        return SERVE_NOT_TRIED;
    comm_t *comm = comm_find(call->comm);
    if (!comm->ready || !serve_plan_fast(call, comm, &args))
        return SERVE_NOT_TRIED;
    const double       start  = summary_clock();
    const ucc_status_t status = serve_blocking(comm, &args);
    if (TUTTI_LIKELY(status == UCC_OK))
        summary_count(call->kind, SERVED, start);
    return status;
}

#endif
