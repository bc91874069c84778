/* A run: one request's plan, and the wire that carries its messages. */
#ifndef TUTTI_CORE_RUN_H
#define TUTTI_CORE_RUN_H

#include "algorithms/executor.h"
#include "core/coll/request.h"
#include "core/wireup/tags.h"

typedef struct tutti_run {
    tutti_wire_t      wire;
    tutti_executor_t *executor;
    tutti_request_t  *request;
    uint64_t          tag, check, check_mask;
    /* Peers cannot read of a tagged call in a recorder. So after an error in arguments it runs to
     * its end, with messages that say that they are worthless. */
    ucc_status_t taint;
    bool         may_jam;
    SLIST_ENTRY(tutti_run) entry;
} tutti_run_t;

/* These return UCC_OK, UCC_INPROGRESS or an error. request->run is set until the run has ended
 * well or has been aborted. */
ucc_status_t tutti_run_post(tutti_request_t *request, tutti_choice_t choice);
ucc_status_t tutti_run_test(tutti_request_t *request, bool *moved);

/* Answers UCC_INPROGRESS while a message may still touch the caller's buffers, unless `force`. */
ucc_status_t tutti_run_abort(tutti_request_t *request, bool force);

/* Asks the receivers of an aborted run's messages to drop them. */
void tutti_run_recall(const tutti_request_t *request);

/* Drops what has arrived for the team's failed calls, or for any call once it is destroyed. */
void tutti_runs_sweep(ucc_team_h team);

static inline uint64_t tutti_team_next_seq(ucc_team_h team)
{
    if (TUTTI_UNLIKELY(++team->seq % TUTTI_SWEEP_PERIOD == 0))
        tutti_runs_sweep(team);
    return team->seq;
}

/* Takes back the aborted runs whose messages have ended. */
void tutti_runs_reap(ucc_context_h context);
void tutti_runs_free(ucc_context_h context);

#endif
