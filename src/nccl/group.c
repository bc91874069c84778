/* Gathers a thread's calls, and runs them together when its group ends. */
#include "nccl/group.h"

#include "utils/elements.h"

#include <ucc/api/tutti_mc.h>

#include <math.h>
#include <stdlib.h>

typedef struct group_call {
    comm_t        *comm;
    op_t           op;    /* There is none if its `name` is NULL. */
    setup_args_t   setup; /* There is none if its `caller` is NULL. */
    tutti_mark_t   after;
    bool           entered, started;
    bool           enqueues;
    bool           aside; /* It is enqueued on its communicator's side stream. */
    ucc_coll_req_h request;
} group_call_t;

static _Thread_local struct {
    unsigned      depth;
    ncclResult_t  spoiled; /* By a call that was refused. */
    group_call_t *calls;
    size_t        n_calls;
} group;

#define GROUP_EACH(call) \
    for (group_call_t *call = group.calls; call && call < group.calls + group.n_calls; call++)

ncclResult_t ncclGroupStart(void)
{
    group.depth++;
    return ncclSuccess;
}

ncclResult_t group_add(comm_t *comm, const op_t *op, const setup_args_t *setup)
{
    group_call_t *calls = reallocarray(group.calls, group.n_calls + 1, sizeof(*calls));
    if (!calls)
        return error_result(error_no_memory("a group's calls"));
    group.calls            = calls;
    calls[group.n_calls++] = (group_call_t){.comm  = comm_share(comm),
                                            .op    = op ? *op : (op_t){0},
                                            .setup = setup ? *setup : (setup_args_t){0}};
    return ncclSuccess;
}

static bool group_names_itself(const group_call_t *call)
{
    return call->op.kind != OP_COLLECTIVE && call->op.args.root == call->comm->rank;
}

/* No later call could match a message of a rank to itself, since this one waits for it. */
static ucc_status_t group_check_own_message(const group_call_t *call)
{
    const op_t *op      = &call->op;
    long        surplus = 0;
    GROUP_EACH(other)
    {
        if (other->comm == call->comm && group_names_itself(other) &&
            other->op.src_bytes == op->src_bytes)
            surplus += other->op.kind == op->kind ? 1 : -1;
    }
    if (surplus <= 0)
        return UCC_OK;
    return tutti_fail(
        ERROR_USAGE, "%s: rank %u names itself, and its group has no %s of %zu bytes for that",
        op->name, call->comm->rank, op->kind == OP_SEND ? "ncclRecv" : "ncclSend", op->src_bytes);
}

static ucc_status_t group_prepare(void)
{
    const group_call_t *marked = NULL;
    ucc_status_t        status;
    GROUP_EACH(call)
    {
        if (group_names_itself(call) && (status = group_check_own_message(call)) != UCC_OK)
            return status;
        if (!call->op.name || !call->comm->device.context || call->comm->can_enqueue)
            continue;
        if (marked && marked->comm == call->comm && marked->op.stream == call->op.stream)
            call->after = marked->after;
        else if ((status = device_mark(&call->comm->device, call->op.stream, &call->after)) !=
                 UCC_OK)
            return status;
        marked = call;
    }
    return UCC_OK;
}

/* The library takes a factor from the host, and one of a narrow float as a float. */
static ucc_status_t group_premultiply(const group_call_t *call, scalar_t *scalar)
{
    static float (*const widen[ncclNumTypes])(const char *) = {[ncclFloat16]    = load_f16,
                                                               [ncclBfloat16]   = load_bf16,
                                                               [ncclFloat8e4m3] = load_e4m3,
                                                               [ncclFloat8e5m2] = load_e5m2};
    const ucc_status_t status                               = scalar->address
                                                                  ? device_read(&call->comm->device, call->op.stream,
                                                                                &scalar->value, scalar->address, scalar->bytes)
                                                                  : UCC_OK;
    const float wide = widen[scalar->type] ? widen[scalar->type]((const char *)&scalar->value) : 0;
    return status == UCC_OK
               ? tutti_collective_premultiply(
                     call->request, widen[scalar->type] ? (const void *)&wide : &scalar->value)
               : status;
}

/* To enqueue a collective behind one that is posted, we would have to wait for the peers. */
static bool group_follows_post(const group_call_t *call)
{
    for (const group_call_t *other = call; call->op.kind == OP_COLLECTIVE && other-- > group.calls;)
        if (other->entered && other->comm == call->comm && other->op.kind == OP_COLLECTIVE)
            return !other->enqueues;
    return false;
}

/* Makes its request, and finds out which way that goes. */
static ucc_status_t group_init(group_call_t *call)
{
    op_t                       *op      = &call->op;
    const tutti_transfer_args_t message = {.buffer   = op->args.src.info.buffer,
                                           .bytes    = op->src_bytes,
                                           .mem_type = UCC_MEMORY_TYPE_UNKNOWN,
                                           .rank     = (uint32_t)op->args.root,
                                           .tag      = op->tag,
                                           .exact    = true};
    ucc_team_h                  team    = call->comm->team;
    ucc_status_t status = op->kind == OP_SEND ? tutti_send_init(&message, &call->request, team)
                          : op->kind == OP_RECV
                              ? tutti_recv_init(&message, &call->request, team)
                              : ucc_collective_init(&op->args, &call->request, team);
    if (status == UCC_OK && op->scalar.bytes)
        status = group_premultiply(call, &op->scalar);
    if (status != UCC_OK || !call->comm->can_enqueue)
        return status;
    tutti_advice_t advice = TUTTI_ADVICE_POST;
    status                = device_prepare(&call->comm->device, call->request, op->stream, &advice);
    if (status < 0 && status != UCC_ERR_NOT_SUPPORTED)
        return status;
    if ((call->enqueues = advice != TUTTI_ADVICE_POST && !group_follows_post(call))) {
        call->comm->has_enqueued = true;
        return UCC_OK;
    }
    return device_mark(&call->comm->device, op->stream, &call->after);
}

/* A communicator's calls run on one stream, and must not wait there behind another's. */
static bool group_needs_side(const group_call_t *call)
{
    GROUP_EACH(other)
    {
        if (other->enqueues && other->comm->device.context == call->comm->device.context &&
            (other->comm == call->comm) != (other->op.stream == call->op.stream))
            return true;
    }
    return false;
}

static ucc_status_t group_fork(group_call_t *call)
{
    if (!call->enqueues || call->aside || !group_needs_side(call))
        return UCC_OK;
    GROUP_EACH(other)
    {
        other->aside |= other->enqueues && other->comm == call->comm;
    }
    ucc_status_t status = UCC_OK;
    GROUP_EACH(other)
    {
        if (status == UCC_OK && other->aside && other->comm == call->comm)
            status = device_join(&call->comm->device, &call->comm->side, other->op.stream, false);
    }
    return status;
}

static ucc_status_t group_enqueue(const group_call_t *call, const ucc_coll_req_h *requests,
                                  size_t count)
{
    return device_enqueue(&call->comm->device, requests, count,
                          call->aside ? call->comm->side.stream : call->op.stream);
}

static ucc_status_t group_post(group_call_t *call)
{
    if (call->enqueues)
        return call->op.kind == OP_COLLECTIVE ? group_enqueue(call, &call->request, 1) : UCC_OK;
    const ucc_status_t status = tutti_collective_post_after(call->request, &call->after);
    return status == UCC_OK ? tutti_request_detach(call->request) : status;
}

static bool group_enqueues_message(const group_call_t *call, const comm_t *comm)
{
    return call->enqueues && call->op.kind != OP_COLLECTIVE && call->comm == comm;
}

/* The first message of a communicator takes the others along. */
static ucc_status_t group_enqueue_messages(group_call_t *call)
{
    if (!group_enqueues_message(call, call->comm))
        return UCC_OK;
    for (const group_call_t *other = call; other-- > group.calls;)
        if (group_enqueues_message(other, call->comm))
            return UCC_OK;
    ucc_coll_req_h *requests = calloc(group.n_calls, sizeof(ucc_coll_req_h));
    size_t          count    = 0;
    if (!requests)
        return error_no_memory("a group's messages");
    GROUP_EACH(other)
    {
        if (group_enqueues_message(other, call->comm))
            requests[count++] = other->request;
    }
    const ucc_status_t status = group_enqueue(call, requests, count);
    free(requests);
    return status;
}

static ucc_status_t group_join(group_call_t *call)
{
    return call->aside ? device_join(&call->comm->device, &call->comm->side, call->op.stream, true)
                       : UCC_OK;
}

static void group_take_step(ucc_status_t (*step)(group_call_t *))
{
    ucc_status_t status;
    GROUP_EACH(call)
    {
        if (call->entered && !call->comm->failed && (status = step(call)) != UCC_OK)
            comm_fail(call->comm, status, call->op.name, tutti_last_error());
    }
}

static bool group_has_host_memory(const group_call_t *call)
{
    void *const      buffers[] = {call->op.args.src.info.buffer, call->op.args.dst.info.buffer};
    tutti_mem_attr_t attr;
    for (unsigned i = 0; i < 2; i++)
        if (buffers[i] && tutti_mem_query(buffers[i], 1, &attr) == UCC_OK &&
            attr.type == UCC_MEMORY_TYPE_HOST)
            return true;
    return false;
}

/* An enqueued op is awaited only for host memory, which a program may read as soon as we return.
 * For a posted one, as in NCCL, each stream that the group has on its communicator waits too. */
static ucc_status_t group_wait(const group_call_t *call)
{
    if (call->enqueues)
        return group_has_host_memory(call) ? tutti_team_wait(call->comm->team, INFINITY) : UCC_OK;
    tutti_mark_t end;
    const op_t  *last   = NULL;
    ucc_status_t status = tutti_request_wait_end_mark(call->request, INFINITY, &end);
    if (status != UCC_OK) /* The first failure ends the others, and says why. */
        return tutti_team_wait(call->comm->team, INFINITY);
    if (!end.word)
        return UCC_OK;
    GROUP_EACH(other)
    {
        if (status == UCC_OK && other->comm == call->comm && other->op.name &&
            (!last || last->stream != other->op.stream))
            status = device_follow(&call->comm->device, (last = &other->op)->stream, &end);
    }
    return status;
}

/* Nothing is awaited until all is posted, since one thread may drive several ranks. */
static ncclResult_t group_run(void)
{
    ncclResult_t result = ncclSuccess;
    ucc_status_t status;
    GROUP_EACH(call)
    {
        call->entered = call->op.name && comm_enter(call->comm);
    }
    group_take_step(group_init);
    group_take_step(group_fork);
    GROUP_EACH(call)
    {
        if (call->setup.caller)
            setup_start(&call->setup);
        else if ((call->started = call->entered && !call->comm->failed) &&
                 (status = group_post(call)) != UCC_OK)
            comm_fail(call->comm, status, call->op.name, tutti_last_error());
    }
    group_take_step(group_enqueue_messages);
    group_take_step(group_join);
    GROUP_EACH(call)
    {
        if (call->started && call->comm->blocking && (status = group_wait(call)) != UCC_OK)
            comm_fail(call->comm, status, call->op.name, tutti_last_error());
        if (call->request)
            ucc_collective_finalize(call->request);
        if (call->entered)
            comm_leave(call->comm);
    }
    GROUP_EACH(call)
    {
        if (!call->op.name && call->comm->blocking)
            comm_drain(call->comm);
        const ncclResult_t state = comm_state(call->comm);
        if (result == ncclSuccess || (result == ncclInProgress && state != ncclSuccess))
            result = state;
    }
    return result;
}

ncclResult_t group_end(ncclResult_t result)
{
    if (group.spoiled == ncclSuccess)
        group.spoiled = result;
    if (--group.depth)
        return result;
    const ucc_status_t status = group.spoiled == ncclSuccess ? group_prepare() : ERROR_USAGE;
    result                    = group.spoiled != ncclSuccess ? group.spoiled
                                : status != UCC_OK           ? error_result(status)
                                                             : group_run();
    GROUP_EACH(call)
    {
        /* A bad call loses only a communicator that the group was to make. After any other error,
         * ranks that were luckier must not wait for us. */
        if (status != UCC_OK && (status != ERROR_USAGE || !call->comm->ready))
            comm_fail(call->comm, status, "its group could not start", ncclGetLastError(NULL));
        comm_drop(call->comm);
    }
    free(group.calls);
    group.calls   = NULL;
    group.n_calls = 0;
    group.spoiled = ncclSuccess;
    return result;
}

ncclResult_t group_refuse(const char *what)
{
    ncclGroupStart();
    return group_end(error_result(tutti_fail(ERROR_USAGE, "Tutti does not have %s", what)));
}

NCCL_DEFINE(ncclGroupEnd, void)
{
    return group.depth ? group_end(ncclSuccess)
                       : error_result(tutti_fail(ERROR_USAGE, "%s: no group is open in this thread",
                                                 __func__));
}

NCCL_DEFINE(ncclGroupSimulateEnd, void *estimate)
{
    (void)estimate;
    const ncclResult_t result = group_refuse(__func__);
    return group.depth ? group_end(result) : result;
}
