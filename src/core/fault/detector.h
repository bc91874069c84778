/* Peers that are gone, and the teams that needed them. All of it runs under the context's lock.
 */
#ifndef TUTTI_CORE_DETECTOR_H
#define TUTTI_CORE_DETECTOR_H

#include "core/team/team.h"

/* If a member has aborted the team or died, says so and returns the error. */
ucc_status_t tutti_detector_explain(ucc_team_h team);

/* Makes a member our neighbour: each side watches the other, and is owed its goodbye. */
void tutti_detector_watch(ucc_team_h team, uint32_t rank);

/* Looks whether local peers and neighbours are alive, at most every 100 ms unless `now` is 0. */
void tutti_detector_probe(ucc_context_h context, double now);

/* Releases lost peers' messages, and decides which of them have died. */
void tutti_detector_settle(ucc_context_h context, double now);

/* It has ended without a goodbye, or with a goodbye while still needed. Its teams fail. */
void tutti_detector_death(tutti_proc_t *proc);

/* Looks for a member that was dead before the team knew its members. */
void tutti_detector_find(ucc_team_h team);

/* Names the team's dead member, and returns the error. */
ucc_status_t tutti_detector_report(ucc_team_h team);

/* Fails the team if it has a dead member whose finished calls we have caught up with. */
void tutti_detector_apply(ucc_team_h team);

/* A member that we wait for has died, as far as we care, once it is gone for good. */
void tutti_detector_give_up(ucc_team_h team, tutti_proc_t *proc, double now);

/* A transport has failed a message: looks for a death behind that. */
void tutti_detector_suspect(ucc_team_h team);

#endif
