/* A team of TL MLX5: how it comes to have multicast, and the calls that it runs. */
#ifndef TUTTI_MLX5_TEAM_H
#define TUTTI_MLX5_TEAM_H

#include "components/tl/mlx5/protocol.h"

typedef struct mlx5_settings {
    const char *net_devices;
    const char *udp_interface;
    unsigned    udp_port;
    size_t      window;
    double      join_timeout;
    bool        force;
    bool        enable, bcast, allgather;
    const char *net_device; /* UCC's name for one port. */
} mlx5_settings_t;

typedef struct mlx5_context {
    ucc_context_h          core;
    const mlx5_settings_t *settings;
    mlx5_device_t         *device;
    unsigned               teams;
    /* What its teams have found of the network so far. One that had multicast settles it. */
    enum { MLX5_UNTRIED, MLX5_DELIVERS, MLX5_DELIVERS_NOTHING } network;
} mlx5_context_t;

/* What a member tells the others about itself. */
typedef struct mlx5_hello {
    uint64_t address;
    uint32_t payload_bytes, window;
    uint32_t gate_faults;
    uint8_t  joined, force, bcast, allgather;
} mlx5_hello_t;

typedef struct mlx5_team {
    mlx5_context_t               *context;
    const tutti_tl_team_params_t *params;
    mlx5_wire_t                  *wire;
    mlx5_protocol_t               protocol;
    bool                          force, bcast, allgather; /* On all members. */
    /* For bcast and for allgather, a bit for each power of two of bytes. */
    struct {
        uint64_t weighed, wins;
    } sizes[2];

    enum { MLX5_NEW, MLX5_JOINING, MLX5_GREETING, MLX5_PROBING, MLX5_VOTING } stage;
    double       deadline, probe_at, probe_pause;
    mlx5_hello_t hello, *hellos;
    uint8_t      vote, *votes;
    uint64_t    *members;

    /* An allreduce or a barrier first sums up the tree. */
    bool        summing;
    unsigned    summed; /* Children, in order. */
    const void *terms[1 + MLX5_CHILDREN];
    char       *sum;
} mlx5_team_t;

ucc_status_t mlx5_team_post(void *context, const tutti_tl_team_params_t *params, void **handle);
ucc_status_t mlx5_team_test(void *handle);
ucc_status_t mlx5_team_destroy(void *handle, bool force);

ucc_status_t mlx5_coll_post(void *handle, const tutti_call_t *call);
ucc_status_t mlx5_coll_test(void *handle, const tutti_call_t *call, bool *moved);
ucc_status_t mlx5_coll_abort(void *handle, const tutti_call_t *call);
unsigned     mlx5_coll_awaited(void *handle, uint32_t *ranks, unsigned most);

#endif
