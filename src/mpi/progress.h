/* The lock around the library, and the three ways in which calls advance: by a caller that waits
 * for one, by a caller that tests any request, and by a thread that looks in now and then. */
#ifndef TUTTI_MPI_PROGRESS_H
#define TUTTI_MPI_PROGRESS_H

#include "mpi/layer.h"

#include <stdatomic.h>

typedef struct progress {
    atomic_bool locked;
    atomic_uint wanted; /* Threads that wait for the lock. Those that only poll give way to them. */
    atomic_uint active; /* Our requests that have been started, and not yet completed. */
    atomic_bool lively; /* One has been started since the thread last looked. */
    /* Set while requests wait for their teams to be made, and posts those that can go on. */
    void (*catch_up)(void);
} progress_t;

extern progress_t progress;

void progress_lock_slowly(void);

/* Every call into the library needs the lock. Its holder never calls MPI, which may call us back.
 */
static inline void progress_lock(void)
{
    if (TUTTI_UNLIKELY(atomic_exchange_explicit(&progress.locked, true, memory_order_acquire)))
        progress_lock_slowly();
}

static inline void progress_unlock(void)
{
    atomic_store_explicit(&progress.locked, false, memory_order_release);
}

/* The caller holds the lock, and has just polled. */
static inline void progress_catch_up(void)
{
    if (TUTTI_UNLIKELY(progress.catch_up))
        progress.catch_up();
}

/* Polls the library once. */
void progress_poll(void);

/* Polls the MPI once: a peer may wait for a message of ours before it joins our call. */
void progress_poll_mpi(void);

/* Polls both until the request has ended. The caller holds the lock, which is let go meanwhile. */
ucc_status_t progress_wait(ucc_coll_req_h request);

/* Start and stop the thread. */
bool progress_start(void);
void progress_stop(void);

#endif
