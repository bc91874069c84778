/* MPI's wait and test calls, for any mix of its requests and ours. */
#ifndef TUTTI_MPI_COMPLETION_H
#define TUTTI_MPI_COMPLETION_H

#include "mpi/entries.h"

void completion_attach(void *entries[N_ENTRIES]);

#endif
