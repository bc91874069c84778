/* A process that joins a team. It applies to its sponsor, makes each team that the sponsor lists
 * for it, and keeps the one that the members decide on. */
#include "core/objects/setup.h"
#include "core/recovery/recovery.h"
#include "core/team/team.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

static void joiner_fail(tutti_recovery_t *recovery, ucc_status_t status, const char *cause)
{
    const tutti_address_t *sponsor = recovery->procs[0]->address;
    tutti_recovery_end(recovery,
                       tutti_fail(status, "cannot join by the ticket of pid %d on %.63s: %.300s",
                                  sponsor->pid, sponsor->host, cause));
}

static void joiner_send_withdrawal(tutti_proc_t *sponsor, uint64_t nonce)
{
    tutti_mail_send(sponsor, TUTTI_MAIL_WITHDRAW, &nonce, sizeof(nonce), NULL, 0);
}

void tutti_joiner_withdraw(tutti_recovery_t *recovery)
{
    joiner_send_withdrawal(recovery->procs[0], recovery->application.nonce);
    tutti_recovery_end(recovery, UCC_ERR_IO_ERROR);
}

/* Returns whether it has been sent. */
static bool joiner_apply(tutti_recovery_t *recovery)
{
    ucc_context_h context = recovery->context;
    tutti_proc_t *sponsor = recovery->procs[0];

    if (!tutti_proc_approach(sponsor))
        return false;
    tutti_mail_send(sponsor, TUTTI_MAIL_APPLY, &recovery->application,
                    sizeof(recovery->application), context->address, context->address->bytes);
    return true;
}

static void joiner_make_candidate(tutti_recovery_t *recovery, const tutti_letter_t *letter)
{
    const tutti_roster_t *roster = (const tutti_roster_t *)letter->body;
    const char *at = (const char *)(roster + 1), *end = (const char *)roster + letter->head.bytes;
    uint32_t    size = 0;

    if (letter->head.bytes < sizeof(*roster) || roster->number <= recovery->application.rosters ||
        roster->size > letter->head.bytes)
        return;
    tutti_proc_t **procs = calloc(roster->size, sizeof(tutti_proc_t *));
    for (; procs && size < roster->size &&
           tutti_address_is_sound((const void *)at, (size_t)(end - at)) &&
           (procs[size] = tutti_proc_add(recovery->context, (const void *)at));
         size++)
        at += procs[size]->address->bytes;
    tutti_recovery_discard_candidate(recovery);
    recovery->application.rosters = roster->number;
    recovery->candidate_key       = roster->team_key;
    if (size == roster->size)
        recovery->candidate =
            tutti_team_create_anew(recovery->context, procs, size, roster->team_key);
    free(procs);
    if (!recovery->candidate) {
        joiner_send_withdrawal(recovery->procs[0], roster->nonce);
        joiner_fail(recovery, UCC_ERR_NO_MEMORY, "out of memory");
    }
}

static void joiner_hear_refusal(tutti_recovery_t *recovery, uint64_t refusal)
{
    if (refusal == TUTTI_REFUSED_TICKET)
        joiner_fail(recovery, UCC_ERR_INVALID_PARAM, "it has destroyed that team");
    else if (refusal == TUTTI_REFUSED_MEMBER)
        joiner_fail(recovery, UCC_ERR_INVALID_PARAM, "this context is a member already");
    else if (recovery->candidate && recovery->candidate->status < 0 && recovery->candidate->setup)
        joiner_fail(recovery, UCC_ERR_NO_RESOURCE, recovery->candidate->setup->error);
    else
        joiner_fail(recovery, UCC_ERR_NO_RESOURCE, "no team could be made with this process");
}

void tutti_joiner_receive(ucc_context_h context, const tutti_letter_t *letter)
{
    tutti_proc_t     *sponsor = tutti_proc_find(context, letter->head.from);
    tutti_recovery_t *recovery;

    if (!sponsor || letter->head.bytes < 2 * sizeof(uint64_t))
        return;
    LIST_FOREACH (recovery, &context->recoveries->open, entry) {
        if (recovery->joins && recovery->application.nonce == *letter->body)
            break;
    }
    if (!recovery && letter->head.kind == TUTTI_MAIL_ROSTER)
        joiner_send_withdrawal(sponsor, *letter->body);
    if (!recovery || recovery->admission.nonce)
        return;
    if (letter->head.kind == TUTTI_MAIL_ROSTER)
        joiner_make_candidate(recovery, letter);
    else if (letter->head.kind == TUTTI_MAIL_REFUSE)
        joiner_hear_refusal(recovery, letter->body[1]);
    else if (letter->head.bytes == sizeof(recovery->admission))
        memcpy(&recovery->admission, letter->body, sizeof(recovery->admission));
}

bool tutti_joiner_advance(tutti_recovery_t *recovery)
{
    const tutti_admission_t *admission = &recovery->admission;
    ucc_team_h               team      = recovery->candidate;

    if (!recovery->applied && !admission->nonce)
        recovery->applied = joiner_apply(recovery);
    if (!admission->nonce || (team && team->status == UCC_INPROGRESS))
        return false;
    if (!team || team->setup || admission->team_key != recovery->candidate_key) {
        joiner_hear_refusal(recovery, TUTTI_REFUSED_TEAM);
        return true;
    }
    recovery->outcome = (tutti_outcome_t){.bits      = admission->vote.bits,
                                          .value     = admission->vote.least,
                                          .last_call = admission->vote.last_call,
                                          .joined    = (uint32_t)admission->joined};
    tutti_recovery_end(recovery, UCC_OK);
    return true;
}

void tutti_joiner_watch(tutti_recovery_t *recovery, double now)
{
    tutti_proc_t *sponsor = recovery->procs[0];
    if (recovery->admission.nonce)
        return;
    tutti_recovery_await(recovery, sponsor, now);
    if (sponsor->fate >= TUTTI_PROC_UNREACHABLE)
        joiner_fail(recovery, UCC_ERR_IO_ERROR,
                    sponsor->ended ? "it has died or left"
                                   : "this context has given it up, so try with a new context");
    else if (tutti_recovery_repeats(recovery, now) && !sponsor->letters)
        recovery->applied = false;
}

ucc_status_t tutti_joiner_start(ucc_context_h context, const void *given, size_t bytes,
                                uint64_t key, tutti_recovery_t **started)
{
    tutti_application_t application = {.key = key};
    tutti_proc_t       *sponsor     = NULL;
    tutti_ticket_t     *ticket      = malloc(bytes + 1); /* The caller's may not be aligned. */
    const bool          sound =
        !ticket || (bytes > sizeof(*ticket) && memcpy(ticket, given, bytes) &&
                    ticket->check == tutti_ticket_check(ticket, bytes) &&
                    tutti_address_is_sound((const void *)(ticket + 1), bytes - sizeof(*ticket)));

    if (ticket && sound) {
        memcpy(application.secret, ticket->secret, sizeof(application.secret));
        sponsor = tutti_proc_add(context, (const void *)(ticket + 1));
    }
    free(ticket);
    if (!sound)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "cannot join: these %zu bytes are no ticket, or a damaged one", bytes);
    if (sponsor == context->self)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "cannot join: the ticket is this context's own");
    if (sponsor && !tutti_mail_transport(sponsor))
        return tutti_fail(UCC_ERR_NO_RESOURCE,
                          "cannot join: no transport leads to host %.63s: compare UCC_TLS and "
                          "ucc_info on each",
                          sponsor->address->host);
    if (getrandom(&application.nonce, sizeof(application.nonce), 0) < 0)
        return tutti_fail(UCC_ERR_NO_RESOURCE, "cannot join: no random number: %m");
    tutti_recovery_t *recovery = sponsor ? tutti_recovery_new(context, "join", 1) : NULL;
    if (!recovery)
        return tutti_fail(UCC_ERR_NO_MEMORY, "cannot join: out of memory");
    application.nonce |= 1;
    recovery->joins       = true;
    recovery->application = application;
    recovery->procs[0]    = sponsor;
    tutti_joiner_advance(*started = recovery);
    return UCC_OK;
}
