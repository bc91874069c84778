/* Stands pinned memory in for the buffers of an enqueued call that its kernel cannot reach.
 *
 * The stream makes the copies, so the caller waits for nothing. Host memory is copied by a host
 * function, as the driver's own copy of pageable memory would wait for the stream. Freeing pinned
 * memory would too, so it is used again and freed with the team. A graph keeps its own. */
#include "components/mc/cuda/launcher.h"

#include <stdlib.h>
#include <string.h>

#define STAGING_LEAST_BYTES 4096

typedef struct cuda_staging {
    void       *pinned, *buffer;
    size_t      room, bytes;
    bool        on_host, is_output, in_graph;
    bool        open;  /* It is of the call that is being enqueued. */
    atomic_bool spare; /* Set by the stream. */
    SLIST_ENTRY(cuda_staging) entry;
} cuda_staging_t;

static void staging_fill(void *state)
{
    const cuda_staging_t *staging = state;
    memcpy(staging->pinned, staging->buffer, staging->bytes);
}

static void staging_end(void *state)
{
    cuda_staging_t *staging = state;
    if (staging->on_host && staging->is_output)
        memcpy(staging->buffer, staging->pinned, staging->bytes);
    staging->spare = !staging->in_graph;
}

static cuda_staging_t *staging_create(tutti_launcher_t *launcher, size_t room)
{
    cuda_staging_t *staging = calloc(1, sizeof(*staging));
    if (!staging) {
        tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a staging buffer's record");
        return NULL;
    }
    staging->room = room;
    if (CUDA_CALL(cuMemHostAlloc, &staging->pinned, room, CU_MEMHOSTALLOC_DEVICEMAP) != UCC_OK) {
        free(staging);
        return NULL;
    }
    SLIST_INSERT_HEAD(&launcher->stagings, staging, entry);
    return staging;
}

/* Pinned memory that goes with the launcher. It is listed as a staging buffer that is never
 * spare. */
ucc_status_t cuda_pinned_create(tutti_launcher_t *launcher, size_t bytes, CUdeviceptr *address)
{
    const cuda_staging_t *staging = staging_create(launcher, bytes);
    *address                      = staging ? (uintptr_t)staging->pinned : 0;
    return staging ? UCC_OK : UCC_ERR_NO_MEMORY;
}

static cuda_staging_t *staging_take(tutti_launcher_t *launcher, size_t bytes)
{
    cuda_staging_t *staging;
    size_t          room = STAGING_LEAST_BYTES;
    SLIST_FOREACH (staging, &launcher->stagings, entry)
        if (staging->spare && staging->room >= bytes)
            return staging;
    while (room < bytes)
        room *= 2;
    return staging_create(launcher, room);
}

/* An output is filled too, since the call may leave some of it as it is. */
ucc_status_t cuda_launcher_stage(tutti_launcher_t *launcher, void *stream, uint64_t *address,
                                 size_t bytes, bool on_host, bool is_output)
{
    const CUstreamCaptureMode mode    = cuda_context_enter(launcher->context);
    cuda_staging_t           *staging = staging_take(launcher, bytes);
    ucc_status_t              status  = UCC_ERR_NO_MEMORY;
    if (staging && (status = cuda_stream_captures(stream, &staging->in_graph)) == UCC_OK) {
        staging->spare     = false;
        staging->open      = true;
        staging->buffer    = cuda_pointer(*address);
        staging->bytes     = bytes;
        staging->on_host   = on_host;
        staging->is_output = is_output;
        *address           = (uintptr_t)staging->pinned;
        status             = on_host ? CUDA_CALL(cuLaunchHostFunc, stream, staging_fill, staging)
                                     : CUDA_CALL(cuMemcpyAsync, *address, (CUdeviceptr)staging->buffer, bytes,
                                                 stream);
    }
    cuda_context_leave(mode);
    return status;
}

ucc_status_t cuda_launcher_unstage(tutti_launcher_t *launcher, void *stream)
{
    const CUstreamCaptureMode mode   = cuda_context_enter(launcher->context);
    ucc_status_t              status = UCC_OK;
    cuda_staging_t           *staging;
    SLIST_FOREACH (staging, &launcher->stagings, entry) {
        if (staging->open && status == UCC_OK && staging->is_output && !staging->on_host)
            status = CUDA_CALL(cuMemcpyAsync, (CUdeviceptr)staging->buffer,
                               (CUdeviceptr)staging->pinned, staging->bytes, stream);
        if (staging->open && status == UCC_OK)
            status = CUDA_CALL(cuLaunchHostFunc, stream, staging_end, staging);
        staging->open = false;
    }
    cuda_context_leave(mode);
    return status;
}

/* Freeing the pinned memory waits for the host functions that use the record. */
static void staging_release(CUdeviceptr address, bool alive)
{
    cuda_staging_t *staging = cuda_pointer(address);
    if (alive)
        cuda_driver.cuMemFreeHost(staging->pinned);
    free(staging);
}

void cuda_stagings_free(tutti_launcher_t *launcher)
{
    for (cuda_staging_t *staging = SLIST_FIRST(&launcher->stagings), *next; staging;
         staging                 = next) {
        next = SLIST_NEXT(staging, entry);
        cuda_context_release(launcher->context, staging_release, (uintptr_t)staging);
    }
}
