/* TCP addresses of either IP version, and probe connections.
 *
 * A probe carries no data. The two kernels exchange keepalives on it each second, so it shows
 * whether a port can be reached, however slow or stopped the process behind it is. */
#ifndef TUTTI_UTILS_TCP_H
#define TUTTI_UTILS_TCP_H

#include <linux/tcp.h> /* The C library's tcp_info lacks the newer fields. */
#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

/* Holds an interface's name, or an address in print. */
#define TUTTI_TCP_NAME_BYTES INET6_ADDRSTRLEN

/* In network byte order. An IPv4 host is mapped into IPv6. */
typedef struct tutti_tcp_address {
    struct in6_addr host;
    uint16_t        port;
} tutti_tcp_address_t;

typedef enum {
    TUTTI_PROBE_CONNECTING,
    TUTTI_PROBE_UP,
    TUTTI_PROBE_SILENT, /* Nothing has come back for a second or more. */
    TUTTI_PROBE_REFUSED /* The machine itself says that nothing listens there. */
} tutti_probe_state_t;

typedef struct tutti_probe {
    tutti_tcp_address_t to;
    tutti_probe_state_t state;
    int                 fd; /* -1 between two attempts. */
    double              opened_at;
    bool                has_connected; /* At any time. */
} tutti_probe_t;

/* Each returns false for anything but an IP address. The peer is known while a socket connects. */
bool tutti_tcp_address_from(const struct sockaddr *name, tutti_tcp_address_t *address);
bool tutti_tcp_local_address(int fd, tutti_tcp_address_t *address);
bool tutti_tcp_peer_address(int fd, tutti_tcp_address_t *address);

/* Whether it is a TCP socket. The fields that an older kernel lacks are all ones. */
bool tutti_tcp_info(int fd, struct tcp_info *info);

/* Whether this machine has that address. */
bool tutti_tcp_is_ours(const struct in6_addr *host);

/* Names our interface that leads to `host`, or gives that address where no route does. */
void tutti_tcp_name_route(const struct in6_addr *host, char name[TUTTI_TCP_NAME_BYTES]);

void tutti_tcp_print(const struct in6_addr *host, char name[TUTTI_TCP_NAME_BYTES]);

/* Returns a socket that has started to connect from that address of ours, or -1 with errno. */
int tutti_tcp_connect(const struct in6_addr *from, const tutti_tcp_address_t *to);

/* Returns a socket that listens on a free port of that host, and enters the port; or -1. It never
 * blocks. */
int tutti_tcp_listen(tutti_tcp_address_t *address);

/* Starts to connect. */
void tutti_probe_open(tutti_probe_t *probe, const tutti_tcp_address_t *to, double now);
/* Updates its state. Without a connection it tries again each second, so it never backs off. */
tutti_probe_state_t tutti_probe_poll(tutti_probe_t *probe, double now);
void                tutti_probe_close(tutti_probe_t *probe);

#endif
