/* Has peers map the allocations that large enqueued calls use, without any call waiting for that.
 *
 * The owner offers one handle at a time. Each peer maps it when it next makes progress, and answers
 * with the address. Later launches carry those addresses, and the kernels find out among themselves
 * whether all have theirs. A graph may hold an address, so a mapping lasts until the owner frees
 * the allocation. */
#include "components/tl/cuda/enqueued/group.h"

#define REGISTRY_SWEEP_SECONDS 0.02
#define REGISTRY_RETRY_SECONDS 1.0

/* ---- As the owner ---- */

static bool registry_same(const tutti_mem_attr_t *a, const tutti_mem_attr_t *b)
{
    return a->id == b->id && a->base == b->base && a->bytes == b->bytes;
}

static void registry_retire_freed(cuda_group_t *group)
{
    cuda_registry_t *registry = group->registry;
    for (unsigned slot = 0; slot < registry->n_slots; slot++) {
        const tutti_mem_attr_t *range = &registry->slots[slot].range;
        tutti_mem_attr_t        now;
        if (!range->pieces || (group->context->mc->query(range->base, 1, &now) == UCC_OK &&
                               registry_same(range, &now)))
            continue;
        registry->slots[slot] = (cuda_registration_t){0};
        __atomic_fetch_add(&group->own->generations[slot], 1, __ATOMIC_RELAXED);
        cuda_store(&group->own->retired, group->own->retired + 1);
    }
}

static cuda_registration_t *registry_find(cuda_group_t *group, const tutti_mem_attr_t *range)
{
    cuda_registry_t *registry = group->registry;
    unsigned         slot;
    for (slot = 0; slot < registry->n_slots; slot++)
        if (registry_same(&registry->slots[slot].range, range))
            return &registry->slots[slot];
    registry_retire_freed(group);
    for (slot = 0; slot < registry->n_slots && registry->slots[slot].range.pieces;)
        slot++;
    if (slot == CUDA_REGISTRATIONS)
        return NULL;
    registry->n_slots += slot == registry->n_slots;
    registry->slots[slot].range = *range;
    return &registry->slots[slot];
}

const cuda_registration_t *cuda_register(cuda_group_t *group, const tutti_mem_attr_t *range,
                                         unsigned ranks)
{
    cuda_registration_t *entry =
        range->sharing & TUTTI_SHARE_HANDLE ? registry_find(group, range) : NULL;
    for (uint32_t rank = 0; entry && rank < group->size; rank++) {
        const unsigned bit = 1U << rank;
        if (!(ranks & bit) || entry->addresses[rank])
            continue;
        if (cuda_place(group, rank)->process == cuda_place(group, group->rank)->process) {
            entry->addresses[rank] = (uintptr_t)range->base;
        } else if (!(entry->wanted & bit) ||
                   (entry->answered & bit &&
                    tutti_now() > entry->wanted_at + REGISTRY_RETRY_SECONDS)) {
            entry->wanted |= bit;
            entry->answered &= ~bit;
            entry->wanted_at         = tutti_now();
            group->registry->pending = true;
        }
    }
    return entry;
}

/* Returns whether all who were asked have answered. */
static bool registry_take_answers(cuda_group_t *group)
{
    const cuda_member_t *own   = group->own;
    cuda_registration_t *entry = &group->registry->slots[own->slot];
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (own->asked >> rank & 1 &&
            cuda_load(&group->members[rank].answered[group->rank]) != own->offer)
            return false;
    if (own->generations[own->slot] != own->generation)
        return true;
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (own->asked >> rank & 1)
            entry->addresses[rank] = group->members[rank].answers[group->rank];
    entry->answered |= own->asked;
    return true;
}

static bool registry_offer_next(cuda_group_t *group)
{
    cuda_member_t *own = group->own;
    for (unsigned slot = 0; slot < group->registry->n_slots; slot++) {
        cuda_registration_t *entry = &group->registry->slots[slot];
        const unsigned       asked = entry->wanted & ~entry->answered;
        if (!asked)
            continue;
        if (group->ops->share(group->launcher, entry->range.base, &own->handle) != UCC_OK) {
            entry->answered |= asked;
            continue;
        }
        own->asked      = asked;
        own->slot       = (uint16_t)slot;
        own->generation = own->generations[slot];
        own->offer++;
        for (uint32_t rank = 0; rank < group->size; rank++) {
            if (asked >> rank & 1) {
                cuda_store(&own->offers[rank], own->offer);
                tutti_peer_wake(group->peers[rank]);
            }
        }
        return true;
    }
    return false;
}

/* ---- As a peer ---- */

/* Returns whether none of the owner's freed allocations is mapped any more. */
static bool registry_unmap_freed(cuda_group_t *group, uint32_t owner)
{
    const cuda_member_t *member  = &group->members[owner];
    const uint64_t       retired = cuda_load(&member->retired);
    if (retired == group->registry->swept[owner])
        return true;
    /* Unmapping waits for the streams, and keeps us from launching what they may wait for. */
    if (!cuda_groups_are_idle(group->context))
        return false;
    for (unsigned slot = 0; slot < CUDA_REGISTRATIONS; slot++) {
        cuda_peer_mapping_t *mapping = &group->registry->mappings[owner][slot];
        if (mapping->address &&
            mapping->generation != __atomic_load_n(&member->generations[slot], __ATOMIC_RELAXED)) {
            group->ops->unmap(group->launcher, mapping->address);
            mapping->address = 0;
        }
    }
    group->registry->swept[owner] = retired;
    return true;
}

/* The driver will not open a handle while that of a freed allocation overlaps it. */
static void registry_answer(cuda_group_t *group, uint32_t owner)
{
    const cuda_member_t *member = &group->members[owner];
    const uint64_t       offer  = cuda_load(&member->offers[group->rank]);
    if (offer == group->own->answered[owner] || !registry_unmap_freed(group, owner))
        return;
    cuda_peer_mapping_t *mapping = &group->registry->mappings[owner][member->slot];
    mapping->generation          = member->generation;
    if (__atomic_load_n(&member->generations[member->slot], __ATOMIC_RELAXED) == member->generation)
        group->ops->map(group->launcher, &member->attr.place, &member->handle, &mapping->address);
    group->own->answers[owner] = mapping->address;
    cuda_store(&group->own->answered[owner], offer);
    tutti_peer_wake(group->peers[owner]);
}

void cuda_registry_progress(cuda_group_t *group, bool idle)
{
    cuda_registry_t *registry = group->registry;
    if (registry->offering && registry_take_answers(group))
        registry->offering = false;
    if (!registry->offering && registry->pending)
        registry->offering = registry->pending = registry_offer_next(group);
    for (uint32_t rank = 0; rank < group->size; rank++)
        registry_answer(group, rank);

    if (!idle || tutti_now() < registry->sweep_at)
        return;
    registry->sweep_at = tutti_now() + REGISTRY_SWEEP_SECONDS;
    registry_retire_freed(group);
    for (uint32_t rank = 0; rank < group->size; rank++)
        registry_unmap_freed(group, rank);
}
