/* Messages between contexts. Each has a ring of cells that any near peer may fill, and that it
 * empties whenever it is polled, so no message waits for another's receiver.
 *
 * A short message is one record in a cell. A longer one is offered, and flows in pieces once its
 * receiver has granted it. A piece lies in a window of the sender's arena, or in its cell if the
 * arena is full. Records that have had to wait for room share a cell. Nobody touches another
 * process's buffers, so any message can be cancelled at once. */
#include "components/tl/shm/inbox.h"

#include "utils/macros.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#define INBOX_ROOM       (SHM_CELL_BYTES - sizeof(uint64_t))
#define INBOX_DATA_BYTES (INBOX_ROOM - sizeof(inbox_record_t))
/* A peer's windows that are under way, and their blocks. Both copies overlap, within L2. */
#define INBOX_WINDOWS       4
#define INBOX_WINDOW_BLOCKS 5
#define INBOX_WINDOW_BYTES  ((size_t)INBOX_WINDOW_BLOCKS * SHM_BLOCK_BYTES)
#define INBOX_LEAST_WINDOW  ((size_t)8 << 10)
/* An offer's handle is its sender's ticket, with a bit that keeps it from being 0. */
#define INBOX_OFFERED ((uintptr_t)1 << 32)

typedef enum { INBOX_WHOLE, INBOX_OFFER, INBOX_GRANT, INBOX_PIECE, INBOX_WINDOW } inbox_kind_t;
typedef enum { INBOX_FREE, INBOX_CLAIMED, INBOX_FULL, INBOX_VOID } inbox_phase_t;

/* With the cell's state and 8 bytes of data, it fills one cache line. */
typedef struct __attribute__((may_alias)) {
    uint8_t  kind;
    bool     more;   /* Another record follows in this cell. */
    uint16_t bytes;  /* Of `data`. That of an offer or a grant is the message's length. */
    uint32_t ticket; /* Of the transfer that sends it. */
    union {
        tutti_header_t header; /* Of a whole message or an offer. */
        uint32_t target; /* Of a grant or a piece: the ticket of the transfer that it is for. */
    };
    char data[];
} inbox_record_t;

/* The data of an INBOX_WINDOW. */
typedef struct {
    uint32_t place, bytes;
} inbox_piece_t;

typedef struct {
    /* The lap (30 bits), the phase (2) and the claimer (32). A sender claims a cell with a
     * compare-and-swap and marks it full with release order; the owner frees it for the next lap.
     */
    uint64_t state;
    char     records[INBOX_ROOM];
} inbox_cell_t;

typedef struct {
    inbox_cell_t cells[SHM_CELLS];
    uint64_t     tail; /* The next cell to claim. Whoever sees that one claimed moves it on. */
} inbox_ring_t;

/* Lies in a message's scratch. */
typedef struct __attribute__((may_alias)) inbox_transfer {
    TAILQ_ENTRY(inbox_transfer) entry;
    struct inbox_queue *queue;
    inbox_kind_t        next; /* The record that it has to send. */
    uint32_t            ticket, peer_ticket;
    size_t              done, bytes;
} inbox_transfer_t;

typedef TAILQ_HEAD(inbox_queue, inbox_transfer) inbox_queue_t;

/* What waits to be sent to one peer. It is that peer's `state`. */
typedef struct inbox_outbox {
    LIST_ENTRY(inbox_outbox) entry; /* While it has something to send, or a window. */
    bool          listed;
    tutti_peer_t *peer;
    inbox_queue_t records, pieces; /* To send. Pieces go last, so short messages pass long ones. */
    /* A queue of windows. One is free again once the cell that tells of it has left this state. */
    struct {
        uint64_t            blocks, full;
        const inbox_cell_t *cell;
    } windows[INBOX_WINDOWS];
    unsigned    first_window, n_windows;
    shm_tuner_t tuners[SHM_TUNERS];
} inbox_outbox_t;

struct shm_inbox {
    inbox_ring_t  *ring;
    uint64_t       head, freed; /* The next cell to read, and to give back. */
    size_t         taken;       /* Bytes of the cell at `head`, if memory ran out within it. */
    uint32_t       id, tickets;
    ucc_context_h  core;
    shm_context_t *context;
    LIST_HEAD(, inbox_outbox) sending;
    inbox_queue_t waiting; /* For a grant, or for pieces. */
};

static uint64_t inbox_state(uint64_t position, inbox_phase_t phase, uint32_t claimer)
{
    return position / SHM_CELLS << 34 | (uint64_t)phase << 32 | claimer;
}

static inbox_transfer_t *inbox_transfer(tutti_message_t *message)
{
    return (inbox_transfer_t *)message->scratch;
}

static tutti_message_t *inbox_message(inbox_transfer_t *transfer)
{
    return TUTTI_OWNER(transfer, tutti_message_t, scratch);
}

static size_t inbox_record_bytes(size_t data_bytes)
{
    return sizeof(inbox_record_t) + roundup(data_bytes, sizeof(uint64_t));
}

static void inbox_move(inbox_transfer_t *transfer, inbox_queue_t *queue)
{
    if (transfer->queue)
        TAILQ_REMOVE(transfer->queue, transfer, entry);
    if ((transfer->queue = queue))
        TAILQ_INSERT_TAIL(queue, transfer, entry);
}

static void inbox_end(inbox_transfer_t *transfer, ucc_status_t status)
{
    inbox_move(transfer, NULL);
    tutti_message_end(inbox_message(transfer), status);
}

/* ---- Sending ---- */

static void inbox_pass(inbox_ring_t *ring, uint64_t position)
{
    __atomic_compare_exchange_n(&ring->tail, &position, position + 1, false, __ATOMIC_RELEASE,
                                __ATOMIC_RELAXED);
}

/* NULL if the ring is full. The owner polls the cell's first line, and would take it back if we
 * were slow, so the tail moves on only in inbox_publish. */
static inline inbox_cell_t *inbox_claim(const shm_inbox_t *inbox, inbox_ring_t *ring,
                                        uint64_t *position)
{
    for (;; inbox_pass(ring, *position)) {
        *position           = TUTTI_ACQUIRE(ring->tail);
        inbox_cell_t *cell  = &ring->cells[*position % SHM_CELLS];
        uint64_t      state = inbox_state(*position, INBOX_FREE, 0);
        if (__atomic_compare_exchange_n(&cell->state, &state,
                                        inbox_state(*position, INBOX_CLAIMED, inbox->id), false,
                                        __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE))
            return cell;
        if (state >> 34 == inbox_state(*position - SHM_CELLS, INBOX_FREE, 0) >> 34)
            return NULL;
    }
}

static inline void inbox_publish(const tutti_peer_t *peer, inbox_cell_t *cell, uint64_t position)
{
    TUTTI_RELEASE(cell->state, inbox_state(position, INBOX_FULL, 0));
    inbox_pass(peer->shared, position);
    tutti_peer_wake(peer);
}

static size_t inbox_data_bytes(const inbox_transfer_t *transfer)
{
    return transfer->next == INBOX_OFFER || transfer->next == INBOX_GRANT
               ? sizeof(transfer->bytes)
               : MIN(transfer->bytes - transfer->done, INBOX_DATA_BYTES);
}

/* Writes the transfer's next record, and moves the transfer on. */
static void inbox_write(shm_inbox_t *inbox, inbox_transfer_t *transfer, inbox_record_t *record)
{
    const tutti_message_t *message = inbox_message(transfer);
    const size_t           bytes   = inbox_data_bytes(transfer);
    const bool             carries = transfer->next == INBOX_WHOLE || transfer->next == INBOX_PIECE;

    if (bytes)
        memcpy(record->data,
               carries ? (char *)message->buffer + transfer->done : (char *)&transfer->bytes,
               bytes);
    record->kind   = (uint8_t)transfer->next;
    record->more   = false;
    record->bytes  = (uint16_t)bytes;
    record->ticket = transfer->ticket;
    if (transfer->next >= INBOX_GRANT)
        record->target = transfer->peer_ticket;
    else
        record->header = message->header;
    transfer->done += carries ? bytes : 0;
    if (transfer->done == transfer->bytes)
        inbox_end(transfer, UCC_OK);
    else if (!carries)
        inbox_move(transfer, &inbox->waiting);
}

static inbox_transfer_t *inbox_next(const inbox_outbox_t *outbox)
{
    return TAILQ_FIRST(TAILQ_EMPTY(&outbox->records) ? &outbox->pieces : &outbox->records);
}

static void inbox_free_windows(const shm_inbox_t *inbox, inbox_outbox_t *outbox, bool all)
{
    for (; outbox->n_windows; outbox->n_windows--, outbox->first_window++) {
        const unsigned first = outbox->first_window % INBOX_WINDOWS;
        if (!all &&
            TUTTI_ACQUIRE(outbox->windows[first].cell->state) == outbox->windows[first].full)
            break;
        inbox->context->leased &= ~outbox->windows[first].blocks;
    }
}

void shm_inbox_reclaim(const shm_inbox_t *inbox)
{
    inbox_outbox_t *outbox;
    LIST_FOREACH (outbox, &inbox->sending, entry)
        inbox_free_windows(inbox, outbox, false);
}

/* Sends the transfer's next piece through the window that has `blocks`, with a cell of its own. */
static void inbox_write_window(const shm_inbox_t *inbox, inbox_outbox_t *outbox, uint64_t blocks,
                               inbox_cell_t *cell, uint64_t full)
{
    inbox_transfer_t *transfer = inbox_next(outbox);
    inbox_record_t   *record   = (inbox_record_t *)cell->records;
    const size_t      step =
        MIN(MAX(transfer->bytes / INBOX_WINDOWS, INBOX_LEAST_WINDOW), INBOX_WINDOW_BYTES);
    const inbox_piece_t piece = {(uint32_t)__builtin_ctzll(blocks) * SHM_BLOCK_BYTES,
                                 (uint32_t)MIN(transfer->bytes - transfer->done, step & -SHM_LINE)};
    const unsigned      last  = (outbox->first_window + outbox->n_windows++) % INBOX_WINDOWS;

    shm_put_tuned(inbox->context->host, outbox->tuners, inbox->context->arena + piece.place,
                  (char *)inbox_message(transfer)->buffer + transfer->done, piece.bytes);
    outbox->windows[last].blocks = blocks;
    outbox->windows[last].cell   = cell;
    outbox->windows[last].full   = full;
    *record                      = (inbox_record_t){
                             .kind = INBOX_WINDOW, .bytes = sizeof(piece), .target = transfer->peer_ticket};
    memcpy(record->data, &piece, sizeof(piece));
    transfer->done += piece.bytes;
    if (transfer->done == transfer->bytes)
        inbox_end(transfer, UCC_OK);
}

/* Fills a cell with as many records as fit. */
static void inbox_write_records(shm_inbox_t *inbox, inbox_outbox_t *outbox, inbox_cell_t *cell)
{
    inbox_record_t   *record   = NULL;
    inbox_transfer_t *transfer = inbox_next(outbox);
    for (size_t at = 0;
         transfer && at + inbox_record_bytes(inbox_data_bytes(transfer)) <= INBOX_ROOM;
         transfer = inbox_next(outbox)) {
        if (record)
            record->more = true;
        inbox_write(inbox, transfer, record = (inbox_record_t *)(cell->records + at));
        at += inbox_record_bytes(record->bytes);
    }
}

/* Fills up to a ring of the peer's cells, and returns whether there was room for any. */
static bool inbox_flush(shm_inbox_t *inbox, inbox_outbox_t *outbox)
{
    inbox_ring_t *ring = outbox->peer->shared;
    inbox_cell_t *cell;
    uint64_t      position;
    unsigned      cells = 0;

    inbox_free_windows(inbox, outbox, false);
    for (const inbox_transfer_t *transfer; cells < SHM_CELLS && (transfer = inbox_next(outbox));
         cells++) {
        const bool bulky =
            transfer->next == INBOX_PIECE && transfer->bytes - transfer->done >= SHM_TUNED_BYTES;
        const uint64_t blocks = bulky && outbox->n_windows < INBOX_WINDOWS
                                    ? shm_arena_take(inbox->context, INBOX_WINDOW_BLOCKS)
                                    : 0;
        if ((bulky && !blocks && outbox->n_windows) ||
            !(cell = inbox_claim(inbox, ring, &position))) {
            inbox->context->leased &= ~blocks;
            break;
        }
        if (blocks)
            inbox_write_window(inbox, outbox, blocks, cell, inbox_state(position, INBOX_FULL, 0));
        else
            inbox_write_records(inbox, outbox, cell);
        inbox_publish(outbox->peer, cell, position);
    }
    const bool left = inbox_next(outbox) || outbox->n_windows;
    if (left && !outbox->listed)
        LIST_INSERT_HEAD(&inbox->sending, outbox, entry);
    else if (!left && outbox->listed)
        LIST_REMOVE(outbox, entry);
    outbox->listed = left;
    return cells;
}

static inbox_outbox_t *inbox_outbox(tutti_peer_t *peer)
{
    inbox_outbox_t *outbox = peer->state;
    if (TUTTI_LIKELY(outbox) || !(outbox = peer->state = calloc(1, sizeof(*outbox))))
        return outbox;
    outbox->peer = peer;
    TAILQ_INIT(&outbox->records);
    TAILQ_INIT(&outbox->pieces);
    return outbox;
}

static void inbox_start(shm_inbox_t *inbox, inbox_transfer_t *transfer)
{
    tutti_peer_t   *peer   = inbox_message(transfer)->peer;
    inbox_outbox_t *outbox = peer && peer->shared ? inbox_outbox(peer) : NULL;
    if (outbox) {
        inbox_move(transfer, transfer->next == INBOX_PIECE ? &outbox->pieces : &outbox->records);
        inbox_flush(inbox, outbox);
    } else if (peer && peer->shared) {
        inbox_end(transfer, tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for messages to a peer"));
    } else {
        inbox_end(transfer,
                  tutti_fail(UCC_ERR_NO_RESOURCE, "a peer's shared memory is not mapped here"));
    }
}

/* A short message that has nothing to queue behind goes straight into a cell. */
static bool inbox_send_at_once(const shm_inbox_t *inbox, tutti_message_t *message)
{
    const tutti_peer_t   *peer   = message->peer;
    const inbox_outbox_t *outbox = peer->state;
    uint64_t              position;
    inbox_cell_t         *cell;
    if (message->bytes > INBOX_DATA_BYTES || !outbox || outbox->listed || !peer->shared ||
        !(cell = inbox_claim(inbox, peer->shared, &position)))
        return false;
    inbox_record_t *record = (inbox_record_t *)cell->records;
    if (message->bytes)
        memcpy(record->data, message->buffer, message->bytes);
    *record = (inbox_record_t){
        .kind = INBOX_WHOLE, .bytes = (uint16_t)message->bytes, .header = message->header};
    inbox_publish(peer, cell, position);
    tutti_message_end(message, UCC_OK);
    return true;
}

void shm_inbox_send(shm_inbox_t *inbox, tutti_message_t *message)
{
    if (inbox_send_at_once(inbox, message))
        return;
    *inbox_transfer(message) =
        (inbox_transfer_t){.next   = message->bytes <= INBOX_DATA_BYTES ? INBOX_WHOLE : INBOX_OFFER,
                           .ticket = ++inbox->tickets,
                           .bytes  = message->bytes};
    inbox_start(inbox, inbox_transfer(message));
}

/* ---- Receiving ---- */

void shm_inbox_fetch(shm_inbox_t *inbox, tutti_message_t *message, uintptr_t offer)
{
    *inbox_transfer(message) = (inbox_transfer_t){.next        = INBOX_GRANT,
                                                  .ticket      = ++inbox->tickets,
                                                  .peer_ticket = (uint32_t)offer,
                                                  .bytes       = message->got_bytes};
    inbox_start(inbox, inbox_transfer(message));
}

static void inbox_refused(tutti_message_t *message)
{
    free(message);
}

/* A grant of no bytes. Without it, the sender finds by itself that the call has failed. */
void shm_inbox_drop(shm_inbox_t *inbox, tutti_peer_t *peer, uintptr_t offer)
{
    tutti_message_t *refusal = peer ? malloc(sizeof(*refusal)) : NULL;
    if (!refusal)
        return;
    *refusal =
        (tutti_message_t){.status = UCC_INPROGRESS, .peer = peer, .core.ended = inbox_refused};
    shm_inbox_fetch(inbox, refusal, offer);
}

/* A grant or a piece for a transfer that has been cancelled finds no ticket, and is dropped. */
static void inbox_resume(shm_inbox_t *inbox, const inbox_record_t *record)
{
    inbox_transfer_t *transfer;
    TAILQ_FOREACH (transfer, &inbox->waiting, entry) {
        if (transfer->ticket == record->target)
            break;
    }
    if (!transfer)
        return;
    if (record->kind == INBOX_GRANT) {
        transfer->next        = INBOX_PIECE;
        transfer->peer_ticket = record->ticket;
        memcpy(&transfer->bytes, record->data, sizeof(transfer->bytes));
    } else if (record->kind == INBOX_WINDOW) {
        const tutti_message_t *message = inbox_message(transfer);
        inbox_piece_t          piece;
        memcpy(&piece, record->data, sizeof(piece));
        inbox->context->host->copy((char *)message->buffer + transfer->done,
                                   (char *)message->peer->shared + SHM_INBOX_BYTES + piece.place,
                                   piece.bytes,
                                   transfer->bytes >= TUTTI_UNCACHED_BYTES ? TUTTI_COPY_STREAM : 0);
        transfer->done += piece.bytes;
    } else {
        memcpy((char *)inbox_message(transfer)->buffer + transfer->done, record->data,
               record->bytes);
        transfer->done += record->bytes;
    }
    if (transfer->done == transfer->bytes)
        inbox_end(transfer, UCC_OK);
    else if (record->kind == INBOX_GRANT)
        inbox_start(inbox, transfer);
}

/* Returns false if the record must stay, for want of memory. */
static bool inbox_read(shm_inbox_t *inbox, const inbox_record_t *record)
{
    if (record->kind >= INBOX_GRANT) {
        inbox_resume(inbox, record);
        return true;
    }
    tutti_arrival_t arrival = {record->header, record->bytes, record->data, 0};
    if (record->kind == INBOX_OFFER) {
        memcpy(&arrival.bytes, record->data, sizeof(arrival.bytes));
        arrival.offer = INBOX_OFFERED | record->ticket;
    }
    return tutti_message_arrived(inbox->core, inbox->context, &arrival);
}

static bool inbox_read_cell(shm_inbox_t *inbox, const inbox_cell_t *cell)
{
    for (bool more = true; more;) {
        const inbox_record_t *record = (const inbox_record_t *)(cell->records + inbox->taken);
        if (!inbox_read(inbox, record))
            return false;
        more         = record->more;
        inbox->taken = more ? inbox->taken + inbox_record_bytes(record->bytes) : 0;
    }
    return true;
}

static void inbox_free_cells(shm_inbox_t *inbox)
{
    for (; inbox->freed < inbox->head; inbox->freed++)
        TUTTI_RELEASE(inbox->ring->cells[inbox->freed % SHM_CELLS].state,
                      inbox_state(inbox->freed + SHM_CELLS, INBOX_FREE, 0));
}

/* A lone short message's cell is given back by the next poll. That store takes the line from the
 * sender, and the compare-and-swap of an answer would wait for it. */
bool shm_inbox_progress(shm_inbox_t *inbox)
{
    const uint64_t first = inbox->head;
    bool           moved = false;
    inbox_free_cells(inbox);
    while (inbox->head - first < SHM_CELLS) {
        inbox_cell_t       *cell  = &inbox->ring->cells[inbox->head % SHM_CELLS];
        const inbox_phase_t phase = TUTTI_ACQUIRE(cell->state) >> 32 & 3;
        if (phase < INBOX_FULL || (phase == INBOX_FULL && !inbox_read_cell(inbox, cell)))
            break;
        if (inbox->head++ != first || phase != INBOX_FULL ||
            ((inbox_record_t *)cell->records)->kind != INBOX_WHOLE)
            inbox_free_cells(inbox);
    }
    for (inbox_outbox_t *outbox = LIST_FIRST(&inbox->sending), *next; outbox; outbox = next) {
        next = LIST_NEXT(outbox, entry);
        moved |= inbox_flush(inbox, outbox);
    }
    return moved || inbox->head != first;
}

bool shm_inbox_is_blocked(const shm_inbox_t *inbox)
{
    const inbox_outbox_t *outbox = LIST_FIRST(&inbox->sending);
    while (outbox && !inbox_next(outbox))
        outbox = LIST_NEXT(outbox, entry);
    return outbox;
}

/* ---- Ending early ---- */

void shm_inbox_cancel(tutti_message_t *message)
{
    inbox_end(inbox_transfer(message), UCC_ERR_IO_ERROR);
}

static void inbox_end_all(const inbox_queue_t *queue, const tutti_peer_t *peer)
{
    for (inbox_transfer_t *transfer = TAILQ_FIRST(queue), *next; transfer; transfer = next) {
        next = TAILQ_NEXT(transfer, entry);
        if (inbox_message(transfer)->peer == peer)
            inbox_end(transfer, UCC_ERR_IO_ERROR);
    }
}

void shm_inbox_release(shm_inbox_t *inbox, tutti_peer_t *peer)
{
    /* A cell that it claimed and never filled would hold up everybody's messages. */
    for (uint64_t position = inbox->head; peer->lost && position < inbox->head + SHM_CELLS;
         position++) {
        uint64_t state = inbox_state(position, INBOX_CLAIMED, (uint32_t)peer->id);
        __atomic_compare_exchange_n(&inbox->ring->cells[position % SHM_CELLS].state, &state,
                                    inbox_state(position, INBOX_VOID, 0), false, __ATOMIC_RELAXED,
                                    __ATOMIC_RELAXED);
    }
    shm_inbox_progress(inbox); /* What it has sent still counts. */
    inbox_end_all(&inbox->waiting, peer);

    inbox_outbox_t *outbox = peer->state;
    if (!outbox)
        return;
    inbox_end_all(&outbox->records, peer);
    inbox_end_all(&outbox->pieces, peer);
    /* A living peer may yet read its open windows, so those never return to the arena. */
    inbox_free_windows(inbox, outbox, peer->lost);
    if (outbox->listed)
        LIST_REMOVE(outbox, entry);
    free(outbox);
    peer->state = NULL;
}

shm_inbox_t *shm_inbox_create(const tutti_tl_params_t *params, shm_context_t *context)
{
    _Static_assert(sizeof(inbox_ring_t) <= SHM_INBOX_BYTES, "the ring fits its room");
    _Static_assert(sizeof(inbox_transfer_t) <= sizeof(((tutti_message_t *)0)->scratch), "fits");
    shm_inbox_t *inbox = calloc(1, sizeof(*inbox));
    if (!inbox)
        return NULL;
    inbox->ring    = params->shared;
    inbox->id      = (uint32_t)params->id;
    inbox->core    = params->context;
    inbox->context = context;
    TAILQ_INIT(&inbox->waiting);
    return inbox;
}

void shm_inbox_destroy(shm_inbox_t *inbox)
{
    free(inbox);
}
