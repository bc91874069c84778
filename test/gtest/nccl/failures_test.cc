/* NCCL programs in which a rank dies, aborts, disagrees or exits. */
#if __has_include(<nccl.h>)
#include "nccl_job.h"

#include <csignal>

/* NCCL has had these since 2.29. */
#if NCCL_VERSION_CODE < NCCL_VERSION(2, 29, 0)
extern "C" ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);
extern "C" ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank,
                                     ncclComm_t *made, ncclConfig_t *config);
#endif

namespace
{

TEST_P(CudaNccl, SurvivorsOfADeathGetItsRankAndShrink)
{
    Job three   = noisy(job(3));
    three.dying = {1};
    run(three, [](Rank &rank, ncclComm_t &comm, int me) {
        const Array data(Ints{1});
        int         dead = 1;
        ncclComm_t  rest;
        rank.meet();
        if (me == dead)
            raise(SIGKILL);
        EXPECT_REFUSAL(
            ncclRemoteError,
            outcome(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()), comm),
            mode == Mode::Host ? "ncclAllReduce" : "has died", "rank 1");
        EXPECT_EQ(ncclRemoteError, ncclBcast(data, 1, ncclInt, 0, comm, stream()));
        ASSERT_NCCL(ncclCommShrink(comm, &dead, 1, &rest, nullptr, NCCL_SHRINK_ABORT));
        ASSERT_NCCL(ncclCommAbort(std::exchange(comm, rest)));
        expect_member(rest, me / 2, 2);
    });
}

/* Ranks 4 and 5 start outside. Only rank 1 lists a dead rank, and nobody lists rank 0. */
TEST_P(CudaNccl, SurvivorsShrinkWithIncompleteListsAndGrow)
{
    Job six   = noisy(job(6));
    six.dying = {0, 2};
    run_bare(six, [](Rank &rank) {
        const int    me = static_cast<int>(rank.id), place = me == 1 ? 0 : me == 3 ? 1 : 7 - me;
        int          dead = 2;
        ncclComm_t   comm = nullptr, next, half;
        ncclUniqueId id   = shared_id(rank);
        if (me < 4) {
            ASSERT_NCCL(ncclCommInitRank(&comm, 4, id, me));
        }
        rank.meet();
        if (me == 0 || me == dead)
            raise(SIGKILL);
        if (me < 4) {
            ASSERT_NCCL(ncclCommShrink(comm, &dead, me == 1, &next, nullptr, NCCL_SHRINK_ABORT));
            ASSERT_NCCL(ncclCommAbort(std::exchange(comm, next)));
            expect_member(comm, place, 2);
        } else {
            EXPECT_REFUSAL(ncclInvalidArgument,
                           ncclCommGrow(nullptr, 4, &id, place, &next, nullptr),
                           "not from ncclCommGetUniqueId");
        }
        if (me == 3) {
            EXPECT_REFUSAL(ncclInvalidArgument, ncclCommGrow(comm, 2, nullptr, -1, &next, nullptr),
                           "larger size");
            ASSERT_NCCL(ncclCommGetUniqueId(comm, &id));
            for (size_t i = 0; i < sizeof(id); i += 8)
                memcpy(static_cast<void *>(&rank.word(i / 8)), id.internal + i, 8);
        }
        rank.meet();
        memcpy(&id, &rank.word(0), sizeof(id));
        ASSERT_NCCL(
            ncclCommGrow(comm, 4, me == 1 ? nullptr : &id, comm ? -1 : place, &next, nullptr));
        ASSERT_NCCL(ncclCommDestroy(comm));
        expect_member(next, place, 4);
        ASSERT_NCCL(ncclCommSplit(next, place % 2, -place, &half, nullptr));
        expect_member(half, 1 - place / 2, 2);
        for (ncclComm_t made : {half, next})
            ASSERT_NCCL(ncclCommDestroy(made));
    });
}

TEST_P(CudaNccl, AnAbortFreesTheRankAndFailsThoseThatWaitForIt)
{
    run(noisy(job(3)), [](Rank &rank, ncclComm_t &comm, int me) {
        const Array data{Ints(LARGE)};
        expect_member(comm, me, 3);
        if (me == 0) { /* It waits for rank 2, which never sends. */
            std::thread watchdog([&] {
                while (!rank.word(0))
                    usleep(100);
                usleep(50000);
                ASSERT_NCCL(ncclCommAbort(comm));
            });
            ncclGroupStart();
            ASSERT_NCCL(ncclRecv(data, LARGE, ncclInt, 2, comm, stream()));
            rank.word(0)              = 1;
            const ncclResult_t result = ncclGroupEnd(); /* It may have been enqueued. */
            EXPECT_TRUE(result == ncclInvalidUsage || (mode == Mode::Gpu && result == ncclSuccess));
            synchronize();
            watchdog.join();
            comm = nullptr;
        } else if (me == 1) {
            EXPECT_REFUSAL(ncclRemoteError,
                           outcome(ncclRecv(data, 1, ncclInt, 0, comm, stream()), comm), "rank 0",
                           "ncclCommAbort");
        }
        rank.meet();
    });
}

TEST_P(CudaNccl, RanksThatDisagreeFailInsteadOfHanging)
{
    run(noisy(job(2)), [](Rank &rank, ncclComm_t comm, int me) {
        const Array data{Ints(LARGE + 1)};
        for (const size_t other : {size_t{0}, size_t{2}, LARGE + 1}) {
            ncclComm_t pair;
            ASSERT_NCCL(ncclCommSplit(comm, 0, 0, &pair, nullptr));
            const ncclResult_t result =
                outcome(!other ? ncclAllReduce(data, data, 1 + me, ncclInt, ncclSum, pair, stream())
                        : me   ? ncclRecv(data, other, ncclInt, 0, pair, stream())
                               : ncclSend(data, LARGE, ncclInt, 1, pair, stream()),
                        pair);
            /* The peer's abort may come before a rank's own finding, or after its send has ended.
             */
            EXPECT_TRUE(result == ncclInvalidUsage ||
                        result == (other && me ? ncclInvalidUsage : ncclRemoteError) ||
                        (other && !me && result == ncclSuccess))
                << other;
            rank.meet();
            ASSERT_NCCL(ncclCommDestroy(pair));
        }
        expect_member(comm, me, 2);
    });
}

TEST(CudaNcclCalls, ErrorsGiveTheFirstCommunicatorsRanksAndTheName)
{
    Job job   = noisy(nccl_job(3, Mode::Host).env("UCC_LATE_WARNING", "0.1"));
    job.dying = {2};
    run(job, [](Rank &rank, ncclComm_t comm, int me) {
        ncclComm_t   pairs[2];
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        int          x      = 0;
        config.commName     = "tensor\nparallel";
        for (int i = 0; i < 2; i++)
            ASSERT_NCCL(ncclCommSplit(comm, me ? 0 : NCCL_SPLIT_NOCOLOR, 0, &pairs[i],
                                      i ? nullptr : &config));
        rank.meet();
        if (me == 2) {
            while (!rank.word(0))
                usleep(1000);
            usleep(500000);
            raise(SIGKILL);
        }
        if (me == 0)
            return;
        rank.word(0) = 1;
        EXPECT_REFUSAL(ncclRemoteError, ncclBcast(&x, 1, ncclInt, 1, pairs[0], nullptr),
                       "group \"tensor parallel\": rank 2 of a team of 2", "has died");
        EXPECT_TRUE(mentions(
            rank.said(), {"group \"tensor parallel\": rank 1 has waited", "root 2 for rank 2 "}));
        EXPECT_REFUSAL(ncclRemoteError, ncclRecv(&x, 1, ncclInt, 1, pairs[1], nullptr),
                       "group \"split 2\": rank 2");
        for (ncclComm_t pair : pairs)
            ASSERT_NCCL(ncclCommDestroy(pair));
    });
}

TEST(CudaNcclStreams, AnAbortFailsAPeersQueuedCallWhichDestroyThenReports)
{
    run(noisy(nccl_job(2, Mode::Gpu)), [](Rank &rank, ncclComm_t &comm, int me) {
        const Array data(Ints{1});
        warm_up(comm, data);
        const Obstacle kernel;
        for (int i = 0; i < 3; i++)
            ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
        rank.meet();
        /* An abort frees GPU memory, and so waits for its own streams. */
        std::thread timer([&] {
            while (me == 1 && !rank.word(0))
                usleep(100);
            kernel.end();
        });
        if (me == 1) {
            ASSERT_NCCL(ncclCommAbort(std::exchange(comm, nullptr)));
        }
        synchronize();
        rank.word(0) = 1;
        timer.join();
        EXPECT_EQ(me ? ncclSuccess : ncclRemoteError,
                  ncclCommDestroy(std::exchange(comm, nullptr)));
        EXPECT_EQ(Ints{2}, data.read());
    });
}

TEST(CudaNcclStreams, AProcessMayExitAsSoonAsItsCallHasReturned)
{
    run(nccl_job(2, Mode::Gpu), [](Rank &rank, ncclComm_t &comm, int me) {
        static const Array<> &data = *new Array(Ints{1});
        warm_up(comm, data);
        const Obstacle kernel;
        ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
        rank.meet();
        usleep(me ? 200000 : 0);
        kernel.end();
        if (me == 1) {
            EXPECT_EQ(Ints{4}, data.read());
        } else {
            static ncclComm_t volatile kept;
            kept = std::exchange(comm, kept); /* For the leak check. */
        }
    });
}

TEST(CudaNcclStreams, AProcessMayExitWhileACallWaitsForAPeer)
{
    run(noisy(nccl_job(2, Mode::Gpu).env("CUDA_DOUBLE_MPS", "1")),
        [](Rank &rank, ncclComm_t &comm, int me) {
            static ncclComm_t     eager; /* These two stay for the leak check. */
            static const Array<> &data   = *new Array(Ints{1});
            ncclConfig_t          config = nonblocking();
            const ncclResult_t    result = ncclCommSplit(comm, 0, me, &eager, &config);
            ASSERT_NCCL(result == ncclInProgress ? settle(eager) : result);
            rank.meet();
            if (me == 0) {
                EXPECT_EQ(ncclInProgress, ncclRecv(data, 1, ncclInt, 1, eager, stream()));
                return;
            }
            while (!rank.gone(0))
                usleep(1000);
            ncclRecv(data, 1, ncclInt, 0, eager, stream());
            EXPECT_REFUSAL(ncclRemoteError, settle(eager), "rank 0");
            /* Its abort or its goodbye may come first. Had its call stayed open, neither would. */
            EXPECT_FALSE(mentions(ncclGetLastError(nullptr), {"has died"}));
            ASSERT_NCCL(ncclCommAbort(eager));
        });
}

} // namespace
#endif
