/* The thread that runs the tasks of a family of communicators, and sleeps when they have none. */
#include "nccl/comm.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/prctl.h>

/* When nothing has moved for `patience` seconds, the thread naps between looks. */
static const struct {
    double patience, nap;
} worker_paces[] = {
    /* Even now the context answers its peers, and lets freed GPU memory go. */
    [TASK_NONE] = {200e-6, 0.1},
    /* Nothing waits for us, unless it fails. */
    [TASK_ON_GPU] = {200e-6, 500e-6},
    /* Some rank or stream is late, and a nap is little beside that. */
    [TASK_WAITING] = {5e-3, 100e-6},
};

#define WORKER_TIMER_SLACK_NS 1000
#define WORKER_EXIT_SECONDS   5.0

static pthread_mutex_t workers_lock  = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t  workers_fewer = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, worker) workers; /* Those whose thread uses the library. */

static int worker_wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, double time)
{
    const struct timespec until = {(time_t)time, (long)((time - floor(time)) * 1e9)};
    return pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &until);
}

void worker_rouse(worker_t *worker)
{
    worker->roused = true;
    pthread_cond_signal(&worker->work);
}

static void worker_close_library(worker_t *worker)
{
    if (worker->context)
        ucc_context_destroy(worker->context);
    ucc_finalize(worker->lib);
    worker->context = NULL;
    worker->lib     = NULL;
    pthread_mutex_lock(&workers_lock);
    LIST_REMOVE(worker, entry);
    pthread_cond_broadcast(&workers_fewer);
    pthread_mutex_unlock(&workers_lock);
}

/* This and the next are called with the lock, and free it while they work. */
static void worker_close(worker_t *worker, comm_t *comm)
{
    TAILQ_REMOVE(&worker->comms, comm, entry);
    const bool last = TAILQ_EMPTY(&worker->comms);
    pthread_mutex_unlock(&worker->lock);
    task_close_teams(comm);
    products_free(&comm->products);
    if (last)
        worker_close_library(worker);
    pthread_mutex_lock(&worker->lock);
    comm->closed = true;
    pthread_cond_broadcast(&worker->news);
    comm_drop(comm);
}

static void worker_release(worker_t *worker, task_t *task, tutti_mark_t end)
{
    if (task->released)
        return;
    task->released  = true;
    task->comm->end = end;
    task->comm->released++;
    pthread_cond_broadcast(&worker->news);
}

/* A task starts once those before it are released, and they end in order. */
static task_state_t worker_serve(worker_t *worker, comm_t *comm)
{
    task_state_t state = TASK_NONE;
    for (task_t *task = STAILQ_FIRST(&comm->tasks); task; task = STAILQ_NEXT(task, entry)) {
        pthread_mutex_unlock(&worker->lock);
        state = task_advance(task);
        pthread_mutex_lock(&worker->lock);
        if (state == TASK_ENDED && task == STAILQ_FIRST(&comm->tasks)) {
            STAILQ_REMOVE_HEAD(&comm->tasks, entry);
            worker_release(worker, task, (tutti_mark_t){0});
            pthread_mutex_unlock(&worker->lock);
            task_free(task);
            pthread_mutex_lock(&worker->lock);
            return state;
        }
        if (state == TASK_WAITING || state == TASK_MOVED)
            return state;
        if (!task->one_stream || comm->failed)
            return TASK_WAITING;
        worker_release(worker, task, comm->last_end);
        state = TASK_ON_GPU;
    }
    return state;
}

static task_state_t worker_turn(worker_t *worker)
{
    task_state_t busiest = TASK_NONE;
    for (comm_t *comm = TAILQ_FIRST(&worker->comms), *next; comm; comm = next) {
        const task_state_t state = worker_serve(worker, comm);
        busiest                  = MAX(busiest, state);
        next                     = TAILQ_NEXT(comm, entry);
        if (comm->closing && STAILQ_EMPTY(&comm->tasks))
            worker_close(worker, comm);
    }
    return busiest;
}

static void *worker_run(void *state)
{
    worker_t *worker = state;
    double    moved  = tutti_now();

    prctl(PR_SET_NAME, "tutti-nccl");
    prctl(PR_SET_TIMERSLACK, WORKER_TIMER_SLACK_NS);
    pthread_mutex_lock(&worker->lock);
    while (worker->lib) {
        const task_state_t busiest = worker_turn(worker);
        const double       now     = tutti_now();
        if (busiest >= TASK_MOVED || worker->roused)
            moved = now;
        else if (worker->lib && now > moved + worker_paces[busiest].patience &&
                 !worker_wait_until(&worker->work, &worker->lock, now + worker_paces[busiest].nap))
            moved = tutti_now();
        worker->roused = false;
        pthread_mutex_unlock(&worker->lock);
        if (worker->context && tutti_context_advance(worker->context))
            moved = tutti_now();
        else if (busiest < TASK_MOVED)
            sched_yield();
        pthread_mutex_lock(&worker->lock);
    }
    pthread_mutex_unlock(&worker->lock);
    worker_drop(worker);
    return NULL;
}

/* A thread must not go on into the libraries that the exit takes down. Calls that have returned get
 * to end, since peers count on them. */
static void workers_end(void)
{
    const double deadline = tutti_now() + WORKER_EXIT_SECONDS;
    worker_t    *worker;
    comm_t      *comm;

    pthread_mutex_lock(&workers_lock);
    LIST_FOREACH (worker, &workers, entry) {
        pthread_mutex_lock(&worker->lock);
        TAILQ_FOREACH (comm, &worker->comms, entry) {
            if (comm->released < comm->queued)
                comm_fail_locked(comm, ERROR_USAGE, "the process exits");
            comm->closing = comm->error_seen = true;
        }
        worker_rouse(worker);
        pthread_mutex_unlock(&worker->lock);
    }
    while (!LIST_EMPTY(&workers) && !worker_wait_until(&workers_fewer, &workers_lock, deadline))
        ;
    pthread_mutex_unlock(&workers_lock);
}

static void workers_forget(void)
{
    workers_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    LIST_INIT(&workers);
}

/* Exit handlers run in reverse, so this comes after the driver's and the library's set-up. */
static void workers_watch_process(void)
{
    atexit(workers_end);
    pthread_atfork(NULL, NULL, workers_forget);
}

static ucc_status_t worker_start(worker_t *worker)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_t             thread;

    pthread_once(&once, workers_watch_process);
    pthread_mutex_lock(&workers_lock);
    const int error = pthread_create(&thread, NULL, worker_run, worker);
    if (!error) {
        atomic_fetch_add(&worker->users, 1);
        LIST_INSERT_HEAD(&workers, worker, entry);
        pthread_detach(thread);
    }
    pthread_mutex_unlock(&workers_lock);
    errno = error;
    return error ? tutti_fail(UCC_ERR_NO_RESOURCE, "cannot start a communicator's thread: %m")
                 : UCC_OK;
}

ucc_status_t worker_adopt(worker_t *worker, comm_t *comm)
{
    pthread_mutex_lock(&worker->lock);
    const bool first = !worker->adopted, open = first || !TAILQ_EMPTY(&worker->comms);
    if (open)
        TAILQ_INSERT_TAIL(&worker->comms, comm, entry);
    worker->adopted = true;
    pthread_mutex_unlock(&worker->lock);

    const ucc_status_t status = first  ? worker_start(worker)
                                : open ? UCC_OK
                                       : tutti_fail(ERROR_USAGE, "the process exits");
    if (status == UCC_OK)
        atomic_fetch_add(&worker->users, 1);
    return status;
}

static ucc_status_t worker_open_library(ucc_lib_h *lib)
{
    const ucc_lib_params_t params = {.mask        = UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCC_THREAD_MULTIPLE};
    ucc_lib_config_h       config;
    ucc_status_t           status = ucc_lib_config_read(NULL, NULL, &config);
    if (status == UCC_OK) {
        status = ucc_init(&params, config, lib);
        ucc_lib_config_release(config);
    }
    return status;
}

ucc_status_t worker_create(const unique_id_t *id, worker_t **created)
{
    ucc_lib_h          lib;
    const ucc_status_t status = worker_open_library(&lib);
    if (status != UCC_OK)
        return status;
    worker_t *worker = *created = malloc(sizeof(*worker));
    if (!worker) {
        ucc_finalize(lib);
        return error_no_memory("a communicator");
    }
    *worker = (worker_t){.users = 1,
                         .lock  = PTHREAD_MUTEX_INITIALIZER,
                         .work  = PTHREAD_COND_INITIALIZER,
                         .news  = PTHREAD_COND_INITIALIZER,
                         .id    = *id,
                         .lib   = lib};
    TAILQ_INIT(&worker->comms);
    return UCC_OK;
}

void worker_drop(worker_t *worker)
{
    if (atomic_fetch_sub(&worker->users, 1) > 1)
        return;
    if (worker->lib) /* Its thread never started. */
        ucc_finalize(worker->lib);
    free(worker);
}
