/* The notice that a rank leaves when it aborts a team. All of this runs under the context's lock.
 */
#ifndef TUTTI_CORE_NOTICE_H
#define TUTTI_CORE_NOTICE_H

#include "core/objects/team.h"

/* Leaves our notice. */
void tutti_abort_announce(ucc_team_h team, const char *reason);
/* The same, and fails a working team and its calls. */
void tutti_abort_begin(ucc_team_h team, const char *reason);

/* NULL if no abort is known. */
const tutti_notice_t *tutti_abort_notice(ucc_team_h team);

/* Keeps a notice, and passes it on if it is the first. */
void tutti_abort_hear(ucc_team_h team, const tutti_notice_t *notice);

/* Names the rank and its reason, and returns the error. There must be a notice. */
ucc_status_t tutti_abort_report(ucc_team_h team);

#endif
