/* A sequence: a team's calls that have one tag and one active set. They are numbered like ordered
 * calls, so that a rank that waits can ask a peer about the same call. */
#ifndef TUTTI_CORE_SEQUENCE_H
#define TUTTI_CORE_SEQUENCE_H

#include "core/fault/control.h"
#include "core/wireup/tags.h"

typedef struct tutti_sequence {
    uint64_t        id; /* Never 0. First, as the key of the team's tree. */
    uint64_t        seq;
    uint64_t        key;    /* Its bits of a message's tag. */
    uint32_t        period; /* After so many calls a number comes again on the wire. */
    uint32_t        checks; /* The values that its check can take. */
    tutti_record_t  last;   /* The call that runs, or ran last. */
    tutti_record_t *failed; /* Recent calls whose messages may still arrive. */
    size_t          n_failed;
} tutti_sequence_t;

/* Finds or adds the sequence of these arguments. NULL, with a line, if memory runs out. */
tutti_sequence_t *tutti_sequence_for(ucc_team_h team, const ucc_coll_args_t *args);

void tutti_sequence_free(ucc_team_h team);

static inline uint64_t tutti_sequence_tag(const tutti_sequence_t *sequence, uint64_t seq)
{
    return TUTTI_TAG_TAGGED | sequence->key | seq % sequence->period * sequence->checks;
}

void tutti_sequence_note_failure(tutti_sequence_t *sequence, tutti_record_t record);

/* Drops what failed calls have left, before their numbers come again. `request` is about to start.
 */
void tutti_sequence_sweep(const struct tutti_request *request);

/* The call that is first in the sequence, or NULL. */
struct tutti_request *tutti_sequence_first(ucc_team_h team, uint64_t id);

tutti_report_t tutti_sequence_report(ucc_team_h team, uint64_t id, uint64_t seq);

#endif
