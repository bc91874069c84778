/* What the host does about calls that have been enqueued: it says why they have failed, and follows
 * those that have a request in the schedule. */
#ifndef TUTTI_CORE_ENQUEUED_H
#define TUTTI_CORE_ENQUEUED_H

#include "core/coll/request.h"

/* Whether its kernels cannot meet by themselves, so that its enqueued calls go through proxy/. */
static inline bool tutti_enqueued_needs_proxy(ucc_team_h team)
{
    return !team->one_machine || team->size > TUTTI_STREAM_RANKS;
}

/* The TL that could enqueue the team's calls, or NULL. */
const tutti_team_tl_t *tutti_enqueued_tl(ucc_team_h team);

/* The next two need not have the context's lock, which a launch that waits may hold. */

/* Returns whether calls outside graphs have yet to end. A failure goes to the team's `detached`,
 * and aborts the team. */
bool tutti_enqueued_poll(ucc_team_h team);
void tutti_enqueued_abort(ucc_team_h team, const char *reason);

/* Logs a fault of the team's kernels, and returns its status. */
ucc_status_t tutti_enqueued_say(ucc_team_h team, const tutti_stream_fault_t *fault,
                                const char *reason);
/* Logs why some call has failed, or with `foreseen` why the next would. Else UCC_OK. */
ucc_status_t tutti_enqueued_report(ucc_team_h team, bool foreseen);

/* The request as its TL takes it, as call `seq` of a rank with that history. */
tutti_stream_call_t tutti_enqueued_describe(tutti_request_t *request, uint64_t seq,
                                            uint32_t history);

/* The team's `seq` has risen. Peers that have posted that call may be waiting for this. */
static inline void tutti_enqueued_note(ucc_team_h team)
{
    if (TUTTI_UNLIKELY(team->streams)) {
        team->streams->tl->stream_note(team->streams->state, team->seq);
        tutti_team_ring(team);
    }
}

static inline ucc_status_t tutti_enqueued_verdict(ucc_team_h team, uint64_t seq)
{
    return team->streams ? team->streams->tl->stream_verdict(team->streams->state, seq)
                         : TUTTI_PASS;
}

static inline bool tutti_enqueued_is_launched(const tutti_request_t *request)
{
    return request->trigger.ahead == TUTTI_AHEAD_ENQUEUED;
}

/* Whether the host has yet to end a GPU call before this one. Its driver calls may wait for every
 * kernel, and ours would wait for peers that come to it only after that call. */
bool tutti_enqueued_host_needs_gpu(const tutti_request_t *request);

/* Launches a prepared call with the marks that it names, which lie in the request's trigger. */
ucc_status_t tutti_enqueued_launch(tutti_request_t *request, const tutti_stream_call_t *call,
                                   void *stream);

/* For a request in TUTTI_REQUEST_ENQUEUED. TUTTI_PASS means that the host runs it. */
ucc_status_t tutti_enqueued_test(tutti_request_t *request, bool *moved);
/* UCC_INPROGRESS while a kernel may touch its buffers. */
ucc_status_t tutti_enqueued_cancel(const tutti_request_t *request);

#endif
