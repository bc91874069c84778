/* The symbols of NCCL 2.32 beyond the host calls of 2.28.
 *
 * Even those that only refuse must be here: a program that names one would not start, or would
 * hand one of our communicators to NCCL's own. */
#include "nccl/comm.h"

/* Of a call's config, only the event has an effect that a program can depend on. */
typedef struct {
    size_t size;
    char   tuning[56];
    void  *launched_event;
} extra_config_t;

static ncclResult_t extra_refuse(const char *what)
{
    ncclGroupStart();
    return group_end(error_result(tutti_fail(ERROR_USAGE, "Tutti does not have %s", what)));
}

#define EXTRA_EXPORT(name, ...)                  \
    TUTTI_EXPORT ncclResult_t name(__VA_ARGS__); \
    ncclResult_t              name(__VA_ARGS__)

#define EXTRA_CONFIGURED(name, arguments, ...)                                          \
    EXTRA_EXPORT(name##Config, void *src, void *dst, size_t count, ncclDataType_t type, \
                 __VA_ARGS__, void *stream, const extra_config_t *config)               \
    {                                                                                   \
        return config && config->size >= sizeof(*config) && config->launched_event      \
                   ? extra_refuse("launchCompletionEvent")                              \
                   : name arguments;                                                    \
    }

EXTRA_CONFIGURED(ncclAllReduce, (src, dst, count, type, op, comm, stream), ncclRedOp_t op,
                 ncclComm_t comm)
EXTRA_CONFIGURED(ncclReduceScatter, (src, dst, count, type, op, comm, stream), ncclRedOp_t op,
                 ncclComm_t comm)
EXTRA_CONFIGURED(ncclReduce, (src, dst, count, type, op, root, comm, stream), ncclRedOp_t op,
                 int root, ncclComm_t comm)
EXTRA_CONFIGURED(ncclBroadcast, (src, dst, count, type, root, comm, stream), int root,
                 ncclComm_t comm)
EXTRA_CONFIGURED(ncclGather, (src, dst, count, type, root, comm, stream), int root, ncclComm_t comm)
EXTRA_CONFIGURED(ncclScatter, (src, dst, count, type, root, comm, stream), int root,
                 ncclComm_t comm)
EXTRA_CONFIGURED(ncclAllGather, (src, dst, count, type, comm, stream), ncclComm_t comm)
EXTRA_CONFIGURED(ncclAlltoAll, (src, dst, count, type, comm, stream), ncclComm_t comm)

/* The caller removes its own arguments from the stack, so these need not name any. */
#define EXTRA_REFUSED_AS(type, answer, name) \
    TUTTI_EXPORT type name(void);            \
    type              name(void)             \
    {                                        \
        extra_refuse(#name);                 \
        return answer;                       \
    }
#define EXTRA_REFUSED(name) EXTRA_REFUSED_AS(ncclResult_t, ncclInvalidUsage, name)

typedef struct {
    int size, rank, stride;
} extra_team_t;

/* clang-format off */
EXTRA_REFUSED(ncclCommGetUniqueId) EXTRA_REFUSED(ncclCommGrow)
EXTRA_REFUSED(ncclCommMemStats) EXTRA_REFUSED(ncclCommQueryProperties)
EXTRA_REFUSED(ncclCommResume) EXTRA_REFUSED(ncclCommSuspend)
EXTRA_REFUSED(ncclDevCommCreate) EXTRA_REFUSED(ncclDevCommDestroy)
EXTRA_REFUSED(ncclGetCftDeviceLeInfo) EXTRA_REFUSED(ncclGetLsaDevicePointer)
EXTRA_REFUSED(ncclGetLsaMultimemDevicePointer) EXTRA_REFUSED(ncclGetMultimemDeviceLeInfo)
EXTRA_REFUSED(ncclGetMultimemDevicePointer) EXTRA_REFUSED(ncclGetPeerDeviceLeInfo)
EXTRA_REFUSED(ncclGetPeerDevicePointer) EXTRA_REFUSED(ncclGinBarrierCreateRequirement)
EXTRA_REFUSED(ncclGinInboxA2ACreateRequirement) EXTRA_REFUSED(ncclGinOutboxCreateRequirement)
EXTRA_REFUSED(ncclLLA2ACreateRequirement) EXTRA_REFUSED(ncclLsaBarrierCreateRequirement)
EXTRA_REFUSED(ncclParamBind) EXTRA_REFUSED(ncclParamGet)
EXTRA_REFUSED(ncclParamGetAllParameterKeys) EXTRA_REFUSED(ncclParamGetI16)
EXTRA_REFUSED(ncclParamGetI32) EXTRA_REFUSED(ncclParamGetI64)
EXTRA_REFUSED(ncclParamGetI8) EXTRA_REFUSED(ncclParamGetParameter)
EXTRA_REFUSED(ncclParamGetStr) EXTRA_REFUSED(ncclParamGetU16)
EXTRA_REFUSED(ncclParamGetU32) EXTRA_REFUSED(ncclParamGetU64)
EXTRA_REFUSED(ncclParamGetU8) EXTRA_REFUSED(ncclPutSignal)
EXTRA_REFUSED(ncclSetEncryption) EXTRA_REFUSED(ncclSignal)
EXTRA_REFUSED(ncclWaitSignal) EXTRA_REFUSED(ncclWinGetUserPtr)
    /* clang-format on */
    EXTRA_REFUSED_AS(int, -1, ncclLLA2ACalcSlots) EXTRA_REFUSED_AS(int, -1, ncclTeamRankToLsa)
        EXTRA_REFUSED_AS(int, -1, ncclTeamRankToWorld)
            EXTRA_REFUSED_AS(extra_team_t, (extra_team_t){0}, ncclTeamCft)
                EXTRA_REFUSED_AS(extra_team_t, (extra_team_t){0}, ncclTeamCftMultimem)
                    EXTRA_REFUSED_AS(extra_team_t, (extra_team_t){0}, ncclTeamLsa)
                        EXTRA_REFUSED_AS(extra_team_t, (extra_team_t){0}, ncclTeamRail)
                            EXTRA_REFUSED_AS(extra_team_t, (extra_team_t){0}, ncclTeamWorld)
                                EXTRA_REFUSED_AS(void, , ncclParamDumpAll)
                                    EXTRA_REFUSED_AS(void, , ncclResetDebugInit)
                                        EXTRA_REFUSED_AS(void, , ncclResetDebugInitInternal)
