/* Does on the host what a GPU kernel does, with the host's portable kernels. */
#include "emulate.h"

#include "components/mc/cpu/kernels.h"
#include "utils/elements.h"

#include <stdlib.h>
#include <string.h>

static char *pointer(uint64_t address)
{
    return (char *)(uintptr_t)address;
}

static void swap(char *a, char *b, size_t bytes)
{
    for (size_t at = 0; at < bytes; at++) {
        const char kept = a[at];
        a[at]           = b[at];
        b[at]           = kept;
    }
}

#define ROW_FACTS(OP, element, combine, finish, datatypes) \
    {UCC_OP_##OP, (datatypes), element##_BYTES},
#define SCALE_ROW(element, wide, datatypes) TUTTI_ROW_SUM_##element,

tutti_reduction_t cuda_kernel_reduction(unsigned kernel)
{
    static const struct {
        ucc_reduction_op_t op;
        unsigned           datatypes;
        size_t             bytes;
    } rows[]                         = {TUTTI_REDUCTIONS(ROW_FACTS)};
    static const unsigned sum_rows[] = {TUTTI_SCALES(SCALE_ROW)};

    if (kernel == CUDA_KERNEL_COPY || kernel == CUDA_KERNEL_SWAP)
        return (tutti_reduction_t){.element_bytes = 1};
    const unsigned row = kernel >= CUDA_KERNEL_SCALED ? sum_rows[kernel - CUDA_KERNEL_SCALED]
                         : kernel >= CUDA_KERNEL_CUT  ? kernel - CUDA_KERNEL_CUT
                                                      : kernel;
    return (tutti_reduction_t){cpu_portable.rows[row],
                               UCC_PREDEFINED_DT((unsigned)__builtin_ctz(rows[row].datatypes)),
                               rows[row].bytes, rows[row].op, 1};
}

static void reduce(unsigned kernel, const cuda_work_t *work, char *dst, const uint64_t *sources,
                   size_t bytes)
{
    const unsigned    n         = work->sources;
    tutti_reduction_t reduction = cuda_kernel_reduction(kernel);
    const void       *srcs[CUDA_WORK_WORDS];
    char             *products = kernel >= CUDA_KERNEL_SCALED ? malloc(n * bytes) : NULL;
    for (unsigned k = 0; k < n; k++) {
        srcs[k] = products ? products + k * bytes : pointer(sources[k]);
        if (products)
            cpu_portable.scales[kernel - CUDA_KERNEL_SCALED](products + k * bytes,
                                                             pointer(sources[k]), bytes,
                                                             work->words[CUDA_WORK_WORDS - n + k]);
    }
    reduction.ranks = work->divisor;
    reduction.run(&reduction, dst, srcs, n, bytes / reduction.element_bytes, TUTTI_REDUCE_FINAL);
    free(products);
}

static void run_job(unsigned kernel, const cuda_work_t *work, const uint64_t *words)
{
    const size_t    bytes   = words[0];
    const uint64_t *sources = words + 1, *targets = sources + work->sources;
    const char     *result = pointer(sources[0]);
    if (kernel == CUDA_KERNEL_SWAP) {
        swap(pointer(sources[0]), pointer(sources[1]), bytes);
    } else if (kernel != CUDA_KERNEL_COPY && work->targets) {
        reduce(kernel, work, pointer(targets[0]), sources, bytes);
        result = pointer(targets[0]);
    }
    for (unsigned k = 0; k < work->targets; k++)
        cpu_portable.copy(pointer(targets[k]), result, bytes, 0);
}

bool cuda_work_emulate(const char *name, const cuda_work_t *work, unsigned jobs)
{
    unsigned kernel = 0;
    while (!cuda_kernel_name(kernel) || strcmp(cuda_kernel_name(kernel), name) != 0)
        if (++kernel == CUDA_KERNELS)
            return false;
    for (unsigned job = 0; job < jobs; job++)
        run_job(kernel, work, work->words + job * (1 + work->sources + work->targets));
    if (work->done)
        __atomic_store_n((uint64_t *)pointer(work->done), work->done_value, __ATOMIC_RELEASE);
    return true;
}
