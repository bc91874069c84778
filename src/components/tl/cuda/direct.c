/* Runs a call straight on the callers' buffers, which all ranks have mapped.
 *
 * On one GPU, one rank does the work of all in one launch, so that the GPU need not switch between
 * processes. On several, the first rank of each does that GPU's share.
 *
 * Nobody touches a peer's buffer before the call is claimed, and a rank that gives up can instead
 * withdraw it. The control segment's `claim` holds the call's number, and below it who has it. */
#include "components/tl/cuda/direct.h"

#include "components/tl/cuda/elect.h"
#include "components/tl/cuda/flow.h"
#include "components/tl/cuda/step.h"

#define DIRECT_STEP 1

/* If the chosen rank does not poll for this long, any other may do the work. */
#define DIRECT_PATIENCE 100e-6

/* Work that moves up to this many bytes ends this soon, unless the GPU had to switch. */
#define DIRECT_TIMED_TRAFFIC ((size_t)128 << 20)
#define DIRECT_NO_SWITCH     110e-6

#define DIRECT_SLICE_ALIGNMENT 256

uint32_t cuda_claim(const cuda_team_t *team, uint32_t who)
{
    uint64_t claim = cuda_load(&team->control->claim);
    while (claim >> 8 < team->seq)
        if (__atomic_compare_exchange_n(&team->control->claim, &claim, team->seq << 8 | who, false,
                                        __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            return who;
    return (uint8_t)claim;
}

static bool direct_on_our_gpu(const cuda_team_t *team, uint32_t rank)
{
    return cuda_rank_block(team, rank)->record.device == team->record.device;
}

/* An allreduce is cut into one slice for each GPU. Returns where ours starts. */
static size_t direct_slice(const cuda_team_t *team, size_t *bytes)
{
    size_t gpus = 1, before = 0; /* Ours, and those of the others. */
    for (uint32_t rank = 0; rank < team->size && !team->one_gpu; rank++) {
        if (rank != team->rank && cuda_first_on_its_gpu(team, rank)) {
            gpus++;
            before += rank < team->rank;
        }
    }
    const size_t slice = (*bytes / gpus / DIRECT_SLICE_ALIGNMENT + 1) * DIRECT_SLICE_ALIGNMENT;
    const size_t start = before * slice < *bytes ? before * slice : *bytes;
    *bytes             = *bytes - start < slice ? *bytes - start : slice;
    return start;
}

/* Any other flow is pulled by the GPUs that it goes to. */
static size_t direct_add_flow(const cuda_team_t *team, const tutti_call_t *call,
                              const cuda_flow_t *flow, tutti_queue_t *queue)
{
    uint64_t     sources[CUDA_MAX_RANKS], targets[CUDA_MAX_RANKS], factors[CUDA_MAX_RANKS];
    const bool   reduces = flow->from == CUDA_EVERYONE;
    const bool   sliced  = reduces && flow->to == CUDA_EVERYONE;
    tutti_job_t  job     = {.kind      = reduces ? TUTTI_JOB_REDUCE : TUTTI_JOB_COPY,
                            .reduction = &call->reduction,
                            .flags     = TUTTI_REDUCE_FINAL,
                            .sources   = sources,
                            .targets   = targets,
                            .bytes     = flow->bytes,
                            .factors   = cuda_flow_factors(team, call, factors)};
    const size_t start   = sliced ? direct_slice(team, &job.bytes) : 0;

    for (uint32_t rank = 0; rank < team->size; rank++)
        if (cuda_includes(flow->from, rank))
            sources[job.n_sources++] = cuda_flow_address(team, call, flow, rank, CUDA_SRC) + start;
    for (uint32_t rank = 0; rank < team->size; rank++) {
        if (!cuda_includes(flow->to, rank) || !(sliced || direct_on_our_gpu(team, rank)))
            continue;
        targets[job.n_targets] = cuda_flow_address(team, call, flow, rank, CUDA_DST) + start;
        /* Two mappings of one range may differ, so only a rank's own block can be in place. */
        job.n_targets += rank != flow->from || targets[job.n_targets] != sources[0];
    }
    if (job.n_targets == 0 || (team->swaps && flow->from > flow->to))
        return 0;
    if (team->swaps) {
        sources[1] = targets[0];
        job = (tutti_job_t){TUTTI_JOB_SWAP, .n_sources = 2, .sources = sources, .bytes = job.bytes};
    }
    team->context->gpu->queue_add(queue, &job);
    return job.bytes * (team->swaps ? 4 : job.n_sources + job.n_targets);
}

size_t cuda_direct_add_share(const cuda_team_t *team, const tutti_call_t *call,
                             tutti_queue_t *queue)
{
    size_t traffic = 0;
    for (uint32_t i = 0, count = cuda_flow_count(call); i < count; i++) {
        const cuda_flow_t flow = cuda_flow(team, call, i);
        if (flow.bytes)
            traffic += direct_add_flow(team, call, &flow, queue);
    }
    return traffic;
}

static ucc_status_t direct_launch(cuda_team_t *team, const tutti_call_t *call)
{
    if (team->one_gpu || cuda_first_on_its_gpu(team, team->rank))
        team->direct.traffic = cuda_direct_add_share(team, call, team->context->queue);
    const ucc_status_t status = cuda_step_launch(team, DIRECT_STEP);
    team->direct.launched     = true;
    team->direct.since = team->direct.pending_at = tutti_now();
    return status;
}

void cuda_direct_begin(cuda_team_t *team)
{
    team->phase  = CUDA_DIRECT;
    team->direct = (cuda_direct_t){0};
    team->next   = 0;
    if (team->one_gpu)
        cuda_elect(team);
}

static bool direct_our_turn(cuda_team_t *team)
{
    if (!team->one_gpu || team->election.worker == team->rank)
        return true;
    const double now = tutti_now();
    if (team->direct.since == 0)
        team->direct.since = now;
    return now - team->direct.since > DIRECT_PATIENCE;
}

/* We only know that the work ended between our last two polls. */
static void direct_learn(cuda_team_t *team)
{
    const cuda_direct_t *direct = &team->direct;
    const double         now    = tutti_now();
    if (direct->traffic == 0)
        return;
    if (direct->traffic <= DIRECT_TIMED_TRAFFIC && now - direct->since < DIRECT_NO_SWITCH)
        cuda_election_learn(team, true);
    else if (direct->traffic <= DIRECT_TIMED_TRAFFIC &&
             direct->pending_at - direct->since > DIRECT_NO_SWITCH)
        cuda_election_learn(team, false);
    cuda_election_note_work(team, now);
}

ucc_status_t cuda_direct_test(cuda_team_t *team, const tutti_call_t *call, bool *moved)
{
    cuda_direct_t *direct = &team->direct;
    if (!direct->claimed) {
        if (direct_our_turn(team))
            cuda_claim(team, team->one_gpu ? team->rank : CUDA_EVERYONE);
        const uint64_t claim = cuda_load(&team->control->claim);
        /* After a withdrawal, the core fails the call with its cause. */
        if (claim >> 8 != team->seq || (uint8_t)claim == CUDA_CLAIM_WITHDRAWN)
            return UCC_INPROGRESS;
        direct->claimed = *moved = true;
        direct->worker           = (uint8_t)claim;
    }
    if (cuda_includes(direct->worker, team->rank)) {
        ucc_status_t status = direct->launched ? UCC_OK : direct_launch(team, call);
        if (status == UCC_OK && (status = cuda_step_watch(team)) == UCC_INPROGRESS)
            direct->pending_at = tutti_now();
        if (status != UCC_OK)
            return status;
    }
    for (; team->next < team->size; team->next++)
        if (cuda_includes(direct->worker, team->next) &&
            !cuda_step_ended(team, team->next, DIRECT_STEP))
            return UCC_INPROGRESS;
    if (direct->worker == team->rank)
        direct_learn(team);
    return UCC_OK;
}

bool cuda_direct_withdraw(cuda_team_t *team, uint32_t worker)
{
    cuda_store(&team->own->quit, team->seq);
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (cuda_includes(worker, rank) && !cuda_step_ended(team, rank, DIRECT_STEP) &&
            !cuda_has_quit(team, rank, team->seq))
            return false;
    return true;
}
