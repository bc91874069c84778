/* Keeps a team's sequence in a tree. */
#include "core/coll/sequence.h"

#include "core/coll/request.h"
#include "utils/hash.h"

#include <search.h>
#include <stdlib.h>

static tutti_sequence_t *sequence_find(ucc_team_h team, uint64_t id)
{
    tutti_sequence_t *const *found = tfind(&id, &team->sequence, tutti_compare_ids);
    return found ? *found : NULL;
}

/* A message's channel names its sender, so of a pair only the direction is left to say. */
static void sequence_lay_out(tutti_sequence_t *sequence, const ucc_coll_args_t *args)
{
    uint32_t set     = 0;
    sequence->period = 1 << 7;
    sequence->checks = 1 << 14;
    if (args->mask & UCC_COLL_ARGS_FIELD_ACTIVE_SET) {
        if (args->active_set.size > 2) {
            sequence->period = 1 << 5;
            sequence->checks = 1 << 8;
            set              = 1 << 10 | sequence->id >> 54;
        } else {
            set = args->active_set.stride > 0 ? 1 : 2;
        }
    }
    sequence->key = TUTTI_TAG_CALLERS(args->mask & UCC_COLL_ARGS_FIELD_TAG ? args->tag : 0) |
                    (uint64_t)set * sequence->period * sequence->checks;
}

tutti_sequence_t *tutti_sequence_for(ucc_team_h team, const ucc_coll_args_t *args)
{
    uint64_t id = tutti_hash(0, args->mask & UCC_COLL_ARGS_FIELD_TAG ? args->tag : 0);
    if (args->mask & UCC_COLL_ARGS_FIELD_ACTIVE_SET)
        id = tutti_hash(tutti_hash(id, args->active_set.start << 32 | args->active_set.size),
                        (uint64_t)args->active_set.stride);
    id |= 1;

    tutti_sequence_t *sequence = sequence_find(team, id);
    if (sequence)
        return sequence;
    team->context->saw_tags = true;
    if ((sequence = calloc(1, sizeof(*sequence)))) {
        sequence->id = id;
        sequence_lay_out(sequence, args);
        if (tsearch(sequence, &team->sequence, tutti_compare_ids))
            return sequence;
    }
    free(sequence);
    tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a tag");
    return NULL;
}

static void sequence_free(void *sequence)
{
    free(((tutti_sequence_t *)sequence)->failed);
    free(sequence);
}

void tutti_sequence_free(ucc_team_h team)
{
    tdestroy(team->sequence, sequence_free);
}

void tutti_sequence_note_failure(tutti_sequence_t *sequence, tutti_record_t record)
{
    tutti_record_t *failed =
        reallocarray(sequence->failed, sequence->n_failed + 1, sizeof(*failed));
    if (failed) {
        sequence->failed                       = failed;
        sequence->failed[sequence->n_failed++] = record;
    }
}

void tutti_sequence_sweep(const tutti_request_t *request)
{
    ucc_team_h        team     = request->team;
    tutti_sequence_t *sequence = request->sequence;
    size_t            kept     = 0;

    for (size_t i = 0; i < sequence->n_failed; i++) {
        const uint64_t seq = sequence->failed[i].seq;
        if (seq + sequence->period / 2 > request->call.seq) {
            sequence->failed[kept++] = sequence->failed[i];
            continue;
        }
        for (uint32_t rank = 0; rank < request->call.size; rank++)
            tutti_context_discard(
                team->context,
                tutti_sequence_tag(sequence, seq) |
                    TUTTI_TAG_CHANNEL(team->channel + tutti_request_member(request, rank)),
                -(uint64_t)sequence->checks);
    }
    sequence->n_failed = kept;
}

tutti_request_t *tutti_sequence_first(ucc_team_h team, uint64_t id)
{
    tutti_request_t *request = TAILQ_FIRST(&team->tagged);
    while (request && request->sequence->id != id)
        request = TAILQ_NEXT(request, entry);
    return request;
}

tutti_report_t tutti_sequence_report(ucc_team_h team, uint64_t id, uint64_t seq)
{
    const tutti_sequence_t *sequence = sequence_find(team, id);
    const tutti_request_t  *first    = tutti_sequence_first(team, id);
    if (!sequence)
        return (tutti_report_t){0};
    tutti_report_t report = {.record = sequence->last,
                             .done   = first ? first->call.seq - 1 : sequence->seq};
    for (size_t i = 0; i < sequence->n_failed; i++) {
        if (sequence->failed[i].seq == seq)
            report.record = sequence->failed[i];
    }
    return report;
}
