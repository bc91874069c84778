/* Memory that peers map and read in place. */
#include "../harness/bits.h"
#include "../harness/faults.h"
#include "../harness/sandbox.h"

#include <deque>
#include <fcntl.h>
#include <map>
#include <sstream>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

namespace
{

constexpr size_t MIB = 1 << 20;

/* Memfds of the caller's, at an offset, under ucc_mem_map. */
class Registered : public Allocator
{
public:
    explicit Registered(const Rank &rank) : context(rank.context) {}

    void *allocate(size_t bytes) override
    {
        const size_t page = getpagesize();
        const int    fd   = memfd_create("users-own", MFD_CLOEXEC);
        EXPECT_EQ(0, ftruncate(fd, off_t(bytes + 2 * page)));
        char *base = static_cast<char *>(
            mmap(nullptr, bytes + page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, off_t(page)));
        ucc_mem_map_t              range  = {base + SKIPPED, bytes};
        const ucc_mem_map_params_t params = {&range, 1};
        size_t                     handle_bytes;
        EXPECT_OK(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, &params, &handle_bytes,
                              &handles[range.address]));
        close(fd);
        return range.address;
    }
    void release(void *buffer, size_t bytes) override
    {
        EXPECT_OK(ucc_mem_unmap(&handles[buffer]));
        munmap(static_cast<char *>(buffer) - SKIPPED, bytes + getpagesize());
    }

private:
    static constexpr size_t             SKIPPED = 192;
    ucc_context_h                       context;
    std::map<void *, ucc_mem_map_mem_h> handles;
};

Allocator &mappable = mappable_memory;

/* The peers' files of that name which this process has mapped. */
unsigned views(const std::string &name = "tutti-mappable")
{
    std::istringstream maps(read_file("/proc/self/maps"));
    unsigned           count = 0;
    for (std::string line; std::getline(maps, line);)
        count += line.find(" r--s ") != line.npos && line.find(name) != line.npos;
    return count;
}

/* The files of that name which this process has open, as the bytes of the pages that each has. */
std::vector<size_t> open_files(const char *name)
{
    std::vector<size_t> files;
    for (const std::string &fd : list_directory("/proc/self/fd")) {
        char        target[64] = "";
        struct stat file;
        if (readlink(("/proc/self/fd/" + fd).c_str(), target, sizeof(target) - 1) > 0 &&
            strstr(target, name) && fstat(std::stoi(fd), &file) == 0)
            files.push_back(file.st_blocks * 512);
    }
    return files;
}

std::vector<ucc_coll_type_t> with_data()
{
    std::vector<ucc_coll_type_t> types = all_collectives();
    types.erase(std::remove_if(types.begin(), types.end(), std::not_fn(has_data)), types.end());
    return types;
}

} // namespace

TEST(MappableMemory, EveryCollectiveIsRight)
{
    for (const unsigned ranks : {2, 3, 5, 16})
        Job(ranks).run([](Rank &rank) {
            const Matrix matrix{with_data(), &mappable, &mappable, rank.size < 4 ? 2 * MIB : MIB};
            matrix.random(rank, rank.world, rank.size < 16 ? 4 : 1);
            matrix.at_size(rank, rank.world, rank.size * 40000);
        });
}

TEST(MappableMemory, EveryCollectiveReadsItsSendersInPlace)
{
    Job(2).run([](Rank &rank) {
        for (const ucc_coll_type_t type : with_data()) {
            const bool to_root =
                type & (UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_GATHERV);
            Team team = rank.make_team(rank.everyone());
            rank.doing(collective_name(type));
            rank.meet();
            EXPECT_EQ(0U, views());
            {
                /* A v-collective's block may be drawn empty. */
                std::deque<Collective> calls;
                for (uint64_t seed = 0; seed < 4; seed++) {
                    calls.emplace_back(Shape{type, 40000, UCC_DT_INT32, UCC_OP_SUM, 0, false, seed},
                                       team, mappable, mappable);
                    ASSERT_OK(calls.back().run(rank));
                    EXPECT_TRUE(calls.back().correct());
                }
                EXPECT_EQ(!has_root(type) || (rank.id == 0) == to_root, views());
                rank.meet();
            }
            ASSERT_OK(rank.destroy_team(team));
            rank.meet();
            rank.poll_for(0.02);
        }
    });
}

TEST(MappableMemory, LongCallsAreRightInPlaceToo)
{
    Job(2).run([](Rank &rank) {
        const Matrix matrix{
            {UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_ALLGATHER}, &mappable, &mappable};
        for (const size_t bytes : {MIB - 4, MIB + 4, 9 * MIB + 36})
            matrix.at_size(rank, rank.world, bytes);
    });
}

TEST(MappableMemory, MixesWithOrdinaryBuffersInCallsThatOverlap)
{
    for (const unsigned ranks : {2, 4, 16})
        Job(ranks).run([](Rank &rank) {
            Random shared(rank.seed), own(rank.seed + 1 + rank.id);
            for (unsigned round = 0; round < (rank.size < 16 ? 8U : 1U); round++) {
                std::deque<Collective> calls;
                for (unsigned i = 0; i < 20; i++) {
                    const ucc_coll_type_t type   = with_data()[shared.below(with_data().size())];
                    const bool            all    = shared.one_in(3);
                    const auto            memory = [&]() -> Allocator            &{
                        return all || !own.one_in(rank.size) ? mappable : host_memory;
                    };
                    calls.emplace_back(random_shape(shared, type, rank.size, shared.below(600000)),
                                       rank.world, memory(), memory());
                    ASSERT_OK(calls.back().start());
                }
                for (Collective &call : calls) {
                    ASSERT_OK(call.finish(rank)) << call.shape.text();
                    EXPECT_TRUE(call.correct());
                }
            }
        });
}

TEST(MappableMemory, ReductionsHaveTheUsualBits)
{
    for (const unsigned ranks : {2, 3, 11})
        Job(ranks).run([](Rank &rank) {
            Random random(rank.seed);
            for (unsigned i = 0; i < 16; i++)
                check_bits(rank, {},
                           random_bits_call(random, rank.size, 20000 + random.below(150000)),
                           mappable);
        });
}

TEST(MappableMemory, TheCallersOwnSharedMappingsAreReadInPlaceAndLetGo)
{
    Job(3).run([](Rank &rank) {
        Registered memory(rank);
        Matrix{with_data(), &memory, &memory}.at_size(rank, rank.world, 200000);
        {
            Collective call({UCC_COLL_TYPE_ALLGATHER, 50000}, rank.world, memory, memory);
            ASSERT_OK(call.run(rank));
            EXPECT_EQ(2U, views("users-own"));
            rank.meet();
        }
        for (const double until = now() + 10; views("users-own") && now() < until;)
            rank.poll_for(0.05);
        EXPECT_EQ(0U, views("users-own"));
        EXPECT_TRUE(open_files("users-own").empty());
    });
}

/* Its file has other bytes than it shows. */
TEST(MappableMemory, APrivateMappingOfAFileIsCopied)
{
    Job(2).run([](Rank &rank) {
        const int fd = memfd_create("users-own", MFD_CLOEXEC);
        ASSERT_EQ(0, ftruncate(fd, MIB));
        auto *data =
            static_cast<char *>(mmap(nullptr, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0));
        ucc_mem_map_t              range  = {data, MIB};
        const ucc_mem_map_params_t params = {&range, 1};
        ucc_mem_map_mem_h          handle;
        size_t                     bytes;
        ASSERT_OK(ucc_mem_map(rank.context, UCC_MEM_MAP_MODE_EXPORT, &params, &bytes, &handle));
        memset(data, int(7 + rank.id), MIB);
        ucc_coll_args_t args = {0, UCC_COLL_TYPE_BCAST};
        args.src.info        = {data, MIB, UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
        ASSERT_OK(rank.call(rank.world, args));
        EXPECT_EQ(MIB, size_t(std::count(data, data + MIB, 7)));
        EXPECT_OK(ucc_mem_unmap(&handle));
    });
}

TEST(MappableMemory, IsCopiedWhereARankMayNotBeInspected)
{
    if (!can_make_machines())
        GTEST_SKIP() << "changing the user takes root";
    Job job(3);
    job.before = [](unsigned rank) {
        become_user(65534);
        prctl(PR_SET_DUMPABLE, rank != 1);
    };
    job.run([](Rank &rank) {
        check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, 100000}, mappable, mappable);
        EXPECT_EQ(0U, views());
    });
}

TEST(MappableMemory, AReadAfterItsOwnerHasTimedOutFailsTheReader)
{
    for (const ucc_coll_type_t type :
         {UCC_COLL_TYPE_BCAST, UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_ALLTOALL}) {
        Job job(2);
        job.may_print = true;
        job.run([&](Rank &rank) {
            rank.meet();
            Collective call({type, MIB}, rank.world, mappable, mappable);
            if (rank.id == 0)
                set_timeout(call.args, 0.3);
            for (unsigned turn = 0; turn < 2;
                 turn++) { /* Rank 1 sees the offer, and reads nothing. */
                if (rank.id == turn) {
                    ASSERT_OK(call.start());
                }
                rank.meet(false);
            }
            std::string left;
            if (rank.id == 0) {
                EXPECT_EQ(UCC_ERR_TIMED_OUT, call.finish(rank));
                call.refill(99);
                left = call.snapshot();
            }
            rank.meet(false);
            if (rank.id == 1) {
                EXPECT_EQ(UCC_ERR_TIMED_OUT, call.finish(rank));
                EXPECT_TRUE(mentions(rank.said(), {"rank 0"}));
            }
            rank.meet();
            EXPECT_TRUE(rank.id == 1 || left == call.snapshot());
            check(rank, rank.world, {type, 100000}, mappable, mappable);
        });
    }
}

TEST(MappableMemory, ADeathInTheMiddleFailsTheOthersOrLeavesThemRight)
{
    for (unsigned calls_first = 0; calls_first < 2; calls_first++) {
        Job job(3);
        job.dying     = {1};
        job.may_print = true;
        job.run([&](Rank &rank) {
            Collective call({UCC_COLL_TYPE_ALLREDUCE, MIB}, rank.world, mappable, mappable);
            rank.meet();
            if (calls_first) { /* Then its peers have its memory mapped already. */
                ASSERT_OK(call.run(rank));
                rank.meet();
            }
            ASSERT_OK(call.start());
            if (rank.id == 1)
                die(rank);
            rank.meet(false);
            EXPECT_EQ(UCC_ERR_IO_ERROR, call.finish(rank));
            EXPECT_TRUE(call.in_bounds());
            expect_named(rank, job, 1);
        });
    }
}

/* Where Yama keeps the ranks from reading each other, only root can run these. */
class OneCopy : public testing::Test
{
protected:
    void SetUp() override
    {
        const char *scope = "/proc/sys/kernel/yama/ptrace_scope";
        if (geteuid() && access(scope, R_OK) == 0 && read_file(scope) != "0\n")
            GTEST_SKIP() << "under Yama, reading a peer's memory takes root";
    }

    static Job job(unsigned ranks) { return Job(ranks).env("UCC_TL_SHM_ONE_COPY", "always"); }
};

TEST_F(OneCopy, IsRightAndMixesWithTheOtherWays)
{
    for (const char *last : {"always", "never"}) {
        job(3).env(2, "UCC_TL_SHM_ONE_COPY", last).run([](Rank &rank) {
            for (Allocator *memory : {static_cast<Allocator *>(&host_memory), &mappable}) {
                Allocator &ours = rank.id ? host_memory : *memory;
                Matrix{{UCC_COLL_TYPE_ALLGATHER, UCC_COLL_TYPE_ALLTOALL}, &ours, &ours}.at_size(
                    rank, rank.world, 2 * MIB);
            }
        });
    }
}

/* Only a read of the peer's own buffer could fail so. */
TEST_F(OneCopy, ARefusalWithinACallFailsItWithALine)
{
    Job noisy       = job(2);
    noisy.may_print = true;
    noisy.run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLTOALL, MIB}, rank.world);
        rank.meet();
        ASSERT_OK(rank.id ? UCC_OK : call.start());
        if (rank.id == 0)
            refuse_system_call(SYS_process_vm_readv, EPERM);
        rank.meet(false);
        ASSERT_OK(rank.id ? call.start() : UCC_OK);
        EXPECT_GT(UCC_OK, call.finish(rank));
        EXPECT_TRUE(mentions(rank.said(), {rank.id ? "rank 0" : "cannot read rank 1's buffer"}));
    });
}

TEST_F(OneCopy, ATimeoutOrADeathOfTheOwnerFailsTheReader)
{
    for (const bool dies : {false, true}) {
        Job noisy       = job(2);
        noisy.may_print = true;
        noisy.dying     = dies ? Members{0} : Members{};
        noisy.run([&](Rank &rank) {
            rank.meet();
            auto call =
                std::make_unique<Collective>(Shape{UCC_COLL_TYPE_ALLGATHER, MIB}, rank.world);
            set_timeout(call->args, rank.id ? 60 : 0.3);
            for (unsigned turn = 0; turn < 2; turn++, rank.meet(false))
                ASSERT_OK(rank.id == turn ? call->start() : UCC_OK);
            if (rank.id == 0 && dies)
                die(rank);
            if (rank.id == 0) {
                EXPECT_EQ(UCC_ERR_TIMED_OUT, call->finish(rank));
                call.reset();
            }
            rank.meet(false);
            if (rank.id == 1) {
                EXPECT_EQ(dies ? UCC_ERR_IO_ERROR : UCC_ERR_TIMED_OUT, call->finish(rank));
            }
        });
    }
}

TEST(MappableMemory, RanksThatDisagreeAreTold)
{
    Job job(2);
    job.may_print = true;
    job.run([](Rank &rank) {
        rank.meet();
        Collective call({UCC_COLL_TYPE_ALLREDUCE, 100000 + rank.id}, rank.world, mappable,
                        mappable);
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, call.run(rank));
        EXPECT_TRUE(call.in_bounds());
    });
}

TEST(MappableMemory, ManyBlocksTakeFewDescriptorsAndGiveTheirPagesBack)
{
    Job(1).run_bare([](Rank &rank) {
        const size_t             descriptors = open_descriptors(), page = getpagesize();
        Random                   random(rank.seed);
        std::map<char *, size_t> live;
        size_t                   pages = 0;
        for (unsigned i = 0; i < 3000; i++) {
            if (live.empty() || !random.one_in(3)) {
                const size_t bytes = 1 + random.below(random.one_in(200) ? MIB : 10000);
                auto        *block = static_cast<char *>(mappable.allocate(bytes));
                const auto   next  = live.lower_bound(block);
                ASSERT_TRUE(next == live.end() || block + bytes <= next->first);
                ASSERT_TRUE(next == live.begin() ||
                            std::prev(next)->first + std::prev(next)->second <= block);
                block[bytes - 1] = 1;
                live[block]      = bytes;
                pages += (bytes + page - 1) / page;
            } else {
                const auto victim = std::next(live.begin(), long(random.below(live.size())));
                ASSERT_EQ(1, victim->first[victim->second - 1]);
                ASSERT_OK(tutti_mem_free(victim->first));
                pages -= (victim->second + page - 1) / page;
                live.erase(victim);
            }
        }
        EXPECT_EQ(descriptors + 1, open_descriptors());
        /* Where shared memory has huge pages, a hole may leave part of one. */
        EXPECT_NEAR(double(pages * page), double(open_files("tutti-mappable").at(0)), 4.0 * MIB);
        for (const auto &block : live)
            ASSERT_OK(tutti_mem_free(block.first));
        EXPECT_EQ(descriptors, open_descriptors());
    });
}

TEST(MappableMemory, BadArgumentsGetALine)
{
    Job(1).run_bare([](Rank &rank) {
        void *block = &rank;
        EXPECT_EQ(UCC_ERR_NO_MEMORY, tutti_mem_alloc(SIZE_MAX, &block));
        EXPECT_EQ(nullptr, block);
        EXPECT_TRUE(mentions(rank.said(), {"more than this machine has"}));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_mem_alloc(1, nullptr));
        ASSERT_OK(tutti_mem_alloc(0, &block));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_mem_free(static_cast<char *>(block) + 1));
        EXPECT_OK(tutti_mem_free(block));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_mem_free(block));
        EXPECT_TRUE(mentions(rank.said(), {"no block from tutti_mem_alloc"}));
        EXPECT_OK(tutti_mem_free(nullptr));
    });
}

TEST(MappableMemory, AForkedChildChangesNothingOfItsParents)
{
    Job(1).run_bare([](Rank &) {
        auto *const written = static_cast<char *>(mappable.allocate(1));
        auto *const freed   = static_cast<char *>(mappable.allocate(1));
        *written = *freed = 5;
        const pid_t child = fork();
        if (child == 0) {
            void      *own  = nullptr;
            const bool same = *written == 5;
            *written        = 6;
            if (!same || tutti_mem_free(freed) != UCC_OK || tutti_mem_alloc(1, &own) != UCC_OK)
                _exit(1);
            *static_cast<char *>(own) = 7;
            _exit(0);
        }
        int status = -1;
        ASSERT_EQ(child, waitpid(child, &status, 0));
        EXPECT_EQ(0, status);
        EXPECT_EQ(5, *written);
        EXPECT_EQ(5, *freed);
    });
}
