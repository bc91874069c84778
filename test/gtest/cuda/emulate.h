/* Does on the host what a GPU kernel does, with the host's portable kernels. */
#ifndef TEST_CUDA_EMULATE_H
#define TEST_CUDA_EMULATE_H

#include "components/mc/cuda/kernels.h"

BEGIN_C_DECLS

/* The host's match for a kernel, on one of the types that it serves. Without one, `run` is NULL. */
tutti_reduction_t cuda_kernel_reduction(unsigned kernel);

/* The addresses in `work` are the host's. Returns false if no kernel has that name. */
bool cuda_work_emulate(const char *name, const cuda_work_t *work, unsigned jobs);

END_C_DECLS

#endif
