/* The transport says which links are silent. This file decides which links to ask it about, and how
 * long a silence may last.
 *
 * A rank that waits pings the awaited peer each second. That gives the peer's machine something to
 * acknowledge. It also makes the peer watch the link from its side, which alone can see that its
 * own data does not arrive, as when only large packets are dropped. */
#include "core/fault/outage.h"

#include "core/fault/watchdog.h"
#include "core/objects/setup.h"

#include <math.h>
#include <unistd.h>

#define OUTAGE_CHECK_SECONDS 0.25
#define OUTAGE_PING_SECONDS  1.0
/* A shorter wait costs nothing here. */
#define OUTAGE_WAIT_SECONDS 0.5
/* A peer that has said nothing for this long no longer waits for us, or cannot say so. */
#define OUTAGE_RECENT_SECONDS 2.5
/* A link that has come back just within the timeout shows it only at the transport's next try. */
#define OUTAGE_RETRY_SECONDS 1.0
/* A silence is named after this long. */
#define OUTAGE_WARN_SECONDS 4.0
/* Its machine is named again only after it has answered for this long. */
#define OUTAGE_REWARN_SECONDS 10.0
#define OUTAGE_LEAST_TIMEOUT  2.0

static double outage_timeout(ucc_context_h context)
{
    return MAX(context->settings->link_timeout, OUTAGE_LEAST_TIMEOUT);
}

/* The transport that can see its links, or NULL. */
static tutti_transport_t *outage_transport(ucc_context_h context)
{
    for (unsigned i = 0; i < context->n_transports; i++) {
        tutti_transport_t *transport = &context->transports[i];
        if (!transport->reason && transport->attr.mask && transport->tl->links_check)
            return transport;
    }
    return NULL;
}

/* Puts the peer's link at the head of a list, unless it lacks the transport. */
static bool outage_list(const tutti_transport_t *transport, tutti_proc_t *proc,
                        tutti_peer_link_t **first)
{
    const tutti_proc_view_t *view = &proc->views[tutti_transport_index(proc->context, transport)];
    if (!view->entry)
        return false;
    proc->outage.link.peer = &view->peer;
    proc->outage.link.next = *first;
    *first                 = &proc->outage.link;
    return true;
}

static tutti_proc_t *outage_proc(tutti_peer_link_t *link)
{
    return TUTTI_OWNER(link, tutti_proc_t, outage.link);
}

/* ---- Warnings ---- */

/* Whether a silence that began at `since` calls for a warning: each machine gets one. */
static bool outage_is_news(tutti_proc_t *proc, double since, double now)
{
    bool                named = now < proc->outage.warned_until;
    const tutti_proc_t *other;

    if (now < since + MIN(OUTAGE_WARN_SECONDS, outage_timeout(proc->context) / 2))
        return false;
    for (other = SLIST_FIRST(&proc->context->remote); other && !named;
         other = SLIST_NEXT(other, entry))
        named =
            other->address->machine == proc->address->machine && now < other->outage.warned_until;
    proc->outage.warned_until = now + OUTAGE_REWARN_SECONDS;
    return !named;
}

static void outage_warn(const tutti_proc_t *proc, const char *path)
{
    tutti_log(TUTTI_LOG_WARN,
              "cannot reach host %s over %s, and will give it up once a call has waited %g s for "
              "it (UCC_LINK_TIMEOUT)",
              proc->address->host, path, outage_timeout(proc->context));
}

static void outage_warn_of_link(tutti_peer_link_t *link, double now)
{
    if (link->state >= TUTTI_LINK_RECOVERING &&
        outage_is_news(outage_proc(link), link->silent_since, now))
        outage_warn(outage_proc(link), link->path);
}

/* Keepalive connections show a silent neighbour though nobody waits for it. */
static void outage_warn_of_neighbours(ucc_context_h context, double now)
{
    const tutti_keepalive_t *keepalive;
    char                     path[TUTTI_TCP_NAME_BYTES];
    SLIST_FOREACH (keepalive, &context->keepalives.neighbours, entry) {
        if (keepalive->silent_since == 0 || keepalive->proc->fate != TUTTI_PROC_ALIVE ||
            keepalive->proc->said_goodbye ||
            !outage_is_news(keepalive->proc, keepalive->silent_since, now))
            continue;
        tutti_keepalive_path(keepalive, path);
        outage_warn(keepalive->proc, path);
    }
}

/* ---- Waits ---- */

static void outage_note_wait(tutti_proc_t *proc, double since)
{
    if (!proc->local && (proc->outage.awaited_since == 0 || since < proc->outage.awaited_since))
        proc->outage.awaited_since = since;
}

static void outage_note_waits(ucc_team_h team, double before)
{
    if (team->status == UCC_INPROGRESS) {
        const tutti_message_t *const messages[] = {&team->exchange.send, &team->exchange.recv};
        const double                 since      = team->setup->since;
        for (unsigned i = 0; i < 2 && since != 0 && since < before; i++) {
            if (messages[i]->status == UCC_INPROGRESS)
                outage_note_wait(tutti_proc_of(messages[i]->peer), since);
        }
    }
    for (const tutti_request_t *request = tutti_request_after(team, NULL); request;
         request                        = tutti_request_after(team, request)) {
        if (request->state != TUTTI_REQUEST_QUEUED && request->since != 0 &&
            request->since < before)
            tutti_awaited_visit(request, outage_note_wait);
    }
}

void tutti_outage_await(tutti_proc_t *proc, double since, double now)
{
    if (since < now - OUTAGE_WAIT_SECONDS) {
        proc->outage.needed_since = since;
        proc->outage.needed_until = now + OUTAGE_CHECK_SECONDS;
    }
}

void tutti_outage_awaits_us(tutti_proc_t *proc, double waited)
{
    proc->outage.told_at      = tutti_now();
    proc->outage.awaits_since = proc->outage.told_at - waited;
}

/* The start of the longest wait between us and the peer, or infinity. */
static double outage_wait_start(const tutti_outage_t *outage, double now)
{
    return MIN(outage->awaited_since != 0 ? outage->awaited_since : INFINITY,
               now < outage->told_at + OUTAGE_RECENT_SECONDS ? outage->awaits_since : INFINITY);
}

static void outage_ping(tutti_transport_t *transport, tutti_proc_t *proc, double now)
{
    tutti_outage_t *outage = &proc->outage;
    if (outage->awaited_since == 0) {
        outage->link.queued = false;
    } else if (now > outage->pinged_at + OUTAGE_PING_SECONDS) {
        outage->pinged_at   = now;
        outage->link.queued = !tutti_control_ping(transport, proc, now - outage->awaited_since);
    }
}

static bool outage_too_long(const tutti_proc_t *proc, double now)
{
    const tutti_outage_t *outage = &proc->outage;
    const double          start  = MAX(outage->link.silent_since, outage_wait_start(outage, now));
    return outage->link.state == TUTTI_LINK_SILENT &&
           now > start + outage_timeout(proc->context) + OUTAGE_RETRY_SECONDS;
}

void tutti_outage_check(ucc_context_h context, double now)
{
    tutti_peer_link_t *first = NULL;
    tutti_proc_t      *proc;
    ucc_team_h         team;

    if (now < context->links_check_at)
        return;
    context->links_check_at      = now + OUTAGE_CHECK_SECONDS;
    tutti_transport_t *transport = outage_transport(context);
    outage_warn_of_neighbours(context, now);
    if (!transport)
        return;

    SLIST_FOREACH (proc, &context->remote, entry)
        proc->outage.awaited_since =
            now < proc->outage.needed_until ? proc->outage.needed_since : 0;
    TAILQ_FOREACH (team, &context->busy, busy_entry)
        outage_note_waits(team, now - OUTAGE_WAIT_SECONDS);
    SLIST_FOREACH (proc, &context->remote, entry) {
        if (proc->fate == TUTTI_PROC_ALIVE && !isinf(outage_wait_start(&proc->outage, now)) &&
            outage_list(transport, proc, &first))
            outage_ping(transport, proc, now);
    }
    transport->tl->links_check(transport->state, first);
    for (tutti_peer_link_t *link = first; link; link = link->next) {
        outage_warn_of_link(link, now);
        if (outage_too_long(outage_proc(link), now) &&
            transport->tl->link_reset(transport->state, link))
            tutti_detector_drop(outage_proc(link));
    }
}

bool tutti_outage_verify(tutti_proc_t *proc)
{
    const tutti_transport_t *transport = outage_transport(proc->context);
    tutti_peer_link_t       *link      = NULL;
    if (!transport || !outage_list(transport, proc, &link))
        return false;
    while (transport->tl->link_verify(transport->state, link) == UCC_INPROGRESS)
        usleep(100);
    return link->ended;
}

/* ---- A context's end ---- */

void tutti_outage_depart(ucc_team_h team)
{
    if (team->one_machine || (team->status == UCC_OK && !team->history && !team->notice->by))
        return;
    for (uint32_t rank = 0; rank < team->size; rank++) {
        tutti_proc_t *proc = tutti_team_known(team, rank);
        if (proc)
            proc->outage.doubted = true;
    }
}

/* Returns whether some of our bytes are still under way. */
static bool outage_unacknowledged(ucc_context_h context, const tutti_transport_t *transport)
{
    tutti_peer_link_t *first   = NULL;
    bool               pending = false;
    tutti_proc_t      *proc;

    SLIST_FOREACH (proc, &context->remote, entry) {
        proc->outage.link.queued = false;
        if (proc->fate == TUTTI_PROC_ALIVE && !proc->said_goodbye && !proc->outage.doubted)
            outage_list(transport, proc, &first);
    }
    transport->tl->links_check(transport->state, first);
    for (tutti_peer_link_t *link = first; link; link = link->next) {
        outage_warn_of_link(link, tutti_now());
        pending |= link->state != TUTTI_LINK_IDLE;
    }
    return pending;
}

void tutti_outage_linger(ucc_context_h context)
{
    const tutti_transport_t *transport = outage_transport(context);
    const double             start     = tutti_now();

    for (double waited = 0; transport && outage_unacknowledged(context, transport) &&
                            waited < outage_timeout(context) + OUTAGE_RETRY_SECONDS;
         waited = tutti_now() - start) {
        usleep((useconds_t)(1e6 * MIN(waited / 4, OUTAGE_CHECK_SECONDS)));
        while (tutti_context_poll(context, UINT32_MAX))
            ;
    }
}

void tutti_outage_disown(ucc_context_h context)
{
    const tutti_transport_t *transport = outage_transport(context);
    tutti_peer_link_t       *first     = NULL;
    tutti_proc_t            *proc;
    if (!transport)
        return;
    SLIST_FOREACH (proc, &context->remote, entry)
        outage_list(transport, proc, &first);
    transport->tl->links_disown(transport->state, first);
}
