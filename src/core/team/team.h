/* A team: its members, what they have agreed, and the order of its calls. */
#ifndef TUTTI_CORE_TEAM_H
#define TUTTI_CORE_TEAM_H

#include "core/coll/recorder.h"
#include "core/coll/select.h"
#include "core/fault/abort.h"
#include "core/team/label.h"
#include "core/team/service.h"

#define TUTTI_NO_RANK UINT32_MAX

/* A TL's direct side within one team. */
typedef struct tutti_team_tl {
    const tutti_tl_t      *tl; /* NULL where the team does without it. */
    void                  *state;
    tutti_transport_t     *transport;
    uint32_t               polls; /* The transports that its calls need polled. */
    tutti_tl_team_params_t params;
} tutti_team_tl_t;

typedef struct tutti_member {
    tutti_proc_t *proc;
    uint32_t      channel; /* The first of its channels for this team. */
} tutti_member_t;

typedef enum { TUTTI_SUBTEAM_MACHINE, TUTTI_SUBTEAM_LEADERS, TUTTI_SUBTEAMS } tutti_subteam_t;

struct ucc_team {
    ucc_context_h context; /* NULL once that has been destroyed. */
    ucc_status_t  status;  /* UCC_INPROGRESS while it is being made; an error is final. */
    uint32_t      rank, size;
    bool          busy;    /* It is on the context's list. */
    bool          fast;    /* It works, and has no hierarchy, trace or GPU to look after. */
    bool          saw_gpu; /* Some call had a buffer that is not the host's. */

    /* Ordered calls run one at a time. A number that no request holds is a call that was refused.
     */
    uint64_t seq;
    TAILQ_HEAD(tutti_requests, tutti_request) ordered, tagged;
    struct tutti_request *spare;    /* A stack. */
    unsigned              requests; /* That the caller has not finalized. */
    const void           *next_write;
    tutti_pulse_t        *pulse;
    tutti_recorder_t     *recorder;
    const tutti_route_t
        *routes[TUTTI_COLL_TYPE_COUNT]; /* Each leads to a run that ends at SIZE_MAX. */
    struct tutti_hierarchy *hierarchy;  /* NULL where every call goes flat. */
    struct tutti_layout    *layout; /* NULL on one machine, or if no machine has several ranks. */
    TAILQ_ENTRY(ucc_team) busy_entry, entry;

    uint64_t           id;
    tutti_member_t    *members;
    uint64_t          *eps;
    bool               one_machine;
    bool               detour;           /* Some member was jammed when it was made. */
    uint32_t           direct, messages; /* Masks of the context's transports. */
    tutti_transport_t *service;
    tutti_team_tl_t   *tls; /* By transport. */
    tutti_route_t     *route_table;
    uint32_t           channel, channels; /* Ours: a power of two of them, aligned to that. */

    /* On one machine, every member's pulse and recorder. Else these are NULL, and ours lie below.
     */
    tutti_segment_t   segment;
    tutti_pool_t     *pool; /* Rank 0's, where the segment is a piece of that. */
    uint32_t          pool_page;
    tutti_pulse_t    *pulses;
    tutti_recorder_t *recorders;
    tutti_notice_t   *notice; /* Shared there too, and else `own_notice`. */
    tutti_notice_t    own_notice;
    tutti_pulse_t     own_pulse;
    tutti_recorder_t  own_recorder;

    ucc_team_h subteams[TUTTI_SUBTEAMS]; /* The hierarchy's. Only a leader has both. */

    struct tutti_setup *setup; /* While it is being made. */
    tutti_exchange_t    exchange;
    void               *sequence; /* A tree. */
    uint64_t            splits;   /* Calls of ucc_team_create_from_parent on it. */

    uint32_t     dead_rank; /* The first member that it has lost, */
    tutti_loss_t loss;      /* and how. */
    bool         inner;     /* A subteam. The whole team speaks for it. */
    bool         aborted;   /* By this rank. */
    bool         untidy;    /* Messages that nobody will receive may have been sent to it. */
    bool         destroyed; /* By the caller. */
    uint64_t    *failed;    /* Failed calls, whose messages may still arrive. */
    size_t       n_failed;

    tutti_label_t *label; /* NULL until the client names the team. */

    bool                 roots_are_endpoints; /* Of the context. See open_mpi.h. */
    ucc_post_ordering_t  ordering;
    ucc_ep_range_type_t  ep_range;
    ucc_coll_sync_type_t sync_type;
    uint64_t             outstanding_colls;
    ucc_mem_map_params_t mem_params;
};

static inline void tutti_team_wake(ucc_team_h team)
{
    if (!team->busy) {
        team->busy = true;
        TAILQ_INSERT_TAIL(&team->context->busy, team, busy_entry);
    }
}

static inline const tutti_address_t *tutti_team_address(ucc_team_h team, uint32_t rank)
{
    return team->members[rank].proc->address;
}

/* The calls below are made under the context's lock. */

/* A team with room for `size` members, none of them set. */
ucc_team_h tutti_team_new(ucc_context_h context, uint32_t size);

/* Starts a team of some of `parent`'s ranks, among them ours. It is made as progress goes on, until
 * its `status` says otherwise. `purpose` tells apart one parent's teams of the same members. */
ucc_status_t tutti_team_create_sub(ucc_team_h parent, const uint32_t *ranks, uint32_t size,
                                   uint64_t purpose, ucc_team_h *team);

/* Ends the caller's hold on a team that runs no call. */
void tutti_team_retire(ucc_team_h team);

/* Frees a destroyed team's remains once its last request is gone. */
void tutti_team_collect(ucc_team_h team);

/* Logs why `caller` cannot use the team, and returns the status. */
ucc_status_t tutti_team_refuse(ucc_team_h team, const char *caller);

/* Frees the retiring teams that nothing needs any more. */
void tutti_teams_reap(ucc_context_h context);

/* The context is ending. The first call comes before its transports go, and the second after. */
void tutti_teams_end(ucc_context_h context);
void tutti_teams_free(ucc_context_h context);

#endif
