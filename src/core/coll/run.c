/* Gives the executor's messages their transport and their tag, and pools the executors. */
#include "core/coll/run.h"

#include "core/coll/hierarchy.h"
#include "core/coll/sequence.h"
#include "core/fault/control.h"
#include "core/fault/jam.h"
#include "core/fault/watchdog.h"
#include "core/mem/buffers.h"
#include "core/wireup/tags.h"

#include <math.h>
#include <stdlib.h>

#define RUN_MAX_RECALLS 256

static tutti_run_t *run_of(const tutti_wire_t *wire)
{
    return TUTTI_OWNER(wire, tutti_run_t, wire);
}

static tutti_member_t *run_member(const tutti_request_t *request, uint32_t rank)
{
    return &request->team->members[tutti_request_member(request, rank)];
}

static tutti_transport_t *run_transport(const tutti_request_t *request,
                                        const tutti_member_t  *member)
{
    return member->proc->local ? request->route->local : request->route->remote;
}

/* A tagged call's check is even, and a tainted one's is odd. It also covers what the rest of the
 * tag has no room for: the whole set, and the high bits of the call's number. */
static uint64_t run_check(const tutti_request_t *request)
{
    const tutti_call_t *call = &request->call;
    if (!request->tagged)
        return call->check & TUTTI_TAG_ORDERED_CHECK;
    const tutti_sequence_t *sequence = request->sequence;
    const uint64_t          rest     = sequence->id >> 1 ^ call->seq / sequence->period;
    /* Where there is room the collective has bits of its own, so no hash of the size can hide it.
     */
    const uint64_t check = sequence->checks >> 14
                               ? ((call->check ^ rest) & 0x1ff) | request->signature.coll << 9
                               : call->check ^ call->check >> 7 ^ rest;
    return check << 1 & (sequence->checks - 1);
}

/* Nothing reaches a jammed member, and it has let go of buffers that a transport may yet read. */
static bool run_cut_off(const tutti_run_t *run, const tutti_member_t *member)
{
    return run->may_jam && tutti_jam_at(member->proc);
}

static void run_send(const tutti_wire_t *wire, uint32_t rank, unsigned lane,
                     tutti_message_t *message)
{
    const tutti_run_t    *run    = run_of(wire);
    const tutti_member_t *member = run_member(run->request, rank);
    message->tag = run->tag | TUTTI_TAG_CHANNEL(member->channel + run->request->team->rank) |
                   TUTTI_TAG_LANE(lane) | run->check | (run->taint != UCC_OK);
    message->detour = run->request->team->detour;
    if (TUTTI_UNLIKELY(run_cut_off(run, member)))
        message->status = UCC_ERR_IO_ERROR;
    else
        tutti_message_send(run_transport(run->request, member), member->proc, message);
}

static void run_recv(const tutti_wire_t *wire, uint32_t rank, unsigned lane,
                     tutti_message_t *message)
{
    const tutti_run_t    *run    = run_of(wire);
    const tutti_member_t *member = run_member(run->request, rank);
    const uint32_t channel = run->request->team->channel + tutti_request_member(run->request, rank);
    message->tag           = run->tag | TUTTI_TAG_CHANNEL(channel) | TUTTI_TAG_LANE(lane);
    message->mask          = ~run->check_mask;
    message->detour        = run->request->team->detour;
    if (TUTTI_UNLIKELY(run_cut_off(run, member)))
        message->status = UCC_ERR_IO_ERROR;
    else
        tutti_message_recv(run_transport(run->request, member), member->proc, message);
}

static void run_cancel(const tutti_wire_t *wire, uint32_t rank, tutti_message_t *message)
{
    const tutti_request_t   *request   = run_of(wire)->request;
    const tutti_transport_t *transport = run_transport(request, run_member(request, rank));
    transport->tl->cancel(transport->state, message);
}

TUTTI_COLD static ucc_status_t run_reject(tutti_run_t *run, uint32_t rank,
                                          const tutti_message_t *message)
{
    tutti_request_t *request = run->request;
    const uint32_t   member  = tutti_request_member(request, rank);
    const bool       alike   = (message->got_tag & run->check_mask) == run->check;
    char             text[TUTTI_CALL_TEXT];

    if (!request->tagged && !alike)
        return tutti_watchdog_mismatch(request, member);
    /* Its sender may then make fewer messages or more, so even a tainted run cannot go on. */
    if (message->got_bytes != message->bytes &&
        (alike || (message->got_tag & run->check_mask) == (run->check | 1)))
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "%s: rank %u expects %zu bytes from rank %u, which sent %zu",
                          tutti_coll_name(request->call.type), request->team->rank, message->bytes,
                          member, message->got_bytes);
    if (run->taint)
        return UCC_OK;
    tutti_fail(UCC_ERR_INVALID_PARAM, "rank %u's tagged %s fails, since rank %u's call %s",
               request->team->rank, tutti_signature_text(request->signature, text), member,
               message->got_tag & 1 ? "has failed" : "has other arguments");
    tutti_request_explain(request);
    run->taint = UCC_ERR_INVALID_PARAM;
    return UCC_OK;
}

static ucc_status_t run_accept(const tutti_wire_t *wire, uint32_t rank,
                               const tutti_message_t *message)
{
    tutti_run_t *run = run_of(wire);
    if (TUTTI_UNLIKELY(run_cut_off(run, run_member(run->request, rank))))
        return UCC_ERR_IO_ERROR;
    if (TUTTI_LIKELY((message->got_tag & run->check_mask) == run->check &&
                     message->got_bytes == message->bytes))
        return UCC_OK;
    return run_reject(run, rank, message);
}

static tutti_run_t *run_take(ucc_context_h context)
{
    tutti_run_t *run = SLIST_FIRST(&context->idle_runs);
    if (run) {
        SLIST_REMOVE_HEAD(&context->idle_runs, entry);
        return run;
    }
    if (!(run = calloc(1, sizeof(*run))) || !(run->executor = tutti_executor_create())) {
        free(run);
        return NULL;
    }
    run->wire = (tutti_wire_t){
        .send = run_send, .recv = run_recv, .cancel = run_cancel, .accept = run_accept};
    return run;
}

static ucc_status_t run_settle(tutti_request_t *request, ucc_status_t status)
{
    tutti_run_t *run = request->run;
    if (status != UCC_OK)
        return status;
    SLIST_INSERT_HEAD(&request->team->context->idle_runs, run, entry);
    request->run = NULL;
    return run->taint;
}

/* A transport may register one allocation of a stitched range, or make a driver call that waits
 * for the very stream that a triggered call holds. Those calls go through our own staging. */
static uint64_t run_mem_types(const tutti_request_t *request)
{
    const uint64_t host = UCC_BIT(UCC_MEMORY_TYPE_HOST);
    const uint64_t types =
        request->route->local->attr.mem_types & request->route->remote->attr.mem_types;
    const tutti_request_t *whole = request->whole ? request->whole : request;
    return types == host || whole->trigger.engine || tutti_buffer_stitched(&request->call.src) ||
                   tutti_buffer_stitched(&request->call.dst)
               ? host
               : types;
}

ucc_status_t tutti_run_post(tutti_request_t *request, tutti_choice_t choice)
{
    ucc_team_h           team  = request->team;
    const tutti_route_t *route = request->route;
    tutti_run_t         *run = request->run = run_take(team->context);
    if (!run)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a plan");

    if (request->tagged && TUTTI_UNLIKELY(request->sequence->n_failed))
        tutti_sequence_sweep(request);
    run->request    = request;
    run->taint      = request->fault;
    run->tag        = request->tagged ? tutti_sequence_tag(request->sequence, request->call.seq)
                                      : TUTTI_TAG_ORDERED | TUTTI_TAG_SEQ(request->call.seq);
    run->check      = run_check(request);
    run->check_mask = request->tagged ? request->sequence->checks - 1 : TUTTI_TAG_ORDERED_CHECK;
    run->wire.lanes = request->tagged ? 1 : TUTTI_MAX_LANES;
    run->wire.net   = team->one_machine ? TUTTI_NET_SHARED_MEMORY : TUTTI_NET_BETWEEN_MACHINES;
    /* A message cannot always be taken back, and a timeout must not wait for one. */
    run->wire.stage_all = !isinf(request->timeout);
    run->wire.mem_types = UCC_BIT(UCC_MEMORY_TYPE_HOST);
    tutti_hierarchy_describe(request, &run->wire);
    if (route->remote) { /* Only a call of one rank has none. */
        run->wire.mem_types = run_mem_types(request);
        run->may_jam        = route->local->tl->check && !team->detour;
        request->polls      = 1U << tutti_transport_index(team->context, route->local) |
                         1U << tutti_transport_index(team->context, route->remote);
    }
    const ucc_status_t status =
        tutti_executor_post(run->executor, &request->call, &run->wire, choice);
    request->choice = tutti_executor_choice(run->executor);
    return run_settle(request, status);
}

ucc_status_t tutti_run_test(tutti_request_t *request, bool *moved)
{
    return run_settle(request, tutti_executor_test(request->run->executor, moved));
}

void tutti_run_recall(const tutti_request_t *request)
{
    const tutti_run_t *run = request->run;
    uint32_t           ranks[RUN_MAX_RECALLS];
    const unsigned     count = tutti_executor_awaited(run->executor, ranks, RUN_MAX_RECALLS);
    for (unsigned i = 0; i < count; i++) {
        const tutti_member_t *member = run_member(request, ranks[i]);
        tutti_control_recall(request->team, member->proc,
                             run->tag | TUTTI_TAG_CHANNEL(member->channel + request->team->rank),
                             ~(run->check_mask | (request->tagged ? 0 : TUTTI_TAG_LANE(3))));
    }
}

ucc_status_t tutti_run_abort(tutti_request_t *request, bool force)
{
    tutti_run_t *run = request->run;
    if (!run)
        return UCC_OK;
    if (tutti_executor_abort(run->executor) == UCC_INPROGRESS) {
        if (!force && !run->wire.stage_all)
            return UCC_INPROGRESS;
        tutti_run_recall(request);
    }
    SLIST_INSERT_HEAD(&request->team->context->draining_runs, run, entry);
    request->run = NULL;
    return UCC_OK;
}

void tutti_runs_sweep(ucc_team_h team)
{
    const uint64_t tag  = TUTTI_TAG_CHANNEL(team->channel);
    const uint64_t mask = TUTTI_TAG_KIND | TUTTI_TAG_CHANNEL(TUTTI_CHANNELS - team->channels);
    size_t         kept = 0;

    if (team->destroyed) {
        for (uint64_t kind = 0; kind < TUTTI_TAG_SETUP && team->channels; kind += TUTTI_TAG_TAGGED)
            tutti_context_discard(team->context, kind | tag, mask);
        return;
    }
    for (size_t i = 0; i < team->n_failed; i++) {
        tutti_context_discard(team->context,
                              TUTTI_TAG_ORDERED | tag | TUTTI_TAG_SEQ(team->failed[i]),
                              mask | TUTTI_TAG_SEQ(TUTTI_TAG_SEQ_PERIOD - 1));
        if (team->seq - team->failed[i] < TUTTI_SWEEP_PERIOD)
            team->failed[kept++] = team->failed[i];
    }
    team->n_failed = kept;
}

void tutti_runs_reap(ucc_context_h context)
{
    for (tutti_run_t **link = &SLIST_FIRST(&context->draining_runs), *run; (run = *link);) {
        if (tutti_executor_abort(run->executor) == UCC_INPROGRESS) {
            link = &SLIST_NEXT(run, entry);
            continue;
        }
        *link = SLIST_NEXT(run, entry);
        SLIST_INSERT_HEAD(&context->idle_runs, run, entry);
    }
}

static void runs_free(tutti_run_t *run)
{
    for (tutti_run_t *next; run; run = next) {
        next = SLIST_NEXT(run, entry);
        tutti_executor_destroy(run->executor);
        free(run);
    }
}

void tutti_runs_free(ucc_context_h context)
{
    runs_free(SLIST_FIRST(&context->idle_runs));
    runs_free(SLIST_FIRST(&context->draining_runs));
}
