/* The slow path of every wait. It finds out why a call stands still, and ends it if it cannot end
 * by itself. All of it runs under the context's lock. */
#ifndef TUTTI_CORE_WATCHDOG_H
#define TUTTI_CORE_WATCHDOG_H

#include "core/coll/request.h"
#include "core/fault/control.h"
#include "core/fault/detector.h"

/* Runs every few milliseconds. */
void tutti_watchdog_tick(ucc_context_h context, double now);

/* A member has answered a question about the call that has `key`. */
void tutti_watchdog_answer(ucc_team_h team, uint32_t rank, const tutti_key_t *key,
                           const tutti_report_t *report);

/* Whether it is time for another round of questions, which grow rarer. */
bool tutti_watchdog_time_to_ask(ucc_team_h team, double since, double *ask_at, double now);

#endif
