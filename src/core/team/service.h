/* Set-up traffic over a team's service transport. */
#ifndef TUTTI_CORE_SERVICE_H
#define TUTTI_CORE_SERVICE_H

#include "core/wireup/members.h"

/* Repeat it while it answers UCC_INPROGRESS. `all` holds `bytes` for each member of `team`. */
ucc_status_t tutti_exchange_run(tutti_exchange_t *exchange, ucc_team_h team, uint64_t key,
                                uint16_t step, const void *mine, void *all, size_t bytes);

/* Returns whether its messages have ended. */
bool tutti_exchange_cancel(tutti_exchange_t *exchange, ucc_context_h context);

#endif
