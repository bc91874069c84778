/* A communicator's GPU, and its streams. */
#ifndef TUTTI_NCCL_DEVICE_H
#define TUTTI_NCCL_DEVICE_H

#include <ucc/api/tutti_ext.h>

#define DEVICE_CURRENT (-1)

typedef struct device {
    void *context; /* CUDA's, or NULL on a machine without a GPU. */
    int   ordinal;
} device_t;

/* The GPU of that ordinal. DEVICE_CURRENT is the thread's, which is the first until it picks one.
 */
ucc_status_t device_find(int ordinal, device_t *device);

/* As tutti_stream_mark and tutti_stream_wait. They take a GPU. */
ucc_status_t device_mark(const device_t *device, void *stream, tutti_mark_t *mark);
ucc_status_t device_follow(const device_t *device, void *stream, const tutti_mark_t *mark);
/* Copies to the host, once the stream has done all that it has now. */
ucc_status_t device_read(const device_t *device, void *stream, void *dst, const void *src,
                         size_t bytes);

#endif
