/* The GPU kernels' image, and how to describe work to them. Nothing here calls the driver.
 *
 * One launch runs several jobs. Each job reads `sources` ranges, reduces them as the host does, and
 * writes the result to `targets` ranges, all of one length and at any alignment. On N ranks:
 *
 *                    kernel  jobs   sources  targets
 *   allreduce        reduce  1      N        N
 *   reduce_scatter   reduce  N      N        1
 *   allgather        copy    N      1        N
 *   alltoall         copy    N * N  1        1
 *   ... in place     swap    pairs  2        0
 *
 * A target may be exactly one of its own job's sources. It overlaps nothing else in the launch. */
#ifndef TUTTI_MC_CUDA_KERNELS_H
#define TUTTI_MC_CUDA_KERNELS_H

#include "utils/reductions.h"

#include <ucc/api/tutti_mc.h>

BEGIN_C_DECLS

#define CUDA_BLOCK_THREADS 256
#define CUDA_CHUNK_BYTES   16  /* What a thread moves at a time. */
#define CUDA_LINE_BYTES    128 /* What a block's first chunk is aligned to. */

/* A job takes 1 + sources + targets words. A premultiplied sum's factors take the last ones. */
#define CUDA_WORK_WORDS 251

/* Every kernel's one parameter. Addresses are the device's. */
typedef struct cuda_work {
    /* Unless it is 0, the uint64_t at `done` gets `done_value` once all results are visible to the
     * whole system. That takes `counter`: a zeroed uint32_t in device memory, which no other launch
     * uses meanwhile, and which is left zeroed. */
    uint64_t done, done_value, counter;
    uint64_t guard;   /* Unless it is 0, the jobs are skipped if the byte there is not 0. */
    uint32_t divisor; /* For AVG. */
    uint8_t  sources, targets;
    bool     mixed;                  /* Some job's ranges differ in their alignment. */
    uint64_t words[CUDA_WORK_WORDS]; /* For each job: its bytes, its sources, its targets. */
} cuda_work_t;

/* The rows whose results depend on the grouping, which get a second kernel for many sources. */
#define CUDA_CUT_FLOAT_ROWS(X, element) X(SUM, element) X(AVG, element) X(PROD, element)
#define CUDA_CUT_ROWS(X)         \
    CUDA_CUT_FLOAT_ROWS(X, f32)  \
    CUDA_CUT_FLOAT_ROWS(X, f64)  \
    CUDA_CUT_FLOAT_ROWS(X, f16)  \
    CUDA_CUT_FLOAT_ROWS(X, bf16) \
    CUDA_CUT_FLOAT_ROWS(X, e4m3) \
    CUDA_CUT_FLOAT_ROWS(X, e5m2) \
    X(PROD, c32)                 \
    X(PROD, c64)

/* A reduction's kernel has the number of its row. */
enum {
    CUDA_KERNEL_COPY = TUTTI_ROWS,
    CUDA_KERNEL_SWAP,
    CUDA_KERNEL_CUT, /* Plus a row: for more than TUTTI_FOLD_RANKS sources. */
    CUDA_KERNEL_SCALED = CUDA_KERNEL_CUT + TUTTI_ROWS, /* Plus a tutti_scale_row_t. */
    CUDA_KERNELS       = CUDA_KERNEL_SCALED + TUTTI_SCALE_ROWS
};

/* Launch `kernel` on a grid of (blocks, jobs, 1), unless `jobs` is 0, with blocks of
 * (CUDA_BLOCK_THREADS, 1, 1) and the parameter `work`. */
typedef struct cuda_launch {
    unsigned    kernel;
    unsigned    blocks, jobs;
    unsigned    factors; /* The words that they take. */
    cuda_work_t work;
} cuda_launch_t;

/* A fat binary, for cuModuleLoadData or cuLibraryLoadData. */
extern const unsigned char cuda_kernels_image[];

/* Its name in the image, or NULL for a row that the GPU lacks. */
const char *cuda_kernel_name(unsigned kernel);

/* Whether the GPU has a kernel for it: users' types and those of `long double` have none. */
bool cuda_kernel_reduces(const tutti_reduction_t *reduction);

/* Each begins a launch with no jobs and no `done`. `flags` may be TUTTI_REDUCE_FINAL. */
void cuda_launch_reduce(cuda_launch_t *launch, const tutti_reduction_t *reduction, unsigned sources,
                        unsigned targets, unsigned flags);
/* A sum of sources that are each multiplied by a factor, as for a tutti_scale_fn. */
void cuda_launch_scaled(cuda_launch_t *launch, ucc_datatype_t datatype, unsigned sources,
                        unsigned targets, const uint64_t *factors);
void cuda_launch_copy(cuda_launch_t *launch, unsigned targets);
void cuda_launch_swap(cuda_launch_t *launch);

/* Adds a job, unless it is empty. Returns false where it does not fit: launch, begin again and
 * repeat. A job of CUDA_WORK_WORDS ranges or more never fits. */
bool cuda_launch_add(cuda_launch_t *launch, const uint64_t *sources, const uint64_t *targets,
                     size_t bytes);

END_C_DECLS

#endif
