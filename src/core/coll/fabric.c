/* A team takes the worst figure of any member, since every call waits for its slowest link. */
#include "core/coll/fabric.h"

#include "core/objects/setup.h"
#include "core/wireup/transport.h"

/* These keep the cost model's sums within 64 bits. */
#define FABRIC_LEAST_MBITS     100U
#define FABRIC_MOST_GBITS      8000U
#define FABRIC_LONGEST_LATENCY 0.01
#define FABRIC_MOST_CARDS      32U

static tutti_tl_network_t fabric_ask(const struct ucc_context *context,
                                     const tutti_transport_t *transport, const tutti_peer_t *peer)
{
    const tutti_core_settings_t *settings = context->settings;
    tutti_tl_network_t           network  = {0};
    if (transport && transport->tl->network)
        transport->tl->network(transport->state, peer, &network);
    if (settings->link_gbits) {
        network.mbits = 1000 * MIN(settings->link_gbits, FABRIC_MOST_GBITS);
        network.cards = network.rdma ? network.cards : 1;
        network.rdma  = true;
    }
    if (settings->link_latency > 0)
        network.latency_ns =
            (uint32_t)(1e9 * MIN(settings->link_latency, FABRIC_LONGEST_LATENCY) + 0.5);
    if (settings->link_cards)
        network.cards = (uint32_t)UCC_MASK(MIN(settings->link_cards, FABRIC_MOST_CARDS));
    return network;
}

tutti_tl_network_t tutti_fabric_report(ucc_team_h team)
{
    if (team->one_machine)
        return (tutti_tl_network_t){0};
    const unsigned      index = tutti_transport_index(team->context, team->service);
    const tutti_peer_t *known = NULL;
    for (uint32_t rank = 0; rank < team->size && !known; rank++) {
        const tutti_proc_t *proc = team->members[rank].proc;
        if (proc && !proc->local && proc->fate == TUTTI_PROC_ALIVE && proc->views[index].peer.state)
            known = &proc->views[index].peer;
    }
    return fabric_ask(team->context, team->service, known);
}

static tutti_fabric_t fabric_from(tutti_tl_network_t network)
{
    return (tutti_fabric_t){.kind  = network.rdma ? TUTTI_FABRIC_RDMA : TUTTI_FABRIC_TCP,
                            .mbits = network.mbits ? MAX(network.mbits, FABRIC_LEAST_MBITS) : 0,
                            .latency_ns = network.latency_ns,
                            .cards      = MAX(__builtin_popcount(network.cards), 1)};
}

/* The cards of the machine that has the fewest. Each of its ranks may have been given only one. */
static uint32_t fabric_cards(const tutti_layout_t *layout, const tutti_setup_record_t *records)
{
    uint32_t fewest = UINT32_MAX;
    for (uint32_t machine = 0; machine < layout->spread.machines; machine++) {
        uint32_t cards = 0;
        for (uint32_t place = layout->first_place[machine];
             place < layout->first_place[machine + 1]; place++)
            cards |= records[layout->rank_at[place]].network.cards;
        if (__builtin_popcount(cards) < __builtin_popcount(fewest))
            fewest = cards;
    }
    return fewest;
}

void tutti_fabric_agree(ucc_team_h team)
{
    const tutti_setup_record_t *records   = team->setup->records;
    tutti_tl_network_t          worst     = {.rdma = true, .severable = UINT8_MAX};
    bool                        some_rdma = false;
    if (team->one_machine)
        return;
    for (uint32_t rank = 0; rank < team->size; rank++) {
        const tutti_tl_network_t *network = &records[rank].network;
        if (network->mbits && (!worst.mbits || network->mbits < worst.mbits))
            worst.mbits = network->mbits;
        worst.latency_ns = MAX(worst.latency_ns, network->latency_ns);
        worst.rdma &= network->rdma;
        some_rdma |= network->rdma;
        worst.severable &= network->severable;
    }
    worst.cards = team->layout && worst.rdma == some_rdma ? fabric_cards(team->layout, records) : 1;
    team->fabric    = fabric_from(worst);
    team->severable = worst.severable != 0;
}

void tutti_fabric_log(ucc_team_h team)
{
    const tutti_link_t link = tutti_fabric_link(team->fabric);
    if (!team->one_machine && !team->inner)
        tutti_log(TUTTI_LOG_INFO, "between the team's machines: %s, %u x %.4g Gbit/s, %.3g us",
                  tutti_fabric_name(team->fabric), team->fabric.cards, tutti_link_gbits(&link),
                  (double)link.latency / 1e6);
}

tutti_fabric_t tutti_fabric_of_context(const struct ucc_context *context)
{
    return fabric_from(fabric_ask(context, context->service, NULL));
}

tutti_tl_forecast_t tutti_team_forecast(const tutti_tl_team_params_t *params, ucc_coll_type_t type,
                                        size_t bytes)
{
    const tutti_problem_t problem = {.type          = type,
                                     .size          = params->size,
                                     .bytes         = bytes,
                                     .element_bytes = 1,
                                     .net           = TUTTI_NET_BETWEEN_MACHINES,
                                     .lanes         = TUTTI_MAX_LANES,
                                     .fabric        = params->team->fabric};
    const tutti_link_t    link    = tutti_fabric_link(problem.fabric);
    return (tutti_tl_forecast_t){tutti_cost_choose(&problem, (tutti_choice_t){0}).picoseconds,
                                 link.latency + 2 * link.per_message, link.per_byte,
                                 problem.fabric.kind == TUTTI_FABRIC_RDMA};
}
