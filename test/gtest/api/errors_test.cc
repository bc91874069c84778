/* What a failure says, and where the caller finds that text. */
#include "../harness/faults.h"

#include <ucc/api/tutti_ext.h>

#include <deque>

TEST(FlightRecorder, FollowsEachErrorButNotItsRepeats)
{
    Job(2).run([](Rank &rank) {
        check(rank, rank.world, {UCC_COLL_TYPE_BCAST, 3});
        for (unsigned i = 0; i < 3 && rank.id == 0; i++) {
            ucc_coll_args_t args = BARRIER;
            args.mask            = UCC_COLL_ARGS_FIELD_FLAGS;
            set_timeout(args, 0.001);
            EXPECT_EQ(UCC_ERR_TIMED_OUT, rank.call(rank.world, args));
        }
        rank.meet();
        if (rank.id == 1) {
            EXPECT_EQ(UCC_ERR_INVALID_PARAM,
                      Collective({UCC_COLL_TYPE_ALLREDUCE, 2}, rank.world).run(rank));
        }
        const std::string said = rank.said();
        EXPECT_TRUE(mentions(said, {"last calls", rank.id ? "#2 allreduce" : "#2 barrier (running)",
                                    "#1 bcast of 12 bytes, root 0 (done)"}));
        EXPECT_EQ(2, std::count(said.begin(), said.end(), '\n')) << said;
    });
}

ROUTED_SUITE(ErrorTexts, EVERY_ROUTE);

TEST_P(ErrorTexts, StayWithTheirRequestsThoughNothingIsPrinted)
{
    Job job   = job_of(2).env("UCC_LOG_LEVEL", "fatal");
    job.dying = {1};
    job.run([](Rank &rank) {
        std::deque<Collective> calls;
        const auto             add = [&](size_t count) -> Collective             &{
            Collective &call =
                calls.emplace_back(Shape{UCC_COLL_TYPE_ALLREDUCE, count}, rank.world);
            call.args.flags |= UCC_COLL_ARGS_FLAG_PERSISTENT;
            return call;
        };
        add(2 + rank.id).run(rank);
        add(2).args.src.info.buffer = nullptr;
        calls.back().run(rank);
        add(2 + rank.id).args.mask |= UCC_COLL_ARGS_FIELD_TAG;
        calls.back().run(rank);
        ASSERT_OK(add(2).run(rank));
        rank.meet();
        if (rank.id == 0) {
            set_timeout(add(2).args, 0.01);
            calls.back().run(rank);
        }
        rank.meet();
        if (rank.id == 1)
            die(rank);
        add(2).run(rank);
        add(2).run(rank);

        EXPECT_TRUE(mentions(tutti_request_error(calls[0].request), {"of 8 bytes", "of 12 bytes"}));
        EXPECT_TRUE(mentions(tutti_request_error(calls[1].request), {"NULL"}));
        EXPECT_TRUE(mentions(tutti_request_error(calls[2].request), {"of 8 bytes", "rank 1"}));
        EXPECT_STREQ("", tutti_request_error(calls[3].request));
        EXPECT_TRUE(mentions(tutti_request_error(calls[4].request), {"timed out", "rank 1"}));
        EXPECT_TRUE(mentions(tutti_request_error(calls[5].request), {"rank 1", "died"}));
        EXPECT_TRUE(mentions(tutti_request_error(calls[6].request), {"rank 1", "died"}));
    });
}

/* Rank 0 comes to the same end sooner, and is gone by the time that rank 1 starts on the team. */
TEST(ErrorText, OfATeamThatCannotBeIsNotAMembersLeaving)
{
    Job(2)
        .env("UCC_LOG_LEVEL", "fatal")
        .env(1, "UCC_TL_SHM_TUNE", "allreduce:0")
        .run_bare([](Rank &rank) {
            ASSERT_OK(rank.open_context());
            if (rank.id == 1)
                rank.meet(false);
            EXPECT_EQ(UCC_ERR_INVALID_PARAM,
                      rank.try_team(rank.by_map(rank.everyone()), &rank.world));
            EXPECT_TRUE(mentions(tutti_last_error(), {"UCC_TL_SHM_TUNE"}));
        });
}

TEST(ErrorText, OfATeamWhoseMemberLeftBeforeItIsOneLine)
{
    Job(2).run_bare([](Rank &rank) {
        ASSERT_OK(rank.open_context());
        if (rank.id == 0)
            return;
        rank.meet(false);
        EXPECT_EQ(UCC_ERR_IO_ERROR, rank.try_team(rank.by_map(rank.everyone()), &rank.world));
        const std::string said = rank.said();
        EXPECT_TRUE(mentions(said, {"rank 0", "has died or left"}));
        EXPECT_EQ(1, std::count(said.begin(), said.end(), '\n')) << said;
    });
}

TEST(ErrorText, OfAFunctionIsTheCallingThreadsOwn)
{
    Job job(2);
    job.thread_mode = UCC_THREAD_MULTIPLE;
    job.env("UCC_LOG_LEVEL", "fatal")
        .env(1, "UCC_TL_SHM_TUNE", "allreduce:0")
        .run_bare([](Rank &rank) {
            ASSERT_OK(rank.open_context());
            ASSERT_OK(rank.post_team(rank.by_map(rank.everyone()), &rank.world));
            in_threads(1, [&](unsigned) { rank.poll(); }); /* It meets the cause. */
            EXPECT_STREQ("", tutti_last_error());
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_team_create_test(rank.world.handle));
            EXPECT_TRUE(mentions(tutti_last_error(), {"UCC_TL_SHM_TUNE"}));
        });
    Job(2)
        .env("UCC_LOG_LEVEL", "fatal")
        .env(1, "UCC_TLS", "^self,shm,ucp,cuda,mlx5")
        .run_bare([](Rank &rank) {
            EXPECT_EQ(UCC_ERR_NO_RESOURCE, rank.open_context());
            EXPECT_TRUE(mentions(tutti_last_error(),
                                 {rank.id ? "no transport is usable" : "could not create"}));
        });
}
