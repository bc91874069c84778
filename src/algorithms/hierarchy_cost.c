/* Predicts the three phases of hierarchy_plan.h as a pipeline, as if every machine were the
 * fullest. */
#include "algorithms/hierarchy_cost.h"

#include "algorithms/plan.h"

#include <sys/param.h>

/* A fragment should still be in the cache when the next phase reads it, and yet give each leader a
 * full message. At 2 x 4 ranks, an allreduce of 8 MiB takes 20 ms so, and 27 ms in fragments of 2
 * MiB. */
#define BYTES_A_MACHINE      ((size_t)256 << 10)
#define LEAST_FRAGMENT_BYTES (2 * BYTES_A_MACHINE)

#define SAVES_BYTES ~(UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_SCATTER | TUTTI_ALLTOALL_TYPES)

/* How much of a fragment a call on one machine handles. */
typedef enum { ALL, OUR_SHARE, ALL_FOR_EACH } load_t;

static const struct scheme {
    uint64_t        types;
    ucc_coll_type_t up, across, down; /* A mere relay to or from the root counts as none. */
    load_t          up_load, down_load;
} schemes[] = {
    {UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_REDUCE, UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_BCAST,
     ALL, ALL},
    {UCC_COLL_TYPE_REDUCE, UCC_COLL_TYPE_REDUCE, UCC_COLL_TYPE_REDUCE, 0, ALL, ALL},
    {UCC_COLL_TYPE_BCAST, 0, UCC_COLL_TYPE_BCAST, UCC_COLL_TYPE_BCAST, ALL, ALL},
    {UCC_COLL_TYPE_BARRIER, UCC_COLL_TYPE_FANIN, UCC_COLL_TYPE_BARRIER, UCC_COLL_TYPE_FANOUT, ALL,
     ALL},
    {UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLGATHERV, UCC_COLL_TYPE_GATHER,
     UCC_COLL_TYPE_ALLGATHER, UCC_COLL_TYPE_BCAST, OUR_SHARE, ALL},
    {UCC_COLL_TYPE_REDUCE_SCATTER | UCC_COLL_TYPE_REDUCE_SCATTERV, UCC_COLL_TYPE_REDUCE,
     UCC_COLL_TYPE_REDUCE_SCATTER, UCC_COLL_TYPE_SCATTER, ALL, OUR_SHARE},
    {UCC_COLL_TYPE_GATHER, UCC_COLL_TYPE_GATHER, UCC_COLL_TYPE_GATHER, 0, OUR_SHARE, ALL},
    {UCC_COLL_TYPE_SCATTER, 0, UCC_COLL_TYPE_SCATTER, UCC_COLL_TYPE_SCATTER, ALL, OUR_SHARE},
    {TUTTI_ALLTOALL_TYPES, UCC_COLL_TYPE_GATHER, UCC_COLL_TYPE_ALLTOALL, UCC_COLL_TYPE_SCATTER,
     ALL_FOR_EACH, ALL_FOR_EACH},
    {0}};

static uint64_t local_time(const tutti_problem_t *flat, tutti_spread_t spread, ucc_coll_type_t type,
                           load_t load, size_t bytes)
{
    tutti_problem_t local = *flat;
    local.type            = type;
    local.size            = spread.most;
    local.bytes =
        load == ALL ? bytes : (load == OUR_SHARE ? bytes / flat->size : bytes) * spread.most;
    local.net     = TUTTI_NET_SHARED_MEMORY;
    local.sharing = 1;
    local.spread  = (tutti_spread_t){1, spread.most, true};
    local.shrinks = false;
    local.grouped &= type == UCC_COLL_TYPE_REDUCE;
    local.in_rank_order &= local.grouped;
    local.widening = local.grouped ? flat->widening : 1;
    return type ? tutti_cost_choose(&local, (tutti_choice_t){0}).picoseconds : 0;
}

/* A call of several fragments starts with one. */
static uint64_t barrier_time(const tutti_problem_t *remote)
{
    tutti_problem_t barrier = *remote;
    barrier.type            = UCC_COLL_TYPE_BARRIER;
    barrier.bytes           = 0;
    barrier.grouped         = false;
    return tutti_cost_choose(&barrier, (tutti_choice_t){0}).picoseconds;
}

static tutti_hierarchy_estimate_t pipeline_predict(const tutti_problem_t *flat,
                                                   tutti_spread_t         spread,
                                                   const struct scheme *scheme, size_t slice)
{
    const size_t    blocks    = flat->type & TUTTI_VECTOR_TYPES ? 1 : flat->size;
    const uint64_t  fragments = MAX(howmany(flat->bytes / blocks, slice), 1);
    const size_t    bytes     = flat->bytes / fragments;
    tutti_problem_t remote    = *flat;
    remote.type               = scheme->across;
    remote.size               = spread.machines;
    remote.bytes              = scheme->up_load == ALL_FOR_EACH ? bytes * spread.most : bytes;
    remote.sharing            = 1;
    remote.spread             = (tutti_spread_t){spread.machines, 1, true};

    const bool     packs  = blocks > 1 && (fragments > 1 || !spread.consecutive);
    const size_t   copied = (packs ? bytes : 0) + (remote.bytes > bytes ? 2 * remote.bytes : 0);
    const uint64_t local  = local_time(flat, spread, scheme->up, scheme->up_load, bytes) +
                           local_time(flat, spread, scheme->down, scheme->down_load, bytes) +
                           copied * tutti_link(TUTTI_NET_SHARED_MEMORY)->copy_per_byte;
    const tutti_estimate_t across = tutti_cost_choose(&remote, (tutti_choice_t){0});
    /* Where leaders save messages but no bytes, their copies count in full. */
    const uint64_t hidden    = flat->type & SAVES_BYTES ? MIN(local, across.picoseconds) : 0;
    const uint64_t agreement = fragments > 1 ? barrier_time(&remote) : 0;
    return (tutti_hierarchy_estimate_t){
        slice, fragments * (local + across.picoseconds - hidden) + hidden + agreement, across,
        false};
}

tutti_hierarchy_estimate_t tutti_hierarchy_estimate(const tutti_problem_t *flat,
                                                    tutti_spread_t         spread)
{
    const struct scheme       *scheme = schemes;
    tutti_hierarchy_estimate_t best   = {0};
    while (scheme->types && !(scheme->types & flat->type))
        scheme++;
    if (!scheme->types || spread.machines == 1 || spread.most == 1 ||
        (flat->in_rank_order && !spread.consecutive))
        return best;

    const size_t blocks = flat->type & TUTTI_VECTOR_TYPES ? 1 : flat->size;
    const size_t copies = scheme->up_load == ALL_FOR_EACH ? 2 * (size_t)spread.most : 1;
    const size_t unit   = flat->element_bytes;
    size_t       room   = spread.machines * BYTES_A_MACHINE;
    if (!(flat->type & (UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_BCAST))) /* These stage nothing. */
        room = MIN(room, TUTTI_STAGING_BYTES / copies);

    /* Its sizes are private, so it is taken to be small. */
    tutti_problem_t problem = *flat;
    if (flat->type == UCC_COLL_TYPE_ALLTOALLV)
        problem.bytes = blocks * TUTTI_CELL_BYTES;
    if (room / blocks < (flat->type == UCC_COLL_TYPE_ALLTOALLV ? TUTTI_CELL_BYTES : unit))
        return best;
    do {
        const tutti_hierarchy_estimate_t route =
            pipeline_predict(&problem, spread, scheme, room / blocks / unit * unit);
        if (!best.slice || route.picoseconds < best.picoseconds)
            best = route;
        do
            room /= 2;
        while (room >= MAX(problem.bytes, LEAST_FRAGMENT_BYTES));
    } while (room >= LEAST_FRAGMENT_BYTES && room / blocks >= unit);
    /* A flat plan would go through the leaders too, but without a machine's direct paths. */
    best.wins = flat->grouped ||
                best.picoseconds < tutti_cost_choose(&problem, (tutti_choice_t){0}).picoseconds;
    return best;
}
