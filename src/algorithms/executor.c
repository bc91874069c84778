/* Runs a call's fragments, each as a plan. Fragment f goes on lane f % lanes, and the lanes advance
 * on their own, so one fragment's sums and copies overlap another's messages. The newest fragments
 * only post their early receives, which so are there before a peer that is ahead of us sends. */
#include "algorithms/executor.h"

#include "algorithms/method.h"
#include "algorithms/scratch.h"
#include "utils/reductions.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define RECIPES         8
#define MOST_KEPT_STEPS 1024
/* Above this, the host's memory component copies faster than glibc. */
#define SHORT_COPY_BYTES 2048
/* A shorter message is copied once more in less time than its receive would hold up our sends. */
#define EARLY_BYTES ((size_t)16 << 10)
/* A lane that only sends waits for its receivers after so many bytes. UCX sends such a message
 * through a buffer of its own: over TCP, a bcast of 1 MiB takes a third longer if all are so. */
#define PACE_BYTES ((size_t)1 << 20)

typedef struct flight {
    tutti_message_t message;
    uint32_t        peer;
    bool            unjudged; /* A receive that the wire has yet to accept. */
    bool            moot;     /* One that we have cancelled, since its block has ended earlier. */
} flight_t;

typedef struct lane {
    const tutti_step_t *next, *end; /* `next` is NULL between fragments. */
    const tutti_plan_t *plan;
    size_t              fragment;
    char               *bases[TUTTI_SPACE_NONE];
    flight_t           *flights; /* Those from `landed` to `posted` may be under way, */
    size_t              landed, posted, flights_room;
    size_t              early; /* and so may early receives before this one. */
    tutti_scratch_t     scratch;
    tutti_plan_t        built;
} lane_t;

/* Which ranks of which layout a grouped reduction spans. It is all zero for any other call. */
typedef struct placement {
    uint64_t layout;
    uint32_t first;
    int32_t  stride;
} placement_t;

/* All that a call's choice depends on and, where it has no spans or weights, its plan. */
typedef struct shape {
    size_t                   bytes, src_bytes, dst_bytes, element_bytes;
    placement_t              placement;
    const tutti_algorithm_t *algorithm;
    uint32_t                 radix, type, rank, size, root, sharing;
    uint16_t                 net, lanes, traits, spans;
} shape_t;

typedef struct recipe {
    shape_t          shape;
    tutti_estimate_t estimate;
    bool             spans_machines, in_stages;
    bool             planned; /* `plan` is the whole call's. */
    tutti_plan_t     plan;
} recipe_t;

struct tutti_executor {
    const tutti_call_t *call;
    const tutti_wire_t *wire; /* NULL once the call's messages are cancelled. */
    recipe_t           *recipe;
    size_t              fragments;
    unsigned            lane_count, oldest_recipe;
    const void        **inputs;
    size_t              inputs_room;
    size_t  *sent; /* By peer, once one has sent less than its room: how much, or SIZE_MAX. */
    lane_t   lanes[TUTTI_MAX_LANES];
    recipe_t recipes[RECIPES];
    tutti_builder_t builder;
    tutti_layout_t  subset;    /* The layout of the last active set that needed one, */
    placement_t     subset_of; /* and which that was. */
};

tutti_executor_t *tutti_executor_create(void)
{
    tutti_executor_t *executor = calloc(1, sizeof(*executor));
    if (!executor)
        return NULL;
    executor->recipe = executor->recipes;
    tutti_scratch_join();
    return executor;
}

void tutti_executor_destroy(tutti_executor_t *executor)
{
    if (!executor)
        return;
    for (unsigned i = 0; i < TUTTI_MAX_LANES; i++) {
        free(executor->lanes[i].flights);
        tutti_scratch_free(&executor->lanes[i].scratch);
        tutti_plan_free(&executor->lanes[i].built);
    }
    for (unsigned i = 0; i < RECIPES; i++)
        tutti_plan_free(&executor->recipes[i].plan);
    tutti_builder_free(&executor->builder);
    tutti_layout_free(&executor->subset);
    free((void *)executor->inputs);
    free(executor->sent);
    free(executor);
    tutti_scratch_leave();
}

/* ---- From a call to its plans ---- */

static bool is_off_wire(const tutti_wire_t *wire, const tutti_buffer_t *buffer)
{
    return wire->stage_all || !(wire->mem_types & UCC_BIT(buffer->mem_type));
}

static bool is_users_reduction(const tutti_call_t *call)
{
    return call->reduction.run &&
           (call->reduction.datatype & UCC_DATATYPE_CLASS_MASK) == UCC_DATATYPE_GENERIC;
}

static bool is_grouped(const tutti_call_t *call)
{
    return call->reduction.run && tutti_reduction_is_grouped(&call->reduction);
}

tutti_problem_t tutti_executor_problem(const tutti_call_t *call, const tutti_wire_t *wire)
{
    tutti_problem_t problem = {.type  = call->type,
                               .size  = call->size,
                               .bytes = call->bytes,
                               .element_bytes =
                                   call->reduction.run ? call->reduction.element_bytes : 1,
                               .net           = wire->net,
                               .lanes         = wire->lanes,
                               .in_rank_order = is_users_reduction(call),
                               .sharing       = wire->sharing};
    if ((problem.grouped = is_grouped(call))) {
        problem.shrinks  = call->weights != NULL;
        problem.widening = tutti_reduction_widening(&call->reduction);
        problem.spread   = wire->net == TUTTI_NET_SHARED_MEMORY
                               ? (tutti_spread_t){1, call->size, true}
                               : (tutti_spread_t){call->size, 1, true};
    }
    return problem;
}

static placement_t placement_of(const tutti_call_t *call, const tutti_wire_t *wire)
{
    return wire->layout && is_grouped(call)
               ? (placement_t){wire->layout->id, wire->first, wire->stride}
               : (placement_t){0};
}

/* The layout of the call's own ranks. NULL, with a line, if memory runs out. */
static const tutti_layout_t *layout_find(tutti_executor_t *executor)
{
    const tutti_wire_t *wire      = executor->wire;
    const uint32_t      size      = executor->call->size;
    const placement_t   placement = placement_of(executor->call, wire);
    if (size == wire->layout->size && wire->stride == 1)
        return wire->layout;
    if (size == executor->subset.size &&
        memcmp(&placement, &executor->subset_of, sizeof(placement)) == 0)
        return &executor->subset;
    tutti_layout_free(&executor->subset);
    executor->subset    = (tutti_layout_t){0};
    executor->subset_of = placement;
    return tutti_layout_init_subset(&executor->subset, wire->layout, wire->first, wire->stride,
                                    size) == UCC_OK
               ? &executor->subset
               : NULL;
}

/* What a plan depends on of a reduction, in 6 bits. */
static unsigned reduction_traits(const tutti_call_t *call)
{
    const unsigned scaled = call->scale.run != NULL;
    if (!is_grouped(call))
        return scaled;
    return scaled | tutti_reduction_shrinks(&call->reduction) << 1 | (call->weights != NULL) << 2 |
           tutti_reduction_widening(&call->reduction) << 3;
}

static shape_t shape_of(const tutti_call_t *call, const tutti_wire_t *wire, tutti_choice_t choice)
{
    const unsigned traits =
        call->in_place | is_users_reduction(call) << 1 | is_off_wire(wire, &call->src) << 2 |
        is_off_wire(wire, &call->dst) << 3 | (call->src.mem_type == UCC_MEMORY_TYPE_HOST) << 4 |
        (call->dst.mem_type == UCC_MEMORY_TYPE_HOST) << 5 | reduction_traits(call) << 6;
    return (shape_t){.bytes         = call->bytes,
                     .src_bytes     = call->src.blocks ? call->src.block_bytes : 0,
                     .dst_bytes     = call->dst.blocks ? call->dst.block_bytes : 0,
                     .element_bytes = call->reduction.run ? call->reduction.element_bytes : 1,
                     .placement     = placement_of(call, wire),
                     .algorithm     = choice.algorithm,
                     .radix         = choice.radix,
                     .type          = call->type,
                     .rank          = call->rank,
                     .size          = call->size,
                     .root          = call->root,
                     .sharing       = wire->sharing,
                     .net           = (uint16_t)wire->net,
                     .lanes         = (uint16_t)wire->lanes,
                     .traits        = (uint16_t)traits,
                     .spans         = call->src.spans || call->dst.spans || call->weights};
}

/* NULL, with a line, if memory runs out. */
static recipe_t *recipe_find(tutti_executor_t *executor, tutti_choice_t choice)
{
    const tutti_call_t *call  = executor->call;
    const shape_t       shape = shape_of(call, executor->wire, choice);
    if (memcmp(&executor->recipe->shape, &shape, sizeof(shape)) == 0)
        return executor->recipe;
    for (unsigned i = 0; i < RECIPES; i++) {
        if (memcmp(&executor->recipes[i].shape, &shape, sizeof(shape)) == 0)
            return &executor->recipes[i];
    }
    tutti_problem_t problem = tutti_executor_problem(call, executor->wire);
    if (shape.placement.layout) {
        const tutti_layout_t *layout = layout_find(executor);
        if (!layout)
            return NULL;
        problem.spread  = layout->spread;
        problem.shrinks = tutti_reduction_shrinks(&call->reduction);
    }
    recipe_t *recipe       = &executor->recipes[executor->oldest_recipe++ % RECIPES];
    recipe->shape          = shape;
    recipe->estimate       = tutti_cost_choose(&problem, choice);
    recipe->spans_machines = problem.spread.machines > 1;
    recipe->in_stages      = tutti_cost_in_stages(&problem, recipe->estimate.choice);
    recipe->planned        = false;
    return recipe;
}

static ucc_status_t lane_plan(tutti_executor_t *executor, lane_t *lane)
{
    const tutti_call_t   *call   = executor->call;
    recipe_t             *recipe = executor->recipe;
    const tutti_choice_t  choice = recipe->estimate.choice;
    const tutti_layout_t *layout = recipe->in_stages ? layout_find(executor) : NULL;
    if (recipe->in_stages && !layout)
        return UCC_ERR_NO_MEMORY;
    const tutti_fragment_t fragment = {.call           = call,
                                       .slice          = recipe->estimate.slice,
                                       .index          = lane->fragment,
                                       .radix          = choice.radix,
                                       .least_bytes    = executor->wire->least_bytes,
                                       .early_bytes    = EARLY_BYTES,
                                       .spans_machines = recipe->spans_machines,
                                       .layout         = layout,
                                       .off_wire       = {is_off_wire(executor->wire, &call->src),
                                                          is_off_wire(executor->wire, &call->dst)}};
    const ucc_status_t     status   = tutti_plan_build(&executor->builder, &lane->built,
                                                       choice.algorithm->method->build, &fragment);
    if (status == UCC_OK && executor->fragments == 1 && !recipe->shape.spans &&
        lane->built.steps.count <= MOST_KEPT_STEPS) {
        const tutti_plan_t stale = recipe->plan;
        recipe->plan             = lane->built;
        recipe->planned          = true;
        lane->built              = stale;
    }
    return status;
}

static size_t flights_needed(const tutti_plan_t *plan)
{
    return plan->early_end + plan->most_messages;
}

/* Makes room for the plan's messages and for its widest reduction. */
static ucc_status_t lane_widen(tutti_executor_t *executor, lane_t *lane, const tutti_plan_t *plan)
{
    const size_t flights = MAX(flights_needed(plan), lane->flights_room) + 1;
    const size_t inputs  = MAX(plan->most_inputs, executor->inputs_room) + 1;
    flight_t    *wider   = calloc(flights, sizeof(*wider));
    const void **list    = (const void **)calloc(inputs, sizeof(*list));
    if (!wider || !list) {
        free(wider);
        free((void *)list);
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for %zu messages", flights);
    }
    free(lane->flights);
    free((void *)executor->inputs);
    lane->flights         = wider;
    lane->flights_room    = flights;
    executor->inputs      = list;
    executor->inputs_room = inputs;
    return UCC_OK;
}

static ucc_status_t lane_load(tutti_executor_t *executor, lane_t *lane)
{
    static const tutti_step_t no_steps[1];
    const recipe_t           *recipe = executor->recipe;
    ucc_status_t              status;
    if (!recipe->planned && (status = lane_plan(executor, lane)) != UCC_OK)
        return status;

    const tutti_plan_t *plan  = recipe->planned ? &recipe->plan : &lane->built;
    const size_t        bytes = MAX(plan->kept_bytes + plan->round_bytes, 1);
    if ((flights_needed(plan) > lane->flights_room || plan->most_inputs > executor->inputs_room) &&
        (status = lane_widen(executor, lane, plan)) != UCC_OK)
        return status;
    if (bytes > lane->scratch.bytes &&
        (status = tutti_scratch_reserve(&lane->scratch, bytes)) != UCC_OK)
        return status;

    lane->plan                     = plan;
    lane->next                     = plan->steps.count ? plan->steps.items : no_steps;
    lane->end                      = lane->next + plan->steps.count;
    lane->bases[TUTTI_SPACE_SRC]   = executor->call->src.base;
    lane->bases[TUTTI_SPACE_DST]   = executor->call->dst.base;
    lane->bases[TUTTI_SPACE_KEPT]  = lane->scratch.base;
    lane->bases[TUTTI_SPACE_ROUND] = lane->scratch.base + plan->kept_bytes;
    return UCC_OK;
}

/* ---- Steps ---- */

static char *address_of(const lane_t *lane, tutti_place_t place)
{
    return lane->bases[place.space] + place.offset;
}

static ucc_memory_type_t mem_type_of(const tutti_call_t *call, tutti_place_t place)
{
    return place.space == TUTTI_SPACE_SRC   ? call->src.mem_type
           : place.space == TUTTI_SPACE_DST ? call->dst.mem_type
                                            : UCC_MEMORY_TYPE_HOST;
}

static bool lane_paces(const tutti_executor_t *executor, const lane_t *lane)
{
    if (!(executor->call->type & TUTTI_ONE_WAY_TYPES))
        return false;
    if (lane->fragment + executor->lane_count >= executor->fragments)
        return executor->wire->paces_all;
    const size_t period = howmany(PACE_BYTES, executor->recipe->estimate.slice);
    return (lane->fragment / executor->lane_count + 1) % period == 0;
}

/* Whether the peer's block has ended short, in a fragment before the lane's. */
static bool lane_is_past(const tutti_executor_t *executor, const lane_t *lane, uint32_t peer)
{
    return executor->sent &&
           executor->sent[peer] < lane->fragment * executor->recipe->estimate.slice;
}

/* A private block ends with its first short message, so later fragments must not wait for more. */
static ucc_status_t lane_cut_short(tutti_executor_t *executor, const lane_t *lane, flight_t *last)
{
    const size_t bytes = executor->call->size * sizeof(size_t);
    if (!executor->sent) {
        if (!(executor->sent = malloc(bytes)))
            return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for the counts of %u ranks",
                              executor->call->size);
        memset(executor->sent, 0xff, bytes);
    }
    last->message.bytes = last->message.got_bytes;
    executor->sent[last->peer] =
        lane->fragment * executor->recipe->estimate.slice + last->message.bytes;
    for (lane_t *later = executor->lanes; later < executor->lanes + executor->lane_count; later++) {
        for (size_t i = later->landed; i < MAX(later->posted, later->early); i++) {
            flight_t *flight = &later->flights[i];
            if (flight->message.status == UCC_INPROGRESS && flight->unjudged &&
                flight->peer == last->peer && lane_is_past(executor, later, last->peer)) {
                flight->moot = true;
                executor->wire->cancel(executor->wire, flight->peer, &flight->message);
            }
        }
    }
    return UCC_OK;
}

static void step_message(const tutti_executor_t *executor, const lane_t *lane,
                         const tutti_step_t *step, flight_t *flight)
{
    const tutti_wire_t *wire = executor->wire;
    flight->peer             = step->peer;
    flight->unjudged         = step->kind == TUTTI_STEP_RECV;
    flight->moot             = flight->unjudged && lane_is_past(executor, lane, step->peer);
    flight->message.status   = flight->moot ? UCC_OK : UCC_INPROGRESS;
    if (flight->moot)
        return;
    flight->message.buffer   = address_of(lane, step->at);
    flight->message.bytes    = step->bytes;
    flight->message.mem_type = mem_type_of(executor->call, step->at);
    flight->message.paced    = !flight->unjudged && lane_paces(executor, lane);
    (flight->unjudged ? wire->recv : wire->send)(
        wire, step->peer, (unsigned)(lane - executor->lanes), &flight->message);
}

/* Each takes the flight that it would have had in its turn. */
static void lane_post_early(const tutti_executor_t *executor, lane_t *lane)
{
    for (const tutti_step_t *step = lane->next; step < lane->next + lane->plan->early_end; step++) {
        if (step->early)
            step_message(executor, lane, step, &lane->flights[lane->early++]);
        else if (step->kind <= TUTTI_STEP_RECV)
            lane->flights[lane->early++].message.status = UCC_OK;
    }
}

static ucc_status_t flight_judge(tutti_executor_t *executor, const lane_t *lane, flight_t *flight)
{
    const tutti_wire_t *wire   = executor->wire;
    ucc_status_t        status = UCC_OK;
    if (flight->message.got_bytes < flight->message.bytes && executor->call->dst_is_room)
        status = lane_cut_short(executor, lane, flight);
    return status == UCC_OK ? wire->accept(wire, flight->peer, &flight->message) : status;
}

/* It looks at every message, since an error in a later one may be why an earlier one waits. */
static ucc_status_t step_wait(tutti_executor_t *executor, lane_t *lane, bool *moved)
{
    for (size_t i = lane->landed; i < lane->posted; i++) {
        flight_t    *flight = &lane->flights[i];
        ucc_status_t status = flight->message.status;
        if (status == UCC_INPROGRESS)
            continue;
        if (flight->moot)
            status = UCC_OK;
        else if (status == UCC_OK && flight->unjudged)
            status = flight_judge(executor, lane, flight);
        if (status != UCC_OK)
            return status;
        flight->unjudged = false;
        if (i == lane->landed) {
            lane->landed++;
            *moved = true;
        }
    }
    if (lane->landed < lane->posted)
        return UCC_INPROGRESS;
    if (lane->posted >= lane->early)
        lane->landed = lane->posted = lane->early = 0;
    return UCC_OK;
}

static ucc_status_t step_copy(const tutti_executor_t *executor, const lane_t *lane,
                              const tutti_step_t *step)
{
    const tutti_place_t     input     = lane->plan->inputs.items[step->first_input];
    const ucc_memory_type_t to_type   = mem_type_of(executor->call, step->at);
    const ucc_memory_type_t from_type = mem_type_of(executor->call, input);
    char                   *to        = address_of(lane, step->at);
    const char             *from      = address_of(lane, input);
    size_t                  bytes     = step->bytes;
    if (executor->sent && step->peer != TUTTI_NOBODY) { /* It unpacks no more than has come. */
        const size_t start = lane->fragment * executor->recipe->estimate.slice;
        bytes              = MIN(bytes, MAX(executor->sent[step->peer], start) - start);
    }
    if (executor->call->scale.run && input.space == TUTTI_SPACE_SRC)
        return tutti_call_scale(executor->call, to, from, step->bytes);
    if (to == from) /* In place. */
        return UCC_OK;
    if (bytes > SHORT_COPY_BYTES || to_type != UCC_MEMORY_TYPE_HOST ||
        from_type != UCC_MEMORY_TYPE_HOST)
        return tutti_mem_copy(to, to_type, from, from_type, bytes);
    memcpy(to, from, bytes);
    return UCC_OK;
}

static ucc_status_t step_reduce(const tutti_executor_t *executor, const lane_t *lane,
                                const tutti_step_t *step)
{
    tutti_reduction_t reduction = executor->call->reduction;
    const size_t      unit =
        reduction.element_bytes * (step->flags & TUTTI_REDUCE_TO_WIDE ? step->widening : 1);
    if (step->ranks)
        reduction.ranks = step->ranks;
    for (uint32_t i = 0; i < step->inputs; i++)
        executor->inputs[i] = address_of(lane, lane->plan->inputs.items[step->first_input + i]);
    return reduction.run(&reduction, address_of(lane, step->at), executor->inputs, step->inputs,
                         step->bytes / unit, step->flags);
}

static void step_weigh(const lane_t *lane, const tutti_step_t *step)
{
    const tutti_scale_fn scale  = tutti_mc_for(UCC_MEMORY_TYPE_HOST)->scale_find(UCC_DT_FLOAT32);
    const float          weight = (float)step->ranks;
    uint64_t             factor = 0;
    memcpy(&factor, &weight, sizeof(weight));
    scale(address_of(lane, step->at), address_of(lane, step->at), step->bytes, factor);
}

/* Runs the lane's plan until it ends or has to wait. */
static ucc_status_t lane_advance(tutti_executor_t *executor, lane_t *lane, bool *moved)
{
    for (; lane->next != lane->end; lane->next++) {
        ucc_status_t status = UCC_OK;
        switch (lane->next->kind) {
        case TUTTI_STEP_SEND:
        case TUTTI_STEP_RECV:
            if (!lane->next->early)
                step_message(executor, lane, lane->next, &lane->flights[lane->posted]);
            lane->posted++;
            break;
        case TUTTI_STEP_WAIT:
            status = step_wait(executor, lane, moved);
            break;
        case TUTTI_STEP_COPY:
            status = step_copy(executor, lane, lane->next);
            break;
        case TUTTI_STEP_REDUCE:
            status = step_reduce(executor, lane, lane->next);
            break;
        case TUTTI_STEP_WEIGH:
            step_weigh(lane, lane->next);
            break;
        }
        if (status != UCC_OK)
            return status;
        *moved = true;
    }
    return UCC_OK;
}

/* ---- Calls ---- */

static void lanes_rest(tutti_executor_t *executor)
{
    for (unsigned i = 0; i < executor->lane_count; i++) {
        lane_t *lane = &executor->lanes[i];
        lane->next   = NULL;
        lane->landed = lane->posted = lane->early = 0;
        tutti_scratch_trim(&lane->scratch);
    }
    executor->lane_count = 0;
    if (executor->sent) {
        free(executor->sent);
        executor->sent = NULL;
    }
}

ucc_status_t tutti_executor_post(tutti_executor_t *executor, const tutti_call_t *call,
                                 const tutti_wire_t *wire, tutti_choice_t choice)
{
    bool moved;
    executor->call   = call;
    executor->wire   = wire;
    recipe_t *recipe = recipe_find(executor, choice);
    if (!recipe)
        return UCC_ERR_NO_MEMORY;
    executor->recipe     = recipe;
    executor->fragments  = executor->recipe->planned
                               ? 1
                               : tutti_fragment_count(call, executor->recipe->estimate.slice);
    executor->lane_count = (unsigned)MIN(executor->fragments, wire->lanes);
    for (unsigned i = 0; i < executor->lane_count; i++)
        executor->lanes[i].fragment = i;
    return tutti_executor_test(executor, &moved);
}

/* Whether all fragments that lie TUTTI_ACTIVE_LANES or more before the lane's have ended. */
static bool lane_is_due(const tutti_executor_t *executor, const lane_t *lane)
{
    for (unsigned i = 0; i < executor->lane_count; i++) {
        if (executor->lanes[i].fragment + TUTTI_ACTIVE_LANES <= lane->fragment)
            return false;
    }
    return true;
}

static ucc_status_t lane_run(tutti_executor_t *executor, lane_t *lane, bool *moved)
{
    if (!lane->next) {
        const ucc_status_t status = lane_load(executor, lane);
        if (status != UCC_OK)
            return status;
        lane_post_early(executor, lane);
    }
    return lane_is_due(executor, lane) ? lane_advance(executor, lane, moved) : UCC_INPROGRESS;
}

/* Lanes take turns fragment by fragment, so fragments go out in their order. */
ucc_status_t tutti_executor_test(tutti_executor_t *executor, bool *moved)
{
    bool waiting, again;
    do {
        waiting = again = false;
        for (unsigned i = 0; i < executor->lane_count; i++) {
            lane_t *lane = &executor->lanes[i];
            if (lane->fragment >= executor->fragments)
                continue;
            const ucc_status_t status = lane_run(executor, lane, moved);
            if (status == UCC_INPROGRESS) {
                waiting = true;
                continue;
            }
            if (status != UCC_OK)
                return status;
            lane->next = NULL;
            lane->fragment += executor->lane_count;
            again = executor->fragments > 1;
        }
    } while (again);
    if (waiting)
        return UCC_INPROGRESS;
    lanes_rest(executor);
    return UCC_OK;
}

ucc_status_t tutti_executor_abort(tutti_executor_t *executor)
{
    const tutti_wire_t *wire    = executor->wire;
    bool                waiting = false;
    executor->wire              = NULL;
    for (unsigned i = 0; i < executor->lane_count; i++) {
        lane_t *lane = &executor->lanes[i];
        for (size_t at = lane->landed; at < MAX(lane->posted, lane->early); at++) {
            flight_t *flight = &lane->flights[at];
            if (wire && flight->message.status == UCC_INPROGRESS)
                wire->cancel(wire, flight->peer, &flight->message);
            waiting |= flight->message.status == UCC_INPROGRESS;
        }
    }
    if (waiting)
        return UCC_INPROGRESS;
    lanes_rest(executor);
    return UCC_OK;
}

unsigned tutti_executor_awaited(const tutti_executor_t *executor, uint32_t *ranks, unsigned room)
{
    unsigned count = 0;
    for (unsigned i = 0; i < executor->lane_count; i++) {
        const lane_t *lane = &executor->lanes[i];
        for (size_t at = lane->landed; at < lane->posted && count < room; at++) {
            const flight_t *flight = &lane->flights[at];
            unsigned        seen   = 0;
            while (seen < count && ranks[seen] != flight->peer)
                seen++;
            if (seen == count && flight->message.status == UCC_INPROGRESS)
                ranks[count++] = flight->peer;
        }
    }
    return count;
}

tutti_choice_t tutti_executor_choice(const tutti_executor_t *executor)
{
    return executor->recipe->estimate.choice;
}
