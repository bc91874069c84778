/* What the top of the core shares. */
#ifndef TUTTI_CORE_CONTEXT_H
#define TUTTI_CORE_CONTEXT_H

#include "core/objects/context.h"

/* Destroys the contexts that the library still has. */
void tutti_contexts_end(ucc_lib_h lib);

/* The next context that tutti_context_close_at_exit has named, or NULL. */
ucc_context_h tutti_contexts_take_exiting(void);
/* Ends a context, but leaves its handle for a later ucc_context_destroy. */
void tutti_context_close(ucc_context_h context);

/* Stops the progress thread, if there is one. */
void tutti_context_stop_thread(ucc_context_h context);

#endif
