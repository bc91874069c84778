/* Allgather by recursive multiplying, and the bcast that is made of it.
 *
 * The team is a grid whose sides are at most `radix` long. In each round, the members that differ
 * in one coordinate exchange. Ranks that do not fit the grid pair up with a neighbour, which acts
 * for both, so a member stands for consecutive ranks. */
#include "algorithms/method.h"

#include <sys/param.h>

#define MAX_ROUNDS 32

typedef struct grid {
    uint32_t members, pairs;
    unsigned rounds;
    uint32_t sides[MAX_ROUNDS];
    uint32_t root;    /* It acts for its pair. */
    uint32_t me;      /* The member that holds our rank. */
    uint32_t partner; /* The other rank of our pair, if any. */
    bool     acts;
} grid_t;

static grid_t grid_shape(uint32_t size, unsigned radix)
{
    grid_t grid = {.members = 1};
    while (size / grid.members >= 2) {
        grid.sides[grid.rounds] = MIN(size / grid.members, radix);
        grid.members *= grid.sides[grid.rounds++];
    }
    grid.pairs = size - grid.members;
    return grid;
}

static uint32_t first_rank(const grid_t *grid, uint32_t member)
{
    return member + MIN(member, grid->pairs);
}

static uint32_t acting_rank(const grid_t *grid, uint32_t member)
{
    return member < grid->pairs && grid->root / 2 == member ? grid->root : first_rank(grid, member);
}

static grid_t grid_join(const tutti_builder_t *b, uint32_t root)
{
    grid_t     grid   = grid_shape(b->size, b->radix);
    const bool paired = b->rank / 2 < grid.pairs;
    grid.root         = root;
    grid.me           = paired ? b->rank / 2 : b->rank - grid.pairs;
    grid.partner      = paired ? b->rank ^ 1 : TUTTI_NOBODY;
    grid.acts         = acting_rank(&grid, grid.me) == b->rank;
    return grid;
}

/* The members that we meet in one round. Between them they hold `side * width` parts of the data
 * from `first_part` on, which the round joins. */
typedef struct line {
    const grid_t *grid;
    uint32_t      side, own; /* Our place in the line. */
    uint32_t      first_part, width;
} line_t;

static line_t line_in_round(const grid_t *grid, unsigned round)
{
    line_t line = {.grid = grid, .width = grid->members};
    for (unsigned i = 0; i <= round; i++) {
        line.first_part += line.own * line.width;
        line.side = grid->sides[i];
        line.width /= line.side;
        line.own = grid->me / line.width % line.side;
    }
    return line;
}

static uint32_t line_rank(const line_t *line, uint32_t place)
{
    return acting_rank(line->grid, line->grid->me + (place - line->own) * line->width);
}

static tutti_ref_t line_share(const tutti_builder_t *b, const line_t *line, tutti_ref_t whole,
                              uint32_t place)
{
    const grid_t  *grid  = line->grid;
    const uint32_t first = line->first_part + place * line->width, end = first + line->width;
    return plan_blocks(b, whole, first_rank(grid, first), first_rank(grid, end));
}

/* The other places in turn, each member starting after its own so that none is everybody's first.
 */
#define FOR_EACH_OTHER(place, line)                                            \
    for (uint32_t place = ((line).own + 1) % (line).side; place != (line).own; \
         place          = (place + 1) % (line).side)

/* ---- Phases ---- */

static void pair_share(tutti_builder_t *b, const grid_t *grid, tutti_ref_t result)
{
    if (!grid->acts)
        plan_recv(b, grid->partner, result);
    else if (grid->partner != TUTTI_NOBODY)
        plan_send(b, grid->partner, result);
}

static bool line_lacks(const tutti_builder_t *b, const line_t *line, uint32_t place, uint32_t share)
{
    const uint32_t first = line->first_part + share * line->width;
    return tutti_tree_lacks(b, line_rank(line, place), first_rank(line->grid, first),
                            first_rank(line->grid, first + line->width));
}

/* Near members meet first, so the rounds go backwards. */
static void multiply(tutti_builder_t *b, const grid_t *grid)
{
    for (unsigned round = grid->rounds; grid->acts && round-- > 0;) {
        const line_t line = line_in_round(grid, round);
        FOR_EACH_OTHER (place, line) {
            if (line_lacks(b, &line, place, line.own))
                plan_send(b, line_rank(&line, place), line_share(b, &line, b->dst, line.own));
            if (line_lacks(b, &line, line.own, place))
                plan_recv(b, line_rank(&line, place), line_share(b, &line, b->dst, place));
        }
        plan_wait(b);
    }
    pair_share(b, grid, b->dst);
}

/* A pair's two blocks of the output come together at its acting rank. */
static void pair_gather(tutti_builder_t *b, const grid_t *grid)
{
    const uint32_t idle = grid->acts ? grid->partner : b->rank;
    if (grid->partner == TUTTI_NOBODY || !tutti_tree_lacks(b, idle ^ 1, idle, idle + 1))
        return;
    if (grid->acts)
        plan_recv(b, idle, plan_block(b, b->dst, idle));
    else
        plan_send(b, grid->partner, plan_block(b, b->dst, idle));
    plan_wait(b);
}

/* ---- Methods ---- */

static void recursive_allgather(tutti_builder_t *b)
{
    const grid_t grid = grid_join(b, 0);
    plan_copy(b, plan_block(b, b->dst, b->rank), b->src);
    pair_gather(b, &grid);
    multiply(b, &grid);
}

static void recursive_bcast(tutti_builder_t *b)
{
    const grid_t grid = grid_join(b, b->root);
    tutti_tree_spread(b, b->dst);
    pair_gather(b, &grid);
    multiply(b, &grid);
}

/* ---- Costs ---- */

/* Multiplying, with the messages that carry a block and the result within a pair. */
static void blocks_estimate(tutti_cost_t *cost, size_t block_bytes)
{
    const grid_t grid  = grid_shape(cost->size, cost->radix);
    size_t       bytes = cost->size * block_bytes;
    cost_rounds(cost, grid.pairs ? 1 : 0, 1, block_bytes);
    cost_rounds(cost, grid.pairs ? 1 : 0, 1, bytes);
    for (unsigned round = 0; round < grid.rounds; round++) {
        bytes /= grid.sides[round];
        cost_swaps(cost, 1, grid.sides[round] - 1, bytes);
    }
}

static void allgather_estimate(tutti_cost_t *cost)
{
    blocks_estimate(cost, cost->bytes);
    cost_copy(cost, (cost->sliced ? 2 * cost->size : 2) * cost->bytes);
}

static void bcast_estimate(tutti_cost_t *cost)
{
    tutti_tree_spread_estimate(cost, cost->bytes / cost->size);
    blocks_estimate(cost, cost->bytes / cost->size);
}

const tutti_method_t tutti_recursive_allgather = {
    recursive_allgather, allgather_estimate, true, {.per_rank = 3}};
const tutti_method_t tutti_recursive_bcast = {recursive_bcast, bcast_estimate, true, {.fixed = 1}};
