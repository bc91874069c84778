/* Chooses a call's algorithm and builds its plans. It keeps the last ones, so that a repeated small
 * call builds nothing, however many like it are open. */
#ifndef TUTTI_ALGORITHMS_PLANNER_H
#define TUTTI_ALGORITHMS_PLANNER_H

#include "algorithms/cost.h"
#include "algorithms/offload.h"
#include "algorithms/plan.h"

/* How a call reaches its ranks. The executor fills a message's `buffer`, `bytes` and `mem_type`.
 * Messages between two ranks on one lane match in order. */
typedef struct tutti_wire tutti_wire_t;
struct tutti_wire {
    void (*send)(const tutti_wire_t *wire, uint32_t rank, unsigned lane, tutti_message_t *message);
    void (*recv)(const tutti_wire_t *wire, uint32_t rank, unsigned lane, tutti_message_t *message);
    void (*cancel)(const tutti_wire_t *wire, uint32_t rank, tutti_message_t *message);
    /* Judges a receive that is UCC_OK: is it of this call, and of the right length? */
    ucc_status_t (*accept)(const tutti_wire_t *wire, uint32_t rank, const tutti_message_t *message);
    unsigned       lanes;  /* 1 to TUTTI_MAX_LANES, equal on all ranks. */
    tutti_net_t    net;    /* Equal on all ranks, */
    tutti_fabric_t fabric; /* as this is. */
    /* The caller's memory that a message may point into. The executor stages the rest. The second
     * is for peers on our machine, and counts only with a `layout`. */
    uint64_t mem_types, local_mem_types;
    uint32_t sharing;     /* The most ranks on one machine, where there are several machines. */
    size_t   least_bytes; /* An alltoallv's shorter blocks have gone another way. */
    /* The team's, where it spans machines and one has several ranks. The call's rank r is the
     * team's `first + r * stride`. */
    const tutti_layout_t *layout;
    uint32_t              first;
    int32_t               stride;
    bool                  paces_all; /* The call is a piece of a long one. */
    bool                  scattered; /* As in tutti_problem_t. */
    tutti_offload_t      *offload;   /* NULL where the host copies and reduces. */
};

typedef struct tutti_planner tutti_planner_t;

/* What the calls of one shape share. */
typedef struct tutti_cached_plan {
    tutti_estimate_t estimate;
    bool             whole; /* `plan` is that of a whole call. */
    tutti_plan_t     plan;
} tutti_cached_plan_t;

tutti_planner_t *tutti_planner_create(void);
void             tutti_planner_destroy(tutti_planner_t *planner);

/* What the cost model is told of a call. */
tutti_problem_t tutti_planner_problem(const tutti_call_t *call, const tutti_wire_t *wire);

/* Without an algorithm in `choice`, the cost model picks. NULL, with a line, if memory runs out.
 * The result lasts until it is released. */
tutti_cached_plan_t *tutti_planner_choose(tutti_planner_t *planner, const tutti_call_t *call,
                                          const tutti_wire_t *wire, tutti_choice_t choice);
void                 tutti_planner_release(tutti_cached_plan_t *cached);

/* Builds a fragment's plan: in `cached` if that becomes `whole`, and else in `own`. */
ucc_status_t tutti_planner_build(tutti_planner_t *planner, tutti_cached_plan_t *cached,
                                 const tutti_call_t *call, const tutti_wire_t *wire,
                                 size_t fragment, tutti_plan_t *own);

#endif
