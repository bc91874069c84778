/* What tl/cuda keeps for a context and a team, and the control segment that a team's ranks share.
 *
 * Each rank of a call publishes a record in its block of that segment and reads all the others, so
 * all choose one path: direct (direct.c), staged (staged.c), or the host's transports. Handles of
 * buffers that the peers have not mapped yet are exchanged first (exchange.c). A direct call that
 * follows a mark on a stream may be queued on the GPU ahead of its turn (ahead.c). */
#ifndef TUTTI_TL_CUDA_TEAM_H
#define TUTTI_TL_CUDA_TEAM_H

#include <ucc/api/tutti_tl.h>

#include <pthread.h>
#include <semaphore.h>
#include <sys/queue.h>

#define CUDA_MAX_RANKS  64
#define CUDA_SLOTS      4096 /* Ranges of one rank that its peers keep mapped. */
#define CUDA_SLOT_WORDS (CUDA_SLOTS / 64)
#define CUDA_NO_SLOT    UINT16_MAX
#define CUDA_EVERYONE   255U /* In place of a rank. */

typedef enum { CUDA_SRC, CUDA_DST, CUDA_SIDES } cuda_role_t;

/* ---- Shared. A rank block has one writer. Each counter in it is stored with release order, after
 * the fields that it announces, and loaded with acquire order. ---- */

typedef struct cuda_side {
    uint64_t offset; /* Of the buffer's base in the slot's range, modulo 2^64. */
    uint64_t block_bytes;
    uint16_t slot;
    bool     has_spans;
} cuda_side_t;

typedef enum {
    CUDA_UNSHAREABLE = 1 << 0, /* Peers cannot map one of its buffers. */
    CUDA_LARGE       = 1 << 1, /* It would rather stage through GPU memory than through the host. */
    CUDA_UNMAPPED    = 1 << 2, /* Peers have yet to map one of its buffers. */
    CUDA_IN_PLACE    = 1 << 3,
    CUDA_CAN_GO_AHEAD = 1 << 4,
    CUDA_EARLY        = 1 << 5, /* Its buffers are not ready until its team queue signals. */
    CUDA_SMALL  = 1 << 6, /* Its buffers cross the host sooner than the GPU switches process. */
    CUDA_DOUBTS = 1 << 7  /* It cannot tell which process has the GPU. */
} cuda_trait_t;

typedef struct cuda_record {
    uint32_t    check, traits;
    double      entered, arrived; /* When it came into the library, and when to us. */
    uint64_t    device;
    uint64_t    factor; /* Of a premultiplied sum. */
    uint32_t    epoch;  /* Of its context. */
    uint32_t    epochs; /* The sum of all ranks' epochs at its last handle exchange. */
    cuda_side_t sides[CUDA_SIDES];
} cuda_record_t;

typedef struct cuda_offer {
    uint32_t pieces;
    uint16_t scratch_slot;
    size_t   scratch_offset, scratch_bytes;
} cuda_offer_t;

typedef struct cuda_rank_block {
    _Alignas(128) uint64_t passed; /* Its last call that is not for the GPU. */

    uint64_t enqueued; /* Its last call queued ahead, whose records it no longer reads. */

    /* Rewritten only once every rank has ended or enqueued call `seq`. So is all that follows. */
    _Alignas(128) uint64_t seq;
    cuda_record_t record;

    _Alignas(64) uint64_t step; /* A stamp: that step has ended once its queue reaches `ticket`. */
    uint64_t ticket;
    uint64_t quit; /* The last call that it gave up, and for which none of its work still runs. */

    uint64_t      offered, taken; /* Stamps of the handle exchange's rounds. */
    uint64_t      failed;         /* The stamp of the last round that failed here. */
    cuda_offer_t  offer;
    uint16_t      piece_slot;
    tutti_piece_t piece;

    uint64_t live[CUDA_SLOT_WORDS]; /* The slots that its peers should keep mapped. */
} cuda_rank_block_t;

typedef struct cuda_control {
    _Alignas(128) uint64_t claim;                     /* See direct.c. */
    uint64_t          history, last_end, doubt_until; /* See elect.c. */
    cuda_rank_block_t ranks[]; /* The spans of v-collectives follow, and then the signals. */
} cuda_control_t;

/* A rank's team queue writes both. Other ranks' queues wait on `signal`, so a host may raise it. */
typedef struct cuda_signal {
    uint64_t signal, stage;
} cuda_signal_t;

typedef struct cuda_signals {
    bool          broken;
    uint64_t      broken_for; /* The call that was given up, or 0 after a death. */
    uint64_t      no_ticket;  /* A team queue ends in a write, so no kernel sets this. */
    cuda_signal_t ranks[];
} cuda_signals_t;

/* ---- Private ---- */

typedef enum { CUDA_ENQUEUE_AUTO, CUDA_ENQUEUE_ALWAYS, CUDA_ENQUEUE_CAPTURED } cuda_enqueue_t;

typedef struct cuda_settings {
    cuda_enqueue_t enqueue;
    size_t         scratch, stage_from, host_up_to;
    double         ahead_after;
} cuda_settings_t;

typedef struct cuda_team cuda_team_t;

typedef struct cuda_context {
    ucc_context_h          core;
    const tutti_mc_t      *mc;
    const tutti_gpu_ops_t *gpu;
    const cuda_settings_t *settings;
    uint64_t              *done;  /* How far our queue has come. Peers read it too. */
    tutti_queue_t         *queue; /* Opened by the first call on GPU memory. */
    bool                   no_queue;
    tutti_mem_attr_t       home; /* A range of the queue's CUDA context. */
    uint64_t               device;
    uint32_t               epoch; /* Rises when the queue opens or closes. */

    void            *scratch_base; /* One for all teams, made at its first use. */
    tutti_mem_attr_t scratch;
    cuda_team_t     *scratch_user; /* Its ranks may touch it until they end call `scratch_seq`. */
    uint64_t         scratch_seq;

    LIST_HEAD(, cuda_team) teams;   /* Those that have seen GPU memory. */
    LIST_HEAD(, cuda_group) groups; /* Of those that have had an enqueued call. */
    double sweep_at;
} cuda_context_t;

typedef struct cuda_export {
    tutti_mem_attr_t range;    /* With no pieces, the slot is empty. */
    uint64_t         used;     /* The last call that named it. */
    bool             mapped;   /* By every peer. */
    unsigned         failures; /* Exchanges that failed. Each doubles the wait for the next. */
    uint64_t         retry_at; /* The first call that may try again. */
} cuda_export_t;

typedef struct cuda_imports {
    uint64_t        mapped[CUDA_SLOT_WORDS];
    tutti_mapping_t slots[CUDA_SLOTS];
} cuda_imports_t;

typedef enum {
    CUDA_IDLE,
    CUDA_PUBLISHING,
    CUDA_GATHERING,
    CUDA_EXCHANGING,
    CUDA_DIRECT,
    CUDA_STAGED,
    CUDA_AHEAD
} cuda_phase_t;

typedef struct cuda_exchange {
    unsigned n_slots, at; /* What we offer, and how far we are. */
    uint16_t slots[CUDA_SIDES];
    size_t   offset;
    uint32_t round, rounds;
    bool     offered;
} cuda_exchange_t;

typedef enum { CUDA_GUESS_FIRST, CUDA_GUESS_LAST, CUDA_GUESS_SAME, CUDA_GUESSES } cuda_guess_t;

typedef struct cuda_election {
    uint32_t worker;
    uint32_t guesses[CUDA_GUESSES];
    bool     certain, spread_out;
} cuda_election_t;

typedef struct cuda_direct {
    bool     launched, claimed;
    uint32_t worker; /* Once claimed. */
    size_t   traffic;
    double   since, pending_at;
} cuda_direct_t;

typedef struct cuda_staged {
    uint32_t first;               /* The rank that starts each round. */
    uint32_t chunks, per_scratch; /* Chunks in a staging buffer, and in one rank's scratch. */
    size_t   chunk_bytes;
    uint32_t step, steps;
} cuda_staged_t;

typedef struct cuda_ahead {
    cuda_signals_t *signals;
    tutti_queue_t  *queue; /* Opened by the first call that follows a mark. */
    bool            refused;
    uint64_t        workers; /* Bits, by rank. */
    uint64_t        seq;     /* The last call that is all queued, */
    tutti_mark_t    end;     /* and its end. */
    uint64_t        offered; /* The last call that could have gone ahead, and since when. */
    double          offered_at, check_at;

    /* The watchdog reads these. */
    uint64_t            begun, last_stamp; /* The last call, and the last stage that is queued. */
    const tutti_peer_t *peers[CUDA_MAX_RANKS];
    sem_t               closing;
    pthread_t           watchdog;
} cuda_ahead_t;

struct cuda_team {
    cuda_rank_block_t *own;
    uint64_t           seq; /* The last call whose record we have published. */

    cuda_context_t               *context;
    const tutti_tl_team_params_t *params;
    cuda_control_t               *control;
    uint32_t                      rank, size;
    struct cuda_group            *group; /* NULL if its calls cannot be enqueued. */

    /* From the first call on GPU memory on. */
    LIST_ENTRY(cuda_team) entry;
    cuda_export_t   *exports;
    unsigned         n_exports; /* No slot past these has been used. */
    cuda_imports_t  *imports;   /* For each rank. */
    const uint64_t **done;      /* For each rank. */
    uint32_t         epochs;
    unsigned         explained; /* Bits: which reasons for a slower path the log has had. */

    cuda_ahead_t ahead;
    uint64_t     posted; /* The last call whose turn has come, if it is for the GPU. */

    /* The call under way. Earlier ones may still be in the team queue. */
    uint64_t        recorded; /* Its number. */
    cuda_phase_t    phase;
    cuda_record_t   record;
    uint32_t        next;                /* The rank that we wait for. */
    uint32_t        traits, common;      /* Of any rank, and of all. */
    bool            one_gpu, shares_gpu; /* They stay for the next call. */
    bool            swaps;               /* It is an alltoall(v) in place. */
    uint64_t        ticket;              /* Of our last launch. */
    unsigned        polls;
    cuda_exchange_t exchange;
    cuda_election_t election;
    cuda_direct_t   direct;
    cuda_staged_t   staged;
};

static inline uint64_t cuda_load(const uint64_t *counter)
{
    return __atomic_load_n(counter, __ATOMIC_ACQUIRE);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the built-in writes through it */
static inline void cuda_store(uint64_t *counter, uint64_t value)
{
    __atomic_store_n(counter, value, __ATOMIC_RELEASE);
}

/* A set of slots that has one writer. */
static inline void cuda_slot_set(uint64_t set[CUDA_SLOT_WORDS], unsigned slot, bool in)
{
    const uint64_t bit = 1ULL << slot % 64;
    cuda_store(&set[slot / 64], in ? set[slot / 64] | bit : set[slot / 64] & ~bit);
}

static inline bool cuda_slot_is_set(const uint64_t set[CUDA_SLOT_WORDS], unsigned slot)
{
    return cuda_load(&set[slot / 64]) >> slot % 64 & 1;
}

/* Numbers the steps of the current call, so that counters only grow. */
#define CUDA_MAX_STEPS (1U << 20)
static inline uint64_t cuda_stamp(const cuda_team_t *team, uint32_t step)
{
    return team->seq * CUDA_MAX_STEPS + step;
}

static inline const cuda_rank_block_t *cuda_rank_block(const cuda_team_t *team, uint32_t rank)
{
    return &team->control->ranks[rank];
}

static inline tutti_span_t *cuda_spans(const cuda_team_t *team, uint32_t rank, cuda_role_t role)
{
    return (tutti_span_t *)&team->control->ranks[team->size] +
           ((size_t)rank * CUDA_SIDES + role) * team->size;
}

static inline bool cuda_first_on_its_gpu(const cuda_team_t *team, uint32_t rank)
{
    for (uint32_t other = 0; other < rank; other++)
        if (cuda_rank_block(team, other)->record.device ==
            cuda_rank_block(team, rank)->record.device)
            return false;
    return true;
}

/* Whether none of the rank's work for that call runs any more, or ever will. */
static inline bool cuda_has_quit(const cuda_team_t *team, uint32_t rank, uint64_t seq)
{
    return cuda_load(&cuda_rank_block(team, rank)->quit) >= seq ||
           cuda_load(&team->params->pulses[rank].ended) >= seq;
}

#endif
