/* What the library takes from the machine. */
#include "../harness/intercept.h"
#include "../harness/routes.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <deque>

namespace
{

constexpr size_t   KIB = 1 << 10, MIB = 1 << 20;
constexpr unsigned NOBODY = 65534;

void share_own_dev_shm(Rank &rank, size_t bytes)
{
    if (rank.id == 0)
        own_shared_memory(bytes);
    rank.meet();
    if (rank.id != 0)
        join_shared_memory(rank.pid(0));
    rank.meet();
}

void large_calls(const Rank &rank)
{
    Matrix matrix;
    matrix.collectives = {UCC_COLL_TYPE_BCAST, UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_ALLGATHER,
                          UCC_COLL_TYPE_ALLTOALLV, UCC_COLL_TYPE_GATHER};
    matrix.at_size(rank, rank.world, MIB);
}

/* Counts the calling thread's system calls, and skips them. Only pselect and exit still work. */
std::atomic<long> trapped_calls, last_trapped;

void trap_system_calls()
{
    sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_rt_sigreturn, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_pselect6, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const sock_fprog program = {std::size(filter), filter};
    struct sigaction action {
    };

    action.sa_flags     = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t *info, void *) {
        trapped_calls++;
        last_trapped = info->si_syscall;
    };
    sigaction(SIGSYS, &action, nullptr);
    ASSERT_EQ(0, prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    ASSERT_EQ(0, prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

} // namespace

TEST(SharedMemory, NothingIsLeftAfterKill9)
{
    if (!can_make_machines())
        GTEST_SKIP() << "mounting a /dev/shm takes root";
    Job job(4);
    job.dying = {1, 2, 3};
    job.run_bare([](Rank &rank) {
        share_own_dev_shm(rank, 64 * MIB);
        if (rank.id != 0) {
            ASSERT_OK(rank.open_context(false));
            rank.world = rank.make_team(rank.by_oob({1, 2, 3}));
            large_calls(rank);
            EXPECT_GT(shared_segments().mapped_bytes, 0);
            rank.meet();
            raise(SIGKILL);
        }
        rank.meet();
        rank.meet();
        EXPECT_EQ(std::vector<std::string>(), list_directory("/dev/shm"));
        const std::string system_v = read_file("/proc/sysvipc/shm");
        EXPECT_EQ(1, std::count(system_v.begin(), system_v.end(), '\n')) << system_v;
    });
}

TEST(SharedMemory, AnotherUserGetsNoneOfOursEvenAsATeamMate)
{
    if (geteuid() != 0)
        GTEST_SKIP() << "changing the user takes root";
    Job(3).run_bare([](Rank &rank) {
        ASSERT_OK(rank.open_lib()); /* The other user may not be able to read the build tree. */
        if (rank.id == 2)
            become_user(NOBODY);
        rank.open();
        large_calls(rank);
        check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, 2});

        const std::set<ino_t>       mine   = shared_segments().inodes;
        const std::vector<uint64_t> counts = rank.gather(mine.size());
        ASSERT_GT(counts[0], 0);
        auto next = mine.begin();
        for (uint64_t i = 0; i < *std::max_element(counts.begin(), counts.end()); i++) {
            const std::vector<uint64_t> inodes = rank.gather(next == mine.end() ? 0 : *next++);
            EXPECT_TRUE(rank.id != 2 || !(mine.count(inodes[0]) || mine.count(inodes[1])));
        }
        if (rank.id == 0)
            for (const std::string &fd : list_directory("/proc/self/fd")) {
                struct stat file {
                };
                if (fstat(std::stoi(fd), &file) == 0 && mine.count(file.st_ino)) {
                    EXPECT_EQ(0, file.st_mode & (S_IRWXG | S_IRWXO));
                }
            }
        rank.meet();
    });
}

TEST(HeavySharedMemory, AThousandTeamsOfEightTakeAbout4KiBARankEach)
{
    if (!can_make_machines())
        GTEST_SKIP() << "mounting a /dev/shm takes root";
    Job(8).run_bare([](Rank &rank) {
        share_own_dev_shm(rank, 64 * MIB);
        rank.open();
        large_calls(rank);
        const size_t for_context = shared_segments().mapped_bytes;
        const size_t descriptors = open_descriptors();

        std::vector<Team> teams(1000);
        for (Team &team : teams)
            team = rank.make_team(rank.everyone());
        for (size_t i = 0; i < teams.size(); i++)
            check(rank, teams[i], {UCC_COLL_TYPE_ALLREDUCE, i % 100 ? 2U : 50000U});

        const size_t all      = shared_segments().mapped_bytes,
                     for_team = (all - for_context) / teams.size();
        EXPECT_GT(for_team, 0);
        EXPECT_LE(for_team / rank.size, 4 * KIB + 512);
        EXPECT_LE((for_context - for_team) / rank.size, MIB);
        EXPECT_LT(all, 64000000);
        EXPECT_LT(open_descriptors(), descriptors + 16);

        for (Team &team : teams)
            ASSERT_OK(rank.destroy_team(team));
        rank.meet();
        rank.close();
        EXPECT_TRUE(shared_segments().inodes.empty());
    });
}

/* UCX leaks when it cannot get its own segments. */
TEST(UnsanitizedSharedMemory, ALargeAllreduceWorksWithASmallDevShmAndWithAFullOne)
{
    if (!can_make_machines())
        GTEST_SKIP() << "mounting a /dev/shm takes root";
    for (const size_t free_bytes : {64 * MIB, 8 * KIB})
        Job(4).run_bare([&](Rank &rank) {
            share_own_dev_shm(rank, 64 * MIB);
            if (rank.id == 0 && free_bytes < 64 * MIB) {
                const int filler = open("/dev/shm/filler", O_CREAT | O_WRONLY | O_CLOEXEC, 0600);
                ASSERT_EQ(0, fallocate(filler, 0, 0, static_cast<off_t>(64 * MIB - free_bytes)));
            }
            rank.meet();
            rank.open();
            check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, 4 * MIB, UCC_DT_FLOAT32});
            rank.meet();
            if (free_bytes < 64 * MIB)
                rank.said(); /* UCX complains of its own segments. */
        });
}

ROUTED_SUITE(CopyPath, Route::DEFAULT, Route::SHM);

TEST_P(CopyPath, IsFoundWhereSeccompRefusesCrossProcessCopies)
{
    for (const unsigned refusing : {0b11, 0b10}) {
        Job job    = job_of(2).env("UCC_TL_SHM_ONE_COPY", "always");
        job.before = [&](unsigned rank) {
            if (refusing >> rank & 1) {
                refuse_system_call(SYS_process_vm_readv, EPERM);
                refuse_system_call(SYS_process_vm_writev, EPERM);
            }
        };
        job.run(large_calls);
    }
}

TEST_P(CopyPath, IsFoundWhereARankStopsBeingReadableAfterSetUp)
{
    job_of(2).env("UCC_TL_SHM_ONE_COPY", "always").run([](Rank &rank) {
        large_calls(rank);
        refuse_system_call(SYS_process_vm_readv, EPERM);
        large_calls(rank);
    });
}

TEST_P(CopyPath, UnsanitizedIsAgreedWhereSomeRanksAreInAnotherUserNamespace)
{
    if (!can_make_user_namespace())
        GTEST_SKIP() << "the kernel refuses user namespaces";
    for (const unsigned ranks : {2, 4}) {
        Job job    = job_of(ranks);
        job.before = [](unsigned rank) { rank % 2 ? enter_user_namespace() : void(); };
        job.run([](Rank &rank) {
            for (unsigned root = 0; root < rank.size; root++)
                check(rank, rank.world, {UCC_COLL_TYPE_BCAST, MIB, UCC_DT_UINT8, UCC_OP_SUM, root});
            large_calls(rank);
        });
    }
}

/* The ranks take turns outside the library, so that no call waits long enough to leave the path. */
TEST(SmallMessages, UnsanitizedNeedNoAllocationLockOrSystemCall)
{
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof(cores), &cores) == 0 && CPU_COUNT(&cores) < 2)
        GTEST_SKIP() << "on one core, waiters yield";
    Job(2).run_bare([](Rank &rank) {
        const Intercepted     &intercepted = intercept_library();
        std::deque<Collective> calls;
        int64_t                turn     = 0;
        unsigned               failures = 0;

        const auto call_each = [&] {
            for (Collective &call : calls) {
                failures += call.start() != UCC_OK;
                rank.word(rank.id) = ++turn;
                for (const timespec nap = {0, 1000}; rank.word(1 - rank.id) < turn;)
                    pselect(0, nullptr, nullptr, nullptr, &nap, nullptr);
                while (ucc_collective_test(call.request) == UCC_INPROGRESS)
                    ucc_context_progress(rank.context);
                failures += call.finish(rank) != UCC_OK;
            }
        };
        rank.open();
        for (const ucc_coll_type_t type : all_collectives()) {
            Shape shape   = {type, 2, UCC_DT_FLOAT32};
            shape.unknown = true;
            calls.emplace_back(shape, rank.world);
        }
        call_each();
        const Intercepted before = intercepted;
        in_threads(1, [&](unsigned) {
            trap_system_calls();
            for (unsigned round = 0; round < 60; round++)
                call_each();
            syscall(SYS_exit, 0); /* A thread's usual end makes system calls. */
        });
        EXPECT_EQ(0, failures);
        EXPECT_EQ(0, trapped_calls) << "the last was number " << last_trapped;
        EXPECT_EQ(before.calls, intercepted.calls) << "the last was " << intercepted.last_call;
        EXPECT_EQ(before.locks, intercepted.locks);
        EXPECT_GT(before.calls, 0);
        for (const Collective &call : calls)
            EXPECT_TRUE(call.correct());
        rank.meet();
    });
}
