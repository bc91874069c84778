/* What a context and its teams hold on the GPU: a queue, scratch memory and mappings. */
#include "components/tl/cuda/device.h"

#include "components/tl/cuda/ahead.h"
#include "components/tl/cuda/ranges.h"
#include "components/tl/cuda/step.h"

#include <stdlib.h>

/* ---- Scratch memory ---- */

static bool team_scratch_exists(const cuda_context_t *context)
{
    tutti_mem_attr_t now;
    return context->scratch_base && context->mc->query(context->scratch_base, 1, &now) == UCC_OK &&
           now.id == context->scratch.id;
}

bool cuda_scratch_take(cuda_team_t *team)
{
    cuda_context_t    *context = team->context;
    const cuda_team_t *user    = context->scratch_user;
    const size_t       bytes   = context->settings->scratch;
    if (user && user != team &&
        ((user->phase != CUDA_IDLE && user->seq == context->scratch_seq) ||
         !cuda_all_ended(user, context->scratch_seq)))
        return false;
    if (!context->scratch_base &&
        (bytes == 0 ||
         context->gpu->queue_alloc(context->queue, bytes, &context->scratch_base) != UCC_OK ||
         context->mc->query(context->scratch_base, bytes, &context->scratch) != UCC_OK))
        return false;
    context->scratch_user = team;
    context->scratch_seq  = team->seq;
    return true;
}

void cuda_scratch_return(const cuda_team_t *team)
{
    if (team->context->scratch_user == team)
        team->context->scratch_user = NULL;
}

/* ---- The queue ---- */

void cuda_context_close_queue(cuda_context_t *context)
{
    cuda_team_t *team;
    LIST_FOREACH (team, &context->teams, entry) {
        cuda_ahead_close(team);
        cuda_imports_sweep(team, true);
    }
    if (team_scratch_exists(context))
        context->mc->free(UCC_MEMORY_TYPE_CUDA, context->scratch_base);
    context->gpu->queue_close(context->queue);
    context->queue        = NULL;
    context->scratch_base = NULL;
    context->epoch++;
}

void cuda_context_check(cuda_context_t *context)
{
    if (context->queue && !context->gpu->queue_alive(context->queue))
        cuda_context_close_queue(context);
}

static void team_free_tables(cuda_team_t *team)
{
    free(team->exports);
    free(team->imports);
    free(team->done);
    team->exports = NULL;
    team->imports = NULL;
    team->done    = NULL;
}

static bool team_make_tables(cuda_team_t *team)
{
    team->exports = calloc(CUDA_SLOTS, sizeof(*team->exports));
    team->imports = calloc(team->size, sizeof(*team->imports));
    team->done    = calloc(team->size, sizeof(*team->done));
    if (!team->exports || !team->imports || !team->done) {
        team_free_tables(team);
        return false;
    }
    for (uint32_t rank = 0; rank < team->size; rank++)
        team->done[rank] =
            rank == team->rank ? team->context->done : tutti_team_peer(team->params, rank)->shared;
    LIST_INSERT_HEAD(&team->context->teams, team, entry);
    return true;
}

bool cuda_team_bind(cuda_team_t *team, const tutti_mem_attr_t *attr)
{
    cuda_context_t *context = team->context;
    if (!context->queue && attr && !context->no_queue) {
        context->no_queue = context->gpu->queue_open(attr, context->done, &context->queue,
                                                     &context->device) != UCC_OK;
        context->home     = *attr;
        context->epoch++;
    }
    return context->queue && (!attr || context->gpu->queue_reaches(context->queue, attr)) &&
           (team->exports || team_make_tables(team));
}

void cuda_team_unbind(cuda_team_t *team)
{
    cuda_ahead_close(team);
    cuda_scratch_return(team);
    if (team->exports) {
        for (unsigned word = 0; word < CUDA_SLOT_WORDS; word++)
            cuda_store(&team->own->live[word], 0);
        cuda_imports_sweep(team, true);
        LIST_REMOVE(team, entry);
    }
    team_free_tables(team);
}
