/* Letters of any length between contexts, which need share no team. They may be lost or overtaken,
 * so their senders repeat them. All of it runs under the context's lock. */
#ifndef TUTTI_CORE_WIREUP_MAIL_H
#define TUTTI_CORE_WIREUP_MAIL_H

#include "core/wireup/proc.h"

/* With its header, it fits one cell of tl/shm, so it needs no answer from its receiver. */
#define TUTTI_MAIL_PIECE_BYTES 2000

typedef enum {
    TUTTI_MAIL_ASK_CONTACTS, /* See team/ring.c, as for the next. */
    TUTTI_MAIL_CONTACTS,
    TUTTI_MAIL_CONSENSUS,
    TUTTI_MAIL_APPLY, /* From a joiner to its sponsor, as is the next. */
    TUTTI_MAIL_WITHDRAW,
    TUTTI_MAIL_ROSTER, /* The rest go the other way. */
    TUTTI_MAIL_ADMIT,
    TUTTI_MAIL_REFUSE
} tutti_mail_kind_t;

typedef struct tutti_mail_head {
    uint64_t from, to; /* Contexts. */
    uint32_t kind, serial;
    uint32_t bytes, offset; /* Of the whole letter, and of this piece. */
} tutti_mail_head_t;

typedef struct tutti_letter {
    SLIST_ENTRY(tutti_letter) entry;
    tutti_mail_head_t head; /* Its `offset` counts the bytes that have come. */
    uint64_t          body[];
} tutti_letter_t;

typedef struct tutti_mail_piece {
    tutti_mail_head_t head;
    char              data[TUTTI_MAIL_PIECE_BYTES];
} tutti_mail_piece_t;

typedef struct tutti_mail {
    ucc_context_h      context;
    uint32_t           serial;
    tutti_message_t    receive;
    tutti_mail_piece_t piece;
    SLIST_HEAD(, tutti_letter) unfinished;
} tutti_mail_t;

void tutti_mail_open(tutti_mail_t *mail, ucc_context_h context);
void tutti_mail_free(tutti_mail_t *mail);

/* The transport that would carry a letter, or NULL. */
struct tutti_transport *tutti_mail_transport(const tutti_proc_t *to);

/* Sends two parts as one letter. */
void tutti_mail_send(tutti_proc_t *to, tutti_mail_kind_t kind, const void *first,
                     size_t first_bytes, const void *rest, size_t rest_bytes);

/* Gives each whole letter that has come to its reader in hooks.h. Returns whether there was one. */
bool tutti_mail_dispatch(tutti_mail_t *mail);

/* Drops what a peer has sent in part. */
void tutti_mail_forget(tutti_mail_t *mail, uint64_t from);

#endif
