/* Methods in which every block goes straight to its rank, to a window of `radix` peers at once. */
#include "algorithms/method.h"

/* Ends the window after every `radix` peers. The last one stays open, so that the copy of our own
 * block overlaps it. */
static void window_advance(tutti_builder_t *b, uint32_t peers_done)
{
    if (peers_done % b->radix == 0 && peers_done < b->size - 1)
        plan_wait(b);
}

static void linear_allgather(tutti_builder_t *b)
{
    for (uint32_t distance = 1; distance < b->size; distance++) {
        const uint32_t from = plan_before(b, distance);
        plan_send(b, plan_after(b, distance), b->src);
        plan_recv(b, from, plan_block(b, b->dst, from));
        window_advance(b, distance);
    }
    plan_copy(b, plan_block(b, b->dst, b->rank), b->src);
}

/* In each round, the ranks whose numbers add up to the round's swap blocks. As both directions
 * belong to one round, it works in place. An even team's last rank takes the one that is left
 * over, so that no link is idle. */
static void linear_alltoall(tutti_builder_t *b)
{
    const uint32_t rounds     = (b->size - 1) | 1;
    uint32_t       peers_done = 0;
    for (uint64_t round = 0; round < rounds; round++) {
        const uint32_t single = (uint32_t)((round + round % 2 * rounds) / 2);
        const uint32_t peer   = b->rank == single   ? rounds
                                : b->rank == rounds ? single
                                                    : (uint32_t)((round + rounds - b->rank) % rounds);
        if (peer == b->size)
            continue;
        plan_send(b, peer, plan_block(b, b->src, peer));
        plan_recv(b, peer, plan_block(b, b->dst, peer));
        window_advance(b, ++peers_done);
    }
    plan_copy(b, plan_block(b, b->dst, b->rank), plan_block(b, b->src, b->rank));
}

static void linear_gather(tutti_builder_t *b)
{
    if (b->rank != b->root) {
        plan_send(b, b->root, b->src);
        return;
    }
    for (uint32_t distance = 1; distance < b->size; distance++) {
        plan_recv(b, plan_after(b, distance), plan_block(b, b->dst, plan_after(b, distance)));
        window_advance(b, distance);
    }
    plan_copy(b, plan_block(b, b->dst, b->rank), b->src);
}

static void linear_scatter(tutti_builder_t *b)
{
    if (b->rank != b->root) {
        plan_recv(b, b->root, b->dst);
        return;
    }
    for (uint32_t distance = 1; distance < b->size; distance++) {
        plan_send(b, plan_after(b, distance), plan_block(b, b->src, plan_after(b, distance)));
        window_advance(b, distance);
    }
    plan_copy(b, b->dst, plan_block(b, b->src, b->rank));
}

static void windows_estimate(tutti_cost_t *cost,
                             void (*add)(tutti_cost_t *, uint64_t, uint64_t, size_t))
{
    const uint32_t peers = cost->size - 1;
    add(cost, peers / cost->radix, cost->radix, cost->bytes);
    add(cost, peers % cost->radix ? 1 : 0, peers % cost->radix, cost->bytes);
    cost_copy(cost, cost->bytes);
}

static void swapping_estimate(tutti_cost_t *cost)
{
    windows_estimate(cost, cost_swaps);
}

static void rooted_estimate(tutti_cost_t *cost)
{
    windows_estimate(cost, cost_rounds);
}

const tutti_method_t tutti_linear_allgather = {
    linear_allgather, swapping_estimate, true, {.per_radix = 2}};
const tutti_method_t tutti_linear_alltoall = {
    linear_alltoall, swapping_estimate, true, {.per_radix = 2}};
const tutti_method_t tutti_linear_gather = {linear_gather, rooted_estimate, true, {.per_radix = 1}};
const tutti_method_t tutti_linear_scatter = {
    linear_scatter, rooted_estimate, true, {.per_radix = 1}};
