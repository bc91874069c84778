/* Contexts, their attributes, and memory maps. */
#include "../harness/routes.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

TEST(Context, IsMadeAgainAfterFinalize)
{
    Job(2).run_bare([](Rank &rank) {
        for (unsigned round = 0; round < 3; round++) {
            rank.open();
            check(rank, rank.world, {UCC_COLL_TYPE_ALLGATHER, 20000});
            rank.close();
        }
    });
}

TEST(Context, MayBeProgressedFromWithinTheClientsAllgather)
{
    Job(3).run([](Rank &rank) {
        static ucc_context_h context;
        static ucc_status_t (*plain_test)(void *);
        ucc_team_params_t params = rank.by_oob(rank.everyone());

        context             = rank.context;
        plain_test          = params.oob.req_test;
        params.oob.req_test = [](void *request) {
            ucc_context_progress(context);
            return plain_test(request);
        };
        check(rank, rank.make_team(params), {UCC_COLL_TYPE_ALLGATHER, 20000});
    });
}

TEST(Context, ReportsTheMemoryTypesOfItsServiceTeam)
{
    for (const Route route : {Route::DEFAULT, Route::SHM})
        for (const bool with_oob : {true, false})
            job_on(route, 2).env("CUDA_VISIBLE_DEVICES", "").run_bare([&](Rank &rank) {
                ucc_context_attr_t attr{};
                attr.mask = UCC_CONTEXT_ATTR_FIELD_SUPPORTED_MEM_TYPES;
                ASSERT_OK(rank.open_context(with_oob));
                ASSERT_OK(ucc_context_get_attr(rank.context, &attr));
                EXPECT_EQ(UCC_BIT(UCC_MEMORY_TYPE_HOST), attr.supported_mem_types);
            });
}

TEST(Context, WritesNothingPastTheShorterAttributesOfUcc)
{
    Job(1).run([](Rank &rank) {
        const size_t page  = getpagesize();
        char        *pages = static_cast<char *>(
            mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        ASSERT_EQ(0, mprotect(pages + page, page, PROT_NONE));
        auto *attr = reinterpret_cast<ucc_context_attr_t *>(
            pages + page - offsetof(ucc_context_attr_t, supported_mem_types));

        attr->mask = UCC_CONTEXT_ATTR_FIELD_SUPPORTED_MEM_TYPES - 1;
        ASSERT_OK(ucc_context_get_attr(rank.context, attr));
        EXPECT_NE(nullptr, attr->ctx_addr);
        EXPECT_GT(attr->ctx_addr_len, 0);
        EXPECT_GT(attr->global_work_buffer_size, 0);
    });
}

TEST(MemoryMap, HandlesAreExportedExchangedAndUsedInACall)
{
    Job(3).run([](Rank &rank) {
        Collective    alltoall({UCC_COLL_TYPE_ALLTOALL, 3000}, rank.world);
        ucc_mem_map_t range = {alltoall.args.dst.info.buffer, alltoall.args.dst.info.count * 4};
        const ucc_mem_map_params_t params = {&range, 1};
        ucc_mem_map_mem_h          mine   = nullptr;
        size_t                     bytes  = 0;
        ASSERT_OK(ucc_mem_map(rank.context, UCC_MEM_MAP_MODE_EXPORT, &params, &bytes, &mine));

        std::vector<ucc_mem_map_mem_h> handles;
        for (unsigned owner = 0; owner < rank.size; owner++) {
            ucc_coll_args_t bcast{};
            bcast.coll_type = UCC_COLL_TYPE_BCAST;
            bcast.root      = owner;
            bcast.src.info  = {memcpy(malloc(bytes), mine, bytes), bytes, UCC_DT_UINT8};
            handles.push_back(bcast.src.info.buffer);
            ASSERT_OK(rank.call(rank.world, bcast));
            ASSERT_OK(ucc_mem_map(rank.context, UCC_MEM_MAP_MODE_IMPORT, &params, &bytes,
                                  &handles.back()));
        }
        alltoall.args.mask |= UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH;
        alltoall.args.flags |=
            UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS | UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL;
        alltoall.args.dst_memh.global_memh = handles.data();
        ASSERT_OK(rank.call(rank.world, alltoall.args));
        EXPECT_TRUE(alltoall.correct());

        handles.push_back(mine);
        for (ucc_mem_map_mem_h &handle : handles)
            EXPECT_OK(ucc_mem_unmap(&handle));
    });
}
