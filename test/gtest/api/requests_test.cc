/* The ways to make and post a request: persistence, callbacks, tags, active sets, threads and
 * users' datatypes. */
#include "../harness/routes.h"

#include <ucc/api/tutti_ext.h>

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

/* A user's type that packs: its elements are the 32-bit words at even places. */
struct EveryOther {
    char  *buffer;
    size_t count;

    static inline std::atomic<int> open_states{0};

    char &byte(size_t offset) const { return buffer[offset / 4 * 8 + offset % 4]; }

    static ucc_datatype_t create()
    {
        ucc_generic_dt_ops_t ops{};
        ucc_datatype_t       datatype = 0;

        ops.start_pack = [](void *, const void *buffer, size_t count) -> void * {
            open_states++;
            return new EveryOther{static_cast<char *>(const_cast<void *>(buffer)), count};
        };
        ops.start_unpack = [](void *, void *buffer, size_t count) -> void * {
            open_states++;
            return new EveryOther{static_cast<char *>(buffer), count};
        };
        ops.packed_size = [](void *state) { return static_cast<EveryOther *>(state)->count * 4; };
        ops.pack        = [](void *state, size_t offset, void *to, size_t room) {
            const auto  &self  = *static_cast<EveryOther *>(state);
            const size_t bytes = std::min({room, self.count * 4 - offset, size_t{1001}});
            for (size_t i = 0; i < bytes; i++)
                static_cast<char *>(to)[i] = self.byte(offset + i);
            return bytes;
        };
        ops.unpack = [](void *state, size_t offset, const void *from, size_t bytes) {
            for (size_t i = 0; i < bytes; i++)
                static_cast<EveryOther *>(state)->byte(offset + i) =
                    static_cast<const char *>(from)[i];
            return UCC_OK;
        };
        ops.finish = [](void *state) {
            open_states--;
            delete static_cast<EveryOther *>(state);
        };
        EXPECT_OK(ucc_dt_create_generic(&ops, nullptr, &datatype));
        return datatype;
    }
};

/* Stands in for one side of an int32 collective, with a gap after each element. */
class SpreadSide
{
public:
    SpreadSide(ucc_coll_buffer_info_t &info, ucc_coll_buffer_info_v_t &info_v, bool vector,
               unsigned ranks, ucc_datatype_t datatype)
        : dense(static_cast<int32_t *>(info.buffer))
    {
        size_t count = vector || !dense ? 0 : info.count;
        for (unsigned i = 0; i < ranks && vector && dense; i++)
            count = std::max(count, info_v.counts[i] +
                                        (info_v.displacements ? info_v.displacements[i] : count));
        spread.assign(2 * count, GAP);
        for (size_t i = 0; i < count; i++)
            spread[2 * i] = dense[i];
        info.buffer                                = spread.data();
        (vector ? info_v.datatype : info.datatype) = datatype;
    }

    void copy_back() const
    {
        for (size_t i = 0; i < spread.size() / 2; i++) {
            dense[i] = spread[2 * i];
            ASSERT_EQ(GAP, spread[2 * i + 1]);
        }
    }

private:
    static constexpr int32_t GAP = 0x5eed;
    int32_t                 *dense;
    std::vector<int32_t>     spread;
};

/* A user's contiguous type that adds as uint64 does. */
ucc_datatype_t create_adder()
{
    ucc_generic_dt_ops_t ops{};
    ucc_datatype_t       datatype = 0;

    ops.mask        = UCC_GENERIC_DT_OPS_FIELD_FLAGS;
    ops.flags       = UCC_GENERIC_DT_OPS_FLAG_CONTIG | UCC_GENERIC_DT_OPS_FLAG_REDUCE;
    ops.contig_size = sizeof(uint64_t);
    ops.reduce.cb   = [](const ucc_reduce_cb_params_t *params) {
        for (size_t i = 0; i < params->count; i++) {
            uint64_t sum = static_cast<uint64_t *>(params->src1)[i];
            for (size_t vector = 0; vector < params->n_vectors; vector++)
                sum += static_cast<uint64_t *>(params->src2)[vector * params->stride / 8 + i];
            static_cast<uint64_t *>(params->dst)[i] = sum;
        }
        return UCC_OK;
    };
    EXPECT_OK(ucc_dt_create_generic(&ops, nullptr, &datatype));
    return datatype;
}

bool has_vector_src(ucc_coll_type_t type)
{
    return type & (UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_SCATTERV);
}

bool has_vector_dst(ucc_coll_type_t type)
{
    return type & (UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_GATHERV | UCC_COLL_TYPE_ALLGATHERV |
                   UCC_COLL_TYPE_REDUCE_SCATTERV);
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
        EXPECT_LT(status, UCC_OK);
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

TEST_P(Requests, AContiguousUserTypeIsMovedAndReducedByItsCallback)
{
    job_of(5).run([](Rank &rank) {
        const ucc_datatype_t adder = create_adder();
        for (const size_t count : {2, 9000})
            for (const ucc_coll_type_t type : all_collectives()) {
                Collective call({type, count, UCC_DT_UINT64, UCC_OP_SUM, 3, count > 2}, rank.world);
                rank.doing(call.shape.text());
                (has_vector_src(type) ? call.args.src.info_v.datatype
                                      : call.args.src.info.datatype) = adder;
                (has_vector_dst(type) ? call.args.dst.info_v.datatype
                                      : call.args.dst.info.datatype) = adder;
                ASSERT_OK(rank.call(rank.world, call.args));
                EXPECT_TRUE(call.correct());
            }
        ucc_dt_destroy(adder);
    });
}

TEST_P(Requests, ATypeThatPacksMayBeUsedOnSomeRanksOnly)
{
    job_of(3).run([](Rank &rank) {
        const ucc_datatype_t spread = EveryOther::create();
        Random               random(rank.seed);

        for (const ucc_coll_type_t type : all_collectives())
            for (unsigned packers = 1; packers < 8 && has_data(type) && !reduces(type); packers++) {
                Shape shape    = {type, packers % 2 ? 3U : 5000U};
                shape.root     = random.below(rank.size);
                shape.in_place = random.one_in(3);
                shape.seed     = packers;
                Collective      call(shape, rank.world);
                ucc_coll_args_t args = call.args;
                rank.doing(shape.text());

                std::deque<SpreadSide> sides;
                if (packers >> rank.id & 1) {
                    sides.emplace_back(args.src.info, args.src.info_v, has_vector_src(type), 3,
                                       spread);
                    sides.emplace_back(args.dst.info, args.dst.info_v, has_vector_dst(type), 3,
                                       spread);
                }
                ASSERT_OK(rank.call(rank.world, args));
                for (const SpreadSide &side : sides)
                    side.copy_back();
                EXPECT_TRUE(call.correct());
                EXPECT_EQ(0, EveryOther::open_states);
            }
        ucc_dt_destroy(spread);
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
