/* Checks the arguments of collectives and messages, and turns them into ops. */
#include "nccl/group.h"

#include <stdlib.h>
#include <string.h>

#define CALL_COPY_TAG 1 /* The program's own messages have 0. */

static const struct {
    ucc_datatype_t datatype;
    size_t         bytes;
} call_types[ncclNumTypes] = {
    [ncclInt8]       = {UCC_DT_INT8, 1},
    [ncclUint8]      = {UCC_DT_UINT8, 1},
    [ncclInt32]      = {UCC_DT_INT32, 4},
    [ncclUint32]     = {UCC_DT_UINT32, 4},
    [ncclInt64]      = {UCC_DT_INT64, 8},
    [ncclUint64]     = {UCC_DT_UINT64, 8},
    [ncclFloat16]    = {UCC_DT_FLOAT16, 2},
    [ncclFloat32]    = {UCC_DT_FLOAT32, 4},
    [ncclFloat64]    = {UCC_DT_FLOAT64, 8},
    [ncclBfloat16]   = {UCC_DT_BFLOAT16, 2},
    [ncclFloat8e4m3] = {TUTTI_DT_FLOAT8_E4M3, 1},
    [ncclFloat8e5m2] = {TUTTI_DT_FLOAT8_E5M2, 1},
};

static const ucc_reduction_op_t call_operations[ncclNumOps] = {
    [ncclSum] = UCC_OP_SUM, [ncclProd] = UCC_OP_PROD, [ncclMax] = UCC_OP_MAX,
    [ncclMin] = UCC_OP_MIN, [ncclAvg] = UCC_OP_AVG,
};

typedef enum {
    CALL_REDUCES     = 1 << 0,
    CALL_SRC_FOR_ALL = 1 << 1, /* The buffer has `count` elements for each rank. */
    CALL_DST_FOR_ALL = 1 << 2,
    CALL_SRC_AT_ROOT = 1 << 3, /* Other ranks have no such buffer. */
    CALL_DST_AT_ROOT = 1 << 4
} call_trait_t;

typedef struct call {
    const char     *name;
    op_kind_t       kind;
    ucc_coll_type_t collective;
    unsigned        traits;
    void           *src, *dst;
    size_t          count;
    ncclDataType_t  type;
    ncclRedOp_t     operation;
    int             root; /* Or the peer. */
} call_t;

static ucc_status_t call_check_type(const char *name, ncclDataType_t type)
{
    if ((unsigned)type >= ncclNumTypes)
        return tutti_fail(ERROR_ARGUMENT, "%s: %d is no datatype", name, (int)type);
    return UCC_OK;
}

static scalar_t *call_find_scalar(const comm_t *comm, const char *name, ncclRedOp_t operation)
{
    const unsigned index = (unsigned)operation - ncclNumOps;
    if (index < comm->n_scalars && comm->scalars[index].bytes)
        return &comm->scalars[index];
    tutti_fail(ERROR_ARGUMENT, "%s: %d is no operation that was made on this communicator", name,
               (int)operation);
    return NULL;
}

static ucc_status_t call_read_operation(const comm_t *comm, const call_t *call, op_t *op)
{
    if ((unsigned)call->operation < ncclNumOps) {
        op->args.op = call_operations[call->operation];
        return UCC_OK;
    }
    const scalar_t *scalar = call_find_scalar(comm, call->name, call->operation);
    if (!scalar)
        return ERROR_ARGUMENT;
    if (scalar->type != call->type)
        return tutti_fail(ERROR_ARGUMENT, "%s: the operation was made for another datatype",
                          call->name);
    op->args.op = UCC_OP_SUM;
    op->scalar  = *scalar;
    return UCC_OK;
}

static ucc_status_t call_read(const comm_t *comm, const call_t *call, op_t *op)
{
    const unsigned traits  = call->traits;
    const bool     is_root = (uint32_t)call->root == comm->rank;
    ucc_status_t   status  = call_check_type(call->name, call->type);
    if (status != UCC_OK)
        return status;
    if ((uint32_t)call->root >= comm->size)
        return tutti_fail(ERROR_ARGUMENT, "%s: there is no rank %d among %u", call->name,
                          call->root, comm->size);
    if (call->count > PTRDIFF_MAX / sizeof(uint64_t) / comm->size)
        return tutti_fail(ERROR_ARGUMENT, "%s: a count of %zu overflows", call->name, call->count);
    if (call->count && ((!call->src && (is_root || !(traits & CALL_SRC_AT_ROOT))) ||
                        (!call->dst && (is_root || !(traits & CALL_DST_AT_ROOT)))))
        return tutti_fail(ERROR_ARGUMENT, "%s: a buffer is NULL", call->name);

    ucc_coll_args_t *args = &op->args;
    args->coll_type       = call->collective;
    args->src.info        = (ucc_coll_buffer_info_t){
               call->src, call->count * (traits & CALL_SRC_FOR_ALL ? comm->size : 1),
               call_types[call->type].datatype, UCC_MEMORY_TYPE_UNKNOWN};
    args->dst.info = (ucc_coll_buffer_info_t){
        call->dst, call->count * (traits & CALL_DST_FOR_ALL ? comm->size : 1),
        call_types[call->type].datatype, UCC_MEMORY_TYPE_UNKNOWN};
    op->src_bytes = args->src.info.count * call_types[call->type].bytes;
    args->root    = (uint64_t)call->root;
    if (call->collective == UCC_COLL_TYPE_BCAST && !is_root) /* UCC's has one buffer. */
        args->src.info.buffer = call->dst;
    return traits & CALL_REDUCES ? call_read_operation(comm, call, op) : UCC_OK;
}

/* A broadcast's root gets its own copy by a message to itself. */
static ncclResult_t call_add_copy(comm_t *comm, op_t op, void *dst)
{
    op.kind                   = OP_SEND;
    op.tag                    = CALL_COPY_TAG;
    const ncclResult_t result = group_add(comm, &op, NULL);
    op.kind                   = OP_RECV;
    op.args.src.info.buffer   = dst;
    return result == ncclSuccess ? group_add(comm, &op, NULL) : result;
}

/* A call without elements needs no partner, and is dropped. */
static ncclResult_t call_make(comm_t *comm, void *stream, const call_t *call)
{
    op_t op = {.kind = call->kind, .name = call->name, .stream = stream};
    ncclGroupStart();
    ncclResult_t result = comm_check(comm, call->name);
    if (result == ncclSuccess)
        result = error_result(call_read(comm, call, &op));
    if (result == ncclSuccess && call->count)
        result = group_add(comm, &op, NULL);
    if (result == ncclSuccess && call->count && call->collective == UCC_COLL_TYPE_BCAST &&
        op.args.src.info.buffer != call->dst)
        result = call_add_copy(comm, op, call->dst);
    return group_end(result);
}

/* Of a call's config, only the event has an effect that a program can depend on. */
static ncclResult_t call_configured(comm_t *comm, void *stream, const ncclCallConfig_t *config,
                                    const call_t *call)
{
    const bool wants_event = config && config->size >= sizeof(*config) && config->launched_event;
    return wants_event ? group_refuse("launchCompletionEvent") : call_make(comm, stream, call);
}

/* Defines a collective and its ...Config form. The last arguments are its own parameters. */
#define CALL_DEFINE(name, collective, traits, operation, root, ...)                              \
    NCCL_DEFINE(name, void *src, void *dst, size_t count, ncclDataType_t type, __VA_ARGS__,      \
                void *stream)                                                                    \
    {                                                                                            \
        return call_make(comm, stream,                                                           \
                         CALL_OF(OP_COLLECTIVE, collective, traits, src, dst, operation, root)); \
    }                                                                                            \
    NCCL_DEFINE(name##Config, void *src, void *dst, size_t count, ncclDataType_t type,           \
                __VA_ARGS__, void *stream, const ncclCallConfig_t *config)                       \
    {                                                                                            \
        return call_configured(                                                                  \
            comm, stream, config,                                                                \
            CALL_OF(OP_COLLECTIVE, collective, traits, src, dst, operation, root));              \
    }
#define CALL_OF(kind, collective, traits, src, dst, operation, root)                               \
    &(call_t)                                                                                      \
    {                                                                                              \
        __func__, kind, UCC_COLL_TYPE_##collective, traits, src, dst, count, type, operation, root \
    }

CALL_DEFINE(ncclAllReduce, ALLREDUCE, CALL_REDUCES, op, 0, ncclRedOp_t op, ncclComm_t comm)
CALL_DEFINE(ncclReduce, REDUCE, CALL_REDUCES | CALL_DST_AT_ROOT, op, root, ncclRedOp_t op, int root,
            ncclComm_t comm)
CALL_DEFINE(ncclReduceScatter, REDUCE_SCATTER, CALL_REDUCES | CALL_SRC_FOR_ALL, op, 0,
            ncclRedOp_t op, ncclComm_t comm)
CALL_DEFINE(ncclBroadcast, BCAST, CALL_SRC_AT_ROOT, ncclSum, root, int root, ncclComm_t comm)
CALL_DEFINE(ncclAllGather, ALLGATHER, CALL_DST_FOR_ALL, ncclSum, 0, ncclComm_t comm)
CALL_DEFINE(ncclAlltoAll, ALLTOALL, CALL_SRC_FOR_ALL | CALL_DST_FOR_ALL, ncclSum, 0,
            ncclComm_t comm)
CALL_DEFINE(ncclGather, GATHER, CALL_DST_FOR_ALL | CALL_DST_AT_ROOT, ncclSum, root, int root,
            ncclComm_t comm)
CALL_DEFINE(ncclScatter, SCATTER, CALL_SRC_FOR_ALL | CALL_SRC_AT_ROOT, ncclSum, root, int root,
            ncclComm_t comm)

NCCL_DEFINE(ncclBcast, void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
            void *stream)
{
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

NCCL_DEFINE(ncclSend, void *src, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
            void *stream)
{
    return call_make(comm, stream, CALL_OF(OP_SEND, BCAST, 0, src, src, ncclSum, peer));
}

NCCL_DEFINE(ncclRecv, void *dst, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
            void *stream)
{
    return call_make(comm, stream, CALL_OF(OP_RECV, BCAST, 0, dst, dst, ncclSum, peer));
}

static scalar_t *call_spare_scalar(comm_t *comm)
{
    for (size_t i = 0; i < comm->n_scalars; i++) {
        if (!comm->scalars[i].bytes)
            return &comm->scalars[i];
    }
    scalar_t *scalars = reallocarray(comm->scalars, comm->n_scalars + 1, sizeof(*scalars));
    if (!scalars)
        return NULL;
    comm->scalars = scalars;
    return &scalars[comm->n_scalars++];
}

NCCL_DEFINE(ncclRedOpCreatePreMulSum, ncclRedOp_t *op, const void *scalar, ncclDataType_t type,
            ncclScalarResidence_t residence, ncclComm_t comm)
{
    if (!op || !scalar)
        return error_result(error_null(__func__));
    if (comm_check_handle(comm, __func__) != ncclSuccess)
        return ncclInvalidArgument;
    const ucc_status_t status = call_check_type(__func__, type);
    if (status != UCC_OK)
        return error_result(status);
    if ((unsigned)residence > ncclScalarHostImmediate)
        return error_result(
            tutti_fail(ERROR_ARGUMENT, "%s: %d is no residence", __func__, (int)residence));
    scalar_t *made = call_spare_scalar(comm);
    if (!made)
        return error_result(error_no_memory("an operation"));
    *made = (scalar_t){.bytes = call_types[type].bytes, .type = type};
    if (residence == ncclScalarDevice)
        made->address = scalar;
    else
        memcpy(&made->value, scalar, made->bytes);
    *op = (ncclRedOp_t)(ncclNumOps + (made - comm->scalars));
    return ncclSuccess;
}

NCCL_DEFINE(ncclRedOpDestroy, ncclRedOp_t op, ncclComm_t comm)
{
    if (comm_check_handle(comm, __func__) != ncclSuccess)
        return ncclInvalidArgument;
    scalar_t *scalar = call_find_scalar(comm, __func__, op);
    if (!scalar)
        return error_result(ERROR_ARGUMENT);
    scalar->bytes = 0;
    return ncclSuccess;
}
