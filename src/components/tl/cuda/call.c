/* Takes a call from its post to its end: publishes its record, chooses a path, and runs that. */
#include "components/tl/cuda/call.h"

#include "components/tl/cuda/ahead.h"
#include "components/tl/cuda/device.h"
#include "components/tl/cuda/direct.h"
#include "components/tl/cuda/exchange.h"
#include "components/tl/cuda/flow.h"
#include "components/tl/cuda/ranges.h"
#include "components/tl/cuda/record.h"
#include "components/tl/cuda/staged.h"
#include "components/tl/cuda/step.h"

#include <string.h>

static void call_begin(cuda_team_t *team, const tutti_call_t *call)
{
    team->recorded = call->seq;
    team->phase    = CUDA_PUBLISHING;
    team->ticket   = 0;
}

static ucc_status_t call_publish(cuda_team_t *team, const tutti_call_t *call)
{
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (rank != team->rank && cuda_load(&team->params->pulses[rank].ended) < team->seq &&
            cuda_load(&cuda_rank_block(team, rank)->enqueued) < team->seq)
            return UCC_INPROGRESS;
    team->own->record = team->record;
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
        team->record.traits & CUDA_EARLY ? cuda_ahead_follow(team, call->after) : UCC_OK;
    if (status == UCC_OK)
        cuda_store(&team->own->seq, call->seq);
    return status;
}

/* Reads `seq` again after `passed`: the peer may have joined this call and declined a later one.
 * It cannot overwrite `seq` until we finish. */
static ucc_status_t call_gather(cuda_team_t *team)
{
    for (; team->next < team->size; team->next++) {
        const cuda_rank_block_t *block = cuda_rank_block(team, team->next);
        if (cuda_load(&block->seq) == team->seq)
            continue;
        if (cuda_load(&block->passed) < team->seq)
            return UCC_INPROGRESS;
        if (cuda_load(&block->seq) != team->seq)
            return cuda_pass(team, CUDA_WHY_PEER_PASSED);
    }
    return UCC_OK;
}

static void call_offer_scratch(cuda_team_t *team)
{
    const cuda_context_t *context = team->context;
    cuda_offer_t         *offer   = &team->own->offer;
    uint16_t              slots[] = {CUDA_NO_SLOT, CUDA_NO_SLOT};
    if (cuda_scratch_take(team)) {
        slots[0] = offer->scratch_slot = cuda_export_find(team, &context->scratch, team->seq);
        offer->scratch_offset = (uintptr_t)context->scratch_base - (uintptr_t)context->scratch.base;
        offer->scratch_bytes  = context->settings->scratch;
    }
    cuda_exchange_begin(team, slots, slots[0] == CUDA_NO_SLOT);
}

/* It depends on the records alone. A call whose ranks disagree is passed on, to be reported. */
static ucc_status_t call_compare(cuda_team_t *team, const tutti_call_t *call)
{
    uint32_t epochs  = 0;
    team->traits     = 0;
    team->common     = UINT32_MAX;
    team->one_gpu    = true;
    team->shares_gpu = false;
    for (uint32_t rank = 0; rank < team->size; rank++) {
        const cuda_record_t *record = &cuda_rank_block(team, rank)->record;
        if (record->check != call->check)
            return TUTTI_PASS;
        team->traits |= record->traits;
        team->common &= record->traits;
        team->one_gpu &= record->device == team->record.device;
        team->shares_gpu = team->shares_gpu || !cuda_first_on_its_gpu(team, rank);
        epochs += record->epoch;
    }
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (cuda_rank_block(team, rank)->record.epochs != epochs)
            team->traits |= CUDA_UNMAPPED;
    if ((call->type & CUDA_V_TYPES) && !cuda_flows_agree(team, call))
        return TUTTI_PASS;
    team->swaps = (call->type & CUDA_ALLTOALLS) && (team->traits & CUDA_IN_PLACE);
    if (team->swaps && !(team->common & CUDA_IN_PLACE))
        return cuda_pass(team, CUDA_WHY_SOME_IN_PLACE);
    return UCC_OK;
}

/* Goes as far as comparing the records, and may be called again. It touches no buffer. */
static ucc_status_t call_agree(cuda_team_t *team, const tutti_call_t *call)
{
    ucc_status_t status = team->phase == CUDA_PUBLISHING ? call_publish(team, call) : UCC_OK;
    if (status == UCC_OK && (status = call_gather(team)) == UCC_OK)
        status = call_compare(team, call);
    return status;
}

/* Where ranks share a GPU and all buffers are ready, the direct path is faster: it picks the rank
 * whose process has the GPU. */
static bool call_goes_ahead(const cuda_team_t *team)
{
    return (team->common & CUDA_CAN_GO_AHEAD) &&
           !(team->traits & (CUDA_UNSHAREABLE | CUDA_UNMAPPED)) &&
           ((team->traits & CUDA_EARLY) || (!team->shares_gpu && (team->traits & CUDA_LARGE)));
}

/* An early rank joins a handle exchange only in its turn, so that also waits for its buffers. */
static ucc_status_t call_choose(cuda_team_t *team)
{
    if (call_goes_ahead(team)) {
        cuda_ahead_begin(team);
        return UCC_OK;
    }
    team->phase = CUDA_EXCHANGING;
    if (team->traits & CUDA_UNSHAREABLE) {
        if (!(team->traits & CUDA_LARGE))
            return cuda_pass(team, CUDA_WHY_SMALL_UNSHAREABLE);
        cuda_explain(team, CUDA_WHY_UNSHAREABLE);
        call_offer_scratch(team);
    } else if (team->traits & (CUDA_UNMAPPED | CUDA_EARLY)) {
        const uint16_t slots[] = {team->record.sides[CUDA_SRC].slot,
                                  team->record.sides[CUDA_DST].slot};
        cuda_exchange_begin(team, slots, false);
    } else if ((team->traits & CUDA_DOUBTS) && (team->common & CUDA_SMALL)) {
        cuda_explain(team, CUDA_WHY_IN_DOUBT);
        return TUTTI_PASS;
    } else {
        cuda_direct_begin(team);
    }
    return UCC_OK;
}

static ucc_status_t call_exchange(cuda_team_t *team, const tutti_call_t *call, bool *moved)
{
    const ucc_status_t status = cuda_exchange_test(team, moved);
    if (status == TUTTI_PASS) {
        cuda_explain(team, CUDA_WHY_NOT_MAPPED);
        return TUTTI_PASS;
    }
    if (status != UCC_OK)
        return status;
    if (!(team->traits & CUDA_UNSHAREABLE))
        cuda_direct_begin(team);
    else if (!cuda_staged_begin(team, call))
        return cuda_pass(team, CUDA_WHY_SCRATCH_SHORT);
    return UCC_OK;
}

static ucc_status_t call_advance(cuda_team_t *team, const tutti_call_t *call, bool *moved)
{
    ucc_status_t status;
    if (team->record.epoch != team->context->epoch)
        return tutti_fail(UCC_ERR_NO_RESOURCE, "the CUDA context ended during a collective");
    if (team->phase <= CUDA_GATHERING &&
        ((status = call_agree(team, call)) != UCC_OK || (status = call_choose(team)) != UCC_OK))
        return status;
    if (team->phase == CUDA_EXCHANGING && (status = call_exchange(team, call, moved)) != UCC_OK)
        return status;
    if (team->phase == CUDA_AHEAD)
        return (status = cuda_ahead_enqueue(team, call)) == UCC_OK ? UCC_INPROGRESS : status;
    return team->phase == CUDA_DIRECT ? cuda_direct_test(team, call, moved)
                                      : cuda_staged_test(team, call, moved);
}

ucc_status_t cuda_coll_test(void *state, const tutti_call_t *call, bool *moved)
{
    cuda_team_t *team = state;
    if (call->seq <= team->ahead.seq) {
        cuda_ranges_sweep_if_due(team->context, team->record.arrived);
        return cuda_ahead_test(team, call);
    }
    const ucc_status_t status = call_advance(team, call, moved);
    if (status == UCC_OK || status == TUTTI_PASS) {
        team->phase = CUDA_IDLE;
        cuda_scratch_return(team);
        cuda_ranges_sweep_if_due(team->context, team->record.arrived);
    }
    return status;
}

ucc_status_t cuda_coll_post(void *state, const tutti_call_t *call)
{
    cuda_team_t *team = state;
    bool         moved;
    if (call->seq > team->recorded) {
        if (!cuda_record_call(team, call)) {
            cuda_store(&team->own->passed, call->seq);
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
        if (!cuda_ahead_is_due(team, call))
            return UCC_INPROGRESS;
        if (!cuda_record_call(team, call) ||
            (team->record.traits & (CUDA_CAN_GO_AHEAD | CUDA_UNSHAREABLE | CUDA_UNMAPPED)) !=
                CUDA_CAN_GO_AHEAD)
            return TUTTI_PASS;
        team->record.traits |= CUDA_EARLY;
        call_begin(team, call);
    }
    if (team->record.epoch != team->context->epoch)
        return TUTTI_PASS;
    if (team->phase <= CUDA_GATHERING) {
        const ucc_status_t status = call_agree(team, call);
        if (status != UCC_OK || !call_goes_ahead(team))
            return status == UCC_OK ? TUTTI_PASS : status;
        cuda_ahead_begin(team);
    }
    const ucc_status_t status = cuda_ahead_enqueue(team, call);
    return status == UCC_ERR_IO_ERROR ? TUTTI_PASS : status; /* In its turn, the core says why. */
}

ucc_status_t cuda_coll_ahead(void *state, const tutti_call_t *call, tutti_mark_t *end)
{
    cuda_team_t       *team   = state;
    const ucc_status_t status = call->seq == team->ahead.seq ? UCC_OK
                                : call->seq == team->posted  ? UCC_INPROGRESS
                                                             : call_advance_early(team, call);
    if (status == UCC_OK)
        *end = team->ahead.end;
    return status;
}

/* The scratch memory stays taken, as peers may still be using it. */
ucc_status_t cuda_coll_abort(void *state, const tutti_call_t *call)
{
    cuda_team_t *team = state;
    if (call->seq <= team->ahead.seq)
        return cuda_ahead_abandon(team, call->seq) ? UCC_OK : UCC_INPROGRESS;
    if (team->phase != CUDA_IDLE && team->seq == call->seq) {
        if (team->record.epoch == team->context->epoch && cuda_step_watch(team) == UCC_INPROGRESS)
            return UCC_INPROGRESS;
        const uint32_t worker = cuda_claim(team, CUDA_CLAIM_WITHDRAWN);
        if (!(worker == CUDA_CLAIM_AHEAD ? cuda_ahead_abandon(team, team->seq)
                                         : cuda_direct_withdraw(team, worker)))
            return UCC_INPROGRESS;
        if (team->phase == CUDA_EXCHANGING)
            cuda_exchange_cancel(team);
    }
    team->phase = CUDA_IDLE;
    return UCC_OK;
}
