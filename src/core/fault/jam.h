/* What follows when a process dies while it writes to a transport's queue in our shared memory.
 *
 * Nothing passes that queue again, and what lies behind the dead one's message is lost. So after
 * any death on our machine we have the transports check, and set-up and control messages take a
 * detour. A context that is jammed says so in its segment and aborts the teams that used the queue.
 * Its later teams send all their messages by the detour. */
#ifndef TUTTI_CORE_JAM_H
#define TUTTI_CORE_JAM_H

#include "core/wireup/members.h"

/* Whether we or a local member are jammed. */
bool tutti_jam_among(ucc_team_h team);

/* Goes on with the check that context->suspicions asks for, and acts on a jam. */
void tutti_jam_check(ucc_context_h context);

/* Ends the messages that a local peer's jam has cut off, if it has one. */
void tutti_jam_notice(tutti_proc_t *proc);

/* Logs why a team cannot be made, and returns the error. */
ucc_status_t tutti_jam_report(ucc_team_h team);

#endif
