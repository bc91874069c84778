/* Gives a communicator an id on which its ranks agree without talking, so that its first collective
 * need not block. All ranks make a parent's children in one order, so the id is a hash of the
 * parent's and of the child's number. */
#ifndef TUTTI_MPI_LINEAGE_H
#define TUTTI_MPI_LINEAGE_H

#include "mpi/layer.h"

/* 0 if it does not stem from MPI_COMM_WORLD by calls of all its parent's ranks. */
uint64_t lineage_id(MPI_Comm comm);

void lineage_attach(void *entries[N_ENTRIES]);
void lineage_open(void);
void lineage_close(void);

#endif
