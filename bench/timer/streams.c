/* Times steps of a one-thread kernel and an NCCL call on one stream, with one wait after many
 * steps.
 *
 *   timer-streams RANKS processes|threads [MACHINE...]
 *
 * It takes the orders of timer.c, with the styles "eager" and "graph". The library path decides
 * whose NCCL it times. The collective "ring" is a send to the next rank.
 *
 * Within scripts/rig, a MACHINE such as m1 for each rank puts it on that one's network. */
#include <cuda.h>
#include <fcntl.h>
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MOST_RANKS  64
#define MOST_BYTES  ((size_t)256 << 20)
#define GRAPH_STEPS 20
/* Between machines, a larger call takes so long that a few steps do. */
#define RIG_LONG_BYTES ((size_t)1 << 20)
#define RIG_STEPS      2

#define CHECK(call)                                             \
    do {                                                        \
        const int result = (int)(call);                         \
        if (result) {                                           \
            printf("@ failed %s answered %d\n", #call, result); \
            exit(1);                                            \
        }                                                       \
    } while (0)

static const char ptx[] = ".version 7.0\n.target sm_70\n.address_size 64\n"
                          ".visible .entry step() { ret; }";

static struct {
    pthread_barrier_t barrier;
    ncclUniqueId      id;
    char              collective[32], style[32];
    size_t            bytes; /* Of the larger buffer. 0 ends the program. */
    double            budget, seconds[MOST_RANKS];
    bool              wrong;
} * board;

static int  size;
static bool on_rig;

typedef struct rank {
    int         id;
    ncclComm_t  comm;
    CUstream    stream;
    CUfunction  kernel;
    CUdeviceptr src, dst;
} rank_t;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static bool is(const char *collective)
{
    return strcmp(board->collective, collective) == 0;
}

/* Returns the last element that it writes, and what is due there. Rank r's input is all r + 1. */
static size_t step(const rank_t *rank, float *due)
{
    const size_t count = board->bytes / sizeof(float), each = count / (size_t)size;
    void        *src = (void *)rank->src, *dst = (void *)rank->dst; /* NOLINT(*-int-to-ptr) */
    CHECK(cuLaunchKernel(rank->kernel, 1, 1, 1, 1, 1, 1, 0, rank->stream, NULL, NULL));
    *due = (float)(is("allgather") || is("alltoall") ? size : size * (size + 1) / 2);
    if (is("allreduce")) {
        CHECK(ncclAllReduce(src, dst, count, ncclFloat, ncclSum, rank->comm, rank->stream));
    } else if (is("reduce_scatter")) {
        CHECK(ncclReduceScatter(src, dst, each, ncclFloat, ncclSum, rank->comm, rank->stream));
        return each - 1;
    } else if (is("allgather")) {
        CHECK(ncclAllGather(src, dst, each, ncclFloat, rank->comm, rank->stream));
    } else if (is("alltoall")) {
        CHECK(ncclAlltoAll(src, dst, each, ncclFloat, rank->comm, rank->stream));
    } else if (is("bcast")) {
        CHECK(ncclBcast(rank->id ? dst : src, count, ncclFloat, 0, rank->comm, rank->stream));
        *due = rank->id != 0;
    } else {
        const int before = (rank->id + size - 1) % size;
        CHECK(ncclGroupStart());
        CHECK(ncclSend(src, count, ncclFloat, (rank->id + 1) % size, rank->comm, rank->stream));
        CHECK(ncclRecv(dst, count, ncclFloat, before, rank->comm, rank->stream));
        CHECK(ncclGroupEnd());
        *due = (float)(before + 1);
    }
    return (is("allgather") || is("alltoall") ? each * (size_t)size : count) - 1;
}

/* The slowest rank's seconds for so many runs of `steps` steps. */
static double run(const rank_t *rank, CUgraphExec graph, unsigned steps, unsigned runs)
{
    float  due;
    double most = 0;
    pthread_barrier_wait(&board->barrier);
    const double start = now();
    for (unsigned k = 0; k < runs * (graph ? 1 : steps); k++) {
        if (graph)
            CHECK(cuGraphLaunch(graph, rank->stream));
        else
            step(rank, &due);
    }
    CHECK(cuStreamSynchronize(rank->stream));
    board->seconds[rank->id] = now() - start;
    pthread_barrier_wait(&board->barrier);
    for (int other = 0; other < size; other++)
        most = board->seconds[other] > most ? board->seconds[other] : most;
    return most;
}

static void time_cell(const rank_t *rank)
{
    CUgraph        captured = NULL;
    CUgraphExec    graph    = NULL;
    float          due, got;
    const size_t   last  = step(rank, &due);
    const unsigned steps = on_rig && board->bytes > RIG_LONG_BYTES ? RIG_STEPS : GRAPH_STEPS;
    if (strcmp(board->style, "graph") == 0) {
        CHECK(cuStreamBeginCapture(rank->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        for (unsigned k = 0; k < steps; k++)
            step(rank, &due);
        CHECK(cuStreamEndCapture(rank->stream, &captured));
        CHECK(cuGraphInstantiateWithFlags(&graph, captured, 0));
    }
    CHECK(cuMemsetD32Async(rank->dst, 0, board->bytes / sizeof(float), rank->stream));
    run(rank, graph, steps, 1);
    const unsigned runs    = 1 + (unsigned)(board->budget / run(rank, graph, steps, 1));
    const double   seconds = run(rank, graph, steps, runs);
    CHECK(cuMemcpyDtoHAsync(&got, rank->dst + last * sizeof(got), sizeof(got), rank->stream));
    CHECK(cuStreamSynchronize(rank->stream));
    if (got != due)
        board->wrong = true;
    if (graph) {
        CHECK(cuGraphExecDestroy(graph));
        CHECK(cuGraphDestroy(captured));
    }
    pthread_barrier_wait(&board->barrier);
    if (rank->id == 0 && board->wrong)
        puts("@ wrong the last element is not what is due");
    else if (rank->id == 0)
        printf("@ time %.3f %u 0 nccl\n", seconds * 1e6 / runs / steps, runs * steps);
}

static void read_order(void)
{
    char line[256];
    board->wrong = false;
    if (!fgets(line, sizeof(line), stdin) || /* NOLINTNEXTLINE(cert-err34-c): our own orders */
        sscanf(line, "%31s %zu %*s %31s %lf", board->collective, &board->bytes, board->style,
               &board->budget) != 4)
        board->bytes = 0;
    board->budget *= 1e-6;
    CHECK(board->bytes > MOST_BYTES);
}

/* The ranks stay in the rig's other namespaces, since they share one MPS server. */
static void enter_machine(const char *name)
{
    char path[256], pid[16];
    snprintf(path, sizeof(path), "/run/rig/%s", name);
    FILE *file = fopen(path, "re");
    CHECK(!file || fscanf(file, "%15s", pid) != 1 || fclose(file));
    for (const char *const *kind = (const char *const[]){"net", "uts", NULL}; *kind; kind++) {
        snprintf(path, sizeof(path), "/proc/%s/ns/%s", pid, *kind);
        CHECK(setns(open(path, O_RDONLY | O_CLOEXEC), 0));
    }
}

static void *be_rank(void *argument)
{
    rank_t     *rank  = argument;
    const float input = (float)rank->id + 1;
    unsigned    bits;
    int         gpus;
    CUcontext   context;
    CUmodule    module;
    memcpy(&bits, &input, sizeof(bits));
    CHECK(cuInit(0));
    CHECK(cuDeviceGetCount(&gpus));
    CHECK(cuDevicePrimaryCtxRetain(&context, rank->id % gpus));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&rank->stream, CU_STREAM_NON_BLOCKING));
    CHECK(cuModuleLoadData(&module, ptx));
    CHECK(cuModuleGetFunction(&rank->kernel, module, "step"));
    CHECK(cuMemAlloc(&rank->src, MOST_BYTES));
    CHECK(cuMemAlloc(&rank->dst, MOST_BYTES));
    CHECK(cuMemsetD32Async(rank->src, bits, MOST_BYTES / sizeof(bits), rank->stream));
    if (rank->id == 0)
        CHECK(ncclGetUniqueId(&board->id));
    pthread_barrier_wait(&board->barrier);
    CHECK(ncclCommInitRank(&rank->comm, size, board->id, rank->id));
    pthread_barrier_wait(&board->barrier);
    if (rank->id == 0)
        puts("@ ready now");
    for (;;) {
        if (rank->id == 0)
            read_order();
        pthread_barrier_wait(&board->barrier);
        if (!board->bytes)
            break;
        time_cell(rank);
    }
    CHECK(ncclCommDestroy(rank->comm));
    return NULL;
}

int main(int count, char **arguments)
{
    static rank_t         ranks[MOST_RANKS];
    pthread_t             threads[MOST_RANKS];
    pthread_barrierattr_t shared;
    size = count >= 3 ? (int)strtol(arguments[1], NULL, 10) : 0;
    if (size < 2 || size > MOST_RANKS || (count > 3 && count != 3 + size)) {
        fputs("usage: timer-streams RANKS processes|threads [MACHINE...]\n", stderr);
        return 2;
    }
    const bool in_threads = strcmp(arguments[2], "threads") == 0;
    on_rig                = count > 3;
    setvbuf(stdout, NULL, _IOLBF, 0);
    board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board == MAP_FAILED);
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->barrier, &shared, (unsigned)size);
    for (int id = 1; id < size; id++) {
        ranks[id].id = id;
        if (in_threads) {
            CHECK(pthread_create(&threads[id], NULL, be_rank, &ranks[id]));
        } else if (fork() == 0) {
            if (on_rig)
                enter_machine(arguments[3 + id]);
            be_rank(&ranks[id]);
            return 0;
        }
    }
    be_rank(&ranks[0]);
    for (int id = 1; id < size; id++)
        CHECK(in_threads ? pthread_join(threads[id], NULL) : wait(NULL) < 0);
    return 0;
}
