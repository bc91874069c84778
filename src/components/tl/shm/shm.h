/* TL SHM: collectives and messages through shared memory.
 *
 * Each rank has a ring of slots in its team's segment, and call k uses slot k mod SHM_SLOTS. A
 * small call's payload shares the slot's first cache line with its flag (small.c, tree.c). A larger
 * one lies in a window that the rank leases from its context's arena, or streams through one
 * (stream.c). A rank writes only its own slots and its own arena. Messages go to the receiver's
 * inbox (inbox.c). */
#ifndef TUTTI_TL_SHM_H
#define TUTTI_TL_SHM_H

#include "utils/macros.h"

#include <ucc/api/tutti_tl.h>

#include <string.h>
#include <sys/queue.h>

#define SHM_LINE          64
#define SHM_SLOTS         16
#define SHM_PAYLOAD_BYTES 112
/* Up to this many ranks all read each other's slots. Larger teams reduce along a tree. */
#define SHM_FLAT_RANKS 8

#define SHM_BLOCK_BYTES (12 << 10)
#define SHM_BLOCKS      64 /* The bits of a word. */
#define SHM_ARENA_BYTES ((size_t)SHM_BLOCKS * SHM_BLOCK_BYTES)

/* The largest window. Two calls get one each, and several more a smaller one. Half of it is 5%
 * slower at 1 MiB, and more gains nothing. */
#define SHM_WINDOW_BYTES ((size_t)248 << 10)

/* Writes from this size on are gauged (gauge.c), apart for each power of two. */
#define SHM_GAUGED_BYTES 4096
#define SHM_GAUGES       6

/* A slot's `place`, where it is no offset in the arena. */
#define SHM_IN_SLOT   UINT32_MAX
#define SHM_NO_WINDOW (UINT32_MAX - 1)

#define SHM_EVERYONE UINT32_MAX
#define SHM_NOBODY   (UINT32_MAX - 1)

typedef struct shm_slot {
    /* The low half of the call's number, then its check. It is stored with release order after the
     * fields below; its partner is shm_arrived. */
    _Alignas(2 * SHM_LINE) uint64_t flag;
    uint32_t place; /* Of the payload or the window. In a tree: which way it is going. */
    uint32_t ring_bytes;
    union {
        char payload[SHM_PAYLOAD_BYTES];
        struct {
            /* `put`, `taken` and `gathered` are positions in the call's streams. Each is stored
             * with release order once the bytes before it have been written or read. */
            uint64_t put;
            uint64_t bytes;          /* Of a single stream. */
            char     ring[SHM_LINE]; /* Serves where that is short, or the arena is full. */
            uint64_t taken, gathered;
        };
    };
} shm_slot_t;

/* A rank's part of the team's segment. */
typedef struct shm_seat {
    shm_slot_t slots[SHM_SLOTS];
    uint32_t   cpu;
    uint32_t   parent; /* In the tree that follows the machine's topology. Rank 0 writes these. */
    bool       ready;  /* On rank 0's seat: it has. */
} shm_seat_t;

typedef struct shm_tree {
    uint32_t  parent; /* SHM_NOBODY at the top, which is rank 0. */
    uint32_t  n_children;
    uint32_t  n_inputs; /* The first children, which are folded with us in one step. */
    uint32_t *children; /* In rank order. */
} shm_tree_t;

typedef struct shm_lease {
    uint64_t seq;
    uint64_t blocks; /* A bit for each. */
    unsigned count;
} shm_lease_t;

/* What we know of a peer's side of the streaming call under way. */
typedef struct shm_source {
    const char *arena;
    const char *window;
    size_t      ring_bytes;
    size_t      bytes;                /* That it streams to us. */
    size_t      put, taken, gathered; /* Its positions, as last seen. */
} shm_source_t;

/* Our own side of it. */
typedef struct shm_stream {
    bool     sends;
    bool     personal; /* A ring for each rank, where otherwise all read the same one. */
    uint32_t rings;
    bool     two_phase; /* Each rank reduces a block of `cut_bytes`, and streams the result back. */
    bool     overwrites;       /* The output lands on input that we send. */
    bool     uncached;         /* The output is too large to stay in the cache. */
    bool     met;              /* We have read every source's slot. */
    uint32_t reader, gatherer; /* Of our input and of our result: a rank, or SHM_EVERYONE. */
    uint32_t first_source, end_source;
    char    *window;
    size_t   ring_bytes, step_bytes, cut_bytes;
    size_t   put, taken, gathered, own;                       /* Positions, */
    size_t   send_bytes, take_bytes, gather_bytes, own_bytes; /* and where each ends. */
} shm_stream_t;

typedef struct shm_gauge {
    float    cost[2]; /* Seconds a byte, through the cache and past it. */
    uint32_t writes;  /* Since `streams` changed. */
    bool     streams;
} shm_gauge_t;

typedef struct shm_team shm_team_t;

/* One stage of a call. It answers like coll_test, and may set team->stage to the next. */
typedef ucc_status_t (*shm_stage_fn)(shm_team_t *team, const tutti_call_t *call, bool *moved);

struct shm_team {
    shm_stage_fn stage;
    uint32_t     cursor; /* The next rank or child that the stage waits for. */
    uint32_t     rank, size;
    shm_seat_t  *seats;
    uint64_t     floor; /* Every other rank has ended this call. */
    struct {
        uint64_t seq;
        uint32_t reader; /* A rank, or SHM_EVERYONE. */
    } uses[SHM_SLOTS];

    const void                  **inputs; /* Room for a reduction's sources. */
    struct shm_context           *context;
    const tutti_tl_team_params_t *params;

    shm_stream_t  stream;
    shm_source_t *sources;
    shm_gauge_t   gauges[SHM_GAUGES];
    shm_lease_t   leases[SHM_SLOTS]; /* A queue, oldest first. */
    unsigned      first_lease, n_leases;
    LIST_ENTRY(shm_team) entry; /* While it holds a lease. */

    shm_tree_t        by_rank, by_topology;
    const shm_tree_t *tree; /* Of the call under way. */
    struct shm_place *places;
};

typedef struct shm_context {
    char    *arena;
    uint64_t leased; /* A bit for each block. */
    LIST_HEAD(, shm_team) tenants;
    const tutti_mc_t    *host;
    char                *bounce; /* A window's worth of private memory, for a reduction's result. */
    struct shm_inbox    *inbox;
    struct shm_topology *topology;
} shm_context_t;

static inline shm_slot_t *shm_slot(const shm_team_t *team, uint32_t rank, const tutti_call_t *call)
{
    return &team->seats[rank].slots[call->seq % SHM_SLOTS];
}

static inline uint64_t shm_flag(const tutti_call_t *call)
{
    return call->seq << 32 | call->check;
}

/* UCC_OK once the slot holds this call. If its arguments differ, the core shows how. */
static inline ucc_status_t shm_arrived(const shm_slot_t *slot, const tutti_call_t *call)
{
    const uint64_t difference = TUTTI_ACQUIRE(slot->flag) ^ shm_flag(call);
    return !difference ? UCC_OK : difference >> 32 ? UCC_INPROGRESS : UCC_ERR_INVALID_PARAM;
}

/* Reads every rank's pulse, and returns the new team->floor. */
uint64_t shm_floor_refresh(shm_team_t *team);

/* Whether the call that last used our slot has ended for those that read it. */
static inline bool shm_slot_free(shm_team_t *team, const tutti_call_t *call)
{
    const uint64_t seq    = team->uses[call->seq % SHM_SLOTS].seq;
    const uint32_t reader = team->uses[call->seq % SHM_SLOTS].reader;
    if (TUTTI_LIKELY(seq <= team->floor))
        return true;
    if (reader == SHM_EVERYONE || team->size == 2)
        return seq <= shm_floor_refresh(team);
    return seq <= TUTTI_ACQUIRE(team->params->pulses[reader].ended);
}

static inline void shm_publish(shm_team_t *team, const tutti_call_t *call, uint32_t reader)
{
    TUTTI_RELEASE(shm_slot(team, team->rank, call)->flag, shm_flag(call));
    team->uses[call->seq % SHM_SLOTS].seq    = call->seq;
    team->uses[call->seq % SHM_SLOTS].reader = reader;
    *team->params->next_write = &team->seats[team->rank].slots[(call->seq + 1) % SHM_SLOTS];
}

/* Every rank has been seen in this call, so all have ended the one before. */
static inline void shm_all_arrived(shm_team_t *team, const tutti_call_t *call)
{
    team->floor = MAX(team->floor, call->seq - 1);
}

static inline ucc_status_t shm_enter(shm_team_t *team, shm_stage_fn stage, const tutti_call_t *call,
                                     bool *moved)
{
    team->stage  = stage;
    team->cursor = 0;
    return stage(team, call, moved);
}

static inline ucc_status_t shm_copy(const shm_team_t *team, void *to, ucc_memory_type_t to_type,
                                    const void *from, ucc_memory_type_t from_type, size_t bytes)
{
    if (TUTTI_UNLIKELY(to_type != UCC_MEMORY_TYPE_HOST || from_type != UCC_MEMORY_TYPE_HOST))
        return tutti_mem_copy(to, to_type, from, from_type, bytes);
    if (bytes > SHM_PAYLOAD_BYTES)
        return team->context->host->copy(to, from, bytes, 0);
    if (bytes)
        memcpy(to, from, bytes);
    return UCC_OK;
}

/* From a caller's buffer, and to one. */
static inline ucc_status_t shm_copy_in(const shm_team_t *team, void *to, const void *from,
                                       ucc_memory_type_t type, size_t bytes)
{
    return shm_copy(team, to, UCC_MEMORY_TYPE_HOST, from, type, bytes);
}

static inline ucc_status_t shm_copy_out(const shm_team_t *team, void *to, ucc_memory_type_t type,
                                        const void *from, size_t bytes)
{
    return shm_copy(team, to, type, from, UCC_MEMORY_TYPE_HOST, bytes);
}

ucc_status_t shm_put_gauged(shm_team_t *team, void *to, const void *from, size_t bytes);
/* Whether the next write of this size is timed or bypasses the cache. A prefetch would spoil both.
 */
bool shm_gauge_needs_next(const shm_team_t *team, size_t bytes);

/* Into a window, for peers to read. */
static inline ucc_status_t shm_put(shm_team_t *team, void *to, const void *from,
                                   ucc_memory_type_t type, size_t bytes)
{
    return bytes >= SHM_GAUGED_BYTES && type == UCC_MEMORY_TYPE_HOST
               ? shm_put_gauged(team, to, from, bytes)
               : shm_copy_in(team, to, from, type, bytes);
}

/* The same for a range of the call's input, which a premultiplied sum multiplies on the way. */
static inline ucc_status_t shm_put_input(shm_team_t *team, const tutti_call_t *call, void *to,
                                         const void *from, size_t bytes)
{
    return TUTTI_UNLIKELY(call->scale.run) ? tutti_call_scale(call, to, from, bytes)
                                           : shm_put(team, to, from, call->src.mem_type, bytes);
}

/* The same as shm_reduce, where the kernel cannot take our input or the result as they are. */
ucc_status_t shm_reduce_staged(shm_team_t *team, const tutti_call_t *call, void *to,
                               ucc_memory_type_t type, size_t bytes);

/* Reduces team->inputs, by rank. Our own is the caller's; the others are in shared memory. */
static inline ucc_status_t shm_reduce(shm_team_t *team, const tutti_call_t *call, void *to,
                                      ucc_memory_type_t type, size_t bytes, unsigned flags)
{
    if (!bytes)
        return UCC_OK;
    if (TUTTI_UNLIKELY(type != UCC_MEMORY_TYPE_HOST || call->src.mem_type != UCC_MEMORY_TYPE_HOST ||
                       call->scale.run))
        return shm_reduce_staged(team, call, to, type, bytes);
    return call->reduction.run(&call->reduction, to, team->inputs, team->size,
                               (uint32_t)bytes / (uint32_t)call->reduction.element_bytes,
                               TUTTI_REDUCE_FINAL | flags);
}

/* The first stage of each kind of call. */
ucc_status_t shm_small_start(shm_team_t *team, const tutti_call_t *call, bool *moved);
ucc_status_t shm_tree_start(shm_team_t *team, const tutti_call_t *call, bool *moved);
ucc_status_t shm_stream_start(shm_team_t *team, const tutti_call_t *call, bool *moved);

/* Leases up to `*bytes` of the arena until every rank has ended the call, and lowers `*bytes` to
 * what it got: 0 where other teams hold it all. Returns false if the team should wait instead. */
bool shm_lease_take(shm_team_t *team, const tutti_call_t *call, size_t *bytes, uint32_t *place);
/* Once a call has sent all: takes back the lines of the first `bytes` that its like would write. */
void shm_prefetch_next(const shm_team_t *team, const tutti_call_t *call, size_t bytes);
/* Gives back the leases of calls up to `seq`. */
void shm_leases_end(shm_team_t *team, uint64_t seq);

/* For teams of more than SHM_FLAT_RANKS. The first is local, and the second follows the agreement.
 */
bool         shm_trees_post(shm_team_t *team);
ucc_status_t shm_trees_test(shm_team_t *team);
void         shm_trees_free(shm_team_t *team);
void         shm_topology_free(shm_context_t *context);

#endif
