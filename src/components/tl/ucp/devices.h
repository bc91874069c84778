/* The devices that UCX has found, and which network interfaces among them may carry TCP. */
#ifndef TUTTI_TL_UCP_DEVICES_H
#define TUTTI_TL_UCP_DEVICES_H

#include <ucp/api/ucp.h>

#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>

#define DEVICES_MAX_INTERFACES 8
#define DEVICES_LIST_BYTES     1024

typedef struct devices_interface {
    struct in6_addr ip;          /* Where UCX listens. IPv4 is mapped into IPv6. */
    uint8_t         subnet_bits; /* Of those 128. */
    char            name[IF_NAMESIZE];
} devices_interface_t;

typedef struct devices {
    bool                shared_memory, tcp, rdma;
    bool                passed_over; /* UCX has an interface that `interfaces` lacks. */
    char                others[DEVICES_LIST_BYTES]; /* RDMA ports and loopback: "mlx5_0:1,lo,". */
    unsigned            n_interfaces;
    devices_interface_t interfaces[DEVICES_MAX_INTERFACES]; /* The most promising comes first. */
} devices_t;

/* `wanted` is a list as in NCCL_SOCKET_IFNAME, or "" for any interface but containers' bridges.
 * It fails, with errno, if memory or descriptors run out. */
bool devices_find(ucp_context_h context, const char *wanted, devices_t *devices);

/* A value for UCX_NET_DEVICES: the other devices, and `count` interfaces from `first` on. */
void devices_list(const devices_t *devices, unsigned first, unsigned count,
                  char list[2 * DEVICES_LIST_BYTES]);

#endif
