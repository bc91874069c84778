/* Idle TCP connections by which a context learns that a remote one has ended. */
#ifndef TUTTI_CORE_KEEPALIVE_H
#define TUTTI_CORE_KEEPALIVE_H

#include "core/wireup/proc.h"
#include "utils/tcp.h"

#define TUTTI_KEEPALIVE_HOSTS 8

typedef enum { TUTTI_IPV4, TUTTI_IPV6, TUTTI_IP_VERSIONS } tutti_ip_version_t;

/* In network byte order. */
typedef struct tutti_keepalive_address {
    struct in6_addr hosts[TUTTI_KEEPALIVE_HOSTS]; /* IPv4 ones are mapped, and come first. */
    uint16_t        n_hosts;
    uint16_t        ports[TUTTI_IP_VERSIONS]; /* 0 where nothing listens. */
} tutti_keepalive_address_t;

/* The connections to one neighbour: one for each of its addresses that may lead there. */
typedef struct tutti_keepalive {
    SLIST_ENTRY(tutti_keepalive) entry;
    tutti_proc_t *proc;
    double        started_at;
    double        silent_since; /* When the last of them fell silent, or 0. */
    unsigned      count;
    tutti_probe_t probes[TUTTI_KEEPALIVE_HOSTS];
} tutti_keepalive_t;

typedef struct tutti_keepalives {
    int                       listeners[TUTTI_IP_VERSIONS]; /* -1 until a team spans machines. */
    tutti_keepalive_address_t address;
    SLIST_HEAD(, tutti_keepalive) neighbours;
} tutti_keepalives_t;

void tutti_keepalives_init(tutti_keepalives_t *keepalives);

/* Says where others may connect. */
const tutti_keepalive_address_t *tutti_keepalives_listen(tutti_keepalives_t *keepalives);

/* Starts to connect to a neighbour. An address that never answers tells nothing. */
void tutti_keepalives_connect(tutti_keepalives_t *keepalives, tutti_proc_t *proc,
                              const tutti_keepalive_address_t *address);

/* Updates `silent_since`. Returns true, once, when the neighbour has ended. */
bool tutti_keepalive_poll(tutti_keepalive_t *keepalive, double now);

/* Names the interface of a connection that has worked. */
void tutti_keepalive_path(const tutti_keepalive_t *keepalive, char path[TUTTI_TCP_NAME_BYTES]);

/* Ends the connections to a neighbour. */
void tutti_keepalives_forget(tutti_keepalives_t *keepalives, const tutti_proc_t *proc);

/* In a forked child, which would otherwise keep its parent's listeners open. */
void tutti_keepalives_disown(tutti_keepalives_t *keepalives);
void tutti_keepalives_close(tutti_keepalives_t *keepalives);

#endif
