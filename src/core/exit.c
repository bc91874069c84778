/* Ends the contexts that their clients leave open at the process's exit. */
#include "core/coll/request.h"
#include "core/context.h"

#include <stdlib.h>
#include <unistd.h>

#define EXIT_PATIENCE_SECONDS 5.0
#define EXIT_POLL_US          500

/* Peers count on a call that is on the GPU. Any other may never end, so its team is aborted.
 * Returns whether a call is still open, or a thread waits for one. */
static bool exit_is_early(ucc_context_h context, bool patient)
{
    ucc_team_h team, doomed = NULL;
    tutti_context_lock(context);
    bool early = !TAILQ_EMPTY(&context->busy) || context->thread.waiters;
    TAILQ_FOREACH (team, &context->busy, busy_entry) {
        const tutti_request_t *first = tutti_request_after(team, NULL);
        if (team->status == UCC_OK && first &&
            !(patient && first->trigger.ahead == TUTTI_AHEAD_ON_GPU))
            doomed = team;
    }
    TAILQ_FOREACH (team, &context->teams, entry) {
        if (team->streams && team->streams->tl->stream_busy(team->streams->state)) {
            early  = true;
            doomed = patient ? doomed : team;
        }
    }
    tutti_context_unlock(context);
    if (doomed)
        tutti_team_abort(doomed, "the process exits");
    return early;
}

static void exit_close_contexts(void)
{
    const double deadline = tutti_now() + EXIT_PATIENCE_SECONDS;
    for (ucc_context_h context; (context = tutti_contexts_take_exiting());) {
        bool early;
        while ((early = exit_is_early(context, tutti_now() < deadline - 1)) &&
               tutti_now() < deadline)
            usleep(EXIT_POLL_US);
        if (!early)
            tutti_context_close(context);
    }
}

static void exit_register(void)
{
    atexit(exit_close_contexts);
}

/* Exit handlers run in reverse, so ours comes before those of the transports. */
ucc_status_t tutti_context_close_at_exit(ucc_context_h context)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!context || !context->thread.running)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: it takes a context with a progress thread",
                          __func__);
    pthread_once(&once, exit_register);
    TUTTI_RELEASE(context->closes_at_exit, true);
    return UCC_OK;
}
