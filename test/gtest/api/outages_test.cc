/* The network between machines fails. */
#include "../harness/faults.h"

#include <unistd.h>

#include <csignal>

namespace
{

enum class Net { OPEN, IPV6_ONLY, FIREWALLED };

void PrintTo(Net net, std::ostream *out)
{
    *out << (net == Net::OPEN ? "Open" : net == Net::IPV6_ONLY ? "Ipv6Only" : "Firewalled");
}

class Links : public testing::TestWithParam<Net>
{
protected:
    void SetUp() override
    {
        if (!can_make_machines())
            GTEST_SKIP() << "making network namespaces takes root";
        if (GetParam() == Net::IPV6_ONLY && access("/proc/sys/net/ipv6", F_OK) != 0)
            GTEST_SKIP() << "the kernel has no IPv6";
    }

    static Job job_over(const std::vector<unsigned> &machines)
    {
        Job job(machines.size());
        job.machines  = machines;
        job.may_print = true;
        if (GetParam() == Net::IPV6_ONLY)
            job.machine_script = "ip address flush dev eth0\n"
                                 "ip address add 2001:db8::$((n + 1))/64 dev eth0 nodad";
        if (GetParam() == Net::FIREWALLED) /* Only UCX's ports are open. */
            job.env("UCX_TCP_PORT_RANGE", "20000-20100").machine_script =
                "ip rule add ipproto tcp sport 30000-65000 dport 30000-65000 blackhole";
        return job.env("UCC_LINK_TIMEOUT", "2s");
    }
};

} // namespace

INSTANTIATE_TEST_SUITE_P(, Links, testing::Values(Net::OPEN, Net::IPV6_ONLY, Net::FIREWALLED),
                         testing::PrintToStringParamName());

TEST_P(Links, ThatFallSilentFailTheCallsOnBothSides)
{
    Job job = job_over({1, 1, 2, 0});
    job.run([&](Rank &rank) {
        const Shape shape = {UCC_COLL_TYPE_ALLREDUCE, 2};
        check(rank, rank.world, shape);
        if (GetParam() == Net::FIREWALLED) { /* A stopped rank still counts as alive. */
            rank.poll_for(0.1);
            if (rank.id == 3)
                raise(SIGSTOP);
            else
                rank.poll_for(3);
            kill(rank.pid(3), SIGCONT);
            check(rank, rank.world, shape);
        }
        rank.poll_for(0.1); /* Until every connection is made. */
        rank.meet();
        if (rank.id == 3) {
            rank.cut_link();
            stamp(rank);
        }
        rank.meet();
        call_until_failure(rank, shape, Route::MACHINES);
        ASSERT_OK(rank.destroy_team(rank.world));
        if (rank.id != 3) {
            expect_named(rank, job, 3);
            Matrix().random(rank, rank.make_team({0, 1, 2}), 1);
        } else if (GetParam() != Net::OPEN) {
            rank.vanish(); /* Its goodbyes would wait for seconds. */
        }
    });
}
