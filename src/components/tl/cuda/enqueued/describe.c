/* Says which bytes each rank sends to which, so that no GPU's links carry more than they must. */
#include "components/tl/cuda/enqueued/describe.h"

#include <sys/param.h>

/* With a GPU for each rank, the other multiprocessors are left to the caller's kernels. */
#define DESCRIBE_OWN_GPU_CHANNELS 32U
/* A channel is added for so many bytes of the longest range. */
#define DESCRIBE_SMALL_PART 512U
#define DESCRIBE_LARGE_PART 4096U
/* A bcast of 128 KiB takes a tenth less in one round than in two. Other collectives take more.
 * Between GPUs, the root's links would carry it once for each peer. */
#define DESCRIBE_ONE_SLOT_BYTES ((size_t)128 << 10)
/* Below this, a send's second copy costs less than waiting for its receiver. */
#define DESCRIBE_LARGE_SEND (256U << 10)

#define DESCRIBE_PRIVATE_COUNTS \
    (UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_GATHERV | UCC_COLL_TYPE_SCATTERV)
#define DESCRIBE_WHOLE_BLOCK (UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_BCAST)

/* Ranks that share a GPU must all fit on it at once. */
unsigned cuda_collective_channels(unsigned ranks_on_gpu, unsigned multiprocessors)
{
    return MAX(1, MIN(multiprocessors / ranks_on_gpu,
                      ranks_on_gpu > 1 ? GPU_MAX_CHANNELS : DESCRIBE_OWN_GPU_CHANNELS));
}

static unsigned describe_fifo_channels(uint32_t size)
{
    return size <= 4 ? DESCRIBE_OWN_GPU_CHANNELS : DESCRIBE_OWN_GPU_CHANNELS / 2;
}

static uint32_t describe_place(uint32_t area, uint32_t size, unsigned channels)
{
    return area / 2 / (size - 1) / channels / GPU_GRAIN * GPU_GRAIN;
}

void cuda_lay_out(gpu_team_t *team, unsigned channels)
{
    for (team->thread_bits = 0; team->size << (team->thread_bits + 1) <= GPU_THREADS;)
        team->thread_bits++;
    /* Half of a packet is data, and a thread takes two. */
    team->packet_bytes = MIN(describe_place(GPU_PACKET_AREA / 2, team->size, channels),
                             (uint32_t)sizeof(gpu_packet_t) << team->thread_bits);
    team->slot_bytes   = describe_place(GPU_SLOT_AREA, team->size, channels);
    team->fifo_bytes =
        describe_place(GPU_FIFO_AREA, team->size, describe_fifo_channels(team->size));
}

static unsigned describe_channels(size_t bytes, size_t part, unsigned most)
{
    return (unsigned)MAX(1, MIN(howmany(bytes, part), most));
}

#define DESCRIBE_IS_ROW(name) || described->row == TUTTI_ROW_##name

bool cuda_call_is_lean(const gpu_call_t *described)
{
    uint64_t bits = 0;
    for (uint32_t p = 0; p < described->team.size; p++)
        bits |= described->send[p].address | described->send[p].bytes | described->recv[p].address |
                described->recv[p].bytes;
    return described->small && !described->team.wary && bits % sizeof(gpu_packet_t) == 0 &&
           described->divisor <= 1 && (described->moves GPU_LEAN_SUMS(DESCRIBE_IS_ROW));
}

unsigned cuda_worker_blocks(const gpu_call_t *described, unsigned multiprocessors)
{
    return describe_channels(described->most, DESCRIBE_LARGE_PART, 2 * multiprocessors);
}

uint32_t cuda_part_grains(size_t bytes, unsigned channels)
{
    return (uint32_t)howmany(howmany(bytes, GPU_GRAIN), channels);
}

void cuda_list_fifos(gpu_transfers_t *all)
{
    for (uint8_t fifo = 0; fifo < GPU_FIFOS; fifo++)
        if (all->counts[fifo])
            all->used[all->n_used++] = fifo;
}

unsigned cuda_transfer_channels(const gpu_team_t *team, unsigned multiprocessors, size_t bytes)
{
    return describe_channels(bytes, DESCRIBE_LARGE_PART,
                             MIN(describe_fifo_channels(team->size), multiprocessors / team->size));
}

bool cuda_transfer_is_large(const gpu_team_t *team, unsigned channels, size_t bytes)
{
    return bytes > MIN((size_t)channels * team->fifo_bytes, DESCRIBE_LARGE_SEND);
}

static gpu_range_t describe_block(const tutti_buffer_t *buffer, uint32_t block)
{
    if (block >= buffer->blocks)
        return (gpu_range_t){0};
    return (gpu_range_t){(uintptr_t)tutti_block_at(buffer, block),
                         tutti_block_bytes(buffer, block)};
}

static gpu_range_t describe_if(bool used, gpu_range_t range)
{
    return used ? range : (gpu_range_t){0};
}

/* Each block goes straight to the ranks that need it. */
static void describe_blocks(gpu_call_t *described, const tutti_call_t *call, uint32_t p)
{
    const gpu_range_t src = describe_block(&call->src, 0), dst = describe_block(&call->dst, 0);
    const gpu_range_t for_p = describe_block(&call->src, p), from_p = describe_block(&call->dst, p);
    const bool        we_are_root = call->rank == call->root;
    gpu_range_t      *send = &described->send[p], *recv = &described->recv[p];
    switch (call->type) {
    case UCC_COLL_TYPE_ALLREDUCE:
    case UCC_COLL_TYPE_REDUCE:
        *send = describe_if(call->type == UCC_COLL_TYPE_ALLREDUCE || p == call->root, src);
        *recv = describe_if(p == call->rank, dst);
        break;
    case UCC_COLL_TYPE_REDUCE_SCATTER:
    case UCC_COLL_TYPE_REDUCE_SCATTERV:
        *send = for_p;
        *recv = describe_if(p == call->rank, dst);
        break;
    case UCC_COLL_TYPE_BCAST:
        *send = describe_if(we_are_root && p != call->root, src);
        *recv = describe_if(!we_are_root && p == call->root, dst);
        break;
    case UCC_COLL_TYPE_ALLGATHER:
    case UCC_COLL_TYPE_ALLGATHERV:
        described->same = true;
        *send           = src;
        *recv           = from_p;
        break;
    case UCC_COLL_TYPE_GATHER:
    case UCC_COLL_TYPE_GATHERV:
        *send = describe_if(p == call->root, src);
        *recv = from_p;
        break;
    case UCC_COLL_TYPE_SCATTER:
    case UCC_COLL_TYPE_SCATTERV:
        *send = for_p;
        *recv = describe_if(p == call->root, dst);
        break;
    case UCC_COLL_TYPE_ALLTOALL:
    case UCC_COLL_TYPE_ALLTOALLV:
        *send = for_p;
        *recv = from_p;
        break;
    default:
        break;
    }
}

/* The ranks that have a share. A root's links carry the whole buffer once anyway, so it takes none,
 * unless there are no links or nobody to forward to. */
static unsigned describe_workers(const gpu_team_t *team, const tutti_call_t *call)
{
    const unsigned everyone = (1U << call->size) - 1, root = 1U << call->root;
    if (call->type == UCC_COLL_TYPE_ALLREDUCE || team->one_gpu)
        return everyone;
    return call->size == 2 && call->type == UCC_COLL_TYPE_REDUCE ? root : everyone & ~root;
}

/* Cuts one large block into shares. Each rank forwards the result of its own. */
static void describe_shares(gpu_call_t *described, const tutti_call_t *call)
{
    const unsigned everyone = (1U << call->size) - 1, self = 1U << call->rank;
    const unsigned root = 1U << call->root, workers = describe_workers(&described->team, call);
    const unsigned from  = call->type == UCC_COLL_TYPE_BCAST ? root : everyone;
    const unsigned to    = call->type == UCC_COLL_TYPE_BCAST    ? everyone & ~root
                           : call->type == UCC_COLL_TYPE_REDUCE ? root
                                                                : everyone;
    const size_t   bytes = call->src.block_bytes;
    const size_t   each  = roundup(howmany(bytes, (size_t)__builtin_popcount(workers)), GPU_GRAIN);
    size_t         at    = 0;
    for (uint32_t p = 0; p < call->size; p++) {
        const size_t share = workers >> p & 1 ? MIN(each, bytes - at) : 0;
        described->send[p] =
            describe_if(from & self, (gpu_range_t){(uintptr_t)call->src.base + at, share});
        described->recv[p] =
            describe_if(to & self, (gpu_range_t){(uintptr_t)call->dst.base + at, share});
        if (p == call->rank)
            described->share = share;
        at += share;
    }
    described->moves    = false;
    described->forwards = true;
    described->from     = (uint8_t)from;
    described->to       = (uint8_t)(to & ~self);
    described->most     = each;
}

static size_t describe_longest(const tutti_buffer_t *buffer)
{
    size_t most = 0;
    for (uint32_t block = 0; block < buffer->blocks; block++)
        most = MAX(most, tutti_block_bytes(buffer, block));
    return most;
}

static void describe_reduction(gpu_call_t *described, const tutti_call_t *call)
{
    const tutti_reduction_t *reduction = &call->reduction;
    described->row    = call->scale.run ? GPU_ROW_SCALED + tutti_scale_row_find(reduction->datatype)
                                        : tutti_row_find(reduction->datatype, reduction->op);
    described->factor = call->scale.factor;
    described->divisor       = tutti_reduction_divisor(reduction, TUTTI_REDUCE_FINAL);
    described->element_bytes = (uint8_t)reduction->element_bytes;
    described->moves         = false;
    described->from          = (uint8_t)((1U << call->size) - 1);
    described->share         = described->send[call->rank].bytes;
}

unsigned cuda_describe_collective(gpu_call_t *described, const gpu_team_t *team, unsigned channels,
                                  bool takes_turns, const tutti_call_t *call)
{
    const bool private_counts = call->type & DESCRIBE_PRIVATE_COUNTS;
    *described =
        (gpu_call_t){.team  = *team,
                     .check = call->check,
                     .most  = MAX(describe_longest(&call->src), describe_longest(&call->dst)),
                     .row   = GPU_ROW_COPY,
                     .element_bytes = 1,
                     .moves         = true,
                     .room          = private_counts && call->dst_is_room};
    described->small = !private_counts && described->most <= (size_t)channels * team->packet_bytes;
    for (uint32_t p = 0; p < call->size; p++)
        describe_blocks(described, call, p);
    if (call->reduction.run)
        describe_reduction(described, call);
    else /* A rank may have more room than it sends itself. */
        described->recv[call->rank].bytes = described->send[call->rank].bytes;

    if (described->small) {
        channels = describe_channels(described->most, MIN(DESCRIBE_SMALL_PART, team->packet_bytes),
                                     channels);
        described->part = cuda_part_grains(described->most, channels) * GPU_GRAIN;
        return channels;
    }
    described->one_slot =
        team->one_gpu && !takes_turns && call->type == UCC_COLL_TYPE_BCAST &&
        described->most <= MIN((size_t)channels * team->slot_bytes, DESCRIBE_ONE_SLOT_BYTES);
    if (described->one_slot)
        return describe_channels(described->most, MIN(DESCRIBE_LARGE_PART, team->slot_bytes),
                                 channels);
    if (call->type & DESCRIBE_WHOLE_BLOCK)
        describe_shares(described, call);
    return private_counts ? channels
                          : describe_channels(described->most, DESCRIBE_LARGE_PART, channels);
}
