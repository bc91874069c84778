/* TL UCP's table, and how it starts UCX. */
#include "components/tl/ucp/ucp.h"

#include "components/tl/ucp/host.h"
#include "utils/macros.h"

#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/epoll.h>
#include <unistd.h>

typedef struct {
    const char *net_devices;
    const char *socket_ifname;
    bool        bulk;
} ucp_settings_t;

static const tutti_setting_t ucp_settings[] = {
    {"NET_DEVICES", "all", "The network devices that UCX may use, as in UCX_NET_DEVICES.",
     TUTTI_SETTING_STRING, offsetof(ucp_settings_t, net_devices), NULL},
    {"SOCKET_IFNAME", "",
     "The interfaces that TCP may use, in the syntax of NCCL_SOCKET_IFNAME, which counts if this\n"
     "is empty. A list in NET_DEVICES or UCX_NET_DEVICES overrides both.",
     TUTTI_SETTING_STRING, offsetof(ucp_settings_t, socket_ifname), NULL},
    {"BULK", "y",
     "Whether long messages between machines without RDMA take a TCP socket of their own, which\n"
     "saves a copy on each side. It listens on a free port, unless UCX_TCP_PORT_RANGE is set.",
     TUTTI_SETTING_BOOL, offsetof(ucp_settings_t, bulk), NULL},
    {0}};

const ucs_memory_type_t ucp_memory_types[UCC_MEMORY_TYPE_LAST] = {
    [UCC_MEMORY_TYPE_HOST]         = UCS_MEMORY_TYPE_HOST,
    [UCC_MEMORY_TYPE_CUDA]         = UCS_MEMORY_TYPE_CUDA,
    [UCC_MEMORY_TYPE_CUDA_MANAGED] = UCS_MEMORY_TYPE_CUDA_MANAGED,
    [UCC_MEMORY_TYPE_ROCM]         = UCS_MEMORY_TYPE_ROCM,
    [UCC_MEMORY_TYPE_ROCM_MANAGED] = UCS_MEMORY_TYPE_ROCM_MANAGED,
};

/* UCX's transports whose settings we change. It warns of a setting that no transport uses. */
enum { UCP_SHARED_MEMORY = 1, UCP_TCP = 2, UCP_RDMA = 4 };

static const struct {
    unsigned    transport;
    const char *name, *value;
    const char *unless[2]; /* Variables that leave it to the user. */
} ucp_tweaks[] = {
    /* Where only set-up traffic goes to near peers, these cut 8 MiB of shared memory to 56 KiB. */
    {UCP_SHARED_MEMORY, "MM_FIFO_SIZE", "16", {NULL}},
    {UCP_SHARED_MEMORY, "MM_SEG_SIZE", "1088", {NULL}},
    {UCP_SHARED_MEMORY, "MM_RX_BUFS_GROW", "20", {NULL}},
    /* Each segment is a system call. Calls of 1 MiB take a fifth less than with UCX's 8K and 64K.
     * The odd kilobyte holds the headers. */
    {UCP_TCP, "TCP_TX_SEG_SIZE", "65K", {"UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"}},
    {UCP_TCP, "TCP_RX_SEG_SIZE", "129K", {"UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"}},
    /* If a peer dies within a blocking connect, UCX destroys the endpoint that it hands out, or
     * aborts. A silent machine would also keep us in it for minutes. */
    {UCP_TCP, "TCP_CONN_NB", "y", {"UCX_TCP_CONN_NB"}},
    /* The kernel's probes of an idle connection would close it after 28 s of an outage. */
    {UCP_TCP, "TCP_KEEPIDLE", "inf", {"UCX_TCP_KEEPIDLE"}},
    {0}};

/* If a peer dies while a zero-copy message is partly written to its socket, UCX completes that
 * twice. A build with assertions, such as Debian's, then aborts, so there we do without zero copy.
 * Only the assertion's text tells such a build. */
static int ucp_asserts_completions(struct dl_phdr_info *library, size_t size, void *unused)
{
    static const char text[] = "comp->count > 0";
    (void)size, (void)unused;
    for (unsigned i = 0; i < library->dlpi_phnum && strstr(library->dlpi_name, "/libuct"); i++) {
        const ElfW(Phdr) *part = &library->dlpi_phdr[i];
        if (part->p_type == PT_LOAD && (part->p_flags & (PF_R | PF_W)) == PF_R &&
            memmem((const char *)(library->dlpi_addr + part->p_vaddr), // NOLINT(*-no-int-to-ptr)
                   part->p_filesz, text, strlen(text)))
            return true;
    }
    return false;
}

/* Sites choose their lossless class and their address family with NCCL's variables. */
static const struct {
    const char *nccl, *ucx; /* The second wins. Without "UCX_" it is the setting's name. */
    long        most;
} ucp_classes[] = {{"NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS", 255},
                   {"NCCL_IB_SL", "UCX_IB_SL", 15},
                   {"NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX", 255}};

/* NULL unless it holds more than spaces. */
static const char *ucp_variable(const char *name)
{
    const char *value = getenv(name);
    return value && value[strspn(value, " \t\r\n")] ? value : NULL;
}

/* As in NCCL, a value may be hexadecimal, -1 asks for the default, and a bad one is passed over. */
static ucs_status_t ucp_pass_classes(ucp_config_t *config, bool since_1_17)
{
    ucs_status_t status = UCS_OK;
    for (size_t i = 0; i < sizeof(ucp_classes) / sizeof(*ucp_classes) && status == UCS_OK; i++) {
        const char *value = ucp_variable(ucp_classes[i].nccl);
        char       *end, text[24];
        if (!value || getenv(ucp_classes[i].ucx))
            continue;
        const long number = strtol(value, &end, 0);
        if (end[strspn(end, " \t\r\n")] || number < -1 || number > ucp_classes[i].most) {
            tutti_log(TUTTI_LOG_WARN, "%s=%.40s is not a number from 0 to %ld, and has no effect",
                      ucp_classes[i].nccl, value, ucp_classes[i].most);
        } else if (number >= 0) {
            /* Before 1.17, UCX takes the GID index only without the prefix "IB_". */
            const bool bare = !since_1_17 && strstr(ucp_classes[i].ucx, "GID");
            snprintf(text, sizeof(text), "%ld", number);
            status = ucp_config_modify(
                config, ucp_classes[i].ucx + strlen(bare ? "UCX_IB_" : "UCX_"), text);
        }
    }
    return status;
}

static bool ucp_has_classes(void)
{
    for (size_t i = 0; i < sizeof(ucp_classes) / sizeof(*ucp_classes); i++) {
        if (ucp_variable(ucp_classes[i].nccl))
            return true;
    }
    return false;
}

static uint64_t ucp_query_mem_types(ucp_context_h context)
{
    ucp_context_attr_t attr  = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    uint64_t           types = UCC_BIT(UCC_MEMORY_TYPE_HOST);
    if (ucp_context_query(context, &attr) != UCS_OK)
        return types;
    for (int type = 0; type < UCC_MEMORY_TYPE_LAST; type++) {
        if (attr.memory_types & UCS_BIT(ucp_memory_types[type]))
            types |= UCC_BIT(type);
    }
    return types;
}

static bool ucp_user_sets(const char *const names[2])
{
    return (names[0] && getenv(names[0])) || (names[1] && getenv(names[1]));
}

static ucs_status_t ucp_open_context(const tutti_tl_params_t *tl, unsigned tweaked,
                                     const char *net_devices, ucp_context_h *context)
{
    const unsigned     peers  = tl->estimated_peers;
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME |
                                               (peers ? UCP_PARAM_FIELD_ESTIMATED_NUM_EPS : 0),
                                 .features          = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                                 .estimated_num_eps = peers,
                                 .name              = "tutti"};
    ucp_config_t      *config;
    ucs_status_t       status = ucp_config_read("UCC", NULL, &config);
    if (status != UCS_OK)
        return status;
    /* UCX's keepalives would close a connection during an outage that the core sits out. */
    if (!getenv("UCX_KEEPALIVE_INTERVAL"))
        status = ucp_config_modify(config, "KEEPALIVE_INTERVAL", "inf");
    /* Active messages keep their order only on one rail. Large ones still use all. */
    if (status == UCS_OK)
        status = ucp_config_modify(config, "MAX_EAGER_RAILS", "1");
    /* Through shared memory, 16 KiB take 0.7 us eagerly, and 3.7 us by the rendezvous that UCX
     * would pick. It has had a threshold for that case alone since 1.17. */
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    const bool since_1_17 = major > 1 || minor >= 17;
    if (status == UCS_OK && since_1_17 && !getenv("UCX_RNDV_THRESH"))
        status = ucp_config_modify(config, "RNDV_THRESH", "intra:33k,inter:auto");
    if (status == UCS_OK && (tweaked & UCP_TCP) && !getenv("UCX_ZCOPY_THRESH") &&
        dl_iterate_phdr(ucp_asserts_completions, NULL))
        status = ucp_config_modify(config, "ZCOPY_THRESH", "inf");
    /* A machine's uplink may be a bridge. We leave out those of containers ourselves. */
    if (status == UCS_OK && since_1_17 && !getenv("UCX_TCP_BRIDGE_ENABLE") && (tweaked & UCP_TCP))
        (void)ucp_config_modify(config, "TCP_BRIDGE_ENABLE", "y");
    if (status == UCS_OK && net_devices)
        status = ucp_config_modify(config, "NET_DEVICES", net_devices);
    for (size_t i = 0; ucp_tweaks[i].name && status == UCS_OK; i++) {
        /* An older UCX knows a transport's own setting only without the prefix. */
        const size_t skip = ucp_tweaks[i].transport == UCP_TCP && !since_1_17 ? strlen("TCP_") : 0;
        if ((ucp_tweaks[i].transport & tweaked) && !ucp_user_sets(ucp_tweaks[i].unless))
            status = ucp_config_modify(config, ucp_tweaks[i].name + skip, ucp_tweaks[i].value);
    }
    if (status == UCS_OK && (tweaked & UCP_RDMA))
        status = ucp_pass_classes(config, since_1_17);
    if (status == UCS_OK)
        status = ucp_init(&params, config, context);
    ucp_config_release(config);
    return status;
}

static bool ucp_names_devices(const char *list)
{
    return list && *list && *list != '^' && strcasecmp(list, "all") != 0;
}

/* Finds the setting that limits the devices. Returns the interfaces that it wants, for
 * devices_find, or NULL if it is a list for UCX, which we leave as it is. */
static const char *ucp_wanted_interfaces(const ucp_settings_t *settings, routes_t *routes)
{
    const char *const names[]  = {"UCC_TL_UCP_NET_DEVICES", "UCX_NET_DEVICES",
                                  "UCC_TL_UCP_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"};
    const char *const values[] = {settings->net_devices, getenv(names[1]), settings->socket_ifname,
                                  getenv(names[3])};
    for (unsigned i = 0; i < 4; i++) {
        const bool for_ucx = i < 2;
        if (for_ucx ? ucp_names_devices(values[i])
                    : values[i] && values[i][strspn(values[i], " \t\r\n")]) {
            snprintf(routes->setting, sizeof(routes->setting), "%s=%s", names[i], values[i]);
            return for_ucx ? NULL : values[i];
        }
    }
    return "";
}

/* The core's lock keeps threads apart. */
ucs_status_t ucp_open_worker(ucp_context_h context, ucp_worker_h *worker)
{
    const ucp_worker_params_t params = {.field_mask  = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    return ucp_worker_create(context, &params, worker);
}

/* It takes the context over, also if it fails. */
static ucs_status_t ucp_add_network(ucp_state_t *state, ucp_context_h context)
{
    ucp_network_t *network = &state->networks[state->n_networks];
    *network               = (ucp_network_t){state, context, NULL};
    ucs_status_t status    = ucp_open_worker(context, &network->worker);
    if (status == UCS_OK && (status = ucp_listen(network)) != UCS_OK)
        ucp_worker_destroy(network->worker);
    if (status == UCS_OK)
        state->n_networks++;
    else
        ucp_cleanup(context);
    return status;
}

static ucs_status_t ucp_join_events(ucp_state_t *state)
{
    if ((state->events = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return UCS_ERR_NO_RESOURCE;
    for (unsigned i = 0; i < state->n_networks; i++) {
        int fd;
        if (ucp_worker_get_efd(state->networks[i].worker, &fd) != UCS_OK ||
            epoll_ctl(state->events, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) <
                0)
            return UCS_ERR_NO_RESOURCE;
    }
    return UCS_OK;
}

/* UCX says what it has found only once it runs, so it may have to start twice. */
static ucs_status_t ucp_open_networks(ucp_state_t *state, const tutti_tl_params_t *tl,
                                      devices_t *devices)
{
    const ucp_settings_t *settings = tl->settings;
    const char           *wanted   = ucp_wanted_interfaces(settings, &state->routes);
    const char *allowed = strcasecmp(settings->net_devices, "all") ? settings->net_devices : NULL;
    const unsigned tweaked = (tl->near_covered ? UCP_SHARED_MEMORY : 0) | UCP_TCP;
    char           first[DEVICES_LIST_BYTES + IF_NAMESIZE];
    ucp_context_h  context;
    ucs_status_t   status = ucp_open_context(tl, tweaked, allowed, &context);

    if (status != UCS_OK)
        return status;
    if (!devices_find(context, wanted ? wanted : "^", wanted ? ucp_variable("NCCL_IB_HCA") : NULL,
                      devices)) {
        ucp_cleanup(context);
        return UCS_ERR_NO_RESOURCE;
    }
    const unsigned found =
        (devices->shared_memory ? UCP_SHARED_MEMORY : 0) | (devices->tcp ? UCP_TCP : 0);
    const int  length  = sprintf(first, "%s%s", devices->others, devices->interfaces[0]);
    const bool narrows = wanted && length && (devices->passed_over || devices->n_interfaces > 1);
    if (length && !devices->n_interfaces)
        first[length - 1] = '\0'; /* The comma. */
    const unsigned classes = devices->rdma && ucp_has_classes() ? UCP_RDMA : 0;
    if (narrows || classes || (tweaked & ~found)) {
        ucp_cleanup(context);
        status =
            ucp_open_context(tl, (tweaked & found) | classes, narrows ? first : allowed, &context);
    }
    if (status == UCS_OK)
        status = ucp_add_network(state, context);
    for (unsigned i = 1; narrows && i < devices->n_interfaces && status == UCS_OK; i++) {
        if ((status = ucp_open_context(tl, found, devices->interfaces[i], &context)) == UCS_OK)
            status = ucp_add_network(state, context);
    }
    return status;
}

/* Returns where the bytes lie in our address, or 0 if memory runs out. */
static uint32_t ucp_card_append(ucp_state_t *state, size_t at, const void *bytes, size_t count)
{
    char *grown = realloc(state->card, at + count);
    if (!grown)
        return 0;
    if (at > state->card_bytes)
        memset(grown + state->card_bytes, 0, at - state->card_bytes);
    memcpy(grown + at, bytes, count);
    state->card       = (ucp_card_t *)grown;
    state->card_bytes = at + count;
    return (uint32_t)at;
}

/* Builds our address, and opens the listeners for long messages that it names. */
static ucs_status_t ucp_print_card(ucp_state_t *state, const tutti_tl_params_t *tl,
                                   const devices_t *devices)
{
    route_interface_t interfaces[DEVICES_MAX_INTERFACES];
    uint32_t          worker_at[DEVICES_MAX_INTERFACES] = {0};

    if (!(state->card = calloc(1, sizeof(ucp_card_t))))
        return UCS_ERR_NO_MEMORY;
    state->card_bytes         = offsetof(ucp_card_t, worker);
    state->card->machine      = route_machine_id();
    state->card->n_interfaces = (uint8_t)devices->n_interfaces;
    state->card->rdma         = devices->rdma;
    state->card->queues       = !devices->shared_memory ? UCP_QUEUES_NONE
                                : tl->near_covered      ? UCP_QUEUES_SHORT
                                                        : UCP_QUEUES_USUAL;
    for (unsigned i = 0; i < state->n_networks; i++) {
        ucp_address_t     *address;
        size_t             bytes;
        const ucs_status_t status =
            ucp_worker_get_address(state->networks[i].worker, &address, &bytes);
        if (status != UCS_OK)
            return status;
        worker_at[i] = ucp_card_append(state, state->card_bytes, address, bytes);
        ucp_worker_release_address(state->networks[i].worker, address);
        if (!worker_at[i])
            return UCS_ERR_NO_MEMORY;
    }
    memset(interfaces, 0, sizeof(interfaces));
    for (unsigned i = 0; i < devices->n_interfaces; i++) {
        interfaces[i].worker = i < state->n_networks ? (uint8_t)i : 0; /* A user's list has one. */
        interfaces[i].worker_at = worker_at[interfaces[i].worker];
        memcpy(interfaces[i].name, devices->interfaces[i], IF_NAMESIZE);
    }
    const uint32_t at =
        ucp_card_append(state, roundup(state->card_bytes, _Alignof(route_interface_t)), interfaces,
                        devices->n_interfaces * sizeof(*interfaces));
    if (!at || !(state->card = ucp_links_publish(state->links, state->card, &state->card_bytes)))
        return UCS_ERR_NO_MEMORY;
    state->card->interfaces_at = at;
    route_describe(state);
    /* A site that limits UCX's ports has a firewall, which would keep peers from any other. */
    if (!devices->rdma && ((const ucp_settings_t *)tl->settings)->bulk &&
        !getenv("UCX_TCP_PORT_RANGE"))
        bulk_listen(state);
    return state->n_networks > 1 || state->bulks.n_listeners ? ucp_join_events(state) : UCS_OK;
}

static void ucp_context_destroy(void *context)
{
    ucp_state_t *state = context;
    ucp_check_end(state);
    ucp_links_destroy(state->links);
    route_close(state);
    const bool settled = ucp_drain(state);
    bulk_close(state);
    free(state->card);
    for (unsigned i = 0; i < state->n_networks && settled; i++) {
        ucp_worker_destroy(state->networks[i].worker);
        ucp_cleanup(state->networks[i].context);
    }
    if (state->events >= 0)
        close(state->events);
    free(state);
}

static ucc_status_t ucp_state_create(const tutti_tl_params_t *params, void **context)
{
    ucp_state_t *state = calloc(1, sizeof(*state));
    devices_t    devices;

    if (!state)
        return tutti_unusable("out of memory");
    state->core   = params->context;
    state->id     = params->id;
    state->events = -1;
    state->links  = ucp_links_create();
    TAILQ_INIT(&state->routes.held);
    ucs_status_t status =
        state->links ? ucp_open_networks(state, params, &devices) : UCS_ERR_NO_MEMORY;
    if (status != UCS_OK || (status = ucp_print_card(state, params, &devices)) != UCS_OK) {
        ucp_context_destroy(state);
        return tutti_unusable("UCX %s does not start: %s", ucp_get_version_string(),
                              ucs_status_string(status));
    }
    state->mem_types = ucp_query_mem_types(state->networks->context);
    state->uses_tcp  = devices.tcp && !devices.rdma;
    ucp_network_survey(state, &devices);
    *context = state;
    return UCC_OK;
}

static ucc_status_t ucp_context_create(const tutti_tl_params_t *params, void **context)
{
    sigset_t signals;
    host_block_signals(&signals);
    host_load_modules();
    const ucc_status_t status = ucp_state_create(params, context);
    pthread_sigmask(SIG_SETMASK, &signals, NULL);
    return status;
}

static void ucp_context_get_attr(void *context, tutti_tl_attr_t *attr)
{
    const ucp_state_t *state = context;
    if (attr->mask & TUTTI_TL_ATTR_ADDRESS) {
        attr->address       = state->card;
        attr->address_bytes = state->card_bytes;
    }
    if (attr->mask & TUTTI_TL_ATTR_MEM_TYPES)
        attr->mem_types = state->mem_types;
    if ((attr->mask & TUTTI_TL_ATTR_DESCRIPTORS) && state->uses_tcp) {
        /* Both sides may connect at once, and each may add a socket for long messages. */
        attr->far_descriptors  = state->bulks.n_listeners ? 4 : 2;
        attr->near_descriptors = state->card->queues == UCP_QUEUES_NONE ? 2 : 0;
    }
}

static void ucp_describe(void *context, tutti_fact_fn emit, void *arg)
{
    const ucp_card_t        *card       = ((const ucp_state_t *)context)->card;
    const route_interface_t *interfaces = ucp_card_interfaces(card);
    char                     names[DEVICES_MAX_INTERFACES * (IF_NAMESIZE + 2)] = "none";
    char                    *end                                               = names;
    for (unsigned i = 0; i < card->n_interfaces; i++)
        end += sprintf(end, "%s%s", i ? ", " : "", interfaces[i].name);
    emit(arg, "UCX", ucp_get_version_string());
    emit(arg, "TCP interfaces", names);
}

TUTTI_EXPORT const tutti_tl_t tutti_plugin = {
    .head             = {.size           = sizeof(tutti_tl_t),
                         .version        = TUTTI_PLUGIN_VERSION,
                         .name           = "ucp",
                         .settings       = ucp_settings,
                         .settings_bytes = sizeof(ucp_settings_t)},
    .reach            = TUTTI_REACH_ANY,
    .score            = 10,
    .context_create   = ucp_context_create,
    .context_destroy  = ucp_context_destroy,
    .context_get_attr = ucp_context_get_attr,
    .describe         = ucp_describe,
    .progress         = ucp_progress,
    .send             = ucp_send,
    .fetch            = ucp_fetch,
    .cancel           = ucp_cancel,
    .drop             = ucp_drop,
    .peer_release     = ucp_peer_release,
    .check            = ucp_check,
    .arm              = ucp_arm,
    .peer_divert      = ucp_peer_divert,
    .links_check      = ucp_links_check,
    .link_reset       = ucp_link_reset,
    .link_verify      = ucp_link_verify,
    .links_disown     = ucp_links_disown,
    .network          = ucp_network,
};
