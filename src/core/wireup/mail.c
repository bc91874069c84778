/* Cuts letters into pieces, puts them together again, and gives each to its reader. */
#include "core/wireup/mail.h"

#include "core/hooks.h"
#include "core/wireup/transport.h"

#include <stdlib.h>
#include <string.h>

/* Tells our pieces from the control plane's packets. */
#define MAIL_KEY                            \
    {                                       \
        .kind = TUTTI_KEY_CONTROL, .tag = 1 \
    }

static void mail_listen(tutti_mail_t *mail)
{
    mail->receive = (tutti_message_t){
        .buffer = &mail->piece, .bytes = sizeof(mail->piece), .header.key = MAIL_KEY};
    tutti_message_recv(mail->context, NULL, &mail->receive);
}

void tutti_mail_open(tutti_mail_t *mail, ucc_context_h context)
{
    mail->context = context;
    mail_listen(mail);
}

void tutti_mail_free(tutti_mail_t *mail)
{
    while (!SLIST_EMPTY(&mail->unfinished))
        tutti_mail_forget(mail, SLIST_FIRST(&mail->unfinished)->head.from);
}

void tutti_mail_forget(tutti_mail_t *mail, uint64_t from)
{
    for (tutti_letter_t **link = &SLIST_FIRST(&mail->unfinished), *letter; (letter = *link);) {
        if (letter->head.from != from) {
            link = &SLIST_NEXT(letter, entry);
            continue;
        }
        *link = SLIST_NEXT(letter, entry);
        free(letter);
    }
}

tutti_transport_t *tutti_mail_transport(const tutti_proc_t *to)
{
    uint32_t shared = 0;
    for (unsigned i = 0; i < to->context->n_transports; i++)
        shared |= (uint32_t)(to->views[i].entry != NULL) << i;
    return tutti_context_path(tutti_context_service(to->context, shared, to->local), to);
}

static void mail_sent(tutti_message_t *message)
{
    tutti_proc_of(message->peer)->letters--;
    free(message);
}

void tutti_mail_send(tutti_proc_t *to, tutti_mail_kind_t kind, const void *first,
                     size_t first_bytes, const void *rest, size_t rest_bytes)
{
    tutti_mail_t      *mail      = &to->context->mail;
    tutti_transport_t *transport = tutti_mail_transport(to);
    tutti_mail_head_t  head      = {.from   = mail->context->id,
                                    .to     = to->id,
                                    .kind   = kind,
                                    .serial = ++mail->serial,
                                    .bytes  = (uint32_t)(first_bytes + rest_bytes)};

    if (!transport || to->fate != TUTTI_PROC_ALIVE || tutti_proc_leaves(to) ||
        (transport->tl->reach == TUTTI_REACH_MACHINE && !to->segment.base))
        return;
    do {
        const size_t     bytes   = MIN(head.bytes - head.offset, TUTTI_MAIL_PIECE_BYTES);
        const size_t     lead    = head.offset ? 0 : first_bytes;
        tutti_message_t *message = malloc(sizeof(*message) + sizeof(head) + bytes);
        if (!message)
            return;
        char *data = mempcpy(mempcpy(message + 1, &head, sizeof(head)), first, lead);
        if (bytes > lead)
            memcpy(data, (const char *)rest + (head.offset + lead - first_bytes), bytes - lead);
        *message = (tutti_message_t){.buffer     = message + 1,
                                     .bytes      = sizeof(head) + bytes,
                                     .header.key = MAIL_KEY,
                                     .detour     = mail->context->local_death,
                                     .core.ended = mail_sent};
        to->letters++;
        tutti_message_send(transport, to, message);
        head.offset += (uint32_t)bytes;
    } while (head.offset < head.bytes);
}

/* Returns the piece's letter if that is now whole. */
static tutti_letter_t *mail_add(tutti_mail_t *mail, const tutti_mail_piece_t *piece, size_t bytes)
{
    const tutti_mail_head_t *head = &piece->head;
    tutti_letter_t          *letter;

    SLIST_FOREACH (letter, &mail->unfinished, entry) {
        if (letter->head.from == head->from && letter->head.serial == head->serial)
            break;
    }
    if (head->to != mail->context->id ||
        head->offset + bytes > (letter ? letter->head.bytes : head->bytes))
        return NULL;
    if (letter) {
        SLIST_REMOVE(&mail->unfinished, letter, tutti_letter, entry);
    } else if ((letter = malloc(sizeof(*letter) + head->bytes))) {
        letter->head        = *head;
        letter->head.offset = 0;
    } else {
        return NULL;
    }
    memcpy((char *)letter->body + head->offset, piece->data, bytes);
    if ((letter->head.offset += (uint32_t)bytes) >= letter->head.bytes)
        return letter;
    SLIST_INSERT_HEAD(&mail->unfinished, letter, entry);
    return NULL;
}

/* The next whole letter, which the caller frees, or NULL. */
static tutti_letter_t *mail_take(tutti_mail_t *mail)
{
    const tutti_message_t *receive = &mail->receive;
    tutti_letter_t        *letter  = NULL;
    for (; !letter && receive->status != UCC_INPROGRESS; mail_listen(mail)) {
        if (receive->status == UCC_OK && receive->got_bytes >= sizeof(tutti_mail_head_t) &&
            receive->got_bytes <= receive->bytes)
            letter = mail_add(mail, &mail->piece, receive->got_bytes - sizeof(tutti_mail_head_t));
    }
    return letter;
}

bool tutti_mail_dispatch(tutti_mail_t *mail)
{
    bool moved = false;
    for (tutti_letter_t *letter; (letter = mail_take(mail)); moved = true) {
        if (letter->head.kind <= TUTTI_MAIL_CONTACTS)
            tutti_ring_receive(mail->context, letter);
        else
            tutti_recovery_receive(mail->context, letter);
        free(letter);
    }
    return moved;
}
