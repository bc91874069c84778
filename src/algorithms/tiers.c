/* Describes each tier's call, and moves blocks between the order of ranks and that of places.
 *
 * A fragment's slices lie on a shelf, back to back in the order of places. That is scratch memory,
 * unless the caller's buffer is laid out so already. */
#include "algorithms/tiers.h"

#include "algorithms/plan.h"
#include "utils/reductions.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define COLLECTS   (UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLGATHERV | UCC_COLL_TYPE_GATHER)
#define LONG_BLOCK UINT8_MAX /* In place of a cell's length. */

typedef struct fragment {
    const tutti_tiers_t  *tiers;
    const tutti_layout_t *layout;
    const tutti_call_t   *call;
    size_t                start; /* Within each block. */
    char                 *slot;
} fragment_t;

static fragment_t fragment_at(const tutti_tiers_t *tiers, size_t index)
{
    return (fragment_t){tiers, tiers->layout, tiers->call, index * tiers->slice,
                        tiers->scratch.base + index % TUTTI_TIER_SLOTS * tiers->slot_bytes};
}

/* ---- Sizes ---- */

/* The side that gives the size of each rank's block. Away from a root, it has one for all. */
static const tutti_buffer_t *sizing_side(const tutti_call_t *call)
{
    return call->dst.blocks > call->src.blocks ? &call->dst : &call->src;
}

static size_t slice_bytes(const fragment_t *f, size_t block_bytes)
{
    return block_bytes > f->start ? MIN(block_bytes - f->start, f->tiers->slice) : 0;
}

static bool is_uneven(const tutti_call_t *call)
{
    return call->type & (UCC_COLL_TYPE_ALLGATHERV | UCC_COLL_TYPE_REDUCE_SCATTERV);
}

/* Of the slices at places [first, end). */
static size_t places_bytes(const fragment_t *f, uint32_t first, uint32_t end)
{
    const tutti_buffer_t *side = sizing_side(f->call);
    if (f->call->type == UCC_COLL_TYPE_ALLTOALLV)
        return (end - first) * TUTTI_CELL_BYTES;
    if (!is_uneven(f->call))
        return (end - first) * slice_bytes(f, side->block_bytes);
    size_t bytes = 0;
    for (uint32_t place = first; place < end; place++)
        bytes += slice_bytes(f, tutti_block_bytes(side, f->layout->rank_at[place]));
    return bytes;
}

/* ---- Buffers ---- */

static tutti_buffer_t one_block(char *base, size_t bytes, ucc_memory_type_t mem_type)
{
    return (tutti_buffer_t){base, bytes, NULL, 1, mem_type};
}

static tutti_buffer_t block_of(const tutti_buffer_t *buffer, uint32_t block)
{
    return one_block(tutti_block_at(buffer, block), tutti_block_bytes(buffer, block),
                     buffer->mem_type);
}

static tutti_buffer_t slice_of(const fragment_t *f, const tutti_buffer_t *side, uint32_t block)
{
    const size_t bytes = slice_bytes(f, tutti_block_bytes(side, block));
    return one_block(tutti_block_at(side, block) + (bytes ? f->start : 0), bytes, side->mem_type);
}

static tutti_buffer_t scratch_shelf(const fragment_t *f)
{
    const uint32_t places = f->call->type & TUTTI_VECTOR_TYPES ? 1 : f->layout->size;
    return one_block(f->slot, places_bytes(f, 0, places), UCC_MEMORY_TYPE_HOST);
}

static tutti_buffer_t shelf_for(const fragment_t *f, const tutti_buffer_t *side)
{
    if ((f->call->type & TUTTI_VECTOR_TYPES) && side->blocks)
        return slice_of(f, side, 0);
    if (f->tiers->sorted && side->blocks == f->layout->size)
        return one_block(tutti_block_at(side, 0), places_bytes(f, 0, side->blocks), side->mem_type);
    return scratch_shelf(f);
}

/* The shelf's slices of our machine's ranks. */
static tutti_buffer_t by_neighbour(const fragment_t *f, tutti_buffer_t shelf)
{
    const uint32_t first = f->layout->first_place[f->tiers->machine];
    shelf.base += places_bytes(f, 0, first);
    shelf.blocks      = tutti_layout_ranks_on(f->layout, f->tiers->machine);
    shelf.block_bytes = places_bytes(f, first, first + 1);
    if (is_uneven(f->call)) {
        ptrdiff_t at = 0;
        for (uint32_t i = 0; i < shelf.blocks; i++) {
            f->tiers->near_spans[i] = (tutti_span_t){at, places_bytes(f, first + i, first + i + 1)};
            at += (ptrdiff_t)f->tiers->near_spans[i].bytes;
        }
        shelf.spans = f->tiers->near_spans;
    }
    return shelf;
}

/* A shelf with `rows` slices for each place, as one block for each machine. */
static tutti_buffer_t by_machine(const fragment_t *f, tutti_buffer_t shelf, uint32_t rows)
{
    const tutti_layout_t *layout = f->layout;
    shelf.blocks                 = layout->spread.machines;
    shelf.block_bytes            = rows * places_bytes(f, 0, layout->spread.most);
    if (is_uneven(f->call) || (uint64_t)shelf.blocks * layout->spread.most != layout->size) {
        ptrdiff_t at = 0;
        for (uint32_t i = 0; i < shelf.blocks; i++) {
            f->tiers->far_spans[i] = (tutti_span_t){
                at, rows * places_bytes(f, layout->first_place[i], layout->first_place[i + 1])};
            at += (ptrdiff_t)f->tiers->far_spans[i].bytes;
        }
        shelf.spans = f->tiers->far_spans;
    }
    return shelf;
}

/* ---- Copies ---- */

static ucc_status_t block_copy(tutti_buffer_t to, tutti_buffer_t from)
{
    return from.block_bytes
               ? tutti_mem_copy(to.base, to.mem_type, from.base, from.mem_type, from.block_bytes)
               : UCC_OK;
}

/* An alltoallv's block travels in a cell: one byte for its length, and the block if that fits. */
static ucc_status_t cell_copy(const fragment_t *f, char *cell, uint32_t peer, bool packs)
{
    /* The block shrinks to what has come, so that the plan for long blocks leaves it out. */
    if (!packs && f->call->dst_is_room && (uint8_t)*cell != LONG_BLOCK &&
        (uint8_t)*cell < f->call->dst.spans[peer].bytes)
        ((tutti_span_t *)f->call->dst.spans)[peer].bytes = (uint8_t)*cell;
    const tutti_buffer_t block  = block_of(packs ? &f->call->src : &f->call->dst, peer);
    const bool           fits   = block.block_bytes < TUTTI_CELL_BYTES;
    const uint8_t        length = fits ? (uint8_t)block.block_bytes : LONG_BLOCK;
    const tutti_buffer_t body   = one_block(cell + 1, block.block_bytes, UCC_MEMORY_TYPE_HOST);
    if (packs) {
        memset(cell, 0, TUTTI_CELL_BYTES);
        *cell = (char)length;
    } else if ((uint8_t)*cell != length) {
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "alltoallv: rank %u expects %zu bytes from rank %u, which sends %s%u",
                          f->call->rank, block.block_bytes, peer,
                          (uint8_t)*cell == LONG_BLOCK ? "at least " : "",
                          (unsigned)MIN((uint8_t)*cell, TUTTI_CELL_BYTES));
    }
    if (!fits)
        return UCC_OK;
    return packs ? block_copy(body, block) : block_copy(block, body);
}

/* From the caller's input to a scratch shelf, or from there to the output. */
static ucc_status_t shelf_copy(const fragment_t *f, char *at, bool packs)
{
    const tutti_buffer_t *side   = packs ? &f->call->src : &f->call->dst;
    ucc_status_t          status = UCC_OK;
    for (uint32_t place = 0; place < f->layout->size && status == UCC_OK; place++) {
        const uint32_t       rank = f->layout->rank_at[place];
        const tutti_buffer_t held =
            one_block(at, places_bytes(f, place, place + 1), UCC_MEMORY_TYPE_HOST);
        if (f->call->type == UCC_COLL_TYPE_ALLTOALLV)
            status = cell_copy(f, at, rank, packs);
        else if (packs)
            status = block_copy(held, slice_of(f, side, rank));
        else
            status = block_copy(slice_of(f, side, rank), held);
        at += held.block_bytes;
    }
    return status;
}

/* An alltoall's slot has two halves. In each, a leader has a shelf for each of its ranks. */
static tutti_buffer_t table(const fragment_t *f, unsigned half)
{
    return (tutti_buffer_t){
        f->slot + half * (f->tiers->slot_bytes / 2), places_bytes(f, 0, f->layout->size), NULL,
        tutti_layout_ranks_on(f->layout, f->tiers->machine), UCC_MEMORY_TYPE_HOST};
}

/* From [sender][place] to [machine][sender][its rank]. */
static void table_sort_out(const fragment_t *f)
{
    const tutti_buffer_t from = table(f, 0);
    const size_t         unit = places_bytes(f, 0, 1);
    char                *to   = table(f, 1).base;
    for (uint32_t machine = 0; machine < f->layout->spread.machines; machine++) {
        const size_t offset = f->layout->first_place[machine] * unit;
        const size_t bytes  = tutti_layout_ranks_on(f->layout, machine) * unit;
        for (uint32_t sender = 0; sender < from.blocks; sender++)
            to = mempcpy(to, tutti_block_at(&from, sender) + offset, bytes);
    }
}

/* From [place][receiver] to [receiver][place]. */
static void table_sort_in(const fragment_t *f)
{
    const tutti_buffer_t to   = table(f, 1);
    const size_t         unit = places_bytes(f, 0, 1);
    const char          *from = table(f, 0).base;
    for (uint32_t place = 0; place < f->layout->size; place++) {
        for (uint32_t receiver = 0; receiver < to.blocks; receiver++, from += unit)
            memcpy(tutti_block_at(&to, receiver) + place * unit, from, unit);
    }
}

/* ---- The tiers ---- */

static const tutti_buffer_t nothing = {.mem_type = UCC_MEMORY_TYPE_HOST};

static void part_set(tutti_call_t *part, ucc_coll_type_t type, tutti_buffer_t src,
                     tutti_buffer_t dst)
{
    part->type = type;
    part->src  = src;
    part->dst  = dst;
}

/* Each of these collectives has its v-form in the next bit. */
static ucc_coll_type_t form_for(ucc_coll_type_t type, tutti_buffer_t blocks)
{
    return blocks.spans ? type << 1 : type;
}

static void part_gather(tutti_call_t *part, tutti_buffer_t own, tutti_buffer_t all)
{
    part_set(part, form_for(UCC_COLL_TYPE_GATHER, all), own,
             part->rank == part->root ? all : nothing);
}

static void part_scatter(tutti_call_t *part, tutti_buffer_t all, tutti_buffer_t own)
{
    part_set(part, form_for(UCC_COLL_TYPE_SCATTER, all), part->rank == part->root ? all : nothing,
             own);
}

/* The root's number on our machine: 0 if it is the leader, or is elsewhere. */
static uint32_t root_nearby(const fragment_t *f)
{
    const uint32_t root = f->call->root;
    return f->layout->machine_of[root] == f->tiers->machine ? tutti_layout_local(f->layout, root)
                                                            : 0;
}

/* The shelf goes from the root up to its leader, or down from there. */
static void part_hand_over(const fragment_t *f, tutti_call_t *part, tutti_buffer_t shelf, bool up)
{
    const uint32_t root = root_nearby(f);
    if (root == 0)
        return;
    const tutti_buffer_t own =
        one_block(shelf.base, part->rank == root ? shelf.block_bytes : 0, shelf.mem_type);
    for (uint32_t i = 0; i < part->size; i++)
        f->tiers->near_spans[i] = (tutti_span_t){0, i == root ? shelf.block_bytes : 0};
    shelf.blocks = part->size;
    shelf.spans  = f->tiers->near_spans;
    if (up)
        part_gather(part, own, shelf);
    else
        part_scatter(part, shelf, own);
}

static void part_up(const fragment_t *f, tutti_call_t *part)
{
    const tutti_call_t *call = f->call;
    if (call->type == UCC_COLL_TYPE_BARRIER) {
        part->type = UCC_COLL_TYPE_FANIN;
    } else if (call->type == UCC_COLL_TYPE_BCAST) {
        if ((part->root = root_nearby(f)))
            part_set(part, call->type, shelf_for(f, &call->dst), shelf_for(f, &call->dst));
    } else if (call->type == UCC_COLL_TYPE_SCATTER) {
        part_hand_over(f, part, shelf_for(f, &call->src), true);
    } else if (call->type & COLLECTS) {
        part_gather(part, slice_of(f, &call->src, 0), by_neighbour(f, shelf_for(f, &call->dst)));
    } else if (call->type & TUTTI_ALLTOALL_TYPES) {
        part_gather(part, shelf_for(f, &call->src), table(f, 0));
    } else {
        const tutti_buffer_t sum =
            call->type & TUTTI_VECTOR_TYPES ? shelf_for(f, &call->dst) : scratch_shelf(f);
        part_set(part, UCC_COLL_TYPE_REDUCE, shelf_for(f, &call->src),
                 part->rank == 0 ? sum : nothing);
        part->reduction = call->reduction;
        /* The leaders divide an average, by the whole team's size. */
        part->reduction.ranks = tutti_reduction_shrinkage(&call->reduction, part->size);
        part->scale           = call->scale;
    }
}

static void part_across(const fragment_t *f, tutti_call_t *part)
{
    const tutti_call_t *call = f->call;
    part->root               = f->layout->machine_of[call->root];
    part->reduction          = call->reduction;
    if (call->reduction.run && tutti_reduction_shrinks(&call->reduction))
        part->weights = f->layout->ranks_on;
    if (call->type == UCC_COLL_TYPE_BARRIER) {
        part->type = call->type;
    } else if (call->type & TUTTI_VECTOR_TYPES) {
        const tutti_buffer_t shelf = shelf_for(f, &call->dst);
        const bool           ends  = call->type == UCC_COLL_TYPE_REDUCE && part->rank != part->root;
        part_set(part, call->type, shelf, ends ? nothing : shelf);
    } else if (call->type == UCC_COLL_TYPE_SCATTER) {
        const tutti_buffer_t all = by_machine(f, shelf_for(f, &call->src), 1);
        part_scatter(part, all, block_of(&all, part->rank));
    } else if (call->type & COLLECTS) {
        const tutti_buffer_t all = by_machine(f, shelf_for(f, &call->dst), 1);
        if (call->type == UCC_COLL_TYPE_GATHER)
            part_gather(part, block_of(&all, part->rank), all);
        else
            part_set(part, form_for(UCC_COLL_TYPE_ALLGATHER, all), block_of(&all, part->rank), all);
    } else if (call->type & TUTTI_ALLTOALL_TYPES) {
        const tutti_buffer_t out = by_machine(f, table(f, 1), table(f, 1).blocks);
        tutti_buffer_t       in  = out;
        in.base                  = table(f, 0).base;
        table_sort_out(f);
        part_set(part, form_for(UCC_COLL_TYPE_ALLTOALL, out), out, in);
    } else {
        const tutti_buffer_t all = by_machine(f, scratch_shelf(f), 1);
        part_set(part, form_for(UCC_COLL_TYPE_REDUCE_SCATTER, all), all,
                 block_of(&all, part->rank));
    }
}

static void part_down(const fragment_t *f, tutti_call_t *part)
{
    const tutti_call_t *call = f->call;
    if (call->type == UCC_COLL_TYPE_BARRIER) {
        part->type = UCC_COLL_TYPE_FANOUT;
    } else if (call->type & (UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_GATHER)) {
        part_hand_over(f, part, shelf_for(f, &call->dst), false);
    } else if (call->type & (TUTTI_VECTOR_TYPES | COLLECTS)) {
        if (call->type != UCC_COLL_TYPE_BCAST || root_nearby(f) == 0)
            part_set(part, UCC_COLL_TYPE_BCAST, shelf_for(f, &call->dst), shelf_for(f, &call->dst));
    } else if (call->type & TUTTI_ALLTOALL_TYPES) {
        const tutti_buffer_t all = table(f, 1);
        if (part->rank == 0)
            table_sort_in(f);
        part_scatter(part, all, f->tiers->sorted ? shelf_for(f, &call->dst) : block_of(&all, 0));
    } else {
        const tutti_buffer_t shelf =
            call->reduction.run ? scratch_shelf(f) : shelf_for(f, &call->src);
        part_scatter(part, by_neighbour(f, shelf), slice_of(f, &call->dst, 0));
    }
}

/* What follows from a part's type and buffers. */
static void part_complete(tutti_call_t *part)
{
    const tutti_buffer_t *src = &part->src, *dst = &part->dst, *side = sizing_side(part);
    part->in_place = src->blocks && dst->blocks &&
                     tutti_block_at(src, src->blocks > 1 ? part->rank : 0) ==
                         tutti_block_at(dst, dst->blocks > 1 ? part->rank : 0);
    if (part->type & TUTTI_VECTOR_TYPES)
        part->bytes = side->block_bytes;
    else if (!(part->type & TUTTI_PRIVATE_TYPES))
        part->bytes = side->spans ? (size_t)side->spans[part->size - 1].offset +
                                        side->spans[part->size - 1].bytes
                                  : part->size * side->block_bytes;
}

static bool needs_shelving(const tutti_tiers_t *tiers, const tutti_buffer_t *side)
{
    return !tiers->sorted && side->blocks == tiers->layout->size;
}

ucc_status_t tutti_tiers_part(tutti_tiers_t *tiers, tutti_tier_t tier, size_t fragment,
                              tutti_call_t *part)
{
    const fragment_t f = fragment_at(tiers, fragment);
    *part              = (tutti_call_t){.rank = tiers->local,
                                        .size = tutti_layout_ranks_on(tiers->layout, tiers->machine),
                                        .src  = nothing,
                                        .dst  = nothing};
    if (tier == TUTTI_TIER_ACROSS) {
        part->rank = tiers->machine;
        part->size = tiers->layout->spread.machines;
        part_across(&f, part);
    } else if (tier == TUTTI_TIER_UP) {
        part_up(&f, part);
    } else {
        part_down(&f, part);
    }
    part_complete(part);
    return tier == TUTTI_TIER_UP && needs_shelving(tiers, &tiers->call->src)
               ? shelf_copy(&f, f.slot, true)
               : UCC_OK;
}

ucc_status_t tutti_tiers_deliver(const tutti_tiers_t *tiers, size_t fragment)
{
    const fragment_t f = fragment_at(tiers, fragment);
    if (!needs_shelving(tiers, &tiers->call->dst))
        return UCC_OK;
    return shelf_copy(&f, tiers->call->type & TUTTI_ALLTOALL_TYPES ? table(&f, 1).base : f.slot,
                      false);
}

/* ---- Whole calls ---- */

static bool lies_in_a_row(const tutti_buffer_t *side)
{
    for (uint32_t block = 1; side->spans && block < side->blocks; block++) {
        const tutti_span_t *before = &side->spans[block - 1];
        if (side->spans[block].offset != before->offset + (ptrdiff_t)before->bytes)
            return false;
    }
    return true;
}

size_t tutti_tiers_fragments(const tutti_call_t *call, size_t slice)
{
    return call->type == UCC_COLL_TYPE_ALLTOALLV ? 1 : tutti_fragment_count(call, slice);
}

ucc_status_t tutti_tiers_begin(tutti_tiers_t *tiers, const tutti_call_t *call, size_t slice)
{
    const bool in_cells = call->type == UCC_COLL_TYPE_ALLTOALLV;
    tiers->call         = call;
    tiers->slice        = slice;
    tiers->fragments    = tutti_tiers_fragments(call, slice);
    tiers->machine      = tiers->layout->machine_of[call->rank];
    tiers->local        = tutti_layout_local(tiers->layout, call->rank);
    tiers->sorted       = tiers->layout->spread.consecutive && tiers->fragments == 1 && !in_cells &&
                    lies_in_a_row(sizing_side(call));

    const fragment_t first = {tiers, tiers->layout, call, 0, NULL};
    size_t           bytes = roundup(scratch_shelf(&first).block_bytes, _Alignof(max_align_t));
    if (call->type & (UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_BCAST))
        bytes = 0;
    else if (call->type & TUTTI_ALLTOALL_TYPES)
        bytes *= 2 * (size_t)(tiers->local ? 1 : tiers->layout->spread.most);
    tiers->slot_bytes = bytes;
    return tutti_scratch_reserve(&tiers->scratch,
                                 MAX(bytes * MIN(tiers->fragments, TUTTI_TIER_SLOTS), 1));
}

ucc_status_t tutti_tiers_init(tutti_tiers_t *tiers, const tutti_layout_t *layout)
{
    tutti_span_t *spans = calloc(layout->spread.most + layout->spread.machines, sizeof(*spans));
    if (!spans)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a team's hierarchy");
    *tiers = (tutti_tiers_t){
        .layout = layout, .near_spans = spans, .far_spans = spans + layout->spread.most};
    tutti_scratch_join();
    return UCC_OK;
}

void tutti_tiers_free(tutti_tiers_t *tiers)
{
    tutti_scratch_free(&tiers->scratch);
    tutti_scratch_leave();
    free(tiers->near_spans);
}
