/* Keeps track of which of our ranges the peers have mapped, and which of theirs we have.
 *
 * A range is known by its id, so an address that is freed and allocated again is a new range. A
 * mapping keeps freed memory from going back to the GPU, so the owner looks for freed ranges. */
#include "components/tl/cuda/ranges.h"

#include <sys/param.h>
#include <unistd.h>

/* A sweep asks the driver about each range, so many make it rarer. */
#define RANGES_SWEEP_SECONDS 0.02
#define RANGES_A_SWEEP       256

double cuda_sweep_seconds(unsigned ranges)
{
    const unsigned sweeps = 1 + ranges / RANGES_A_SWEEP;
    return RANGES_SWEEP_SECONDS * sweeps;
}

bool cuda_range_exists(const cuda_context_t *context, const tutti_mem_attr_t *range)
{
    tutti_mem_attr_t now;
    return context->mc->query(range->base, range->bytes, &now) == UCC_OK &&
           cuda_range_same(range, &now);
}

/* Descriptors with another stamp are left over from an attempt that failed. */
ucc_status_t cuda_receive_fd(const tutti_tl_team_params_t *params, uint32_t rank, uint64_t key,
                             uint64_t stamp, int *fd)
{
    for (;; close(*fd)) {
        uint64_t           its;
        const ucc_status_t status = tutti_fd_recv(params, rank, key, fd, &its, sizeof(its));
        if (status != UCC_OK || its == stamp)
            return status;
    }
}

void cuda_export_set_live(cuda_team_t *team, unsigned slot, bool live)
{
    cuda_slot_set(team->own->live, slot, live);
}

static void range_retire(cuda_team_t *team, unsigned slot)
{
    team->exports[slot] = (cuda_export_t){0};
    cuda_export_set_live(team, slot, false);
}

static void range_sweep_exports(cuda_team_t *team)
{
    for (unsigned slot = 0; slot < team->n_exports; slot++) {
        const tutti_mem_attr_t *range = &team->exports[slot].range;
        if (range->pieces && !cuda_range_exists(team->context, range))
            range_retire(team, slot);
    }
}

/* A team's ranges stay as they are while work may be running on them. */
void cuda_ranges_sweep(cuda_context_t *context)
{
    cuda_team_t *team;
    LIST_FOREACH (team, &context->teams, entry) {
        if (team->phase == CUDA_IDLE) {
            range_sweep_exports(team);
            cuda_imports_sweep(team, false);
        }
    }
}

void cuda_ranges_sweep_if_due(cuda_context_t *context, double now)
{
    const cuda_team_t *team;
    unsigned           ranges = 0;
    if (now < context->sweep_at)
        return;
    LIST_FOREACH (team, &context->teams, entry)
        ranges += team->n_exports;
    context->sweep_at = now + cuda_sweep_seconds(ranges);
    cuda_ranges_sweep(context);
}

/* An empty slot, or else the one that has gone unused longest. */
static unsigned range_spare_slot(cuda_team_t *team)
{
    unsigned oldest = 0;
    for (unsigned slot = 0; slot < MIN(team->n_exports + 1, CUDA_SLOTS); slot++)
        if (team->exports[slot].used < team->exports[oldest].used)
            oldest = slot;
    range_retire(team, oldest);
    if (oldest >= team->n_exports)
        team->n_exports = oldest + 1;
    return oldest;
}

uint16_t cuda_export_find(cuda_team_t *team, const tutti_mem_attr_t *range, uint64_t seq)
{
    unsigned slot = 0;
    while (slot < team->n_exports && !cuda_range_same(&team->exports[slot].range, range))
        slot++;
    if (slot == team->n_exports) {
        cuda_ranges_sweep(team->context);
        slot                      = range_spare_slot(team);
        team->exports[slot].range = *range;
    }
    team->exports[slot].used = seq;
    return (uint16_t)slot;
}

void cuda_imports_sweep(cuda_team_t *team, bool everything)
{
    for (uint32_t rank = 0; rank < team->size; rank++) {
        cuda_imports_t *imports = &team->imports[rank];
        for (unsigned word = 0; word < CUDA_SLOT_WORDS; word++) {
            uint64_t stale = imports->mapped[word];
            if (stale && !everything)
                stale &= ~cuda_load(&cuda_rank_block(team, rank)->live[word]);
            imports->mapped[word] &= ~stale;
            for (; stale; stale &= stale - 1)
                team->context->gpu->unmap(team->context->queue,
                                          &imports->slots[word * 64 + __builtin_ctzll(stale)]);
        }
    }
}
