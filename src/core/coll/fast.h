/* The fast path. A call with no tag, timeout, callback or packing that is alone on a team of host
 * memory needs none of the tests in schedule.c while its first TL serves it. As soon as anything
 * else happens, schedule.c takes it over. */
#ifndef TUTTI_CORE_FAST_H
#define TUTTI_CORE_FAST_H

#include "core/coll/args.h"
#include "core/coll/schedule.h"

static TUTTI_INLINE bool tutti_fast_init(const ucc_coll_args_t *args, ucc_team_h team)
{
    tutti_request_t *request = team->spare;
    return team->fast && request &&
           !(args->mask & (TUTTI_FIELDS_TAGGED | UCC_COLL_ARGS_FIELD_CB)) &&
           tutti_args_read_fast(request, args) &&
           (request->fast = tutti_request_find_route(request)->n_direct);
}

static TUTTI_INLINE void tutti_fast_end(tutti_request_t *request, ucc_team_h team)
{
    const uint64_t seq = request->call.seq;
    tutti_recorder_end(team->recorder, seq, UCC_OK);
    tutti_pulse_beat(team->pulse, seq);
    tutti_team_ring(team);
    request->state = TUTTI_REQUEST_IDLE;
    TUTTI_RELEASE(request->user.status, UCC_OK);
}

static TUTTI_INLINE void tutti_fast_post(tutti_request_t *request, ucc_team_h team)
{
    tutti_team_tl_t *tl = request->route->direct[0];

    team->context->calls++;
    request->call.check = request->check ^ team->history;
    tutti_recorder_start(team->recorder, request->call.seq = ++team->seq, request->signature,
                         team->history);
    const ucc_status_t verdict = tl->tl->coll_post(tl->state, &request->call);
    if (verdict == UCC_OK) {
        tutti_fast_end(request, team);
        return;
    }
    tutti_team_ring(team);
    request->user.status = UCC_INPROGRESS;
    request->state       = TUTTI_REQUEST_DIRECT;
    request->history     = team->history;
    request->failure     = UCC_OK;
    request->stage = request->culprit = 0;
    request->since = request->hold_until = 0;
    team->running = tl->running = 1;
    team->head                  = request->route->n_direct > 1 ? request : NULL;
    team->context->wanted |= team->polls |= tl->polls;
    TAILQ_INSERT_TAIL(&team->ordered, request, entry);
    tutti_request_wake(request);
    tutti_team_wake(team);
    if (TUTTI_UNLIKELY(verdict != UCC_INPROGRESS))
        tutti_schedule_adopt(request, verdict, true);
}

/* As tutti_schedule_advance. */
static TUTTI_INLINE bool tutti_fast_advance(ucc_team_h team, bool *moved)
{
    tutti_request_t *request = TAILQ_FIRST(&team->ordered);
    bool             stirred = false;
    if (!team->fast || !request || !request->fast || request->state != TUTTI_REQUEST_DIRECT ||
        request->failure || request->trigger.armed || request->call.seq != team->seq ||
        team->sweep_at || !TAILQ_EMPTY(&team->tagged) ||
        team->recorder->records[team->seq % TUTTI_RECORDS].seq != team->seq)
        return tutti_schedule_advance(team, moved);

    const ucc_status_t verdict = tutti_schedule_poll_direct(request, &stirred);
    *moved |= stirred || verdict != UCC_INPROGRESS;
    if (verdict == UCC_OK) {
        TAILQ_INIT(&team->ordered);
        TAILQ_INIT(&team->ready);
        team->running = request->route->direct[request->stage]->running = 0;
        team->head                                                      = NULL;
        request->ready                                                  = false;
        team->context->ends++;
        tutti_fast_end(request, team);
        return false;
    }
    if (stirred) {
        request->since = 0;
        tutti_team_ring(team);
    }
    team->context->wanted |= team->polls;
    if (TUTTI_UNLIKELY(verdict != UCC_INPROGRESS))
        tutti_schedule_adopt(request, verdict, false);
    return true;
}

#endif
