/* The wait that sleeps, and the progress thread. */
#include "../harness/routes.h"
#include "../harness/threads.h"
#include "../harness/transfer.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

namespace
{

/* Of this process, all its threads. */
double cpu_seconds()
{
    timespec time{};
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

Job threaded(Job job)
{
    job.thread_mode = UCC_THREAD_MULTIPLE;
    return job;
}

} // namespace

ROUTED_SUITE(Waiting, EVERY_ROUTE);
AGAIN_WITH_PROGRESS_THREAD(Waiting, Route::DEFAULT, Route::MACHINES);

TEST_P(Waiting, EndsAtItsDeadlineAndLeavesTheRequestOpen)
{
    job_of(2).run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLREDUCE, 10}, rank.world);
        if (rank.id == 1)
            rank.meet();
        ASSERT_OK(call.start());
        if (rank.id == 0) {
            const double start = now();
            EXPECT_EQ(UCC_INPROGRESS, tutti_request_wait(call.request, 0));
            EXPECT_EQ(UCC_INPROGRESS, tutti_request_wait(call.request, 0.05));
            EXPECT_GE(now() - start, 0.05);
            rank.meet();
        }
        ASSERT_OK(tutti_request_wait(call.request, INFINITY));
        ASSERT_OK(call.finish(rank));
        EXPECT_TRUE(call.correct());
    });
}

/* A waiter that spun would use most of the time, even on a busy machine. */
TEST_P(Waiting, ForALateRankSleeps)
{
    job_of(4).run([](Rank &rank) {
        for (const size_t count : {1, 200000}) {
            Collective call({UCC_COLL_TYPE_ALLREDUCE, count}, rank.world);
            check(rank, rank.world, call.shape); /* Connecting takes CPU time too. */
            if (rank.id == 3)
                rank.meet(false);
            ASSERT_OK(call.start());
            if (rank.id != 3) {
                EXPECT_EQ(UCC_INPROGRESS, tutti_request_wait(call.request, 0.05));
                const double start = cpu_seconds();
                EXPECT_EQ(UCC_INPROGRESS, tutti_request_wait(call.request, 0.25));
                EXPECT_LT(cpu_seconds() - start, 0.025);
                rank.meet(false);
            }
            ASSERT_OK(tutti_request_wait(call.request, INFINITY));
            ASSERT_OK(call.finish(rank));
            EXPECT_TRUE(call.correct());
        }
    });
}

TEST_P(Waiting, GivesEveryCollectiveItsResultThoughRanksSleep)
{
    for (const unsigned ranks : {3, 10})
        job_of(ranks).run([](Rank &rank) {
            Random random(rank.seed), own(rank.seed + rank.id);
            for (unsigned i = 0; i < 48; i++) {
                Collective call(random_shape(random, all_collectives()[i % 16], rank.size,
                                             random_bytes(random, 500000)),
                                rank.world);
                rank.doing(call.shape.text());
                usleep(own.one_in(3) ? own.below(2000) : 0);
                ASSERT_OK(call.start());
                ASSERT_OK(tutti_request_wait(call.request, INFINITY));
                ASSERT_OK(call.finish(rank));
                EXPECT_TRUE(call.correct());
            }
        });
}

TEST(Wait, APollerSleepsWhereRanksOutnumberCores)
{
    Job job(2);
    job.before = [](unsigned) {
        cpu_set_t cpus;
        ASSERT_EQ(0, sched_getaffinity(0, sizeof(cpus), &cpus));
        for (int cpu = 0; CPU_COUNT(&cpus) > 1; cpu++)
            CPU_CLR(cpu, &cpus);
        ASSERT_EQ(0, sched_setaffinity(0, sizeof(cpus), &cpus));
    };
    job.run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_BARRIER}, rank.world);
        rusage     before{}, after{};
        if (rank.id == 1)
            rank.meet(false);
        ASSERT_OK(call.start());
        getrusage(RUSAGE_THREAD, &before);
        rank.doing("polling until it has slept ten times"); /* A yield is not counted. */
        while (rank.id == 0 && after.ru_nvcsw <= before.ru_nvcsw + 10) {
            ucc_context_progress(rank.context);
            getrusage(RUSAGE_THREAD, &after);
        }
        if (rank.id == 0)
            rank.meet(false);
        ASSERT_OK(call.finish(rank));
    });
}

TEST_P(Waiting, TheProgressThreadEndsCallsThatNobodyPolls)
{
    threaded(job_of(3)).run([](Rank &rank) {
        ASSERT_OK(tutti_context_start_thread(rank.context));
        ASSERT_OK(tutti_context_start_thread(rank.context));
        for (const size_t count : {1, 300000})
            for (const ucc_coll_type_t type : all_collectives()) {
                Collective       call({type, count}, rank.world);
                std::atomic<int> callbacks{0};
                call.args.mask |= count > 1 ? UCC_COLL_ARGS_FIELD_CB : 0;
                call.args.cb = {
                    [](void *calls, ucc_status_t) { ++*static_cast<std::atomic<int> *>(calls); },
                    &callbacks};
                ASSERT_OK(call.start());
                while (count > 1 ? !callbacks
                                 : __atomic_load_n(&call.request->status, __ATOMIC_ACQUIRE) > 0)
                    usleep(100);
                ASSERT_OK(call.finish(rank));
                EXPECT_TRUE(call.correct());
            }
        const double start = cpu_seconds();
        usleep(300000);
        EXPECT_LT(cpu_seconds() - start, 0.03);
    });
}

TEST_P(Waiting, ManyThreadsWaitAtOnceWithOrWithoutTheProgressThread)
{
    threaded(job_of(2)).run([](Rank &rank) {
        for (const bool with_thread : {false, true}) {
            if (with_thread) {
                ASSERT_OK(tutti_context_start_thread(rank.context));
            }
            in_threads(4, [&](unsigned tag) {
                Random own(mix(rank.id, tag));
                for (unsigned i = 0; i < 40; i++) {
                    const size_t bytes = size_t{1} << i % 19;
                    const bool   sends = (i + rank.id) % 2;
                    usleep(own.one_in(4) ? own.below(1500) : 0);
                    Transfer call = sends ? Transfer::send(rank, 1 - rank.id, tag, bytes, i)
                                          : Transfer::recv(rank, 1 - rank.id, tag, bytes);
                    ASSERT_OK(call.finish());
                    EXPECT_TRUE(sends || call.holds(1 - rank.id, bytes, i));
                }
            });
        }
    });
}
