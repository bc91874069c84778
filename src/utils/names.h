/* The collectives' names, as settings, messages and tools spell them. */
#ifndef TUTTI_UTILS_NAMES_H
#define TUTTI_UTILS_NAMES_H

#include <ucc/api/ucc.h>

#define TUTTI_COLL_TYPE_COUNT 16

/* By the number of the type's bit. Ends with NULL. */
extern const char *const tutti_coll_names[TUTTI_COLL_TYPE_COUNT + 1];

/* "allreduce", or "unknown" for a value that is not one collective. */
const char *tutti_coll_name(ucc_coll_type_t type);

/* A send and a receive go where a collective's type does. */
#define TUTTI_CALL_SEND ((ucc_coll_type_t)UCC_BIT(TUTTI_COLL_TYPE_COUNT))
#define TUTTI_CALL_RECV ((ucc_coll_type_t)UCC_BIT(TUTTI_COLL_TYPE_COUNT + 1))

#endif
