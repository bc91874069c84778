/* Sets a team up for enqueued calls. Each pair of ranks does so at its first call together. */
#include "components/tl/cuda/enqueued/describe.h"
#include "components/tl/cuda/enqueued/group.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

static size_t connect_page_bytes(uint32_t size)
{
    return sizeof(gpu_page_t) + size * sizeof(gpu_page_rank_t);
}

/* Kernels reach only one page of the segment, so the gpu_page_t must not straddle two. Twice its
 * size leaves room to move it to the start of the next. */
size_t cuda_group_shared_bytes(uint32_t size)
{
    return size > GPU_MAX_RANKS
               ? 0
               : _Alignof(cuda_member_t) + size * sizeof(cuda_member_t) +
                     CUDA_LEDGER_CALLS * sizeof(uint64_t) + 2 * connect_page_bytes(size);
}

ucc_status_t cuda_group_create(cuda_team_t *team, char *shared)
{
    if (team->size > GPU_MAX_RANKS || !team->context->gpu->launcher)
        return UCC_OK;
    cuda_group_t *group = team->group = calloc(1, sizeof(*group));
    if (!group)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a tl/cuda team");
    group->context = team->context;
    group->params  = team->params;
    group->ops     = team->context->gpu->launcher;
    group->rank    = team->rank;
    group->size    = team->size;
    group->members = (cuda_member_t *)(shared + -(uintptr_t)shared % _Alignof(cuda_member_t));
    group->own     = &group->members[group->rank];
    group->ledger  = (uint64_t *)&group->members[group->size];

    char        *after = (char *)&group->ledger[CUDA_LEDGER_CALLS];
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), left = page - (uintptr_t)after % page;
    group->page = (gpu_page_t *)(after + (left < connect_page_bytes(group->size) ? left : 0));
    return UCC_OK;
}

bool cuda_groups_are_idle(void *state)
{
    const cuda_context_t *context = state;
    const cuda_group_t   *group;
    LIST_FOREACH (group, &context->groups, entry)
        if (!group->faulted && group->ops->test(group->launcher) == UCC_INPROGRESS)
            return false;
    return !tutti_proxy_is_busy(context->core);
}

void cuda_groups_stop_at(void *context, double when)
{
    cuda_group_t *group;
    LIST_FOREACH (group, &((cuda_context_t *)context)->groups, entry)
        group->stop_at = when;
}

/* Closing the launcher waits for the kernels of every team, so the monitor goes last. */
bool cuda_group_destroy(cuda_group_t *group, bool force)
{
    if (group && group->launcher) {
        if (!force && !cuda_groups_are_idle(group->context))
            return false;
        group->ops->drain(group->launcher);
        cuda_registry_close(group);
        group->ops->close(group->launcher);
        cuda_monitor_stop(group);
        LIST_REMOVE(group, entry);
    }
    if (group)
        cuda_store(&group->own->closed, true);
    free(group);
    return true;
}

static bool connect_open(cuda_group_t *group, void *stream)
{
    const tutti_launcher_attr_t *attr = &group->own->attr;
    tutti_launcher_t            *launcher;
    if (group->ops->open(stream, &group->page->ranks[group->rank].ended, GPU_REGION_BYTES,
                         &launcher, &group->own->attr) != UCC_OK)
        return false;
    if (!(group->registry = calloc(1, sizeof(*group->registry))) || !cuda_monitor_start(group)) {
        group->ops->close(launcher);
        free(group->registry);
        return false;
    }
    const size_t offset =
        (size_t)((char *)&group->page->ranks[group->rank].ended - (char *)group->page);
    group->gpu =
        (gpu_team_t){.page = attr->ended - offset, .rank = group->rank, .size = group->size};
    group->gpu.regions[group->rank] = attr->region.base;
    cuda_lay_out(&group->gpu, 1);
    group->connected = 1U << group->rank;
    group->launcher  = launcher;
    LIST_INSERT_HEAD(&group->context->groups, group, entry);
    return true;
}

static void connect_map(cuda_group_t *group, uint32_t rank)
{
    const cuda_member_t *peer    = &group->members[rank];
    cuda_member_t       *own     = group->own;
    const uint64_t       opening = cuda_load(&peer->opening);
    if (opening == CUDA_UNOPENED || own->tried >> rank & 1)
        return;
    if (rank == group->rank ||
        (opening == CUDA_OPENED &&
         group->ops->map(group->launcher, &peer->attr.place, &peer->attr.region,
                         &group->gpu.regions[rank]) == UCC_OK))
        cuda_store(&own->mapped, own->mapped | 1U << rank);
    if (own->mapped == cuda_everyone(group))
        cuda_store(&own->joins_from, own->made + 1);
    cuda_store(&own->tried, own->tried | 1U << rank);
}

void cuda_group_map_peers(cuda_group_t *group)
{
    for (uint32_t rank = 0; rank < group->size && group->launcher; rank++)
        connect_map(group, rank);
}

/* Finds how the ranks share GPUs, and how many blocks a collective gets. It reads only what all
 * have published, so all ranks agree. */
static void connect_survey(cuda_group_t *group)
{
    group->channels = group->proxied ? CUDA_PROXIED_CHANNELS : UINT_MAX;
    group->one_gpu  = true;
    for (uint32_t a = 0; a < group->size; a++) {
        const tutti_gpu_place_t *place  = cuda_place(group, a);
        unsigned                 on_gpu = 1;
        for (uint32_t b = 0; b < group->size; b++) {
            if (a == b)
                continue;
            on_gpu += place->device == cuda_place(group, b)->device;
            group->takes_turns |= cuda_take_turns(place, cuda_place(group, b));
            group->shares_context |= cuda_same_context(place, cuda_place(group, b));
        }
        group->one_gpu &= on_gpu == group->size;
        group->channels =
            MIN(group->channels, cuda_collective_channels(on_gpu, place->multiprocessors));
    }
    cuda_lay_out(&group->gpu, group->channels);
    tutti_log(TUTTI_LOG_INFO, "the kernels of a team of %u %s, with up to %u blocks each",
              group->size, group->takes_turns ? "take turns on a GPU" : "run side by side",
              group->channels);
}

/* UCC_OK once `rank` has mapped the regions of all `ranks`, and an error if it cannot. */
static ucc_status_t connect_judge(const cuda_group_t *group, uint32_t rank, unsigned ranks)
{
    const cuda_member_t *member = &group->members[rank];
    if (cuda_load(&member->opening) == CUDA_REFUSED)
        return tutti_unusable("rank %u could not set its GPU up for enqueued calls",
                              tutti_job_rank(group->params->team, rank));
    if ((cuda_load(&member->tried) & ranks) != ranks)
        return UCC_INPROGRESS;
    if ((cuda_load(&member->mapped) & ranks) != ranks)
        return tutti_unusable("rank %u cannot map the GPU memory of all its peers",
                              tutti_job_rank(group->params->team, rank));
    return UCC_OK;
}

static void connect_wait(cuda_group_t *group, uint32_t rank, unsigned ranks, double timeout)
{
    const double now = tutti_now();
    if (group->waiting_since == 0)
        group->waiting_since = now;
    /* One that has opened may itself be waiting for another. */
    if (now - group->waiting_since > timeout &&
        (cuda_load(&group->members[rank].opening) == CUDA_UNOPENED ||
         (group->own->tried & ranks) == ranks))
        cuda_group_stop(group,
                        (tutti_stream_fault_t){TUTTI_STREAM_TIMED_OUT, .peer = rank,
                                               .ours = {(uint64_t)(timeout * 1e9)}},
                        NULL);
    else if (cuda_monitor_is_gone(group, rank) &&
             connect_judge(group, rank, ranks) == UCC_INPROGRESS)
        cuda_monitor_report_gone(group, rank);
}

ucc_status_t cuda_group_connect(cuda_group_t *group, unsigned ranks, void *stream, double timeout)
{
    if (ranks == cuda_everyone(group) ? group->channels != 0 : (group->connected & ranks) == ranks)
        return UCC_OK;
    if (group->own->opening == CUDA_UNOPENED)
        cuda_store(&group->own->opening, connect_open(group, stream) ? CUDA_OPENED : CUDA_REFUSED);
    cuda_group_map_peers(group);

    ucc_status_t status = UCC_OK;
    for (uint32_t rank = 0; rank < group->size && status >= 0; rank++) {
        const ucc_status_t its = ranks >> rank & 1 ? connect_judge(group, rank, ranks) : UCC_OK;
        if (its != UCC_OK)
            status = its;
        if (its == UCC_INPROGRESS && rank != group->rank && group->launcher)
            connect_wait(group, rank, ranks, timeout);
    }
    if (status != UCC_INPROGRESS)
        group->waiting_since = 0;
    if (status != UCC_OK)
        return status;
    group->connected |= ranks;
    if (ranks == cuda_everyone(group))
        connect_survey(group);
    return UCC_OK;
}
