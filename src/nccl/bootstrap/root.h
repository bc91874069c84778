/* The bootstrap root: a thread of the process that made a unique id. Each rank connects to it as a
 * client, and it runs the allgathers that make their contexts. It ends when they have all left, or
 * with the first fault, which it tells to all that have come. */
#ifndef TUTTI_NCCL_ROOT_H
#define TUTTI_NCCL_ROOT_H

#include "nccl/bootstrap/connection.h"
#include "nccl/error.h"

#define ROOT_LISTENERS 4

/* Takes over the listening sockets, unless it fails. */
ucc_status_t root_start(const int *listeners, unsigned count,
                        const uint8_t secret[CONNECTION_SECRET_BYTES]);

#endif
