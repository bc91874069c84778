/* Puts a direct call on the GPU before the callers' streams have come to it.
 *
 * Each rank has a queue of its own for the team, its lane. A lane waits for its caller's mark and
 * signals. The workers' lanes wait for those signals, do the work, and signal again. Every lane
 * then waits for the workers, and writes the mark of the call's end.
 *
 * A wait is queued only after the signal that ends it. So all that is queued ends without the host,
 * in whatever hardware queues it lies, and a caller may do what waits for all its streams.
 *
 * Queued work cannot be taken back. A rank that gives up breaks the lanes instead: it sets a flag
 * that makes the kernels do nothing, and raises every signal. The team then does without lanes. */
#include "components/tl/cuda/team.h"

#include <math.h>
#include <signal.h>
#include <unistd.h>

#define LANE_WATCH_SECONDS 0.1
/* So few that theirs are never the ranges that have gone unused longest. */
#define LANE_MOST_CALLS (CUDA_SLOTS / CUDA_SIDES / 2)

typedef enum { LANE_READY, LANE_STARTED, LANE_WORKED, LANE_ENDED, LANE_STAGES } lane_stage_t;

static uint64_t lane_stamp(uint64_t seq, lane_stage_t stage)
{
    return seq * LANE_STAGES + stage;
}

/* ---- The signals ---- */

static size_t lane_signals_bytes(uint32_t size)
{
    return sizeof(cuda_signals_t) + size * sizeof(cuda_signal_t);
}

/* A queue reaches one page, so there is room to step over the end of one. */
size_t cuda_lane_shared_bytes(uint32_t size)
{
    return 2 * lane_signals_bytes(size);
}

void cuda_lane_place(cuda_team_t *team, char *shared)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), left = page - (uintptr_t)shared % page;
    team->lane.signals =
        (cuda_signals_t *)(shared + (left < lane_signals_bytes(team->size) ? left : 0));
}

static bool lane_broken(const cuda_team_t *team)
{
    return __atomic_load_n(&team->lane.signals->broken, __ATOMIC_SEQ_CST);
}

static uint64_t lane_stage(const cuda_team_t *team, uint32_t rank)
{
    return __atomic_load_n(&team->lane.signals->ranks[rank].stage, __ATOMIC_SEQ_CST);
}

static bool lane_busy(const cuda_team_t *team)
{
    return lane_stage(team, team->rank) < cuda_load(&team->lane.last_stamp);
}

/* The flag goes first: a kernel that reads it unset has had real signals. */
static void lane_break(const cuda_team_t *team)
{
    __atomic_store_n(&team->lane.signals->broken, true, __ATOMIC_SEQ_CST);
    for (uint32_t rank = 0; rank < team->size; rank++)
        cuda_store(&team->lane.signals->ranks[rank].signal, INT64_MAX);
}

/* ---- The watchdog ----
 *
 * The thread that makes progress may be stuck in the driver, behind a caller who waits for all
 * streams, and so for a lane that waits for a dead peer. This thread calls no driver. It also
 * raises the signals again, since a late write of a lane may have lowered one. */

static bool lane_waits_in_vain(const cuda_team_t *team)
{
    const uint64_t due = lane_stamp(cuda_load(&team->lane.begun), LANE_ENDED);
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (lane_stage(team, rank) < due && !tutti_peer_alive(team->lane.peers[rank]))
            return lane_stage(team, rank) < due; /* It may have finished, and then left. */
    return false;
}

static void *lane_watch(void *state)
{
    cuda_team_t *team = state;
    for (uint64_t seen = 0;; seen = lane_stage(team, team->rank)) {
        const double          time  = tutti_now() + LANE_WATCH_SECONDS;
        const struct timespec until = {(time_t)time, (long)((time - floor(time)) * 1e9)};
        if (sem_clockwait(&team->lane.closing, CLOCK_MONOTONIC, &until) == 0)
            return NULL;
        if (lane_busy(team) && lane_stage(team, team->rank) == seen &&
            (lane_broken(team) || lane_waits_in_vain(team)))
            lane_break(team);
    }
}

static bool lane_start_watchdog(cuda_team_t *team)
{
    sigset_t all, callers;
    for (uint32_t rank = 0; rank < team->size; rank++)
        team->lane.peers[rank] = tutti_team_peer(team->params, rank);
    sem_init(&team->lane.closing, 0, 0);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    const int error = pthread_create(&team->lane.watchdog, NULL, lane_watch, team);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (!error)
        pthread_setname_np(team->lane.watchdog, "tutti-lane");
    return !error;
}

/* ---- A lane's life ---- */

bool cuda_lane_open(cuda_team_t *team)
{
    const cuda_context_t *context = team->context;
    cuda_lane_t          *lane    = &team->lane;
    uint64_t              device;
    if (!lane->queue && !lane->refused) {
        lane->refused = context->gpu->queue_open(&context->home, &lane->signals->no_ticket,
                                                 &lane->queue, &device) != UCC_OK;
        if (!lane->refused && !lane_start_watchdog(team)) {
            context->gpu->queue_close(lane->queue);
            lane->queue   = NULL;
            lane->refused = true;
        }
    }
    return lane->queue && !lane_broken(team);
}

bool cuda_lane_quiet(const cuda_team_t *team)
{
    return !team->lane.queue || !lane_busy(team) ||
           team->context->gpu->queue_check(team->lane.queue) != UCC_OK;
}

/* Closing the queue waits for its work, so the watchdog goes last. */
void cuda_lane_close(cuda_team_t *team)
{
    cuda_lane_t *lane = &team->lane;
    if (!lane->queue)
        return;
    if (lane_busy(team))
        lane_break(team);
    team->context->gpu->queue_close(lane->queue);
    lane->queue = NULL;
    sem_post(&lane->closing);
    pthread_join(lane->watchdog, NULL);
}

/* ---- A call ---- */

/* Our stage is the last that the lane writes of the team's memory. */
static void lane_reach(cuda_team_t *team, lane_stage_t stage)
{
    const tutti_gpu_ops_t *gpu   = team->context->gpu;
    cuda_signal_t         *ours  = &team->lane.signals->ranks[team->rank];
    const uint64_t         stamp = lane_stamp(team->seq, stage);
    if (stage == LANE_READY || stage == LANE_WORKED)
        gpu->queue_write(team->lane.queue, &ours->signal, stamp);
    gpu->queue_write(team->lane.queue, &ours->stage, stamp);
}

static ucc_status_t lane_flush(cuda_team_t *team, lane_stage_t stage)
{
    uint64_t ticket;
    lane_reach(team, stage);
    const ucc_status_t status = team->context->gpu->queue_flush(team->lane.queue, &ticket);
    if (status == UCC_OK)
        cuda_store(&team->lane.last_stamp, lane_stamp(team->seq, stage));
    return status;
}

static void lane_await(const cuda_team_t *team, uint32_t rank, lane_stage_t stage)
{
    if (rank != team->rank)
        team->context->gpu->queue_wait(team->lane.queue, &team->lane.signals->ranks[rank].signal,
                                       lane_stamp(team->seq, stage));
}

/* A process whose stream waits for an event keeps a shared GPU for its whole slice of 2 ms, even if
 * the event waits for another process. So there, a call is only queued behind long work. */
bool cuda_lane_is_due(cuda_team_t *team, const tutti_call_t *call)
{
    cuda_lane_t *lane = &team->lane;
    const double now  = tutti_now();
    if (lane->offered != call->seq) {
        lane->offered    = call->seq;
        lane->offered_at = now;
    }
    return call->seq <= cuda_load(&team->params->pulses[team->rank].ended) + LANE_MOST_CALLS &&
           (!team->shares_gpu || now >= lane->offered_at + team->context->settings->ahead_after);
}

ucc_status_t cuda_lane_follow(cuda_team_t *team, const tutti_mark_t *after)
{
    if (after->word)
        team->context->gpu->queue_wait(team->lane.queue, after->word, after->value);
    return lane_flush(team, LANE_READY);
}

/* The first rank of each GPU works, so that calls in a row make the GPU switch no process. */
void cuda_lane_begin(cuda_team_t *team)
{
    team->phase        = CUDA_ON_LANES;
    team->lane.workers = 0;
    for (uint32_t rank = 0; rank < team->size; rank++)
        team->lane.workers |= (uint64_t)cuda_first_on_its_gpu(team, rank) << rank;
    cuda_store(&team->lane.begun, team->seq);
}

static bool lane_works(const cuda_team_t *team, uint32_t rank)
{
    return team->lane.workers >> rank & 1;
}

static ucc_status_t lane_work(cuda_team_t *team, const tutti_call_t *call)
{
    if (cuda_claim(team, CUDA_CLAIM_LANES) != CUDA_CLAIM_LANES)
        return UCC_INPROGRESS; /* The core fails the call with its cause. */
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (cuda_seat(team, rank)->record.traits & CUDA_EARLY)
            lane_await(team, rank, LANE_READY);
    lane_reach(team, LANE_STARTED);
    team->context->gpu->queue_guard(team->lane.queue, &team->lane.signals->broken);
    cuda_direct_add_share(team, call, team->lane.queue);
    return lane_flush(team, LANE_WORKED);
}

/* The core knows why a call has failed on another rank, or that one has died. */
static ucc_status_t lane_failure(const cuda_team_t *team, const tutti_call_t *call)
{
    const uint64_t cause = cuda_load(&team->lane.signals->broken_for);
    if (!cause || cause == call->seq)
        return UCC_ERR_IO_ERROR;
    return tutti_fail(UCC_ERR_NO_RESOURCE,
                      "call %lu fails on rank %u, since it was queued on the GPU with call %lu, "
                      "which has failed",
                      call->seq, team->rank, cause);
}

ucc_status_t cuda_lane_enqueue(cuda_team_t *team, const tutti_call_t *call)
{
    ucc_status_t status = UCC_OK;
    if (lane_broken(team))
        return lane_failure(team, call);
    if (team->seat->enqueued < team->seq) {
        if (lane_works(team, team->rank) && (status = lane_work(team, call)) != UCC_OK)
            return status;
        cuda_store(&team->seat->enqueued, team->seq);
    }
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (lane_works(team, rank) && cuda_load(&cuda_seat(team, rank)->enqueued) < team->seq)
            return UCC_INPROGRESS;
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (lane_works(team, rank))
            lane_await(team, rank, LANE_WORKED);
    team->context->gpu->queue_mark(team->lane.queue, &team->lane.end);
    if ((status = lane_flush(team, LANE_ENDED)) == UCC_OK) {
        team->lane.seq = team->seq;
        team->phase    = CUDA_IDLE;
    }
    return status;
}

static bool lane_has_ended(const cuda_team_t *team, uint64_t seq)
{
    return lane_stage(team, team->rank) >= lane_stamp(seq, LANE_ENDED);
}

ucc_status_t cuda_lane_test(cuda_team_t *team, const tutti_call_t *call)
{
    const bool ended = lane_has_ended(team, call->seq);
    if (lane_broken(team))
        return lane_failure(team, call);
    if (ended)
        return UCC_OK;
    const double now = tutti_now();
    if (now < team->lane.check_at)
        return UCC_INPROGRESS;
    team->lane.check_at       = now + LANE_WATCH_SECONDS;
    const ucc_status_t status = team->context->gpu->queue_check(team->lane.queue);
    return status == UCC_OK ? UCC_INPROGRESS : status;
}

/* A worker that has not started by now will see the flag. */
bool cuda_lane_abandon(cuda_team_t *team, uint64_t seq)
{
    const uint64_t started = lane_stamp(seq, LANE_STARTED);
    uint64_t       none    = 0;
    if (lane_has_ended(team, seq))
        return true;
    if (!lane_broken(team))
        __atomic_compare_exchange_n(&team->lane.signals->broken_for, &none, seq, false,
                                    __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    lane_break(team);
    if (lane_stage(team, team->rank) == started && !cuda_lane_quiet(team))
        return false;
    cuda_store(&team->seat->quit, seq);
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (lane_stage(team, rank) == started && !cuda_has_quit(team, rank, seq))
            return false;
    return true;
}
