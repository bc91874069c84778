/* Each allocation or system call of set-up may fail. */
#include "../harness/intercept.h"
#include "../harness/routes.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

namespace
{

/* Makes all that a program makes, and calls each path once. Returns whether the team was made. */
bool set_up_and_use(Rank &rank, bool by_oob)
{
    if (rank.try_open(!by_oob) != UCC_OK)
        return false;
    for (const Shape &shape : {Shape{UCC_COLL_TYPE_ALLREDUCE, 2},
                               {UCC_COLL_TYPE_ALLREDUCE, 100000},
                               {UCC_COLL_TYPE_ALLGATHERV, 100000}}) {
        Collective call(shape, rank.world);
        EXPECT_TRUE(call.sound(call.run(rank)));
    }
    return true;
}

} // namespace

ROUTED_SUITE(Exhaustion, Route::DEFAULT, Route::SHM);

/* The library is loaded once in a process, so each step needs a new one. */
TEST(LibraryExhaustion, EachCallOfOpeningTheLibraryMayFail)
{
    for (unsigned long step = 1;; step++) {
        Job job(1);
        job.may_print     = true;
        const bool passed = job.run_bare([&](Rank &rank) {
            Intercepted &intercepted = intercept_library();
            intercepted.fail_from = intercepted.fail_to = step;
            if (rank.read_config() != UCC_OK) {
                EXPECT_NE("", rank.said()) << intercepted.failed << " failed at step " << step;
            }
            if (!intercepted.failed)
                puts("past the end");
        });
        if (!passed || mentions(job.log(0), {"past the end"})) {
            EXPECT_GT(step, 5);
            break;
        }
    }
}

TEST_P(Exhaustion, EachCallOfSetUpMayFailOnOneRank)
{
    for (const unsigned unlucky : {0, 1}) {
        Job job       = job_of(2);
        job.may_print = true;
        /* A rank without memory for the client's allgather cannot tell its peers so. */
        job.env("UCC_SETUP_TIMEOUT", "500ms").run_bare([&](Rank &rank) {
            Intercepted &intercepted = intercept_library();
            const bool   by_oob      = unlucky == 1;

            ASSERT_OK(rank.read_config());
            rank.meet();
            ASSERT_TRUE(set_up_and_use(rank, by_oob)); /* UCX keeps a few descriptors for good. */
            rank.meet();
            rank.close();
            const size_t descriptors = open_descriptors();

            for (unsigned long step = 1;; step++) {
                rank.doing("failing step " + std::to_string(step));
                ASSERT_OK(by_oob ? rank.open_context(false) : rank.read_config());
                rank.meet();
                intercepted           = {};
                intercepted.fail_from = intercepted.fail_to = rank.id == unlucky ? step : 0;
                const bool  made                            = set_up_and_use(rank, by_oob);
                const char *failed                          = intercepted.failed;
                intercepted                                 = {};

                rank.doing("after failing step " + std::to_string(step) + " " +
                           (failed ? failed : ""));
                EXPECT_EQ(std::vector<uint64_t>(2, made), rank.gather(made));
                if (!made && !by_oob &&
                    rank.gather(rank.context != nullptr) == std::vector<uint64_t>(2, 1)) {
                    if (rank.world.handle) {
                        ASSERT_OK(rank.destroy_team(rank.world));
                    }
                    set_up_and_use(rank, by_oob); /* A second try must not hang either. */
                }
                const bool more = rank.gather(failed != nullptr)[unlucky];
                rank.close();
                ASSERT_EQ(descriptors, open_descriptors()) << "step " << step;
                ASSERT_TRUE(shared_segments().inodes.empty()) << "step " << step;
                if (!more) {
                    EXPECT_TRUE(made);
                    EXPECT_GT(step, 20);
                    break;
                }
            }
        });
    }
}

TEST_P(Exhaustion, ARankMayRunOutOfDescriptorsBeforeATeamIsMade)
{
    for (const unsigned unlucky : {0, 2}) {
        Job job       = job_of(3);
        job.may_print = true;
        job.run([&](Rank &rank) {
            rlimit plenty{};
            Team   team;
            getrlimit(RLIMIT_NOFILE, &plenty);
            const rlimit none = {3, plenty.rlim_max};
            setrlimit(RLIMIT_NOFILE, rank.id == unlucky ? &none : &plenty);

            ASSERT_OK(rank.post_team(rank.by_map(rank.everyone()), &team));
            const bool made = rank.wait_team(&team) == UCC_OK;
            EXPECT_EQ(std::vector<uint64_t>(3, made), rank.gather(made));
            if (made)
                Matrix().random(rank, team, 1);
            Matrix().random(rank, rank.world, 1);

            setrlimit(RLIMIT_NOFILE, &plenty);
            Matrix().random(rank, rank.make_team(rank.everyone()), 1);
        });
    }
}

/* No rank has met another yet, so tl/shm has yet to pass its segments. */
TEST(ShmExhaustion, DescriptorsMayRunOutAtEachStepOfTheFirstTeam)
{
    unsigned failures = 0;
    for (const unsigned unlucky : {0, 2}) {
        for (rlim_t spare = 0;; spare++) {
            Job job       = job_on(Route::SHM, 3);
            job.may_print = true;
            ASSERT_TRUE(job.run_bare([&](Rank &rank) {
                ASSERT_OK(rank.read_config());
                rank.doing(std::to_string(spare) + " descriptors to spare");
                const int for_leak_check[] = {dup(0), dup(0), dup(0)};
                int       next             = dup(0);
                for (rlim_t left = spare; left; next++) /* The limit is on the numbers. */
                    left -= fcntl(next + 1, F_GETFD) < 0;
                const rlimit limit = {static_cast<rlim_t>(next + 1), static_cast<rlim_t>(next + 1)};
                if (rank.id == unlucky)
                    setrlimit(RLIMIT_NOFILE, &limit);

                const bool made = rank.try_open() == UCC_OK;
                EXPECT_EQ(std::vector<uint64_t>(3, made), rank.gather(made));
                EXPECT_NE(made, !rank.said().empty());
                if (made)
                    Matrix().random(rank, rank.world, 1);
                rank.meet();
                for (const int fd : for_leak_check)
                    close(fd);
            }));
            if (job.log(0).empty())
                break;
            failures++;
        }
    }
    EXPECT_GT(failures, 4);
}
