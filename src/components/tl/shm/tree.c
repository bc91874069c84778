/* Small barriers and reductions on large teams. Values go up a tree to rank 0 and the result comes
 * down again, so each slot has a few readers and a call's work grows only with the team's size. */
#include "components/tl/shm/roles.h"
#include "components/tl/shm/shm.h"
#include "utils/reductions.h"

enum { TREE_UP, TREE_DOWN };

/* Where ranks are bound may change from run to run, and a sum's bits must not. */
static const shm_tree_t *tree_of(const shm_team_t *team, const tutti_call_t *call)
{
    const bool grouped = call->reduction.run && tutti_reduction_is_grouped(&call->reduction);
    return grouped ? &team->by_rank : &team->by_topology;
}

static bool tree_rooted(const tutti_call_t *call)
{
    return call->type & SHM_TO_ROOT;
}

/* Waits for the result in the parent's slot, or for a root that is not the top, in the top's. */
static ucc_status_t tree_down(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    shm_team_t        *team  = state->team;
    const shm_slot_t  *above = shm_slot(state, tree_rooted(call) ? 0 : tree_of(team, call)->parent);
    shm_slot_t        *slot  = shm_slot(state, team->rank);
    const ucc_status_t status = shm_arrived(above, call);
    (void)moved;
    if (status != UCC_OK)
        return status;
    if (TUTTI_ACQUIRE(above->place) != TREE_DOWN)
        return UCC_INPROGRESS;
    if (tree_of(team, call)->n_children &&
        !tree_rooted(call)) { /* Our parent has read what went up. */
        memcpy(slot->payload, above->payload, call->bytes);
        TUTTI_RELEASE(slot->place, TREE_DOWN);
    }
    shm_all_arrived(team, call);
    return shm_copy_out(team, call->dst.base, call->dst.mem_type, above->payload, call->bytes);
}

/* Reduces our input and our children's into our slot: first the inputs, and then the partial
 * results of each level of the tree. */
static ucc_status_t tree_reduce(shm_team_t *team, const tutti_call_t *call, shm_slot_t *slot)
{
    const shm_tree_t *tree   = tree_of(team, call);
    const bool        widens = tutti_reduction_widening(&call->reduction) > 1;
    const unsigned    onward = widens ? TUTTI_REDUCE_TO_WIDE : 0;
    const unsigned    ending = tree->parent == SHM_NOBODY ? TUTTI_REDUCE_FINAL : onward;
    char              own[SHM_PAYLOAD_BYTES], sum[SHM_PAYLOAD_BYTES];
    ucc_status_t      status = shm_put_input(team, call, own, call->src.base, call->bytes, false);

    uint32_t children = tree->n_inputs;
    for (uint32_t done = 0; done < tree->n_children && status == UCC_OK;) {
        const bool     last = done + children == tree->n_children;
        const unsigned from =
            !done ? 0 : TUTTI_REDUCE_IN_PAIRS | (widens ? TUTTI_REDUCE_FROM_WIDE : 0);
        team->inputs[done] = done ? sum : own;
        status             = call->reduction.run(
                        &call->reduction, last ? slot->payload : sum, team->inputs + done, 1 + children,
                        call->bytes / call->reduction.element_bytes, from | (last ? ending : onward));
        done += children;
        children = MIN(tree->n_children - done, SHM_FLAT_RANKS - 1);
    }
    return status;
}

ucc_status_t shm_tree_start(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    shm_team_t       *team = state->team;
    const shm_tree_t *tree = tree_of(team, call);
    shm_slot_t       *slot = shm_slot(state, team->rank);
    const bool        top  = tree->parent == SHM_NOBODY;
    ucc_status_t      status;

    for (; state->cursor < tree->n_children; state->cursor++) {
        const shm_slot_t *child = shm_slot(state, tree->children[state->cursor]);
        if ((status = shm_arrived(child, call)) != UCC_OK)
            return status;
    }
    if (!shm_slot_free(state))
        return UCC_INPROGRESS;
    for (uint32_t i = 0; i < tree->n_children; i++)
        team->inputs[1 + i] = shm_slot(state, tree->children[i])->payload;
    status = call->reduction.run && call->bytes && tree->n_children
                 ? tree_reduce(team, call, slot)
                 : shm_put_input(team, call, slot->payload, call->src.base, call->bytes, false);
    if (status != UCC_OK)
        return status;
    *moved      = true;
    slot->place = top ? TREE_DOWN : TREE_UP;
    if (tree_rooted(call))
        shm_publish(state, call, top ? call->root : tree->parent);
    else
        shm_publish(state, call, SHM_EVERYONE);
    if (tree_rooted(call) && team->rank != call->root)
        return UCC_OK;
    if (!top)
        return shm_enter(state, tree_down, call, moved);
    shm_all_arrived(team, call);
    return shm_copy_out(team, call->dst.base, call->dst.mem_type, slot->payload, call->bytes);
}
