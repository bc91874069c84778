/* Allocates GPU memory that peers and network cards can reach. */
#include "components/mc/cuda/memory.h"
#include "components/mc/cuda/vmm.h"

#include <sys/param.h>

#define ALLOC_PAGE  ((size_t)64 << 10)
#define ALLOC_BLOCK ((size_t)2 << 20) /* The driver aligns its multiples to it. */

cuda_allocator_t cuda_allocator;

static ucc_status_t alloc_plain(ucc_memory_type_t type, size_t bytes, CUdeviceptr *address)
{
    const unsigned on    = 1;
    const size_t   pages = roundup(bytes, ALLOC_PAGE);
    const size_t   total = pages % ALLOC_BLOCK ? pages + ALLOC_PAGE : pages;
    CUdeviceptr    base;
    ucc_status_t   status = type == UCC_MEMORY_TYPE_CUDA_MANAGED
                                ? CUDA_CALL(cuMemAllocManaged, &base, total, CU_MEM_ATTACH_GLOBAL)
                                : CUDA_CALL(cuMemAlloc, &base, total);
    if (status != UCC_OK)
        return status;
    *address = roundup(base, ALLOC_PAGE);
    status   = CUDA_CALL(cuPointerSetAttribute, &on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, base);
    if (status != UCC_OK)
        cuda_driver.cuMemFree(base);
    return status;
}

ucc_status_t cuda_alloc_in(cuda_context_t *context, ucc_memory_type_t type, size_t bytes,
                           void **address)
{
    if (bytes == 0 || bytes > SIZE_MAX / 2)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "cannot allocate %zu bytes of GPU memory", bytes);
    CUdeviceptr               start = 0;
    const CUstreamCaptureMode mode  = cuda_context_enter(context);
    const ucc_status_t status = type == UCC_MEMORY_TYPE_CUDA && cuda_allocator == CUDA_ALLOCATOR_VMM
                                    ? cuda_vmm_alloc(context->device, bytes, &start)
                                    : alloc_plain(type, bytes, &start);
    cuda_context_leave(mode);
    *address = status == UCC_OK ? cuda_pointer(start) : NULL;
    return status;
}

void cuda_release_memory(CUdeviceptr address, bool alive)
{
    if (alive)
        cuda_driver.cuMemFree(address);
}

void cuda_free(ucc_memory_type_t type, void *address)
{
    (void)type;
    const cuda_allocation_t allocation = cuda_allocation_at((CUdeviceptr)address);
    cuda_context_t         *context;
    if (allocation.kind == CUDA_VMM) {
        cuda_vmm_free(allocation.base);
    } else if (cuda_on_gpu(&allocation) &&
               cuda_context_find(allocation.context, allocation.device, &context) == UCC_OK) {
        cuda_context_release(context, cuda_release_memory, allocation.base);
    }
}
