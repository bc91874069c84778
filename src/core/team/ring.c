/* A rank that knows the next d ranks asks the last of them for the next d, and so knows all after
 * log2 N rounds. The question carries its address, since that rank has yet to hear of it.
 *
 * A rank waits only for one that it knows, so a death is seen. It answers whenever it can. These
 * are the pairs of the set-up's exchanges, so no further connection is made. */
#include "core/team/ring.h"

#include "core/hooks.h"
#include "core/team/setup.h"
#include "core/wireup/descriptors.h"

/* A letter starts with this. An address or a directory's excerpt follows. */
typedef struct {
    uint64_t id, distance;
} ring_head_t;

/* The entries that a rank lacks, of those that the one `distance` ahead of it can give. */
static uint32_t ring_share(ucc_team_h team, uint32_t distance)
{
    return MIN(distance, team->size - 1 - distance);
}

static void ring_answer(ucc_team_h team, tutti_proc_t *first)
{
    for (tutti_proc_t *proc = first; proc; proc = SLIST_NEXT(proc, entry)) {
        const ring_head_t head = {proc->asked.id, proc->asked.distance};
        size_t            bytes;
        if (head.id != team->setup->ring.params.id || !head.distance ||
            head.distance >= team->size ||
            ring_share(team, head.distance) >= team->directory->count || !tutti_proc_approach(proc))
            continue;
        const void *excerpt =
            tutti_directory_excerpt(team->directory, ring_share(team, head.distance), &bytes);
        tutti_mail_send(proc, TUTTI_MAIL_CONTACTS, &head, sizeof(head), excerpt, bytes);
        team->setup->ring.unanswered &= ~head.distance;
        proc->asked.distance = 0;
    }
}

static void ring_answer_all(ucc_team_h team)
{
    ring_answer(team, SLIST_FIRST(&team->context->local));
    ring_answer(team, SLIST_FIRST(&team->context->remote));
}

ucc_status_t tutti_ring_start(ucc_team_h team, const void *address, size_t bytes)
{
    for (uint32_t distance = 1; distance < team->size - 1; distance *= 2)
        team->setup->ring.unanswered |= distance;
    tutti_descriptors_reserve(team->context);
    return team->size > 1 ? tutti_directory_add(team->directory, address, bytes) : UCC_OK;
}

/* Once we have all entries, it only tells a rank that has yet to ask who we are. */
void tutti_ring_repeat(ucc_team_h team)
{
    const tutti_directory_t *directory = team->directory;
    const tutti_address_t   *ours      = team->context->address;
    const ring_head_t        head      = {team->setup->ring.params.id,
                              directory->count < team->size ? directory->count - 1 : 0};
    if (team->setup->awaited && team->setup->ring.asked && !team->setup->awaited->letters)
        tutti_mail_send(team->setup->awaited, TUTTI_MAIL_ASK_CONTACTS, &head, sizeof(head), ours,
                        ours->bytes);
}

static ucc_status_t ring_ask(ucc_team_h team, tutti_proc_t *proc)
{
    if (!tutti_proc_approach(proc))
        return UCC_INPROGRESS;
    if (!(team->service = tutti_mail_transport(proc)))
        return tutti_fail(UCC_ERR_NO_RESOURCE,
                          "no transport connects rank %u with pid %d on %s: compare UCC_TLS and "
                          "ucc_info on each",
                          team->rank, proc->address->pid, proc->address->host);
    team->setup->ring.asked = true;
    if (team->directory->count < team->size)
        tutti_ring_repeat(team);
    return UCC_INPROGRESS;
}

/* NULL once we have all entries, and our answers have left: we may then find a fault and go. */
static tutti_proc_t *ring_awaited(ucc_team_h team)
{
    tutti_procs_greet_newcomers(team->context);
    tutti_mail_dispatch(&team->context->mail);
    ring_answer_all(team);
    if (team->directory->count < team->size)
        return tutti_team_proc(team, (team->rank + team->directory->count - 1) % team->size);
    for (uint32_t distance = 1; distance < team->size - 1; distance *= 2) {
        tutti_proc_t *asker =
            tutti_team_proc(team, (team->rank + team->size - distance) % team->size);
        if (team->setup->ring.unanswered & distance || asker->letters)
            return asker;
    }
    return NULL;
}

bool tutti_ring_awaits(ucc_team_h team, const tutti_proc_t *proc)
{
    tutti_context_poll(team->context, UINT32_MAX);
    return ring_awaited(team) == proc && team->status == UCC_INPROGRESS;
}

ucc_status_t tutti_ring_advance(ucc_team_h team)
{
    tutti_ring_setup_t *ring = &team->setup->ring;
    tutti_proc_t       *proc = ring_awaited(team);

    if (team->status != UCC_INPROGRESS) /* A letter has made it fail. */
        return UCC_INPROGRESS;
    ring->asked &= proc == team->setup->awaited;
    team->setup->awaited = proc;
    return !proc ? UCC_OK : ring->asked ? UCC_INPROGRESS : ring_ask(team, proc);
}

void tutti_ring_receive(ucc_context_h context, const tutti_letter_t *letter)
{
    const ring_head_t *head = (const ring_head_t *)letter->body;
    const bool         asks = letter->head.kind == TUTTI_MAIL_ASK_CONTACTS;
    ucc_team_h         team;
    if (letter->head.bytes < sizeof(*head))
        return;
    const size_t  bytes = letter->head.bytes - sizeof(*head);
    tutti_proc_t *asker = asks && tutti_address_is_sound((const void *)(head + 1), bytes)
                              ? tutti_proc_add(context, (const void *)(head + 1))
                              : NULL;
    if (asker && head->distance) { /* It is kept there, as our team may be yet to start. */
        asker->asked.id       = head->id;
        asker->asked.distance = (uint32_t)head->distance;
    }
    TAILQ_FOREACH (team, &context->busy, busy_entry) {
        if (team->status != UCC_INPROGRESS || !team->setup->ring.params.exchange ||
            team->setup->ring.params.id != head->id)
            continue;
        const uint32_t count  = team->directory->count;
        ucc_status_t   status = UCC_OK;
        if (asks) /* Its step may be over, if an answer has been lost. */
            ring_answer_all(team);
        else if (head->distance + 1 == count && count < team->size)
            status = tutti_directory_extend(team->directory, head + 1, bytes);
        if (status != UCC_OK)
            tutti_setup_fail(team, status);
    }
}
