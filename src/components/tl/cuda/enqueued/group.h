/* A team's state for enqueued calls, whose kernels exchange data with no help from the host. See
 * utils/gpu_calls.h.
 *
 * The first call sets the ranks up (connect.c). Each call then becomes a kernel's parameter
 * (describe.c) and is launched (enqueue.c). Peers map the buffers of large calls in the background
 * (registry.c), and a thread ends the spins that wait for a dead rank (monitor.c). A rank that has
 * posted a call finds out whether a peer has enqueued it (ledger.c). */
#ifndef TUTTI_TL_CUDA_ENQUEUED_GROUP_H
#define TUTTI_TL_CUDA_ENQUEUED_GROUP_H

#include "components/tl/cuda/team.h"
#include "utils/gpu_calls.h"

#include <stdatomic.h>

#define CUDA_REASON_BYTES 240
/* With the dispatcher and the movers (utils/gpu_agent.h), a proxied kernel stays below 32
 * blocks. */
#define CUDA_PROXIED_CHANNELS 16U
#define CUDA_LEDGER_CALLS     512 /* A rank enqueues no further ahead of the hosts of its peers. */

/* ---- Shared, with one writer and the same order of accesses as a cuda_rank_block_t ---- */

typedef enum { CUDA_UNOPENED, CUDA_OPENED, CUDA_REFUSED } cuda_opening_t;

typedef struct cuda_member {
    _Alignas(64) uint64_t opening; /* A cuda_opening_t, which announces `attr`. */
    uint64_t closed;               /* It has destroyed the team, and its kernels have ended. */
    uint64_t tried;                /* Bits, by rank: whose regions it has tried to map, */
    uint64_t mapped;               /* and with success. */
    uint64_t joins_from; /* The first call that it would join. 0 until it has mapped all. */
    tutti_launcher_attr_t attr;
    _Alignas(64) uint64_t made; /* Its last ordered call, once it has opened. */

    /* For registry.c. `offer` numbers its requests that the `asked` peers map `piece` into `slot`.
     * `offers` has the last that it has made to each peer. */
    _Alignas(64) uint64_t offer;
    uint64_t      offers[GPU_MAX_RANKS];
    uint32_t      asked, slot;
    tutti_piece_t piece;
    uint64_t      retired;               /* Counts its removals from `live`. */
    uint64_t      live[CUDA_SLOT_WORDS]; /* The slots that its peers should keep mapped. */
    /* By owner: the last offer that it has answered, the address at which it has mapped that or 0,
     * and the owner's `retired` up to which it has unmapped. */
    uint64_t answered[GPU_MAX_RANKS], answers[GPU_MAX_RANKS], swept[GPU_MAX_RANKS];

    char reason[CUDA_REASON_BYTES]; /* Of its abort. */
} cuda_member_t;

/* ---- Private. Sets of ranks are bits. ---- */

typedef struct cuda_registration {
    tutti_mem_attr_t range; /* With no pieces, the slot is empty. */
    uint64_t         addresses[GPU_MAX_RANKS];
    unsigned         wanted, answered;
    double           wanted_at;
    uint64_t         retired; /* Of an empty slot: the count at which it became so. */
} cuda_registration_t;

/* Only as much of it is touched as is used. */
typedef struct cuda_registry {
    unsigned            n_slots, n_mappings[GPU_MAX_RANKS]; /* None past these has been used. */
    bool                offering, pending;
    double              sweep_at;
    cuda_registration_t slots[CUDA_SLOTS];
    tutti_mapping_t     mappings[GPU_MAX_RANKS][CUDA_SLOTS];
} cuda_registry_t;

typedef struct cuda_group {
    cuda_context_t               *context;
    const tutti_tl_team_params_t *params;
    const tutti_launcher_ops_t   *ops;
    uint32_t                      rank, size;
    cuda_member_t                *members, *own;
    uint64_t   *ledger; /* Shared, and written by all: the numbers of recent enqueued calls. */
    gpu_page_t *page;
    atomic_flag host_fault_taken;
    atomic_bool faulted; /* A kernel of our CUDA context has failed. */

    /* From the first call on. */
    tutti_launcher_t *_Atomic launcher;
    LIST_ENTRY(cuda_group) entry;
    cuda_registry_t *registry;
    unsigned         connected;     /* Ranks that have mapped our region, and we theirs. */
    double           waiting_since; /* Since when we wait for ranks to connect, or 0. */
    gpu_team_t       gpu;           /* Each call sets `one_gpu` in its own copy. */
    unsigned         channels;      /* Of a collective, once all are connected. */
    uint64_t         free_until;    /* Calls up to this one may be enqueued. */
    bool             one_gpu, takes_turns, shares_context;
    bool             proxied; /* The kernel of a larger team runs its calls. */

    /* The monitor's. */
    const tutti_peer_t *peers[GPU_MAX_RANKS];
    sem_t               closing;
    _Atomic double      stop_at, late_after;
    atomic_uint         late;            /* Ranks for which a kernel has waited longer than that, */
    unsigned            said_late;       /* and which we have named. */
    uint64_t            ticket, timeout; /* Of our last collective outside graphs. */
    atomic_bool         stalled;         /* Its kernel has not started within that timeout. */
    pthread_t           monitor;
} cuda_group_t;

static inline unsigned cuda_everyone(const cuda_group_t *group)
{
    return (1U << group->size) - 1;
}

static inline const tutti_gpu_place_t *cuda_place(const cuda_group_t *group, uint32_t rank)
{
    return &group->members[rank].attr.place;
}

static inline bool cuda_same_context(const tutti_gpu_place_t *a, const tutti_gpu_place_t *b)
{
    return a->process == b->process && a->context == b->context;
}

/* Whether their kernels cannot run side by side. */
static inline bool cuda_take_turns(const tutti_gpu_place_t *a, const tutti_gpu_place_t *b)
{
    return a->device == b->device && !cuda_same_context(a, b) && !(a->shares_gpu && b->shares_gpu);
}

/* ---- connect.c ---- */

size_t cuda_group_shared_bytes(uint32_t size);
/* A team of more than GPU_MAX_RANKS gets none. */
ucc_status_t cuda_group_create(cuda_team_t *team, char *shared);
/* Whether no team has a call outside graphs that has yet to end. */
bool cuda_groups_are_idle(void *state);
void cuda_groups_stop_at(void *context, double when);
/* Returns false while calls have yet to end, unless `force` is set. */
bool cuda_group_destroy(cuda_group_t *group, bool force);
/* Maps the regions of those that have opened since the last time. */
void cuda_group_map_peers(cuda_group_t *group);
/* Polled until we and `ranks` have mapped each other's regions, or one cannot. */
ucc_status_t cuda_group_connect(cuda_group_t *group, unsigned ranks, void *stream, double timeout);

/* ---- registry.c ---- */

/* Asks `ranks` to map the range if they have not. NULL if it cannot be mapped. */
const cuda_registration_t *cuda_register(cuda_group_t *group, const tutti_mem_attr_t *range,
                                         unsigned ranks);
/* Passes on our requests, answers those of peers, and if `idle` lets go of freed memory. */
void cuda_registry_progress(cuda_group_t *group, bool idle);
/* Once no kernel of ours runs any more. */
void cuda_registry_close(cuda_group_t *group);

/* ---- ledger.c, with two entries of tutti_tl_t ---- */

/* Whether every peer that posts this call would join it. UCC_INPROGRESS if it is too far ahead. */
ucc_status_t cuda_ledger_admits(cuda_group_t *group, uint64_t seq);
void         cuda_ledger_enter(const cuda_group_t *group, uint64_t seq);
void         cuda_stream_note(void *team, uint64_t seq);
ucc_status_t cuda_stream_verdict(void *team, uint64_t seq);

/* ---- monitor.c ---- */

bool cuda_monitor_start(cuda_group_t *group);
void cuda_monitor_stop(cuda_group_t *group);
/* Under the context's lock, which the monitor never takes: warns of the ranks that are late. */
void cuda_monitor_warn(cuda_group_t *group);
/* Whether the rank has died or left. The second stops the team's calls, with that as the cause. */
bool cuda_monitor_is_gone(const cuda_group_t *group, uint32_t rank);
void cuda_monitor_report_gone(cuda_group_t *group, uint32_t rank);
/* Ends the team's spins, now and later, unless that has been done. `reason` may be NULL. */
void cuda_group_stop(cuda_group_t *group, tutti_stream_fault_t fault, const char *reason);

/* ---- enqueue.c: the entries of tutti_tl_t ---- */

ucc_status_t cuda_stream_prepare(void *team, const tutti_stream_call_t *call, void *stream,
                                 tutti_advice_t *advice);
ucc_status_t cuda_stream_enqueue(void *team, const tutti_stream_call_t *calls, size_t count,
                                 void *stream, bool *captures);
bool         cuda_stream_busy(void *team);
void         cuda_stream_abort(void *team, const char *reason);

ucc_status_t   cuda_stream_open(void *team, void *stream, double timeout, unsigned *blocks);
tutti_advice_t cuda_stream_advise(void *context, void *team);
void cuda_stream_reach(void *team, const tutti_buffer_t *buffer, tutti_stream_reach_t *reach);
ucc_status_t cuda_stream_describe(void *team, const tutti_stream_call_t *calls, size_t count,
                                  size_t number, void *parameter);

const tutti_stream_fault_t *cuda_stream_fault(void *team, bool foreseen, const char **reason);

#endif
