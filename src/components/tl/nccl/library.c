/* Finds NCCL's functions, and puts a call into their terms. */
#include "components/tl/nccl/library.h"

#include <dlfcn.h>

#define LIBRARY_BYTES 1 /* ncclUint8 */

/* clang-format off */
#define LIBRARY_FUNCTIONS(X)                                                                       \
    X(ncclGetVersion) X(ncclGetErrorString) X(ncclGetUniqueId) X(ncclCommInitRankConfig)           \
    X(ncclCommGetAsyncError) X(ncclCommFinalize) X(ncclCommDestroy) X(ncclCommAbort)               \
    X(ncclGroupStart) X(ncclGroupEnd) X(ncclAllReduce) X(ncclReduce) X(ncclReduceScatter)          \
    X(ncclBroadcast) X(ncclAllGather) X(ncclSend) X(ncclRecv)
/* clang-format on */

/* Only our own library for NCCL programs depends on libucc. */
static bool library_is_ours(void *handle)
{
    return dlsym(handle, "tutti_describe");
}

/* Beside another NCCL, such as a preloaded one of ours, it must still call its own functions. But a
 * sanitizer ends the process that asks for that. */
static int library_binding(void)
{
    return dlsym(RTLD_DEFAULT, "ncclGetVersion") &&
                   !dlsym(RTLD_DEFAULT, "__sanitizer_print_stack_trace")
               ? RTLD_DEEPBIND
               : 0;
}

ucc_status_t library_load(const char *path, library_t *library)
{
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NODELETE | RTLD_NOLOAD);
    if (!handle && !(handle = dlopen(path, RTLD_LAZY | RTLD_NODELETE | library_binding())))
        return tutti_unusable("%s; UCC_TL_NCCL_LIBRARY names the file", dlerror());

    const bool  ours    = library_is_ours(handle);
    const char *missing = NULL;
#define LIBRARY_FIND(name)                                                  \
    if (!(library->name = (__typeof__(library->name))dlsym(handle, #name))) \
        missing = #name;
    LIBRARY_FUNCTIONS(LIBRARY_FIND)
    dlclose(handle);
    if (ours)
        return tutti_unusable("%s is Tutti's own; give NVIDIA's path in UCC_TL_NCCL_LIBRARY", path);
    return missing ? tutti_unusable("%s lacks %s, so it is no NCCL from 2.14 on", path, missing)
                   : UCC_OK;
}

/* -1 where NCCL has none. */
static int library_type(ucc_datatype_t datatype)
{
    static const ucc_datatype_t types[] = {
        UCC_DT_INT8,   UCC_DT_UINT8,   UCC_DT_INT32,   UCC_DT_UINT32,  UCC_DT_INT64,
        UCC_DT_UINT64, UCC_DT_FLOAT16, UCC_DT_FLOAT32, UCC_DT_FLOAT64, UCC_DT_BFLOAT16};
    int number = sizeof(types) / sizeof(*types) - 1;
    while (number >= 0 && types[number] != datatype)
        number--;
    return number;
}

static int library_op(ucc_reduction_op_t op)
{
    static const ucc_reduction_op_t ops[]  = {UCC_OP_SUM, UCC_OP_PROD, UCC_OP_MAX, UCC_OP_MIN,
                                              UCC_OP_AVG};
    int                             number = sizeof(ops) / sizeof(*ops) - 1;
    while (number >= 0 && ops[number] != op)
        number--;
    return number;
}

bool library_takes(const tutti_call_t *call)
{
    if (!call->bytes || call->src.spans || (call->type == UCC_COLL_TYPE_ALLTOALL && call->in_place))
        return false;
    return !call->reduction.run ||
           (library_type(call->reduction.datatype) >= 0 && library_op(call->reduction.op) >= 0);
}

static int library_alltoall(const library_t *library, const tutti_call_t *call, library_comm_t comm,
                            void *stream)
{
    const size_t bytes  = call->src.block_bytes;
    int          result = library->ncclGroupStart();
    if (result != LIBRARY_SUCCESS)
        return result;
    for (uint32_t peer = 0; peer < call->size && result == LIBRARY_SUCCESS; peer++) {
        result = library->ncclSend(tutti_block_at(&call->src, peer), bytes, LIBRARY_BYTES,
                                   (int)peer, comm, stream);
        if (result == LIBRARY_SUCCESS)
            result = library->ncclRecv(tutti_block_at(&call->dst, peer), bytes, LIBRARY_BYTES,
                                       (int)peer, comm, stream);
    }
    const int ended = library->ncclGroupEnd();
    return result == LIBRARY_SUCCESS ? ended : result;
}

static int library_reduction(const library_t *library, const tutti_call_t *call,
                             library_comm_t comm, void *stream)
{
    const void  *src   = call->src.base;
    void        *dst   = call->dst.blocks ? call->dst.base : NULL;
    const size_t count = call->src.block_bytes / call->reduction.element_bytes;
    const int    type = library_type(call->reduction.datatype), op = library_op(call->reduction.op);
    if (call->type == UCC_COLL_TYPE_ALLREDUCE)
        return library->ncclAllReduce(src, dst, count, type, op, comm, stream);
    if (call->type == UCC_COLL_TYPE_REDUCE)
        return library->ncclReduce(src, dst, count, type, op, (int)call->root, comm, stream);
    return library->ncclReduceScatter(src, dst, count, type, op, comm, stream);
}

int library_enqueue(const library_t *library, const tutti_call_t *call, library_comm_t comm,
                    void *stream)
{
    if (call->reduction.run)
        return library_reduction(library, call, comm, stream);
    if (call->type == UCC_COLL_TYPE_ALLTOALL)
        return library_alltoall(library, call, comm, stream);
    if (call->type == UCC_COLL_TYPE_BCAST)
        return library->ncclBroadcast(call->src.base, call->dst.base, call->bytes, LIBRARY_BYTES,
                                      (int)call->root, comm, stream);
    return library->ncclAllGather(call->src.base, call->dst.base, call->src.block_bytes,
                                  LIBRARY_BYTES, comm, stream);
}
