/* What the proxy does for one team. */
#ifndef TUTTI_CORE_PROXY_RUN_H
#define TUTTI_CORE_PROXY_RUN_H

#include "core/proxy/proxy.h"

/* Takes its calls as far as they go, and returns whether anything moved. */
bool proxy_run(proxy_team_t *team, double now);

/* A failure counts before the request has ended, since the caller's buffers are not on the wire.
 * Its line is then this thread's last. */
ucc_status_t proxy_request_test(const tutti_request_t *request);

/* Has the proxy end the team's calls. Any thread may call it. */
void proxy_abort(proxy_team_t *team, const char *reason);

void proxy_record_free(proxy_record_t *record);
/* Ends an eager record. Unless `well`, it is kept, since a failed request may still read it. */
void proxy_record_close(proxy_team_t *team, proxy_record_t *record, bool well);

#endif
