/* A connection of the bootstrap, on which only holders of one secret can read or write.
 *
 * Each end sends a random nonce. The connection's key is a hash of both, keyed with the secret, so
 * the secret never travels and a recording of one connection is of no use on another. A message is
 * a header of fixed size, sealed with that key, and a payload, sealed with a key that the header
 * carries. So nothing is allocated for a peer without the secret, and one payload can go to any
 * number of connections. */
#ifndef TUTTI_NCCL_CONNECTION_H
#define TUTTI_NCCL_CONNECTION_H

#include <poll.h>
#include <sodium.h>
#include <stdbool.h>

#define CONNECTION_SECRET_BYTES 32
#define CONNECTION_NONCE_BYTES  32

typedef struct payload {
    size_t  bytes;
    uint8_t key[crypto_secretbox_KEYBYTES];
    uint8_t sealed[];
} payload_t;

typedef struct connection_header {
    uint32_t rank, size, wanted; /* A client's. It asks for the payload of rank `wanted`. */
    uint32_t token;              /* Random. By it the root knows a client that comes back. */
    /* The root's. With an error, the payload is its text. With UCC_INPROGRESS, it hangs up, and the
     * client comes back after the pause. */
    int32_t  status;
    uint32_t pause_ms;
    uint64_t bytes;
    uint8_t  key[crypto_secretbox_KEYBYTES];
} connection_header_t;

#define CONNECTION_SEALED_HEADER_BYTES (sizeof(connection_header_t) + crypto_secretbox_MACBYTES)

typedef enum { CONNECTION_CLIENT, CONNECTION_ROOT } connection_end_t;

typedef enum {
    CONNECTION_WAITING,
    CONNECTION_KEYED,   /* Messages can be sent from now on. */
    CONNECTION_MESSAGE, /* `header` and `body` hold one, until the next connection_advance. */
    CONNECTION_BROKEN,  /* errno says why. */
    CONNECTION_FORGED   /* The other end lacks the secret. */
} connection_event_t;

typedef struct connection {
    int                 fd;
    connection_header_t header;
    uint8_t            *body;

    connection_end_t end;
    enum { CONNECTION_AT_NONCE, CONNECTION_AT_HEADER, CONNECTION_AT_BODY } stage;
    uint8_t  nonces[2][CONNECTION_NONCE_BYTES];
    uint8_t  key[crypto_secretbox_KEYBYTES];
    uint64_t messages[2]; /* That each end has sent. */

    uint8_t          in[CONNECTION_SEALED_HEADER_BYTES], out[CONNECTION_SEALED_HEADER_BYTES];
    const payload_t *payload; /* It follows `out`. */
    size_t           received, sent, to_send;
} connection_t;

/* Returns NULL without memory. The caller frees it once no connection is sending it. */
payload_t *payload_seal(const void *data, size_t bytes);

/* Takes over a non-blocking socket, which may still be connecting. */
void connection_open(connection_t *connection, int fd, connection_end_t end);
void connection_close(connection_t *connection);

/* Queues a message on a keyed connection that is sending no other. `payload` may be NULL. */
void connection_send(connection_t *connection, connection_header_t header,
                     const payload_t *payload);

/* Sends and then receives as far as that goes without waiting, or up to the next event. */
connection_event_t connection_advance(connection_t *connection,
                                      const uint8_t secret[CONNECTION_SECRET_BYTES]);

static inline bool connection_is_sending(const connection_t *connection)
{
    return connection->sent < connection->to_send;
}

static inline struct pollfd connection_pollfd(const connection_t *connection)
{
    return (struct pollfd){.fd     = connection->fd,
                           .events = connection_is_sending(connection) ? POLLOUT : POLLIN};
}

#endif
