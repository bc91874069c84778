/* Ranks die. The others never hang, and are told why. */
#include "../harness/faults.h"
#include "../harness/intercept.h"

#include <ucc/api/tutti_ext.h>

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <deque>

namespace
{

/* Its input cannot be read, so it crashes after it has claimed a place in the root's queue. */
void die_within(const Rank &rank, Collective &gather)
{
    gather.args.src.info.buffer =
        mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    prepare_to_die(rank);
    gather.run(rank);
    FAIL() << "it has survived";
}

} // namespace

ROUTED_SUITE(Deaths, EVERY_ROUTE);

TEST_P(Deaths, FailEverySurvivorsCallByNameAndLeaveOtherTeamsAlone)
{
    const struct {
        unsigned ranks, victim;
        Shape    shape;
        Death    death;
        bool     midway;
    } cases[] = {
        {2, 1, {UCC_COLL_TYPE_ALLREDUCE, 2}, Death::KILL, false},
        {2, 0, {UCC_COLL_TYPE_ALLREDUCE, 1 << 20}, Death::KILL, true},
        {4, 3, {UCC_COLL_TYPE_ALLTOALL, 100000}, Death::CRASH, true},
        {5, 2, {UCC_COLL_TYPE_REDUCE, 2}, Death::EXIT, false},
        {10, 9, {UCC_COLL_TYPE_BCAST, 2}, Death::KILL, true}, /* Few ranks ever talk to it. */
    };
    for (const auto &each : cases) {
        Job job       = job_of(each.ranks);
        job.dying     = {each.victim};
        job.may_print = true; /* UCX has its own say about what was under way. */
        job.run([&](Rank &rank) {
            const Members survivors = all_but(rank, each.victim);
            const Team    old_team  = rank.id == each.victim ? Team() : rank.make_team(survivors);

            check(rank, rank.world, each.shape);
            rank.meet();
            if (rank.id == each.victim) {
                Collective last(each.shape, rank.world);
                if (each.midway) {
                    ASSERT_OK(last.start());
                    rank.poll();
                }
                die(rank, each.death);
            }
            call_until_failure(rank, each.shape, GetParam());
            expect_named(rank, job, each.victim);
            EXPECT_EQ(UCC_ERR_IO_ERROR, rank.call(rank.world, BARRIER));

            Matrix().random(rank, old_team, 1);
            ASSERT_OK(rank.destroy_team(rank.world));
            Matrix().at_size(rank, rank.make_team(survivors), 300000 / rank.size);
        });
    }
}

TEST_P(Deaths, FailQueuedAndTaggedCallsToo)
{
    Job job       = job_of(3);
    job.dying     = {2};
    job.may_print = true;
    job.run([](Rank &rank) {
        std::deque<Collective> calls;
        for (size_t i = 0; i < 8 && rank.id != 2; i++) {
            Collective &call =
                calls.emplace_back(Shape{UCC_COLL_TYPE_ALLGATHER, i % 2 ? 2U : 50000U}, rank.world);
            call.args.mask |= i < 4 ? 0 : UCC_COLL_ARGS_FIELD_TAG | UCC_COLL_ARGS_FIELD_ACTIVE_SET;
            call.args.tag        = i;
            call.args.active_set = {0, 1, 3};
            ASSERT_OK(call.start());
        }
        rank.meet();
        if (rank.id == 2)
            die(rank);
        for (Collective &call : calls) {
            EXPECT_EQ(UCC_ERR_IO_ERROR, call.finish(rank));
            EXPECT_TRUE(call.in_bounds());
        }
        expect_noticed_in_time(rank, GetParam());
    });
}

/* The survivor's socket is full, and it has yet to read the victim's last messages. So its next
 * write meets the error, in the middle of a message. */
TEST_P(Deaths, FailSendsThatArePartlyWritten)
{
    Job job       = job_of(2);
    job.dying     = {1};
    job.may_print = true;
    job.env("UCC_TL_SHM_ONE_COPY", "never").run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLGATHER, 4 << 20}, rank.world);
        check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALL, 100});
        ASSERT_OK(call.start());
        for (unsigned turn = 0; turn < 6; turn++) {
            for (unsigned polls = rank.id ? 2 : 300; polls > 0 && turn % 2 == rank.id; polls--)
                tutti_context_advance(rank.context);
            rank.meet(false);
        }
        if (rank.id == 1)
            die(rank);
        usleep(100000);
        EXPECT_EQ(UCC_ERR_IO_ERROR, call.finish(rank));
    });
}

TEST_P(Deaths, WhileATeamIsMadeFailItsCreation)
{
    for (const auto &[victim, posts] : {std::pair(0U, false), {3U, false}, {1U, true}}) {
        Job job       = job_of(4);
        job.dying     = {victim};
        job.may_print = true; /* UCX has its own say about connections that it cannot make. */
        job.run_bare([&, victim = victim, posts = posts](Rank &rank) {
            ASSERT_OK(rank.open_context());
            rank.meet();
            if (rank.id != victim || posts) {
                ASSERT_OK(rank.post_team(rank.by_map(rank.everyone()), &rank.world));
            }
            if (rank.id == victim)
                die(rank);

            const ucc_status_t status = rank.wait_team(&rank.world);
            EXPECT_EQ(UCC_ERR_IO_ERROR,
                      status == UCC_OK && posts ? rank.call(rank.world, BARRIER) : status);
            expect_noticed_in_time(rank, GetParam());
            expect_named(rank, job, victim);
            ASSERT_OK(rank.destroy_team(rank.world));
            Matrix().random(rank, rank.make_team(all_but(rank, victim)), 1);
            rank.meet();
        });
    }
}

/* The peer's kernel has taken the connection, and then resets it at UCX's first words. */
TEST(Death, WhileUcxConnectsFailsOnlyTheTeam)
{
    if (!can_make_machines())
        GTEST_SKIP() << "making machines takes root";
    Job job       = job_on(Route::MACHINES, 2);
    job.dying     = {1};
    job.may_print = true;
    job.run_bare([&](Rank &rank) {
        ASSERT_OK(rank.open_context());
        rank.meet(false);
        if (rank.id == 1) {
            prepare_to_die(rank);
            raise(SIGSTOP);
        }
        after_ucx_connects([&] {
            usleep(50000);
            if (!rank.gone(1))
                kill(rank.pid(1), SIGKILL);
            rank.meet(false);
        });
        EXPECT_EQ(UCC_ERR_IO_ERROR, rank.try_team(rank.by_map(rank.everyone()), &rank.world));
        EXPECT_TRUE(rank.gone(1));
        expect_named(rank, job, 1);
    });
}

TEST(Death, WithinTheClientsAllgatherEndsAtTheSetUpTimeout)
{
    for (const bool in_context : {true, false}) {
        Job job(2);
        job.dying = {1};
        job.env("UCC_SETUP_TIMEOUT", "200ms").run_bare([&](Rank &rank) {
            if (rank.id == 1)
                die(rank);
            EXPECT_EQ(UCC_ERR_TIMED_OUT, rank.try_open(in_context));
            EXPECT_TRUE(mentions(rank.said(), {"allgather", "UCC_SETUP_TIMEOUT"}));
        });
    }
}

TEST_P(Deaths, OfARankThatHasDoneItsPartDisturbNobody)
{
    Job job   = job_of(3);
    job.dying = {2};
    job.run([](Rank &rank) {
        check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, 2});
        const Team pair = rank.id == 2 ? Team() : rank.make_team({0, 1});
        rank.meet();
        if (rank.id == 2)
            die(rank, Death::EXIT);
        rank.meet();
        rank.poll_for(0.15);
        Matrix().random(rank, pair, 1);
    });
}

TEST_P(Deaths, OneSurvivorMayGiveUpWhileTheOthersGoOn)
{
    Job job       = job_of(4);
    job.dying     = {3};
    job.may_print = true;
    job.run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLREDUCE, 200000}, rank.world);
        if (rank.id != 3) {
            ASSERT_OK(call.start());
        }
        if (rank.id == 3)
            stamp(rank);
        rank.meet();
        if (rank.id == 3)
            die(rank);
        if (rank.id == 1) {
            ASSERT_OK(ucc_context_destroy(std::exchange(rank.context, nullptr)));
        }
        /* The others end with the status of whichever cause they see first. */
        const ucc_status_t status = call.finish(rank);
        const bool by_rank_1      = rank.id == 1 || mentions(rank.said(), {"failed it: Invalid"});
        EXPECT_EQ(by_rank_1 ? UCC_ERR_INVALID_PARAM : UCC_ERR_IO_ERROR, status);
        expect_noticed_in_time(rank, GetParam());
    });
}

/* Rank 1 knows of the death and goes round rank 0's queue, so nothing keeps rank 0 waiting. */
TEST(Death, ThatJamsAnIdleRankIsFoundBeforeItsNextTeam)
{
    Job job       = job_on(Route::UCP, 3);
    job.dying     = {2};
    job.may_print = true;
    job.run([&](Rank &rank) {
        const Team pair = rank.id == 0 ? Team() : rank.make_team({1, 2});
        check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALL, 8});
        rank.meet();
        usleep(150000);
        Team team;
        if (rank.id == 0) { /* It looks for deaths now, and so not again for a while. */
            ASSERT_OK(rank.post_team(rank.by_map({0, 1}), &team));
            rank.poll_for(0.01);
        }
        rank.meet(false);
        if (rank.id == 2) {
            Collective last({UCC_COLL_TYPE_GATHER, 8}, rank.world);
            return die_within(rank, last);
        }
        rank.meet(false);
        if (rank.id == 1) {
            EXPECT_EQ(UCC_ERR_IO_ERROR, rank.call(pair, BARRIER));
            ASSERT_OK(rank.post_team(rank.by_map({0, 1}), &team));
        }
        rank.meet(false);
        if (rank.wait_team(&team) != UCC_OK)
            team = rank.make_team({0, 1});
        check(rank, team, {UCC_COLL_TYPE_ALLREDUCE, 3});
        rank.meet();
    });
}

TEST(Death, WithinAWriteToUcxsQueueJamsNobody)
{
    for (const auto &each :
         {std::pair(Route::UCP, true), {Route::DEFAULT, true}, {Route::DEFAULT, false}}) {
        const Route route       = each.first;
        const bool  has_network = each.second;
        Job         job         = job_on(route, 4).env("UCX_TLS", has_network ? "all" : "sm,self");
        job.dying               = {3};
        job.may_print           = true;
        job.before              = [&](unsigned id) {
            if (id == 3 && route == Route::DEFAULT) /* Its teams then do without tl/shm. */
                refuse_system_call(SYS_accept4, EMFILE);
        };
        job.run([&](Rank &rank) {
            const Members survivors = all_but(rank, 3);
            const Team    old_team  = rank.id == 3 ? Team() : rank.make_team(survivors);
            const Shape   large     = {UCC_COLL_TYPE_ALLTOALL, 50000};

            check(rank, rank.world, large);
            rank.meet();
            Collective last({UCC_COLL_TYPE_GATHER, 8}, rank.world);
            if (rank.id == 3)
                return die_within(rank, last);
            rank.meet(false);
            EXPECT_TRUE(last.sound(last.run(rank)));
            Collective call(large, rank.world);
            EXPECT_EQ(UCC_ERR_IO_ERROR, call.run(rank));
            expect_noticed_in_time(rank, route);
            expect_named(rank, job, 3);
            if (!has_network) {
                Team team;
                EXPECT_EQ(UCC_ERR_NO_RESOURCE, rank.try_team(rank.by_map(survivors), &team));
                return;
            }
            Matrix().at_size(rank, rank.make_team(survivors), 100000);

            Collective         old(large, old_team);
            const ucc_status_t status = old.run(rank);
            EXPECT_TRUE(old.sound(status));
            EXPECT_EQ(route == Route::UCP ? UCC_ERR_IO_ERROR : UCC_OK, status);
            EXPECT_TRUE(route != Route::UCP || mentions(rank.said(), {"shared queue"}));
        });
    }
}
