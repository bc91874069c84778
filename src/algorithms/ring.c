/* Methods on a ring: in each of size - 1 rounds, a rank passes one block to the next. */
#include "algorithms/method.h"

#include <sys/param.h>

/* Each block's sum starts at the rank after its owner, and grows on its way round. */
static void ring_reduce(tutti_builder_t *b, tutti_ref_t result)
{
    size_t longest = 0;
    for (uint32_t block = 0; b->size > 2 && block < b->size; block++)
        longest = MAX(longest, plan_block(b, b->src, block).bytes);
    const tutti_ref_t work = plan_scratch(b, longest * b->widening);

    tutti_ref_t sum = plan_block(b, b->src, plan_before(b, 1));
    for (uint64_t distance = 2; distance <= b->size; distance++) {
        const tutti_ref_t own  = plan_block(b, b->src, plan_before(b, distance));
        const size_t      wide = own.bytes * b->widening;
        const bool        last = distance == b->size;
        plan_send(b, plan_after(b, 1), sum);
        if (distance == 2)
            plan_input_from(b, plan_before(b, 1), own.bytes);
        else
            plan_partial_from(b, plan_before(b, 1), wide);
        plan_term(b, own);
        sum = plan_reduce(b, last ? result : plan_within(work, 0, wide), last);
    }
}

/* Fills the output, of which `own` is our block. */
static void ring_gather(tutti_builder_t *b, tutti_ref_t own)
{
    for (uint32_t distance = 1; distance < b->size; distance++) {
        const uint32_t out = plan_before(b, distance - 1), in = plan_before(b, distance);
        if (tutti_tree_lacks(b, plan_after(b, 1), out, out + 1))
            plan_send(b, plan_after(b, 1), distance == 1 ? own : plan_block(b, b->dst, out));
        if (tutti_tree_lacks(b, b->rank, in, in + 1))
            plan_recv(b, plan_before(b, 1), plan_block(b, b->dst, in));
        if (distance == 1)
            plan_copy(b, plan_block(b, b->dst, b->rank), own);
        plan_wait(b);
    }
}

static void ring_reduce_scatter(tutti_builder_t *b)
{
    ring_reduce(b, b->dst);
}

static void ring_allgather(tutti_builder_t *b)
{
    ring_gather(b, b->src);
}

static void ring_allreduce(tutti_builder_t *b)
{
    const tutti_ref_t own = plan_block(b, b->dst, b->rank);
    ring_reduce(b, own);
    ring_gather(b, own);
}

/* Van de Geijn's broadcast. */
static void ring_bcast(tutti_builder_t *b)
{
    tutti_tree_spread(b, b->dst);
    ring_gather(b, plan_block(b, b->dst, b->rank));
}

/* ---- Costs ---- */

static void reduce_estimate(tutti_cost_t *cost, size_t block_bytes)
{
    cost_swaps(cost, 1, 1, block_bytes);
    cost_swaps(cost, cost->size - 2, 1, block_bytes * cost->widening);
    cost_reduce(cost, (cost->size - 1) * block_bytes);
}

static void reduce_scatter_estimate(tutti_cost_t *cost)
{
    reduce_estimate(cost, cost->bytes);
}

static void allgather_estimate(tutti_cost_t *cost)
{
    cost_swaps(cost, cost->size - 1, 1, cost->bytes);
    cost_copy(cost, cost->bytes);
}

static void allreduce_estimate(tutti_cost_t *cost)
{
    reduce_estimate(cost, cost->bytes / cost->size);
    cost_swaps(cost, cost->size - 1, 1, cost->bytes / cost->size);
}

static void bcast_estimate(tutti_cost_t *cost)
{
    tutti_tree_spread_estimate(cost, cost->bytes / cost->size);
    cost_swaps(cost, cost->size - 1, 1, cost->bytes / cost->size);
}

const tutti_method_t tutti_ring_reduce_scatter = {
    ring_reduce_scatter, reduce_scatter_estimate, false, {.fixed = 4}};
const tutti_method_t tutti_ring_allgather = {
    ring_allgather, allgather_estimate, true, {.fixed = 2}};
const tutti_method_t tutti_ring_allreduce = {
    ring_allreduce, allreduce_estimate, false, {.fixed = 3}};
const tutti_method_t tutti_ring_bcast = {ring_bcast, bcast_estimate, true, {.fixed = 1}};
