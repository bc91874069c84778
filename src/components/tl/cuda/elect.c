/* Guesses which rank's process has the shared GPU, since any other must first wait for a switch.
 *
 * The driver cannot tell, but the times of arrival can. A rank that waited for a kernel of its own
 * comes last. If a barrier lay between, it left that barrier first. If nobody ran a kernel, the
 * last call's worker still has the GPU. The team keeps a score for each of the three guesses.
 *
 * Where none of them holds, small calls go through the host for a while, since the copy engines
 * serve any process at once. Then the guesses get another try. */
#include "components/tl/cuda/elect.h"

/* A switch takes 135 us on an H200. */
#define ELECT_NO_SWITCH 100e-6
#define ELECT_SPREAD    60e-6
#define ELECT_TRUST     64
/* The host adds 30 to 60 us to a call on an H100, so it pays from about one miss in three. */
#define ELECT_DOUBT       (UINT8_MAX / 3)
#define ELECT_DOUBT_CALLS 32

typedef union elect_history {
    uint64_t word;
    struct {
        int8_t  trust[2][CUDA_GUESSES]; /* For ranks that arrive together, and spread out. */
        uint8_t worker;
        uint8_t misses; /* Their share of the last 16 picks or so. */
    };
} elect_history_t;

static elect_history_t elect_history(const cuda_team_t *team)
{
    return (elect_history_t){.word = cuda_load(&team->control->history)};
}

/* No other process can have taken the GPU since the last call's work. */
static bool elect_certain(const cuda_team_t *team, double now)
{
    return now - (double)cuda_load(&team->control->last_end) * 1e-9 < ELECT_NO_SWITCH;
}

bool cuda_election_in_doubt(const cuda_team_t *team, uint64_t seq, double now)
{
    return seq < cuda_load(&team->control->doubt_until) && !elect_certain(team, now);
}

void cuda_elect(cuda_team_t *team)
{
    const elect_history_t history  = elect_history(team);
    cuda_election_t      *election = &team->election;
    uint32_t              first = 0, last = 0;
    double                earliest = cuda_rank_block(team, 0)->record.arrived;
    for (uint32_t rank = 1; rank < team->size; rank++) {
        const cuda_record_t *record = &cuda_rank_block(team, rank)->record;
        if (record->entered < cuda_rank_block(team, first)->record.entered)
            first = rank;
        if (record->arrived > cuda_rank_block(team, last)->record.arrived)
            last = rank;
        if (record->arrived < earliest)
            earliest = record->arrived;
    }
    const double latest = cuda_rank_block(team, last)->record.arrived;

    election->guesses[CUDA_GUESS_FIRST] = first;
    election->guesses[CUDA_GUESS_LAST]  = last;
    election->guesses[CUDA_GUESS_SAME]  = history.worker;
    election->spread_out                = latest - earliest > ELECT_SPREAD;
    election->certain                   = elect_certain(team, latest);

    const int8_t *trust = history.trust[election->spread_out];
    cuda_guess_t  best  = election->spread_out ? CUDA_GUESS_LAST : CUDA_GUESS_FIRST;
    for (cuda_guess_t guess = 0; guess < CUDA_GUESSES; guess++)
        if (trust[guess] > trust[best])
            best = guess;
    election->worker = election->guesses[election->certain ? CUDA_GUESS_SAME : best];
}

void cuda_election_learn(const cuda_team_t *team, bool right)
{
    const cuda_election_t *election = &team->election;
    elect_history_t        history  = elect_history(team);
    /* After a wrong pick, any other rank is as likely as the next. */
    const int chance = 2 * ELECT_TRUST / (int)(team->size - 1) - ELECT_TRUST;
    if (election->certain)
        return;
    for (cuda_guess_t guess = 0; guess < CUDA_GUESSES; guess++) {
        const bool named_us = election->guesses[guess] == team->rank;
        const int aim = named_us && right ? ELECT_TRUST : named_us || right ? -ELECT_TRUST : chance;
        int8_t   *trust = &history.trust[election->spread_out][guess];
        *trust          = (int8_t)(*trust + (aim - *trust) / 4);
    }
    history.misses += ((right ? 0 : UINT8_MAX) - history.misses) / 16;
    if (!right && history.misses > ELECT_DOUBT)
        cuda_store(&team->control->doubt_until, team->seq + ELECT_DOUBT_CALLS);
    cuda_store(&team->control->history, history.word);
}

void cuda_election_note_work(const cuda_team_t *team, double now)
{
    elect_history_t history = elect_history(team);
    history.worker          = (uint8_t)team->rank;
    cuda_store(&team->control->history, history.word);
    cuda_store(&team->control->last_end, (uint64_t)(now * 1e9));
}
