/* Set-up traffic over a team's service transport. */
#ifndef TUTTI_CORE_SERVICE_H
#define TUTTI_CORE_SERVICE_H

#include "core/context.h"

/* An allgather in ceil(log2 N) rounds (Bruck's). It needs nothing that the members have agreed but
 * `key` and `step`, so it works while a team is being made. */
typedef struct tutti_exchange {
    uint64_t        distance; /* Of the round under way; 0 when idle. */
    bool            detour;
    bool            exposed; /* A jam may have swallowed one of them. */
    tutti_message_t send, recv;
} tutti_exchange_t;

/* Repeat it while it answers UCC_INPROGRESS. `all` holds `bytes` for each member of `team`. */
ucc_status_t tutti_exchange_run(tutti_exchange_t *exchange, ucc_team_h team, uint64_t key,
                                uint16_t step, const void *mine, void *all, size_t bytes);

/* Returns whether its messages have ended. */
bool tutti_exchange_cancel(tutti_exchange_t *exchange, ucc_context_h context);

#endif
