/* Gathers a thread's calls into one task for each communicator, and hands those to the workers. */
#include "nccl/comm.h"

#include <stdlib.h>

typedef struct group_part {
    comm_t  *comm;
    task_t  *task;
    uint64_t number; /* Of the task, once it is queued. */
    void    *stream; /* Of its first op. */
} group_part_t;

static _Thread_local struct {
    unsigned      depth;
    ncclResult_t  spoiled; /* By a call that was refused. */
    group_part_t *parts;
    size_t        n_parts;
} group;

#define GROUP_EACH_PART(part) \
    for (group_part_t *part = group.parts; part && part < group.parts + group.n_parts; part++)
#define GROUP_EACH_OP(op, task) for (op_t *op = (task)->ops; op < (task)->ops + (task)->n_ops; op++)

ncclResult_t ncclGroupStart(void)
{
    group.depth++;
    return ncclSuccess;
}

static task_t *group_task(comm_t *comm)
{
    GROUP_EACH_PART (part) {
        if (part->comm == comm)
            return part->task;
    }
    group_part_t *parts = reallocarray(group.parts, group.n_parts + 1, sizeof(*parts));
    if (parts)
        group.parts = parts;
    task_t *task = parts ? calloc(1, sizeof(*task)) : NULL;
    if (task) {
        task->comm             = comm_share(comm);
        parts[group.n_parts++] = (group_part_t){.comm = comm_share(comm), .task = task};
    }
    return task;
}

static bool group_make_room(task_t *task)
{
    if (task->n_ops < task->room)
        return true;
    op_t *ops = reallocarray(task->ops, 2 * task->room + 1, sizeof(*ops));
    if (ops) {
        task->ops  = ops;
        task->room = 2 * task->room + 1;
    }
    return ops;
}

static bool group_op_has_stream(const op_t *op)
{
    return op->kind <= OP_COPY;
}

ncclResult_t group_add(comm_t *comm, const op_t *op)
{
    task_t *task = group_task(comm);
    if (!task || !group_make_room(task))
        return error_result(error_no_memory("a group's calls"));
    task->ops[task->n_ops++] = *op;
    task->one_stream         = (task->n_ops == 1 || task->one_stream) && comm->blocking &&
                       group_op_has_stream(op) && op->stream == task->ops[0].stream;
    if (op->child)
        comm_share(op->child);
    return ncclSuccess;
}

/* Turns each send to the rank itself, and the receive that it meets, into copies. */
static ucc_status_t group_match_own_messages(task_t *task)
{
    const op_t *end = task->ops + task->n_ops;
    GROUP_EACH_OP (op, task) {
        if ((op->kind != OP_SEND && op->kind != OP_RECV) || op->peer != task->comm->rank)
            continue;
        op_t *other = op;
        while (other < end && (other->kind != (op->kind == OP_SEND ? OP_RECV : OP_SEND) ||
                               other->peer != op->peer))
            other++;
        if (other == end || other->src_bytes != op->src_bytes)
            return tutti_fail(
                ERROR_USAGE,
                "%s: rank %u names itself, and its group has no %s of %zu bytes for that", op->name,
                op->peer, op->kind == OP_SEND ? "ncclRecv" : "ncclSend", op->src_bytes);
        /* The later one copies, since both streams have got there by then. */
        void *from                  = (op->kind == OP_SEND ? op : other)->args.src.info.buffer;
        other->copy_to              = (op->kind == OP_SEND ? other : op)->args.src.info.buffer;
        other->args.src.info.buffer = from;
        op->copy_to                 = op->args.src.info.buffer;
        op->kind = other->kind = OP_COPY;
    }
    return UCC_OK;
}

static ucc_status_t group_prepare(void)
{
    ucc_status_t status;
    GROUP_EACH_PART (part) {
        if ((status = group_match_own_messages(part->task)) != UCC_OK)
            return status;
    }
    GROUP_EACH_PART (part) {
        GROUP_EACH_OP (op, part->task) {
            const device_t *device = &part->comm->device;
            if (part->task->one_stream && op > part->task->ops)
                op->after = op[-1].after;
            else if (group_op_has_stream(op) && device->context &&
                     (status = device_mark(device, op->stream, &op->after)) != UCC_OK)
                return status;
        }
    }
    return UCC_OK;
}

/* Nothing has run, so only a communicator that the group was to make is lost. */
static void group_discard(void)
{
    GROUP_EACH_PART (part) {
        if (!part->comm->ready)
            comm_fail(part->comm, ERROR_USAGE, "the group that was to make it had a bad call");
        task_free(part->task);
    }
}

static void group_await(const group_part_t *part)
{
    const tutti_mark_t end = comm_await(part->comm, part->number);
    const ucc_status_t status =
        end.word ? device_follow(&part->comm->device, part->stream, &end) : UCC_OK;
    if (status != UCC_OK)
        comm_fail(part->comm, status, tutti_last_error());
}

/* No task is awaited until all are queued, since one thread may drive several ranks. */
static ncclResult_t group_launch(void)
{
    const ucc_status_t status = group_prepare();
    ncclResult_t       result = error_result(status);
    if (status == ERROR_USAGE) {
        group_discard();
        return result;
    }
    GROUP_EACH_PART (part) {
        if (status != UCC_OK) /* Other ranks may have been luckier, and must not wait for us. */
            comm_fail(part->comm, status, ncclGetLastError(NULL));
        part->stream = part->task->n_ops ? part->task->ops[0].stream : NULL;
        part->number = comm_queue(part->comm, part->task);
    }
    GROUP_EACH_PART (part) {
        if (part->comm->blocking)
            group_await(part);
        const ncclResult_t state = comm_state(part->comm);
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
    if ((result = group.spoiled) == ncclSuccess)
        result = group_launch();
    else
        group_discard();
    GROUP_EACH_PART (part)
        comm_drop(part->comm);
    free(group.parts);
    group.parts   = NULL;
    group.n_parts = 0;
    group.spoiled = ncclSuccess;
    return result;
}

static ncclResult_t group_refuse_end(const char *caller)
{
    return error_result(tutti_fail(ERROR_USAGE, "%s: no group is open in this thread", caller));
}

ncclResult_t ncclGroupEnd(void)
{
    return group.depth ? group_end(ncclSuccess) : group_refuse_end(__func__);
}

ncclResult_t ncclGroupSimulateEnd(void *estimate)
{
    (void)estimate;
    if (!group.depth)
        return group_refuse_end(__func__);
    return group_end(error_result(
        tutti_fail(ERROR_USAGE, "%s: Tutti does not estimate a group's time", __func__)));
}
