/* The paths that tl/shm takes from 16 ranks on. */
#include "../harness/intercept.h"
#include "../harness/routes.h"

#include <deque>

namespace
{

constexpr size_t KIB = 1 << 10;

} // namespace

/* 17 ranks make uneven groups, and 37 have a stage between those and the halves. */
TEST(LargeTeams, HeavyEveryCollectiveIsRightAtSizesAboveAWindow)
{
    for (const unsigned ranks : {17, 37})
        job_on(Route::SHM, ranks).env("UCC_COLL_TRACE", "info").run([](Rank &rank) {
            Random random(rank.seed);
            for (const ucc_coll_type_t type : all_collectives())
                for (const size_t bytes : {70 * KIB, 300 * KIB, 900 * KIB}) {
                    if (rank.size > 17 && bytes != 300 * KIB)
                        continue;
                    check(rank, rank.world, random_shape(random, type, rank.size, bytes));
                    EXPECT_TRUE(mentions(rank.said(), {"tl/shm, direct"}));
                }
            for (const ucc_coll_type_t type : {UCC_COLL_TYPE_ALLTOALLV, UCC_COLL_TYPE_SCATTERV})
                for (const size_t count : {0, 1, 30})
                    check(rank, rank.world,
                          {type, count, UCC_DT_INT8, UCC_OP_SUM, 3, count == 1, count});
            rank.said();
        });
}

/* More calls than the arena has windows for, so some wait and some become plans. */
TEST(LargeTeams, HeavyCallsOfManyTeamsRunAtOnceInDifferentOrders)
{
    job_on(Route::SHM, 16).run([](Rank &rank) {
        constexpr ucc_coll_type_t TYPES[] = {UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_ALLTOALL,
                                             UCC_COLL_TYPE_BCAST, UCC_COLL_TYPE_SCATTERV,
                                             UCC_COLL_TYPE_GATHER};
        std::vector<Team>         teams;
        std::deque<Collective>    calls;
        for (size_t i = 0; i < std::size(TYPES); i++)
            teams.push_back(rank.make_team(rank.everyone()));
        for (const unsigned team : Random(mix(rank.seed, rank.id)).order(teams.size())) {
            Random random(mix(rank.seed, team));
            for (unsigned i = 0; i < 3; i++) {
                const Shape shape = random_shape(random, TYPES[(team + i) % std::size(TYPES)],
                                                 rank.size, 300 * KIB);
                ASSERT_OK(calls.emplace_back(shape, teams[team]).start());
            }
        }
        for (Collective &call : calls) {
            rank.doing(call.shape.text());
            ASSERT_OK(call.finish(rank));
            EXPECT_TRUE(call.correct());
        }
    });
}

TEST(LargeTeams, GoOnAfterOneRankDisagrees)
{
    Job job       = job_on(Route::SHM, 16);
    job.may_print = true;
    job.run([](Rank &rank) {
        for (const auto &[type, count] :
             {std::pair{UCC_COLL_TYPE_ALLREDUCE, size_t{70000}}, {UCC_COLL_TYPE_ALLTOALL, 5000}}) {
            Collective odd({type, count + (rank.id == 11)}, rank.world);
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, odd.run(rank));
            EXPECT_TRUE(odd.in_bounds());
            check(rank, rank.world, {type, count});
        }
    });
}

TEST(LargeTeams, FindAScattervCountThatDisagrees)
{
    Job job       = job_on(Route::SHM, 16);
    job.may_print = true;
    job.run([](Rank &rank) {
        std::vector<uint32_t> counts(rank.size, 2), starts(rank.size);
        int32_t               src[2] = {7, 8}, dst[2] = {};
        ucc_coll_args_t       args = {0, UCC_COLL_TYPE_SCATTERV};
        args.src.info_v            = {src, reinterpret_cast<ucc_count_t *>(counts.data()),
                                      reinterpret_cast<ucc_aint_t *>(starts.data()), UCC_DT_INT32,
                                      UCC_MEMORY_TYPE_HOST};
        args.dst.info = {dst, rank.id == 9 ? 1U : 2U, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
        EXPECT_EQ(rank.id == 9 ? UCC_ERR_INVALID_PARAM : UCC_OK, rank.call(rank.world, args));
        EXPECT_EQ(rank.id == 9 ? 0 : 8, dst[1]);
    });
    EXPECT_TRUE(mentions(job.log(9), {"rank 9 expects 4 bytes from rank 0, which sends 8"}));
}

/* Rank r's blocks alternate between its input and its output, in descending order. */
TEST(LargeTeams, TellBlocksThatInterleaveFromOnesThatOverlap)
{
    Job job       = job_on(Route::SHM, 16);
    job.may_print = true;
    job.run([](Rank &rank) {
        for (const bool overlaps : {false, true}) {
            std::vector<uint32_t> counts(rank.size, 1), from(rank.size), to(rank.size);
            std::vector<uint32_t> data(2 * size_t{rank.size}, rank.id);
            for (unsigned peer = 0; peer < rank.size; peer++) {
                from[peer] = 2 * (rank.size - 1 - peer);
                to[peer]   = from[peer] + 1;
            }
            to[4]                = overlaps ? from[12] : to[4];
            ucc_coll_args_t args = {0, UCC_COLL_TYPE_ALLTOALLV};
            args.src.info_v      = {data.data(), reinterpret_cast<ucc_count_t *>(counts.data()),
                                    reinterpret_cast<ucc_aint_t *>(from.data()), UCC_DT_UINT32,
                                    UCC_MEMORY_TYPE_HOST};
            args.dst.info_v      = args.src.info_v;
            args.dst.info_v.displacements = reinterpret_cast<ucc_aint_t *>(to.data());
            ASSERT_EQ(overlaps ? UCC_ERR_INVALID_PARAM : UCC_OK, rank.call(rank.world, args));
            for (unsigned peer = 0; peer < rank.size && !overlaps; peer++)
                EXPECT_EQ(peer, data[to[peer]]);
        }
    });
    EXPECT_TRUE(mentions(job.log(0), {"the source and destination buffers overlap"}));
}

/* Each rank that waits looks for deaths ten times a second. */
TEST(IdleProgress, ProbesARankAboutOnceForAllItsPeers)
{
    Job(24).run([](Rank &rank) {
        const Intercepted &seen = intercept_library();
        Collective         barrier({UCC_COLL_TYPE_BARRIER}, rank.world);
        ASSERT_OK(rank.id ? barrier.start() : UCC_OK);
        rank.meet();
        const double        start  = now();
        const unsigned long before = seen.calls;
        for (unsigned i = 0; i < 100; i++) {
            rank.poll();
            usleep(10000);
        }
        const double   looks = 1 + 10 * (now() - start);
        const uint64_t calls = seen.calls - before;
        double         each  = 0;
        for (const uint64_t rate : rank.gather(uint64_t(100 * double(calls) / looks)))
            each += double(rate) / 100 / rank.size;
        EXPECT_GT(each, 0);
        EXPECT_LT(each, 4);
        ASSERT_OK(rank.id ? barrier.finish(rank) : barrier.run(rank));
    });
}
