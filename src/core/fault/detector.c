/* Finds peers that are gone, and fails the teams that needed them. */
#include "core/fault/jam.h"
#include "core/fault/watchdog.h"
#include "core/team/setup.h"

#include <math.h>

#define DETECTOR_PROBE_SECONDS 0.1
#define DETECTOR_PING_SECONDS  0.5
/* For a remote peer's last messages, its goodbye among them, to arrive after its link has closed.
 */
#define DETECTOR_GRACE_SECONDS 0.5

static void detector_note(tutti_proc_t *proc)
{
    if (proc->fate != TUTTI_PROC_ALIVE)
        return;
    proc->fate            = TUTTI_PROC_GONE;
    proc->lost_at         = tutti_now();
    proc->context->losses = true;
    if (proc->local && !tutti_proc_leaves(proc)) {
        proc->context->local_death = true;
        proc->context->suspicions  = MIN(proc->context->suspicions + 1, 2);
    }
    for (unsigned i = 0; i < proc->context->n_transports; i++)
        proc->views[i].peer.lost = true;
}

void tutti_peer_lost(tutti_peer_t *peer, const char *cause)
{
    tutti_proc_t *proc = TUTTI_OWNER(peer, tutti_view_t, peer)->proc;
    tutti_log(TUTTI_LOG_DEBUG, "pid %d on %s is out of reach: %s", proc->address->pid,
              proc->address->host, cause);
    detector_note(proc);
}

void tutti_detector_watch(ucc_team_h team, uint32_t rank)
{
    tutti_proc_t *proc = team->members[rank].proc;
    if (!proc->watched && !proc->local && !isinf(team->context->settings->link_timeout))
        tutti_control_invite(team, proc, tutti_keepalives_listen(&team->context->keepalives));
    proc->watched = true;
}

/* Whether a peer has been out of reach for so long that nothing more can come from it. */
static bool detector_final(const tutti_proc_t *proc, double now)
{
    return proc->fate != TUTTI_PROC_ALIVE &&
           now > proc->lost_at + (proc->local ? DETECTOR_PROBE_SECONDS : DETECTOR_GRACE_SECONDS);
}

void tutti_detector_apply(ucc_team_h team)
{
    if (team->dead_rank == TUTTI_NO_RANK || team->status < 0)
        return;
    /* A call that the member finished before it died can still end well. */
    const tutti_request_t *first = TAILQ_FIRST(&team->ordered);
    const uint64_t         next  = first ? first->call.seq : team->seq + 1;
    if (team->pulses && TAILQ_EMPTY(&team->tagged) &&
        (TUTTI_ACQUIRE(team->pulses[team->dead_rank].done) >= next ||
         (team->status == UCC_INPROGRESS && team->setup->since == 0)))
        return;

    if (team->status == UCC_INPROGRESS)
        tutti_setup_fail(team, tutti_detector_report(team));
    else
        tutti_requests_fail(team, tutti_detector_report);
}

ucc_status_t tutti_detector_report(ucc_team_h team)
{
    const tutti_proc_t *dead = team->members[team->dead_rank].proc;
    if (team->inner)
        return UCC_ERR_IO_ERROR;
    tutti_fail(UCC_ERR_IO_ERROR, "rank %u of a team of %u (host %s, pid %d) %s, so the team %s",
               team->dead_rank, team->size, dead->address->host, dead->address->pid,
               dead->said_goodbye   ? "has destroyed its context"
               : !dead->local       ? "has died or is out of reach"
               : dead->segment.base ? "has died"
                                    : "has died or left",
               team->setup ? "cannot be made" : "has failed");
    tutti_recorder_log(team->recorder, team->rank, team->seq);
    return UCC_ERR_IO_ERROR;
}

static void detector_visit(ucc_team_h team, const tutti_proc_t *dead)
{
    for (uint32_t rank = 0; rank < team->size; rank++) {
        if (team->members[rank].proc != dead)
            continue;
        if (team->pulses) /* Nobody must wait for it to let go of shared memory. */
            TUTTI_RELEASE(team->pulses[rank].ended, UINT64_MAX);
        else if (team->dead_rank == TUTTI_NO_RANK)
            tutti_control_announce_death(team, dead);
        if (team->dead_rank == TUTTI_NO_RANK)
            team->dead_rank = rank;
    }
}

void tutti_detector_find(ucc_team_h team)
{
    for (uint32_t rank = 0; rank < team->size && team->dead_rank == TUTTI_NO_RANK; rank++) {
        const tutti_proc_t *proc = team->members[rank].proc;
        if (proc && proc->fate == TUTTI_PROC_DEAD)
            detector_visit(team, proc);
    }
}

void tutti_detector_death(tutti_proc_t *proc)
{
    ucc_context_h context = proc->context;
    ucc_team_h    team;
    if (proc->fate == TUTTI_PROC_DEAD || proc == context->self)
        return;
    detector_note(proc);
    proc->fate      = TUTTI_PROC_DEAD;
    context->losses = true;
    if (proc->segment.base)
        TUTTI_RELEASE(((tutti_segment_head_t *)proc->segment.base)->found_dead, true);
    TAILQ_FOREACH (team, &context->retiring, entry)
        detector_visit(team, proc);
    TAILQ_FOREACH (team, &context->teams, entry)
        detector_visit(team, proc);
}

/* Of a local peer that is gone. Without its segment we cannot tell how it ended. */
static void detector_judge_local(tutti_proc_t *proc)
{
    if (proc->segment.base && !tutti_proc_leaves(proc))
        tutti_detector_death(proc);
}

static bool detector_alive(const tutti_proc_t *proc)
{
    const tutti_segment_head_t *head = (const tutti_segment_head_t *)proc->segment.base;
    return !(head && TUTTI_ACQUIRE(head->found_dead)) &&
           tutti_fdpass_alive(&proc->context->fdpass, proc->id);
}

bool tutti_peer_alive(const tutti_peer_t *peer)
{
    const tutti_proc_t *proc = TUTTI_OWNER(peer, const tutti_view_t, peer)->proc;
    return tutti_fdpass_alive(&proc->context->fdpass, proc->id);
}

/* A neighbour without a keepalive connection gets empty messages, which its kernel must
 * acknowledge. */
static void detector_ping(ucc_context_h context, double now)
{
    const double  timeout = MAX(context->settings->link_timeout, 2);
    tutti_proc_t *proc;

    if (now >
        context->pinged_at + timeout / 2) /* We have not been polled, so that silence is ours. */
        context->pinging_since = now;
    context->pinged_at = now;
    SLIST_FOREACH(proc, &context->remote, entry)
    {
        if (!proc->watched || proc->fate != TUTTI_PROC_ALIVE ||
            !tutti_keepalives_missing(&context->keepalives, proc))
            continue;
        tutti_control_ping(proc);
        if (now > context->pinging_since + timeout &&
            tutti_keepalives_silent(&context->keepalives, proc, timeout))
            detector_note(proc);
    }
}

void tutti_detector_probe(ucc_context_h context, double now)
{
    tutti_proc_t *proc;
    if (now != 0 && now < context->probe_at)
        return;
    context->probe_at = now + DETECTOR_PROBE_SECONDS;
    while ((proc = tutti_keepalives_poll(&context->keepalives)))
        detector_note(proc);
    if (now > context->pinged_at + DETECTOR_PING_SECONDS)
        detector_ping(context, now);
    SLIST_FOREACH(proc, &context->local, entry)
    {
        tutti_jam_notice(proc);
        if (proc == context->self || proc->fate != TUTTI_PROC_ALIVE || detector_alive(proc))
            continue;
        detector_note(proc);
        detector_judge_local(proc);
    }
}

static void detector_settle_list(tutti_proc_t *proc, double now)
{
    for (; proc; proc = SLIST_NEXT(proc, entry)) {
        if (proc->fate == TUTTI_PROC_ALIVE || proc->released)
            continue;
        if (proc->local) /* A TL may have found it gone before the probe. */
            detector_judge_local(proc);
        if (proc->fate == TUTTI_PROC_GONE && !detector_final(proc, now)) {
            proc->context->losses = true;
            continue;
        }
        /* Only a neighbour is owed a goodbye. */
        if (proc->watched && !proc->local && !proc->said_goodbye)
            tutti_detector_death(proc);
        proc->released = true;
        tutti_proc_release(proc);
    }
}

void tutti_detector_settle(ucc_context_h context, double now)
{
    ucc_team_h team;
    context->losses = false;
    detector_settle_list(SLIST_FIRST(&context->local), now);
    detector_settle_list(SLIST_FIRST(&context->remote), now);
    TAILQ_FOREACH (team, &context->teams, entry)
        tutti_detector_apply(team);
    if (context->suspicions)
        tutti_jam_check(context);
    context->losses |= context->suspicions > 0;
}

void tutti_detector_give_up(ucc_team_h team, tutti_proc_t *proc, double now)
{
    if (proc && detector_final(proc, now)) {
        tutti_detector_death(proc);
        tutti_detector_find(team);
    }
}

void tutti_detector_suspect(ucc_team_h team)
{
    tutti_detector_probe(team->context, 0);
    for (uint32_t rank = 0; rank < team->size && team->dead_rank == TUTTI_NO_RANK; rank++) {
        tutti_proc_t *proc = team->members[rank].proc;
        if (proc && proc->fate != TUTTI_PROC_ALIVE && !tutti_proc_leaves(proc))
            tutti_detector_give_up(team, proc, INFINITY);
    }
}

ucc_status_t tutti_detector_explain(ucc_team_h team)
{
    if (team->aborted || (!team->inner && tutti_abort_notice(team)))
        return tutti_abort_report(team);
    return team->dead_rank == TUTTI_NO_RANK ? UCC_OK : tutti_detector_report(team);
}
