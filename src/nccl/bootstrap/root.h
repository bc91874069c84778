/* The bootstrap root: a thread of the process that made a unique id. Each rank connects to it as a
 * client and leaves a payload. Once all have come, it gets that of one other rank. The root ends
 * when all have theirs, or know of the first fault. */
#ifndef TUTTI_NCCL_ROOT_H
#define TUTTI_NCCL_ROOT_H

#include "nccl/bootstrap/connection.h"
#include "nccl/error.h"

#define ROOT_LISTENERS 4

/* Takes over the listening sockets, unless it fails. */
ucc_status_t root_start(const int *listeners, unsigned count,
                        const uint8_t secret[CONNECTION_SECRET_BYTES]);

#endif
