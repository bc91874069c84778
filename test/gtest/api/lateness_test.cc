/* Ranks are late or stopped, and calls time out. */
#include "../harness/faults.h"

#include <unistd.h>

#include <csignal>
#include <memory>

ROUTED_SUITE(Lateness, EVERY_ROUTE);

TEST_P(Lateness, AStoppedRankIsNamedOnceAndNeverDeclaredDead)
{
    /* Longer than it takes to notice a death. */
    const double stop_seconds = GetParam() == Route::MACHINES ? 3 : 1.1;

    job_of(7).env("UCC_LINK_TIMEOUT", "2s").env("UCC_LATE_WARNING", "800ms").run([&](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLREDUCE, 2}, rank.world);
        check(rank, rank.world, call.shape);
        rank.meet();
        rank.said();
        if (rank.id == 2)
            raise(SIGSTOP);
        ASSERT_OK(call.start());
        if (rank.id != 2) {
            rank.poll_for(stop_seconds);
            EXPECT_EQ(UCC_INPROGRESS, ucc_collective_test(call.request));
            const std::string line = rank.said();
            EXPECT_TRUE(mentions(line, {"allreduce", "for rank 2 (host"}));
            EXPECT_EQ(1, std::count(line.begin(), line.end(), '\n')) << line;
            if (++rank.word(RELEASED) == rank.size - 1)
                kill(rank.pid(2), SIGCONT);
        }
        ASSERT_OK(call.finish(rank));
        EXPECT_TRUE(call.correct());
    });
}

TEST_P(Lateness, ATimeoutEndsTheRequestOnTimeAndNoWriteFollows)
{
    Job job       = job_of(3);
    job.may_print = true;
    job.run([](Rank &rank) {
        for (const auto type : {UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_ALLTOALL})
            for (const size_t count : {2, 300000}) {
                Team        team = rank.make_team(rank.everyone());
                Collective  call({type, count}, team);
                std::string at_the_end;

                rank.doing(call.shape.text());
                const double start = now();
                rank.meet();
                if (rank.id != 2) {
                    set_timeout(call.args, 0.03);
                    EXPECT_EQ(UCC_ERR_TIMED_OUT, call.run(rank));
                    EXPECT_GE(now() - start, 0.03);
                    EXPECT_LT(now() - start, 1);
                    at_the_end = call.snapshot();
                }
                rank.meet();
                if (rank.id == 2) {
                    EXPECT_TRUE(call.sound(call.run(rank)));
                }
                rank.meet();
                rank.poll_for(0.005);
                EXPECT_TRUE(rank.id == 2 || at_the_end == call.snapshot());
                ASSERT_OK(rank.destroy_team(team));
            }
        Matrix().random(rank, rank.world, 1);
    });
}

TEST_P(Lateness, ATimeoutFiresWhileAPeerIsStoppedWithinTheCall)
{
    Job job       = job_of(2);
    job.may_print = true;
    job.run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLREDUCE, 1 << 21}, rank.world);
        check(rank, rank.world, call.shape);
        if (rank.id == 1)
            return stop_within(rank, call);
        await_stop(rank, 1);
        const double start = now();
        set_timeout(call.args, 0.05);
        EXPECT_EQ(UCC_ERR_TIMED_OUT, call.run(rank));
        EXPECT_LT(now() - start, 1);
        const std::string at_the_end = call.snapshot();
        ASSERT_OK(rank.destroy_team(rank.world));
        kill(rank.pid(1), SIGCONT);
        rank.meet();
        EXPECT_TRUE(at_the_end == call.snapshot());
    });
}

TEST_P(Lateness, ARankMayFinalizeAfterATimeoutThoughItsPeerNeverCame)
{
    Job job       = job_of(2);
    job.may_print = true;
    job.run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLTOALL, 1 << 20}, rank.world);
        check(rank, rank.world, call.shape);
        if (rank.id == 0) {
            set_timeout(call.args, 0.02);
            EXPECT_EQ(UCC_ERR_TIMED_OUT, call.run(rank));
            rank.close();
        }
        rank.meet(false);
    });
}

TEST_P(Lateness, ATaggedCallThatFailsOnAllRanksSpoilsNoLaterOne)
{
    Job job       = job_of(3);
    job.may_print = true;
    job.run([](Rank &rank) {
        for (const bool in_set : {false, true}) {
            uint64_t   seed   = 0;
            const auto tagged = [&](size_t count) {
                auto call =
                    std::make_unique<Collective>(Shape{UCC_COLL_TYPE_ALLREDUCE, count}, rank.world);
                call->refill(++seed);
                call->args.mask |=
                    in_set ? UCC_COLL_ARGS_FIELD_ACTIVE_SET : UCC_COLL_ARGS_FIELD_TAG;
                call->args.active_set = {0, 1, 3};
                return call;
            };
            for (const size_t count : {2, 100000}) {
                auto call = tagged(count);
                if (rank.id != 2)
                    set_timeout(call->args, 0.01);
                if (rank.id == 2) { /* It fails before it starts, so that no rank can finish. */
                    rank.meet();
                    call->args.src.info.buffer = nullptr;
                }
                EXPECT_EQ(rank.id == 2 ? UCC_ERR_INVALID_PARAM : UCC_ERR_TIMED_OUT,
                          call->run(rank));
                if (rank.id != 2)
                    rank.meet();
                EXPECT_EQ(UCC_ERR_INVALID_PARAM,
                          tagged(rank.id == 1 ? 100002 - count : count)->run(rank));
                for (unsigned i = 0; i < 140; i++) {
                    call = tagged(i ? 2 : count);
                    ASSERT_OK(call->run(rank));
                    ASSERT_TRUE(call->correct());
                }
            }
        }
    });
}

TEST_P(Lateness, ATimeoutThatIsNotReachedChangesNothing)
{
    job_of(3).run([](Rank &rank) {
        Random random(rank.seed);
        for (const size_t bytes : {16, 400000})
            for (const ucc_coll_type_t type : all_collectives()) {
                Collective call(random_shape(random, type, rank.size, bytes), rank.world);
                rank.doing(call.shape.text());
                if (rank.id != 1)
                    set_timeout(call.args, 1000);
                ASSERT_OK(call.run(rank));
                EXPECT_TRUE(call.correct());
            }
    });
}

/* Rank 1 asks why its call stands still, and has left before rank 0 reads the question. */
TEST_P(Lateness, ARankThatHasLeftGetsNoAnswerAndNothingIsPrinted)
{
    job_of(2).run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_BCAST, 1}, rank.world);
        call.args.mask |= UCC_COLL_ARGS_FIELD_TAG;
        call.args.tag = 1;
        rank.meet(false);
        if (rank.id == 0)
            usleep(100000);
        ASSERT_OK(call.start());
        ASSERT_OK(call.finish(rank));
        if (rank.id == 1)
            rank.close();
        rank.meet(GetParam() == Route::MACHINES); /* There, closing waits for the peer. */
        rank.poll_for(0.05);
    });
}
