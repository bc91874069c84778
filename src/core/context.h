/* What the top of the core shares. */
#ifndef TUTTI_CORE_CONTEXT_H
#define TUTTI_CORE_CONTEXT_H

#include "core/objects/context.h"

/* Destroys the contexts that the library still has. */
void tutti_contexts_end(ucc_lib_h lib);

/* Stops the progress thread, if there is one. */
void tutti_context_stop_thread(ucc_context_h context);

#endif
