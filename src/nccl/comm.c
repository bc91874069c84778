/* A communicator's life and state, which its caller and its worker share. */
#include "nccl/comm.h"

#include <stdlib.h>

/* A small call ends sooner than a thread wakes. */
#define COMM_SPIN_SECONDS 200e-6

comm_t *comm_create(worker_t *worker, device_t device, bool blocking)
{
    comm_t *comm = calloc(1, sizeof(*comm));
    if (!comm) {
        error_no_memory("a communicator");
        return NULL;
    }
    comm->users    = 2;
    comm->worker   = worker;
    comm->device   = device;
    comm->blocking = blocking;
    STAILQ_INIT(&comm->tasks);
    if (worker_adopt(worker, comm) == UCC_OK)
        return comm;
    free(comm);
    return NULL;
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
    worker_drop(comm->worker);
    free(comm->scalars);
    free(comm->endpoints);
    free(comm);
}

uint64_t comm_queue(comm_t *comm, task_t *task)
{
    worker_t *worker = comm->worker;
    uint64_t  number = 0;
    pthread_mutex_lock(&worker->lock);
    if (!comm->closing) {
        STAILQ_INSERT_TAIL(&comm->tasks, task, entry);
        number = ++comm->queued;
        worker_rouse(worker);
    }
    pthread_mutex_unlock(&worker->lock);
    if (!number) {
        comm_fail(comm, ERROR_USAGE, "the communicator was destroyed before its group ended");
        task_free(task);
    }
    return number;
}

tutti_mark_t comm_await(comm_t *comm, uint64_t task)
{
    const double until = tutti_now() + COMM_SPIN_SECONDS;
    while (comm->released < task && tutti_now() < until)
        sched_yield();
    pthread_mutex_lock(&comm->worker->lock);
    while (comm->released < task)
        pthread_cond_wait(&comm->worker->news, &comm->worker->lock);
    const tutti_mark_t end = comm->end;
    pthread_mutex_unlock(&comm->worker->lock);
    return end;
}

void comm_fail_locked(comm_t *comm, ucc_status_t status, const char *text)
{
    if (!comm->failed) {
        /* NCCL keeps ncclInvalidArgument for a call that had no effect. */
        comm->status = status == ERROR_ARGUMENT ? ERROR_USAGE : status;
        snprintf(comm->error, sizeof(comm->error), "%s", text);
        comm->failed = true;
    }
    worker_rouse(comm->worker);
    pthread_cond_broadcast(&comm->worker->news);
}

void comm_fail(comm_t *comm, ucc_status_t status, const char *text)
{
    pthread_mutex_lock(&comm->worker->lock);
    comm_fail_locked(comm, status, text);
    pthread_mutex_unlock(&comm->worker->lock);
}

ncclResult_t comm_state(comm_t *comm)
{
    pthread_mutex_lock(&comm->worker->lock);
    const bool         failed = comm->failed && !comm->revoked;
    const ncclResult_t state  = failed ? error_publish(comm->status, comm->error)
                                : comm->released < comm->queued ? ncclInProgress
                                                                : ncclSuccess;
    comm->error_seen |= failed;
    pthread_mutex_unlock(&comm->worker->lock);
    return state;
}

ncclResult_t comm_check(comm_t *comm, const char *caller)
{
    if (!comm)
        return error_result(tutti_fail(ERROR_ARGUMENT, "%s: the communicator is NULL", caller));
    if (comm->ready && !comm->failed)
        return ncclSuccess;
    pthread_mutex_lock(&comm->worker->lock);
    while (!comm->ready && !comm->failed && comm->queued)
        pthread_cond_wait(&comm->worker->news, &comm->worker->lock);
    const ucc_status_t status =
        comm->revoked  ? tutti_fail(ERROR_USAGE, "%s: the communicator has been revoked", caller)
        : comm->failed ? comm->status
        : comm->ready
            ? UCC_OK
            : tutti_fail(ERROR_USAGE, "%s: the group that makes the communicator is open", caller);
    const ncclResult_t result =
        comm->failed && !comm->revoked ? error_publish(status, comm->error) : error_result(status);
    comm->error_seen |= comm->failed;
    pthread_mutex_unlock(&comm->worker->lock);
    return result;
}

ncclResult_t comm_close(comm_t *comm)
{
    worker_t *worker = comm->worker;
    pthread_mutex_lock(&worker->lock);
    comm->closing = true;
    worker_rouse(worker);
    while (!comm->closed)
        pthread_cond_wait(&worker->news, &worker->lock);
    const ncclResult_t result =
        comm->error_seen || comm->revoked ? ncclSuccess : error_publish(comm->status, comm->error);
    pthread_mutex_unlock(&worker->lock);
    comm_drop(comm);
    return result;
}
