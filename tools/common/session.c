/* A UCC library, context and team of all ranks, and blocking calls on them. */
#include "session.h"

#include "gpu.h"
#include "tool.h"

#include <sched.h>

void session_require(const char *what, ucc_status_t status)
{
    if (status != UCC_OK)
        tool_die("%s failed: %s", what, ucc_status_string(status));
}

static void session_tune(ucc_context_config_h config, const char *tl, const char *tune)
{
    const ucc_status_t status = ucc_context_config_modify(config, tl, "TUNE", tune);
    if (status != UCC_ERR_NOT_FOUND) /* The TL need not be there. */
        session_require("setting TUNE", status);
}

session_t session_open(ucc_oob_coll_t oob, bool yields, const char *tune)
{
    const ucc_lib_params_t     lib     = {.mask        = UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                          .thread_mode = UCC_THREAD_SINGLE};
    const ucc_context_params_t context = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob};
    session_t session = {.rank = (int)oob.oob_ep, .size = (int)oob.n_oob_eps, .yields = yields};
    ucc_lib_config_h     lib_config;
    ucc_context_config_h config;
    char                 ranks[16];

    session_require("reading the settings", ucc_lib_config_read(NULL, NULL, &lib_config));
    session_require("ucc_init", ucc_init(&lib, lib_config, &session.lib));
    ucc_lib_config_release(lib_config);

    snprintf(ranks, sizeof(ranks), "%d", session.size);
    session_require("reading the settings", ucc_context_config_read(session.lib, NULL, &config));
    session_require("setting ESTIMATED_NUM_EPS",
                    ucc_context_config_modify(config, NULL, "ESTIMATED_NUM_EPS", ranks));
    if (tune) {
        session_tune(config, "tl/shm", tune);
        session_tune(config, "tl/ucp", tune);
    }
    session_require("ucc_context_create",
                    ucc_context_create(session.lib, &context, config, &session.context));
    ucc_context_config_release(config);
    session.team = session_team_create(&session);
    return session;
}

void session_close(session_t *session)
{
    if (session->engine)
        session_require("ucc_ee_destroy", ucc_ee_destroy(session->engine));
    session_team_destroy(session, session->team);
    session_require("ucc_context_destroy", ucc_context_destroy(session->context));
    session_require("ucc_finalize", ucc_finalize(session->lib));
}

static void session_relax(const session_t *session)
{
    if (session->yields)
        sched_yield();
}

ucc_team_h session_team_create(const session_t *session)
{
    const ucc_team_params_t params  = {.mask = UCC_TEAM_PARAM_FIELD_EP |
                                               UCC_TEAM_PARAM_FIELD_EP_RANGE |
                                               UCC_TEAM_PARAM_FIELD_EP_MAP,
                                       .ep       = session->rank,
                                       .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG,
                                       .ep_map = {.type = UCC_EP_MAP_FULL, .ep_num = session->size}};
    ucc_context_h           context = session->context;
    ucc_team_h              team;
    ucc_status_t            status;
    session_require("ucc_team_create_post", ucc_team_create_post(&context, 1, &params, &team));
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS) {
        ucc_context_progress(context);
        session_relax(session);
    }
    session_require("creating a team", status);
    return team;
}

void session_team_destroy(const session_t *session, ucc_team_h team)
{
    ucc_status_t status;
    while ((status = ucc_team_destroy(team)) == UCC_INPROGRESS)
        session_relax(session);
    session_require("ucc_team_destroy", status);
}

static ucc_status_t session_trigger(session_t *session, ucc_coll_req_h request)
{
    ucc_ev_t event = {.ev_type = UCC_EVENT_COMPUTE_COMPLETE, .req = request};
    if (!session->engine) {
        const ucc_ee_params_t params = {UCC_EE_CUDA_STREAM, gpu_stream(), sizeof(void *)};
        session_require("ucc_ee_create", ucc_ee_create(session->team, &params, &session->engine));
    }
    return ucc_collective_triggered_post(session->engine, &event);
}

ucc_status_t session_wait(const session_t *session, ucc_coll_req_h request)
{
    ucc_status_t status;
    while ((status = ucc_collective_test(request)) > 0) {
        ucc_context_progress(session->context);
        if (ucc_collective_test(request) > 0)
            session_relax(session);
    }
    return status;
}

ucc_status_t session_complete(session_t *session, ucc_coll_req_h request, bool triggered)
{
    ucc_status_t status =
        triggered ? session_trigger(session, request) : ucc_collective_post(request);
    if (status < 0)
        return status;
    status = session_wait(session, request);
    if (triggered) {
        for (ucc_ev_t *event; ucc_ee_get_event(session->engine, &event) == UCC_OK;)
            ucc_ee_ack_event(session->engine, event);
        gpu_wait();
    }
    return status;
}

ucc_status_t session_run(session_t *session, ucc_coll_args_t *args, bool triggered)
{
    ucc_coll_req_h request;
    ucc_status_t   status = ucc_collective_init(args, &request, session->team);
    if (status != UCC_OK)
        return status;
    status = session_complete(session, request, triggered);
    ucc_collective_finalize(request);
    return status;
}

void session_combine(session_t *session, double *values, size_t count, ucc_reduction_op_t op)
{
    ucc_coll_args_t args = {.mask      = UCC_COLL_ARGS_FIELD_FLAGS,
                            .flags     = UCC_COLL_ARGS_FLAG_IN_PLACE,
                            .coll_type = UCC_COLL_TYPE_ALLREDUCE,
                            .op        = op};
    args.dst.info = (ucc_coll_buffer_info_t){NULL, count, UCC_DT_FLOAT64, UCC_MEMORY_TYPE_HOST};
    args.dst.info.buffer = values;
    session_require("combining the ranks' figures", session_run(session, &args, false));
}
