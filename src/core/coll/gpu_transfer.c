/* The sender copies each chunk into GPU staging memory of its context, which the receiver has
 * mapped and copies it out of. Neither maps the other's buffer, so any kind of GPU memory will do.
 *
 * The two take turns. The receiver says READY, the sender CHUNK, and so on until it says END. Only
 * that shows that the sender has not given up and used the memory again. A side that cannot go on
 * so says HOST, and never waits for staging memory, which a stopped receiver may hold. */
#include "core/coll/gpu_transfer.h"

#include "core/coll/transfer.h"

#include <stdlib.h>
#include <sys/mman.h>

/* Below it, the host is faster than the two switches of a shared GPU. */
#define GPU_LEAST_BYTES ((size_t)512 << 10)
#define GPU_UNIT_BYTES  ((size_t)1 << 20)
#define GPU_UNITS       64
#define GPU_MOST_UNITS  32 /* Of one send. */

enum { PACKET_READY, PACKET_CHUNK, PACKET_END, PACKET_HOST, PACKET_GIVEN_UP };

typedef struct gpu_import {
    const tutti_proc_t *from;
    uint64_t            id;
    tutti_mapping_t     mapping;
    SLIST_ENTRY(gpu_import) entry;
} gpu_import_t;

typedef struct tutti_gpu_staging {
    const tutti_mc_t  *mc;
    tutti_queue_t     *queue; /* It stands for the CUDA context that we work in. */
    uint64_t          *page;
    char              *base;  /* Allocated by the first send. */
    uint64_t           taken; /* Bits, by unit. */
    tutti_gpu_packet_t chunk; /* What all chunks' packets share. */
    SLIST_HEAD(, gpu_import) imports;
} gpu_staging_t;

/* ---- Staging memory ---- */

static gpu_import_t *staging_find_import(const gpu_staging_t *staging, const tutti_proc_t *from)
{
    gpu_import_t *import = SLIST_FIRST(&staging->imports);
    while (import && import->from != from)
        import = SLIST_NEXT(import, entry);
    return import;
}

void tutti_gpu_staging_forget(const tutti_proc_t *proc)
{
    gpu_staging_t *staging = proc->context->gpu_staging;
    gpu_import_t  *import  = staging ? staging_find_import(staging, proc) : NULL;
    if (!import)
        return;
    SLIST_REMOVE(&staging->imports, import, gpu_import, entry);
    staging->mc->gpu->unmap(staging->queue, &import->mapping);
    free(import);
}

void tutti_gpu_staging_free(ucc_context_h context)
{
    gpu_staging_t *staging = context->gpu_staging;
    if (!staging)
        return;
    while (!SLIST_EMPTY(&staging->imports))
        tutti_gpu_staging_forget(SLIST_FIRST(&staging->imports)->from);
    if (staging->base && staging->mc->gpu->queue_alive(staging->queue))
        staging->mc->free(UCC_MEMORY_TYPE_CUDA, staging->base);
    if (staging->queue)
        staging->mc->gpu->queue_close(staging->queue);
    if (staging->page != MAP_FAILED)
        munmap(staging->page, sizeof(*staging->page));
    free(staging);
    context->gpu_staging = NULL;
}

/* NULL unless it serves the CUDA context of that buffer. */
static gpu_staging_t *staging_for(ucc_context_h context, const tutti_buffer_t *buffer)
{
    const tutti_mc_t *mc      = tutti_mc_for(buffer->mem_type);
    gpu_staging_t    *staging = context->gpu_staging;
    tutti_mem_attr_t  attr;
    uint64_t          device;
    if (!mc || !mc->gpu || mc->query(buffer->base, 1, &attr) != UCC_OK)
        return NULL;
    if (staging && staging->queue && !staging->taken && !mc->gpu->queue_alive(staging->queue))
        tutti_gpu_staging_free(context);
    if (!(staging = context->gpu_staging) &&
        (staging = context->gpu_staging = calloc(1, sizeof(*staging)))) {
        staging->mc   = mc;
        staging->page = mmap(NULL, sizeof(*staging->page), PROT_READ | PROT_WRITE,
                             MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (staging->page != MAP_FAILED)
            mc->gpu->queue_open(&attr, staging->page, &staging->queue, &device);
    }
    return staging && staging->queue && mc->gpu->queue_reaches(staging->queue, &attr) ? staging
                                                                                      : NULL;
}

static bool staging_allocate(gpu_staging_t *staging)
{
    const tutti_gpu_ops_t *gpu = staging->mc->gpu;
    tutti_mem_attr_t       attr;
    if (!staging->base &&
        gpu->queue_alloc(staging->queue, GPU_UNITS * GPU_UNIT_BYTES, (void **)&staging->base) ==
            UCC_OK &&
        staging->mc->query(staging->base, 1, &attr) == UCC_OK &&
        (attr.sharing & TUTTI_SHARE_HANDLE) &&
        gpu->share(staging->queue, &attr, 0, &staging->chunk.staging) == UCC_OK) {
        staging->chunk.kind       = PACKET_CHUNK;
        staging->chunk.staging_id = attr.id;
        staging->chunk.offset     = (size_t)(staging->base - (char *)attr.base);
    }
    return staging->chunk.kind == PACKET_CHUNK;
}

/* The longest run of free units that is of use, or none. */
static uint64_t staging_take(gpu_staging_t *staging, size_t bytes)
{
    for (size_t count = MIN(howmany(bytes, GPU_UNIT_BYTES), GPU_MOST_UNITS); count; count /= 2) {
        for (size_t first = 0; first + count <= GPU_UNITS; first++) {
            const uint64_t units = (UCC_BIT(count) - 1) << first;
            if (!(staging->taken & units)) {
                staging->taken |= units;
                return units;
            }
        }
    }
    return 0;
}

/* The chunk's address here, or NULL. */
static const char *staging_import(gpu_staging_t *staging, const tutti_proc_t *from,
                                  const tutti_gpu_packet_t *chunk)
{
    gpu_import_t *import = staging_find_import(staging, from);
    if (!import) {
        if (!(import = calloc(1, sizeof(*import))))
            return NULL;
        *import = (gpu_import_t){.from = from, .id = ~chunk->staging_id};
        SLIST_INSERT_HEAD(&staging->imports, import, entry);
    }
    if (import->id != chunk->staging_id) { /* One that cannot be mapped is not tried again. */
        import->id = chunk->staging_id;
        staging->mc->gpu->unmap(staging->queue, &import->mapping);
        staging->mc->gpu->map(staging->queue, &chunk->staging, &import->mapping);
    }
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): a GPU's address */
    return import->mapping.address ? (const char *)import->mapping.address + chunk->offset : NULL;
}

/* ---- Packets ---- */

static bool gpu_sends(const tutti_request_t *request)
{
    return request->call.type == TUTTI_CALL_SEND;
}

static uint32_t gpu_peer(const tutti_request_t *request)
{
    return gpu_sends(request) ? request->transfer->rank
                              : request->transfer->message.header.key.source;
}

/* The send's number and the direction tell its packets from all others. */
static tutti_message_t gpu_message(const tutti_request_t *request, tutti_gpu_packet_t *packet,
                                   bool ours)
{
    ucc_team_h             team  = request->team;
    const tutti_message_t *empty = &request->transfer->message;
    return (tutti_message_t){.buffer     = packet,
                             .bytes      = sizeof(*packet),
                             .header.key = {.kind   = TUTTI_KEY_SEND,
                                            .seq    = empty->header.history,
                                            .part   = ours == gpu_sends(request) ? 1 : 2,
                                            .team   = ours ? team->members[gpu_peer(request)].number
                                                           : (uint32_t)team->number,
                                            .source = ours ? team->rank : gpu_peer(request)},
                             .core       = {.ended     = empty->core.ended,
                                            .owner     = empty->core.owner,
                                            .transport = empty->core.transport}};
}

static void gpu_listen(const tutti_request_t *request, tutti_gpu_transfer_t *gpu)
{
    gpu->in = gpu_message(request, &gpu->heard, false);
    tutti_message_recv(request->team->context, tutti_team_proc(request->team, gpu_peer(request)),
                       &gpu->in);
}

/* Also listens, if an answer will come. */
static void gpu_say(const tutti_request_t *request, tutti_gpu_transfer_t *gpu,
                    tutti_gpu_packet_t packet)
{
    gpu->said = packet;
    gpu->out  = gpu_message(request, &gpu->said, true);
    if (packet.kind <= PACKET_CHUNK)
        gpu_listen(request, gpu);
    tutti_message_send(gpu->out.core.transport, tutti_team_proc(request->team, gpu_peer(request)),
                       &gpu->out);
}

/* ---- A turn ---- */

static ucc_status_t gpu_send_chunk(const tutti_request_t *request, tutti_gpu_transfer_t *gpu)
{
    const tutti_buffer_t *src     = &request->call.src;
    gpu_staging_t        *staging = request->team->context->gpu_staging;
    if (gpu->done == src->block_bytes || src->block_bytes > gpu->heard.bytes) {
        gpu_say(request, gpu, (tutti_gpu_packet_t){.kind = PACKET_END, .bytes = src->block_bytes});
        return UCC_OK;
    }
    if (!gpu->units &&
        (!(staging = staging_for(request->team->context, src)) || !staging_allocate(staging) ||
         !(gpu->units = staging_take(staging, src->block_bytes)))) {
        gpu_say(request, gpu, (tutti_gpu_packet_t){.kind = PACKET_HOST});
        return UCC_OK;
    }
    const size_t       start = (size_t)__builtin_ctzll(gpu->units) * GPU_UNIT_BYTES;
    tutti_gpu_packet_t chunk = staging->chunk;
    chunk.offset += start;
    chunk.bytes = MIN(src->block_bytes - gpu->done,
                      (size_t)__builtin_popcountll(gpu->units) * GPU_UNIT_BYTES);
    const ucc_status_t status =
        staging->mc->copy(staging->base + start, src->base + gpu->done, chunk.bytes, 0);
    gpu->done += chunk.bytes;
    if (status == UCC_OK)
        gpu_say(request, gpu, chunk);
    return status;
}

/* Without a chunk, it only says whether it can take one. */
static ucc_status_t gpu_take_chunk(const tutti_request_t *request, tutti_gpu_transfer_t *gpu,
                                   const tutti_gpu_packet_t *chunk)
{
    const tutti_buffer_t *dst = &request->call.dst;
    gpu_staging_t *staging    = dst->block_bytes ? staging_for(request->team->context, dst) : NULL;
    const char    *from =
        staging && chunk
               ? staging_import(staging, tutti_team_proc(request->team, gpu_peer(request)), chunk)
               : NULL;
    const ucc_status_t status =
        from ? staging->mc->copy(dst->base + gpu->done, from, chunk->bytes, 0) : UCC_OK;
    gpu->done += from ? chunk->bytes : 0;
    if (status == UCC_OK)
        gpu_say(
            request, gpu,
            (tutti_gpu_packet_t){.kind  = from || (staging && !chunk) ? PACKET_READY : PACKET_HOST,
                                 .bytes = dst->block_bytes});
    return status;
}

static ucc_status_t gpu_finish(const tutti_request_t *request, tutti_gpu_transfer_t *gpu,
                               ucc_status_t status)
{
    if (gpu->units)
        request->team->context->gpu_staging->taken &= ~gpu->units;
    *gpu                                    = (tutti_gpu_transfer_t){0};
    request->transfer->message.core.fetched = false;
    return status;
}

bool tutti_gpu_transfer_suits(const tutti_request_t *request, const tutti_proc_t *to)
{
    /* A triggered post holds a stream, behind which the driver could not allocate or map. */
    return request->call.src.mem_type != UCC_MEMORY_TYPE_HOST &&
           request->call.src.block_bytes >= GPU_LEAST_BYTES && to != request->team->context->self &&
           !request->trigger.engine &&
           request->transfer->message.core.transport->tl->reach == TUTTI_REACH_MACHINE;
}

ucc_status_t tutti_gpu_transfer_test(tutti_request_t *request)
{
    tutti_gpu_transfer_t *gpu    = &request->transfer->gpu;
    ucc_status_t          status = UCC_OK;
    if (!gpu->begun) {
        gpu->begun                              = true;
        request->transfer->message.core.fetched = !gpu_sends(request); /* A recall now fails it. */
        if (gpu_sends(request))
            gpu_listen(request, gpu);
        else
            status = gpu_take_chunk(request, gpu, NULL);
    }
    while (status == UCC_OK && (status = gpu->out.status) == UCC_OK &&
           (status = gpu->in.status) == UCC_OK) {
        const tutti_gpu_packet_t *last = gpu->said.kind > PACKET_CHUNK ? &gpu->said : &gpu->heard;
        if (last->kind == PACKET_GIVEN_UP)
            return tutti_team_error(request->team, UCC_ERR_TIMED_OUT,
                                    "%s fails on rank %u, since rank %u has given it up",
                                    tutti_coll_name(request->call.type),
                                    tutti_job_rank(request->team, request->team->rank),
                                    tutti_job_rank(request->team, gpu_peer(request)));
        if (last->kind > PACKET_CHUNK) {
            request->transfer->message.got_bytes = last->bytes * (last->kind == PACKET_END);
            return gpu_finish(request, gpu, last->kind == PACKET_END ? UCC_OK : TUTTI_PASS);
        }
        status =
            gpu_sends(request) ? gpu_send_chunk(request, gpu) : gpu_take_chunk(request, gpu, last);
    }
    return status;
}

bool tutti_gpu_transfer_has_ended(const tutti_request_t *request)
{
    const tutti_gpu_transfer_t *gpu = &request->transfer->gpu;
    return gpu->in.status == UCC_OK && gpu->heard.kind == PACKET_END;
}

void tutti_gpu_transfer_abort(tutti_request_t *request)
{
    tutti_gpu_transfer_t *gpu     = &request->transfer->gpu;
    ucc_context_h         context = request->team->context;
    if (!gpu->begun)
        return;
    tutti_message_cancel(context, &gpu->in);
    tutti_message_cancel(context, &gpu->out);
    gpu_say(request, gpu, (tutti_gpu_packet_t){.kind = PACKET_GIVEN_UP});
    tutti_message_cancel(context, &gpu->out); /* It has left, unless the peer's inbox is full. */
    gpu_finish(request, gpu, UCC_OK);
}
