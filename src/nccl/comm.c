/* A communicator's life and state. */
#include "nccl/comm.h"

#include <stdlib.h>
#include <unistd.h>

#define COMM_MAGIC   0x6974747554 /* "Tutti" */
#define COMM_POLL_US 500          /* While one is being made or ended. */

/* ---- Under the communicator's lock ---- */

static void comm_fail_locked(comm_t *comm, ucc_status_t status, const char *caller,
                             const char *cause)
{
    if (comm->failed)
        return;
    /* NCCL keeps ncclInvalidArgument for a call that had no effect. */
    comm->status = status == ERROR_ARGUMENT ? ERROR_USAGE : status;
    snprintf(comm->error, sizeof(comm->error), "%s%s%s", caller ? caller : "", caller ? ": " : "",
             cause);
    comm->failed = true;
    if (comm->team)
        tutti_team_abort(comm->team, comm->error);
}

/* Takes note of a call that has failed. Returns whether any is still open. */
static bool comm_poll(comm_t *comm)
{
    const ucc_status_t status = comm->ready && comm->team ? tutti_team_wait(comm->team, 0) : UCC_OK;
    if (status < 0)
        comm_fail_locked(comm, status, NULL, tutti_last_error());
    return status == UCC_INPROGRESS;
}

static void comm_pause(comm_t *comm)
{
    pthread_mutex_unlock(&comm->lock);
    usleep(COMM_POLL_US);
    pthread_mutex_lock(&comm->lock);
}

static void comm_drain_locked(comm_t *comm)
{
    while (comm_poll(comm) || comm->inside)
        comm_pause(comm);
}

/* ---- From any thread ---- */

comm_t *comm_create(context_t *context, device_t device, uint32_t most_ranks)
{
    comm_t *comm = calloc(1, sizeof(*comm) + most_ranks * sizeof(*comm->job_ranks));
    if (!comm) {
        context_drop(context);
        error_no_memory("a communicator");
        return NULL;
    }
    comm->magic    = COMM_MAGIC;
    comm->users    = 1;
    comm->device   = device;
    comm->blocking = true;
    comm->context  = context;
    pthread_mutex_init(&comm->lock, NULL);
    return comm;
}

comm_t *comm_share(comm_t *comm)
{
    atomic_fetch_add(&comm->users, 1);
    return comm;
}

void comm_drop(comm_t *comm)
{
    if (atomic_fetch_sub(&comm->users, 1) > 1)
        return;
    free(comm->scalars);
    free(comm->ticket);
    free(comm);
}

bool comm_enter(comm_t *comm)
{
    pthread_mutex_lock(&comm->lock);
    const bool entered = !comm->failed;
    comm->inside += entered;
    pthread_mutex_unlock(&comm->lock);
    return entered;
}

void comm_leave(comm_t *comm)
{
    pthread_mutex_lock(&comm->lock);
    comm->inside--;
    pthread_mutex_unlock(&comm->lock);
}

void comm_fail(comm_t *comm, ucc_status_t status, const char *caller, const char *cause)
{
    pthread_mutex_lock(&comm->lock);
    comm_fail_locked(comm, status, caller, cause);
    pthread_mutex_unlock(&comm->lock);
}

void comm_drain(comm_t *comm)
{
    pthread_mutex_lock(&comm->lock);
    comm_drain_locked(comm);
    pthread_mutex_unlock(&comm->lock);
}

/* A call that a blocking caller has left open is on the GPU, and its stream waits for it. */
ncclResult_t comm_state(comm_t *comm)
{
    pthread_mutex_lock(&comm->lock);
    const bool   open  = comm_poll(comm);
    ncclResult_t state = comm->inside || (open && !comm->blocking) ? ncclInProgress : ncclSuccess;
    if (comm->failed && !comm->revoked) {
        state            = error_publish(comm->status, comm->error);
        comm->error_seen = true;
    }
    pthread_mutex_unlock(&comm->lock);
    return state;
}

ncclResult_t comm_check_handle(const comm_t *comm, const char *caller)
{
    if (comm && comm->magic == COMM_MAGIC)
        return ncclSuccess;
    return error_result(tutti_fail(ERROR_ARGUMENT, "%s: the communicator is %s", caller,
                                   comm ? "not Tutti's: is NVIDIA's NCCL loaded too?" : "NULL"));
}

ncclResult_t comm_check(comm_t *comm, const char *caller)
{
    const ncclResult_t result = comm_check_handle(comm, caller);
    if (result != ncclSuccess || (comm->ready && !comm->failed))
        return result;
    pthread_mutex_lock(&comm->lock);
    while (!comm->ready && !comm->failed && comm->inside)
        comm_pause(comm);
    const char *refusal = comm->revoked ? "the communicator has been revoked"
                          : !comm->ready && !comm->failed
                              ? "the group that makes the communicator is open"
                              : NULL;
    pthread_mutex_unlock(&comm->lock);
    if (refusal)
        return error_result(tutti_fail(ERROR_USAGE, "%s: %s", caller, refusal));
    return comm->failed ? comm_state(comm) : ncclSuccess;
}

ncclResult_t comm_close(comm_t *comm, bool abort)
{
    pthread_mutex_lock(&comm->lock);
    if (abort && (comm_poll(comm) || comm->inside || comm->has_enqueued))
        comm_fail_locked(comm, ERROR_USAGE, NULL, "the program called ncclCommAbort");
    comm_drain_locked(comm);
    const bool         told   = abort || comm->error_seen || comm->revoked;
    const ncclResult_t result = told ? ncclSuccess : error_publish(comm->status, comm->error);
    if (comm->team)
        ucc_team_destroy(comm->team);
    device_free_side(&comm->side);
    if (comm->recovery)
        tutti_recovery_finalize(comm->recovery);
    context_drop(comm->context);
    comm->team = NULL;
    comm_fail_locked(comm, ERROR_USAGE, NULL,
                     "the communicator was destroyed before its group ended");
    pthread_mutex_unlock(&comm->lock);
    comm_drop(comm);
    return result;
}
