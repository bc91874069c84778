/* A rank's end of the bootstrap: an out-of-band allgather through the id's root. */
#ifndef TUTTI_NCCL_CLIENT_H
#define TUTTI_NCCL_CLIENT_H

#include "nccl/bootstrap/id.h"

#include <stdatomic.h>

typedef struct client {
    unique_id_t        id;
    uint32_t           rank, size;
    const atomic_bool *cancelled; /* Another thread may set it. */

    connection_t connection;
    unsigned     attempts;                 /* Each goes to the next of the id's addresses. */
    double       give_up_at;               /* On this attempt, if the root has not answered. */
    const char  *failures[ROOT_LISTENERS]; /* Why an address does not lead to the root. */
    bool         verified, served; /* The root has shown the secret; some allgather has ended. */
    payload_t   *mine;
    void        *all;
    ucc_status_t status;
    char         error[ERROR_TEXT_BYTES];
} client_t;

/* For a client whose first four fields are set. The caller of the allgather keeps its deadline. */
ucc_oob_coll_t client_open(client_t *client);
void           client_close(client_t *client);

/* Tells the root that this rank will not come, so that it ends and nobody waits. */
void client_decline(const unique_id_t *id, uint32_t rank, uint32_t size);

#endif
