/* TL NCCL: hands calls on GPU buffers to NVIDIA's NCCL, on a stream of the team's own.
 *
 * A team's communicator is made at its first such call, when the device is known. It never blocks,
 * so the core goes on watching the call, and a failure aborts the communicator. */
#include "components/tl/nccl/library.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

/* The longest that a context's end waits for NCCL to send a team's last bytes. */
#define TABLE_FLUSH_SECONDS 1.0

typedef struct table_settings {
    const char *library;
} table_settings_t;

typedef struct table_context {
    library_t         library;
    const tutti_mc_t *mc;
} table_context_t;

typedef struct table_team {
    const library_t              *library;
    const tutti_mc_t             *mc;
    const tutti_tl_team_params_t *params;
    library_id_t                  own_id, *ids; /* Rank 0's counts. */
    library_comm_t                comm;
    void                         *stream, *stream_owner;
    int                           device;
    bool                          aborted, finalizing;
    /* The running call waits for the communicator, for NCCL's launch, and then for `end`. */
    enum { TABLE_POSTED, TABLE_ENQUEUED, TABLE_LAUNCHED } stage;
    tutti_mark_t end;
} table_team_t;

/* ---- Contexts and teams ---- */

static ucc_status_t table_context_create(const tutti_tl_params_t *params, void **state)
{
    const table_settings_t *settings = params->settings;
    table_context_t         found    = {.mc = tutti_mc_for(UCC_MEMORY_TYPE_CUDA)};
    if (!found.mc || !found.mc->stream_open)
        return tutti_unusable("no usable component serves CUDA memory");
    const ucc_status_t status = library_load(settings->library, &found.library);
    if (status != UCC_OK)
        return status;
    table_context_t *context = malloc(sizeof(*context));
    if (!context)
        return tutti_unusable("no memory for a context");
    *context = found;
    *state   = context;
    return UCC_OK;
}

static void table_context_get_attr(void *state, tutti_tl_attr_t *attr)
{
    if (attr->mask & TUTTI_TL_ATTR_MEM_TYPES)
        attr->mem_types = ((const table_context_t *)state)->mc->mem_types;
}

static void table_describe(void *state, tutti_fact_fn emit, void *arg)
{
    char text[48];
    int  version = 0;
    ((const table_context_t *)state)->library.ncclGetVersion(&version);
    (void)snprintf(text, sizeof(text), "%d.%d.%d", version / 10000, version / 100 % 100,
                   version % 100);
    emit(arg, "NCCL", text);
}

static ucc_status_t table_team_post(void *state, const tutti_tl_team_params_t *params,
                                    void **handle)
{
    const table_context_t *context = state;
    table_team_t made = {.library = &context->library, .mc = context->mc, .params = params};
    const int result = params->rank ? LIBRARY_SUCCESS : made.library->ncclGetUniqueId(&made.own_id);
    if (result != LIBRARY_SUCCESS)
        return tutti_unusable("NCCL gives no id: %s", made.library->ncclGetErrorString(result));
    table_team_t *team = malloc(sizeof(*team));
    if (!team || !(made.ids = calloc(params->size, sizeof(*made.ids)))) {
        free(team);
        return tutti_unusable("no memory for a team of %u", params->size);
    }
    *team   = made;
    *handle = team;
    return UCC_OK;
}

static ucc_status_t table_team_test(void *handle)
{
    table_team_t *team = handle;
    return tutti_service_allgather(team->params, &team->own_id, team->ids, sizeof(team->own_id));
}

static int table_state(const table_team_t *team)
{
    int       state  = LIBRARY_SUCCESS;
    const int result = team->library->ncclCommGetAsyncError(team->comm, &state);
    return result == LIBRARY_SUCCESS ? state : result;
}

/* NCCL's kernel may end before its thread has sent the last bytes. Finalizing waits for those. */
static ucc_status_t table_team_destroy(void *handle, bool force)
{
    table_team_t *team = handle;
    if (team->comm) {
        const double end = tutti_now() + TABLE_FLUSH_SECONDS;
        int          state;
        if (!team->finalizing)
            team->library->ncclCommFinalize(team->comm);
        team->finalizing = true;
        while ((state = table_state(team)) == LIBRARY_IN_PROGRESS && force && tutti_now() < end)
            sched_yield();
        if (state == LIBRARY_IN_PROGRESS && !force)
            return UCC_INPROGRESS;
        (state == LIBRARY_SUCCESS ? team->library->ncclCommDestroy
                                  : team->library->ncclCommAbort)(team->comm);
    }
    if (team->stream)
        team->mc->stream_close(team->stream, team->stream_owner);
    free(team->ids);
    free(team);
    return UCC_OK;
}

/* ---- Calls ---- */

static ucc_status_t table_status(const table_team_t *team, int result)
{
    if (result == LIBRARY_SUCCESS || result == LIBRARY_IN_PROGRESS)
        return result == LIBRARY_SUCCESS ? UCC_OK : UCC_INPROGRESS;
    return tutti_team_error(team->params->team, UCC_ERR_NO_RESOURCE,
                            "NCCL fails on rank %u: %s; NCCL_DEBUG=WARN says more",
                            tutti_job_rank(team->params->team, team->params->rank),
                            team->library->ncclGetErrorString(result));
}

static ucc_status_t table_open(table_team_t *team)
{
    library_config_t   config = LIBRARY_NONBLOCKING;
    const ucc_status_t status = team->mc->stream_open(&team->stream, &team->stream_owner);
    if (status != UCC_OK)
        return status;
    return table_status(team, team->library->ncclCommInitRankConfig(
                                  &team->comm, (int)team->params->size, team->ids[0],
                                  (int)team->params->rank, &config));
}

/* Takes the call up to its launch, in its buffers' CUDA context. */
static ucc_status_t table_launch(table_team_t *team, const tutti_call_t *call)
{
    ucc_status_t status = team->comm ? table_status(team, table_state(team)) : table_open(team);
    if (status == UCC_OK && team->stage == TABLE_POSTED) {
        team->stage = TABLE_ENQUEUED;
        status = table_status(team, library_enqueue(team->library, call, team->comm, team->stream));
    }
    if (status == UCC_OK && (status = tutti_stream_mark(team->stream, &team->end)) == UCC_OK)
        team->stage = TABLE_LAUNCHED;
    return status;
}

static ucc_status_t table_coll_test(void *handle, const tutti_call_t *call, bool *moved)
{
    table_team_t *team = handle;
    ucc_status_t  status;
    unsigned      saved;
    if (team->stage == TABLE_LAUNCHED) {
        status = table_status(team, table_state(team));
    } else if (team->mc->enter(call->src.base, &saved)) {
        status = table_launch(team, call);
        team->mc->leave(saved);
        *moved |= status == UCC_OK;
    } else {
        status = tutti_fail(UCC_ERR_NO_RESOURCE, "cannot work in the CUDA context of a buffer");
    }
    return status == UCC_OK ? tutti_mark_test(&team->end) : status;
}

static ucc_status_t table_coll_post(void *handle, const tutti_call_t *call)
{
    table_team_t    *team = handle;
    tutti_mem_attr_t attr;
    bool             moved = false;
    if (call->src.mem_type == UCC_MEMORY_TYPE_HOST ||
        (call->dst.blocks && call->dst.mem_type == UCC_MEMORY_TYPE_HOST) || !library_takes(call) ||
        team->mc->query(call->src.base, 1, &attr) != UCC_OK)
        return TUTTI_PASS;
    team->stage = TABLE_POSTED;
    if (team->aborted)
        return tutti_team_error(team->params->team, UCC_ERR_NO_RESOURCE,
                                "an earlier call has failed, and has ended the team's NCCL "
                                "communicator: make a new team");
    if (team->comm && attr.device != team->device)
        return tutti_team_error(team->params->team, UCC_ERR_INVALID_PARAM,
                                "a buffer is on GPU %d, and the team's NCCL communicator on GPU %d",
                                attr.device, team->device);
    team->device = attr.device;
    return table_coll_test(team, call, &moved);
}

/* NCCL's kernels see the abort and end, and only then are the buffers free. */
static ucc_status_t table_coll_abort(void *handle, const tutti_call_t *call)
{
    table_team_t *team = handle;
    (void)call;
    if (team->comm)
        team->library->ncclCommAbort(team->comm);
    team->comm    = NULL;
    team->aborted = true;
    if (team->stage == TABLE_ENQUEUED && tutti_stream_mark(team->stream, &team->end) == UCC_OK)
        team->stage = TABLE_LAUNCHED;
    return team->stage == TABLE_LAUNCHED && tutti_mark_test(&team->end) == UCC_INPROGRESS
               ? UCC_INPROGRESS
               : UCC_OK;
}

static const tutti_setting_t table_settings[] = {
    {"LIBRARY", "libnccl.so.2", "NVIDIA's NCCL: a name for the loader, or a path.",
     TUTTI_SETTING_STRING, offsetof(table_settings_t, library), NULL},
    {0}};

TUTTI_EXPORT const tutti_tl_t tutti_plugin = {
    .head       = {sizeof(tutti_tl_t), TUTTI_PLUGIN_VERSION, "nccl", table_settings,
                   sizeof(table_settings_t)},
    .reach      = TUTTI_REACH_ANY,
    .score      = 70,
    .coll_types = UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_REDUCE_SCATTER |
                  UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLTOALL,
    .context_create   = table_context_create,
    .context_destroy  = free,
    .context_get_attr = table_context_get_attr,
    .describe         = table_describe,
    .team_post        = table_team_post,
    .team_test        = table_team_test,
    .team_destroy     = table_team_destroy,
    .coll_post        = table_coll_post,
    .coll_test        = table_coll_test,
    .coll_abort       = table_coll_abort,
    .on_request       = true,
};
