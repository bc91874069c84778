/* The failure detector: peers that are lost, and the teams that needed them. All of it runs under
 * the context's lock. */
#ifndef TUTTI_CORE_DETECTOR_H
#define TUTTI_CORE_DETECTOR_H

#include "core/fault/notice.h"
#include "core/wireup/members.h"

void tutti_detector_init(ucc_team_h team);

/* If a member has aborted the team or is lost, says so and returns the error. */
ucc_status_t tutti_detector_explain(ucc_team_h team);

/* Makes a member our neighbour: each side watches the other, and is owed its goodbye. */
void tutti_detector_watch(ucc_team_h team, uint32_t rank);

/* Looks whether local peers and neighbours are alive: every 100 ms, and more often in the first
 * moments of a wait that began at `since`. If `now` is 0 it looks at once, but leaves the links
 * alone. */
void tutti_detector_probe(ucc_context_h context, double now, double since);

/* Releases lost peers' messages, and fails the teams that have lost a member. */
void tutti_detector_settle(ucc_context_h context, double now);

/* Gives up a remote peer that may well be alive, and closes our connections to it. Its teams fail.
 */
void tutti_detector_drop(tutti_proc_t *proc);
/* Gives up a peer that has closed its connection or given us up, and finds out if it has ended. */
void tutti_detector_lose(tutti_proc_t *proc);

/* Another member says that the team has had this loss, if any. That fails this team alone. */
void tutti_detector_hear(ucc_team_h team, const tutti_loss_t *loss);

/* Looks for a member that we had given up before the team knew its members. */
void tutti_detector_find(ucc_team_h team);

/* Names the team's lost member, and returns the error. */
ucc_status_t tutti_detector_report(ucc_team_h team);

/* Fails the team if it has lost a member whose finished calls we have caught up with. */
void tutti_detector_apply(ucc_team_h team);

/* Gives up a member that we wait for, once its connection has ended and nothing more can come. */
void tutti_detector_give_up(ucc_team_h team, tutti_proc_t *proc, double now);

/* The same for a wait that is no team's. */
void tutti_detector_await(tutti_proc_t *proc, double now);

/* A transport has failed a message: looks for a lost member behind that. */
void tutti_detector_suspect(ucc_team_h team);

#endif
