/* Gathers a thread's calls, and runs them together when its group ends. */
#include "nccl/group.h"

#include "utils/elements.h"

#include <math.h>
#include <stdlib.h>

typedef struct group_call {
    comm_t        *comm;
    op_t           op;    /* Its `name` is NULL if there is none, */
    setup_args_t   setup; /* and so is this one's `caller`. */
    tutti_mark_t   after;
    bool           entered;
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
        if (!call->op.name || !call->comm->device.context)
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

static ucc_status_t group_post(group_call_t *call)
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
    if (status == UCC_OK)
        status = tutti_collective_post_after(call->request, &call->after);
    return status == UCC_OK ? tutti_request_detach(call->request) : status;
}

/* As in NCCL, each stream that the group has on a communicator waits for all its ops there. */
static ucc_status_t group_wait(const group_call_t *call)
{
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
        if (call->setup.caller)
            setup_start(&call->setup);
        else if ((call->entered = call->op.name && comm_enter(call->comm)) &&
                 (status = group_post(call)) != UCC_OK)
            comm_fail(call->comm, status, call->op.name, tutti_last_error());
    }
    GROUP_EACH(call)
    {
        if (call->request && call->comm->blocking && (status = group_wait(call)) != UCC_OK)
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
