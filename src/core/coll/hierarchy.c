/* Makes the subteams, and feeds them the tiers of algorithms/tiers.h.
 *
 * A subteam numbers its calls as any team does, and its members must not drift apart when one of
 * them refuses a call, has other arguments or runs out of time. So every ordered call of the whole
 * team uses up two numbers on each subteam, even if it never comes here. A call of several
 * fragments spends them on a barrier, and has extra numbers only if rank 0 has seen all ranks
 * arrive with the same arguments. A rank that leaves that barrier early asks rank 0 how it ended.
 */
#include "core/coll/hierarchy.h"

#include "algorithms/tiers.h"
#include "core/coll/run.h"
#include "utils/hash.h"

#include <stdlib.h>

#define HIERARCHY_VERDICTS 32
/* Once in so many fragments, a leader that only sends waits for its receivers. */
#define HIERARCHY_PACE 8

static const unsigned hierarchy_parts_a_fragment[TUTTI_SUBTEAMS] = {2, 1};

typedef struct {
    ucc_coll_type_t type;
    bool            in_rank_order, grouped;
    size_t          bytes, element_bytes;
    unsigned        widening;
    size_t          slice; /* 0 where a flat plan is faster. */
} hierarchy_verdict_t;

typedef struct tutti_hierarchy {
    tutti_tiers_t tiers;

    uint64_t settled;               /* The whole team's last call whose numbers are used up. */
    uint64_t extra;                 /* The fragments of all calls that have had extra numbers. */
    uint64_t widened, extra_before; /* The last such call, and `extra` without it. */
    uint64_t agreeing;              /* The last call that has entered the barrier. */
    bool     fanned_in;             /* A leader's part in it is half done. */
    bool     in_doubt;              /* `extra` may lack that call's fragments. */
    uint64_t begun;                 /* The last call whose tiers have been laid out. */
    uint64_t remnant; /* The last alltoallv whose long blocks were left to a flat plan. */

    tutti_call_t     barrier;
    size_t           done[TUTTI_TIER_DOWN + 1]; /* Fragments, by tier. */
    tutti_request_t *parts[TUTTI_SUBTEAMS];
    tutti_tier_t     tier_of[TUTTI_SUBTEAMS];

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

static ucc_status_t hierarchy_start_subteam(ucc_team_h team, tutti_subteam_t which,
                                            const uint32_t *ranks, uint32_t size)
{
    return tutti_team_create_sub(team, ranks, size, which, &team->subteams[which]);
}

static ucc_status_t hierarchy_build(ucc_team_h team)
{
    const tutti_layout_t *layout    = team->layout;
    tutti_hierarchy_t    *hierarchy = calloc(1, sizeof(*hierarchy));
    if (!hierarchy)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a team's hierarchy");
    ucc_status_t status = tutti_tiers_init(&hierarchy->tiers, layout);
    if (status != UCC_OK) {
        free(hierarchy);
        return status;
    }
    team->hierarchy = hierarchy;
    hierarchy->barrier =
        (tutti_call_t){.type = UCC_COLL_TYPE_BARRIER, .rank = team->rank, .size = team->size};

    const uint32_t machine = layout->machine_of[team->rank];
    status                 = hierarchy_start_subteam(team, TUTTI_SUBTEAM_MACHINE,
                                                     layout->rank_at + layout->first_place[machine],
                                                     tutti_layout_ranks_on(layout, machine));
    if (status != UCC_OK || layout->leaders[machine] != team->rank)
        return status;
    return hierarchy_start_subteam(team, TUTTI_SUBTEAM_LEADERS, layout->leaders,
                                   layout->spread.machines);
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
    if (team->hierarchy)
        tutti_tiers_free(&team->hierarchy->tiers);
    free(team->hierarchy);
    team->hierarchy = NULL;
}

/* ---- Choice ---- */

void tutti_hierarchy_describe(const tutti_request_t *request, tutti_wire_t *wire)
{
    const tutti_hierarchy_t *hierarchy = request->tagged ? NULL : request->team->hierarchy;
    wire->sharing                      = hierarchy ? request->team->layout->spread.most : 0;
    wire->layout                       = request->team->layout;
    wire->first                        = request->set.start;
    wire->stride                       = request->set.stride;
    wire->least_bytes = hierarchy && hierarchy->remnant == request->call.seq ? TUTTI_CELL_BYTES : 0;
    wire->paces_all =
        request->whole &&
        (request->whole->team->hierarchy->done[TUTTI_TIER_ACROSS] + 1) % HIERARCHY_PACE == 0;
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
    const tutti_problem_t problem   = tutti_executor_problem(&request->call, &wire);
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

bool tutti_hierarchy_takes(const tutti_request_t *request)
{
    return hierarchy_slice(request) != 0;
}

/* ---- Keeping in step ---- */

static size_t hierarchy_fragments(const tutti_request_t *request)
{
    return tutti_tiers_fragments(&request->call, hierarchy_slice(request));
}

static void hierarchy_widen(const tutti_request_t *request)
{
    tutti_hierarchy_t *hierarchy = request->team->hierarchy;
    if (hierarchy->widened == request->call.seq)
        return;
    hierarchy->widened      = request->call.seq;
    hierarchy->extra_before = hierarchy->extra;
    hierarchy->extra += hierarchy_fragments(request);
}

/* Bad arguments keep every rank from passing the barrier. After a timeout, say, some may have. */
void tutti_hierarchy_failed(const tutti_request_t *request, ucc_status_t status)
{
    tutti_hierarchy_t *hierarchy = request->team->hierarchy;
    hierarchy->in_doubt |= hierarchy->agreeing == request->call.seq &&
                           hierarchy->widened != request->call.seq &&
                           status != UCC_ERR_INVALID_PARAM && request->team->rank != 0;
}

/* Uses up the subteams' numbers that the settled calls have left, in the name of the last. */
static void hierarchy_align(ucc_team_h team)
{
    const tutti_hierarchy_t *hierarchy = team->hierarchy;
    const tutti_record_t     record    = tutti_recorder_read(team->recorder, hierarchy->settled);
    for (unsigned i = 0; i < TUTTI_SUBTEAMS; i++) {
        ucc_team_h subteam = team->subteams[i];
        while (subteam && subteam->seq < 2 * hierarchy->settled +
                                             hierarchy->extra * hierarchy_parts_a_fragment[i]) {
            if (record.seq == hierarchy->settled)
                tutti_part_omit(subteam, record.signature, (ucc_status_t)record.status);
            else
                tutti_request_skip(subteam);
        }
    }
}

void tutti_hierarchy_catch_up(ucc_team_h team, uint64_t seq)
{
    while (team->hierarchy->settled < seq) {
        team->hierarchy->settled++;
        hierarchy_align(team);
    }
}

uint64_t tutti_hierarchy_count(ucc_team_h team, uint64_t seq)
{
    const tutti_hierarchy_t *hierarchy = team->hierarchy;
    if (!hierarchy || hierarchy->in_doubt || hierarchy->settled + 1 < seq)
        return 0;
    return 1 + (hierarchy->widened >= seq ? hierarchy->extra_before : hierarchy->extra);
}

bool tutti_hierarchy_in_doubt(const tutti_request_t *request)
{
    return request->state == TUTTI_REQUEST_HIERARCHY && request->team->hierarchy->in_doubt;
}

bool tutti_hierarchy_hear(const tutti_request_t *request, uint64_t count)
{
    tutti_hierarchy_t *hierarchy = request->team->hierarchy;
    if (request->state != TUTTI_REQUEST_HIERARCHY ||
        count <= tutti_hierarchy_count(request->team, request->call.seq))
        return true;
    hierarchy->extra = count - 1;
    if (!hierarchy->in_doubt)
        return false;
    hierarchy->in_doubt = false;
    hierarchy_align(request->team);
    return true;
}

/* ---- Running ---- */

/* The tier that a subteam may start now. The machine's go in the same order on all its ranks. */
static bool hierarchy_next_tier(const tutti_hierarchy_t *hierarchy, tutti_subteam_t which,
                                tutti_tier_t *tier)
{
    const size_t *done = hierarchy->done;
    if (which == TUTTI_SUBTEAM_LEADERS) {
        *tier = TUTTI_TIER_ACROSS;
        return done[TUTTI_TIER_ACROSS] < done[TUTTI_TIER_UP];
    }
    if (done[TUTTI_TIER_UP] <
        MIN(hierarchy->tiers.fragments, done[TUTTI_TIER_DOWN] + TUTTI_TIER_SLOTS)) {
        *tier = TUTTI_TIER_UP;
        return true;
    }
    *tier = TUTTI_TIER_DOWN;
    return done[TUTTI_TIER_DOWN] <
           done[hierarchy->tiers.local == 0 ? TUTTI_TIER_ACROSS : TUTTI_TIER_UP];
}

/* Returns UCC_OK if a tier has ended on the subteam. */
static ucc_status_t hierarchy_step(tutti_request_t *request, tutti_subteam_t which, bool *moved)
{
    tutti_hierarchy_t *hierarchy = request->team->hierarchy;
    ucc_team_h         subteam   = request->team->subteams[which];
    tutti_request_t  **part      = &hierarchy->parts[which];
    tutti_tier_t      *tier      = &hierarchy->tier_of[which];
    ucc_status_t       status    = UCC_OK;
    const bool         deciding =
        which == TUTTI_SUBTEAM_LEADERS && hierarchy->tiers.call == &hierarchy->barrier;

    if (!*part) {
        tutti_call_t call;
        if (!subteam || !hierarchy_next_tier(hierarchy, which, tier))
            return UCC_INPROGRESS;
        status = tutti_tiers_part(&hierarchy->tiers, *tier, hierarchy->done[*tier], &call);
        if (status != UCC_OK)
            return status;
        if (deciding) {
            call.type = hierarchy->fanned_in ? UCC_COLL_TYPE_FANOUT : UCC_COLL_TYPE_FANIN;
            call.root = 0;
        }
        if (!call.type)
            tutti_part_omit(subteam, request->signature, UCC_OK);
        else if (!(*part = tutti_part_create(request, subteam, &call)))
            return UCC_ERR_NO_MEMORY;
    }
    if (*part) {
        if ((status = tutti_part_advance(*part, moved)) != UCC_OK)
            return status;
        tutti_request_release(*part);
        *part = NULL;
    }
    if (deciding && !hierarchy->fanned_in) {
        hierarchy->fanned_in = true;
        if (request->team->rank == 0)
            hierarchy_widen(request);
        return UCC_OK;
    }
    if (*tier == TUTTI_TIER_DOWN)
        status = tutti_tiers_deliver(&hierarchy->tiers, hierarchy->done[*tier]);
    hierarchy->done[*tier]++;
    return status;
}

static ucc_status_t hierarchy_begin(const tutti_request_t *request, const tutti_call_t *call)
{
    tutti_hierarchy_t *hierarchy = request->team->hierarchy;
    for (unsigned tier = 0; tier <= TUTTI_TIER_DOWN; tier++)
        hierarchy->done[tier] = 0;
    return tutti_tiers_begin(&hierarchy->tiers, call, hierarchy_slice(request));
}

static ucc_status_t hierarchy_open(const tutti_request_t *request)
{
    tutti_hierarchy_t *hierarchy = request->team->hierarchy;
    hierarchy->begun             = request->call.seq;
    if (hierarchy_fragments(request) <= 1)
        return hierarchy_begin(request, &request->call);
    hierarchy->agreeing  = request->call.seq;
    hierarchy->fanned_in = false;
    return hierarchy_begin(request, &hierarchy->barrier);
}

ucc_status_t tutti_hierarchy_post(tutti_request_t *request)
{
    bool moved;
    request->state = TUTTI_REQUEST_HIERARCHY;
    return tutti_hierarchy_test(request, &moved);
}

static ucc_status_t hierarchy_run(tutti_request_t *request, bool *moved)
{
    const tutti_hierarchy_t *hierarchy = request->team->hierarchy;
    while (hierarchy->done[TUTTI_TIER_DOWN] < hierarchy->tiers.fragments) {
        /* The leaders go first: the network is the slowest stage, and must not stand idle. */
        ucc_status_t status = hierarchy_step(request, TUTTI_SUBTEAM_LEADERS, moved);
        if (status == UCC_INPROGRESS)
            status = hierarchy_step(request, TUTTI_SUBTEAM_MACHINE, moved);
        if (status != UCC_OK)
            return status;
    }
    return UCC_OK;
}

ucc_status_t tutti_hierarchy_test(tutti_request_t *request, bool *moved)
{
    tutti_hierarchy_t *hierarchy = request->team->hierarchy;
    if (TUTTI_UNLIKELY(hierarchy->in_doubt))
        return UCC_INPROGRESS;
    ucc_status_t status = hierarchy->begun == request->call.seq ? UCC_OK : hierarchy_open(request);
    if (status == UCC_OK)
        status = hierarchy_run(request, moved);
    if (status == UCC_OK && hierarchy->tiers.call == &hierarchy->barrier) {
        hierarchy_widen(request);
        if ((status = hierarchy_begin(request, &request->call)) == UCC_OK)
            status = hierarchy_run(request, moved);
    }
    if (status != UCC_OK)
        return status;
    tutti_scratch_trim(&hierarchy->tiers.scratch);
    if (request->call.type != UCC_COLL_TYPE_ALLTOALLV)
        return UCC_OK;
    hierarchy->remnant = request->call.seq;
    request->state     = TUTTI_REQUEST_PLAN;
    return tutti_run_post(request, (tutti_choice_t){0});
}

ucc_status_t tutti_hierarchy_abort(tutti_request_t *request, bool force)
{
    tutti_hierarchy_t *hierarchy = request->team->hierarchy;
    ucc_status_t       status    = UCC_OK;
    for (unsigned i = 0; i < TUTTI_SUBTEAMS; i++) {
        if (hierarchy->parts[i] && tutti_part_abort(hierarchy->parts[i], force))
            hierarchy->parts[i] = NULL;
        else if (hierarchy->parts[i])
            status = UCC_INPROGRESS;
    }
    if (status == UCC_OK && !force)
        tutti_scratch_trim(&hierarchy->tiers.scratch);
    return status;
}
