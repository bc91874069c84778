/* The GPU's kernels: a copy, a swap, and those that the tables of utils/reductions.h generate.
 *
 * A thread takes a chunk of 16 bytes from each range of its job. Chunks follow the alignment of the
 * job's last range, so stores are whole and coalesced; a source that is aligned otherwise is read
 * as words and shifted. The chunks at either end go byte by byte. */
#include "components/mc/cuda/kernels.h"
#include "components/mc/cuda/sums.h"

namespace
{

/* Sources whose loads are in flight together. */
constexpr unsigned GROUP = 4;

constexpr unsigned MOST_CUTS = 5;
static_assert(TUTTI_FOLD_RANKS << MOST_CUTS >= CUDA_WORK_WORDS, "any job's sources fit the stack");

struct Chunk {
    uint64_t at;    /* In each range. */
    unsigned bytes; /* 0 outside the job. */
    bool     inner; /* It is whole, and a word on either side is in the range too. */
};

struct Job {
    const uint64_t *sources, *targets;
    uint64_t        end;  /* Places count from the first chunk, which may lie before the range. */
    unsigned        skew; /* The place of the range's first byte. */
    bool            aligned;

    __device__ Job(const cuda_work_t &work, unsigned element_bytes)
    {
        const unsigned  ranges = work.sources + work.targets;
        const uint64_t *words  = work.words + blockIdx.y * (1 + ranges);
        const bool      split  = words[ranges] % element_bytes != 0;
        sources                = words + 1;
        targets                = sources + work.sources;
        skew                   = split ? 0 : words[ranges] % CUDA_LINE_BYTES;
        end     = work.guard && __ldg(reinterpret_cast<const uint8_t *>(work.guard)) ? 0
                                                                                     : skew + words[0];
        aligned = !split && !work.mixed;
    }

    __device__ static uint64_t first()
    {
        return (blockIdx.x * CUDA_BLOCK_THREADS + threadIdx.x) * CUDA_CHUNK_BYTES;
    }
    __device__ static uint64_t stride()
    {
        return gridDim.x * CUDA_BLOCK_THREADS * CUDA_CHUNK_BYTES;
    }

    /* Whether the chunk is one access in every range. */
    __device__ bool plain(uint64_t place) const
    {
        return aligned && place >= skew && place + CUDA_CHUNK_BYTES <= end;
    }

    __device__ Chunk chunk(uint64_t place) const
    {
        const uint64_t from = max(place, uint64_t(skew)), to = min(place + CUDA_CHUNK_BYTES, end);
        return {from - skew, from < to ? unsigned(to - from) : 0,
                place >= skew + 4 && place + CUDA_CHUNK_BYTES + 4 <= end};
    }
};

/* Not __cvta_global_to_generic, on which nvcc 13.0 never finishes this file. */
template <class T> __device__ __forceinline__ T &global(uint64_t address)
{
    return *reinterpret_cast<T *>(address);
}

__device__ __forceinline__ uint4 load_any(uint64_t range, Chunk chunk)
{
    const uint64_t address = range + chunk.at;
    if (chunk.inner) {
        const unsigned *words = &global<unsigned>(address & ~uint64_t(3)), bits = address % 4 * 8;
        return {
            __funnelshift_r(words[0], words[1], bits), __funnelshift_r(words[1], words[2], bits),
            __funnelshift_r(words[2], words[3], bits), __funnelshift_r(words[3], words[4], bits)};
    }
    uint4 x = {};
#pragma unroll 1
    for (unsigned at = 0; at < CUDA_CHUNK_BYTES; at += 4) {
        unsigned word = 0;
        for (unsigned byte = 0; byte < 4; byte++)
            if (at + byte < chunk.bytes)
                word |= unsigned(global<uint8_t>(address + at + byte)) << 8 * byte;
        x = {x.y, x.z, x.w, word};
    }
    return x;
}

__device__ __forceinline__ void store_any(uint64_t range, Chunk chunk, uint4 x)
{
    const uint64_t address = range + chunk.at;
    if (chunk.bytes == CUDA_CHUNK_BYTES && address % CUDA_CHUNK_BYTES == 0) {
        global<uint4>(address) = x;
        return;
    }
#pragma unroll 1
    for (unsigned at = 0; at < chunk.bytes; at += 4, x = {x.y, x.z, x.w, 0}) {
        if (address % 4 == 0 && at + 4 <= chunk.bytes) {
            global<unsigned>(address + at) = x.x;
            continue;
        }
        for (unsigned byte = 0; byte < 4; byte++)
            if (at + byte < chunk.bytes)
                global<uint8_t>(address + at + byte) = uint8_t(x.x >> 8 * byte);
    }
}

/* On an H200, stores that leave the cache first gain 2% in an allgather and lose 1% in a sum. */
template <bool evict_first>
__device__ __forceinline__ void store_targets(const cuda_work_t &work, const Job &job,
                                              uint64_t place, uint4 x)
{
    if (job.plain(place)) {
#pragma unroll 1
        for (unsigned k = 0; k < work.targets; k++) {
            uint4 &target = global<uint4>(job.targets[k] + place - job.skew);
            if (evict_first)
                __stcs(&target, x);
            else
                target = x;
        }
    } else {
#pragma unroll 1
        for (unsigned k = 0; k < work.targets; k++)
            store_any(job.targets[k], job.chunk(place), x);
    }
}

__device__ __forceinline__ uint4 load_source(const Job &job, unsigned k, uint64_t place)
{
    return job.plain(place) ? global<uint4>(job.sources[k] + place - job.skew)
                            : load_any(job.sources[k], job.chunk(place));
}

/* The last block to count itself has seen every other's fence, and its own makes their stores
 * visible to the system before `done`. */
__device__ __forceinline__ void announce(const cuda_work_t &work)
{
    if (!work.done)
        return;
    __syncthreads();
    if (threadIdx.x != 0)
        return;
    const unsigned others = gridDim.x * gridDim.y - 1;
    if (others) {
        __threadfence();
        if (atomicInc(&global<unsigned>(work.counter), others) != others)
            return;
    }
    __threadfence_system();
    global<volatile uint64_t>(work.done) = work.done_value;
}

/* How a kernel takes its sources: as they are, or each times its factor. */
struct Unscaled {
    static __device__ __forceinline__ uint4 input(const cuda_work_t &, unsigned, uint4 x)
    {
        return x;
    }
};

template <class Product> struct Scaled {
    static __device__ __forceinline__ uint4 input(const cuda_work_t &work, unsigned k, uint4 x)
    {
        return scaled<Product>(x, work.words[CUDA_WORK_WORDS - work.sources + k]);
    }
};

/* Folds one chunk of some sources from left to right. */
template <class Row, class Take>
__device__ __forceinline__ Sums<Row> fold(const cuda_work_t &work, const Job &job, uint64_t place,
                                          tutti_group_t run)
{
    Sums<Row> sums;
    if (job.plain(place)) {
#pragma unroll 1
        for (unsigned done = run.first; done < run.end; done += GROUP) {
            uint4 inputs[GROUP] = {};
#pragma unroll
            for (unsigned k = 0; k < GROUP; k++)
                if (done + k < run.end)
                    inputs[k] = global<uint4>(job.sources[done + k] + place - job.skew);
#pragma unroll
            for (unsigned k = 0; k < GROUP; k++)
                if (done + k < run.end)
                    sums.fold(Take::input(work, done + k, inputs[k]), k == 0 && done == run.first);
        }
    } else {
#pragma unroll 1
        for (unsigned k = run.first; k < run.end; k++)
            sums.fold(Take::input(work, k, load_any(job.sources[k], job.chunk(place))),
                      k == run.first);
    }
    return sums;
}

/* Follows utils/grouping.h. A first half's result waits on a stack until the second is complete. */
template <class Row, class Take>
__device__ __forceinline__ Sums<Row> fold_with_cuts(const cuda_work_t &work, const Job &job,
                                                    uint64_t place)
{
    union Stack {
        __device__ Stack() {} /* So that it is not zeroed. */
        Sums<Row>  halves[MOST_CUTS];
    } stack;
    unsigned waiting = 0;
    for (unsigned next = 0;;) {
        tutti_group_t run       = {0, work.sources};
        unsigned      completes = 0; /* The second halves that end with this run. */
        while (run.end - run.first > TUTTI_FOLD_RANKS) {
            const uint32_t middle = tutti_group_middle(run);
            completes             = next < middle ? 0 : completes + 1;
            run = next < middle ? tutti_group_t{run.first, middle} : tutti_group_t{middle, run.end};
        }
        Sums<Row> sums = fold<Row, Take>(work, job, place, run);
#pragma unroll 1
        for (; completes; completes--)
            sums.join_after(stack.halves[--waiting]);
        if ((next = run.end) == work.sources)
            return sums;
        stack.halves[waiting++] = sums;
    }
}

template <class Row, bool cuts, class Take = Unscaled>
__device__ __forceinline__ void reduce(const cuda_work_t &work)
{
    const Job job(work, Row::BYTES);
    for (uint64_t place = Job::first(); place < job.end; place += Job::stride()) {
        Sums<Row> sums = cuts ? fold_with_cuts<Row, Take>(work, job, place)
                              : fold<Row, Take>(work, job, place, {0, work.sources});
        store_targets<false>(work, job, place, sums.finish(work.divisor));
    }
    announce(work);
}

} // namespace

/* Without __grid_constant__, each thread would copy the table in order to index it. */
#define KERNEL(name)                                                 \
    extern "C" __global__ void __launch_bounds__(CUDA_BLOCK_THREADS) \
        tutti_##name(const __grid_constant__ cuda_work_t work)

KERNEL(copy)
{
    const Job job(work, 1);
    for (uint64_t place = Job::first(); place < job.end; place += 2 * Job::stride()) {
        const uint64_t next = place + Job::stride();
        const uint4    near = load_source(job, 0, place),
                    far     = next < job.end ? load_source(job, 0, next) : uint4{};
        store_targets<true>(work, job, place, near);
        if (next < job.end)
            store_targets<true>(work, job, next, far);
    }
    announce(work);
}

KERNEL(swap)
{
    const Job job(work, 1);
    for (uint64_t place = Job::first(); place < job.end; place += Job::stride()) {
        const uint4 first = load_source(job, 0, place), second = load_source(job, 1, place);
        store_any(job.sources[0], job.chunk(place), second);
        store_any(job.sources[1], job.chunk(place), first);
    }
    announce(work);
}

#define REDUCE_KERNEL(OP, element, combine, finish, datatypes) \
    KERNEL(OP##_##element)                                     \
    {                                                          \
        reduce<OP##_##element, false>(work);                   \
    }
TUTTI_GPU_REDUCTIONS(REDUCE_KERNEL)

#define CUT_KERNEL(OP, element)             \
    KERNEL(cut_##OP##_##element)            \
    {                                       \
        reduce<OP##_##element, true>(work); \
    }
CUDA_CUT_ROWS(CUT_KERNEL)

#define SCALED_KERNEL(element, wide, datatypes)                    \
    KERNEL(scaled_##element)                                       \
    {                                                              \
        reduce<SUM_##element, true, Scaled<PROD_##element>>(work); \
    }
TUTTI_SCALES(SCALED_KERNEL)
