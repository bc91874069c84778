/* GPU memory that can be exported as a descriptor. These are called inside a CUDA context. */
#ifndef TUTTI_MC_CUDA_VMM_H
#define TUTTI_MC_CUDA_VMM_H

#include "components/mc/cuda/driver.h"

ucc_status_t cuda_vmm_alloc(int device, size_t bytes, CUdeviceptr *address);
/* `address` starts a whole allocation. It does not wait for kernels. */
void cuda_vmm_free(CUdeviceptr address);

/* Maps `handle` at `address` for `device` to read and write. A failure leaves nothing mapped. */
ucc_status_t cuda_map_piece(CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle handle,
                            int device, bool quiet);

#endif
