/* A collective call's arguments, in one shape for all collectives and all their forms. */
#ifndef TUTTI_MPI_CALL_H
#define TUTTI_MPI_CALL_H

#include "mpi/layer.h"

typedef enum {
    KIND_BARRIER,
    KIND_BCAST,
    KIND_GATHER,
    KIND_GATHERV,
    KIND_SCATTER,
    KIND_SCATTERV,
    KIND_ALLGATHER,
    KIND_ALLGATHERV,
    KIND_ALLTOALL,
    KIND_ALLTOALLV,
    KIND_ALLTOALLW,
    KIND_REDUCE, /* From here on they reduce. */
    KIND_ALLREDUCE,
    KIND_REDUCE_SCATTER,
    KIND_REDUCE_SCATTER_BLOCK,
    KIND_SCAN,
    KIND_EXSCAN,
    N_KINDS
} kind_t;

typedef enum { FORM_BLOCKING, FORM_NONBLOCKING, FORM_PERSISTENT } form_t;

/* Who runs a call: we do, or else the MPI, for this reason. */
typedef enum {
    SERVED,
    LEFT_CLOSED,
    LEFT_ONE_RANK,
    LEFT_INTERCOMM,
    LEFT_OTHER_JOB,
    LEFT_FOREIGN_GPU,
    LEFT_NO_TEAM,
    LEFT_TEAM_NOT_YET,
    LEFT_NO_TAG,
    LEFT_NO_TRANSPORT,
    LEFT_OPERATION,
    LEFT_LARGE_FOLD,
    LEFT_ARGUMENT,
    N_VERDICTS
} verdict_t;

/* The buffer that a call sends from or receives into. It has `count`, or else the arrays. */
typedef struct side {
    void               *buffer;
    MPI_Count           count;
    MPI_Datatype        type;
    const void         *counts, *displacements;
    const MPI_Datatype *types; /* In an alltoallw, whose displacements are bytes. */
} side_t;

/* A bcast's buffer is `recv`, and so are a reduction's count and type. */
typedef struct call {
    kind_t       kind;
    form_t       form;
    bool         wide; /* The arrays hold MPI_Count and MPI_Aint, and not int. */
    side_t       send, recv;
    MPI_Op       op;
    int          root;
    MPI_Comm     comm;
    MPI_Info     info;
    MPI_Request *request;
} call_t;

_Static_assert(sizeof(MPI_Count) == sizeof(MPI_Aint), "counts and displacements are read alike");

static inline MPI_Count call_item(const call_t *call, const void *array, int rank)
{
    return call->wide ? ((const MPI_Count *)array)[rank] : ((const int *)array)[rank];
}

#endif
