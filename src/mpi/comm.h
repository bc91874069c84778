/* What we keep for a communicator, from its first collective until it is freed. */
#ifndef TUTTI_MPI_COMM_H
#define TUTTI_MPI_COMM_H

#include "mpi/call.h"

#include <stdatomic.h>

#define COMM_CACHE_BITS 8

/* MPI wants blocking and nonblocking collectives in one order on all ranks, but the MPIs match each
 * sort by itself, and some programs rely on that. */
enum { TEAM_BLOCKING, TEAM_REQUESTS, N_TEAMS };

typedef struct comm {
    _Atomic(MPI_Comm) handle;         /* MPI_COMM_NULL once the program has freed it. */
    ucc_team_h        teams[N_TEAMS]; /* NULL until they are needed. */
    verdict_t         verdict;
    bool              ready; /* It has teams that work. */
    int               rank, size;
    unsigned          tags;  /* How many its persistent collectives have taken. */
    unsigned          users; /* The handle and our requests. Under the lock, as is the next. */
    ucc_status_t      made;  /* Of the requests' team, as request_catch_up last saw it. */
    uint64_t    *arrays;     /* Room for the counts of one call, until the library has read them. */
    struct comm *next_spare;
} comm_t;

/* Read without the lock. A comm_t is reused but never freed, so a stale entry is harmless. */
extern comm_t *_Atomic comm_cache[1 << COMM_CACHE_BITS];

/* Spreads handles, which are small numbers or addresses, over a table of 2^bits. */
#define HANDLE_HASH(handle, bits) \
    ((uint64_t)(uintptr_t)(handle)*0x9e3779b97f4a7c15 >> (64 - (bits)))

comm_t *comm_look_up(MPI_Comm handle);

/* Never NULL: the verdict says whether we serve it. */
static inline comm_t *comm_find(MPI_Comm handle)
{
    comm_t *comm = atomic_load_explicit(&comm_cache[HANDLE_HASH(handle, COMM_CACHE_BITS)],
                                        memory_order_acquire);
    return TUTTI_LIKELY(comm && atomic_load_explicit(&comm->handle, memory_order_relaxed) == handle)
               ? comm
               : comm_look_up(handle);
}

/* Waits for all ranks. If it fails on any of them, the verdict says so on all. */
void comm_make_teams(comm_t *comm);

/* Only starts the team for requests, and waits for nobody. Returns who serves them. */
verdict_t comm_start_team(comm_t *comm);

/* For an error that keeps this rank out of a call: its peers then fail too, and do not wait. */
void comm_abort(comm_t *comm, const char *reason);

/* Drops a user. The caller holds the lock. */
void comm_release(comm_t *comm);

void comm_open(void);
void comm_close(void);

#endif
