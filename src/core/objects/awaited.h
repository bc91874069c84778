/* What the watchdog keeps of the ranks that a request waits for. See fault/awaited.h. */
#ifndef TUTTI_CORE_OBJECTS_AWAITED_H
#define TUTTI_CORE_OBJECTS_AWAITED_H

#include <stdint.h>

#define TUTTI_MAX_AWAITED 16

/* A rank that has not come to a call, or does not answer. */
typedef struct tutti_straggler {
    uint32_t rank;
    float    seconds; /* For so long. 0 where none is known. */
} tutti_straggler_t;

typedef struct tutti_awaited_rank {
    uint32_t rank;
    double   missing_since;   /* 0 if it has answered the last question from within a call. */
    tutti_straggler_t behind; /* What it said then. */
} tutti_awaited_rank_t;

typedef struct tutti_awaited {
    unsigned             count;
    tutti_awaited_rank_t list[TUTTI_MAX_AWAITED];
} tutti_awaited_t;

#endif
