/* The core's folders call one way: config, mem, wireup, coll, fault, team, and the top. These are
 * the only calls in the other direction. All are made under the context's lock. */
#ifndef TUTTI_CORE_HOOKS_H
#define TUTTI_CORE_HOOKS_H

#include <ucc/api/tutti_tl.h>

struct tutti_transport;

/* Whether a receive may yet be posted for a message that has come early. */
bool tutti_hook_message_wanted(ucc_context_h context, const struct tutti_key *key);

/* All bytes of a caller's send are here, so its sender may be told. */
void tutti_hook_send_arrived(ucc_context_h context, struct tutti_transport *transport,
                             const tutti_header_t *header);

#endif
