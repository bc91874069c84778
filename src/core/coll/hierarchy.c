/* Makes the subteams, and feeds them the tiers of algorithms/tiers.h.
 *
 * A part's number on its subteam follows from its call's number and its place in that call, so
 * ranks stay in step though one of them refuses a call, has other arguments or runs out of time.
 * Calls of one fragment and calls of several each have a track: a pair of subteams, on which they
 * run one after another. */
#include "core/coll/hierarchy.h"

#include "algorithms/tiers.h"
#include "core/coll/run.h"
#include "core/coll/schedule.h"
#include "utils/hash.h"

#include <stdlib.h>

#define HIERARCHY_VERDICTS 32
/* Once in so many fragments, a leader that only sends waits for its receivers. */
#define HIERARCHY_PACE 8

/* A subteam's numbers for each call. A fragment takes up to two. The odd two make successive calls
 * go round a TL's slots. */
#define HIERARCHY_MOST_FRAGMENTS (1U << 19)
#define HIERARCHY_NUMBERS        (2ULL * HIERARCHY_MOST_FRAGMENTS + 2)
#define HIERARCHY_TRACKS         2
#define HIERARCHY_LEVELS         2 /* The machine, and the leaders. */

typedef struct {
    ucc_coll_type_t type;
    bool            in_rank_order, grouped;
    size_t          bytes, element_bytes;
    unsigned        widening;
    size_t          slice; /* 0 where a flat plan is faster. */
} hierarchy_verdict_t;

typedef struct {
    TAILQ_HEAD(, tutti_request) calls; /* The rest is of the first. */
    bool          begun;
    ucc_team_h   *subteams;
    tutti_tiers_t tiers;
    size_t        done[TUTTI_TIER_DOWN + 1]; /* Fragments, by tier. */
    struct {
        tutti_request_t *part;
        tutti_tier_t     tier;
        uint64_t         seq; /* Of the last part. */
    } levels[HIERARCHY_LEVELS];
} hierarchy_track_t;

typedef struct tutti_hierarchy {
    hierarchy_track_t   tracks[HIERARCHY_TRACKS];
    hierarchy_verdict_t verdicts[HIERARCHY_VERDICTS];
} tutti_hierarchy_t;

/* ---- Set-up ---- */

static uint64_t hierarchy_machine(ucc_team_h team, uint32_t rank)
{
    return team->members[rank].proc->address->machine;
}

static int hierarchy_compare(const void *left, const void *right, void *team)
{
    const uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    const uint64_t at_a = hierarchy_machine(team, a), at_b = hierarchy_machine(team, b);
    return at_a != at_b ? (at_a > at_b) - (at_a < at_b) : (a > b) - (a < b);
}

/* Fills `machine_of` and returns the number of machines. `sorted` is room for a number a rank. */
static uint32_t hierarchy_survey(ucc_team_h team, uint32_t *machine_of, uint32_t *sorted)
{
    uint32_t machines = 0;
    for (uint32_t rank = 0; rank < team->size; rank++)
        sorted[rank] = rank;
    qsort_r(sorted, team->size, sizeof(*sorted), hierarchy_compare, team);
    for (uint32_t i = 0, leader = sorted[0]; i < team->size; i++) {
        if (hierarchy_machine(team, sorted[i]) != hierarchy_machine(team, leader))
            leader = sorted[i];
        machine_of[sorted[i]] = leader; /* Until the next loop numbers it. */
    }
    for (uint32_t rank = 0; rank < team->size; rank++)
        machine_of[rank] = machine_of[rank] == rank ? machines++ : machine_of[machine_of[rank]];
    return machines;
}

static ucc_status_t hierarchy_build(ucc_team_h team)
{
    const tutti_layout_t *layout  = team->layout;
    const uint32_t        machine = layout->machine_of[team->rank];
    ucc_status_t          status  = UCC_OK;
    if (!(team->hierarchy = calloc(1, sizeof(*team->hierarchy))))
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a team's hierarchy");

    for (unsigned i = 0; i < HIERARCHY_TRACKS && status == UCC_OK; i++) {
        hierarchy_track_t *track = &team->hierarchy->tracks[i];
        const unsigned     first = i * HIERARCHY_LEVELS;
        if ((status = tutti_tiers_init(&track->tiers, layout)) != UCC_OK)
            break;
        TAILQ_INIT(&track->calls);
        track->subteams = &team->subteams[first];
        status = tutti_team_create_sub(team, layout->rank_at + layout->first_place[machine],
                                       tutti_layout_ranks_on(layout, machine), first,
                                       &track->subteams[TUTTI_SUBTEAM_MACHINE]);
        if (status == UCC_OK && layout->leaders[machine] == team->rank)
            status = tutti_team_create_sub(team, layout->leaders, layout->spread.machines,
                                           first + 1, &track->subteams[TUTTI_SUBTEAM_LEADERS]);
    }
    return status;
}

/* A reduction's bits follow the layout even where there is no hierarchy. */
static ucc_status_t hierarchy_lay_out(ucc_team_h team)
{
    uint32_t       *machine_of = calloc(2 * (size_t)team->size, sizeof(*machine_of));
    tutti_layout_t *layout     = malloc(sizeof(*layout));
    ucc_status_t    status     = UCC_OK;
    if (!machine_of || !layout)
        status = tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a team's hierarchy");
    else if (hierarchy_survey(team, machine_of, machine_of + team->size) < team->size &&
             (status = tutti_layout_init(layout, machine_of, team->size)) == UCC_OK)
        team->layout = layout;
    if (team->layout != layout)
        free(layout);
    free(machine_of);
    return status;
}

ucc_status_t tutti_hierarchy_create(ucc_team_h team)
{
    if (team->one_machine || team->size < 3)
        return UCC_OK;
    const ucc_status_t status = hierarchy_lay_out(team);
    if (!team->layout)
        return status;
    for (uint32_t rank = 0; rank < team->size; rank++) {
        if (!team->members[rank].proc->address->hierarchy)
            return UCC_OK;
    }
    return hierarchy_build(team);
}

void tutti_hierarchy_free(ucc_team_h team)
{
    if (team->layout)
        tutti_layout_free(team->layout);
    free(team->layout);
    team->layout = NULL;
    for (unsigned i = 0;
         team->hierarchy && i < HIERARCHY_TRACKS && team->hierarchy->tracks[i].subteams; i++)
        tutti_tiers_free(&team->hierarchy->tracks[i].tiers);
    free(team->hierarchy);
    team->hierarchy = NULL;
}

/* ---- Choice ---- */

/* The track that runs the request now, or NULL. */
static hierarchy_track_t *hierarchy_running(const tutti_request_t *request)
{
    for (unsigned i = 0; i < HIERARCHY_TRACKS && request->state == TUTTI_REQUEST_HIERARCHY; i++) {
        if (TAILQ_FIRST(&request->team->hierarchy->tracks[i].calls) == request)
            return &request->team->hierarchy->tracks[i];
    }
    return NULL;
}

void tutti_hierarchy_describe(const tutti_request_t *request, tutti_wire_t *wire)
{
    const tutti_hierarchy_t *hierarchy = request->tagged ? NULL : request->team->hierarchy;
    wire->sharing                      = hierarchy ? request->team->layout->spread.most : 0;
    wire->layout                       = request->team->layout;
    wire->first                        = request->set.start;
    wire->stride                       = request->set.stride;
    wire->least_bytes                  = request->remnant ? TUTTI_CELL_BYTES : 0;
    wire->paces_all =
        request->whole &&
        (hierarchy_running(request->whole)->done[TUTTI_TIER_ACROSS] + 1) % HIERARCHY_PACE == 0;
}

/* 0 where the call goes flat, as it does if TUNE names an algorithm for it. */
static size_t hierarchy_slice(const tutti_request_t *request)
{
    if (request->tagged || !request->route->remote || request->route->choice.algorithm)
        return 0;
    tutti_hierarchy_t    *hierarchy = request->team->hierarchy;
    const tutti_wire_t    wire      = {.lanes   = TUTTI_MAX_LANES,
                                       .net     = TUTTI_NET_BETWEEN_MACHINES,
                                       .sharing = request->team->layout->spread.most};
    const tutti_problem_t problem   = tutti_planner_problem(&request->call, &wire);
    hierarchy_verdict_t  *verdict =
        &hierarchy->verdicts[tutti_hash(problem.bytes, problem.type) % HIERARCHY_VERDICTS];

    if (verdict->type != problem.type || verdict->bytes != problem.bytes ||
        verdict->element_bytes != problem.element_bytes ||
        verdict->in_rank_order != problem.in_rank_order || verdict->grouped != problem.grouped ||
        verdict->widening != problem.widening) {
        const tutti_tiered_t tiered = tutti_tiered_find(&problem, request->team->layout->spread);
        *verdict                    = (hierarchy_verdict_t){problem.type,
                                                            problem.in_rank_order,
                                                            problem.grouped,
                                                            problem.bytes,
                                                            problem.element_bytes,
                                                            problem.widening,
                                         tiered.wins ? tiered.slice : 0};
    }
    return verdict->slice;
}

static size_t hierarchy_fragments(const tutti_request_t *request)
{
    return tutti_tiers_fragments(&request->call, hierarchy_slice(request));
}

bool tutti_hierarchy_takes(const tutti_request_t *request)
{
    return hierarchy_slice(request) && hierarchy_fragments(request) <= HIERARCHY_MOST_FRAGMENTS;
}

static hierarchy_track_t *hierarchy_track(const tutti_request_t *request)
{
    return &request->team->hierarchy->tracks[hierarchy_fragments(request) > 1];
}

/* ---- Running ---- */

static void hierarchy_pass(ucc_team_h subteam, uint64_t seq)
{
    if (subteam && subteam->pulse->ended < seq) {
        TUTTI_RELEASE(subteam->pulse->ended, seq);
        tutti_team_ring(subteam);
    }
}

void tutti_hierarchy_beat(ucc_team_h team, uint64_t seq)
{
    tutti_pulse_t *shared = team->subteams[TUTTI_SUBTEAM_MACHINE]->pulse;
    TUTTI_RELEASE(shared->done, seq);
    for (unsigned i = 0; i < TUTTI_SUBTEAMS; i++)
        hierarchy_pass(team->subteams[i], (seq + 1) * HIERARCHY_NUMBERS);
}

tutti_request_t *tutti_hierarchy_part(const tutti_request_t *request, tutti_subteam_t which)
{
    const hierarchy_track_t *track = hierarchy_running(request);
    tutti_request_t         *part  = track ? track->levels[which % HIERARCHY_LEVELS].part : NULL;
    return part && part->team == request->team->subteams[which] ? part : NULL;
}

/* The tier that a subteam may start now. The machine's go in the same order on all its ranks. */
static bool hierarchy_next_tier(const hierarchy_track_t *track, tutti_subteam_t which,
                                tutti_tier_t *tier)
{
    const size_t *done = track->done;
    if (which == TUTTI_SUBTEAM_LEADERS) {
        *tier = TUTTI_TIER_ACROSS;
        return done[TUTTI_TIER_ACROSS] < done[TUTTI_TIER_UP];
    }
    if (done[TUTTI_TIER_UP] <
        MIN(track->tiers.fragments, done[TUTTI_TIER_DOWN] + TUTTI_TIER_SLOTS)) {
        *tier = TUTTI_TIER_UP;
        return true;
    }
    *tier = TUTTI_TIER_DOWN;
    return done[TUTTI_TIER_DOWN] <
           done[track->tiers.local == 0 ? TUTTI_TIER_ACROSS : TUTTI_TIER_UP];
}

/* Returns UCC_OK if a tier has ended on the subteam. */
static ucc_status_t hierarchy_step(tutti_request_t *request, hierarchy_track_t *track,
                                   tutti_subteam_t which, bool *moved)
{
    ucc_team_h        subteam = track->subteams[which];
    tutti_request_t **part    = &track->levels[which].part;
    tutti_tier_t     *tier    = &track->levels[which].tier;
    ucc_status_t      status  = UCC_OK;

    if (!*part) {
        tutti_call_t call;
        if (!subteam || !hierarchy_next_tier(track, which, tier))
            return UCC_INPROGRESS;
        if ((status = tutti_tiers_part(&track->tiers, *tier, track->done[*tier], &call)) != UCC_OK)
            return status;
        call.seq = ++track->levels[which].seq;
        if (call.type && !(*part = tutti_part_create(request, subteam, &call)))
            return UCC_ERR_NO_MEMORY;
    }
    if (*part) {
        if ((status = tutti_part_advance(*part, moved)) != UCC_OK)
            return status;
        tutti_request_release(*part);
        *part = NULL;
    }
    hierarchy_pass(subteam, track->levels[which].seq);
    if (*tier == TUTTI_TIER_DOWN)
        status = tutti_tiers_deliver(&track->tiers, track->done[*tier]);
    track->done[*tier]++;
    return status;
}

static ucc_status_t hierarchy_begin(const tutti_request_t *request, hierarchy_track_t *track)
{
    track->begun = true;
    for (unsigned tier = 0; tier <= TUTTI_TIER_DOWN; tier++)
        track->done[tier] = 0;
    for (unsigned level = 0; level < HIERARCHY_LEVELS; level++)
        track->levels[level].seq = request->call.seq * HIERARCHY_NUMBERS;
    return tutti_tiers_begin(&track->tiers, &request->call, hierarchy_slice(request));
}

ucc_status_t tutti_hierarchy_post(tutti_request_t *request)
{
    hierarchy_track_t *track = hierarchy_track(request);
    bool               moved;
    request->state = TUTTI_REQUEST_HIERARCHY;
    TAILQ_INSERT_TAIL(&track->calls, request, queue_entry);
    return tutti_hierarchy_test(request, &moved);
}

static void hierarchy_leave(tutti_request_t *request, hierarchy_track_t *track, bool force)
{
    if (TAILQ_FIRST(&track->calls) == request) {
        track->begun = false;
        if (!force)
            tutti_scratch_trim(&track->tiers.scratch);
    }
    TAILQ_REMOVE(&track->calls, request, queue_entry);
}

ucc_status_t tutti_hierarchy_test(tutti_request_t *request, bool *moved)
{
    hierarchy_track_t *track = hierarchy_running(request);
    if (!track) {
        request->since = 0; /* It waits for an earlier call, which the watchdog looks after. */
        return UCC_INPROGRESS;
    }
    ucc_status_t status = track->begun ? UCC_OK : hierarchy_begin(request, track);
    while (status == UCC_OK && track->done[TUTTI_TIER_DOWN] < track->tiers.fragments) {
        /* The leaders go first: the network is the slowest stage, and must not stand idle. */
        status = hierarchy_step(request, track, TUTTI_SUBTEAM_LEADERS, moved);
        if (status == UCC_INPROGRESS)
            status = hierarchy_step(request, track, TUTTI_SUBTEAM_MACHINE, moved);
    }
    if (status != UCC_OK)
        return status;
    hierarchy_leave(request, track, false);
    if (request->call.type != UCC_COLL_TYPE_ALLTOALLV)
        return UCC_OK;
    request->remnant = true;
    request->state   = TUTTI_REQUEST_PLAN;
    return tutti_run_post(request, (tutti_choice_t){0});
}

ucc_status_t tutti_hierarchy_abort(tutti_request_t *request, bool force)
{
    hierarchy_track_t *track  = hierarchy_running(request);
    ucc_status_t       status = UCC_OK;
    for (unsigned level = 0; track && level < HIERARCHY_LEVELS; level++) {
        tutti_request_t **part = &track->levels[level].part;
        if (*part && tutti_part_abort(*part, force))
            *part = NULL;
        else if (*part)
            status = UCC_INPROGRESS;
    }
    if (status == UCC_OK)
        hierarchy_leave(request, hierarchy_track(request), force);
    return status;
}
