/* What we keep in each of the caller's CUDA contexts. It lasts as long as that context. */
#ifndef TUTTI_MC_CUDA_CONTEXT_H
#define TUTTI_MC_CUDA_CONTEXT_H

#include "components/mc/cuda/kernels.h"
#include "components/mc/cuda/query.h"

#include <pthread.h>
#include <sys/queue.h>

/* Frees a resource. If `alive` is false, its context has ended and the driver has freed its
 * part. */
typedef void (*cuda_release_fn)(CUdeviceptr address, bool alive);

typedef struct cuda_context {
    CUcontext handle;
    int       device;
    /* An allocation of ours. While it has this id the context lives, which its handle cannot tell:
     * a primary context keeps its handle over a reset. */
    CUdeviceptr anchor;
    uint64_t    anchor_id;
    SLIST_ENTRY(cuda_context) entry;

    CUstream        copy_stream;
    pthread_mutex_t copy_lock; /* Guards work on that stream, and this: */
    char           *bounce;

    pthread_mutex_t words_lock; /* Of marks. The one that was used last comes last. */
    TAILQ_HEAD(, tutti_hold) words;
    _Atomic double sound_until; /* Until then, nobody asks again whether a kernel has failed. */

    pthread_mutex_t lock; /* Guards the rest. */
    CUmodule        module;
    bool            loaded;
    CUfunction      kernels[CUDA_KERNELS];
    CUmodule        enqueued_module;
    CUfunction      enqueued_kernels[TUTTI_KERNELS];
    unsigned        held_streams;
    SLIST_HEAD(, cuda_postponed) postponed;
} cuda_context_t;

/* The context for memory of `owner`. For memory that has none, it is the calling thread's if that
 * is on `device`, else one seen before, else the device's primary one. `device` may be -1: any. */
ucc_status_t cuda_context_find(CUcontext owner, int device, cuda_context_t **context);

/* The context of a caller's stream. */
ucc_status_t cuda_context_of_stream(CUstream stream, cuda_context_t **context);

bool cuda_context_alive(const cuda_context_t *context);

/* Driver calls go between these two, which leave the thread as it was, and keep our calls from
 * spoiling a graph capture that is under way. */
CUstreamCaptureMode cuda_context_enter(const cuda_context_t *context);
void                cuda_context_leave(CUstreamCaptureMode mode);

/* Asks after one of our streams. An error, logged as that of `work`, means that some kernel of the
 * context has failed. */
ucc_status_t cuda_context_query(const cuda_context_t *context, CUstream stream, const char *work);

/* Inside a context: makes a stream that waits for none of the caller's. */
ucc_status_t cuda_context_stream(CUstream *stream);

/* Inside the context: loads every kernel, since loading one waits for all streams, held ones too.
 */
ucc_status_t cuda_context_load(cuda_context_t *context);

/* For a release that waits for all streams: it is put off while we hold any. */
void cuda_context_release(cuda_context_t *context, cuda_release_fn release, CUdeviceptr address);
void cuda_context_release_postponed(cuda_context_t *context);

#endif
