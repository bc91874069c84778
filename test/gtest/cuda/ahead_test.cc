/* Calls that follow a mark on a stream, and go on the GPU before the stream has come to them. */
#include "gpu_job.h"

#include <ucc/api/tutti_ext.h>

#include <csignal>
#include <deque>
#include <optional>

namespace
{

class Following : public GpuMemory
{
public:
    using GpuMemory::GpuMemory;

    ucc_status_t post(ucc_coll_req_h request) override
    {
        tutti_mark_t mark;
        EXPECT_OK(tutti_stream_mark(own_stream(), &mark));
        return follows ? tutti_collective_post_after(request, &mark) : ucc_collective_post(request);
    }

    bool follows = true;
};

/* What a client's wait does. Returns whether the call is still to run. */
bool join(const Rank &rank, ucc_coll_req_h request)
{
    tutti_mark_t end;
    ucc_status_t status;
    while ((status = tutti_collective_end_mark(request, &end)) == UCC_INPROGRESS)
        rank.poll();
    EXPECT_OK(status);
    EXPECT_OK(tutti_stream_wait(own_stream(), &end));
    return tutti_mark_test(&end) == UCC_INPROGRESS;
}

void expect_goes_ahead(Rank &rank, Collective &call)
{
    const Obstacle kernel;
    ASSERT_OK(call.start());
    EXPECT_TRUE(join(rank, call.request));
    rank.meet();
    kernel.end();
    ASSERT_OK(call.finish(rank));
    EXPECT_TRUE(call.correct());
}

/* Nothing is freed meanwhile, since closing a mapping would wait for an obstacle. */
void expect_each_collective_goes_ahead(Rank &rank)
{
    Following              plain, stitched(BUFFER_CUDA_STITCHED);
    Random                 random(rank.seed);
    std::deque<Collective> calls;
    for (const ucc_coll_type_t type : all_collectives()) {
        for (unsigned in_place = 0; in_place < 2 && has_data(type); in_place++) {
            Shape shape    = random_shape(random, type, rank.size, 0);
            shape.datatype = UCC_DT_FLOAT32;
            shape.op       = UCC_OP_SUM;
            shape.count    = 1 + random.below(20000);
            shape.in_place = in_place;
            rank.doing(shape.text());
            Following &memory = random.one_in(3) ? stitched : plain;
            warm_up(rank, calls.emplace_back(shape, rank.world, memory, memory));
            expect_goes_ahead(rank, calls.back());
        }
    }
}

TEST(CudaAhead, EachCollectiveIsQueuedWhileItsStreamIsBusy)
{
    run_on_gpu(3, expect_each_collective_goes_ahead);
}

TEST(CudaAhead, AlsoOnSeveralGpus)
{
    ONLY_ON_THE_DOUBLE("have several GPUs");
    Job job = gpu_job(4);
    job.env("CUDA_DOUBLE_GPUS", "3");
    run_on_gpu(job, expect_each_collective_goes_ahead);
}

TEST(CudaAhead, OnlyRanksThatShareAGpuWaitForTheirStreamFirst)
{
    for (const bool share : on_real_gpu() ? std::vector{true} : std::vector{true, false}) {
        Job job = gpu_job(2);
        job.env("CUDA_DOUBLE_GPUS", share ? "1" : "2");
        job.env("UCC_TL_CUDA_AHEAD_AFTER", share ? "100ms" : "inf");
        run_on_gpu(job, [=](Rank &rank) {
            Following  memory;
            Collective sum(small_sum, rank.world, memory, memory);
            warm_up(rank, sum);
            const double began = now();
            expect_goes_ahead(rank, sum);
            EXPECT_TRUE(!share || now() >= began + 0.1);
        });
    }
}

/* With held streams the load would wait for the calls, and they for the load. */
TEST(CudaAhead, ManyCallsRunInOrderWithoutTheHostWhileAKernelLoads)
{
    run_on_gpu(2, [](Rank &rank) {
        Following      stream;
        const buffer_t input = buffer_alloc(BUFFER_CUDA, 4), data = buffer_alloc(BUFFER_CUDA, 4),
                       output = buffer_alloc(BUFFER_CUDA, 4);
        ucc_coll_args_t args  = {UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLREDUCE};
        args.flags            = UCC_COLL_ARGS_FLAG_IN_PLACE | UCC_COLL_ARGS_FLAG_PERSISTENT;
        args.dst.info         = {data.data, 1, UCC_DT_INT32, UCC_MEMORY_TYPE_CUDA};
        int value             = 20 + static_cast<int>(rank.id);
        buffer_write(&input, 0, &value, 4);
        gpu_copy(data.data, input.data, 4);
        ucc_coll_req_h sums[20];
        for (ucc_coll_req_h &sum : sums) {
            ASSERT_OK(ucc_collective_init(&args, &sum, rank.world.handle));
            ASSERT_OK(stream.post(sum));
            ASSERT_OK(rank.wait(sum));
        }

        const Obstacle kernel;
        gpu_copy(data.data, input.data, 4);
        for (ucc_coll_req_h sum : sums) {
            ASSERT_OK(stream.post(sum));
            EXPECT_TRUE(join(rank, sum));
        }
        gpu_copy(output.data, data.data, 4);
        std::thread timer = kernel.end_after(20000 * (1 + rank.id));
        gpu_rewrite(&output);
        buffer_read(&output, 0, &value, 4);
        timer.join();
        EXPECT_EQ(41 << 19, value);
        for (ucc_coll_req_h sum : sums) {
            ASSERT_OK(rank.wait(sum));
            ASSERT_OK(ucc_collective_finalize(sum));
        }
    });
}

TEST(CudaAhead, ACallThatCannotGoAheadStillWaitsForEveryStream)
{
    run_on_gpu(2, [](Rank &rank) {
        Following  plain, mixed, pool(BUFFER_CUDA_ASYNC);
        Collective fresh(small_sum, rank.world, plain, plain),
            half_followed(small_sum, rank.world, mixed, mixed),
            unmappable(large_sum, rank.world, pool, pool),
            on_host(small_sum, rank.world, host_memory, plain);
        mixed.follows = rank.id == 1;
        for (Collective *call : {&half_followed, &unmappable, &on_host})
            warm_up(rank, *call);
        for (Collective *call : {&fresh, &half_followed, &unmappable, &on_host}) {
            tutti_mark_t            end;
            std::optional<Obstacle> kernel;
            if (rank.id == 1)
                kernel.emplace();
            ASSERT_OK(call->start());
            rank.poll_for(0.03);
            EXPECT_EQ(UCC_INPROGRESS, tutti_collective_end_mark(call->request, &end));
            rank.meet();
            if (kernel)
                kernel->end();
            EXPECT_FALSE(join(rank, call->request));
            ASSERT_OK(call->finish(rank));
            EXPECT_TRUE(call->correct());
        }
    });
}

/* The ranks agree on the calls, but each draws how it posts them, and how busy its stream is. */
TEST(CudaAhead, RandomBurstsOnTwoTeamsAreRight)
{
    Job job = gpu_job(3);
    job.env("CUDA_DOUBLE_GPUS", job.seed % 2 ? "2" : "1").env("UCC_TL_CUDA_HOST_UP_TO", "4K");
    job.env(1, "UCC_TL_CUDA_AHEAD_AFTER", "1ms");
    run_on_gpu(job, [](Rank &rank) {
        const Team teams[] = {rank.world, rank.make_team({2, 0, 1})};
        Following  plain, pool(BUFFER_CUDA_ASYNC);
        Random     shared(rank.seed), own(mix(rank.seed, rank.id));
        for (unsigned round = 0; round < test_setting("TUTTI_TEST_RUNS", 12); round++) {
            std::deque<Collective> calls;
            for (unsigned i = round ? 1 + shared.below(8) : 80; i-- > 0;) {
                const auto  type = all_collectives()[shared.below(all_collectives().size())];
                const Shape shape =
                    round ? random_shape(shared, type, 3, shared.below(30000)) : small_sum;
                Following &memory = round && shared.one_in(8) ? pool : plain;
                calls.emplace_back(shape, teams[round && shared.one_in(2)], memory, memory);
                if (!round || !shared.one_in(8))
                    warm_up(rank, calls.back());
            }
            const Obstacle kernel;
            std::thread timer = kernel.end_after(round ? own.below(2) * own.below(20000) : 100000);
            for (Collective &call : calls) {
                plain.follows = !round || !own.one_in(10);
                ASSERT_OK(call.start());
                if (own.one_in(2))
                    join(rank, call.request);
            }
            timer.join();
            for (Collective &call : calls) {
                rank.doing(call.shape.text());
                ASSERT_OK(call.finish(rank));
                EXPECT_TRUE(call.correct());
            }
        }
    });
}

/* ---- Failures ---- */

TEST(CudaAhead, TheStreamGoesOnWithoutProgressWhenAPeerIsKilled)
{
    for (const unsigned dead : {0, 2}) {
        Job job   = gpu_job(3);
        job.dying = {dead};
        run_on_gpu(job, [=](Rank &rank) {
            Following  memory;
            Collective sum(small_sum, rank.world, memory, memory);
            warm_up(rank, sum);
            const Obstacle kernel;
            ASSERT_OK(sum.start());
            EXPECT_TRUE(join(rank, sum.request));
            rank.meet();
            if (rank.id == dead)
                raise(SIGKILL);
            kernel.end();
            gpu_wait();
            EXPECT_EQ(UCC_ERR_IO_ERROR, sum.finish(rank));
            EXPECT_TRUE(mentions(rank.said(), {"rank " + std::to_string(dead), "has died"}));
        });
    }
}

TEST(CudaAhead, AfterATimeoutNoQueuedCallWritesAndTheTeamGoesOn)
{
    for (const unsigned stuck : {0, 1}) {
        Job job = noisy(gpu_job(2));
        run_on_gpu(job, [=](Rank &rank) {
            Following  memory;
            Collective first(small_sum, rank.world, memory, memory),
                second({UCC_COLL_TYPE_BCAST, 77}, rank.world, memory, memory);
            warm_up(rank, first);
            warm_up(rank, second);
            const std::string before = first.snapshot() + second.snapshot();
            first.args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
            first.args.timeout = 0.5;

            const Obstacle kernel;
            for (Collective *call : {&first, &second}) {
                ASSERT_OK(call->start());
                EXPECT_TRUE(join(rank, call->request));
            }
            if (rank.id != stuck) {
                kernel.end();
                EXPECT_EQ(UCC_ERR_TIMED_OUT, first.finish(rank));
                EXPECT_GT(0, second.finish(rank));
                EXPECT_TRUE(mentions(rank.said(), {"waiting for rank " + std::to_string(stuck),
                                                   "queued on the GPU with call"}));
                gpu_wait();
            }
            rank.meet(false);
            kernel.end();
            if (rank.id == stuck) {
                EXPECT_GT(0, first.finish(rank));
                EXPECT_GT(0, second.finish(rank));
            }
            gpu_wait();
            rank.meet();
            EXPECT_EQ(before, first.snapshot() + second.snapshot());
            check(rank, rank.world, small_sum, memory, memory);
        });
    }
}

TEST(CudaAhead, CallsStillGoAheadAfterOneHasTimedOutOnALateRank)
{
    Job job = noisy(gpu_job(2));
    run_on_gpu(job, [](Rank &rank) {
        Following  memory;
        Collective sum(small_sum, rank.world, memory, memory);
        warm_up(rank, sum);
        sum.args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
        sum.args.timeout = rank.id ? 0.05 : 30;
        for (const unsigned turn : {1, 0}) {
            if (turn == rank.id) {
                const Obstacle kernel;
                ASSERT_OK(sum.start());
                if (rank.id == 0)
                    kernel.end();
                EXPECT_EQ(UCC_ERR_TIMED_OUT, sum.finish(rank));
                kernel.end();
            }
            rank.meet();
        }
        sum.args.timeout = 30;
        expect_goes_ahead(rank, sum);
    });
}

TEST(CudaAhead, RanksThatDisagreeFailBeforeAnythingIsPromised)
{
    Job job = noisy(gpu_job(2));
    run_on_gpu(job, [](Rank &rank) {
        Following  memory;
        Collective sum(small_sum, rank.world, memory, memory);
        warm_up(rank, sum);
        sum.args.op = rank.id ? UCC_OP_MAX : UCC_OP_SUM;
        tutti_mark_t   end;
        const Obstacle kernel;
        ASSERT_OK(sum.start());
        rank.poll_for(0.03);
        EXPECT_EQ(UCC_INPROGRESS, tutti_collective_end_mark(sum.request, &end));
        kernel.end();
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, sum.finish(rank));
        sum.args.op = UCC_OP_SUM;
        sum.refill(2);
        expect_goes_ahead(rank, sum);
    });
}

/* Returns whether the library got as far as that call of the driver. */
bool fail_one_call(const char *function, unsigned successes, unsigned victim)
{
    Job job = noisy(gpu_job(2));
    run_on_gpu(job, [&](Rank &rank) {
        Following  memory;
        Collective sum(small_sum, rank.world, memory, memory);
        memory.follows = false;
        warm_up(rank, sum);

        const Obstacle kernel;
        tutti_mark_t   mark;
        ASSERT_OK(tutti_stream_mark(own_stream(), &mark));
        ASSERT_OK(ucc_collective_init(&sum.args, &sum.request, rank.world.handle));
        std::thread  timer  = kernel.end_after(20000);
        ucc_status_t status = UCC_INPROGRESS;
        with_fault(rank, victim, function, successes, [&] {
            ASSERT_OK(tutti_collective_post_after(sum.request, &mark));
            status = sum.finish(rank);
        });
        timer.join();
        EXPECT_TRUE(sum.sound(status));
        go_on_after(rank, status);
        memory.follows = true;
        check(rank, rank.world, small_sum, memory, memory);
    });
    return met_fault(job, victim);
}

TEST(CudaAhead, AFaultOfTheDriverLeavesNoWrongResultAndNoHang)
{
    ONLY_ON_THE_DOUBLE("fail on demand");
    for (const char *function :
         {"cuStreamBatchMemOp", "cuLaunchKernel", "cuMemHostRegister", "cuStreamQuery"}) {
        unsigned reached = 0;
        for (const unsigned victim : {0, 1})
            for (unsigned successes = 0;
                 successes < 5 && fail_one_call(function, successes, victim); successes++)
                reached++;
        EXPECT_GT(reached, 0) << function;
    }
}

TEST(CudaAhead, BadUseIsRefusedByName)
{
    run_on_gpu(1, [](Rank &rank) {
        tutti_mark_t mark;
        CUgraph      graph;
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_stream_mark(own_stream(), nullptr));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_stream_wait(own_stream(), nullptr));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_mark_test(nullptr));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_collective_post_after(nullptr, &mark));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_collective_end_mark(nullptr, &mark));
        EXPECT_TRUE(mentions(rank.said(), {"tutti_stream_mark", "tutti_stream_wait",
                                           "tutti_mark_test", "post_after", "end_mark", "NULL"}));
        ASSERT_CUDA(cuStreamBeginCapture, own_stream(), CU_STREAM_CAPTURE_MODE_GLOBAL);
        EXPECT_EQ(UCC_ERR_NOT_SUPPORTED, tutti_stream_mark(own_stream(), &mark));
        ASSERT_CUDA(cuStreamEndCapture, own_stream(), &graph);
        EXPECT_TRUE(mentions(rank.said(), {"graph capture"}));
    });
}

} // namespace
