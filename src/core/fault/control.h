/* The control plane: small messages between contexts, beside the data. */
#ifndef TUTTI_CORE_CONTROL_H
#define TUTTI_CORE_CONTROL_H

#include "core/fault/awaited.h"
#include "core/fault/notice.h"
#include "core/wireup/members.h"

/* What a member knows of one of its calls. */
typedef struct tutti_report {
    tutti_record_t record;
    uint64_t       done; /* Its last call that has ended; UINT64_MAX if it has forgotten. */

    tutti_straggler_t straggler; /* Behind the call that it is in. */
    bool              left;      /* It has destroyed the team. */
} tutti_report_t;

/* Reads a member's report from shared memory, on a team that has it. */
static inline tutti_report_t tutti_report_read(ucc_team_h team, uint32_t rank, uint64_t seq)
{
    tutti_report_t report = {0};
    report.left           = TUTTI_ACQUIRE(team->pulses[rank].ended) == UINT64_MAX;
    report.done           = TUTTI_ACQUIRE(team->pulses[rank].done);
    report.record         = tutti_recorder_read(&team->recorders[rank], seq);
    return report;
}

ucc_status_t tutti_control_open(ucc_context_h context);
void         tutti_control_free(ucc_context_h context);

/* Acts on what has arrived. */
void tutti_control_poll(ucc_context_h context);

/* Asks a member about its side of a call. The answer goes to tutti_watchdog_answer. It also shows
 * whether the member can still be reached. */
void tutti_control_ask(const struct tutti_request *request, uint32_t rank);

/* Asks whether the team's creation has failed there. If so, tutti_setup_refused is called. */
void tutti_control_ask_setup(ucc_team_h team, tutti_proc_t *to);

/* Invites a remote member to make a keepalive connection to us. */
void tutti_control_invite(ucc_team_h team, tutti_proc_t *to,
                          const tutti_keepalive_address_t *address);

/* Tells a peer how long we have waited for it, which gives its machine something to acknowledge.
 * Returns false, and sends nothing, if an earlier message to it has yet to leave. */
bool tutti_control_ping(tutti_transport_t *transport, tutti_proc_t *to, double waited);

/* Tells log2(size) members on either side of the team's loss. Each passes it on, so all hear. */
void tutti_control_spread_loss(ucc_team_h team);

/* The same for the team's notice of an abort. */
void tutti_control_spread_notice(ucc_team_h team);

/* Whether the transports have taken all that we had to say. */
bool tutti_control_flushed(ucc_context_h context);

/* Keeps a team's last calls, to answer for it once the team is destroyed. */
void tutti_control_depart(ucc_team_h team);

/* Tells those that watch us that we leave in good order. */
void tutti_control_goodbye(ucc_context_h context);

#endif
