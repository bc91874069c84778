/* Finds the caller's GPU, and works with its streams and memory. */
#include "nccl/device.h"

#include "components/mc/cuda/vmm.h"
#include "nccl/error.h"

#include <ucc/api/tutti_mc.h>

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

static enum { DRIVER_ABSENT, DRIVER_TOO_OLD, DRIVER_LOADED } device_driver;

static void device_load_driver(void)
{
    device_driver = cuda_driver_load() == UCC_OK ? DRIVER_LOADED
                    : cuda_driver.cuInit         ? DRIVER_TOO_OLD
                                                 : DRIVER_ABSENT;
}

ucc_status_t device_find(int ordinal, device_t *device)
{
    static pthread_once_t once    = PTHREAD_ONCE_INIT;
    CUcontext             context = NULL;
    int                   count   = 0;

    *device = (device_t){0};
    pthread_once(&once, device_load_driver);
    if (device_driver == DRIVER_TOO_OLD)
        return tutti_fail(UCC_ERR_NO_RESOURCE, "the CUDA driver is too old; ucc_info says more");
    if (device_driver == DRIVER_ABSENT || cuda_driver.cuInit(0) != CUDA_SUCCESS ||
        cuda_driver.cuDeviceGetCount(&count) != CUDA_SUCCESS || !count)
        return UCC_OK;
    if (ordinal >= count)
        return tutti_fail(ERROR_ARGUMENT, "there is no GPU %d among %d", ordinal, count);
    if (ordinal == DEVICE_CURRENT && cuda_driver.cuCtxGetCurrent(&context) == CUDA_SUCCESS &&
        context) {
        device->context = context;
        return CUDA_CALL(cuCtxGetDevice, &device->ordinal);
    }
    device->ordinal           = ordinal == DEVICE_CURRENT ? 0 : ordinal;
    const ucc_status_t status = CUDA_CALL(cuDevicePrimaryCtxRetain, &context, device->ordinal);
    device->context           = context;
    return status;
}

/* Makes its context current, if it has one: the default stream is the current context's. */
static ucc_status_t device_enter(const device_t *device)
{
    return device->context ? CUDA_CALL(cuCtxPushCurrent, device->context) : UCC_OK;
}

/* Undoes device_enter, and returns `status`. */
static ucc_status_t device_leave(const device_t *device, ucc_status_t status)
{
    CUcontext ours;
    if (device->context)
        cuda_driver.cuCtxPopCurrent(&ours);
    return status;
}

ucc_status_t device_mark(const device_t *device, void *stream, tutti_mark_t *mark)
{
    const ucc_status_t status = device_enter(device);
    return status == UCC_OK ? device_leave(device, tutti_stream_mark(stream, mark)) : status;
}

ucc_status_t device_follow(const device_t *device, void *stream, const tutti_mark_t *mark)
{
    const ucc_status_t status = device_enter(device);
    return status == UCC_OK ? device_leave(device, tutti_stream_wait(stream, mark)) : status;
}

/* A rank without a GPU takes part too, so that its peers learn of that. */
ucc_status_t device_open(const device_t *device, ucc_team_h team)
{
    const ucc_status_t status = device_enter(device);
    return status == UCC_OK ? device_leave(device, tutti_team_open_streams(team, NULL, INFINITY))
                            : status;
}

ucc_status_t device_prepare(const device_t *device, ucc_coll_req_h request, void *stream,
                            tutti_advice_t *advice)
{
    const ucc_status_t status = device_enter(device);
    return status == UCC_OK ? device_leave(device, tutti_request_prepare(request, stream, advice))
                            : status;
}

ucc_status_t device_enqueue(const device_t *device, const ucc_coll_req_h *requests, size_t count,
                            void *stream)
{
    const ucc_status_t status = device_enter(device);
    return status == UCC_OK ? device_leave(device, tutti_requests_enqueue(requests, count, stream))
                            : status;
}

ucc_status_t device_join(const device_t *device, side_stream_t *side, void *stream, bool back)
{
    ucc_status_t status = device_enter(device);
    if (status != UCC_OK)
        return status;
    if (!side->stream)
        status = CUDA_CALL(cuStreamCreateWithPriority, (CUstream *)&side->stream,
                           CU_STREAM_NON_BLOCKING, 0);
    if (status == UCC_OK && !side->event)
        status = CUDA_CALL(cuEventCreate, (CUevent *)&side->event, CU_EVENT_DISABLE_TIMING);
    if (status == UCC_OK)
        status = CUDA_CALL(cuEventRecord, side->event, back ? side->stream : stream);
    if (status == UCC_OK)
        status = CUDA_CALL(cuStreamWaitEvent, back ? stream : side->stream, side->event, 0);
    return device_leave(device, status);
}

void device_free_side(side_stream_t *side)
{
    if (side->event)
        cuda_driver.cuEventDestroy(side->event);
    if (side->stream)
        cuda_driver.cuStreamDestroy(side->stream);
    *side = (side_stream_t){0};
}

ucc_status_t device_read(const device_t *device, void *stream, void *dst, const void *src,
                         size_t bytes)
{
    ucc_status_t status = device_enter(device);
    if (device->context && status == UCC_OK)
        status = device_leave(device, CUDA_CALL(cuStreamSynchronize, stream));
    return status == UCC_OK
               ? tutti_mem_copy(dst, UCC_MEMORY_TYPE_HOST, src,
                                device->context ? UCC_MEMORY_TYPE_CUDA : UCC_MEMORY_TYPE_HOST,
                                bytes)
               : status;
}

/* As in NCCL, ncclMemAlloc gives VMM memory where the GPU can export it. Programs rely on that. */
static bool device_has_vmm(const device_t *device)
{
    return cuda_device_has(device->ordinal,
                           CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
}

static ucc_status_t device_alloc(void **address, size_t bytes)
{
    device_t     device;
    CUdeviceptr  start  = 0;
    ucc_status_t status = device_find(DEVICE_CURRENT, &device);
    *address            = NULL;
    if (status != UCC_OK || !bytes)
        return status;
    if (!device.context)
        return (*address = malloc(bytes)) ? UCC_OK : error_no_memory("ncclMemAlloc");
    if ((status = device_enter(&device)) != UCC_OK)
        return status;
    status   = device_has_vmm(&device) ? cuda_vmm_alloc(device.ordinal, bytes, &start)
                                       : CUDA_CALL(cuMemAlloc, &start, bytes);
    *address = status == UCC_OK ? cuda_pointer(start) : NULL;
    return device_leave(&device, status);
}

NCCL_DEFINE(ncclMemAlloc, void **address, size_t bytes)
{
    return error_result(address ? device_alloc(address, bytes) : error_null(__func__));
}

/* DEVICE_CURRENT for memory that is the current GPU's, or the host's. */
static int device_owning(void *address)
{
    CUpointer_attribute asked = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    int                 owner = -1, current = -1;
    if (device_driver != DRIVER_LOADED ||
        cuda_driver.cuPointerGetAttributes(1, &asked, &(void *){&owner}, (CUdeviceptr)address) !=
            CUDA_SUCCESS ||
        owner < 0)
        return DEVICE_CURRENT;
    return cuda_driver.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == owner ? DEVICE_CURRENT
                                                                                    : owner;
}

NCCL_DEFINE(ncclMemFree, void *address)
{
    device_t     device;
    ucc_status_t status = address ? device_find(device_owning(address), &device) : UCC_OK;
    if (status != UCC_OK || !address)
        return error_result(status);
    if (!device.context) {
        free(address);
    } else if ((status = device_enter(&device)) == UCC_OK) {
        if (!device_has_vmm(&device))
            status = CUDA_CALL(cuMemFree, (CUdeviceptr)address);
        else if ((status = cuda_status("cuCtxSynchronize", cuda_driver.cuCtxSynchronize(),
                                       false)) == UCC_OK)
            cuda_vmm_free((CUdeviceptr)address);
        device_leave(&device, status);
    }
    return error_result(status);
}
