/* Keeps UCX's start from taking what belongs to the program that hosts us. */
#ifndef TUTTI_TL_UCP_HOST_H
#define TUTTI_TL_UCP_HOST_H

#include <signal.h>

/* Loads UCX's modules, but those that start the CUDA driver only once the program has. */
void host_load_modules(void);

/* UCX's thread inherits the signal mask of the one that starts it, and would then get signals that
 * the program means to wait for. This blocks them, until the caller restores `old`. */
void host_block_signals(sigset_t *old);

#endif
