/* Long messages between machines, which TL UCP moves over a TCP socket of its own. */
#include "../harness/faults.h"
#include "../harness/transfer.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>

namespace
{

constexpr size_t MIB = 1 << 20;

/* Whether a socket of this process has received exactly so many bytes of messages. */
bool has_bulk_socket(size_t bytes)
{
    for (const std::string &name : list_directory("/proc/self/fd")) {
        tcp_info  info{};
        socklen_t length = sizeof(info);
        if (getsockopt(std::stoi(name), IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
            info.tcpi_bytes_received == bytes + 2 * sizeof(uint64_t)) /* With the greeting. */
            return true;
    }
    return false;
}

void pass(Rank &rank, size_t bytes, uint64_t seed)
{
    const Transfer transfer =
        rank.id == 0 ? Transfer::send(rank, 1, 0, bytes, seed) : Transfer::recv(rank, 0, 0, bytes);
    ASSERT_OK(transfer.finish());
    EXPECT_TRUE(rank.id == 0 || transfer.holds(0, bytes, seed));
}

/* Each long message takes the handshake a step further. Returns the bytes that took the socket. */
size_t connect(Rank &rank)
{
    for (size_t round = 0; round <= 3; round++) {
        pass(rank, MIB, round);
        if (rank.gather(has_bulk_socket(MIB))[1])
            return MIB;
    }
    return 0;
}

class Bulk : public testing::Test
{
protected:
    void SetUp() override
    {
        if (!can_make_machines())
            GTEST_SKIP() << "making network namespaces takes root";
    }

    static Job job(const std::string &rate = "")
    {
        Job job(2);
        job.machines = {0, 1};
        if (!rate.empty())
            job.machine_script = "tc qdisc add dev eth0 root tbf burst 64k limit 8m rate " + rate +
                                 "\n" + "sysctl -q net.ipv4.tcp_wmem='4096 4194304 4194304'";
        return job;
    }
};

class OutageOfBulk : public Bulk
{
};

} // namespace

TEST_F(Bulk, CarriesLongMessagesInTheOrderOfTheirReceives)
{
    job().run([](Rank &rank) {
        size_t                total = connect(rank);
        std::vector<Transfer> transfers;
        const auto            bytes_of = [](uint32_t tag) { return tag % 3 ? tag * 200001 : 100; };
        ASSERT_NE(0U, total);
        for (uint32_t k = 0; k < 10; k++) {
            const uint32_t tag = rank.id == 0 ? k : 9 - k;
            total += tag % 3 ? bytes_of(tag) : 0;
            if (rank.id == 1 && k == 0)
                rank.poll_for(0.05);
            transfers.push_back(rank.id == 0 ? Transfer::send(rank, 1, tag, bytes_of(tag), tag)
                                             : Transfer::recv(rank, 0, tag, 2 * MIB));
        }
        for (uint32_t k = 0; k < 10; k++) {
            ASSERT_OK(transfers[k].finish());
            EXPECT_TRUE(rank.id == 0 || transfers[k].holds(0, bytes_of(9 - k), 9 - k));
        }
        EXPECT_TRUE(rank.id == 0 || has_bulk_socket(total));
        rank.meet();
    });
}

TEST_F(Bulk, ServesAlsoWhereUcxIsToOfferEveryMessage)
{
    job().env("UCX_RNDV_THRESH", "0").run([](Rank &rank) { EXPECT_NE(0U, connect(rank)); });
}

TEST_F(Bulk, IsLeftToUcxWhereOneSideDoesWithout)
{
    for (unsigned odd = 0; odd < 2; odd++) {
        const auto body = [](Rank &rank) { EXPECT_EQ(0U, connect(rank)); };
        job().env(odd, "UCC_TL_UCP_BULK", "n").run(body);
        job().env(odd, "UCX_TCP_PORT_RANGE", "20000-20100").run(body);
    }
}

TEST_F(Bulk, AMessageThatIsTurnedDownLeavesTheNextWhole)
{
    job().run([](Rank &rank) {
        ASSERT_NE(0U, connect(rank));
        const Transfer large =
            rank.id == 0 ? Transfer::send(rank, 1, 0, 2 * MIB, 1) : Transfer::recv(rank, 0, 0, MIB);
        const ucc_status_t status = large.finish();
        EXPECT_TRUE(rank.id == 0 || status == UCC_ERR_INVALID_PARAM) << status;
        rank.said();
        pass(rank, 3 * MIB, 2);
        EXPECT_TRUE(rank.id == 0 || has_bulk_socket(4 * MIB));
        rank.meet();
    });
}

/* The sender's kernel takes it at once, and the link needs a second. */
TEST_F(Bulk, TheLastMessageOfARankThatLeavesArrivesOverASlowLink)
{
    job("8mbit").run([](Rank &rank) {
        for (unsigned k = 0; k < 3; k++)
            pass(rank, 130 << 10, k);
        pass(rank, MIB, 7);
        if (rank.id == 0)
            rank.vanish();
    });
}

TEST_F(Bulk, ADeathOnEitherSideEndsAMessageHalfway)
{
    for (unsigned victim = 0; victim < 2; victim++) {
        Job slow       = job("200mbit");
        slow.dying     = {victim};
        slow.may_print = true;
        slow.run([&](Rank &rank) {
            ASSERT_NE(0U, connect(rank));
            const Transfer transfer = rank.id == 0 ? Transfer::send(rank, 1, 0, 64 * MIB, 1)
                                                   : Transfer::recv(rank, 0, 0, 64 * MIB);
            rank.meet();
            rank.poll_for(0.05);
            if (rank.id == victim)
                die(rank);
            EXPECT_EQ(UCC_ERR_IO_ERROR, transfer.finish());
            EXPECT_TRUE(mentions(tutti_last_error(), {"rank " + std::to_string(victim), "died"}));
        });
    }
}

/* UCX's sockets are idle by then, so only ours can show it. */
TEST_F(OutageOfBulk, IsSatOutAndThenGivenUp)
{
    Job cut       = job();
    cut.may_print = true;
    cut.env("UCC_LINK_TIMEOUT", "3").run([](Rank &rank) {
        const Outage large = {{0, 1, "meta length > 1000"}};
        ASSERT_NE(0U, connect(rank));
        const pid_t timer = rank.id == 0 ? rank.net().begin(large, 1) : 0;
        pass(rank, MIB, 5);
        EXPECT_TRUE(!timer || waitpid(timer, nullptr, 0) == timer);
        if (rank.id == 0)
            rank.net().begin(large);
        const Transfer transfer =
            rank.id == 0 ? Transfer::send(rank, 1, 0, MIB, 1) : Transfer::recv(rank, 0, 0, MIB);
        EXPECT_EQ(UCC_ERR_IO_ERROR, transfer.finish());
        EXPECT_TRUE(mentions(rank.said(), {"cannot reach rank", "over eth0"}));
    });
}
