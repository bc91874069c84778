/* Where a team's ranks are. Sorted by machine, and within one by rank, they stand at their places.
 * A machine's first rank is its leader, and machines are numbered in their leaders' order. */
#ifndef TUTTI_ALGORITHMS_LAYOUT_H
#define TUTTI_ALGORITHMS_LAYOUT_H

#include <ucc/api/tutti_plugin.h>

/* As much of a layout as a choice depends on. */
typedef struct tutti_spread {
    uint32_t machines;
    uint32_t most;        /* Ranks on one machine. */
    bool     consecutive; /* Each rank stands at the place with its own number. */
    uint32_t least;       /* Ranks on one machine. */
} tutti_spread_t;

typedef struct tutti_layout {
    tutti_spread_t spread;
    uint64_t       id; /* No other layout of this process has had it. */
    uint32_t       size;
    uint32_t      *machine_of, *place_of; /* By rank. */
    uint32_t      *rank_at;               /* By place. */
    uint32_t      *first_place;           /* By machine, and one past the last. */
    uint32_t      *ranks_on, *leaders;    /* By machine. */
} tutti_layout_t;

/* `machine_of` gives each rank's machine, numbered as above. */
ucc_status_t tutti_layout_init(tutti_layout_t *layout, const uint32_t *machine_of, uint32_t size);
/* The layout of `size` ranks of `whole`: first, first + stride, and so on. */
ucc_status_t tutti_layout_init_subset(tutti_layout_t *layout, const tutti_layout_t *whole,
                                      uint32_t first, int32_t stride, uint32_t size);
void         tutti_layout_free(tutti_layout_t *layout);

/* A rank's number among those of its machine. */
static inline uint32_t tutti_layout_local(const tutti_layout_t *layout, uint32_t rank)
{
    return layout->place_of[rank] - layout->first_place[layout->machine_of[rank]];
}

#endif
