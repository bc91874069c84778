/* Has every rank map the ranges that are new to it, and agree on whether all went well.
 *
 * In round 0 each rank says how many pieces it has. In each later round it offers one, and maps
 * those of the others, so few descriptors are ever on their way. */
#include "components/tl/cuda/exchange.h"

#include "components/tl/cuda/ranges.h"

#include <unistd.h>

#define EXCHANGE_FD_KEY 0

static void exchange_fail(cuda_team_t *team)
{
    cuda_store(&team->own->failed, cuda_stamp(team, team->exchange.round));
}

/* A rank whose CUDA context is new has none of our ranges. */
static void exchange_follow_epochs(cuda_team_t *team)
{
    uint32_t epochs = 0;
    for (uint32_t rank = 0; rank < team->size; rank++)
        epochs += cuda_rank_block(team, rank)->record.epoch;
    if (epochs == team->epochs)
        return;
    team->epochs = epochs;
    for (unsigned slot = 0; slot < team->n_exports; slot++)
        team->exports[slot].mapped = false;
}

void cuda_exchange_begin(cuda_team_t *team, const uint16_t slots[CUDA_SIDES], bool failed)
{
    cuda_exchange_t *exchange = &team->exchange;
    *exchange                 = (cuda_exchange_t){0};
    exchange_follow_epochs(team);
    team->own->offer.pieces = 0;
    for (unsigned i = 0; i < CUDA_SIDES; i++) {
        if (slots[i] == CUDA_NO_SLOT || (i > 0 && slots[i] == slots[0]))
            continue;
        const cuda_export_t *export = &team->exports[slots[i]];
        failed |= team->seq < export->retry_at;
        if (export->mapped || team->seq < export->retry_at)
            continue;
        exchange->slots[exchange->n_slots++] = slots[i];
        team->own->offer.pieces += export->range.pieces;
        cuda_export_set_live(team, slots[i], false);
    }
    if (failed)
        exchange_fail(team);
    team->next = 0;
}

static ucc_status_t exchange_send_fd(const cuda_team_t *team, int fd, uint64_t stamp)
{
    ucc_status_t status = UCC_OK;
    for (uint32_t rank = 0; rank < team->size && status == UCC_OK; rank++)
        if (rank != team->rank)
            status = tutti_fd_send(team->params, rank, EXCHANGE_FD_KEY, fd, &stamp, sizeof(stamp));
    close(fd);
    return status;
}

static void exchange_offer_piece(cuda_team_t *team)
{
    cuda_exchange_t        *exchange = &team->exchange;
    cuda_rank_block_t      *block    = team->own;
    const tutti_mem_attr_t *range    = &team->exports[exchange->slots[exchange->at]].range;

    block->piece_slot = exchange->slots[exchange->at];
    cuda_export_set_live(team, block->piece_slot, true);
    if (team->context->gpu->share(team->context->queue, range, exchange->offset, &block->piece) !=
            UCC_OK ||
        (block->piece.fd >= 0 &&
         exchange_send_fd(team, block->piece.fd, cuda_stamp(team, exchange->round)) != UCC_OK)) {
        block->piece_slot = CUDA_NO_SLOT;
        exchange_fail(team);
    } else if ((exchange->offset += block->piece.bytes) == range->bytes) {
        exchange->at++;
        exchange->offset = 0;
    }
}

/* Returns false while the piece's descriptor is still on its way. */
static bool exchange_take_piece(cuda_team_t *team, uint32_t rank)
{
    const tutti_gpu_ops_t *gpu   = team->context->gpu;
    const uint16_t         slot  = cuda_rank_block(team, rank)->piece_slot;
    tutti_piece_t          piece = cuda_rank_block(team, rank)->piece;
    if (slot == CUDA_NO_SLOT)
        return true;
    const bool   has_fd = piece.fd >= 0;
    ucc_status_t status = has_fd
                              ? cuda_receive_fd(team->params, rank, EXCHANGE_FD_KEY,
                                                cuda_stamp(team, team->exchange.round), &piece.fd)
                              : UCC_OK;
    if (status == UCC_INPROGRESS)
        return false;
    if (status == UCC_OK) {
        cuda_imports_t *imports = &team->imports[rank];
        imports->mapped[slot / 64] |= 1ULL << slot % 64;
        status = gpu->map(team->context->queue, &piece, &imports->slots[slot]);
        if (has_fd)
            close(piece.fd);
    }
    if (status != UCC_OK)
        exchange_fail(team);
    return true;
}

/* `next` goes over the ranks twice: to take their offers, then to see that they took ours. */
static bool exchange_round(cuda_team_t *team, bool *moved)
{
    cuda_exchange_t *exchange = &team->exchange;
    const uint32_t   round    = exchange->round;
    const uint64_t   stamp    = cuda_stamp(team, round);
    if (!exchange->offered) {
        if (round > 0 && round <= team->own->offer.pieces)
            exchange_offer_piece(team);
        cuda_store(&team->own->offered, stamp);
        exchange->offered = *moved = true;
    }
    for (; team->next < team->size; team->next++) {
        const cuda_rank_block_t *block = cuda_rank_block(team, team->next);
        if (cuda_load(&block->offered) < stamp)
            return false;
        if (block->offer.pieces > exchange->rounds)
            exchange->rounds = block->offer.pieces;
        if (round > 0 && round <= block->offer.pieces && team->next != team->rank &&
            !exchange_take_piece(team, team->next))
            return false;
    }
    if (team->own->taken != stamp) {
        /* The driver will not open a handle while that of a freed buffer overlaps it. */
        if (round == 0 && exchange->rounds > 0) {
            cuda_imports_sweep(team, false);
            cuda_ranges_sweep(team->context);
        }
        cuda_store(&team->own->taken, stamp);
    }
    for (; team->next < 2 * team->size; team->next++)
        if (cuda_load(&cuda_rank_block(team, team->next - team->size)->taken) < stamp)
            return false;
    return true;
}

static bool exchange_has_failed(const cuda_team_t *team)
{
    for (uint32_t rank = 0; rank < team->size; rank++) {
        const uint64_t failed = cuda_load(&cuda_rank_block(team, rank)->failed);
        if (failed >= cuda_stamp(team, 0) && failed <= cuda_stamp(team, team->exchange.round))
            return true;
    }
    return false;
}

void cuda_exchange_cancel(cuda_team_t *team)
{
    for (unsigned i = 0; i < team->exchange.n_slots; i++)
        cuda_export_set_live(team, team->exchange.slots[i], false);
}

ucc_status_t cuda_exchange_test(cuda_team_t *team, bool *moved)
{
    cuda_exchange_t *exchange = &team->exchange;
    bool             failed;
    for (;;) {
        if (!exchange_round(team, moved))
            return UCC_INPROGRESS;
        if ((failed = exchange_has_failed(team)) || exchange->round == exchange->rounds)
            break;
        exchange->round++;
        exchange->offered = false;
        team->next        = 0;
    }
    for (unsigned i = 0; i < exchange->n_slots; i++) {
        cuda_export_t *export = &team->exports[exchange->slots[i]];
        export->mapped        = !failed;
        if (failed && exchange->round > 0)
            export->retry_at = team->seq + (1ULL << export->failures++);
    }
    if (failed)
        cuda_exchange_cancel(team);
    return failed ? TUTTI_PASS : UCC_OK;
}
