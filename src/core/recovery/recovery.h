/* A job that goes on after a death: agree, shrink, grow and join.
 *
 *   recovery.c  the public calls, and progress
 *   member.c    a member's side: it runs core/consensus, and makes the teams that it describes
 *   sponsor.c   tickets, and the processes that wait to join with one
 *   joiner.c    such a process's side
 *
 * All but the public calls run under the context's lock. */
#ifndef TUTTI_CORE_RECOVERY_H
#define TUTTI_CORE_RECOVERY_H

#include "core/consensus/consensus.h"
#include "core/wireup/members.h"
#include "utils/log.h"

#define TUTTI_SECRET_WORDS 4
/* Agreements that have ended here, and that we can still answer for. */
#define TUTTI_LAST_WORDS 16

/* Equal on all members. It starts each letter of an agreement. */
typedef struct tutti_agreement_key {
    uint64_t team, id, number;
} tutti_agreement_key_t;

/* Counts a team's agreements with one id. */
typedef struct tutti_agreement_count {
    SLIST_ENTRY(tutti_agreement_count) entry;
    uint64_t id, started;
    uint64_t dropped_in; /* One that has left us out before we started it, */
    uint32_t dropped_by; /* as this rank has said. */
} tutti_agreement_count_t;

/* What a team has once any of this has touched it. */
typedef struct tutti_team_recovery {
    SLIST_HEAD(, tutti_agreement_count) counts;
    struct tutti_sponsor *sponsor;
} tutti_team_recovery_t;

/* A ticket. The sponsor's address follows it. */
typedef struct tutti_ticket {
    uint64_t check; /* A hash of all that follows. */
    uint64_t secret[TUTTI_SECRET_WORDS];
} tutti_ticket_t;

/* A joiner's letter. Its address follows it. */
typedef struct tutti_application {
    uint64_t secret[TUTTI_SECRET_WORDS];
    uint64_t nonce; /* Of this join. It starts every other letter between the two. */
    uint64_t key;
    uint64_t rosters; /* The number of the last that it has got. */
} tutti_application_t;

/* Describes a team that the joiner is to make. Each member's address follows it. */
typedef struct tutti_roster {
    uint64_t nonce, number, team_key;
    uint64_t size;
} tutti_roster_t;

typedef struct tutti_admission {
    uint64_t     nonce, team_key;
    tutti_vote_t vote;
    uint64_t     joined;
} tutti_admission_t;

typedef enum { TUTTI_REFUSED_TICKET, TUTTI_REFUSED_MEMBER, TUTTI_REFUSED_TEAM } tutti_refusal_t;

/* A joiner, as its sponsor attaches it to a vote. Its address follows it. */
typedef struct tutti_nominee {
    uint64_t key, nonce, sponsor;
} tutti_nominee_t;

typedef struct tutti_recovery {
    LIST_ENTRY(tutti_recovery) entry;
    ucc_context_h   context; /* NULL once that has been destroyed. */
    const char     *what;    /* Such as "shrink". */
    ucc_status_t    status;
    tutti_outcome_t outcome;
    bool            told; /* The caller has had the outcome, and owns its team. */
    char            error[TUTTI_REASON_BYTES];
    double          started_at, moved_at, repeat_at;
    bool            said_late;
    ucc_team_h      candidate; /* The team that is being made, until all are known to have it. */
    uint64_t        candidate_key;
    uint32_t        size;
    tutti_proc_t  **procs; /* The old team's members, or a joiner's sponsor. */

    /* A member's. */
    tutti_consensus_t     consensus;
    uint64_t              stage; /* Changes whenever the consensus moves. */
    tutti_agreement_key_t key;
    ucc_team_h            team; /* NULL once that has been destroyed. */
    struct tutti_sponsor *sponsor;
    uint32_t              joiners;
    bool                  impatient; /* It has waited long enough for them. */
    uint32_t              round;     /* The last for which we have tried to make a team. */
    uint32_t             *failed; /* The caller's excluded ranks, and at the end the outcome's. */
    uint32_t              n_excluded;

    /* A joiner's. */
    tutti_application_t application;
    tutti_admission_t   admission;
    bool                joins, applied;
} tutti_recovery_t;

/* A context's part. */
typedef struct tutti_recoveries {
    LIST_HEAD(, tutti_recovery) open, ended;
    LIST_HEAD(, tutti_sponsor) sponsors;
    struct tutti_last_word {
        tutti_agreement_key_t key;
        void                 *message;
        size_t                bytes;
    } last_words[TUTTI_LAST_WORDS]; /* A ring. */
    unsigned n_last_words;
    bool     active; /* The context has made one of the calls. */
    bool     has_tickets;
    double   sweep_at;
} tutti_recoveries_t;

static inline bool tutti_proc_has_ended(tutti_proc_t *proc)
{
    return proc->ended || tutti_proc_leaves(proc);
}

static inline bool tutti_proc_has_failed(tutti_proc_t *proc)
{
    return tutti_proc_has_ended(proc) || proc->fate >= TUTTI_PROC_UNREACHABLE;
}

/* ---- recovery.c ---- */

ucc_status_t tutti_recoveries_open(ucc_context_h context);
/* The first comes before the context's teams end, and the second after its transports have. */
void tutti_recoveries_end(ucc_context_h context);
void tutti_recoveries_free(ucc_context_h context);
/* Every few milliseconds. */
void tutti_recoveries_tick(ucc_context_h context);

/* NULL if memory runs out. */
tutti_team_recovery_t *tutti_team_recovery(ucc_team_h team);
tutti_recovery_t      *tutti_recovery_new(ucc_context_h context, const char *what, uint32_t size);
void                   tutti_recovery_free(tutti_recovery_t *recovery);
/* The cause of an error has been logged. After UCC_OK, the candidate is the new team. */
void tutti_recovery_end(tutti_recovery_t *recovery, ucc_status_t status);
void tutti_recovery_discard_candidate(tutti_recovery_t *recovery);
/* Has the failure detector look after a peer that we wait for. */
void tutti_recovery_await(tutti_recovery_t *recovery, tutti_proc_t *proc, double now);
/* Whether it is time to repeat our last letters. */
bool tutti_recovery_repeats(tutti_recovery_t *recovery, double now);

/* ---- member.c ---- */

ucc_status_t tutti_member_start(ucc_team_h team, tutti_consensus_goal_t goal,
                                const tutti_recovery_args_t *args, tutti_recovery_t **started);
void         tutti_member_receive(ucc_context_h context, const tutti_letter_t *letter);
/* Returns whether anything has moved. */
bool tutti_member_advance(tutti_recovery_t *recovery);
void tutti_member_watch(tutti_recovery_t *recovery, double now);
void tutti_member_withdraw(tutti_recovery_t *recovery);
/* Whether this rank knows of a member's failure, and then whether the member has `ended`. */
bool tutti_member_has_failed(ucc_team_h team, uint32_t rank, bool *ended);

/* ---- sponsor.c ---- */

typedef struct tutti_sponsor tutti_sponsor_t;

/* The team's, with one more user. NULL if memory runs out. */
tutti_sponsor_t *tutti_sponsor_of(ucc_team_h team);
tutti_sponsor_t *tutti_sponsor_share(tutti_sponsor_t *sponsor);
void             tutti_sponsor_release(tutti_sponsor_t *sponsor); /* It may be NULL. */
ucc_status_t     tutti_sponsor_ticket(tutti_sponsor_t *sponsor, void **ticket, size_t *bytes);
uint64_t         tutti_ticket_check(const tutti_ticket_t *ticket, size_t bytes);
void             tutti_sponsor_receive(ucc_context_h context, const tutti_letter_t *letter);
/* Greets local joiners, and drops those that are lost. */
void tutti_sponsors_poll(ucc_context_h context);
/* Lists up to `most` joiners as tutti_nominee_t, and returns how many. The caller frees the list.
 */
uint32_t tutti_sponsor_nominate(tutti_recovery_t *recovery, uint32_t most, void **list,
                                size_t *bytes);
/* Tells our joiner of this nonce that it has a rank in the candidate, unless it has gone. */
bool tutti_sponsor_enrol(tutti_recovery_t *recovery, uint64_t nonce);
/* Watches those that have. Returns false if one of them will not make the team. */
bool tutti_sponsor_watch(tutti_recovery_t *recovery, double now);
/* The candidate is the new team, or else it is being discarded. */
void tutti_sponsor_conclude(tutti_recovery_t *recovery, bool committed);
bool tutti_sponsors_know(ucc_context_h context, const tutti_proc_t *proc);

/* ---- joiner.c ---- */

ucc_status_t tutti_joiner_start(ucc_context_h context, const void *ticket, size_t bytes,
                                uint64_t key, tutti_recovery_t **started);
void         tutti_joiner_receive(ucc_context_h context, const tutti_letter_t *letter);
bool         tutti_joiner_advance(tutti_recovery_t *recovery);
void         tutti_joiner_watch(tutti_recovery_t *recovery, double now);
void         tutti_joiner_withdraw(tutti_recovery_t *recovery);

#endif
