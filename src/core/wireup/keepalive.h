/* Idle TCP connections by which a context learns that a remote one has died or fallen silent. */
#ifndef TUTTI_CORE_KEEPALIVE_H
#define TUTTI_CORE_KEEPALIVE_H

#include "core/wireup/proc.h"

#include <netinet/in.h>

#define TUTTI_KEEPALIVE_HOSTS 8

typedef enum { TUTTI_IPV4, TUTTI_IPV6, TUTTI_IP_VERSIONS } tutti_ip_version_t;

/* In network byte order. */
typedef struct tutti_keepalive_address {
    struct in6_addr hosts[TUTTI_KEEPALIVE_HOSTS]; /* IPv4 ones are mapped, and come first. */
    uint16_t        n_hosts;
    uint16_t        ports[TUTTI_IP_VERSIONS]; /* 0 where nothing listens. */
} tutti_keepalive_address_t;

typedef struct tutti_keepalives {
    int                       listeners[TUTTI_IP_VERSIONS]; /* -1 until a team spans machines. */
    tutti_keepalive_address_t address;
    struct tutti_keepalive   *lines;
} tutti_keepalives_t;

void tutti_keepalives_init(tutti_keepalives_t *keepalives);

/* Says where others may connect. */
const tutti_keepalive_address_t *tutti_keepalives_listen(tutti_keepalives_t *keepalives);

/* Starts to connect to a peer. If that never works, its keepalive connection never breaks either.
 */
void tutti_keepalives_tie(tutti_keepalives_t *keepalives, tutti_proc_t *proc,
                          const tutti_keepalive_address_t *address, double timeout);

/* Returns a peer whose keepalive connection has broken, once, or NULL. */
tutti_proc_t *tutti_keepalives_poll(tutti_keepalives_t *keepalives);

/* Whether we know its addresses, but no line to any of them has connected. */
bool tutti_keepalives_missing(const tutti_keepalives_t *keepalives, const tutti_proc_t *proc);

/* For such a peer: whether this process's other TCP connections to its machine, the transport's
 * among them, send in vain and have had no answer for `timeout`. */
bool tutti_keepalives_silent(const tutti_keepalives_t *keepalives, const tutti_proc_t *proc,
                             double timeout);

/* In a forked child, which would otherwise keep its parent's keepalive connections whole. */
void tutti_keepalives_disown(tutti_keepalives_t *keepalives);
void tutti_keepalives_close(tutti_keepalives_t *keepalives);

#endif
