/* Sits out outages of the network, and gives a silent peer up once somebody has waited
 * UCC_LINK_TIMEOUT for it. All of it runs under the context's lock. */
#ifndef TUTTI_CORE_OUTAGE_H
#define TUTTI_CORE_OUTAGE_H

#include "core/wireup/members.h"

/* Looks at the links to the peers that we wait for, or that wait for us, at most every 250 ms. */
void tutti_outage_check(ucc_context_h context, double now);

/* We wait for a peer, though no team does. It is said again at every tick. */
void tutti_outage_await(tutti_proc_t *proc, double since, double now);

/* A peer says that it has waited for us for so many seconds. */
void tutti_outage_awaits_us(tutti_proc_t *proc, double waited);

/* Whether a lost remote peer's process has ended, as far as its transport can tell within a
 * fraction of a second. */
bool tutti_outage_verify(tutti_proc_t *proc);

/* The team is being destroyed. If it has had a failure, the context will not linger for its
 * members.
 */
void tutti_outage_depart(ucc_team_h team);

/* The context is ending: waits until its last bytes have been acknowledged, also through an outage.
 * A call that has ended well here may still need them elsewhere. */
void tutti_outage_linger(ucc_context_h context);

/* In a forked child, which would otherwise keep its parent's connections open. */
void tutti_outage_disown(ucc_context_h context);

#endif
