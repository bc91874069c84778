/* Runs a task's ops as requests, in the worker's thread.
 *
 * A small message is a bcast on an active set of two. Such calls go through the host, so a large
 * one is an ordinary bcast on a team of two instead, which is made at first need. A barrier on the
 * set goes before it: that keeps the order, and fails if the peer's message is a small one. */
#include "nccl/comm.h"

#include <stdlib.h>

/* tl/cuda leaves the host's transports at the same size, by default. */
#define TASK_LARGE_MESSAGE ((size_t)512 << 10)

/* ---- Requests and teams ---- */

static ucc_status_t op_post(op_t *op, ucc_team_h team, ucc_coll_args_t args)
{
    const ucc_status_t status = ucc_collective_init(&args, &op->request, team);
    if (status != UCC_OK)
        return status;
    return op->kind == OP_COLLECTIVE ? tutti_collective_post_after(op->request, &op->after)
                                     : ucc_collective_post(op->request);
}

/* A request that has failed stays, for its text. */
static ucc_status_t op_test(op_t *op)
{
    const ucc_status_t status = op->request ? ucc_collective_test(op->request) : UCC_OK;
    if (op->request && status == UCC_OK) {
        ucc_collective_finalize(op->request);
        op->request = NULL;
    }
    return status;
}

static ucc_status_t lane_post_team(lane_t *lane, const comm_t *comm, uint32_t *endpoints,
                                   uint32_t size, uint64_t id)
{
    const ucc_team_params_t params = {.mask = UCC_TEAM_PARAM_FIELD_EP_MAP | UCC_TEAM_PARAM_FIELD_ID,
                                      .ep_map = {.type   = UCC_EP_MAP_ARRAY,
                                                 .ep_num = size,
                                                 .array  = {endpoints, sizeof(uint32_t)}},
                                      .id     = id};
    const ucc_status_t      status =
        ucc_team_create_post(&comm->worker->context, 1, &params, &lane->team);
    /* From its first step on, our peers see it if we abort the team. */
    if (status == UCC_OK)
        ucc_context_progress(comm->worker->context);
    return status;
}

static size_t comm_lanes(const comm_t *comm)
{
    return 1 + (comm->pairs ? 2 * (size_t)comm->size : 0);
}

static lane_t *comm_lane(comm_t *comm, size_t index)
{
    return index ? &comm->pairs[index - 1] : &comm->main;
}

void task_close_teams(comm_t *comm)
{
    for (size_t i = 0; i < comm_lanes(comm); i++) {
        if (comm_lane(comm, i)->team)
            ucc_team_destroy(comm_lane(comm, i)->team);
    }
    free(comm->pairs);
}

/* ---- Making communicators ---- */

static ucc_status_t join_context(comm_t *comm)
{
    worker_t *worker = comm->worker;
    client_t  client = {
         .id = worker->id, .rank = comm->rank, .size = comm->size, .cancelled = &comm->failed};
    const ucc_context_params_t params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB,
                                         .oob  = client_open(&client)};
    ucc_context_config_h       config;
    ucc_status_t               status = ucc_context_config_read(worker->lib, NULL, &config);
    if (status != UCC_OK) {
        client_decline(&client.id, client.rank, client.size);
        return status;
    }
    status = ucc_context_create(worker->lib, &params, config, &worker->context);
    if (status != UCC_OK)
        comm_fail(comm, status, client.status ? client.error : tutti_last_error());
    ucc_context_config_release(config);
    client_close(&client);
    return status;
}

static ucc_status_t join_start(comm_t *comm)
{
    const ucc_status_t status = comm->worker->context ? UCC_OK : join_context(comm);
    return status == UCC_OK
               ? lane_post_team(&comm->main, comm, comm->endpoints, comm->size, comm->id)
               : status;
}

static ucc_status_t join_test(comm_t *comm)
{
    const ucc_status_t status = ucc_team_create_test(comm->main.team);
    comm->ready               = status == UCC_OK;
    return status;
}

static ucc_status_t split_start(comm_t *comm, op_t *op)
{
    const size_t bytes = sizeof(ballot_t);
    if (!(op->ballots = calloc(comm->size, bytes)))
        return error_no_memory("a split");
    op->ballot.rank = comm->rank;
    return op_post(op, comm->main.team,
                   (ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_ALLGATHER,
                                     .src.info  = {&op->ballot, bytes, UCC_DT_UINT8},
                                     .dst.info  = {op->ballots, comm->size * bytes, UCC_DT_UINT8}});
}

static int split_compare(const void *a, const void *b)
{
    const ballot_t *left = a, *right = b;
    if (left->key != right->key)
        return left->key < right->key ? -1 : 1;
    return left->rank < right->rank ? -1 : 1;
}

/* The child's own task waits for its endpoints. */
static ucc_status_t split_count(const comm_t *comm, op_t *op)
{
    comm_t *child = op->child;
    if (!child)
        return UCC_OK;
    if (!(child->endpoints = calloc(comm->size, sizeof(*child->endpoints))))
        return error_no_memory("a split");
    qsort(op->ballots, comm->size, sizeof(*op->ballots), split_compare);
    for (const ballot_t *ballot = op->ballots; ballot < op->ballots + comm->size; ballot++) {
        if (ballot->rank == comm->rank)
            child->rank = child->size;
        if (ballot->color == op->ballot.color)
            child->endpoints[child->size++] = comm->endpoints[ballot->rank];
    }
    return UCC_OK;
}

/* ---- Messages ---- */

static uint32_t message_sender(const comm_t *comm, const op_t *op)
{
    return op->kind == OP_SEND ? comm->rank : op->peer;
}

static uint32_t message_receiver(const comm_t *comm, const op_t *op)
{
    return op->kind == OP_SEND ? op->peer : comm->rank;
}

static ucc_status_t message_start(comm_t *comm, op_t *op, lane_t *lane)
{
    const uint32_t  from = message_sender(comm, op), to = message_receiver(comm, op);
    ucc_coll_args_t args = op->args;

    if (op->src_bytes < TASK_LARGE_MESSAGE) {
        args.root = from;
    } else {
        uint32_t           pair[] = {comm->endpoints[from], comm->endpoints[to]};
        const ucc_status_t status =
            lane->team ? UCC_OK : lane_post_team(lane, comm, pair, 2, ~comm->id);
        if (status != UCC_OK)
            return status;
        args     = (ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BARRIER};
        op->step = OP_PREPARING;
    }
    args.mask              = UCC_COLL_ARGS_FIELD_ACTIVE_SET;
    args.active_set.start  = from;
    args.active_set.stride = (int64_t)to - from;
    args.active_set.size   = 2;
    return op_post(op, comm->main.team, args);
}

static ucc_status_t message_post_large(op_t *op, const lane_t *lane)
{
    const ucc_status_t status = ucc_team_create_test(lane->team);
    if (status != UCC_OK)
        return status;
    op->step = OP_RUNNING;
    return op_post(op, lane->team, op->args);
}

/* ---- Ops ---- */

static ucc_status_t collective_start(comm_t *comm, op_t *op)
{
    void       **src    = &op->args.src.info.buffer;
    ucc_status_t status = UCC_OK;
    if (op->copy_to) {
        status = local_copy(op->copy_to, *src, op->src_bytes);
        *src   = op->copy_to;
    } else if (op->scalar.bytes) {
        status = local_multiply(&comm->products, &op->scalar, *src, op->src_bytes);
        *src   = comm->products.base;
    }
    return status == UCC_OK ? op_post(op, comm->main.team, op->args) : status;
}

static ucc_status_t op_start(comm_t *comm, op_t *op, lane_t *lane)
{
    op->step = OP_RUNNING;
    switch (op->kind) {
    case OP_COLLECTIVE:
        return collective_start(comm, op);
    case OP_SEND:
    case OP_RECV:
        return message_start(comm, op, lane);
    case OP_COPY:
        return local_copy(op->copy_to, op->args.src.info.buffer, op->src_bytes);
    case OP_SPLIT:
        return split_start(comm, op);
    case OP_JOIN:
        return join_start(comm);
    default:
        return UCC_OK;
    }
}

static bool op_is_message(const op_t *op)
{
    return op->kind == OP_SEND || op->kind == OP_RECV;
}

/* Only the library's own calls can follow a mark. */
static bool op_needs_its_stream_done(const op_t *op)
{
    return op->kind != OP_COLLECTIVE || op->scalar.bytes ||
           (op->copy_to && op->copy_to != op->args.src.info.buffer);
}

/* The next op may then start, unless it would overwrite this one's products. */
static void op_look_for_end(comm_t *comm, op_t *op)
{
    tutti_mark_t end;
    if (op->kind == OP_COLLECTIVE && op->step == OP_RUNNING && !op->scalar.bytes &&
        tutti_collective_end_mark(op->request, &end) == UCC_OK && end.word) {
        op->step        = OP_ON_GPU;
        comm->main.user = NULL;
        comm->last_end  = end;
    }
}

static ucc_status_t op_advance(comm_t *comm, op_t *op)
{
    ucc_status_t status;
    if (op_is_message(op) && !comm->pairs &&
        !(comm->pairs = calloc(2 * (size_t)comm->size, sizeof(*comm->pairs))))
        return error_no_memory("a communicator's messages");
    lane_t *lane =
        op_is_message(op) ? &comm->pairs[2 * op->peer + (op->kind == OP_SEND)] : &comm->main;

    if (op->step == OP_NEW) {
        if (lane->user && lane->user != op)
            return UCC_INPROGRESS;
        lane->user = op;
        if ((op_needs_its_stream_done(op) && (status = tutti_mark_test(&op->after)) != UCC_OK) ||
            (status = op_start(comm, op, lane)) != UCC_OK)
            return status;
    }
    op_look_for_end(comm, op);
    if ((status = op->kind == OP_JOIN ? join_test(comm) : op_test(op)) != UCC_OK)
        return status;
    if (op->step == OP_PREPARING)
        return (status = message_post_large(op, lane)) == UCC_OK ? UCC_INPROGRESS : status;
    if (op->kind == OP_SPLIT && (status = split_count(comm, op)) != UCC_OK)
        return status;
    if (lane->user == op)
        lane->user = NULL;
    op->step = OP_DONE;
    return UCC_OK;
}

static void op_fail(comm_t *comm, const op_t *op, ucc_status_t status)
{
    const bool  ran   = op->request && ucc_collective_test(op->request) < 0;
    const char *cause = ran ? tutti_request_error(op->request) : tutti_last_error();
    char        text[ERROR_TEXT_BYTES];
    if (op_is_message(op))
        snprintf(text, sizeof(text), "%s from rank %u to rank %u: %s", op->name,
                 message_sender(comm, op), message_receiver(comm, op), cause);
    else
        snprintf(text, sizeof(text), "%s: %s", op->name, cause);
    comm_fail(comm, status, text);
}

/* ---- Tasks ---- */

/* The error's text no longer changes, so it needs no lock. */
static task_state_t task_cancel(task_t *task)
{
    comm_t *comm  = task->comm;
    bool    quiet = true;
    for (size_t i = 0; i < comm_lanes(comm); i++) {
        lane_t *lane = comm_lane(comm, i);
        lane->user   = NULL;
        if (lane->team && tutti_team_abort(lane->team, comm->error) == UCC_INPROGRESS)
            quiet = false;
    }
    if (!quiet)
        return TASK_WAITING;
    for (op_t *op = task->ops; op < task->ops + task->n_ops; op++) {
        if (op->request)
            ucc_collective_finalize(op->request);
        op->request = NULL;
    }
    return TASK_ENDED;
}

task_state_t task_advance(task_t *task)
{
    comm_t *comm = task->comm;
    bool    open = false, needs_us = false, moved = false;

    if (comm->failed)
        return task_cancel(task);
    if (!comm->endpoints) /* Its parent's split has yet to end. */
        return TASK_WAITING;
    for (op_t *op = task->ops; op < task->ops + task->n_ops; op++) {
        const op_step_t    before = op->step;
        const ucc_status_t status = before == OP_DONE ? UCC_OK : op_advance(comm, op);
        if (status < 0) {
            op_fail(comm, op, status);
            return task_cancel(task);
        }
        open |= status == UCC_INPROGRESS;
        needs_us |= op->step < OP_ON_GPU;
        moved |= op->step != before;
    }
    return !open ? TASK_ENDED : !needs_us ? TASK_ON_GPU : moved ? TASK_MOVED : TASK_WAITING;
}

void task_free(task_t *task)
{
    for (op_t *op = task->ops; op < task->ops + task->n_ops; op++) {
        if (op->child && op->step != OP_DONE && task->comm->failed)
            comm_fail(op->child, task->comm->status, task->comm->error);
        if (op->child)
            comm_drop(op->child);
        free(op->ballots);
    }
    comm_drop(task->comm);
    free(task->ops);
    free(task);
}
