/* Execution engines: a GPU stream or a CPU thread, whose own work decides when a call starts.
 *
 * A triggered call takes its place in the team's order at once. It starts when its stream gets to
 * it, or its event is set, and then runs like any other. The stream waits until it has ended.
 * Where the GPU can drive the call, enqueue.c launches it on the stream instead. */
#include "core/coll/ee.h"

#include "core/coll/enqueue.h"
#include "core/mem/memory.h"
#include "core/wireup/members.h"
#include "core/wireup/transport.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

/* For a caller that never takes its events. Those past it become one UCC_EVENT_OVERFLOW. */
#define EE_MOST_EVENTS 65536

typedef struct ee_event {
    ucc_ev_t event;
    STAILQ_ENTRY(ee_event) entry;
} ee_event_t;

struct ucc_ee {
    const tutti_gpu_ops_t *gpu; /* NULL for a CPU thread. */
    tutti_gate_t          *gate;
    void                  *stream;
    bool                   threaded;
    atomic_uint            users;      /* The caller, and each request that it triggers. */
    atomic_uint_least64_t  armed, set; /* Requests and events of a CPU thread. */

    pthread_mutex_t lock; /* Guards the rest. */
    STAILQ_HEAD(, ee_event) events;
    unsigned n_events;
};

static ucc_status_t ee_null(const char *caller)
{
    return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: an argument is NULL", caller);
}

static ucc_status_t ee_open_stream(ucc_ee_h engine, const ucc_ee_params_t *params)
{
    if (params->ee_type != UCC_EE_CUDA_STREAM && params->ee_type != UCC_EE_ROCM_STREAM)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_ee_create: %d is no type of execution engine",
                          (int)params->ee_type);
    const ucc_memory_type_t type =
        params->ee_type == UCC_EE_CUDA_STREAM ? UCC_MEMORY_TYPE_CUDA : UCC_MEMORY_TYPE_ROCM;
    const tutti_mc_t *mc = tutti_mc_for(type);
    if (!mc || !mc->gpu)
        return tutti_fail(UCC_ERR_NOT_SUPPORTED,
                          "ucc_ee_create: no usable component serves %s streams; ucc_info says why",
                          tutti_memory_type_name(type));
    engine->gpu    = mc->gpu;
    engine->stream = params->ee_context;
    return mc->gpu->gate_open(params->ee_context, &engine->gate);
}

ucc_status_t ucc_ee_create(ucc_team_h team, const ucc_ee_params_t *params, ucc_ee_h *result)
{
    if (!team || !team->context)
        return tutti_team_refuse(team, "ucc_ee_create");
    if (!params || !result)
        return ee_null("ucc_ee_create");
    ucc_ee_h engine = calloc(1, sizeof(*engine));
    if (!engine)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for an execution engine");
    const ucc_status_t status =
        params->ee_type == UCC_EE_CPU_THREAD ? UCC_OK : ee_open_stream(engine, params);
    if (status != UCC_OK) {
        free(engine);
        return status;
    }
    engine->threaded = team->context->threaded;
    engine->users    = 1;
    pthread_mutex_init(&engine->lock, NULL);
    STAILQ_INIT(&engine->events);
    if (engine->gpu)
        tutti_enqueue_open(team, engine->stream, INFINITY);
    *result = engine;
    return UCC_OK;
}

bool tutti_ee_stream(ucc_ee_h engine, void **stream)
{
    *stream = engine->stream;
    return engine->gpu;
}

static void ee_leave(ucc_ee_h engine)
{
    if (atomic_fetch_sub(&engine->users, 1) > 1)
        return;
    for (ucc_ev_t *event = NULL; ucc_ee_get_event(engine, &event) == UCC_OK;)
        free(event);
    if (engine->gpu)
        engine->gpu->gate_close(engine->gate);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

ucc_status_t ucc_ee_destroy(ucc_ee_h engine)
{
    if (!engine)
        return ee_null("ucc_ee_destroy");
    ee_leave(engine);
    return UCC_OK;
}

ucc_status_t ucc_ee_get_event(ucc_ee_h engine, ucc_ev_t **event)
{
    if (!engine || !event)
        return ee_null("ucc_ee_get_event");
    pthread_mutex_lock(&engine->lock);
    ee_event_t *oldest = STAILQ_FIRST(&engine->events);
    if (oldest) {
        STAILQ_REMOVE_HEAD(&engine->events, entry);
        engine->n_events--;
        *event = &oldest->event;
    }
    pthread_mutex_unlock(&engine->lock);
    return oldest ? UCC_OK : UCC_ERR_NOT_FOUND;
}

ucc_status_t ucc_ee_ack_event(ucc_ee_h engine, ucc_ev_t *event)
{
    if (!engine || !event)
        return ee_null("ucc_ee_ack_event");
    free(event);
    return UCC_OK;
}

ucc_status_t ucc_ee_set_event(ucc_ee_h engine, ucc_ev_t *event)
{
    if (!engine || !event)
        return ee_null("ucc_ee_set_event");
    if (event->ev_type == UCC_EVENT_COMPUTE_COMPLETE)
        atomic_fetch_add(&engine->set, 1);
    return UCC_OK;
}

/* Only a post queues an event, so there is nothing to progress. */
ucc_status_t ucc_ee_wait(ucc_ee_h engine, ucc_ev_t *event)
{
    if (!engine || !event)
        return ee_null("ucc_ee_wait");
    ucc_ev_t *oldest;
    while (ucc_ee_get_event(engine, &oldest) != UCC_OK) {
        if (!engine->threaded)
            return tutti_fail(UCC_ERR_NOT_FOUND, "ucc_ee_wait: no event is queued, and in this "
                                                 "thread mode none can come while it waits");
        sched_yield();
    }
    *event = *oldest;
    return ucc_ee_ack_event(engine, oldest);
}

static void ee_announce(ucc_ee_h engine, ee_event_t *posted, ucc_coll_req_h request)
{
    pthread_mutex_lock(&engine->lock);
    posted->event = engine->n_events < EE_MOST_EVENTS
                        ? (ucc_ev_t){.ev_type = UCC_EVENT_COLLECTIVE_POST, .req = request}
                        : (ucc_ev_t){.ev_type = UCC_EVENT_OVERFLOW};
    if (engine->n_events <= EE_MOST_EVENTS) {
        STAILQ_INSERT_TAIL(&engine->events, posted, entry);
        engine->n_events++;
    } else {
        free(posted);
    }
    pthread_mutex_unlock(&engine->lock);
}

ucc_status_t tutti_trigger_arm(tutti_trigger_t *trigger, ucc_ee_h engine, ucc_coll_req_h request)
{
    ee_event_t *posted = malloc(sizeof(*posted));
    if (!posted)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for an execution engine's event");
    const ucc_status_t status =
        trigger && engine->gpu
            ? engine->gpu->gate_hold(engine->gate, &trigger->hold, &trigger->start)
            : UCC_OK;
    if (status != UCC_OK) {
        free(posted);
        return status;
    }
    if (trigger) {
        trigger->armed  = true;
        trigger->engine = engine;
        trigger->number = atomic_fetch_add(&engine->armed, 1) + 1;
        atomic_fetch_add(&engine->users, 1);
    }
    ee_announce(engine, posted, request);
    return UCC_OK;
}

ucc_status_t tutti_trigger_test(const tutti_trigger_t *trigger)
{
    ucc_ee_h engine = trigger->engine;
    if (!engine || engine->gpu)
        return (engine ? engine->gpu->mark_test : tutti_mark_test)(&trigger->start);
    return atomic_load(&engine->set) >= trigger->number ? UCC_OK : UCC_INPROGRESS;
}

void tutti_trigger_release(tutti_trigger_t *trigger)
{
    ucc_ee_h engine = trigger->engine;
    trigger->armed  = false;
    trigger->engine = NULL;
    TUTTI_RELEASE(trigger->ahead, TUTTI_AHEAD_NOT);
    if (engine && engine->gpu)
        engine->gpu->hold_release(trigger->hold);
    if (engine)
        ee_leave(engine);
}
