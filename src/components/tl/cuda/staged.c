/* Runs a call whose buffers the peers cannot map, through the scratch memory of all ranks.
 *
 * Each rank must now use the GPU itself, and each change of process is dear. So the ranks take
 * turns, up the line and back down, and each does all that it can in its turn: it collects what
 * earlier ranks left for it, and leaves what later ones need. That is one round.
 *
 * What a flow leaves lies in a staging buffer. That has one or more chunks, each within one rank's
 * scratch memory. The fewer buffers a collective needs, the larger they are, and the fewer rounds
 * it takes. */
#include "components/tl/cuda/staged.h"

#include "components/tl/cuda/elect.h"
#include "components/tl/cuda/flow.h"
#include "components/tl/cuda/step.h"
#include "utils/reductions.h"

#define STAGED_CHUNK_ALIGNMENT 256

/* The part of a flow that goes through one chunk in this turn. */
typedef struct staged_part {
    cuda_team_t        *team;
    const tutti_call_t *call;
    bool                down;
    uint32_t            index, chunk;
    cuda_flow_t         flow;
    size_t              offset, bytes;
} staged_part_t;

/* A running total of small floats would be rounded at each rank, and a large team's grouping is no
 * running total. There, and in a premultiplied sum, each leaves its input and the last one reduces
 * them all. */
static bool staged_keeps_total(const tutti_call_t *call)
{
    return tutti_reduction_widening(&call->reduction) == 1 && !call->scale.run &&
           (call->size <= TUTTI_FOLD_RANKS || !tutti_reduction_is_grouped(&call->reduction));
}

static uint32_t staged_buffers(const cuda_team_t *team, const tutti_call_t *call)
{
    const uint32_t n = team->size, flows = cuda_flow_count(call);
    if (call->reduction.run)
        return staged_keeps_total(call) ? flows : flows * (n - 1);
    if (call->type & CUDA_ALLTOALLS)
        return team->swaps ? flows : (n + 1) / 2 * (n / 2);
    return flows == 1 ? 1 : n - 1;
}

/* When the rank's turn comes in this direction. */
static uint32_t staged_order(const cuda_team_t *team, uint32_t rank, bool down)
{
    const uint32_t place = (rank + team->size - team->staged.first) % team->size;
    return down ? team->size - 1 - place : place;
}

/* In an alltoall, a buffer serves one flow from the line's first half to its second. Before that it
 * serves one within the first half, and after it one within the second. */
static uint32_t staged_pair_buffer(uint32_t n, uint32_t from, uint32_t to)
{
    const uint32_t half = (n + 1) / 2, rest = n / 2;
    if (to < half)
        return to * rest + from;
    return (from < half ? from * rest + to : (to - half) * rest + from) - half;
}

static uint32_t staged_copy_buffer(const staged_part_t *part)
{
    const cuda_team_t *team = part->team;
    const uint32_t     from = staged_order(team, part->flow.from, part->down);
    if (team->swaps || part->call->type == UCC_COLL_TYPE_BCAST)
        return part->index;
    if (part->call->type & CUDA_ALLTOALLS)
        return staged_pair_buffer(team->size, from, staged_order(team, part->flow.to, part->down));
    return part->call->type & CUDA_SCATTERS ? staged_order(team, part->flow.to, part->down) - 1
                                            : from;
}

static uint64_t staged_chunk(const staged_part_t *part, uint32_t buffer)
{
    const cuda_team_t   *team   = part->team;
    const cuda_staged_t *staged = &team->staged;
    const uint32_t       chunk  = buffer * staged->chunks + part->chunk,
                   rank         = chunk / staged->per_scratch;
    const uint64_t scratch =
        rank == team->rank
            ? (uintptr_t)team->context->scratch_base
            : team->imports[rank].slots[cuda_rank_block(team, rank)->offer.scratch_slot].address +
                  cuda_rank_block(team, rank)->offer.scratch_offset;
    return scratch + chunk % staged->per_scratch * staged->chunk_bytes;
}

static uint64_t staged_own(const staged_part_t *part, cuda_role_t role)
{
    return cuda_flow_address(part->team, part->call, &part->flow, part->team->rank, role) +
           part->offset;
}

static void staged_add(const staged_part_t *part, const uint64_t *sources, unsigned n_sources,
                       const uint64_t *targets, unsigned n_targets, unsigned flags)
{
    uint64_t          factors[CUDA_MAX_RANKS];
    const tutti_job_t job = {
        .kind      = n_sources > 1 ? TUTTI_JOB_REDUCE : TUTTI_JOB_COPY,
        .reduction = &part->call->reduction,
        .flags     = flags,
        .n_sources = n_sources,
        .n_targets = n_targets,
        .sources   = sources,
        .targets   = targets,
        .bytes     = part->bytes,
        .factors   = n_sources > 1 ? cuda_flow_factors(part->team, part->call, factors) : NULL};
    if (n_targets)
        part->team->context->gpu->queue_add(part->team->context->queue, &job);
}

static void staged_copy(const staged_part_t *part, uint64_t source, uint64_t target)
{
    staged_add(part, &source, 1, &target, 1, 0);
}

static void staged_collect(const staged_part_t *part)
{
    const cuda_team_t *team = part->team;
    if (cuda_includes(part->flow.to, team->rank) &&
        staged_order(team, part->flow.from, part->down) <
            staged_order(team, team->rank, part->down))
        staged_copy(part, staged_chunk(part, staged_copy_buffer(part)), staged_own(part, CUDA_DST));
}

static bool staged_wanted_later(const staged_part_t *part)
{
    const cuda_team_t *team = part->team;
    if (team->swaps) /* All must be left on the way up, before it is overwritten. */
        return !part->down && part->flow.to != team->rank;
    return staged_order(team, team->rank, part->down) <
           (part->flow.to == CUDA_EVERYONE ? team->size - 1
                                           : staged_order(team, part->flow.to, part->down));
}

static void staged_leave(const staged_part_t *part)
{
    const uint32_t rank = part->team->rank;
    if (part->flow.from != rank)
        return;
    const uint64_t source = staged_own(part, CUDA_SRC);
    uint64_t       targets[2];
    unsigned       n = 0;
    if (staged_wanted_later(part))
        targets[n++] = staged_chunk(part, staged_copy_buffer(part));
    /* Our own copy goes with the first direction that has somebody after us. */
    const bool ends_line = staged_order(part->team, rank, false) == part->team->size - 1;
    if (part->down == ends_line && cuda_includes(part->flow.to, rank) &&
        staged_own(part, CUDA_DST) != source)
        targets[n++] = staged_own(part, CUDA_DST);
    staged_add(part, &source, 1, targets, n, 0);
}

/* The total goes up the line in rank order, and the result comes back down. */
static void staged_reduce(const staged_part_t *part)
{
    const uint32_t rank = part->team->rank, last = part->team->size - 1;
    const bool     keeps_total = staged_keeps_total(part->call);
    const uint32_t buffers = keeps_total ? 1 : last, buffer = part->index * buffers;
    const bool     for_us = cuda_includes(part->flow.to, rank);
    uint64_t       sources[CUDA_MAX_RANKS], targets[2];
    unsigned       n_sources = 0, n_targets = 0;

    if (part->down) {
        if (for_us && rank != last)
            staged_copy(part, staged_chunk(part, buffer), staged_own(part, CUDA_DST));
        return;
    }
    if (rank == last || (keeps_total && rank > 0))
        for (; n_sources < buffers; n_sources++)
            sources[n_sources] = staged_chunk(part, buffer + n_sources);
    sources[n_sources++] = staged_own(part, CUDA_SRC);
    if (rank != last || part->flow.to != rank)
        targets[n_targets++] =
            staged_chunk(part, keeps_total || rank == last ? buffer : buffer + rank);
    if (rank == last && for_us)
        targets[n_targets++] = staged_own(part, CUDA_DST);
    staged_add(part, sources, n_sources, targets, n_targets, rank == last ? TUTTI_REDUCE_FINAL : 0);
}

static void staged_each_part(cuda_team_t *team, const tutti_call_t *call,
                             void (*visit)(const staged_part_t *))
{
    const cuda_staged_t *staged = &team->staged;
    const size_t         round  = staged->step / (2 * team->size);
    staged_part_t        part = {.team = team, .call = call, .down = staged->step / team->size % 2};
    for (; part.index < cuda_flow_count(call); part.index++) {
        part.flow = cuda_flow(team, call, part.index);
        for (part.chunk = 0; part.chunk < staged->chunks; part.chunk++) {
            part.offset = (round * staged->chunks + part.chunk) * staged->chunk_bytes;
            if (part.offset >= part.flow.bytes)
                break;
            const size_t left = part.flow.bytes - part.offset;
            part.bytes        = left < staged->chunk_bytes ? left : staged->chunk_bytes;
            visit(&part);
        }
    }
    team->context->gpu->queue_fence(team->context->queue);
}

static void staged_take_turn(cuda_team_t *team, const tutti_call_t *call)
{
    if (call->reduction.run) {
        staged_each_part(team, call, staged_reduce);
    } else {
        staged_each_part(team, call, team->swaps ? staged_leave : staged_collect);
        staged_each_part(team, call, team->swaps ? staged_collect : staged_leave);
    }
}

bool cuda_staged_begin(cuda_team_t *team, const tutti_call_t *call)
{
    const uint32_t n = team->size, buffers = staged_buffers(team, call);
    size_t         scratch = SIZE_MAX, longest = 0;
    if (n == 0 || buffers == 0)
        __builtin_unreachable(); /* Our teams have two ranks or more. */
    for (uint32_t rank = 0; rank < n; rank++)
        if (cuda_rank_block(team, rank)->offer.scratch_bytes < scratch)
            scratch = cuda_rank_block(team, rank)->offer.scratch_bytes;
    for (uint32_t i = 0; i < cuda_flow_count(call); i++) {
        const size_t bytes = cuda_flow(team, call, i).bytes;
        longest            = bytes > longest ? bytes : longest;
    }

    team->phase = CUDA_STAGED;
    cuda_elect(team);
    cuda_staged_t *staged = &team->staged;
    *staged             = (cuda_staged_t){.first  = call->reduction.run ? 0 : team->election.worker,
                                          .chunks = buffers < n ? n / buffers : 1};
    staged->per_scratch = (buffers * staged->chunks - 1) / n + 1;
    staged->chunk_bytes =
        scratch / staged->per_scratch / STAGED_CHUNK_ALIGNMENT * STAGED_CHUNK_ALIGNMENT;
    if (staged->chunk_bytes == 0)
        return false;
    const size_t a_round = staged->chunks * staged->chunk_bytes;
    const size_t rounds  = longest ? (longest - 1) / a_round + 1 : 1;
    staged->steps        = (uint32_t)(rounds * 2 * n);
    return rounds * 2 * n < CUDA_MAX_STEPS;
}

static uint32_t staged_whose(const cuda_team_t *team, uint32_t step)
{
    const uint32_t n = team->size, turn = step % (2 * n);
    return (team->staged.first + (turn < n ? turn : 2 * n - 1 - turn)) % n;
}

ucc_status_t cuda_staged_test(cuda_team_t *team, const tutti_call_t *call, bool *moved)
{
    cuda_staged_t *staged = &team->staged;
    ucc_status_t   status = cuda_step_watch(team);
    if (status < 0)
        return status;
    for (; staged->step < staged->steps; staged->step++) {
        if (staged_whose(team, staged->step) != team->rank)
            continue;
        /* Two turns of ours in a row are kept in order by the queue. */
        const uint32_t before = staged->step ? staged_whose(team, staged->step - 1) : team->rank;
        if (before != team->rank && !cuda_step_ended(team, before, staged->step - 1))
            return UCC_INPROGRESS;
        staged_take_turn(team, call);
        *moved = true;
        if ((status = cuda_step_launch(team, staged->step)) != UCC_OK)
            return status;
    }
    if (!cuda_step_ended(team, staged->first, staged->steps - 1))
        return UCC_INPROGRESS;
    if (team->rank == staged->first)
        cuda_election_note_work(team, tutti_now());
    return UCC_OK;
}
