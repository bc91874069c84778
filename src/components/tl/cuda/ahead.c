/* Puts a direct call on the GPU before the callers' streams have come to it.
 *
 * Each rank has a GPU queue for this team alone, its team queue. That waits for the caller's mark
 * and signals. The workers' queues wait for those signals, do the work, and signal again. Every
 * queue then waits for the workers, and writes the mark of the call's end.
 *
 * A wait is queued only after the signal that ends it. So all that is queued ends without the host,
 * in whatever hardware queues it lies, and a caller may do what waits for all its streams.
 *
 * Queued work cannot be taken back. A rank that gives up breaks the queues instead: it sets a flag
 * that makes the kernels do nothing, and raises every signal. No later call is then queued ahead.
 */
#include "components/tl/cuda/ahead.h"

#include "components/tl/cuda/direct.h"
#include "utils/threads.h"

#include <math.h>
#include <unistd.h>

#define AHEAD_WATCH_SECONDS 0.1
/* So few that theirs are never the ranges that have gone unused longest. */
#define AHEAD_MOST_CALLS (CUDA_SLOTS / CUDA_SIDES / 2)

typedef enum { AHEAD_READY, AHEAD_STARTED, AHEAD_WORKED, AHEAD_ENDED, AHEAD_STAGES } ahead_stage_t;

static uint64_t ahead_stamp(uint64_t seq, ahead_stage_t stage)
{
    return seq * AHEAD_STAGES + stage;
}

/* ---- The signals ---- */

static size_t ahead_signals_bytes(uint32_t size)
{
    return sizeof(cuda_signals_t) + size * sizeof(cuda_signal_t);
}

/* A queue reaches one page, so there is room to step over the end of one. */
size_t cuda_ahead_shared_bytes(uint32_t size)
{
    return 2 * ahead_signals_bytes(size);
}

void cuda_ahead_place(cuda_team_t *team, char *shared)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), left = page - (uintptr_t)shared % page;
    team->ahead.signals =
        (cuda_signals_t *)(shared + (left < ahead_signals_bytes(team->size) ? left : 0));
}

static bool ahead_broken(const cuda_team_t *team)
{
    return __atomic_load_n(&team->ahead.signals->broken, __ATOMIC_SEQ_CST);
}

static uint64_t ahead_stage(const cuda_team_t *team, uint32_t rank)
{
    return __atomic_load_n(&team->ahead.signals->ranks[rank].stage, __ATOMIC_SEQ_CST);
}

static bool ahead_busy(const cuda_team_t *team)
{
    return ahead_stage(team, team->rank) < cuda_load(&team->ahead.last_stamp);
}

/* The flag goes first: a kernel that reads it unset has had real signals. */
static void ahead_break(const cuda_team_t *team)
{
    __atomic_store_n(&team->ahead.signals->broken, true, __ATOMIC_SEQ_CST);
    for (uint32_t rank = 0; rank < team->size; rank++)
        cuda_store(&team->ahead.signals->ranks[rank].signal, INT64_MAX);
}

/* ---- The watchdog ----
 *
 * The thread that makes progress may be stuck in the driver, behind a caller who waits for all
 * streams, and so for a queue that waits for a dead peer. This thread calls no driver. It also
 * raises the signals again, since a late write of a queue may have lowered one. */

static bool ahead_waits_for_dead_peer(const cuda_team_t *team)
{
    const uint64_t due = ahead_stamp(cuda_load(&team->ahead.begun), AHEAD_ENDED);
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (ahead_stage(team, rank) < due && !tutti_peer_alive(team->ahead.peers[rank]))
            return ahead_stage(team, rank) < due; /* It may have finished, and then left. */
    return false;
}

static void *ahead_watch(void *state)
{
    cuda_team_t *team = state;
    for (uint64_t seen = 0;; seen = ahead_stage(team, team->rank)) {
        if (tutti_thread_nap(&team->ahead.closing, tutti_now() + AHEAD_WATCH_SECONDS))
            return NULL;
        if (ahead_busy(team) && ahead_stage(team, team->rank) == seen &&
            (ahead_broken(team) || ahead_waits_for_dead_peer(team)))
            ahead_break(team);
    }
}

static bool ahead_start_watchdog(cuda_team_t *team)
{
    for (uint32_t rank = 0; rank < team->size; rank++)
        team->ahead.peers[rank] = tutti_team_peer(team->params, rank);
    sem_init(&team->ahead.closing, 0, 0);
    return !tutti_thread_start(&team->ahead.watchdog, "tutti-cuda", ahead_watch, team);
}

/* ---- A team queue's life ---- */

bool cuda_ahead_open(cuda_team_t *team)
{
    const cuda_context_t *context = team->context;
    cuda_ahead_t         *ahead   = &team->ahead;
    uint64_t              device;
    if (!ahead->queue && !ahead->refused) {
        ahead->refused = context->gpu->queue_open(&context->home, &ahead->signals->no_ticket,
                                                  &ahead->queue, &device) != UCC_OK;
        if (!ahead->refused && !ahead_start_watchdog(team)) {
            context->gpu->queue_close(ahead->queue);
            ahead->queue   = NULL;
            ahead->refused = true;
        }
    }
    return ahead->queue && !ahead_broken(team);
}

bool cuda_ahead_quiet(const cuda_team_t *team)
{
    return !team->ahead.queue || !ahead_busy(team) ||
           team->context->gpu->queue_check(team->ahead.queue) != UCC_OK;
}

/* Closing the queue waits for its work, so the watchdog goes last. */
void cuda_ahead_close(cuda_team_t *team)
{
    cuda_ahead_t *ahead = &team->ahead;
    if (!ahead->queue)
        return;
    if (ahead_busy(team))
        ahead_break(team);
    team->context->gpu->queue_close(ahead->queue);
    ahead->queue = NULL;
    sem_post(&ahead->closing);
    pthread_join(ahead->watchdog, NULL);
}

/* ---- A call ---- */

/* Our stage is the last that the queue writes of the team's memory. */
static void ahead_reach(cuda_team_t *team, ahead_stage_t stage)
{
    const tutti_gpu_ops_t *gpu   = team->context->gpu;
    cuda_signal_t         *ours  = &team->ahead.signals->ranks[team->rank];
    const uint64_t         stamp = ahead_stamp(team->seq, stage);
    if (stage == AHEAD_READY || stage == AHEAD_WORKED)
        gpu->queue_write(team->ahead.queue, &ours->signal, stamp);
    gpu->queue_write(team->ahead.queue, &ours->stage, stamp);
}

static ucc_status_t ahead_flush(cuda_team_t *team, ahead_stage_t stage)
{
    uint64_t ticket;
    ahead_reach(team, stage);
    const ucc_status_t status = team->context->gpu->queue_flush(team->ahead.queue, &ticket);
    if (status == UCC_OK)
        cuda_store(&team->ahead.last_stamp, ahead_stamp(team->seq, stage));
    return status;
}

static void ahead_await(const cuda_team_t *team, uint32_t rank, ahead_stage_t stage)
{
    if (rank != team->rank)
        team->context->gpu->queue_wait(team->ahead.queue, &team->ahead.signals->ranks[rank].signal,
                                       ahead_stamp(team->seq, stage));
}

/* A process whose stream waits for an event keeps a shared GPU for its whole slice of 2 ms, even if
 * the event waits for another process. So there, a call is only queued behind long work. */
bool cuda_ahead_is_due(cuda_team_t *team, const tutti_call_t *call)
{
    cuda_ahead_t *ahead = &team->ahead;
    const double  now   = tutti_now();
    if (ahead->offered != call->seq) {
        ahead->offered    = call->seq;
        ahead->offered_at = now;
    }
    return call->seq <= cuda_load(&team->params->pulses[team->rank].ended) + AHEAD_MOST_CALLS &&
           (!team->shares_gpu || now >= ahead->offered_at + team->context->settings->ahead_after);
}

ucc_status_t cuda_ahead_follow(cuda_team_t *team, const tutti_mark_t *after)
{
    if (after->word)
        team->context->gpu->queue_wait(team->ahead.queue, after->word, after->value);
    return ahead_flush(team, AHEAD_READY);
}

/* The first rank of each GPU works, so that calls in a row make the GPU switch no process. */
void cuda_ahead_begin(cuda_team_t *team)
{
    team->phase         = CUDA_AHEAD;
    team->ahead.workers = 0;
    for (uint32_t rank = 0; rank < team->size; rank++)
        team->ahead.workers |= (uint64_t)cuda_first_on_its_gpu(team, rank) << rank;
    cuda_store(&team->ahead.begun, team->seq);
}

static bool ahead_works(const cuda_team_t *team, uint32_t rank)
{
    return team->ahead.workers >> rank & 1;
}

static ucc_status_t ahead_work(cuda_team_t *team, const tutti_call_t *call)
{
    if (cuda_claim(team, CUDA_CLAIM_AHEAD) != CUDA_CLAIM_AHEAD)
        return UCC_INPROGRESS; /* The core fails the call with its cause. */
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (cuda_rank_block(team, rank)->record.traits & CUDA_EARLY)
            ahead_await(team, rank, AHEAD_READY);
    ahead_reach(team, AHEAD_STARTED);
    team->context->gpu->queue_guard(team->ahead.queue, &team->ahead.signals->broken);
    cuda_direct_add_share(team, call, team->ahead.queue);
    return ahead_flush(team, AHEAD_WORKED);
}

/* The core knows why a call has failed on another rank, or that one has died. */
static ucc_status_t ahead_failure(const cuda_team_t *team, const tutti_call_t *call)
{
    const uint64_t cause = cuda_load(&team->ahead.signals->broken_for);
    if (!cause || cause == call->seq)
        return UCC_ERR_IO_ERROR;
    return tutti_team_error(
        team->params->team, UCC_ERR_NO_RESOURCE,
        "call %lu fails on rank %u, since it was queued on the GPU with call %lu, "
        "which has failed",
        call->seq, tutti_job_rank(team->params->team, team->rank), cause);
}

ucc_status_t cuda_ahead_enqueue(cuda_team_t *team, const tutti_call_t *call)
{
    ucc_status_t status = UCC_OK;
    if (ahead_broken(team))
        return ahead_failure(team, call);
    if (team->own->enqueued < team->seq) {
        if (ahead_works(team, team->rank) && (status = ahead_work(team, call)) != UCC_OK)
            return status;
        cuda_store(&team->own->enqueued, team->seq);
    }
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (ahead_works(team, rank) &&
            cuda_load(&cuda_rank_block(team, rank)->enqueued) < team->seq)
            return UCC_INPROGRESS;
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (ahead_works(team, rank))
            ahead_await(team, rank, AHEAD_WORKED);
    team->context->gpu->queue_mark(team->ahead.queue, &team->ahead.end);
    if ((status = ahead_flush(team, AHEAD_ENDED)) == UCC_OK) {
        team->ahead.seq = team->seq;
        team->phase     = CUDA_IDLE;
    }
    return status;
}

static bool ahead_has_ended(const cuda_team_t *team, uint64_t seq)
{
    return ahead_stage(team, team->rank) >= ahead_stamp(seq, AHEAD_ENDED);
}

ucc_status_t cuda_ahead_test(cuda_team_t *team, const tutti_call_t *call)
{
    const bool ended = ahead_has_ended(team, call->seq);
    if (ahead_broken(team))
        return ahead_failure(team, call);
    if (ended)
        return UCC_OK;
    const double now = tutti_now();
    if (now < team->ahead.check_at)
        return UCC_INPROGRESS;
    team->ahead.check_at      = now + AHEAD_WATCH_SECONDS;
    const ucc_status_t status = team->context->gpu->queue_check(team->ahead.queue);
    return status == UCC_OK ? UCC_INPROGRESS : status;
}

/* A worker that has not started by now will see the flag. */
bool cuda_ahead_abandon(cuda_team_t *team, uint64_t seq)
{
    const uint64_t started = ahead_stamp(seq, AHEAD_STARTED);
    uint64_t       none    = 0;
    if (ahead_has_ended(team, seq))
        return true;
    if (!ahead_broken(team))
        __atomic_compare_exchange_n(&team->ahead.signals->broken_for, &none, seq, false,
                                    __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    ahead_break(team);
    if (ahead_stage(team, team->rank) == started && !cuda_ahead_quiet(team))
        return false;
    cuda_store(&team->own->quit, seq);
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (ahead_stage(team, rank) == started && !cuda_has_quit(team, rank, seq))
            return false;
    return true;
}
