/* What tutti_ext.h has for bindings: detached requests and a clean exit. */
#include "../harness/routes.h"
#include "../harness/threads.h"

#include <ucc/api/tutti_ext.h>

#include <cmath>

namespace
{

using Ints = std::vector<int>;

ucc_coll_req_h sum(const Rank &rank, Ints &data)
{
    ucc_coll_req_h  request = nullptr;
    ucc_coll_args_t args    = {};
    args.coll_type          = UCC_COLL_TYPE_ALLREDUCE;
    args.src.info           = {data.data(), data.size(), UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
    args.dst.info           = args.src.info;
    EXPECT_OK(ucc_collective_init(&args, &request, rank.world.handle));
    return request;
}

void post_and_forget(ucc_coll_req_h request)
{
    ASSERT_OK(ucc_collective_post(request));
    ASSERT_OK(tutti_request_detach(request));
    ASSERT_OK(ucc_collective_finalize(request));
}

ROUTED_SUITE(Detached, Route::DEFAULT, Route::MACHINES);
AGAIN_WITH_PROGRESS_THREAD(Detached, Route::DEFAULT, Route::MACHINES);

TEST_P(Detached, CallsEndAfterTheirFinalize)
{
    job_of(2).run([](Rank &rank) {
        std::vector<Ints> data(40, Ints(3000, 1 + rank.id));
        if (rank.id == 1)
            rank.meet(false);
        for (Ints &each : data)
            post_and_forget(sum(rank, each));
        if (rank.id == 0) {
            EXPECT_EQ(UCC_INPROGRESS, tutti_team_wait(rank.world.handle, 0.01));
            rank.meet(false);
        }
        ASSERT_OK(tutti_team_wait(rank.world.handle, INFINITY));
        EXPECT_TRUE(std::vector<Ints>(40, Ints(3000, 3)) == data);
    });
}

TEST_P(Detached, AFailureAbortsTheTeamWhichKeepsItsLine)
{
    Job job       = job_of(2);
    job.may_print = true;
    job.run([](Rank &rank) {
        int                   word = 0;
        Ints                  data(4);
        ucc_coll_req_h        idle, wrong;
        tutti_transfer_args_t args = {&word, sizeof(word), UCC_MEMORY_TYPE_HOST, rank.id, 1};
        ASSERT_OK(tutti_recv_init(&args, &idle, rank.world.handle));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_request_detach(idle));
        post_and_forget(idle);

        args = {data.data(), rank.id ? 16U : 8U, UCC_MEMORY_TYPE_HOST, 1 - rank.id, 0, {}, true};
        ASSERT_OK((rank.id ? tutti_recv_init : tutti_send_init)(&args, &wrong, rank.world.handle));
        post_and_forget(wrong);
        if (rank.id == 0)
            post_and_forget(sum(rank, data));
        EXPECT_EQ(rank.id ? UCC_ERR_INVALID_PARAM : UCC_ERR_IO_ERROR,
                  tutti_team_wait(rank.world.handle, INFINITY));
        EXPECT_TRUE(
            mentions(tutti_last_error(), {"rank 1's receive of 16 bytes", "too long for the 8"}));
        rank.meet();
    });
}

TEST(Exit, AnOpenContextLeavesWithoutADeathUnsanitized)
{
    Job job(2);
    job.thread_mode = UCC_THREAD_MULTIPLE;
    job.may_print   = true;
    job.dying       = {1};
    job.run([](Rank &rank) {
        static Ints data(4);
        if (rank.id == 1) {
            ASSERT_OK(tutti_context_start_thread(rank.context));
            ASSERT_OK(tutti_context_close_at_exit(rank.context));
            exit(0);
        }
        while (!rank.gone(1))
            usleep(1000);
        post_and_forget(sum(rank, data));
        EXPECT_EQ(UCC_ERR_IO_ERROR, tutti_team_wait(rank.world.handle, INFINITY));
        EXPECT_TRUE(mentions(tutti_last_error(), {"rank 1", "has destroyed the team"}));
    });
}

} // namespace
