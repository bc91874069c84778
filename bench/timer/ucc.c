/* The contender that calls the UCC API: Tutti or UCC, whichever the loader finds. */
#include "common/session.h"
#include "contender.h"

#include <ucc/api/tutti_ext.h>

#include <dlfcn.h>
#include <sys/param.h>

enum { API_PIPELINE_CALLS = 8, API_MOST_CALLS = 1 << 15 };

static session_t      api_session;
static ucc_coll_req_h api_open_calls[API_MOST_CALLS];
static size_t         api_n_open;

/* NULL in UCC. */
static __typeof__(tutti_send_init) *api_send_init, *api_recv_init;

static __typeof__(tutti_mem_alloc) *api_mem_alloc;
static __typeof__(tutti_mem_free)  *api_mem_free;
static char *api_private[2]; /* The call's own buffers, while it has mappable ones. */
static bool  api_is_mappable;

static void api_open(board_t *board)
{
    api_session              = session_open(board_oob(board), board->crowded, NULL);
    *(void **)&api_send_init = dlsym(RTLD_DEFAULT, "tutti_send_init");
    *(void **)&api_recv_init = dlsym(RTLD_DEFAULT, "tutti_recv_init");
    *(void **)&api_mem_alloc = dlsym(RTLD_DEFAULT, "tutti_mem_alloc");
    *(void **)&api_mem_free  = dlsym(RTLD_DEFAULT, "tutti_mem_free");
}

static void api_close(void)
{
    session_close(&api_session);
}

static void api_make_mappable(call_t *call)
{
    for (int side = 0; side < 2; side++) {
        buffer_t *buffer = side ? &call->dst : &call->src;
        void     *memory = NULL;
        session_require("tutti_mem_alloc", api_mem_alloc ? api_mem_alloc(buffer->bytes, &memory)
                                                         : UCC_ERR_NOT_SUPPORTED);
        api_private[side] = buffer->data;
        buffer->data      = memory;
    }
    api_is_mappable = true;
    call_describe(call);
}

static void api_release(call_t *call)
{
    for (int side = 0; side < 2 && api_is_mappable; side++) {
        buffer_t *buffer = side ? &call->dst : &call->src;
        api_mem_free(buffer->data);
        buffer->data = api_private[side];
    }
    api_is_mappable = false;
}

static void api_adopt(call_t *call, style_t style)
{
    const call_collective_t *collective = call->shape.collective;
    ucc_coll_args_t         *args       = &call->args;
    if (style == STYLE_MAPPABLE)
        api_make_mappable(call);
    if (style != STYLE_UNKNOWN)
        return;
    *(collective->src == CALL_BLOCKS_V ? &args->src.info_v.mem_type : &args->src.info.mem_type) =
        UCC_MEMORY_TYPE_UNKNOWN;
    *(collective->dst == CALL_BLOCKS_V ? &args->dst.info_v.mem_type : &args->dst.info.mem_type) =
        UCC_MEMORY_TYPE_UNKNOWN;
}

static ucc_status_t api_start(ucc_coll_args_t args)
{
    ucc_coll_req_h    *request = &api_open_calls[api_n_open];
    const ucc_status_t status  = ucc_collective_init(&args, request, api_session.team);
    api_n_open += status == UCC_OK;
    return status == UCC_OK ? MIN(ucc_collective_post(*request), UCC_OK) : status;
}

static ucc_status_t api_finish(void)
{
    ucc_status_t worst = UCC_OK;
    for (size_t i = 0; i < api_n_open; i++) {
        const ucc_status_t status = session_wait(&api_session, api_open_calls[i]);
        worst                     = MIN(worst, status);
        ucc_collective_finalize(api_open_calls[i]);
    }
    api_n_open = 0;
    return worst;
}

static void api_settle(void)
{
    session_require("an open call", api_finish());
}

static ucc_status_t api_behind(const call_t *call)
{
    float              value  = 0;
    ucc_coll_args_t    small  = {.mask      = UCC_COLL_ARGS_FIELD_FLAGS,
                                 .flags     = UCC_COLL_ARGS_FLAG_IN_PLACE,
                                 .coll_type = UCC_COLL_TYPE_ALLREDUCE,
                                 .dst.info  = {&value, 1, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST}};
    const ucc_status_t status = api_start(call->args);
    return status == UCC_OK ? session_run(&api_session, &small, false) : status;
}

static ucc_status_t api_in_pieces(const call_t *call, size_t pieces, bool tagged)
{
    const size_t count  = call->shape.block;
    ucc_status_t status = UCC_OK;
    if (pieces > API_MOST_CALLS ||
        !(call->args.coll_type & (UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_BCAST)))
        return UCC_ERR_NOT_SUPPORTED;
    for (size_t i = 0; i < pieces && status == UCC_OK; i++) {
        const size_t    first = count * i / pieces, offset = first * call->shape.type->bytes;
        ucc_coll_args_t args = call->args;
        args.mask |= tagged ? UCC_COLL_ARGS_FIELD_TAG : 0;
        args.tag            = (uint16_t)i;
        args.src.info.count = args.dst.info.count = count * (i + 1) / pieces - first;
        args.src.info.buffer                      = (char *)args.src.info.buffer + offset;
        args.dst.info.buffer = args.dst.info.buffer ? (char *)args.dst.info.buffer + offset : NULL;
        status               = api_start(args);
    }
    return status == UCC_OK ? api_finish() : status;
}

static ucc_status_t api_ping_pong(const call_t *call)
{
    const tutti_transfer_args_t args = {
        .buffer = call->src.data, .bytes = call->src.bytes, .rank = !call->rank};
    ucc_status_t   status = api_send_init ? UCC_OK : UCC_ERR_NOT_SUPPORTED;
    ucc_coll_req_h request;
    for (int sender = 0; sender < 2 && call->rank < 2 && status == UCC_OK; sender++) {
        status = (call->rank == sender ? api_send_init : api_recv_init)(&args, &request,
                                                                        api_session.team);
        if (status == UCC_OK) {
            status = session_complete(&api_session, request, false);
            ucc_collective_finalize(request);
        }
    }
    return status;
}

static const char *api_run(call_t *call, style_t style)
{
    ucc_coll_args_t args   = call->args; /* UCC writes the type it detects into its argument. */
    ucc_status_t    status = UCC_OK;
    if (style < STYLE_BEHIND)
        status = session_run(&api_session, &args, style_triggers(style));
    else if (style == STYLE_BEHIND)
        status = api_behind(call);
    else if (style == STYLE_PINGPONG)
        status = api_ping_pong(call);
    else if (style == STYLE_TEAM)
        session_team_destroy(&api_session, session_team_create(&api_session));
    else
        status =
            api_in_pieces(call, style == STYLE_PIPELINE ? API_PIPELINE_CALLS : call->shape.block,
                          style == STYLE_CROWD_TAGGED);
    return status == UCC_OK ? NULL : ucc_status_string(status);
}

static void api_progress(void)
{
    ucc_context_progress(api_session.context);
}

static const char *api_served_by(size_t calls)
{
    Dl_info info;
    (void)calls;
    return dladdr(dlsym(RTLD_NEXT, "ucc_collective_post"), &info) ? info.dli_fname : NULL;
}

const contender_t contender = {.open      = api_open,
                               .close     = api_close,
                               .adopt     = api_adopt,
                               .release   = api_release,
                               .run       = api_run,
                               .settle    = api_settle,
                               .progress  = api_progress,
                               .served_by = api_served_by};
