/* Builds the hierarchy's plans.
 *
 * A machine's ranks stand at consecutive places (layout.h), so parts work on a row: the fragment's
 * slices of all blocks, back to back in the order of places. A row is packed into the staging
 * buffer and unpacked from it, unless the caller's buffer is laid out so already. */
#include "algorithms/hierarchy_plan.h"

#include "utils/reductions.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define UNEVEN_TYPES (UCC_COLL_TYPE_ALLGATHERV | UCC_COLL_TYPE_REDUCE_SCATTERV)
/* An alltoall has the most copies: it packs, transposes twice and unpacks. */
#define MOST_COPIES_A_RANK 4
/* A shorter share is not rounded up to TUTTI_RAIL_GRAIN, which could leave the last rails idle. */
#define GRAINED_FROM_ELEMENTS 1024

typedef struct builder {
    tutti_hierarchy_plan_t *plan;
    const tutti_layout_t   *layout;
    const tutti_call_t     *call;
    size_t                  slice, fragment, copies;
    uint32_t                machine, local; /* Ours. */
    uint32_t                rails;
    bool                    packs; /* The caller's blocks are no row. */
} builder_t;

static const tutti_region_t nothing = {.at.space = TUTTI_SPACE_KEPT};

/* ---- Sizes ---- */

/* The side that gives the size of each rank's block. Away from a root, it has one for all. */
static const tutti_buffer_t *sizing_side(const tutti_call_t *call)
{
    return call->dst.blocks > call->src.blocks ? &call->dst : &call->src;
}

static size_t slice_bytes(const builder_t *b, size_t block_bytes)
{
    const size_t start = b->fragment * b->slice;
    return block_bytes > start ? MIN(block_bytes - start, b->slice) : 0;
}

/* Of the slices at places [first, end). */
static size_t places_bytes(const builder_t *b, uint32_t first, uint32_t end)
{
    const tutti_buffer_t *side = sizing_side(b->call);
    if (b->call->type == UCC_COLL_TYPE_ALLTOALLV)
        return (end - first) * TUTTI_CELL_BYTES;
    if (!(b->call->type & UNEVEN_TYPES))
        return (end - first) * slice_bytes(b, side->block_bytes);
    size_t bytes = 0;
    for (uint32_t place = first; place < end; place++)
        bytes += slice_bytes(b, tutti_block_bytes(side, b->layout->rank_at[place]));
    return bytes;
}

static size_t row_bytes(const builder_t *b)
{
    return places_bytes(b, 0, b->call->type & TUTTI_VECTOR_TYPES ? 1 : b->layout->size);
}

/* ---- Regions ---- */

static ptrdiff_t offset_in(tutti_region_t whole, size_t offset)
{
    return whole.at.offset + (ptrdiff_t)offset;
}

static tutti_region_t within(tutti_region_t whole, size_t offset, size_t bytes)
{
    return (tutti_region_t){{whole.at.space, offset_in(whole, offset)}, bytes, 1, NULL};
}

static tutti_region_t block_of(tutti_region_t all, uint32_t block)
{
    return all.spans ? within(all, (size_t)all.spans[block].offset, all.spans[block].bytes)
                     : within(all, block * all.block_bytes, all.block_bytes);
}

static tutti_region_t side_of(const builder_t *b, tutti_space_t space)
{
    const tutti_buffer_t *side = space == TUTTI_SPACE_SRC ? &b->call->src : &b->call->dst;
    return (tutti_region_t){{space, 0}, side->block_bytes, side->blocks, side->spans};
}

static tutti_region_t slice_of(const builder_t *b, tutti_space_t space, uint32_t block)
{
    const tutti_region_t whole = block_of(side_of(b, space), block);
    const size_t         bytes = slice_bytes(b, whole.block_bytes);
    return within(whole, bytes ? b->fragment * b->slice : 0, bytes);
}

static tutti_region_t stage(const builder_t *b, size_t bytes)
{
    const tutti_region_t region = within(nothing, b->plan->staging_bytes, bytes);
    b->plan->staging_bytes += bytes;
    return region;
}

/* A row's slices of our machine, as a block for each of its ranks. */
static tutti_region_t by_rank(const builder_t *b, tutti_region_t row)
{
    const uint32_t first = b->layout->first_place[b->machine];
    tutti_region_t all = within(row, places_bytes(b, 0, first), places_bytes(b, first, first + 1));
    tutti_span_t  *spans = b->plan->machine_spans;
    all.blocks           = b->layout->ranks_on[b->machine];
    if (!(b->call->type & UNEVEN_TYPES))
        return all;
    for (size_t i = 0, at = 0; i < all.blocks; at += spans[i++].bytes)
        spans[i] = (tutti_span_t){(ptrdiff_t)at, places_bytes(b, first + i, first + i + 1)};
    all.spans = spans;
    return all;
}

/* A row with `depth` slices at each place, as a block for each machine. */
static tutti_region_t by_machine(const builder_t *b, tutti_region_t row, uint32_t depth)
{
    const tutti_spread_t spread = b->layout->spread;
    const uint32_t      *first  = b->layout->first_place;
    tutti_region_t       all    = within(row, 0, depth * places_bytes(b, 0, spread.most));
    tutti_span_t        *spans  = b->plan->leader_spans;
    all.blocks                  = spread.machines;
    if (!(b->call->type & UNEVEN_TYPES) && (uint64_t)all.blocks * spread.most == b->layout->size)
        return all;
    for (size_t i = 0, at = 0; i < all.blocks; at += spans[i++].bytes)
        spans[i] = (tutti_span_t){(ptrdiff_t)at, depth * places_bytes(b, first[i], first[i + 1])};
    all.spans = spans;
    return all;
}

/* ---- Copies ---- */

static void emit_copy(builder_t *b, tutti_copies_t *list, tutti_copy_t copy)
{
    if (!copy.bytes)
        return;
    if (!list->count++)
        list->first = b->copies;
    b->plan->copies[b->copies++] = copy;
}

/* Packs the input into `row` before the way up, or unpacks `row` after the way down. */
static void copy_row(builder_t *b, tutti_space_t space, tutti_region_t row)
{
    const bool cells = b->call->type == UCC_COLL_TYPE_ALLTOALLV;
    ptrdiff_t  at    = row.at.offset;
    for (uint32_t place = 0; place < b->layout->size; place++) {
        const uint32_t  peer  = b->layout->rank_at[place];
        const ptrdiff_t slice = cells ? 0 : slice_of(b, space, peer).at.offset;
        const size_t    bytes = places_bytes(b, place, place + 1);
        if (space == TUTTI_SPACE_SRC)
            emit_copy(b, &b->plan->phases[TUTTI_PHASE_UP].before,
                      (tutti_copy_t){cells ? TUTTI_COPY_PACK_CELL : TUTTI_COPY_PACK, peer, .to = at,
                                     .from = slice, .bytes = bytes});
        else
            emit_copy(b, &b->plan->phases[TUTTI_PHASE_DOWN].after,
                      (tutti_copy_t){cells ? TUTTI_COPY_UNPACK_CELL : TUTTI_COPY_UNPACK, peer,
                                     .to = slice, .from = at, .bytes = bytes});
        at += (ptrdiff_t)bytes;
    }
}

/* The row of the input or the output. A leader that lacks that side has room for it. */
static tutti_region_t row_of(builder_t *b, tutti_space_t space)
{
    if (!side_of(b, space).blocks)
        return b->local == 0 ? stage(b, row_bytes(b)) : nothing;
    if (!b->packs)
        return within(slice_of(b, space, 0), 0, row_bytes(b));
    const tutti_region_t row = stage(b, row_bytes(b));
    copy_row(b, space, row);
    return row;
}

/* ---- Parts ---- */

/* Only a root keeps the side that only a root has. Where a side has spans, the part takes its
 * collective's v-form, which has the next bit. */
static void emit_part(const builder_t *b, tutti_phase_t phase, ucc_coll_type_t type, uint32_t root,
                      tutti_region_t src, tutti_region_t dst)
{
    const bool          is_root = root == (phase == TUTTI_PHASE_ACROSS ? b->machine : b->local);
    tutti_phase_plan_t *part    = &b->plan->phases[phase];
    part->type                  = src.spans || dst.spans ? type << 1 : type;
    part->root                  = root;
    part->src                   = is_root || type != UCC_COLL_TYPE_SCATTER ? src : nothing;
    part->dst = is_root || !(type & (UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_REDUCE)) ? dst : nothing;
}

static void up(const builder_t *b, ucc_coll_type_t type, tutti_region_t src, tutti_region_t dst)
{
    emit_part(b, TUTTI_PHASE_UP, type, 0, src, dst);
}

static void across(const builder_t *b, ucc_coll_type_t type, tutti_region_t src, tutti_region_t dst)
{
    if (b->local < b->rails)
        emit_part(b, TUTTI_PHASE_ACROSS, type, b->layout->machine_of[b->call->root], src, dst);
}

static void down(const builder_t *b, ucc_coll_type_t type, tutti_region_t src, tutti_region_t dst)
{
    emit_part(b, TUTTI_PHASE_DOWN, type, 0, src, dst);
}

/* The root's rank on our machine: 0 if it is the leader, or is elsewhere. */
static uint32_t local_root(const builder_t *b)
{
    const uint32_t root = b->call->root;
    return b->layout->machine_of[root] == b->machine ? tutti_layout_local(b->layout, root) : 0;
}

/* Moves a row from the root up to its leader, or down from there. All other blocks are empty. */
static void relay(const builder_t *b, tutti_phase_t phase, tutti_region_t row)
{
    const uint32_t root = local_root(b);
    if (root == 0)
        return;
    const tutti_region_t all = {row.at, row.block_bytes, b->layout->ranks_on[b->machine],
                                b->plan->machine_spans};
    for (uint32_t i = 0; i < all.blocks; i++)
        b->plan->machine_spans[i] = (tutti_span_t){0, i == root ? row.block_bytes : 0};
    if (phase == TUTTI_PHASE_UP)
        up(b, UCC_COLL_TYPE_GATHER, block_of(all, b->local), all);
    else
        down(b, UCC_COLL_TYPE_SCATTER, all, block_of(all, b->local));
}

/* ---- The collectives ---- */

static void build_barrier(builder_t *b)
{
    up(b, UCC_COLL_TYPE_FANIN, nothing, nothing);
    across(b, UCC_COLL_TYPE_BARRIER, nothing, nothing);
    down(b, UCC_COLL_TYPE_FANOUT, nothing, nothing);
}

/* Where the root is not the leader, its machine has the data first, and needs no way down. */
static void build_bcast(builder_t *b)
{
    const tutti_region_t data = row_of(b, TUTTI_SPACE_DST);
    const uint32_t       root = local_root(b);
    emit_part(b, root ? TUTTI_PHASE_UP : TUTTI_PHASE_DOWN, UCC_COLL_TYPE_BCAST, root, data, data);
    across(b, UCC_COLL_TYPE_BCAST, data, data);
}

/* Also an allreduce. */
static void build_reduce(builder_t *b)
{
    const tutti_region_t sum = row_of(b, TUTTI_SPACE_DST);
    up(b, UCC_COLL_TYPE_REDUCE, row_of(b, TUTTI_SPACE_SRC), sum);
    across(b, b->call->type, sum, sum);
    if (b->call->type == UCC_COLL_TYPE_ALLREDUCE)
        down(b, UCC_COLL_TYPE_BCAST, sum, sum);
    else
        relay(b, TUTTI_PHASE_DOWN, sum);
}

/* The leader sums into its packed input, or else into a staged row of its own. */
static void build_reduce_scatter(builder_t *b)
{
    const tutti_region_t input = row_of(b, TUTTI_SPACE_SRC);
    const tutti_region_t sum   = b->packs || b->local ? input : stage(b, input.block_bytes);
    const tutti_region_t all   = by_machine(b, sum, 1);
    up(b, UCC_COLL_TYPE_REDUCE, input, sum);
    across(b, UCC_COLL_TYPE_REDUCE_SCATTER, all, block_of(all, b->machine));
    down(b, UCC_COLL_TYPE_SCATTER, by_rank(b, sum), slice_of(b, TUTTI_SPACE_DST, 0));
}

/* Also an allgather. */
static void build_gather(builder_t *b)
{
    const tutti_region_t row = row_of(b, TUTTI_SPACE_DST), all = by_machine(b, row, 1);
    up(b, UCC_COLL_TYPE_GATHER, slice_of(b, TUTTI_SPACE_SRC, 0), by_rank(b, row));
    if (b->call->type == UCC_COLL_TYPE_GATHER) {
        across(b, UCC_COLL_TYPE_GATHER, block_of(all, b->machine), all);
        relay(b, TUTTI_PHASE_DOWN, row);
    } else {
        across(b, UCC_COLL_TYPE_ALLGATHER, block_of(all, b->machine), all);
        down(b, UCC_COLL_TYPE_BCAST, row, row);
    }
}

static void build_scatter(builder_t *b)
{
    const tutti_region_t row = row_of(b, TUTTI_SPACE_SRC), all = by_machine(b, row, 1);
    tutti_region_t       own = slice_of(b, TUTTI_SPACE_DST, 0);
    /* In place, the root's block must not come back into its input, which may be read-only. */
    if (b->call->in_place && b->call->src.blocks)
        own = b->packs || b->local == 0 ? block_of(by_rank(b, row), b->local)
                                        : stage(b, own.block_bytes);
    relay(b, TUTTI_PHASE_UP, row);
    across(b, UCC_COLL_TYPE_SCATTER, all, block_of(all, b->machine));
    down(b, UCC_COLL_TYPE_SCATTER, by_rank(b, row), own);
}

/* The leader's two tables have a row for each rank of its machine. What arrives lands in `in`, and
 * is transposed into `out` for the next phase. */
static void transpose(builder_t *b, tutti_region_t in, tutti_region_t out)
{
    const size_t unit = places_bytes(b, 0, 1), row = in.block_bytes, depth = in.blocks;
    /* From [sender][place] to [machine][sender][its rank]. */
    for (uint32_t machine = 0; machine < b->layout->spread.machines; machine++) {
        const size_t at    = b->layout->first_place[machine] * unit;
        const size_t bytes = b->layout->ranks_on[machine] * unit;
        emit_copy(b, &b->plan->phases[TUTTI_PHASE_ACROSS].before,
                  (tutti_copy_t){TUTTI_COPY_TRANSPOSE, .to = offset_in(out, at * depth),
                                 .from = offset_in(in, at), .bytes = bytes, .pieces = depth,
                                 .to_stride = bytes, .from_stride = row});
    }
    /* From [place][receiver] to [receiver][place]. */
    for (size_t at = 0; at < row; at += unit)
        emit_copy(b, &b->plan->phases[TUTTI_PHASE_DOWN].before,
                  (tutti_copy_t){TUTTI_COPY_TRANSPOSE, .to = offset_in(out, at),
                                 .from = offset_in(in, at * depth), .bytes = unit, .pieces = depth,
                                 .to_stride = row, .from_stride = unit});
}

/* Other ranks' tables have their own row alone, and only if they pack it. */
static void build_alltoall(builder_t *b)
{
    const uint32_t depth = b->local == 0 ? b->layout->ranks_on[b->machine] : b->packs ? 1 : 0;
    const size_t   row   = row_bytes(b);
    tutti_region_t in    = {stage(b, depth * row).at, row, depth, NULL};
    tutti_region_t out   = {stage(b, depth * row).at, row, depth, NULL};
    if (b->packs) {
        copy_row(b, TUTTI_SPACE_SRC, in);
        copy_row(b, TUTTI_SPACE_DST, out);
    }
    if (b->local == 0)
        transpose(b, in, out);
    up(b, UCC_COLL_TYPE_GATHER, b->packs ? block_of(in, 0) : row_of(b, TUTTI_SPACE_SRC), in);
    across(b, UCC_COLL_TYPE_ALLTOALL, by_machine(b, out, depth), by_machine(b, in, depth));
    down(b, UCC_COLL_TYPE_SCATTER, out, b->packs ? block_of(out, 0) : row_of(b, TUTTI_SPACE_DST));
}

/* ---- The collectives on rails ---- */

/* The most that a rail takes of a vector's slice. */
static size_t share_bytes(const builder_t *b)
{
    const size_t unit  = b->call->reduction.run ? b->call->reduction.element_bytes : 1;
    const size_t count = howmany(row_bytes(b) / unit, b->rails);
    return unit * (count < GRAINED_FROM_ELEMENTS ? count : roundup(count, TUTTI_RAIL_GRAIN));
}

/* A vector's slice as a share for each rank of our machine. Those beyond the rails get none. */
static tutti_region_t shares_of(const builder_t *b, tutti_space_t space)
{
    const size_t   share = share_bytes(b), bytes = row_bytes(b);
    tutti_region_t all   = side_of(b, space).blocks ? slice_of(b, space, 0) : nothing;
    tutti_span_t  *spans = b->plan->machine_spans;
    all.block_bytes      = share;
    all.blocks           = b->layout->ranks_on[b->machine];
    if (all.blocks * share == bytes)
        return all;
    for (size_t i = 0, at = 0; i < all.blocks; at += spans[i++].bytes)
        spans[i] = (tutti_span_t){(ptrdiff_t)at, MIN(share, bytes - at)};
    all.spans = spans;
    return all;
}

/* The root's machine has the data first, and needs no way down. */
static void rails_bcast(builder_t *b)
{
    const tutti_region_t data = slice_of(b, TUTTI_SPACE_DST, 0),
                         all  = shares_of(b, TUTTI_SPACE_DST);
    const tutti_region_t own  = block_of(all, b->local);
    across(b, UCC_COLL_TYPE_BCAST, own, own);
    if (b->layout->machine_of[b->call->root] == b->machine)
        emit_part(b, TUTTI_PHASE_UP, UCC_COLL_TYPE_BCAST, local_root(b), data, data);
    else
        down(b, UCC_COLL_TYPE_ALLGATHER, own, all);
}

/* Also an allreduce. */
static void rails_reduce(builder_t *b)
{
    const tutti_region_t all = shares_of(b, TUTTI_SPACE_DST);
    tutti_region_t       sum = block_of(all, b->local);
    if (!b->call->dst.blocks)
        sum.at = stage(b, share_bytes(b)).at;
    up(b, UCC_COLL_TYPE_REDUCE_SCATTER, shares_of(b, TUTTI_SPACE_SRC), sum);
    across(b, b->call->type, sum, sum);
    if (b->call->type == UCC_COLL_TYPE_ALLREDUCE)
        down(b, UCC_COLL_TYPE_ALLGATHER, sum, all);
    else if (b->layout->machine_of[b->call->root] == b->machine)
        emit_part(b, TUTTI_PHASE_DOWN, UCC_COLL_TYPE_GATHER, local_root(b), sum, all);
}

/* The slices of all blocks, where they lie, in the order of places. */
static tutti_region_t by_place(const builder_t *b, tutti_space_t space)
{
    for (uint32_t place = 0; place < b->layout->size; place++) {
        const tutti_region_t slice    = slice_of(b, space, b->layout->rank_at[place]);
        b->plan->machine_spans[place] = (tutti_span_t){slice.at.offset, slice.block_bytes};
    }
    return (tutti_region_t){{space, 0}, 0, b->layout->size, b->plan->machine_spans};
}

/* Those of our rail, among `all`. */
static tutti_region_t on_our_rail(const builder_t *b, tutti_region_t all)
{
    for (uint32_t machine = 0; machine < b->layout->spread.machines; machine++)
        b->plan->leader_spans[machine] = all.spans[b->layout->first_place[machine] + b->local];
    return (tutti_region_t){all.at, 0, b->layout->spread.machines, b->plan->leader_spans};
}

/* Each rail gathers its own ranks' blocks. Every block goes straight to its place. */
static void rails_allgather(builder_t *b)
{
    const tutti_region_t all = by_place(b, TUTTI_SPACE_DST), ours = on_our_rail(b, all);
    across(b, UCC_COLL_TYPE_ALLGATHER, slice_of(b, TUTTI_SPACE_SRC, 0), ours);
    down(b, UCC_COLL_TYPE_ALLGATHER, ours, all);
    b->plan->phases[TUTTI_PHASE_DOWN].by_machine = true;
}

/* Each rank stages its machine's sums of its own rail's blocks. */
static void rails_reduce_scatter(builder_t *b)
{
    const tutti_region_t all   = by_place(b, TUTTI_SPACE_SRC);
    tutti_region_t       sums  = on_our_rail(b, all);
    tutti_span_t        *spans = b->plan->leader_spans;
    for (uint32_t machine = 0; machine < sums.blocks; machine++)
        spans[machine].offset = stage(b, spans[machine].bytes).at.offset;
    sums.at = nothing.at;
    if (!(b->call->type & UNEVEN_TYPES))
        sums = (tutti_region_t){sums.at, spans[0].bytes, sums.blocks, NULL};
    up(b, UCC_COLL_TYPE_REDUCE_SCATTER, all, sums);
    b->plan->phases[TUTTI_PHASE_UP].by_machine = true;
    across(b, UCC_COLL_TYPE_REDUCE_SCATTER, sums, slice_of(b, TUTTI_SPACE_DST, 0));
}

static void rails_build(builder_t *b)
{
    if (b->call->type == UCC_COLL_TYPE_BCAST)
        rails_bcast(b);
    else if (b->call->type & TUTTI_VECTOR_TYPES)
        rails_reduce(b);
    else if (b->call->reduction.run)
        rails_reduce_scatter(b);
    else
        rails_allgather(b);
}

/* ---- Whole plans ---- */

size_t tutti_hierarchy_fragments(const tutti_call_t *call, size_t slice)
{
    return call->type == UCC_COLL_TYPE_ALLTOALLV ? 1 : tutti_fragment_count(call, slice);
}

static bool needs_packing(const tutti_layout_t *layout, const tutti_call_t *call, size_t slice)
{
    const tutti_buffer_t *side = sizing_side(call);
    if (call->type & (TUTTI_VECTOR_TYPES | UCC_COLL_TYPE_BARRIER))
        return false;
    if (call->type == UCC_COLL_TYPE_ALLTOALLV || !layout->spread.consecutive)
        return true;
    for (uint32_t block = 1; side->spans && block < side->blocks; block++) {
        const tutti_span_t *before = &side->spans[block - 1];
        if (side->spans[block].offset != before->offset + (ptrdiff_t)before->bytes)
            return true;
    }
    return tutti_fragment_count(call, slice) > 1;
}

static ucc_status_t plan_reserve(tutti_hierarchy_plan_t *plan, const tutti_layout_t *layout,
                                 bool copies)
{
    const size_t size = layout->size;
    if (!plan->call_spans)
        plan->call_spans = calloc(2 * size + layout->spread.machines, sizeof(tutti_span_t));
    if (!plan->copies && copies)
        plan->copies = calloc(size, MOST_COPIES_A_RANK * sizeof(*plan->copies));
    if (!plan->call_spans || (!plan->copies && copies))
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for the plan of a call on %zu ranks",
                          size);
    plan->machine_spans = plan->call_spans + size;
    plan->leader_spans  = plan->machine_spans + size;
    return UCC_OK;
}

bool tutti_hierarchy_plan_fits(const tutti_hierarchy_plan_t *plan, const tutti_call_t *call,
                               tutti_cut_t cut)
{
    const tutti_hierarchy_shape_t *shape = &plan->shape;
    if (shape->type != call->type || shape->bytes != call->bytes || shape->root != call->root ||
        shape->in_place != call->in_place || shape->cut.slice != cut.slice ||
        shape->cut.rails != cut.rails || shape->fragment > 0)
        return false;
    return !(call->type & UNEVEN_TYPES) || memcmp(plan->call_spans, sizing_side(call)->spans,
                                                  call->size * sizeof(tutti_span_t)) == 0;
}

ucc_status_t tutti_hierarchy_plan_build(tutti_hierarchy_plan_t *plan, const tutti_layout_t *layout,
                                        const tutti_call_t *call, tutti_cut_t cut, size_t fragment)
{
    const ucc_coll_type_t type = call->type;

    builder_t          b = {.plan     = plan,
                            .layout   = layout,
                            .call     = call,
                            .slice    = cut.slice,
                            .fragment = fragment,
                            .machine  = layout->machine_of[call->rank],
                            .local    = tutti_layout_local(layout, call->rank),
                            .rails    = cut.rails,
                            .packs    = cut.rails == 1 && needs_packing(layout, call, cut.slice)};
    const ucc_status_t status =
        plan_reserve(plan, layout, b.packs || (type & TUTTI_ALLTOALL_TYPES));
    if (status != UCC_OK)
        return status;
    memset(plan->phases, 0, sizeof(plan->phases));
    plan->staging_bytes = 0;
    plan->shape =
        (tutti_hierarchy_shape_t){type, call->root, call->in_place, call->bytes, fragment, cut};
    if (type & UNEVEN_TYPES)
        memcpy(plan->call_spans, sizing_side(call)->spans, call->size * sizeof(tutti_span_t));

    if (cut.rails > 1)
        rails_build(&b);
    else if (type == UCC_COLL_TYPE_BARRIER)
        build_barrier(&b);
    else if (type == UCC_COLL_TYPE_BCAST)
        build_bcast(&b);
    else if (type & TUTTI_VECTOR_TYPES)
        build_reduce(&b);
    else if (type & (UCC_COLL_TYPE_REDUCE_SCATTER | UCC_COLL_TYPE_REDUCE_SCATTERV))
        build_reduce_scatter(&b);
    else if (type == UCC_COLL_TYPE_SCATTER)
        build_scatter(&b);
    else if (type & TUTTI_ALLTOALL_TYPES)
        build_alltoall(&b);
    else
        build_gather(&b);
    plan->staging_index = plan->staging_bytes ? fragment % TUTTI_STAGING_BUFFERS : 0;
    return UCC_OK;
}

void tutti_hierarchy_plan_free(tutti_hierarchy_plan_t *plan)
{
    free(plan->copies);
    free(plan->call_spans);
}

/* ---- Running a plan ---- */

tutti_phase_t tutti_hierarchy_next_phase(const tutti_hierarchy_progress_t *progress, bool leaders)
{
    const size_t *done    = progress->done;
    const size_t  arrived = done[progress->leads ? TUTTI_PHASE_ACROSS : TUTTI_PHASE_UP];
    if (leaders)
        return arrived < done[TUTTI_PHASE_UP] ? TUTTI_PHASE_ACROSS : TUTTI_PHASES;
    if (done[TUTTI_PHASE_UP] <
        MIN(progress->fragments, done[TUTTI_PHASE_DOWN] + TUTTI_STAGING_BUFFERS))
        return TUTTI_PHASE_UP;
    return done[TUTTI_PHASE_DOWN] < arrived ? TUTTI_PHASE_DOWN : TUTTI_PHASES;
}

/* What the part for one machine takes of a region. */
static tutti_region_t of_machine(tutti_region_t all, const tutti_layout_t *layout, uint32_t machine)
{
    if (all.blocks < layout->size)
        return block_of(all, machine);
    return (tutti_region_t){all.at, 0, layout->ranks_on[machine],
                            all.spans + layout->first_place[machine]};
}

static tutti_buffer_t buffer_at(tutti_region_t region, const tutti_call_t *call,
                                tutti_staging_t staging)
{
    const tutti_buffer_t *side   = region.at.space == TUTTI_SPACE_SRC ? &call->src : &call->dst;
    const bool            staged = region.at.space == TUTTI_SPACE_KEPT;
    return (tutti_buffer_t){(staged ? staging.base : side->base) + region.at.offset,
                            region.block_bytes, region.spans, region.blocks,
                            staged ? staging.mem_type : side->mem_type};
}

static size_t buffer_bytes(const tutti_buffer_t *buffer, uint32_t blocks)
{
    size_t bytes = 0;
    if (!buffer->spans)
        return blocks * buffer->block_bytes;
    for (uint32_t block = 0; block < blocks; block++)
        bytes += buffer->spans[block].bytes;
    return bytes;
}

void tutti_hierarchy_plan_part(const tutti_hierarchy_plan_t *plan, tutti_phase_t phase,
                               uint32_t index, const tutti_layout_t *layout,
                               const tutti_call_t *call, tutti_staging_t staging,
                               tutti_call_t *part)
{
    const tutti_phase_plan_t *step    = &plan->phases[phase];
    const uint32_t            machine = layout->machine_of[call->rank];
    const bool                leaders = phase == TUTTI_PHASE_ACROSS;

    *part = (tutti_call_t){
        .type = step->type,
        .rank = leaders ? machine : tutti_layout_local(layout, call->rank),
        .size = leaders ? layout->spread.machines : layout->ranks_on[machine],
        .root = step->root,
        .src  = buffer_at(step->by_machine ? of_machine(step->src, layout, index) : step->src, call,
                         staging),
        .dst  = buffer_at(step->by_machine ? of_machine(step->dst, layout, index) : step->dst, call,
                         staging)};
    if (leaders) {
        part->reduction = call->reduction;
        if (call->reduction.run && tutti_reduction_shrinks(&call->reduction))
            part->weights = layout->ranks_on;
    } else if (phase == TUTTI_PHASE_UP && call->reduction.run) {
        part->reduction = call->reduction;
        /* The leaders divide an average, by the whole team's size. */
        part->reduction.ranks = tutti_reduction_shrinkage(&call->reduction, part->size);
        part->scale           = call->scale;
    }

    const tutti_buffer_t *src = &part->src, *dst = &part->dst, *side = sizing_side(part);
    part->in_place = src->blocks && dst->blocks &&
                     tutti_block_at(src, src->blocks > 1 ? part->rank : 0) ==
                         tutti_block_at(dst, dst->blocks > 1 ? part->rank : 0);
    if (part->type & TUTTI_VECTOR_TYPES)
        part->bytes = side->block_bytes;
    else if (!(part->type & TUTTI_PRIVATE_TYPES))
        part->bytes = buffer_bytes(side, part->size);
}
