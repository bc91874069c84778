/* TL MLX5, reliable multicast: its table, its settings and its context. */
#include "components/tl/mlx5/card.h"
#include "components/tl/mlx5/gate.h"
#include "components/tl/mlx5/team.h"
#include "components/tl/mlx5/udp.h"

#include <stdio.h>
#include <stdlib.h>

#define FIELD(kind, name) TUTTI_SETTING_##kind, offsetof(mlx5_settings_t, name), NULL

static const tutti_setting_t mlx5_settings[] = {
    {"NET_DEVICES", "all",
     "RDMA ports to choose from, in order, such as mlx5_0:1,mlx5_1.\n"
     "all takes the fastest that UCX_NET_DEVICES, or else NCCL_IB_HCA, allows.",
     FIELD(STRING, net_devices)},
    {"UDP_INTERFACE", "", "Multicast by UDP on this network interface, instead of by an RDMA card.",
     FIELD(STRING, udp_interface)},
    {"UDP_PORT", "28884", "The port that UDP multicast is sent to.", FIELD(UINT, udp_port)},
    {"WINDOW", "1M", "How far a sender may run ahead of the slowest rank.", FIELD(BYTES, window)},
    {"JOIN_TIMEOUT", "800ms", "How long a team tries to join and probe before it does without.",
     FIELD(SECONDS, join_timeout)},
    {"FORCE", "n", "Multicast wherever it can run, even among the ranks of one machine.",
     FIELD(BOOL, force)},
    {"MCAST_ENABLE", "y", "Whether to use multicast at all.", FIELD(BOOL, enable)},
    {"MCAST_BCAST_ENABLE", "y", "Whether a bcast may use it.", FIELD(BOOL, bcast)},
    {"MCAST_ALLGATHER_ENABLE", "y", "Whether an allgather may use it.", FIELD(BOOL, allgather)},
    {"MCAST_NET_DEVICE", "", "If set, it stands for NET_DEVICES.", FIELD(STRING, net_device)},
    {0}};

static ucc_status_t device_open(const mlx5_settings_t *settings, mlx5_device_t **device)
{
    const char *ports = *settings->net_device ? settings->net_device : settings->net_devices;
    if (!settings->enable)
        return tutti_unusable("UCC_TL_MLX5_MCAST_ENABLE turns it off");
    if (!*settings->udp_interface)
        return mlx5_card_open(*ports ? ports : "all", device);
    if (settings->udp_port == 0 || settings->udp_port > UINT16_MAX)
        return tutti_unusable("UCC_TL_MLX5_UDP_PORT=%u is not from 1 to 65535", settings->udp_port);
    return mlx5_udp_open(settings->udp_interface, (uint16_t)settings->udp_port, device);
}

static ucc_status_t mlx5_context_create(const tutti_tl_params_t *params, void **handle)
{
    mlx5_context_t *context = malloc(sizeof(*context));
    if (!context)
        return tutti_unusable("no memory for a context");
    *context = (mlx5_context_t){.core = params->context, .settings = params->settings};

    const ucc_status_t status = device_open(context->settings, &context->device);
    if (status == UCC_OK)
        *handle = context;
    else
        free(context);
    return status;
}

static void mlx5_context_destroy(void *handle)
{
    mlx5_context_t *context = handle;
    context->device->close(context->device);
    free(context);
}

/* Whatever the gate says: memory that multicast may not touch is staged. */
static void mlx5_context_get_attr(void *handle, tutti_tl_attr_t *attr)
{
    (void)handle;
    for (unsigned type = 0; (attr->mask & TUTTI_TL_ATTR_MEM_TYPES) && type < UCC_MEMORY_TYPE_LAST;
         type++)
        if (tutti_mc_for(type))
            attr->mem_types |= (uint64_t)1 << type;
}

static void mlx5_describe(void *handle, tutti_fact_fn emit, void *arg)
{
    const mlx5_context_t *context = handle;
    mlx5_device_t        *device  = context->device;
    const unsigned        faults  = mlx5_gate_faults(context->core, device);
    char                  gate[192];
    (void)snprintf(gate, sizeof(gate), "%s: %s", faults ? "off" : "on",
                   faults ? mlx5_gate_reason(faults) : device->gpu_access(device));
    emit(arg, "wire", device->name);
    emit(arg, "GPU multicast", gate);
}

TUTTI_EXPORT const tutti_tl_t tutti_plugin = {
    .head = {sizeof(tutti_tl_t), TUTTI_PLUGIN_VERSION, "mlx5", mlx5_settings,
             sizeof(mlx5_settings_t)},

    .reach      = TUTTI_REACH_ANY,
    .score      = 20,
    .coll_types = UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLGATHERV |
                  UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_BARRIER,

    .context_create   = mlx5_context_create,
    .context_destroy  = mlx5_context_destroy,
    .context_get_attr = mlx5_context_get_attr,
    .describe         = mlx5_describe,
    .team_post        = mlx5_team_post,
    .team_test        = mlx5_team_test,
    .team_destroy     = mlx5_team_destroy,
    .coll_post        = mlx5_coll_post,
    .coll_test        = mlx5_coll_test,
    .coll_abort       = mlx5_coll_abort,
    .coll_awaited     = mlx5_coll_awaited,
};
