/* What the timing loop needs from a contender. A timer program links one of them. */
#ifndef CONTENDER_H
#define CONTENDER_H

#include "common/board.h"
#include "common/call.h"

/* How a call is made. */
typedef enum {
    STYLE_PLAIN,
    STYLE_UNKNOWN,    /* the caller does not say which type of memory it passes */
    STYLE_MAPPABLE,   /* the buffers are from tutti_mem_alloc */
    STYLE_KERNEL,     /* each rank has just rewritten its input with a kernel */
    STYLE_STRAGGLING, /* the same with no barrier, timed from the last start to the last end */
    STYLE_TRIGGERED,  /* the call is ordered on the rank's stream, which is awaited too */
    STYLE_KERNEL_TRIGGERED,
    STYLE_BEHIND,   /* the call is posted, and then a small allreduce is timed */
    STYLE_PIPELINE, /* an allreduce or a bcast is made as 8 calls that are open at once */
    STYLE_CROWD,    /* the same with one call for each element */
    STYLE_CROWD_TAGGED,
    STYLE_PINGPONG, /* a bcast is made as a send, and is sent back */
    STYLE_TEAM,     /* no collective: a team is created and destroyed */
    STYLE_COPY,     /* no collective: the timer itself copies the input on the GPU */
    STYLES
} style_t;

static inline bool style_triggers(style_t style)
{
    return style == STYLE_TRIGGERED || style == STYLE_KERNEL_TRIGGERED;
}

typedef struct {
    void (*open)(board_t *board);
    void (*close)(void);
    /* Optional, untimed: adapts a new call, and undoes that before it is destroyed. */
    void (*adopt)(call_t *call, style_t style);
    void (*release)(call_t *call);
    /* The timed part. Returns null, or why it failed. */
    const char *(*run)(call_t *call, style_t style);
    /* Optional, untimed: ends what `run` has left open. */
    void (*settle)(void);
    /* Optional: lets a rank that has finished serve those that have not. */
    void (*progress)(void);
    /* The UCC library that has served every call since the last question, or null. */
    const char *(*served_by)(size_t calls);
} contender_t;

extern const contender_t contender;

#endif
