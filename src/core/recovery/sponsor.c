/* A member that gives out a ticket is the sponsor of those that join with it. It keeps them until a
 * grow, attaches them to its vote, and tells them what has been decided. A team passes its sponsor
 * on to the teams that shrink and grow make of it, so a ticket lasts as long as its member. */
#include "core/recovery/recovery.h"

#include "utils/hash.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

/* Teams that fail with a joiner in them before it is refused. */
#define SPONSOR_MOST_TRIES 3

typedef struct sponsor_joiner {
    TAILQ_ENTRY(sponsor_joiner) entry;
    tutti_proc_t     *proc;
    uint64_t          nonce, key;
    uint64_t          rosters; /* That we have sent it. */
    unsigned          tries;
    bool              withdrawn;
    tutti_recovery_t *grow; /* Whose candidate has it, or NULL. */
} sponsor_joiner_t;

struct tutti_sponsor {
    LIST_ENTRY(tutti_sponsor) entry; /* Once it has a secret. */
    ucc_context_h context;
    unsigned      users;
    bool          has_secret;
    uint64_t      secret[TUTTI_SECRET_WORDS];
    TAILQ_HEAD(, sponsor_joiner) joiners;
};

static void sponsor_refuse(tutti_proc_t *proc, uint64_t nonce, tutti_refusal_t refusal)
{
    const uint64_t body[] = {nonce, refusal};
    tutti_mail_send(proc, TUTTI_MAIL_REFUSE, body, sizeof(body), NULL, 0);
}

static void sponsor_remove(tutti_sponsor_t *sponsor, sponsor_joiner_t *joiner)
{
    TAILQ_REMOVE(&sponsor->joiners, joiner, entry);
    free(joiner);
}

static void sponsor_turn_away(tutti_sponsor_t *sponsor, sponsor_joiner_t *joiner,
                              tutti_refusal_t refusal)
{
    sponsor_refuse(joiner->proc, joiner->nonce, refusal);
    sponsor_remove(sponsor, joiner);
}

#define SPONSOR_EACH(joiner, sponsor)                                         \
    for (sponsor_joiner_t *joiner = TAILQ_FIRST(&(sponsor)->joiners), *next_; \
         joiner && (next_ = TAILQ_NEXT(joiner, entry), true); joiner = next_)

/* ---- Tickets ---- */

tutti_sponsor_t *tutti_sponsor_of(ucc_team_h team)
{
    tutti_team_recovery_t *state = tutti_team_recovery(team);
    if (state && !state->sponsor && (state->sponsor = calloc(1, sizeof(*state->sponsor)))) {
        state->sponsor->context = team->context;
        state->sponsor->users   = 1;
        TAILQ_INIT(&state->sponsor->joiners);
    }
    return state && state->sponsor ? tutti_sponsor_share(state->sponsor) : NULL;
}

tutti_sponsor_t *tutti_sponsor_share(tutti_sponsor_t *sponsor)
{
    sponsor->users++;
    return sponsor;
}

void tutti_sponsor_release(tutti_sponsor_t *sponsor)
{
    if (!sponsor || --sponsor->users)
        return;
    SPONSOR_EACH(joiner, sponsor)
    {
        sponsor_turn_away(sponsor, joiner, TUTTI_REFUSED_TICKET);
    }
    if (sponsor->has_secret)
        LIST_REMOVE(sponsor, entry);
    free(sponsor);
}

uint64_t tutti_ticket_check(const tutti_ticket_t *ticket, size_t bytes)
{
    uint64_t hash = bytes;
    for (size_t i = sizeof(ticket->check); i < bytes; i++)
        hash = tutti_hash(hash, ((const uint8_t *)ticket)[i]);
    return hash;
}

ucc_status_t tutti_sponsor_ticket(tutti_sponsor_t *sponsor, void **result, size_t *bytes)
{
    const tutti_address_t *address = sponsor->context->address;
    if (!sponsor->has_secret) {
        if (getrandom(sponsor->secret, sizeof(sponsor->secret), 0) < 0)
            return tutti_fail(UCC_ERR_NO_RESOURCE, "cannot draw a ticket's secret: %m");
        sponsor->has_secret = true;
        LIST_INSERT_HEAD(&sponsor->context->recoveries->sponsors, sponsor, entry);
    }
    tutti_ticket_t *ticket = *result = malloc(*bytes = sizeof(*ticket) + address->bytes);
    if (!ticket)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a ticket");
    memcpy(ticket->secret, sponsor->secret, sizeof(ticket->secret));
    memcpy(ticket + 1, address, address->bytes);
    ticket->check = tutti_ticket_check(ticket, *bytes);
    return UCC_OK;
}

/* It takes the same time for any wrong secret. */
static tutti_sponsor_t *sponsor_find(ucc_context_h context, const uint64_t *secret)
{
    tutti_sponsor_t *sponsor;
    LIST_FOREACH (sponsor, &context->recoveries->sponsors, entry) {
        uint64_t difference = 0;
        for (unsigned i = 0; i < TUTTI_SECRET_WORDS; i++)
            difference |= sponsor->secret[i] ^ secret[i];
        if (!difference)
            break;
    }
    return sponsor;
}

/* ---- Joiners' letters ---- */

static sponsor_joiner_t *sponsor_joiner(const tutti_sponsor_t *sponsor, uint64_t nonce)
{
    sponsor_joiner_t *joiner = TAILQ_FIRST(&sponsor->joiners);
    while (joiner && joiner->nonce != nonce)
        joiner = TAILQ_NEXT(joiner, entry);
    return joiner;
}

static void sponsor_send_roster(const sponsor_joiner_t *joiner)
{
    ucc_team_h     team   = joiner->grow->candidate;
    tutti_roster_t roster = {joiner->nonce, joiner->rosters, joiner->grow->candidate_key,
                             team->size};
    size_t         bytes  = 0;

    for (uint32_t rank = 0; rank < team->size; rank++)
        bytes += tutti_team_address(team, rank)->bytes;
    char *addresses = bytes ? malloc(bytes) : NULL, *at = addresses;
    if (!addresses)
        return;
    for (uint32_t rank = 0; rank < team->size; rank++)
        at = mempcpy(at, tutti_team_address(team, rank), tutti_team_address(team, rank)->bytes);
    tutti_mail_send(joiner->proc, TUTTI_MAIL_ROSTER, &roster, sizeof(roster), addresses, bytes);
    free(addresses);
}

/* Only a holder of one of our tickets knows our context's id, which the mail has checked. So even a
 * joiner whose secret has lapsed gets an answer. */
static void sponsor_hear_application(ucc_context_h context, const tutti_letter_t *letter)
{
    const tutti_application_t *application = (const tutti_application_t *)letter->body;
    const tutti_address_t     *address     = (const tutti_address_t *)(application + 1);
    tutti_proc_t              *proc;

    if (letter->head.bytes < sizeof(*application) ||
        !tutti_address_is_sound(address, letter->head.bytes - sizeof(*application)) ||
        !(proc = tutti_proc_add(context, address)) || proc == context->self)
        return;
    tutti_sponsor_t  *sponsor = sponsor_find(context, application->secret);
    sponsor_joiner_t *joiner  = sponsor ? sponsor_joiner(sponsor, application->nonce) : NULL;
    if (!sponsor) {
        sponsor_refuse(proc, application->nonce, TUTTI_REFUSED_TICKET);
    } else if (joiner) {
        if (joiner->grow && joiner->rosters != application->rosters && !proc->letters)
            sponsor_send_roster(joiner);
    } else if (application->rosters) { /* Our last letter to it has been lost, or is on its way. */
        sponsor_refuse(proc, application->nonce, TUTTI_REFUSED_TEAM);
    } else if ((joiner = malloc(sizeof(*joiner)))) {
        *joiner =
            (sponsor_joiner_t){.proc = proc, .nonce = application->nonce, .key = application->key};
        TAILQ_INSERT_TAIL(&sponsor->joiners, joiner, entry);
    }
}

void tutti_sponsor_receive(ucc_context_h context, const tutti_letter_t *letter)
{
    tutti_sponsor_t *sponsor;
    if (letter->head.kind == TUTTI_MAIL_APPLY) {
        sponsor_hear_application(context, letter);
        return;
    }
    LIST_FOREACH (sponsor, &context->recoveries->sponsors, entry) {
        sponsor_joiner_t *joiner =
            letter->head.bytes == sizeof(uint64_t) ? sponsor_joiner(sponsor, *letter->body) : NULL;
        if (joiner)
            joiner->withdrawn = true;
    }
}

static bool sponsor_has_lost(const sponsor_joiner_t *joiner)
{
    tutti_proc_t *proc = joiner->proc;
    return joiner->withdrawn || tutti_proc_has_failed(proc) || proc->fate != TUTTI_PROC_ALIVE;
}

void tutti_sponsors_poll(ucc_context_h context)
{
    tutti_sponsor_t *sponsor;
    tutti_procs_greet_newcomers(context);
    LIST_FOREACH (sponsor, &context->recoveries->sponsors, entry) {
        SPONSOR_EACH(joiner, sponsor)
        {
            if (!joiner->grow && sponsor_has_lost(joiner))
                sponsor_remove(sponsor, joiner);
        }
    }
}

bool tutti_sponsors_know(ucc_context_h context, const tutti_proc_t *proc)
{
    const tutti_sponsor_t  *sponsor;
    const sponsor_joiner_t *joiner;
    LIST_FOREACH (sponsor, &context->recoveries->sponsors, entry) {
        TAILQ_FOREACH (joiner, &sponsor->joiners, entry) {
            if (joiner->proc == proc)
                return true;
        }
    }
    return false;
}

/* ---- A grow ---- */

static bool sponsor_is_member(const tutti_recovery_t *recovery, const tutti_proc_t *proc)
{
    for (uint32_t rank = 0; rank < recovery->size; rank++) {
        if (recovery->procs[rank] == proc)
            return !tutti_set_has(recovery->consensus.failed, rank);
    }
    return false;
}

uint32_t tutti_sponsor_nominate(tutti_recovery_t *recovery, uint32_t most, void **list,
                                size_t *bytes)
{
    uint32_t count = 0;
    SPONSOR_EACH(joiner, recovery->sponsor)
    {
        const tutti_address_t *address = joiner->proc->address;
        const tutti_nominee_t  nominee = {joiner->key, joiner->nonce, recovery->context->id};
        char                  *longer;

        if (count == most || sponsor_has_lost(joiner) || (joiner->grow && joiner->grow != recovery))
            continue;
        if (!joiner->grow && sponsor_is_member(recovery, joiner->proc)) {
            sponsor_turn_away(recovery->sponsor, joiner, TUTTI_REFUSED_MEMBER);
        } else if ((longer = realloc(*list, *bytes + sizeof(nominee) + address->bytes))) {
            memcpy(mempcpy(longer + *bytes, &nominee, sizeof(nominee)), address, address->bytes);
            *list = longer;
            *bytes += sizeof(nominee) + address->bytes;
            count++;
        }
    }
    return count;
}

bool tutti_sponsor_enrol(tutti_recovery_t *recovery, uint64_t nonce)
{
    sponsor_joiner_t *joiner = sponsor_joiner(recovery->sponsor, nonce);
    if (!joiner || joiner->grow)
        return false;
    joiner->grow = recovery;
    joiner->rosters++;
    sponsor_send_roster(joiner);
    return true;
}

bool tutti_sponsor_watch(tutti_recovery_t *recovery, double now)
{
    bool sound = true;
    SPONSOR_EACH(joiner, recovery->sponsor)
    {
        if (joiner->grow == recovery) {
            tutti_recovery_await(recovery, joiner->proc, now);
            sound &= !sponsor_has_lost(joiner);
        }
    }
    return sound;
}

void tutti_sponsor_conclude(tutti_recovery_t *recovery, bool committed)
{
    SPONSOR_EACH(joiner, recovery->sponsor)
    {
        if (joiner->grow != recovery)
            continue;
        joiner->grow = NULL;
        if (committed) {
            const tutti_admission_t admission = {joiner->nonce, recovery->candidate_key,
                                                 recovery->consensus.decision->vote,
                                                 recovery->outcome.joined};
            tutti_mail_send(joiner->proc, TUTTI_MAIL_ADMIT, &admission, sizeof(admission), NULL, 0);
            sponsor_remove(recovery->sponsor, joiner);
        } else if (recovery->consensus.fruitless && ++joiner->tries == SPONSOR_MOST_TRIES) {
            sponsor_turn_away(recovery->sponsor, joiner, TUTTI_REFUSED_TEAM);
        }
    }
}
