/* A large send between the GPU buffers of two processes on one machine, without the host. */
#ifndef TUTTI_CORE_GPU_TRANSFER_H
#define TUTTI_CORE_GPU_TRANSFER_H

#include "core/coll/request.h"

/* In the `check` of the empty message that takes such a send's place in the matching. */
#define TUTTI_SEND_ON_GPU 2

typedef struct tutti_gpu_packet {
    uint64_t      kind;
    size_t        bytes;      /* Of the receive's room, of a chunk, or at the end of the send. */
    size_t        offset;     /* Of a chunk, in the sender's staging memory. */
    uint64_t      staging_id; /* Of that memory, */
    tutti_piece_t staging;    /* and its handle. */
} tutti_gpu_packet_t;

typedef struct tutti_gpu_transfer {
    bool               begun;
    size_t             done;  /* Bytes. */
    uint64_t           units; /* Bits: the staging memory that a send holds. */
    tutti_message_t    in, out;
    tutti_gpu_packet_t heard, said;
} tutti_gpu_transfer_t;

/* For a send that is being posted. */
bool tutti_gpu_transfer_suits(const tutti_request_t *request, const tutti_proc_t *to);

/* Once the empty message has ended. TUTTI_PASS means that both sides must go through the host.
 * After UCC_OK, a receive's message has the send's length. */
ucc_status_t tutti_gpu_transfer_test(tutti_request_t *request);
/* Whether a receive has heard the end, so that its test does no more than take note. */
bool tutti_gpu_transfer_has_ended(const tutti_request_t *request);
void tutti_gpu_transfer_abort(tutti_request_t *request);

/* Unmaps a peer's staging memory. */
void tutti_gpu_staging_forget(const tutti_proc_t *proc);
void tutti_gpu_staging_free(ucc_context_h context);

#endif
