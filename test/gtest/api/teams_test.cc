/* The life and the attributes of teams. */
#include "../harness/routes.h"

#include <unistd.h>

#include <cstring>
#include <deque>

namespace
{

/* The team's ranks are these ranks of the job, in this order, and it works. */
void expect_members(const Rank &rank, const Team &team, const Members &members)
{
    Members         found(members.size());
    unsigned        id = rank.id;
    ucc_coll_args_t args{};

    ASSERT_EQ(members.size(), team.size);
    args.coll_type = UCC_COLL_TYPE_ALLGATHER;
    args.src.info  = {&id, 1, UCC_DT_UINT32, UCC_MEMORY_TYPE_HOST};
    args.dst.info  = {found.data(), found.size(), UCC_DT_UINT32, UCC_MEMORY_TYPE_HOST};
    ASSERT_OK(rank.call(team, args));
    EXPECT_EQ(members, found);
    check(rank, team, {UCC_COLL_TYPE_ALLREDUCE, 20000});
}

Members half_of(const Rank &rank)
{
    return {rank.id % 2, rank.id % 2 + 2};
}

ucc_team_params_t with_id(ucc_team_params_t params, uint64_t id)
{
    params.mask |= UCC_TEAM_PARAM_FIELD_ID;
    params.id = id;
    return params;
}

Team from_parent(Rank &rank, uint64_t ep, bool included, const Team &parent)
{
    Team team;
    EXPECT_OK(ucc_team_create_from_parent(ep, included, parent.handle, &team.handle));
    EXPECT_OK(rank.wait_team(&team));
    return team;
}

} // namespace

ROUTED_SUITE(Teams, EVERY_ROUTE);

TEST_P(Teams, AreMadeByEachKindOfEndpointMap)
{
    job_of(4).run([](Rank &rank) {
        ucc_team_params_t params = rank.by_map(rank.everyone());
        params.ep_map            = {UCC_EP_MAP_FULL, rank.size};
        expect_members(rank, rank.make_team(params), {0, 1, 2, 3});

        params                = rank.by_map(half_of(rank));
        params.ep_map.type    = UCC_EP_MAP_STRIDED;
        params.ep_map.strided = {rank.id % 2, 2};
        expect_members(rank, rank.make_team(params), half_of(rank));

        params                = rank.by_map({3, 2, 1, 0});
        params.ep_map.type    = UCC_EP_MAP_STRIDED;
        params.ep_map.strided = {3, -1};
        expect_members(rank, rank.make_team(params), {3, 2, 1, 0});

        uint64_t wide[]     = {2, 0, 3, 1};
        params              = rank.by_map({2, 0, 3, 1});
        params.ep_map.array = {wide, sizeof(wide[0])};
        expect_members(rank, rank.make_team(params), {2, 0, 3, 1});

        params.ep_map.type = UCC_EP_MAP_CB;
        params.ep_map.cb = {[](uint64_t ep, void *map) { return static_cast<uint64_t *>(map)[ep]; },
                            wide};
        expect_members(rank, rank.make_team(params), {2, 0, 3, 1});

        expect_members(rank, rank.make_team({rank.id}), {rank.id});
    });
}

TEST_P(Teams, AreMadeByTheirOwnAllgatherWithOrWithoutTheContexts)
{
    for (const bool with_oob : {true, false})
        job_of(4).run_bare([&](Rank &rank) {
            ASSERT_OK(rank.open_context(with_oob));
            for (const Members &members : {half_of(rank), Members{1, 3, 0, 2}, Members{rank.id}})
                expect_members(rank, rank.make_team(rank.by_oob(members)), members);

            ucc_team_params_t only_oob = rank.by_oob(rank.everyone());
            only_oob.mask              = UCC_TEAM_PARAM_FIELD_OOB;
            expect_members(rank, rank.make_team(only_oob), rank.everyone());
            rank.meet();
        });
}

TEST_P(Teams, MayShareAndReuseAnId)
{
    job_of(4).run([](Rank &rank) {
        const Members neighbours = {rank.id & 2, (rank.id & 2) + 1};
        for (uint64_t round = 0; round < 12; round++) {
            const Members members = round % 3 == 0   ? rank.everyone()
                                    : round % 3 == 1 ? half_of(rank)
                                                     : neighbours;
            Team          team    = rank.make_team(with_id(rank.by_map(members), 7));
            for (const auto type : {UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_BCAST})
                check(rank, team,
                      {type, 1 + round * round * 50, UCC_DT_INT32, UCC_OP_SUM, 0, false,
                       mix(round, members[0])});
            ASSERT_OK(rank.destroy_team(team));
        }
    });
}

TEST_P(Teams, ThatOverlapAndHaveNoIdKeepTheirDataApart)
{
    job_of(4).run([](Rank &rank) {
        const std::vector<Members> groups = {{0, 1, 2, 3}, {0, 1, 2}, {1, 2, 3}, {0, 1},
                                             {0, 1},       {1, 0},    {0, 3},    {0, 1, 2, 3}};
        std::vector<Team>          teams(groups.size());
        std::deque<Collective>     calls;

        for (size_t i = 0; i < groups.size(); i++)
            if (std::count(groups[i].begin(), groups[i].end(), rank.id)) {
                ASSERT_OK(rank.post_team(
                    i % 3 == 2 ? rank.by_oob(groups[i]) : rank.by_map(groups[i]), &teams[i]));
            }
        for (bool waiting = true; std::exchange(waiting, false); rank.poll())
            for (const Team &team : teams)
                waiting |= team.handle && ucc_team_create_test(team.handle) == UCC_INPROGRESS;

        for (const unsigned i : Random(rank.id).order(teams.size())) {
            if (!teams[i].handle)
                continue;
            ASSERT_OK(rank.wait_team(&teams[i]));
            const Shape shape = {
                UCC_COLL_TYPE_ALLGATHER, 10, UCC_DT_INT32, UCC_OP_SUM, 0, false, i};
            ASSERT_OK(calls.emplace_back(shape, teams[i]).start());
        }
        for (Collective &call : calls) {
            ASSERT_OK(call.finish(rank));
            EXPECT_TRUE(call.correct());
        }
    });
}

TEST_P(Teams, AreMadeFromAParent)
{
    job_of(5).run([](Rank &rank) {
        const bool included = rank.id != 1;
        Team       child    = from_parent(rank, rank.id, included, rank.world);

        check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALL, 3});
        if (included) {
            expect_members(rank, child, {0, 2, 3, 4});
            Team grandchild = from_parent(rank, 10 - child.rank, rank.id > 2, child);
            ASSERT_OK(rank.destroy_team(child));
            if (rank.id > 2)
                expect_members(rank, grandchild, {4, 3});
            ASSERT_OK(rank.destroy_team(grandchild));
        } else {
            EXPECT_EQ(0, child.size);
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, rank.call(child, {0, UCC_COLL_TYPE_BARRIER}));
            EXPECT_NE("", rank.said());
            ASSERT_OK(rank.destroy_team(child));
        }
    });
}

/* Open MPI does so, and does not progress the context meanwhile. */
TEST_P(Teams, AreDestroyedByOneRankLongBeforeAnother)
{
    job_of(3).run([](Rank &rank) {
        for (unsigned first = 0; first < rank.size; first++) {
            Team team = rank.make_team(rank.everyone());
            check(rank, team, {UCC_COLL_TYPE_BCAST, 5, UCC_DT_INT32, UCC_OP_SUM, first});
            if (rank.id == first) {
                ASSERT_OK(rank.destroy_team(team));
            }
            rank.meet();
            if (rank.id != first) {
                ASSERT_OK(rank.destroy_team(team));
            }
        }
    });
}

TEST_P(Teams, ARootMayFinalizeBeforeTheOthersHaveItsLastBcast)
{
    for (const size_t count : {4, 3000})
        job_of(3).run_bare([&](Rank &rank) {
            rank.open();
            rank.poll_for(rank.id == 2 ? 0.1 : 0);
            check(rank, rank.world, {UCC_COLL_TYPE_BCAST, count});
        });
}

TEST_P(Teams, EndCleanlyWhereUcxSendsEverythingByRendezvous)
{
    job_of(2).env("UCX_RNDV_THRESH", "0").run([](Rank &rank) {
        expect_members(rank, rank.world, rank.everyone());
    });
}

TEST_P(Teams, OfTwoContextsInOneProcessWorkSideBySide)
{
    job_of(2).run([](Rank &rank) {
        ucc_context_h first = rank.context;
        ASSERT_OK(rank.open_context());
        Team team = rank.make_team(rank.everyone());

        Collective on_first({UCC_COLL_TYPE_ALLREDUCE, 9000}, rank.world);
        ASSERT_OK(on_first.start());
        check(rank, team, {UCC_COLL_TYPE_ALLTOALL, 9000});
        rank.meet();
        ASSERT_OK(rank.destroy_team(team));
        ASSERT_OK(ucc_context_destroy(std::exchange(rank.context, first)));
        ASSERT_OK(on_first.finish(rank));
        EXPECT_TRUE(on_first.correct());
    });
}

TEST_P(Teams, MayOutliveTheirContextButThenRefuseCalls)
{
    job_of(2).run([](Rank &rank) {
        Collective early({UCC_COLL_TYPE_ALLREDUCE, 4}, rank.world);
        ASSERT_OK(ucc_collective_init(&early.args, &early.request, rank.world.handle));
        rank.meet();
        ASSERT_OK(ucc_context_destroy(std::exchange(rank.context, nullptr)));
        EXPECT_EQ("", rank.said());

        for (const bool finalized : {false, true}) {
            if (finalized) {
                ASSERT_OK(ucc_finalize(std::exchange(rank.lib, nullptr)));
            }
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, Collective(early.shape, rank.world).start());
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, early.start());
        }
        EXPECT_TRUE(mentions(rank.said(), {"context", "destroyed"}));
        EXPECT_TRUE(early.in_bounds());
    });
}

TEST(Team, ReportsItsAttributes)
{
    Job(3).run([](Rank &rank) {
        ucc_team_params_t params = rank.by_map({2, 0, 1});
        params.mask |= UCC_TEAM_PARAM_FIELD_ORDERING | UCC_TEAM_PARAM_FIELD_TEAM_SIZE;
        params.ordering  = UCC_COLLECTIVE_POST_UNORDERED;
        params.team_size = 3;

        ucc_team_attr_t attr{};
        attr.mask = UCC_TEAM_ATTR_FIELD_POST_ORDERING | UCC_TEAM_ATTR_FIELD_EP |
                    UCC_TEAM_ATTR_FIELD_EP_RANGE | UCC_TEAM_ATTR_FIELD_SIZE |
                    UCC_TEAM_ATTR_FIELD_OUTSTANDING_CALLS | UCC_TEAM_ATTR_FIELD_SYNC_TYPE |
                    UCC_TEAM_ATTR_FIELD_MEM_PARAMS;
        ASSERT_OK(ucc_team_get_attr(rank.make_team(params).handle, &attr));
        EXPECT_EQ(UCC_COLLECTIVE_POST_UNORDERED, attr.ordering);
        EXPECT_EQ(UCC_COLLECTIVE_EP_RANGE_CONTIG, attr.ep_range);
        EXPECT_EQ((rank.id + 1) % 3, attr.ep);
        EXPECT_EQ(3, attr.size);
        EXPECT_GT(attr.outstanding_colls, 1);
    });
}

TEST(Team, BadParametersAreRefusedWithACause)
{
    Job(2).run([](Rank &rank) {
        const ucc_team_params_t        good    = rank.by_map(rank.everyone());
        unsigned                       twice[] = {rank.id, rank.id}, outside[] = {0, 2};
        std::vector<ucc_team_params_t> bad(5, good);

        bad[0].mask                   = 0;
        bad[1].ep_map.array.map       = outside;
        bad[2].ep_map.array.map       = twice;
        bad[3].ep_map.array.elem_size = 3;
        bad[4].ep_map.ep_num          = 0;
        for (size_t i = 0; i < bad.size(); i++) {
            Team team;
            rank.doing("bad parameters " + std::to_string(i));
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, rank.post_team(bad[i], &team));
        }
        EXPECT_NE("", rank.said());
        expect_members(rank, rank.make_team(good), rank.everyone());
    });
}
