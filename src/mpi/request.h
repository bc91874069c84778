/* Our nonblocking and persistent collectives.
 *
 * The program's handle for one is a persistent request of the MPI's that is never started. So it is
 * a valid handle in every language, and the MPI's wait and test calls pass over it as inactive. */
#ifndef TUTTI_MPI_REQUEST_H
#define TUTTI_MPI_REQUEST_H

#include "mpi/job.h"

typedef struct request request_t;

/* Takes the job over if it succeeds, and starts a nonblocking one. UCC_ERR_NOT_SUPPORTED means that
 * all ranks refuse it. */
ucc_status_t request_create(const job_t *job, const call_t *call);

bool request_is_ours(MPI_Request handle);

/* NULL unless the handle is one of ours that has been started, and not yet completed. */
request_t *request_find_active(MPI_Request handle);

/* Only looks. */
bool request_has_ended(const request_t *request);

void request_wait(request_t *request);

/* For a request that has ended: delivers its result, sets `status` but for its MPI_ERROR, and
 * returns its code, without calling a handler. Unless `handle` is NULL, that completes it. `*comm`
 * is set if it has failed. */
int request_conclude(request_t *request, MPI_Request *handle, MPI_Status *status, MPI_Comm *comm);

void request_attach(void *entries[N_ENTRIES]);
void request_open(void);
void request_close(void);

#endif
