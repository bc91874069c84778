// What running the hierarchy's plans does to memory, between real processes.
#include "../gtest/harness/routes.h"

#include <numeric>
#include <sys/mman.h>

namespace
{

class HierarchyMemory : public testing::Test
{
protected:
    void SetUp() override
    {
        if (!can_make_machines())
            GTEST_SKIP() << "making network namespaces takes root";
    }

    // Consecutive ranks use the caller's buffers, and interleaved ones the staging buffers.
    static void on_both_layouts(const std::function<void(Rank &)> &body)
    {
        for (const std::vector<unsigned> &machines :
             {std::vector<unsigned>{0, 0, 0, 1, 1, 1}, {0, 1, 0, 1, 0, 1}}) {
            Job job(machines.size());
            job.machines = machines;
            job.run(body);
        }
    }
};

TEST_F(HierarchyMemory, AScatterInPlaceOnlyReadsTheRootsBuffer)
{
    on_both_layouts([](Rank &rank) {
        const size_t bytes = rank.size * sizeof(int32_t);
        void        *page =
            mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        ASSERT_NE(MAP_FAILED, page);
        std::iota(static_cast<int32_t *>(page), static_cast<int32_t *>(page) + rank.size, 100);
        ASSERT_EQ(0, mprotect(page, bytes, PROT_READ));
        for (unsigned root = 0; root < rank.size; root++) {
            int32_t         own  = -1;
            ucc_coll_args_t args = {UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_SCATTER};
            args.src.info        = {page, rank.size, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
            args.dst.info        = {&own, 1, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
            args.flags           = rank.id == root ? UCC_COLL_ARGS_FLAG_IN_PLACE : 0;
            args.root            = root;
            ASSERT_OK(rank.call(rank.world, args));
            EXPECT_EQ(rank.id == root ? -1 : static_cast<int32_t>(100 + rank.id), own);
        }
        munmap(page, bytes);
    });
}

// There are more shapes than a track keeps plans for, and each comes back after the others.
TEST_F(HierarchyMemory, PlansThatAreReusedOrReplacedGiveRightResults)
{
    on_both_layouts([](Rank &rank) {
        for (uint64_t seed = 0; seed < 3; seed++) {
            for (const ucc_coll_type_t type : all_collectives()) {
                for (const uint64_t again : {0, 10})
                    check(rank, rank.world,
                          {type, 3, UCC_DT_INT32, UCC_OP_SUM, 4, false, seed + again});
            }
        }
    });
}

} // namespace
