/* TL NCCL, on doubles of NCCL and of the CUDA driver. */
#if __has_include(<nccl.h>)

#include "../cuda/gpu_job.h"
#include "../harness/faults.h"

namespace
{

class TlNccl : public testing::Test
{
protected:
    void SetUp() override { ONLY_ON_THE_DOUBLE("stand beneath the double of NCCL"); }

    static Job job_with(unsigned ranks, const std::string &library = "cluster/nccl_double.so")
    {
        const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
        Job        job    = noisy(gpu_job(ranks));
        return job.env("UCC_TL_NCCL_LIBRARY", folder / library).env("UCC_COLL_TRACE", "info");
    }

    static bool is_served(const Rank &rank, const Shape &shape, Allocator &memory)
    {
        check(rank, rank.world, shape, memory, memory);
        return mentions(rank.said(), {"tl/nccl, direct"});
    }
};

TEST_F(TlNccl, TakesWholeCallsOnGpuBuffersAndPassesOnTheRest)
{
    Job job = job_with(3);
    if (can_make_machines())
        job.machines = {0, 0, 1};
    run_on_gpu(job.env("UCC_TLS", "nccl"), [](Rank &rank) {
        GpuMemory gpu;
        for (const bool in_place : {false, true}) {
            for (const ucc_coll_type_t type :
                 {UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_REDUCE, UCC_COLL_TYPE_REDUCE_SCATTER,
                  UCC_COLL_TYPE_BCAST, UCC_COLL_TYPE_ALLGATHER, UCC_COLL_TYPE_ALLTOALL}) {
                const Shape shape = {type,    999, UCC_DT_INT32, UCC_OP_SUM, has_root(type) * 2U,
                                     in_place};
                EXPECT_EQ(type != UCC_COLL_TYPE_ALLTOALL || !in_place, is_served(rank, shape, gpu));
                EXPECT_FALSE(is_served(rank, shape, host_memory));
            }
        }
        EXPECT_TRUE(is_served(rank, {UCC_COLL_TYPE_ALLREDUCE, 9, UCC_DT_FLOAT32, UCC_OP_AVG}, gpu));
        EXPECT_FALSE(is_served(rank, {UCC_COLL_TYPE_ALLREDUCE, 9, UCC_DT_INT16}, gpu));
        EXPECT_FALSE(is_served(rank, {UCC_COLL_TYPE_ALLREDUCE, 9, UCC_DT_INT32, UCC_OP_BOR}, gpu));
        EXPECT_FALSE(is_served(rank, {UCC_COLL_TYPE_ALLGATHERV, 9}, gpu));
    });
}

TEST_F(TlNccl, RunsOnlyWhenItIsAskedFor)
{
    for (const auto &[name, value, runs] : {std::tuple{"UCC_TLS", "all", false},
                                            {"UCC_TUNE", "allreduce:inf", false},
                                            {"UCC_TL_NCCL_TUNE", "alltoall:0", false},
                                            {"UCC_TL_NCCL_TUNE", "allreduce:cuda:inf", true},
                                            {"UCC_TLS", "nccl,shm", true}}) {
        Job job = job_with(2);
        run_on_gpu(job.env(name, value), [expected = runs](Rank &rank) {
            GpuMemory gpu;
            EXPECT_EQ(expected, is_served(rank, small_sum, gpu));
        });
    }
}

TEST_F(TlNccl, DoesWithoutALibraryThatIsOursOrIsMissing)
{
    for (const auto &[library, reason] : {std::pair{"../../lib/tutti/libnccl.so.2", "Tutti's own"},
                                          {"cuda/libcuda.so.1", "is no NCCL"},
                                          {"absent.so", "UCC_TL_NCCL_LIBRARY"}}) {
        Job job = job_with(2, library);
        run_on_gpu(job.env("UCC_TLS", "nccl").env("UCC_LOG_LEVEL", "info"), [](Rank &rank) {
            GpuMemory gpu;
            EXPECT_FALSE(is_served(rank, small_sum, gpu));
        });
        EXPECT_TRUE(mentions(job.log(0), {"tl/nccl is off", reason}));
    }
}

TEST_F(TlNccl, ADeathEndsItsCall)
{
    Job job   = job_with(3);
    job.dying = {2};
    run_on_gpu(job.env("UCC_TLS", "nccl"), [&](Rank &rank) {
        GpuMemory gpu;
        EXPECT_TRUE(is_served(rank, small_sum, gpu));
        Collective call(small_sum, rank.world, gpu, gpu);
        if (rank.id != 2) {
            ASSERT_OK(call.start());
        }
        rank.meet();
        if (rank.id == 2)
            die(rank);
        EXPECT_EQ(UCC_ERR_IO_ERROR, call.finish(rank));
        expect_named(rank, job, 2);
    });
}

TEST_F(TlNccl, AFailureEndsItForTheTeamAndANewTeamWorks)
{
    Job job = job_with(2);
    job.env(1, "NCCL_DOUBLE_REFUSES", "y");
    run_on_gpu(job.env("UCC_TLS", "nccl"), [](Rank &rank) {
        GpuMemory gpu;
        for (const char *line : {rank.id ? "NCCL fails on rank 1: invalid usage" : "has failed it",
                                 "make a new team"}) {
            EXPECT_EQ(UCC_ERR_NO_RESOURCE, Collective(small_sum, rank.world, gpu, gpu).run(rank));
            EXPECT_TRUE(mentions(rank.said(), {line}));
            rank.meet();
        }
        check(rank, rank.world, small_sum);
        unsetenv("NCCL_DOUBLE_REFUSES");
        check(rank, rank.make_team(rank.everyone()), small_sum, gpu, gpu);
    });
}

} // namespace

#endif
