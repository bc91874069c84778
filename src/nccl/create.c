/* The calls that make communicators. Each adds the new one's set-up to the thread's group. */
#include "nccl/group.h"

#include "nccl/recovery.h"

#include <stdlib.h>

/* Far beyond any job, and it keeps a garbled count from taking gigabytes. */
#define CREATE_MOST_RANKS (1 << 20)

NCCL_DEFINE(ncclGetVersion, int *version)
{
    if (!version)
        return error_result(error_null(__func__));
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

NCCL_DEFINE(ncclGetUniqueId, ncclUniqueId *id)
{
    const char *interfaces = getenv("NCCL_SOCKET_IFNAME");
    unique_id_t made;
    if (!id)
        return error_result(error_null(__func__));
    if (getenv("NCCL_COMM_ID"))
        tutti_log(TUTTI_LOG_WARN, "NCCL_COMM_ID is ignored, since anyone could guess such an id: "
                                  "all ranks need the result of one ncclGetUniqueId");
    const ucc_status_t status = id_create(interfaces ? interfaces : "", &made);
    if (status == UCC_OK)
        *id = made.opaque;
    return error_result(status);
}

/* Leaves what the config does not set as it is. */
static ucc_status_t create_configure(comm_t *comm, const ncclConfig_t *config)
{
    if (!config)
        return UCC_OK;
    if (config->magic != NCCL_CONFIG_MAGIC)
        return tutti_fail(ERROR_ARGUMENT, "a config must start as NCCL_CONFIG_INITIALIZER");
    if (config->blocking > 1)
        return tutti_fail(ERROR_ARGUMENT, "a config's blocking is 0 or 1, not %d",
                          config->blocking);
    if (config->blocking >= 0)
        comm->blocking = config->blocking;
    if (config->size >= sizeof(*config) && config->name)
        snprintf(comm->name, sizeof(comm->name), "%s", config->name);
    return UCC_OK;
}

/* Ends the group that the caller has opened. Within the program's own group, or without blocking,
 * the program gets the communicator before it is known whether it can be made. */
static ncclResult_t create_finish(const setup_args_t *setup, ncclResult_t result, ncclComm_t *made)
{
    comm_t *comm = setup->comm;
    if (result == ncclSuccess && setup->parent)
        result = group_add(setup->parent, NULL, comm ? NULL : setup);
    if (result == ncclSuccess && comm)
        result = group_add(comm, NULL, setup);
    const bool added = result == ncclSuccess;
    result           = group_end(result);
    if (comm && result != ncclSuccess && (!added || comm->blocking) && result != ncclInProgress) {
        comm_close(comm, true);
        comm = NULL;
    }
    if (made)
        *made = comm;
    return result;
}

static ucc_status_t create_first(const unique_id_t *id, uint32_t rank, uint32_t size, int ordinal,
                                 const ncclConfig_t *config, comm_t **made)
{
    device_t     device;
    context_t   *context;
    ucc_status_t status;

    if ((status = device_find(ordinal, &device)) != UCC_OK ||
        (status = context_open(id, &context)) != UCC_OK)
        return status;
    comm_t *comm = *made = comm_create(context, device, size);
    if (!comm)
        return UCC_ERR_NO_MEMORY;
    comm->rank = rank;
    for (; comm->size < size; comm->size++)
        comm->job_ranks[comm->size] = comm->size;
    return create_configure(comm, config);
}

static ncclResult_t create_from_id(ncclComm_t *made, int size, int rank, const unique_id_t *id,
                                   int ordinal, const ncclConfig_t *config)
{
    static const char name[] = "ncclCommInitRank";
    comm_t           *comm   = NULL;
    ucc_status_t      status = made ? id_check(id) : error_null(name);

    if (status == UCC_OK && (rank < 0 || rank >= size || size > CREATE_MOST_RANKS))
        status = tutti_fail(ERROR_ARGUMENT, "%s: there can be no rank %d of %d", name, rank, size);
    if (status == UCC_OK && (status = create_first(id, (uint32_t)rank, (uint32_t)size, ordinal,
                                                   config, &comm)) != UCC_OK)
        client_decline(id, (uint32_t)rank, (uint32_t)size);
    ncclGroupStart();
    return create_finish(&(setup_args_t){.caller = name, .comm = comm}, error_result(status), made);
}

NCCL_DEFINE(ncclCommInitRankConfig, ncclComm_t *made, int size, ncclUniqueId id, int rank,
            const ncclConfig_t *config)
{
    return create_from_id(made, size, rank, &(unique_id_t){.opaque = id}, DEVICE_CURRENT, config);
}

NCCL_DEFINE(ncclCommInitRank, ncclComm_t *made, int size, ncclUniqueId id, int rank)
{
    return ncclCommInitRankConfig(made, size, id, rank, NULL);
}

/* The first id serves all ranks. They share the work of ending the other ids' roots. */
NCCL_DEFINE(ncclCommInitRankScalable, ncclComm_t *made, int size, int rank, int n_ids,
            const ncclUniqueId *ids, const ncclConfig_t *config)
{
    if (!ids || n_ids < 1)
        return error_result(tutti_fail(ERROR_ARGUMENT, "%s: it needs an id", __func__));
    for (int i = 1; i < n_ids && size > 0; i++) {
        const unique_id_t spare = {.opaque = ids[i]};
        if (i % size == rank && id_check(&spare) == UCC_OK)
            client_decline(&spare, 0, 1);
    }
    return ncclCommInitRankConfig(made, size, ids[0], rank, config);
}

NCCL_DEFINE(ncclCommInitAll, ncclComm_t *made, int size, const int *devices)
{
    unique_id_t  id;
    ucc_status_t status = made ? UCC_OK : error_null(__func__);
    if (status == UCC_OK && size < 1)
        status = tutti_fail(ERROR_ARGUMENT, "%s: it needs a device", __func__);
    for (int rank = 0; devices && rank < size && status == UCC_OK; rank++) {
        if (devices[rank] < 0)
            status = tutti_fail(ERROR_ARGUMENT, "there is no GPU %d", devices[rank]);
    }
    if (status != UCC_OK || (status = id_create("=lo", &id)) != UCC_OK)
        return error_result(status);

    ncclResult_t result = ncclGroupStart();
    int          ranks  = 0;
    for (; ranks < size && result == ncclSuccess; ranks++)
        result =
            create_from_id(&made[ranks], size, ranks, &id, devices ? devices[ranks] : ranks, NULL);
    result = group_end(result);
    for (int rank = 0; rank < ranks && result != ncclSuccess; rank++) {
        if (made[rank])
            comm_close(made[rank], true);
        made[rank] = NULL;
    }
    return result;
}

static ucc_status_t create_child(comm_t *parent, uint32_t most_ranks, const ncclConfig_t *config,
                                 comm_t **made)
{
    atomic_fetch_add(&parent->context->users, 1);
    if (!(*made = comm_create(parent->context, parent->device, most_ranks)))
        return UCC_ERR_NO_MEMORY;
    (*made)->blocking = parent->blocking;
    return create_configure(*made, config);
}

static void create_name(comm_t *child, const comm_t *parent, const char *kind, size_t number)
{
    if (!*child->name)
        snprintf(child->name, sizeof(child->name), "%.60s%s%s %zu", parent->name,
                 *parent->name ? ", " : "", kind, number);
}

NCCL_DEFINE(ncclCommSplit, ncclComm_t comm, int color, int key, ncclComm_t *made,
            const ncclConfig_t *config)
{
    setup_args_t setup  = {.caller = __func__, .parent = comm, .color = color, .key = key};
    ncclResult_t result = made ? comm_check(comm, __func__) : error_result(error_null(__func__));

    ncclGroupStart();
    if (result == ncclSuccess && color < NCCL_SPLIT_NOCOLOR)
        result = error_result(tutti_fail(ERROR_ARGUMENT, "%s: %d is no color", __func__, color));
    if (result == ncclSuccess && color != NCCL_SPLIT_NOCOLOR)
        result = error_result(create_child(comm, comm->size, config, &setup.comm));
    if (result == ncclSuccess)
        setup.number = ++comm->splits;
    if (result == ncclSuccess && setup.comm)
        create_name(setup.comm, comm, "split", comm->splits);
    return create_finish(&setup, result, made);
}

/* The survivors agree on who is lost, so the list need not be complete. */
NCCL_DEFINE(ncclCommShrink, ncclComm_t comm, const int *excluded, int n_excluded, ncclComm_t *made,
            const ncclConfig_t *config, int flags)
{
    if (!made || (n_excluded > 0 && !excluded))
        return error_result(error_null(__func__));
    setup_args_t setup  = {.caller = __func__};
    ncclResult_t result = comm_check_handle(comm, __func__);

    ncclGroupStart();
    if (result == ncclSuccess && !comm->ready)
        result = comm_check(comm, __func__);
    if (result == ncclSuccess)
        result = error_result(create_child(comm, comm->size, config, &setup.comm));
    if (result == ncclSuccess && setup.comm)
        result = error_result(recovery_start_shrink(comm, excluded, n_excluded, flags, setup.comm));
    if (result == ncclSuccess && setup.comm)
        create_name(setup.comm, comm, "shrink", ++comm->shrinks);
    if (result == ncclSuccess && (flags & NCCL_SHRINK_ABORT))
        result = ncclCommRevoke(comm, 0);
    return create_finish(&setup, result, made);
}

NCCL_DEFINE(ncclCommGetUniqueId, ncclComm_t comm, ncclUniqueId *id)
{
    if (!id)
        return error_result(error_null(__func__));
    ncclResult_t result = comm_check(comm, __func__);
    if (result == ncclSuccess &&
        (result = ncclGetUniqueId(&comm->invitation.opaque)) == ncclSuccess) {
        comm->invitation.old_size = comm->size;
        *id                       = comm->invitation.opaque;
    }
    return result;
}

static ucc_status_t create_grown(comm_t *parent, int size, int rank, const ncclConfig_t *config,
                                 comm_t **made)
{
    if (size <= (int)parent->size || size > CREATE_MOST_RANKS || rank != -1)
        return tutti_fail(
            ERROR_ARGUMENT,
            "ncclCommGrow: a member of %u gives a larger size and rank -1, not %d and %d",
            parent->size, size, rank);
    const ucc_status_t status = create_child(parent, (uint32_t)size, config, made);
    comm_t            *comm   = *made;
    if (!comm || status != UCC_OK)
        return status;
    for (comm->rank = parent->rank; comm->size < (uint32_t)size; comm->size++)
        comm->job_ranks[comm->size] = comm->size;
    return recovery_start_grow(parent, comm);
}

static ucc_status_t create_joiner(const unique_id_t *id, int size, int rank,
                                  const ncclConfig_t *config, comm_t **made)
{
    ucc_status_t status = id_check(id);
    if (status == UCC_OK && !id->old_size)
        return tutti_fail(ERROR_ARGUMENT, "ncclCommGrow: the id is not from ncclCommGetUniqueId");
    if (status == UCC_OK && (rank < (int)id->old_size || rank >= size || size > CREATE_MOST_RANKS))
        return tutti_fail(ERROR_ARGUMENT,
                          "ncclCommGrow: there can be no new rank %d of %d after %u", rank, size,
                          id->old_size);
    if (status != UCC_OK)
        return status;
    if ((status = create_first(id, (uint32_t)rank, (uint32_t)size, DEVICE_CURRENT, config, made)) !=
        UCC_OK)
        client_decline(id, 1 + (uint32_t)rank - id->old_size, 1 + (uint32_t)size - id->old_size);
    if (*made) {
        (*made)->grows      = true;
        (*made)->invitation = *id;
    }
    return status;
}

/* A new rank gives the id and no communicator. A member needs no id. */
NCCL_DEFINE(ncclCommGrow, ncclComm_t comm, int size, const ncclUniqueId *id, int rank,
            ncclComm_t *made, const ncclConfig_t *config)
{
    if (!made || (!comm && !id))
        return error_result(error_null(__func__));
    setup_args_t setup  = {.caller = __func__};
    ncclResult_t result = comm ? comm_check(comm, __func__) : ncclSuccess;

    ncclGroupStart();
    if (result == ncclSuccess)
        result = error_result(
            comm ? create_grown(comm, size, rank, config, &setup.comm)
                 : create_joiner(&(unique_id_t){.opaque = *id}, size, rank, config, &setup.comm));
    return create_finish(&setup, result, made);
}
