/* Copies and multiplies by the memory components, which work beside the caller's streams. */
#include "nccl/local.h"

#include "nccl/error.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

ucc_status_t local_copy(void *dst, const void *src, size_t bytes)
{
    tutti_mem_attr_t to, from;
    if (dst == src)
        return UCC_OK;
    if (tutti_mem_query(dst, bytes, &to) != UCC_OK || tutti_mem_query(src, bytes, &from) != UCC_OK)
        return tutti_fail(ERROR_ARGUMENT, "a buffer of %zu bytes is only in part GPU memory",
                          bytes);
    return tutti_mem_copy(dst, to.type, src, from.type, bytes);
}

static const tutti_gpu_ops_t *products_gpu(void)
{
    return tutti_mc_for(UCC_MEMORY_TYPE_CUDA)->gpu;
}

static void products_give_back(products_t *products)
{
    if (products->type == UCC_MEMORY_TYPE_HOST)
        free(products->base);
    else if (products->base)
        tutti_mc_for(products->type)->free(products->type, products->base);
    products->base  = NULL;
    products->bytes = 0;
}

void products_free(products_t *products)
{
    products_give_back(products);
    if (products->queue)
        products_gpu()->queue_close(products->queue);
    if (products->done)
        munmap(products->done, sizeof(*products->done));
    *products = (products_t){0};
}

static ucc_status_t products_open_queue(products_t *products, const tutti_mem_attr_t *source)
{
    uint64_t device;
    if (products->queue && products_gpu()->queue_reaches(products->queue, source))
        return UCC_OK;
    products_free(products);
    void *page =
        mmap(NULL, sizeof(uint64_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return error_no_memory("a GPU queue");
    products->done = page;
    return products_gpu()->queue_open(source, products->done, &products->queue, &device);
}

static ucc_status_t products_reserve(products_t *products, const tutti_mem_attr_t *source,
                                     size_t bytes)
{
    const bool              on_host = source->type == UCC_MEMORY_TYPE_HOST;
    const ucc_memory_type_t type    = on_host ? UCC_MEMORY_TYPE_HOST : UCC_MEMORY_TYPE_CUDA;
    ucc_status_t            status  = on_host ? UCC_OK : products_open_queue(products, source);
    if (status != UCC_OK || (products->type == type && products->bytes >= bytes))
        return status;
    products_give_back(products);
    products->type = type;
    if (!on_host)
        status = products_gpu()->queue_alloc(products->queue, bytes, (void **)&products->base);
    else if (!(products->base = malloc(bytes)))
        status = error_no_memory("a premultiplied sum");
    products->bytes = status == UCC_OK ? bytes : 0;
    return status;
}

static ucc_status_t products_on_gpu(const products_t *products, const tutti_reduction_t *product,
                                    const void *src, size_t bytes)
{
    const tutti_gpu_ops_t *gpu        = products_gpu();
    const uint64_t         factors[2] = {(uintptr_t)products->base, (uintptr_t)src};
    uint64_t               target, ticket;
    tutti_job_t job = {.n_sources = 1, .n_targets = 1, .sources = factors, .targets = &target};

    for (size_t filled = product->element_bytes; filled < bytes; filled *= 2) {
        job.kind  = TUTTI_JOB_COPY;
        job.bytes = MIN(filled, bytes - filled);
        target    = factors[0] + filled;
        gpu->queue_add(products->queue, &job);
        gpu->queue_fence(products->queue);
    }
    job.kind      = TUTTI_JOB_REDUCE;
    job.reduction = product;
    job.n_sources = 2;
    job.bytes     = bytes;
    target        = factors[0];
    gpu->queue_add(products->queue, &job);

    ucc_status_t status = gpu->queue_flush(products->queue, &ticket);
    /* Partner: the last kernel's store. */
    while (status == UCC_OK && __atomic_load_n(products->done, __ATOMIC_ACQUIRE) < ticket) {
        sched_yield();
        status = gpu->queue_check(products->queue);
    }
    return status;
}

/* The kernels multiply two vectors, so the scalar is first spread over one, by doubling. */
ucc_status_t local_multiply(products_t *products, const scalar_t *scalar, const void *src,
                            size_t bytes)
{
    const tutti_reduction_t product = {
        .run      = tutti_mc_for(UCC_MEMORY_TYPE_HOST)->reduce_find(scalar->datatype, UCC_OP_PROD),
        .datatype = scalar->datatype,
        .element_bytes = scalar->bytes,
        .op            = UCC_OP_PROD,
        .ranks         = 1};
    tutti_mem_attr_t source;
    ucc_status_t     status;

    if (tutti_mem_query(src, bytes, &source) != UCC_OK)
        return tutti_fail(ERROR_ARGUMENT, "a buffer of %zu bytes is only in part GPU memory",
                          bytes);
    if ((status = products_reserve(products, &source, bytes)) != UCC_OK ||
        (status = local_copy(products->base, scalar->address ? scalar->address : &scalar->value,
                             scalar->bytes)) != UCC_OK)
        return status;
    if (products->type != UCC_MEMORY_TYPE_HOST)
        return products_on_gpu(products, &product, src, bytes);
    for (size_t filled = scalar->bytes; filled < bytes; filled *= 2)
        memcpy(products->base + filled, products->base, MIN(filled, bytes - filled));
    const void *const factors[] = {products->base, src};
    return product.run(&product, products->base, factors, 2, bytes / scalar->bytes, 0);
}
