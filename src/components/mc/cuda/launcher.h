/* A launcher's state, and the entries of tutti_launcher_ops_t that launcher.c does not define. */
#ifndef TUTTI_MC_CUDA_LAUNCHER_H
#define TUTTI_MC_CUDA_LAUNCHER_H

#include "components/mc/cuda/gpu.h"

#include <stdatomic.h>

struct tutti_launcher {
    cuda_context_t   *context;
    tutti_queue_t    *queue; /* For its stream, and its mapping of the page. */
    tutti_gpu_place_t place;
    LIST_HEAD(, cuda_import) imports; /* Our own region is among them. */
    SLIST_HEAD(, cuda_staging) stagings;

    /* Outside graphs: the ticket of the last launch, and the id of its stream. */
    _Atomic uint64_t   ticket;
    unsigned long long stream_id;
    /* Within the last capture that had a launch: what follows that, and its stream. */
    cuuint64_t capture;
    CUevent    captured;
    CUstream   capture_stream;
};

extern const tutti_launcher_ops_t cuda_launcher_ops;

/* Those that create or share memory are called inside the launcher's context. */

ucc_status_t cuda_region_create(tutti_launcher_t *launcher, size_t bytes, CUdeviceptr *address);
ucc_status_t cuda_region_share(CUdeviceptr region, tutti_gpu_handle_t *handle);
ucc_status_t cuda_launcher_map(tutti_launcher_t *launcher, const tutti_gpu_place_t *owner,
                               const tutti_gpu_handle_t *handle, uint64_t *address);
void         cuda_imports_free(tutti_launcher_t *launcher);

ucc_status_t cuda_pinned_create(tutti_launcher_t *launcher, size_t bytes, CUdeviceptr *address);
ucc_status_t cuda_launcher_stage(tutti_launcher_t *launcher, void *stream, uint64_t *address,
                                 size_t bytes, bool on_host, bool is_output);
ucc_status_t cuda_launcher_unstage(tutti_launcher_t *launcher, void *stream);
void         cuda_stagings_free(tutti_launcher_t *launcher);

#endif
