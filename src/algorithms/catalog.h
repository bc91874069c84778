/* The algorithms that exist, by collective and by name. */
#ifndef TUTTI_ALGORITHMS_CATALOG_H
#define TUTTI_ALGORITHMS_CATALOG_H

#include <ucc/api/tutti_tl.h>

typedef struct tutti_algorithm tutti_algorithm_t;

typedef struct tutti_choice {
    const tutti_algorithm_t *algorithm;
    unsigned                 radix; /* 0 leaves it to the cost model. */
} tutti_choice_t;

/* Reads what follows '@' in TUNE: our name, UCC's name or UCC's number, in any letter case, and
 * perhaps a radix, as in "knomial/4". */
bool tutti_algorithm_find(ucc_coll_type_t type, const char *text, tutti_choice_t *choice);

/* The collective's algorithms in turn, then NULL. The index is the number that TUNE takes. */
const tutti_algorithm_t *tutti_algorithm_at(ucc_coll_type_t type, unsigned index);
const char              *tutti_algorithm_name(const tutti_algorithm_t *algorithm);
const char              *tutti_algorithm_help(const tutti_algorithm_t *algorithm);

/* Whether, with its radix left to the cost model, it gives the bits that the default gives. */
bool tutti_algorithm_keeps_bits(const tutti_algorithm_t *algorithm);

#endif
