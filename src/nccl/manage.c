/* The calls that ask about a communicator, or end it. */
#include "nccl/group.h"

/* It is local: no peer needs anything of a rank whose calls have ended. */
static ncclResult_t manage_flush(comm_t *comm)
{
    ncclGroupStart();
    return group_end(group_add(comm, NULL, NULL));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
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

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    const ncclResult_t result = comm ? comm_check_handle(comm, __func__) : ncclSuccess;
    return comm && result == ncclSuccess ? comm_close(comm, false) : result;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    const ncclResult_t result = comm ? comm_check_handle(comm, __func__) : ncclSuccess;
    return comm && result == ncclSuccess ? comm_close(comm, true) : result;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    const ncclResult_t result =
        state ? comm_check_handle(comm, __func__) : error_result(error_null(__func__));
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

ncclResult_t ncclCommCount(ncclComm_t comm, int *size)
{
    const ncclResult_t result = manage_may_tell(comm, size, __func__);
    if (result == ncclSuccess)
        *size = (int)comm->size;
    return result;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    const ncclResult_t result = manage_may_tell(comm, rank, __func__);
    if (result == ncclSuccess)
        *rank = (int)comm->rank;
    return result;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    const ncclResult_t result = manage_may_tell(comm, device, __func__);
    if (result == ncclSuccess)
        *device = comm->device.ordinal;
    return result;
}

/* Peers map any buffer at its first call, so a registration has nothing to keep. */
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **handle)
{
    (void)bytes;
    if (!comm || !handle)
        return error_result(error_null(__func__));
    *handle = buffer;
    return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    (void)handle;
    return error_result(comm ? UCC_OK : error_null(__func__));
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes, void **window,
                                    int flags)
{
    (void)flags;
    return ncclCommRegister(comm, buffer, bytes, window);
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, void *window)
{
    return ncclCommDeregister(comm, window);
}
