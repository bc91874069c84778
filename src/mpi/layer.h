/* The layer: MPI's collectives on Tutti. It is built once for each ABI.
 *
 * A call is read into a call_t (collectives.c), and becomes a job on a team of its communicator
 * (job.c) or is left to the MPI. That choice must fall alike on all ranks, so it depends only on
 * what MPI makes all ranks share. The one exception is an argument that the MPI will refuse.
 *
 * We define the PMPI_ names of entries.h too, so the MPI's own are reached through MPI_OWN. */
#ifndef TUTTI_MPI_LAYER_H
#define TUTTI_MPI_LAYER_H

#include "mpi/entries.h"
#include "utils/macros.h"

#include <ucc/api/tutti_ext.h>
#include <ucc/api/tutti_plugin.h>

#include <mpi.h>

typedef struct layer {
    void *const  *own;
    bool          open;        /* From MPI_Init until MPI_Finalize. */
    ucc_context_h context;     /* NULL in a job of one rank, or where some rank could make none. */
    MPI_Comm      world;       /* Our own copy, whose errors are returned. */
    bool          foreign_gpu; /* Why there is no context: see layer_find_foreign_gpu. */
    int           rank, size;
} layer_t;

extern layer_t layer;

#define MPI_OWN(name) ((__typeof__(PMPI_##name) *)layer.own[ENTRY_##name])

/* Calls the communicator's error handler, and returns `code`. */
int layer_raise(MPI_Comm comm, int code);

int layer_error_class(int code);

/* The error class for a status. */
int layer_error(ucc_status_t status);

#endif
