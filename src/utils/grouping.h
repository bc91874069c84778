/* The one order in which a team's inputs are combined, wherever the order can change a result.
 *
 * A run of terms is cut in the middle, again and again, and each half is reduced on its own. The
 * cuts stop at runs short enough to be folded from left to right:
 *
 *   the ranks of one machine    at 8    20 ranks: ((0..4 + 5..9) + (10..14 + 15..19))
 *   the machines' results       at 2    5 machines: (((0 + 1) + 2) + (3 + 4))
 *
 * The runs that `depth` cuts leave are called groups. Their lengths differ by at most one, so an
 * algorithm that works group by group loads all ranks alike, on a team of any size. And the first
 * cut lies between the sockets of a machine that has half of its ranks on each. */
#ifndef TUTTI_UTILS_GROUPING_H
#define TUTTI_UTILS_GROUPING_H

#include <stdint.h>

#ifdef __CUDACC__
#define GROUPING_FN __device__ __forceinline__
#else
#define GROUPING_FN static inline
#endif

/* The longest run of one machine's ranks that is not cut. */
#define TUTTI_FOLD_RANKS 8U

typedef struct tutti_group {
    uint32_t first, end;
} tutti_group_t;

/* Where its second half starts. */
GROUPING_FN uint32_t tutti_group_middle(tutti_group_t group)
{
    return group.end - (group.end - group.first) / 2;
}

/* The fewest cuts after which the shortest group has at most `most` terms. */
GROUPING_FN unsigned tutti_group_depth(uint32_t terms, uint32_t most)
{
    unsigned depth = 0;
    while (terms >> depth > most)
        depth++;
    return depth;
}

/* One of the 2^depth groups. */
GROUPING_FN tutti_group_t tutti_group_at(uint32_t terms, unsigned depth, uint32_t index)
{
    tutti_group_t group = {0, terms};
    while (depth-- > 0) {
        if (index >> depth & 1)
            group.first = tutti_group_middle(group);
        else
            group.end = tutti_group_middle(group);
    }
    return group;
}

/* Which of them holds a term. */
GROUPING_FN uint32_t tutti_group_index(uint32_t terms, unsigned depth, uint32_t term)
{
    tutti_group_t group = {0, terms};
    uint32_t      index = 0;
    for (; depth > 0; depth--) {
        const uint32_t middle = tutti_group_middle(group);
        index                 = 2 * index + (term >= middle);
        if (term >= middle)
            group.first = middle;
        else
            group.end = middle;
    }
    return index;
}

#endif
