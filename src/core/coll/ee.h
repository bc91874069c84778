/* What keeps a triggered request from starting, and what its end sets free. */
#ifndef TUTTI_CORE_EE_H
#define TUTTI_CORE_EE_H

#include <ucc/api/tutti_mc.h>

/* How far coll_ahead has taken a call. */
typedef enum {
    TUTTI_AHEAD_NOT,
    TUTTI_AHEAD_OFFERED,
    TUTTI_AHEAD_DECLINED,
    TUTTI_AHEAD_ON_GPU,
    TUTTI_AHEAD_ENQUEUED /* Not by coll_ahead: its own kernel has been launched. */
} tutti_ahead_t;

typedef struct tutti_trigger {
    bool          armed;  /* False for an ordinary post. */
    ucc_ee_h      engine; /* NULL for a post after a mark. */
    tutti_hold_t *hold;
    tutti_mark_t  start, end; /* On a stream. */
    uint64_t      number;     /* On a CPU thread: the event that it waits for. */
    tutti_ahead_t ahead;
} tutti_trigger_t;

/* Returns whether the engine is a GPU stream. */
bool tutti_ee_stream(ucc_ee_h engine, void **stream);

/* Queues the event that a request has been posted. With a `trigger`, the engine waits for its end.
 */
ucc_status_t tutti_trigger_arm(tutti_trigger_t *trigger, ucc_ee_h engine, ucc_coll_req_h request);
/* UCC_OK once the request may start, UCC_INPROGRESS until then, or the error of its stream. */
ucc_status_t tutti_trigger_test(const tutti_trigger_t *trigger);
/* The request has ended, well or badly, so the engine goes on. */
void tutti_trigger_release(tutti_trigger_t *trigger);

#endif
