/* What the core does for itself and for TLs between a team's members, beside collectives. */
#include "core/team/service.h"

#include "core/team/team.h"
#include "utils/hash.h"
#include "utils/log.h"

#include <string.h>

static tutti_message_t exchange_message(tutti_key_t key, const tutti_proc_t *sender, char *buffer,
                                        size_t bytes)
{
    key.set = sender->id;
    return (tutti_message_t){.buffer = buffer, .bytes = bytes, .header.key = key};
}

static void exchange_reverse(char *begin, char *end)
{
    while (begin < --end) {
        const char byte = *begin;
        *begin++        = *end;
        *end            = byte;
    }
}

ucc_status_t tutti_exchange_run(tutti_exchange_t *exchange, ucc_team_h team, uint64_t attempt,
                                uint16_t step, const void *mine, void *all, size_t bytes)
{
    const tutti_key_t key  = {.kind = TUTTI_KEY_SETUP, .seq = attempt, .part = step};
    const uint64_t    rank = team->rank, size = team->size;
    char             *blocks = all; /* Block i is that of rank + i until the end. */

    if (!exchange->distance)
        memmove(blocks, mine, bytes);
    for (;;) {
        if (exchange->distance) {
            if (exchange->send.status < 0 || exchange->recv.status < 0)
                return MIN(exchange->send.status, exchange->recv.status);
            if (exchange->send.status != UCC_OK || exchange->recv.status != UCC_OK)
                return UCC_INPROGRESS;
        }
        const uint64_t have = exchange->distance = MAX(1, 2 * exchange->distance);
        if (have >= size)
            break;
        tutti_proc_t *from    = tutti_team_proc(team, (rank + have) % size);
        tutti_proc_t *to      = tutti_team_proc(team, (rank + size - have) % size);
        const size_t  length  = MIN(have, size - have) * bytes;
        exchange->recv        = exchange_message(key, from, blocks + have * bytes, length);
        exchange->send        = exchange_message(key, team->context->self, blocks, length);
        exchange->recv.detour = exchange->send.detour = exchange->detour;
        exchange->recv.core.transport                 = team->service;
        tutti_message_recv(team->context, from, &exchange->recv);
        tutti_message_send(team->service, to, &exchange->send);
        exchange->exposed |= !exchange->send.detour && team->service->tl->check;
    }
    exchange_reverse(blocks, blocks + size * bytes); /* Three reversals rotate in place. */
    exchange_reverse(blocks, blocks + rank * bytes);
    exchange_reverse(blocks + rank * bytes, blocks + size * bytes);
    exchange->distance = 0;
    return UCC_OK;
}

bool tutti_exchange_cancel(tutti_exchange_t *exchange, ucc_context_h context)
{
    tutti_message_cancel(context, &exchange->recv);
    tutti_message_cancel(context, &exchange->send);
    return exchange->recv.status != UCC_INPROGRESS && exchange->send.status != UCC_INPROGRESS;
}

static const tutti_team_tl_t *service_caller(const tutti_tl_team_params_t *params)
{
    return TUTTI_OWNER(params, const tutti_team_tl_t, params);
}

tutti_peer_t *tutti_team_peer(const tutti_tl_team_params_t *params, uint32_t rank)
{
    const unsigned index =
        tutti_transport_index(params->team->context, service_caller(params)->transport);
    return &tutti_team_proc(params->team, rank)->views[index].peer;
}

static void service_address(const tutti_tl_team_params_t *params, uint32_t number, uint32_t source,
                            uint16_t key, tutti_message_t *message)
{
    message->header.key = (tutti_key_t){.kind   = TUTTI_KEY_SERVICE,
                                        .team   = number,
                                        .source = source,
                                        .set    = service_caller(params)->transport->name_hash,
                                        .tag    = key};
    message->core       = (struct tutti_message_core){.transport = params->team->service};
    message->detour     = params->team->detour;
}

void tutti_service_send(const tutti_tl_team_params_t *params, uint32_t rank, uint16_t key,
                        tutti_message_t *message)
{
    ucc_team_h team = params->team;
    service_address(params, team->members[rank].number, team->rank, key, message);
    tutti_message_send(team->service, tutti_team_proc(team, rank), message);
}

void tutti_service_recv(const tutti_tl_team_params_t *params, uint32_t rank, uint16_t key,
                        tutti_message_t *message)
{
    ucc_team_h team = params->team;
    service_address(params, team->number, rank, key, message);
    tutti_message_recv(team->context, tutti_team_proc(team, rank), message);
}

void tutti_service_cancel(const tutti_tl_team_params_t *params, tutti_message_t *message)
{
    tutti_message_cancel(params->team->context, message);
}

/* TLs are tested one after another, so they can share the team's exchange. */
ucc_status_t tutti_service_allgather(const tutti_tl_team_params_t *params, const void *mine,
                                     void *all, size_t bytes)
{
    ucc_team_h team = params->team;
    return tutti_exchange_run(&team->exchange, team, team->id, 0, mine, all, bytes);
}

static uint64_t service_fd_key(const tutti_tl_team_params_t *params, uint64_t key)
{
    return tutti_hash(params->team->id ^ service_caller(params)->transport->name_hash, key);
}

ucc_status_t tutti_fd_send(const tutti_tl_team_params_t *params, uint32_t rank, uint64_t key,
                           int fd, const void *note, size_t bytes)
{
    ucc_team_h         team = params->team;
    const ucc_status_t status =
        tutti_fdpass_send(&team->context->fdpass, tutti_team_proc(team, rank)->id,
                          service_fd_key(params, key), fd, note, bytes);
    return status < 0 ? tutti_fail(UCC_ERR_NO_RESOURCE, "rank %u: %s", rank, tutti_last_reason())
                      : status;
}

ucc_status_t tutti_fd_recv(const tutti_tl_team_params_t *params, uint32_t rank, uint64_t key,
                           int *fd, void *note, size_t bytes)
{
    tutti_fdpass_t    *fdpass = &params->team->context->fdpass;
    const ucc_status_t polled = tutti_fdpass_poll(fdpass);
    if (tutti_fdpass_take(fdpass, tutti_team_proc(params->team, rank)->id,
                          service_fd_key(params, key), fd, note, bytes))
        return *fd >= 0 ? UCC_OK
                        : tutti_fail(UCC_ERR_NO_RESOURCE, "rank %u's descriptor was lost", rank);
    return polled == UCC_OK
               ? UCC_INPROGRESS
               : tutti_fail(UCC_ERR_NO_RESOURCE, "rank %u: %s", rank, tutti_last_reason());
}
