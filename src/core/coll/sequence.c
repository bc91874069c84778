/* Keeps a team's sequences in a hash table. */
#include "core/coll/sequence.h"

#include "core/coll/request.h"

#include <stdlib.h>

tutti_sequence_t *tutti_sequence_find(ucc_team_h team, const tutti_key_t *key)
{
    const tutti_key_t like = {.set = key->set, .tag = key->tag, .kind = key->kind};
    return team->sequences.count ? (tutti_sequence_t *)tutti_match_find(&team->sequences, &like,
                                                                        tutti_match_hash(&like))
                                 : NULL;
}

tutti_sequence_t *tutti_sequence_get(ucc_team_h team, const tutti_key_t *key)
{
    tutti_sequence_t *sequence = tutti_sequence_find(team, key);
    if (sequence)
        return sequence;
    team->context->saw_tags = true;
    if ((!team->sequences.buckets && !tutti_match_init(&team->sequences)) ||
        !(sequence = malloc(sizeof(*sequence)))) {
        tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a tag");
        return NULL;
    }
    *sequence = (tutti_sequence_t){.key = {.set = key->set, .tag = key->tag, .kind = key->kind}};
    TAILQ_INIT(&sequence->open);
    tutti_match_add(&team->sequences, &sequence->match, &sequence->key,
                    tutti_match_hash(&sequence->key));
    return sequence;
}

tutti_sequence_t *tutti_sequence_for(ucc_team_h team, const ucc_coll_args_t *args)
{
    tutti_key_t key = {.kind = TUTTI_KEY_TAGGED,
                       .tag  = args->mask & UCC_COLL_ARGS_FIELD_TAG ? args->tag : 0};
    if (args->mask & UCC_COLL_ARGS_FIELD_ACTIVE_SET) {
        const int64_t stride = args->active_set.stride;
        /* A set that leaves the team is refused. Cut to its bits, it could pass for another. */
        const bool fits =
            args->active_set.start < team->size && args->active_set.size <= team->size &&
            (args->active_set.size == 1 || (stride < team->size && stride > -(int64_t)team->size));
        key.set = fits && args->active_set.size
                      ? tutti_sequence_set(args->active_set.start, stride, args->active_set.size)
                      : UINT64_MAX;
    }
    return tutti_sequence_get(team, &key);
}

void tutti_sequence_remove(ucc_team_h team, tutti_sequence_t *sequence)
{
    tutti_match_remove(&team->sequences, &sequence->match);
    free(sequence->failures);
    free(sequence);
}

void tutti_sequences_free(ucc_team_h team)
{
    for (tutti_match_t *match = tutti_match_after(&team->sequences, NULL), *next; match;
         match                = next) {
        next = tutti_match_after(&team->sequences, match);
        tutti_sequence_remove(team, (tutti_sequence_t *)match);
    }
    tutti_match_free(&team->sequences);
}

void tutti_sequence_record(tutti_sequence_t *sequence, const tutti_record_t *record)
{
    sequence->last = *record;
    if (record->status < 0 &&
        (sequence->failures || (sequence->failures = calloc(1, sizeof(*sequence->failures)))))
        tutti_recorder_write(sequence->failures, record);
}

tutti_record_t tutti_sequence_recall(const tutti_sequence_t *sequence, uint64_t seq)
{
    const tutti_record_t *failure =
        sequence->failures ? &sequence->failures->records[seq % TUTTI_RECORDS] : NULL;
    return failure && failure->seq == seq ? *failure : sequence->last;
}

uint64_t tutti_sequence_done(const tutti_sequence_t *sequence)
{
    const tutti_request_t *first = TAILQ_FIRST(&sequence->open);
    return first ? first->call.seq - 1 : sequence->seq;
}
