/* The network between machines fails: in whole or in part, for a while or for good. */
#include "../harness/faults.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace
{

constexpr double TIMEOUT = 2; /* The least UCC_LINK_TIMEOUT. */
/* What giving up may take beyond it, on a busy machine. */
constexpr double SLACK = 5;

const Shape SMALL = {UCC_COLL_TYPE_ALLREDUCE, 2};
const Shape LARGE = {UCC_COLL_TYPE_ALLREDUCE, 1 << 20};
const Shape PAIRS = {UCC_COLL_TYPE_ALLTOALL, 5000}; /* Every rank sends to every other. */

/* Only UCX's ports are open. */
void add_firewall(Job &job)
{
    job.env("UCX_TCP_PORT_RANGE", "20000-20100").machine_script =
        "ip rule add ipproto tcp sport 30000-65000 dport 30000-65000 blackhole";
}

class Outages : public testing::Test
{
protected:
    void SetUp() override
    {
        if (!can_make_machines())
            GTEST_SKIP() << "making network namespaces takes root";
    }

    static Job job_over(const std::vector<unsigned> &machines, double timeout = TIMEOUT)
    {
        Job job(machines.size());
        job.machines  = machines;
        job.may_print = true;
        return job.env("UCC_LINK_TIMEOUT", std::to_string(timeout));
    }
};

/* Rank 0 does it while all others wait, once their connections are made and at rest. */
void together(Rank &rank, const std::function<void()> &action)
{
    rank.poll_for(0.15);
    rank.meet();
    if (rank.id == 0) {
        action();
        stamp(rank);
    }
    rank.meet();
}

double since_stamp(const Rank &rank)
{
    return now() - static_cast<double>(rank.word(DIED_AT_MICROSECONDS)) * 1e-6;
}

/* Repeats a call until it fails, which it must do neither early nor late. Returns what was printed.
 */
std::string expect_given_up(Rank &rank, const Team &team, const Shape &shape)
{
    Collective   call(shape, team);
    ucc_status_t status = UCC_OK;

    for (uint64_t round = 0; status == UCC_OK; round++) {
        call.refill(round);
        EXPECT_TRUE(call.sound(status = call.run(rank)));
    }
    EXPECT_EQ(UCC_ERR_IO_ERROR, status);
    EXPECT_GT(since_stamp(rank), TIMEOUT);
    EXPECT_LT(since_stamp(rank), TIMEOUT + SLACK);
    const std::string said = rank.said();
    EXPECT_TRUE(mentions(said, {"cannot reach rank", "so the team has failed"}));
    EXPECT_FALSE(mentions(said, {"died"}));
    return said;
}

size_t occurrences(const std::string &text, const std::string &word)
{
    size_t count = 0;
    for (size_t at = 0; (at = text.find(word, at)) != std::string::npos; at++)
        count++;
    return count;
}

/* This process's TCP connections that have carried data, by descriptor. */
std::vector<int> data_connections()
{
    std::vector<int> found;
    for (const std::string &name : list_directory("/proc/self/fd")) {
        tcp_info  info{};
        socklen_t length = sizeof(info);
        if (getsockopt(std::stoi(name), IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
            info.tcpi_bytes_received > 1)
            found.push_back(std::stoi(name));
    }
    return found;
}

/* Of an IPv4 socket. `end` is getsockname or getpeername. */
std::string port_of(int fd, decltype(getsockname) end)
{
    sockaddr_in name{};
    socklen_t   length = sizeof(name);
    end(fd, reinterpret_cast<sockaddr *>(&name), &length);
    return std::to_string(ntohs(name.sin_port));
}

/* Rank `root` broadcasts 4 KiB of one value. */
struct Broadcast {
    Broadcast(const Team &team, unsigned root, char value)
        : data(4096, team.rank == root ? value : 0)
    {
        args.root     = root;
        args.src.info = {data.data(), data.size(), UCC_DT_INT8, UCC_MEMORY_TYPE_HOST};
    }
    bool holds(char value) const { return data == std::string(data.size(), value); }

    std::string     data;
    ucc_coll_args_t args = {0, UCC_COLL_TYPE_BCAST};
};

/* Enough calls to use all the shared memory that the root is free to reuse. */
void broadcast_nines(const Rank &rank, const Team &team)
{
    for (unsigned i = 0; i < 300; i++) {
        Broadcast nines(team, 0, 9);
        ASSERT_OK(rank.call(team, nines.args));
        ASSERT_TRUE(nines.holds(9));
    }
}

enum class Net { OPEN, IPV6_ONLY, FIREWALLED };

void PrintTo(Net net, std::ostream *out)
{
    *out << (net == Net::OPEN ? "Open" : net == Net::IPV6_ONLY ? "Ipv6Only" : "Firewalled");
}

class Links : public Outages, public testing::WithParamInterface<Net>
{
protected:
    void SetUp() override
    {
        Outages::SetUp();
        if (GetParam() == Net::IPV6_ONLY && access("/proc/sys/net/ipv6", F_OK) != 0)
            GTEST_SKIP() << "the kernel has no IPv6";
    }

    static Job job_over(const std::vector<unsigned> &machines)
    {
        Job job = Outages::job_over(machines);
        if (GetParam() == Net::IPV6_ONLY)
            job.machine_script = "ip address flush dev eth0\n"
                                 "ip address add 2001:db8::$((n + 1))/64 dev eth0 nodad";
        if (GetParam() == Net::FIREWALLED)
            add_firewall(job);
        return job;
    }
};

} // namespace

INSTANTIATE_TEST_SUITE_P(, Links, testing::Values(Net::OPEN, Net::IPV6_ONLY, Net::FIREWALLED),
                         testing::PrintToStringParamName());

/* The survivors work on while the cut-off rank comes back, and tells what it has concluded. */
TEST_P(Links, ThatFallSilentFailBothSidesAndTheirReturnHarmsNobody)
{
    job_over({1, 1, 2, 0}).run([](Rank &rank) {
        check(rank, rank.world, PAIRS);
        together(rank, [&] { rank.net().unplug(0); });
        EXPECT_TRUE(
            mentions(expect_given_up(rank, rank.world, SMALL), {"(host machine0", "over eth0"}));
        ASSERT_OK(rank.destroy_team(rank.world));
        const Team survivors = rank.id == 3 ? Team() : rank.make_team({0, 1, 2});
        together(rank, [&] { rank.net().restore(); });
        rank.poll_for(GetParam() == Net::OPEN ? 3.5 : 0); /* Until TCP retransmits. */
        if (rank.id != 3) {
            Matrix().random(rank, survivors, 1);
            check(rank, rank.make_team({0, 1, 2}), SMALL);
        }
    });
}

TEST_P(Links, ShowADeathThoughAForkedChildLivesOn)
{
    Job job   = job_over({0, 1});
    job.dying = {1};
    job.env("UCC_LINK_TIMEOUT", "60s").run([&](Rank &rank) {
        check(rank, rank.world, SMALL);
        together(rank, [] {});
        if (rank.id == 1)
            die_but_leave_a_child(rank);
        EXPECT_EQ(UCC_ERR_IO_ERROR, rank.call(rank.world, BARRIER));
        expect_noticed_in_time(rank, Route::MACHINES);
        rank.word(RELEASED) = 1;
        expect_named(rank, job, 1);
    });
}

TEST_F(Outages, NewsFromACutOffRankFreesNoMemoryThatALiveRankStillReads)
{
    job_over({0, 0, 0, 0, 0, 1}).run([](Rank &rank) {
        Team       local = rank.id < 5 ? rank.make_team({0, 1, 2, 3, 4}) : Team();
        const Team pair  = rank.id == 1 || rank.id == 2 ? rank.make_team({1, 2}) : Team();
        Broadcast  sevens(local, 1, 7);

        check(rank, rank.world, PAIRS);
        if (rank.id < 4) {
            ASSERT_OK(rank.call(local, sevens.args));
        }
        together(rank, [&] { rank.net().begin(outage_between(1)); });
        if (rank.id == 5) /* Nobody else waits, so nobody gives it up. */
            expect_given_up(rank, rank.world, PAIRS);
        together(rank, [&] { rank.net().restore(); });
        rank.poll_for(3.5);
        if (rank.id < 4) {
            ASSERT_OK(rank.destroy_team(local));
            rank.poll_for(0.05);
        }
        if (pair.size)
            broadcast_nines(rank, pair);
        rank.meet();
        if (rank.id == 4) {
            ASSERT_OK(rank.call(local, sevens.args));
            EXPECT_TRUE(sevens.holds(7));
        }
        EXPECT_EQ(UCC_ERR_IO_ERROR, rank.call(rank.world, BARRIER));
        EXPECT_FALSE(mentions(rank.said(), {"died"}));
    });
}

/* UCX has no shared memory here, so teams are made over TCP. Rank 0's connections are then reset.
 */
TEST(Outage, OfALocalConnectionIsNoDeathAndFreesNoMemory)
{
    Job job(3);
    job.may_print = true;
    job.env("UCX_TLS", "tcp,self").env("UCC_TL_UCP_TUNE", "barrier:inf").run([](Rank &rank) {
        Team       slow = rank.id == 2 ? Team() : rank.make_team({1, 0});
        const Team fast = rank.id == 0 ? Team() : rank.make_team({1, 2});
        Broadcast  sevens(slow, 0, 7);

        ASSERT_OK(rank.call(rank.world, BARRIER));
        if (rank.id == 1) {
            ASSERT_OK(rank.call(slow, sevens.args));
        }
        rank.meet();
        for (const int fd : rank.id == 0 ? data_connections() : std::vector<int>())
            shutdown(fd, SHUT_RDWR);
        rank.meet(false);
        if (rank.id != 0) {
            EXPECT_EQ(UCC_ERR_IO_ERROR, rank.call(rank.world, BARRIER));
            const std::string said = rank.said();
            EXPECT_TRUE(mentions(said, {"cannot reach rank 0"}));
            EXPECT_FALSE(mentions(said, {"died"}));
            rank.poll_for(0.5);
            if (rank.id == 1) {
                ASSERT_OK(rank.destroy_team(slow));
            }
            broadcast_nines(rank, fast);
        }
        rank.meet(false);
        if (rank.id == 0) {
            EXPECT_TRUE(rank.call(slow, sevens.args) == UCC_ERR_IO_ERROR || sevens.holds(7));
        }
    });
}

TEST_F(Outages, BetweenTwoMachinesAloneFailTheTeamAndNameBoth)
{
    for (const Outage &outage : {outage_between(0, 2), Outage{{2, 0}}}) {
        job_over({0, 1, 2, 3}).run([&](Rank &rank) {
            const Team rest = rank.id == 0 ? Team() : rank.make_team({1, 2, 3});
            check(rank, rank.world, PAIRS);
            together(rank, [&] { rank.net().begin(outage); });
            const std::string said = expect_given_up(rank, rank.world, PAIRS);
            EXPECT_TRUE(mentions(said, {"(host machine0", "(host machine2", "over eth0"}));
            if (rest.size)
                check(rank, rest, PAIRS);
            if (rank.id != 2)
                check(rank, rank.make_team({0, 1, 3}), PAIRS);
        });
    }
}

/* Rank 0 keeps its connection to rank 2, which shares rank 1's machine. */
TEST_F(Outages, OfOneConnectionFailOnlyTheTeamsThatNeedIt)
{
    for (const auto &machines : {std::vector<unsigned>{0, 1, 1}, {1, 0, 0}}) {
        job_over(machines).env("UCC_CLS", "basic").run([](Rank &rank) {
            const Team other = rank.id == 1 ? Team() : rank.make_team({0, 2});
            check(rank, rank.world, PAIRS);
            rank.meet();
            for (const int fd : rank.id == 1 ? data_connections() : std::vector<int>()) {
                const std::string ports =
                    "{ " + port_of(fd, getsockname) + ", " + port_of(fd, getpeername) + " }";
                rank.net().begin(
                    {{Drop::ANY, Drop::ANY, "tcp sport " + ports + " tcp dport " + ports}});
            }
            together(rank, [] {});
            expect_given_up(rank, rank.world, PAIRS);
            rank.poll_for(1.5);
            if (other.size)
                check(rank, other, PAIRS);
        });
    }
}

/* The root's call ends at once, and its small packets still pass. Only it can see the loss. */
TEST_F(Outages, OfLargePacketsFailTheRankThatWaitsForThem)
{
    job_over({0, 1}).run([](Rank &rank) {
        Broadcast sevens(rank.world, 0, 7);
        check(rank, rank.world, SMALL);
        together(rank, [&] { rank.net().begin({{0, 1, "meta length > 1000"}}); });
        EXPECT_EQ(rank.id == 0 ? UCC_OK : UCC_ERR_IO_ERROR, rank.call(rank.world, sevens.args));
        EXPECT_LT(since_stamp(rank), TIMEOUT + SLACK + 1);
        EXPECT_TRUE(rank.id == 0 || mentions(rank.said(), {"cannot reach rank 0", "over eth0"}));
    });
}

/* A newer UCX spreads large messages over both networks, and then the second one fails. */
TEST_F(Outages, OfOneOfTwoNetworksNameIt)
{
    Job job            = job_over({0, 1});
    job.machine_script = "ip link add eth1 up link eth0 type macvlan\n"
                         "ip address add 198.51.100.$((n + 1))/24 dev eth1";
    job.env("UCX_NET_DEVICES", "eth0,eth1").run([](Rank &rank) {
        check(rank, rank.world, LARGE);
        rank.meet();
        const bool both = std::stoul(read_file("/sys/class/net/eth1/statistics/tx_bytes")) > 100000;
        const std::string subnet = both ? "198.51.100.0/24" : "192.0.2.0/24";
        together(rank, [&] { rank.net().begin(outage_between(0, 1, "ip saddr " + subnet)); });
        EXPECT_TRUE(
            mentions(expect_given_up(rank, rank.world, LARGE), {both ? "over eth1" : "over eth0"}));
    });
}

TEST_F(Outages, FailATeamsCreationOnEveryMember)
{
    job_over({0, 0, 1, 2}).run_bare([](Rank &rank) {
        ASSERT_OK(rank.open_context());
        together(rank, [&] { rank.net().begin(outage_between(2)); });
        EXPECT_EQ(UCC_ERR_IO_ERROR, rank.try_team(rank.by_map(rank.everyone()), &rank.world));
        EXPECT_GT(since_stamp(rank), TIMEOUT);
        EXPECT_LT(since_stamp(rank), TIMEOUT + SLACK);
        EXPECT_TRUE(mentions(rank.said(), {"cannot reach rank", "machine2", "cannot be made"}));
        if (rank.id != 3)
            check(rank, rank.make_team({0, 1, 2}), PAIRS);
        rank.meet();
    });
}

/* Rank 1 never had a connection that rank 0 could close. */
TEST_F(Outages, ARankThatWasGivenUpUnawaresIsToldSo)
{
    job_over({0, 1}).run_bare([](Rank &rank) {
        ASSERT_OK(rank.open_context());
        together(rank, [&] { rank.net().begin(outage_between(0)); });
        for (unsigned turn = 0; turn < 2; turn++) {
            if (rank.id == turn) {
                EXPECT_EQ(UCC_ERR_IO_ERROR, rank.try_team(rank.by_map({0, 1}), &rank.world));
                EXPECT_TRUE(mentions(rank.said(), {"cannot reach rank", "over eth0"}));
            }
            together(rank, [&] { rank.net().restore(); });
        }
    });
}

/* Rank 0's handshake has been acknowledged by rank 1's kernel, so it has nothing to retransmit. */
TEST_F(Outages, WithinUcxsHandshakeAreSeenToo)
{
    job_over({0, 1}).run_bare([](Rank &rank) {
        ASSERT_OK(rank.open_context());
        rank.meet(false);
        if (rank.id == 0) {
            ASSERT_OK(rank.post_team(rank.by_map({0, 1}), &rank.world));
            rank.poll_for(0.3);
            rank.net().begin(outage_between(1));
            stamp(rank);
            EXPECT_EQ(UCC_ERR_IO_ERROR, rank.wait_team(&rank.world));
            EXPECT_GT(since_stamp(rank), TIMEOUT);
            EXPECT_LT(since_stamp(rank), TIMEOUT + SLACK + 1);
            EXPECT_TRUE(mentions(rank.said(), {"cannot reach rank 1", "over eth0"}));
        }
        rank.meet(false);
    });
}

/* The ranks poll in turns, so that rank 1 leaves at each step of rank 0's first connection. */
TEST_F(Outages, ARankMayLeaveWhileAPeerConnects)
{
    for (unsigned turns = 2; turns <= 6; turns += 2) {
        Job job       = job_over({0, 1});
        job.may_print = true;
        job.run_bare([&](Rank &rank) {
            ASSERT_OK(rank.open_context());
            ASSERT_OK(rank.id ? UCC_OK : rank.post_team(rank.by_map({0, 1}), &rank.world));
            for (unsigned turn = 0; turn < turns; turn++) {
                rank.poll_for(turn % 2 == rank.id ? 0.03 : 0);
                rank.meet(false);
            }
            if (rank.id == 1)
                return rank.close();
            usleep(200000);
            EXPECT_GT(UCC_OK, rank.wait_team(&rank.world));
        });
    }
}

/* TCP's own backoff would retry after 3.1 s and then only after 6.3 s, which is too late. */
TEST_F(Outages, ShorterThanTheTimeoutCostOnlyTimeAndOneWarning)
{
    job_over({0, 0, 1, 1}, 4.5).env("UCC_CLS", "basic").run([](Rank &rank) {
        pid_t timer = 0;
        check(rank, rank.world, PAIRS);
        together(rank, [&] { timer = rank.net().begin(outage_between(1), 3.8); });
        check(rank, rank.world, PAIRS);
        check(rank, rank.world, LARGE);
        const std::string said = rank.said();
        EXPECT_TRUE(mentions(said, {rank.id < 2 ? "cannot reach host machine1 over eth0"
                                                : "cannot reach host machine0 over eth0"}));
        EXPECT_EQ(1U, occurrences(said, "\n")) << said;
        EXPECT_TRUE(!timer || waitpid(timer, nullptr, 0) == timer);
    });
}

/* Rank 0's own kernel refuses to send, so it has nothing to retransmit. */
TEST_F(Outages, AtTheSendersOwnInterfaceAreSatOutAndThenGivenUp)
{
    const struct {
        std::string begin, end;
    } kinds[] = {{"ip link set eth0 down", "ip link set eth0 up"},
                 {"echo 'table ip wall { chain out { type filter hook output priority 0; "
                  "oifname eth0 drop; }; }' | nft -f -",
                  "nft flush ruleset"}};
    for (const auto &kind : kinds) {
        job_over({0, 1}).run([&](Rank &rank) {
            Collective call(LARGE, rank.world);
            check(rank, rank.world, SMALL);
            together(rank, [&] { shell(kind.begin); });
            ASSERT_OK(call.start());
            rank.poll_for(TIMEOUT / 2);
            together(rank, [&] { shell(kind.end); });
            ASSERT_OK(call.finish(rank));
            EXPECT_TRUE(call.correct());

            together(rank, [&] { shell(kind.begin); });
            expect_given_up(rank, rank.world, SMALL);
        });
    }
}

/* With no route, UCX cannot even begin to connect. */
TEST_F(Outages, ThatAllowNoNewConnectionAreNoDeath)
{
    job_over({0, 1}).run_bare([](Rank &rank) {
        ASSERT_OK(rank.open_context());
        together(rank, [] { shell("ip link set eth0 down"); });
        EXPECT_EQ(UCC_ERR_IO_ERROR, rank.try_team(rank.by_map({0, 1}), &rank.world));
        const std::string said = rank.said();
        EXPECT_TRUE(mentions(said, {"cannot reach rank", "cannot be made"}));
        EXPECT_FALSE(mentions(said, {"died"}));
        rank.meet();
    });
}

TEST_F(Outages, DuringACreationOrAPairsFirstMessageCostOnlyTime)
{
    job_over({0, 1, 2, 3, 4, 5}, 4).run_bare([](Rank &rank) {
        ASSERT_OK(rank.open_context());
        for (const bool creates : {true, false}) {
            pid_t timer = 0;
            together(rank, [&] { timer = rank.net().begin(outage_between(3), 1.5); });
            creates ? rank.open() : check(rank, rank.world, PAIRS);
            EXPECT_TRUE(!timer || waitpid(timer, nullptr, 0) == timer);
        }
        rank.meet();
    });
}

/* On rank 0 a firewall refuses by ICMP, which looks much like a closed port. */
TEST_F(Outages, ThatEndBeforeAnyoneWaitsCostNothing)
{
    job_over({0, 1}).run([](Rank &rank) {
        check(rank, rank.world, SMALL);
        together(rank, [] {
            shell("echo 'table ip wall { chain in { type filter hook input priority 0; "
                  "meta l4proto tcp reject; }; }' | nft -f -");
        });
        rank.poll_for(2.5 * TIMEOUT);
        together(rank, [] { shell("nft flush ruleset"); });
        check(rank, rank.world, SMALL);
        const std::string said = rank.said();
        EXPECT_EQ(1U, occurrences(said, "cannot reach host machine")) << said;
    });
}

TEST_F(Outages, DoNotLoseTheLastMessageOfARankThatLeaves)
{
    job_over({0, 1}, 10).run([](Rank &rank) {
        Broadcast sevens(rank.world, 0, 7);
        check(rank, rank.world, SMALL);
        rank.poll_for(0.15);
        rank.meet();
        const pid_t timer = rank.id == 1 ? rank.net().begin(outage_between(0), 4.5) : 0;
        rank.meet();
        ASSERT_OK(rank.call(rank.world, sevens.args));
        EXPECT_TRUE(sevens.holds(7));
        rank.close();
        if (rank.id == 0)
            rank.vanish();
        EXPECT_EQ(timer, waitpid(timer, nullptr, 0));
    });
}

/* Rank 0 fills the stopped rank's window, so that its own connection has nothing to retransmit. */
TEST_F(Outages, AreToldFromAStoppedRankWhoseBuffersAreFull)
{
    job_over({0, 1}).env("UCX_RNDV_THRESH", "inf").run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLTOALL, 4 << 20}, rank.world);
        check(rank, rank.world, SMALL);
        rank.meet();
        if (rank.id == 1) {
            raise(SIGSTOP);
            rank.vanish();
        }
        await_stop(rank, 1);
        ASSERT_OK(call.start());
        rank.poll_for(2 * TIMEOUT);
        EXPECT_EQ(UCC_INPROGRESS, ucc_collective_test(call.request));
        EXPECT_EQ("", rank.said());

        rank.net().begin(outage_between(1));
        stamp(rank);
        EXPECT_EQ(UCC_ERR_IO_ERROR, call.finish(rank));
        EXPECT_GT(since_stamp(rank), TIMEOUT);
        EXPECT_LT(since_stamp(rank), TIMEOUT + SLACK);
        EXPECT_TRUE(mentions(rank.said(), {"cannot reach rank 1"}));
        kill(rank.pid(1), SIGCONT);
    });
}
