/* Messages between contexts. Each has a ring of cells that any near peer may fill, and that it
 * empties whenever it is polled, so no message waits for another's receiver.
 *
 * A short message is one cell. A longer one is offered, and flows once its receiver has granted it.
 * Nobody touches another process's buffers, so any message can be cancelled at once. */
#include "components/tl/shm/inbox.h"

#include "utils/macros.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#define INBOX_DATA_BYTES (SHM_CELL_BYTES - sizeof(uint64_t) - sizeof(inbox_head_t))

typedef enum { INBOX_WHOLE, INBOX_OFFER, INBOX_GRANT, INBOX_PIECE } inbox_kind_t;
typedef enum { INBOX_FREE, INBOX_CLAIMED, INBOX_FULL, INBOX_VOID } inbox_phase_t;

typedef struct {
    uint64_t bytes; /* Of the message, or of the piece. */
    union {
        tutti_header_t header; /* Of a whole message or an offer. */
        uint32_t target; /* Of a grant or a piece: the ticket of the transfer that it is for. */
    };
    uint32_t     ticket; /* Of the transfer that sends the cell. */
    inbox_kind_t kind;
} inbox_head_t;

typedef struct {
    /* The lap (30 bits), the phase (2) and the claimer (32). A sender claims a cell with a
     * compare-and-swap and marks it full with release order; the owner frees it for the next lap.
     */
    uint64_t     state;
    inbox_head_t head;
    char         data[INBOX_DATA_BYTES];
} inbox_cell_t;

typedef struct {
    inbox_cell_t cells[SHM_CELLS];
    uint64_t     tail; /* The next cell to claim. Whoever sees that one claimed moves it on. */
} inbox_ring_t;

/* Lies in a message's scratch. */
typedef struct __attribute__((may_alias)) inbox_transfer {
    TAILQ_ENTRY(inbox_transfer) entry;
    struct inbox_queue *queue;
    inbox_kind_t        next; /* The cell that it has to send. */
    uint32_t            ticket, peer_ticket;
    size_t              done, bytes;
} inbox_transfer_t;

typedef TAILQ_HEAD(inbox_queue, inbox_transfer) inbox_queue_t;

struct shm_inbox {
    inbox_ring_t *ring;
    uint64_t      head;
    uint32_t      id, tickets;
    ucc_context_h core;
    void         *state;   /* The TL's. */
    inbox_queue_t sending; /* These have a cell to send, */
    inbox_queue_t waiting; /* and these wait for a grant or for pieces. */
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

/* Returns false if the peer's ring is full. */
static bool inbox_write(const shm_inbox_t *inbox, const tutti_peer_t *peer, inbox_head_t head,
                        const void *data, size_t bytes)
{
    inbox_ring_t *ring = peer->shared;
    for (;;) {
        uint64_t       position = TUTTI_ACQUIRE(ring->tail);
        inbox_cell_t  *cell     = &ring->cells[position % SHM_CELLS];
        uint64_t       state    = inbox_state(position, INBOX_FREE, 0);
        const uint64_t full     = inbox_state(position, INBOX_FULL, 0);
        const bool     claimed  = __atomic_compare_exchange_n(
                 &cell->state, &state, inbox_state(position, INBOX_CLAIMED, inbox->id), false,
                 __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE);
        if (!claimed && state >> 34 == inbox_state(position - SHM_CELLS, INBOX_FREE, 0) >> 34)
            return false;
        __atomic_compare_exchange_n(&ring->tail, &position, position + 1, false, __ATOMIC_RELEASE,
                                    __ATOMIC_RELAXED);
        if (!claimed)
            continue;
        cell->head = head;
        if (bytes)
            memcpy(cell->data, data, bytes);
        TUTTI_RELEASE(cell->state, full);
        tutti_peer_wake(peer);
        return true;
    }
}

typedef enum { INBOX_NO_ROOM, INBOX_SENT, INBOX_SENT_LAST } inbox_step_t;

/* Sends the transfer's next cell. */
static inbox_step_t inbox_step(shm_inbox_t *inbox, inbox_transfer_t *transfer)
{
    const tutti_message_t *message = inbox_message(transfer);
    inbox_head_t head  = {transfer->bytes, {message->header}, transfer->ticket, transfer->next};
    size_t       bytes = 0;

    if (transfer->next >= INBOX_GRANT)
        head.target = transfer->peer_ticket;
    if (transfer->next == INBOX_WHOLE || transfer->next == INBOX_PIECE)
        head.bytes = bytes = MIN(transfer->bytes - transfer->done, INBOX_DATA_BYTES);
    if (!inbox_write(inbox, message->peer, head,
                     bytes ? (char *)message->buffer + transfer->done : NULL, bytes))
        return INBOX_NO_ROOM;
    transfer->done += bytes;
    if (transfer->done == transfer->bytes)
        inbox_end(transfer, UCC_OK);
    else if (bytes)
        return INBOX_SENT;
    else
        inbox_move(transfer, &inbox->waiting);
    return INBOX_SENT_LAST;
}

/* Cells to one peer leave in order: once one has found no room, its peer's `state` says so. */
static bool inbox_flush(shm_inbox_t *inbox)
{
    inbox_transfer_t *transfer, *next;
    bool              moved = false;

    TAILQ_FOREACH (transfer, &inbox->sending, entry)
        inbox_message(transfer)->peer->state = NULL;
    for (transfer = TAILQ_FIRST(&inbox->sending); transfer; transfer = next) {
        tutti_peer_t *peer = inbox_message(transfer)->peer;
        next               = TAILQ_NEXT(transfer, entry);
        for (inbox_step_t step = INBOX_SENT; !peer->state && step == INBOX_SENT;) {
            step = inbox_step(inbox, transfer);
            moved |= step != INBOX_NO_ROOM;
            peer->state = step == INBOX_NO_ROOM ? inbox : NULL;
        }
    }
    return moved;
}

static void inbox_start(shm_inbox_t *inbox, inbox_transfer_t *transfer)
{
    const tutti_peer_t *peer = inbox_message(transfer)->peer;
    if (!peer || !peer->shared) {
        inbox_end(transfer,
                  tutti_fail(UCC_ERR_NO_RESOURCE, "a peer's shared memory is not mapped here"));
        return;
    }
    const bool first = TAILQ_EMPTY(&inbox->sending);
    inbox_move(transfer, &inbox->sending);
    if (first)
        inbox_step(inbox, transfer);
}

void shm_inbox_send(shm_inbox_t *inbox, tutti_message_t *message)
{
    *inbox_transfer(message) =
        (inbox_transfer_t){.next   = message->bytes <= INBOX_DATA_BYTES ? INBOX_WHOLE : INBOX_OFFER,
                           .ticket = ++inbox->tickets,
                           .bytes  = message->bytes};
    inbox_start(inbox, inbox_transfer(message));
}

/* ---- Receiving ---- */

/* An offer's handle is its sender's ticket, with a bit that keeps it from being 0. */
#define INBOX_OFFERED ((uintptr_t)1 << 32)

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
    *inbox_transfer(refusal) =
        (inbox_transfer_t){.next = INBOX_GRANT, .peer_ticket = (uint32_t)offer};
    inbox_move(inbox_transfer(refusal), &inbox->sending);
}

/* Returns false if the cell must stay, for want of memory. */
static bool inbox_arrive(const shm_inbox_t *inbox, const inbox_cell_t *cell)
{
    const tutti_arrival_t arrival = {
        cell->head.header, cell->head.bytes, cell->data,
        cell->head.kind == INBOX_OFFER ? INBOX_OFFERED | cell->head.ticket : 0};
    return tutti_message_arrived(inbox->core, inbox->state, &arrival);
}

/* A grant or a piece for a transfer that has been cancelled finds no ticket, and is dropped. */
static void inbox_resume(shm_inbox_t *inbox, const inbox_cell_t *cell)
{

    inbox_transfer_t *transfer;
    TAILQ_FOREACH (transfer, &inbox->waiting, entry) {
        if (transfer->ticket == cell->head.target)
            break;
    }
    if (!transfer)
        return;
    if (cell->head.kind == INBOX_GRANT) {
        transfer->next        = INBOX_PIECE;
        transfer->peer_ticket = cell->head.ticket;
        transfer->bytes       = cell->head.bytes;
        inbox_move(transfer, &inbox->sending);
    } else {
        memcpy((char *)inbox_message(transfer)->buffer + transfer->done, cell->data,
               cell->head.bytes);
        transfer->done += cell->head.bytes;
    }
    if (transfer->done == transfer->bytes)
        inbox_end(transfer, UCC_OK);
}

bool shm_inbox_progress(shm_inbox_t *inbox)
{
    const uint64_t first = inbox->head;
    while (inbox->head - first < SHM_CELLS) {
        inbox_cell_t       *cell  = &inbox->ring->cells[inbox->head % SHM_CELLS];
        const inbox_phase_t phase = TUTTI_ACQUIRE(cell->state) >> 32 & 3;
        if (phase < INBOX_FULL)
            break;
        if (phase == INBOX_FULL && cell->head.kind >= INBOX_GRANT)
            inbox_resume(inbox, cell);
        else if (phase == INBOX_FULL && !inbox_arrive(inbox, cell))
            break;
        TUTTI_RELEASE(cell->state, inbox_state(inbox->head++ + SHM_CELLS, INBOX_FREE, 0));
    }
    return (!TAILQ_EMPTY(&inbox->sending) && inbox_flush(inbox)) || inbox->head != first;
}

bool shm_inbox_is_blocked(const shm_inbox_t *inbox)
{
    return !TAILQ_EMPTY(&inbox->sending);
}

/* ---- Ending early ---- */

void shm_inbox_cancel(tutti_message_t *message)
{
    if (message->status == UCC_INPROGRESS)
        inbox_end(inbox_transfer(message), UCC_ERR_IO_ERROR);
}

void shm_inbox_release(shm_inbox_t *inbox, const tutti_peer_t *peer)
{
    inbox_queue_t *const queues[] = {&inbox->sending, &inbox->waiting};

    shm_inbox_progress(inbox); /* What it has sent still counts. */
    /* A cell that it claimed and never filled would hold up everybody's messages. */
    for (uint64_t position = inbox->head; peer->lost && position < inbox->head + SHM_CELLS;
         position++) {
        uint64_t state = inbox_state(position, INBOX_CLAIMED, (uint32_t)peer->id);
        __atomic_compare_exchange_n(&inbox->ring->cells[position % SHM_CELLS].state, &state,
                                    inbox_state(position, INBOX_VOID, 0), false, __ATOMIC_RELAXED,
                                    __ATOMIC_RELAXED);
    }
    for (unsigned i = 0; i < 2; i++) {
        for (inbox_transfer_t *transfer = TAILQ_FIRST(queues[i]), *next; transfer;
             transfer                   = next) {
            next = TAILQ_NEXT(transfer, entry);
            if (inbox_message(transfer)->peer == peer)
                inbox_end(transfer, UCC_ERR_IO_ERROR);
        }
    }
}

shm_inbox_t *shm_inbox_create(const tutti_tl_params_t *params, void *state)
{
    _Static_assert(sizeof(inbox_ring_t) <= SHM_INBOX_BYTES, "the ring fits its room");
    _Static_assert(sizeof(inbox_transfer_t) <= sizeof(((tutti_message_t *)0)->scratch), "fits");
    shm_inbox_t *inbox = calloc(1, sizeof(*inbox));
    if (!inbox)
        return NULL;
    inbox->ring  = params->shared;
    inbox->id    = (uint32_t)params->id;
    inbox->core  = params->context;
    inbox->state = state;
    TAILQ_INIT(&inbox->sending);
    TAILQ_INIT(&inbox->waiting);

    return inbox;
}

void shm_inbox_destroy(shm_inbox_t *inbox)
{

    free(inbox);
}
