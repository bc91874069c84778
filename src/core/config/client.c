/* Tells Open MPI by its symbols, and ends its job. */
#include "core/config/client.h"

#include "utils/log.h"

#include <ucc/api/tutti_ext.h>

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void *tutti_open_mpi_symbol(const void *address, const char *name)
{
    Dl_info info;
    void *library = dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *symbol  = dlsym(library ? library : RTLD_DEFAULT, name);
    if (library)
        dlclose(library);
    return symbol;
}

bool tutti_open_mpi_detect(const char *prefix, const void *caller)
{
    return prefix && (strcmp(prefix, "OMPI") == 0 || strcmp(prefix, "OSHMEM") == 0) &&
           tutti_open_mpi_symbol(caller, "ompi_mpi_comm_world");
}

/* MPI_Abort would enter our progress again. mpirun ends the other ranks when one exits, and under
 * other launchers they fail on our death. */
void tutti_open_mpi_abort(void)
{
    tutti_print("ending the job, since Open MPI would hang or go on with wrong data after this: %s",
                tutti_last_error());
    fflush(stdout);
    _exit(EXIT_FAILURE);
}
