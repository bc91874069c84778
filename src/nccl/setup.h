/* Makes a communicator's team. One thread may make several ranks, and a context's creation blocks,
 * so each set-up has a thread until it is done. */
#ifndef TUTTI_NCCL_SETUP_H
#define TUTTI_NCCL_SETUP_H

#include "nccl/comm.h"

typedef struct setup_args {
    const char *caller;
    comm_t     *comm;   /* NULL for a rank of a split that has no color. */
    comm_t     *parent; /* Only in a split, whose ranks first exchange the next two. */
    int32_t     color, key;
    uint64_t    number; /* Among the parent's splits. */
} setup_args_t;

/* The thread is inside both communicators until it is done. An error fails them. */
void setup_start(const setup_args_t *args);

#endif
