/* An alltoallv gives each rank all terms of its share. It folds them from left to right, and a
 * second call spreads the results. The MPI's part lies between the two, so the call must block. */
#include "mpi/fold.h"

#include "mpi/serve.h"

/* A round is small enough for its terms to stay in the cache, unless that would make a rank's share
 * smaller than FOLD_SHARE_BYTES. */
#define FOLD_ROUND_BYTES (256 << 10)
#define FOLD_SHARE_BYTES (16 << 10)

typedef struct {
    const job_t  *job;
    const call_t *call;
    stage_t      *terms;
    /* Counts, and then displacements, in bytes: of the shares in the caller's buffers, and of our
     * terms. */
    uint64_t *shares, *ours;
} fold_t;

static ucc_coll_buffer_info_v_t fold_varied(const fold_t *fold, void *buffer, uint64_t *counts)
{
    return (ucc_coll_buffer_info_v_t){buffer, counts, counts + fold->job->comm->size, UCC_DT_UINT8,
                                      UCC_MEMORY_TYPE_UNKNOWN};
}

/* Term k has become the fold of terms 0 to k. */
static ucc_status_t fold_spread(const fold_t *fold, ucc_coll_args_t *args)
{
    comm_t      *comm = fold->job->comm;
    const kind_t kind = fold->call->kind;
    const int    size = comm->size;

    args->src.info_v = args->dst.info_v;
    args->dst.info_v = fold_varied(fold, fold->job->args.dst.info.buffer, fold->shares);
    if (kind < KIND_SCAN) {
        args->coll_type = kind == KIND_REDUCE ? UCC_COLL_TYPE_GATHERV : UCC_COLL_TYPE_ALLGATHERV;
        args->src.info =
            (ucc_coll_buffer_info_t){fold->terms->memory + fold->ours[2 * size - 1], fold->ours[0],
                                     UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    }
    for (int rank = size - 1; kind == KIND_EXSCAN && rank >= 0; rank--) {
        fold->ours[size + rank] = rank ? fold->ours[size + rank - 1] : 0;
        fold->ours[rank] *= rank != 0;
        fold->shares[rank] *= comm->rank != 0;
    }
    return serve_blocking(comm, args);
}

/* For `count` elements from `first` on, of which each rank takes `most` or fewer. */
static ucc_status_t fold_round(const fold_t *fold, MPI_Count first, MPI_Count count, MPI_Count most)
{
    const job_t    *job   = fold->job;
    const int       size  = job->comm->size;
    piece_t        *share = fold->terms->pieces;
    ucc_coll_args_t args  = job->args;

    share->count = MIN(MAX(count - job->comm->rank * most, 0), most);
    for (int rank = 0; rank < size; rank++) {
        const MPI_Count start     = MIN(rank * most, count);
        fold->shares[rank]        = MIN(count - start, most) * share->size;
        fold->shares[size + rank] = (first + start) * share->size;
        fold->ours[rank]          = share->count * share->size;
        fold->ours[size + rank]   = rank * fold->ours[rank];
    }
    args.coll_type            = UCC_COLL_TYPE_ALLTOALLV;
    args.src.info_v           = fold_varied(fold, job->args.src.info.buffer, fold->shares);
    args.dst.info_v           = fold_varied(fold, fold->terms->memory, fold->ours);
    const ucc_status_t status = serve_blocking(job->comm, &args);
    if (status != UCC_OK)
        return status;
    const int code = stage_fold(fold->terms, size - (fold->call->kind == KIND_EXSCAN),
                                fold->call->op, job->dense);
    return code == MPI_SUCCESS
               ? fold_spread(fold, &args)
               : tutti_fail(UCC_ERR_NO_RESOURCE, "MPI cannot apply an operation: error class %d",
                            layer_error_class(code));
}

ucc_status_t fold_in_shares(const job_t *job, const call_t *call)
{
    const int       size   = job->comm->size;
    const piece_t   whole  = job->elements;
    const MPI_Count most   = MIN(howmany(whole.count, size),
                                 howmany(MAX(FOLD_ROUND_BYTES / size, FOLD_SHARE_BYTES), whole.size));
    const fold_t    fold   = {job, call, stage_new(1, most * whole.size * size), job->comm->arrays,
                              job->comm->arrays + 2 * size};
    ucc_status_t    status = fold.terms ? UCC_OK : UCC_ERR_NO_MEMORY;

    if (fold.terms)
        fold.terms->pieces[0] = whole;
    for (MPI_Count first = 0; first < whole.count && status == UCC_OK; first += most * size)
        status = fold_round(&fold, first, MIN(whole.count - first, most * size), most);
    free(fold.terms);
    return status;
}
