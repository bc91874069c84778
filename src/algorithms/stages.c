/* A reduction on machines with several ranks, as one plan in three stages: each machine reduces to
 * its leader, the leaders run the chosen method, and they hand the result out.
 *
 * That is the grouping of the hierarchy (hierarchy_plan.h), for the calls that cannot go through
 * it. In each stage the builder shows the method a smaller team. */
#include "algorithms/method.h"
#include "utils/reductions.h"

#define DOWN_RADIX 2

static void show_machine(tutti_builder_t *b, uint32_t rank, unsigned radix)
{
    const tutti_layout_t *layout  = b->fragment.layout;
    const uint32_t        machine = layout->machine_of[rank];
    b->rank                       = tutti_layout_local(layout, rank);
    b->size                       = layout->ranks_on[machine];
    b->root                       = 0;
    b->radix                      = radix;
    b->view =
        (tutti_view_t){.ranks   = layout->rank_at + layout->first_place[machine],
                       .divisor = tutti_reduction_shrinkage(&b->fragment.call->reduction, b->size)};
}

static void show_leaders(tutti_builder_t *b, const size_t *edges)
{
    const tutti_layout_t *layout = b->fragment.layout;
    const tutti_call_t   *call   = b->fragment.call;
    b->rank                      = layout->machine_of[call->rank];
    b->size                      = layout->spread.machines;
    b->root                      = layout->machine_of[call->root];
    b->radix                     = b->fragment.radix;
    b->view                      = (tutti_view_t){.ranks   = layout->leaders,
                                                  .edges   = edges,
                                                  .weights = tutti_reduction_shrinks(&call->reduction) ? layout->ranks_on
                                                                                                       : NULL,
                                                  .in_pairs = true};
}

/* Reduces `input` to `sum` at the leader, and returns where the machine's result is. */
static tutti_ref_t stage_up(tutti_builder_t *b, tutti_ref_t input, tutti_ref_t sum)
{
    show_machine(b, b->fragment.call->rank, TUTTI_FOLD_RANKS);
    if (b->size == 1)
        return input;
    b->src = input;
    b->dst = sum;
    tutti_tree_reduce.build(b);
    plan_wait(b);
    return sum;
}

static void stage_across(tutti_builder_t *b, tutti_build_fn build, tutti_ref_t src, tutti_ref_t dst,
                         const size_t *edges)
{
    show_leaders(b, edges);
    b->src = src;
    b->dst = edges ? plan_block(b, src, b->rank) : dst;
    build(b);
    plan_wait(b);
}

static void vector_in_stages(tutti_builder_t *b, tutti_build_fn build)
{
    const tutti_layout_t *layout = b->fragment.layout;
    const tutti_call_t   *call   = b->fragment.call;
    const tutti_ref_t     work   = plan_workspace(b);
    const tutti_ref_t     sum    = stage_up(b, b->src, work);
    if (b->rank == 0)
        stage_across(b, build, sum, work, NULL);

    show_machine(b, call->rank, DOWN_RADIX);
    b->dst              = work;
    const uint32_t root = tutti_layout_local(layout, call->root);
    if (call->type == UCC_COLL_TYPE_ALLREDUCE)
        tutti_tree_bcast.build(b);
    else if (root == 0 || layout->machine_of[call->root] != layout->machine_of[call->rank])
        return;
    else if (b->rank == 0)
        plan_send(b, root, work);
    else if (b->rank == root)
        plan_recv(b, 0, work);
}

/* The blocks are sorted by machine, and each machine's count as one among the leaders. */
static void blocks_in_stages(tutti_builder_t *b, tutti_build_fn build)
{
    const tutti_layout_t *layout = b->fragment.layout;
    const tutti_ref_t     src = b->src, dst = b->dst, sorted = plan_scratch(b, src.bytes);
    const uint32_t        rank = b->rank;
    size_t *edges = plan_table(b, TUTTI_TABLE_MACHINES, layout->spread.machines + 1), at = 0;
    if (!edges)
        return;
    edges[0] = 0;
    for (uint32_t place = 0; place < layout->size; place++) {
        const tutti_ref_t block = plan_block(b, src, layout->rank_at[place]);
        plan_copy(b, plan_within(sorted, at, block.bytes), block);
        edges[layout->machine_of[layout->rank_at[place]] + 1] = at += block.bytes;
    }
    stage_up(b, sorted, sorted);
    if (b->rank != 0) {
        plan_recv(b, 0, dst);
        return;
    }
    stage_across(b, build, sorted, sorted, edges);

    show_machine(b, rank, DOWN_RADIX);
    at = edges[layout->machine_of[rank]];
    plan_copy(b, dst, plan_within(sorted, at, dst.bytes));
    at += dst.bytes;
    for (uint32_t local = 1; local < b->size; local++) {
        const size_t bytes = plan_block(b, src, b->view.ranks[local]).bytes;
        plan_send(b, local, plan_within(sorted, at, bytes));
        at += bytes;
    }
}

void tutti_stages_build(tutti_builder_t *b, tutti_build_fn build)
{
    if (b->fragment.call->type & TUTTI_VECTOR_TYPES)
        vector_in_stages(b, build);
    else
        blocks_in_stages(b, build);
}

void tutti_stages_estimate(tutti_cost_t *cost, ucc_coll_type_t type, uint32_t most)
{
    tutti_cost_t local = {.link     = tutti_link(TUTTI_NET_SHARED_MEMORY),
                          .size     = most,
                          .radix    = TUTTI_FOLD_RANKS,
                          .widening = cost->widening,
                          .bytes    = cost->bytes * (type & TUTTI_VECTOR_TYPES ? 1 : cost->size)};
    tutti_tree_reduce.estimate(&local);
    local.radix = DOWN_RADIX;
    if (type == UCC_COLL_TYPE_ALLREDUCE)
        tutti_tree_bcast.estimate(&local);
    else if (type != UCC_COLL_TYPE_REDUCE)
        cost_rounds(&local, 1, most - 1, cost->bytes / most);
    cost->path += local.path;
    cost->cpu += local.wire + local.cpu;
}

/* A staged input, the machine's result, and a round's terms. */
size_t tutti_stages_room(uint32_t most, unsigned widening)
{
    return most <= TUTTI_FOLD_RANKS ? most + 1 : 2 + (TUTTI_FOLD_RANKS + 1) * widening;
}
