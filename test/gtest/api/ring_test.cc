/* Teams from tutti_team_ring_post, in which a rank is given only the next one's address. */
#include "../harness/faults.h"
#include "../harness/transfer.h"

#include <sys/mman.h>

#include <numeric>

namespace
{

/* Where ranks leave their addresses. It is made before they are forked. */
class Ring
{
public:
    Ring()
        : slots(static_cast<Slot *>(
              mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)))
    {
    }
    Ring(const Ring &) = delete;
    ~Ring() { munmap(slots, BYTES); }

    ucc_status_t post(Rank &rank, uint64_t id = 1)
    {
        const tutti_ring_t ring = {exchange, this, rank.id, rank.size, id};
        ours                    = &slots[rank.id];
        next                    = &slots[(rank.id + 1) % rank.size];
        EXPECT_OK(rank.context ? UCC_OK : rank.open_context(false));
        return tutti_team_ring_post(rank.context, &ring, &rank.world.handle);
    }

    ucc_status_t make(Rank &rank, uint64_t id = 1)
    {
        EXPECT_OK(post(rank, id));
        return rank.wait_team(&rank.world);
    }

    /* Gives the rank's address to the one before it, and makes no team. */
    void publish(Rank &rank)
    {
        ucc_context_attr_t attr = {UCC_CONTEXT_ATTR_FIELD_CTX_ADDR |
                                   UCC_CONTEXT_ATTR_FIELD_CTX_ADDR_LEN};
        ASSERT_OK(rank.open_context(false));
        ASSERT_OK(ucc_context_get_attr(rank.context, &attr));
        slots[rank.id].fill(attr.ctx_addr, attr.ctx_addr_len);
    }

    size_t missing = 0; /* The bytes that the next rank's address loses. */

private:
    struct Slot {
        std::atomic<size_t> bytes;
        char                address[4096];

        void fill(const void *from, size_t count)
        {
            if (!bytes)
                memcpy(address, from, count);
            bytes = count;
        }
    };
    static constexpr size_t BYTES = 16 * sizeof(Slot);

    static ucc_status_t exchange(void *self, const void *address, size_t bytes, const void **next,
                                 size_t *next_bytes)
    {
        const Ring &ring = *static_cast<Ring *>(self);
        ring.ours->fill(address, bytes);
        if (!ring.next->bytes)
            return UCC_INPROGRESS;
        *next       = ring.next->address;
        *next_bytes = ring.next->bytes - ring.missing;
        return UCC_OK;
    }

    Slot *const slots, *ours = nullptr, *next = nullptr;
};

void leave(Rank &rank)
{
    rank.meet();
    ASSERT_OK(rank.destroy_team(rank.world));
}

/* No rank has talked to those that are 3, 5, 6, 7 or 9 ahead of it. */
class RingOnMachines : public testing::Test
{
protected:
    void SetUp() override
    {
        if (!can_make_machines())
            GTEST_SKIP() << "making network namespaces takes root";
        job.machines.resize(job.ranks);
        std::iota(job.machines.begin(), job.machines.end(), 0);
    }

    Job  job{12};
    Ring ring;
};

} // namespace

ROUTED_SUITE(Rings, EVERY_ROUTE);

TEST_P(Rings, MakeTeamsOfAnySizeAgainAndAgain)
{
    for (const unsigned ranks : {1, 2, 3, 6}) {
        Ring ring;
        job_of(ranks).run_bare([&](Rank &rank) {
            for (const uint64_t id : {7, 8}) {
                ASSERT_OK(ring.make(rank, id));
                EXPECT_EQ(rank.id, rank.world.rank);
                check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALL, 3});
                leave(rank);
            }
        });
    }
}

TEST_P(Rings, TellEveryRankOfSettingsThatDiffer)
{
    Ring ring;
    Job  job = job_of(5).env(3, GetParam() == Route::SHM ? "UCC_TL_SHM_TUNE" : "UCC_TL_UCP_TUNE",
                             "allreduce:@ring");
    job.run_bare([&](Rank &rank) {
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, ring.make(rank));
        EXPECT_TRUE(mentions(rank.said(), {"TUNE differs between ranks 0 and 3"}));
        leave(rank);
    });
}

/* The others keep their contexts, so each must be told. */
TEST_P(Rings, FailOnEveryRankIfOneDiesMeanwhile)
{
    Ring ring;
    Job  job      = job_of(6);
    job.dying     = {4};
    job.may_print = true;
    job.run_bare([&](Rank &rank) {
        if (rank.id == 4) {
            ring.publish(rank);
            die(rank);
        }
        while (!rank.gone(4))
            usleep(1000);
        EXPECT_GT(UCC_OK, ring.make(rank));
        EXPECT_TRUE(mentions(tutti_last_error(), {rank.id == 3 ? "rank 4" : "cannot be made"}));
        leave(rank);
    });
}

TEST(Ring, RefusesBadArgumentsAndAddressesAndEndsAtTheDeadline)
{
    Ring ring;
    Job(2).env("UCC_SETUP_TIMEOUT", "0.2").run_bare([&](Rank &rank) {
        if (rank.id == 0) {
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, ring.post(rank, 0));
            EXPECT_TRUE(mentions(rank.said(), {"an id that is not 0"}));
            EXPECT_EQ(UCC_ERR_TIMED_OUT, ring.make(rank));
            EXPECT_TRUE(mentions(rank.said(), {"rank 0 of 2", "UCC_SETUP_TIMEOUT"}));
            ASSERT_OK(rank.destroy_team(rank.world));
        }
        rank.meet(false);
        if (rank.id == 1) {
            ring.missing = 8;
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, ring.make(rank));
            EXPECT_TRUE(mentions(rank.said(), {"address is damaged"}));
            ASSERT_OK(rank.destroy_team(rank.world));
        }
    });
}

TEST_F(RingOnMachines, StrangersExchangeMessagesAndMakeTeams)
{
    job.run_bare([&](Rank &rank) {
        ASSERT_OK(ring.make(rank));
        {
            const Transfer in  = Transfer::recv(rank, TUTTI_ANY_RANK, 0, 300000);
            const Transfer out = Transfer::send(rank, (rank.id + 5) % rank.size, 0, 300000, 1);
            ASSERT_OK(in.finish());
            ASSERT_OK(out.finish());
            EXPECT_TRUE(in.holds((rank.id + 7) % rank.size, 300000, 1));
        }
        const uint32_t first = rank.id % 3, thirds[] = {first + 9, first, first + 6, first + 3};
        Team           subset, split;
        ASSERT_OK(tutti_team_subset_post(rank.world.handle, thirds, 4, 0, &subset.handle));
        ASSERT_OK(
            ucc_team_create_from_parent(rank.id * 5 % 12, 1, rank.world.handle, &split.handle));
        ASSERT_OK(rank.wait_team(&subset));
        ASSERT_OK(rank.wait_team(&split));
        leave(rank); /* They outlive the team that has found their members. */
        EXPECT_EQ(rank.id * 5 % 12, split.rank);
        for (Team *team : {&subset, &split}) {
            check(rank, *team, {UCC_COLL_TYPE_ALLGATHER, 3});
            rank.meet();
            ASSERT_OK(rank.destroy_team(*team));
        }
    });
}

TEST_F(RingOnMachines, EveryRankNamesADeadStrangerAndGoesOn)
{
    job.dying     = {0};
    job.may_print = true;
    job.run_bare([&](Rank &rank) {
        ASSERT_OK(ring.make(rank));
        check(rank, rank.world, {UCC_COLL_TYPE_BARRIER});
        rank.poll_for(0.5); /* Debian's UCX may abort if a peer dies within a handshake. */
        rank.meet();
        if (rank.id == 0)
            die(rank);
        EXPECT_EQ(UCC_ERR_IO_ERROR, rank.call(rank.world, BARRIER));
        expect_named(rank, job, 0);

        tutti_recovery_h recovery;
        tutti_outcome_t  outcome;
        ASSERT_OK(tutti_team_shrink_post(rank.world.handle, nullptr, &recovery));
        ASSERT_OK(tutti_recovery_wait(recovery, INFINITY, &outcome));
        ASSERT_OK(rank.destroy_team(rank.world));
        rank.world.handle = outcome.team;
        ASSERT_OK(tutti_recovery_finalize(recovery));
        ASSERT_OK(rank.wait_team(&rank.world));
        EXPECT_EQ(11U, rank.world.size);
        check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALL, 3});
        leave(rank);
    });
}
