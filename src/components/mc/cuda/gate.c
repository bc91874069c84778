/* Holds a caller's stream back: it writes a pinned word when it gets there, and waits on another.
 */
#include "components/mc/cuda/gpu.h"

#include <stdlib.h>

#define GATE_HOLDS_A_PAGE 64
#define GATE_CONNECTIONS  8 /* The driver's default for CUDA_DEVICE_MAX_CONNECTIONS. */

struct tutti_gate {
    cuda_context_t *context;
    CUstream        stream;
    unsigned        connections;
    unsigned        holds; /* Under the context's lock. */
};

/* It lies in pinned memory, and is used again and again, so its words count its turns. */
struct tutti_hold {
    _Alignas(64) uint64_t reached; /* Written by the stream. */
    uint64_t      released;        /* Awaited by the stream. */
    uint64_t      turn;
    tutti_gate_t *gate;
    SLIST_ENTRY(tutti_hold) entry;
};

static unsigned gate_connections(void)
{
    const char *text   = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    const long  stated = text ? strtol(text, NULL, 10) : 0;
    return stated > 0 ? (unsigned)stated : GATE_CONNECTIONS;
}

ucc_status_t cuda_gate_open(void *stream, tutti_gate_t **opened)
{
    CUcontext       owner;
    cuda_context_t *context;
    ucc_status_t    status;
    if ((status = CUDA_CALL(cuStreamGetCtx, stream, &owner)) != UCC_OK ||
        (status = cuda_context_find(owner, -1, &context)) != UCC_OK)
        return status;
    const CUstreamCaptureMode mode = cuda_context_enter(context);
    status                         = cuda_context_load(context);
    cuda_context_leave(mode);
    if (status != UCC_OK)
        return status;
    if (!(*opened = malloc(sizeof(**opened))))
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for an execution engine");
    **opened =
        (tutti_gate_t){.context = context, .stream = stream, .connections = gate_connections()};
    return UCC_OK;
}

void cuda_gate_close(tutti_gate_t *gate)
{
    free(gate);
}

static bool gate_hold_reached(const tutti_hold_t *hold)
{
    return __atomic_load_n(&hold->reached, __ATOMIC_ACQUIRE) == hold->turn;
}

/* A hold that was released early is still to be written by its stream, and so is passed over. */
static tutti_hold_t *gate_spare_hold(cuda_context_t *context)
{
    tutti_hold_t *hold = SLIST_FIRST(&context->spare_holds);
    while (hold && !gate_hold_reached(hold))
        hold = SLIST_NEXT(hold, entry);
    if (hold)
        return hold;
    if (CUDA_CALL(cuMemHostAlloc, (void **)&hold, GATE_HOLDS_A_PAGE * sizeof(*hold),
                  CU_MEMHOSTALLOC_DEVICEMAP) != UCC_OK)
        return NULL;
    for (unsigned i = 0; i < GATE_HOLDS_A_PAGE; i++) {
        hold[i] = (tutti_hold_t){0};
        SLIST_INSERT_HEAD(&context->spare_holds, &hold[i], entry);
    }
    return SLIST_FIRST(&context->spare_holds);
}

static ucc_status_t gate_check(const tutti_gate_t *gate)
{
    const ucc_status_t status = cuda_refuse_capture(gate->stream);
    if (status != UCC_OK)
        return status;
    /* A held stream blocks its hardware queue, and the collective itself needs one more. */
    if (!gate->holds && gate->context->held_streams + 2 > gate->connections)
        return tutti_fail(UCC_ERR_NO_RESOURCE,
                          "triggered posts on %u stream(s) at once need "
                          "CUDA_DEVICE_MAX_CONNECTIONS of at least %u, and it is %u",
                          gate->context->held_streams + 1, gate->context->held_streams + 2,
                          gate->connections);
    return UCC_OK;
}

static ucc_status_t gate_enqueue(tutti_gate_t *gate, tutti_hold_t **taken)
{
    tutti_hold_t *hold = gate_spare_hold(gate->context);
    if (!hold)
        return UCC_ERR_NO_MEMORY;
    CUstreamBatchMemOpParams steps[] = {
        cuda_step_write((CUdeviceptr)&hold->reached, hold->turn + 1),
        cuda_step_wait((CUdeviceptr)&hold->released, hold->turn + 1)};
    const ucc_status_t status = CUDA_CALL(cuStreamBatchMemOp, gate->stream, 2, steps, 0);
    if (status != UCC_OK)
        return status;
    SLIST_REMOVE(&gate->context->spare_holds, hold, tutti_hold, entry);
    hold->turn++;
    hold->gate = gate;
    gate->context->held_streams += gate->holds++ == 0;
    *taken = hold;
    return UCC_OK;
}

ucc_status_t cuda_gate_hold(tutti_gate_t *gate, tutti_hold_t **taken, tutti_mark_t *mark)
{
    cuda_context_t *context = gate->context;
    if (!cuda_context_alive(context))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "the execution engine's CUDA context has ended");
    pthread_mutex_lock(&context->lock);
    const CUstreamCaptureMode mode   = cuda_context_enter(context);
    ucc_status_t              status = gate_check(gate);
    if (status == UCC_OK && (status = gate_enqueue(gate, taken)) == UCC_OK)
        *mark = (tutti_mark_t){&(*taken)->reached, (*taken)->turn, context};
    cuda_context_leave(mode);
    pthread_mutex_unlock(&context->lock);
    return status;
}

void cuda_hold_release(tutti_hold_t *hold)
{
    tutti_gate_t   *gate    = hold->gate;
    cuda_context_t *context = gate->context;
    __atomic_store_n(&hold->released, hold->turn, __ATOMIC_RELEASE);
    pthread_mutex_lock(&context->lock);
    SLIST_INSERT_HEAD(&context->spare_holds, hold, entry);
    context->held_streams -= --gate->holds == 0;
    pthread_mutex_unlock(&context->lock);
    cuda_context_release_postponed(context);
}
