/* TL SHM's messages. */
#ifndef TUTTI_TL_SHM_INBOX_H
#define TUTTI_TL_SHM_INBOX_H

#include "components/tl/shm/shm.h"

#define SHM_CELLS      24
#define SHM_CELL_BYTES 4096
#define SHM_INBOX_BYTES \
    ((size_t)(SHM_CELLS + 1) * SHM_CELL_BYTES) /* It starts a context's shared bytes. */

typedef struct shm_inbox shm_inbox_t;

shm_inbox_t *shm_inbox_create(const tutti_tl_params_t *params, shm_context_t *context);
void         shm_inbox_destroy(shm_inbox_t *inbox);

/* Gives the arena back the windows that peers have read. */
void shm_inbox_reclaim(const shm_inbox_t *inbox);

/* Whether a cell waits for room in a peer's ring. Nobody tells us when there is some. */
bool shm_inbox_is_blocked(const shm_inbox_t *inbox);

/* These are the TL's entries of the same names. */
bool shm_inbox_progress(shm_inbox_t *inbox);
void shm_inbox_send(shm_inbox_t *inbox, tutti_message_t *message);
void shm_inbox_fetch(shm_inbox_t *inbox, tutti_message_t *message, uintptr_t offer);
void shm_inbox_cancel(tutti_message_t *message);
void shm_inbox_drop(shm_inbox_t *inbox, tutti_peer_t *peer, uintptr_t offer);
void shm_inbox_release(shm_inbox_t *inbox, tutti_peer_t *peer);

#endif
