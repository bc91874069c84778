/* Progress: polling a context, sleeping while it waits, and its own thread. */
#include "core/coll/enqueued.h"
#include "core/coll/fast.h"
#include "core/coll/hierarchy.h"
#include "core/coll/transfer.h"
#include "core/config/quota.h"
#include "core/context.h"
#include "core/fault/watchdog.h"
#include "core/mem/buffers.h"
#include "core/recovery/recovery.h"
#include "core/team/setup.h"
#include "core/team/team.h"
#include "utils/threads.h"

#include <math.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Empty polls before a waiter with a core of its own yields: about 100 us. */
#define PROGRESS_PATIENCE 2048
/* Polls in one progress call, while each moves a call on. A client may yield between two calls, and
 * one poll reads only one segment from a socket. */
#define PROGRESS_STREAK 32
/* A waiter spins for a few times what it costs to sleep and be woken. */
#define PROGRESS_SPIN_SECONDS 100e-6
/* A remote peer may be a container on our own cores, which `crowded` cannot know. After this time a
 * yield costs little. It halves PyTorch's calls on four such machines. */
#define PROGRESS_REMOTE_SECONDS 5e-6
/* A GPU wakes nobody, and tl/cuda finds out by its polls whether a shared one had to switch
 * process, which takes 140 us. */
#define PROGRESS_GPU_SPIN_SECONDS 2e-3
/* A peer that has seen no sleeper has made its stores visible within this time. So it needs no
 * fence.
 */
#define PROGRESS_STORE_SECONDS 2e-6
/* The watchdog runs between two sleeps. */
#define PROGRESS_LONGEST_SLEEP 0.05
/* Where nothing would wake us, or the caller has other things to poll. */
#define PROGRESS_LONGEST_NAP 1e-3
/* A caller that stays away for longer between two polls has work of its own. */
#define PROGRESS_AWAY_SECONDS 20e-6

typedef enum {
    PROGRESS_IDLE,
    PROGRESS_AWAITS_NETWORK,
    PROGRESS_DONE,
    PROGRESS_GO_ON,
    PROGRESS_YIELD
} progress_t;

/* ---- Polling ---- */

/* Returns whether anything has moved. */
static TUTTI_INLINE bool progress_teams(ucc_context_h context)
{
    bool moved = context->wanted && tutti_context_poll(context, context->wanted);
    tutti_schedule_want(context, 0);
    for (ucc_team_h team = TAILQ_FIRST(&context->busy), next; team; team = next) {
        bool busy;
        if (TUTTI_UNLIKELY(team->status == UCC_INPROGRESS)) {
            moved |= tutti_setup_advance(team);
            tutti_schedule_want(context, UINT32_MAX);
            busy = team->status == UCC_INPROGRESS;
        } else {
            busy = tutti_fast_advance(team, &moved);
        }
        next = TAILQ_NEXT(team, busy_entry);
        if (!busy)
            tutti_team_rest(team);
    }
    return moved;
}

static TUTTI_INLINE progress_t progress_once(ucc_context_h context)
{
    tutti_context_lock(context);
    const uint64_t ends    = context->ends;
    const bool     moved   = progress_teams(context);
    const bool     waiting = !TAILQ_EMPTY(&context->busy);
    if (waiting || !moved) {
        /* The coarse clock is read without a system call, and steps every few milliseconds. */
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
        if (TUTTI_UNLIKELY(now.tv_nsec != context->tick)) {
            context->tick = now.tv_nsec;
            tutti_teams_tick(context);
            tutti_mail_dispatch(&context->mail);
            tutti_recoveries_tick(context);
        }
    }
    context->idle_polls = waiting && !moved ? context->idle_polls + 1 : 0;
    const bool yield    = context->idle_polls > (context->crowded ? 0 : PROGRESS_PATIENCE);
    const bool go_on    = waiting && context->ends == ends; /* Or the caller has something to do. */
    const bool remote   = waiting && !SLIST_EMPTY(&context->remote);
    tutti_context_leave(context);
    if (moved)
        return go_on ? PROGRESS_GO_ON : PROGRESS_DONE;
    return yield ? PROGRESS_YIELD : remote ? PROGRESS_AWAITS_NETWORK : PROGRESS_IDLE;
}

/* ---- Sleeping ---- */

/* Whether what a polled request waits for will wake us. A GPU or a multicast group does not. */
static bool progress_is_woken(const tutti_request_t *request)
{
    if (request->failure || request->state == TUTTI_REQUEST_QUEUED ||
        tutti_enqueued_is_launched(request))
        return false;
    return request->state != TUTTI_REQUEST_DIRECT ||
           request->route->direct[request->stage]->tl->arm;
}

/* Has local members wake us for their moves. Returns whether all else will. */
static bool progress_sleep_on_teams(ucc_context_h context)
{
    const tutti_request_t *request, *part;
    ucc_team_h             team;
    bool                   woken = true;
    TAILQ_FOREACH (team, &context->busy, busy_entry) {
        woken &= team->status != UCC_INPROGRESS;
        TAILQ_FOREACH (request, &team->ready, ready_entry) {
            woken &= progress_is_woken(request);
            tutti_team_sleep_on(team, true);
            for (unsigned which = 0; which < TUTTI_SUBTEAMS; which++) {
                if ((part = tutti_hierarchy_part(request, which))) {
                    woken &= progress_is_woken(part);
                    tutti_team_sleep_on(part->team, true);
                }
            }
        }
    }
    return woken;
}

/* Lists the descriptors of the transports that carry messages. Returns whether they will wake us.
 */
static bool progress_arm(ucc_context_h context, struct pollfd *fds, unsigned *count)
{
    bool woken = true;
    for (unsigned i = 0; i < context->n_transports; i++) {
        const tutti_transport_t *transport = &context->transports[i];
        int                      fd        = -1;
        if (transport->reason || !transport->tl->send)
            continue;
        woken &= transport->tl->arm && transport->tl->arm(transport->state, &fd) == UCC_OK;
        fds[(*count)++] = (struct pollfd){.fd = fd, .events = POLLIN};
    }
    return woken;
}

/* Sleeps for up to `most` seconds, of a wait that has lasted `waited`. The lock is held. Returns
 * whether something has moved instead. */
static bool progress_sleep(ucc_context_h context, double waited, double most)
{
    struct pollfd fds[TUTTI_MAX_TLS + 1];
    unsigned      count = 0;
    ucc_team_h    team;
    bool          woken = tutti_doorbell_set(context, true) & progress_sleep_on_teams(context);
    bool          moved = !STAILQ_EMPTY(&context->finished);

    for (const double end = tutti_now() + PROGRESS_STORE_SECONDS; !moved;) {
        const bool last = tutti_now() > end;
        tutti_schedule_want(context, UINT32_MAX);
        if ((moved = progress_teams(context)) || last)
            break;
    }
    if (!moved) {
        woken &= progress_arm(context, fds, &count);
        tutti_doorbell_sleep(
            context, fds, count,
            fmin(most, woken ? fmin(fmax(waited / 4, PROGRESS_LONGEST_NAP), PROGRESS_LONGEST_SLEEP)
                             : fmin(waited / 8, PROGRESS_LONGEST_NAP)));
    }
    tutti_doorbell_set(context, false);
    TAILQ_FOREACH (team, &context->teams, entry)
        tutti_team_sleep_on(team, false);
    tutti_schedule_want(context, UINT32_MAX);
    return moved;
}

/* A yield gives nothing back to a quota, and little where ranks outnumber cores. So there, a caller
 * that does nothing but poll is put to sleep. */
TUTTI_NOINLINE static void progress_yield(ucc_context_h context)
{
    const double now = tutti_now();
    tutti_context_lock(context);
    if (context->quota == 0)
        context->quota = tutti_cpu_quota();
    if (now > context->spun_until + PROGRESS_AWAY_SECONDS || context->idle_polls <= 1)
        context->spun_since = now;
    const double waited   = now - context->spun_since;
    const double patience = context->quota < context->n_met + 1          ? PROGRESS_SPIN_SECONDS
                            : context->crowded || !isinf(context->quota) ? PROGRESS_LONGEST_NAP
                                                                         : INFINITY;
    const bool   sleeps   = waited > patience && !context->doorbell.taken;
    tutti_doorbell_count_waiter(context, sleeps);
    if (sleeps && progress_sleep(context, waited, fmin(waited, PROGRESS_LONGEST_NAP)))
        context->idle_polls = 0;
    tutti_doorbell_count_waiter(context, -sleeps);
    if (sleeps && context->doorbell.waiters) /* Our caller may never poll again. */
        tutti_doorbell_ring_own(context);
    tutti_context_leave(context);
    if (!sleeps)
        sched_yield();
    tutti_context_lock(context);
    context->spun_until = tutti_now();
    tutti_context_unlock(context);
}

ucc_status_t ucc_context_progress(ucc_context_h context)
{
    if (TUTTI_UNLIKELY(!context))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_context_progress: the context is NULL");
    if (TUTTI_UNLIKELY(context->forked))
        return UCC_OK;

    for (unsigned polls = 0, yields = 0; polls < PROGRESS_STREAK; polls++) {
        const progress_t next = progress_once(context);
        if (next == PROGRESS_YIELD && !yields++)
            progress_yield(context); /* What we waited for has usually happened after it. */
        else if (next == PROGRESS_GO_ON)
            yields = 0;
        else
            break;
    }
    return UCC_OK;
}

int tutti_context_advance(ucc_context_h context)
{
    const progress_t next = context && !context->forked ? progress_once(context) : PROGRESS_IDLE;
    return next == PROGRESS_DONE || next == PROGRESS_GO_ON;
}

/* ---- Waiting for a request ---- */

/* One poll. Returns for how long nothing has moved. `*idle_since` is 0 after a move. */
static double progress_spin(ucc_context_h context, double *idle_since, double patience)
{
    const progress_t next = progress_once(context);
    if (next == PROGRESS_DONE || next == PROGRESS_GO_ON)
        return *idle_since = 0;
    const double now = tutti_now();
    if (*idle_since == 0)
        *idle_since = now;
    const double idle = now - *idle_since;
    if (idle < patience && (next == PROGRESS_YIELD ||
                            (next == PROGRESS_AWAITS_NETWORK && idle > PROGRESS_REMOTE_SECONDS)))
        sched_yield();
    return idle;
}

/* A request's end, its end mark if `end` is set, or else the end of a team's detached requests. */
typedef struct progress_goal {
    ucc_team_h       team;
    tutti_request_t *request;
    tutti_mark_t    *end;
} progress_goal_t;

static bool progress_is_open(const progress_goal_t *goal)
{
    if (goal->end)
        return tutti_collective_end_mark(&goal->request->user, goal->end) == UCC_INPROGRESS;
    return goal->request ? TUTTI_ACQUIRE(goal->request->user.status) == UCC_INPROGRESS
                         : TUTTI_ACQUIRE(goal->team->detached.open);
}

/* Where another thread has the doorbell, that one polls for us. Returns whether something moved. */
static bool progress_await(ucc_context_h context, const progress_goal_t *goal, double waited,
                           double most)
{
    const tutti_doorbell_t *doorbell = &context->doorbell;
    bool                    moved    = false;

    tutti_context_lock(context);
    if (goal->request && tutti_request_is_transfer(goal->request))
        goal->request->transfer->awaited = true;
    tutti_doorbell_count_waiter(context, 1);
    if (progress_is_open(goal) && !doorbell->taken) {
        moved = progress_sleep(context, waited, most);
    } else if (progress_is_open(goal)) {
        tutti_doorbell_ring_own(context); /* It may not know of our call yet. */
        tutti_doorbell_await_news(context, fmin(most, PROGRESS_LONGEST_SLEEP));
    }
    tutti_doorbell_count_waiter(context, -1);
    tutti_context_leave(context);
    return moved;
}

static void progress_count_waiter(ucc_context_h context, bool comes)
{
    if (!context->threaded)
        return;
    tutti_context_lock(context);
    context->thread.waits++;
    context->thread.waiters += comes ? 1 : -1U;
    if (!comes && (context->doorbell.waiters || context->thread.idle) &&
        !TAILQ_EMPTY(&context->busy))
        tutti_doorbell_ring_own(context); /* Somebody else must poll now. */
    tutti_context_unlock(context);
}

static void progress_wait(const progress_goal_t *goal, double seconds)
{
    ucc_context_h context = goal->team->context;
    if (!progress_is_open(goal) || context->forked)
        return;
    const double end        = isinf(seconds) ? INFINITY : tutti_now() + seconds;
    double       idle_since = 0;
    const bool   on_gpu     = goal->request && tutti_buffers_on_gpu(&goal->request->call);
    const double patience   = on_gpu ? PROGRESS_GPU_SPIN_SECONDS : PROGRESS_SPIN_SECONDS;

    progress_count_waiter(context, true);
    for (double left = seconds; left >= 0 && progress_is_open(goal);) {
        const double waited = progress_spin(context, &idle_since, patience);
        left                = isinf(end) ? INFINITY : end - tutti_now();
        if (waited > patience && left > 0 && progress_await(context, goal, waited, left))
            idle_since = 0;
    }
    progress_count_waiter(context, false);
}

static ucc_status_t progress_misuse(const char *caller)
{
    return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: it takes no NULL, and a time of 0 or more",
                      caller);
}

ucc_status_t tutti_request_wait(ucc_coll_req_h handle, double seconds)
{
    tutti_request_t *request = (tutti_request_t *)handle;
    if (!request || !(seconds >= 0))
        return progress_misuse(__func__);
    progress_wait(&(progress_goal_t){request->team, request, NULL}, seconds);
    return TUTTI_ACQUIRE(request->user.status);
}

ucc_status_t tutti_request_wait_end_mark(ucc_coll_req_h handle, double seconds, tutti_mark_t *mark)
{
    tutti_request_t *request = (tutti_request_t *)handle;
    if (!request || !mark || !(seconds >= 0))
        return progress_misuse(__func__);
    progress_wait(&(progress_goal_t){request->team, request, mark}, seconds);
    return tutti_collective_end_mark(handle, mark);
}

/* Only ucc_team_create_test polls a client's allgather, so nothing would wake us. */
static ucc_status_t progress_wait_for_creation(ucc_team_h team, double seconds)
{
    const double start = tutti_now();
    for (;;) {
        const ucc_status_t status = ucc_team_create_test(team);
        const double       waited = tutti_now() - start;
        if (status != UCC_INPROGRESS || waited >= seconds)
            return status;
        if (waited > PROGRESS_LONGEST_NAP)
            usleep((useconds_t)(1e6 * fmin(waited / 16, PROGRESS_LONGEST_NAP)));
    }
}

/* Nothing wakes us when a kernel ends. Peers may need our progress to map their buffers. */
static bool progress_wait_for_enqueued(ucc_team_h team, double end)
{
    while (tutti_enqueued_poll(team)) {
        if (tutti_now() >= end)
            return false;
        tutti_context_advance(team->context);
        nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    }
    return true;
}

ucc_status_t tutti_team_wait(ucc_team_h team, double seconds)
{
    if (!team || !(seconds >= 0))
        return progress_misuse(__func__);
    if (team->context && !TUTTI_ACQUIRE(team->detached.team_made)) {
        const ucc_status_t status = progress_wait_for_creation(team, seconds);
        if (status != UCC_OK)
            return status;
        tutti_detached_note_made(&team->detached);
    }
    const double end = tutti_now() + seconds;
    if (team->context)
        progress_wait(&(progress_goal_t){.team = team}, seconds);
    if ((team->context && !progress_wait_for_enqueued(team, end)) ||
        TUTTI_ACQUIRE(team->detached.open))
        return UCC_INPROGRESS;
    const ucc_status_t status = TUTTI_ACQUIRE(team->detached.status);
    if (status != UCC_OK)
        tutti_error_restore(team->detached.error);
    return status;
}

/* ---- The progress thread ---- */

/* While callers wait for their own requests, it only looks in now and then. The lock is held. */
static bool progress_stand_aside(ucc_context_h context, uint64_t *waits)
{
    const bool lively = context->thread.waits != *waits;
    if (!lively && !context->thread.waiters && !context->doorbell.taken)
        return false;
    *waits               = context->thread.waits;
    context->thread.idle = !lively;
    if (context->doorbell.waiters) /* One of them may have left the doorbell to us. */
        pthread_cond_broadcast(&context->doorbell.news);
    tutti_doorbell_await_news(context, lively ? PROGRESS_LONGEST_NAP : PROGRESS_LONGEST_SLEEP);
    context->thread.idle = false;
    return true;
}

static void *progress_thread(void *argument)
{
    ucc_context_h context    = argument;
    double        idle_since = 0;
    uint64_t      waits      = 0;

    for (bool stop = false; !stop;) {
        const double waited = progress_spin(context, &idle_since, PROGRESS_SPIN_SECONDS);
        tutti_context_lock(context);
        stop = context->thread.stop;
        if (!stop && (idle_since != 0 || context->thread.waiters) &&
            !progress_stand_aside(context, &waits) &&
            (waited > PROGRESS_SPIN_SECONDS || TAILQ_EMPTY(&context->busy))) {
            const uint64_t calls = context->calls;
            context->thread.idle = true;
            if (progress_sleep(context, TAILQ_EMPTY(&context->busy) ? INFINITY : waited,
                               INFINITY) ||
                context->calls != calls)
                idle_since = 0;
            context->thread.idle = false;
        }
        tutti_context_leave(context);
    }
    return NULL;
}

ucc_status_t tutti_context_start_thread(ucc_context_h context)
{
    if (!context || !context->threaded)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: it takes a context in UCC_THREAD_MULTIPLE",
                          __func__);
    int error = 0;
    tutti_context_lock(context);
    if (!context->thread.running)
        error = tutti_thread_start(&context->thread.id, "tutti-progress", progress_thread, context);
    context->thread.running = !error;
    tutti_context_unlock(context);
    return error ? tutti_fail(UCC_ERR_NO_RESOURCE, "cannot start a progress thread: %s",
                              strerror(error))
                 : UCC_OK;
}

void tutti_context_stop_thread(ucc_context_h context)
{
    if (!context->thread.running)
        return;
    tutti_context_lock(context);
    context->thread.stop = true;
    tutti_doorbell_ring_own(context);
    tutti_context_unlock(context);
    pthread_join(context->thread.id, NULL);
}
