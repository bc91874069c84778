/* The public calls of recovery, and their progress. A job that makes none of them only answers the
 * letters of those that do. */
#include "core/recovery/recovery.h"

#include "core/coll/gpu_transfer.h"
#include "core/fault/detector.h"
#include "core/fault/outage.h"
#include "core/team/team.h"

#include <stdlib.h>
#include <unistd.h>

/* A letter is lost only with a jammed queue or for want of memory, so repeats soon become rare. */
#define RECOVERY_FIRST_REPEAT_SECONDS 0.02
#define RECOVERY_LAST_REPEAT_SECONDS  1.0
/* Between two looks for joiners, and for peers that can be forgotten. */
#define RECOVERY_SWEEP_SECONDS 0.01
#define RECOVERY_NAP_SECONDS   1e-3

/* ---- One recovery ---- */

tutti_team_recovery_t *tutti_team_recovery(ucc_team_h team)
{
    if (!team->recovery)
        team->recovery = calloc(1, sizeof(*team->recovery));
    return team->recovery;
}

tutti_recovery_t *tutti_recovery_new(ucc_context_h context, const char *what, uint32_t size)
{
    tutti_recovery_t *recovery =
        calloc(1, sizeof(*recovery) + size * (sizeof(tutti_proc_t *) + sizeof(uint32_t)));
    if (!recovery)
        return NULL;
    recovery->context    = context;
    recovery->what       = what;
    recovery->status     = UCC_INPROGRESS;
    recovery->started_at = recovery->moved_at = tutti_now();
    recovery->size                            = size;
    recovery->procs                           = (tutti_proc_t **)(recovery + 1);
    recovery->failed                          = (uint32_t *)(recovery->procs + size);
    context->recoveries->active               = true;
    LIST_INSERT_HEAD(&context->recoveries->open, recovery, entry);
    return recovery;
}

void tutti_recovery_free(tutti_recovery_t *recovery)
{
    if (recovery->context)
        LIST_REMOVE(recovery, entry);
    tutti_sponsor_release(recovery->sponsor);
    tutti_consensus_close(&recovery->consensus);
    free(recovery);
}

void tutti_recovery_discard_candidate(tutti_recovery_t *recovery)
{
    if (recovery->candidate)
        tutti_team_discard(recovery->candidate);
    recovery->candidate = NULL;
}

void tutti_recovery_end(tutti_recovery_t *recovery, ucc_status_t status)
{
    if (status == UCC_OK) {
        recovery->outcome.failed = recovery->failed;
        recovery->outcome.team   = recovery->candidate;
        if (recovery->candidate) /* A death from now on is no failure of its creation. */
            tutti_detached_note_made(&recovery->candidate->detached);
    } else {
        tutti_error_save(recovery->error);
        tutti_recovery_discard_candidate(recovery);
    }
    tutti_sponsor_release(recovery->sponsor);
    recovery->sponsor = NULL;
    recovery->status  = status;
    LIST_REMOVE(recovery, entry);
    LIST_INSERT_HEAD(&recovery->context->recoveries->ended, recovery, entry);
}

void tutti_recovery_await(tutti_recovery_t *recovery, tutti_proc_t *proc, double now)
{
    tutti_outage_await(proc, recovery->started_at, now);
    tutti_detector_await(proc, now);
}

bool tutti_recovery_repeats(tutti_recovery_t *recovery, double now)
{
    if (now < MAX(recovery->repeat_at, recovery->moved_at + RECOVERY_FIRST_REPEAT_SECONDS))
        return false;
    recovery->repeat_at = now + MIN(now - recovery->moved_at, RECOVERY_LAST_REPEAT_SECONDS);
    return true;
}

static void recovery_withdraw(tutti_recovery_t *recovery)
{
    if (recovery->joins)
        tutti_joiner_withdraw(recovery);
    else
        tutti_member_withdraw(recovery);
}

/* ---- Forgetting peers ---- */

static bool recovery_team_has(ucc_team_h team, const tutti_proc_t *proc)
{
    for (; team; team = TAILQ_NEXT(team, entry)) {
        for (uint32_t rank = 0; rank < team->size; rank++) {
            if (tutti_team_id_of(team, rank) == proc->id)
                return true;
        }
    }
    return false;
}

static bool recovery_needs(ucc_context_h context, const tutti_proc_t *proc)
{
    const tutti_recovery_t *recovery;
    LIST_FOREACH (recovery, &context->recoveries->open, entry) {
        for (uint32_t rank = 0; rank < recovery->size; rank++) {
            if (recovery->procs[rank] == proc)
                return true;
        }
    }
    return recovery_team_has(TAILQ_FIRST(&context->teams), proc) ||
           recovery_team_has(TAILQ_FIRST(&context->retiring), proc) ||
           tutti_sponsors_know(context, proc) || !SLIST_EMPTY(&context->draining_runs);
}

/* A peer that is only out of reach stays, so that it is told so when it returns. */
static void recovery_sweep(ucc_context_h context, tutti_proc_t *first)
{
    for (tutti_proc_t *proc = first, *next; proc; proc = next) {
        next = SLIST_NEXT(proc, entry);
        if (!proc->released || !(proc->ended || (!proc->local && proc->fate == TUTTI_PROC_GONE)) ||
            tutti_proc_in_use(proc) || recovery_needs(context, proc))
            continue;
        tutti_mail_forget(&context->mail, proc->id);
        tutti_gpu_staging_forget(proc);
        tutti_proc_forget(proc);
    }
}

/* ---- Progress ---- */

void tutti_recovery_receive(ucc_context_h context, const tutti_letter_t *letter)
{
    if (letter->head.kind == TUTTI_MAIL_CONSENSUS)
        tutti_member_receive(context, letter);
    else if (letter->head.kind <= TUTTI_MAIL_WITHDRAW)
        tutti_sponsor_receive(context, letter);
    else
        tutti_joiner_receive(context, letter);
}

static bool recovery_advance(ucc_context_h context)
{
    bool moved = tutti_context_poll(context, UINT32_MAX);
    moved |= tutti_mail_dispatch(&context->mail);
    for (tutti_recovery_t *recovery = LIST_FIRST(&context->recoveries->open), *next; recovery;
         recovery                   = next) {
        next = LIST_NEXT(recovery, entry);
        if (recovery->joins ? tutti_joiner_advance(recovery) : tutti_member_advance(recovery)) {
            recovery->moved_at  = tutti_now();
            recovery->repeat_at = 0;
            moved               = true;
        }
    }
    return moved;
}

/* While calls flow, nothing else polls for a joiner, or for a rank that we have dropped. */
static void recovery_look_outside(ucc_context_h context)
{
    if (context->recoveries->has_tickets)
        tutti_sponsors_poll(context);
    recovery_advance(context);
}

void tutti_recoveries_tick(ucc_context_h context)
{
    tutti_recoveries_t *all = context->recoveries;
    if (!all->active)
        return;

    const double now = tutti_now();
    for (tutti_recovery_t *recovery = LIST_FIRST(&all->open), *next; recovery; recovery = next) {
        next = LIST_NEXT(recovery, entry);
        tutti_detector_probe(context, now, recovery->moved_at);
        if (recovery->joins)
            tutti_joiner_watch(recovery, now);
        else
            tutti_member_watch(recovery, now);
    }
    if (!LIST_EMPTY(&all->open))
        recovery_advance(context);
    if (now < all->sweep_at)
        return;
    all->sweep_at = now + RECOVERY_SWEEP_SECONDS;
    recovery_look_outside(context);
    recovery_sweep(context, SLIST_FIRST(&context->local));
    recovery_sweep(context, SLIST_FIRST(&context->remote));
}

void tutti_recovery_depart(ucc_team_h team)
{
    tutti_team_recovery_t *state = team->recovery;
    tutti_recovery_t      *recovery;

    LIST_FOREACH (recovery, &team->context->recoveries->open, entry) {
        if (recovery->team == team)
            recovery->team = NULL;
    }
    for (tutti_agreement_count_t *count; (count = SLIST_FIRST(&state->counts)); free(count))
        SLIST_REMOVE_HEAD(&state->counts, entry);
    tutti_sponsor_release(state->sponsor);
    free(state);
    team->recovery = NULL;
}

ucc_status_t tutti_recoveries_open(ucc_context_h context)
{
    if (!(context->recoveries = calloc(1, sizeof(*context->recoveries))))
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a context's recoveries");
    return UCC_OK;
}

void tutti_recoveries_end(ucc_context_h context)
{
    tutti_recoveries_t *all = context->recoveries;
    tutti_recovery_t   *recovery;
    if (!all)
        return;
    while ((recovery = LIST_FIRST(&all->open)))
        recovery_withdraw(recovery);
    LIST_FOREACH (recovery, &all->ended, entry) {
        if (!recovery->told)
            tutti_recovery_discard_candidate(recovery);
        recovery->context = NULL;
    }
}

void tutti_recoveries_free(ucc_context_h context)
{
    if (!context->recoveries)
        return;
    for (unsigned i = 0; i < TUTTI_LAST_WORDS; i++)
        free(context->recoveries->last_words[i].message);
    free(context->recoveries);
}

/* ---- The public calls ---- */

static ucc_status_t recovery_check(ucc_team_h team, const char *caller)
{
    if (!team || !team->context || team->destroyed || !team->routes[0])
        return tutti_team_refuse(team, caller);
    if (team->context->forked)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: the team is a parent process's", caller);
    return UCC_OK;
}

static ucc_status_t recovery_null(const char *caller)
{
    return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: an argument is NULL", caller);
}

ucc_status_t tutti_team_failed_ranks(ucc_team_h team, uint32_t *ranks, uint32_t *count)
{
    const ucc_status_t status = recovery_check(team, __func__);
    bool               ended;
    if (!ranks || !count)
        return recovery_null(__func__);
    if (status != UCC_OK)
        return status;
    tutti_context_lock(team->context);
    tutti_detector_probe(team->context, 0, 0);
    *count = 0;
    for (uint32_t rank = 0; rank < team->size; rank++) {
        if (tutti_member_has_failed(team, rank, &ended))
            ranks[(*count)++] = rank;
    }
    tutti_context_unlock(team->context);
    return UCC_OK;
}

static ucc_status_t recovery_post(ucc_team_h team, tutti_consensus_goal_t goal,
                                  const tutti_recovery_args_t *given, tutti_recovery_h *result,
                                  const char *caller)
{
    const tutti_recovery_args_t args   = given ? *given : (tutti_recovery_args_t){0};
    ucc_status_t                status = recovery_check(team, caller);

    if (!result || (args.n_excluded && !args.excluded))
        return recovery_null(caller);
    if (status == UCC_OK && args.flags >= 2 * TUTTI_RECOVERY_EXCLUDED_HAVE_ENDED)
        return tutti_fail(UCC_ERR_NOT_SUPPORTED, "%s: flags %#x are unknown", caller, args.flags);
    for (uint32_t i = 0; status == UCC_OK && i < args.n_excluded; i++) {
        if (args.excluded[i] >= team->size || args.excluded[i] == team->rank)
            status = tutti_fail(UCC_ERR_INVALID_PARAM, "%s: rank %u of %u cannot leave out rank %d",
                                caller, team->rank, team->size, (int)args.excluded[i]);
    }
    if (status != UCC_OK)
        return status;
    tutti_context_lock(team->context);
    if (goal == TUTTI_CONSENSUS_GROW)
        recovery_look_outside(team->context);
    status = tutti_member_start(team, goal, &args, result);
    tutti_context_unlock(team->context);
    return status;
}

ucc_status_t tutti_team_agree_post(ucc_team_h team, const tutti_recovery_args_t *args,
                                   tutti_recovery_h *recovery)
{
    return recovery_post(team, TUTTI_CONSENSUS_AGREE, args, recovery, __func__);
}

ucc_status_t tutti_team_shrink_post(ucc_team_h team, const tutti_recovery_args_t *args,
                                    tutti_recovery_h *recovery)
{
    return recovery_post(team, TUTTI_CONSENSUS_SHRINK, args, recovery, __func__);
}

ucc_status_t tutti_team_grow_post(ucc_team_h team, const tutti_recovery_args_t *args,
                                  tutti_recovery_h *recovery)
{
    return recovery_post(team, TUTTI_CONSENSUS_GROW, args, recovery, __func__);
}

ucc_status_t tutti_team_ticket(ucc_team_h team, void **ticket, size_t *bytes)
{
    ucc_status_t status = recovery_check(team, __func__);
    if (!ticket || !bytes)
        return recovery_null(__func__);
    if (status != UCC_OK)
        return status;
    tutti_context_lock(team->context);
    tutti_sponsor_t *sponsor          = tutti_sponsor_of(team);
    status                            = sponsor ? tutti_sponsor_ticket(sponsor, ticket, bytes)
                                                : tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a ticket");
    team->context->recoveries->active = team->context->recoveries->has_tickets = true;
    tutti_sponsor_release(sponsor);
    tutti_context_unlock(team->context);
    return status;
}

ucc_status_t tutti_team_join_post(ucc_context_h context, const void *ticket, size_t bytes,
                                  uint64_t key, tutti_recovery_h *recovery)
{
    if (!context || context->forked || !ticket || !recovery)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: it takes no NULL, and an open context",
                          __func__);
    tutti_context_lock(context);
    const ucc_status_t status = tutti_joiner_start(context, ticket, bytes, key, recovery);
    tutti_context_unlock(context);
    return status;
}

/* Returns its status. */
static ucc_status_t recovery_poll(tutti_recovery_t *recovery, double *idle_since)
{
    ucc_context_h context = recovery->context;
    bool          moved   = tutti_context_advance(context);

    tutti_context_lock(context);
    moved |= recovery_advance(context);
    const ucc_status_t status = recovery->status;
    tutti_context_unlock(context);
    if (moved)
        *idle_since = tutti_now();
    return status;
}

ucc_status_t tutti_recovery_wait(tutti_recovery_h recovery, double seconds,
                                 tutti_outcome_t *outcome)
{
    const double start = tutti_now();
    ucc_status_t status;

    if (!recovery || !outcome || !(seconds >= 0))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: it takes no NULL, and a time of 0 or more",
                          __func__);
    if (!recovery->context || recovery->context->forked)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: its context has been destroyed", __func__);
    for (double idle_since = start;
         (status = recovery_poll(recovery, &idle_since)) == UCC_INPROGRESS;) {
        const double now = tutti_now();
        if (now >= start + seconds)
            return status;
        if (now > idle_since + RECOVERY_NAP_SECONDS)
            usleep((useconds_t)(1e6 * MIN((now - idle_since) / 16, RECOVERY_NAP_SECONDS)));
        else if (now > idle_since)
            sched_yield();
    }
    if (status != UCC_OK) {
        tutti_error_restore(recovery->error);
        return status;
    }
    *outcome       = recovery->outcome;
    recovery->told = true;
    return UCC_OK;
}

ucc_status_t tutti_recovery_finalize(tutti_recovery_h recovery)
{
    if (!recovery)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: the recovery is NULL", __func__);
    ucc_context_h context = recovery->context;
    if (!context) {
        tutti_recovery_free(recovery);
    } else if (!context->forked) {
        tutti_context_lock(context);
        if (recovery->status == UCC_INPROGRESS)
            recovery_withdraw(recovery);
        if (!recovery->told)
            tutti_recovery_discard_candidate(recovery);
        tutti_recovery_free(recovery);
        tutti_context_unlock(context);
    }
    return UCC_OK;
}
