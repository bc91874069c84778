/* Tells our settings from those of UCC that mean nothing here, and both from slips of the hand. */
#ifndef TUTTI_CORE_SPELLING_H
#define TUTTI_CORE_SPELLING_H

#include "core/config/settings.h"

typedef enum { TUTTI_NAME_SETTING, TUTTI_NAME_IGNORED, TUTTI_NAME_UNKNOWN } tutti_name_kind_t;

/* `name` is as in tutti_variable_t. `nearest` gets the setting that is most like it. */
tutti_name_kind_t tutti_spelling_check(const char *name, char nearest[TUTTI_NAME_BYTES]);

/* Warns of each unknown variable, once. */
void tutti_spelling_warn(const tutti_variables_t *variables);

/* Whether UCC or a full build of Tutti has such a component. */
bool tutti_spelling_knows(tutti_kind_t kind, const char *name);

void tutti_spelling_print_ignored(FILE *stream);

#endif
