/* Survivors agree, shrink and grow. test/recovery/ has the simulation of the protocol itself. */
#include "../harness/faults.h"
#include "../harness/random.h"
#include "../harness/threads.h"

#include <ucc/api/tutti_ext.h>

#include <malloc.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <cstring>

namespace
{

const Shape SUM = {UCC_COLL_TYPE_ALLREDUCE, 2};

struct Outcome {
    ucc_status_t status;
    Members      failed;
    uint64_t     value, bits, last_call, joined;
    Team         team;
};

/* The teams that recoveries have given this process. Those that are left go at its exit. */
struct Given : std::set<ucc_team_h> {
    ~Given() { std::for_each(begin(), end(), ucc_team_destroy); }
} given;

ucc_status_t destroy(Rank &rank, Team &team)
{
    given.erase(team.handle);
    return rank.destroy_team(team);
}

Outcome finish(Rank &rank, tutti_recovery_h recovery)
{
    tutti_outcome_t    got     = {};
    const ucc_status_t status  = tutti_recovery_wait(recovery, INFINITY, &got);
    Outcome            outcome = {status,        {got.failed, got.failed + got.n_failed},
                                  got.value,     got.bits,
                                  got.last_call, got.joined,
                                  {got.team}};
    EXPECT_OK(tutti_recovery_finalize(recovery));
    if (got.team) {
        given.insert(got.team);
        rank.wait_team(&outcome.team); /* It fails if a member has died since. */
    }
    return outcome;
}

Outcome run(Rank &rank, decltype(tutti_team_agree_post) post, const Team &team,
            const tutti_recovery_args_t &args = {})
{
    tutti_recovery_h   recovery;
    const ucc_status_t status = post(team.handle, &args, &recovery);
    return status == UCC_OK ? finish(rank, recovery) : Outcome{status};
}

/* Destroys the team, and puts its successor in its place. */
Outcome replace(Rank &rank, decltype(tutti_team_agree_post) post, Team &team,
                const tutti_recovery_args_t &args = {})
{
    Outcome outcome = run(rank, post, team, args);
    EXPECT_OK(outcome.status) << tutti_last_error();
    EXPECT_OK(destroy(rank, team));
    team = outcome.team;
    return outcome;
}

ucc_status_t sum(const Rank &rank, const Team &team)
{
    Collective         call(SUM, team);
    const ucc_status_t status = call.run(rank);
    EXPECT_TRUE(call.sound(status));
    return status;
}

/* Made before the job, so that all its processes share it. */
struct Ticket {
    std::atomic<size_t> bytes;
    char                data[8192];

    static Ticket &shared()
    {
        return *static_cast<Ticket *>(mmap(nullptr, sizeof(Ticket), PROT_READ | PROT_WRITE,
                                           MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    }

    void issue(const Team &team)
    {
        void  *made;
        size_t length;
        ASSERT_OK(tutti_team_ticket(team.handle, &made, &length));
        memcpy(data, made, length);
        free(made);
        bytes = length;
    }

    tutti_recovery_h apply(Rank &rank, uint64_t key = 0) const
    {
        tutti_recovery_h recovery = nullptr;
        EXPECT_OK(rank.context ? UCC_OK : rank.open_context(false));
        while (!bytes)
            usleep(100);
        EXPECT_OK(tutti_team_join_post(rank.context, data, bytes, key, &recovery));
        return recovery;
    }
};

/* The job's first ranks make `world`, on contexts that know nobody else. */
void open_among_first(Rank &rank, unsigned count)
{
    Members members = rank.everyone();
    members.resize(count);
    ASSERT_OK(rank.open_context(false));
    if (rank.id < count)
        rank.world = rank.make_team(rank.by_oob(members));
}

Job deadly(Job job, const Members &dying)
{
    job.dying     = dying;
    job.may_print = true;
    return job;
}

} // namespace

/* A suite on the default route and without UCX, and in long runs on these routes too. */
#define LONGER_SUITE(Suite, ...)                                                     \
    using Suite = Routed;                                                            \
    INSTANTIATE_TEST_SUITE_P(                                                        \
        , Suite,                                                                     \
        testing::ValuesIn(test_setting("TUTTI_TEST_RECOVERIES", 0)                   \
                              ? std::vector{Route::DEFAULT, Route::SHM, __VA_ARGS__} \
                              : std::vector{Route::DEFAULT, Route::SHM}),            \
        testing::PrintToStringParamName())

ROUTED_SUITE(Recovery, EVERY_ROUTE);
AGAIN_WITH_PROGRESS_THREAD(Recovery, Route::DEFAULT);

/* Rank 1 alone has ended a fourth call well. */
TEST_P(Recovery, SurvivorsAgreeOnTheDeadAValueAndTheLastCallAndShrink)
{
    deadly(job_of(5), {0, 3}).run([](Rank &rank) {
        for (int call = 0; call < 3; call++)
            ASSERT_OK(sum(rank, rank.world));
        if (rank.id == 1)
            check(rank, rank.world, {UCC_COLL_TYPE_BCAST, 0, UCC_DT_INT32, UCC_OP_SUM, 1});
        rank.meet();
        if (rank.id == 0 || rank.id == 3)
            die(rank);
        rank.meet();

        const Outcome agreed = run(rank, tutti_team_agree_post, rank.world,
                                   {.value = 10 + rank.id, .bits = ~(1U << rank.id)});
        ASSERT_OK(agreed.status);
        EXPECT_EQ((Members{0, 3}), agreed.failed);
        EXPECT_EQ(11U, agreed.value);
        EXPECT_EQ(~0b10110U, agreed.bits);
        EXPECT_EQ(3U, agreed.last_call);
        EXPECT_EQ(nullptr, agreed.team.handle);

        uint32_t known[5], count = 0;
        ASSERT_OK(tutti_team_failed_ranks(rank.world.handle, known, &count));
        EXPECT_TRUE(count && std::all_of(known, known + count, [](int r) { return r % 3 == 0; }));

        const Outcome shrunk = replace(rank, tutti_team_shrink_post, rank.world);
        EXPECT_EQ((Members{0, 3}), shrunk.failed);
        EXPECT_EQ(3U, shrunk.last_call);
        EXPECT_EQ(3U, rank.world.size);
        EXPECT_EQ(rank.id == 4 ? 2 : rank.id - 1, rank.world.rank);
        Matrix().random(rank, rank.world, 3);
        check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, 100000});
    });
}

/* Debian's UCX may abort a rank whose peer dies within a TCP handshake, so the routes over TCP are
 * left to long runs, with another UCX. */
LONGER_SUITE(RecoveryAmidDeaths, Route::UCP, Route::MACHINES);

/* Timers kill ranks at any point of a grow that has a joiner. Whoever lives ends in one team. */
TEST_P(RecoveryAmidDeaths, EndsInOneTeam)
{
    for (uint64_t round = 0; round < test_setting("TUTTI_TEST_RECOVERIES", 2); round++) {
        Job            job    = job_of(6);
        Ticket        &ticket = Ticket::shared();
        const uint64_t seed   = mix(job.seed, round);
        const unsigned first = seed % 4, second = std::array{0, 1, 2, 3, 5}[mix(seed, 1) % 5];

        deadly(job, {first, second}).run_bare([&](Rank &rank) {
            open_among_first(rank, 5);
            rank.doing("run " + std::to_string(round));
            if (rank.id == 4)
                ticket.issue(rank.world);
            tutti_recovery_h join = rank.id == 5 ? ticket.apply(rank) : nullptr;
            rank.meet();
            if (rank.id == first || rank.id == second) {
                signal(SIGALRM, [](int) { raise(SIGKILL); });
                ualarm(1 + mix(seed, rank.id + 2) % (rank.id == first ? 4000 : 30000), 0);
            }
            Team &team = rank.world;
            if (join)
                team = finish(rank, join).team;
            for (;;) {
                ASSERT_NE(nullptr, team.handle) << tutti_last_error();
                const bool    settled = rank.gone(first) && rank.gone(second);
                const Outcome got     = run(rank, tutti_team_grow_post, team, {.bits = settled});
                ASSERT_OK(got.status);
                if (got.team.handle) {
                    ASSERT_OK(destroy(rank, team));
                    team = got.team;
                } else if (got.bits && team.size == (first == second ? 5 : 4)) {
                    break;
                }
            }
            check(rank, team, SUM);
            rank.meet();
        });
    }
}

TEST_P(Recovery, JoinersFollowTheSurvivorsInTheOrderOfTheirKeys)
{
    Ticket &first = Ticket::shared(), &second = Ticket::shared();
    job_of(5).run_bare([&](Rank &rank) {
        open_among_first(rank, 2);
        Outcome outcome;
        if (rank.id < 2) {
            EXPECT_EQ(nullptr, run(rank, tutti_team_grow_post, rank.world).team.handle);
            (rank.id ? second : first).issue(rank.world);
            outcome = replace(rank, tutti_team_grow_post, rank.world,
                              {.value = 7 + rank.id, .joiners = 1 + rank.id});
        } else {
            outcome = finish(rank, (rank.id == 3 ? first : second).apply(rank, 10 - rank.id));
            ASSERT_OK(outcome.status);
            rank.world = outcome.team;
        }
        EXPECT_EQ(3U, outcome.joined);
        EXPECT_EQ(7U, outcome.value);
        EXPECT_EQ(rank.id < 2 ? rank.id : 6 - rank.id, rank.world.rank);
        Matrix().random(rank, rank.world, 3);

        const uint32_t ranks[] = {4, 0};
        Team           pair;
        if (rank.world.rank % 4 == 0) {
            ASSERT_OK(tutti_team_subset_post(rank.world.handle, ranks, 2, 0, &pair.handle));
            ASSERT_OK(rank.wait_team(&pair));
            EXPECT_EQ(rank.world.rank == 0, pair.rank);
            check(rank, pair, SUM);
            ASSERT_OK(destroy(rank, pair));
        }
        rank.meet();
        ASSERT_OK(destroy(rank, rank.world));
    });
}

TEST_P(Recovery, AStoppedRankLearnsThatItWasDroppedAndJoinsAgain)
{
    Ticket &ticket = Ticket::shared();
    deadly(job_of(3), {}).run([&](Rank &rank) {
        const uint32_t stopped = 0;
        rank.meet();
        if (rank.id == stopped) {
            raise(SIGSTOP);
            EXPECT_EQ(TUTTI_ERR_DROPPED, run(rank, tutti_team_shrink_post, rank.world).status);
            EXPECT_TRUE(mentions(rank.said(), {"rank 0 cannot shrink", "dropped"}));
            ASSERT_OK(destroy(rank, rank.world));
            rank.world = finish(rank, ticket.apply(rank)).team;
        } else {
            await_stop(rank, stopped);
            const Outcome outcome = replace(rank, tutti_team_shrink_post, rank.world,
                                            {.excluded = &stopped, .n_excluded = rank.id - 1});
            EXPECT_EQ(Members{stopped}, outcome.failed);
            check(rank, rank.world, SUM);
            if (rank.id == 1) {
                ticket.issue(rank.world);
                kill(rank.pid(stopped), SIGCONT);
            }
            replace(rank, tutti_team_grow_post, rank.world, {.joiners = rank.id == 1});
        }
        EXPECT_EQ((rank.id + 2) % 3, rank.world.rank);
        check(rank, rank.world, SUM);
    });
}

/* Not under UCC_TLS=ucp, since UCX keeps a local peer's endpoint and queue after its death. */
LONGER_SUITE(UnsanitizedRecovery, Route::MACHINES);

TEST_P(UnsanitizedRecovery, RoundsOfKillShrinkAndGrowLeaveMemoryAndDescriptorsFlat)
{
    const unsigned rounds = test_setting("TUTTI_TEST_RECOVERIES", 6), warm = rounds / 2;
    Ticket        &ticket = Ticket::shared();
    Job            job    = deadly(job_of(3), {});
    job.run_bare([&](Rank &rank) {
        for (unsigned round = 0; rank.id == 2 && round < rounds; round++) {
            if (fork() == 0) {
                prctl(PR_SET_PDEATHSIG, SIGKILL);
                sum(rank, finish(rank, ticket.apply(rank)).team);
                raise(SIGKILL);
            }
            wait(nullptr);
        }
        if (rank.id == 2)
            return;
        const auto used = [&] {
            rank.poll_for(GetParam() == Route::MACHINES ? 1 : 0.15);
            return std::array{mallinfo2().uordblks, open_descriptors(),
                              shared_segments().mapped_bytes};
        };
        open_among_first(rank, 2);
        if (rank.id == 1)
            ticket.issue(rank.world);
        auto before = used();
        for (unsigned round = 0; round < rounds; round++) {
            if (round == warm)
                before = used();
            const Outcome grown =
                replace(rank, tutti_team_grow_post, rank.world, {.joiners = rank.id});
            ASSERT_EQ(1U, grown.joined);
            while (sum(rank, rank.world) == UCC_OK)
                ;
            ASSERT_EQ(Members{2}, replace(rank, tutti_team_shrink_post, rank.world).failed);
            check(rank, rank.world, SUM);
        }
        auto after = used();
        for (int patience = 20; after[2] > before[2] && patience; patience--)
            after = used();
        printf("heap, descriptors, shared bytes: from %zu, %zu, %zu to %zu, %zu, %zu\n", before[0],
               before[1], before[2], after[0], after[1], after[2]);
        EXPECT_LE(after[0], before[0] + 16384);
        EXPECT_LE(after[1], before[1] + 1); /* The doorbell is opened by the first sleep. */
        EXPECT_LE(after[2], before[2]);
    });
    const std::string &log = job.log(1);
    RecordProperty("figures", log.substr(std::min(log.rfind("heap,"), log.size())));
}

TEST(OutageRecovery, OnlyTheMajorityGoesOnAndTheRestJoinAgain)
{
    if (!can_make_machines())
        GTEST_SKIP() << "making network namespaces takes root";
    Job     job    = deadly(Job(5), {}).env("UCC_LINK_TIMEOUT", "2");
    Ticket &ticket = Ticket::shared();
    job.machines   = {0, 1, 1, 0, 1};
    job.run([&](Rank &rank) {
        const bool majority = job.machines[rank.id];
        check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALL, 5000});
        rank.meet();
        if (rank.id == 0)
            rank.net().begin(outage_between(0, 1));
        rank.meet();
        const Outcome outcome = run(rank, tutti_team_shrink_post, rank.world);
        if (majority) {
            ASSERT_OK(outcome.status);
            EXPECT_EQ((Members{0, 3}), outcome.failed);
            check(rank, outcome.team, SUM);
        } else {
            EXPECT_EQ(TUTTI_ERR_DROPPED, outcome.status);
            EXPECT_TRUE(mentions(rank.said(), {"no majority"}));
            const Outcome anyway =
                run(rank, tutti_team_shrink_post, rank.world, {.flags = TUTTI_RECOVERY_ANY_SIZE});
            EXPECT_EQ((Members{1, 2, 4}), anyway.failed);
            check(rank, anyway.team, SUM);
        }
        rank.meet();
        if (rank.id == 0)
            rank.net().restore();
        rank.meet();
        if (majority) {
            ASSERT_OK(destroy(rank, rank.world));
            rank.world = outcome.team;
            if (rank.id == 1)
                ticket.issue(rank.world);
            replace(rank, tutti_team_grow_post, rank.world, {.joiners = rank.id == 1 ? 2U : 0U});
        } else {
            rank.close();
            rank.world = finish(rank, ticket.apply(rank)).team;
        }
        EXPECT_EQ(5U, rank.world.size);
        check(rank, rank.world, SUM);
    });
}

TEST(RecoveryRules, HalfIsNoMajorityUnlessTheRestHaveEnded)
{
    deadly(Job(2), {1}).run([](Rank &rank) {
        const uint32_t other  = 1 - rank.id;
        const auto     shrink = [&](uint32_t n_excluded, uint32_t flags) {
            return run(rank, tutti_team_shrink_post, rank.world,
                           {.excluded = &other, .n_excluded = n_excluded, .flags = flags});
        };
        EXPECT_EQ(TUTTI_ERR_DROPPED, shrink(1, 0).status);
        EXPECT_EQ(1U, shrink(1, TUTTI_RECOVERY_EXCLUDED_HAVE_ENDED).team.size);
        rank.meet();
        if (rank.id == 1)
            die(rank);
        EXPECT_EQ(1U, shrink(0, 0).team.size);
    });
}

TEST(RecoveryRules, ARankThatWithdrawsIsLeftOutAndALateOneIsNamed)
{
    deadly(Job(3), {}).env("UCC_LATE_WARNING", "50ms").run([](Rank &rank) {
        tutti_recovery_h recovery;
        tutti_outcome_t  outcome;
        if (rank.id == 2) {
            while (!rank.word(RELEASED))
                rank.poll();
            ASSERT_OK(destroy(rank, rank.world));
            return;
        }
        ASSERT_OK(tutti_team_agree_post(rank.world.handle, nullptr, &recovery));
        for (std::string said; rank.id == 0 && !mentions(said, {"to agree, for rank 2"});
             said += rank.said())
            ASSERT_EQ(UCC_INPROGRESS, tutti_recovery_wait(recovery, 0.01, &outcome));
        rank.word(RELEASED) |= rank.id == 0;
        EXPECT_EQ(Members{2}, finish(rank, recovery).failed);
    });
}

TEST(RecoveryRules, MisuseGetsAStatusAndALine)
{
    Ticket &ticket = Ticket::shared();
    deadly(Job(3), {}).run_bare([&](Rank &rank) {
        const auto refused = [&](ucc_status_t due, ucc_status_t got, const char *words) {
            EXPECT_EQ(due, got);
            EXPECT_TRUE(mentions(rank.said(), {words}));
        };
        const ucc_status_t bad = UCC_ERR_INVALID_PARAM;
        tutti_recovery_h   recovery;
        open_among_first(rank, 2);
        if (rank.id == 0)
            ticket.issue(rank.world);
        rank.meet();
        if (rank.id == 1)
            refused(bad,
                    tutti_team_join_post(rank.context, ticket.data, ticket.bytes - 8, 0, &recovery),
                    "no ticket");
        if (rank.id < 2) {
            const uint32_t twice[] = {rank.id, rank.id};
            ucc_team_h     subset;
            refused(bad, tutti_team_shrink_post(nullptr, nullptr, &recovery), "NULL");
            refused(bad, tutti_team_subset_post(rank.world.handle, twice, 2, 0, &subset), "twice");
            refused(
                bad,
                run(rank, tutti_team_shrink_post, rank.world, {.excluded = twice, .n_excluded = 1})
                    .status,
                "cannot leave out");
            refused(UCC_ERR_NOT_SUPPORTED,
                    run(rank, tutti_team_shrink_post, rank.world, {.flags = 4}).status, "flags");
            refused(bad,
                    run(rank, rank.id ? tutti_team_agree_post : tutti_team_shrink_post, rank.world)
                        .status,
                    "ranks disagree");
        }
        rank.meet();
        if (rank.id == 0) { /* Its next team has another secret. */
            ASSERT_OK(destroy(rank, rank.world));
            Ticket other;
            other.issue(rank.make_team(rank.by_oob({0})));
        }
        rank.meet();
        if (rank.id == 2)
            refused(bad, finish(rank, ticket.apply(rank)).status, "has destroyed that team");
        rank.meet();
        if (rank.id == 0)
            rank.close();
        rank.meet();
        if (rank.id == 2)
            refused(UCC_ERR_IO_ERROR, finish(rank, ticket.apply(rank)).status, "has died or left");
    });
}
