/* Tells a silent link from a slow peer, by what the kernel knows of UCX's TCP sockets.
 *
 * A stopped or busy peer's kernel still acknowledges our data, so a socket that retransmits in vain
 * has lost its link. UCX does not say which sockets are its own. But each address lists its
 * worker's listeners and bulk.c's, and every connection has one of those at one end.
 *
 * TCP sends ever more rarely during an outage, and hardly at all into a full window. A probe to the
 * peer's listener then shows whether the link has come back, or has gone. */
#include "components/tl/ucp/link.h"

#include "components/tl/ucp/ucp.h"
#include "utils/macros.h"
#include "utils/tcp.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* Since Linux 6.15. */
#endif

#define LINK_MAX_LISTENERS 64
#define LINK_MAX_HURRIED   256
/* The kernel's numbers for a socket's state, which linux/tcp.h lacks. */
#define LINK_SYN_SENT 2
#define LINK_CLOSED   7
#define LINK_LISTEN   10
/* The most that UCX sends on a socket during its handshake, with room to spare. */
#define LINK_HANDSHAKE_BYTES 128
/* For a retransmission to be answered. */
#define LINK_ANSWER_SECONDS 0.5
/* For a dying process to close its listeners too, once it has closed a connection. */
#define LINK_VERIFY_SECONDS 0.25
/* As TCP_USER_TIMEOUT: 24 days. No one else would set it, so it also marks the socket. */
#define LINK_ENDLESS_MS (INT_MAX - 1)

/* From the least alarming to the most. */
typedef enum {
    SOCKET_NONE,
    SOCKET_IDLE,
    SOCKET_WINDOW_FULL,
    SOCKET_SENDING,
    SOCKET_STALLED /* It has sent in vain. */
} socket_health_t;

typedef struct {
    socket_health_t     health;
    int                 fd;
    bool                accepted; /* Then we know the machine at its other end, but not the peer. */
    tutti_tcp_address_t listener; /* The peer's, on this socket's network. */
    uint64_t            acked;    /* Bytes. */
    unsigned            tries;
    double              answered_at;
} link_socket_t;

/* What we keep of a link while the core lists it. */
typedef struct link_watch {
    LIST_ENTRY(link_watch) entry;
    tutti_peer_link_t *link;
    bool               listed, probing;
    link_socket_t      worst, previous; /* In this scan, and in the one before. */
    tutti_probe_t      probe;
    bool               probe_was_up;
    unsigned           tries_then; /* Those of the stalled socket when the probe came up. */
    double             retried_at; /* When it had tried again after that, or 0. */
} link_watch_t;

/* A socket whose options we have changed, and what they were. */
typedef struct {
    int  fd, rto_max_ms, keepalive;
    bool still; /* This scan has found that it must stay so. */
} link_hurried_t;

struct ucp_links {
    const ucp_card_t   *card; /* Our address. */
    uint32_t            n_listeners;
    tutti_tcp_address_t listeners[LINK_MAX_LISTENERS];
    fd_set              foreign; /* Descriptors that listened before our worker was made. */
    LIST_HEAD(, link_watch) watches;

    unsigned       n_hurried;
    link_hurried_t hurried[LINK_MAX_HURRIED];

    double        verify_ends; /* 0 unless ucp_link_verify is under way. */
    unsigned      n_probes;
    tutti_probe_t probes[LINK_MAX_LISTENERS];
};

/* ---- The process's TCP sockets ---- */

typedef struct {
    int                 directory, fd;
    struct tcp_info     info;
    tutti_tcp_address_t local, remote;
    long                at, length;
    union {
        struct dirent64 first;
        char            bytes[4096];
    } entries;
} link_scan_t;

static bool link_scan_begin(link_scan_t *scan)
{
    scan->at = scan->length = 0;
    return (scan->directory = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC)) >= 0;
}

/* Moves to the next socket, or ends the scan. It allocates nothing, so a forked child may scan. */
static bool link_scan_next(link_scan_t *scan)
{
    for (;;) {
        if (scan->at == scan->length) {
            scan->at = 0;
            scan->length =
                syscall(SYS_getdents64, scan->directory, &scan->entries, sizeof(scan->entries));
        }
        if (scan->length <= 0) {
            close(scan->directory);
            return false;
        }
        const struct dirent64 *entry = (const void *)(scan->entries.bytes + scan->at);
        scan->at += entry->d_reclen;
        scan->fd = (int)strtol(entry->d_name, NULL, 10);
        if (entry->d_name[0] != '.' && tutti_tcp_info(scan->fd, &scan->info) &&
            tutti_tcp_local_address(scan->fd, &scan->local)) {
            if (!tutti_tcp_peer_address(scan->fd, &scan->remote))
                scan->remote = (tutti_tcp_address_t){0};
            return true;
        }
    }
}

/* ---- Listeners ---- */

static bool link_same_host(const tutti_tcp_address_t *a, const tutti_tcp_address_t *b)
{
    return IN6_ARE_ADDR_EQUAL(&a->host, &b->host);
}

static bool link_is_bulk_listener(const ucp_card_t *card, const tutti_tcp_address_t *address)
{
    const route_interface_t *interfaces = ucp_card_interfaces(card);
    for (unsigned i = 0; i < card->n_interfaces && address->port; i++) {
        if (interfaces[i].bulk_port == address->port &&
            link_same_host(&interfaces[i].listener, address))
            return true;
    }
    return false;
}

static bool link_is_our_listener(const ucp_links_t *links, const tutti_tcp_address_t *address)
{
    for (uint32_t i = 0; i < links->n_listeners; i++) {
        if (links->listeners[i].port == address->port &&
            link_same_host(&links->listeners[i], address))
            return true;
    }
    return link_is_bulk_listener(links->card, address);
}

/* An address ends with its listeners, and then their number. */
const tutti_tcp_address_t *ucp_link_listeners(const tutti_peer_t *peer, uint32_t *count)
{
    const uint32_t *last =
        (const uint32_t *)((const char *)peer->address + peer->address_bytes) - 1;
    *count = MIN(*last, LINK_MAX_LISTENERS);
    return (const tutti_tcp_address_t *)last - *count;
}

/* The peer's listener that the socket leads to; or, if we have accepted it, the one on the host
 * that it comes from. NULL if it has nothing to do with that peer. */
static const tutti_tcp_address_t *link_match(const link_scan_t *scan, bool accepted,
                                             const tutti_peer_t *peer)
{
    uint32_t                   count;
    const tutti_tcp_address_t *listeners = ucp_link_listeners(peer, &count);
    for (uint32_t i = 0; i < count; i++) {
        if (link_same_host(&listeners[i], &scan->remote) &&
            (accepted || listeners[i].port == scan->remote.port ||
             link_is_bulk_listener(peer->address, &scan->remote)))
            return &listeners[i];
    }
    return NULL;
}

ucp_links_t *ucp_links_create(void)
{
    ucp_links_t *links = calloc(1, sizeof(*links));
    link_scan_t  scan;
    if (!links || !link_scan_begin(&scan))
        return links;
    while (link_scan_next(&scan)) {
        if (scan.info.tcpi_state == LINK_LISTEN && scan.fd < FD_SETSIZE)
            FD_SET(scan.fd, &links->foreign);
    }
    return links;
}

static bool link_is_wildcard(const struct in6_addr *host)
{
    return IN6_IS_ADDR_UNSPECIFIED(host) || (IN6_IS_ADDR_V4MAPPED(host) && !host->s6_addr32[3]);
}

/* Another thread may have begun to listen meanwhile. But UCX listens on no wildcard, and its
 * address holds each of its ports. */
static bool link_is_new_listener(const ucp_links_t *links, const link_scan_t *scan,
                                 const void *address, size_t bytes)
{
    return scan->info.tcpi_state == LINK_LISTEN && !link_is_wildcard(&scan->local.host) &&
           !(scan->fd < FD_SETSIZE && FD_ISSET(scan->fd, &links->foreign)) &&
           memmem(address, bytes, &scan->local.port, sizeof(scan->local.port));
}

void *ucp_links_publish(ucp_links_t *links, void *address, size_t *bytes)
{
    link_scan_t scan;
    const bool  open = link_scan_begin(&scan);
    if (!open && errno != ENOENT) { /* Without /proc, no link is ever silent. */
        free(address);
        return NULL;
    }
    while (open && link_scan_next(&scan)) {
        if (links->n_listeners < LINK_MAX_LISTENERS &&
            link_is_new_listener(links, &scan, address, *bytes))
            memcpy(&links->listeners[links->n_listeners++], &scan.local, sizeof(scan.local));
    }
    const size_t start = roundup(*bytes, sizeof(uint32_t));
    const size_t end   = start + links->n_listeners * sizeof(tutti_tcp_address_t);
    char        *grown = realloc(address, end + sizeof(uint32_t));
    if (!grown) {
        free(address);
        return NULL;
    }
    memset(grown + *bytes, 0, start - *bytes);
    memcpy(grown + start, links->listeners, end - start);
    memcpy(grown + end, &links->n_listeners, sizeof(uint32_t));
    *bytes      = end + sizeof(uint32_t);
    links->card = (const ucp_card_t *)grown;
    return grown;
}

/* ---- Retransmissions ---- */

static int link_option(int fd, int level, int option)
{
    int       value  = -1;
    socklen_t length = sizeof(value);
    return getsockopt(fd, level, option, &value, &length) == 0 ? value : -1;
}

static void link_set_option(int fd, int level, int option, int value)
{
    setsockopt(fd, level, option, &value, sizeof(value));
}

/* Has the kernel try the socket each second, and leave it to us to give up. Otherwise an outage of
 * 55 s would stall it for 102 s, and an idle one would never learn that its other end is closed. */
static void link_hurry(ucp_links_t *links, int fd)
{
    const int timeout = link_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT);
    for (unsigned i = 0; i < links->n_hurried && timeout == LINK_ENDLESS_MS; i++)
        links->hurried[i].still |= links->hurried[i].fd == fd;
    if (timeout != 0 || links->n_hurried == LINK_MAX_HURRIED)
        return;

    link_hurried_t *hurried = &links->hurried[links->n_hurried++];
    *hurried                = (link_hurried_t){.fd         = fd,
                                               .rto_max_ms = link_option(fd, IPPROTO_TCP, TCP_RTO_MAX_MS),
                                               .keepalive  = link_option(fd, SOL_SOCKET, SO_KEEPALIVE),
                                               .still      = true};
    link_set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, LINK_ENDLESS_MS);
    link_set_option(fd, IPPROTO_TCP, TCP_SYNCNT, INT8_MAX);
    link_set_option(fd, IPPROTO_TCP, TCP_RTO_MAX_MS, 1000);
    if (hurried->keepalive) /* The user has asked UCX for it, with a period of their own. */
        return;
    link_set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    link_set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    link_set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

/* Restores the sockets that link_hurry has not been given since the last call. */
static void link_stop_hurrying(ucp_links_t *links)
{
    for (unsigned i = links->n_hurried; i-- > 0;) {
        link_hurried_t *hurried = &links->hurried[i];
        const int       fd      = hurried->fd;
        if (hurried->still) {
            hurried->still = false;
            continue;
        }
        if (link_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT) == LINK_ENDLESS_MS) { /* Else closed. */
            link_set_option(fd, SOL_SOCKET, SO_KEEPALIVE, hurried->keepalive);
            link_set_option(fd, IPPROTO_TCP, TCP_RTO_MAX_MS, hurried->rto_max_ms);
            link_set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
        }
        *hurried = links->hurried[--links->n_hurried];
    }
}

/* ---- Watching ---- */

static unsigned link_tries(const struct tcp_info *info)
{
    return info->tcpi_retransmits + info->tcpi_probes;
}

/* A peer whose buffers are full drops what it gets, but answers the probes of its window. */
static socket_health_t link_health(const struct tcp_info *info)
{
    if (info->tcpi_probes >= 2)
        return SOCKET_STALLED;
    if (info->tcpi_state != LINK_SYN_SENT && !info->tcpi_snd_wnd)
        return SOCKET_WINDOW_FULL;
    if (info->tcpi_retransmits)
        return SOCKET_STALLED;
    if (info->tcpi_unacked)
        return SOCKET_SENDING;
    return info->tcpi_backoff ? SOCKET_WINDOW_FULL : SOCKET_IDLE;
}

/* Whether the socket had stalled at the last scan, and has had nothing acknowledged since. */
static bool link_still_stalled(const link_watch_t *watch, const link_socket_t *socket)
{
    const link_socket_t *previous = &watch->previous;
    const bool answered = socket->answered_at > previous->answered_at + LINK_ANSWER_SECONDS;
    return previous->health == SOCKET_STALLED && socket->fd == previous->fd &&
           socket->acked == previous->acked && (socket->health >= SOCKET_SENDING || !answered);
}

static void link_consider(link_watch_t *watch, link_socket_t socket)
{
    if (link_still_stalled(watch, &socket)) {
        socket.health = SOCKET_STALLED; /* The kernel's count of retransmissions wraps at 256. */
        watch->worst  = socket;
    } else if (socket.health > watch->worst.health) {
        watch->worst = socket;
    }
}

static bool link_is_probe(const ucp_links_t *links, int fd)
{
    const link_watch_t *watch;
    LIST_FOREACH (watch, &links->watches, entry) {
        if (watch->probing && watch->probe.fd == fd)
            return true;
    }
    return false;
}

/* A firewall may keep such a socket from connecting for good, while UCX carries the messages. */
static bool link_is_unused(const link_scan_t *scan, const tutti_peer_t *peer)
{
    return scan->info.tcpi_state == LINK_SYN_SENT &&
           link_is_bulk_listener(peer->address, &scan->remote);
}

static void link_examine(ucp_links_t *links, const link_scan_t *scan, double now)
{
    const struct tcp_info *info = &scan->info;
    link_watch_t          *watch;
    if (info->tcpi_state == LINK_LISTEN || info->tcpi_state == LINK_CLOSED ||
        link_is_probe(links, scan->fd))
        return;

    link_socket_t socket   = {.health      = link_health(info),
                              .fd          = scan->fd,
                              .accepted    = link_is_our_listener(links, &scan->local),
                              .acked       = info->tcpi_bytes_acked,
                              .tries       = link_tries(info),
                              .answered_at = now - info->tcpi_last_ack_recv * 1e-3};
    bool          in_doubt = false;
    LIST_FOREACH (watch, &links->watches, entry) {
        const tutti_tcp_address_t *listener = link_match(scan, socket.accepted, watch->link->peer);
        if (!listener || link_is_unused(scan, watch->link->peer))
            continue;
        socket.listener = *listener;
        link_consider(watch, socket);
        /* During UCX's handshake our messages wait, and nothing tries the socket. */
        in_doubt |= socket.health == SOCKET_STALLED ||
                    (socket.health == SOCKET_IDLE && watch->link->queued);
    }
    /* Not where it probes a window: the kernel closes it after 15 tries, however soon they come. */
    if (in_doubt && (info->tcpi_unacked || !info->tcpi_notsent_bytes))
        link_hurry(links, scan->fd);
}

static void link_stop_probing(link_watch_t *watch)
{
    if (watch->probing)
        tutti_probe_close(&watch->probe);
    watch->probing = watch->probe_was_up = false;
}

/* Keeps one probe on the worst socket's network, while that socket cannot speak for itself. A probe
 * that is up stays, since each new one takes a place in a stopped peer's backlog. */
static tutti_probe_state_t link_probe(link_watch_t *watch, double now)
{
    const link_socket_t *worst = &watch->worst;
    if (worst->health != SOCKET_STALLED && worst->health != SOCKET_WINDOW_FULL)
        return TUTTI_PROBE_CONNECTING;
    if (watch->probing && link_same_host(&watch->probe.to, &worst->listener))
        return tutti_probe_poll(&watch->probe, now);
    link_stop_probing(watch);
    tutti_probe_open(&watch->probe, &worst->listener, now);
    watch->probing = true;
    return watch->probe.state;
}

/* Once the probe is up, the stalled socket gets one more try. Returns whether that is pending. */
static bool link_may_recover(link_watch_t *watch, tutti_probe_state_t probe, double now)
{
    if (probe != TUTTI_PROBE_UP)
        return watch->probe_was_up = false;
    if (!watch->probe_was_up || !link_still_stalled(watch, &watch->worst)) {
        watch->probe_was_up = true;
        watch->tries_then   = watch->worst.tries;
        watch->retried_at   = 0;
    }
    if (watch->retried_at == 0 && watch->worst.tries != watch->tries_then)
        watch->retried_at = now;
    return watch->retried_at == 0 || now < watch->retried_at + LINK_ANSWER_SECONDS;
}

static void link_judge(link_watch_t *watch, double now)
{
    tutti_peer_link_t        *link       = watch->link;
    const link_socket_t      *worst      = &watch->worst;
    const tutti_probe_state_t probe      = link_probe(watch, now);
    const bool                stalled    = worst->health == SOCKET_STALLED;
    const bool                was_silent = link->state >= TUTTI_LINK_RECOVERING;

    if (!stalled && probe != TUTTI_PROBE_SILENT) {
        link->state = worst->health == SOCKET_SENDING ? TUTTI_LINK_SENDING : TUTTI_LINK_IDLE;
        return;
    }
    if (!was_silent || !link_same_host(&worst->listener, &watch->previous.listener))
        tutti_tcp_name_route(&worst->listener.host, link->path);
    if (!was_silent || !(link_still_stalled(watch, worst) ||
                         (probe == TUTTI_PROBE_SILENT && worst->answered_at < link->silent_since)))
        link->silent_since = now;
    link->state = link_may_recover(watch, probe, now) ? TUTTI_LINK_RECOVERING : TUTTI_LINK_SILENT;
}

/* Starts a watch for each link that has none, and ends those of links that are not listed. */
static void link_list_watches(ucp_links_t *links, tutti_peer_link_t *first)
{
    for (tutti_peer_link_t *link = first; link; link = link->next) {
        link_watch_t *watch = link->own;
        if (!watch && (watch = link->own = calloc(1, sizeof(*watch)))) {
            watch->link = link;
            LIST_INSERT_HEAD(&links->watches, watch, entry);
        }
        if (watch)
            watch->listed = true;
    }
    for (link_watch_t *watch = LIST_FIRST(&links->watches), *next; watch; watch = next) {
        next = LIST_NEXT(watch, entry);
        if (watch->listed) {
            watch->listed = false;
            continue;
        }
        watch->link->own   = NULL;
        watch->link->state = TUTTI_LINK_IDLE;
        link_stop_probing(watch);
        LIST_REMOVE(watch, entry);
        free(watch);
    }
}

void ucp_links_check(void *context, tutti_peer_link_t *first)
{
    ucp_links_t  *links = ((ucp_state_t *)context)->links;
    const double  now   = tutti_now();
    link_watch_t *watch;
    link_scan_t   scan;

    link_list_watches(links, first);
    if (first && link_scan_begin(&scan)) {
        LIST_FOREACH (watch, &links->watches, entry) {
            watch->previous = watch->worst;
            watch->worst    = (link_socket_t){.health = SOCKET_NONE};
        }
        while (link_scan_next(&scan))
            link_examine(links, &scan, now);
        LIST_FOREACH (watch, &links->watches, entry)
            link_judge(watch, now);
    }
    link_stop_hurrying(links);
}

static bool link_in_handshake(const link_scan_t *scan)
{
    int queued = 0;
    return ioctl(scan->fd, SIOCOUTQ, &queued) < 0 ||
           scan->info.tcpi_bytes_acked + (unsigned)queued <= LINK_HANDSHAKE_BYTES;
}

/* Shuts the stalled sockets down, which also makes UCX tell whose they were. By itself it would
 * keep them open after we have closed their endpoints, and UCX 1.13 crashes if the peer then closes
 * its own. One within its handshake goes with its endpoint, and UCX would connect it anew.
 *
 * All drop their data as they are closed. Else it would arrive when the link returns, and half a
 * handshake fails an assertion in the peer's UCX. */
bool ucp_link_reset(void *context, const tutti_peer_link_t *link)
{
    const ucp_links_t  *links   = ((ucp_state_t *)context)->links;
    const link_watch_t *watch   = link->own;
    const struct linger at_once = {.l_onoff = 1, .l_linger = 0};
    bool                sure = !watch->worst.accepted || watch->probe.state == TUTTI_PROBE_SILENT;
    link_scan_t         scan;

    for (const bool open = link_scan_begin(&scan); open && link_scan_next(&scan);) {
        const bool worst = scan.fd == watch->worst.fd;
        const bool hopeless =
            link_health(&scan.info) == SOCKET_STALLED && link_tries(&scan.info) >= 2;
        if (!(worst || hopeless) || link_is_probe(links, scan.fd) ||
            !link_match(&scan, link_is_our_listener(links, &scan.local), link->peer))
            continue;
        setsockopt(scan.fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
        if (link_in_handshake(&scan))
            sure |= worst;
        else
            shutdown(scan.fd, SHUT_RDWR);
    }
    return sure;
}

void ucp_links_destroy(ucp_links_t *links)
{
    if (links)
        link_list_watches(links, NULL);
    free(links);
}

/* ---- A peer that UCX has lost ---- */

/* An address that we have too leads to ourselves, unless the peer has no other: then it is another
 * user's process on this machine. */
static void link_probe_listeners(ucp_links_t *links, const tutti_peer_t *peer, double now)
{
    uint32_t                   count;
    const tutti_tcp_address_t *listeners = ucp_link_listeners(peer, &count);

    links->n_probes = 0;
    for (int ours_too = 0; ours_too < 2 && !links->n_probes; ours_too++) {
        for (uint32_t i = 0; i < count; i++) {
            if (ours_too || !tutti_tcp_is_ours(&listeners[i].host))
                tutti_probe_open(&links->probes[links->n_probes++], &listeners[i], now);
        }
    }
}

static void link_name_routes(const ucp_links_t *links, char path[TUTTI_LINK_PATH_BYTES])
{
    char name[TUTTI_TCP_NAME_BYTES];
    for (unsigned i = 0; i < links->n_probes; i++) {
        const size_t used = strlen(path);
        tutti_tcp_name_route(&links->probes[i].to.host, name);
        if (!strstr(path, name) && used + strlen(" or ") + strlen(name) < TUTTI_LINK_PATH_BYTES)
            stpcpy(stpcpy(path + used, used ? " or " : ""), name);
    }
}

/* UCX reports a peer's end, a reset and a timeout alike. Only a listener that is gone tells. */
ucc_status_t ucp_link_verify(void *context, tutti_peer_link_t *link)
{
    ucp_links_t *links   = ((ucp_state_t *)context)->links;
    const double now     = tutti_now();
    unsigned     refused = 0, up = 0;

    if (links->verify_ends == 0) {
        links->verify_ends = now + LINK_VERIFY_SECONDS;
        link_probe_listeners(links, link->peer, now);
    }
    for (unsigned i = 0; i < links->n_probes; i++) {
        const tutti_probe_state_t state = tutti_probe_poll(&links->probes[i], now);
        refused += state == TUTTI_PROBE_REFUSED;
        up += state == TUTTI_PROBE_UP;
    }
    if (refused < links->n_probes && now < links->verify_ends)
        return UCC_INPROGRESS;
    if (!link->path[0])
        link_name_routes(links, link->path);
    for (unsigned i = 0; i < links->n_probes; i++)
        tutti_probe_close(&links->probes[i]);
    links->verify_ends = 0;
    link->ended        = refused && !up;
    return UCC_OK;
}

/* ---- A forked child ---- */

void ucp_links_disown(void *context, const tutti_peer_link_t *first)
{
    const ucp_links_t *links = ((ucp_state_t *)context)->links;
    link_scan_t        scan;

    for (const bool open = link_scan_begin(&scan); open && link_scan_next(&scan);) {
        bool ours = link_is_our_listener(links, &scan.local);
        for (const tutti_peer_link_t *link = first; link && !ours; link = link->next)
            ours = link_match(&scan, false, link->peer) != NULL;
        if (ours)
            close(scan.fd);
    }
}
