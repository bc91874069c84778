/* Lets a launcher's kernels reach its peers' regions: by an IPC handle, or within a process by its
 * address. An address keeps no memory alive, so the regions of a process count their users. */
#include "components/mc/cuda/launcher.h"

#include <stdlib.h>
#include <string.h>

typedef struct cuda_region {
    CUdeviceptr     address;
    cuda_context_t *context;
    unsigned        users;
    LIST_ENTRY(cuda_region) entry;
} cuda_region_t;

/* Of a region of this process, or else of a handle that we have opened. */
typedef struct cuda_import {
    CUdeviceptr    address;
    cuda_region_t *region;
    LIST_ENTRY(cuda_import) entry;
} cuda_import_t;

_Static_assert(sizeof(CUipcMemHandle) == sizeof(((tutti_gpu_handle_t *)0)->bytes), "it must fit");

static LIST_HEAD(, cuda_region) region_list;
static pthread_mutex_t region_lock = PTHREAD_MUTEX_INITIALIZER;

ucc_status_t cuda_region_create(tutti_launcher_t *launcher, size_t bytes, CUdeviceptr *address)
{
    cuda_region_t     *region = malloc(sizeof(*region));
    cuda_import_t     *import = malloc(sizeof(*import));
    const ucc_status_t status =
        region && import ? CUDA_CALL(cuMemAlloc, address, bytes)
                         : tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a team's GPU region");
    if (!region || !import || status != UCC_OK) {
        free(region);
        free(import);
        return status;
    }
    *region = (cuda_region_t){.address = *address, .context = launcher->context, .users = 1};
    *import = (cuda_import_t){.address = *address, .region = region};
    LIST_INSERT_HEAD(&launcher->imports, import, entry);
    pthread_mutex_lock(&region_lock);
    LIST_INSERT_HEAD(&region_list, region, entry);
    pthread_mutex_unlock(&region_lock);
    return UCC_OK;
}

static cuda_region_t *region_take(CUdeviceptr address)
{
    cuda_region_t *region;
    pthread_mutex_lock(&region_lock);
    LIST_FOREACH (region, &region_list, entry) {
        if (region->address == address && cuda_context_alive(region->context)) {
            region->users++;
            break;
        }
    }
    pthread_mutex_unlock(&region_lock);
    return region;
}

static void region_drop(cuda_region_t *region)
{
    pthread_mutex_lock(&region_lock);
    const bool last = --region->users == 0;
    if (last)
        LIST_REMOVE(region, entry);
    pthread_mutex_unlock(&region_lock);
    if (last) {
        cuda_context_release(region->context, cuda_release_memory, region->address);
        free(region);
    }
}

ucc_status_t cuda_region_share(CUdeviceptr region, tutti_gpu_handle_t *handle)
{
    CUipcMemHandle     ipc    = {0};
    const ucc_status_t status = CUDA_TRY(cuIpcGetMemHandle, &ipc, region);
    handle->base              = region;
    memcpy(handle->bytes, &ipc, sizeof(ipc));
    return status;
}

static ucc_status_t import_open(const tutti_launcher_t *launcher, const tutti_gpu_place_t *owner,
                                const tutti_gpu_handle_t *handle, cuda_import_t *import)
{
    if (owner->process != launcher->place.process) {
        CUipcMemHandle ipc;
        memcpy(&ipc, handle->bytes, sizeof(ipc));
        return CUDA_TRY(cuIpcOpenMemHandle, &import->address, ipc,
                        CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    }
    const CUresult result =
        owner->context == launcher->place.context
            ? CUDA_SUCCESS
            : cuda_driver.cuCtxEnablePeerAccess(cuda_pointer(owner->context), 0);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        return cuda_status("cuCtxEnablePeerAccess", result, true);
    import->address = handle->base;
    import->region  = region_take(handle->base);
    return UCC_OK;
}

ucc_status_t cuda_launcher_map(tutti_launcher_t *launcher, const tutti_gpu_place_t *owner,
                               const tutti_gpu_handle_t *handle, uint64_t *address)
{
    cuda_import_t *import = calloc(1, sizeof(*import));
    if (!import)
        return UCC_ERR_NO_MEMORY;
    const CUstreamCaptureMode mode   = cuda_context_enter(launcher->context);
    const ucc_status_t        status = import_open(launcher, owner, handle, import);
    cuda_context_leave(mode);
    *address = status == UCC_OK ? import->address : 0;
    if (status == UCC_OK && (import->region || owner->process != launcher->place.process))
        LIST_INSERT_HEAD(&launcher->imports, import, entry);
    else
        free(import);
    return status;
}

static void import_free(const tutti_launcher_t *launcher, cuda_import_t *import)
{
    if (import->region)
        region_drop(import->region);
    else
        cuda_context_release(launcher->context, cuda_release_ipc_mapping, import->address);
    free(import);
}

void cuda_imports_free(tutti_launcher_t *launcher)
{
    for (cuda_import_t *import = LIST_FIRST(&launcher->imports), *next; import; import = next) {
        next = LIST_NEXT(import, entry);
        import_free(launcher, import);
    }
}
