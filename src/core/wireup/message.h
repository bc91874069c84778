/* Messages between contexts. Transports carry them, and they are matched here, on an exact key.
 * All of it runs under the context's lock. */
#ifndef TUTTI_CORE_MESSAGE_H
#define TUTTI_CORE_MESSAGE_H

#include "core/wireup/match.h"
#include "core/wireup/proc.h"

struct tutti_transport;

/* A context's posted receives and early messages. */
typedef struct tutti_messages {
    tutti_match_table_t posted, early;
    struct tutti_early *spare; /* Room for one early message, for when memory has run out. */
    bool                stale; /* Some early messages may have lost their use. */
    bool                lost;  /* There was no memory for one. */
    bool                closed;
} tutti_messages_t;

ucc_status_t tutti_messages_open(ucc_context_h context);
/* Before the transports go: ends posted receives, and drops what has come and what will. */
void tutti_messages_close(ucc_context_h context);
void tutti_messages_free(ucc_context_h context);

/* The caller has set the buffer and the header. A message to or from a lost peer fails at once. */
void tutti_message_send(struct tutti_transport *transport, tutti_proc_t *to,
                        tutti_message_t *message);
/* It matches whichever transport brings its key. `from` is NULL where any peer may. */
void tutti_message_recv(ucc_context_h context, tutti_proc_t *from, tutti_message_t *message);
/* Ends it with an error as soon as that is safe. It may still succeed. */
void tutti_message_cancel(ucc_context_h context, tutti_message_t *message);

/* Ends the posted receives from a peer: all, or those that take no detour round `jammed`. */
void tutti_messages_abandon(tutti_proc_t *proc, const struct tutti_transport *jammed);

/* Drops the early messages of all parts of the call that has this header. */
void tutti_messages_drop(ucc_context_h context, const tutti_header_t *header);
/* After a mark, the next sweep drops the early messages that tutti_message_wanted turns down. */
void tutti_messages_mark_stale(ucc_context_h context);
void tutti_messages_sweep(ucc_context_h context);

/* Whether a message has been lost for want of memory since the last question. */
bool tutti_messages_take_loss(ucc_context_h context);

#endif
