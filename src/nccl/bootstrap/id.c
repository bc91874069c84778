/* Makes a unique id: picks the interfaces, listens on each, and draws the secret. */
#include "nccl/bootstrap/id.h"

#include "utils/text.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <string.h>
#include <unistd.h>

/* Loopback, InfiniBand, and the networks of containers and virtual machines. */
#define ID_NOT_ETHERNET "^lo,ib,docker,virbr,br-,veth,cni,flannel,cali,podman,lxcbr,lxdbr,kube-"

static const char id_magic[sizeof(((unique_id_t *)0)->magic)] = "Tutti 2";

typedef struct id_listeners {
    unique_id_t *id;
    int          fds[ROOT_LISTENERS];
    unsigned     count;
} id_listeners_t;

socket_address_t id_socket_address(const id_address_t *address)
{
    if (IN6_IS_ADDR_V4MAPPED(&address->host))
        return (socket_address_t){.v4 = {AF_INET, address->port, {address->host.s6_addr32[3]}}};
    return (socket_address_t){.v6 = {AF_INET6, address->port, .sin6_addr = address->host}};
}

/* A link-local address is of no use to another machine, whose interfaces have other numbers. */
static void id_listen(id_listeners_t *listeners, const struct sockaddr *interface)
{
    id_address_t entry = {.host.s6_addr32 = {0, 0, htonl(0xffff)}};
    if (interface->sa_family == AF_INET)
        entry.host.s6_addr32[3] = ((const struct sockaddr_in *)interface)->sin_addr.s_addr;
    else if (interface->sa_family == AF_INET6)
        entry.host = ((const struct sockaddr_in6 *)interface)->sin6_addr;
    else
        return;
    socket_address_t address = id_socket_address(&entry);
    socklen_t        length  = sizeof(address);
    const int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && !IN6_IS_ADDR_LINKLOCAL(&entry.host) && bind(fd, &address.any, length) == 0 &&
        listen(fd, SOMAXCONN) == 0 && getsockname(fd, &address.any, &length) == 0) {
        entry.port = address.v4.sin_port; /* IPv6 has it in the same place. */
        listeners->id->addresses[listeners->count] = entry;
        listeners->fds[listeners->count++]         = fd;
    } else if (fd >= 0) {
        close(fd);
    }
}

/* getifaddrs lists IPv4 first. */
static void id_listen_on(id_listeners_t *listeners, const struct ifaddrs *all, const char *list,
                         unsigned most)
{
    for (const struct ifaddrs *at = all; at && listeners->count < most; at = at->ifa_next)
        if (at->ifa_addr && (at->ifa_flags & IFF_RUNNING) && tutti_text_selects(list, at->ifa_name))
            id_listen(listeners, at->ifa_addr);
}

static ucc_status_t id_open_listeners(id_listeners_t *listeners, const char *list)
{
    const bool      given = list[strspn(list, " \t\r\n")];
    struct ifaddrs *all;
    if (getifaddrs(&all) < 0)
        return tutti_fail(UCC_ERR_NO_RESOURCE, "cannot list the network interfaces: %m");
    errno = EADDRNOTAVAIL;
    if (given) {
        id_listen_on(listeners, all, list, ROOT_LISTENERS);
    } else {
        id_listen_on(listeners, all, "ib", 1);
        id_listen_on(listeners, all, ID_NOT_ETHERNET, ROOT_LISTENERS);
        id_listen_on(listeners, all, "lo", 1);
    }
    freeifaddrs(all);
    if (listeners->count)
        return UCC_OK;
    return tutti_fail(ERROR_USAGE, "cannot listen on any running network interface%s%s: %m",
                      given ? " that matches NCCL_SOCKET_IFNAME=" : "", list);
}

static ucc_status_t id_start_sodium(void)
{
    return sodium_init() < 0 ? tutti_fail(UCC_ERR_NO_RESOURCE, "libsodium does not start") : UCC_OK;
}

ucc_status_t id_create(const char *interfaces, unique_id_t *id)
{
    id_listeners_t listeners = {.id = id};
    ucc_status_t   status;

    memset(id, 0, sizeof(*id));
    if ((status = id_start_sodium()) != UCC_OK ||
        (status = id_open_listeners(&listeners, interfaces)) != UCC_OK)
        return status;
    randombytes_buf(id->secret, sizeof(id->secret));
    if ((status = root_start(listeners.fds, listeners.count, id->secret)) == UCC_OK)
        memcpy(id->magic, id_magic, sizeof(id_magic));
    while (status != UCC_OK && listeners.count)
        close(listeners.fds[--listeners.count]);
    return status;
}

ucc_status_t id_check(const unique_id_t *id)
{
    if (memcmp(id->magic, id_magic, sizeof(id_magic)) != 0)
        return tutti_fail(ERROR_ARGUMENT, "the unique id is not from Tutti's ncclGetUniqueId");
    return id_start_sodium();
}
