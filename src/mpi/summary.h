/* Counts who has run which calls, for `tutti --summary` and for the line that nothing was served.
 */
#ifndef TUTTI_MPI_SUMMARY_H
#define TUTTI_MPI_SUMMARY_H

#include "mpi/call.h"

#include <stdatomic.h>

typedef struct summary {
    bool wanted; /* Without it, a count only says whether there was such a call. */
    struct {
        _Atomic uint64_t calls, nanoseconds;
    } rows[N_VERDICTS][N_KINDS];
} summary_t;

extern summary_t summary;

static inline double summary_clock(void)
{
    return TUTTI_UNLIKELY(summary.wanted) ? tutti_now() : 0;
}

/* `start` is what summary_clock gave before the call. */
static inline void summary_count(kind_t kind, verdict_t verdict, double start)
{
    if (TUTTI_LIKELY(!summary.wanted)) {
        atomic_store_explicit(&summary.rows[verdict][kind].calls, 1, memory_order_relaxed);
        return;
    }
    summary.rows[verdict][kind].calls++;
    summary.rows[verdict][kind].nanoseconds += (uint64_t)(1e9 * (tutti_now() - start));
}

void summary_open(void);

/* All ranks call it, and the first prints. */
void summary_report(void);

#endif
