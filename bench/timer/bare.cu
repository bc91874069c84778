/* The least that a GPU needs for a float32 allreduce, as a floor for timer-streams. It is built as
 * a libnccl.so.2 with just the calls that this takes, and checks nothing that a library must.
 *
 *   Under MPS      Each rank writes packets to all, and sums its own. Up to 8 KiB.
 *   Taking turns   The last rank to arrive sums for all. The others' streams wait on a flag. */
#include <cuda.h>
#include <fcntl.h>
#include <nccl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

constexpr unsigned  RANKS = 8, THREADS = 1024, WORKERS = 264;
constexpr long long PATIENCE = 10'000'000'000; /* Clock cycles. */

struct Scratch {
    uint4    packets[2][RANKS][THREADS]; /* Two floats, each with its epoch. */
    unsigned epoch, arrivals, is_last, workers_done, flag;
};

struct Team {
    Scratch *scratch[RANKS];
    unsigned rank, size;
};

struct Buffers {
    float4 *src[RANKS], *dst[RANKS];
};

struct ncclComm {
    struct Board {
        unsigned           arrivals;
        cudaIpcMemHandle_t handles[RANKS];
    } * board;
    Team     team;
    Buffers  buffers;
    unsigned meetings;
    int      under_mps;
};

__global__ void sum_packets(const __grid_constant__ Team team, const float2 *src, float2 *dst)
{
    Scratch       *ours  = team.scratch[team.rank];
    const unsigned epoch = ours->epoch + 1, at = threadIdx.x;
    const uint2    input = reinterpret_cast<const uint2 *>(src)[at];
    float2         sum   = {};
    for (unsigned p = 0; p < team.size; p++)
        asm volatile("st.volatile.v4.u32 [%0], {%1, %2, %3, %2};" ::"l"(
                         &team.scratch[p]->packets[epoch % 2][team.rank][at]),
                     "r"(input.x), "r"(epoch), "r"(input.y));
    for (unsigned p = 0; p < team.size; p++) {
        const long long start = clock64();
        uint4           packet;
        do
            asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(packet.x), "=r"(packet.y), "=r"(packet.z), "=r"(packet.w)
                         : "l"(&ours->packets[epoch % 2][p][at]));
        while ((packet.y != epoch || packet.w != epoch) && clock64() - start < PATIENCE);
        sum = {sum.x + __uint_as_float(packet.x), sum.y + __uint_as_float(packet.z)};
    }
    dst[at] = sum;
    __syncthreads();
    if (at == 0)
        ours->epoch = epoch;
}

__global__ void arrive(const __grid_constant__ Team team)
{
    Scratch *ours = team.scratch[team.rank];
    ours->flag    = 0;
    __threadfence();
    ours->is_last = atomicAdd(&team.scratch[0]->arrivals, 1) % team.size == team.size - 1;
}

__global__ void sum_for_all(const __grid_constant__ Team team, const __grid_constant__ Buffers all,
                            size_t count)
{
    Scratch *ours = team.scratch[team.rank];
    if (!ours->is_last)
        return;
    for (size_t at = blockIdx.x * THREADS + threadIdx.x; at < count; at += gridDim.x * THREADS) {
        float4 sum = {};
        for (unsigned p = 0; p < team.size; p++) {
            const float4 x = all.src[p][at];
            sum            = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
        }
        for (unsigned p = 0; p < team.size; p++)
            all.dst[p][at] = sum;
    }
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0 && atomicInc(&ours->workers_done, gridDim.x - 1) == gridDim.x - 1)
        for (unsigned p = 0; p < team.size; p++)
            team.scratch[p]->flag = 1;
}

static void meet(ncclComm *comm)
{
    __atomic_add_fetch(&comm->board->arrivals, 1, __ATOMIC_ACQ_REL);
    for (comm->meetings++; __atomic_load_n(&comm->board->arrivals, __ATOMIC_ACQUIRE) <
                           comm->meetings * comm->team.size;)
        sched_yield();
}

/* Maps every rank's allocation. */
template <class T> static void share(ncclComm *comm, const void *ours, T *(&all)[RANKS])
{
    all[comm->team.rank] = static_cast<T *>(const_cast<void *>(ours));
    cudaIpcGetMemHandle(&comm->board->handles[comm->team.rank], all[comm->team.rank]);
    meet(comm);
    for (unsigned p = 0; p < comm->team.size; p++)
        if (p != comm->team.rank)
            cudaIpcOpenMemHandle(reinterpret_cast<void **>(&all[p]), comm->board->handles[p],
                                 cudaIpcMemLazyEnablePeerAccess);
    meet(comm);
}

static ncclResult_t outcome()
{
    return cudaGetLastError() == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    const int board = memfd_create("board", 0);
    snprintf(id->internal, sizeof(id->internal), "/proc/%d/fd/%d", getpid(), board);
    return ftruncate(board, sizeof(ncclComm::Board)) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank)
{
    void *board = mmap(nullptr, sizeof(ncclComm::Board), PROT_READ | PROT_WRITE, MAP_SHARED,
                       open(id.internal, O_RDWR), 0);
    void *scratch;
    if (board == MAP_FAILED || size > int(RANKS) || cudaMalloc(&scratch, sizeof(Scratch)))
        return ncclSystemError;
    ncclComm *comm = *made =
        new ncclComm{static_cast<ncclComm::Board *>(board), {{}, unsigned(rank), unsigned(size)}};
    cudaMemset(scratch, 0, sizeof(Scratch));
    cudaDeviceSynchronize();
    cudaDeviceGetAttribute(&comm->under_mps, cudaDevAttrMpsEnabled, 0);
    share(comm, scratch, comm->team.scratch);
    return outcome();
}

/* The timer has one pair of buffers, which its first call maps. */
ncclResult_t ncclAllReduce(const void *src, void *dst, size_t count, ncclDataType_t, ncclRedOp_t,
                           ncclComm_t comm, cudaStream_t stream)
{
    const Team &team = comm->team;
    if (comm->under_mps) {
        sum_packets<<<1, count / 2, 0, stream>>>(team, static_cast<const float2 *>(src),
                                                 static_cast<float2 *>(dst));
        return outcome();
    }
    if (!comm->buffers.src[0]) {
        share(comm, src, comm->buffers.src);
        share(comm, dst, comm->buffers.dst);
    }
    const size_t blocks = std::min<size_t>((count / 4 + THREADS - 1) / THREADS, WORKERS);
    arrive<<<1, 1, 0, stream>>>(team);
    sum_for_all<<<blocks, THREADS, 0, stream>>>(team, comm->buffers, count / 4);
    return cuStreamWaitValue32(stream, CUdeviceptr(&team.scratch[team.rank]->flag), 1,
                               CU_STREAM_WAIT_VALUE_EQ)
               ? ncclUnhandledCudaError
               : outcome();
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    meet(comm);
    delete comm;
    return ncclSuccess;
}
