/* One rank's plan for one fragment of a call on many machines: copies, and parts, which are calls
 * on subteams. The fragment goes up to its machine's leader, across the leaders, and down again.
 * On rails, each of a machine's ranks takes a share of it across.
 *
 * A plan holds no address. TUTTI_SPACE_KEPT is the fragment's staging buffer. */
#ifndef TUTTI_ALGORITHMS_HIERARCHY_PLAN_H
#define TUTTI_ALGORITHMS_HIERARCHY_PLAN_H

#include "algorithms/hierarchy_cost.h"
#include "algorithms/plan.h"

/* A rail's subteam runs ACROSS, and the machine's the other two. The leaders are rail 0. */
typedef enum { TUTTI_PHASE_UP, TUTTI_PHASE_ACROSS, TUTTI_PHASE_DOWN, TUTTI_PHASES } tutti_phase_t;

/* A tutti_buffer_t, named by space and offset. */
typedef struct tutti_region {
    tutti_place_t       at;
    size_t              block_bytes;
    uint32_t            blocks;
    const tutti_span_t *spans;
} tutti_region_t;

/* A copy's kind names the spaces in which its two offsets count. An alltoallv's block travels in a
 * cell of TUTTI_CELL_BYTES, which holds its length in one byte, and then the block if that fits. */
typedef enum {
    TUTTI_COPY_PACK,        /* From the input to the staging buffer. */
    TUTTI_COPY_UNPACK,      /* From the staging buffer to the output. */
    TUTTI_COPY_PACK_CELL,   /* From the input's block for `peer` to the staging buffer. */
    TUTTI_COPY_UNPACK_CELL, /* From the staging buffer to the output's block from `peer`. */
    TUTTI_COPY_TRANSPOSE    /* Within the staging buffer: `pieces` of `bytes` each, with strides. */
} tutti_copy_kind_t;

typedef struct tutti_copy {
    tutti_copy_kind_t kind;
    uint32_t          peer;
    ptrdiff_t         to, from;
    size_t            bytes, pieces, to_stride, from_stride;
} tutti_copy_t;

typedef struct tutti_copies {
    size_t first, count; /* In the plan's `copies`. */
} tutti_copies_t;

typedef struct tutti_phase_plan {
    tutti_copies_t  before, after;
    ucc_coll_type_t type; /* Of the part between them, or 0 if the whole subteam has none. */
    uint32_t        root;
    tutti_region_t  src, dst;
    /* It has a part for each machine. One side then has a block for each place, of which a part
     * takes that machine's, and the other a block for each machine. */
    bool by_machine;
} tutti_phase_plan_t;

/* Copies need it in host memory. Plans on rails have none. */
typedef struct tutti_staging {
    char             *base;
    ucc_memory_type_t mem_type;
} tutti_staging_t;

/* All that a plan depends on, beside the spans of an allgatherv or a reduce_scatterv. */
typedef struct tutti_hierarchy_shape {
    ucc_coll_type_t type;
    uint32_t        root;
    bool            in_place;
    size_t          bytes, fragment;
    tutti_cut_t     cut;
} tutti_hierarchy_shape_t;

/* It starts out zeroed, serves one rank of one team, and keeps its memory from build to build. */
typedef struct tutti_hierarchy_plan {
    tutti_phase_plan_t      phases[TUTTI_PHASES];
    size_t                  staging_bytes; /* No later fragment needs more. */
    unsigned                staging_index; /* Which of the TUTTI_STAGING_BUFFERS it uses. */
    tutti_copy_t           *copies;
    tutti_span_t           *machine_spans, *leader_spans; /* Of the parts on each subteam. */
    tutti_span_t           *call_spans;                   /* Those that it was built for. */
    tutti_hierarchy_shape_t shape;
} tutti_hierarchy_plan_t;

/* How many fragments have ended each phase on this rank. */
typedef struct tutti_hierarchy_progress {
    size_t fragments, done[TUTTI_PHASES];
    bool   leads; /* It is on one of the call's rails. */
} tutti_hierarchy_progress_t;

size_t tutti_hierarchy_fragments(const tutti_call_t *call, size_t slice);

/* Whether `plan`, as last built, serves as that of the call's first fragment. */
bool         tutti_hierarchy_plan_fits(const tutti_hierarchy_plan_t *plan, const tutti_call_t *call,
                                       tutti_cut_t cut);
ucc_status_t tutti_hierarchy_plan_build(tutti_hierarchy_plan_t *plan, const tutti_layout_t *layout,
                                        const tutti_call_t *call, tutti_cut_t cut, size_t fragment);
void         tutti_hierarchy_plan_free(tutti_hierarchy_plan_t *plan);

/* The phase that an idle subteam starts now, for fragment `done[phase]`, or TUTTI_PHASES. Whatever
 * the timing, all ranks of a subteam start the same phases in the same order. */
tutti_phase_t tutti_hierarchy_next_phase(const tutti_hierarchy_progress_t *progress, bool leaders);

static inline uint32_t tutti_hierarchy_plan_parts(const tutti_hierarchy_plan_t *plan,
                                                  tutti_phase_t phase, const tutti_layout_t *layout)
{
    return plan->phases[phase].by_machine ? layout->spread.machines : plan->phases[phase].type != 0;
}

/* One of the calls that a phase makes on its subteam, all but its `seq` and `check`. */
void tutti_hierarchy_plan_part(const tutti_hierarchy_plan_t *plan, tutti_phase_t phase,
                               uint32_t index, const tutti_layout_t *layout,
                               const tutti_call_t *call, tutti_staging_t staging,
                               tutti_call_t *part);

#endif
