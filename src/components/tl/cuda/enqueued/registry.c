/* Has peers map the ranges that large enqueued calls use, without any call waiting for that.
 *
 * The owner offers one allocation at a time. Each peer maps it when it next makes progress, and
 * answers with its range's address. Later launches carry those addresses, and the kernels find out
 * among themselves whether all have theirs. A graph may hold an address, so a mapping lasts until
 * the owner frees a part of the range. */
#include "components/tl/cuda/enqueued/group.h"
#include "components/tl/cuda/ranges.h"

#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

#define REGISTRY_RETRY_SECONDS 1.0
#define REGISTRY_FD_KEY        1

/* ---- As the owner ---- */

static void registry_retire_freed(cuda_group_t *group)
{
    cuda_registry_t *registry = group->registry;
    for (unsigned slot = 0; slot < registry->n_slots; slot++) {
        cuda_registration_t *entry = &registry->slots[slot];
        if (!entry->range.pieces || cuda_range_exists(group->context, &entry->range))
            continue;
        cuda_slot_set(group->own->live, slot, false);
        cuda_store(&group->own->retired, group->own->retired + 1);
        *entry = (cuda_registration_t){
            .wanted = entry->wanted, .answered = entry->wanted, .retired = group->own->retired};
    }
}

/* Whether the slot is empty, and every peer has unmapped the range that it held last. */
static bool registry_is_free(const cuda_group_t *group, unsigned slot)
{
    const cuda_registration_t *entry = &group->registry->slots[slot];
    if (entry->range.pieces || (group->registry->offering && group->own->slot == slot))
        return false;
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (entry->wanted >> rank & 1 &&
            cuda_load(&group->members[rank].swept[group->rank]) < entry->retired)
            return false;
    return true;
}

static cuda_registration_t *registry_find(cuda_group_t *group, const tutti_mem_attr_t *range)
{
    cuda_registry_t *registry = group->registry;
    unsigned         slot;
    for (slot = 0; slot < registry->n_slots; slot++)
        if (cuda_range_same(&registry->slots[slot].range, range))
            return &registry->slots[slot];
    registry_retire_freed(group);
    for (slot = 0; slot < registry->n_slots && !registry_is_free(group, slot);)
        slot++;
    if (slot == CUDA_SLOTS)
        return NULL;
    registry->n_slots += slot == registry->n_slots;
    registry->slots[slot] = (cuda_registration_t){.range = *range};
    cuda_slot_set(group->own->live, slot, true);
    return &registry->slots[slot];
}

/* Peer access opens plain memory to the other GPUs of a process, but not VMM. */
const cuda_registration_t *cuda_register(cuda_group_t *group, const tutti_mem_attr_t *range,
                                         unsigned ranks)
{
    cuda_registration_t *entry =
        range->sharing & (TUTTI_SHARE_HANDLE | TUTTI_SHARE_FD) ? registry_find(group, range) : NULL;
    for (uint32_t rank = 0; entry && rank < group->size; rank++) {
        const unsigned bit = 1U << rank;
        if (!(ranks & bit) || entry->addresses[rank])
            continue;
        if (range->sharing & TUTTI_SHARE_HANDLE &&
            cuda_place(group, rank)->process == cuda_place(group, group->rank)->process) {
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

static bool registry_send_fd(const cuda_group_t *group, uint64_t offer)
{
    const cuda_member_t *own  = group->own;
    bool                 sent = true;
    for (uint32_t rank = 0; rank < group->size && sent; rank++)
        sent = !(own->asked >> rank & 1) ||
               tutti_fd_send(group->params, rank, REGISTRY_FD_KEY, own->piece.fd, &offer,
                             sizeof(offer)) == UCC_OK;
    close(own->piece.fd);
    return sent;
}

/* Offers the allocation at that offset of our `slot` to the ranks that are `asked`. */
static bool registry_offer(cuda_group_t *group, size_t offset)
{
    cuda_member_t       *own   = group->own;
    cuda_registration_t *entry = &group->registry->slots[own->slot];
    own->offer++;
    if (group->context->gpu->share(own->attr.queue, &entry->range, offset, &own->piece) != UCC_OK ||
        (own->piece.fd >= 0 && !registry_send_fd(group, own->offer))) {
        entry->answered |= own->asked;
        return false;
    }
    for (uint32_t rank = 0; rank < group->size; rank++) {
        if (own->asked >> rank & 1) {
            cuda_store(&own->offers[rank], own->offer);
            tutti_peer_wake(group->peers[rank]);
        }
    }
    return true;
}

/* Returns whether an offer is still out: the last one, or that of its range's next allocation. */
static bool registry_follow_offer(cuda_group_t *group)
{
    const cuda_member_t *own    = group->own;
    cuda_registration_t *entry  = &group->registry->slots[own->slot];
    const size_t         end    = own->piece.offset + own->piece.bytes;
    bool                 mapped = true;
    for (uint32_t rank = 0; rank < group->size; rank++) {
        if (!(own->asked >> rank & 1))
            continue;
        if (cuda_load(&group->members[rank].answered[group->rank]) != own->offer)
            return true;
        mapped &= group->members[rank].answers[group->rank] != 0;
    }
    if (end < entry->range.bytes && mapped)
        return registry_offer(group, end);
    for (uint32_t rank = 0; rank < group->size && end == entry->range.bytes; rank++)
        if (own->asked >> rank & 1)
            entry->addresses[rank] = group->members[rank].answers[group->rank];
    entry->answered |= own->asked;
    return false;
}

static bool registry_offer_next(cuda_group_t *group)
{
    for (unsigned slot = 0; slot < group->registry->n_slots; slot++) {
        const cuda_registration_t *entry = &group->registry->slots[slot];
        if (!(entry->wanted & ~entry->answered))
            continue;
        group->own->asked = entry->wanted & ~entry->answered;
        group->own->slot  = slot;
        if (registry_offer(group, 0))
            return true;
    }
    return false;
}

/* ---- As a peer ---- */

/* Unmapping waits for all streams, and their kernels may be waiting for a launch that we have yet
 * to make. So it happens only while no call is open. Returns whether the mapping is gone. */
static bool registry_unmap(const cuda_group_t *group, tutti_mapping_t *mapping)
{
    if (mapping->address && cuda_groups_are_idle(group->context))
        group->context->gpu->unmap(group->own->attr.queue, mapping);
    return !mapping->address;
}

/* Returns whether none of the owner's freed ranges is mapped any more. */
static bool registry_unmap_freed(cuda_group_t *group, uint32_t owner)
{
    const cuda_member_t *member  = &group->members[owner];
    const uint64_t       retired = cuda_load(&member->retired);
    if (retired == group->own->swept[owner])
        return true;
    for (unsigned slot = 0; slot < group->registry->n_mappings[owner]; slot++)
        if (!cuda_slot_is_set(member->live, slot) &&
            !registry_unmap(group, &group->registry->mappings[owner][slot]))
            return false;
    cuda_store(&group->own->swept[owner], retired);
    return true;
}

/* The driver will not open a handle while that of a freed allocation overlaps it. A range's first
 * allocation also replaces whatever an attempt that failed has left of it. */
static void registry_answer(cuda_group_t *group, uint32_t owner)
{
    const cuda_member_t *member = &group->members[owner];
    const uint64_t       offer  = cuda_load(&member->offers[group->rank]);
    if (offer == group->own->answered[owner] || !registry_unmap_freed(group, owner))
        return;
    tutti_mapping_t *mapping = &group->registry->mappings[owner][member->slot];
    tutti_piece_t    piece   = member->piece;
    const bool       has_fd  = piece.fd >= 0;
    if (piece.offset == 0 && !registry_unmap(group, mapping))
        return;
    ucc_status_t status =
        has_fd ? cuda_receive_fd(group->params, owner, REGISTRY_FD_KEY, offer, &piece.fd) : UCC_OK;
    if (status == UCC_INPROGRESS)
        return;
    const bool mapped = status == UCC_OK && cuda_slot_is_set(member->live, member->slot) &&
                        group->context->gpu->map(group->own->attr.queue, &piece, mapping) == UCC_OK;
    if (has_fd && status == UCC_OK)
        close(piece.fd);
    group->registry->n_mappings[owner] = MAX(group->registry->n_mappings[owner], member->slot + 1);
    group->own->answers[owner]         = mapped ? mapping->address : 0;
    cuda_store(&group->own->answered[owner], offer);
    tutti_peer_wake(group->peers[owner]);
}

void cuda_registry_progress(cuda_group_t *group, bool idle)
{
    cuda_registry_t *registry = group->registry;
    if (registry->offering)
        registry->offering = registry_follow_offer(group);
    if (!registry->offering && registry->pending)
        registry->offering = registry->pending = registry_offer_next(group);
    for (uint32_t rank = 0; rank < group->size; rank++)
        registry_answer(group, rank);

    if (!idle || tutti_now() < registry->sweep_at)
        return;
    registry->sweep_at = tutti_now() + cuda_sweep_seconds(registry->n_slots);
    registry_retire_freed(group);
    for (uint32_t rank = 0; rank < group->size; rank++)
        registry_unmap_freed(group, rank);
}

void cuda_registry_close(cuda_group_t *group)
{
    for (uint32_t owner = 0; owner < group->size; owner++)
        for (unsigned slot = 0; slot < group->registry->n_mappings[owner]; slot++)
            group->context->gpu->unmap(group->own->attr.queue,
                                       &group->registry->mappings[owner][slot]);
    for (unsigned slot = 0; slot < group->registry->n_slots; slot++)
        cuda_slot_set(group->own->live, slot, false);
    cuda_store(&group->own->retired, group->own->retired + 1);
    free(group->registry);
}
