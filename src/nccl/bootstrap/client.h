/* A rank's end of the bootstrap: it leaves a payload with the id's root, and gets another rank's.
 */
#ifndef TUTTI_NCCL_CLIENT_H
#define TUTTI_NCCL_CLIENT_H

#include "nccl/bootstrap/id.h"

#include <stdatomic.h>

typedef struct client {
    unique_id_t        id;
    uint32_t           rank, size, wanted;
    const atomic_bool *cancelled; /* Another thread may set it. */

    connection_t connection;
    unsigned     attempts;                 /* Each goes to the next of the id's addresses. */
    double       give_up_at;               /* On this attempt, if the root has not answered. */
    const char  *failures[ROOT_LISTENERS]; /* Why an address does not lead to the root. */
    double       back_at;                  /* The root has asked for a pause until then. */
    bool         verified;                 /* The root has shown the secret. */
    uint32_t     token;
    payload_t   *mine;
    ucc_status_t status;
    char         error[ERROR_TEXT_BYTES];
} client_t;

/* For a client whose first five fields are set. */
void client_open(client_t *client);
void client_close(client_t *client);

/* A tutti_ring_t's `exchange`. It blocks for 10 ms at most, and its caller keeps the deadline. What
 * it gives stays until client_close. */
ucc_status_t client_exchange(void *client, const void *ours, size_t bytes, const void **wanted,
                             size_t *wanted_bytes);

/* Tells the root that this rank will not come, so that it ends and nobody waits. */
void client_decline(const unique_id_t *id, uint32_t rank, uint32_t size);

#endif
