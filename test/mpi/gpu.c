/* Collectives on CUDA buffers, under an MPI that need not take any. Rank 0 prints how many results
 * it has checked. */
#include <cuda.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                            \
    do {                                                            \
        if (!(condition)) {                                         \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
            exit(1);                                                \
        }                                                           \
    } while (0)

static int  rank, size, count, checked;
static int *on_host, *src, *dst;

static int input(int of_rank, int at)
{
    return 1000 * of_rank + at % 997;
}

static int sum(int at)
{
    return 1000 * size * (size - 1) / 2 + size * (at % 997);
}

static int own_share(int at)
{
    return sum(rank * count + at);
}

static int gathered(int at)
{
    return input(at / count, at % count);
}

static int exchanged(int at)
{
    return input(at / count, rank * count + at % count);
}

static int first_ranks(int at)
{
    return input(0, at);
}

static void copy(void *to, const void *from, int elements)
{
    CHECK(!cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, (size_t)elements * sizeof(int), NULL));
    CHECK(!cuStreamSynchronize(NULL));
}

/* It leaves the output spoilt for the next call. */
static void expect(int (*due)(int), int elements)
{
    copy(on_host, dst, elements);
    for (int at = 0; at < elements; at++) {
        CHECK(on_host[at] == due(at));
        on_host[at] = -1;
    }
    copy(dst, on_host, elements);
    checked++;
}

static int *allocate(void)
{
    CUdeviceptr address;
    CHECK(!cuMemAlloc(&address, (size_t)size * (size_t)count * sizeof(int)));
    return (int *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static void check_all(void)
{
    MPI_Comm     world = MPI_COMM_WORLD;
    MPI_Request  request;
    MPI_Datatype block;
    CHECK((on_host = calloc((size_t)size * (size_t)count, sizeof(int))));
    src = allocate();
    dst = allocate();
    for (int at = 0; at < size * count; at++)
        on_host[at] = input(rank, at);
    copy(src, on_host, size * count);

    MPI_Allreduce(src, dst, count, MPI_INT, MPI_SUM, world);
    expect(sum, count);
    MPI_Iallreduce(src, dst, count, MPI_INT, MPI_SUM, world, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect(sum, count);
    copy(dst, src, count);
    MPI_Allreduce(MPI_IN_PLACE, dst, count, MPI_INT, MPI_SUM, world);
    expect(sum, count);
    MPI_Reduce_scatter_block(src, dst, count, MPI_INT, MPI_SUM, world);
    expect(own_share, count);
    MPI_Alltoall(src, count, MPI_INT, dst, count, MPI_INT, world);
    expect(exchanged, size * count);
    MPI_Type_contiguous(count, MPI_INT, &block);
    MPI_Type_commit(&block);
    MPI_Allgather(src, count, MPI_INT, dst, 1, block, world);
    MPI_Type_free(&block);
    expect(gathered, size * count);

    for (int at = 0; at < count; at++) /* The root's buffer is the host's. */
        on_host[at] = input(0, at);
    MPI_Bcast(rank ? dst : on_host, count, MPI_INT, 0, world);
    if (!rank)
        copy(dst, on_host, count);
    expect(first_ranks, count);

    CHECK(!cuMemFree((CUdeviceptr)src) && !cuMemFree((CUdeviceptr)dst));
    free(on_host);
}

int main(int argc, char **argv)
{
    CUcontext context;
    int       gpus;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    CHECK(!cuInit(0) && !cuDeviceGetCount(&gpus));
    CHECK(!cuDevicePrimaryCtxRetain(&context, rank % gpus) && !cuCtxSetCurrent(context));
    for (count = 3; count <= 300000; count *= 300)
        check_all();
    if (!rank)
        printf("%d results are right\n", checked);
    return MPI_Finalize();
}
