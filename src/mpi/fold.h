/* A large scan or user's operation, in which each rank folds only its share of the elements. */
#ifndef TUTTI_MPI_FOLD_H
#define TUTTI_MPI_FOLD_H

#include "mpi/job.h"

/* As serve_blocking, for a job that is `in_shares`. */
ucc_status_t fold_in_shares(const job_t *job, const call_t *call);

#endif
