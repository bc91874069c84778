/* TCP addresses of either IP version, and probe connections. */
#include "utils/tcp.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PROBE_RETRY_SECONDS 1.0
/* The kernel's limit. A probe outlasts most outages, and so leaves no dead connection behind. */
#define PROBE_KEEPALIVES 127

typedef union {
    struct sockaddr     any;
    struct sockaddr_in  v4;
    struct sockaddr_in6 v6;
} tcp_name_t;

bool tutti_tcp_address_from(const struct sockaddr *name, tutti_tcp_address_t *address)
{
    const tcp_name_t *ip = (const tcp_name_t *)name;
    if (!name || (name->sa_family != AF_INET && name->sa_family != AF_INET6))
        return false;
    memset(address, 0, sizeof(*address)); /* With its padding, since addresses are sent. */
    if (name->sa_family == AF_INET6) {
        address->host = ip->v6.sin6_addr;
        address->port = ip->v6.sin6_port;
    } else {
        address->host.s6_addr32[2] = htonl(0xffff);
        address->host.s6_addr32[3] = ip->v4.sin_addr.s_addr;
        address->port              = ip->v4.sin_port;
    }
    return true;
}

static tcp_name_t tcp_name(const tutti_tcp_address_t *address)
{
    if (IN6_IS_ADDR_V4MAPPED(&address->host))
        return (tcp_name_t){.v4 = {.sin_family = AF_INET,
                                   .sin_port   = address->port,
                                   .sin_addr   = {address->host.s6_addr32[3]}}};
    return (tcp_name_t){
        .v6 = {.sin6_family = AF_INET6, .sin6_port = address->port, .sin6_addr = address->host}};
}

bool tutti_tcp_local_address(int fd, tutti_tcp_address_t *address)
{
    tcp_name_t name   = {0};
    socklen_t  length = sizeof(name);
    return getsockname(fd, &name.any, &length) == 0 && tutti_tcp_address_from(&name.any, address);
}

/* Unlike getpeername, SO_PEERNAME works before the handshake. It refuses a buffer that is too long.
 */
bool tutti_tcp_peer_address(int fd, tutti_tcp_address_t *address)
{
    tcp_name_t name = {0};
    socklen_t  v6 = sizeof(name.v6), v4 = sizeof(name.v4);
    return (getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &name, &v6) == 0 ||
            getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &name, &v4) == 0) &&
           tutti_tcp_address_from(&name.any, address);
}

bool tutti_tcp_info(int fd, struct tcp_info *info)
{
    socklen_t length = sizeof(*info);
    memset(info, 0xff, sizeof(*info));
    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, info, &length) == 0;
}

/* Returns whether one of our interfaces has the address, and then its name. */
static bool tcp_find_interface(const struct in6_addr *host, char name[TUTTI_TCP_NAME_BYTES])
{
    struct ifaddrs     *all;
    tutti_tcp_address_t address;
    bool                found = false;

    if (getifaddrs(&all) < 0)
        return false;
    for (const struct ifaddrs *at = all; at && !found; at = at->ifa_next) {
        found = tutti_tcp_address_from(at->ifa_addr, &address) &&
                IN6_ARE_ADDR_EQUAL(&address.host, host);
        if (found)
            snprintf(name, TUTTI_TCP_NAME_BYTES, "%s", at->ifa_name);
    }
    freeifaddrs(all);
    return found;
}

bool tutti_tcp_is_ours(const struct in6_addr *host)
{
    char name[TUTTI_TCP_NAME_BYTES];
    return tcp_find_interface(host, name);
}

void tutti_tcp_print(const struct in6_addr *host, char name[TUTTI_TCP_NAME_BYTES])
{
    const bool v4 = IN6_IS_ADDR_V4MAPPED(host);
    inet_ntop(v4 ? AF_INET : AF_INET6, &host->s6_addr32[v4 ? 3 : 0], name, TUTTI_TCP_NAME_BYTES);
}

/* Connecting a datagram socket looks the route up, and sends nothing. */
void tutti_tcp_name_route(const struct in6_addr *host, char name[TUTTI_TCP_NAME_BYTES])
{
    const tcp_name_t    to = tcp_name(&(tutti_tcp_address_t){*host, 1});
    const int           fd = socket(to.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    tutti_tcp_address_t from;

    if (fd < 0 || connect(fd, &to.any, sizeof(to)) < 0 || !tutti_tcp_local_address(fd, &from) ||
        !tcp_find_interface(&from.host, name))
        tutti_tcp_print(host, name);
    if (fd >= 0)
        close(fd);
}

int tutti_tcp_connect(const struct in6_addr *from, const tutti_tcp_address_t *to)
{
    const tcp_name_t source = tcp_name(&(tutti_tcp_address_t){*from, 0}), target = tcp_name(to);
    const int fd = socket(target.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || (bind(fd, &source.any, sizeof(source)) == 0 &&
                   (connect(fd, &target.any, sizeof(target)) == 0 || errno == EINPROGRESS)))
        return fd;
    const int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

int tutti_tcp_listen(tutti_tcp_address_t *address)
{
    const tcp_name_t name = tcp_name(&(tutti_tcp_address_t){address->host, 0});
    const int        fd = socket(name.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || (bind(fd, &name.any, sizeof(name)) == 0 && listen(fd, SOMAXCONN) == 0 &&
                   tutti_tcp_local_address(fd, address)))
        return fd;
    close(fd);
    return -1;
}

static bool tcp_set(int fd, int level, int option, int value)
{
    return setsockopt(fd, level, option, &value, sizeof(value)) == 0;
}

static void probe_connect(tutti_probe_t *probe, double now)
{
    const tcp_name_t to = tcp_name(&probe->to);

    tutti_probe_close(probe);
    probe->opened_at = now;
    probe->fd        = socket(to.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (probe->fd < 0 || !tcp_set(probe->fd, SOL_SOCKET, SO_KEEPALIVE, 1) ||
        !tcp_set(probe->fd, IPPROTO_TCP, TCP_KEEPIDLE, 1) ||
        !tcp_set(probe->fd, IPPROTO_TCP, TCP_KEEPINTVL, 1) ||
        !tcp_set(probe->fd, IPPROTO_TCP, TCP_KEEPCNT, PROBE_KEEPALIVES)) {
        probe->state = TUTTI_PROBE_CONNECTING; /* The lack is ours, and says nothing of the peer. */
        tutti_probe_close(probe);
    } else if (connect(probe->fd, &to.any, sizeof(to)) < 0 && errno != EINPROGRESS) {
        probe->state = TUTTI_PROBE_SILENT;
        tutti_probe_close(probe);
    }
}

void tutti_probe_open(tutti_probe_t *probe, const tutti_tcp_address_t *to, double now)
{
    *probe = (tutti_probe_t){.to = *to, .state = TUTTI_PROBE_CONNECTING, .fd = -1};
    probe_connect(probe, now);
}

/* A reset may come from a firewall, so only a new connection can tell that the listener is gone. */
tutti_probe_state_t tutti_probe_poll(tutti_probe_t *probe, double now)
{
    const bool      due    = now > probe->opened_at + PROBE_RETRY_SECONDS;
    struct pollfd   events = {.fd = probe->fd, .events = POLLOUT | POLLRDHUP};
    struct tcp_info info;

    if (probe->fd < 0 || poll(&events, 1, 0) < 0 || !tutti_tcp_info(probe->fd, &info)) {
        if (due)
            probe_connect(probe, now);
        return probe->state;
    }
    const bool connected = info.tcpi_rtt > 0; /* Now or earlier: the handshake has measured it. */
    const bool broken    = events.revents & (POLLRDHUP | POLLHUP | POLLERR);
    probe->has_connected |= connected;
    if (connected && !broken) {
        probe->state = info.tcpi_probes >= 2 ? TUTTI_PROBE_SILENT : TUTTI_PROBE_UP;
    } else if (connected) {
        probe->state = info.tcpi_probes >= 2 ? TUTTI_PROBE_SILENT : TUTTI_PROBE_CONNECTING;
        probe_connect(probe, now);
    } else if (broken) { /* A router or a firewall refuses by ICMP, which is no TCP segment. */
        probe->state = info.tcpi_segs_in > 0 ? TUTTI_PROBE_REFUSED : TUTTI_PROBE_SILENT;
        tutti_probe_close(probe);
    } else if (due) {
        probe->state = TUTTI_PROBE_SILENT;
        probe_connect(probe, now);
    }
    return probe->state;
}

void tutti_probe_close(tutti_probe_t *probe)
{
    if (probe->fd >= 0)
        close(probe->fd);
    probe->fd = -1;
}
