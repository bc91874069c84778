/* What the tests of faults share: ways to die, and what the survivors should see. */
#include "faults.h"

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

void stamp(const Rank &rank)
{
    rank.word(DIED_AT_MICROSECONDS) = static_cast<int64_t>(now() * 1e6);
}

void prepare_to_die(const Rank &rank)
{
    const rlimit no_core = {0, 0};

    setrlimit(RLIMIT_CORE, &no_core);
    signal(SIGSEGV, SIG_DFL);
    stamp(rank);
}

void die(const Rank &rank, Death death)
{
    prepare_to_die(rank);
    if (death == Death::EXIT)
        rank.vanish();
    raise(death == Death::KILL ? SIGKILL : SIGSEGV);
}

void die_but_leave_a_child(const Rank &rank)
{
    if (fork() == 0) {
        for (const double end = now() + 12; !rank.word(RELEASED) && now() < end;)
            usleep(1000);
        _exit(0);
    }
    die(rank);
}

void expect_noticed_in_time(const Rank &rank, Route route)
{
    EXPECT_LT(now() - static_cast<double>(rank.word(DIED_AT_MICROSECONDS)) * 1e-6,
              route == Route::MACHINES ? 10 : 1);
}

void expect_named(const Rank &rank, const Job &job, unsigned victim)
{
    char host[65] = "";
    gethostname(host, sizeof(host) - 1);
    EXPECT_TRUE(mentions(
        rank.said(),
        {"died", "rank " + std::to_string(victim), "pid " + std::to_string(rank.pid(victim)),
         "host " +
             (job.machines.empty() ? host : "machine" + std::to_string(job.machines[victim]))}));
}

void call_until_failure(Rank &rank, const Shape &shape, Route route)
{
    Collective   call(shape, rank.world);
    ucc_status_t status = UCC_OK;

    rank.doing(shape.text());
    for (uint64_t round = 0; status == UCC_OK; round++) {
        call.refill(round);
        ASSERT_TRUE(call.sound(status = call.run(rank)));
    }
    expect_noticed_in_time(rank, route);
    const std::string at_the_end = call.snapshot();
    rank.meet();
    rank.poll_for(0.01);
    EXPECT_TRUE(at_the_end == call.snapshot()) << "a write came after the request had ended";
}

Members all_but(const Rank &rank, unsigned victim)
{
    Members members = rank.everyone();
    members.erase(members.begin() + victim);
    return members;
}

void set_timeout(ucc_coll_args_t &args, double seconds)
{
    args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
    args.timeout = seconds;
}

void stop_within(Rank &rank, Collective &call)
{
    ASSERT_OK(call.start());
    raise(SIGSTOP);
    EXPECT_TRUE(call.sound(call.finish(rank)));
    rank.meet();
}

void await_stop(const Rank &rank, unsigned peer)
{
    while (!mentions(read_file("/proc/" + std::to_string(rank.pid(peer)) + "/stat"), {") T "}))
        rank.poll();
}
