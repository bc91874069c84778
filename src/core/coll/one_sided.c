#include "core/coll/one_sided.h"

#include "core/coll/args.h"
#include "core/coll/request.h"
#include "core/mem/buffers.h"

#include <stdlib.h>
#include <string.h>

static bool one_sided_is_tuned(const tutti_tune_t *tune, uint32_t ranks, ucc_memory_type_t memory)
{
    bool tuned = false;
    for (size_t i = 0; i < tune->count; i++) {
        const tutti_tune_rule_t *rule = &tune->rules[i];
        if (rule->coll_type == UCC_COLL_TYPE_ALLTOALLV && rule->choice.algorithm &&
            !rule->min_bytes && rule->min_ranks <= ranks && ranks <= rule->max_ranks &&
            (rule->mem_types & UCC_BIT(memory)))
            tuned = strcmp(tutti_algorithm_name(rule->choice.algorithm), "onesided") == 0;
    }
    return tuned;
}

/* Any transport's TUNE counts, since one for tl/ucp is meant for the calls that tl/shm takes too.
 */
bool tutti_one_sided_wanted(ucc_team_h team, const ucc_coll_args_t *args)
{
    const uint64_t   flags  = args->mask & UCC_COLL_ARGS_FIELD_FLAGS
                                  ? args->flags
                                  : UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS;
    tutti_mem_attr_t memory = {.type = args->dst.info_v.mem_type};
    bool             tuned  = false;

    if (!(args->mask & UCC_COLL_ARGS_FIELD_GLOBAL_WORK_BUFFER) ||
        !(flags & UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS) || (flags & UCC_COLL_ARGS_FLAG_IN_PLACE))
        return false;
    if ((unsigned)memory.type >= UCC_MEMORY_TYPE_LAST &&
        tutti_mem_query(args->dst.info_v.buffer, 1, &memory) != UCC_OK)
        memory.type = UCC_MEMORY_TYPE_HOST;
    for (unsigned i = 0; i < team->context->n_transports; i++)
        tuned |= one_sided_is_tuned(team->context->transports[i].tune, team->size, memory.type);
    return tuned;
}

ucc_status_t tutti_one_sided_create(tutti_request_t *request)
{
    tutti_call_t      *call      = &request->call;
    const size_t       bytes     = call->size * sizeof(tutti_span_t);
    tutti_one_sided_t *one_sided = calloc(1, sizeof(*one_sided) + 2 * bytes);
    if (!(request->one_sided = one_sided))
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for the counts of %u ranks",
                          call->size);

    tutti_span_t *spans = tutti_args_spans(request, &call->dst);
    memcpy(one_sided->spans, spans, bytes);
    memset(spans, 0, bytes);
    one_sided->dst_type       = call->dst.mem_type;
    one_sided->route          = *request->team->routes[__builtin_ctz(call->type)];
    one_sided->route.n_direct = 0;
    if (!one_sided->route.choice.algorithm) /* That keeps it out of the hierarchy. */
        tutti_algorithm_find(call->type, "onesided", &one_sided->route.choice);
    return UCC_OK;
}

const tutti_call_t *tutti_one_sided_begin(tutti_request_t *request)
{
    tutti_one_sided_t *one_sided = request->one_sided;
    tutti_call_t      *exchange  = &one_sided->exchange;

    *exchange       = request->call;
    exchange->type  = UCC_COLL_TYPE_ALLTOALL;
    exchange->bytes = exchange->size * sizeof(tutti_span_t);
    exchange->src   = (tutti_buffer_t){(char *)one_sided->spans, sizeof(tutti_span_t), NULL,
                                       exchange->size, UCC_MEMORY_TYPE_HOST};
    exchange->dst   = exchange->src;
    exchange->dst.base += exchange->bytes;
    one_sided->exchanging = true;
    return exchange;
}

ucc_status_t tutti_one_sided_place(tutti_request_t *request)
{
    tutti_one_sided_t *one_sided = request->one_sided;
    tutti_call_t      *call      = &request->call;

    one_sided->exchanging = false;
    call->dst.mem_type    = one_sided->dst_type;
    memcpy(tutti_args_spans(request, &call->dst), one_sided->spans + call->size,
           call->size * sizeof(tutti_span_t));
    return tutti_buffers_check(call);
}
