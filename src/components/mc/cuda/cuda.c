/* The memory component for NVIDIA GPUs: its table, its settings and what it says of the devices. */
#include "components/mc/cuda/launcher.h"

#include <stdio.h>
#include <unistd.h>

typedef struct cuda_settings {
    cuda_allocator_t allocator;
} cuda_settings_t;

static const char *const cuda_allocator_names[] = {"plain", "vmm", NULL};

static const tutti_setting_t cuda_settings[] = {
    {"ALLOCATOR", "plain",
     "Where the library's own GPU buffers come from: cuMemAlloc, or cuMemCreate and cuMemMap.",
     TUTTI_SETTING_CHOICE, offsetof(cuda_settings_t, allocator), cuda_allocator_names},
    {0},
};

static ucc_status_t cuda_open(const void *settings)
{
    cuda_allocator = ((const cuda_settings_t *)settings)->allocator;
    return cuda_driver_load();
}

/* This initialises the driver, but makes no context. */
static int cuda_devices(void)
{
    int count = 0;
    return cuda_driver.cuInit(0) == CUDA_SUCCESS &&
                   cuda_driver.cuDeviceGetCount(&count) == CUDA_SUCCESS
               ? count
               : 0;
}

static const char *cuda_yes_no(int device, CUdevice_attribute attribute)
{
    return cuda_device_has(device, attribute) ? "yes" : "no";
}

static void cuda_describe(tutti_fact_fn emit, void *arg)
{
    char      key[32], name[128] = "", text[256];
    int       version = 0;
    const int devices = cuda_devices();
    cuda_driver.cuDriverGetVersion(&version);
    snprintf(text, sizeof(text), "CUDA %d.%d, %d GPU(s) visible", version / 1000,
             version % 1000 / 10, devices);
    emit(arg, "driver", text);
    for (int device = 0; device < devices; device++) {
        cuda_driver.cuDeviceGetName(name, sizeof(name), device);
        snprintf(key, sizeof(key), "GPU %d", device);
        snprintf(text, sizeof(text), "%s; GPUDirect RDMA %s, dma-buf %s, VMM %s", name,
                 cuda_yes_no(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
                 cuda_yes_no(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
                 cuda_yes_no(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED));
        emit(arg, key, text);
    }
}

static ucc_status_t cuda_alloc(ucc_memory_type_t type, size_t bytes, void **address)
{
    cuda_context_t    *context;
    const ucc_status_t status = cuda_context_find(NULL, -1, &context);
    return status == UCC_OK ? cuda_alloc_in(context, type, bytes, address) : status;
}

static bool cuda_enter(const void *address, unsigned *saved)
{
    const cuda_allocation_t allocation = cuda_allocation_at((CUdeviceptr)address);
    cuda_context_t         *context;
    if (!cuda_on_gpu(&allocation) ||
        cuda_context_find(allocation.context, allocation.device, &context) != UCC_OK)
        return false;
    *saved = cuda_context_enter(context);
    return true;
}

static void cuda_leave(unsigned saved)
{
    cuda_context_leave((CUstreamCaptureMode)saved);
}

static ucc_status_t cuda_stream_open(void **stream, void **owner)
{
    const ucc_status_t status = cuda_context_find(NULL, -1, (cuda_context_t **)owner);
    return status == UCC_OK ? cuda_context_stream((CUstream *)stream) : status;
}

static void cuda_stream_close(void *stream, void *owner)
{
    if (cuda_context_alive(owner))
        cuda_driver.cuStreamDestroy(stream);
}

static unsigned cuda_card_access(void)
{
    const int devices = cuda_devices();
    unsigned  access  = devices ? TUTTI_CARD_DMABUF | TUTTI_CARD_PEER_MEMORY : 0;
    for (int device = 0; device < devices; device++) {
        if (!cuda_device_has(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED))
            access &= ~TUTTI_CARD_DMABUF;
        if (!cuda_device_has(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED))
            access &= ~TUTTI_CARD_PEER_MEMORY;
    }
    return access;
}

static ucc_status_t cuda_card_alloc(size_t bytes, void **address, int *dmabuf)
{
    const size_t    page = (size_t)sysconf(_SC_PAGESIZE);
    cuda_context_t *context;
    ucc_status_t    status;
    if ((status = cuda_context_find(NULL, -1, &context)) != UCC_OK ||
        (status = cuda_alloc_in(context, UCC_MEMORY_TYPE_CUDA, bytes, address)) != UCC_OK)
        return status;
    const CUstreamCaptureMode mode = cuda_context_enter(context);
    if (CUDA_TRY(cuMemGetHandleForAddressRange, dmabuf, (CUdeviceptr)*address,
                 (bytes + page - 1) / page * page, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                 0) != UCC_OK)
        *dmabuf = -1;
    cuda_context_leave(mode);
    return UCC_OK;
}

static const tutti_gpu_ops_t cuda_gpu_ops = {
    .queue_open    = cuda_queue_open,
    .queue_close   = cuda_queue_close,
    .queue_alive   = cuda_queue_alive,
    .queue_reaches = cuda_queue_reaches,
    .queue_alloc   = cuda_queue_alloc,
    .reduces       = cuda_kernel_reduces,
    .queue_add     = cuda_queue_add,
    .queue_fence   = cuda_queue_fence,
    .queue_flush   = cuda_queue_flush,
    .queue_check   = cuda_queue_check,
    .share         = cuda_share,
    .map           = cuda_map,
    .unmap         = cuda_unmap,
    .gate_open     = cuda_gate_open,
    .gate_close    = cuda_gate_close,
    .gate_hold     = cuda_gate_hold,
    .hold_release  = cuda_hold_release,
    .stream_mark   = cuda_stream_mark,
    .stream_wait   = cuda_stream_wait,
    .mark_test     = cuda_mark_test,
    .queue_wait    = cuda_queue_wait,
    .queue_write   = cuda_queue_write,
    .queue_mark    = cuda_queue_mark,
    .queue_guard   = cuda_queue_guard,
    .launcher      = &cuda_launcher_ops,
};

TUTTI_EXPORT const tutti_mc_t tutti_plugin = {
    .head         = {.size           = sizeof(tutti_mc_t),
                     .version        = TUTTI_PLUGIN_VERSION,
                     .name           = "cuda",
                     .settings       = cuda_settings,
                     .settings_bytes = sizeof(cuda_settings_t)},
    .mem_types    = 1U << UCC_MEMORY_TYPE_CUDA | 1U << UCC_MEMORY_TYPE_CUDA_MANAGED,
    .open         = cuda_open,
    .describe     = cuda_describe,
    .query        = cuda_query,
    .alloc        = cuda_alloc,
    .free         = cuda_free,
    .copy         = cuda_copy,
    .gpu          = &cuda_gpu_ops,
    .card_access  = cuda_card_access,
    .card_alloc   = cuda_card_alloc,
    .dormant      = cuda_dormant,
    .enter        = cuda_enter,
    .leave        = cuda_leave,
    .stream_open  = cuda_stream_open,
    .stream_close = cuda_stream_close,
};
