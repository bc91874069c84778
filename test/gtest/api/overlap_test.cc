/* Calls of one team overlap, unless they conflict over a buffer. */
#include "../harness/routes.h"
#include "../harness/threads.h"

#include <ucc/api/tutti_ext.h>

#include <unistd.h>

#include <deque>

ROUTED_SUITE(Overlap, EVERY_ROUTE);
AGAIN_WITH_PROGRESS_THREAD(Overlap, Route::DEFAULT, Route::UCP);

ROUTED_SUITE(Overtaking, EVERY_ROUTE);

/* The ranks poll in turns, so that the machine's speed has no say in which call ends first. */
TEST_P(Overtaking, SmallCallsEndWhileALargeOneIsOpen)
{
    job_of(4).run([](Rank &rank) {
        Collective large({UCC_COLL_TYPE_ALLREDUCE, 2 << 20}, rank.world),
            small({UCC_COLL_TYPE_ALLREDUCE, 1}, rank.world);
        check(rank, rank.world, small.shape);
        rank.meet();
        ASSERT_OK(large.start());
        ASSERT_OK(small.start());
        std::atomic<int64_t> &turn = rank.word(0), &ended = rank.word(1), &overtook = rank.word(2);
        for (bool open = true; ended < 4; usleep(50)) {
            if (turn % 4 != rank.id)
                continue;
            tutti_context_advance(rank.context);
            if (open && !(open = ucc_collective_test(small.request) == UCC_INPROGRESS)) {
                overtook += ucc_collective_test(large.request) == UCC_INPROGRESS;
                ended++;
            }
            turn++;
        }
        EXPECT_EQ(4, overtook);
        for (unsigned i = 0; i < 40; i++) /* More than a team has slots. */
            check(rank, rank.world,
                  {i % 2 ? UCC_COLL_TYPE_BCAST : UCC_COLL_TYPE_ALLGATHER, 1 + i * i});
        for (Collective *call : {&small, &large}) {
            ASSERT_OK(call->finish(rank));
            EXPECT_TRUE(call->correct());
        }
    });
}

/* Rank 2 is away, so the first call stays open on the root. The later ones need nothing from it. */
TEST_P(Overlap, ACallDoesNotWaitForAnEarlierOneThatStandsStill)
{
    job_of(3).run([](Rank &rank) {
        check(rank, rank.world, {UCC_COLL_TYPE_BCAST, 1});
        Collective stuck({UCC_COLL_TYPE_ALLREDUCE, 1 << 20}, rank.world);
        if (rank.id == 2)
            rank.meet();
        ASSERT_OK(stuck.start());
        for (unsigned i = 0; i < 5; i++)
            check(rank, rank.world, {UCC_COLL_TYPE_BCAST, 1 + i});
        if (rank.id != 2) {
            EXPECT_EQ(UCC_INPROGRESS, ucc_collective_test(stuck.request));
            rank.meet();
        }
        ASSERT_OK(stuck.finish(rank));
        EXPECT_TRUE(stuck.correct());
    });
}

/* Each call's output is the next one's input, and some ranks use buffers of their own instead. */
TEST_P(Overlap, CallsThatConflictOverABufferRunInOrder)
{
    job_of(4).run([](Rank &rank) {
        for (const size_t count : {1, 5000, 300000}) {
            std::vector<int32_t> a(count, 1), b(count), c(count), spare(count, 7);
            const auto sum = [&](std::vector<int32_t> &from, std::vector<int32_t> &to, size_t n) {
                ucc_coll_args_t args    = {0, UCC_COLL_TYPE_ALLREDUCE};
                ucc_coll_req_h  request = nullptr;
                args.src.info           = {from.data(), n, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
                args.dst.info           = {to.data(), n, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
                EXPECT_OK(ucc_collective_init_and_post(&args, &request, rank.world.handle));
                return request;
            };
            if (rank.id == 3)
                rank.poll_for(0.01);
            for (ucc_coll_req_h request : {sum(a, b, count),                        /* b = 4 */
                                           sum(rank.id == 1 ? spare : b, c, count), /* c = 19 */
                                           sum(spare, b, 1), sum(c, a, count)}) {   /* a = 76 */
                ASSERT_OK(rank.wait(request));
                ASSERT_OK(ucc_collective_finalize(request));
            }
            EXPECT_EQ(std::vector<int32_t>(count, 76), a);
            EXPECT_EQ(28, b[0]);
            EXPECT_EQ(count > 1 ? 4 : 28, b.back());
        }
    });
}

TEST_P(Overlap, APipelineOfRandomCallsIsRight)
{
    for (const unsigned ranks : {2, 5, 10})
        job_of(ranks).run([](Rank &rank) {
            Random                 random(rank.seed + rank.size), own(rank.seed + rank.id);
            std::deque<Collective> calls;
            const uint64_t         rounds = test_setting("TUTTI_TEST_ROUNDS", 48) * 16 / rank.size;
            for (uint64_t i = 0; i < rounds || !calls.empty(); i++) {
                if (i < rounds) {
                    const size_t bytes = random_bytes(random, random.one_in(20) ? 3 << 20 : 100000);
                    calls.emplace_back(
                        random_shape(random, all_collectives()[random.below(16)], rank.size, bytes),
                        rank.world);
                    ASSERT_OK(calls.back().start());
                }
                for (; !calls.empty() && (i >= rounds || own.below(60) < calls.size() / 8);
                     calls.pop_front()) {
                    rank.doing(calls.front().shape.text());
                    ASSERT_OK(calls.front().finish(rank));
                    EXPECT_TRUE(calls.front().correct());
                }
            }
        });
}

TEST_P(Overlap, TenThousandCallsMayBeOpen)
{
    /* Ordered calls run 16 at a time, and a third rank would wait for a core before each 16.
     * Under a sanitizer on busy cores, the last call may wait longer than the usual minute. */
    for (const bool tagged : {false, true})
        job_of(tagged ? 3 : 2).env("UCC_LATE_WARNING", "600s").run([&](Rank &rank) {
            std::vector<int64_t>        values(10000);
            std::vector<ucc_coll_req_h> requests(values.size());
            for (const unsigned i : Random(tagged ? rank.id : 0).order(values.size())) {
                ucc_coll_args_t args = {UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLREDUCE};
                args.mask |= tagged ? UCC_COLL_ARGS_FIELD_TAG : 0;
                args.flags    = UCC_COLL_ARGS_FLAG_IN_PLACE;
                args.tag      = i;
                args.dst.info = {&(values[i] = i + rank.id), 1, UCC_DT_INT64, UCC_MEMORY_TYPE_HOST};
                ASSERT_OK(ucc_collective_init_and_post(&args, &requests[i], rank.world.handle));
            }
            for (size_t i = 0; i < values.size(); i++) {
                ASSERT_OK(rank.wait(requests[i]));
                ASSERT_OK(ucc_collective_finalize(requests[i]));
                ASSERT_EQ(tagged ? 3 * i + 3 : 2 * i + 1, values[i]);
            }
        });
}
