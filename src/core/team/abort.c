/* The caller's abort: ends a team's calls, or its creation, before it returns. */
#include "core/coll/enqueued.h"
#include "core/coll/schedule.h"
#include "core/fault/watchdog.h"
#include "core/team/setup.h"

#include <ucc/api/tutti_ext.h>

/* For peers to let go of our messages. One that polls takes a few milliseconds. */
#define ABORT_PATIENCE_SECONDS 1.0

static void abort_creation(ucc_team_h team, const char *reason)
{
    const ucc_status_t status = tutti_team_error(
        team, UCC_ERR_IO_ERROR, "rank %u has aborted the making of a team of %u: %.*s",
        tutti_job_rank(team, team->rank), team->size, TUTTI_ABORT_REASON_BYTES - 1, reason);
    tutti_setup_abandon(team, status);
}

/* Returns whether the team's calls have ended within the time. */
static bool abort_drain(ucc_team_h team)
{
    for (const double end = tutti_now() + ABORT_PATIENCE_SECONDS;; sched_yield()) {
        bool       moved   = false;
        const bool running = tutti_schedule_advance(team, &moved);
        if ((!running && tutti_control_flushed(team->context)) || tutti_now() > end)
            return !running;
        tutti_context_poll(team->context, UINT32_MAX);
        tutti_teams_tick(team->context);
    }
}

/* UCX lets go of a message that its peer does not answer only when their connection is closed.
 * That may lose other teams' messages to a remote peer too, so we must give that peer up. */
static void abort_close(tutti_proc_t *proc)
{
    if (proc->local)
        tutti_proc_release(proc);
    else
        tutti_detector_drop(proc);
}

static void abort_cut_off(ucc_team_h team)
{
    for (tutti_request_t *request = tutti_request_after(team, NULL); request;
         request                  = tutti_request_after(team, request)) {
        uint32_t ranks[TUTTI_MAX_AWAITED];
        for (uint32_t round = 0; round <= team->size / TUTTI_MAX_AWAITED; round++) {
            for (unsigned i = tutti_awaited_entangled(request, ranks); i-- > 0;)
                abort_close(tutti_team_proc(team, ranks[i]));
        }
    }
}

static ucc_status_t abort_calls(ucc_team_h team, const char *reason)
{
    if (team->status == UCC_OK && team->size)
        tutti_abort_begin(team, reason);
    if (abort_drain(team))
        return UCC_OK;
    abort_cut_off(team);
    bool moved = false;
    return tutti_schedule_advance(team, &moved) ? UCC_INPROGRESS : UCC_OK;
}

ucc_status_t tutti_team_abort(ucc_team_h team, const char *reason)
{
    if (!team || !team->context || team->destroyed)
        return tutti_team_refuse(team, "tutti_team_abort");
    ucc_context_h context = team->context;
    ucc_status_t  status  = UCC_OK;
    if (context->forked)
        return UCC_OK;
    if (!reason)
        reason = "no reason given";

    tutti_enqueued_abort(team, reason);
    tutti_context_lock(context);
    if (team->status == UCC_INPROGRESS) /* Members hear of a failure only once it has begun. */
        tutti_setup_advance(team);
    if (team->status == UCC_INPROGRESS)
        abort_creation(team, reason);
    else
        status = abort_calls(team, reason);
    tutti_context_unlock(context);
    tutti_requests_call_back(context);
    return status;
}
