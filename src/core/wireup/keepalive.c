/* A keepalive connection carries no data, and is never even accepted. The two kernels exchange
 * keepalive probes on it, so it holds while the peer is slow or stopped, and breaks when the peer's
 * listener closes or its machine stops answering.
 *
 * A transport's own connections do this less well: TCP sends no probe while data is unanswered, and
 * a forked child keeps them open. Where a firewall allows no keepalive connection, we read their
 * state instead.
 */
#include "core/wireup/keepalive.h"

#include "utils/macros.h"

#include <dirent.h>
#include <ifaddrs.h>
#include <math.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#define KEEPALIVE_SOCKET (SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK)
/* The kernel's limit. */
#define KEEPALIVE_MAX_PROBES 127

typedef struct tutti_keepalive {
    struct tutti_keepalive *next;
    tutti_proc_t           *proc;
    struct in6_addr         host;
    int                     fd; /* -1 once it has broken, or if it could not be made. */
} keepalive_t;

typedef union {
    struct sockaddr     any;
    struct sockaddr_in  v4;
    struct sockaddr_in6 v6;
} keepalive_name_t;

static const int keepalive_families[TUTTI_IP_VERSIONS] = {AF_INET, AF_INET6};

static struct in6_addr keepalive_host(const struct sockaddr *address)
{
    const keepalive_name_t *name = (const keepalive_name_t *)address;
    if (address->sa_family == AF_INET6)
        return name->v6.sin6_addr;
    return (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), name->v4.sin_addr.s_addr}};
}

static tutti_ip_version_t keepalive_version(const struct in6_addr *host)
{
    return IN6_IS_ADDR_V4MAPPED(host) ? TUTTI_IPV4 : TUTTI_IPV6;
}

static void keepalive_list_hosts(tutti_keepalive_address_t *address)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) < 0)
        return;
    for (unsigned version = 0; version < TUTTI_IP_VERSIONS; version++) {
        for (const struct ifaddrs *at = all; at; at = at->ifa_next) {
            if (!at->ifa_addr || at->ifa_addr->sa_family != keepalive_families[version] ||
                (at->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING)
                continue;
            const struct in6_addr host = keepalive_host(at->ifa_addr);
            if (!IN6_IS_ADDR_LINKLOCAL(&host) && address->n_hosts < TUTTI_KEEPALIVE_HOSTS)
                address->hosts[address->n_hosts++] = host;
        }
    }
    freeifaddrs(all);
}

static void keepalive_close(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

void tutti_keepalives_init(tutti_keepalives_t *keepalives)
{
    *keepalives = (tutti_keepalives_t){.listeners = {-1, -1}};
}

const tutti_keepalive_address_t *tutti_keepalives_listen(tutti_keepalives_t *keepalives)
{
    tutti_keepalive_address_t *address = &keepalives->address;
    if (!address->n_hosts)
        keepalive_list_hosts(address);
    for (unsigned i = 0; i < address->n_hosts; i++) {
        const tutti_ip_version_t version = keepalive_version(&address->hosts[i]);
        int                     *fd      = &keepalives->listeners[version];
        keepalive_name_t         name    = {0};
        socklen_t                length  = sizeof(name);
        if (*fd >= 0)
            continue;
        if ((*fd = socket(keepalive_families[version], KEEPALIVE_SOCKET, 0)) < 0 ||
            listen(*fd, SOMAXCONN) < 0 || getsockname(*fd, &name.any, &length) < 0) {
            tutti_log(TUTTI_LOG_INFO, "this rank takes no lifelines: %m");
            keepalive_close(fd);
        }
        address->ports[version] = version == TUTTI_IPV4 ? name.v4.sin_port : name.v6.sin6_port;
    }
    return address;
}

/* It breaks one period after its last probe. Errors of `connect` show in the next poll. */
static bool keepalive_connect(int fd, const struct in6_addr *host, uint16_t port, double timeout)
{
    const int on = 1, period = (int)MIN(ceil(MAX(timeout, 1) / KEEPALIVE_MAX_PROBES), INT16_MAX);
    const int probes      = (int)MIN(MAX(timeout / period - 1, 1), KEEPALIVE_MAX_PROBES);
    keepalive_name_t name = {
        .v6 = {.sin6_family = AF_INET6, .sin6_port = port, .sin6_addr = *host}};

    if (setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof(on)) < 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &period, sizeof(period)) < 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &period, sizeof(period)) < 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &probes, sizeof(probes)) < 0)
        return false;
    if (keepalive_version(host) == TUTTI_IPV4)
        name.v4 = (struct sockaddr_in){
            .sin_family = AF_INET, .sin_port = port, .sin_addr = {host->s6_addr32[3]}};
    (void)connect(fd, &name.any, sizeof(name));
    return true;
}

/* An address that we have too, such as that of a container bridge, would lead to ourselves. */
static bool keepalive_is_ours(const tutti_keepalive_address_t *ours, const struct in6_addr *host)
{
    for (unsigned i = 0; i < ours->n_hosts; i++) {
        if (IN6_ARE_ADDR_EQUAL(&ours->hosts[i], host))
            return true;
    }
    return false;
}

/* We cannot know which of its addresses lead there, so we try all. */
void tutti_keepalives_tie(tutti_keepalives_t *keepalives, tutti_proc_t *proc,
                          const tutti_keepalive_address_t *address, double timeout)
{
    tutti_keepalive_address_t ours = {0};
    keepalive_list_hosts(&ours);
    for (unsigned i = 0; i < MIN(address->n_hosts, TUTTI_KEEPALIVE_HOSTS) && !isinf(timeout); i++) {
        const struct in6_addr   *host    = &address->hosts[i];
        const tutti_ip_version_t version = keepalive_version(host);
        keepalive_t *line = keepalive_is_ours(&ours, host) ? NULL : malloc(sizeof(*line));
        if (!line)
            continue;
        *line             = (keepalive_t){keepalives->lines, proc, *host, -1};
        keepalives->lines = line;
        if (address->ports[version] &&
            (line->fd = socket(keepalive_families[version], KEEPALIVE_SOCKET, 0)) >= 0 &&
            !keepalive_connect(line->fd, host, address->ports[version], timeout))
            keepalive_close(&line->fd);
    }
}

static bool keepalive_read_state(int fd, struct tcp_info *state)
{
    socklen_t length = sizeof(*state);
    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, state, &length) == 0;
}

/* Now or earlier: the handshake has left a round-trip time. */
static bool keepalive_has_connected(const keepalive_t *line)
{
    struct tcp_info state;
    return line->fd >= 0 && keepalive_read_state(line->fd, &state) && state.tcpi_rtt > 0;
}

bool tutti_keepalives_missing(const tutti_keepalives_t *keepalives, const tutti_proc_t *proc)
{
    bool known = false;
    for (const keepalive_t *line = keepalives->lines; line; line = line->next) {
        if (line->proc == proc && keepalive_has_connected(line))
            return false;
        known |= line->proc == proc;
    }
    return known;
}

/* A peer is lost with the last of its lines, so the failure of one network alone is no death. */
tutti_proc_t *tutti_keepalives_poll(tutti_keepalives_t *keepalives)
{
    for (keepalive_t *line = keepalives->lines; line; line = line->next) {
        struct pollfd state = {.fd = line->fd, .events = POLLRDHUP};
        if (line->fd < 0 || poll(&state, 1, 0) <= 0)
            continue;
        const bool had_connected = keepalive_has_connected(line);
        keepalive_close(&line->fd);
        if (had_connected && tutti_keepalives_missing(keepalives, line->proc))
            return line->proc;
    }
    return NULL;
}

static bool keepalive_leads_to(const tutti_keepalives_t *keepalives, const tutti_proc_t *proc,
                               int fd)
{
    keepalive_name_t name   = {0};
    socklen_t        length = sizeof(name);
    if (getpeername(fd, &name.any, &length) < 0 ||
        (name.any.sa_family != AF_INET && name.any.sa_family != AF_INET6))
        return false;
    const struct in6_addr host = keepalive_host(&name.any);
    for (const keepalive_t *line = keepalives->lines; line; line = line->next) {
        if (line->proc == proc && IN6_ARE_ADDR_EQUAL(&line->host, &host))
            return true;
    }
    return false;
}

/* The kernel of a stopped process answers data, and later the probes of its full window. */
bool tutti_keepalives_silent(const tutti_keepalives_t *keepalives, const tutti_proc_t *proc,
                             double timeout)
{
    DIR *descriptors = opendir("/proc/self/fd");
    bool in_vain = false, answered = false;
    if (!descriptors)
        return false;
    for (const struct dirent *entry; !answered && (entry = readdir(descriptors));) {
        const int       fd = (int)strtol(entry->d_name, NULL, 10);
        struct tcp_info state;
        if (!keepalive_leads_to(keepalives, proc, fd) || !keepalive_read_state(fd, &state))
            continue;
        in_vain |= state.tcpi_retransmits >= 2 || state.tcpi_probes >= 2;
        answered = state.tcpi_last_ack_recv < 1000 * timeout;
    }
    closedir(descriptors);
    return in_vain && !answered;
}

void tutti_keepalives_disown(tutti_keepalives_t *keepalives)
{
    for (unsigned version = 0; version < TUTTI_IP_VERSIONS; version++)
        keepalive_close(&keepalives->listeners[version]);
}

void tutti_keepalives_close(tutti_keepalives_t *keepalives)
{
    tutti_keepalives_disown(keepalives);
    for (keepalive_t *line = keepalives->lines, *next; line; line = next) {
        next = line->next;
        keepalive_close(&line->fd);
        free(line);
    }
}
