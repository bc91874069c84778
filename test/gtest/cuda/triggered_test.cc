/* Calls that an execution engine triggers on a stream. */
#include "graph.h"

#include <ucc/api/tutti_ext.h>

#include <csignal>
#include <deque>

namespace
{

class Triggered : public GpuMemory
{
public:
    explicit Triggered(const Rank &rank, buffer_kind_t kind = BUFFER_CUDA,
                       CUstream stream = own_stream())
        : GpuMemory(kind)
    {
        const ucc_ee_params_t params = {UCC_EE_CUDA_STREAM, stream, sizeof(CUstream)};
        EXPECT_OK(ucc_ee_create(rank.world.handle, &params, &engine));
    }
    Triggered(const Triggered &) = delete;
    ~Triggered() override { EXPECT_OK(ucc_ee_destroy(engine)); }

    ucc_status_t post(ucc_coll_req_h request) override
    {
        ucc_ev_t           trigger = {UCC_EVENT_COMPUTE_COMPLETE, nullptr, 0, request}, *posted;
        const ucc_status_t status  = ucc_collective_triggered_post(engine, &trigger);
        if (status == UCC_OK && ucc_ee_get_event(engine, &posted) == UCC_OK) {
            EXPECT_EQ(UCC_EVENT_COLLECTIVE_POST, posted->ev_type);
            EXPECT_EQ(request, posted->req);
            return ucc_ee_ack_event(engine, posted);
        }
        EXPECT_NE(UCC_OK, status) << "no event tells of the post";
        return status;
    }

private:
    ucc_ee_h engine = nullptr;
};

TEST(CudaTriggered, PassesTheMatrix)
{
    run_on_gpu(3, [](Rank &rank) {
        for (const buffer_kind_t kind :
             on_real_gpu() ? gpu_kinds : std::vector{BUFFER_CUDA, BUFFER_CUDA_ASYNC}) {
            SCOPED_TRACE(buffer_kinds[kind].name);
            Triggered memory(rank, kind);
            matrix_of(memory, memory, 1 << 20).random(rank, rank.world, 1);
            for (const size_t count : {1, 2, 0, 1})
                check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALL, count, UCC_DT_UINT8}, memory,
                      memory);
        }
    });
}

TEST(CudaTriggered, RunsBetweenTheWorkBeforeAndAfterItOnTheStream)
{
    run_on_gpu(2, [](Rank &rank) {
        Triggered      stream(rank);
        const buffer_t input = buffer_alloc(BUFFER_CUDA, 4), data = buffer_alloc(BUFFER_CUDA, 4),
                       output = buffer_alloc(BUFFER_CUDA, 4);
        int value             = 20 + static_cast<int>(rank.id);
        buffer_write(&input, 0, &value, 4);
        ucc_coll_args_t args = {UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLREDUCE};
        args.flags           = UCC_COLL_ARGS_FLAG_IN_PLACE;
        args.dst.info        = {data.data, 1, UCC_DT_INT32, UCC_MEMORY_TYPE_CUDA};
        gpu_copy(output.data, input.data, 4);

        const Obstacle kernel;
        ucc_coll_req_h sums[2];
        gpu_copy(data.data, input.data, 4);
        for (ucc_coll_req_h &sum : sums) {
            ASSERT_OK(ucc_collective_init(&args, &sum, rank.world.handle));
            ASSERT_OK(stream.post(sum));
        }
        gpu_copy(output.data, data.data, 4);
        if (rank.id == 0)
            kernel.end();
        rank.poll_for(0.05);
        EXPECT_EQ(UCC_INPROGRESS, ucc_collective_test(sums[0]));
        rank.meet();
        kernel.end();
        for (ucc_coll_req_h sum : sums) {
            ASSERT_OK(rank.wait(sum));
            ASSERT_OK(ucc_collective_finalize(sum));
        }
        buffer_read(&output, 0, &value, 4);
        EXPECT_EQ(2 * 41, value);
    });
}

TEST(CudaTriggered, WaitsForNoOtherStream)
{
    run_on_gpu(2, [](Rank &rank) {
        CUstream other;
        ASSERT_CUDA(cuStreamCreate, &other, CU_STREAM_NON_BLOCKING);
        Triggered  plain(rank, BUFFER_CUDA, other), pool(rank, BUFFER_CUDA_ASYNC, other);
        Collective direct(small_sum, rank.world, plain, plain),
            through_host(small_sum, rank.world, pool, pool),
            through_scratch(large_sum, rank.world, pool, pool);
        const Obstacle kernel;
        for (Collective *sum : {&direct, &through_host, &through_scratch}) {
            ASSERT_OK(sum->start());
            ASSERT_OK(sum->finish(rank));
        }
        kernel.end();
        for (const Collective *sum : {&direct, &through_host, &through_scratch})
            EXPECT_TRUE(sum->correct());
    });
}

TEST(CudaTriggered, GoesIntoAGraph)
{
    run_on_gpu(2, [](Rank &rank) {
        Triggered   memory(rank);
        Collective  sum(small_sum, rank.world, memory, memory);
        const Graph graph([&] {
            ASSERT_OK(sum.start());
            ASSERT_OK(sum.finish(rank));
        });
        for (unsigned round = 1; round <= 2; round++) {
            sum.refill(round);
            graph.replay();
            gpu_wait();
            EXPECT_TRUE(sum.correct());
        }
        EXPECT_OK(tutti_team_wait(rank.world.handle, 0));
    });
}

/* Its first call is the host's, and ends the set-up. */
void run_side_by_side(Job job, const std::function<void(Rank &, Triggered &)> &body)
{
    run_on_gpu(job.env("CUDA_DOUBLE_MPS", "1").env("UCC_TL_CUDA_ENQUEUE", "always"),
               [&](Rank &rank) {
                   Triggered memory(rank);
                   rank.meet();
                   check(rank, rank.world, small_sum, memory, memory);
                   rank.meet();
                   body(rank, memory);
               });
}

TEST(CudaTriggered, NeedsNoHostWhereTheGpuDrivesIt)
{
    run_side_by_side(gpu_job(2), [](Rank &rank, Triggered &memory) {
        Collective     small(small_sum, rank.world, memory, memory);
        Collective     large(large_sum, rank.world, memory, memory);
        const Obstacle kernel;
        ASSERT_OK(small.start());
        ASSERT_OK(large.start());
        kernel.end();
        gpu_wait();
        for (Collective *sum : {&small, &large}) {
            ASSERT_OK(sum->finish(rank));
            EXPECT_TRUE(sum->correct());
        }
    });
}

TEST(CudaTriggered, ACallThatTimesOutBehindItsStreamWritesNothingAndTheTeamGoesOn)
{
    run_side_by_side(noisy(gpu_job(2)), [](Rank &rank, Triggered &memory) {
        Collective        sum(small_sum, rank.world, memory, memory);
        std::vector<char> before(4000), after(4000);
        sum.args.mask |= UCC_COLL_ARGS_FIELD_FLAGS;
        sum.args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
        sum.args.timeout = 0.2;
        memory.copy(before.data(), sum.args.dst.info.buffer, before.size());
        const Obstacle kernel;
        ASSERT_OK(sum.start());
        rank.meet(false);
        EXPECT_GT(0, sum.finish(rank));
        rank.meet();
        kernel.end();
        memory.copy(after.data(), sum.args.dst.info.buffer, after.size());
        EXPECT_TRUE(before == after);
        check(rank, rank.world, small_sum, memory, memory);
    });
}

TEST(CudaTriggered, IsRefusedWhereTheHeldStreamWouldBlockIt)
{
    Job job = gpu_job(1);
    job.env("CUDA_DEVICE_MAX_CONNECTIONS", "1");
    run_on_gpu(job, [](Rank &rank) {
        Triggered memory(rank);
        EXPECT_EQ(UCC_ERR_NO_RESOURCE, Collective(small_sum, rank.world, memory, memory).start());
        EXPECT_TRUE(mentions(rank.said(), {"CUDA_DEVICE_MAX_CONNECTIONS of at least 2"}));
    });
}

TEST(CudaTriggered, TheStreamGoesOnWhenAPeerIsKilled)
{
    Job job   = gpu_job(3);
    job.dying = {2};
    run_on_gpu(job, [](Rank &rank) {
        Triggered  memory(rank);
        Collective sum(small_sum, rank.world, memory, memory);
        ASSERT_OK(sum.start());
        ASSERT_OK(sum.finish(rank));
        rank.meet();
        if (rank.id == 2)
            raise(SIGKILL);
        ASSERT_OK(sum.start());
        EXPECT_GT(0, sum.finish(rank));
        gpu_wait();
        EXPECT_TRUE(mentions(rank.said(), {"rank 2"}));
    });
}

} // namespace
