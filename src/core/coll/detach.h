/* Requests whose caller has gone on, so that the team must answer for their failure. */
#ifndef TUTTI_CORE_DETACH_H
#define TUTTI_CORE_DETACH_H

#include "utils/log.h"
#include "utils/macros.h"

typedef struct tutti_detached {
    bool     team_made; /* So a team that has failed since is not taken for a failed creation. */
    unsigned open;
    ucc_status_t
         status; /* Of the first that has failed. It changes after `error`, and before `open`. */
    char error[TUTTI_REASON_BYTES];
} tutti_detached_t;

static inline void tutti_detached_note_made(tutti_detached_t *detached)
{
    TUTTI_RELEASE(detached->team_made, true);
}

struct tutti_request;

/* A detached request is ending. The context's lock is held. */
void tutti_detached_end(struct tutti_request *request, ucc_status_t status);

#endif
