/* A search connects to each of the peer's listeners at once, and takes the best that answers. The
 * peer's kernel does that, so its process need not poll. */
#include "components/tl/ucp/route.h"

#include "components/tl/ucp/ucp.h"
#include "utils/hash.h"
#include "utils/macros.h"

#include <errno.h>
#include <ifaddrs.h>
#include <poll.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* How long a listener that has answered waits for a better one. */
#define ROUTE_PATIENCE_SECONDS 0.1
/* The same where the answer may be another machine's, or is a refusal. */
#define ROUTE_DOUBT_SECONDS 1.0

/* An attempt's cost is a sum of these, and then the order of our interfaces. */
enum {
    ROUTE_COST_OTHER_NAME = 1 << 8, /* The way back may then leave by another interface. */
    ROUTE_COST_ROUTED     = 1 << 9, /* It is outside our interface's subnet. */
    ROUTE_COST_SHARED     = 1 << 10 /* A third machine has that address too. */
};

/* Beside EINPROGRESS, 0 for a connection, and the kernel's errors. */
enum {
    ROUTE_IS_OURS     = -1,
    ROUTE_NO_SOURCE   = -2,
    ROUTE_NO_LISTENER = -3 /* The machine itself says so, which a firewall's refusal does not. */
};

typedef struct {
    const route_interface_t *from, *to;
    unsigned                 cost;
    int                      fd, outcome;
} route_attempt_t;

typedef struct route_search {
    LIST_ENTRY(route_search) entry;
    tutti_peer_t   *peer;
    double          began;
    bool            quiet; /* The peer had been given up before. */
    unsigned        n_attempts;
    route_attempt_t attempts[DEVICES_MAX_INTERFACES];
} route_search_t;

typedef struct {
    uint64_t        id; /* First, as the tree's key. */
    unsigned        worker;
    struct in6_addr host, from;
} route_machine_t;

/* Lies in a message's scratch. */
typedef struct __attribute__((may_alias)) route_held {
    TAILQ_ENTRY(route_held) entry;
} route_held_t;

static const ucp_card_t *route_card(const tutti_peer_t *peer)
{
    return peer->address;
}

static const route_interface_t *route_interface_at(const ucp_card_t      *card,
                                                   const struct in6_addr *host)
{
    for (unsigned i = 0; i < card->n_interfaces; i++) {
        if (IN6_ARE_ADDR_EQUAL(&ucp_card_interfaces(card)[i].listener.host, host))
            return &ucp_card_interfaces(card)[i];
    }
    return NULL;
}

static tutti_message_t *route_message(route_held_t *held)
{
    return TUTTI_OWNER(held, tutti_message_t, scratch);
}

/* ---- Our own address ---- */

uint64_t route_machine_id(void)
{
    char        boot[64] = "";
    struct stat net      = {0};
    FILE       *file     = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(boot, sizeof(boot), file))
        gethostname(boot, sizeof(boot) - 1);
    if (file)
        fclose(file);
    stat("/proc/self/ns/net", &net);
    return tutti_hash_text(net.st_ino, boot);
}

static uint8_t route_subnet_bits(const struct sockaddr *netmask)
{
    tutti_tcp_address_t mask;
    unsigned            bits = 0;
    if (!tutti_tcp_address_from(netmask, &mask))
        return 128;
    for (unsigned i = netmask->sa_family == AF_INET ? 3 : 0; i < 4; i++)
        bits += (unsigned)__builtin_popcount(mask.host.s6_addr32[i]);
    return (uint8_t)(netmask->sa_family == AF_INET ? 96 + bits : bits);
}

void route_describe(ucp_state_t *state)
{
    const tutti_peer_t         self = {.address = state->card, .address_bytes = state->card_bytes};
    route_interface_t         *ours = (route_interface_t *)ucp_card_interfaces(state->card);
    uint32_t                   count;
    const tutti_tcp_address_t *listeners = ucp_link_listeners(&self, &count);
    struct ifaddrs            *all;
    tutti_tcp_address_t        address;

    if (getifaddrs(&all) < 0)
        return;
    for (const struct ifaddrs *at = all; at; at = at->ifa_next) {
        for (uint32_t i = 0; i < count && tutti_tcp_address_from(at->ifa_addr, &address); i++) {
            for (route_interface_t *own = ours; own < ours + state->card->n_interfaces; own++) {
                if (IN6_ARE_ADDR_EQUAL(&listeners[i].host, &address.host) &&
                    strcmp(own->name, at->ifa_name) == 0) {
                    own->listener    = listeners[i];
                    own->subnet_bits = route_subnet_bits(at->ifa_netmask);
                }
            }
        }
    }
    freeifaddrs(all);
}

/* ---- Routes that we know ---- */

static bool route_lacks_listeners(const ucp_card_t *card)
{
    return card->n_interfaces && !ucp_card_interfaces(card)->listener.port;
}

bool route_find(const ucp_state_t *state, const tutti_peer_t *peer, route_t *route)
{
    const ucp_card_t *ours = state->card, *theirs = route_card(peer);

    *route = (route_t){.address = theirs->worker};
    /* The first workers have shared memory, loopback and all RDMA ports. */
    if (peer->near || ours->machine == theirs->machine || (ours->rdma && theirs->rdma) ||
        route_lacks_listeners(ours) || route_lacks_listeners(theirs))
        return true;
    route_machine_t *const *known =
        tfind(&theirs->machine, &state->routes.machines, tutti_compare_ids);
    const route_interface_t *to = known ? route_interface_at(theirs, &(*known)->host) : NULL;
    if (to)
        *route =
            (route_t){(*known)->worker, (const char *)theirs + to->worker_at, to, (*known)->from};
    return to;
}

static bool route_remember(routes_t *routes, const tutti_peer_t *peer, const route_attempt_t *best)
{
    route_machine_t *machine = malloc(sizeof(*machine));
    if (!machine)
        return false;
    *machine                = (route_machine_t){route_card(peer)->machine, best->from->worker,
                                                best->to->listener.host, best->from->listener.host};
    route_machine_t **place = tsearch(machine, &routes->machines, tutti_compare_ids);
    if (place && *place != machine) /* This peer lacks the interface that another there has. */
        **place = *machine;
    if (!place || *place != machine)
        free(machine);
    return place;
}

/* ---- Attempts ---- */

static bool route_same_family(const route_interface_t *a, const route_interface_t *b)
{
    return IN6_IS_ADDR_V4MAPPED(&a->listener.host) == IN6_IS_ADDR_V4MAPPED(&b->listener.host);
}

static bool route_same_subnet(const route_interface_t *from, const route_interface_t *to)
{
    for (unsigned bit = 0; bit < from->subnet_bits; bit++) {
        if ((from->listener.host.s6_addr[bit / 8] ^ to->listener.host.s6_addr[bit / 8]) &
            0x80 >> bit % 8)
            return false;
    }
    return true;
}

/* The interface by which the kernel would leave. If that is not one of ours: the first on the same
 * subnet, or else the first at all. */
static const route_interface_t *route_source(const ucp_card_t *card, const route_interface_t *to)
{
    const route_interface_t *ours = ucp_card_interfaces(card), *found = NULL;
    char                     leaves_by[TUTTI_TCP_NAME_BYTES];

    tutti_tcp_name_route(&to->listener.host, leaves_by);
    for (const route_interface_t *from = ours; from < ours + card->n_interfaces; from++) {
        if (!route_same_family(from, to))
            continue;
        if (strcmp(from->name, leaves_by) == 0)
            return from;
        if (!found || (route_same_subnet(from, to) && !route_same_subnet(found, to)))
            found = from;
    }
    return found;
}

static bool route_is_shared(const tutti_peer_t *peer, const route_interface_t *to)
{
    for (const tutti_peer_t *other = NULL; (other = tutti_peer_next(peer, other));) {
        if (route_card(other)->machine != route_card(peer)->machine &&
            route_interface_at(route_card(other), &to->listener.host))
            return true;
    }
    return false;
}

static void route_connect(route_attempt_t *attempt)
{
    attempt->fd      = tutti_tcp_connect(&attempt->from->listener.host, &attempt->to->listener);
    attempt->outcome = attempt->fd < 0 ? errno : EINPROGRESS;
}

static route_attempt_t route_attempt(const ucp_card_t *card, const tutti_peer_t *peer,
                                     const route_interface_t *to)
{
    route_attempt_t attempt = {.to = to, .fd = -1, .outcome = ROUTE_IS_OURS};
    if (tutti_tcp_is_ours(&to->listener.host))
        return attempt;
    attempt.outcome = ROUTE_NO_SOURCE;
    if (!(attempt.from = route_source(card, to)))
        return attempt;
    attempt.cost = (unsigned)(attempt.from - ucp_card_interfaces(card));
    if (!route_same_subnet(attempt.from, to))
        attempt.cost +=
            ROUTE_COST_ROUTED + (strcmp(attempt.from->name, to->name) ? ROUTE_COST_OTHER_NAME : 0);
    if (route_is_shared(peer, to))
        attempt.cost += ROUTE_COST_SHARED;
    route_connect(&attempt);
    return attempt;
}

/* Silence may be an outage, so it goes on until the core gives the peer up. */
static void route_poll(route_attempt_t *attempt)
{
    struct pollfd   events = {.fd = attempt->fd, .events = POLLOUT};
    struct tcp_info info;
    socklen_t       length = sizeof(attempt->outcome);

    if (attempt->fd < 0 || poll(&events, 1, 0) <= 0)
        return;
    getsockopt(attempt->fd, SOL_SOCKET, SO_ERROR, &attempt->outcome, &length);
    if (attempt->outcome == ECONNREFUSED && attempt->cost < ROUTE_COST_SHARED &&
        tutti_tcp_info(attempt->fd, &info) && info.tcpi_segs_in > 0)
        attempt->outcome = ROUTE_NO_LISTENER;
    close(attempt->fd);
    attempt->fd = -1;
    if (attempt->outcome == ETIMEDOUT)
        route_connect(attempt);
}

static const char *route_outcome_text(int outcome)
{
    switch (outcome) {
    case ROUTE_IS_OURS:
        return "this machine has that address too";
    case ROUTE_NO_SOURCE:
        return "no interface here for it";
    case EINPROGRESS:
        return "no answer";
    case EMFILE:
        return "too many open files: raise ulimit -n";
    default:
        return strerror(outcome == ROUTE_NO_LISTENER ? ECONNREFUSED : outcome);
    }
}

static void route_report(const ucp_state_t *state, const route_search_t *search)
{
    char   tried[1024] = "it has no interface for TCP", address[TUTTI_TCP_NAME_BYTES];
    size_t used        = 0;

    if (search->quiet)
        return;
    for (unsigned i = 0; i < search->n_attempts && used < sizeof(tried); i++) {
        const route_attempt_t *attempt = &search->attempts[i];
        tutti_tcp_print(&attempt->to->listener.host, address);
        used += (size_t)snprintf(
            tried + used, sizeof(tried) - used, "%s its %.*s at %s%s%s (%s)", i ? "," : "tried",
            IF_NAMESIZE - 1, attempt->to->name, address, attempt->from ? " from " : "",
            attempt->from ? attempt->from->name : "", route_outcome_text(attempt->outcome));
    }
    tutti_log(
        TUTTI_LOG_ERROR, "no network leads to host %s: %s. %s %s", tutti_peer_host(search->peer),
        tried, *state->routes.setting ? "Check" : "Name one that does in",
        *state->routes.setting ? state->routes.setting
                               : "NCCL_SOCKET_IFNAME, UCC_TL_UCP_SOCKET_IFNAME or UCX_NET_DEVICES");
}

/* ---- Searches ---- */

static route_search_t *route_search_for(const routes_t *routes, const tutti_peer_t *peer)
{
    route_search_t *search = LIST_FIRST(&routes->searches);
    while (search && route_card(search->peer)->machine != route_card(peer)->machine)
        search = LIST_NEXT(search, entry);
    return search;
}

void route_hold(ucp_state_t *state, tutti_message_t *message)
{
    const ucp_card_t *theirs = route_card(message->peer);
    route_search_t   *search = route_search_for(&state->routes, message->peer);

    if (!search) {
        if (!(search = malloc(sizeof(*search)))) {
            tutti_message_end(message,
                              tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a connection"));
            return;
        }
        *search = (route_search_t){.peer       = message->peer,
                                   .began      = tutti_now(),
                                   .quiet      = message->peer->lost,
                                   .n_attempts = theirs->n_interfaces};
        for (unsigned i = 0; i < search->n_attempts; i++)
            search->attempts[i] =
                route_attempt(state->card, message->peer, &ucp_card_interfaces(theirs)[i]);
        LIST_INSERT_HEAD(&state->routes.searches, search, entry);
    }
    TAILQ_INSERT_TAIL(&state->routes.held, (route_held_t *)message->scratch, entry);
}

/* Frees the search, and goes on with the sends to its machine, in their order. Those to `failed`
 * end instead, and another peer's may start the next search. */
static void route_end_search(ucp_state_t *state, route_search_t *search, const tutti_peer_t *failed)
{
    const uint64_t     machine = route_card(search->peer)->machine;
    struct route_queue due     = TAILQ_HEAD_INITIALIZER(due);
    route_held_t      *held, *next;

    for (unsigned i = 0; i < search->n_attempts; i++) {
        if (search->attempts[i].fd >= 0)
            close(search->attempts[i].fd);
    }
    LIST_REMOVE(search, entry);
    free(search);
    for (held = TAILQ_FIRST(&state->routes.held); held; held = next) {
        next = TAILQ_NEXT(held, entry);
        if (route_card(route_message(held)->peer)->machine == machine) {
            TAILQ_REMOVE(&state->routes.held, held, entry);
            TAILQ_INSERT_TAIL(&due, held, entry);
        }
    }
    while ((held = TAILQ_FIRST(&due))) {
        TAILQ_REMOVE(&due, held, entry);
        if (route_message(held)->peer == failed)
            tutti_message_end(route_message(held), UCC_ERR_IO_ERROR);
        else
            ucp_send(state, route_message(held));
    }
}

/* Returns whether the search has ended. */
static bool route_judge(ucp_state_t *state, route_search_t *search)
{
    const double           waited = tutti_now() - search->began;
    const route_attempt_t *best = NULL, *pending = NULL;
    bool                   gone = false;

    for (route_attempt_t *at = search->attempts; at < search->attempts + search->n_attempts; at++) {
        route_poll(at);
        if (at->outcome == 0 && (!best || at->cost < best->cost))
            best = at;
        if (at->outcome == EINPROGRESS && (!pending || at->cost < pending->cost))
            pending = at;
        gone |= at->outcome == ROUTE_NO_LISTENER;
    }
    if (pending && (!best || pending->cost < best->cost) &&
        (!(best || gone) ||
         waited < (best && best->cost < ROUTE_COST_SHARED ? ROUTE_PATIENCE_SECONDS
                                                          : ROUTE_DOUBT_SECONDS)))
        return false;

    const tutti_peer_t *failed = search->peer;
    if (!best) {
        if (!gone)
            route_report(state, search);
        tutti_peer_lost(search->peer, "no network leads to its listeners");
    } else if (route_remember(&state->routes, search->peer, best)) {
        tutti_log(TUTTI_LOG_INFO, "TCP reaches host %s over %s", tutti_peer_host(search->peer),
                  best->from->name);
        failed = NULL;
    } else {
        tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a connection");
    }
    route_end_search(state, search, failed);
    return true;
}

bool route_progress(ucp_state_t *state)
{
    bool ended = false;
    for (route_search_t *search = LIST_FIRST(&state->routes.searches), *next; search;
         search                 = next) {
        next = LIST_NEXT(search, entry);
        ended |= route_judge(state, search);
    }
    return ended;
}

/* Ends those of `peer`, or else `message`. */
static void route_end_held(routes_t *routes, const tutti_peer_t *peer,
                           const tutti_message_t *message)
{
    for (route_held_t *held = TAILQ_FIRST(&routes->held), *next; held; held = next) {
        next = TAILQ_NEXT(held, entry);
        if (route_message(held)->peer == peer || route_message(held) == message) {
            TAILQ_REMOVE(&routes->held, held, entry);
            tutti_message_end(route_message(held), UCC_ERR_IO_ERROR);
        }
    }
}

void route_cancel(ucp_state_t *state, tutti_message_t *message)
{
    route_end_held(&state->routes, NULL, message);
}

void route_release(ucp_state_t *state, const tutti_peer_t *peer)
{
    route_search_t *search = route_search_for(&state->routes, peer);
    route_end_held(&state->routes, peer, NULL);
    if (!search || search->peer != peer)
        return;
    if (peer->lost && tutti_now() > search->began + ROUTE_DOUBT_SECONDS)
        route_report(state, search);
    route_end_search(state, search, peer);
}

/* Every peer has been released, but one's held sends may have started a search for another. */
void route_close(ucp_state_t *state)
{
    while (!LIST_EMPTY(&state->routes.searches))
        route_release(state, LIST_FIRST(&state->routes.searches)->peer);
    tdestroy(state->routes.machines, free);
}
