/* Keeps the process's limit on open files above what its contexts may come to need. A transport
 * connects when it first sends, and UCX aborts the process if it then finds no descriptor. */
#ifndef TUTTI_CORE_DESCRIPTORS_H
#define TUTTI_CORE_DESCRIPTORS_H

#include <ucc/api/ucc.h>

/* Raises the soft limit, if need be and as far as the hard one allows, to leave room for the
 * context and for all the peers that it knows. */
void tutti_descriptors_reserve(ucc_context_h context);
void tutti_descriptors_release(ucc_context_h context);

/* Fails, with a line, unless the limit lets this rank connect to every member. */
ucc_status_t tutti_descriptors_check(ucc_team_h team);

#endif
