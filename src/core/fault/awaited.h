/* Traces a wait back to the rank that causes it, where no shared memory shows who is late.
 *
 * Each rank asks those that it waits for. One that is waiting too answers with its own straggler,
 * and the one that has been missing longest is passed on. */
#ifndef TUTTI_CORE_AWAITED_H
#define TUTTI_CORE_AWAITED_H

#include "core/objects/awaited.h"

#define TUTTI_RANKS_TEXT (TUTTI_MAX_AWAITED * 12 + 8)

struct tutti_proc;
struct tutti_report;
struct tutti_request;

/* As tutti_awaited_ranks in hooks.h, but only the ranks with which a message is under way. */
unsigned tutti_awaited_entangled(const struct tutti_request *request,
                                 uint32_t                    ranks[TUTTI_MAX_AWAITED]);

/* Visits every peer that a request which stands still waits for, or that holds its messages after
 * it has failed, with the start of the wait. A peer may be visited twice. */
typedef void (*tutti_awaited_fn)(struct tutti_proc *proc, double since);
void tutti_awaited_visit(const struct tutti_request *request, tutti_awaited_fn visit);

/* Writes, say, "rank 2 (host a, pid 7)": the straggler if one is known, or else the awaited. */
const char *tutti_awaited_text(const struct tutti_request *request, char text[TUTTI_RANKS_TEXT]);

/* These ranks are now asked about a request that stands still, in place of earlier ones. */
void tutti_awaited_ask(struct tutti_request *request, const uint32_t *ranks, unsigned count,
                       double now);
void tutti_awaited_hear(struct tutti_request *request, uint32_t rank,
                        const struct tutti_report *report);
tutti_straggler_t tutti_awaited_worst(const struct tutti_request *request);

#endif
