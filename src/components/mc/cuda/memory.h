/* Our own GPU memory, and copies to and from the caller's. */
#ifndef TUTTI_MC_CUDA_MEMORY_H
#define TUTTI_MC_CUDA_MEMORY_H

#include "components/mc/cuda/context.h"

typedef enum { CUDA_ALLOCATOR_PLAIN, CUDA_ALLOCATOR_VMM } cuda_allocator_t;

/* Set when the component opens. */
extern cuda_allocator_t cuda_allocator;

ucc_status_t cuda_alloc_in(cuda_context_t *context, ucc_memory_type_t type, size_t bytes,
                           void **address);
void         cuda_free(ucc_memory_type_t type, void *address);
void         cuda_release_memory(CUdeviceptr address, bool alive);

ucc_status_t cuda_copy(void *dst, const void *src, size_t bytes, unsigned flags);

#endif
