/* NCCL calls keep their place in their streams. */
#if __has_include(<nccl.h>)
#include "../cuda/graph.h"
#include "nccl_job.h"

namespace
{

/* With held streams, the load would wait for the calls, and they for the load. */
TEST(CudaNcclStreams, CallsReturnBeforeTheirStreamGetsThereAndAKernelMayBeLoadedThen)
{
    run(nccl_job(2, Mode::Gpu), [](Rank &, ncclComm_t comm, int me) {
        const Array input(Ints{20 + me}), data(Ints{0}), output(Ints{0});
        buffer_t    scratch = buffer_alloc(BUFFER_CUDA, 4);
        gpu_copy(output, data, sizeof(int));
        warm_up(comm, data);

        const Obstacle kernel;
        gpu_copy(data, input, sizeof(int));
        for (int i = 0; i < 5; i++) {
            ncclGroupStart();
            ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
            ASSERT_NCCL(ncclBcast(data, 1, ncclInt, i % 2, comm, stream()));
            ASSERT_NCCL(ncclGroupEnd());
            ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
        }
        gpu_copy(output, data, sizeof(int));
        ASSERT_NCCL(settle(comm));
        std::thread timer = kernel.end_after(me ? 50000 : 0);
        gpu_rewrite(&scratch);
        timer.join();
        EXPECT_EQ(Ints{41 << 9}, output.read());
        buffer_free(&scratch);
    });
}

TEST(CudaNcclStreams, AGroupOnTwoStreamsFollowsBoth)
{
    run(nccl_job(2, Mode::Gpu), [](Rank &, ncclComm_t comm, int me) {
        CUstream other;
        ASSERT_CUDA(cuStreamCreate, &other, CU_STREAM_NON_BLOCKING);
        const Array input(Ints{20 + me}), data(Ints{0}), beside(Ints{1}), own(Ints{0});
        const Array apart(Ints{1});
        gpu_copy(own, data, sizeof(int));
        warm_up(comm, data);

        const Obstacle kernel;
        std::thread    timer = kernel.end_after(me ? 50000 : 0);
        gpu_copy(data, input, sizeof(int));
        gpu_copy(own, input, sizeof(int));
        ncclGroupStart();
        ASSERT_NCCL(ncclAllReduce(apart, apart, 1, ncclInt, ncclSum, comm, other));
        ASSERT_NCCL(ncclSend(beside, 1, ncclInt, me, comm, other));
        ASSERT_NCCL(ncclRecv(own, 1, ncclInt, me, comm, stream()));
        ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
        ASSERT_NCCL(ncclGroupEnd());
        timer.join();
        EXPECT_EQ(Ints{41}, data.read());
        EXPECT_EQ(Ints{1}, own.read());
        EXPECT_EQ(Ints{2}, apart.read());
    });
}

TEST(CudaNcclStreams, AGraphOfCollectivesAndMessagesReplays)
{
    for (const int size : {1, 3}) {
        run(nccl_job(size, Mode::Gpu), [size](Rank &, ncclComm_t comm, int me) {
            const Array data(ramp(LARGE, 0)), moved(ramp(LARGE, 1)), first(Ints{me + 1});
            const Array copy(Ints{0});
            const Graph graph([&] {
                ASSERT_NCCL(ncclAllReduce(data, data, LARGE, ncclInt, ncclSum, comm, stream()));
                ASSERT_NCCL(ncclBroadcast(first, copy, 1, ncclInt, 0, comm, stream()));
                ncclGroupStart();
                ASSERT_NCCL(ncclSend(data, LARGE, ncclInt, (me + 1) % size, comm, stream()));
                ASSERT_NCCL(
                    ncclRecv(moved, LARGE, ncclInt, (me + size - 1) % size, comm, stream()));
                ASSERT_NCCL(ncclGroupEnd());
            });
            graph.replay();
            expect_member(comm, me, size);
            graph.replay();
            EXPECT_TRUE(times(size * size, ramp(LARGE, 0)) == moved.read());
            EXPECT_EQ(Ints{1}, copy.read());
        });
    }
}

TEST(CudaNcclStreams, OneThreadCapturesAllRanksOnOneStream)
{
    run_bare(nccl_job(1, Mode::Gpu), [](Rank &) {
        ncclComm_t  comms[2];
        const int   devices[] = {0, 0};
        const Array first(Ints{1, 2}), second(Ints{10, 20});
        ASSERT_NCCL(ncclCommInitAll(comms, 2, devices));
        const Graph graph([&] {
            ncclGroupStart();
            ASSERT_NCCL(ncclAllReduce(first, first, 2, ncclInt, ncclSum, comms[0], stream()));
            ASSERT_NCCL(ncclAllReduce(second, second, 2, ncclInt, ncclSum, comms[1], stream()));
            ASSERT_NCCL(ncclGroupEnd());
        });
        graph.replay();
        graph.replay();
        EXPECT_EQ((Ints{22, 44}), second.read());
        ASSERT_NCCL(ncclCommDestroy(comms[0]));
        ASSERT_NCCL(ncclCommDestroy(comms[1]));
    });
}

TEST(CudaNcclStreams, AnAbortEndsAReplayThatWaitsForAPeer)
{
    run(noisy(nccl_job(2, Mode::Gpu)), [](Rank &rank, ncclComm_t &comm, int me) {
        const Array data(Ints{1});
        const Graph graph(
            [&] { ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream())); });
        rank.meet();
        if (me == 0) {
            graph.replay();
            ASSERT_NCCL(ncclCommAbort(std::exchange(comm, nullptr)));
            synchronize();
        }
        rank.meet();
        if (me == 1) {
            graph.replay();
            EXPECT_REFUSAL(ncclRemoteError, outcome(ncclSuccess, comm), "rank 0", "ncclCommAbort");
        }
    });
}

TEST(CudaNcclStreams, EachRankOfAThreadWorksOnItsOwnGpu)
{
    ONLY_ON_THE_DOUBLE("be sure of two GPUs");
    run_bare(noisy(nccl_job(1, Mode::Gpu).env("CUDA_DOUBLE_GPUS", "2")), [](Rank &) {
        ncclComm_t comms[3];
        EXPECT_REFUSAL(ncclInvalidArgument, ncclCommInitAll(comms, 3, nullptr), "no GPU 2");
        ASSERT_NCCL(ncclCommInitAll(comms, 2, nullptr));
        const Array first(Ints{1, 2});
        gpu_open(1);
        const Array second(Ints{10, 20});
        ncclGroupStart();
        for (int r = 0, device; r < 2; r++) {
            const Array<> &data = r ? second : first;
            ASSERT_NCCL(ncclCommCuDevice(comms[r], &device));
            EXPECT_EQ(r, device);
            ASSERT_NCCL(ncclAllReduce(data, data, 2, ncclInt, ncclSum, comms[r], nullptr));
        }
        ASSERT_NCCL(ncclGroupEnd());
        for (const int device : {0, 1}) {
            gpu_open(device);
            ASSERT_CUDA(cuStreamSynchronize, nullptr);
        }
        EXPECT_EQ((Ints{11, 22}), first.read());
        EXPECT_EQ((Ints{11, 22}), second.read());
        ASSERT_NCCL(ncclCommDestroy(comms[0]));
        ASSERT_NCCL(ncclCommDestroy(comms[1]));
    });
}

} // namespace
#endif
