/* The NAME=VALUE pairs that the user gave, wherever they came from. */
#ifndef TUTTI_CORE_VARIABLES_H
#define TUTTI_CORE_VARIABLES_H

#include <ucc/api/tutti_plugin.h>

#define TUTTI_NAME_BYTES 128

/* A later one overrides an earlier one. */
typedef enum { TUTTI_FROM_FILE, TUTTI_FROM_ENVIRONMENT, TUTTI_FROM_CALL } tutti_source_t;

typedef struct tutti_variable {
    char           name[TUTTI_NAME_BYTES]; /* In capitals, without any prefix: "TL_UCP_TUNE". */
    char          *value;
    char          *origin; /* What a message calls it: "ucc.conf:3: UCC_TL_UCP_TUNE". */
    tutti_source_t source;
    bool           prefixed; /* It had the caller's prefix, and so overrides one without. */
} tutti_variable_t;

typedef struct tutti_variables {
    char              prefix[TUTTI_NAME_BYTES]; /* "UCC_", or such as "OMPI_UCC_". */
    tutti_variable_t *items;
    size_t            count;
    bool              open_mpi; /* That is the caller. See open_mpi.h. */
} tutti_variables_t;

/* Starts an empty set. `prefix` is the caller's, or NULL. */
ucc_status_t tutti_variables_init(tutti_variables_t *variables, const char *prefix);
ucc_status_t tutti_variables_copy(const tutti_variables_t *variables, tutti_variables_t *copy);
void         tutti_variables_free(tutti_variables_t *variables);

/* Replaces what an earlier call read. */
ucc_status_t tutti_variables_read_environment(tutti_variables_t *variables);
ucc_status_t tutti_variables_read_file(tutti_variables_t *variables, const char *path);
ucc_status_t tutti_variables_set(tutti_variables_t *variables, const char *name, const char *value);

/* The variable that counts, of those called `name` or `general`, or NULL. `general` may be NULL,
 * and gives way to a `name` from the same source. */
const tutti_variable_t *tutti_variables_find(const tutti_variables_t *variables, const char *name,
                                             const char *general);

#endif
