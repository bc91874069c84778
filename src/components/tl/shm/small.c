/* Calls that take one shot. A sender writes its whole payload, into its slot or else into a window
 * of its arena, and then its flag. Receivers read it from there. So a call whose payload fits the
 * slot costs one cache-line transfer, and no call needs a second handshake. */
#include "components/tl/shm/roles.h"
#include "components/tl/shm/shm.h"

/* Where this rank's part lies in a sender's payload. */
static inline size_t small_offset(const tutti_call_t *call)
{
    if (!(call->type & SHM_PERSONAL))
        return 0;
    return call->src.spans ? (size_t)call->src.spans[call->rank].offset
                           : call->rank * call->dst.block_bytes;
}

/* Once `rank` has arrived, notes where our part of its payload is. */
static inline ucc_status_t small_find(shm_team_t *team, const tutti_call_t *call, uint32_t rank)
{
    const shm_slot_t  *slot   = shm_slot(team, rank, call);
    const ucc_status_t status = shm_arrived(slot, call);
    if (status != UCC_OK)
        return status;
    if (TUTTI_UNLIKELY(slot->place == SHM_NO_WINDOW))
        return TUTTI_PASS;
    team->inputs[rank] =
        small_offset(call) +
        (slot->place == SHM_IN_SLOT ? slot->payload : team->sources[rank].arena + slot->place);
    return UCC_OK;
}

static inline ucc_status_t small_take(const shm_team_t *team, const tutti_call_t *call,
                                      uint32_t rank)
{
    const uint32_t block = shm_block(&call->dst, rank);
    return shm_copy_out(team, tutti_block_at(&call->dst, block), call->dst.mem_type,
                        team->inputs[rank], tutti_block_bytes(&call->dst, block));
}

static ucc_status_t small_from_root(shm_team_t *team, const tutti_call_t *call, bool *moved)
{
    const ucc_status_t status = small_find(team, call, call->root);
    (void)moved;
    return status == UCC_OK && call->dst.blocks ? small_take(team, call, call->root) : status;
}

static ucc_status_t small_from_all(shm_team_t *team, const tutti_call_t *call, bool *moved)
{
    ucc_status_t status = UCC_OK;
    (void)moved; /* Ranks that share a core must yield until the last one has come. */
    for (; team->cursor < team->size; team->cursor++) {
        if (team->cursor != team->rank && (status = small_find(team, call, team->cursor)) != UCC_OK)
            return status;
    }
    shm_all_arrived(team, call);
    if (call->reduction.run) {
        team->inputs[team->rank] = call->src.base + small_offset(call);
        return shm_reduce(team, call, call->dst.base, call->dst.mem_type, call->dst.block_bytes, 0);
    }
    for (uint32_t rank = 0; rank < call->dst.blocks && status == UCC_OK; rank++) {
        if (rank != team->rank)
            status = small_take(team, call, rank);
    }
    return status;
}

/* Every rank reads the slot of one that finds no room, so all pass together. */
static ucc_status_t small_put_in_window(shm_team_t *team, const tutti_call_t *call, size_t bytes)
{
    shm_slot_t  *slot   = shm_slot(team, team->rank, call);
    size_t       got    = bytes;
    ucc_status_t status = UCC_OK;

    if (!shm_lease_take(team, call, &got, &slot->place))
        return UCC_INPROGRESS;
    if (TUTTI_UNLIKELY(got < bytes)) {
        slot->place = SHM_NO_WINDOW;
        shm_publish(team, call, SHM_EVERYONE);
        return TUTTI_PASS;
    }
    char        *window = team->context->arena + slot->place;
    const size_t before = call->type & SHM_PERSONAL ? small_offset(call) : 0;
    const size_t after =
        call->type & SHM_PERSONAL ? before + tutti_block_bytes(&call->src, team->rank) : 0;
    if (before)
        status = shm_put_input(team, call, window, call->src.base, before);
    return status != UCC_OK
               ? status
               : shm_put_input(team, call, window + after, call->src.base + after, bytes - after);
}

ucc_status_t shm_small_start(shm_team_t *team, const tutti_call_t *call, bool *moved)
{
    ucc_status_t status = UCC_OK;
    if (shm_sends(call)) {
        shm_slot_t  *slot  = shm_slot(team, team->rank, call);
        const size_t bytes = call->type & SHM_PERSONAL ? call->bytes : call->src.block_bytes;
        if (TUTTI_UNLIKELY(!shm_slot_free(team, call)))
            return UCC_INPROGRESS;
        if (bytes <= SHM_PAYLOAD_BYTES) {
            status      = shm_put_input(team, call, slot->payload, call->src.base, bytes);
            slot->place = SHM_IN_SLOT;
        } else {
            status = small_put_in_window(team, call, bytes);
        }
        if (TUTTI_UNLIKELY(status != UCC_OK))
            return status;
        shm_publish(team, call, call->type & SHM_TO_ROOT ? call->root : SHM_EVERYONE);
        if (bytes > SHM_PAYLOAD_BYTES)
            shm_prefetch_next(team, call, bytes);
    }
    const size_t own = shm_own_bytes(call);
    if (own)
        status = shm_copy(
            team, tutti_block_at(&call->dst, shm_block(&call->dst, team->rank)), call->dst.mem_type,
            tutti_block_at(&call->src, shm_block(&call->src, team->rank)), call->src.mem_type, own);
    if (status != UCC_OK || !shm_receives(call))
        return status;
    return shm_enter(team, call->type & SHM_FROM_ROOT ? small_from_root : small_from_all, call,
                     moved);
}
