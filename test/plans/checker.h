// Runs all ranks' plans on symbols in place of numbers, with no send ever buffered.
#ifndef TUTTI_TEST_PLANS_CHECKER_H
#define TUTTI_TEST_PLANS_CHECKER_H

#include "world.h"

namespace plans
{

// What a reduction promises of its terms.
struct Order {
    bool of_ranks = false; // They come in rank order, however they are bracketed.
    bool grouped  = false; // They are bracketed, rounded and weighed as docs/algorithms.md says.
};

// Throws a Flaw unless
//  - each output holds each of its inputs exactly once, and nothing else has changed;
//  - a reduction has the same operations on all ranks, keeps `order`, and has one final step;
//  - partial results of small floats are read at the width that they were written in;
//  - nobody ends a barrier, fanin or fanout before hearing from those that it must wait for;
//  - nothing is touched while a receive fills it, or written while a send reads it;
//  - a fragment keeps to its own slices, and to the scratch memory that the method declares;
//  - memory that is not the host's reaches no kernel, and no wire that cannot take it;
//  - every plan comes to its end.
void check(const Case &shape, const tutti_algorithm_t &algorithm, unsigned radix, size_t slice,
           Order order);

} // namespace plans

#endif
