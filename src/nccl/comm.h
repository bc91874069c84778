/* Communicators, and the work that they are given.
 *
 * A call becomes an op. A group's ops on one communicator make a task, and a call outside a group
 * is a group of one. The caller marks the task's streams and queues it (group.c). A worker thread
 * (worker.c) runs each communicator's tasks in order (task.c). Only that thread uses the worker's
 * context and teams. The caller goes on once the task has ended, or the GPU can end it by itself.
 *
 * A communicator from a unique id gets a new worker, which those made from it share. */
#ifndef TUTTI_NCCL_COMM_H
#define TUTTI_NCCL_COMM_H

#include "nccl/bootstrap/client.h"
#include "nccl/device.h"
#include "nccl/local.h"

#include <pthread.h>
#include <sys/queue.h>

typedef struct comm comm_t;

typedef enum {
    OP_COLLECTIVE,
    OP_SEND,
    OP_RECV,
    OP_COPY,  /* A send to this rank itself, with its receive. */
    OP_SPLIT, /* Finds the members of `child`. */
    OP_JOIN,  /* Makes the communicator's team. */
    OP_FLUSH  /* Nothing, but the caller awaits it. */
} op_kind_t;

typedef enum { OP_NEW, OP_PREPARING, OP_RUNNING, OP_ON_GPU, OP_DONE } op_step_t;

typedef struct ballot {
    int32_t  color, key;
    uint32_t rank;
} ballot_t;

typedef struct op {
    op_kind_t    kind;
    const char  *name;
    void        *stream;
    tutti_mark_t after;

    ucc_coll_args_t args;
    size_t          src_bytes;
    void           *copy_to; /* The source is copied there first. */
    scalar_t        scalar;  /* The source is multiplied by it first. */
    uint32_t        peer;
    ballot_t        ballot, *ballots;
    comm_t         *child;

    op_step_t      step;
    ucc_coll_req_h request;
} op_t;

typedef struct task {
    comm_t *comm;
    op_t   *ops;
    size_t  n_ops, room;
    bool    one_stream; /* Its caller can have that stream wait for its end. */
    bool    released;
    STAILQ_ENTRY(task) entry;
} task_t;

/* The ops of one lane run in order: the collectives, or the messages to or from one peer. */
typedef struct lane {
    ucc_team_h  team;
    const op_t *user;
} lane_t;

typedef struct worker {
    atomic_uint     users; /* Its thread, and its communicators. */
    pthread_mutex_t lock;
    pthread_cond_t  work, news;      /* For the thread, and for callers. */
    bool            roused, adopted; /* It has had a communicator. */
    TAILQ_HEAD(, comm) comms;        /* Those that are not closed. Only the thread takes one out. */
    LIST_ENTRY(worker) entry;

    unique_id_t   id;
    ucc_lib_h     lib;
    ucc_context_h context;
} worker_t;

struct comm {
    atomic_uint users; /* The caller, the worker until it is closed, and each task that names it. */
    worker_t   *worker;
    device_t    device;
    bool        blocking;

    /* The caller's. */
    scalar_t *scalars; /* Of ncclRedOpCreatePreMulSum. */
    size_t    n_scalars;
    uint64_t  splits;

    /* Fixed once `ready`. */
    uint32_t  rank, size;
    uint32_t *endpoints; /* Each rank's place in the context. */
    uint64_t  id;

    /* Under the worker's lock. */
    STAILQ_HEAD(, task) tasks;
    uint64_t      queued; /* Tasks so far. */
    tutti_mark_t  end;    /* Of all that are released. */
    ucc_status_t  status; /* The first error stays. */
    char          error[ERROR_TEXT_BYTES];
    bool          error_seen, revoked, closing, closed;
    atomic_bool   ready, failed; /* These may also be read without it. */
    atomic_ullong released;      /* Tasks whose callers may go on. */
    TAILQ_ENTRY(comm) entry;

    /* The worker's. */
    lane_t       main;
    lane_t      *pairs; /* Two for each peer, from the first message on. */
    products_t   products;
    tutti_mark_t last_end; /* Of the last op that went on the GPU. */
};

/* ---- comm.c ---- */

/* The caller is its first user. Returns NULL, with the cause logged, on failure. */
comm_t *comm_create(worker_t *worker, device_t device, bool blocking);
comm_t *comm_share(comm_t *comm);
void    comm_drop(comm_t *comm);

/* Takes over the task. Returns its number, for comm_await. */
uint64_t comm_queue(comm_t *comm, task_t *task);
/* Waits until it is released, and returns the mark of its end. */
tutti_mark_t comm_await(comm_t *comm, uint64_t task);

/* Makes the worker drop every task, now and later, and tell the peers if there is one. */
void comm_fail(comm_t *comm, ucc_status_t status, const char *text);
void comm_fail_locked(comm_t *comm, ucc_status_t status, const char *text);
/* Its error, ncclInProgress while a task is not released, or ncclSuccess. */
ncclResult_t comm_state(comm_t *comm);
/* Refuses a NULL, and waits until the communicator has been made. Returns its error. */
ncclResult_t comm_check(comm_t *comm, const char *caller);
/* Waits for its tasks and teams to end, and drops the caller's share. Returns an error that the
 * caller has not been told. */
ncclResult_t comm_close(comm_t *comm);

/* ---- worker.c ---- */

/* Opens the library. The caller is the first user. The thread starts with the first communicator
 * and ends with the last. */
ucc_status_t worker_create(const unique_id_t *id, worker_t **created);
ucc_status_t worker_adopt(worker_t *worker, comm_t *comm);
void         worker_drop(worker_t *worker);
void         worker_rouse(worker_t *worker); /* Under its lock. */

/* ---- task.c ---- */

typedef enum { TASK_NONE, TASK_ON_GPU, TASK_WAITING, TASK_MOVED, TASK_ENDED } task_state_t;

/* These two are the worker's. */
task_state_t task_advance(task_t *task);
void         task_close_teams(comm_t *comm);
void         task_free(task_t *task);

/* ---- group.c ---- */

/* Adds an op to the thread's group, which must be open. */
ncclResult_t group_add(comm_t *comm, const op_t *op);
/* Ends the group that the caller has opened by ncclGroupStart. An error as `result` spoils it. */
ncclResult_t group_end(ncclResult_t result);

#endif
