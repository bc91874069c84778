/* Packs jobs into kernel launches. The last kernel itself tells the host that all have ended. */
#include "components/mc/cuda/gpu.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Past this, the driver's own copy beats our kernel: by 3% at 256 MiB on an H200. */
#define QUEUE_PLAIN_COPY ((size_t)64 << 20)

static size_t queue_page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static uintptr_t queue_callers_page(const tutti_queue_t *queue)
{
    return (uintptr_t)queue->done & -queue_page_bytes();
}

/* A mark's word has one address everywhere. */
CUdeviceptr cuda_queue_on_device(const tutti_queue_t *queue, const void *word)
{
    const uintptr_t offset = (uintptr_t)word - queue_callers_page(queue);
    return offset < queue_page_bytes() ? queue->page_on_device + offset : (CUdeviceptr)word;
}

static CUdeviceptr queue_guard_byte(const tutti_queue_t *queue)
{
    return queue->counter + sizeof(uint32_t);
}

static void queue_release_page(CUdeviceptr page, bool alive)
{
    if (alive)
        cuda_driver.cuMemHostUnregister(cuda_pointer(page));
    munmap(cuda_pointer(page), queue_page_bytes());
}

/* We register a second mapping of the page, since its release may come after the caller's. */
static ucc_status_t queue_register(tutti_queue_t *queue)
{
    void *page =
        mremap(cuda_pointer(queue_callers_page(queue)), 0, queue_page_bytes(), MREMAP_MAYMOVE);
    if (page == MAP_FAILED)
        return tutti_fail(UCC_ERR_NO_RESOURCE, "cannot map a shared page for the GPU: %m");
    const ucc_status_t status =
        CUDA_CALL(cuMemHostRegister, page, queue_page_bytes(), CU_MEMHOSTREGISTER_DEVICEMAP);
    if (status != UCC_OK) {
        munmap(page, queue_page_bytes());
        return status;
    }
    queue->page   = page;
    queue->ticket = *queue->done;
    return CUDA_CALL(cuMemHostGetDevicePointer, &queue->page_on_device, page, 0);
}

static ucc_status_t queue_set_up(tutti_queue_t *queue, uint64_t *device)
{
    CUuuid       uuid;
    uint64_t     halves[2];
    ucc_status_t status;
    if ((status = cuda_context_load(queue->context)) != UCC_OK ||
        (status = cuda_context_stream(&queue->stream)) != UCC_OK ||
        (status = CUDA_CALL(cuMemAlloc, &queue->counter, 2 * sizeof(uint32_t))) != UCC_OK ||
        (status = CUDA_CALL(cuMemsetD32Async, queue->counter, 0, 1, queue->stream)) != UCC_OK ||
        (status = CUDA_CALL(cuDeviceGetUuid, &uuid, queue->context->device)) != UCC_OK)
        return status;
    memcpy(halves, uuid.bytes, sizeof(halves));
    *device = halves[0] ^ halves[1];
    return queue_register(queue);
}

ucc_status_t cuda_queue_open(const tutti_mem_attr_t *attr, uint64_t *done, tutti_queue_t **opened,
                             uint64_t *device)
{
    cuda_context_t *context;
    ucc_status_t    status = cuda_context_find(attr->owner, attr->device, &context);
    if (status != UCC_OK)
        return status;
    tutti_queue_t *queue = calloc(1, sizeof(*queue));
    if (!queue)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a GPU queue");
    queue->context                 = context;
    queue->done                    = done;
    const CUstreamCaptureMode mode = cuda_context_enter(context);
    status                         = queue_set_up(queue, device);
    cuda_context_leave(mode);
    if (status == UCC_OK)
        *opened = queue;
    else
        cuda_queue_close(queue);
    return status;
}

void cuda_queue_close(tutti_queue_t *queue)
{
    if (queue->stream && cuda_queue_alive(queue))
        cuda_driver.cuStreamDestroy(queue->stream);
    if (queue->counter)
        cuda_context_release(queue->context, cuda_release_memory, queue->counter);
    if (queue->page)
        cuda_context_release(queue->context, queue_release_page, (CUdeviceptr)queue->page);
    free(queue);
}

bool cuda_queue_alive(const tutti_queue_t *queue)
{
    return cuda_context_alive(queue->context);
}

bool cuda_queue_reaches(const tutti_queue_t *queue, const tutti_mem_attr_t *attr)
{
    return attr->owner ? attr->owner == queue->context->handle
                       : attr->device == queue->context->device;
}

ucc_status_t cuda_queue_alloc(tutti_queue_t *queue, size_t bytes, void **address)
{
    return cuda_alloc_in(queue->context, UCC_MEMORY_TYPE_CUDA, bytes, address);
}

static ucc_status_t queue_start_plain_copy(const tutti_queue_t *queue)
{
    const cuda_work_t       *work   = &queue->launch.work;
    CUstreamBatchMemOpParams signal = cuda_step_write(work->done, work->done_value);
    const ucc_status_t       status =
        CUDA_CALL(cuMemcpyAsync, work->words[2], work->words[1], work->words[0], queue->stream);
    return status == UCC_OK && work->done
               ? CUDA_CALL(cuStreamBatchMemOp, queue->stream, 1, &signal, 0)
               : status;
}

static ucc_status_t queue_start(tutti_queue_t *queue)
{
    cuda_launch_t *launch       = &queue->launch;
    void          *parameters[] = {&launch->work};
    if (queue->n_steps)
        return CUDA_CALL(cuStreamBatchMemOp, queue->stream, queue->n_steps, queue->steps, 0);
    launch->work.guard = queue->guarded ? queue_guard_byte(queue) : 0;
    if (launch->kernel == CUDA_KERNEL_COPY && launch->jobs == 1 && launch->work.targets == 1 &&
        !queue->guarded && !launch->work.mixed && launch->work.words[0] > QUEUE_PLAIN_COPY)
        return queue_start_plain_copy(queue);
    return CUDA_CALL(cuLaunchKernel, queue->context->kernels[launch->kernel], launch->blocks,
                     launch->jobs, 1, CUDA_BLOCK_THREADS, 1, 1, 0, queue->stream, parameters, NULL);
}

static void queue_launch(tutti_queue_t *queue)
{
    if ((queue->launch.jobs || queue->n_steps) && queue->status == UCC_OK) {
        const CUstreamCaptureMode mode = cuda_context_enter(queue->context);
        queue->status                  = queue_start(queue);
        cuda_context_leave(mode);
    }
    queue->launch.jobs = queue->n_steps = 0;
    queue->open                         = false;
}

static bool queue_same_shape(const tutti_job_t *a, const tutti_job_t *b)
{
    return a->kind == b->kind && a->reduction == b->reduction && a->flags == b->flags &&
           a->n_sources == b->n_sources && a->n_targets == b->n_targets;
}

static bool queue_same_factors(const cuda_launch_t *launch, const tutti_job_t *job)
{
    if (!job->factors || !launch->factors)
        return !job->factors && !launch->factors;
    return memcmp(job->factors, launch->work.words + CUDA_WORK_WORDS - launch->factors,
                  launch->factors * sizeof(*job->factors)) == 0;
}

void cuda_queue_add(tutti_queue_t *queue, const tutti_job_t *job)
{
    cuda_launch_t *launch = &queue->launch;
    if (job->bytes == 0 ||
        (queue->open && queue_same_shape(job, &queue->shape) && queue_same_factors(launch, job) &&
         cuda_launch_add(launch, job->sources, job->targets, job->bytes)))
        return;
    queue_launch(queue);
    if (job->kind == TUTTI_JOB_REDUCE && job->factors)
        cuda_launch_scaled(launch, job->reduction->datatype, job->n_sources, job->n_targets,
                           job->factors);
    else if (job->kind == TUTTI_JOB_REDUCE)
        cuda_launch_reduce(launch, job->reduction, job->n_sources, job->n_targets, job->flags);
    else if (job->kind == TUTTI_JOB_COPY)
        cuda_launch_copy(launch, job->n_targets);
    else
        cuda_launch_swap(launch);
    queue->shape = *job;
    queue->open  = true;
    if (!cuda_launch_add(launch, job->sources, job->targets, job->bytes))
        queue->status = tutti_fail(UCC_ERR_INVALID_PARAM, "a GPU job has too many ranges: %u",
                                   job->n_sources + job->n_targets);
}

/* The launch stays pending, so that a flush always finds one that can carry the ticket. */
void cuda_queue_fence(tutti_queue_t *queue)
{
    queue->open = false;
}

static void queue_add_step(tutti_queue_t *queue, CUstreamBatchMemOpParams step)
{
    if (queue->launch.jobs || queue->n_steps == CUDA_QUEUE_STEPS)
        queue_launch(queue);
    queue->open                    = false;
    queue->steps[queue->n_steps++] = step;
}

void cuda_queue_wait(tutti_queue_t *queue, const uint64_t *word, uint64_t value)
{
    queue_add_step(queue, cuda_step_wait(cuda_queue_on_device(queue, word), value));
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the GPU writes through it */
void cuda_queue_write(tutti_queue_t *queue, uint64_t *word, uint64_t value)
{
    queue_add_step(queue, cuda_step_write(cuda_queue_on_device(queue, word), value));
}

void cuda_queue_mark(tutti_queue_t *queue, tutti_mark_t *mark)
{
    const CUstreamCaptureMode mode = cuda_context_enter(queue->context);
    if (queue->status == UCC_OK && !cuda_mark_take(queue->context, mark))
        queue->status = UCC_ERR_NO_MEMORY;
    if (queue->status == UCC_OK)
        queue_add_step(queue, cuda_step_write((CUdeviceptr)mark->word, mark->value));
    cuda_context_leave(mode);
}

/* The flag is copied to the GPU once, so that all blocks agree and none reads across the bus. */
void cuda_queue_guard(tutti_queue_t *queue, const bool *flag)
{
    const uint64_t source = cuda_queue_on_device(queue, flag), target = queue_guard_byte(queue);
    cuda_queue_add(queue, &(tutti_job_t){TUTTI_JOB_COPY, .n_sources = 1, .n_targets = 1,
                                         .sources = &source, .targets = &target, .bytes = 1});
    queue_launch(queue);
    queue->guarded = true;
}

ucc_status_t cuda_queue_flush(tutti_queue_t *queue, uint64_t *ticket)
{
    cuda_work_t *work    = &queue->launch.work;
    const bool   pending = queue->launch.jobs;
    work->done           = cuda_queue_on_device(queue, queue->done);
    work->done_value     = queue->ticket + 1;
    work->counter        = queue->counter;
    queue_launch(queue);

    const ucc_status_t status = queue->status;
    if (status != UCC_OK)
        cuda_driver.cuStreamSynchronize(queue->stream);
    else if (pending)
        queue->ticket++;
    queue->status  = UCC_OK;
    queue->guarded = false;
    *ticket        = queue->ticket;
    return status;
}

ucc_status_t cuda_queue_check(tutti_queue_t *queue)
{
    if (!cuda_queue_alive(queue))
        return tutti_fail(UCC_ERR_NO_RESOURCE, "the CUDA context ended during a collective");
    return cuda_context_query(queue->context, queue->stream, "a GPU kernel");
}
