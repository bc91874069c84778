/* Methods on a k-nomial tree.
 *
 * At each level the ranks form aligned runs of `stride`, and `radix` runs form a group. A run or a
 * group is headed by the root if that lies in it, else by its first rank. So every subtree holds
 * consecutive ranks, whatever the root, and blocks need no rotation. */
#include "algorithms/method.h"

#include <sys/param.h>

typedef struct run {
    uint32_t first, end, head;
} run_t;

static run_t run_around(const tutti_builder_t *b, uint32_t rank, uint64_t stride)
{
    const uint32_t first = (uint32_t)(rank - rank % stride);
    const uint32_t end   = (uint32_t)MIN(first + stride, b->size);
    return (run_t){first, end, first <= b->root && b->root < end ? b->root : first};
}

/* A rank's subtree: the longest run that it heads. */
typedef struct subtree {
    run_t    run;
    uint64_t stride;
    uint32_t parent;
} subtree_t;

static subtree_t subtree_of(const tutti_builder_t *b, uint32_t rank)
{
    uint64_t stride = 1;
    while (stride < b->size && run_around(b, rank, stride * b->radix).head == rank)
        stride *= b->radix;
    return (subtree_t){run_around(b, rank, stride), stride,
                       stride < b->size ? run_around(b, rank, stride * b->radix).head
                                        : TUTTI_NOBODY};
}

/* Each run, ours too, of the group that we head at one level. */
#define FOR_EACH_RUN(run, b, stride)                                    \
    for (run_t group = run_around(b, (b)->rank, (stride) * (b)->radix), \
               run   = run_around(b, group.first, stride);              \
         run.first < group.end;                                         \
         run = run.end < group.end ? run_around(b, run.end, stride) : (run_t){.first = group.end})

static void tree_bcast(tutti_builder_t *b)
{
    const subtree_t tree = subtree_of(b, b->rank);
    if (tree.parent != TUTTI_NOBODY)
        plan_recv(b, tree.parent, b->dst);
    for (uint64_t stride = tree.stride / b->radix; stride; stride /= b->radix) {
        plan_wait(b); /* The deeper subtrees get the wire to themselves first. */
        FOR_EACH_RUN (run, b, stride) {
            if (run.head != b->rank)
                plan_send(b, run.head, b->dst);
        }
    }
}

/* A run's blocks, within the range that holds those of our subtree. */
static tutti_ref_t run_blocks(const subtree_t *tree, tutti_ref_t held, run_t run)
{
    const size_t block = held.bytes / (tree->run.end - tree->run.first);
    return plan_within(held, (run.first - tree->run.first) * block, (run.end - run.first) * block);
}

/* Where our subtree's blocks lie: `all` at the root, `own` at a leaf, else scratch. */
static tutti_ref_t subtree_hold(tutti_builder_t *b, const subtree_t *tree, tutti_ref_t all,
                                tutti_ref_t own)
{
    const uint32_t ranks = tree->run.end - tree->run.first;
    if (tree->parent == TUTTI_NOBODY)
        return all;
    return ranks == 1 ? own : plan_scratch(b, ranks * own.bytes);
}

static void tree_gather(tutti_builder_t *b)
{
    const subtree_t   tree = subtree_of(b, b->rank);
    const tutti_ref_t held = subtree_hold(b, &tree, b->dst, b->src);
    for (uint64_t stride = 1; stride < tree.stride; stride *= b->radix) {
        FOR_EACH_RUN (run, b, stride) {
            if (run.head != b->rank)
                plan_recv(b, run.head, run_blocks(&tree, held, run));
        }
    }
    plan_copy(b, run_blocks(&tree, held, run_around(b, b->rank, 1)), b->src);
    plan_wait(b);
    if (tree.parent != TUTTI_NOBODY)
        plan_send(b, tree.parent, held);
}

static void tree_scatter(tutti_builder_t *b)
{
    const subtree_t   tree = subtree_of(b, b->rank);
    const tutti_ref_t held = subtree_hold(b, &tree, b->src, b->dst);
    if (tree.parent != TUTTI_NOBODY)
        plan_recv(b, tree.parent, held);
    for (uint64_t stride = tree.stride / b->radix; stride; stride /= b->radix) {
        plan_wait(b);
        FOR_EACH_RUN (run, b, stride) {
            if (run.head != b->rank)
                plan_send(b, run.head, run_blocks(&tree, held, run));
        }
    }
    plan_copy(b, b->dst, run_blocks(&tree, held, run_around(b, b->rank, 1)));
}

void tutti_tree_spread(tutti_builder_t *b, tutti_ref_t whole)
{
    const subtree_t tree = subtree_of(b, b->rank);
    if (tree.parent != TUTTI_NOBODY)
        plan_recv(b, tree.parent, plan_blocks(b, whole, tree.run.first, tree.run.end));
    for (uint64_t stride = tree.stride / b->radix; stride; stride /= b->radix) {
        plan_wait(b);
        FOR_EACH_RUN (run, b, stride) {
            if (run.head != b->rank)
                plan_send(b, run.head, plan_blocks(b, whole, run.first, run.end));
        }
    }
    plan_wait(b);
}

bool tutti_tree_lacks(const tutti_builder_t *b, uint32_t rank, uint32_t first, uint32_t end)
{
    if (b->fragment.call->type != UCC_COLL_TYPE_BCAST)
        return true;
    const run_t held = subtree_of(b, rank).run;
    return first < held.first || held.end < end;
}

/* ---- Costs ---- */

static uint64_t children_at(const tutti_cost_t *cost, uint64_t stride)
{
    return MIN(howmany(cost->size, stride), cost->radix) - 1;
}

static void bcast_estimate(tutti_cost_t *cost)
{
    for (uint64_t stride = 1; stride < cost->size; stride *= cost->radix)
        cost_rounds(cost, 1, children_at(cost, stride), cost->bytes);
}

void tutti_tree_spread_estimate(tutti_cost_t *cost, size_t block_bytes)
{
    for (uint64_t stride = 1; stride < cost->size; stride *= cost->radix) {
        const uint64_t children = children_at(cost, stride);
        const uint64_t blocks   = MIN(stride * cost->radix, cost->size) - stride;
        cost_rounds(cost, 1, children, blocks * block_bytes / children);
    }
}

static void blocks_estimate(tutti_cost_t *cost)
{
    tutti_tree_spread_estimate(cost, cost->bytes);
    cost_copy(cost, (cost->sliced && cost->radix < cost->size ? cost->size : 1) * cost->bytes);
}

const tutti_method_t tutti_tree_bcast   = {tree_bcast, bcast_estimate, true, {.fixed = 1}};
const tutti_method_t tutti_tree_gather  = {tree_gather, blocks_estimate, true, {.per_rank = 1}};
const tutti_method_t tutti_tree_scatter = {tree_scatter, blocks_estimate, true, {.per_rank = 1}};
