/* A communicator: a team, and its first error.
 *
 * A call becomes an op (calls.c). When its group ends, the caller enqueues each op on its stream,
 * where the library advises that. It posts any other after a mark on the stream, and waits until it
 * has ended or the GPU can end it by itself (group.c). The library's progress thread does the rest.
 */
#ifndef TUTTI_NCCL_COMM_H
#define TUTTI_NCCL_COMM_H

#include "nccl/context.h"
#include "nccl/device.h"

#include <pthread.h>

#define COMM_NAME_BYTES 96

/* The factor of a premultiplied sum. */
typedef struct scalar {
    size_t         bytes; /* 0 where there is none. */
    ncclDataType_t type;
    const void    *address; /* It is read when the call runs. If NULL, `value` holds it. */
    uint64_t       value;
} scalar_t;

typedef struct comm {
    uint64_t    magic;
    atomic_uint users; /* The program, and each group or set-up that names it. */
    device_t    device;
    bool        blocking;

    /* The calling thread's. */
    scalar_t     *scalars; /* Of ncclRedOpCreatePreMulSum. */
    size_t        n_scalars, shrinks, splits;
    side_stream_t side;
    unique_id_t   invitation; /* Of ncclCommGetUniqueId, or of the grow that makes it. */

    /* The set-up's, in a shrink or a grow. */
    tutti_recovery_h recovery;
    bool             grows;
    void            *ticket;
    size_t           ticket_bytes;

    /* Fixed once `ready`. */
    uint32_t rank, size;
    char     name[COMM_NAME_BYTES];
    bool     can_enqueue;

    pthread_mutex_t lock;    /* Guards the rest. */
    context_t      *context; /* These two stay while a thread is inside. */
    ucc_team_h      team;
    unsigned        inside; /* Threads between comm_enter and comm_leave. */

    ucc_status_t status;
    char         error[ERROR_TEXT_BYTES];
    bool         error_seen, revoked;
    atomic_bool  has_enqueued;  /* So a graph may be replaying its calls. */
    atomic_bool  ready, failed; /* These may also be read without the lock. */

    uint32_t job_ranks[]; /* The ranks as log lines name them. Fixed once `ready`. */
} comm_t;

/* Takes over a share of the context. The caller is the first user. Logs the cause of a NULL. */
comm_t *comm_create(context_t *context, device_t device, uint32_t most_ranks);
comm_t *comm_share(comm_t *comm);
void    comm_drop(comm_t *comm);

/* Lets this thread use the team, unless the communicator has failed. */
bool comm_enter(comm_t *comm);
void comm_leave(comm_t *comm);

/* Ends its calls, now and later, and tells the peers. `caller` may be NULL. */
void comm_fail(comm_t *comm, ucc_status_t status, const char *caller, const char *cause);
/* Waits until no thread is inside, and all calls have ended. */
void comm_drain(comm_t *comm);
/* Its error, ncclInProgress while the program must not go on, or ncclSuccess. */
ncclResult_t comm_state(comm_t *comm);
/* Refuses what is no communicator of ours. */
ncclResult_t comm_check_handle(const comm_t *comm, const char *caller);
/* Also waits until it has been made, and returns its error. */
ncclResult_t comm_check(comm_t *comm, const char *caller);
/* Ends the team and the program's share. Returns an error that the program has not been told. */
ncclResult_t comm_close(comm_t *comm, bool abort);

#endif
