#include "core/config/signals.h"

#include "utils/loader.h"

#include <stddef.h>

void tutti_signals_save(tutti_signals_t *saved)
{
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &saved->actions[number]);
    sigaltstack(NULL, &saved->stack);
}

/* A handler that another of the program's threads has set meanwhile stays. */
void tutti_signals_restore(const tutti_signals_t *saved, const void *plugin)
{
    for (int number = 1; number < NSIG; number++) {
        struct sigaction now;
        if (sigaction(number, NULL, &now) == 0 &&
            now.sa_handler != saved->actions[number].sa_handler &&
            tutti_loaded_since(plugin, (const void *)now.sa_handler))
            sigaction(number, &saved->actions[number], NULL);
    }
    sigaltstack(&saved->stack, NULL);
}
