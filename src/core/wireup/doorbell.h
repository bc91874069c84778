/* How a context's threads sleep, and how its local peers and its other threads wake them. */
#ifndef TUTTI_CORE_DOORBELL_H
#define TUTTI_CORE_DOORBELL_H

#include "core/wireup/proc.h"

#include <poll.h>
#include <pthread.h>

/* One thread at a time sleeps on the descriptors. Any others sleep on `news`. */
typedef struct tutti_doorbell {
    int            fd;       /* A datagram socket; -1 until its first use. */
    bool           listened; /* A thread sleeps on it, and has not been rung. */
    bool           taken;    /* That thread has yet to come back. */
    unsigned       waiters;  /* Sleeping threads that wait for a request's end. */
    uint64_t       ends;     /* The context's, when they were last woken. */
    uint64_t       wakes;    /* The context's, when the listener fell asleep. */
    pthread_cond_t news;
} tutti_doorbell_t;

void tutti_doorbell_init(tutti_doorbell_t *doorbell);
void tutti_doorbell_close(tutti_doorbell_t *doorbell);

/* The calls below are made under the context's lock. */

/* Tells local peers whether we sleep, and so must be rung. Returns false if we have no doorbell. */
bool tutti_doorbell_set(ucc_context_h context, bool asleep);

/* A thread begins or ends a sleep from which any request's end should wake it. */
void tutti_doorbell_count_waiter(ucc_context_h context, int change);

/* These two let go of the lock while they sleep. `fds` has room for one more. */
void tutti_doorbell_sleep(ucc_context_h context, struct pollfd *fds, unsigned count,
                          double seconds);
void tutti_doorbell_await_news(ucc_context_h context, double seconds);

/* Wakes a local peer, if it sleeps. */
void tutti_doorbell_ring(const tutti_proc_t *proc);
/* Wakes the context's own threads. */
void tutti_doorbell_ring_own(ucc_context_h context);

#endif
