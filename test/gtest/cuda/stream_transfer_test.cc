/* Sends and receives on GPU memory, and after a mark on a stream. */
#include "../harness/routes.h"
#include "../harness/threads.h"
#include "message.h"

namespace
{

using Bytes          = Message::Bytes;
constexpr auto noise = Message::noise;

void run_pair(Job job, const Job::Body &body)
{
    job.before = gpu_job(2).before;
    run_on_gpu(job, body);
}

} // namespace

ROUTED_SUITE(CudaSends, EVERY_ROUTE);
AGAIN_WITH_PROGRESS_THREAD(CudaSends, Route::DEFAULT);

TEST_P(CudaSends, GoBetweenAnyKindsOfMemoryToAPeerAndToOneself)
{
    run_pair(job_of(2), [](Rank &rank) {
        for (const size_t bytes : {1, 5000, 600000})
            for (const auto &[from, to] : {std::pair(BUFFER_CUDA, BUFFER_CUDA),
                                           {BUFFER_CUDA_STITCHED, BUFFER_HOST},
                                           {BUFFER_HOST, BUFFER_CUDA_MANAGED}})
                for (const uint32_t peer : {1 - rank.id, rank.id}) {
                    rank.doing(std::to_string(bytes) + " bytes to rank " + std::to_string(peer));
                    const Message in(rank, tutti_recv_init, peer, bytes + 3, 9, to),
                        out(rank, tutti_send_init, peer, bytes, rank.id, from);
                    Bytes due = noise(bytes + 3, 9);
                    std::copy_n(noise(bytes, peer).begin(), bytes, due.begin());
                    out.post();
                    in.post();
                    ASSERT_OK(in.wait());
                    ASSERT_OK(out.wait());
                    EXPECT_TRUE(due == in.read());
                }
    });
}

/* The stream writes the send's buffer, and reads the receive's, behind a kernel. */
TEST_P(CudaSends, TouchNoBufferBeforeTheirMark)
{
    run_pair(job_of(2), [](Rank &rank) {
        for (const size_t bytes : {8, 600000})
            for (const unsigned late : {0, 1}) {
                const auto    init = rank.id ? tutti_recv_init : tutti_send_init;
                const Message call(rank, init, 1 - rank.id, bytes, rank.id),
                    other(rank, init, 1 - rank.id, bytes, 2);
                if (rank.id == late) {
                    const Obstacle kernel;
                    gpu_copy((rank.id ? other : call).buffer.data,
                             (rank.id ? call : other).buffer.data, bytes);
                    call.post_after_the_stream();
                    rank.meet();
                    EXPECT_EQ(UCC_INPROGRESS, call.wait(0.02));
                    kernel.end();
                } else {
                    call.post_after_the_stream();
                    rank.meet();
                }
                ASSERT_OK(call.wait());
                EXPECT_TRUE(call.read() == noise(bytes, late == 0 ? 2 : 0));
                EXPECT_TRUE(other.read() == noise(bytes, late == 1 && rank.id == 1 ? 1 : 2));
                rank.meet();
            }
    });
}

TEST_P(CudaSends, ThatNeedNoMarkStayBehindThoseThatWaitForOne)
{
    run_pair(job_of(2), [](Rank &rank) {
        const auto    init = rank.id ? tutti_recv_init : tutti_send_init;
        const Message first(rank, init, 1 - rank.id, 100, rank.id ? 0 : 1),
            second(rank, init, 1 - rank.id, 100, rank.id ? 0 : 2);
        const Obstacle kernel;
        first.post_after_the_stream();
        second.post();
        EXPECT_EQ(UCC_INPROGRESS, second.wait(0.02));
        kernel.end();
        ASSERT_OK(second.wait());
        ASSERT_OK(first.wait());
        EXPECT_TRUE(first.read() == noise(100, 1) && second.read() == noise(100, 2));
    });
}

TEST_P(CudaSends, AreCancelledWhileTheyWaitForTheirMarkAndPostedAgain)
{
    run_pair(job_of(2), [](Rank &rank) {
        const Message  call(rank, rank.id ? tutti_recv_init : tutti_send_init, 1 - rank.id, 100,
                            rank.id);
        const Obstacle kernel;
        call.post_after_the_stream();
        ASSERT_OK(tutti_request_cancel(call.request, nullptr));
        EXPECT_EQ(UCC_ERR_TIMED_OUT, call.wait());
        EXPECT_TRUE(mentions(rank.said(), {"cancelled", "its stream"}));
        kernel.end();
        call.post_after_the_stream();
        ASSERT_OK(call.wait());
        EXPECT_TRUE(call.read() == noise(100, 0));
    });
}

/* Its message is at hand, but the stream may still use its buffer. */
TEST_P(CudaSends, AReceiveOnAnAbortedTeamFailsRatherThanPassItsMark)
{
    run_pair(noisy(job_of(2)), [](Rank &rank) {
        const Message in(rank, tutti_recv_init, rank.id, 100, 1, BUFFER_HOST),
            out(rank, tutti_send_init, rank.id, 100, 2, BUFFER_HOST);
        out.post();
        ASSERT_OK(out.wait());
        rank.meet();
        ASSERT_OK(tutti_team_abort(rank.world.handle, "enough"));
        const Obstacle kernel;
        in.post_after_the_stream();
        EXPECT_EQ(UCC_ERR_IO_ERROR, in.wait());
        EXPECT_TRUE(mentions(tutti_request_error(in.request), {"enough"}));
        kernel.end();
        EXPECT_TRUE(in.read() == noise(100, 1));
    });
}
