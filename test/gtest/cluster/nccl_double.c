/* A double of NVIDIA's NCCL for the CUDA driver's double, compiled against NCCL's own header.
 *
 * As in NCCL's mode that never blocks, a call first answers ncclInProgress, and is launched by a
 * later poll. Its "kernel" then holds the stream until every rank has put its input in a file that
 * they share, or until an abort. It adds only int32 and float32, and divides the latter. */
#if __has_include(<nccl.h>)

#pragma GCC visibility push(default)
#include <nccl.h>
/* NCCL declares these two without a prototype. */
ncclResult_t           ncclGroupStart(void); // NOLINT(readability-redundant-declaration)
ncclResult_t           ncclGroupEnd(void);   // NOLINT(readability-redundant-declaration)
#pragma GCC visibility pop

#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define QUOTE(name)  #name
#define DRIVER(name) ((__typeof__(name) *)dlsym(dlopen("libcuda.so.1", RTLD_LAZY), QUOTE(name)))
#define MOST_RANKS   8
#define MOST_BYTES   (1 << 20)

void *cuda_double_shadow(const void *address);

typedef struct slot {
    _Atomic uint64_t put, taken; /* Calls. */
    char             input[MOST_BYTES];
} slot_t;

/* A stretch of the output: one rank's input from `from` on, or the sum of all ranks'. */
typedef struct piece {
    void  *to;
    size_t from, bytes;
    int    rank;
} piece_t;

struct ncclComm {
    slot_t  *slots;
    int      rank, size;
    uint64_t calls, *word; /* The stream waits until the second reaches the first. */
    enum { CONNECTING, IDLE, ENQUEUED, LAUNCHED, PUT, FINALIZING } state;
    CUstream       stream;
    const void    *inputs[MOST_RANKS];
    size_t         input_bytes;
    piece_t        pieces[MOST_RANKS];
    int            n_inputs, n_pieces;
    ncclDataType_t type;
    ncclRedOp_t    op;
};

static bool       grouping;
static ncclComm_t grouped;

ncclResult_t ncclGetVersion(int *version)
{
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclInvalidUsage ? "invalid usage" : "another error";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    const int fd = memfd_create("nccl double", MFD_CLOEXEC);
    snprintf(id->internal, sizeof(id->internal), "/proc/%d/fd/%d", getpid(), fd);
    return ftruncate(fd, MOST_RANKS * sizeof(slot_t)) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    const ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
    uint64_t          *word;
    if (config->magic != theirs.magic || config->blocking || getenv("NCCL_DOUBLE_REFUSES") ||
        DRIVER(cuMemHostAlloc)((void **)&word, sizeof(*word), 0) != CUDA_SUCCESS)
        return ncclInvalidUsage;
    const int fd = open(id.internal, O_RDWR);
    *word        = 0;
    *comm        = calloc(1, sizeof(**comm));
    **comm       = (struct ncclComm){
              mmap(NULL, MOST_RANKS * sizeof(slot_t), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), rank,
              size, .word = word};
    close(fd);
    return ncclInProgress;
}

static bool all_reached(ncclComm_t comm, bool taken, uint64_t calls)
{
    for (int rank = 0; rank < comm->size; rank++)
        if ((taken ? comm->slots[rank].taken : comm->slots[rank].put) < calls)
            return false;
    return true;
}

static void take(ncclComm_t comm, piece_t piece)
{
    void *to = DRIVER(cuda_double_shadow)(piece.to);
    memcpy(to, comm->slots[piece.rank < 0 ? 0 : piece.rank].input + piece.from, piece.bytes);
    for (size_t i = 0; piece.rank < 0 && i < piece.bytes / 4; i++) {
        for (int rank = 1; rank < comm->size; rank++) {
            const void *term = comm->slots[rank].input + piece.from;
            if (comm->type == ncclInt32)
                ((uint32_t *)to)[i] += ((const uint32_t *)term)[i];
            else
                ((float *)to)[i] += ((const float *)term)[i];
        }
        if (comm->op == ncclAvg)
            ((float *)to)[i] /= (float)comm->size;
    }
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *result)
{
    slot_t *own = &comm->slots[comm->rank];
    *result     = ncclSuccess;
    if (comm->state == CONNECTING || comm->state == FINALIZING) {
        *result     = ncclInProgress;
        comm->state = IDLE;
    } else if (comm->state == ENQUEUED) {
        CUstreamBatchMemOpParams wait = {.waitValue = {.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64,
                                                       .address   = (CUdeviceptr)comm->word,
                                                       .value64   = ++comm->calls}};
        DRIVER(cuStreamBatchMemOp)(comm->stream, 1, &wait, 0);
        comm->state = LAUNCHED;
    } else if (comm->state == LAUNCHED && all_reached(comm, true, comm->calls - 1)) {
        for (int i = 0; i < comm->n_inputs; i++)
            memcpy(own->input + i * comm->input_bytes, DRIVER(cuda_double_shadow)(comm->inputs[i]),
                   comm->input_bytes);
        own->put    = comm->calls;
        comm->state = PUT;
    } else if (comm->state == PUT && all_reached(comm, false, comm->calls)) {
        for (int i = 0; i < comm->n_pieces; i++)
            take(comm, comm->pieces[i]);
        own->taken     = comm->calls;
        comm->n_inputs = comm->n_pieces = 0;
        comm->state                     = IDLE;
        __atomic_store_n(comm->word, comm->calls, __ATOMIC_RELEASE);
    }
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    comm->state = FINALIZING;
    return ncclInProgress;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    __atomic_store_n(comm->word, UINT32_MAX, __ATOMIC_RELEASE);
    munmap(comm->slots, MOST_RANKS * sizeof(slot_t));
    free(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    return ncclCommAbort(comm);
}

/* ---- Calls ---- */

static ncclResult_t enqueue(ncclComm_t comm, const void *input, size_t bytes, cudaStream_t stream)
{
    if (comm->state != IDLE || !stream || (comm->n_inputs + 1) * bytes > MOST_BYTES)
        return ncclInvalidUsage;
    comm->inputs[comm->n_inputs++] = input;
    comm->input_bytes              = bytes;
    comm->stream                   = stream;
    comm->state                    = grouping ? IDLE : ENQUEUED;
    grouped                        = comm;
    return grouping ? ncclSuccess : ncclInProgress;
}

static ncclResult_t sum(ncclComm_t comm, piece_t piece, ncclDataType_t type, ncclRedOp_t op)
{
    comm->type                   = type;
    comm->op                     = op;
    comm->pieces[comm->n_pieces] = piece;
    comm->n_pieces += piece.bytes > 0;
    return (type == ncclInt32 && op == ncclSum) || (type == ncclFloat32 && op == ncclAvg)
               ? ncclSuccess
               : ncclInvalidUsage;
}

ncclResult_t ncclAllReduce(const void *src, void *dst, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return ncclReduce(src, dst, count, type, op, comm->rank, comm, stream);
}

ncclResult_t ncclReduce(const void *src, void *dst, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    return sum(comm, (piece_t){dst, 0, root == comm->rank ? 4 * count : 0, -1}, type, op)
               ? ncclInvalidUsage
               : enqueue(comm, src, 4 * count, stream);
}

ncclResult_t ncclReduceScatter(const void *src, void *dst, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return sum(comm, (piece_t){dst, 4 * count * comm->rank, 4 * count, -1}, type, op)
               ? ncclInvalidUsage
               : enqueue(comm, src, 4 * count * comm->size, stream);
}

ncclResult_t ncclBroadcast(const void *src, void *dst, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream)
{
    comm->pieces[comm->n_pieces++] = (piece_t){dst, 0, count, root};
    return type == ncclUint8 ? enqueue(comm, src, count, stream) : ncclInvalidUsage;
}

ncclResult_t ncclAllGather(const void *src, void *dst, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    for (int rank = 0; rank < comm->size; rank++)
        comm->pieces[comm->n_pieces++] = (piece_t){(char *)dst + rank * count, 0, count, rank};
    return type == ncclUint8 ? enqueue(comm, src, count, stream) : ncclInvalidUsage;
}

/* A group sends one length to each rank in turn. */
ncclResult_t ncclSend(const void *src, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return grouping && type == ncclUint8 && peer == comm->n_inputs
               ? enqueue(comm, src, count, stream)
               : ncclInvalidUsage;
}

ncclResult_t ncclRecv(void *dst, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    comm->pieces[comm->n_pieces++] = (piece_t){dst, comm->rank * count, count, peer};
    return grouping && type == ncclUint8 && stream ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclGroupStart(void)
{
    grouping = true;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    grouping       = false;
    grouped->state = ENQUEUED;
    return ncclInProgress;
}

#endif
