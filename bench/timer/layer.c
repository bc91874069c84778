/* Times the layer on MPI alone: run it on two ranks under `tutti`. The three calls of the library
 * that a blocking collective makes are replaced here by ones that do nothing. */
#include "common/tool.h"

#include <ucc/api/ucc.h>

#include <mpi.h>

enum { LAYER_CALLS = 100000, LAYER_ROUNDS = 21 };

static size_t layer_posts;

ucc_status_t ucc_collective_init(ucc_coll_args_t *args, ucc_coll_req_h *request, ucc_team_h team)
{
    static ucc_coll_req_t ended = {UCC_OK};
    (void)args, (void)team;
    *request = &ended;
    return UCC_OK;
}

ucc_status_t ucc_collective_post(ucc_coll_req_h request)
{
    layer_posts++;
    return request->status;
}

ucc_status_t ucc_collective_finalize(ucc_coll_req_h request)
{
    return request->status;
}

#define TIME(Name, ...)                                          \
    for (int round = 0; round < LAYER_ROUNDS; round++) {         \
        const double start = tool_now();                         \
        for (int call = 0; call < LAYER_CALLS; call++)           \
            MPI_##Name(__VA_ARGS__);                             \
        times[round] = 1e9 * (tool_now() - start) / LAYER_CALLS; \
    }                                                            \
    if (rank == 0)                                               \
    printf("%-20s %5.1f ns\n", #Name, tool_median(times, LAYER_ROUNDS))

int main(void)
{
    double times[LAYER_ROUNDS];
    float  in[2], out[2];
    int    rank, size;

    MPI_Init(NULL, NULL);
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &size);
    MPI_Barrier(world);
    if (size != 2 || !layer_posts)
        tool_die("run it as: mpirun -n 2 tutti layer");
    TIME(Barrier, world);
    TIME(Allreduce, in, out, 1, MPI_FLOAT, MPI_SUM, world);
    TIME(Bcast, in, 1, MPI_FLOAT, 0, world);
    TIME(Allgather, in, 1, MPI_FLOAT, out, 1, MPI_FLOAT, world);
    TIME(Alltoall, in, 1, MPI_FLOAT, out, 1, MPI_FLOAT, world);
    TIME(Reduce_scatter_block, in, out, 1, MPI_FLOAT, MPI_SUM, world);
    TIME(Reduce, in, out, 1, MPI_FLOAT, MPI_SUM, 0, world);
    TIME(Allgatherv, in, 1, MPI_FLOAT, out, (int[]){1, 1}, (int[]){0, 1}, MPI_FLOAT, world);
    return MPI_Finalize();
}
