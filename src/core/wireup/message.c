/* A message that comes before its receive is kept as an early one: a copy if it came whole, and
 * else the transport's offer. */
#include "core/wireup/message.h"

#include "core/hooks.h"
#include "core/objects/team.h"
#include "core/wireup/transport.h"

#include <stdlib.h>
#include <string.h>

/* Holds what a team's set-up sends at once. */
#define MESSAGE_SPARE_BYTES 2048

typedef struct tutti_early {
    tutti_match_t      match;
    tutti_transport_t *transport;
    tutti_arrival_t    arrival;
    char               data[];
} message_early_t;

static tutti_peer_t *message_peer(const tutti_transport_t *transport, tutti_proc_t *proc)
{
    return &proc->views[tutti_transport_index(proc->context, transport)].peer;
}

/* Until a transport has a receive, its scratch holds its place in the table. */
static tutti_match_t *message_match(tutti_message_t *message)
{
    return (tutti_match_t *)message->scratch;
}

void tutti_message_end(tutti_message_t *message, ucc_status_t status)
{
    message->status = status;
    if (message->core.ended)
        message->core.ended(message);
}

void tutti_message_send(tutti_transport_t *transport, tutti_proc_t *to, tutti_message_t *message)
{
    message->peer           = message_peer(transport, to);
    message->core.transport = transport;
    message->core.posted    = false;
    message->status         = UCC_INPROGRESS;
    if (to->released)
        tutti_message_end(message, UCC_ERR_IO_ERROR);
    else
        transport->tl->send(transport->state, message);
}

/* ---- Matching ---- */

static void message_deliver(tutti_message_t *message, tutti_transport_t *transport,
                            const tutti_arrival_t *arrival)
{
    tutti_proc_t *from   = message->core.senders
                               ? tutti_team_proc(message->core.senders, arrival->header.key.source)
                           : message->peer ? tutti_proc_of(message->peer)
                                           : NULL;
    const bool    fits   = arrival->bytes <= message->bytes;
    ucc_status_t  status = UCC_OK;

    message->header         = arrival->header;
    message->got_bytes      = arrival->bytes;
    message->core.transport = transport;
    message->core.fetched   = arrival->offer;
    message->peer           = from ? message_peer(transport, from) : NULL;
    if (arrival->offer) {
        const bool lost = from && from->released;
        if (fits && !lost) {
            transport->tl->fetch(transport->state, message, arrival->offer);
            return;
        }
        transport->tl->drop(transport->state, lost ? NULL : message->peer, arrival->offer);
        status = lost ? UCC_ERR_IO_ERROR : UCC_OK;
    } else if (fits && arrival->bytes && message->mem_type == UCC_MEMORY_TYPE_HOST) {
        memcpy(message->buffer, arrival->data, arrival->bytes);
    } else if (fits && arrival->bytes) {
        status = tutti_mem_copy(message->buffer, message->mem_type, arrival->data,
                                UCC_MEMORY_TYPE_HOST, arrival->bytes);
    }
    tutti_message_end(message, status);
}

static void message_free_early(tutti_messages_t *messages, message_early_t *early)
{
    free(early);
    if (TUTTI_UNLIKELY(!messages->spare))
        messages->spare = malloc(sizeof(*early) + MESSAGE_SPARE_BYTES);
}

void tutti_message_recv(ucc_context_h context, tutti_proc_t *from, tutti_message_t *message)
{
    tutti_messages_t  *messages = &context->messages;
    const tutti_key_t *key      = &message->header.key;
    const uint32_t     hash     = tutti_match_hash(key);
    message_early_t   *early    = (message_early_t *)tutti_match_find(&messages->early, key, hash);

    message->status      = UCC_INPROGRESS;
    message->peer        = from ? &from->views[0].peer : NULL;
    message->core.posted = false;
    if (early) { /* It counts even if its sender has ended since. */
        tutti_match_remove(&messages->early, &early->match);
        message_deliver(message, early->transport, &early->arrival);
        message_free_early(messages, early);
    } else if (from && from->released && from->fate != TUTTI_PROC_GONE) {
        message->status = UCC_ERR_IO_ERROR;
    } else {
        message->core.posted = true;
        tutti_match_add(&messages->posted, message_match(message), key, hash);
    }
}

static tutti_message_t *message_unpost(tutti_messages_t *messages, tutti_match_t *match)
{
    tutti_message_t *message = TUTTI_OWNER(match, tutti_message_t, scratch);
    tutti_match_remove(&messages->posted, match);
    message->core.posted = false;
    return message;
}

static bool message_keep(tutti_messages_t *messages, tutti_transport_t *transport,
                         const tutti_arrival_t *arrival, uint32_t hash)
{
    const size_t     bytes = arrival->offer ? 0 : arrival->bytes;
    message_early_t *early = malloc(sizeof(*early) + bytes);
    if (!early && bytes <= MESSAGE_SPARE_BYTES) {
        early           = messages->spare;
        messages->spare = NULL;
    }
    if (!early)
        return false;
    early->transport    = transport;
    early->arrival      = *arrival;
    early->arrival.data = bytes ? memcpy(early->data, arrival->data, bytes) : NULL;
    tutti_match_add(&messages->early, &early->match, &early->arrival.header.key, hash);
    return true; /* NOLINT(clang-analyzer-unix.Malloc): the table has it now. */
}

bool tutti_message_arrived(ucc_context_h context, void *state, const tutti_arrival_t *arrival)
{
    tutti_messages_t  *messages  = &context->messages;
    tutti_transport_t *transport = context->transports;
    const tutti_key_t *key       = &arrival->header.key;
    const uint32_t     hash      = tutti_match_hash(key);
    tutti_match_t     *posted    = tutti_match_find(&messages->posted, key, hash);

    while (transport->state != state)
        transport++;
    if (key->kind == TUTTI_KEY_SEND && !arrival->offer)
        tutti_transfer_arrived(context, transport, &arrival->header);
    if (posted) {
        message_deliver(message_unpost(messages, posted), transport, arrival);
    } else if (!messages->closed && tutti_message_wanted(context, key)) {
        return message_keep(messages, transport, arrival, hash);
    } else if (arrival->offer) {
        transport->tl->drop(state, NULL, arrival->offer);
    }
    return true;
}

/* ---- Ending early ---- */

void tutti_message_cancel(ucc_context_h context, tutti_message_t *message)
{
    if (message->status != UCC_INPROGRESS)
        return;
    if (message->core.posted)
        tutti_message_end(message_unpost(&context->messages, message_match(message)),
                          UCC_ERR_IO_ERROR);
    else
        message->core.transport->tl->cancel(message->core.transport->state, message);
}

void tutti_messages_abandon(tutti_proc_t *proc, const tutti_transport_t *jammed)
{
    const tutti_match_table_t *posted = &proc->context->messages.posted;
    for (tutti_match_t *match = tutti_match_after(posted, NULL), *next; match; match = next) {
        tutti_message_t *message = TUTTI_OWNER(match, tutti_message_t, scratch);
        next                     = tutti_match_after(posted, match);
        if (message->peer && tutti_proc_of(message->peer) == proc &&
            (!jammed || (message->core.transport == jammed && !message->detour)))
            tutti_message_cancel(proc->context, message);
    }
}

/* Without a header, it drops those that nobody wants. */
void tutti_messages_drop(ucc_context_h context, const tutti_header_t *header)
{
    tutti_messages_t *messages = &context->messages;
    for (tutti_match_t *match = tutti_match_after(&messages->early, NULL), *next; match;
         match                = next) {
        message_early_t *early = (message_early_t *)match;
        tutti_header_t   its   = early->arrival.header;
        next                   = tutti_match_after(&messages->early, match);
        its.key.part           = header ? header->key.part : its.key.part;
        if (header ? memcmp(&its, header, sizeof(its)) != 0
                   : !messages->closed && tutti_message_wanted(context, &its.key))
            continue;
        tutti_match_remove(&messages->early, match);
        if (early->arrival.offer)
            early->transport->tl->drop(early->transport->state, NULL, early->arrival.offer);
        message_free_early(messages, early);
    }
}

void tutti_messages_sweep(ucc_context_h context)
{
    if (context->messages.stale)
        tutti_messages_drop(context, NULL);
    context->messages.stale = false;
}

ucc_status_t tutti_messages_open(ucc_context_h context)
{
    tutti_messages_t *messages = &context->messages;
    message_free_early(messages, NULL);
    return messages->spare && tutti_match_init(&messages->posted) &&
                   tutti_match_init(&messages->early)
               ? UCC_OK
               : tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a context's messages");
}

void tutti_messages_close(ucc_context_h context)
{
    tutti_messages_t *messages = &context->messages;
    messages->closed           = true;
    tutti_messages_drop(context, NULL);
    for (tutti_match_t *match; (match = tutti_match_after(&messages->posted, NULL));)
        tutti_message_end(message_unpost(messages, match), UCC_ERR_IO_ERROR);
}

void tutti_messages_free(ucc_context_h context)
{
    tutti_match_free(&context->messages.posted);
    tutti_match_free(&context->messages.early);
    free(context->messages.spare);
}

void tutti_messages_mark_stale(ucc_context_h context)
{
    context->messages.stale = true;
}

/* Nobody would send it again, so what waits for it must not wait on. */
void tutti_message_lost(ucc_context_h context, const tutti_header_t *header)
{
    if (header->key.kind != TUTTI_KEY_CONTROL)
        context->messages.lost = true;
}

bool tutti_messages_take_loss(ucc_context_h context)
{
    const bool lost        = context->messages.lost;
    context->messages.lost = false;
    return lost;
}
