/* Large sends between GPU buffers of one machine go through GPU staging memory. */
#include "message.h"

#include <list>

namespace
{

constexpr size_t MIB = 1 << 20;

struct Posted : Message {
    Posted(const Rank &rank, decltype(tutti_send_init) init, uint32_t peer, size_t bytes,
           uint64_t seed, buffer_kind_t kind = BUFFER_CUDA)
        : Message(rank, init, peer, bytes, seed, kind, false)
    {
        post();
    }
};

void exchange(const Rank &rank, size_t bytes, buffer_kind_t from, buffer_kind_t to)
{
    const Posted in(rank, tutti_recv_init, TUTTI_ANY_RANK, bytes + 8, 0, to);
    const Posted out(rank, tutti_send_init, 1 - rank.id, bytes, 100 + rank.id, from);
    size_t       got = 0;
    ASSERT_OK(in.wait());
    ASSERT_OK(out.wait());
    ASSERT_OK(tutti_recv_result(in.request, nullptr, &got));
    Message::Bytes due = Message::noise(bytes + 8, 0);
    std::copy_n(Message::noise(bytes, 101 - rank.id).begin(), bytes, due.begin());
    EXPECT_TRUE(got == bytes && in.read() == due);
}

TEST(CudaTransfer, AnyKindOfMemoryTakesOneMappingAndFewCopies)
{
    run_on_gpu(2, [](Rank &rank) {
        for (const buffer_kind_t kind :
             {BUFFER_CUDA, BUFFER_CUDA_MANAGED, BUFFER_CUDA_ASYNC, BUFFER_CUDA_STITCHED})
            exchange(rank, MIB + 4, kind, kind);
        const unsigned before = on_real_gpu() ? 0 : DRIVER(cuda_double_calls)("cuMemcpyAsync");
        exchange(rank, 33 * MIB, BUFFER_CUDA, BUFFER_CUDA);
        if (!on_real_gpu()) {
            EXPECT_GT(before + 16, DRIVER(cuda_double_calls)("cuMemcpyAsync"));
            EXPECT_EQ(1U, DRIVER(cuda_double_calls)("cuIpcOpenMemHandle"));
        }
        exchange(rank, MIB, BUFFER_CUDA, BUFFER_HOST);
        exchange(rank, MIB, BUFFER_HOST, BUFFER_CUDA);
    });
}

TEST(CudaTransfer, SendsKeepTheirOrderWhenStagingMemoryRunsOut)
{
    run_on_gpu(2, [](Rank &rank) {
        std::list<Posted> messages;
        for (uint32_t i = 0; i < 70; i++)
            messages.emplace_back(rank, rank.id ? tutti_recv_init : tutti_send_init, 1 - rank.id,
                                  i % 35 ? MIB / 2 : 8, rank.id ? 0 : i);
        if (rank.id == 1) /* It says READY for all, and then stands still. */
            usleep(300000);
        uint32_t first = 0;
        for (const Posted &message : messages) {
            ASSERT_OK(message.wait());
            EXPECT_TRUE(message.read() == Message::noise(first % 35 ? MIB / 2 : 8, first));
            first++;
        }
    });
}

TEST(CudaTransfer, APeerThatCannotMapTakesItThroughTheHost)
{
    ONLY_ON_THE_DOUBLE("refuse a mapping");
    run_on_gpu(2, [](Rank &rank) {
        if (rank.id == 1)
            DRIVER(cuda_double_fail)("cuIpcOpenMemHandle", 0);
        for (int i = 0; i < 2; i++)
            exchange(rank, MIB, BUFFER_CUDA, BUFFER_CUDA);
    });
}

TEST(CudaTransfer, AShortBufferOrACancelledSendFailsOnlyThatMessage)
{
    Job job = noisy(gpu_job(2));
    run_on_gpu(job, [](Rank &rank) {
        const auto   init = rank.id ? tutti_recv_init : tutti_send_init;
        const Posted misfit(rank, init, 1 - rank.id, rank.id ? MIB - 4 : MIB, rank.id);
        EXPECT_EQ(rank.id ? UCC_ERR_INVALID_PARAM : UCC_OK, misfit.wait());
        EXPECT_TRUE(misfit.read() == Message::noise(misfit.buffer.bytes, rank.id));

        if (rank.id == 0) {
            const Posted unmatched(rank, init, 1, MIB, 5);
            ASSERT_OK(tutti_request_cancel(unmatched.request, nullptr));
            EXPECT_EQ(UCC_ERR_TIMED_OUT, unmatched.wait());
        }
        rank.meet();
        rank.poll_for(0.05);
        exchange(rank, MIB, BUFFER_CUDA, BUFFER_CUDA);

        if (rank.id == 1)
            rank.meet();
        const Posted begun(rank, init, 1 - rank.id, MIB, 9);
        if (rank.id == 0)
            rank.meet(false);
        else
            rank.poll_for(0.05);
        rank.meet(false);
        if (rank.id == 0) {
            rank.poll_for(0.05); /* Its chunk is staged, and not yet taken. */
            ASSERT_OK(tutti_request_cancel(begun.request, nullptr));
            EXPECT_EQ(UCC_ERR_TIMED_OUT, begun.wait());
        }
        rank.meet(false);
        EXPECT_EQ(UCC_ERR_TIMED_OUT, begun.wait());
        exchange(rank, MIB, BUFFER_CUDA, BUFFER_CUDA);
    });
}

} // namespace
