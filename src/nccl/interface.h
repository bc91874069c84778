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
const char            *ncclGetErrorString(ncclResult_t result);
const char            *ncclGetLastError(ncclComm_t comm);
ncclResult_t           ncclGroupStart(void);
ncclResult_t           ncclCommRevoke(ncclComm_t comm, int flags);
#pragma GCC visibility pop

/* Declares any other call, and starts its definition. */
#define NCCL_DEFINE(name, ...)                                             \
    __attribute__((visibility("default"))) ncclResult_t name(__VA_ARGS__); \
    ncclResult_t                                        name(__VA_ARGS__)

#endif
