/* The ways to make and post a request: persistence, callbacks, tags, active sets and threads. */
#include "../harness/routes.h"

#include <ucc/api/tutti_ext.h>

#include <unistd.h>

#include <cstring>
#include <deque>

namespace
{

/* Counts a request's callbacks. */
struct Calls {
    std::atomic<unsigned>     count{0};
    std::atomic<ucc_status_t> status{UCC_INPROGRESS};

    void watch(ucc_coll_args_t &args)
    {
        args.mask |= UCC_COLL_ARGS_FIELD_CB;
        args.cb = {[](void *calls, ucc_status_t status) {
                       static_cast<Calls *>(calls)->status = status;
                       static_cast<Calls *>(calls)->count++;
                   },
                   this};
    }
};

void set_tag(ucc_coll_args_t &args, unsigned tag)
{
    args.mask |= UCC_COLL_ARGS_FIELD_TAG;
    args.tag = tag;
}

Team unordered_team(Rank &rank)
{
    ucc_team_params_t params = rank.by_map(rank.everyone());
    params.mask |= UCC_TEAM_PARAM_FIELD_ORDERING;
    params.ordering = UCC_COLLECTIVE_INIT_AND_POST_UNORDERED;
    return rank.make_team(params);
}

/* Starts a call among the ranks start + i * stride, if this rank is one of them. */
void start_among(std::deque<Collective> &calls, const Rank &rank, const Shape &shape, int start,
                 int stride, unsigned size, unsigned tag)
{
    for (int place = 0; place < static_cast<int>(size); place++) {
        if (start + place * stride != static_cast<int>(rank.id))
            continue;
        Collective &call =
            calls.emplace_back(shape, Team{rank.world.handle, static_cast<unsigned>(place), size});
        call.args.mask |= UCC_COLL_ARGS_FIELD_ACTIVE_SET;
        call.args.active_set = {static_cast<uint64_t>(start), stride, size};
        call.args.root = start + static_cast<int>(shape.root) * stride; /* A rank of the team. */
        set_tag(call.args, tag);
        ASSERT_OK(call.start());
    }
}

void finish_all(const Rank &rank, std::deque<Collective> &calls)
{
    for (Collective &call : calls) {
        rank.doing(call.shape.text());
        ASSERT_OK(call.finish(rank));
        EXPECT_TRUE(call.correct());
    }
    calls.clear();
}

} // namespace

ROUTED_SUITE(Requests, EVERY_ROUTE);

TEST_P(Requests, InitAndPostStartsEveryCollective)
{
    job_of(3).run([](Rank &rank) {
        for (const ucc_coll_type_t type : all_collectives()) {
            Collective call({type, 100}, rank.world);
            ASSERT_OK(ucc_collective_init_and_post(&call.args, &call.request, rank.world.handle));
            ASSERT_OK(call.finish(rank));
            EXPECT_TRUE(call.correct());
        }
    });
}

TEST_P(Requests, PersistentOnesTakeNewDataAndCallBackAtEachPost)
{
    job_of(3).run([](Rank &rank) {
        Random random(rank.seed);
        for (const size_t bytes : {0, 24, 100000})
            for (const ucc_coll_type_t type : all_collectives()) {
                Collective call(random_shape(random, type, rank.size, bytes), rank.world);
                Calls      calls;
                rank.doing(call.shape.text());
                call.args.flags |= UCC_COLL_ARGS_FLAG_PERSISTENT;
                calls.watch(call.args);
                ASSERT_OK(ucc_collective_init(&call.args, &call.request, rank.world.handle));
                EXPECT_EQ(UCC_OPERATION_INITIALIZED, ucc_collective_test(call.request));
                for (unsigned post = 1; post <= 3; post++) {
                    call.refill(post);
                    ASSERT_OK(call.start());
                    ASSERT_OK(call.finish(rank));
                    EXPECT_TRUE(call.correct());
                    EXPECT_EQ(post, calls.count);
                    EXPECT_OK(calls.status);
                }
            }
    });
}

TEST_P(Requests, MatchInTheOrderOfTheirPostsNotOfTheirInits)
{
    job_of(3).run([](Rank &rank) {
        std::deque<Collective> calls;
        for (const ucc_coll_type_t type : all_collectives())
            calls.emplace_back(Shape{type, 77}, rank.world);
        for (const unsigned i : Random(rank.id).order(calls.size())) {
            ucc_coll_args_t args = calls[i].args;
            ASSERT_OK(ucc_collective_init(&args, &calls[i].request, rank.world.handle));
            memset(&args, 0xff, sizeof(args)); /* The library has its own copy. */
        }
        for (Collective &call : calls)
            ASSERT_OK(call.start());
        finish_all(rank, calls);
    });
}

TEST_P(Requests, CallBackOnceWhenTheyEndWithinPostAndWhenTheyFail)
{
    job_of(2).run([](Rank &rank) {
        Collective alone({UCC_COLL_TYPE_ALLREDUCE, 5}, rank.make_team({rank.id}));
        Collective odd({UCC_COLL_TYPE_ALLREDUCE, 5 + rank.id}, rank.world);
        Collective empty({UCC_COLL_TYPE_ALLREDUCE, 0}, rank.world);
        Calls      alone_calls, odd_calls, empty_calls;

        empty_calls.watch(empty.args);
        ASSERT_OK(empty.run(rank));
        alone_calls.watch(alone.args);
        odd_calls.watch(odd.args);
        ASSERT_OK(alone.start());
        EXPECT_OK(ucc_collective_test(alone.request));
        ASSERT_OK(odd.start());
        const ucc_status_t status = odd.finish(rank);
        rank.poll_for(0.01);
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, status);
        EXPECT_EQ(status, odd_calls.status);
        EXPECT_EQ(1, odd_calls.count);
        EXPECT_EQ(1, alone_calls.count);
        EXPECT_EQ(1, empty_calls.count);
        EXPECT_OK(alone_calls.status);
        rank.said();
    });
}

TEST_P(Requests, ACallbackMayFinalizeItsRequestPostAnotherAndProgress)
{
    struct Chain {
        Rank      &rank;
        Collective call;
        unsigned   left = 200;

        void next()
        {
            call.refill(left);
            ASSERT_OK(call.start());
        }
        static void ended(void *data, ucc_status_t status)
        {
            Chain &chain = *static_cast<Chain *>(data);
            ASSERT_OK(status);
            EXPECT_TRUE(chain.call.correct());
            ASSERT_OK(ucc_collective_finalize(std::exchange(chain.call.request, nullptr)));
            ucc_context_progress(chain.rank.context);
            if (--chain.left)
                chain.next();
        }
    };
    for (const ucc_thread_mode_t mode : {UCC_THREAD_SINGLE, UCC_THREAD_MULTIPLE}) {
        Job job         = job_of(2);
        job.thread_mode = mode;
        job.run([](Rank &rank) {
            Chain chain = {rank, {{UCC_COLL_TYPE_ALLREDUCE, 3}, rank.world}};
            chain.call.args.mask |= UCC_COLL_ARGS_FIELD_CB;
            chain.call.args.cb = {Chain::ended, &chain};
            for (chain.next(); chain.left;)
                rank.poll();
        });
    }
}

/* The library is still at work in the context when the callback returns. */
TEST(Request, ACallbackMayDestroyItsTeamButNotItsContext)
{
    for (const bool by_thread : {false, true}) {
        Job job(2);
        job.thread_mode = by_thread ? UCC_THREAD_MULTIPLE : UCC_THREAD_SINGLE;
        job.run([&](Rank &rank) {
            Collective call({UCC_COLL_TYPE_ALLREDUCE, 3}, rank.world);
            call.args.mask |= UCC_COLL_ARGS_FIELD_CB;
            call.args.cb.data = &rank;
            call.args.cb.cb   = [](void *data, ucc_status_t) {
                Rank &self = *static_cast<Rank *>(data);
                EXPECT_OK(self.destroy_team(self.world));
                EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_context_destroy(self.context));
                EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_finalize(self.lib));
                self.word(self.id) = 1;
            };
            if (by_thread) {
                ASSERT_OK(tutti_context_start_thread(rank.context));
            }
            ASSERT_OK(call.start());
            while (!rank.word(rank.id))
                by_thread ? static_cast<void>(usleep(100)) : rank.poll();
            EXPECT_TRUE(mentions(rank.said(), {"ucc_context_destroy", "ucc_finalize", "callback"}));
            rank.meet();
            rank.close();
            ASSERT_OK(call.finish(rank));
            EXPECT_TRUE(call.correct());
        });
    }
}

TEST_P(Requests, OnAnUnorderedTeamMatchByTag)
{
    job_of(3).run([](Rank &rank) {
        const Team             team = unordered_team(rank);
        std::deque<Collective> calls;

        for (unsigned round = 0; round < 2; round++) {
            for (const unsigned i : Random(rank.seed + rank.id + round).order(32)) {
                Random       random(mix(rank.seed + round, i));
                const size_t bytes = random_bytes(random, 200000);
                calls.emplace_back(
                    random_shape(random, all_collectives()[i % 16], team.size, bytes), team);
                set_tag(calls.back().args, i * 2114); /* From 0 to the highest that there is. */
                ASSERT_OK(calls.back().start());
            }
            finish_all(rank, calls);
        }
    });
}

TEST_P(Requests, TaggedAllgathersFromSeveralThreadsGetTheirOwnDataAndOneCallback)
{
    Job job         = job_of(3);
    job.thread_mode = UCC_THREAD_MULTIPLE;
    job.run([](Rank &rank) {
        const Team        team = unordered_team(rank);
        const Members     tags = Random(rank.id).order(24);
        std::deque<Calls> callbacks(tags.size());

        in_threads(3, [&](unsigned thread) {
            std::deque<Collective> calls;
            for (size_t i = thread; i < tags.size(); i += 3) {
                const size_t tag = tags[i];
                calls.emplace_back(Shape{UCC_COLL_TYPE_ALLGATHER, 1 + tag * tag * tag, UCC_DT_INT32,
                                         UCC_OP_SUM, 0, false, tag},
                                   team);
                set_tag(calls.back().args, tag);
                callbacks[tag].watch(calls.back().args);
                ASSERT_OK(calls.back().start());
            }
            for (Collective &call : calls) {
                ASSERT_OK(call.finish(rank));
                EXPECT_TRUE(call.correct());
            }
        });
        for (const Calls &calls : callbacks)
            EXPECT_EQ(1, calls.count);
    });
}

TEST_P(Requests, ThreadsMakeUseAndDestroyTeamsOfOneContextAtOnce)
{
    Job job         = job_of(2);
    job.thread_mode = UCC_THREAD_MULTIPLE;
    job.run([](Rank &rank) {
        std::vector<ucc_team_params_t> params;
        for (unsigned thread = 0; thread < 3; thread++)
            params.push_back(rank.by_oob(rank.everyone()));

        in_threads(params.size(), [&](unsigned thread) {
            for (unsigned round = 0; round < 3; round++) {
                Random random(mix(rank.seed + round, thread));
                Team   team;
                ASSERT_OK(ucc_team_create_post(&rank.context, 1, &params[thread], &team.handle));
                ASSERT_OK(rank.wait_team(&team));
                for (const ucc_coll_type_t type : all_collectives()) {
                    const size_t bytes = random_bytes(random, 300000);
                    Collective   call(random_shape(random, type, team.size, bytes), team);
                    ASSERT_OK(call.start());
                    ASSERT_OK(call.finish(rank));
                    EXPECT_TRUE(call.correct());
                }
                while (ucc_team_destroy(team.handle) == UCC_INPROGRESS)
                    rank.poll();
            }
        });
    });
}

TEST(Request, FunneledModeServesAThreadThatIsNotTheFirst)
{
    Job job(2);
    job.thread_mode = UCC_THREAD_FUNNELED;
    job.run_bare([](Rank &rank) {
        in_threads(1, [&](unsigned) {
            ucc_lib_attr_t attr = {UCC_LIB_ATTR_FIELD_THREAD_MODE};
            rank.open();
            ASSERT_OK(ucc_lib_get_attr(rank.lib, &attr));
            EXPECT_GE(attr.thread_mode, UCC_THREAD_FUNNELED);
            Matrix().random(rank, rank.world, 2);
            rank.close();
        });
    });
}

/* PyTorch's send and receive are bcasts in a set of two. */
TEST_P(Requests, ActiveSetsOfTwoCarryMessagesInAnyOrder)
{
    job_of(4).run([](Rank &rank) {
        std::deque<Collective> calls;
        for (const unsigned i : Random(rank.id).order(32)) {
            const int from = static_cast<int>(i % 4), to = static_cast<int>(i / 4 % 4);
            Shape     shape = {UCC_COLL_TYPE_BCAST, i < 16 ? 3U : 40000U};
            shape.seed      = i;
            if (from != to)
                start_among(calls, rank, shape, from, to - from, 2, i / 16);
        }
        check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, 10});
        finish_all(rank, calls);

        for (uint64_t i = 0; i < 20; i++) /* With one tag, they arrive in order. */
            start_among(
                calls, rank,
                {UCC_COLL_TYPE_BCAST, i % 3 ? i : 30000, UCC_DT_INT32, UCC_OP_SUM, 0, false, i}, 3,
                -3, 2, 5);
        finish_all(rank, calls);
    });
}

TEST_P(Requests, ActiveSetsRunEveryCollectiveAmongTheirRanksOnly)
{
    job_of(5).run([](Rank &rank) {
        Random                 random(rank.seed);
        std::deque<Collective> calls;
        for (const ucc_coll_type_t type : all_collectives()) {
            start_among(calls, rank, random_shape(random, type, 3, 300), 0, 2, 3, 1);
            start_among(calls, rank, random_shape(random, type, 4, 70000), 4, -1, 4, 1);
            start_among(calls, rank, random_shape(random, type, 1, 8), 2, 1, 1, 1);
            finish_all(rank, calls);
        }
    });
}

TEST(Advance, SaysWhetherACallHasMoved)
{
    Job(2).run([](Rank &rank) {
        Collective call({UCC_COLL_TYPE_ALLREDUCE, 2}, rank.world);
        if (rank.id == 0) {
            ASSERT_OK(call.start());
            EXPECT_FALSE(tutti_context_advance(rank.context));
        }
        rank.meet(false);
        EXPECT_TRUE(rank.id == 0 || call.run(rank) == UCC_OK);
        rank.meet(false);
        EXPECT_EQ(rank.id == 0, tutti_context_advance(rank.context));
        EXPECT_TRUE(rank.id == 1 || ucc_collective_test(call.request) == UCC_OK);
        EXPECT_FALSE(tutti_context_advance(nullptr));
    });
}
