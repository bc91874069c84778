/* A context's proxy: its own context, and the thread that polls it. */
#ifndef TUTTI_CORE_PROXY_THREAD_H
#define TUTTI_CORE_PROXY_THREAD_H

#include "core/proxy/proxy.h"

/* These are called under the lock of the caller's context. */

/* Starts it, unless that is done. */
ucc_status_t proxy_start(ucc_context_h owner);
void         proxy_add_team(proxy_team_t *team);
/* Returns whether the proxy has let go of the team, which it does unless the twin has open calls.
 * With `force` it then keeps the team, but no longer uses the caller's TLs for it. */
bool proxy_remove_team(proxy_team_t *team, bool force);
void proxy_team_free(proxy_team_t *team);

/* Once the context's teams have ended. */
void tutti_proxy_close(ucc_context_h owner);
/* Has the calls of all its teams end by that time. */
void tutti_proxy_stop_at(ucc_context_h context, double when);

#endif
