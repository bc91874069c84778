/* The calls that ask about a communicator, or end it. */
#include "nccl/group.h"

/* It is local: no peer needs anything of a rank whose calls have ended. */
static ncclResult_t manage_flush(comm_t *comm)
{
    ncclGroupStart();
    return group_end(group_add(comm, NULL, NULL));
}

NCCL_DEFINE(ncclCommFinalize, ncclComm_t comm)
{
    const ncclResult_t result = comm ? comm_check(comm, __func__) : ncclSuccess;
    return comm && result == ncclSuccess ? manage_flush(comm) : result;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags)
{
    if (!comm || comm_check_handle(comm, __func__) != ncclSuccess)
        return comm ? ncclInvalidArgument : ncclSuccess;
    if (flags)
        return error_result(tutti_fail(ERROR_ARGUMENT, "%s: it takes no flags", __func__));
    pthread_mutex_lock(&comm->lock);
    comm->revoked = comm->ready;
    pthread_mutex_unlock(&comm->lock);
    comm_fail(comm, ERROR_USAGE, NULL, "the program called ncclCommRevoke");
    return manage_flush(comm);
}

NCCL_DEFINE(ncclCommDestroy, ncclComm_t comm)
{
    const ncclResult_t result = comm ? comm_check_handle(comm, __func__) : ncclSuccess;
    return comm && result == ncclSuccess ? comm_close(comm, false) : result;
}

NCCL_DEFINE(ncclCommAbort, ncclComm_t comm)
{
    const ncclResult_t result = comm ? comm_check_handle(comm, __func__) : ncclSuccess;
    return comm && result == ncclSuccess ? comm_close(comm, true) : result;
}

NCCL_DEFINE(ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t *state)
{
    if (!state)
        return error_result(error_null(__func__));
    const ncclResult_t result = comm_check_handle(comm, __func__);
    if (result == ncclSuccess)
        *state = comm_state(comm);
    return result;
}

/* A communicator that has failed still knows these facts. */
static ncclResult_t manage_may_tell(comm_t *comm, const void *answer, const char *name)
{
    if (!answer)
        return error_result(error_null(name));
    const ncclResult_t result = comm_check_handle(comm, name);
    return result != ncclSuccess || comm->ready ? result : comm_check(comm, name);
}

NCCL_DEFINE(ncclCommCount, ncclComm_t comm, int *size)
{
    const ncclResult_t result = manage_may_tell(comm, size, __func__);
    if (result == ncclSuccess)
        *size = (int)comm->size;
    return result;
}

NCCL_DEFINE(ncclCommUserRank, ncclComm_t comm, int *rank)
{
    const ncclResult_t result = manage_may_tell(comm, rank, __func__);
    if (result == ncclSuccess)
        *rank = (int)comm->rank;
    return result;
}

NCCL_DEFINE(ncclCommCuDevice, ncclComm_t comm, int *device)
{
    const ncclResult_t result = manage_may_tell(comm, device, __func__);
    if (result == ncclSuccess)
        *device = comm->device.ordinal;
    return result;
}

/* Peers map any buffer at its first call, so a registration has nothing to keep. */
NCCL_DEFINE(ncclCommRegister, ncclComm_t comm, void *buffer, size_t bytes, void **handle)
{
    (void)bytes;
    if (!comm || !handle)
        return error_result(error_null(__func__));
    *handle = buffer;
    return ncclSuccess;
}

NCCL_DEFINE(ncclCommDeregister, ncclComm_t comm, void *handle)
{
    (void)handle;
    return error_result(comm ? UCC_OK : error_null(__func__));
}

NCCL_DEFINE(ncclCommWindowRegister, ncclComm_t comm, void *buffer, size_t bytes, void **window,
            int flags)
{
    (void)flags;
    return ncclCommRegister(comm, buffer, bytes, window);
}

NCCL_DEFINE(ncclCommWindowDeregister, ncclComm_t comm, void *window)
{
    return ncclCommDeregister(comm, window);
}
