/* Hands GPU memory to other processes: plain memory by an IPC handle, VMM memory piece by piece. */
#include "components/mc/cuda/gpu.h"
#include "components/mc/cuda/vmm.h"

#include <string.h>
#include <unistd.h>

typedef enum { SHARE_NONE, SHARE_LOCAL, SHARE_IPC, SHARE_VMM } share_way_t;

typedef struct share_handle {
    CUipcMemHandle ipc;
    /* A process cannot open its own handles, so ranks that are threads use the address itself. */
    uint64_t    process;
    CUcontext   context;
    CUdeviceptr base;
} share_handle_t;

_Static_assert(sizeof(share_handle_t) <= sizeof(((tutti_piece_t *)0)->handle), "it must fit");

/* With the process id it tells processes apart, as that alone may repeat in another container. */
static uint32_t share_salt;

__attribute__((constructor)) static void share_draw_salt(void)
{
    share_salt = (uint32_t)(uint64_t)(tutti_now() * 1e9);
}

uint64_t cuda_process(void)
{
    return (uint64_t)share_salt << 32 | (uint32_t)getpid();
}

static ucc_status_t share_export_piece(CUdeviceptr address, tutti_piece_t *piece)
{
    CUmemGenericAllocationHandle handle;
    ucc_status_t status = CUDA_TRY(cuMemRetainAllocationHandle, &handle, cuda_pointer(address));
    if (status != UCC_OK)
        return status;
    piece->bytes = cuda_allocation_at(address).bytes;
    status       = CUDA_TRY(cuMemExportToShareableHandle, &piece->fd, handle,
                            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    cuda_driver.cuMemRelease(handle);
    return status;
}

ucc_status_t cuda_share(tutti_queue_t *queue, const tutti_mem_attr_t *range, size_t offset,
                        tutti_piece_t *piece)
{
    share_handle_t handle = {.process = cuda_process(),
                             .context = queue->context->handle,
                             .base    = (CUdeviceptr)range->base};
    *piece                = (tutti_piece_t){
                       .offset = offset, .bytes = range->bytes, .range_bytes = range->bytes, .fd = -1};
    const CUstreamCaptureMode mode   = cuda_context_enter(queue->context);
    const ucc_status_t        status = range->sharing & TUTTI_SHARE_HANDLE
                                           ? CUDA_TRY(cuIpcGetMemHandle, &handle.ipc, handle.base)
                                           : share_export_piece(handle.base + offset, piece);
    cuda_context_leave(mode);
    memcpy(piece->handle, &handle, sizeof(handle));
    return status;
}

static ucc_status_t share_import_piece(int device, const tutti_piece_t *piece,
                                       tutti_mapping_t *mapping)
{
    CUmemGenericAllocationHandle handle;
    ucc_status_t                 status;
    if (mapping->way == SHARE_NONE) {
        CUdeviceptr base;
        if ((status = CUDA_TRY(cuMemAddressReserve, &base, piece->range_bytes, 0, 0, 0)) != UCC_OK)
            return status;
        *mapping = (tutti_mapping_t){base, 0, piece->range_bytes, SHARE_VMM};
    }
    if ((status = CUDA_TRY(cuMemImportFromShareableHandle, &handle, cuda_pointer(piece->fd),
                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)) != UCC_OK)
        return status;
    status = cuda_map_piece(mapping->address + piece->offset, piece->bytes, handle, device, true);
    cuda_driver.cuMemRelease(handle);
    if (status == UCC_OK)
        mapping->bytes += piece->bytes;
    return status;
}

static ucc_status_t share_import(const cuda_context_t *context, const tutti_piece_t *piece,
                                 tutti_mapping_t *mapping)
{
    share_handle_t handle;
    memcpy(&handle, piece->handle, sizeof(handle));
    if (handle.process == cuda_process() && handle.context == context->handle) {
        *mapping = (tutti_mapping_t){handle.base, piece->offset + piece->bytes, piece->range_bytes,
                                     SHARE_LOCAL};
        return UCC_OK;
    }
    if (piece->fd >= 0)
        return share_import_piece(context->device, piece, mapping);
    CUdeviceptr        base;
    const ucc_status_t status =
        CUDA_TRY(cuIpcOpenMemHandle, &base, handle.ipc, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (status == UCC_OK)
        *mapping = (tutti_mapping_t){base, piece->bytes, piece->bytes, SHARE_IPC};
    return status;
}

ucc_status_t cuda_map(tutti_queue_t *queue, const tutti_piece_t *piece, tutti_mapping_t *mapping)
{
    const CUstreamCaptureMode mode   = cuda_context_enter(queue->context);
    const ucc_status_t        status = share_import(queue->context, piece, mapping);
    cuda_context_leave(mode);
    return status;
}

void cuda_release_ipc_mapping(CUdeviceptr address, bool alive)
{
    if (alive)
        cuda_driver.cuIpcCloseMemHandle(address);
}

void cuda_unmap(tutti_queue_t *queue, tutti_mapping_t *mapping)
{
    if (mapping->way == SHARE_IPC) {
        cuda_context_release(queue->context, cuda_release_ipc_mapping, mapping->address);
    } else if (mapping->way == SHARE_VMM) {
        if (mapping->bytes)
            cuda_driver.cuMemUnmap(mapping->address, mapping->bytes);
        cuda_driver.cuMemAddressFree(mapping->address, mapping->range_bytes);
    }
    *mapping = (tutti_mapping_t){0};
}
