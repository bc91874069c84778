/* How the ranks of a unique id meet. Only these tests know what is in an id. */
#if __has_include(<nccl.h>)
#include "nccl_job.h"

#include <netinet/in.h>
#include <poll.h>

namespace
{

struct Id {
    char magic[8], secret[32];
    struct {
        in6_addr  host;
        in_port_t port;
    } addresses[4];
    char rest[8];

    explicit Id(const ncclUniqueId &id) { memcpy(static_cast<void *>(this), &id, sizeof(id)); }
    operator ncclUniqueId() const
    {
        ncclUniqueId id;
        memcpy(&id, this, sizeof(id));
        return id;
    }

    sockaddr_in first_address() const
    {
        EXPECT_EQ(htonl(INADDR_LOOPBACK), addresses[0].host.s6_addr32[3]);
        return {AF_INET, addresses[0].port, {htonl(INADDR_LOOPBACK)}};
    }

    int dial(const std::string &words = "") const
    {
        const sockaddr_in address = first_address();
        const int         fd      = socket(AF_INET, SOCK_STREAM, 0);
        EXPECT_EQ(0, connect(fd, reinterpret_cast<const sockaddr *>(&address), sizeof(address)));
        send(fd, words.data(), words.size(), MSG_NOSIGNAL);
        return fd;
    }

    /* From now on the id leads only to a socket of the test's own. */
    int divert()
    {
        sockaddr_in address = first_address();
        socklen_t   length  = sizeof(address);
        const int   fd      = socket(AF_INET, SOCK_STREAM, 0);
        address.sin_port    = 0;
        EXPECT_EQ(0, bind(fd, reinterpret_cast<sockaddr *>(&address), length) || listen(fd, 1) ||
                         getsockname(fd, reinterpret_cast<sockaddr *>(&address), &length));
        for (auto &entry : addresses)
            entry.port = 0;
        addresses[0].port = address.sin_port;
        return fd;
    }
};

void expect_hang_up(int fd)
{
    for (char bytes[256]; recv(fd, bytes, sizeof(bytes), 0) > 0;)
        ;
    close(fd);
}

void join_and_leave(const ncclUniqueId &id, int rank, int size)
{
    ncclComm_t comm;
    ASSERT_NCCL(ncclCommInitRank(&comm, size, id, rank));
    expect_member(comm, rank, size);
    ASSERT_NCCL(ncclCommDestroy(comm));
}

TEST(CudaNcclBootstrap, StrangersNeitherGetInNorStallIt)
{
    run_bare(noisy(nccl_job(2, Mode::Host)), [](Rank &rank) {
        const Id id(shared_id(rank));
        Id       guess = id;
        if (rank.id == 1) {
            ncclComm_t comm;
            for (int i = 0; i < 300; i++) /* Silent ones, and ones that stop half-way. */
                id.dial(std::string(i % 3 * 20, 'x'));
            expect_hang_up(id.dial(std::string(4096, '\xff')));
            guess.secret[31] ^= 1;
            EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 2, guess, 1), "another id");
        }
        join_and_leave(id, static_cast<int>(rank.id), 2);
    });
}

TEST(CudaNcclBootstrap, TheWireShowsNoSecretAndItsReplayIsRefused)
{
    run_bare(nccl_job(1, Mode::Host), [](Rank &rank) {
        const Id    id(shared_id(rank));
        Id          relayed  = id;
        const int   listener = relayed.divert();
        std::string heard[2];
        std::thread relay([&] {
            close(
                accept(listener, nullptr, nullptr)); /* A client that is pushed out dials again. */
            pollfd ends[2] = {{accept(listener, nullptr, nullptr), POLLIN}, {id.dial(), POLLIN}};
            for (bool replayed = false; poll(ends, 2, -1) > 0;) {
                const int     from = !ends[0].revents;
                char          bytes[4096];
                const ssize_t got = recv(ends[from].fd, bytes, sizeof(bytes), 0);
                if (got <= 0)
                    break;
                heard[from].append(bytes, got);
                /* Were it admitted, the rank itself would then come twice. */
                if (heard[0].size() > 100 && !std::exchange(replayed, true))
                    expect_hang_up(id.dial(heard[0]));
                send(ends[!from].fd, bytes, got, MSG_NOSIGNAL);
            }
            close(ends[1].fd);
        });
        join_and_leave(relayed, 0, 1);
        relay.join();
        for (const std::string &bytes : heard) {
            EXPECT_LT(256U, bytes.size());
            EXPECT_EQ(std::string::npos, bytes.find(std::string(id.secret, 8)));
            EXPECT_EQ(std::string::npos,
                      bytes.find(std::string(8, '\0'))); /* An address has many. */
        }
    });
}

/* An allgather that times out keeps its buffer, which the leak check would report. */
TEST(CudaNcclBootstrap, ASilentListenerAndAnAbsentRankEndAtTheDeadlineUnsanitized)
{
    Job job = noisy(nccl_job(2, Mode::Host).env(0, "UCC_SETUP_TIMEOUT", "0.3"));
    run_bare(job, [](Rank &rank) {
        Id         id(shared_id(rank));
        ncclComm_t comm;
        if (rank.id == 1) {
            EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 3, id, 1), "cannot meet");
        } else {
            EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 3, id, 0), "UCC_SETUP_TIMEOUT");
            id.divert();
            EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 3, id, 0), "UCC_SETUP_TIMEOUT");
        }
        EXPECT_EQ(nullptr, comm);
        rank.meet();
    });
}

TEST(CudaNcclBootstrap, AMistakeFailsAllThatHaveCome)
{
    run_bare(noisy(nccl_job(2, Mode::Host)), [](Rank &rank) {
        const int    me = static_cast<int>(rank.id);
        ncclComm_t   comm;
        ncclUniqueId id = shared_id(rank);
        EXPECT_REFUSAL(ncclInvalidUsage, ncclCommInitRank(&comm, 2, id, 1),
                       "rank 1 has come twice");
        id = shared_id(rank);
        EXPECT_REFUSAL(ncclInvalidUsage, ncclCommInitRank(&comm, 2 + me, id, me), "another counts");

        id = shared_id(rank);
        if (me == 1) {
            ncclConfig_t blank = {};
            EXPECT_EQ(ncclInvalidArgument, ncclCommInitRankConfig(&comm, 2, id, 1, &blank));
        } else {
            EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 2, id, 0), "cannot meet");
        }
        rank.meet();
        setenv("NCCL_SOCKET_IFNAME", "=l", 1);
        EXPECT_REFUSAL(ncclInvalidUsage, ncclGetUniqueId(&id), "NCCL_SOCKET_IFNAME");
    });
}

TEST(CudaNcclBootstrap, AnAddressThatIsSilentOrHasAnotherIdIsPassedOver)
{
    run_bare(nccl_job(1, Mode::Host), [](Rank &rank) {
        const Id real(shared_id(rank)), other(shared_id(rank));
        Id       id = real;
        id.divert();
        id.addresses[1] = other.addresses[0];
        id.addresses[2] = real.addresses[0];
        join_and_leave(id, 0, 1);
        join_and_leave(other, 0, 1);
    });
}

/* Both machines have the same address on `docker0` and on `data0`, and `ib0` leads nowhere. */
TEST(CudaNcclBootstrap, BridgesSharedAddressesAndDeadEndsArePassedOver)
{
    if (!can_make_machines())
        GTEST_SKIP() << "making network namespaces takes root";
    if (on_real_gpu())
        GTEST_SKIP() << "it uses no GPU, and a GPU's machine may lack iproute2";
    Job two = nccl_job(2, Mode::Host).env("NCCL_SOCKET_IFNAME", "").env("UCX_NET_DEVICES", "eth0");
    two.machines       = {0, 1};
    two.machine_script = R"(
        add() { ip link add $1 up type veth peer name $1p; ip link set $1p up; ip address add $2 dev $1; }
        add docker0 172.17.0.1/16; add data0 203.0.113.1/24; add ib0 198.51.100.$((n + 1))/24
        until ip link show ib0 | grep -q 'state UP'; do sleep 0.05; done)";
    run_bare(two, [](Rank &rank) {
        const Id              id(shared_id(rank));
        std::vector<uint32_t> hosts;
        for (const auto &address : id.addresses)
            hosts.push_back(address.port ? ntohl(address.host.s6_addr32[3]) : 0);
        EXPECT_EQ((std::vector<uint32_t>{0xc6336401, 0xc0000201, 0xcb007101, 0}), hosts);
        Id shared_first = id;
        std::swap(shared_first.addresses[1], shared_first.addresses[2]);
        join_and_leave(shared_first, static_cast<int>(rank.id), 2);
    });
}

TEST(CudaNcclBootstrap, AUsedIdListsWhatWasTried)
{
    run_bare(noisy(nccl_job(1, Mode::Host).env("NCCL_SOCKET_IFNAME", " = eth9, lo\r\n")),
             [](Rank &rank) {
                 Id         id(shared_id(rank));
                 ncclComm_t comm;
                 join_and_leave(id, 0, 1);
                 close(id.divert());
                 EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 1, id, 0),
                                "at 127.0.0.1 port", "nobody listens", "NCCL_SOCKET_IFNAME");
             });
}

} // namespace
#endif
