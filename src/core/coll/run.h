/* A run: one request's plan, and the wire that carries its messages. */
#ifndef TUTTI_CORE_RUN_H
#define TUTTI_CORE_RUN_H

#include "algorithms/executor.h"
#include "core/coll/request.h"

typedef struct tutti_run {
    tutti_wire_t      wire;
    tutti_executor_t *executor;
    tutti_request_t  *request; /* NULL once it has ended, though messages may still be under way. */
    tutti_header_t    header;
    bool              may_jam;
    SLIST_ENTRY(tutti_run) entry;
} tutti_run_t;

/* These return UCC_OK, UCC_INPROGRESS or an error. request->run is set until the run has ended
 * well or has been aborted. */
ucc_status_t tutti_run_post(tutti_request_t *request, tutti_choice_t choice);
ucc_status_t tutti_run_test(tutti_request_t *request, bool *moved);

/* Answers UCC_INPROGRESS while a message may still touch the caller's buffers, unless `force`. */
ucc_status_t tutti_run_abort(tutti_request_t *request, bool force);

/* A member whose transport still has a message into the caller's buffers, or TUTTI_NO_RANK. */
uint32_t tutti_run_holder(const tutti_request_t *request);

/* Asks the receivers of an aborted run's messages to drop them. */
void tutti_run_recall(const tutti_request_t *request);

/* Takes back the aborted runs whose messages have ended. */
void tutti_runs_reap(ucc_context_h context);
void tutti_runs_free(ucc_context_h context);

#endif
