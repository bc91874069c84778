/* Long seeded runs: chaos, which kills, stops, hurries, mismatches and cuts off ranks, and a soak.
 */
#include "../harness/routes.h"

#include <ucc/api/tutti_ext.h>

#include <malloc.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <deque>
#include <optional>

namespace
{

void signal_self_after(double seconds, int signal)
{
    sigevent   event{};
    itimerspec when{};
    timer_t    timer{};

    event.sigev_notify    = SIGEV_SIGNAL;
    event.sigev_signo     = signal;
    when.it_value.tv_nsec = static_cast<long>(seconds * 1e9);
    ASSERT_EQ(0, timer_create(CLOCK_MONOTONIC, &event, &timer));
    ASSERT_EQ(0, timer_settime(timer, 0, &when, nullptr));
}

/* A child sends both signals, in order. With timers, a stop discards a SIGCONT that is pending. */
void stop_self_after(double seconds)
{
    const pid_t self = getpid();
    if (fork() != 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (const int signal : {SIGSTOP, SIGCONT}) {
        usleep(static_cast<useconds_t>(1e6 * (signal == SIGSTOP ? seconds : seconds + 0.03)));
        if (getppid() == self)
            kill(self, signal);
    }
    _exit(0);
}

/* An outage that strikes one machine: all its traffic or that with one other, one way or both. */
class Storm
{
public:
    static constexpr double LINK_TIMEOUT = 2;

    Storm(Random &random, unsigned ranks)
    {
        const unsigned count = 2 + random.below(std::min(ranks, 4U) - 1);
        for (const unsigned place : random.order(ranks))
            machines.push_back(place < count ? place : random.below(count));
        struck = random.below(count);
        other  = random.one_in(2) ? Drop::ANY : (struck + 1 + random.below(count - 1)) % count;
        outage = outage_between(struck, other, random.one_in(6) ? "meta length > 1000" : "");
        if (random.one_in(3))
            outage.erase(outage.begin() + static_cast<int>(random.below(2)));
        is_long = random.one_in(2);
        seconds = LINK_TIMEOUT * 1e-2 *
                  static_cast<double>(is_long ? 100 + random.below(200) : 1 + random.below(60));
    }

    /* A busy machine may be seconds late in ending a short one. */
    double link_timeout() const { return is_long ? LINK_TIMEOUT : 10 * LINK_TIMEOUT; }

    /* Whether it may cost a team of these ranks its connections. */
    bool parts(const Members &members) const
    {
        bool inside = false, outside = false;
        for (const unsigned member : members) {
            inside |= machines[member] == struck;
            outside |= other == Drop::ANY ? machines[member] != struck : machines[member] == other;
        }
        return inside && outside;
    }

    std::vector<unsigned> machines;
    unsigned              struck, other;
    Outage                outage;
    bool                  is_long; /* Than the timeout. */
    double                seconds;
};

/* One run. Every rank draws the same story, and plays its own part in it. */
class Chaos
{
public:
    Chaos(uint64_t seed, bool stormy) : random(seed), stormy(stormy) {}

    Random         random;
    const bool     stormy;
    const unsigned ranks = 2 + random.below(random.one_in(8) ? 9 : 4);
    const Route    route =
        stormy ? Route::MACHINES : static_cast<Route>(random.below(random.one_in(4) ? 4 : 3));
    const unsigned victim = random.below(ranks);
    const bool     kills  = random.one_in(stormy ? 5 : 2);
    /* Within a write to a peer's queue. */
    const bool crashes = kills && random.one_in(3) && route != Route::MACHINES;
    /* UCX's queue then jams, as it may at any kill, and that fails every team on it. */
    const bool                 jams  = kills && route == Route::UCP;
    const std::optional<Storm> storm = stormy ? std::optional(Storm(random, ranks)) : std::nullopt;

    void play(Rank &rank)
    {
        const uint64_t kill_step = random.below(STEPS), stop_step = random.below(STEPS);
        const unsigned sleeper     = random.below(ranks);
        const double   delay       = ldexp(1e-6 * static_cast<double>(5 + random.below(5)),
                                           static_cast<int>(random.below(10)));
        const uint64_t storm_step  = stormy ? random.below(STEPS) : STEPS;
        pid_t          storm_timer = 0;

        ASSERT_OK(rank.open_context());
        rank.meet();
        for (unsigned step = 0; step < STEPS; step++) {
            if (storm && rank.id == (victim + 1) % ranks && step == storm_step)
                storm_timer = rank.net().begin(storm->outage, storm->seconds);
            if (kills && rank.id == victim && step == kill_step)
                crashes ? crash(rank) : signal_self_after(delay, SIGKILL);
            if (rank.id == sleeper && step == stop_step)
                stop_self_after(delay / 2);
            step < 2 || random.one_in(10) ? make_team(rank) : call(rank);
            /* An abort closes a connection that holds its messages for a second. */
            if (random.one_in(2 * STEPS) && (!storm || storm->is_long))
                abort_team();
        }
        if (kills && rank.id == victim)
            raise(SIGKILL);
        finish_calls(rank);

        const Members survivors = survivors_beside(rank);
        rank.doing("going on with the survivors");
        if (Team first; jams) /* It fails if some rank had yet to hear of the death. */
            rank.try_team(rank.by_map(survivors), &first);
        const Team last = rank.make_team(survivors);
        for (const size_t count : {3, 70000})
            check(rank, last, {UCC_COLL_TYPE_ALLREDUCE, count});
        if (storm) { /* The cut-off side comes back, and what it has to say arrives. */
            while (storm_timer && waitpid(storm_timer, nullptr, WNOHANG) == 0)
                rank.poll_for(0.01);
            rank.meet();
            rank.poll_for(storm->is_long && random.one_in(3) ? 2 : 0);
            check(rank, last, {UCC_COLL_TYPE_ALLTOALL, 3000});
        }
        rank.meet();
        rank.close();
        EXPECT_TRUE(shared_segments().inodes.empty());
    }

private:
    static constexpr unsigned STEPS = 40;

    struct Cast {
        Members members;
        bool    doomed;
        bool    spoilt[3] =
            {};    /* A call with this tag, or none, may have failed on some ranks only. */
        Team team; /* Its size is zero where this rank is not in it, or could not make it. */
    };
    struct Call {
        Call(const Shape &shape, const Team &team, bool may_fail)
            : collective(shape, team, memory_for(shape), memory_for(shape)), may_fail(may_fail)
        {
        }
        static Allocator &memory_for(const Shape &shape)
        {
            return shape.seed % 3 ? host_memory : mappable_memory;
        }
        Collective collective;
        bool       may_fail;
    };

    bool parted(const Members &members) const
    {
        return storm && storm->is_long && storm->parts(members);
    }

    /* After a long outage, the struck machine goes on by itself. */
    Members survivors_beside(const Rank &rank) const
    {
        const auto struck = [&](unsigned id) {
            return storm && storm->is_long && storm->machines[id] == storm->struck;
        };
        Members survivors;
        for (unsigned id = 0; id < ranks; id++) {
            if (!(kills && id == victim) && struck(id) == struck(rank.id))
                survivors.push_back(id);
        }
        return survivors;
    }

    void crash(const Rank &rank) const
    {
        ucc_coll_args_t args = {UCC_COLL_ARGS_FIELD_TAG, UCC_COLL_TYPE_BCAST};
        if (!casts.empty() && casts[0].team.size) {
            args.tag      = 2;
            args.root     = casts[0].team.rank;
            args.src.info = {mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 64,
                             UCC_DT_INT8, UCC_MEMORY_TYPE_HOST};
            prctl(PR_SET_DUMPABLE, 0);
            signal(SIGSEGV, SIG_DFL);
            rank.call(casts[0].team, args);
        }
        raise(SIGKILL);
    }

    void make_team(Rank &rank)
    {
        Members members = random.order(ranks);
        members.resize(casts.empty() ? ranks : 2 + random.below(ranks - 1));
        const auto has = [&](unsigned id) {
            return std::count(members.begin(), members.end(), id);
        };
        Cast &cast =
            casts.emplace_back(Cast{members, jams || (kills && has(victim)) || parted(members)});

        rank.doing("making team " + std::to_string(casts.size()));
        if (has(rank.id)) {
            const ucc_status_t status = rank.try_team(rank.by_map(members), &cast.team);
            ASSERT_TRUE(status == UCC_OK || cast.doomed) << status;
        }
    }

    void call(const Rank &rank)
    {
        Cast          &cast = casts[random.below(casts.size())];
        const unsigned size = cast.members.size();
        const auto     type = all_collectives()[random.below(all_collectives().size())];
        const size_t   bytes =
            random.one_in(40) ? (2 << 20) + random.below(4 << 20) : random_bytes(random, 1 << 20);
        const Shape    usual = random_shape(random, type, size, bytes);
        const Shape    other = disagreeing_shape(random, usual, size);
        const uint64_t odd   = random.below(12UL * size); /* Mostly nobody. */
        const bool     waits = random.one_in(2);
        const uint64_t hasty = random.below(12UL * size), tag = random.below(12);
        const double   timeout = ldexp(1e-4, static_cast<int>(random.below(8)));

        bool &spoilt = cast.spoilt[std::min<uint64_t>(tag, 2)];
        spoilt |= odd < size || hasty < size;
        if (cast.team.size) {
            Call &call = calls.emplace_back(cast.team.rank == odd ? other : usual, cast.team,
                                            cast.doomed || spoilt);
            ucc_coll_args_t &args = call.collective.args;
            args.mask |= tag < 2 ? UCC_COLL_ARGS_FIELD_TAG : 0;
            args.tag = tag;
            args.flags |= cast.team.rank == hasty ? UCC_COLL_ARGS_FLAG_TIMEOUT : 0;
            args.timeout              = timeout;
            const ucc_status_t status = call.collective.start();
            ASSERT_TRUE(status == UCC_OK || cast.doomed) << status;
            if (status != UCC_OK)
                calls.pop_back();
        }
        if (waits)
            finish_calls(rank);
    }

    void abort_team()
    {
        Cast          &cast  = casts[random.below(casts.size())];
        const uint64_t first = random.below(cast.members.size());

        cast.doomed = true;
        for (Call &call : calls)
            call.may_fail |= call.collective.team.handle == cast.team.handle;
        if (cast.team.size && cast.team.rank == first) {
            ASSERT_OK(tutti_team_abort(cast.team.handle, "chaos"));
        }
    }

    void finish_calls(const Rank &rank)
    {
        for (; !calls.empty(); calls.pop_front()) {
            Collective &collective = calls.front().collective;
            rank.doing(collective.shape.text());
            const ucc_status_t status = collective.finish(rank);
            ASSERT_TRUE(status == UCC_OK || calls.front().may_fail) << status;
            ASSERT_TRUE(collective.sound(status));
        }
    }

    std::deque<Cast> casts;
    std::deque<Call> calls;
};

struct Footprint {
    size_t heap_bytes  = mallinfo2().uordblks + mallinfo2().hblkhd;
    size_t descriptors = open_descriptors();
    size_t mapped_kib  = std::stoul(read_file("/proc/self/statm")) * (getpagesize() / 1024);
};

/* UCX makes a pool for each size of message, when one first comes before its receive. */
void receive_early(Rank &rank)
{
    for (unsigned late = 0; late < rank.size; late++) {
        if (rank.id == late)
            rank.poll_for(0.05);
        Team team = rank.make_team(rank.everyone());
        for (const size_t count : {2, 20}) { /* It copies only what fits its queue. */
            Collective call({UCC_COLL_TYPE_ALLREDUCE, count}, team);
            if (rank.id == late)
                rank.poll_for(0.05);
            ASSERT_OK(call.run(rank));
        }
        ASSERT_OK(rank.destroy_team(team));
    }
}

/* A destroyed team is freed once its peers have left it, at a tick of the watch. */
Footprint settled_footprint(Rank &rank)
{
    rank.meet();
    rank.poll_for(0.05);
    rank.poll();
    const Footprint footprint;
    rank.meet(false);
    return footprint;
}

void run_chaos(bool stormy, uint64_t default_runs)
{
    const uint64_t first = test_setting("TUTTI_TEST_FIRST_RUN", 0);

    for (uint64_t run = first; run < first + test_setting("TUTTI_TEST_RUNS", default_runs); run++) {
        Chaos chaos(mix(Job(1).seed, run), stormy);
        Job   job = job_on(chaos.route == Route::MACHINES && !can_make_machines() ? Route::UCP
                                                                                  : chaos.route,
                         chaos.ranks);
        job.env("TUTTI_TEST_FIRST_RUN", std::to_string(run)); /* So that a failure shows it. */
        job.env("UCC_LATE_WARNING", "3s").may_print = true;
        if (chaos.kills)
            job.dying = {chaos.victim};
        if (chaos.storm)
            job.env("UCC_LINK_TIMEOUT", std::to_string(chaos.storm->link_timeout())).machines =
                chaos.storm->machines;
        job.run_bare([&](Rank &rank) { chaos.play(rank); });
    }
}

} // namespace

TEST(Endurance, ChaosLeavesNoHangWrongResultOrLeftover)
{
    run_chaos(false, 30);
}

TEST(Endurance, ChaosWithOutagesFailsOnlyTheTeamsThatALongOneParts)
{
    if (!can_make_machines())
        GTEST_SKIP() << "making network namespaces takes root";
    run_chaos(true, 8);
}

ROUTED_SUITE(UnsanitizedSoak, Route::DEFAULT, Route::UCP);

/* A round makes a team, runs a hundred collectives on it and on the world, and destroys it. */
TEST_P(UnsanitizedSoak, HoldsMemoryAndDescriptorsFlat)
{
    const uint64_t rounds = test_setting("TUTTI_TEST_SOAK_ROUNDS", 600);
    Job            job    = job_of(2);

    job.deadline += static_cast<double>(rounds) / 20;
    job.run([&](Rank &rank) {
        Random                 random(rank.seed);
        std::deque<Collective> calls;
        Footprint              early;

        for (unsigned i = 0; i < 401; i++) {
            const size_t bytes = random_bytes(random, i % 40 ? 1 << 10 : 300 << 10);
            calls.emplace_back(random_shape(random, all_collectives()[i % 16], rank.size, bytes),
                               rank.world);
        }
        receive_early(rank);
        for (uint64_t round = 0; round < rounds; round++) {
            Team team = rank.make_team(rank.everyone());
            for (unsigned i = 0; i < 100; i++) {
                Collective &call    = calls[(round * 100 + i) % calls.size()];
                const bool  checked = random.one_in(100);
                if (checked)
                    call.refill(round);
                ASSERT_OK(rank.call(i % 2 ? team : rank.world, call.args));
                ASSERT_TRUE(!checked || call.correct()) << call.correct().message();
            }
            ASSERT_OK(rank.destroy_team(team));
            if (round == std::min(rounds / 3, UINT64_C(2000)))
                early = settled_footprint(rank);
        }
        const Footprint late = settled_footprint(rank);
        EXPECT_LE(late.heap_bytes, early.heap_bytes + (8 << 10));
        EXPECT_LE(late.descriptors, early.descriptors + 2);
        EXPECT_LE(late.mapped_kib, early.mapped_kib + 1024);
    });
}
