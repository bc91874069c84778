/* Handles that are used at the wrong time, and masks and flags of a later API. */
#include "../harness/routes.h"

ROUTED_SUITE(Misuse, EVERY_ROUTE);

TEST_P(Misuse, OfARunningRequestGetsAStatus)
{
    job_of(2).run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLREDUCE, 4}, rank.world);
        if (rank.id == 0) {
            ASSERT_OK(call.start());
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_collective_post(call.request));
            EXPECT_TRUE(mentions(rank.said(), {"post"}));
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_collective_finalize(call.request));
            EXPECT_TRUE(mentions(rank.said(), {"finalize"}));
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_team_destroy(rank.world.handle));
            EXPECT_TRUE(mentions(rank.said(), {"destroy"}));
        }
        rank.meet();
        if (rank.id == 1) {
            ASSERT_OK(call.start());
        }
        ASSERT_OK(call.finish(rank));
        EXPECT_TRUE(call.correct());
    });
}

TEST_P(Misuse, DestroyingAContextEndsItsRunningRequests)
{
    job_of(2).run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLREDUCE, 50000}, rank.world);
        if (rank.id == 0) {
            ASSERT_OK(call.start());
            rank.poll();
            ASSERT_OK(ucc_context_destroy(std::exchange(rank.context, nullptr)));
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_collective_test(call.request));
        }
        rank.meet();
        if (rank.id == 1) {
            const ucc_status_t status = call.run(rank);
            EXPECT_TRUE(call.sound(status));
            EXPECT_EQ(UCC_ERR_IO_ERROR, rank.call(rank.world, {0, UCC_COLL_TYPE_BARRIER}));
        }
        rank.close();
        EXPECT_NE("", rank.said());
    });
}

TEST(TeamMisuse, ACallOnATeamThatIsStillBeingMadeIsRefused)
{
    Job(2).run([](Rank &rank) {
        Team team;
        if (rank.id == 0) {
            ASSERT_OK(rank.post_team(rank.by_map(rank.everyone()), &team));
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, rank.call(team, {0, UCC_COLL_TYPE_BARRIER}));
            EXPECT_NE("", rank.said());
        }
        rank.meet();
        if (rank.id == 1) {
            ASSERT_OK(rank.post_team(rank.by_map(rank.everyone()), &team));
        }
        ASSERT_OK(rank.wait_team(&team));
        check(rank, team, {UCC_COLL_TYPE_ALLREDUCE, 4});
    });
}

TEST(Masks, ABitOfALaterApiIsRefusedWhereItAppears)
{
    Job(1).run([](Rank &rank) {
        const uint64_t       later = UCC_BIT(20);
        ucc_lib_config_h     lib_config;
        ucc_context_config_h config;
        ucc_lib_h            lib;
        ucc_context_h        context;
        ucc_team_h           team;
        ucc_lib_params_t     lib_params{later};
        ucc_lib_attr_t       lib_attr{later};
        ucc_context_params_t context_params{later};
        ucc_context_attr_t   context_attr{later};
        ucc_team_params_t    team_params = rank.by_map({0}), flagged = team_params;
        ucc_team_attr_t      team_attr{later};
        const auto           refused = [&](ucc_status_t status, const char *where) {
            EXPECT_EQ(UCC_ERR_NOT_SUPPORTED, status);
            EXPECT_TRUE(mentions(rank.said(), {where, "bit 20"}));
        };
        team_params.mask |= later;
        flagged.mask |= UCC_TEAM_PARAM_FIELD_FLAGS;
        flagged.flags = later;
        ASSERT_OK(ucc_lib_config_read(nullptr, nullptr, &lib_config));
        ASSERT_OK(ucc_context_config_read(rank.lib, nullptr, &config));

        refused(ucc_init_version(1, 9, &lib_params, lib_config, &lib), "ucc_init");
        refused(ucc_lib_get_attr(rank.lib, &lib_attr), "ucc_lib_get_attr");
        refused(ucc_context_create(rank.lib, &context_params, config, &context),
                "ucc_context_create");
        refused(ucc_context_get_attr(rank.context, &context_attr), "ucc_context_get_attr");
        refused(ucc_team_create_post(&rank.context, 1, &team_params, &team), "create_post: mask");
        refused(ucc_team_create_post(&rank.context, 1, &flagged, &team), "create_post: flags");
        refused(ucc_team_get_attr(rank.world.handle, &team_attr), "ucc_team_get_attr");
        ucc_context_config_release(config);
        ucc_lib_config_release(lib_config);
    });
}

TEST(Flags, AHintOfALaterApiIsIgnoredAndContiguousBlocksNeedNoDisplacements)
{
    Job(2).run([](Rank &rank) {
        int32_t         src[] = {10 * static_cast<int32_t>(rank.id), 11}, dst[3] = {};
        uint32_t        counts[] = {1, 2};
        ucc_coll_args_t args     = {UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLGATHERV};
        args.flags               = UCC_BIT(27) | UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER;
        args.src.info            = {src, counts[rank.id], UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
        args.dst.info_v = {dst, reinterpret_cast<ucc_count_t *>(counts), nullptr, UCC_DT_INT32,
                           UCC_MEMORY_TYPE_HOST};
        EXPECT_OK(rank.call(rank.world, args));
        EXPECT_EQ((std::vector<int32_t>{0, 10, 11}), std::vector<int32_t>(dst, dst + 3));
    });
}
