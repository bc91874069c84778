/* Whether the client is Open MPI, which cannot be told of an error on one rank alone. See
 * coll/open_mpi.h. */
#ifndef TUTTI_CORE_CONFIG_CLIENT_H
#define TUTTI_CORE_CONFIG_CLIENT_H

#include "core/config/variables.h"

/* A symbol as the code at `address` would find it, though its library was not loaded globally. */
void *tutti_open_mpi_symbol(const void *address, const char *name);

/* Whether the code at `caller`, which reads the settings with this prefix, is Open MPI's. */
bool tutti_open_mpi_detect(const char *prefix, const void *caller);

/* Ends the process, and so the job, for the error that this thread has just logged. */
_Noreturn void tutti_open_mpi_abort(void);

/* Returns `status`, unless that is an error of this rank alone and the client is Open MPI. */
static inline ucc_status_t tutti_open_mpi_guard(const tutti_variables_t *variables,
                                                ucc_status_t             status)
{
    if (status < 0 && variables->open_mpi)
        tutti_open_mpi_abort();
    return status;
}

#endif
