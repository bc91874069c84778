/* The ABI of NCCL 2.28's host calls. Programs use NCCL's own header, so this one is not installed.
 */
#ifndef TUTTI_NCCL_INTERFACE_H
#define TUTTI_NCCL_INTERFACE_H

#include <stddef.h>

#define NCCL_VERSION_CODE   22809
#define NCCL_CONFIG_MAGIC   0xcafebeefU
#define NCCL_SPLIT_NOCOLOR  (-1)
#define NCCL_SHRINK_ABORT   1
#define NCCL_UNIQUE_ID_SIZE 128

typedef struct comm *ncclComm_t;

typedef struct {
    char bytes[NCCL_UNIQUE_ID_SIZE];
} ncclUniqueId;

/* `size` says how many fields a program's version has. Those that we skip tune NCCL itself. */
typedef struct {
    size_t      size;
    unsigned    magic, version;
    int         blocking; /* Negative where it is not set. */
    int         tuning[7];
    const char *name;
} ncclConfig_t;

typedef struct {
    size_t size;
    char   tuning[56];
    void  *launched_event;
} ncclCallConfig_t;

typedef enum {
    ncclSuccess,
    ncclUnhandledCudaError,
    ncclSystemError,
    ncclInternalError,
    ncclInvalidArgument,
    ncclInvalidUsage,
    ncclRemoteError,
    ncclInProgress
} ncclResult_t;

/* Values from ncclNumOps on are made by ncclRedOpCreatePreMulSum. */
typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps } ncclRedOp_t;

typedef enum { ncclScalarDevice, ncclScalarHostImmediate } ncclScalarResidence_t;

typedef enum {
    ncclInt8,
    ncclUint8,
    ncclInt32,
    ncclUint32,
    ncclInt64,
    ncclUint64,
    ncclFloat16,
    ncclFloat32,
    ncclFloat64,
    ncclBfloat16,
    ncclFloat8e4m3,
    ncclFloat8e5m2,
    ncclNumTypes
} ncclDataType_t;

#pragma GCC visibility push(default)

/* ---- error.c ---- */
const char *ncclGetErrorString(ncclResult_t result);
const char *ncclGetLastError(ncclComm_t comm);

/* ---- create.c ---- */
ncclResult_t ncclGetVersion(int *version);
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    const ncclConfig_t *config);
ncclResult_t ncclCommInitRankScalable(ncclComm_t *made, int size, int rank, int n_ids,
                                      const ncclUniqueId *ids, const ncclConfig_t *config);
ncclResult_t ncclCommInitAll(ncclComm_t *made, int size, const int *devices);
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made,
                           const ncclConfig_t *config);
ncclResult_t ncclCommShrink(ncclComm_t comm, const int *excluded, int n_excluded, ncclComm_t *made,
                            const ncclConfig_t *config, int flags);

/* ---- manage.c ---- */
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);
ncclResult_t ncclCommCount(ncclComm_t comm, int *size);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device);
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle);
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes, void **window,
                                    int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, void *window);

/* ---- device.c ---- */
ncclResult_t ncclMemAlloc(void **address, size_t bytes);
ncclResult_t ncclMemFree(void *address);

/* ---- group.c ---- */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
ncclResult_t ncclGroupSimulateEnd(void *estimate);

/* ---- calls.c ---- */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, const void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

#pragma GCC visibility pop

/* Declares a call that no other file uses, and starts its definition. */
#define NCCL_DEFINE(name, ...)                                             \
    __attribute__((visibility("default"))) ncclResult_t name(__VA_ARGS__); \
    ncclResult_t                                        name(__VA_ARGS__)

#endif
