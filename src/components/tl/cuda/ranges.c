/* Keeps track of which of our ranges the peers have mapped, and which of theirs we have.
 *
 * A range is known by its id, so an address that is freed and allocated again is a new range. A
 * mapping keeps freed memory from going back to the GPU, so the owner looks for freed ranges. */
#include "components/tl/cuda/ranges.h"

#define RANGES_SWEEP_SECONDS 0.02

static bool range_same(const tutti_mem_attr_t *a, const tutti_mem_attr_t *b)
{
    return a->id == b->id && a->base == b->base && a->bytes == b->bytes;
}

void cuda_export_set_live(cuda_team_t *team, unsigned slot, bool live)
{
    uint64_t      *word = &team->own->live[slot / 64];
    const uint64_t bit  = 1ULL << slot % 64;
    cuda_store(word, live ? *word | bit : *word & ~bit);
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
        tutti_mem_attr_t        now;
        if (range->pieces && (team->context->mc->query(range->base, range->bytes, &now) != UCC_OK ||
                              !range_same(range, &now)))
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
    if (now < context->sweep_at)
        return;
    context->sweep_at = now + RANGES_SWEEP_SECONDS;
    cuda_ranges_sweep(context);
}

/* An empty slot, or else the one that has gone unused longest. */
static unsigned range_spare_slot(cuda_team_t *team)
{
    unsigned oldest = 0;
    for (unsigned slot = 0; slot < CUDA_SLOTS; slot++)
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
    while (slot < team->n_exports && !range_same(&team->exports[slot].range, range))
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
