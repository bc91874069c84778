/* MPI's collective functions. */
#ifndef TUTTI_MPI_COLLECTIVES_H
#define TUTTI_MPI_COLLECTIVES_H

#include "mpi/entries.h"

void collectives_attach(void *entries[N_ENTRIES]);

#endif
