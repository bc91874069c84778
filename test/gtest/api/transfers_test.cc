/* Sends and receives. */
#include "../harness/routes.h"
#include "../harness/threads.h"
#include "../harness/transfer.h"

#include <deque>

ROUTED_SUITE(Transfers, EVERY_ROUTE);
AGAIN_WITH_PROGRESS_THREAD(Transfers, EVERY_ROUTE);

TEST_P(Transfers, OfEverySizeFitALargerBufferAndTellTheirLength)
{
    job_of(3).run([](Rank &rank) {
        const unsigned next = (rank.id + 1) % 3, previous = (rank.id + 2) % 3;
        for (const size_t bytes : {0, 1, 100, 4000, 4100, 9000, 70000, 300000, 3 << 20}) {
            rank.doing(std::to_string(bytes) + " bytes");
            Transfer out = Transfer::send(rank, next, UINT32_MAX, bytes, rank.id);
            Transfer in  = Transfer::recv(rank, previous, UINT32_MAX, bytes + bytes % 7);
            ASSERT_OK(in.finish());
            ASSERT_OK(out.finish());
            EXPECT_TRUE(in.holds(previous, bytes, previous));
        }
    });
}

TEST_P(Transfers, KeepTheirOrderWithinATagAndNotBetweenTags)
{
    job_of(2).run([](Rank &rank) {
        const uint32_t       tags[] = {0, 1 << 16, 1U << 31};
        std::deque<Transfer> all;
        const auto           bytes_of = [&](unsigned i) {
            return Random(rank.seed + i).below(1 << (i % 19));
        };

        for (unsigned i = 0; i < 300 && rank.id == 0; i++)
            all.push_back(Transfer::send(rank, 1, tags[i % 3], bytes_of(i), i));
        rank.meet(false); /* So that the sender's queues are full. */
        for (unsigned tag = 3; tag-- > 0 && rank.id == 1;)
            for (unsigned i = tag; i < 300; i += 3) {
                Transfer in = Transfer::recv(rank, 0, tags[tag], 1 << 18);
                ASSERT_OK(in.finish());
                EXPECT_TRUE(in.holds(0, bytes_of(i), i)) << i;
            }
        for (Transfer &out : all)
            ASSERT_OK(out.finish());
    });
}

TEST_P(Transfers, ComeFromAnyRankAndFromOneself)
{
    job_of(4).run([](Rank &rank) {
        for (const size_t bytes : {8, 500000}) {
            Transfer out  = Transfer::send(rank, 0, 7, bytes + rank.id, rank.id);
            unsigned seen = 0;
            for (unsigned i = 0; i < 4 && rank.id == 0; i++) {
                Transfer in   = Transfer::recv(rank, TUTTI_ANY_RANK, 7, bytes + 4);
                uint32_t from = 0;
                ASSERT_OK(in.finish());
                ASSERT_OK(tutti_recv_result(in.request, &from, nullptr));
                EXPECT_TRUE(in.holds(from, bytes + from, from));
                seen |= 1U << from;
            }
            ASSERT_OK(out.finish());
            EXPECT_EQ(rank.id == 0 ? 15U : 0U, seen);
            rank.meet();
        }
    });
}

TEST(Transfer, WorksInATeamOfOne)
{
    Job(1).run([](Rank &rank) {
        Transfer in  = Transfer::recv(rank, 0, 3, 100000),
                 out = Transfer::send(rank, 0, 3, 99999, 5);
        ASSERT_OK(out.finish());
        ASSERT_OK(in.finish());
        EXPECT_TRUE(in.holds(0, 99999, 5));
    });
}

TEST_P(Transfers, ABufferThatIsTooShortFailsTheReceiveAlone)
{
    job_of(2).run([](Rank &rank) {
        for (const size_t bytes : {10, 20000, 1 << 20}) {
            Transfer call = rank.id ? Transfer::recv(rank, 0, 1, bytes - 1)
                                    : Transfer::send(rank, 1, 1, bytes, 0);
            EXPECT_EQ(rank.id ? UCC_ERR_INVALID_PARAM : UCC_OK, call.finish());
            EXPECT_TRUE(!rank.id ||
                        mentions(rank.said(), {"receive", "too short", std::to_string(bytes)}));
            rank.meet();
        }
        check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, 3});
    });
}

TEST_P(Transfers, ACancelledReceiveTakesNoMessageWithIt)
{
    job_of(2).run([](Rank &rank) {
        if (rank.id == 1) {
            Transfer in = Transfer::recv(rank, 0, 9, 8);
            EXPECT_EQ(UCC_INPROGRESS, tutti_request_wait(in.request, 0.01));
            ASSERT_OK(tutti_request_cancel(in.request, "has timed out"));
            EXPECT_EQ(UCC_ERR_TIMED_OUT, in.finish());
            EXPECT_TRUE(mentions(rank.said(), {"receive of 8 bytes from rank 0 has timed out"}));
        }
        rank.meet();
        for (unsigned i = 0; i < 200; i++) {
            Transfer call =
                rank.id ? Transfer::recv(rank, 0, 9, 8) : Transfer::send(rank, 1, 9, 8, i);
            ASSERT_OK(call.finish());
            EXPECT_TRUE(!rank.id || call.holds(0, 8, i));
        }
    });
}

TEST_P(Transfers, ACancelledSendEndsAndLaterOnesArrive)
{
    Job job       = job_of(2);
    job.may_print = true;
    job.run([](Rank &rank) {
        if (rank.id == 0) {
            Transfer out = Transfer::send(rank, 1, 9, 4 << 20, 1);
            ASSERT_OK(tutti_request_cancel(out.request, nullptr));
            EXPECT_EQ(UCC_ERR_TIMED_OUT, out.finish());
        }
        rank.meet();
        if (rank.id == 0) {
            ASSERT_OK(Transfer::send(rank, 1, 9, 4 << 20, 2).finish());
            return;
        }
        /* One receive may meet the first send before the news of its end has come. */
        Transfer first = Transfer::recv(rank, 0, 9, 4 << 20);
        if (first.finish() == UCC_OK) {
            EXPECT_TRUE(first.holds(0, 4 << 20, 2));
            return;
        }
        EXPECT_EQ(UCC_ERR_TIMED_OUT, first.finish());
        EXPECT_TRUE(mentions(rank.said(), {"rank 0 has given up its send"}));
        Transfer second = Transfer::recv(rank, 0, 9, 4 << 20);
        ASSERT_OK(second.finish());
        EXPECT_TRUE(second.holds(0, 4 << 20, 2));
    });
}

TEST_P(Transfers, AReceiveThatNobodyWaitsForStaysOpenInSilence)
{
    job_of(2).env("UCC_LATE_WARNING", "50ms").run([](Rank &rank) {
        rank.said(); /* On a busy machine, the making of the team is late. */
        Transfer in = Transfer::recv(rank, 1 - rank.id, 0, 8);
        rank.poll_for(0.3);
        EXPECT_EQ(UCC_INPROGRESS, ucc_collective_test(in.request));
        rank.meet();
        EXPECT_EQ("", rank.said());
        Transfer out = Transfer::send(rank, 1 - rank.id, 0, 8, 4);
        ASSERT_OK(in.finish());
        ASSERT_OK(out.finish());
        rank.said();
    });
}

TEST_P(Transfers, ASendThatHasEndedIsDeliveredThoughItsProcessExits)
{
    for (const size_t bytes : {8, 3000, 100000, 8 << 20}) {
        Job job       = job_of(2);
        job.dying     = {0};
        job.may_print = true;
        job.run([&](Rank &rank) {
            if (rank.id == 0) {
                ASSERT_OK(Transfer::send(rank, 1, 1, bytes, 6).finish());
                rank.vanish();
            }
            if (bytes <= 3000) { /* Its receive comes once the team has failed. */
                EXPECT_EQ(UCC_ERR_IO_ERROR, Transfer::recv(rank, 0, 2, 8).finish());
            }
            Transfer in = Transfer::recv(rank, 0, 1, bytes);
            ASSERT_OK(in.finish());
            EXPECT_TRUE(in.holds(0, bytes, 6));
        });
    }
}

TEST_P(Transfers, FailOnceTheirPeerHasDestroyedTheTeam)
{
    job_of(2).run([](Rank &rank) {
        Team team = rank.make_team(rank.everyone());
        if (rank.id == 0) {
            ASSERT_OK(rank.destroy_team(team));
        } else {
            std::swap(team, rank.world);
            Transfer in = Transfer::recv(rank, 0, 0, 8);
            EXPECT_EQ(UCC_ERR_IO_ERROR, in.finish());
            EXPECT_TRUE(mentions(rank.said(), {"receive fails", "has destroyed the team"}));
            std::swap(team, rank.world);
        }
        rank.meet();
    });
}

TEST(Transfer, BadArgumentsAreRefused)
{
    Job(2).run([](Rank &rank) {
        char           byte    = 0;
        ucc_coll_req_h request = nullptr;
        for (const tutti_transfer_args_t &args :
             {tutti_transfer_args_t{&byte, 1, UCC_MEMORY_TYPE_HOST, 2},
              {&byte, 1, UCC_MEMORY_TYPE_HOST, TUTTI_ANY_RANK},
              {nullptr, 1, UCC_MEMORY_TYPE_HOST, 0},
              {&byte, SIZE_MAX, UCC_MEMORY_TYPE_HOST, 0}}) {
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_send_init(&args, &request, rank.world.handle));
            EXPECT_TRUE(mentions(rank.said(), {"send: "}));
        }
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_recv_init(nullptr, &request, rank.world.handle));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_recv_result(nullptr, nullptr, nullptr));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_request_wait(nullptr, 1));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_context_start_thread(rank.context));
        rank.said();
        check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, 3});
    });
}
