/* Runs one call as a plan, over messages. */
#ifndef TUTTI_ALGORITHMS_EXECUTOR_H
#define TUTTI_ALGORITHMS_EXECUTOR_H

#include "algorithms/cost.h"

/* How a call reaches its ranks. The executor fills a message's `buffer`, `bytes` and `mem_type`.
 * Messages between two ranks on one lane match in order. */
typedef struct tutti_wire tutti_wire_t;
struct tutti_wire {
    void (*send)(const tutti_wire_t *wire, uint32_t rank, unsigned lane, tutti_message_t *message);
    void (*recv)(const tutti_wire_t *wire, uint32_t rank, unsigned lane, tutti_message_t *message);
    void (*cancel)(const tutti_wire_t *wire, uint32_t rank, tutti_message_t *message);
    /* Judges a receive that is UCC_OK: is it of this call, and of the right length? */
    ucc_status_t (*accept)(const tutti_wire_t *wire, uint32_t rank, const tutti_message_t *message);
    unsigned    lanes;       /* 1 to TUTTI_MAX_LANES, equal on all ranks. */
    tutti_net_t net;         /* Equal on all ranks. */
    uint64_t    mem_types;   /* What a message may carry. The executor stages the rest. */
    bool        stage_all;   /* No message may point into the caller's buffers. */
    uint32_t    sharing;     /* The most ranks on one machine, where there are several machines. */
    size_t      least_bytes; /* An alltoallv's shorter blocks have gone another way. */
    /* The team's, where it spans machines and one has several ranks. The call's rank r is the
     * team's `first + r * stride`. */
    const tutti_layout_t *layout;
    uint32_t              first;
    int32_t               stride;
    bool                  paces_all; /* The call is a piece of a long one. */
};

/* Runs one call at a time, for a team of any size. It keeps its plans and a little scratch memory
 * between calls, so a repeated small call allocates nothing. */
typedef struct tutti_executor tutti_executor_t;

tutti_executor_t *tutti_executor_create(void);
void              tutti_executor_destroy(tutti_executor_t *executor);

/* What the cost model is told of a call. */
tutti_problem_t tutti_executor_problem(const tutti_call_t *call, const tutti_wire_t *wire);

/* Without an algorithm in `choice`, the cost model picks. `call` and `wire` stay valid until the
 * call ends. Both return UCC_OK, UCC_INPROGRESS or an error, after which abort must follow. */
ucc_status_t tutti_executor_post(tutti_executor_t *executor, const tutti_call_t *call,
                                 const tutti_wire_t *wire, tutti_choice_t choice);
ucc_status_t tutti_executor_test(tutti_executor_t *executor, bool *moved);

/* Cancels the call's messages, once, and answers UCC_INPROGRESS while any is still under way. From
 * the first abort on, the executor reads neither `call` nor `wire`. */
ucc_status_t tutti_executor_abort(tutti_executor_t *executor);

/* Lists up to `room` ranks that have a message under way, and returns how many it listed. */
unsigned tutti_executor_awaited(const tutti_executor_t *executor, uint32_t *ranks, unsigned room);

/* What the last post chose. */
tutti_choice_t tutti_executor_choice(const tutti_executor_t *executor);

#endif
