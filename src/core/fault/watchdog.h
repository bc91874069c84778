/* The slow path of every wait. It finds out why a call stands still, and ends it if it cannot end
 * by itself. All of it runs under the context's lock. */
#ifndef TUTTI_CORE_WATCHDOG_H
#define TUTTI_CORE_WATCHDOG_H

#include "core/coll/request.h"
#include "core/fault/control.h"
#include "core/fault/detector.h"

/* Progress calls it every few milliseconds. */
void tutti_watchdog_tick(ucc_context_h context);

/* A TL has failed the request with `status`. If a peer is the cause, says so. Returns the status
 * that the request ends with. */
ucc_status_t tutti_watchdog_explain(tutti_request_t *request, ucc_status_t status);

/* A message from `rank` belongs to a call with other arguments, or with another history. Returns
 * the error. */
ucc_status_t tutti_watchdog_mismatch(tutti_request_t *request, uint32_t rank, uint32_t history);

/* A member has answered a question about the call that has `key`. */
void tutti_watchdog_answer(ucc_team_h team, uint32_t rank, const tutti_key_t *key,
                           const tutti_report_t *report);

/* Fails a request with a line that has `what` and the ranks that it waits for. */
void tutti_watchdog_time_out(tutti_request_t *request, const char *what);

/* Whether it is time for another round of questions, which grow rarer. */
bool tutti_watchdog_time_to_ask(ucc_team_h team, double since, double *ask_at, double now);

#endif
