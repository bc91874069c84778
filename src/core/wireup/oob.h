/* Learns the members' addresses through the client's out-of-band allgather. */
#ifndef TUTTI_CORE_OOB_H
#define TUTTI_CORE_OOB_H

#include "core/wireup/proc.h"

typedef struct tutti_oob {
    ucc_oob_coll_t coll;
    void          *request;
    bool           running;
    char          *buffer; /* Our address, then everybody's, `stride` apart. */
    size_t         stride;
    double         deadline;
    uint64_t       nonce; /* Ours; endpoint 0's once the exchange has ended. */
} tutti_oob_t;

ucc_status_t tutti_oob_check(const ucc_oob_coll_t *coll);

/* Repeat it while it answers UCC_INPROGRESS, without the context's lock: the client's calls may
 * run its own progress, which calls ours. Zero `oob` but for `coll` and `nonce` first. */
ucc_status_t tutti_oob_exchange(tutti_oob_t *oob, const tutti_address_t *mine, double timeout);

/* The peer for an endpoint, once the exchange has ended. */
ucc_status_t tutti_oob_proc(const tutti_oob_t *oob, ucc_context_h context, uint32_t endpoint,
                            tutti_proc_t **proc);
void         tutti_oob_free(tutti_oob_t *oob);

#endif
