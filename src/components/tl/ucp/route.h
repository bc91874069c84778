/* Finds the network over which TCP reaches a peer's machine, before the first message goes there.
 *
 * UCX cannot be told which interface an endpoint should use, so each interface has a worker of its
 * own. A route is one of our workers and one of the peer's. */
#ifndef TUTTI_TL_UCP_ROUTE_H
#define TUTTI_TL_UCP_ROUTE_H

#include "components/tl/ucp/devices.h"
#include "utils/tcp.h"

#include <ucc/api/tutti_tl.h>

#include <sys/queue.h>

/* An interface, as a context's address lists it. */
typedef struct route_interface {
    tutti_tcp_address_t listener;  /* UCX's. The port is 0 if we could not find it. */
    uint32_t            worker_at; /* Where in the address its worker's own begins. */
    uint16_t            bulk_port; /* On that host, or 0. See bulk.h. */
    uint8_t             worker;
    uint8_t             subnet_bits; /* Of the 128 of `listener.host`. */
    char                name[IF_NAMESIZE];
} route_interface_t;

typedef struct route {
    unsigned    worker;  /* Ours. */
    const void *address; /* UCX's, of the peer's. */
    /* Where TCP leads to another machine: the peer's interface, and our address. */
    const route_interface_t *to;
    struct in6_addr          from;
} route_t;

typedef struct routes {
    void *machines;                     /* A tree of those that we have reached. */
    LIST_HEAD(, route_search) searches; /* For those that we have not. */
    TAILQ_HEAD(route_queue, route_held) held;
    char setting[128]; /* The one that has limited our interfaces, as NAME=VALUE, or "". */
} routes_t;

struct ucp_state;

/* Equal in processes that share a network namespace. */
uint64_t route_machine_id(void);

/* Fills in the listeners and subnets of our own address's interfaces. */
void route_describe(struct ucp_state *state);

/* False while the peer's machine has not been reached. */
bool route_find(const struct ucp_state *state, const tutti_peer_t *peer, route_t *route);

/* Keeps a send whose route is unknown, and searches for one. It then goes to ucp_send again, or
 * fails with the search. */
void route_hold(struct ucp_state *state, tutti_message_t *message);
/* Ends the send if it is held. */
void route_cancel(struct ucp_state *state, tutti_message_t *message);

/* Takes the searches further, and returns whether one has ended. */
bool route_progress(struct ucp_state *state);

/* Ends the peer's held sends, and its search. */
void route_release(struct ucp_state *state, const tutti_peer_t *peer);
void route_close(struct ucp_state *state);

#endif
