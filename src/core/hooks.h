/* The core's folders call one way: each only those before it in consensus, mem, config, wireup,
 * coll, fault, team, recovery, proxy and the top. These are the only calls in the other direction.
 * scripts/layers checks that. */
#ifndef TUTTI_CORE_HOOKS_H
#define TUTTI_CORE_HOOKS_H

#include "core/objects/awaited.h"
#include "core/wireup/proc.h"

struct tutti_failed_setup;
struct tutti_letter;
struct tutti_request;
struct tutti_transport;

/* ---- In coll/ ---- */

/* All bytes of a caller's send are here, so its sender may be told. */
void tutti_transfer_arrived(ucc_context_h context, struct tutti_transport *transport,
                            const tutti_header_t *header);

/* ---- In fault/ ---- */

/* A TL has failed the request with `status`. If a peer is the cause, says so. Returns the status
 * that the request ends with. */
ucc_status_t tutti_watchdog_explain(struct tutti_request *request, ucc_status_t status);
/* A message from `rank` belongs to a call with other arguments, or with another history. Returns
 * the error. */
ucc_status_t tutti_watchdog_mismatch(struct tutti_request *request, uint32_t rank,
                                     uint32_t history);
/* Asks a member to drop the messages of the call that has this header. */
void tutti_control_recall(ucc_team_h team, tutti_proc_t *to, const tutti_header_t *header);
/* Lists some of the team's ranks that the request is known to wait for. */
unsigned tutti_awaited_ranks(const struct tutti_request *request,
                             uint32_t                    ranks[TUTTI_MAX_AWAITED]);

/* ---- In team/ ---- */

/* Whether a receive may yet be posted for a message that has come early. */
bool tutti_message_wanted(ucc_context_h context, const struct tutti_key *key);
/* Logs why `caller` cannot use the team, and returns the status. */
ucc_status_t tutti_team_refuse(ucc_team_h team, const char *caller);
/* Starts a team of some of `parent`'s ranks, among them ours. It is made as progress goes on, until
 * its `status` says otherwise. `purpose` tells apart one parent's teams of the same members. */
ucc_status_t tutti_team_create_sub(ucc_team_h parent, const uint32_t *ranks, uint32_t size,
                                   uint64_t purpose, ucc_team_h *team);
/* Marks the team as failed, and ends its creation or its calls. `report` logs the cause. */
void tutti_team_fail(ucc_team_h team, ucc_status_t (*report)(ucc_team_h));
/* A member says that the creation `attempt` has failed there. */
void tutti_setup_refused(const tutti_proc_t *member, uint64_t attempt, const tutti_loss_t *loss);
/* NULL unless it has failed there. It can tell for ourselves, and for a peer whose segment is
 * mapped. */
const struct tutti_failed_setup *tutti_setup_failure(const tutti_proc_t *proc, uint64_t attempt);
/* Takes a TUTTI_MAIL_ASK_CONTACTS or a TUTTI_MAIL_CONTACTS. */
void tutti_ring_receive(ucc_context_h context, const struct tutti_letter *letter);

/* ---- In recovery/ ---- */

/* Takes a letter of any kind from TUTTI_MAIL_CONSENSUS on. */
void tutti_recovery_receive(ucc_context_h context, const struct tutti_letter *letter);
/* A team that has a part there is being destroyed. */
void tutti_recovery_depart(ucc_team_h team);

/* ---- In proxy/ ---- */

/* Sets `team->proxied`, unless that is done. It waits for all ranks, without the lock. `promised`
 * is as for tutti_team_open_streams. */
ucc_status_t tutti_proxy_open(ucc_team_h team, void *stream, double seconds, bool promised);

/* ---- At the top ---- */

/* A threaded context with the same settings, which only its `owner` destroys. */
ucc_status_t tutti_context_create_proxy(ucc_context_h owner, ucc_context_h *proxy);
/* Whether the handle came from ucc_init and has not been finalized. */
bool tutti_lib_is_open(ucc_lib_h lib);

/* Some public functions are called from below too: tutti_team_abort() for a detached or enqueued
 * call that has failed, ucc_context_progress() while a team or such a call is set up, and
 * tutti_context_advance() while a team recovers. A proxy is a client of its own context: it also
 * calls ucc_context_destroy() and tutti_request_wait(). */

#endif
