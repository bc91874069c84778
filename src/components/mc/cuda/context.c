/* Finds the caller's CUDA context, from any thread. */
#include "components/mc/cuda/context.h"

#include <stdlib.h>

#define CONTEXT_HIGHEST_PRIORITY (-100) /* The driver clamps it. */

typedef struct cuda_postponed {
    cuda_release_fn release;
    CUdeviceptr     address;
    SLIST_ENTRY(cuda_postponed) entry;
} cuda_postponed_t;

/* Entries are never removed, since queues and gates may outlive their CUDA context. */
static SLIST_HEAD(, cuda_context) context_list;
static pthread_mutex_t context_list_lock = PTHREAD_MUTEX_INITIALIZER;

bool cuda_context_alive(const cuda_context_t *context)
{
    CUpointer_attribute asked  = CU_POINTER_ATTRIBUTE_BUFFER_ID;
    uint64_t            id     = 0;
    void               *answer = &id;
    return cuda_driver.cuPointerGetAttributes(1, &asked, &answer, context->anchor) ==
               CUDA_SUCCESS &&
           id == context->anchor_id;
}

CUstreamCaptureMode cuda_context_enter(const cuda_context_t *context)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda_driver.cuCtxPushCurrent(context->handle);
    cuda_driver.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void cuda_context_leave(CUstreamCaptureMode mode)
{
    CUcontext ours;
    cuda_driver.cuThreadExchangeStreamCaptureMode(&mode);
    cuda_driver.cuCtxPopCurrent(&ours);
}

static cuda_context_t *context_known(CUcontext handle, int device)
{
    cuda_context_t *context;
    for (context = SLIST_FIRST(&context_list); context; context = SLIST_NEXT(context, entry))
        if ((handle ? context->handle == handle : device < 0 || context->device == device) &&
            cuda_context_alive(context))
            break;
    return context;
}

static ucc_status_t context_add(CUcontext handle, cuda_context_t **added)
{
    cuda_context_t *context = calloc(1, sizeof(*context));
    if (!context)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a CUDA context's record");
    context->handle                  = handle;
    const CUstreamCaptureMode mode   = cuda_context_enter(context);
    ucc_status_t              status = cuda_context_stream(&context->copy_stream);
    if (status == UCC_OK && (status = CUDA_CALL(cuMemAlloc, &context->anchor, 1)) != UCC_OK)
        cuda_driver.cuStreamDestroy(context->copy_stream);
    cuda_context_leave(mode);
    if (status != UCC_OK) {
        free(context);
        return status;
    }
    const cuda_allocation_t anchor = cuda_allocation_at(context->anchor);
    context->anchor_id             = anchor.id;
    context->device                = anchor.device;
    pthread_mutex_init(&context->copy_lock, NULL);
    pthread_mutex_init(&context->words_lock, NULL);
    pthread_mutex_init(&context->lock, NULL);
    TAILQ_INIT(&context->words);
    SLIST_INSERT_HEAD(&context_list, context, entry);
    *added = context;
    return UCC_OK;
}

static CUcontext context_current(int device)
{
    CUcontext current = NULL;
    CUdevice  its     = -1;
    cuda_driver.cuCtxGetCurrent(&current);
    return current && cuda_driver.cuCtxGetDevice(&its) == CUDA_SUCCESS &&
                   (device < 0 || its == device)
               ? current
               : NULL;
}

static ucc_status_t context_find_locked(CUcontext handle, int device, cuda_context_t **context)
{
    if ((*context = context_known(handle, device)))
        return UCC_OK;
    if (!handle && device < 0)
        return tutti_fail(UCC_ERR_NO_RESOURCE, "no CUDA context is current: pick a device first");
    const ucc_status_t status =
        handle ? UCC_OK : CUDA_CALL(cuDevicePrimaryCtxRetain, &handle, device);
    return status == UCC_OK ? context_add(handle, context) : status;
}

ucc_status_t cuda_context_find(CUcontext owner, int device, cuda_context_t **context)
{
    CUcontext handle = owner ? owner : context_current(device);
    pthread_mutex_lock(&context_list_lock);
    const ucc_status_t status = context_find_locked(handle, device, context);
    pthread_mutex_unlock(&context_list_lock);
    return status;
}

ucc_status_t cuda_context_of_stream(CUstream stream, cuda_context_t **context)
{
    CUcontext          owner;
    const ucc_status_t status = CUDA_CALL(cuStreamGetCtx, stream, &owner);
    return status == UCC_OK ? cuda_context_find(owner, -1, context) : status;
}

ucc_status_t cuda_context_query(const cuda_context_t *context, CUstream stream, const char *work)
{
    const CUstreamCaptureMode mode   = cuda_context_enter(context);
    const CUresult            result = cuda_driver.cuStreamQuery(stream);
    cuda_context_leave(mode);
    return result == CUDA_ERROR_NOT_READY ? UCC_OK : cuda_status(work, result, false);
}

ucc_status_t cuda_context_stream(CUstream *stream)
{
    return CUDA_CALL(cuStreamCreateWithPriority, stream, CU_STREAM_NON_BLOCKING,
                     CONTEXT_HIGHEST_PRIORITY);
}

ucc_status_t cuda_context_load(cuda_context_t *context)
{
    ucc_status_t status = UCC_OK;
    pthread_mutex_lock(&context->lock);
    if (!context->module)
        status = CUDA_CALL(cuModuleLoadData, &context->module, cuda_kernels_image);
    for (unsigned k = 0; k < CUDA_KERNELS && status == UCC_OK && !context->loaded; k++)
        if (cuda_kernel_name(k))
            status = CUDA_CALL(cuModuleGetFunction, &context->kernels[k], context->module,
                               cuda_kernel_name(k));
    context->loaded = status == UCC_OK;
    pthread_mutex_unlock(&context->lock);
    return status;
}

void cuda_context_release(cuda_context_t *context, cuda_release_fn release, CUdeviceptr address)
{
    cuda_postponed_t *postponed = malloc(sizeof(*postponed));
    if (!postponed)
        return; /* Better to keep the resource than to risk waiting for ourselves. */
    *postponed = (cuda_postponed_t){.release = release, .address = address};
    pthread_mutex_lock(&context->lock);
    SLIST_INSERT_HEAD(&context->postponed, postponed, entry);
    pthread_mutex_unlock(&context->lock);
    cuda_context_release_postponed(context);
}

void cuda_context_release_postponed(cuda_context_t *context)
{
    /* The lock stays taken, so that no stream comes to be held meanwhile. */
    pthread_mutex_lock(&context->lock);
    while (!context->held_streams && !SLIST_EMPTY(&context->postponed)) {
        cuda_postponed_t *postponed = SLIST_FIRST(&context->postponed);
        SLIST_REMOVE_HEAD(&context->postponed, entry);
        if (cuda_context_alive(context)) {
            const CUstreamCaptureMode mode = cuda_context_enter(context);
            postponed->release(postponed->address, true);
            cuda_context_leave(mode);
        } else {
            postponed->release(postponed->address, false);
        }
        free(postponed);
    }
    pthread_mutex_unlock(&context->lock);
}
