#include "core/coll/open_mpi.h"

#include "core/coll/args.h"
#include "core/coll/request.h"
#include "core/mem/buffers.h"
#include "core/objects/setup.h"

#include <string.h>

/* Up to here UCC's tree has one level, so that a gather or a scatter takes counts that differ. */
#define OPEN_MPI_FLAT_RANKS 4

/* The map's context is the communicator. Open MPI's handles are pointers. */
bool tutti_open_mpi_spans_jobs(const ucc_team_params_t *params)
{
    if (!(params->mask & UCC_TEAM_PARAM_FIELD_EP_MAP) || params->ep_map.type != UCC_EP_MAP_CB)
        return false;
    const void *glue    = (const void *)params->ep_map.cb.cb;
    const int  *dynamic = tutti_open_mpi_symbol(glue, "ompi_comm_num_dyncomm");
    if (dynamic && !*dynamic) /* That spares most jobs a comparison that is quadratic. */
        return false;

    int (*comm_group)(void *, void **) = tutti_open_mpi_symbol(glue, "PMPI_Comm_group");
    int (*difference)(void *, void *, void **) =
        tutti_open_mpi_symbol(glue, "PMPI_Group_difference");
    int (*group_size)(void *, int *) = tutti_open_mpi_symbol(glue, "PMPI_Group_size");
    int (*group_free)(void **)       = tutti_open_mpi_symbol(glue, "PMPI_Group_free");
    /* A program may have its own copy of ompi_mpi_comm_world. This points at the one in use. */
    void *const *world = tutti_open_mpi_symbol(glue, "ompi_mpi_comm_world_addr");
    void        *members, *job, *strangers;
    int          count = 0;
    if (!world || !comm_group || !difference || !group_size || !group_free)
        return false;
    /* An error in these goes to MPI's handler. */
    comm_group(params->ep_map.cb.cb_ctx, &members);
    comm_group(*world, &job);
    difference(members, job, &strangers);
    group_size(strangers, &count);
    group_free(&strangers);
    group_free(&job);
    group_free(&members);
    return count > 0;
}

/* TUTTI_SETUP_COMPARE judges only the members' addresses, so all of them fail it alike. */
bool tutti_open_mpi_is_hollow(ucc_team_h team)
{
    return tutti_under_open_mpi(team->context) && team->status < 0 && team->setup &&
           team->setup->step == TUTTI_SETUP_COMPARE && team->dead_rank == TUTTI_NO_RANK;
}

bool tutti_open_mpi_is_shmem(ucc_context_h context)
{
    return tutti_under_open_mpi(context) &&
           strcmp(context->lib->variables.prefix, "OSHMEM_UCC_") == 0;
}

bool tutti_under_mpi(ucc_context_h context)
{
    return tutti_under_open_mpi(context) ||
           memcmp(context->lib->variables.prefix, "MPI_UCC_", sizeof("MPI_UCC_")) == 0;
}

uint64_t tutti_open_mpi_root(ucc_team_h team, uint64_t pe)
{
    for (uint32_t rank = 0; rank < team->size && pe < team->context->n_endpoints; rank++)
        if (team->members[rank].proc == team->context->endpoints[pe])
            return rank;
    return pe;
}

static bool open_mpi_is_tuned(ucc_context_h context, ucc_coll_type_t type)
{
    for (unsigned i = 0; i < context->n_transports; i++) {
        const tutti_tune_t *tune = context->transports[i].tune;
        for (size_t rule = 0; rule < tune->count; rule++)
            if (tune->rules[rule].coll_type == type)
                return true;
    }
    return false;
}

/* Runs a gather as a gatherv, or a scatter as a scatterv, in which each pair has its own count. */
static ucc_status_t open_mpi_vary(tutti_request_t *request)
{
    tutti_call_t   *call    = &request->call;
    const bool      gathers = call->type == UCC_COLL_TYPE_GATHER;
    tutti_buffer_t *all     = gathers ? &call->dst : &call->src;

    call->type = gathers ? UCC_COLL_TYPE_GATHERV : UCC_COLL_TYPE_SCATTERV;
    if (!all->blocks)
        return UCC_OK;
    tutti_span_t *spans = tutti_args_spans(request, all);
    if (!spans)
        return UCC_ERR_NO_MEMORY;
    for (uint32_t rank = 0; rank < call->size; rank++)
        spans[rank] = (tutti_span_t){(ptrdiff_t)(rank * all->block_bytes), all->block_bytes};
    all->spans       = spans;
    all->block_bytes = 0;
    return UCC_OK;
}

/* Deals with a block that this rank sends to itself, into more room than it needs. */
static ucc_status_t open_mpi_fit_own_block(tutti_request_t *request)
{
    tutti_call_t *call = &request->call;
    if (!(call->type & TUTTI_COLLS_WITH_ROOM) || !call->src.blocks || !call->dst.blocks)
        return UCC_OK;
    const uint32_t to   = call->dst.blocks > 1 ? call->rank : 0;
    const size_t   sent = tutti_block_bytes(&call->src, call->src.blocks > 1 ? call->rank : 0);
    const size_t   room = tutti_block_bytes(&call->dst, to);
    if (sent >= room)
        return UCC_OK;
    if (call->type & TUTTI_COLLS_PRIVATE_COUNTS) {
        if (call->dst.spans)
            tutti_args_spans(request, &call->dst)[to].bytes = sent;
        else
            call->dst.block_bytes = sent;
        return UCC_OK;
    }
    if (call->type == UCC_COLL_TYPE_SCATTER) {
        call->dst.block_bytes = sent;
        return UCC_OK;
    }
    /* The peers expect the whole room, so the call runs in place. */
    const tutti_buffer_t from = call->src;
    call->src                 = (tutti_buffer_t){.base        = tutti_block_at(&call->dst, to),
                                                 .block_bytes = room,
                                                 .blocks      = 1,
                                                 .mem_type    = call->dst.mem_type};
    call->in_place            = true;
    return tutti_packing_add_copy(&request->packing, &from, &call->src, false);
}

ucc_status_t tutti_open_mpi_adapt(tutti_request_t *request)
{
    tutti_call_t *call   = &request->call;
    ucc_status_t  status = UCC_OK;

    if ((call->type & (UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_SCATTER)) &&
        call->size <= OPEN_MPI_FLAT_RANKS && !open_mpi_is_tuned(request->team->context, call->type))
        status = open_mpi_vary(request);
    call->dst_is_room = call->type & TUTTI_COLLS_PRIVATE_COUNTS;
    if (status != UCC_OK || (status = open_mpi_fit_own_block(request)) != UCC_OK ||
        !tutti_buffers_clash(call))
        return status;
    const tutti_buffer_t from = call->src;
    return tutti_packing_add_copy(&request->packing, &from, &call->src, true);
}
