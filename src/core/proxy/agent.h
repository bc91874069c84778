/* The host's side of a team's agent. */
#ifndef TUTTI_CORE_PROXY_AGENT_H
#define TUTTI_CORE_PROXY_AGENT_H

#include "algorithms/offload.h"
#include "core/objects/team.h"
#include "utils/gpu_agent.h"

typedef struct proxy_agent {
    const tutti_launcher_ops_t *ops;
    tutti_launcher_t           *launcher;
    tutti_launcher_attr_t       attr;
    uint64_t                   *ended;
    gpu_agent_page_t           *page;

    /* The TL whose kernels meet on this machine, in so many blocks, or NULL. */
    const tutti_team_tl_t *local;
    unsigned               local_blocks;
    ucc_team_h             machine; /* The twin's subteam of those ranks, for lines. */

    /* The rest is the proxy's, and of the launch under way. */
    tutti_offload_t            offload;
    const tutti_stream_call_t *whole;
    uint64_t                   orders, locals, jobs, jobs_ended;
    uint32_t                   job_starts[GPU_AGENT_JOBS]; /* In the ring. */
    uint64_t                   meeting;                    /* Not 0 while a local call runs. */
} proxy_agent_t;

/* These call the driver. After the first has failed, with no line, the last must follow too. */
ucc_status_t proxy_agent_open(proxy_agent_t *agent, void *stream);
ucc_status_t proxy_agent_launch(const proxy_agent_t *agent, void *stream, unsigned blocks,
                                gpu_agent_t what);
void         proxy_agent_close(proxy_agent_t *agent);

/* The record of an agent that has arrived since the last time, or NULL. */
void *proxy_agent_arrival(proxy_agent_t *agent);
/* As the offload's `meet`, for a call that has been described already. */
ucc_status_t proxy_agent_meet(proxy_agent_t *agent, const gpu_local_call_t *call);
/* Lets the stream go on. */
void proxy_agent_end(proxy_agent_t *agent, bool well);

#endif
