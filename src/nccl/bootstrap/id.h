/* A unique id: where the bootstrap root listens, and the secret that admits a rank. */
#ifndef TUTTI_NCCL_ID_H
#define TUTTI_NCCL_ID_H

#include "nccl/bootstrap/root.h"

#include <netinet/in.h>

/* An IPv4 address is mapped into IPv6's. The port is 0 in an entry that is not used. */
typedef struct id_address {
    struct in6_addr host;
    in_port_t       port;
} id_address_t;

typedef union unique_id {
    ncclUniqueId opaque;
    struct {
        char         magic[8];
        uint8_t      secret[CONNECTION_SECRET_BYTES];
        id_address_t addresses[ROOT_LISTENERS]; /* The best first. */
        uint32_t     old_size;                  /* Of the communicator that it grows, or 0. */
    };
} unique_id_t;

_Static_assert(sizeof(unique_id_t) == NCCL_UNIQUE_ID_SIZE, "it must fit");

typedef union socket_address {
    struct sockaddr     any;
    struct sockaddr_in  v4;
    struct sockaddr_in6 v6;
} socket_address_t;

/* Starts a root on `interfaces`, a list as in NCCL_SOCKET_IFNAME, or "" for the likely ones. */
ucc_status_t     id_create(const char *interfaces, unique_id_t *id);
ucc_status_t     id_check(const unique_id_t *id);
socket_address_t id_socket_address(const id_address_t *address);

#endif
