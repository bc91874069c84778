/* Seals the bootstrap's messages, and moves them over a socket without ever waiting. */
#include "nccl/bootstrap/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct {
    uint64_t number, sender, unused;
} connection_serial_t;

_Static_assert(sizeof(connection_serial_t) == crypto_secretbox_NONCEBYTES, "it is a seal's nonce");

/* A payload's key seals nothing else, so its nonce need not vary. */
static const uint8_t payload_nonce[crypto_secretbox_NONCEBYTES];

payload_t *payload_seal(const void *data, size_t bytes)
{
    payload_t *payload = malloc(sizeof(*payload) + bytes + crypto_secretbox_MACBYTES);
    if (!payload)
        return NULL;
    payload->bytes = bytes;
    crypto_secretbox_keygen(payload->key);
    crypto_secretbox_easy(payload->sealed, data, bytes, payload_nonce, payload->key);
    return payload;
}

void connection_open(connection_t *connection, int fd, connection_end_t end)
{
    *connection = (connection_t){.fd = fd, .end = end, .to_send = CONNECTION_NONCE_BYTES};
    randombytes_buf(connection->nonces[end], CONNECTION_NONCE_BYTES);
    memcpy(connection->out, connection->nonces[end], CONNECTION_NONCE_BYTES);
}

/* The shutdown tells the other end even if a forked child has a copy of the socket. */
void connection_close(connection_t *connection)
{
    if (connection->fd >= 0) {
        shutdown(connection->fd, SHUT_RDWR);
        close(connection->fd);
    }
    free(connection->body);
    *connection = (connection_t){.fd = -1};
}

void connection_send(connection_t *connection, connection_header_t header, const payload_t *payload)
{
    const connection_serial_t serial = {.number = connection->messages[connection->end]++,
                                        .sender = connection->end};
    connection->payload              = payload;
    connection->sent                 = 0;
    connection->to_send              = sizeof(connection->out);
    if (payload && (header.bytes = payload->bytes)) {
        memcpy(header.key, payload->key, sizeof(header.key));
        connection->to_send += payload->bytes + crypto_secretbox_MACBYTES;
    }
    crypto_secretbox_easy(connection->out, (const uint8_t *)&header, sizeof(header),
                          (const uint8_t *)&serial, connection->key);
}

/* This and the next return whether all bytes have moved. Otherwise errno says why not. */
static bool connection_flush(connection_t *connection)
{
    while (connection_is_sending(connection)) {
        const bool     in_header = connection->sent < sizeof(connection->out);
        const bool     more      = in_header && connection->to_send > sizeof(connection->out);
        const uint8_t *from =
            in_header ? connection->out + connection->sent
                      : connection->payload->sealed + (connection->sent - sizeof(connection->out));
        const ssize_t moved =
            send(connection->fd, from,
                 (more ? sizeof(connection->out) : connection->to_send) - connection->sent,
                 MSG_NOSIGNAL | (more ? MSG_MORE : 0));
        if (moved < 0)
            return false;
        connection->sent += (size_t)moved;
    }
    return true;
}

static bool connection_fill(connection_t *connection, uint8_t *to, size_t bytes)
{
    while (connection->received < bytes) {
        const ssize_t moved =
            recv(connection->fd, to + connection->received, bytes - connection->received, 0);
        if (moved == 0)
            errno = ECONNRESET;
        if (moved <= 0)
            return false;
        connection->received += (size_t)moved;
    }
    connection->received = 0;
    return true;
}

static connection_event_t connection_stalled(void)
{
    return errno == EAGAIN || errno == EINTR ? CONNECTION_WAITING : CONNECTION_BROKEN;
}

static connection_event_t connection_read_body(connection_t *connection)
{
    const size_t sealed = connection->header.bytes + crypto_secretbox_MACBYTES;
    if (!connection->body && !(connection->body = malloc(sealed)))
        return CONNECTION_BROKEN;
    if (!connection_fill(connection, connection->body, sealed))
        return connection_stalled();
    connection->stage = CONNECTION_AT_HEADER;
    return crypto_secretbox_open_easy(connection->body, connection->body, sealed, payload_nonce,
                                      connection->header.key)
               ? CONNECTION_FORGED
               : CONNECTION_MESSAGE;
}

static connection_event_t connection_read_header(connection_t *connection)
{
    free(connection->body);
    connection->body = NULL;
    if (!connection_fill(connection, connection->in, sizeof(connection->in)))
        return connection_stalled();
    const connection_serial_t serial = {.number = connection->messages[!connection->end]++,
                                        .sender = !connection->end};
    if (crypto_secretbox_open_easy((uint8_t *)&connection->header, connection->in,
                                   sizeof(connection->in), (const uint8_t *)&serial,
                                   connection->key))
        return CONNECTION_FORGED;
    if (!connection->header.bytes)
        return CONNECTION_MESSAGE;
    connection->stage = CONNECTION_AT_BODY;
    return connection_read_body(connection);
}

connection_event_t connection_advance(connection_t *connection,
                                      const uint8_t secret[CONNECTION_SECRET_BYTES])
{
    if (!connection_flush(connection))
        return connection_stalled();
    if (connection->stage != CONNECTION_AT_NONCE)
        return connection->stage == CONNECTION_AT_HEADER ? connection_read_header(connection)
                                                         : connection_read_body(connection);
    if (!connection_fill(connection, connection->nonces[!connection->end], CONNECTION_NONCE_BYTES))
        return connection_stalled();
    crypto_generichash(connection->key, sizeof(connection->key),
                       (const uint8_t *)connection->nonces, sizeof(connection->nonces), secret,
                       CONNECTION_SECRET_BYTES);
    connection->stage = CONNECTION_AT_HEADER;
    return CONNECTION_KEYED;
}
