/* The set-up of a communicator that comes from a shrink or a grow. */
#ifndef TUTTI_NCCL_RECOVERY_H
#define TUTTI_NCCL_RECOVERY_H

#include "nccl/comm.h"

/* The caller's thread starts these, so that they have their order. After that they need nothing of
 * the parent. */
ucc_status_t recovery_start_shrink(comm_t *parent, const int *excluded, int n_excluded, int flags,
                                   comm_t *child);
ucc_status_t recovery_start_grow(comm_t *parent, comm_t *child);

/* In the set-up's thread, also for a rank that joins. Gives the communicator its team. */
ucc_status_t recovery_finish(comm_t *comm);

#endif
