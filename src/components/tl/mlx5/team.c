/* A team's life. Its members join the group, greet each other, send probes, and vote on what they
 * heard: all of them then have multicast, or none. */
#include "components/tl/mlx5/team.h"

#include "components/tl/mlx5/gate.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Each team takes descriptors, pinned rings and an entry in every switch's table. */
#define MAX_TEAMS 64U
/* With one receiver there is nothing to copy. */
#define MIN_RANKS 3U

/* Every probe reaches every member, so a larger team pauses longer. The pause then doubles. */
#define PROBE_PAUSE_PER_RANK 500e-6
#define PROBE_PAUSE_MAX      40e-3
#define JOIN_SHARE           0.4 /* Of the time allowed; probes get the rest. */

enum { VOTE_HEARD = 1 << 0, VOTE_READY = 1 << 1 };

static ucc_status_t team_suits(const mlx5_context_t *context, const tutti_tl_team_params_t *params)
{
    if (context->teams == MAX_TEAMS)
        return tutti_unusable("%u teams of this context have multicast already", MAX_TEAMS);
    if (context->network == MLX5_DELIVERS_NOTHING)
        return tutti_unusable("an earlier team has found that the network delivers no multicast");
    if (params->size < MIN_RANKS)
        return tutti_unusable("multicast gains nothing on %u ranks", params->size);
    for (uint32_t rank = 0; rank < params->size && !context->settings->force; rank++)
        if (rank != params->rank && tutti_team_peer(params, rank)->near)
            return tutti_unusable("ranks %u and %u share a machine", params->rank, rank);
    return UCC_OK;
}

ucc_status_t mlx5_team_post(void *context, const tutti_tl_team_params_t *params, void **handle)
{
    ucc_status_t status = team_suits(context, params);
    if (status != UCC_OK)
        return status;
    mlx5_team_t *team = calloc(1, sizeof(*team));
    if (!team)
        return tutti_unusable("no memory for a team");
    team->context = context;
    team->params  = params;
    team->context->teams++;
    team->hellos  = calloc(params->size, sizeof(*team->hellos));
    team->votes   = calloc(params->size, sizeof(*team->votes));
    team->members = calloc(params->size, sizeof(*team->members));
    if (!team->hellos || !team->votes || !team->members) {
        mlx5_team_destroy(team, true);
        return tutti_unusable("no memory for a team of %u", params->size);
    }
    *handle = team;
    return UCC_OK;
}

static ucc_status_t team_join(mlx5_team_t *team)
{
    const mlx5_context_t *context = team->context;
    if (team->stage == MLX5_NEW) {
        team->stage               = MLX5_JOINING;
        team->deadline            = tutti_now() + JOIN_SHARE * context->settings->join_timeout;
        const ucc_status_t status = context->device->open_wire(context->device, &team->wire);
        if (status != UCC_OK)
            return status;
    }
    /* The clock is read first, so that a process that was off its core still looks once more. */
    const bool         late   = tutti_now() > team->deadline;
    mlx5_wire_t       *wire   = team->wire;
    const ucc_status_t status = wire->ops->join(wire, team->params->id);
    if (status == UCC_INPROGRESS && late)
        return tutti_unusable("%s got no answer to its join", context->device->name);
    if (status != UCC_OK)
        return status;
    const size_t window = MIN(wire->window, context->settings->window / wire->payload_bytes);
    team->hello =
        (mlx5_hello_t){.address       = wire->address,
                       .payload_bytes = wire->payload_bytes,
                       .window      = (uint32_t)MAX(MIN(window, MLX5_WINDOW_MAX), MLX5_WINDOW_MIN),
                       .gate_faults = mlx5_gate_faults(context->core, context->device),
                       .joined      = true,
                       .force       = context->settings->force,
                       .bcast       = context->settings->bcast,
                       .allgather   = context->settings->allgather};
    return UCC_OK;
}

/* The first member whose gate is shut, or the team's size. */
static uint32_t first_shut(const mlx5_team_t *team)
{
    uint32_t rank = 0;
    while (rank < team->params->size && !team->hellos[rank].gate_faults)
        rank++;
    return rank;
}

/* Only a failure on every member speaks of the network, and not of one machine. */
static void team_note_silence(const mlx5_team_t *team, uint32_t failures)
{
    if (failures == team->params->size && team->context->network == MLX5_UNTRIED)
        team->context->network = MLX5_DELIVERS_NOTHING;
}

static ucc_status_t team_agree(mlx5_team_t *team)
{
    const uint32_t size    = team->params->size;
    mlx5_wire_t   *wire    = team->wire;
    uint32_t       outside = 0;
    for (uint32_t rank = 0; rank < size; rank++)
        outside += !team->hellos[rank].joined;
    team_note_silence(team, outside);
    if (!team->hello.joined)
        return UCC_ERR_NOT_SUPPORTED;
    team->force = team->bcast = team->allgather = true;
    for (uint32_t rank = 0; rank < size; rank++) {
        const mlx5_hello_t *hello = &team->hellos[rank];
        if (!hello->joined)
            return tutti_unusable("rank %u could not join the multicast group", rank);
        wire->payload_bytes = MIN(wire->payload_bytes, hello->payload_bytes);
        wire->window        = MIN(wire->window, hello->window);
        team->members[rank] = hello->address;
        team->force &= hello->force;
        team->bcast &= hello->bcast;
        team->allgather &= hello->allgather;
    }
    qsort(team->members, size, sizeof(*team->members), mlx5_address_order);
    wire->members = team->members;
    wire->size    = size;

    team->sum = calloc(1, mlx5_parcel_bytes(wire));
    if (team->sum &&
        mlx5_protocol_open(&team->protocol, team->params, wire, first_shut(team) == size) == UCC_OK)
        team->vote = VOTE_READY;
    team->probe_at    = tutti_now();
    team->probe_pause = MIN(size * PROBE_PAUSE_PER_RANK, PROBE_PAUSE_MAX);
    team->deadline    = team->probe_at + (1 - JOIN_SHARE) * team->context->settings->join_timeout;
    return UCC_OK;
}

/* Each member sends full packets, and listens for the member before it. Returns whether it has. */
static bool team_probe(mlx5_team_t *team)
{
    const tutti_tl_team_params_t *params = team->params;
    mlx5_wire_t                  *wire   = team->wire;
    const mlx5_header_t           probe  = {.team = ~params->id, .index = params->rank};
    const mlx5_bytes_t            filler = {team->sum, wire->payload_bytes, UCC_MEMORY_TYPE_HOST};
    const double                  now    = tutti_now();
    if (now >= team->probe_at && wire->ops->send(wire, probe, filler)) {
        team->probe_at    = now < team->deadline ? now + team->probe_pause : INFINITY;
        team->probe_pause = MIN(2 * team->probe_pause, PROBE_PAUSE_MAX);
    }
    const mlx5_packet_t *packet;
    for (uint32_t taken = 0; taken < 2 * MLX5_WINDOW_MAX && (packet = mlx5_wire_peek(wire)) &&
                             packet->header.team != params->id;
         taken++, wire->next++)
        if (packet->header.team == probe.team && packet->payload.bytes == wire->payload_bytes &&
            packet->header.index == (params->rank + params->size - 1) % params->size)
            return true;
    return false;
}

static ucc_status_t team_count_votes(const mlx5_team_t *team)
{
    const tutti_tl_team_params_t *params  = team->params;
    mlx5_context_t               *context = team->context;
    uint32_t                      deaf    = 0;
    for (uint32_t rank = 0; rank < params->size; rank++)
        deaf += team->votes[rank] == VOTE_READY;
    team_note_silence(team, deaf);
    for (uint32_t rank = 0; rank < params->size; rank++) {
        if (!(team->votes[rank] & VOTE_READY))
            return tutti_unusable("rank %u has no memory for multicast", rank);
        if (!(team->votes[rank] & VOTE_HEARD))
            return tutti_unusable("no multicast probe from rank %u reached rank %u",
                                  (rank + params->size - 1) % params->size, rank);
    }
    context->network    = MLX5_DELIVERS;
    const uint32_t shut = first_shut(team);
    char           gate[192];
    if (shut == params->size)
        (void)snprintf(gate, sizeof(gate), "on (%s)", context->device->gpu_access(context->device));
    else
        (void)snprintf(gate, sizeof(gate), "off, so they are staged: on rank %u %s", shut,
                       mlx5_gate_reason(team->hellos[shut].gate_faults));
    tutti_log(TUTTI_LOG_INFO,
              "multicast among %u ranks on %s, %u packets of %u bytes a window; on GPU buffers "
              "it is %s",
              params->size, context->device->name, team->wire->window, team->wire->payload_bytes,
              gate);
    return UCC_OK;
}

ucc_status_t mlx5_team_test(void *handle)
{
    mlx5_team_t *team = handle;
    ucc_status_t status;
    if (team->stage <= MLX5_JOINING) {
        if (team_join(team) == UCC_INPROGRESS)
            return UCC_INPROGRESS;
        team->stage = MLX5_GREETING;
    }
    if (team->stage == MLX5_GREETING) {
        status =
            tutti_service_allgather(team->params, &team->hello, team->hellos, sizeof(team->hello));
        if (status != UCC_OK || (status = team_agree(team)) != UCC_OK)
            return status;
        team->stage = MLX5_PROBING;
    }
    /* Probes go on during the vote, since the next member may still be listening. */
    const bool late  = tutti_now() > team->deadline;
    const bool heard = team->sum && team_probe(team);
    if (team->stage == MLX5_PROBING) {
        if (!heard && !late)
            return UCC_INPROGRESS;
        team->vote |= heard ? VOTE_HEARD : 0;
        team->stage = MLX5_VOTING;
    }
    status = tutti_service_allgather(team->params, &team->vote, team->votes, sizeof(team->vote));
    return status == UCC_OK ? team_count_votes(team) : status;
}

ucc_status_t mlx5_team_destroy(void *handle, bool force)
{
    mlx5_team_t         *team   = handle;
    const mlx5_counts_t *counts = &team->protocol.counts;
    if (team->wire) {
        team->wire->ops->close(team->wire);
        team->wire = NULL;
        if (counts->calls)
            tutti_log(TUTTI_LOG_INFO,
                      "multicast ran %" PRIu64 " calls, %" PRIu64 " on GPU buffers and %" PRIu64
                      " staged; packets: %" PRIu64 " sent, %" PRIu64 " received; repairs: %" PRIu64
                      " sent, %" PRIu64 " received",
                      counts->calls, counts->gpu_calls, counts->staged_calls, counts->sent,
                      counts->received, counts->repairs_sent, counts->repairs_received);
    }
    /* A message that cannot be ended keeps its memory, since the service team may write there. */
    if (mlx5_protocol_close(&team->protocol) != UCC_OK)
        return force ? UCC_OK : UCC_INPROGRESS;
    team->context->teams--;
    free(team->sum);
    free(team->members);
    free(team->votes);
    free(team->hellos);
    free(team);
    return UCC_OK;
}
