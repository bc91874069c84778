/* A communicator's GPU, and its streams. */
#ifndef TUTTI_NCCL_DEVICE_H
#define TUTTI_NCCL_DEVICE_H

#include <ucc/api/tutti_ext.h>

#include <stdbool.h>

#define DEVICE_CURRENT (-1)

typedef struct device {
    void *context; /* CUDA's, or NULL on a machine without a GPU. */
    int   ordinal;
} device_t;

/* A stream of our own, made at its first use, on which calls run beside the program's streams. */
typedef struct side_stream {
    void *stream, *event;
} side_stream_t;

/* The GPU of that ordinal. DEVICE_CURRENT is the thread's, which is the first until it picks one.
 */
ucc_status_t device_find(int ordinal, device_t *device);

/* As tutti_stream_mark and tutti_stream_wait. They need a GPU. */
ucc_status_t device_mark(const device_t *device, void *stream, tutti_mark_t *mark);
ucc_status_t device_follow(const device_t *device, void *stream, const tutti_mark_t *mark);
/* As tutti_team_open_streams. */
ucc_status_t device_open(const device_t *device, ucc_team_h team);
/* As tutti_request_prepare and tutti_requests_enqueue. They need a GPU. */
ucc_status_t device_prepare(const device_t *device, ucc_coll_req_h request, void *stream,
                            tutti_advice_t *advice);
ucc_status_t device_enqueue(const device_t *device, const ucc_coll_req_h *requests, size_t count,
                            void *stream);
/* Has the side stream wait for what a stream holds now, or with `back` the other way round. */
ucc_status_t device_join(const device_t *device, side_stream_t *side, void *stream, bool back);
void         device_free_side(side_stream_t *side);
/* Copies to the host, once the stream has done all that it has now. */
ucc_status_t device_read(const device_t *device, void *stream, void *dst, const void *src,
                         size_t bytes);

#endif
