/* Checks every GPU kernel against the host's, bit for bit, and then times the shapes of collectives
 * against the driver's own copy: `make bench/cuda_kernels && bench/cuda_kernels [check]`. */
#include "../test/gtest/cuda/emulate.h"

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MIB          ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MOST_RANGES  72

#define CUDA(call) require((call), #call)
static void require(CUresult result, const char *call)
{
    if (result != CUDA_SUCCESS) {
        fprintf(stderr, "%s failed with CUDA error %d\n", call, result);
        exit(1);
    }
}

static CUfunction         functions[CUDA_KERNELS];
static CUdeviceptr        counter;
static volatile uint64_t *done; /* In pinned memory. */

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e6 + (double)time.tv_nsec / 1e3;
}

/* Launches, and waits for the kernel's own word that it has ended. */
static void run(cuda_launch_t *launch)
{
    void *parameters[]      = {&launch->work};
    launch->work.done       = (uintptr_t)done;
    launch->work.done_value = *done + 1;
    launch->work.counter    = counter;
    CUDA(cuLaunchKernel(functions[launch->kernel], launch->blocks, launch->jobs, 1,
                        CUDA_BLOCK_THREADS, 1, 1, 0, NULL, parameters, NULL));
    for (const double start = now(); *done != launch->work.done_value;)
        if (now() - start > 1e6) {
            CUDA(cuCtxSynchronize());
            CUDA(*done == launch->work.done_value ? CUDA_SUCCESS : CUDA_ERROR_TIMEOUT);
        }
}

/* ---- The check ---- */

#define SLOT_BYTES  ((size_t)20480)
#define ARENA_BYTES (MOST_RANGES * SLOT_BYTES)

static size_t below(size_t limit)
{
    static uint64_t state = 1;
    state                 = state * 6364136223846793005U + 1442695040888963407U;
    return (size_t)(state >> 33) % limit;
}

/* Runs of zeros, of ordinary numbers, of any bytes, and of the bytes that edge cases are made of.
 */
static void draw(unsigned char *bytes, size_t count, bool only_ordinary)
{
    static const unsigned char edges[] = {0, 0, 0, 0, 1, 0x80, 0x80, 0x7f, 0xff, 0x7c, 0xf0};
    size_t                     kind    = 0;
    for (size_t at = 0; at < count; at++) {
        kind                 = at % 16 ? kind : below(only_ordinary ? 3 : 6);
        const size_t kinds[] = {
            0,          at % 2 ? 0x3f : below(256), at % 2 ? 0xbf + below(2) : below(256),
            below(256), edges[below(COUNT(edges))], edges[below(COUNT(edges))]};
        bytes[at] = (unsigned char)kinds[kind];
    }
}

/* Random jobs, each range in a slot of its own, as offsets into an arena. */
typedef struct shape {
    unsigned sources, targets, jobs;
    size_t   bytes[4];
    uint64_t ranges[4][MOST_RANGES];
    uint64_t factors[MOST_RANGES];
} shape_t;

static uint64_t draw_factor(unsigned kernel)
{
    const ucc_datatype_t datatype = cuda_kernel_reduction(kernel).datatype;
    const double         real     = ((double)below(4000) - 2000) / 777;
    const float          single   = (float)real;
    uint64_t             factor   = 0;
    if (datatype == UCC_DT_FLOAT64)
        memcpy(&factor, &real, sizeof(real));
    else if (TUTTI_TYPE_BIT(datatype) & TUTTI_ALL_INTS)
        factor = below(256);
    else
        memcpy(&factor, &single, sizeof(single));
    return factor;
}

static shape_t draw_shape(unsigned kernel, size_t element_bytes)
{
    shape_t shape = {.sources = 1 + below(8), .targets = 1 + below(4), .jobs = 1 + below(4)};
    if (kernel >= CUDA_KERNEL_CUT && below(4)) {
        shape.sources = 9 + below(56);
        shape.jobs    = 1;
    }
    for (unsigned k = 0; k < shape.sources; k++)
        shape.factors[k] = draw_factor(kernel);
    if (kernel == CUDA_KERNEL_COPY || kernel == CUDA_KERNEL_SWAP)
        shape.sources = kernel == CUDA_KERNEL_SWAP ? 2 : 1;
    if (kernel == CUDA_KERNEL_SWAP)
        shape.targets = 0;
    const size_t unit = below(2) ? element_bytes : 1;
    const bool   same = below(2);
    size_t       slot = 0;
    for (unsigned job = 0; job < shape.jobs; job++) {
        uint64_t    *ranges = shape.ranges[job];
        const size_t shared = below(256) / unit * unit;
        shape.bytes[job] =
            (1 + below((below(2) ? 64 : SLOT_BYTES - 512) / element_bytes)) * element_bytes;
        for (unsigned k = 0; k < shape.sources + shape.targets; k++)
            ranges[k] = slot++ * SLOT_BYTES + (same ? shared : below(256) / unit * unit);
        if (shape.targets && below(2))
            ranges[shape.sources + below(shape.targets)] = ranges[below(shape.sources)];
    }
    return shape;
}

static cuda_launch_t describe(unsigned kernel, const shape_t *shape, uint32_t divisor,
                              uint64_t base)
{
    cuda_launch_t launch = {
        .kernel = kernel,
        .work   = {.divisor = divisor, .sources = shape->sources, .targets = shape->targets}};
    if (kernel >= CUDA_KERNEL_SCALED)
        cuda_launch_scaled(&launch, cuda_kernel_reduction(kernel).datatype, shape->sources,
                           shape->targets, shape->factors);
    for (unsigned job = 0; job < shape->jobs; job++) {
        uint64_t ranges[MOST_RANGES];
        for (unsigned k = 0; k < MOST_RANGES; k++)
            ranges[k] = base + shape->ranges[job][k];
        cuda_launch_add(&launch, ranges, ranges + shape->sources, shape->bytes[job]);
    }
    return launch;
}

/* The whole arena must match, so a stray write shows too. */
static bool check(unsigned rounds)
{
    static const uint32_t divisors[] = {1, 2, 3, 7, 28, 300, 70001};
    static unsigned char  drawn[ARENA_BYTES], wanted[ARENA_BYTES], got[ARENA_BYTES];
    CUdeviceptr           arena;
    unsigned              launches = 0, wrong = 0;
    CUDA(cuMemAlloc(&arena, ARENA_BYTES));
    draw(drawn, ARENA_BYTES, false);
    for (unsigned kernel = 0; kernel < CUDA_KERNELS; kernel++)
        for (unsigned round = 0; functions[kernel] && round < rounds; round++, launches++) {
            const shape_t  shape = draw_shape(kernel, cuda_kernel_reduction(kernel).element_bytes);
            const uint32_t divisor = divisors[below(COUNT(divisors) - 1) + (shape.sources == 1)];
            if (shape.sources == 1 && cuda_kernel_reduction(kernel).op != UCC_OP_AVG &&
                kernel != CUDA_KERNEL_COPY && kernel < CUDA_KERNEL_SCALED) {
                launches--; /* The library would launch a copy. */
                continue;
            }
            cuda_launch_t launch = describe(kernel, &shape, divisor, (uintptr_t)wanted);
            memcpy(wanted, drawn, ARENA_BYTES);
            cuda_work_emulate(cuda_kernel_name(kernel), &launch.work, launch.jobs);

            launch        = describe(kernel, &shape, divisor, arena);
            launch.blocks = below(4) ? launch.blocks : 1; /* So that it strides. */
            CUDA(cuMemcpyHtoD(arena, drawn, ARENA_BYTES));
            run(&launch);
            CUDA(cuMemcpyDtoH(got, arena, ARENA_BYTES));
            if (memcmp(got, wanted, ARENA_BYTES) == 0)
                continue;
            size_t at = 0;
            while (got[at] == wanted[at])
                at++;
            printf("%s, round %u, %u sources: byte %zu is %#x, not %#x\n", cuda_kernel_name(kernel),
                   round, shape.sources, at, got[at], wanted[at]);
            wrong++;
            break;
        }
    CUDA(cuMemFree(arena));
    printf("%u launches checked, %u wrong\n", launches, wrong);
    return wrong == 0;
}

/* ---- The timings ---- */

#define MOST_RANKS   8
#define BUFFER_BYTES (256 * MIB)

typedef enum { ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL, SWAP, PREMULTIPLIED } pattern_t;

typedef struct subject {
    const char        *name;
    pattern_t          pattern;
    ucc_datatype_t     datatype;
    ucc_reduction_op_t op;
    size_t             shift; /* Of the sources, from an aligned address. */
} subject_t;

static const subject_t subjects[] = {
    {"allreduce", ALLREDUCE, UCC_DT_FLOAT32, UCC_OP_SUM, 0},
    {"reduce_scatter", REDUCE_SCATTER, UCC_DT_FLOAT32, UCC_OP_SUM, 0},
    {"allgather", ALLGATHER, 0, 0, 0},
    {"alltoall", ALLTOALL, 0, 0, 0},
    {"alltoall, in place", SWAP, 0, 0, 0},
    {"allreduce, shifted 4", ALLREDUCE, UCC_DT_FLOAT32, UCC_OP_SUM, 4},
    {"alltoall, shifted 1", ALLTOALL, 0, 0, 1},
    {"allreduce, bfloat16 avg", ALLREDUCE, UCC_DT_BFLOAT16, UCC_OP_AVG, 0},
    {"allreduce, float16 max", ALLREDUCE, UCC_DT_FLOAT16, UCC_OP_MAX, 0},
    {"allreduce, e4m3", ALLREDUCE, TUTTI_DT_FLOAT8_E4M3, UCC_OP_SUM, 0},
    {"allreduce, e5m2", ALLREDUCE, TUTTI_DT_FLOAT8_E5M2, UCC_OP_SUM, 0},
    {"premultiplied", PREMULTIPLIED, UCC_DT_FLOAT32, UCC_OP_SUM, 0},
    {"premultiplied, bfloat16", PREMULTIPLIED, UCC_DT_BFLOAT16, UCC_OP_SUM, 0},
    {"allreduce, float64", ALLREDUCE, UCC_DT_FLOAT64, UCC_OP_SUM, 0},
    {"allreduce, int8", ALLREDUCE, UCC_DT_INT8, UCC_OP_SUM, 0},
    {"allreduce, int8 avg", ALLREDUCE, UCC_DT_INT8, UCC_OP_AVG, 0},
    {"allreduce, int64 avg", ALLREDUCE, UCC_DT_INT64, UCC_OP_AVG, 0},
};

static CUdeviceptr inputs[MOST_RANKS], outputs[MOST_RANKS];

/* `bytes` is a rank's larger buffer. */
static cuda_launch_t plan(const subject_t *subject, unsigned ranks, size_t bytes)
{
    const tutti_reduction_t reduction = {.datatype = subject->datatype,
                                         .op       = subject->op,
                                         .ranks    = 3 /* AVG gets no easy divisor. */};
    const pattern_t pattern = subject->pattern == PREMULTIPLIED ? ALLREDUCE : subject->pattern;
    const size_t    block   = pattern == ALLREDUCE ? bytes : bytes / ranks;
    cuda_launch_t   launch;
    uint64_t        factors[MOST_RANKS];
    for (unsigned rank = 0; rank < MOST_RANKS; rank++)
        factors[rank] = 0x3eaaaaab; /* A third, as a float. */
    if (subject->pattern == PREMULTIPLIED)
        cuda_launch_scaled(&launch, subject->datatype, ranks, ranks, factors);
    else if (pattern == SWAP)
        cuda_launch_swap(&launch);
    else if (pattern == ALLGATHER || pattern == ALLTOALL)
        cuda_launch_copy(&launch, pattern == ALLGATHER ? ranks : 1);
    else
        cuda_launch_reduce(&launch, &reduction, ranks, pattern == ALLREDUCE ? ranks : 1,
                           TUTTI_REDUCE_FINAL);

    for (unsigned rank = 0; rank < (pattern == ALLREDUCE ? 1 : ranks); rank++) {
        uint64_t sources[MOST_RANKS], targets[MOST_RANKS];
        for (unsigned peer = 0; peer < ranks; peer++) {
            sources[peer]       = inputs[peer] + rank * block + subject->shift;
            targets[peer]       = outputs[peer] + rank * block;
            const uint64_t mine = outputs[rank] + peer * block, pair[] = {mine, targets[peer]};
            if (pattern == ALLTOALL)
                cuda_launch_add(&launch, &sources[peer], &mine, block);
            else if (pattern == SWAP && peer < rank)
                cuda_launch_add(&launch, pair, NULL, block);
        }
        if (pattern == ALLGATHER)
            cuda_launch_add(&launch, &sources[rank], targets, block);
        else if (pattern == ALLREDUCE || pattern == REDUCE_SCATTER)
            cuda_launch_add(&launch, sources, &targets[rank], block);
    }
    return launch;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median microseconds from the launch until the host knows that it has ended. */
static double measure(cuda_launch_t launch)
{
    double times[15];
    for (size_t round = 0; round < COUNT(times); round++) {
        const double start = now();
        run(&launch);
        times[round] = now() - start;
        CUDA(cuCtxSynchronize());
    }
    qsort(times, COUNT(times), sizeof(times[0]), ascending);
    return times[COUNT(times) / 2];
}

/* Bytes read and written in a microsecond, by copies that follow each other with no gap. */
static double copy_rate(void)
{
    const unsigned copies = 64;
    CUDA(cuCtxSynchronize());
    const double start = now();
    for (unsigned copy = 0; copy < copies; copy++)
        CUDA(cuMemcpyDtoDAsync(outputs[copy % MOST_RANKS], inputs[copy % MOST_RANKS], BUFFER_BYTES,
                               NULL));
    CUDA(cuCtxSynchronize());
    return 2.0 * BUFFER_BYTES * copies / (now() - start);
}

static void print_timings(void)
{
    static unsigned char drawn[4 * MIB];
    draw(drawn, sizeof(drawn), true);
    for (unsigned rank = 0; rank < MOST_RANKS; rank++) {
        CUDA(cuMemAlloc(&inputs[rank], BUFFER_BYTES + sizeof(drawn)));
        CUDA(cuMemAlloc(&outputs[rank], BUFFER_BYTES));
        CUDA(cuMemcpyHtoD(inputs[rank], drawn, sizeof(drawn)));
        for (size_t at = sizeof(drawn); at <= BUFFER_BYTES; at += sizeof(drawn))
            CUDA(cuMemcpyDtoD(inputs[rank] + at, inputs[rank], sizeof(drawn)));
    }
    copy_rate();
    const double rate = copy_rate();
    printf("The driver's copy reads and writes %.0f GB/s. On 2, 4 and 8 ranks:\n%-24s %-21s %-21s "
           "%s\n",
           rate / 1e3, "", "% of it at 256 MiB", "us at 1 KiB", "us at 1 MiB");
    for (size_t row = 0; row < COUNT(subjects); row++) {
        printf("%-24s", subjects[row].name);
        for (unsigned ranks = 2; ranks <= MOST_RANKS; ranks *= 2) {
            const cuda_launch_t launch = plan(&subjects[row], ranks, BUFFER_BYTES);
            const unsigned      ranges =
                launch.kernel == CUDA_KERNEL_SWAP ? 4 : launch.work.sources + launch.work.targets;
            printf(" %6.1f", 100.0 * launch.jobs * ranges * (double)launch.work.words[0] /
                                 measure(launch) / rate);
        }
        for (size_t bytes = 1024; bytes <= MIB; bytes *= 1024)
            for (unsigned ranks = 2; ranks <= MOST_RANKS; ranks *= 2)
                printf(" %6.1f", measure(plan(&subjects[row], ranks, bytes)));
        printf("\n");
    }
}

int main(int argc, char **argv)
{
    const bool only_check = argc > 1 && strcmp(argv[1], "check") == 0;
    CUcontext  context;
    CUmodule   module;
    char       name[100];
    CUDA(cuInit(0));
    CUDA(cuDeviceGetName(name, sizeof(name), 0));
    CUDA(cuDevicePrimaryCtxRetain(&context, 0));
    CUDA(cuCtxSetCurrent(context));
    CUDA(cuMemAlloc(&counter, sizeof(uint32_t)));
    CUDA(cuMemsetD32(counter, 0, 1));
    CUDA(cuMemAllocHost((void **)&done, sizeof(*done)));
    *done = 0;

    const double start = now();
    CUDA(cuModuleLoadData(&module, cuda_kernels_image));
    const double loaded = now();
    for (unsigned kernel = 0; kernel < CUDA_KERNELS; kernel++)
        if (cuda_kernel_name(kernel))
            CUDA(cuModuleGetFunction(&functions[kernel], module, cuda_kernel_name(kernel)));
    printf("%s: the image loads in %.1f ms, and all its kernels in %.1f ms more\n", name,
           (loaded - start) / 1e3, (now() - loaded) / 1e3);

    const bool right = check(only_check ? 8 : 60);
    if (!only_check)
        print_timings();
    return right ? 0 : 1;
}
