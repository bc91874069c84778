/* Ranks whose calls or settings differ get a status and a line, and no wrong result. */
#include "../harness/routes.h"

namespace
{

void expect_usable(const Rank &rank)
{
    for (const size_t count : {3, 30000})
        check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, count});
}

/* The odd rank makes its call and the others theirs. Nobody may get a wrong result. */
ucc_status_t disagree(const Rank &rank, const Shape &usual, const Shape &other, unsigned odd)
{
    rank.doing("rank " + std::to_string(odd) + " calls " + other.text() + ", the rest " +
               usual.text());
    Collective         call(rank.id == odd ? other : usual, rank.world);
    const ucc_status_t status = call.run(rank);

    EXPECT_TRUE(call.sound(status));
    return status;
}

} // namespace

ROUTED_SUITE(Disagreement, EVERY_ROUTE);

TEST_P(Disagreement, OnAnAllreduceFailsEveryRankAndShowsBothCalls)
{
    const Shape small = {UCC_COLL_TYPE_ALLREDUCE, 1, UCC_DT_FLOAT32};
    const Shape large = {UCC_COLL_TYPE_ALLREDUCE, 300000, UCC_DT_FLOAT32};
    const struct {
        Shape                    usual, other;
        std::vector<std::string> words;
    } cases[] = {
        {small, {small.type, 1, UCC_DT_BFLOAT16}, {"bfloat16", "float32"}},
        {small, {small.type, 1, UCC_DT_INT32}, {"int32", "float32"}},
        {small, {small.type, 1, UCC_DT_FLOAT32, UCC_OP_MAX}, {"max", "sum"}},
        {small, {small.type, 0, UCC_DT_FLOAT32}, {}},
        {small, {UCC_COLL_TYPE_BARRIER}, {"barrier", "allreduce"}},
        {small, large, {"1200000"}},
        {large, small, {"1200000"}},
        {large, {large.type, 300001, UCC_DT_FLOAT32}, {"1200000", "1200004"}},
        {large, {UCC_COLL_TYPE_ALLGATHER, 100000, UCC_DT_FLOAT32}, {"allgather", "allreduce"}},
    };
    job_of(3).run([&](Rank &rank) {
        for (const auto &each : cases) {
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, disagree(rank, each.usual, each.other, 0));
            expect_usable(rank);
            rank.meet();
            const std::vector<uint64_t> shown = rank.gather(mentions(rank.said(), each.words));
            EXPECT_NE(0, std::count(shown.begin(), shown.end(), 1))
                << "no rank showed " << each.other.text() << " beside " << each.usual.text();
        }
    });
}

TEST_P(Disagreement, OfAnyKindGivesNoWrongResultAndNoHang)
{
    for (const unsigned ranks : {2, 4, 9}) {
        Job job       = job_of(ranks);
        job.may_print = true;
        job.run([](Rank &rank) {
            Random random(rank.seed + rank.size);
            for (unsigned i = 0; i < test_setting("TUTTI_TEST_ROUNDS", 48) * 4 / rank.size; i++) {
                const size_t bytes = random_bytes(random, 300000);
                const Shape  usual =
                    random_shape(random, all_collectives()[random.below(16)], rank.size, bytes);
                const Shape other = disagreeing_shape(random, usual, rank.size);
                go_on_after(rank, disagree(rank, usual, other, random.below(rank.size)));
                if (random.one_in(2))
                    check(rank, rank.world, usual);
            }
            expect_usable(rank);
        });
    }
}

TEST_P(Disagreement, ByASkippedCallFailsTheRanksThatWaitForIt)
{
    Job job       = job_of(3);
    job.may_print = true;
    job.run([](Rank &rank) {
        if (rank.id != 1) {
            Collective skipped({UCC_COLL_TYPE_ALLREDUCE, 4}, rank.world);
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, skipped.run(rank));
        }
        /* The others are now a call ahead, and wait until rank 1 has destroyed the team. */
        EXPECT_EQ(rank.id == 1 ? UCC_ERR_INVALID_PARAM : UCC_ERR_IO_ERROR,
                  rank.call(rank.world, {0, UCC_COLL_TYPE_BARRIER}));
        ASSERT_OK(rank.destroy_team(rank.world));
    });
}

TEST(Settings, ATeamUsesTheTransportsThatAllItsRanksHave)
{
    for (const char *only : {"ucp", "shm"})
        Job(3).env(1, "UCC_TLS", only).run([](Rank &rank) {
            Matrix().random(rank, rank.world, 2);
            if (rank.id != 1)
                Matrix().random(rank, rank.make_team({0, 2}), 1);
        });
}

TEST(Settings, ThatCannotBeReconciledFailCreationEverywhereByName)
{
    const struct {
        const char  *name, *first, *second;
        ucc_status_t status = UCC_ERR_INVALID_PARAM;
    } cases[] = {{"UCC_TLS", "shm", "ucp", UCC_ERR_NO_RESOURCE},
                 {"UCC_TL_SHM_TUNE", "allreduce:0", ""},
                 {"UCC_TL_UCP_TUNE", "allreduce:inf:@ring", "allreduce:inf:@knomial"}};

    for (const auto &each : cases)
        Job(3).env(each.name, each.first).env(2, each.name, each.second).run_bare([&](Rank &rank) {
            EXPECT_EQ(each.status, rank.try_open());
            EXPECT_TRUE(mentions(rank.said(), {each.name}));
            rank.meet();
        });
}

TEST(Settings, ABadOneOnOneRankFailsContextCreationOnAll)
{
    Job(2).env(1, "UCC_TLS", "^shm,ucp,self,cuda,mlx5").run_bare([](Rank &rank) {
        EXPECT_EQ(UCC_ERR_NO_RESOURCE, rank.try_open());
        EXPECT_NE("", rank.said());
        rank.meet();
    });
}
