/* Checks reductions of rough floats bit for bit against the grouping that the docs promise. The
 * reference shares no code with the library, and knows nothing of a call but its inputs. */
#ifndef TEST_HARNESS_BITS_H
#define TEST_HARNESS_BITS_H

#include "collective.h"

#include <ucc/api/tutti_ext.h>

struct BitsCall {
    ucc_coll_type_t    type;
    size_t             count; /* Of the input. */
    ucc_datatype_t     datatype;
    ucc_reduction_op_t op            = UCC_OP_SUM;
    unsigned           root          = 0;
    bool               in_place      = false;
    bool               premultiplied = false;
    bool               tagged        = false;
    bool               timed         = false; /* It has a timeout, so its plan stages all. */
    bool               odd_ranks     = false; /* An active set: every other rank, from the last. */
    uint64_t           seed          = 0;     /* Of where each value lies, and of the v-counts. */

    std::string text() const;
};

/* All but the count is drawn. The input takes at most `most_bytes`, if any datatype allows that. */
BitsCall random_bits_call(Random &random, unsigned ranks, size_t count,
                          size_t most_bytes = SIZE_MAX);

/* On the world. `machines` is the job's. */
void check_bits(const Rank &rank, const std::vector<unsigned> &machines, const BitsCall &call,
                Allocator &memory = host_memory);

#endif
