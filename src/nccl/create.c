/* The calls that make communicators. Each adds the new one's set-up to the thread's group. */
#include "nccl/group.h"

#include "utils/hash.h"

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
        comm->endpoints[comm->size] = comm->size;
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

static ucc_status_t create_child(comm_t *parent, const ncclConfig_t *config, comm_t **made)
{
    atomic_fetch_add(&parent->context->users, 1);
    if (!(*made = comm_create(parent->context, parent->device, parent->size)))
        return UCC_ERR_NO_MEMORY;
    (*made)->blocking = parent->blocking;
    return create_configure(*made, config);
}

/* The id tells apart teams of the same members, which ranks may make in any order. */
static void create_identify(comm_t *child, const comm_t *parent, uint64_t family, const char *kind,
                            size_t number)
{
    child->id = tutti_hash(tutti_hash(parent->id, family), number);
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
        result = error_result(create_child(comm, config, &setup.comm));
    if (result == ncclSuccess)
        comm->splits++;
    if (result == ncclSuccess && setup.comm)
        create_identify(setup.comm, comm, 0, "split", comm->splits);
    return create_finish(&setup, result, made);
}

/* A rank that is left out makes no call, so all count only the shrinks to the same members. */
static ucc_status_t create_count_shrink(comm_t *parent, comm_t *child)
{
    uint64_t *shrinks = reallocarray(parent->shrinks, parent->n_shrinks + 1, sizeof(*shrinks));
    uint64_t  members = 1;
    size_t    number  = 0;
    if (!shrinks)
        return error_no_memory("a communicator");
    for (uint32_t rank = 0; rank < child->size; rank++)
        members = tutti_hash(members, child->endpoints[rank]);
    parent->shrinks              = shrinks;
    shrinks[parent->n_shrinks++] = members;
    for (size_t i = 0; i < parent->n_shrinks; i++)
        number += shrinks[i] == members;
    create_identify(child, parent, members, "shrink", number);
    return UCC_OK;
}

static ucc_status_t create_survivors(comm_t *parent, const int *excluded, int n_excluded,
                                     comm_t *child)
{
    uint32_t *endpoints = child->endpoints;
    for (int i = 0; i < n_excluded; i++) {
        if ((uint32_t)excluded[i] >= parent->size || (uint32_t)excluded[i] == parent->rank)
            return tutti_fail(ERROR_ARGUMENT,
                              "ncclCommShrink: rank %u of %u cannot leave out rank %d",
                              parent->rank, parent->size, excluded[i]);
        endpoints[excluded[i]] = true;
    }
    for (uint32_t rank = 0; rank < parent->size; rank++) {
        if (rank == parent->rank)
            child->rank = child->size;
        if (!endpoints[rank]) /* The list overwrites only marks that have been read. */
            endpoints[child->size++] = parent->endpoints[rank];
    }
    return create_count_shrink(parent, child);
}

/* It sends nothing on the parent, so that may have failed or lost the ranks that are left out. */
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
        result = error_result(create_child(comm, config, &setup.comm));
    if (result == ncclSuccess && setup.comm)
        result = error_result(create_survivors(comm, excluded, n_excluded, setup.comm));
    if (result == ncclSuccess && (flags & NCCL_SHRINK_ABORT))
        result = ncclCommRevoke(comm, 0);
    return create_finish(&setup, result, made);
}
