/* Finds contacts that are gone, and fails the teams that needed them. */
#include "core/jam.h"
#include "core/setup.h"
#include "core/watch.h"

#include <math.h>

#define LOSS_PROBE_SECONDS 0.1
#define LOSS_PING_SECONDS  0.5
/* For a far contact's last messages, its goodbye among them, to arrive after its link has closed.
 */
#define LOSS_GRACE_SECONDS 0.5

static void loss_note(tutti_contact_t *contact)
{
    if (contact->fate != TUTTI_CONTACT_ALIVE)
        return;
    contact->fate            = TUTTI_CONTACT_GONE;
    contact->lost_at         = tutti_now();
    contact->context->losses = true;
    if (contact->near && !tutti_contact_leaves(contact)) {
        contact->context->bereaved   = true;
        contact->context->suspicions = MIN(contact->context->suspicions + 1, 2);
    }
    for (unsigned i = 0; i < contact->context->n_transports; i++)
        contact->views[i].peer.lost = true;
}

void tutti_peer_lost(tutti_peer_t *peer, const char *cause)
{
    tutti_contact_t *contact = TUTTI_OWNER(peer, tutti_view_t, peer)->contact;
    tutti_log(TUTTI_LOG_DEBUG, "pid %d on %s is out of reach: %s", contact->address->pid,
              contact->address->host, cause);
    loss_note(contact);
}

void tutti_loss_watch(ucc_team_h team, uint32_t rank)
{
    tutti_contact_t *contact = team->members[rank].contact;
    if (!contact->watched && !contact->near && !isinf(team->context->settings->link_timeout))
        tutti_control_invite(team, contact, tutti_lifelines_listen(&team->context->lifelines));
    contact->watched = true;
}

/* Whether a contact has been out of reach for so long that nothing more can come from it. */
static bool loss_final(const tutti_contact_t *contact, double now)
{
    return contact->fate != TUTTI_CONTACT_ALIVE &&
           now > contact->lost_at + (contact->near ? LOSS_PROBE_SECONDS : LOSS_GRACE_SECONDS);
}

void tutti_loss_apply(ucc_team_h team)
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
        tutti_setup_fail(team, tutti_loss_report(team));
    else
        tutti_requests_fail(team, tutti_loss_report);
}

ucc_status_t tutti_loss_report(ucc_team_h team)
{
    const tutti_contact_t *dead = team->members[team->dead_rank].contact;
    if (team->inner)
        return UCC_ERR_IO_ERROR;
    tutti_fail(UCC_ERR_IO_ERROR, "rank %u of a team of %u (host %s, pid %d) %s, so the team %s",
               team->dead_rank, team->size, dead->address->host, dead->address->pid,
               dead->said_goodbye   ? "has destroyed its context"
               : !dead->near        ? "has died or is out of reach"
               : dead->segment.base ? "has died"
                                    : "has died or left",
               team->setup ? "cannot be made" : "has failed");
    tutti_recorder_log(team->recorder, team->rank, team->seq);
    return UCC_ERR_IO_ERROR;
}

static void loss_visit(ucc_team_h team, const tutti_contact_t *dead)
{
    for (uint32_t rank = 0; rank < team->size; rank++) {
        if (team->members[rank].contact != dead)
            continue;
        if (team->pulses) /* Nobody must wait for it to let go of shared memory. */
            TUTTI_RELEASE(team->pulses[rank].ended, UINT64_MAX);
        else if (team->dead_rank == TUTTI_NO_RANK)
            tutti_control_mourn(team, dead);
        if (team->dead_rank == TUTTI_NO_RANK)
            team->dead_rank = rank;
    }
}

void tutti_loss_find(ucc_team_h team)
{
    for (uint32_t rank = 0; rank < team->size && team->dead_rank == TUTTI_NO_RANK; rank++) {
        const tutti_contact_t *contact = team->members[rank].contact;
        if (contact && contact->fate == TUTTI_CONTACT_DEAD)
            loss_visit(team, contact);
    }
}

void tutti_loss_death(tutti_contact_t *contact)
{
    ucc_context_h context = contact->context;
    ucc_team_h    team;
    if (contact->fate == TUTTI_CONTACT_DEAD || contact == context->self)
        return;
    loss_note(contact);
    contact->fate   = TUTTI_CONTACT_DEAD;
    context->losses = true;
    if (contact->segment.base)
        TUTTI_RELEASE(((tutti_segment_head_t *)contact->segment.base)->found_dead, true);
    TAILQ_FOREACH (team, &context->retiring, entry)
        loss_visit(team, contact);
    TAILQ_FOREACH (team, &context->teams, entry)
        loss_visit(team, contact);
}

/* Of a near contact that is gone. Without its segment we cannot tell how it ended. */
static void loss_judge_near(tutti_contact_t *contact)
{
    if (contact->segment.base && !tutti_contact_leaves(contact))
        tutti_loss_death(contact);
}

static bool loss_alive(const tutti_contact_t *contact)
{
    const tutti_segment_head_t *head = (const tutti_segment_head_t *)contact->segment.base;
    return !(head && TUTTI_ACQUIRE(head->found_dead)) &&
           tutti_courier_alive(&contact->context->courier, contact->id);
}

bool tutti_peer_alive(const tutti_peer_t *peer)
{
    const tutti_contact_t *contact = TUTTI_OWNER(peer, const tutti_view_t, peer)->contact;
    return tutti_courier_alive(&contact->context->courier, contact->id);
}

/* A neighbour without a lifeline gets empty messages, which its kernel must acknowledge. */
static void loss_ping(ucc_context_h context, double now)
{
    const double     timeout = MAX(context->settings->link_timeout, 2);
    tutti_contact_t *contact;

    if (now >
        context->pinged_at + timeout / 2) /* We have not been polled, so that silence is ours. */
        context->pinging_since = now;
    context->pinged_at = now;
    SLIST_FOREACH(contact, &context->far, entry)
    {
        if (!contact->watched || contact->fate != TUTTI_CONTACT_ALIVE ||
            !tutti_lifelines_missing(&context->lifelines, contact))
            continue;
        tutti_control_ping(contact);
        if (now > context->pinging_since + timeout &&
            tutti_lifelines_silent(&context->lifelines, contact, timeout))
            loss_note(contact);
    }
}

void tutti_loss_probe(ucc_context_h context, double now)
{
    tutti_contact_t *contact;
    if (now != 0 && now < context->probe_at)
        return;
    context->probe_at = now + LOSS_PROBE_SECONDS;
    while ((contact = tutti_lifelines_poll(&context->lifelines)))
        loss_note(contact);
    if (now > context->pinged_at + LOSS_PING_SECONDS)
        loss_ping(context, now);
    SLIST_FOREACH(contact, &context->near, entry)
    {
        tutti_jam_notice(contact);
        if (contact == context->self || contact->fate != TUTTI_CONTACT_ALIVE || loss_alive(contact))
            continue;
        loss_note(contact);
        loss_judge_near(contact);
    }
}

static void loss_settle_list(tutti_contact_t *contact, double now)
{
    for (; contact; contact = SLIST_NEXT(contact, entry)) {
        if (contact->fate == TUTTI_CONTACT_ALIVE || contact->released)
            continue;
        if (contact->near) /* A TL may have found it gone before the probe. */
            loss_judge_near(contact);
        if (contact->fate == TUTTI_CONTACT_GONE && !loss_final(contact, now)) {
            contact->context->losses = true;
            continue;
        }
        /* Only a neighbour is owed a goodbye. */
        if (contact->watched && !contact->near && !contact->said_goodbye)
            tutti_loss_death(contact);
        contact->released = true;
        tutti_contact_release(contact);
    }
}

void tutti_loss_settle(ucc_context_h context, double now)
{
    ucc_team_h team;
    context->losses = false;
    loss_settle_list(SLIST_FIRST(&context->near), now);
    loss_settle_list(SLIST_FIRST(&context->far), now);
    TAILQ_FOREACH (team, &context->teams, entry)
        tutti_loss_apply(team);
    if (context->suspicions)
        tutti_jam_check(context);
    context->losses |= context->suspicions > 0;
}

void tutti_loss_give_up(ucc_team_h team, tutti_contact_t *contact, double now)
{
    if (contact && loss_final(contact, now)) {
        tutti_loss_death(contact);
        tutti_loss_find(team);
    }
}

void tutti_loss_suspect(ucc_team_h team)
{
    tutti_loss_probe(team->context, 0);
    for (uint32_t rank = 0; rank < team->size && team->dead_rank == TUTTI_NO_RANK; rank++) {
        tutti_contact_t *contact = team->members[rank].contact;
        if (contact && contact->fate != TUTTI_CONTACT_ALIVE && !tutti_contact_leaves(contact))
            tutti_loss_give_up(team, contact, INFINITY);
    }
}

ucc_status_t tutti_loss_explain(ucc_team_h team)
{
    if (team->aborted || (!team->inner && tutti_abort_notice(team)))
        return tutti_abort_report(team);
    return team->dead_rank == TUTTI_NO_RANK ? UCC_OK : tutti_loss_report(team);
}
