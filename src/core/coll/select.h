/* The table, built with each team, that says who serves a call. */
#ifndef TUTTI_CORE_SELECT_H
#define TUTTI_CORE_SELECT_H

#include "algorithms/cost.h"
#include "core/config/tune.h"
#include "core/wireup/transport.h"
#include "utils/names.h"

#define TUTTI_MAX_DIRECT 4

/* The way of one collective's calls, up to a size. */
typedef struct tutti_route {
    size_t                max_bytes;
    unsigned              n_direct;
    struct tutti_team_tl *direct[TUTTI_MAX_DIRECT]; /* These are offered the call in turn. */
    tutti_transport_t    *local, *remote; /* Then a plan runs over these, unless they are NULL. */
    tutti_choice_t        choice;
} tutti_route_t;

/* An upper bound on a team's routes. */
size_t tutti_select_room(const struct ucc_context *context);

/* Fills team->routes from what the members have agreed, so it is the same on all of them. */
void tutti_select_build(ucc_team_h team);

/* The TL, if any, that would run a plan for such a call on a team of contexts like this one. It
 * leaves in `*choice` what that TL's TUNE names. */
const tutti_transport_t *tutti_select_carrier(const struct ucc_context *context,
                                              const tutti_problem_t    *problem,
                                              tutti_choice_t           *choice);

#endif
