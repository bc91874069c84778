/* A rank forks, as a data loader does. */
#include "../harness/faults.h"
#include "../harness/threads.h"

#include <ucc/api/tutti_ext.h>

#include <sys/wait.h>
#include <unistd.h>

ROUTED_SUITE(Fork, EVERY_ROUTE);
AGAIN_WITH_PROGRESS_THREAD(Fork, Route::DEFAULT);

TEST_P(Fork, WorkersReadTheBuffersAndExitWhileTheRanksGoOn)
{
    job_of(2).run([](Rank &rank) {
        for (const bool tidy : {false, true}) {
            Collective call({UCC_COLL_TYPE_ALLREDUCE, 300000}, rank.world);
            int        status = -1;
            ASSERT_OK(call.run(rank));

            const pid_t worker = fork();
            if (worker == 0) {
                const bool right = call.correct();
                if (tidy) /* As an interpreter does that runs its destructors. */
                    rank.close();
                _exit(right ? 0 : 1);
            }
            Matrix().random(rank, rank.world, 1);
            ASSERT_EQ(worker, waitpid(worker, &status, 0));
            EXPECT_EQ(0, status);
            rank.meet();
            rank.poll_for(0.1);
            Matrix().at_size(rank, rank.world, 300000);
        }
    });
}

/* The thread that holds the context's lock does not exist in the worker. */
TEST(ForkWithThreads, AWorkerMayFinalizeRequestsThoughAnotherThreadWasPolling)
{
    Job job(1);
    job.thread_mode = UCC_THREAD_MULTIPLE;
    job.run([](Rank &rank) {
        ucc_coll_args_t args    = BARRIER;
        ucc_coll_req_h  request = nullptr;
        ASSERT_OK(ucc_collective_init_and_post(&args, &request, rank.world.handle));
        in_threads(2, [&](unsigned thread) {
            while (thread == 1 && !rank.word(RELEASED))
                tutti_context_advance(rank.context);
            for (unsigned i = 0; thread == 0 && i < 20; i++) {
                int         status = -1;
                const pid_t worker = fork();
                if (worker == 0) {
                    alarm(10);
                    _exit(ucc_collective_finalize(request) != UCC_OK);
                }
                ASSERT_EQ(worker, waitpid(worker, &status, 0));
                ASSERT_EQ(0, status);
            }
            rank.word(RELEASED) = 1;
        });
        ASSERT_OK(ucc_collective_finalize(request));
    });
}

TEST_P(Fork, AWorkerDoesNotHideItsParentsDeath)
{
    Job job   = job_of(2);
    job.dying = {1};
    job.run([&](Rank &rank) {
        check(rank, rank.world, {UCC_COLL_TYPE_BARRIER});
        rank.poll_for(0.1); /* Until every connection is made. */
        rank.meet();
        if (rank.id == 1)
            die_but_leave_a_child(rank);
        EXPECT_EQ(UCC_ERR_IO_ERROR, rank.call(rank.world, BARRIER));
        expect_noticed_in_time(rank, GetParam());
        rank.word(RELEASED) = 1;
        expect_named(rank, job, 1);
    });
}
