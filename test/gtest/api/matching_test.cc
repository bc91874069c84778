/* Valid calls never meet each other's data, and a retry never meets a peer's next call. */
#include "../harness/routes.h"

#include <ucc/api/tutti_ext.h>

#include <algorithm>
#include <deque>

namespace
{

using ActiveSet = decltype(ucc_coll_args_t::active_set);

/* Every active set of at least `least` ranks that has ranks `a` and `b`. */
std::vector<ActiveSet> sets_with(int64_t ranks, int64_t a, int64_t b, int64_t least)
{
    std::vector<ActiveSet> sets;
    for (int64_t start = 0; start < ranks; start++)
        for (int64_t stride = 1 - ranks; stride < ranks; stride++) {
            int members = 0;
            for (int64_t size = 1, last = start; stride && last >= 0 && last < ranks;
                 size++, last += stride) {
                members += last == a || last == b;
                if (members == 2 && size >= least)
                    sets.push_back(
                        {static_cast<uint64_t>(start), stride, static_cast<uint64_t>(size)});
            }
        }
    return sets;
}

/* The rank's place in the set, or -1. */
int place_in(const ActiveSet &set, unsigned rank)
{
    for (uint64_t place = 0; place < set.size; place++)
        if (set.start + place * set.stride == rank)
            return static_cast<int>(place);
    return -1;
}

/* An allreduce of one number, which keeps its input. */
struct Sum {
    Sum(int32_t value, int tag, size_t count) : in(count, value), out(count)
    {
        args.coll_type = UCC_COLL_TYPE_ALLREDUCE;
        args.mask      = UCC_COLL_ARGS_FIELD_FLAGS | (tag < 0 ? 0 : UCC_COLL_ARGS_FIELD_TAG);
        args.tag       = std::max(tag, 0);
        args.src.info  = {in.data(), count, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
        args.dst.info  = {out.data(), count, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
    }
    std::vector<int32_t> in, out;
    ucc_coll_args_t      args{};
};

} // namespace

ROUTED_SUITE(Matching, EVERY_ROUTE);

TEST_P(Matching, ActiveSetsThatShareRanksAndATagKeepTheirOwnData)
{
    job_of(11).run([](Rank &rank) {
        std::vector<ActiveSet> sets = sets_with(11, 5, 7, 2);
        if (rank.id != 5)
            std::reverse(sets.begin(), sets.end());
        for (const size_t count : {4, 100000}) {
            std::deque<Collective> calls;
            for (const ActiveSet &set : sets) {
                const int place = place_in(set, rank.id);
                if (place < 0 || (count > 4 && set.start + set.size * set.stride != 11))
                    continue;
                Shape shape = {UCC_COLL_TYPE_BCAST, count};
                shape.root  = place_in(set, 5);
                shape.seed  = mix(mix(set.start, set.stride), set.size);
                Collective &call =
                    calls.emplace_back(shape, Team{rank.world.handle, static_cast<unsigned>(place),
                                                   static_cast<unsigned>(set.size)});
                call.args.mask |= UCC_COLL_ARGS_FIELD_ACTIVE_SET;
                call.args.active_set = set;
                call.args.root       = 5;
                ASSERT_OK(call.start());
            }
            for (Collective &call : calls) {
                ASSERT_OK(call.finish(rank));
                EXPECT_TRUE(call.correct());
            }
        }
    });
}

TEST_P(Matching, AScatterNeverPassesForABcastInAnActiveSet)
{
    Job job       = job_of(3);
    job.may_print = true;
    job.run([](Rank &rank) {
        std::deque<Collective> calls; /* All at once, since each may wait for the watchdog. */
        for (unsigned count = 1; count <= 600; count++) {
            Collective &call = calls.emplace_back(
                Shape{rank.id == 2 ? UCC_COLL_TYPE_SCATTER : UCC_COLL_TYPE_BCAST, count},
                rank.world);
            call.args.mask |= UCC_COLL_ARGS_FIELD_ACTIVE_SET | UCC_COLL_ARGS_FIELD_TAG;
            call.args.active_set = {0, 1, 3};
            call.args.tag        = count;
            ASSERT_OK(call.start());
        }
        for (Collective &call : calls) {
            const ucc_status_t status = call.finish(rank);
            ASSERT_TRUE(rank.id == 2 ? status == UCC_ERR_INVALID_PARAM : call.sound(status))
                << call.shape.count;
        }
        rank.meet();
    });
}

/* Rank 1 comes late, and may finish the call that rank 0 has given up. */
TEST_P(Matching, ARetryNeverMeetsAPeersNextCall)
{
    for (const unsigned ranks : {2, 4}) {
        Job job       = job_of(ranks);
        job.may_print = true;
        job.run([](Rank &rank) {
            for (const int tag : {-1, 3})
                for (const size_t count : {1, 3000, 200000}) {
                    Team team = rank.make_team(rank.everyone());
                    if (rank.id == 1)
                        rank.meet();
                    int finished = 0;
                    for (int attempt = 0, value = 1; attempt < 4; attempt++) {
                        Sum sum(value, tag, count);
                        if (rank.id != 1 && attempt == 0) {
                            sum.args.flags   = UCC_COLL_ARGS_FLAG_TIMEOUT;
                            sum.args.timeout = 0.01;
                        }
                        const ucc_status_t status = rank.call(team, sum.args);
                        if (rank.id != 1 && attempt == 0)
                            rank.meet();
                        if (status != UCC_OK)
                            continue;
                        ASSERT_EQ(std::vector<int32_t>(count, value * rank.size), sum.out);
                        value *= 10;
                        finished++;
                    }
                    /* Either all failed the first call and went on, or none got further. */
                    const std::vector<uint64_t> all = rank.gather(finished);
                    EXPECT_TRUE(all == std::vector<uint64_t>(rank.size, 3) ||
                                (all[0] == 0 && all[1] == 1))
                        << testing::PrintToString(all);
                    ASSERT_OK(rank.destroy_team(team));
                }
        });
    }
}

TEST_P(Matching, ACallAfterOneThatFailedOnSomeRanksSaysSo)
{
    Job job       = job_of(2);
    job.may_print = true;
    job.run([](Rank &rank) {
        for (const unsigned tag : {0, 1}) {
            Collective first({UCC_COLL_TYPE_BCAST, 1}, rank.world),
                next({UCC_COLL_TYPE_ALLREDUCE, 1}, rank.world);
            for (Collective *call : {&first, &next})
                call->args.mask |= tag ? UCC_COLL_ARGS_FIELD_TAG : 0;
            if (rank.id == 1)
                first.args.src.info.buffer = nullptr;
            EXPECT_EQ(rank.id ? UCC_ERR_INVALID_PARAM : UCC_OK, first.run(rank));
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, next.run(rank));
            EXPECT_TRUE(mentions(
                rank.said(), {"history of failed calls", "rank " + std::to_string(1 - rank.id)}));
            rank.meet();
        }
    });
}

TEST_P(Matching, CallsThatWerePostedBehindOneThatFailsEverywhereEndWell)
{
    Job job       = job_of(4);
    job.may_print = true;
    job.run([](Rank &rank) {
        for (const size_t count : {2, 100000}) {
            std::deque<Collective> calls;
            for (unsigned i = 0; i < 6; i++) {
                Collective &call =
                    calls.emplace_back(Shape{UCC_COLL_TYPE_ALLREDUCE, count}, rank.world);
                if (i == 1 && rank.id == 2)
                    call.args.src.info.buffer = nullptr;
                ASSERT_OK(call.start());
            }
            for (unsigned i = 0; i < 6; i++) {
                EXPECT_EQ(i == 1 ? UCC_ERR_INVALID_PARAM : UCC_OK, calls[i].finish(rank));
                EXPECT_TRUE(i == 1 || calls[i].correct());
            }
            check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALL, count});
        }
    });
}

TEST_P(Matching, AFailedTaggedCallCostsNoLaterMessage)
{
    Job job       = job_of(2);
    job.may_print = true;
    job.run([](Rank &rank) {
        std::deque<Collective> calls;
        for (unsigned i = 0; i < 300; i++) {
            Shape shape      = {UCC_COLL_TYPE_BCAST, 2};
            shape.seed       = i;
            Collective &call = calls.emplace_back(shape, rank.world);
            call.args.mask |= UCC_COLL_ARGS_FIELD_TAG;
        }
        calls[0].args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
        calls[0].args.timeout = rank.id ? 0.01 : -1;
        if (rank.id == 0)
            rank.meet();
        EXPECT_EQ(rank.id ? UCC_ERR_TIMED_OUT : UCC_ERR_INVALID_PARAM, calls[0].run(rank));
        if (rank.id == 1)
            rank.meet();
        calls.pop_front();
        for (Collective &call : calls)
            ASSERT_OK(call.start());
        for (Collective &call : calls) {
            ASSERT_OK(call.finish(rank));
            EXPECT_TRUE(call.correct());
        }
    });
}
