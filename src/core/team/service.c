/* What the core does for itself and for TLs between a team's members, beside collectives. */
#include "core/team/service.h"

#include "core/team/team.h"
#include "core/wireup/tags.h"
#include "utils/hash.h"
#include "utils/log.h"

#include <string.h>

static bool message_address(tutti_transport_t *transport, tutti_proc_t *proc,
                            tutti_message_t *message)
{
    message->peer   = &proc->views[tutti_transport_index(proc->context, transport)].peer;
    message->status = proc->released ? UCC_ERR_IO_ERROR : UCC_INPROGRESS;
    return !proc->released;
}

void tutti_message_send(tutti_transport_t *transport, tutti_proc_t *to, tutti_message_t *message)
{
    if (message_address(transport, to, message))
        transport->tl->send(transport->state, message);
}

void tutti_message_recv(tutti_transport_t *transport, tutti_proc_t *from, tutti_message_t *message)
{
    /* What a peer sent before it left in good order is still there to be received. */
    if (message_address(transport, from, message) || from->fate == TUTTI_PROC_GONE) {
        message->status = UCC_INPROGRESS;
        transport->tl->recv(transport->state, message);
    }
}

static tutti_message_t exchange_message(uint64_t key, const tutti_proc_t *sender, char *buffer,
                                        size_t bytes)
{
    return (tutti_message_t){.buffer = buffer,
                             .bytes  = bytes,
                             .tag    = TUTTI_TAG_SETUP | tutti_hash(key, sender->id) >> 3,
                             .mask   = UINT64_MAX};
}

static void exchange_reverse(char *begin, char *end)
{
    while (begin < --end) {
        const char byte = *begin;
        *begin++        = *end;
        *end            = byte;
    }
}

ucc_status_t tutti_exchange_run(tutti_exchange_t *exchange, ucc_team_h team, uint64_t key,
                                const void *mine, void *all, size_t bytes)
{
    const uint64_t rank = team->rank, size = team->size;
    char          *blocks = all; /* Block i is that of rank + i until the end. */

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
        tutti_proc_t *from    = team->members[(rank + have) % size].proc;
        tutti_proc_t *to      = team->members[(rank + size - have) % size].proc;
        const size_t  length  = MIN(have, size - have) * bytes;
        exchange->recv        = exchange_message(key, from, blocks + have * bytes, length);
        exchange->send        = exchange_message(key, team->context->self, blocks, length);
        exchange->recv.detour = exchange->send.detour = exchange->detour;
        tutti_message_recv(team->service, from, &exchange->recv);
        tutti_message_send(team->service, to, &exchange->send);
        exchange->exposed |= !exchange->send.detour && team->service->tl->check;
    }
    exchange_reverse(blocks, blocks + size * bytes); /* Three reversals rotate in place. */
    exchange_reverse(blocks, blocks + rank * bytes);
    exchange_reverse(blocks + rank * bytes, blocks + size * bytes);
    exchange->distance = 0;
    return UCC_OK;
}

bool tutti_exchange_cancel(tutti_exchange_t *exchange, const tutti_transport_t *service)
{
    if (exchange->recv.status == UCC_INPROGRESS)
        service->tl->cancel(service->state, &exchange->recv);
    if (exchange->send.status == UCC_INPROGRESS)
        service->tl->cancel(service->state, &exchange->send);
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
    return &params->team->members[rank].proc->views[index].peer;
}

static void service_tag(const tutti_tl_team_params_t *params, uint32_t channel, uint16_t key,
                        tutti_message_t *message)
{
    const uint64_t tl    = service_caller(params)->transport->name_hash >> 44;
    message->tag         = TUTTI_TAG_SERVICE | TUTTI_TAG_CHANNEL(channel) | tl << 16 | key;
    message->mask        = UINT64_MAX;
    message->detour      = params->team->detour;
    params->team->untidy = true;
}

void tutti_service_send(const tutti_tl_team_params_t *params, uint32_t rank, uint16_t key,
                        tutti_message_t *message)
{
    ucc_team_h team = params->team;
    service_tag(params, team->members[rank].channel + team->rank, key, message);
    tutti_message_send(team->service, team->members[rank].proc, message);
}

void tutti_service_recv(const tutti_tl_team_params_t *params, uint32_t rank, uint16_t key,
                        tutti_message_t *message)
{
    ucc_team_h team = params->team;
    service_tag(params, team->channel + rank, key, message);
    tutti_message_recv(team->service, team->members[rank].proc, message);
}

void tutti_service_cancel(const tutti_tl_team_params_t *params, tutti_message_t *message)
{
    const tutti_transport_t *service = params->team->service;
    if (message->status == UCC_INPROGRESS)
        service->tl->cancel(service->state, message);
}

/* TLs are tested one after another, so they can share the team's exchange. */
ucc_status_t tutti_service_allgather(const tutti_tl_team_params_t *params, const void *mine,
                                     void *all, size_t bytes)
{
    ucc_team_h team = params->team;
    return tutti_exchange_run(&team->exchange, team, team->id, mine, all, bytes);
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
        tutti_fdpass_send(&team->context->fdpass, team->members[rank].proc->id,
                          service_fd_key(params, key), fd, note, bytes);
    return status < 0 ? tutti_fail(UCC_ERR_NO_RESOURCE, "rank %u: %s", rank, tutti_last_reason())
                      : status;
}

ucc_status_t tutti_fd_recv(const tutti_tl_team_params_t *params, uint32_t rank, uint64_t key,
                           int *fd, void *note, size_t bytes)
{
    tutti_fdpass_t    *fdpass = &params->team->context->fdpass;
    const ucc_status_t polled = tutti_fdpass_poll(fdpass);
    if (tutti_fdpass_take(fdpass, params->team->members[rank].proc->id, service_fd_key(params, key),
                          fd, note, bytes))
        return *fd >= 0 ? UCC_OK
                        : tutti_fail(UCC_ERR_NO_RESOURCE, "rank %u's descriptor was lost", rank);
    return polled == UCC_OK
               ? UCC_INPROGRESS
               : tutti_fail(UCC_ERR_NO_RESOURCE, "rank %u: %s", rank, tutti_last_reason());
}
