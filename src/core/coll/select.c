/* Ranks a team's TLs for each collective and size, by their scores and the user's TUNE rules. */
#include "core/coll/select.h"

#include "core/wireup/members.h"

typedef struct {
    unsigned       index, score;
    tutti_choice_t choice;
} select_bid_t;

size_t tutti_select_room(const struct ucc_context *context)
{
    size_t room = TUTTI_COLL_TYPE_COUNT;
    for (unsigned i = 0; i < context->n_transports; i++)
        room += 2 * context->transports[i].tune->count;
    return room;
}

/* Ranks may differ in memory type, so a call's own cannot steer the choice. A rule counts for a TL
 * if it names the memory that the TL is there for. */
static bool select_applies(const tutti_tune_rule_t *rule, const tutti_transport_t *transport,
                           ucc_coll_type_t type, uint32_t ranks)
{
    const uint64_t host   = UCC_BIT(UCC_MEMORY_TYPE_HOST);
    const uint64_t memory = transport->attr.mem_types & host ? host : transport->attr.mem_types;
    return rule->coll_type == type && (rule->mem_types & memory) && rule->min_ranks <= ranks &&
           ranks <= rule->max_ranks;
}

/* A TL's bid for calls of `bytes`. Lowers `*max_bytes` to the last size for which it holds. */
static select_bid_t select_bid(const struct ucc_context *context, uint32_t ranks, unsigned index,
                               ucc_coll_type_t type, size_t bytes, size_t *max_bytes)
{
    const tutti_transport_t *transport = &context->transports[index];
    select_bid_t             bid       = {.index = index, .score = transport->tl->score};
    for (size_t i = 0; i < transport->tune->count; i++) {
        const tutti_tune_rule_t *rule = &transport->tune->rules[i];
        if (!select_applies(rule, transport, type, ranks) || rule->max_bytes < bytes)
            continue;
        if (rule->min_bytes > bytes) {
            *max_bytes = MIN(*max_bytes, rule->min_bytes - 1);
            continue;
        }
        *max_bytes = MIN(*max_bytes, rule->max_bytes);
        if (rule->has_score)
            bid.score = rule->score;
        if (rule->choice.algorithm)
            bid.choice = rule->choice;
    }
    return bid;
}

static void select_route(ucc_team_h team, ucc_coll_type_t type, size_t bytes, tutti_route_t *route)
{
    select_bid_t bids[TUTTI_MAX_TLS];
    unsigned     count = 0;

    *route = (tutti_route_t){.max_bytes = SIZE_MAX};
    for (unsigned i = 0; i < team->context->n_transports; i++) {
        if (!((team->direct | team->messages) >> i & 1))
            continue;
        const select_bid_t bid =
            select_bid(team->context, team->size, i, type, bytes, &route->max_bytes);
        if (!bid.score)
            continue;
        unsigned at = count++;
        for (; at > 0 && bids[at - 1].score < bid.score; at--)
            bids[at] = bids[at - 1];
        bids[at] = bid;
    }
    /* The first TL whose messages reach every member takes whatever is left, so the list ends
     * there. */
    for (unsigned i = 0; i < count && !route->remote; i++) {
        const unsigned     index     = bids[i].index;
        tutti_transport_t *transport = &team->context->transports[index];
        const bool         messages  = team->messages >> index & 1;
        if ((team->direct >> index & 1) && (transport->tl->coll_types & type) &&
            !(messages && bids[i].choice.algorithm) && route->n_direct < TUTTI_MAX_DIRECT)
            route->direct[route->n_direct++] = &team->tls[index];
        if (messages && !route->local)
            route->local = transport;
        if (messages && (team->one_machine || transport->tl->reach == TUTTI_REACH_ANY)) {
            route->remote = transport;
            route->choice = bids[i].choice;
        }
    }
}

const tutti_transport_t *tutti_select_carrier(const struct ucc_context *context,
                                              const tutti_problem_t    *problem,
                                              tutti_choice_t           *choice)
{
    const tutti_transport_t *best      = NULL;
    unsigned                 score     = 0;
    size_t                   max_bytes = SIZE_MAX;
    for (unsigned i = 0; i < context->n_transports; i++) {
        const tutti_transport_t *transport = &context->transports[i];
        const select_bid_t       bid =
            select_bid(context, problem->size, i, problem->type, problem->bytes, &max_bytes);
        if (!transport->reason && transport->tl->send && bid.score > score &&
            (transport->tl->reach == TUTTI_REACH_ANY || problem->net == TUTTI_NET_SHARED_MEMORY)) {
            best    = transport;
            score   = bid.score;
            *choice = bid.choice;
        }
    }
    return best;
}

void tutti_select_build(ucc_team_h team)
{
    tutti_route_t *route = team->route_table;
    for (unsigned coll = 0; coll < TUTTI_COLL_TYPE_COUNT; coll++) {
        team->routes[coll] = route;
        size_t bytes       = 0;
        do {
            select_route(team, (ucc_coll_type_t)UCC_BIT(coll), bytes, route);
            bytes = route++->max_bytes + 1;
        } while (bytes);
    }
}
