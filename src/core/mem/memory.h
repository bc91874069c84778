/* The open memory components, and how a caller's range gets its memory type. */
#ifndef TUTTI_CORE_MEMORY_H
#define TUTTI_CORE_MEMORY_H

#include <ucc/api/tutti_mc.h>

/* Called once for each component that opened, before any context exists. */
void tutti_memory_register(const tutti_mc_t *mc);

/* The types that some component serves. Where only the host's is set, no range needs a query. */
extern uint64_t tutti_memory_types;

/* Whether every component other than the host's is dormant. */
bool tutti_memory_dormant(void);

/* Resolves `*type` for a range that is not empty: UNKNOWN is detected, and a stated type that no
 * component serves is refused with a line that names it. */
ucc_status_t tutti_memory_classify(const void *address, size_t bytes, ucc_memory_type_t *type);

const char *tutti_memory_type_name(ucc_memory_type_t type);

#endif
