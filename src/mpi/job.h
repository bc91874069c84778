/* A job: one MPI collective as one call of the library, with the copies that it needs. */
#ifndef TUTTI_MPI_JOB_H
#define TUTTI_MPI_JOB_H

#include "mpi/stage.h"

#include <stdlib.h>

typedef struct job {
    comm_t         *comm;
    ucc_coll_args_t args;
    ucc_coll_req_h  request;
    stage_t        *input, *output; /* NULL where the program's buffer serves. */
    bool         prefill; /* The output starts as a copy: it is an input, or may be left short. */
    bool         empty;   /* No rank has anything to send. */
    ucc_status_t failure; /* Of this rank alone, so it cannot leave the call to the MPI. */
    /* A reduction without a kernel gathers its terms, and the MPI folds them on each rank. */
    MPI_Op fold; /* Or MPI_OP_NULL. */
    int    terms;
    bool   dense;
    /* A large one is folded in shares instead, from `src` to `dst` of `args`, which are packed. */
    bool    in_shares;
    piece_t elements;
} job_t;

/* Fills `args`, but for a tag. It is local. Whatever the verdict, job_free ends the job. */
verdict_t job_plan(job_t *job, comm_t *comm, const call_t *call);

/* What comes before each post, and after each end. They return MPI's code. */
int job_load(const job_t *job);
int job_store(const job_t *job);

/* Whether the job still needs this type or this operation. */
bool job_uses(const job_t *job, MPI_Datatype type, MPI_Op op);

static inline void job_free(job_t *job)
{
    if (job->input || job->output) {
        free(job->input);
        free(job->output);
    }
}

#endif
