/* Calls that the GPU drives, on their own and from CUDA graphs. */
#include "enqueue.h"

#include <list>
#include <numeric>

namespace
{

/* On a real GPU, MPS or its absence decides how the ranks stand. */
enum class Stand { Turns, SideBySide, OwnGpus };

class CudaEnqueued : public testing::TestWithParam<Stand>
{
protected:
    void SetUp() override
    {
        if (GetParam() != Stand::SideBySide)
            ONLY_ON_THE_DOUBLE("choose how the ranks stand");
    }

    static Job job(unsigned ranks)
    {
        return gpu_job(ranks)
            .env("CUDA_DOUBLE_MPS", GetParam() == Stand::SideBySide ? "1" : "0")
            .env("CUDA_DOUBLE_GPUS", GetParam() == Stand::OwnGpus ? "8" : "1");
    }

    static void run(Job job, const Job::Body &body) { run_on_gpu(job, body); }
};

INSTANTIATE_TEST_SUITE_P(, CudaEnqueued,
                         testing::Values(Stand::Turns, Stand::SideBySide, Stand::OwnGpus),
                         [](const auto &stand) {
                             return stand.param == Stand::Turns        ? "Turns"
                                    : stand.param == Stand::SideBySide ? "SideBySide"
                                                                       : "OwnGpus";
                         });

TEST_P(CudaEnqueued, EveryCollectiveIsRight)
{
    for (const unsigned ranks : on_real_gpu() ? Members{2, 3, 8} : Members{3}) {
        run(job(ranks), [](Rank &rank) {
            GpuMemory memory;
            Random    random(rank.seed);
            for (const ucc_coll_type_t type : all_collectives())
                for (const size_t bytes :
                     {size_t{200}, size_t{60000}, size_t{on_real_gpu() ? 3000000U : 0}})
                    check_twice(rank, gpu_shape(random, type, rank.size, bytes), memory, memory);
        });
    }
}

/* A capture waits until peers have mapped its buffers. */
TEST(CudaEnqueuedMappings, CoverStitchedRangesAndHundredsOfBuffersAndGoWithThem)
{
    ONLY_ON_THE_DOUBLE("count its objects");
    Job job = gpu_job(2).env("CUDA_DOUBLE_MPS", "1");
    run_on_gpu(job, [](Rank &rank) {
        const size_t          bytes = 3 << 20;
        std::vector<buffer_t> buffers;
        set_up(rank);
        const unsigned objects = DRIVER(cuda_double_objects)();
        const unsigned handles = DRIVER(cuda_double_calls)("cuIpcOpenMemHandle");
        for (unsigned k = 0; k < 300; k++)
            buffers.push_back(
                buffer_alloc(k ? BUFFER_CUDA : BUFFER_CUDA_STITCHED, k ? 1 << 20 : bytes));
        {
            const Graph graph([&] {
                for (const buffer_t &buffer : buffers)
                    ASSERT_OK(enqueue(rank.world, {.coll_type = UCC_COLL_TYPE_BCAST,
                                                   .src = {{buffer.data, buffer.bytes, UCC_DT_UINT8,
                                                            UCC_MEMORY_TYPE_CUDA}}}));
            });
        }
        rank.meet();
        EXPECT_EQ(handles + 299, DRIVER(cuda_double_calls)("cuIpcOpenMemHandle"));
        EXPECT_GT(DRIVER(cuda_double_calls)("cuMemImportFromShareableHandle"), 1U);
        for (buffer_t &buffer : buffers)
            buffer_free(&buffer);
        while (DRIVER(cuda_double_objects)() > objects)
            rank.poll_for(0.01);
        rank.meet();
    });
}

TEST_P(CudaEnqueued, TakesEveryKindOfMemoryAndRanksMayDiffer)
{
    run(job(2), [](Rank &rank) {
        Random random(rank.seed);
        for (int kind = BUFFER_HOST; kind < BUFFER_KINDS; kind++) {
            GpuMemory  plain, other(static_cast<buffer_kind_t>(kind));
            Allocator &memory = rank.id ? plain : kind == BUFFER_HOST ? host_memory : other;
            for (const size_t bytes : {100, 600000})
                check_twice(rank, gpu_shape(random, UCC_COLL_TYPE_ALLREDUCE, 2, bytes), memory,
                            memory);
        }
    });
}

TEST(CudaEnqueuedBits, AreThoseOfTheHostPathInEveryReduction)
{
    Job job = noisy(gpu_job(3)).env("CUDA_DOUBLE_MPS", "1");
    run_on_gpu(job, [](Rank &rank) {
        const size_t          bytes = on_real_gpu() ? 300000 / 48 * 48 : 48;
        std::vector<unsigned> types(30);
        std::iota(types.begin(), types.end(), 0);
        compare_with_host(
            rank, bytes, types,
            [&](unsigned) {
                return std::vector<size_t>{3, bytes / 16};
            },
            300);
    });
}

TEST(CudaEnqueuedAdvice, WhereRanksTakeTurnsALargeCallIsPostedUnlessItsBuffersAreMapped)
{
    ONLY_ON_THE_DOUBLE("choose how the ranks stand");
    Job job = gpu_job(2).env("CUDA_DOUBLE_MPS", "0");
    run_on_gpu(job, [](Rank &rank) {
        GpuMemory   plain, pool(BUFFER_CUDA_ASYNC);
        const Shape shape = {UCC_COLL_TYPE_ALLREDUCE, 300000};
        Collective  small(small_sum, rank.world, pool, pool),
            mappable(shape, rank.world, plain, plain), unmappable(shape, rank.world, pool, pool);
        set_up(rank);
        EXPECT_EQ(TUTTI_ADVICE_IN_LINE, advice_for(rank.world, small.args));
        EXPECT_EQ(TUTTI_ADVICE_POST, advice_for(rank.world, unmappable.args));
        while (advice_for(rank.world, mappable.args) != TUTTI_ADVICE_IN_LINE)
            rank.poll();
        EXPECT_EQ(TUTTI_ADVICE_POST, advice_for(rank.world, unmappable.args));
        rank.meet();
    });
}

TEST_P(CudaEnqueued, ACallWaitsForNoPeerAndNoEarlierWork)
{
    run(job(2), [](Rank &rank) {
        GpuMemory  memory;
        Collective small(small_sum, rank.world, memory, memory);
        Collective large(large_sum, rank.world, memory, memory);
        ASSERT_OK(enqueue(rank.world, {.coll_type = UCC_COLL_TYPE_BARRIER}));
        ASSERT_OK(outcome(rank.world));
        const Obstacle kernel;
        for (unsigned turn = 0; turn < rank.size; turn++) {
            if (turn == rank.id) {
                ASSERT_OK(enqueue(rank.world, small.args));
                ASSERT_OK(enqueue(rank.world, large.args));
                EXPECT_EQ(UCC_INPROGRESS, tutti_team_wait(rank.world.handle, 0));
            }
            rank.meet(false);
        }
        kernel.end();
        ASSERT_OK(outcome(rank.world));
        EXPECT_TRUE(small.correct());
        EXPECT_TRUE(large.correct());
    });
}

TEST_P(CudaEnqueued, GraphsOfTwoTeamsReplayBetweenEnqueuedAndPostedCalls)
{
    run(job(3), [](Rank &rank) { check_graphs_of_two_teams(rank, {2, 0, 1}, small_sum); });
}

TEST_P(CudaEnqueued, SendsNeedOnlyTheirTwoRanksAndReplay)
{
    run(job(3), [](Rank &rank) {
        Exchange(rank, rank.id == 1 ? Members{} : Members{2 - rank.id},
                 {0, 5, 70001, 1500000, 8, 4096})
            .check_replays(rank);
    });
}

TEST_P(CudaEnqueued, RanksThatDisagreeInAReplayAreBothShown)
{
    run(noisy(job(2)), [](Rank &rank) {
        GpuMemory   memory;
        Collective  call({UCC_COLL_TYPE_ALLREDUCE, 10 + rank.id}, rank.world, memory, memory);
        const Graph graph([&] { ASSERT_OK(enqueue(rank.world, call.args)); });
        rank.meet();
        graph.replay();
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, outcome(rank.world));
        EXPECT_TRUE(mentions(tutti_last_error(), {"disagree", "of 40 bytes", "of 44 bytes"}));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, enqueue(rank.world, call.args));
        graph.replay();
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, outcome(rank.world));
        EXPECT_TRUE(call.in_bounds());
    });
}

TEST_P(CudaEnqueued, EachRankMayPostOrEnqueueEachCall)
{
    run(job(3), [](Rank &rank) {
        GpuMemory             memory;
        Random                random(rank.seed);
        std::list<Collective> calls;
        std::vector<bool>     posted;
        set_up(rank);
        for (unsigned k = 0; k < 27; k++) { /* Each rank enqueues, posts, or posts host memory. */
            const unsigned way   = k / (rank.id == 0 ? 1 : rank.id == 1 ? 3 : 9) % 3;
            Allocator     &where = way == 2 ? host_memory : memory;
            calls.emplace_back(gpu_shape(random, all_collectives()[k % 16], 3, k % 2 ? 100 : 50000),
                               rank.world, where, where);
            posted.push_back(way);
        }
        rank.meet();
        auto way = posted.begin();
        for (Collective &call : calls)
            ASSERT_OK(*way++ ? call.start() : enqueue(rank.world, call.args));
        way = posted.begin();
        for (Collective &call : calls)
            ASSERT_OK(*way++ ? call.finish(rank) : UCC_OK);
        ASSERT_OK(outcome(rank.world));
        for (const Collective &call : calls)
            EXPECT_TRUE(call.correct()) << call.shape.text();
    });
}

/* The host's path loads a kernel, which waits for all streams. A kernel of the later call would
 * keep it from that, and wait for a peer that starts the later call only after the earlier ones. */
TEST_P(CudaEnqueued, AKernelDoesNotOvertakeAGpuCallThatTheHostRuns)
{
    run(job(2), [](Rank &rank) {
        GpuMemory             memory;
        std::list<Collective> posted;
        Collective            last(small_sum, rank.world, memory, memory);
        set_up(rank);
        for (unsigned k = 0; k < 3; k++)
            posted.emplace_back(large_sum, rank.world, memory, memory);
        for (unsigned turn = 2; turn-- > 0; rank.meet(false))
            for (Collective &call : posted)
                ASSERT_OK(turn == rank.id ? call.start() : UCC_OK);
        ASSERT_OK(rank.id ? enqueue(rank.world, last.args) : last.start());
        for (Collective &call : posted) {
            ASSERT_OK(call.finish(rank));
            EXPECT_TRUE(call.correct());
        }
        ASSERT_OK(rank.id ? outcome(rank.world) : last.finish(rank));
        EXPECT_TRUE(last.correct());
    });
}

TEST_P(CudaEnqueued, CallsOnTwoStreamsRunInTheirOrder)
{
    run(job(2), [](Rank &rank) {
        GpuMemory  memory;
        Collective first(large_sum, rank.world, memory, memory);
        Collective second(small_sum, rank.world, memory, memory);
        CUstream   other;
        ASSERT_CUDA(cuStreamCreate, &other, CU_STREAM_NON_BLOCKING);
        set_up(rank);
        const Obstacle kernel;
        ASSERT_OK(enqueue(rank.world, first.args));
        ASSERT_OK(enqueue(rank.world, second.args, other));
        usleep(rank.id * 50000);
        kernel.end();
        ASSERT_OK(tutti_team_wait(rank.world.handle, INFINITY));
        EXPECT_TRUE(first.correct() && second.correct());
    });
}

TEST(CudaEnqueuedLedger, KeepsARankFromRunningFurtherAheadThanItRemembers)
{
    Job job = gpu_job(2).env("CUDA_DOUBLE_MPS", "1");
    run_on_gpu(job, [](Rank &rank) {
        ucc_coll_args_t barrier = {.coll_type = UCC_COLL_TYPE_BARRIER};
        set_up(rank);
        if (rank.id)
            usleep(300000);
        for (unsigned k = 0; k < 600; k++)
            ASSERT_OK(rank.id && k % 100 == 0 ? rank.call(rank.world, barrier)
                                              : enqueue(rank.world, barrier));
        ASSERT_OK(outcome(rank.world));
    });
}

TEST_P(CudaEnqueued, ARankThatPostsAnotherCallEndsItsPeersKernel)
{
    run(noisy(job(2)), [](Rank &rank) {
        GpuMemory  memory;
        Collective call(small_sum, rank.world, memory, memory);
        set_up(rank);
        EXPECT_OK(rank.id ? UCC_OK : enqueue(rank.world, call.args));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM,
                  rank.id ? rank.call(rank.world, {.coll_type = UCC_COLL_TYPE_BARRIER})
                          : outcome(rank.world));
        EXPECT_TRUE(mentions(tutti_last_error(), {"disagree", "barrier", "allreduce"}));
        rank.meet();
    });
}

TEST_P(CudaEnqueued, ARankThatRefusesACallEndsItsPeersKernel)
{
    run(noisy(job(2)), [](Rank &rank) {
        GpuMemory  memory;
        Collective call(small_sum, rank.world, memory, memory);
        set_up(rank);
        EXPECT_OK(rank.id ? UCC_OK : enqueue(rank.world, call.args));
        rank.meet();
        call.args.op = UCC_OP_LAST;
        EXPECT_EQ(rank.id ? UCC_ERR_INVALID_PARAM : UCC_ERR_IO_ERROR,
                  rank.id ? call.start() : outcome(rank.world));
        EXPECT_TRUE(rank.id || mentions(tutti_last_error(), {"rank 1", "refused"}));
        rank.meet();
    });
}

TEST_P(CudaEnqueued, ADeathEndsAReplay)
{
    expect_replay_to_fail(
        noisy(job(3)), 100, [](Rank &rank) { rank.vanish(); }, UCC_ERR_IO_ERROR, "has died");
}

TEST_P(CudaEnqueued, AnAbortEndsAReplay)
{
    expect_replay_to_fail(
        noisy(job(3)), 100,
        [](Rank &rank) {
            usleep(100000);
            tutti_team_abort(rank.world.handle, "enough");
        },
        UCC_ERR_IO_ERROR, "aborted it: enough");
}

TEST_P(CudaEnqueued, ALivePeerIsAwaitedUntilTheTimeout)
{
    expect_replay_to_fail(
        noisy(job(2)), 0.3, [](Rank &) {}, UCC_ERR_TIMED_OUT, "after 0.3 s");
}

TEST_P(CudaEnqueued, ACallTimesOutIfItsStreamNeverComesToIt)
{
    expect_stalled_stream_to_time_out(noisy(job(2)));
}

TEST_P(CudaEnqueued, ALatePeerIsNamedAndTheCallGoesOn)
{
    run(noisy(job(2)).env("UCC_LATE_WARNING", "0.3"), [](Rank &rank) {
        GpuMemory  memory;
        Collective call(small_sum, rank.world, memory, memory);
        set_up(rank);
        ASSERT_OK(rank.id ? UCC_OK : enqueue(rank.world, call.args));
        while (!rank.id && !mentions(rank.said(), {"enqueued call for rank 1, and waits on"}))
            rank.poll_for(0.02);
        rank.meet();
        ASSERT_OK(rank.id ? enqueue(rank.world, call.args) : UCC_OK);
        ASSERT_OK(outcome(rank.world));
        EXPECT_TRUE(call.correct());
    });
}

TEST(CudaEnqueuedSetUp, IsRefusedOnAllRanksIfOneCannotMapAPeer)
{
    ONLY_ON_THE_DOUBLE("fail a call of the driver");
    run_on_gpu(3, [](Rank &rank) {
        ucc_coll_args_t args = {.coll_type = UCC_COLL_TYPE_BARRIER};
        ucc_coll_req_h  request;
        ucc_status_t    status;
        if (rank.id == 1)
            DRIVER(cuda_double_fail)("cuIpcOpenMemHandle", 1);
        ASSERT_OK(ucc_collective_init(&args, &request, rank.world.handle));
        while ((status = tutti_request_prepare(request, own_stream(), nullptr)) == UCC_INPROGRESS)
            rank.poll();
        EXPECT_EQ(UCC_ERR_NOT_SUPPORTED, status);
        EXPECT_TRUE(mentions(tutti_last_error(), {"rank 1 cannot map"}));
        ASSERT_OK(ucc_collective_post(request));
        ASSERT_OK(rank.wait(request));
        ucc_collective_finalize(request);
    });
}

TEST(CudaEnqueuedSetUp, LeavesACallToTheHostIfAPeerHasPostedItWithoutAGpu)
{
    run_on_gpu(2, [](Rank &rank) {
        GpuMemory      memory;
        Allocator     &where = rank.id ? host_memory : memory;
        Collective     call(small_sum, rank.world, where, where);
        ucc_coll_req_h request;
        ucc_status_t   status = UCC_ERR_NOT_SUPPORTED;
        ASSERT_OK(ucc_collective_init(&call.args, &request, rank.world.handle));
        while (!rank.id &&
               (status = tutti_request_prepare(request, own_stream(), nullptr)) == UCC_INPROGRESS)
            rank.poll();
        EXPECT_EQ(UCC_ERR_NOT_SUPPORTED, status);
        ASSERT_OK(ucc_collective_post(request));
        ASSERT_OK(rank.wait(request));
        EXPECT_TRUE(call.correct());
        ucc_collective_finalize(request);
    });
}

TEST(CudaEnqueuedSetUp, PeersMapALargeBufferOnceAndLetGoWhenItIsFreed)
{
    ONLY_ON_THE_DOUBLE("count mappings");
    run_on_gpu(2, [](Rank &rank) {
        const auto await = [&](const char *function, unsigned count) {
            while (DRIVER(cuda_double_calls)(function) < count)
                rank.poll();
            rank.meet();
            EXPECT_EQ(count, DRIVER(cuda_double_calls)(function));
        };
        {
            GpuMemory  memory;
            Collective call(large_sum, rank.world, memory, memory);
            for (unsigned round = 0; round < 3; round++) {
                ASSERT_OK(enqueue(rank.world, call.args));
                ASSERT_OK(outcome(rank.world));
                await("cuIpcOpenMemHandle", 3); /* The region, the source and the destination. */
            }
        }
        await("cuIpcCloseMemHandle", 2);
    });
}

} // namespace
