/* The steps of a set-up: a split's allgather, the context, and the team. */
#include "nccl/setup.h"

#include "nccl/recovery.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

typedef struct split_record {
    int32_t  color, key;
    uint32_t rank;
} split_record_t;

typedef struct setup {
    setup_args_t   args;
    ucc_coll_req_h allgather;
    split_record_t records[]; /* For each of the parent's ranks. */
} setup_t;

static int split_compare(const void *a, const void *b)
{
    const split_record_t *left = a, *right = b;
    if (left->key != right->key)
        return left->key < right->key ? -1 : 1;
    return left->rank < right->rank ? -1 : 1;
}

/* The caller's thread posts it, so that it has its place among the parent's calls. */
static ucc_status_t split_post(setup_t *setup, const comm_t *parent)
{
    split_record_t *ours = &setup->records[parent->rank];
    ucc_coll_args_t args = {
        .coll_type = UCC_COLL_TYPE_ALLGATHER,
        .src.info  = {ours, sizeof(*ours), UCC_DT_UINT8},
        .dst.info  = {setup->records, parent->size * sizeof(*ours), UCC_DT_UINT8}};
    *ours = (split_record_t){setup->args.color, setup->args.key, parent->rank};
    return ucc_collective_init_and_post(&args, &setup->allgather, parent->team);
}

static void split_finish(setup_t *setup, comm_t *parent, comm_t *child)
{
    const ucc_status_t status =
        setup->allgather ? tutti_request_wait(setup->allgather, INFINITY) : UCC_OK;
    if (status != UCC_OK)
        comm_fail(parent, status, setup->args.caller, tutti_request_error(setup->allgather));
    if (child && (status != UCC_OK || !setup->allgather))
        comm_fail(child, parent->status, NULL, parent->error);
    if (setup->allgather)
        ucc_collective_finalize(setup->allgather);
    qsort(setup->records, parent->size, sizeof(*setup->records), split_compare);
    for (uint32_t i = 0; i < parent->size && child && !child->failed; i++) {
        if (setup->records[i].rank == parent->rank)
            child->rank = child->size;
        if (setup->records[i].color == setup->args.color)
            child->job_ranks[child->size++] = setup->records[i].rank;
    }
    if (!child || child->failed)
        return;
    /* The number tells apart teams of the same members, which ranks may make in any order. */
    pthread_mutex_lock(&child->lock);
    const ucc_status_t posted = tutti_team_subset_post(parent->team, child->job_ranks, child->size,
                                                       setup->args.number, &child->team);
    if (posted == UCC_OK && child->failed) /* Its peers must hear of that. */
        tutti_team_abort(child->team, child->error);
    pthread_mutex_unlock(&child->lock);
    if (posted != UCC_OK)
        comm_fail(child, posted, setup->args.caller, tutti_last_error());
    for (uint32_t rank = 0; rank < child->size; rank++)
        child->job_ranks[rank] = parent->job_ranks[child->job_ranks[rank]];
}

/* Sets the GPUs up now, so that no call has to wait for a peer. */
static ucc_status_t setup_gpus(comm_t *comm)
{
    if (comm->size == 1 && !comm->device.context)
        return UCC_OK;
    const ucc_status_t status = device_open(&comm->device, comm->team);
    comm->can_enqueue         = status == UCC_OK;
    return status == UCC_ERR_NOT_SUPPORTED ? UCC_OK : status;
}

static ucc_status_t setup_first_team(comm_t *comm)
{
    client_t           client = {.id     = comm->context->id,
                                 .rank   = comm->rank,
                                 .size   = comm->size,
                                 .wanted = (comm->rank + 1) % comm->size};
    const tutti_ring_t ring   = {client_exchange, &client, comm->rank, comm->size,
                                 1 /* The context is new. */};
    ucc_status_t       status = context_start(comm->context);

    pthread_mutex_lock(&comm->lock);
    if (status == UCC_OK)
        status = tutti_team_ring_post(comm->context->handle, &ring, &comm->team);
    if (status == UCC_OK && comm->failed)
        tutti_team_abort(comm->team, comm->error);
    pthread_mutex_unlock(&comm->lock);

    client_open(&client);
    if (status == UCC_OK) {
        tutti_team_set_name(comm->team, comm->name, comm->job_ranks);
        status = tutti_team_wait(comm->team, INFINITY);
    }
    if (status != UCC_OK && !client.mine) /* Its peers must hear of that. */
        client_decline(&client.id, client.rank, client.size);
    client_close(&client);
    return status != UCC_OK && client.status ? tutti_fail(status, "%s", client.error) : status;
}

static ucc_status_t setup_team(comm_t *comm)
{
    ucc_status_t status = comm->recovery || comm->grows ? recovery_finish(comm)
                          : comm->team                  ? UCC_OK
                                                        : setup_first_team(comm);
    if (status != UCC_OK)
        return status;
    tutti_team_set_name(comm->team, comm->name, comm->job_ranks);
    if ((status = tutti_team_wait(comm->team, INFINITY)) == UCC_OK)
        status = setup_gpus(comm);
    comm->ready = status == UCC_OK;
    return status;
}

static void setup_let_go(comm_t *comm)
{
    comm_leave(comm);
    comm_drop(comm);
}

static void *setup_run(void *state)
{
    setup_t           *setup = state;
    const setup_args_t args  = setup->args;
    if (args.parent) {
        split_finish(setup, args.parent, args.comm);
        setup_let_go(args.parent);
    }
    free(setup);
    if (args.comm) {
        const ucc_status_t status = args.comm->failed ? UCC_OK : setup_team(args.comm);
        if (status != UCC_OK)
            comm_fail(args.comm, status, args.caller, tutti_last_error());
        setup_let_go(args.comm);
    }
    return NULL;
}

static void setup_fail(const setup_args_t *args, ucc_status_t status)
{
    if (args->parent)
        comm_fail(args->parent, status, args->caller, tutti_last_error());
    if (args->comm)
        comm_fail(args->comm, args->parent ? args->parent->status : status, NULL,
                  args->parent ? args->parent->error : tutti_last_error());
}

void setup_start(const setup_args_t *args)
{
    setup_t  *setup = calloc(1, sizeof(*setup) + (args->parent ? args->parent->size : 0) *
                                                     sizeof(split_record_t));
    pthread_t thread;
    if (!setup || (args->parent && !comm_enter(args->parent))) {
        setup_fail(args, setup ? ERROR_USAGE : error_no_memory("a communicator"));
        free(setup);
        return;
    }
    setup->args      = *args;
    setup->args.comm = args->comm && comm_enter(args->comm) ? comm_share(args->comm) : NULL;
    const ucc_status_t status = args->parent ? split_post(setup, comm_share(args->parent)) : UCC_OK;
    if (status != UCC_OK)
        setup_fail(args, status);
    if ((errno = pthread_create(&thread, NULL, setup_run, setup)) == 0) {
        pthread_detach(thread);
        return;
    }
    setup_fail(args, tutti_fail(UCC_ERR_NO_RESOURCE, "cannot start a communicator's set-up: %m"));
    setup_run(setup);
}
