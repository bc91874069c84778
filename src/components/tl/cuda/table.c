/* tl/cuda's table: its settings, and the life of its contexts and teams. */
#include "components/tl/cuda/ahead.h"
#include "components/tl/cuda/call.h"
#include "components/tl/cuda/device.h"
#include "components/tl/cuda/enqueued/group.h"
#include "components/tl/cuda/ranges.h"
#include "components/tl/cuda/step.h"

#include <stdlib.h>

static ucc_status_t table_context_create(const tutti_tl_params_t *params, void **state)
{
    const tutti_mc_t *mc = tutti_mc_for(UCC_MEMORY_TYPE_CUDA);
    if (!mc || !mc->gpu)
        return tutti_unusable("no usable component serves CUDA memory");
    cuda_context_t *context = malloc(sizeof(*context));
    if (!context)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a tl/cuda context");
    *context = (cuda_context_t){.core     = params->context,
                                .mc       = mc,
                                .gpu      = mc->gpu,
                                .settings = params->settings,
                                .done     = params->shared};
    *state   = context;
    return UCC_OK;
}

static void table_context_destroy(void *state)
{
    cuda_context_t *context = state;
    if (context->queue)
        cuda_context_close_queue(context);
    free(context);
}

static void table_context_get_attr(void *state, tutti_tl_attr_t *attr)
{
    if (attr->mask & TUTTI_TL_ATTR_MEM_TYPES)
        attr->mem_types = ((const cuda_context_t *)state)->mc->mem_types;
}

/* Lets freed buffers go back to the GPU, though no collective may follow. */
static bool table_progress(void *state)
{
    cuda_context_t *context = state;
    cuda_group_t   *group;
    if (context->queue)
        cuda_ranges_sweep_if_due(context, tutti_now());
    LIST_FOREACH (group, &context->groups, entry) {
        cuda_group_map_peers(group);
        cuda_monitor_warn(group);
        cuda_registry_progress(group, true);
    }
    return false;
}

static size_t table_control_bytes(uint32_t size)
{
    return sizeof(cuda_control_t) +
           size * (sizeof(cuda_rank_block_t) + sizeof(tutti_span_t) * CUDA_SIDES * size);
}

static size_t table_group_offset(uint32_t size)
{
    return table_control_bytes(size) + cuda_ahead_shared_bytes(size);
}

static size_t table_team_shared_bytes(uint32_t size)
{
    return size > CUDA_MAX_RANKS ? 0 : table_group_offset(size) + cuda_group_shared_bytes(size);
}

static ucc_status_t table_team_post(void *context, const tutti_tl_team_params_t *params,
                                    void **state)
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
    team->control = params->shared;
    team->own     = &team->control->ranks[team->rank];
    cuda_ahead_place(team, (char *)params->shared + table_control_bytes(team->size));
    const ucc_status_t status =
        cuda_group_create(team, (char *)params->shared + table_group_offset(team->size));
    if (status == UCC_OK)
        *state = team;
    else
        free(team);
    return status;
}

static ucc_status_t table_team_destroy(void *state, bool force)
{
    cuda_team_t *team = state;
    if (team->context->scratch_user == team && !force &&
        !cuda_all_ended(team, team->context->scratch_seq))
        return UCC_INPROGRESS;
    if ((!force && !cuda_ahead_quiet(team)) || !cuda_group_destroy(team->group, force))
        return UCC_INPROGRESS;
    cuda_team_unbind(team);
    free(team);
    return UCC_OK;
}

static const char *const table_enqueue_names[] = {"auto", "always", "captured", NULL};

static const tutti_setting_t table_settings[] = {
    {"ENQUEUE", "auto",
     "Which calls on streams the GPU drives by itself: those that gain by it, all, or only those "
     "in CUDA graphs. All ranks need the same value.",
     TUTTI_SETTING_CHOICE, offsetof(cuda_settings_t, enqueue), table_enqueue_names},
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
                   .settings       = table_settings,
                   .settings_bytes = sizeof(cuda_settings_t)},
    .reach      = TUTTI_REACH_MACHINE,
    .score      = 60,
    .coll_types = TUTTI_ALL_COLL_TYPES &
                  ~(UCC_COLL_TYPE_BARRIER | UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_FANOUT),
    .context_shared_bytes = sizeof(uint64_t),
    .context_create       = table_context_create,
    .context_destroy      = table_context_destroy,
    .context_get_attr     = table_context_get_attr,
    .progress             = table_progress,
    .team_shared_bytes    = table_team_shared_bytes,
    .team_post            = table_team_post,
    .team_destroy         = table_team_destroy,
    .coll_post            = cuda_coll_post,
    .coll_test            = cuda_coll_test,
    .coll_abort           = cuda_coll_abort,
    .coll_ahead           = cuda_coll_ahead,
    .stream_prepare       = cuda_stream_prepare,
    .stream_enqueue       = cuda_stream_enqueue,
    .stream_note          = cuda_stream_note,
    .stream_verdict       = cuda_stream_verdict,
    .streams_are_idle     = cuda_groups_are_idle,
    .streams_stop_at      = cuda_groups_stop_at,
    .stream_busy          = cuda_stream_busy,
    .stream_fault         = cuda_stream_fault,
    .stream_abort         = cuda_stream_abort,
    .premultiplies        = true,
    .stream_open          = cuda_stream_open,
    .stream_advise        = cuda_stream_advise,
    .stream_reach         = cuda_stream_reach,
    .stream_describe      = cuda_stream_describe,
};
