/* NCCL's calls: their refusals, communicators that do not block, and what they leave behind. */
#if __has_include(<nccl.h>)
#include "nccl_job.h"

#include <sys/resource.h>

namespace
{

TEST(CudaNcclCalls, ABadArgumentIsNamedAndHasNoEffect)
{
    run(noisy(nccl_job(2, Mode::Host)), [](Rank &, ncclComm_t comm, int me) {
        int          x = 0;
        ncclComm_t   made;
        ncclRedOp_t  op;
        ncclConfig_t blank = {};
        const auto   bad   = ncclInvalidArgument;
        EXPECT_REFUSAL(bad, ncclBcast(&x, 1, ncclInt, 2, comm, nullptr), "no rank 2");
        EXPECT_REFUSAL(bad, ncclSend(&x, 1, ncclInt, -1, comm, nullptr), "no rank -1");
        EXPECT_REFUSAL(bad, ncclBcast(nullptr, 1, ncclInt, 0, comm, nullptr), "NULL");
        EXPECT_REFUSAL(bad, ncclBcast(&x, 1, ncclInt, 0, nullptr, nullptr), "NULL");
        EXPECT_REFUSAL(bad, ncclCommCount(reinterpret_cast<ncclComm_t>(&blank), &x), "not Tutti's");
        EXPECT_REFUSAL(bad, ncclBcast(&x, 1, ncclNumTypes, 0, comm, nullptr), "no datatype");
        EXPECT_REFUSAL(bad, ncclBcast(&x, ~0UL, ncclInt, 0, comm, nullptr), "overflows");
        EXPECT_REFUSAL(bad, ncclAllReduce(&x, &x, 1, ncclInt, ncclNumOps, comm, nullptr),
                       "no operation");
        ASSERT_NCCL(ncclRedOpCreatePreMulSum(&op, &x, ncclFloat, ncclScalarHostImmediate, comm));
        EXPECT_REFUSAL(bad, ncclAllReduce(&x, &x, 1, ncclInt, op, comm, nullptr),
                       "another datatype");
        EXPECT_REFUSAL(bad, ncclCommInitRank(&made, 1, {}, 0), "ncclGetUniqueId");
        EXPECT_REFUSAL(bad, ncclCommSplit(comm, 0, 0, &made, &blank), "NCCL_CONFIG_INITIALIZER");
        EXPECT_REFUSAL(bad, ncclCommShrink(comm, &me, 1, &made, nullptr, 0), "leave out");
        EXPECT_EQ(nullptr, made);
        EXPECT_REFUSAL(ncclInvalidUsage, ncclSend(&x, 1, ncclInt, me, comm, nullptr), "itself");
        EXPECT_REFUSAL(ncclInvalidUsage, ncclGroupEnd(), "no group");

        ncclGroupStart();
        ASSERT_NCCL(ncclRecv(&x, 1, ncclInt, !me, comm, nullptr));
        EXPECT_EQ(bad, ncclSend(&x, 1, ncclInt, 2, comm, nullptr));
        EXPECT_EQ(bad, ncclGroupEnd());
        expect_member(comm, me, 2);
    });
}

TEST(CudaNcclCalls, WithoutBlockingTheProgramPollsOrAborts)
{
    run_bare(noisy(nccl_job(2, Mode::Host)), [](Rank &rank) {
        const int          me = static_cast<int>(rank.id);
        const ncclUniqueId id = shared_id(rank), unused = shared_id(rank);
        ncclConfig_t       config = nonblocking();
        ncclComm_t         comm, lonely;
        int                x = 0;
        if (me == 0) {
            EXPECT_EQ(ncclInProgress, ncclCommInitRankConfig(&comm, 2, id, 0, &config));
            EXPECT_EQ(ncclInProgress, ncclCommInitRankConfig(&lonely, 2, unused, 0, &config));
            usleep(20000);
            ASSERT_NCCL(ncclCommAbort(lonely));
        }
        rank.meet();
        if (me == 1)
            ncclCommInitRankConfig(&comm, 2, id, 1, &config);
        ASSERT_NCCL(settle(comm));
        expect_member(comm, me, 2);

        EXPECT_EQ(ncclInProgress, ncclRecv(&x, 1, ncclInt, !me, comm, nullptr));
        rank.meet();
#if NCCL_VERSION_CODE >= 22807
        ncclCommRevoke(comm, 0);
        ASSERT_NCCL(settle(comm));
        EXPECT_REFUSAL(ncclInvalidUsage, ncclBcast(&x, 1, ncclInt, 0, comm, nullptr), "revoked");
#endif
        ASSERT_NCCL(ncclCommAbort(comm));
    });
}

/* The header may be older than these calls. */
TEST(CudaNcclCalls, ThoseOfLaterVersionsRunOrAreRefusedByName)
{
    run(noisy(nccl_job(2, Mode::Host)), [](Rank &, ncclComm_t comm, int me) {
        const auto reduce =
            reinterpret_cast<ncclResult_t (*)(int *, int *, size_t, ncclDataType_t, ncclRedOp_t,
                                              int, ncclComm_t, void *, const size_t *)>(
                dlsym(RTLD_DEFAULT, "ncclReduceConfig"));
        const auto resume =
            reinterpret_cast<ncclResult_t (*)(ncclComm_t)>(dlsym(RTLD_DEFAULT, "ncclCommResume"));
        size_t config[9] = {sizeof(config)};
        int    x         = 2 + me;
        ASSERT_NCCL(reduce(&x, &x, 1, ncclInt, ncclProd, 1, comm, nullptr, config));
        EXPECT_EQ(me ? 6 : 2, x);
        config[8] = 1;
        EXPECT_REFUSAL(ncclInvalidUsage,
                       reduce(&x, &x, 1, ncclInt, ncclSum, 1, comm, nullptr, config),
                       "launchCompletionEvent");
        EXPECT_REFUSAL(ncclInvalidUsage, resume(comm), "ncclCommResume");
        EXPECT_REFUSAL(-1, reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "pncclTeamRankToLsa"))(),
                       "ncclTeamRankToLsa");
    });
}

size_t threads()
{
    return list_directory("/proc/self/task").size();
}

TEST(CudaNcclCalls, AnIdleCommunicatorSleepsAndADestroyedOneLeavesNothing)
{
    run(nccl_job(2, Mode::Host), [](Rank &rank, ncclComm_t comm, int me) {
        rusage before, after;
        expect_member(comm, me, 2);
        usleep(50000);
        getrusage(RUSAGE_SELF, &before);
        usleep(200000);
        getrusage(RUSAGE_SELF, &after);
        EXPECT_LT(after.ru_nvcsw + after.ru_nivcsw - before.ru_nvcsw - before.ru_nivcsw, 200);
        const auto micros = [](const rusage &use) {
            return (use.ru_utime.tv_sec + use.ru_stime.tv_sec) * 1000000 + use.ru_utime.tv_usec +
                   use.ru_stime.tv_usec;
        };
        EXPECT_LT(micros(after) - micros(before), 50000);

        const size_t had_threads = threads(), had_descriptors = open_descriptors();
        ncclUniqueId ids[] = {shared_id(rank, 1), shared_id(rank, 0), shared_id(rank, 1)};
        ncclComm_t   second;
        ASSERT_NCCL(ncclCommInitRankScalable(&second, 2, me, 3, ids, nullptr));
        check_messages(second, me, 2);
        ASSERT_NCCL(ncclCommDestroy(second));
        rank.doing("waiting for threads and descriptors to go");
        while (threads() > had_threads || open_descriptors() > had_descriptors)
            usleep(1000);
    });
}

} // namespace
#endif
