/* Ends the spins and opens the gates that wait for a rank which will never come.
 *
 * A replayed graph involves no host, and the caller may be stuck in the driver. So each team has a
 * thread for this, which calls no driver and touches only the page that the kernels poll. */
#include "components/tl/cuda/enqueued/group.h"
#include "utils/threads.h"

#include <math.h>
#include <stdio.h>

#define MONITOR_SECONDS 0.1

/* What it saw at its last look. */
typedef struct monitor_view {
    uint64_t waits[GPU_MAX_RANKS], arrived;
    unsigned gone;
    double   arrived_at;
    uint64_t ticket, timeout; /* Of the open call that is due first, as far as we have seen. */
    double   due_at;
} monitor_view_t;

static void monitor_open_gates(const cuda_group_t *group)
{
    for (uint32_t rank = 0; rank < group->size; rank++)
        cuda_store(&group->page->ranks[rank].gate, 1);
}

void cuda_group_stop(cuda_group_t *group, tutti_stream_fault_t fault, const char *reason)
{
    uint64_t none = 0;
    if (!atomic_flag_test_and_set(&group->host_fault_taken)) {
        fault.rank                                = group->rank;
        group->page->ranks[group->rank].faults[1] = fault;
        snprintf(group->own->reason, sizeof(group->own->reason), "%s", reason ? reason : "");
        __atomic_compare_exchange_n(&group->page->stop, &none, 2 + 2 * group->rank, false,
                                    __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    }
    monitor_open_gates(group);
}

bool cuda_monitor_is_gone(const cuda_group_t *group, uint32_t rank)
{
    return cuda_load(&group->members[rank].closed) || !tutti_peer_alive(group->peers[rank]);
}

void cuda_monitor_report_gone(cuda_group_t *group, uint32_t rank)
{
    const bool left = cuda_load(&group->members[rank].closed);
    cuda_group_stop(
        group, (tutti_stream_fault_t){left ? TUTTI_STREAM_LEFT : TUTTI_STREAM_DIED, .peer = rank},
        NULL);
}

/* Times out a call whose kernel has not started, because earlier work on its stream does not end. A
 * kernel that runs times its own wait. */
static void monitor_watch_stream(cuda_group_t *group, monitor_view_t *view, bool runs, double now)
{
    gpu_page_rank_t *ours    = &group->page->ranks[group->rank];
    const uint64_t   ticket  = cuda_load(&group->ticket);
    const uint64_t   timeout = cuda_load(&group->timeout), ended = cuda_load(&ours->ended);
    const double     due_at = now + (double)timeout * 1e-9;
    if (view->ticket <= ended || due_at < view->due_at) {
        view->ticket  = ticket;
        view->timeout = timeout;
        view->due_at  = due_at;
    } else if (now > view->due_at && !runs && !group->stalled) {
        cuda_group_stop(group,
                        (tutti_stream_fault_t){TUTTI_STREAM_TIMED_OUT, .peer = group->rank,
                                               .ours = {view->timeout}},
                        NULL);
        cuda_store(&ours->failed, 1);
        group->stalled = true;
    }
}

/* A rank may have done its part before it went. So one that is gone stops the calls only if we
 * still wait for it at the next look. */
static void monitor_look(cuda_group_t *group, monitor_view_t *view)
{
    const gpu_page_rank_t *ours    = &group->page->ranks[group->rank];
    const uint64_t         arrived = cuda_load(&ours->arrived);
    const double           now     = tutti_now();
    /* Any rank may be the one that has to open it. */
    const bool at_gate = !cuda_load(&ours->gate) && cuda_load(&ours->passed) < arrived;
    if (arrived != view->arrived)
        view->arrived_at = now;
    view->arrived = arrived;
    unsigned late = 0;
    bool     runs = false;

    for (uint32_t rank = 0; rank < group->size; rank++) {
        const uint64_t waits   = cuda_load(&ours->waits[rank]);
        const bool     gated   = cuda_load(&group->page->ranks[rank].arrived) < arrived;
        const uint64_t timeout = cuda_load(&ours->timeout);
        const bool     awaited = at_gate || waits != view->waits[rank];
        const double   waited  = gated ? now - view->arrived_at : (double)waits * 1e-9;
        late |= (unsigned)((gated || waits != view->waits[rank]) && waited > group->late_after)
                << rank;
        view->waits[rank] = waits;
        runs |= awaited;
        if (awaited && view->gone >> rank & 1)
            cuda_monitor_report_gone(group, rank);
        else if (awaited && cuda_monitor_is_gone(group, rank))
            view->gone |= 1U << rank;
        else if (gated && waited > (double)timeout * 1e-9)
            cuda_group_stop(
                group,
                (tutti_stream_fault_t){TUTTI_STREAM_TIMED_OUT, .peer = rank, .ours = {timeout}},
                NULL);
        if (view->gone >> rank & 1) /* What it waited before that look does not count. */
            view->waits[rank] = cuda_load(&ours->waits[rank]);
    }
    group->late = late;
    monitor_watch_stream(group, view, runs, now);
    if (now > group->stop_at)
        cuda_group_stop(group, (tutti_stream_fault_t){TUTTI_STREAM_LEFT, .peer = group->rank},
                        NULL);
    if (cuda_load(&group->page->stop)) /* A kernel may have closed a gate since. */
        monitor_open_gates(group);
}

void cuda_monitor_warn(cuda_group_t *group)
{
    const unsigned late = group->late;
    if (late && !group->said_late && !cuda_load(&group->page->stop))
        tutti_log(TUTTI_LOG_WARN,
                  "rank %u has waited %.3g s in an enqueued call for rank %u, and waits on",
                  tutti_job_rank(group->params->team, group->rank), group->late_after,
                  tutti_job_rank(group->params->team, (uint32_t)__builtin_ctz(late)));
    group->said_late = late;
}

static void *monitor_run(void *state)
{
    cuda_group_t *group = state;
    for (monitor_view_t view = {0};
         !tutti_thread_nap(&group->closing, tutti_now() + MONITOR_SECONDS);)
        monitor_look(group, &view);
    return NULL;
}

bool cuda_monitor_start(cuda_group_t *group)
{
    for (uint32_t rank = 0; rank < group->size; rank++)
        group->peers[rank] = tutti_team_peer(group->params, rank);
    group->stop_at = INFINITY;
    sem_init(&group->closing, 0, 0);
    return !tutti_thread_start(&group->monitor, "tutti-gpu-calls", monitor_run, group);
}

void cuda_monitor_stop(cuda_group_t *group)
{
    sem_post(&group->closing);
    pthread_join(group->monitor, NULL);
}
