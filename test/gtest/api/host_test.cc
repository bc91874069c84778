/* The process that hosts the library keeps its signals and its descriptors. */
#include "../harness/routes.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

namespace
{

constexpr unsigned NOBODY = 65534;

volatile sig_atomic_t handled;

/* The name of this process's descriptor-passing socket, without its leading zero byte. */
std::string own_socket_name()
{
    for (const std::string &fd : list_directory("/proc/self/fd")) {
        sockaddr_un name{};
        socklen_t   length = sizeof(name);
        if (getsockname(std::stoi(fd), reinterpret_cast<sockaddr *>(&name), &length) == 0 &&
            name.sun_family == AF_UNIX && strncmp(name.sun_path + 1, "tutti-", 6) == 0)
            return name.sun_path + 1;
    }
    return "";
}

void connect_and_idle(uint64_t number, unsigned connections)
{
    sockaddr_un name{AF_UNIX};
    const int   length = snprintf(name.sun_path + 1, 32, "tutti-%016lx", number);
    for (unsigned i = 0; i < connections; i++)
        ASSERT_EQ(0, connect(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0),
                             reinterpret_cast<sockaddr *>(&name),
                             offsetof(sockaddr_un, sun_path) + 1 + length));
}

Job job_on_machines(unsigned ranks)
{
    Job job(ranks);
    for (unsigned rank = 0; rank < ranks; rank++)
        job.machines.push_back(rank);
    return job;
}

} // namespace

TEST(UnsanitizedHost, KeepsItsSignalHandlersAndItsSignalStack)
{
    Job(2).run_bare([](Rank &rank) {
        signal(SIGHUP, [](int number) { handled = number; });
        signal(SIGFPE, SIG_IGN);
        const auto state = [] {
            std::vector<void *> words;
            stack_t             stack{};
            for (int number = 1; number < NSIG; number++) {
                struct sigaction action {
                };
                sigaction(number, nullptr, &action);
                words.push_back(reinterpret_cast<void *>(action.sa_handler));
            }
            sigaltstack(nullptr, &stack);
            words.push_back(stack.ss_sp);
            return words;
        };
        const std::vector<void *> before = state();
        rank.open();
        check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, 2});
        EXPECT_EQ(before, state());
        raise(SIGHUP);
        EXPECT_EQ(SIGHUP, handled);
    });
}

TEST(Host, GetsTheSignalsThatItBlocksToWaitFor)
{
    Job(2).run([](Rank &rank) {
        sigset_t       wanted;
        const timespec at_once{};
        sigemptyset(&wanted);
        sigaddset(&wanted, SIGTERM);
        pthread_sigmask(SIG_BLOCK, &wanted, nullptr);
        kill(getpid(), SIGTERM);
        rank.poll_for(0.05);
        EXPECT_EQ(SIGTERM, sigtimedwait(&wanted, nullptr, &at_once));
    });
}

/* Rank 2 is the stranger, as another user and as ours. */
TEST(Host, LosesNoDescriptorsToIdleConnections)
{
    if (geteuid() != 0)
        GTEST_SKIP() << "changing the user takes root";
    for (const bool same_user : {false, true})
        Job(3).run_bare([&](Rank &rank) {
            if (rank.id < 2) {
                ASSERT_OK(rank.open_context(false));
            }
            const uint64_t name =
                rank.gather(rank.id ? 0 : std::stoul(own_socket_name().substr(6), nullptr, 16))[0];
            const size_t descriptors = open_descriptors();
            if (rank.id == 2) {
                rlimit limit{};
                getrlimit(RLIMIT_NOFILE, &limit);
                limit.rlim_cur = limit.rlim_max;
                setrlimit(RLIMIT_NOFILE, &limit);
                same_user ? void() : become_user(NOBODY);
                connect_and_idle(name, 1100);
            }
            rank.meet();
            if (rank.id < 2) {
                check(rank, rank.make_team(rank.by_oob({0, 1})), {UCC_COLL_TYPE_ALLREDUCE, 2});
                EXPECT_LE(open_descriptors(), descriptors + (same_user ? 12 : 4));
            }
            rank.meet();
        });
}

TEST(Host, HasItsSoftLimitOnDescriptorsRaisedOnlyWhereThatIsTooLow)
{
    if (!can_make_machines())
        GTEST_SKIP() << "making machines takes root";
    job_on_machines(6).run_bare([](Rank &rank) {
        ASSERT_OK(rank.read_config());
        const rlimit set = {rank.id % 2 ? 512 : open_descriptors() + 4, 1024};
        rlimit       now{};
        ASSERT_EQ(0, setrlimit(RLIMIT_NOFILE, &set));
        rank.open();
        check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALLV, 10000});
        getrlimit(RLIMIT_NOFILE, &now);
        EXPECT_EQ(rank.id % 2 == 1, now.rlim_cur == set.rlim_cur);
        EXPECT_EQ(set.rlim_max, now.rlim_max);
    });
}

TEST(Host, IsToldOfAHardLimitOnDescriptorsThatCannotHoldATeam)
{
    if (!can_make_machines())
        GTEST_SKIP() << "making machines takes root";
    job_on_machines(20).run_bare([](Rank &rank) {
        Team team;
        ASSERT_OK(rank.open_context());
        const rlimit limit = {open_descriptors() + 24, open_descriptors() + 24};
        if (rank.id == 1) {
            ASSERT_EQ(0, setrlimit(RLIMIT_NOFILE, &limit));
        }
        EXPECT_EQ(UCC_ERR_NO_RESOURCE, rank.try_team(rank.by_map(rank.everyone()), &team));
        rank.meet();
        EXPECT_TRUE(mentions(rank.said(), {rank.id == 1 ? "ulimit -n" : "rank 1 "}));
    });
}
