/* A keepalive connection carries no data, and is never even accepted. It is reset when the peer's
 * listener closes, and the next attempt to connect is then refused. Only that counts as the peer's
 * end: through an outage, the connection waits or is made again.
 *
 * So a rank's end is seen although nobody sends to it, and whatever transport carries the data. */
#include "core/wireup/keepalive.h"

#include "utils/macros.h"

#include <ifaddrs.h>
#include <stdlib.h>
#include <unistd.h>

/* An address that has never answered is tried for this long, as TCP itself would. */
#define KEEPALIVE_CONNECT_SECONDS 127.0

static const int keepalive_families[TUTTI_IP_VERSIONS] = {AF_INET, AF_INET6};

static tutti_ip_version_t keepalive_version(const struct in6_addr *host)
{
    return IN6_IS_ADDR_V4MAPPED(host) ? TUTTI_IPV4 : TUTTI_IPV6;
}

static void keepalive_list_hosts(tutti_keepalive_address_t *address)
{
    struct ifaddrs     *all;
    tutti_tcp_address_t own;
    if (getifaddrs(&all) < 0)
        return;
    for (tutti_ip_version_t version = 0; version < TUTTI_IP_VERSIONS; version++) {
        for (const struct ifaddrs *at = all; at; at = at->ifa_next) {
            if ((at->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING &&
                tutti_tcp_address_from(at->ifa_addr, &own) &&
                keepalive_version(&own.host) == version && !IN6_IS_ADDR_LINKLOCAL(&own.host) &&
                address->n_hosts < TUTTI_KEEPALIVE_HOSTS)
                address->hosts[address->n_hosts++] = own.host;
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
        tutti_tcp_address_t      bound   = {0};
        if (*fd >= 0)
            continue;
        if ((*fd = socket(keepalive_families[version], SOCK_STREAM | SOCK_CLOEXEC, 0)) < 0 ||
            listen(*fd, SOMAXCONN) < 0 || !tutti_tcp_local_address(*fd, &bound)) {
            tutti_log(TUTTI_LOG_INFO, "this rank takes no keepalive connections: %m");
            keepalive_close(fd);
        }
        address->ports[version] = bound.port;
    }
    return address;
}

/* We cannot know which of its addresses lead there, so we try all. But one that we have too, such
 * as that of a container bridge, would lead to ourselves. */
void tutti_keepalives_connect(tutti_keepalives_t *keepalives, tutti_proc_t *proc,
                              const tutti_keepalive_address_t *address)
{
    tutti_keepalive_t *keepalive = calloc(1, sizeof(*keepalive));
    if (!keepalive)
        return;
    keepalive->proc       = proc;
    keepalive->started_at = tutti_now();
    for (unsigned i = 0; i < MIN(address->n_hosts, TUTTI_KEEPALIVE_HOSTS); i++) {
        const tutti_tcp_address_t to = {address->hosts[i],
                                        address->ports[keepalive_version(&address->hosts[i])]};
        if (to.port && !tutti_tcp_is_ours(&to.host))
            tutti_probe_open(&keepalive->probes[keepalive->count++], &to, keepalive->started_at);
    }
    SLIST_INSERT_HEAD(&keepalives->neighbours, keepalive, entry);
}

static void keepalive_drop(tutti_keepalive_t *keepalive, unsigned index)
{
    tutti_probe_close(&keepalive->probes[index]);
    keepalive->probes[index] = keepalive->probes[--keepalive->count];
}

static void keepalive_drop_all(tutti_keepalive_t *keepalive)
{
    while (keepalive->count)
        keepalive_drop(keepalive, 0);
}

bool tutti_keepalive_poll(tutti_keepalive_t *keepalive, double now)
{
    bool ended = false, silent = false, up = false;

    for (unsigned i = keepalive->count; i-- > 0;) {
        tutti_probe_t            *probe = &keepalive->probes[i];
        const tutti_probe_state_t state = tutti_probe_poll(probe, now);
        up |= state == TUTTI_PROBE_UP;
        if (probe->has_connected) {
            ended |= state == TUTTI_PROBE_REFUSED;
            silent |= state == TUTTI_PROBE_SILENT;
        } else if (state == TUTTI_PROBE_REFUSED ||
                   now > keepalive->started_at + KEEPALIVE_CONNECT_SECONDS) {
            keepalive_drop(keepalive, i);
        }
    }
    if (up || !silent)
        keepalive->silent_since = 0;
    else if (keepalive->silent_since == 0)
        keepalive->silent_since = now;
    if (ended)
        keepalive_drop_all(keepalive);
    return ended;
}

void tutti_keepalive_path(const tutti_keepalive_t *keepalive, char path[TUTTI_TCP_NAME_BYTES])
{
    unsigned index = 0;
    while (index + 1 < keepalive->count && !keepalive->probes[index].has_connected)
        index++;
    tutti_tcp_name_route(&keepalive->probes[index].to.host, path);
}

void tutti_keepalives_forget(tutti_keepalives_t *keepalives, const tutti_proc_t *proc)
{
    for (tutti_keepalive_t **link = &SLIST_FIRST(&keepalives->neighbours), *keepalive;
         (keepalive = *link);) {
        if (keepalive->proc != proc) {
            link = &SLIST_NEXT(keepalive, entry);
            continue;
        }
        *link = SLIST_NEXT(keepalive, entry);
        keepalive_drop_all(keepalive);
        free(keepalive);
    }
}

void tutti_keepalives_disown(tutti_keepalives_t *keepalives)
{
    for (unsigned version = 0; version < TUTTI_IP_VERSIONS; version++)
        keepalive_close(&keepalives->listeners[version]);
}

void tutti_keepalives_close(tutti_keepalives_t *keepalives)
{
    tutti_keepalives_disown(keepalives);
    while (!SLIST_EMPTY(&keepalives->neighbours))
        tutti_keepalives_forget(keepalives, SLIST_FIRST(&keepalives->neighbours)->proc);
}
