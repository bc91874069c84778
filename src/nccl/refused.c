/* The symbols of NCCL 2.32 that we refuse.
 *
 * They must be here: a program that names one would not start, or would
 * hand one of our communicators to NCCL's own. */
#include "nccl/group.h"

/* The caller removes its own arguments from the stack, so these need not name any. */
#define REFUSED_AS(type, answer, name) \
    TUTTI_EXPORT type name(void);      \
    type              name(void)       \
    {                                  \
        group_refuse(#name);           \
        return answer;                 \
    }
#define REFUSED(name) REFUSED_AS(ncclResult_t, ncclInvalidUsage, name)

typedef struct {
    int size, rank, stride;
} refused_team_t;

/* clang-format off */
REFUSED(ncclCommMemStats) REFUSED(ncclCommQueryProperties)
REFUSED(ncclCommResume) REFUSED(ncclCommSuspend)
REFUSED(ncclDevCommCreate) REFUSED(ncclDevCommDestroy)
REFUSED(ncclGetCftDeviceLeInfo) REFUSED(ncclGetLsaDevicePointer)
REFUSED(ncclGetLsaMultimemDevicePointer) REFUSED(ncclGetMultimemDeviceLeInfo)
REFUSED(ncclGetMultimemDevicePointer) REFUSED(ncclGetPeerDeviceLeInfo)
REFUSED(ncclGetPeerDevicePointer) REFUSED(ncclGinBarrierCreateRequirement)
REFUSED(ncclGinInboxA2ACreateRequirement) REFUSED(ncclGinOutboxCreateRequirement)
REFUSED(ncclLLA2ACreateRequirement) REFUSED(ncclLsaBarrierCreateRequirement)
REFUSED(ncclParamBind) REFUSED(ncclParamGet)
REFUSED(ncclParamGetAllParameterKeys) REFUSED(ncclParamGetI16)
REFUSED(ncclParamGetI32) REFUSED(ncclParamGetI64)
REFUSED(ncclParamGetI8) REFUSED(ncclParamGetParameter)
REFUSED(ncclParamGetStr) REFUSED(ncclParamGetU16)
REFUSED(ncclParamGetU32) REFUSED(ncclParamGetU64)
REFUSED(ncclParamGetU8) REFUSED(ncclPutSignal)
REFUSED(ncclSetEncryption) REFUSED(ncclSignal)
REFUSED(ncclWaitSignal) REFUSED(ncclWinGetUserPtr)
REFUSED_AS(int, -1, ncclLLA2ACalcSlots)
REFUSED_AS(int, -1, ncclTeamRankToLsa)
REFUSED_AS(int, -1, ncclTeamRankToWorld)
REFUSED_AS(refused_team_t, (refused_team_t){0}, ncclTeamCft)
REFUSED_AS(refused_team_t, (refused_team_t){0}, ncclTeamCftMultimem)
REFUSED_AS(refused_team_t, (refused_team_t){0}, ncclTeamLsa)
REFUSED_AS(refused_team_t, (refused_team_t){0}, ncclTeamRail)
REFUSED_AS(refused_team_t, (refused_team_t){0}, ncclTeamWorld)
REFUSED_AS(void, , ncclParamDumpAll)
REFUSED_AS(void, , ncclResetDebugInit)
REFUSED_AS(void, , ncclResetDebugInitInternal)
