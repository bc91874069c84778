/* The calls that make communicators. Each queues a task that joins the new one's ranks. */
#include "nccl/comm.h"

#include "utils/hash.h"

#include <stdlib.h>

/* Far beyond any job, and it keeps a garbled count from taking gigabytes. */
#define CREATE_MOST_RANKS (1 << 20)

ncclResult_t ncclGetVersion(int *version)
{
    if (!version)
        return error_result(error_null(__func__));
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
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

/* Leaves `*blocking` as it is where the config does not say. */
static ucc_status_t create_read_config(const ncclConfig_t *config, bool *blocking)
{
    if (!config)
        return UCC_OK;
    if (config->magic != NCCL_CONFIG_MAGIC)
        return tutti_fail(ERROR_ARGUMENT, "a config must start as NCCL_CONFIG_INITIALIZER");
    if (config->blocking > 1)
        return tutti_fail(ERROR_ARGUMENT, "a config's blocking is 0 or 1, not %d",
                          config->blocking);
    if (config->blocking >= 0)
        *blocking = config->blocking;
    return UCC_OK;
}

/* Ends the group that the caller has opened. Within the program's own group, or without blocking,
 * the program gets the communicator before it is known whether it can be made. */
static ncclResult_t create_join(comm_t *comm, ncclResult_t result, const char *name,
                                ncclComm_t *made)
{
    if (result == ncclSuccess && comm)
        result = group_add(comm, &(op_t){.kind = OP_JOIN, .name = name});
    const bool added = result == ncclSuccess;
    result           = group_end(result);
    if (comm && result != ncclSuccess && (!added || comm->blocking) && result != ncclInProgress) {
        ncclCommAbort(comm);
        comm = NULL;
    }
    if (made)
        *made = comm;
    return result;
}

static ucc_status_t create_first(const unique_id_t *id, uint32_t rank, uint32_t size, int ordinal,
                                 const ncclConfig_t *config, comm_t **made)
{
    bool         blocking = true;
    device_t     device;
    worker_t    *worker;
    ucc_status_t status;

    if ((status = create_read_config(config, &blocking)) != UCC_OK ||
        (status = device_find(ordinal, &device)) != UCC_OK ||
        (status = worker_create(id, &worker)) != UCC_OK)
        return status;
    comm_t *comm = *made = comm_create(worker, device, blocking);
    worker_drop(worker);
    if (!comm)
        return UCC_ERR_NO_RESOURCE;
    if (!(comm->endpoints = calloc(size, sizeof(*comm->endpoints))))
        return error_no_memory("a communicator's ranks");
    comm->rank = rank;
    for (; comm->size < size; comm->size++)
        comm->endpoints[comm->size] = comm->size;
    return UCC_OK;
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
    return create_join(comm, error_result(status), name, made);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    const ncclConfig_t *config)
{
    return create_from_id(made, size, rank, &(unique_id_t){.opaque = id}, DEVICE_CURRENT, config);
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank)
{
    return ncclCommInitRankConfig(made, size, id, rank, NULL);
}

/* The first id serves all ranks. They share the work of ending the other ids' roots. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *made, int size, int rank, int n_ids,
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

ncclResult_t ncclCommInitAll(ncclComm_t *made, int size, const int *devices)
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
        ncclCommAbort(made[rank]);
        made[rank] = NULL;
    }
    return result;
}

/* Teams of the same members are told apart by `id`. */
static ncclResult_t create_child(const comm_t *parent, const ncclConfig_t *config, uint64_t id,
                                 comm_t **made)
{
    bool               blocking = parent->blocking;
    const ucc_status_t status   = create_read_config(config, &blocking);
    if (status != UCC_OK)
        return error_result(status);
    if (!(*made = comm_create(parent->worker, parent->device, blocking)))
        return error_result(UCC_ERR_NO_RESOURCE);
    (*made)->id = tutti_hash(parent->id, id);
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made,
                           const ncclConfig_t *config)
{
    if (!comm || !made)
        return error_result(error_null(__func__));
    op_t         op     = {.kind = OP_SPLIT, .name = __func__, .ballot = {color, key, 0}};
    ncclResult_t result = comm_check(comm, __func__);

    ncclGroupStart();
    if (result == ncclSuccess && color < NCCL_SPLIT_NOCOLOR)
        result = error_result(tutti_fail(ERROR_ARGUMENT, "%s: %d is no color", __func__, color));
    if (result == ncclSuccess && color != NCCL_SPLIT_NOCOLOR)
        result = create_child(comm, config, comm->splits + 1, &op.child);
    if (result == ncclSuccess && (result = group_add(comm, &op)) == ncclSuccess)
        comm->splits++;
    return create_join(op.child, result, __func__, made);
}

static ucc_status_t create_survivors(const comm_t *parent, const int *excluded, int n_excluded,
                                     comm_t *child)
{
    static const char name[]    = "ncclCommShrink";
    uint32_t         *endpoints = child->endpoints = calloc(parent->size, sizeof(*endpoints));
    if (!endpoints)
        return error_no_memory("a communicator's ranks");
    for (int i = 0; i < n_excluded; i++) {
        if ((uint32_t)excluded[i] >= parent->size || (uint32_t)excluded[i] == parent->rank)
            return tutti_fail(ERROR_ARGUMENT, "%s: rank %u of %u cannot leave out rank %d", name,
                              parent->rank, parent->size, excluded[i]);
        endpoints[excluded[i]] = true;
    }
    for (uint32_t rank = 0; rank < parent->size; rank++) {
        if (rank == parent->rank)
            child->rank = child->size;
        if (!endpoints[rank]) /* The list overwrites only marks that have been read. */
            endpoints[child->size++] = parent->endpoints[rank];
    }
    return UCC_OK;
}

/* It sends nothing on the parent, so that may have failed or lost the ranks that are left out. */
ncclResult_t ncclCommShrink(ncclComm_t comm, const int *excluded, int n_excluded, ncclComm_t *made,
                            const ncclConfig_t *config, int flags)
{
    if (!comm || !made || (n_excluded > 0 && !excluded))
        return error_result(error_null(__func__));
    comm_t      *child  = NULL;
    ncclResult_t result = comm->ready ? ncclSuccess : comm_check(comm, __func__);

    ncclGroupStart();
    if (result == ncclSuccess)
        result = create_child(comm, config, 0, &child);
    if (child)
        result = error_result(create_survivors(comm, excluded, n_excluded, child));
    if (result == ncclSuccess && (flags & NCCL_SHRINK_ABORT))
        result = ncclCommRevoke(comm, 0);
    return create_join(child, result, __func__, made);
}
