/* The contender that calls MPI. It is built once for each MPI. */
#include "contender.h"

#include <dlfcn.h>
#include <mpi.h>

static ucc_status_t (*mpi_real_post)(ucc_coll_req_h request);
static size_t mpi_posts;

/* Open MPI falls back from UCC in silence, so the posts that its library accepts are counted. */
ucc_status_t ucc_collective_post(ucc_coll_req_h request)
{
    const ucc_status_t status = mpi_real_post(request);
    mpi_posts += status >= UCC_OK;
    return status;
}

static const char *mpi_served_by(size_t calls)
{
    Dl_info    info;
    const bool all = mpi_posts >= calls;
    mpi_posts      = 0;
    return all && dladdr((void *)mpi_real_post, &info) ? info.dli_fname : NULL;
}

static void mpi_open(board_t *board)
{
    (void)board;
    *(void **)&mpi_real_post = dlsym(RTLD_NEXT, "ucc_collective_post");
    MPI_Init(NULL, NULL);
    MPI_Barrier(MPI_COMM_WORLD);
    mpi_posts = 0;
}

static void mpi_close(void)
{
    MPI_Finalize();
}

static const char *mpi_ping_pong(const call_t *call)
{
    const int count = (int)call->shape.block;
    for (int sender = 0; sender < 2 && call->rank < 2; sender++) {
        if (call->rank == sender)
            MPI_Send(call->src.data, count, MPI_FLOAT, !sender, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(call->src.data, count, MPI_FLOAT, sender, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
    }
    return NULL;
}

static const char *mpi_run(call_t *call, style_t style)
{
    void     *src = call->src.data, *dst = call->dst.data;
    const int count = (int)call->shape.block, root = call->shape.root;
    if (style == STYLE_PINGPONG)
        return mpi_ping_pong(call);
    if (style >= STYLE_TRIGGERED)
        return "not compared through MPI";
    switch (call->args.coll_type) { /* MPI ends the job on an error. */
    case UCC_COLL_TYPE_BARRIER:
        MPI_Barrier(MPI_COMM_WORLD);
        return NULL;
    case UCC_COLL_TYPE_ALLREDUCE:
        MPI_Allreduce(src, dst, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        return NULL;
    case UCC_COLL_TYPE_BCAST:
        MPI_Bcast(src, count, MPI_FLOAT, root, MPI_COMM_WORLD);
        return NULL;
    case UCC_COLL_TYPE_ALLGATHER:
        MPI_Allgather(src, count, MPI_FLOAT, dst, count, MPI_FLOAT, MPI_COMM_WORLD);
        return NULL;
    case UCC_COLL_TYPE_ALLTOALL:
        MPI_Alltoall(src, count, MPI_FLOAT, dst, count, MPI_FLOAT, MPI_COMM_WORLD);
        return NULL;
    case UCC_COLL_TYPE_REDUCE_SCATTER:
        MPI_Reduce_scatter_block(src, dst, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        return NULL;
    default:
        return "not compared through MPI";
    }
}

static void mpi_progress(void)
{
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

const contender_t contender = {.open      = mpi_open,
                               .close     = mpi_close,
                               .run       = mpi_run,
                               .progress  = mpi_progress,
                               .served_by = mpi_served_by};
