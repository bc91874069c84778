/* A member's side of an agreement, a shrink or a grow. It gives the state machine its letters and
 * what the failure detector has found, and makes the teams that its decisions describe. */
#include "core/coll/request.h"
#include "core/fault/detector.h"
#include "core/recovery/recovery.h"
#include "core/team/team.h"
#include "utils/hash.h"

#include <stdlib.h>
#include <string.h>

/* ---- Letters ---- */

typedef struct {
    tutti_agreement_key_t key;
    uint64_t              rank; /* The receiver's. */
} member_letter_t;

typedef struct {
    tutti_proc_t                *to;
    const tutti_agreement_key_t *key;
} member_reply_t;

static void member_reply(void *owner, uint32_t to, const void *message, size_t bytes)
{
    const member_reply_t *reply = owner;
    tutti_mail_send(reply->to, TUTTI_MAIL_CONSENSUS, &(member_letter_t){*reply->key, to},
                    sizeof(member_letter_t), message, bytes);
}

static void member_send(void *owner, uint32_t to, const void *message, size_t bytes)
{
    const tutti_recovery_t *recovery = owner;
    member_reply(&(member_reply_t){recovery->procs[to], &recovery->key}, to, message, bytes);
}

static bool member_same_key(const tutti_agreement_key_t *a, const tutti_agreement_key_t *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

/* NULL if memory runs out. */
static tutti_agreement_count_t *member_count(ucc_team_h team, uint64_t id)
{
    tutti_team_recovery_t   *state = tutti_team_recovery(team);
    tutti_agreement_count_t *count = state ? SLIST_FIRST(&state->counts) : NULL;
    while (count && count->id != id)
        count = SLIST_NEXT(count, entry);
    if (state && !count && (count = calloc(1, sizeof(*count)))) {
        count->id = id;
        SLIST_INSERT_HEAD(&state->counts, count, entry);
    }
    return count;
}

/* Whether we may yet start that agreement. Our first letter will then ask for what we have missed,
 * but a rank that has dropped us may be gone by then. */
static bool member_is_early(ucc_context_h context, const tutti_agreement_key_t *key,
                            const tutti_consensus_envelope_t *envelope)
{
    ucc_team_h               team  = tutti_team_find(context, key->team);
    tutti_agreement_count_t *count = team ? member_count(team, key->id) : NULL;
    if (count && envelope->drops && key->number > count->started) {
        count->dropped_in = key->number;
        count->dropped_by = envelope->from;
    }
    return team && (!count || key->number > count->started);
}

static bool member_excludes(const tutti_recovery_t *recovery, uint32_t rank)
{
    for (uint32_t i = 0; i < recovery->n_excluded; i++) {
        if (recovery->failed[i] == rank)
            return true;
    }
    return false;
}

void tutti_member_receive(ucc_context_h context, const tutti_letter_t *letter)
{
    const member_letter_t       *head    = (const member_letter_t *)letter->body;
    const tutti_agreement_key_t *key     = &head->key;
    const void                  *message = head + 1;
    const size_t                 bytes   = letter->head.bytes - sizeof(*head);
    member_reply_t               reply = {tutti_directories_find(context, letter->head.from), key};
    tutti_consensus_envelope_t   envelope;
    tutti_recovery_t            *recovery;

    if (letter->head.bytes < sizeof(*head) ||
        !tutti_consensus_envelope(message, bytes, (uint32_t)head->rank, &envelope))
        return;
    LIST_FOREACH (recovery, &context->recoveries->open, entry) {
        if (recovery->joins || !member_same_key(&recovery->key, key))
            continue;
        /* Parts of a team that leave each other out may all go on, if their callers say so. */
        if (!envelope.drops || !member_excludes(recovery, envelope.from))
            tutti_consensus_receive(&recovery->consensus, message, bytes);
        return;
    }
    if (member_is_early(context, key, &envelope) || !envelope.asks || !reply.to)
        return;
    for (unsigned i = 0; i < TUTTI_LAST_WORDS; i++) {
        const struct tutti_last_word *word = &context->recoveries->last_words[i];
        if (word->message && member_same_key(&word->key, key)) {
            member_reply(&reply, envelope.from, word->message, word->bytes);
            return;
        }
    }
    tutti_consensus_send_refusal((uint32_t)head->rank, envelope.from, member_reply, &reply);
}

/* ---- Failures ---- */

/* Another rank's word counts only for a death. One that cannot reach a member says so itself. */
bool tutti_member_has_failed(ucc_team_h team, uint32_t rank, bool *ended)
{
    tutti_proc_t *proc = tutti_team_known(team, rank);
    *ended             = (proc && tutti_proc_has_ended(proc)) ||
             (rank == team->dead_rank && team->loss.cause != TUTTI_LOSS_UNREACHABLE);
    return *ended || (proc && tutti_proc_has_failed(proc));
}

/* Returns whether we have had to give up some member that may be alive. */
static bool member_look(tutti_recovery_t *recovery)
{
    bool split = false;
    for (uint32_t rank = 0; rank < recovery->size; rank++) {
        bool ended = tutti_proc_has_ended(recovery->procs[rank]);
        if (recovery->team ? tutti_member_has_failed(recovery->team, rank, &ended)
                           : tutti_proc_has_failed(recovery->procs[rank])) {
            tutti_consensus_suspect(&recovery->consensus, rank, ended);
            split |= !ended;
        }
    }
    return split;
}

/* ---- The new team ---- */

static const tutti_address_t *member_address(const tutti_nominee_t *nominee)
{
    return (const tutti_address_t *)(nominee + 1);
}

/* The first in the order of their keys that comes after `last`, or NULL. */
static const tutti_nominee_t *member_next_nominee(const tutti_recovery_t *recovery,
                                                  const tutti_nominee_t  *last)
{
    const tutti_nominee_t *best = NULL;
    size_t                 bytes;
    const char            *first =
        tutti_motion_attachments(recovery->consensus.decision, recovery->size, &bytes);

    for (const char *at = first; at < first + bytes;) {
        const tutti_nominee_t *nominee = (const tutti_nominee_t *)at;
        if ((!last || nominee->key > last->key || (nominee->key == last->key && nominee > last)) &&
            (!best || nominee->key < best->key))
            best = nominee;
        at += sizeof(*nominee) + member_address(nominee)->bytes;
    }
    return best;
}

/* Fills in the survivors and then the joiners. Returns how many, or 0 if memory runs out. */
static uint32_t member_list(tutti_recovery_t *recovery, tutti_proc_t **procs)
{
    uint32_t size = 0;
    for (uint32_t rank = 0; rank < recovery->size; rank++) {
        if (!tutti_set_has(recovery->consensus.decision->failed, rank))
            procs[size++] = recovery->procs[rank];
    }
    for (const tutti_nominee_t *nominee = NULL;
         (nominee = member_next_nominee(recovery, nominee));) {
        if (!(procs[size] = tutti_proc_add(recovery->context, member_address(nominee))))
            return 0;
        uint32_t rank = 0;
        while (procs[rank] != procs[size])
            rank++;
        size += rank == size; /* It may have two sponsors. */
    }
    return size;
}

static void member_make_candidate(tutti_recovery_t *recovery)
{
    tutti_consensus_t           *consensus = &recovery->consensus;
    const tutti_agreement_key_t *key       = &recovery->key;
    size_t                       bytes;

    tutti_motion_attachments(consensus->decision, recovery->size, &bytes);
    tutti_proc_t **procs =
        calloc(recovery->size + bytes / sizeof(tutti_address_t), sizeof(tutti_proc_t *));
    const uint32_t size = procs ? member_list(recovery, procs) : 0;

    recovery->candidate_key =
        tutti_hash(tutti_hash(tutti_hash(key->team, key->id), key->number), consensus->round);
    recovery->outcome.joined = size - (recovery->size - consensus->decision->n_failed);
    if (size)
        recovery->candidate =
            tutti_team_create_anew(recovery->context, procs, size, recovery->candidate_key);
    free(procs);
    if (recovery->candidate && !tutti_team_recovery(recovery->candidate))
        tutti_recovery_discard_candidate(recovery);
    if (!recovery->candidate)
        return;
    recovery->candidate->recovery->sponsor = tutti_sponsor_share(recovery->sponsor);
    for (const tutti_nominee_t *nominee = NULL;
         (nominee = member_next_nominee(recovery, nominee));) {
        if (nominee->sponsor == recovery->context->id &&
            !tutti_sponsor_enrol(recovery, nominee->nonce))
            tutti_consensus_spoil(consensus);
    }
}

/* Returns whether it has voted. */
static bool member_vote(tutti_recovery_t *recovery)
{
    tutti_consensus_t *consensus = &recovery->consensus;
    void              *nominees  = NULL;
    size_t             bytes     = 0;

    if (recovery->round != consensus->round) {
        recovery->round = consensus->round;
        tutti_sponsor_conclude(recovery, false);
        tutti_recovery_discard_candidate(recovery);
        if (!consensus->spoiled)
            member_make_candidate(recovery);
    }
    const bool hopeful = recovery->candidate && !consensus->spoiled;
    if (hopeful && recovery->candidate->status == UCC_INPROGRESS)
        return false;
    const uint32_t count =
        consensus->goal == TUTTI_CONSENSUS_GROW
            ? tutti_sponsor_nominate(recovery, recovery->joiners ? recovery->joiners : UINT32_MAX,
                                     &nominees, &bytes)
            : UINT32_MAX;
    if (consensus->round || count >= recovery->joiners || recovery->impatient)
        tutti_consensus_vote(consensus, hopeful && !recovery->candidate->setup, nominees, bytes);
    free(nominees);
    return consensus->mine != NULL;
}

/* ---- The end ---- */

static ucc_status_t member_fail(const tutti_recovery_t *recovery, ucc_status_t status,
                                const char *cause)
{
    ucc_team_h team = recovery->team;
    char       line[TUTTI_REASON_BYTES];
    snprintf(line, sizeof(line), "rank %u cannot %s: %s",
             team ? tutti_job_rank(team, team->rank) : recovery->consensus.rank, recovery->what,
             cause);
    return team ? tutti_team_error(team, status, "%s", line) : tutti_fail(status, "%s", line);
}

static ucc_status_t member_explain(const tutti_recovery_t *recovery)
{
    const tutti_consensus_t *consensus = &recovery->consensus;
    char                     cause[TUTTI_REASON_BYTES / 2];

    switch (consensus->result) {
    case TUTTI_CONSENSUS_CANNOT_MAKE:
        return member_fail(recovery, UCC_ERR_NO_RESOURCE,
                           "the survivors keep failing to make their team");
    case TUTTI_CONSENSUS_GOALS_DIFFER:
        return member_fail(recovery, UCC_ERR_INVALID_PARAM,
                           "ranks disagree: some want only an agreement, and others a new team");
    case TUTTI_CONSENSUS_DROPPED:
        return member_fail(recovery, TUTTI_ERR_DROPPED,
                           "the others have dropped it from the team, and it may join again");
    case TUTTI_CONSENSUS_MINORITY:
        snprintf(cause, sizeof(cause),
                 "it is left with at most %u of %u ranks, which is no majority, and the others may "
                 "go on without it",
                 recovery->size - consensus->n_failed, recovery->size);
        return member_fail(recovery, TUTTI_ERR_DROPPED, cause);
    case TUTTI_CONSENSUS_NO_MEMORY:
        return member_fail(recovery, UCC_ERR_NO_MEMORY, "out of memory");
    case TUTTI_CONSENSUS_WITHDRAWN:
        return UCC_ERR_IO_ERROR;
    default:
        return UCC_OK;
    }
}

static void member_end(tutti_recovery_t *recovery)
{
    const tutti_consensus_t *consensus = &recovery->consensus;
    tutti_recoveries_t      *all       = recovery->context->recoveries;
    struct tutti_last_word  *word      = &all->last_words[all->n_last_words++ % TUTTI_LAST_WORDS];
    tutti_outcome_t         *outcome   = &recovery->outcome;
    const bool               committed = consensus->result == TUTTI_CONSENSUS_COMMITTED;
    const ucc_status_t       status    = member_explain(recovery);

    free(word->message);
    word->key     = recovery->key;
    word->message = tutti_consensus_last_word(consensus, &word->bytes);
    tutti_sponsor_conclude(recovery, committed);
    if (status == UCC_OK) {
        outcome->bits      = consensus->decision->vote.bits;
        outcome->value     = consensus->decision->vote.least;
        outcome->last_call = consensus->decision->vote.last_call;
        for (uint32_t rank = 0; rank < recovery->size; rank++) {
            if (tutti_set_has(consensus->decision->failed, rank))
                recovery->failed[outcome->n_failed++] = rank;
        }
    }
    if (status == UCC_OK && !committed) {
        tutti_recovery_discard_candidate(recovery);
        outcome->joined = 0;
    }
    tutti_recovery_end(recovery, status);
}

bool tutti_member_advance(tutti_recovery_t *recovery)
{
    tutti_consensus_t *consensus = &recovery->consensus;
    const uint64_t     before    = recovery->stage;

    do
        tutti_consensus_advance(consensus);
    while (consensus->result == TUTTI_CONSENSUS_OPEN && !consensus->mine && member_vote(recovery));
    if (consensus->result != TUTTI_CONSENSUS_OPEN)
        member_end(recovery);
    recovery->stage =
        tutti_hash(tutti_hash(consensus->round, consensus->n_failed), consensus->phase);
    return recovery->stage != before;
}

void tutti_member_withdraw(tutti_recovery_t *recovery)
{
    tutti_consensus_resign(&recovery->consensus, TUTTI_CONSENSUS_WITHDRAWN);
    member_end(recovery);
}

/* After a split, the tree would find the unreachable ranks one timeout after another. So a rank
 * that has given one up watches them all. */
void tutti_member_watch(tutti_recovery_t *recovery, double now)
{
    tutti_consensus_t           *consensus = &recovery->consensus;
    const tutti_core_settings_t *settings  = recovery->context->settings;
    const bool                   split     = member_look(recovery);
    bool                         unsent    = false;

    for (uint32_t rank = 0; split && rank < recovery->size; rank++) {
        if (!tutti_set_has(consensus->failed, rank))
            tutti_recovery_await(recovery, recovery->procs[rank], now);
    }
    for (unsigned i = 0; i < consensus->n_neighbours; i++) {
        tutti_recovery_await(recovery, recovery->procs[consensus->neighbours[i]], now);
        unsent |= recovery->procs[consensus->neighbours[i]]->letters > 0;
    }
    if (!tutti_sponsor_watch(recovery, now) && !consensus->mine)
        tutti_consensus_spoil(consensus);
    recovery->impatient = now > recovery->started_at + settings->setup_timeout;
    if (tutti_recovery_repeats(recovery, now) && !unsent)
        tutti_consensus_repeat(consensus);

    const uint32_t late = tutti_consensus_awaited(consensus);
    if (recovery->said_late || now < recovery->moved_at + settings->late_after ||
        late == consensus->rank)
        return;
    recovery->said_late = true;
    tutti_log(TUTTI_LOG_WARN,
              "rank %u of %u has waited %.3g s to %s, for rank %u (host %s, pid %d) or a rank "
              "behind it, and waits on",
              consensus->rank, recovery->size, now - recovery->moved_at, recovery->what, late,
              recovery->procs[late]->address->host, recovery->procs[late]->address->pid);
}

/* ---- The start ---- */

/* The last ordered call up to which all have ended well here. */
static uint64_t member_last_call(ucc_team_h team)
{
    const tutti_request_t *open = TAILQ_FIRST(&team->ordered);
    const tutti_team_tl_t *gpu  = team->streams;
    const char            *reason;
    const uint64_t last = MIN(open ? open->call.seq - 1 : team->seq, team->first_failed - 1);
    if (gpu &&
        (gpu->tl->stream_busy(gpu->state) || gpu->tl->stream_fault(gpu->state, false, &reason)))
        return MIN(last, team->first_enqueued - 1); /* The GPU does not say how far it has come. */
    return last;
}

ucc_status_t tutti_member_start(ucc_team_h team, tutti_consensus_goal_t goal,
                                const tutti_recovery_args_t *args, tutti_recovery_t **started)
{
    static const char *const names[] = {[TUTTI_CONSENSUS_AGREE]  = "agree",
                                        [TUTTI_CONSENSUS_SHRINK] = "shrink",
                                        [TUTTI_CONSENSUS_GROW]   = "grow"};
    tutti_agreement_count_t *count   = member_count(team, args->id);
    tutti_recovery_t        *recovery =
        count ? tutti_recovery_new(team->context, names[goal], team->size) : NULL;
    if (!recovery)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a team's recovery");

    tutti_consensus_t *consensus = &recovery->consensus;
    *consensus                   = (tutti_consensus_t){.rank     = team->rank,
                                                       .size     = team->size,
                                                       .goal     = goal,
                                                       .any_size = args->flags & TUTTI_RECOVERY_ANY_SIZE,
                                                       .vote     = {args->bits, args->value, member_last_call(team)},
                                                       .send     = member_send,
                                                       .owner    = recovery};
    if (!(recovery->sponsor = tutti_sponsor_of(team)) || !tutti_consensus_open(consensus)) {
        tutti_recovery_free(recovery);
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a team's recovery");
    }
    recovery->key     = (tutti_agreement_key_t){team->id, args->id, ++count->started};
    recovery->team    = team;
    recovery->joiners = args->joiners;
    for (uint32_t rank = 0; rank < team->size; rank++)
        recovery->procs[rank] = tutti_team_proc(team, rank);
    for (uint32_t i = 0; i < args->n_excluded; i++) {
        if (!tutti_set_has(consensus->failed, args->excluded[i]))
            recovery->failed[recovery->n_excluded++] = args->excluded[i];
        tutti_consensus_suspect(consensus, args->excluded[i],
                                args->flags & TUTTI_RECOVERY_EXCLUDED_HAVE_ENDED);
    }
    if (count->dropped_in >= count->started && !member_excludes(recovery, count->dropped_by))
        tutti_consensus_resign(consensus, TUTTI_CONSENSUS_DROPPED);
    if (team->dead_rank != TUTTI_NO_RANK) /* Deaths come in groups. */
        tutti_detector_probe(team->context, 0, 0);
    member_look(recovery);
    tutti_member_advance(*started = recovery);
    return UCC_OK;
}
