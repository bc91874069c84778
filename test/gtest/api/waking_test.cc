/* Whatever a sleeping thread waits for wakes it. Its timer would hide a lost wake-up as a delay, so
 * these tests take the timer away. */
#include "../harness/intercept.h"
#include "../harness/routes.h"
#include "../harness/threads.h"
#include "../harness/transfer.h"

#include <unistd.h>

namespace
{

const std::atomic<unsigned> *sleepers;

void await_sleepers(unsigned count)
{
    while (*sleepers < count)
        usleep(200);
}

/* The first call between two ranks connects them, which may take a timer. */
void run_without_timers(Job job, const Job::Body &body)
{
    job.thread_mode = UCC_THREAD_MULTIPLE;
    job.run_bare([&](Rank &rank) {
        sleepers = &sleep_until_woken();
        rank.open();
        check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALL, 100000});
        rank.meet();
        body(rank);
        rank.meet();
    });
}

/* The first thread sleeps in a receive. Once it does, the second runs `action`. */
ucc_status_t receive_during(const Rank &rank, const std::function<void(Transfer &)> &action)
{
    Transfer     in     = Transfer::recv(rank, 1 - rank.id, 0, 8);
    ucc_status_t status = UCC_INPROGRESS;
    in_threads(2, [&](unsigned thread) {
        if (thread == 0) {
            status = in.finish();
        } else {
            await_sleepers(with_progress_thread() ? 2 : 1);
            action(in);
        }
    });
    return status;
}

} // namespace

ROUTED_SUITE(Waking, EVERY_ROUTE);
AGAIN_WITH_PROGRESS_THREAD(Waking, EVERY_ROUTE);

TEST_P(Waking, ByALateRanksCollectiveOrSend)
{
    run_without_timers(job_of(2), [](Rank &rank) {
        Random random(rank.seed);
        for (unsigned i = 0; i < 16; i++) {
            const size_t bytes = random_bytes(random, 500000);
            Collective   call(random_shape(random, all_collectives()[i], 2, bytes), rank.world);
            rank.doing(call.shape.text());
            usleep(i % 2 == rank.id ? 8000 : 0);
            ASSERT_OK(call.start());
            ASSERT_OK(tutti_request_wait(call.request, INFINITY));
            ASSERT_OK(call.finish(rank));
            EXPECT_TRUE(call.correct());

            rank.doing("a send of " + std::to_string(bytes) + " bytes");
            usleep(i / 2 % 2 == rank.id ? 8000 : 0);
            Transfer message =
                rank.id ? Transfer::recv(rank, 0, 0, bytes) : Transfer::send(rank, 1, 0, bytes, i);
            ASSERT_OK(message.finish());
            EXPECT_TRUE(!rank.id || message.holds(0, bytes, i));
        }
    });
}

TEST_P(Waking, ByAnotherThreadsCancel)
{
    run_without_timers(job_of(2), [](Rank &rank) {
        EXPECT_EQ(UCC_ERR_TIMED_OUT, receive_during(rank, [](Transfer &in) {
                      EXPECT_OK(tutti_request_cancel(in.request, nullptr));
                  }));
        EXPECT_TRUE(mentions(rank.said(), {"cancelled"}));
    });
}

TEST_P(Waking, ByAnotherThreadsAbort)
{
    Job job       = job_of(2);
    job.may_print = true;
    run_without_timers(job, [](Rank &rank) {
        if (rank.id == 1)
            return;
        EXPECT_EQ(UCC_ERR_IO_ERROR, receive_during(rank, [&](Transfer &) {
                      EXPECT_OK(tutti_team_abort(rank.world.handle, "enough"));
                  }));
    });
}

/* Rank 1 sends only after the collective, which on rank 0 nobody but the sleeper can move. */
TEST_P(Waking, ByAnotherThreadsPost)
{
    run_without_timers(job_of(2), [](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLREDUCE, 300000}, rank.world);
        if (rank.id == 0) {
            EXPECT_OK(receive_during(rank, [&](Transfer &) {
                ASSERT_OK(call.start());
                rank.word(0) = 1;
            }));
            ASSERT_OK(call.finish(rank));
        } else {
            while (!rank.word(0))
                usleep(200);
            ASSERT_OK(call.run(rank));
            ASSERT_OK(Transfer::send(rank, 0, 0, 8, 1).finish());
        }
        EXPECT_TRUE(call.correct());
    });
}

/* Only one of the threads sleeps on the descriptors. Each in turn leaves that to the next. */
TEST_P(Waking, OfEachOfSeveralThreadsInAnyOrder)
{
    run_without_timers(job_of(2), [](Rank &rank) {
        for (unsigned round = 0; round < 4; round++) {
            if (rank.id == 0)
                in_threads(4, [&](unsigned tag) {
                    Transfer in = Transfer::recv(rank, 1, tag, 8 << 5 * tag);
                    ASSERT_OK(in.finish());
                    EXPECT_TRUE(in.holds(1, 8 << 5 * tag, round));
                    rank.word(tag)++;
                });
            for (const unsigned tag : Random(rank.seed + round).order(rank.id ? 4 : 0)) {
                usleep(6000);
                ASSERT_OK(Transfer::send(rank, 0, tag, 8 << 5 * tag, round).finish());
                while (rank.word(tag) <= round)
                    rank.poll();
            }
        }
    });
}
