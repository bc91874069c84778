/* Gives the program back the signals that a plugin's libraries take as they load. UCX takes SIGHUP,
 * SIGSEGV, SIGBUS, SIGILL and SIGFPE, and the thread's signal stack. */
#ifndef TUTTI_CORE_SIGNALS_H
#define TUTTI_CORE_SIGNALS_H

#include <signal.h>

typedef struct tutti_signals {
    struct sigaction actions[NSIG];
    stack_t          stack;
} tutti_signals_t;

void tutti_signals_save(tutti_signals_t *saved);

/* `plugin` is an address in the plugin that has been loaded since. */
void tutti_signals_restore(const tutti_signals_t *saved, const void *plugin);

#endif
