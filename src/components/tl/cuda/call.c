/* Takes a call from its post to its end: the record, the verdict, and the way that was chosen. */
#include "components/tl/cuda/flow.h"

#include <string.h>

/* Calls on the lanes at once. Theirs are then never the ranges that have gone unused longest. */
#define CALL_MOST_AHEAD (CUDA_SLOTS / CUDA_SIDES / 2)

typedef enum {
    CALL_HOST_BUFFER,
    CALL_NO_KERNEL,
    CALL_OTHER_CONTEXT,
    CALL_PEER_PASSED,
    CALL_SOME_IN_PLACE,
    CALL_SMALL_PRIVATE,
    CALL_NOT_MAPPED,
    CALL_SCRATCH_SHORT,
    CALL_IN_DOUBT,
    CALL_PRIVATE
} call_reason_t;

static const char *const call_reasons[] = {
    [CALL_HOST_BUFFER]   = "a buffer, or a gap between its blocks, is not GPU memory",
    [CALL_NO_KERNEL]     = "the GPU has no kernel for this datatype",
    [CALL_OTHER_CONTEXT] = "a buffer is not of the CUDA context that this context works in",
    [CALL_PEER_PASSED]   = "another rank cannot use the GPU for it",
    [CALL_SOME_IN_PLACE] = "only some ranks are in place",
    [CALL_SMALL_PRIVATE] = "a small buffer cannot be shared between processes",
    [CALL_NOT_MAPPED]    = "some rank has no scratch memory free, or cannot map a peer's memory",
    [CALL_SCRATCH_SHORT] = "UCC_TL_CUDA_SCRATCH is too small",
    [CALL_IN_DOUBT]      = "it is small, and the ranks cannot tell which of them has the GPU",
    [CALL_PRIVATE]       = "a buffer is managed, from a pool, or VMM that cannot be exported",
};

static void call_explain(cuda_team_t *team, call_reason_t reason)
{
    if (!(team->explained & 1U << reason))
        tutti_log(TUTTI_LOG_INFO, "a GPU collective is staged through %s memory: %s",
                  reason == CALL_PRIVATE ? "scratch" : "host", call_reasons[reason]);
    team->explained |= 1U << reason;
}

static ucc_status_t call_pass(cuda_team_t *team, call_reason_t reason)
{
    call_explain(team, reason);
    return TUTTI_PASS;
}

/* From the first byte that the call uses to the last. */
static tutti_span_t call_extent(const tutti_buffer_t *buffer)
{
    if (!buffer->spans)
        return (tutti_span_t){0, buffer->blocks * buffer->block_bytes};
    ptrdiff_t start = PTRDIFF_MAX, end = PTRDIFF_MIN;
    for (uint32_t block = 0; block < buffer->blocks; block++) {
        const tutti_span_t span = buffer->spans[block];
        if (span.bytes && span.offset < start)
            start = span.offset;
        if (span.bytes && span.offset + (ptrdiff_t)span.bytes > end)
            end = span.offset + (ptrdiff_t)span.bytes;
    }
    return start < end ? (tutti_span_t){start, (size_t)(end - start)} : (tutti_span_t){0, 0};
}

static ucc_status_t call_record_side(cuda_team_t *team, const tutti_call_t *call, cuda_role_t role)
{
    const tutti_buffer_t *buffer = role == CUDA_SRC ? &call->src : &call->dst;
    const tutti_span_t    extent = call_extent(buffer);
    cuda_record_t        *record = &team->record;
    cuda_side_t          *side   = &record->sides[role];
    tutti_mem_attr_t      range;

    *side = (cuda_side_t){.block_bytes = buffer->blocks ? buffer->block_bytes : 0,
                          .slot        = CUDA_NO_SLOT,
                          .has_spans   = buffer->blocks && buffer->spans};
    if (extent.bytes == 0)
        return UCC_OK;
    if (buffer->mem_type == UCC_MEMORY_TYPE_HOST ||
        team->context->mc->query(buffer->base + extent.offset, extent.bytes, &range) != UCC_OK)
        return call_pass(team, CALL_HOST_BUFFER);
    if (!cuda_team_bind(team, &range))
        return call_pass(team, CALL_OTHER_CONTEXT);

    /* Managed memory makes the GPU switch process even for a copy to the host. */
    if (extent.bytes >= team->context->settings->stage_from ||
        range.type == UCC_MEMORY_TYPE_CUDA_MANAGED)
        record->traits |= CUDA_BULKY;
    if (extent.bytes > team->context->settings->host_up_to)
        record->traits &= ~CUDA_LIGHT;
    if (range.sharing & (TUTTI_SHARE_HANDLE | TUTTI_SHARE_FD))
        side->slot = cuda_export_find(team, &range, call->seq);
    side->offset = (uintptr_t)buffer->base - (uintptr_t)range.base;
    if (side->slot == CUDA_NO_SLOT || call->seq < team->exports[side->slot].retry_at)
        record->traits |= CUDA_PRIVATE;
    else if (!team->exports[side->slot].mapped)
        record->traits |= CUDA_FRESH;
    return UCC_OK;
}

static ucc_status_t call_record(cuda_team_t *team, const tutti_call_t *call)
{
    cuda_record_t *record = &team->record;
    record->arrived       = tutti_now();
    record->entered       = call->entered > 0 ? call->entered : record->arrived;
    record->check         = call->check;
    record->traits = (call->in_place ? CUDA_IN_PLACE : 0) | (call->can_pass ? CUDA_LIGHT : 0);
    if (call->reduction.run && !team->context->gpu->reduces(&call->reduction))
        return call_pass(team, CALL_NO_KERNEL);
    cuda_context_check(team->context);
    if (call_record_side(team, call, CUDA_SRC) != UCC_OK ||
        call_record_side(team, call, CUDA_DST) != UCC_OK || !cuda_team_bind(team, NULL))
        return TUTTI_PASS;
    if (call->after && cuda_lane_open(team))
        record->traits |= CUDA_HAS_LANE;
    if (cuda_election_in_doubt(team, call->seq, record->arrived))
        record->traits |= CUDA_DOUBTS;
    record->device = team->context->device;
    record->epoch  = team->context->epoch;
    record->epochs = team->epochs;
    return UCC_OK;
}

static void call_begin(cuda_team_t *team, const tutti_call_t *call)
{
    team->recorded = call->seq;
    team->phase    = CUDA_SEATING;
    team->ticket   = 0;
}

static ucc_status_t call_take_seat(cuda_team_t *team, const tutti_call_t *call)
{
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (rank != team->rank && cuda_load(&team->params->pulses[rank].ended) < team->seq &&
            cuda_load(&cuda_seat(team, rank)->enqueued) < team->seq)
            return UCC_INPROGRESS;
    team->seat->record = team->record;
    for (cuda_role_t role = 0; role < CUDA_SIDES; role++) {
        const tutti_buffer_t *buffer = role == CUDA_SRC ? &call->src : &call->dst;
        if (team->record.sides[role].has_spans)
            memcpy(cuda_spans(team, team->rank, role), buffer->spans,
                   buffer->blocks * sizeof(*buffer->spans));
    }
    team->seq   = call->seq;
    team->next  = 0;
    team->phase = CUDA_GATHERING;
    const ucc_status_t status =
        team->record.traits & CUDA_EARLY ? cuda_lane_follow(team, call->after) : UCC_OK;
    if (status == UCC_OK)
        cuda_store(&team->seat->seq, call->seq);
    return status;
}

/* A rank that took its seat keeps it until we have ended the call, so the second look is final. */
static ucc_status_t call_gather(cuda_team_t *team)
{
    for (; team->next < team->size; team->next++) {
        const cuda_seat_t *seat = cuda_seat(team, team->next);
        if (cuda_load(&seat->seq) == team->seq)
            continue;
        if (cuda_load(&seat->passed) < team->seq)
            return UCC_INPROGRESS;
        if (cuda_load(&seat->seq) != team->seq)
            return call_pass(team, CALL_PEER_PASSED);
    }
    return UCC_OK;
}

static void call_offer_scratch(cuda_team_t *team)
{
    const cuda_context_t *context = team->context;
    cuda_offer_t         *offer   = &team->seat->offer;
    uint16_t              slots[] = {CUDA_NO_SLOT, CUDA_NO_SLOT};
    if (cuda_scratch_take(team)) {
        slots[0] = offer->scratch_slot = cuda_export_find(team, &context->scratch, team->seq);
        offer->scratch_offset = (uintptr_t)context->scratch_base - (uintptr_t)context->scratch.base;
        offer->scratch_bytes  = context->settings->scratch;
    }
    cuda_handover_begin(team, slots, slots[0] == CUDA_NO_SLOT);
}

/* It depends on the records alone. A call whose ranks disagree is passed on, to be reported. */
static ucc_status_t call_judge(cuda_team_t *team, const tutti_call_t *call)
{
    uint32_t epochs = 0;
    team->traits    = 0;
    team->common    = UINT32_MAX;
    team->one_gpu   = true;
    for (uint32_t rank = 0; rank < team->size; rank++) {
        const cuda_record_t *record = &cuda_seat(team, rank)->record;
        if (record->check != call->check)
            return TUTTI_PASS;
        team->traits |= record->traits;
        team->common &= record->traits;
        team->one_gpu &= record->device == team->record.device;
        epochs += record->epoch;
    }
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (cuda_seat(team, rank)->record.epochs != epochs)
            team->traits |= CUDA_FRESH;
    if ((call->type & CUDA_V_TYPES) && !cuda_flows_agree(team, call))
        return TUTTI_PASS;
    team->swaps = (call->type & CUDA_ALLTOALLS) && (team->traits & CUDA_IN_PLACE);
    if (team->swaps && !(team->common & CUDA_IN_PLACE))
        return call_pass(team, CALL_SOME_IN_PLACE);
    return UCC_OK;
}

/* Goes as far as the verdict, which it may be asked for again. It touches no buffer. */
static ucc_status_t call_meet(cuda_team_t *team, const tutti_call_t *call)
{
    ucc_status_t status = team->phase == CUDA_SEATING ? call_take_seat(team, call) : UCC_OK;
    if (status == UCC_OK && (status = call_gather(team)) == UCC_OK)
        status = call_judge(team, call);
    return status;
}

/* Where all are ready on one GPU, it is faster to pick the rank that has it, and wait. */
static bool call_suits_lanes(const cuda_team_t *team)
{
    return (team->common & CUDA_HAS_LANE) && !(team->traits & (CUDA_PRIVATE | CUDA_FRESH)) &&
           ((team->traits & CUDA_EARLY) || (!team->one_gpu && (team->traits & CUDA_BULKY)));
}

/* An early rank joins a handover only when its turn has come, so that also waits for its buffers.
 */
static ucc_status_t call_choose(cuda_team_t *team)
{
    if (call_suits_lanes(team)) {
        cuda_lane_begin(team);
        return UCC_OK;
    }
    team->phase = CUDA_HANDING_OVER;
    if (team->traits & CUDA_PRIVATE) {
        if (!(team->traits & CUDA_BULKY))
            return call_pass(team, CALL_SMALL_PRIVATE);
        call_explain(team, CALL_PRIVATE);
        call_offer_scratch(team);
    } else if (team->traits & (CUDA_FRESH | CUDA_EARLY)) {
        const uint16_t slots[] = {team->record.sides[CUDA_SRC].slot,
                                  team->record.sides[CUDA_DST].slot};
        cuda_handover_begin(team, slots, false);
    } else if ((team->traits & CUDA_DOUBTS) && (team->common & CUDA_LIGHT)) {
        call_explain(team, CALL_IN_DOUBT);
        return TUTTI_PASS_IN_ORDER;
    } else {
        cuda_direct_begin(team);
    }
    return UCC_OK;
}

static ucc_status_t call_hand_over(cuda_team_t *team, const tutti_call_t *call, bool *moved)
{
    const ucc_status_t status = cuda_handover_test(team, moved);
    if (status == TUTTI_PASS) { /* Another run may fare better, and must give the same bits. */
        call_explain(team, CALL_NOT_MAPPED);
        return TUTTI_PASS_IN_ORDER;
    }
    if (status != UCC_OK)
        return status;
    team->phase = CUDA_STAGED;
    if (!(team->traits & CUDA_PRIVATE))
        cuda_direct_begin(team);
    else if (!cuda_staged_begin(team, call))
        return call_pass(team, CALL_SCRATCH_SHORT);
    return UCC_OK;
}

static ucc_status_t call_advance(cuda_team_t *team, const tutti_call_t *call, bool *moved)
{
    ucc_status_t status;
    if (team->record.epoch != team->context->epoch)
        return tutti_fail(UCC_ERR_NO_RESOURCE, "the CUDA context ended during a collective");
    if (team->phase <= CUDA_GATHERING &&
        ((status = call_meet(team, call)) != UCC_OK || (status = call_choose(team)) != UCC_OK))
        return status;
    if (team->phase == CUDA_HANDING_OVER && (status = call_hand_over(team, call, moved)) != UCC_OK)
        return status;
    if (team->phase == CUDA_ON_LANES)
        return (status = cuda_lane_enqueue(team, call)) == UCC_OK ? UCC_INPROGRESS : status;
    return team->phase == CUDA_DIRECT ? cuda_direct_test(team, call, moved)
                                      : cuda_staged_test(team, call, moved);
}

ucc_status_t cuda_coll_test(void *state, const tutti_call_t *call, bool *moved)
{
    cuda_team_t *team = state;
    if (call->seq <= team->lane.seq) {
        cuda_ranges_sweep_if_due(team->context, team->record.arrived);
        return cuda_lane_test(team, call);
    }
    const ucc_status_t status = call_advance(team, call, moved);
    if (status == UCC_OK || status == TUTTI_PASS || status == TUTTI_PASS_IN_ORDER) {
        team->phase = CUDA_IDLE;
        cuda_scratch_return(team);
        cuda_ranges_sweep_if_due(team->context, team->record.arrived);
    }
    return status;
}

/* A rank with nothing to send or receive has no memory type, and should not slow the others. */
static bool call_is_bystander(const cuda_team_t *team, const tutti_call_t *call)
{
    return team->seq && (call->type & CUDA_V_TYPES) && !call_extent(&call->src).bytes &&
           !call_extent(&call->dst).bytes;
}

static bool call_is_for_us(cuda_team_t *team, const tutti_call_t *call)
{
    const bool on_host =
        call->src.mem_type == UCC_MEMORY_TYPE_HOST && call->dst.mem_type == UCC_MEMORY_TYPE_HOST;
    return (!on_host || call_is_bystander(team, call)) && call_record(team, call) == UCC_OK;
}

ucc_status_t cuda_coll_post(void *state, const tutti_call_t *call)
{
    cuda_team_t *team = state;
    bool         moved;
    if (call->seq > team->recorded) {
        if (!call_is_for_us(team, call)) {
            cuda_store(&team->seat->passed, call->seq);
            return TUTTI_PASS;
        }
        call_begin(team, call);
    }
    team->posted = call->seq;
    return cuda_coll_test(team, call, &moved);
}

static ucc_status_t call_advance_early(cuda_team_t *team, const tutti_call_t *call)
{
    if (call->seq > team->recorded) {
        if (call->seq > cuda_load(&team->params->pulses[team->rank].ended) + CALL_MOST_AHEAD)
            return UCC_INPROGRESS;
        if (!call_is_for_us(team, call) ||
            (team->record.traits & (CUDA_HAS_LANE | CUDA_PRIVATE | CUDA_FRESH)) != CUDA_HAS_LANE)
            return TUTTI_PASS;
        team->record.traits |= CUDA_EARLY;
        call_begin(team, call);
    }
    if (team->record.epoch != team->context->epoch)
        return TUTTI_PASS;
    if (team->phase <= CUDA_GATHERING) {
        const ucc_status_t status = call_meet(team, call);
        if (status != UCC_OK || !call_suits_lanes(team))
            return status == UCC_OK ? TUTTI_PASS : status;
        cuda_lane_begin(team);
    }
    const ucc_status_t status = cuda_lane_enqueue(team, call);
    return status == UCC_ERR_IO_ERROR ? TUTTI_PASS : status; /* In its turn, the core says why. */
}

ucc_status_t cuda_coll_ahead(void *state, const tutti_call_t *call, tutti_mark_t *end)
{
    cuda_team_t       *team   = state;
    const ucc_status_t status = call->seq == team->lane.seq ? UCC_OK
                                : call->seq == team->posted ? UCC_INPROGRESS
                                                            : call_advance_early(team, call);
    if (status == UCC_OK)
        *end = team->lane.end;
    return status;
}

/* The scratch memory stays taken, as peers may still be using it. */
ucc_status_t cuda_coll_abort(void *state, const tutti_call_t *call)
{
    cuda_team_t *team = state;
    if (call->seq <= team->lane.seq)
        return cuda_lane_abandon(team, call->seq) ? UCC_OK : UCC_INPROGRESS;
    if (team->phase != CUDA_IDLE && team->seq == call->seq) {
        if (team->record.epoch == team->context->epoch && cuda_step_watch(team) == UCC_INPROGRESS)
            return UCC_INPROGRESS;
        if (!cuda_direct_withdraw(team))
            return UCC_INPROGRESS;
        if (team->phase == CUDA_HANDING_OVER)
            cuda_handover_cancel(team);
    }
    team->phase = CUDA_IDLE;
    return UCC_OK;
}
