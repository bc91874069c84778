/* Runs one call as a plan, over messages. */
#ifndef TUTTI_ALGORITHMS_EXECUTOR_H
#define TUTTI_ALGORITHMS_EXECUTOR_H

#include "algorithms/planner.h"

/* Runs one call at a time, for a team of any size. It keeps a little scratch memory
 * between calls, so a repeated small call allocates nothing. */
typedef struct tutti_executor tutti_executor_t;

tutti_executor_t *tutti_executor_create(tutti_planner_t *planner);
void              tutti_executor_destroy(tutti_executor_t *executor);

/* Without an algorithm in `choice`, the cost model picks. `call` and `wire` stay valid until the
 * call ends. Both return UCC_OK, UCC_INPROGRESS or an error, after which abort must follow. */
ucc_status_t tutti_executor_post(tutti_executor_t *executor, const tutti_call_t *call,
                                 const tutti_wire_t *wire, tutti_choice_t choice);
ucc_status_t tutti_executor_test(tutti_executor_t *executor, bool *moved);

/* Cancels the call's messages, once, and answers UCC_INPROGRESS while any is still under way. From
 * the first abort on, the executor reads neither `call` nor `wire`. */
ucc_status_t tutti_executor_abort(tutti_executor_t *executor);

/* Lists up to `room` ranks that have a message under way, and returns how many it listed. */
unsigned tutti_executor_awaited(const tutti_executor_t *executor, uint32_t *ranks, unsigned room);
/* The same, of the messages that point into the caller's buffers. */
unsigned tutti_executor_exposed(const tutti_executor_t *executor, uint32_t *ranks, unsigned room);

/* What the last post chose. */
tutti_choice_t tutti_executor_choice(const tutti_executor_t *executor);

#endif
