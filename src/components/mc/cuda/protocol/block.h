/* How the ranks' kernels meet on flags in GPU memory: what a block's threads share. See
 * utils/gpu_calls.h for the layout.
 *
 * The templates of this folder take a `Machine`, which gives the threads, memory and clock.
 * enqueued.cu has the GPU's, and tests have others. */
#ifndef TUTTI_MC_CUDA_PROTOCOL_BLOCK_H
#define TUTTI_MC_CUDA_PROTOCOL_BLOCK_H

#include "utils/gpu_agent.h"

#ifdef __CUDACC__
#define PROTOCOL_FN      __device__ __forceinline__
#define PROTOCOL_OUTLINE __device__ __noinline__
#define PROTOCOL_UNROLL  _Pragma("unroll")
#else
#define PROTOCOL_FN      inline
#define PROTOCOL_OUTLINE inline
#define PROTOCOL_UNROLL
#endif

namespace protocol
{

/* After the abort word has been seen, peers that have not may use our buffers for so long. */
constexpr uint64_t LINGER_NANOSECONDS = 100'000'000;

/* A packet has 31 bits of its round. Places are wiped this often, so that an old one never fits. */
constexpr uint64_t WIPE_ROUNDS = 1 << 20;

constexpr uint64_t LOOK_NANOSECONDS = 1'000'000;

constexpr unsigned CHUNK = 16;

static_assert(sizeof(gpu_region_t) <= GPU_STATE_AREA, "the channels fit");
static_assert(GPU_MAX_RANKS <= TUTTI_FOLD_RANKS, "the grouping is a fold from left to right");

struct alignas(CHUNK) Chunk {
    uint64_t low, high;
};

using Copy = gpu_copy_t;

/* As a tutti_job_t. A target may be exactly one of the sources. */
struct Job {
    uint64_t sources[GPU_MAX_RANKS], factors[GPU_MAX_RANKS], targets[GPU_MAX_RANKS];
    uint64_t bytes;
    unsigned n_sources, n_targets;
};

struct Spin {
    uint64_t since;
    unsigned polls;
};

struct Fifo {
    Spin     spin;
    uint64_t pieces; /* That have ever passed, */
    uint64_t freed;  /* and that the receiver had taken when we last looked. */
    uint64_t done;   /* The bytes of this channel's part of the transfer at `index`. */
    unsigned index;
    bool     moving, last; /* A piece is being copied, which may end that transfer. */
    bool     lent;         /* The receiver may be reading our buffer. */
};

/* What a block's threads share in every kernel, */
struct Meeting {
    uint64_t headers[GPU_MAX_RANKS][GPU_HEADER_WORDS];
    uint64_t state;
};

/* and in all but the lean one. */
struct Shared : Meeting {
    Chunk stage[GPU_MAX_RANKS][GPU_STAGE_BYTES / CHUNK], spare;
    Copy  copies[GPU_FIFOS];
    Fifo  fifos[GPU_FIFOS];
    Job   job, staged;
    union {
        gpu_call_t       calls[GPU_MAX_RANKS]; /* A worker's. */
        gpu_local_call_t local;                /* An agent's. */
    };
};

PROTOCOL_FN uint64_t least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* Bytes `at` to `at + most` of a range, as far as it has them. */
PROTOCOL_FN gpu_range_t cut(gpu_range_t range, uint64_t at, uint64_t most)
{
    at = least(at, range.bytes);
    return {range.address + at, least(range.bytes - at, most)};
}

/* The most that one of `channels` gets. It avoids a division of 64 bits, which a GPU lacks. */
PROTOCOL_FN uint64_t part_bytes(uint64_t bytes, unsigned channels)
{
    const uint32_t grains = uint32_t((bytes + GPU_GRAIN - 1) / GPU_GRAIN);
    return uint64_t((grains + channels - 1) / channels) * GPU_GRAIN;
}

/* This block's part of a range. */
template <class Machine> PROTOCOL_FN gpu_range_t block_part(uint64_t address, uint64_t bytes)
{
    const uint64_t each = part_bytes(bytes, Machine::channels());
    return cut({address, bytes}, Machine::channel() * each, each);
}

PROTOCOL_FN bool has(uint8_t ranks, unsigned rank)
{
    return ranks >> rank & 1;
}

/* What a rank expects from rank p. */
PROTOCOL_FN uint64_t bytes_due(const gpu_call_t &call, unsigned p)
{
    return call.moves ? call.recv[p].bytes : has(call.from, p) ? call.share : 0;
}

} // namespace protocol

#endif
