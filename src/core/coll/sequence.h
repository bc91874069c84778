/* A sequence: a team's calls that have one tag and one active set. They are numbered like ordered
 * calls, and run one after another. Sends or receives with one tag and one peer form a sequence
 * too, while one of them waits for its stream, so that they start in order. */
#ifndef TUTTI_CORE_SEQUENCE_H
#define TUTTI_CORE_SEQUENCE_H

#include "core/coll/recorder.h"
#include "core/wireup/match.h"

typedef struct tutti_sequence {
    tutti_match_t match;
    tutti_key_t   key; /* Its kind, tag and set. */
    uint32_t      history;
    uint64_t      seq;
    TAILQ_HEAD(, tutti_request) open;
    tutti_record_t    last;     /* The last call that has ended. */
    tutti_recorder_t *failures; /* NULL until there is one. */
} tutti_sequence_t;

/* The `set` of a key. Ranks fit 21 bits, and so does a stride with its sign. */
static inline uint64_t tutti_sequence_set(uint64_t start, int64_t stride, uint64_t size)
{
    const uint64_t mask = (1 << 21) - 1;
    return (start & mask) << 42 | ((uint64_t)(size > 1 ? stride : 1) & mask) << 21 | (size & mask);
}

/* The one with the key's kind, tag and set, or NULL. */
tutti_sequence_t *tutti_sequence_find(ucc_team_h team, const tutti_key_t *key);
/* The same, but it adds one. NULL, with a line, if memory runs out. */
tutti_sequence_t *tutti_sequence_get(ucc_team_h team, const tutti_key_t *key);
/* As tutti_sequence_get, for a collective's tag and active set. */
tutti_sequence_t *tutti_sequence_for(ucc_team_h team, const ucc_coll_args_t *args);

void tutti_sequence_remove(ucc_team_h team, tutti_sequence_t *sequence);
void tutti_sequences_free(ucc_team_h team);

/* Keeps the record of a call that has ended, for peers that ask. */
void tutti_sequence_record(tutti_sequence_t *sequence, const tutti_record_t *record);
/* The record of call `seq` if we still have it, and else that of the last call. */
tutti_record_t tutti_sequence_recall(const tutti_sequence_t *sequence, uint64_t seq);
/* The last call up to which all have ended. */
uint64_t tutti_sequence_done(const tutti_sequence_t *sequence);

#endif
