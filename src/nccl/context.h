/* The library and the context that a unique id's communicator shares with those made from it. */
#ifndef TUTTI_NCCL_CONTEXT_H
#define TUTTI_NCCL_CONTEXT_H

#include "nccl/bootstrap/client.h"

typedef struct context {
    atomic_uint   users;
    unique_id_t   id;
    ucc_lib_h     lib;
    ucc_context_h handle; /* NULL until it is started. */
} context_t;

/* Opens the library. The caller is the first user. */
ucc_status_t context_open(const unique_id_t *id, context_t **opened);
/* Makes the context. */
ucc_status_t context_start(context_t *context);
void         context_drop(context_t *context);

#endif
