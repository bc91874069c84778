/* Embeds the GPU's kernels, and packs jobs into their parameter. */
#include "components/mc/cuda/kernels.h"

#include <string.h>

/* A launch has at most this many blocks for each range of a job. On an H200, fewer lose bandwidth,
 * and more lose it in counting themselves at the end. A grid's row then spans less than 4 GiB. */
#define BLOCKS_PER_RANGE 4096

/* The path is relative to the build tree. */
__asm__(".pushsection .rodata\n"
        ".balign 64\n"
        ".globl cuda_kernels_image\n"
        ".hidden cuda_kernels_image\n"
        "cuda_kernels_image:\n"
        ".incbin \"src/components/mc/cuda/kernels.fatbin\"\n"
        ".popsection");

#define KERNEL_NAME(OP, element, combine, finish, datatypes) "tutti_" #OP "_" #element,
#define CUT_NAME(OP, element) \
    [CUDA_KERNEL_CUT + TUTTI_ROW_##OP##_##element] = "tutti_cut_" #OP "_" #element,
#define SCALED_NAME(element, wide, datatypes) \
    [CUDA_KERNEL_SCALED + TUTTI_SCALE_##element] = "tutti_scaled_" #element,
static const char *const kernel_names[CUDA_KERNELS] = {
    TUTTI_GPU_REDUCTIONS(KERNEL_NAME)[CUDA_KERNEL_COPY] = "tutti_copy",
    [CUDA_KERNEL_SWAP] = "tutti_swap", CUDA_CUT_ROWS(CUT_NAME) TUTTI_SCALES(SCALED_NAME)};

const char *cuda_kernel_name(unsigned kernel)
{
    return kernel_names[kernel];
}

bool cuda_kernel_reduces(const tutti_reduction_t *reduction)
{
    const tutti_row_t row = tutti_row_find(reduction->datatype, reduction->op);
    return row != TUTTI_ROWS && kernel_names[row];
}

static void launch_begin(cuda_launch_t *launch, unsigned kernel, unsigned sources, unsigned targets,
                         uint32_t divisor)
{
    memset(launch, 0, offsetof(cuda_launch_t, work.words));
    launch->kernel       = kernel;
    launch->work.divisor = divisor;
    /* However many there are, a job of too many ranges must not seem to fit. */
    launch->work.sources = (uint8_t)(sources < CUDA_WORK_WORDS ? sources : CUDA_WORK_WORDS);
    launch->work.targets = (uint8_t)(targets < CUDA_WORK_WORDS ? targets : CUDA_WORK_WORDS);
}

void cuda_launch_reduce(cuda_launch_t *launch, const tutti_reduction_t *reduction, unsigned sources,
                        unsigned targets, unsigned flags)
{
    const uint32_t divisor = tutti_reduction_divisor(reduction, flags);
    const unsigned row     = tutti_row_find(reduction->datatype, reduction->op);
    const bool     cut     = sources > TUTTI_FOLD_RANKS && kernel_names[CUDA_KERNEL_CUT + row];
    if (sources == 1 && divisor == 1)
        cuda_launch_copy(launch, targets);
    else
        launch_begin(launch, cut ? CUDA_KERNEL_CUT + row : row, sources, targets, divisor);
}

void cuda_launch_scaled(cuda_launch_t *launch, ucc_datatype_t datatype, unsigned sources,
                        unsigned targets, const uint64_t *factors)
{
    launch_begin(launch, CUDA_KERNEL_SCALED + tutti_scale_row_find(datatype), sources, targets, 1);
    launch->factors = launch->work.sources;
    memcpy(launch->work.words + CUDA_WORK_WORDS - launch->factors, factors,
           launch->factors * sizeof(*factors));
}

void cuda_launch_copy(cuda_launch_t *launch, unsigned targets)
{
    launch_begin(launch, CUDA_KERNEL_COPY, 1, targets, 1);
}

void cuda_launch_swap(cuda_launch_t *launch)
{
    launch_begin(launch, CUDA_KERNEL_SWAP, 2, 0, 1);
}

bool cuda_launch_add(cuda_launch_t *launch, const uint64_t *sources, const uint64_t *targets,
                     size_t bytes)
{
    cuda_work_t *work   = &launch->work;
    const size_t ranges = (size_t)work->sources + work->targets, at = launch->jobs * (1 + ranges);
    if (bytes == 0)
        return true;
    if (at + 1 + ranges + launch->factors > CUDA_WORK_WORDS)
        return false;
    work->words[at] = bytes;
    for (size_t k = 0; k < ranges; k++) {
        work->words[at + 1 + k] = k < work->sources ? sources[k] : targets[k - work->sources];
        work->mixed |= (work->words[at + 1 + k] - sources[0]) % CUDA_CHUNK_BYTES != 0;
    }
    launch->jobs++;

    /* Any number of blocks is right, since they stride. The copy takes two chunks a thread. */
    const size_t tile = (size_t)CUDA_BLOCK_THREADS * CUDA_CHUNK_BYTES *
                        (launch->kernel == CUDA_KERNEL_COPY ? 2 : 1);
    const size_t most   = BLOCKS_PER_RANGE * ranges / launch->jobs;
    size_t       blocks = (bytes + work->words[at + ranges] % CUDA_LINE_BYTES + tile - 1) / tile;
    blocks              = blocks > launch->blocks ? blocks : launch->blocks;
    launch->blocks      = (unsigned)(blocks < most ? blocks : most);
    return true;
}
