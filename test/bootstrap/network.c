#include "network.h"

#include <stdlib.h>
#include <string.h>

typedef struct network_packet {
    STAILQ_ENTRY(network_packet) entry;
    tutti_arrival_t arrival;
    char            data[];
} network_packet_t;

static ucc_status_t network_create(const tutti_tl_params_t *params, void **context)
{
    network_port_t *port = *context = calloc(1, sizeof(*port));
    if (!port)
        return tutti_unusable("out of memory");
    port->core = params->context;
    STAILQ_INIT(&port->inbox);
    /* As with UCX, a worker's id and a few keys and ports are each context's own. */
    for (unsigned i = 0; i < NETWORK_ADDRESS_WORDS; i++)
        port->address[i] =
            (i % 16 == 5 ? params->id >> (i > 16 ? 32 : 0) : 0) ^ (i * 0x9e3779b97f4a7c15);
    port->address[0] = (uintptr_t)port;
    return UCC_OK;
}

/* One in 16 is shorter, as where a machine has fewer cards. */
static void network_get_attr(void *context, tutti_tl_attr_t *attr)
{
    const network_port_t *port = context;
    attr->address              = port->address;
    attr->address_bytes =
        sizeof(port->address) - (port->address[5] % 16 ? 0 : 3 * sizeof(uintptr_t));
}

static void network_send(void *context, tutti_message_t *message)
{
    network_port_t   *port = context, *to = *(network_port_t *const *)message->peer->address;
    network_packet_t *packet = malloc(sizeof(*packet) + message->bytes);
    if (packet) {
        packet->arrival = (tutti_arrival_t){message->header, message->bytes, packet->data, 0};
        to->queued++;
        memcpy(packet->data, message->buffer, message->bytes);
        STAILQ_INSERT_TAIL(&to->inbox, packet, entry);
    }
    port->connections += !message->peer->state;
    port->messages++;
    port->sent += sizeof(message->header) + message->bytes;
    message->peer->state = to;
    tutti_message_end(message, packet ? UCC_OK : UCC_ERR_NO_MEMORY);
}

static bool network_progress(void *context)
{
    network_port_t *port  = context;
    const bool      moved = port->queued && port->due;
    for (network_packet_t *packet; port->due && (packet = STAILQ_FIRST(&port->inbox));
         free(packet)) {
        STAILQ_REMOVE_HEAD(&port->inbox, entry);
        port->received += sizeof(packet->arrival.header) + packet->arrival.bytes;
        port->queued--;
        port->due--;
        tutti_message_arrived(port->core, port, &packet->arrival);
    }
    return moved;
}

/* Every message is whole and has ended at once, so these three have nothing to do. */
static void network_fetch(void *context, tutti_message_t *message, uintptr_t offer)
{
    (void)context, (void)message, (void)offer;
}

static void network_cancel(void *context, tutti_message_t *message)
{
    (void)context, (void)message;
}

static void network_drop(void *context, tutti_peer_t *peer, uintptr_t offer)
{
    (void)context, (void)peer, (void)offer;
}

TUTTI_EXPORT const tutti_tl_t tutti_plugin = {
    .head  = {.size = sizeof(tutti_tl_t), .version = TUTTI_PLUGIN_VERSION, .name = "count"},
    .reach = TUTTI_REACH_ANY,
    .score = 10,
    .context_create   = network_create,
    .context_get_attr = network_get_attr,
    .progress         = network_progress,
    .send             = network_send,
    .fetch            = network_fetch,
    .cancel           = network_cancel,
    .drop             = network_drop,
};
