/* tl/cuda's table, contexts and teams, and their hold on the GPU: a queue and scratch memory. */
#include "components/tl/cuda/team.h"

#include <stdlib.h>

#define TEAM_CHECK_POLLS (1U << 14) /* About a millisecond. */

/* ---- Steps ---- */

ucc_status_t cuda_step_launch(cuda_team_t *team, uint32_t step)
{
    const ucc_status_t status =
        team->context->gpu->queue_flush(team->context->queue, &team->ticket);
    if (status != UCC_OK)
        return status;
    cuda_store(&team->seat->ticket, team->ticket);
    cuda_store(&team->seat->step, cuda_stamp(team, step));
    return UCC_OK;
}

bool cuda_step_ended(const cuda_team_t *team, uint32_t rank, uint32_t step)
{
    const cuda_seat_t *seat = cuda_seat(team, rank);
    return cuda_load(&seat->step) >= cuda_stamp(team, step) &&
           cuda_load(team->done[rank]) >= cuda_load(&seat->ticket);
}

ucc_status_t cuda_step_watch(cuda_team_t *team)
{
    const cuda_context_t *context = team->context;
    if (cuda_load(context->done) >= team->ticket)
        return UCC_OK;
    const ucc_status_t status =
        ++team->polls % TEAM_CHECK_POLLS ? UCC_OK : context->gpu->queue_check(context->queue);
    if (status == UCC_OK)
        return UCC_INPROGRESS;
    team->ticket = 0;
    return status;
}

bool cuda_all_ended(const cuda_team_t *team, uint64_t seq)
{
    for (uint32_t rank = 0; rank < team->size; rank++)
        if (rank != team->rank && cuda_load(&team->params->pulses[rank].ended) < seq)
            return false;
    return true;
}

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

static void team_close_queue(cuda_context_t *context)
{
    cuda_team_t *team;
    LIST_FOREACH (team, &context->teams, entry) {
        cuda_lane_close(team);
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
        team_close_queue(context);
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

/* ---- The table ---- */

static ucc_status_t team_context_create(const tutti_tl_params_t *params, void **state)
{
    const tutti_mc_t *mc = tutti_mc_for(UCC_MEMORY_TYPE_CUDA);
    if (!mc || !mc->gpu)
        return tutti_unusable("no usable component serves CUDA memory");
    cuda_context_t *context = malloc(sizeof(*context));
    if (!context)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a tl/cuda context");
    *context = (cuda_context_t){
        .mc = mc, .gpu = mc->gpu, .settings = params->settings, .done = params->shared};
    *state = context;
    return UCC_OK;
}

static void team_context_destroy(void *state)
{
    cuda_context_t *context = state;
    if (context->queue)
        team_close_queue(context);
    free(context);
}

static void team_context_get_attr(void *state, tutti_tl_attr_t *attr)
{
    if (attr->mask & TUTTI_TL_ATTR_MEM_TYPES)
        attr->mem_types = ((const cuda_context_t *)state)->mc->mem_types;
}

/* Lets freed buffers go back to the GPU, though no collective may follow. */
static bool team_progress(void *state)
{
    cuda_context_t *context = state;
    if (context->queue)
        cuda_ranges_sweep_if_due(context, tutti_now());
    return false;
}

static size_t team_board_bytes(uint32_t size)
{
    return sizeof(cuda_board_t) +
           size * (sizeof(cuda_seat_t) + sizeof(tutti_span_t) * CUDA_SIDES * size);
}

static size_t team_shared_bytes(uint32_t size)
{
    return size > CUDA_MAX_RANKS ? 0 : team_board_bytes(size) + cuda_lane_shared_bytes(size);
}

static ucc_status_t team_post(void *context, const tutti_tl_team_params_t *params, void **state)
{
    if (params->size > CUDA_MAX_RANKS)
        return tutti_unusable("tl/cuda takes teams of up to %d ranks", CUDA_MAX_RANKS);
    cuda_team_t *team = calloc(1, sizeof(*team));
    if (!team)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a tl/cuda team");
    team->context = context;
    team->params  = params;
    team->rank    = params->rank;
    team->size    = params->size;
    team->board   = params->shared;
    team->seat    = &team->board->seats[team->rank];
    cuda_lane_place(team, (char *)params->shared + team_board_bytes(team->size));
    *state = team;
    return UCC_OK;
}

static ucc_status_t team_destroy(void *state, bool force)
{
    cuda_team_t *team = state;
    if (team->context->scratch_user == team && !force &&
        !cuda_all_ended(team, team->context->scratch_seq))
        return UCC_INPROGRESS;
    if (!force && !cuda_lane_quiet(team))
        return UCC_INPROGRESS;
    cuda_lane_close(team);
    cuda_scratch_return(team);
    if (team->exports) {
        for (unsigned word = 0; word < CUDA_SLOT_WORDS; word++)
            cuda_store(&team->seat->live[word], 0);
        cuda_imports_sweep(team, true);
        LIST_REMOVE(team, entry);
    }
    team_free_tables(team);
    free(team);
    return UCC_OK;
}

static const tutti_setting_t team_settings[] = {
    {"SCRATCH", "64M",
     "GPU memory that a context allocates, at first need, for buffers that peers cannot map.",
     TUTTI_SETTING_BYTES, offsetof(cuda_settings_t, scratch), NULL},
    {"STAGE_FROM", "512K",
     "Buffers that peers cannot map go through scratch memory from this size on, and below it "
     "through the host.",
     TUTTI_SETTING_BYTES, offsetof(cuda_settings_t, stage_from), NULL},
    {"HOST_UP_TO", "64K",
     "While ranks that share a GPU cannot tell which of them has it, buffers up to this size go "
     "through the host, which is faster than a switch of process.",
     TUTTI_SETTING_BYTES, offsetof(cuda_settings_t, host_up_to), NULL},
    {"AHEAD_AFTER", "20ms",
     "Where ranks share a GPU, a call waits this long for its stream before it is queued ahead of "
     "it. Under MPS, set 0.",
     TUTTI_SETTING_SECONDS, offsetof(cuda_settings_t, ahead_after), NULL},
    {0},
};

TUTTI_EXPORT const tutti_tl_t tutti_plugin = {
    .head       = {.size           = sizeof(tutti_tl_t),
                   .version        = TUTTI_PLUGIN_VERSION,
                   .name           = "cuda",
                   .settings       = team_settings,
                   .settings_bytes = sizeof(cuda_settings_t)},
    .reach      = TUTTI_REACH_MACHINE,
    .score      = 60,
    .coll_types = TUTTI_ALL_COLL_TYPES &
                  ~(UCC_COLL_TYPE_BARRIER | UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_FANOUT),
    .context_shared_bytes = sizeof(uint64_t),
    .context_create       = team_context_create,
    .context_destroy      = team_context_destroy,
    .context_get_attr     = team_context_get_attr,
    .progress             = team_progress,
    .team_shared_bytes    = team_shared_bytes,
    .team_post            = team_post,
    .team_destroy         = team_destroy,
    .coll_post            = cuda_coll_post,
    .coll_test            = cuda_coll_test,
    .coll_abort           = cuda_coll_abort,
    .coll_ahead           = cuda_coll_ahead,
};
