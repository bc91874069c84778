/* A rank may block in any MPI call while a peer needs its part in an open collective, or the last
 * bytes that it has given to the network. So a thread polls the library now and then. It never
 * calls MPI or a user's function, and so needs no thread level. */
#include "mpi/progress.h"

#include "utils/threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A wait first polls the library alone, which is enough for a call that all ranks have entered. */
#define PROGRESS_FIRST_POLLS 32
#define PROGRESS_LATER_POLLS 4
/* The thread's naps, while the program uses requests and while it does not. Nobody wakes it, since
 * that system call would cost more than a small collective. */
#define PROGRESS_SHORT_NAP_US 1000
#define PROGRESS_LONG_NAP_US  10000
/* After a move, the thread waits this long for the peer's answer. */
#define PROGRESS_ANSWER_SECONDS 100e-6

progress_t progress;

static pthread_t progress_thread;
static pid_t     progress_process; /* The one that has the thread, or 0. A forked child has none. */
static atomic_bool progress_stopping;

void progress_lock_slowly(void)
{
    progress.wanted++;
    while (atomic_exchange(&progress.locked, true))
        sched_yield();
    progress.wanted--;
}

static bool progress_is_wanted(void)
{
    return atomic_load_explicit(&progress.wanted, memory_order_relaxed);
}

static bool progress_try_lock(void)
{
    return !progress_is_wanted() && !atomic_exchange(&progress.locked, true);
}

void progress_poll(void)
{
    if (!progress_try_lock()) {
        sched_yield();
        return;
    }
    ucc_context_progress(layer.context);
    progress_catch_up();
    progress_unlock();
}

/* No message is ever waiting for this probe, so the MPI polls its network. */
void progress_poll_mpi(void)
{
    int found;
    PMPI_Iprobe(MPI_ANY_SOURCE, 0, layer.world, &found, MPI_STATUS_IGNORE);
}

ucc_status_t progress_wait(ucc_coll_req_h request)
{
    ucc_status_t status;
    for (unsigned polls = PROGRESS_FIRST_POLLS;
         (status = ucc_collective_test(request)) == UCC_INPROGRESS; polls--) {
        if (!polls || progress_is_wanted()) {
            progress_unlock();
            progress_poll_mpi();
            while (!progress_try_lock())
                sched_yield();
            polls = PROGRESS_LATER_POLLS;
        }
        ucc_context_progress(layer.context);
        progress_catch_up();
    }
    return status;
}

/* ---- The thread ---- */

/* Returns false once it is to stop. */
static bool progress_nap(void)
{
    const bool lively = atomic_exchange(&progress.lively, false) || progress.active;
    usleep(lively ? PROGRESS_SHORT_NAP_US : PROGRESS_LONG_NAP_US);
    return !progress_stopping;
}

static void *progress_run(void *unused)
{
    while (progress_nap()) {
        for (double end = 0; progress_try_lock();) {
            const bool moved = tutti_context_advance(layer.context);
            progress_catch_up();
            progress_unlock();
            if (moved)
                end = tutti_now() + PROGRESS_ANSWER_SECONDS;
            else if (tutti_now() > end)
                break;
        }
    }
    return unused;
}

bool progress_start(void)
{
    const int error = tutti_thread_start(&progress_thread, "tutti-mpi", progress_run, NULL);
    if (error) {
        tutti_fail(UCC_ERR_NO_RESOURCE, "cannot start a progress thread: %s", strerror(error));
        return false;
    }
    progress_process = getpid();
    atexit(progress_stop); /* Without MPI_Finalize, it must end before the transports do. */
    return true;
}

void progress_stop(void)
{
    if (progress_process != getpid())
        return;
    progress_process  = 0;
    progress_stopping = true;
    pthread_join(progress_thread, NULL);
}
