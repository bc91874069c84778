/* Large-count calls that we leave to an MPI which has none. A program that looks for those, as
 * mpi4py does, finds our names and calls them. */
#ifndef TUTTI_MPI_NARROW_H
#define TUTTI_MPI_NARROW_H

#include "mpi/call.h"

/* Turns the call into one with int counts. Returns MPI's code, and has called the handler. */
int narrow_call(call_t *call);

#endif
