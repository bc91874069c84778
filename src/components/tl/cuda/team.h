/* What tl/cuda keeps for a context and a team, and what a team's ranks share.
 *
 * Each rank of a call writes a record in its seat and reads all the others, so all come to one
 * verdict: direct (direct.c), staged (staged.c), or passed on to the host's transports. Buffers
 * that the peers have not mapped yet are first handed over (handover.c). A direct call that
 * follows a mark on a stream may go on the GPU ahead of its turn (lane.c). */
#ifndef TUTTI_TL_CUDA_TEAM_H
#define TUTTI_TL_CUDA_TEAM_H

#include <ucc/api/tutti_tl.h>

#include <pthread.h>
#include <semaphore.h>
#include <sys/queue.h>

#define CUDA_MAX_RANKS  64
#define CUDA_SLOTS      256 /* Ranges of one rank that its peers keep mapped. */
#define CUDA_SLOT_WORDS (CUDA_SLOTS / 64)
#define CUDA_NO_SLOT    UINT16_MAX
#define CUDA_EVERYONE   255U /* In place of a rank. */

typedef enum { CUDA_SRC, CUDA_DST, CUDA_SIDES } cuda_role_t;

/* ---- Shared. A seat has one writer. Each counter in it is stored with release order, after the
 * fields that it announces, and loaded with acquire order. ---- */

typedef struct cuda_side {
    uint64_t offset; /* Of the buffer's base in the slot's range, modulo 2^64. */
    uint64_t block_bytes;
    uint16_t slot;
    bool     has_spans;
} cuda_side_t;

typedef enum {
    CUDA_PRIVATE  = 1 << 0, /* Peers cannot map one of its buffers. */
    CUDA_BULKY    = 1 << 1, /* It would rather stage through GPU memory than through the host. */
    CUDA_FRESH    = 1 << 2, /* Peers have yet to map one of its buffers. */
    CUDA_IN_PLACE = 1 << 3,
    CUDA_HAS_LANE = 1 << 4,
    CUDA_EARLY    = 1 << 5, /* Its buffers are not ready until its lane says so. */
    CUDA_LIGHT    = 1 << 6, /* Its buffers cross the host sooner than the GPU switches process. */
    CUDA_DOUBTS   = 1 << 7  /* It cannot tell which process has the GPU. */
} cuda_trait_t;

typedef struct cuda_record {
    uint32_t    check, traits;
    double      entered, arrived; /* When it came into the library, and when to us. */
    uint64_t    device;
    uint32_t    epoch;  /* Of its context. */
    uint32_t    epochs; /* The sum of all ranks' epochs when it last handed a range over. */
    cuda_side_t sides[CUDA_SIDES];
} cuda_record_t;

typedef struct cuda_offer {
    uint32_t pieces;
    uint16_t scratch_slot;
    size_t   scratch_offset, scratch_bytes;
} cuda_offer_t;

typedef struct cuda_seat {
    _Alignas(128) uint64_t passed; /* Its last call that is not for the GPU. */

    uint64_t enqueued; /* Its last call on lanes whose records it has done with. */

    /* Rewritten only once every rank has ended or enqueued call `seq`. So is all that follows. */
    _Alignas(128) uint64_t seq;
    cuda_record_t record;

    _Alignas(64) uint64_t step; /* A stamp: that step has ended once its queue reaches `ticket`. */
    uint64_t ticket;
    uint64_t quit; /* The last call that it gave up, and for which none of its work still runs. */

    uint64_t      offered, taken; /* Stamps of the handover's rounds. */
    uint64_t      vetoed;         /* The stamp of the last round that failed here. */
    cuda_offer_t  offer;
    uint16_t      piece_slot;
    tutti_piece_t piece;

    uint64_t live[CUDA_SLOT_WORDS]; /* The slots that its peers should keep mapped. */
} cuda_seat_t;

typedef struct cuda_board {
    _Alignas(128) uint64_t claim;               /* See direct.c. */
    uint64_t    history, last_end, doubt_until; /* See elect.c. */
    cuda_seat_t seats[]; /* The spans of v-collectives follow them, and then the lanes' signals. */
} cuda_board_t;

/* A rank's lane writes both. Other lanes wait on the first, and so a host may raise it. */
typedef struct cuda_signal {
    uint64_t signal, stage;
} cuda_signal_t;

typedef struct cuda_signals {
    bool          broken;
    uint64_t      broken_for; /* The call that was given up, or 0 after a death. */
    uint64_t      no_ticket;  /* A lane ends in a step, so no kernel writes this. */
    cuda_signal_t ranks[];
} cuda_signals_t;

/* ---- Private ---- */

typedef struct cuda_settings {
    size_t scratch, stage_from, host_up_to;
    double ahead_after;
} cuda_settings_t;

typedef struct cuda_team cuda_team_t;

typedef struct cuda_context {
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

    LIST_HEAD(, cuda_team) teams; /* Those that have seen GPU memory. */
    double sweep_at;
} cuda_context_t;

typedef struct cuda_export {
    tutti_mem_attr_t range;    /* With no pieces, the slot is empty. */
    uint64_t         used;     /* The last call that named it. */
    bool             mapped;   /* By every peer. */
    unsigned         vetoes;   /* Handovers that failed. Each doubles the wait for the next. */
    uint64_t         retry_at; /* The first call that may try again. */
} cuda_export_t;

typedef struct cuda_imports {
    uint64_t        mapped[CUDA_SLOT_WORDS];
    tutti_mapping_t slots[CUDA_SLOTS];
} cuda_imports_t;

typedef enum {
    CUDA_IDLE,
    CUDA_SEATING,
    CUDA_GATHERING,
    CUDA_HANDING_OVER,
    CUDA_DIRECT,
    CUDA_STAGED,
    CUDA_ON_LANES
} cuda_phase_t;

typedef struct cuda_handover {
    unsigned n_slots, at; /* What we offer, and how far we are. */
    uint16_t slots[CUDA_SIDES];
    size_t   offset;
    uint32_t round, rounds;
    bool     offered;
} cuda_handover_t;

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
    uint32_t first;              /* The rank that starts each round. */
    uint32_t lanes, per_scratch; /* Cells in a bay, and in one rank's scratch memory. */
    size_t   cell_bytes;
    uint32_t step, steps;
} cuda_staged_t;

typedef struct cuda_lane {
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
} cuda_lane_t;

struct cuda_team {
    cuda_seat_t *seat;
    uint64_t     seq; /* The last call for which we took our seat. */

    cuda_context_t               *context;
    const tutti_tl_team_params_t *params;
    cuda_board_t                 *board;
    uint32_t                      rank, size;

    /* From the first call on GPU memory on. */
    LIST_ENTRY(cuda_team) entry;
    cuda_export_t   *exports;
    unsigned         n_exports; /* No slot past these has been used. */
    cuda_imports_t  *imports;   /* For each rank. */
    const uint64_t **done;      /* For each rank. */
    uint32_t         epochs;
    unsigned         explained; /* Bits: which reasons for a slower path the log has had. */

    cuda_lane_t lane;
    uint64_t    posted; /* The last call whose turn has come, if it is for the GPU. */

    /* The call under way. Earlier ones may still be on the lanes. */
    uint64_t        recorded; /* Its number. */
    cuda_phase_t    phase;
    cuda_record_t   record;
    uint32_t        next;                /* The rank that we wait for. */
    uint32_t        traits, common;      /* Of any rank, and of all. */
    bool            one_gpu, shares_gpu; /* They stay for the next call. */
    bool            swaps;               /* It is an alltoall(v) in place. */
    uint64_t        ticket;              /* Of our last launch. */
    unsigned        polls;
    cuda_handover_t handover;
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

/* Numbers the steps of the current call, so that counters only grow. */
#define CUDA_MAX_STEPS (1U << 20)
static inline uint64_t cuda_stamp(const cuda_team_t *team, uint32_t step)
{
    return team->seq * CUDA_MAX_STEPS + step;
}

static inline const cuda_seat_t *cuda_seat(const cuda_team_t *team, uint32_t rank)
{
    return &team->board->seats[rank];
}

static inline tutti_span_t *cuda_spans(const cuda_team_t *team, uint32_t rank, cuda_role_t role)
{
    return (tutti_span_t *)&team->board->seats[team->size] +
           ((size_t)rank * CUDA_SIDES + role) * team->size;
}

static inline bool cuda_first_on_its_gpu(const cuda_team_t *team, uint32_t rank)
{
    for (uint32_t other = 0; other < rank; other++)
        if (cuda_seat(team, other)->record.device == cuda_seat(team, rank)->record.device)
            return false;
    return true;
}

/* Whether none of the rank's work for that call runs any more, or ever will. */
static inline bool cuda_has_quit(const cuda_team_t *team, uint32_t rank, uint64_t seq)
{
    return cuda_load(&cuda_seat(team, rank)->quit) >= seq ||
           cuda_load(&team->params->pulses[rank].ended) >= seq;
}

/* ---- team.c ---- */

/* Whether every rank has ended the call. */
bool cuda_all_ended(const cuda_team_t *team, uint64_t seq);

/* Makes sure that the team can work in the CUDA context of `attr`, unless we already work in
 * another. `attr` may be NULL. */
bool cuda_team_bind(cuda_team_t *team, const tutti_mem_attr_t *attr);

/* Closes the queue if the caller has destroyed its CUDA context. */
void cuda_context_check(cuda_context_t *context);

/* Takes the context's scratch memory for this call, unless another team has it. */
bool cuda_scratch_take(cuda_team_t *team);
void cuda_scratch_return(const cuda_team_t *team);

/* Starts the jobs that were added, as step `step` of the call. */
ucc_status_t cuda_step_launch(cuda_team_t *team, uint32_t step);
bool         cuda_step_ended(const cuda_team_t *team, uint32_t rank, uint32_t step);
/* UCC_OK once our own launches have ended, UCC_INPROGRESS until then, or their error. */
ucc_status_t cuda_step_watch(cuda_team_t *team);

/* ---- record.c ---- */

typedef enum {
    CUDA_WHY_HOST_BUFFER,
    CUDA_WHY_NO_KERNEL,
    CUDA_WHY_OTHER_CONTEXT,
    CUDA_WHY_PEER_PASSED,
    CUDA_WHY_SOME_IN_PLACE,
    CUDA_WHY_SMALL_PRIVATE,
    CUDA_WHY_NOT_MAPPED,
    CUDA_WHY_SCRATCH_SHORT,
    CUDA_WHY_IN_DOUBT,
    CUDA_WHY_PRIVATE
} cuda_why_t;

/* Fills team->record, unless the call is not for the GPU. */
bool cuda_record_call(cuda_team_t *team, const tutti_call_t *call);
/* Logs each reason once for a team. */
void cuda_explain(cuda_team_t *team, cuda_why_t reason);
/* The same, and returns TUTTI_PASS. */
ucc_status_t cuda_pass(cuda_team_t *team, cuda_why_t reason);

/* ---- call.c ---- */

ucc_status_t cuda_coll_ahead(void *state, const tutti_call_t *call, tutti_mark_t *end);
ucc_status_t cuda_coll_post(void *state, const tutti_call_t *call);
ucc_status_t cuda_coll_test(void *state, const tutti_call_t *call, bool *moved);
ucc_status_t cuda_coll_abort(void *state, const tutti_call_t *call);

/* ---- ranges.c ---- */

/* The slot that holds the range, which it may have to be given. */
uint16_t cuda_export_find(cuda_team_t *team, const tutti_mem_attr_t *range, uint64_t seq);
void     cuda_export_set_live(cuda_team_t *team, unsigned slot, bool live);
/* For all teams: tells the peers which ranges the caller has freed, and unmaps what they have. */
void cuda_ranges_sweep(cuda_context_t *context);
/* The same, if some time has passed since the last. */
void cuda_ranges_sweep_if_due(cuda_context_t *context, double now);
/* Unmaps what peers have freed, or everything. */
void cuda_imports_sweep(cuda_team_t *team, bool everything);

/* ---- handover.c. `slots` may hold CUDA_NO_SLOT. The test answers TUTTI_PASS after a veto. ---- */

void         cuda_handover_begin(cuda_team_t *team, const uint16_t slots[CUDA_SIDES], bool veto);
ucc_status_t cuda_handover_test(cuda_team_t *team, bool *moved);
void         cuda_handover_cancel(cuda_team_t *team);

/* ---- elect.c ---- */

/* Fills team->election, alike on all ranks. */
void cuda_elect(cuda_team_t *team);
/* The worker has found whether it had the GPU. */
void cuda_election_learn(const cuda_team_t *team, bool right);
void cuda_election_note_work(const cuda_team_t *team, double now);
/* Whether the guesses have lately failed. Ranks may differ in this. */
bool cuda_election_in_doubt(const cuda_team_t *team, uint64_t seq, double now);

/* ---- direct.c and staged.c ---- */

/* Claims the call for a rank, CUDA_EVERYONE or one of these, unless it has been. Returns who has
 * it.
 */
enum { CUDA_CLAIM_LANES = 253, CUDA_CLAIM_WITHDRAWN };
uint32_t cuda_claim(const cuda_team_t *team, uint32_t who);
/* Adds the jobs of our GPU. Returns the bytes that they read and write. */
size_t cuda_direct_add_share(const cuda_team_t *team, const tutti_call_t *call,
                             tutti_queue_t *queue);

void         cuda_direct_begin(cuda_team_t *team);
ucc_status_t cuda_direct_test(cuda_team_t *team, const tutti_call_t *call, bool *moved);
/* Whether no peer reads or writes our buffers for this call any more, or ever will. */
bool cuda_direct_withdraw(cuda_team_t *team);

/* False where the scratch memory is too small for this team and call. */
bool         cuda_staged_begin(cuda_team_t *team, const tutti_call_t *call);
ucc_status_t cuda_staged_test(cuda_team_t *team, const tutti_call_t *call, bool *moved);

/* ---- lane.c ---- */

size_t cuda_lane_shared_bytes(uint32_t size);
void   cuda_lane_place(cuda_team_t *team, char *shared);
/* Whether we have a lane that works. */
bool cuda_lane_open(cuda_team_t *team);
/* Whether it will touch the team's memory no more. */
bool cuda_lane_quiet(const cuda_team_t *team);
void cuda_lane_close(cuda_team_t *team);

/* Whether it is time to queue a call whose stream is still busy. */
bool cuda_lane_is_due(cuda_team_t *team, const tutti_call_t *call);
/* For an early rank, before its record is shown. */
ucc_status_t cuda_lane_follow(cuda_team_t *team, const tutti_mark_t *after);
void         cuda_lane_begin(cuda_team_t *team);
/* Polled until the call is all queued. The test then takes any call up to `lane.seq`. */
ucc_status_t cuda_lane_enqueue(cuda_team_t *team, const tutti_call_t *call);
ucc_status_t cuda_lane_test(cuda_team_t *team, const tutti_call_t *call);
/* As cuda_direct_withdraw, for a call that the lanes have claimed. */
bool cuda_lane_abandon(cuda_team_t *team, uint64_t seq);

#endif
