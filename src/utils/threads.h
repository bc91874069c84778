/* The library's own threads. */
#ifndef TUTTI_UTILS_THREADS_H
#define TUTTI_UTILS_THREADS_H

#include <math.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>

/* As pthread_create. The thread takes no signal, since those are the host program's. */
static inline int tutti_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                     void *state)
{
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    const int error = pthread_create(thread, NULL, run, state);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (!error)
        pthread_setname_np(*thread, name);
    return error;
}

/* Returns whether the semaphore was posted before `until`, which is a time of tutti_now(). */
static inline bool tutti_thread_nap(sem_t *wake, double until)
{
    const struct timespec time = {(time_t)until, (long)((until - floor(until)) * 1e9)};
    return sem_clockwait(wake, CLOCK_MONOTONIC, &time) == 0;
}

#endif
