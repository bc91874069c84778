/* A thread's open group. A call outside any group is a group of one. */
#ifndef TUTTI_NCCL_GROUP_H
#define TUTTI_NCCL_GROUP_H

#include "nccl/setup.h"

typedef enum { OP_COLLECTIVE, OP_SEND, OP_RECV } op_kind_t;

typedef struct op {
    op_kind_t       kind;
    const char     *name;
    void           *stream;
    ucc_coll_args_t args; /* A message has only `src`, and its peer as `root`. */
    size_t          src_bytes;
    uint32_t        tag;
    scalar_t        scalar; /* The source is multiplied by it first. */
} op_t;

/* Adds to the group, which must be open. With neither an op nor a set-up, the group waits
 * until all on the communicator has ended. Both are copied. */
ncclResult_t group_add(comm_t *comm, const op_t *op, const setup_args_t *setup);
/* Ends the group that the caller has opened by ncclGroupStart. An error as `result` spoils it. */
ncclResult_t group_end(ncclResult_t result);
/* Refuses something of NCCL's by name, which spoils an open group. */
ncclResult_t group_refuse(const char *what);

#endif
