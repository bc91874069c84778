/* The parsed form of UCC_TL_<NAME>_TUNE. */
#ifndef TUTTI_CORE_TUNE_H
#define TUTTI_CORE_TUNE_H

#include "algorithms/catalog.h"

/* A token gives one rule for each of its collectives, size ranges and team-size ranges. */
typedef struct tutti_tune_rule {
    ucc_coll_type_t coll_type;
    uint64_t        mem_types;
    size_t          min_bytes, max_bytes; /* Both included. */
    uint32_t        min_ranks, max_ranks; /* Both included. */
    bool            has_score;
    unsigned        score;
    tutti_choice_t  choice; /* Its algorithm is NULL where the token names none. */
} tutti_tune_rule_t;

/* Later rules override earlier ones. */
typedef struct tutti_tune {
    tutti_tune_rule_t *rules;
    size_t             count;
} tutti_tune_t;

/* `variable` is the name that an error line gives. A TL without messages runs no plans, so with
 * `runs_plans` false an algorithm is checked and then left out of the rules. */
ucc_status_t tutti_tune_parse(const char *variable, const char *text, bool runs_plans,
                              tutti_tune_t *tune);
void         tutti_tune_free(tutti_tune_t *tune);

/* Equal where the rules are. */
uint64_t tutti_tune_hash(const tutti_tune_t *tune);

#endif
