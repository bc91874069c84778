/* The client tries the id's addresses in turn, since only it can tell which lead to the root: one
 * may be on a network that it is not on, or be its own machine's address too. */
#include "nccl/bootstrap/client.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#define CLIENT_POLL_MS         10 /* Between two looks at the deadline and at an abort. */
#define CLIENT_DECLINE_SECONDS 5.0
#define CLIENT_ANSWER_SECONDS  0.5 /* For each address. It grows with each round over all. */

static ucc_status_t client_fail(client_t *client, ucc_status_t status, const char *cause,
                                int length)
{
    snprintf(client->error, sizeof(client->error), "rank %u of %u cannot meet the others: %.*s",
             client->rank, client->size, length, cause);
    return client->status = status;
}

static ucc_status_t client_fail_everywhere(client_t *client)
{
    char   tried[ERROR_TEXT_BYTES - 64];
    size_t length = 0;
    for (unsigned i = 0; i < ROOT_LISTENERS && client->id.addresses[i].port; i++) {
        const socket_address_t address                = id_socket_address(&client->id.addresses[i]);
        char                   host[INET6_ADDRSTRLEN] = "?", port[8] = "?";
        getnameinfo(&address.any, sizeof(address), host, sizeof(host), port, sizeof(port),
                    NI_NUMERICHOST | NI_NUMERICSERV);
        length += (size_t)sprintf(tried + length, "at %s port %s, %.60s; ", host, port,
                                  client->failures[i]);
    }
    sprintf(tried + length,
            "the id has been used, its process has ended, or it needs NCCL_SOCKET_IFNAME");
    return client_fail(client, UCC_ERR_IO_ERROR, tried, -1);
}

/* Without a `failure`, the address gets another turn. */
static ucc_status_t client_disconnect(client_t *client, const char *failure)
{
    client->failures[client->attempts++ % ROOT_LISTENERS] = failure;
    client->verified                                      = false;
    connection_close(&client->connection);
    poll(NULL, 0, failure ? 0 : CLIENT_POLL_MS);
    return UCC_INPROGRESS;
}

/* A root that has too many unverified connections may drop ours, which is no failure. */
static ucc_status_t client_disconnect_errno(client_t *client)
{
    const bool dropped = errno == ECONNRESET || errno == EPIPE;
    return client_disconnect(client, dropped                 ? NULL
                                     : errno == ECONNREFUSED ? "nobody listens"
                                                             : strerror(errno));
}

static ucc_status_t client_connect(client_t *client)
{
    for (unsigned i = 0; i < ROOT_LISTENERS; i++, client->attempts++) {
        const unsigned which = client->attempts % ROOT_LISTENERS,
                       round = client->attempts / ROOT_LISTENERS;
        if (!client->id.addresses[which].port || client->failures[which])
            continue;
        const socket_address_t address = id_socket_address(&client->id.addresses[which]);
        const int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        connection_open(&client->connection, fd, CONNECTION_CLIENT);
        client->give_up_at = tutti_now() + CLIENT_ANSWER_SECONDS * (round + 1);
        if (fd < 0 || (connect(fd, &address.any, sizeof(address)) < 0 && errno != EINPROGRESS))
            return client_disconnect_errno(client);
        return UCC_INPROGRESS;
    }
    return client_fail_everywhere(client);
}

/* The root's first message only shows that it has the secret. */
static ucc_status_t client_take_message(client_t *client)
{
    connection_t *connection = &client->connection;
    if (connection->header.status < 0)
        return client_fail(client, (ucc_status_t)connection->header.status,
                           connection->body ? (const char *)connection->body : "",
                           (int)connection->header.bytes);
    if (connection->header.status == UCC_INPROGRESS) {
        client->back_at  = tutti_now() + connection->header.pause_ms * 1e-3;
        client->verified = false;
        connection_close(connection);
        return UCC_INPROGRESS;
    }
    if (client->verified)
        return UCC_OK;
    client->verified = true;
    connection_send(connection,
                    (connection_header_t){.rank   = client->rank,
                                          .size   = client->size,
                                          .wanted = client->wanted,
                                          .token  = client->token},
                    client->mine);
    return UCC_INPROGRESS;
}

static ucc_status_t client_advance(client_t *client)
{
    if (client->connection.fd < 0 && tutti_now() >= client->back_at)
        return client_connect(client);
    struct pollfd polled = connection_pollfd(&client->connection);
    poll(&polled, 1, CLIENT_POLL_MS);
    if (client->connection.fd < 0)
        return UCC_INPROGRESS;
    switch (connection_advance(&client->connection, client->id.secret)) {
    case CONNECTION_MESSAGE:
        return client_take_message(client);
    case CONNECTION_FORGED:
        return client_disconnect(client, "what listens has another id");
    case CONNECTION_BROKEN:
        return client_disconnect_errno(client);
    default:
        return client->verified || tutti_now() < client->give_up_at
                   ? UCC_INPROGRESS
                   : client_disconnect(client, NULL);
    }
}

ucc_status_t client_exchange(void *state, const void *ours, size_t bytes, const void **wanted,
                             size_t *wanted_bytes)
{
    client_t *client = state;
    if (!client->mine && !(client->mine = payload_seal(ours, bytes)))
        return error_no_memory("a rank's address");
    const ucc_status_t status = client->cancelled && atomic_load(client->cancelled)
                                    ? client_fail(client, UCC_ERR_IO_ERROR, "it was aborted", -1)
                                    : client_advance(client);
    *wanted                   = client->connection.body;
    *wanted_bytes             = client->connection.header.bytes;
    return status < 0 ? tutti_fail(status, "%s", client->error) : status;
}

void client_open(client_t *client)
{
    client->connection.fd = -1;
    client->token         = randombytes_random();
}

void client_close(client_t *client)
{
    connection_close(&client->connection);
    free(client->mine);
}

/* The root answers an empty post by failing. */
void client_decline(const unique_id_t *id, uint32_t rank, uint32_t size)
{
    client_t     client   = {.id = *id, .rank = rank, .size = size};
    const double deadline = tutti_now() + CLIENT_DECLINE_SECONDS;
    client_open(&client);
    while (client_advance(&client) == UCC_INPROGRESS && tutti_now() < deadline)
        ;
    client_close(&client);
}
