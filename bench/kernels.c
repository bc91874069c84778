/* Times the host's kernels against memcpy: `make bench/kernels && bench/kernels [ISA]`.
 *
 * A figure is the rate of bytes read and written, over memcpy's rate at the same footprint. In the
 * second table another thread writes the last source before each call, as a peer does. */
#include "components/mc/cpu/kernels.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define KIB          ((size_t)1024)
#define LARGEST      (96 * KIB * KIB)
#define MOST_SOURCES 8
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* With no element, it is a copy: ours, or memcpy if it has no name either. */
typedef struct subject {
    const char        *name;
    unsigned           sources, flags;
    size_t             element_bytes;
    ucc_datatype_t     datatype;
    ucc_reduction_op_t op;
} subject_t;

static const subject_t libc = {.sources = 1};

/* The first few are timed on a peer's data too. */
#define PEER_SUBJECTS 5
static const subject_t subjects[] = {
    {"copy", 1, 0, 0, 0, 0},
    {"copy, streamed", 1, TUTTI_COPY_STREAM, 0, 0, 0},
    {"float32 sum", 2, 0, 4, UCC_DT_FLOAT32, UCC_OP_SUM},
    {"float32 sum, streamed", 2, TUTTI_REDUCE_STREAM, 4, UCC_DT_FLOAT32, UCC_OP_SUM},
    {"bfloat16 sum", 2, 0, 2, UCC_DT_BFLOAT16, UCC_OP_SUM},
    {"float32 sum of 4", 4, 0, 4, UCC_DT_FLOAT32, UCC_OP_SUM},
    {"float32 sum of 8", 8, 0, 4, UCC_DT_FLOAT32, UCC_OP_SUM},
    {"float32 max", 2, 0, 4, UCC_DT_FLOAT32, UCC_OP_MAX},
    {"float64 avg", 2, TUTTI_REDUCE_FINAL, 8, UCC_DT_FLOAT64, UCC_OP_AVG},
    {"float16 sum", 2, 0, 2, UCC_DT_FLOAT16, UCC_OP_SUM},
    {"float16 min", 2, 0, 2, UCC_DT_FLOAT16, UCC_OP_MIN},
    {"bfloat16 avg of 8", 8, TUTTI_REDUCE_FINAL, 2, UCC_DT_BFLOAT16, UCC_OP_AVG},
    {"float8_e4m3 sum", 2, 0, 1, TUTTI_DT_FLOAT8_E4M3, UCC_OP_SUM},
    {"float8_e5m2 sum", 2, 0, 1, TUTTI_DT_FLOAT8_E5M2, UCC_OP_SUM},
    {"float32_complex prod", 2, 0, 8, UCC_DT_FLOAT32_COMPLEX, UCC_OP_PROD},
    {"int8 prod", 2, 0, 1, UCC_DT_INT8, UCC_OP_PROD},
    {"int8 avg", 2, TUTTI_REDUCE_FINAL, 1, UCC_DT_INT8, UCC_OP_AVG},
    {"int32 sum", 2, 0, 4, UCC_DT_INT32, UCC_OP_SUM},
    {"int64 max", 2, 0, 8, UCC_DT_INT64, UCC_OP_MAX},
    {"int64 avg", 2, TUTTI_REDUCE_FINAL, 8, UCC_DT_INT64, UCC_OP_AVG},
    {"int128 sum", 2, 0, 16, UCC_DT_INT128, UCC_OP_SUM},
    {"float64_index maxloc", 2, 0, 16, TUTTI_DT_FLOAT64_INDEX, UCC_OP_MAXLOC},
    {"float128 sum", 2, 0, 16, UCC_DT_FLOAT128, UCC_OP_SUM},
};

static cpu_isa_t isa;
static char     *arena;

/* Each 16 bits are a normal number in every float type, x87's included. */
static void fill(char *at, size_t bytes)
{
    memset(at, 0xbc, bytes);
}

/* The bytes that the peer is to write at `peer_target`, or SIZE_MAX for it to end. The peer's
 * store of 0 answers. */
static atomic_size_t peer_order;
static char         *peer_target;

static void pin(unsigned nth)
{
    cpu_set_t cores;
    sched_getaffinity(0, sizeof(cores), &cores);
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &cores) && nth-- != 0)
            CPU_CLR(core, &cores);
    sched_setaffinity(0, sizeof(cores), &cores);
}

static void *peer(void *unused)
{
    pin(1);
    for (size_t bytes = 0; bytes != SIZE_MAX; bytes = atomic_load(&peer_order))
        if (bytes) {
            cpu_isas[isa]->copy(peer_target, arena + LARGEST / 2, bytes, 0);
            atomic_store(&peer_order, 0);
        }
    return unused;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median nanoseconds of a call, on ranges that start 16 bytes into a line, as malloc's do. */
static double measure(const subject_t *subject, size_t bytes, bool from_peer)
{
    const tutti_reduction_t reduction = {cpu_kernel_find(isa, subject->datatype, subject->op),
                                         subject->datatype, subject->element_bytes, subject->op, 3};
    const size_t            stride    = (bytes + 255) / 128 * 128;
    const size_t            count     = subject->element_bytes ? bytes / subject->element_bytes : 0;
    char *const             dst       = arena + 16;
    const void             *srcs[MOST_SOURCES] = {0};
    for (unsigned k = 0; k < subject->sources; k++)
        srcs[k] = peer_target = dst + (k + 1) * stride;
    fill(dst, (subject->sources + 1) * stride);

    double       times[101];
    const size_t rounds = bytes > 4 * KIB * KIB ? 3 : from_peer ? COUNT(times) : 7;
    const size_t calls  = from_peer ? 1 : 1 + KIB * KIB / (bytes + 512);
    for (size_t round = 0; round < rounds; round++) {
        if (from_peer)
            for (atomic_store(&peer_order, bytes); atomic_load(&peer_order);)
                ;
        const double start = now();
        for (size_t call = 0; call < calls; call++) {
            if (count)
                reduction.run(&reduction, dst, srcs, subject->sources, count, subject->flags);
            else if (subject->name)
                cpu_isas[isa]->copy(dst, srcs[0], bytes, subject->flags);
            else
                memcpy(dst, srcs[0], bytes); /* NOLINT(clang-analyzer-core.NonNullParamChecker) */
        }
        times[round] = (now() - start) / (double)calls;
    }
    qsort(times, rounds, sizeof(times[0]), ascending);
    return times[rounds / 2];
}

/* The two take turns, since a shared machine's speed drifts. */
static double ratio(const subject_t *subject, size_t footprint)
{
    double ratios[5];
    for (size_t turn = 0; turn < COUNT(ratios); turn++)
        ratios[turn] = measure(&libc, footprint / 2, false) /
                       measure(subject, footprint / (subject->sources + 1), false);
    qsort(ratios, COUNT(ratios), sizeof(ratios[0]), ascending);
    return ratios[COUNT(ratios) / 2];
}

static void print_own_data(void)
{
    static const size_t footprints[] = {24 * KIB, 384 * KIB, 6 * KIB * KIB, LARGEST};
    printf("%-22s %8s %8s %8s %8s %8s %8s\n", "ratio to memcpy", "24 KiB", "384 KiB", "6 MiB",
           "96 MiB", "ns for 8", "for 256");
    for (size_t row = 0; row < COUNT(subjects); row++) {
        const subject_t *subject = &subjects[row];
        const size_t     element = subject->element_bytes ? subject->element_bytes : 4;
        printf("%-22s", subject->name);
        for (size_t size = 0; size < COUNT(footprints); size++)
            printf(" %8.2f", ratio(subject, footprints[size]));
        printf(" %8.1f %8.1f\n", measure(subject, 8 * element, false),
               measure(subject, 256 * element, false));
    }
    printf("%-22s", "memcpy, GB/s");
    for (size_t size = 0; size < COUNT(footprints); size++)
        printf(" %8.0f", (double)footprints[size] / measure(&libc, footprints[size] / 2, false));
    printf(" %8.1f %8.1f\n", measure(&libc, 32, false), measure(&libc, KIB, false));
}

static void print_peers_data(void)
{
    printf("\n%-22s %8s %8s %8s %8s\n", "ns, a peer's data", "1 KiB", "8 KiB", "64 KiB", "512 KiB");
    for (size_t row = 0; row <= PEER_SUBJECTS; row++) {
        const subject_t *subject = row < PEER_SUBJECTS ? &subjects[row] : &libc;
        printf("%-22s", subject->name ? subject->name : "memcpy");
        for (size_t bytes = KIB; bytes <= 512 * KIB; bytes *= 8)
            printf(" %8.0f", measure(subject, bytes, true));
        printf("\n");
    }
}

int main(int argc, char **argv)
{
    isa = argc > 1 ? CPU_AUTO : cpu_isa_best();
    while (argc > 1 && isa < CPU_ISAS && strcmp(argv[1], cpu_isa_names[isa]) != 0)
        isa++;
    if (isa == CPU_ISAS || !cpu_isa_usable(isa)) {
        fprintf(stderr, "this processor has no instruction set %s\n", argv[1]);
        return 2;
    }
    if (!(arena = aligned_alloc(4 * KIB, LARGEST + 4 * KIB))) {
        perror("cannot allocate the buffers");
        return 1;
    }
    printf("instruction set: %s\n", cpu_isa_names[isa]);
    print_own_data();

    cpu_set_t cores;
    pthread_t thread;
    if (sched_getaffinity(0, sizeof(cores), &cores) == 0 && CPU_COUNT(&cores) > 1 &&
        pthread_create(&thread, NULL, peer, NULL) == 0) {
        for (atomic_store(&peer_order, 1); atomic_load(&peer_order);)
            ; /* It has picked its core from the whole set. */
        pin(0);
        print_peers_data();
        atomic_store(&peer_order, SIZE_MAX);
        pthread_join(thread, NULL);
    }
    free(arena);
    return 0;
}
