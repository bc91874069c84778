#include "components/mc/cuda/vmm.h"

#include <sys/param.h>

ucc_status_t cuda_map_piece(CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle handle,
                            int device, bool quiet)
{
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    ucc_status_t          status =
        cuda_status("cuMemMap", cuda_driver.cuMemMap(address, bytes, 0, handle, 0), quiet);
    if (status != UCC_OK)
        return status;
    status = cuda_status("cuMemSetAccess", cuda_driver.cuMemSetAccess(address, bytes, &access, 1),
                         quiet);
    if (status != UCC_OK)
        cuda_driver.cuMemUnmap(address, bytes);
    return status;
}

/* The driver refuses SYNC_MEMOPS on this kind of memory. */
ucc_status_t cuda_vmm_alloc(int device, size_t bytes, CUdeviceptr *address)
{
    const CUmemAllocationProp property = {
        .type                 = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location             = {CU_MEM_LOCATION_TYPE_DEVICE, device},
        .allocFlags.gpuDirectRDMACapable =
            cuda_device_has(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
    };
    CUmemGenericAllocationHandle handle;
    size_t                       unit;
    ucc_status_t                 status = CUDA_CALL(cuMemGetAllocationGranularity, &unit, &property,
                                                    CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (status != UCC_OK)
        return status;
    bytes = roundup(bytes, unit);
    if ((status = CUDA_CALL(cuMemCreate, &handle, bytes, &property, 0)) != UCC_OK)
        return status;
    if ((status = CUDA_CALL(cuMemAddressReserve, address, bytes, unit, 0, 0)) == UCC_OK &&
        (status = cuda_map_piece(*address, bytes, handle, device, false)) != UCC_OK)
        cuda_driver.cuMemAddressFree(*address, bytes);
    cuda_driver.cuMemRelease(handle); /* A mapping keeps the memory. */
    return status;
}

void cuda_vmm_free(CUdeviceptr address)
{
    CUpointer_attribute asked = CU_POINTER_ATTRIBUTE_RANGE_SIZE;
    size_t              bytes = 0;
    cuda_driver.cuPointerGetAttributes(1, &asked, &(void *){&bytes}, address);
    cuda_driver.cuMemUnmap(address, bytes);
    cuda_driver.cuMemAddressFree(address, bytes);
}
