/* A rank aborts a team. */
#include "../harness/faults.h"

#include <ucc/api/tutti_ext.h>

#include <csignal>
#include <deque>

ROUTED_SUITE(Aborts, EVERY_ROUTE);

TEST_P(Aborts, EndEveryCallOfTheRankAndOfThoseThatWaitForIt)
{
    Job job       = job_of(4);
    job.may_print = true;
    job.run([](Rank &rank) {
        Team                   team = rank.make_team(rank.everyone());
        std::deque<Collective> calls;
        std::string            at_the_end;

        check(rank, team, {UCC_COLL_TYPE_ALLTOALL, 50000});
        for (size_t i = 0; i < 4 && rank.id != 3; i++) { /* Rank 3 never comes. */
            Collective &call =
                calls.emplace_back(Shape{UCC_COLL_TYPE_ALLGATHER, i % 2 ? 2U : 50000U}, team);
            call.args.mask |= i < 2 ? 0 : UCC_COLL_ARGS_FIELD_TAG;
            call.args.tag = i;
            call.args.flags |= UCC_COLL_ARGS_FLAG_PERSISTENT;
            ASSERT_OK(call.start());
            EXPECT_STREQ("", tutti_request_error(call.request));
        }
        rank.meet();
        if (rank.id == 1) {
            ASSERT_OK(tutti_team_abort(team.handle, "the loss is NaN"));
            for (const Collective &call : calls) {
                EXPECT_EQ(UCC_ERR_IO_ERROR, ucc_collective_test(call.request));
                at_the_end += call.snapshot();
            }
            EXPECT_EQ(UCC_ERR_IO_ERROR, rank.call(team, BARRIER));
            ASSERT_OK(rank.destroy_team(team));
        }
        for (size_t i = 0; i < calls.size(); i++) {
            if (i == 2 && rank.id != 1) { /* Its tagged calls may be waiting for rank 3 alone. */
                ASSERT_OK(tutti_team_abort(team.handle, "rank 1 has given up"));
            }
            EXPECT_EQ(UCC_ERR_IO_ERROR, calls[i].finish(rank));
            EXPECT_TRUE(calls[i].in_bounds());
            if (i < 2 || rank.id == 1) {
                EXPECT_TRUE(mentions(
                    tutti_request_error(calls[i].request),
                    {"rank 1 of", "pid " + std::to_string(rank.pid(1)), "the loss is NaN"}));
            }
        }
        rank.meet();
        if (rank.id == 3) { /* The first two calls' data may have reached it. */
            for (const size_t count : {50000, 2}) {
                Collective call({UCC_COLL_TYPE_ALLGATHER, count}, team);
                EXPECT_TRUE(call.sound(call.run(rank)));
            }
            EXPECT_EQ(UCC_ERR_IO_ERROR, Collective({UCC_COLL_TYPE_ALLGATHER, 2}, team).run(rank));
            EXPECT_TRUE(mentions(rank.said(), {"has aborted it"}));
        }
        Matrix().random(rank, rank.world, 1);
        std::string later;
        for (const Collective &call : calls)
            later += call.snapshot();
        EXPECT_TRUE(rank.id != 1 || later == at_the_end);
    });
}

TEST_P(Aborts, FailAPeersTaggedCallThoughTheRankNeverPollsAgain)
{
    job_of(2).run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLGATHER, 2}, rank.world);
        call.args.mask |= UCC_COLL_ARGS_FIELD_TAG;
        check(rank, rank.world, call.shape);
        if (rank.id == 1) { /* It prints nothing, since no call of its own fails. */
            ASSERT_OK(tutti_team_abort(rank.world.handle, "enough"));
        } else {
            EXPECT_EQ(UCC_ERR_IO_ERROR, call.run(rank));
            EXPECT_TRUE(mentions(rank.said(), {"rank 1 of", "has aborted it: enough"}));
        }
        rank.meet(false);
    });
}

TEST_P(Aborts, SpareTheCallsThatTheRankHasFinished)
{
    job_of(3).run([](Rank &rank) {
        for (const size_t count : {2, 100000}) {
            Team team = rank.make_team(rank.everyone());
            check(rank, team, {UCC_COLL_TYPE_ALLREDUCE, count});
            ASSERT_OK(tutti_team_abort(team.handle, nullptr));
            ASSERT_OK(rank.destroy_team(team));
        }
    });
}

TEST_P(Aborts, ComeFromAnotherThreadWhileThePeerIsStopped)
{
    Job job         = job_of(2);
    job.may_print   = true;
    job.thread_mode = UCC_THREAD_MULTIPLE;
    job.run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLTOALL, 1 << 20}, rank.world);
        check(rank, rank.world, call.shape);
        if (rank.id == 1) {
            ASSERT_OK(call.start());
            raise(SIGSTOP);
            EXPECT_TRUE(call.sound(call.finish(rank)));
            return;
        }
        await_stop(rank, 1);
        ASSERT_OK(call.start());
        const double start = now();
        in_threads(2, [&, team = rank.world.handle](unsigned thread) {
            if (thread) {
                /* The peer could still read our buffers through UCX's shared memory. */
                const bool held = GetParam() == Route::UCP;
                EXPECT_EQ(held ? UCC_INPROGRESS : UCC_OK,
                          tutti_team_abort(team, "a watchdog has fired"));
                if (held)
                    kill(rank.pid(1), SIGCONT);
                return;
            }
            EXPECT_EQ(UCC_ERR_IO_ERROR, call.finish(rank));
            EXPECT_OK(rank.destroy_team(rank.world));
        });
        EXPECT_LT(now() - start, 3);
        const std::string at_the_end = call.snapshot();
        kill(rank.pid(1), SIGCONT);
        rank.poll_for(0.1);
        EXPECT_TRUE(at_the_end == call.snapshot());
    });
}

TEST_P(Aborts, EndATeamsCreationOnEveryMember)
{
    Job job       = job_of(3);
    job.may_print = true;
    job.run([](Rank &rank) {
        Team team;
        if (rank.id == 0) {
            ASSERT_OK(rank.post_team(rank.by_map(rank.everyone()), &team));
            ASSERT_OK(tutti_team_abort(team.handle, "too slow"));
            EXPECT_EQ(UCC_ERR_IO_ERROR, ucc_team_create_test(team.handle));
            EXPECT_TRUE(mentions(tutti_last_error(), {"too slow"}));
        }
        rank.meet();
        if (rank.id != 0) {
            EXPECT_EQ(UCC_ERR_NO_RESOURCE, rank.try_team(rank.by_map(rank.everyone()), &team));
            EXPECT_TRUE(mentions(tutti_last_error(), {"a team cannot be made"}));
        }
        ASSERT_OK(rank.destroy_team(team));
        Matrix().random(rank, rank.make_team(rank.everyone()), 1);
    });
}

/* The ranks poll in turns, so one has the team while the other is still making it. */
TEST_P(Aborts, OfACreationThatAPeerHasFinishedFailThePeersCall)
{
    Job job       = job_of(2);
    job.may_print = true;
    job.run([](Rank &rank) {
        Team team;
        bool made = false;
        ASSERT_OK(rank.post_team(rank.by_map(rank.everyone()), &team));
        for (unsigned turn = 0, over = 0; !over; turn++) {
            if (turn % 2 == rank.id && (made = ucc_team_create_test(team.handle) == UCC_OK))
                rank.word(RELEASED) = 1;
            rank.meet(false);
            over = rank.word(RELEASED);
            rank.meet(false);
        }
        if (made) {
            EXPECT_EQ(UCC_ERR_IO_ERROR, rank.call(team, BARRIER));
            EXPECT_TRUE(mentions(rank.said(), {"too slow"}));
        } else {
            ASSERT_OK(tutti_team_abort(team.handle, "too slow"));
            EXPECT_EQ(UCC_ERR_IO_ERROR, ucc_team_create_test(team.handle));
        }
        check(rank, rank.make_team(rank.everyone()), {UCC_COLL_TYPE_ALLREDUCE, 2});
    });
}

TEST(Abort, EndsATriggeredCallThatHasNotFired)
{
    Job(1).run([](Rank &rank) {
        const ucc_ee_params_t params  = {UCC_EE_CPU_THREAD};
        ucc_coll_args_t       args    = BARRIER;
        ucc_ee_h              engine  = nullptr;
        ucc_coll_req_h        request = nullptr;

        ASSERT_OK(ucc_ee_create(rank.world.handle, &params, &engine));
        ASSERT_OK(ucc_collective_init(&args, &request, rank.world.handle));
        ucc_ev_t event = {UCC_EVENT_COMPUTE_COMPLETE, nullptr, 0, request};
        ASSERT_OK(ucc_collective_triggered_post(engine, &event));
        EXPECT_EQ(UCC_INPROGRESS, ucc_collective_test(request));
        ASSERT_OK(tutti_team_abort(rank.world.handle, nullptr));
        EXPECT_EQ(UCC_ERR_IO_ERROR, ucc_collective_test(request));
        ASSERT_OK(ucc_collective_triggered_post(engine, &event));
        EXPECT_EQ(UCC_ERR_IO_ERROR, ucc_collective_test(request));
        EXPECT_OK(ucc_collective_finalize(request));
        EXPECT_OK(ucc_ee_destroy(engine));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_team_abort(nullptr, nullptr));
        EXPECT_TRUE(mentions(rank.said(), {"no reason given", "the team is NULL"}));
    });
}
