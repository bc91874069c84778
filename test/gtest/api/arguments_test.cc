/* Bad arguments get a status and a line, and the team goes on. */
#include "../harness/routes.h"

#include <cstring>

namespace
{

/* A call, a way to spoil it, and what the line about it must say. */
struct Spoilt {
    ucc_coll_type_t                        type;
    std::vector<std::string>               words;
    std::function<void(ucc_coll_args_t &)> spoil;
    ucc_status_t                           status = UCC_ERR_INVALID_PARAM;
};

void retype(ucc_coll_args_t &args, ucc_datatype_t datatype, ucc_reduction_op_t op)
{
    args.src.info.datatype = args.dst.info.datatype = datatype;
    args.op                                         = op;
}

/* Faults in what all ranks must pass alike. */
std::vector<Spoilt> shared_faults()
{
    using Args = ucc_coll_args_t &;
    return {
        {UCC_COLL_TYPE_BCAST, {"root", "3"}, [](Args args) { args.root = 3; }},
        {UCC_COLL_TYPE_FANIN, {"root"}, [](Args args) { args.root = 1UL << 32; }},
        {UCC_COLL_TYPE_BARRIER,
         {"collective"},
         [](Args args) { args.coll_type = static_cast<ucc_coll_type_t>(3); }},
        {UCC_COLL_TYPE_BARRIER, {"collective"}, [](Args args) { args.coll_type = {}; }},
        {UCC_COLL_TYPE_ALLREDUCE, {"operation"}, [](Args args) { args.op = UCC_OP_LAST; }},
        {UCC_COLL_TYPE_ALLREDUCE,
         {"float32", "band"},
         [](Args args) { retype(args, UCC_DT_FLOAT32, UCC_OP_BAND); },
         UCC_ERR_NOT_SUPPORTED},
        {UCC_COLL_TYPE_REDUCE,
         {"int32", "maxloc"},
         [](Args args) { args.op = UCC_OP_MAXLOC; },
         UCC_ERR_NOT_SUPPORTED},
        {UCC_COLL_TYPE_ALLREDUCE,
         {"overflow"},
         [](Args args) { args.src.info.count = args.dst.info.count = 1UL << 62; }},
        {UCC_COLL_TYPE_BCAST, {"overflow"}, [](Args args) { args.src.info.count = ~0UL; }},
        {UCC_COLL_TYPE_BARRIER,
         {"mask", "bit 7"},
         [](Args args) { args.mask |= UCC_BIT(7); },
         UCC_ERR_NOT_SUPPORTED},
        {UCC_COLL_TYPE_ALLREDUCE,
         {"flags", "bit 10"},
         [](Args args) { args.mask |= UCC_COLL_ARGS_FIELD_FLAGS, args.flags |= UCC_BIT(10); },
         UCC_ERR_NOT_SUPPORTED},
    };
}

/* Faults that only their own rank can see. It is the root, and every peer depends on it. */
std::vector<Spoilt> private_faults()
{
    using Args = ucc_coll_args_t &;
    return {
        {UCC_COLL_TYPE_ALLREDUCE, {"NULL"}, [](Args args) { args.src.info.buffer = nullptr; }},
        {UCC_COLL_TYPE_ALLGATHER, {"NULL"}, [](Args args) { args.dst.info.buffer = nullptr; }},
        {UCC_COLL_TYPE_BCAST, {"NULL"}, [](Args args) { args.src.info.buffer = nullptr; }},
        {UCC_COLL_TYPE_ALLREDUCE,
         {"overlap"},
         [](Args args) {
             args.src.info.buffer = static_cast<int32_t *>(args.dst.info.buffer) + 1;
         }},
        {UCC_COLL_TYPE_ALLTOALL,
         {"overlap"},
         [](Args args) {
             args.src.info.buffer = static_cast<int32_t *>(args.dst.info.buffer) - 1;
         }},
        {UCC_COLL_TYPE_ALLTOALLV, {"counts"}, [](Args args) { args.src.info_v.counts = nullptr; }},
        {UCC_COLL_TYPE_SCATTERV,
         {"displacements"},
         [](Args args) { args.src.info_v.displacements = nullptr; }},
        {UCC_COLL_TYPE_ALLTOALLV,
         {"overflow"},
         [](Args args) { args.dst.info_v.counts[0] = 1UL << 62; }},
        {UCC_COLL_TYPE_ALLGATHERV, {}, [](Args args) { args.src.info.count++; }},
        {UCC_COLL_TYPE_REDUCE_SCATTER, {"bytes"}, [](Args args) { args.src.info.count += 2; }},
    };
}

void expect_usable(const Rank &rank)
{
    for (const size_t count : {3, 30000})
        check(rank, rank.world, {UCC_COLL_TYPE_ALLREDUCE, count});
}

/* A line that was printed before is held back, so look at all that the rank has said. */
class Heard
{
public:
    explicit Heard(const Rank &rank) : rank(rank) {}
    const std::string &text() { return all += rank.said(); }

private:
    const Rank &rank;
    std::string all;
};

} // namespace

ROUTED_SUITE(Arguments, EVERY_ROUTE);

TEST_P(Arguments, ThatAreBadEverywhereAreRefusedByInitWithOneLine)
{
    for (const unsigned ranks : {1, 3})
        job_of(ranks).run([](Rank &rank) {
            for (const Spoilt &fault : shared_faults()) {
                Collective     call({fault.type, 4}, rank.world);
                ucc_coll_req_h request = nullptr;
                rank.doing(call.shape.text() + " with a bad " + fault.words[0]);
                fault.spoil(call.args);
                EXPECT_EQ(fault.status,
                          ucc_collective_init(&call.args, &request, rank.world.handle));

                const std::string line = rank.said();
                EXPECT_TRUE(mentions(line, fault.words));
                EXPECT_EQ(1, std::count(line.begin(), line.end(), '\n')) << line;
                expect_usable(rank);
            }
        });
}

TEST_P(Arguments, ThatInitRefusesOnOneRankFailThePeersCall)
{
    job_of(3).run([](Rank &rank) {
        for (const size_t count : {4, 50000})
            for (const Spoilt &fault : shared_faults()) {
                Collective call({fault.type, count}, rank.world);
                const bool odd = rank.id == (fault.type == UCC_COLL_TYPE_BCAST ? 0 : 2);
                rank.doing(call.shape.text() + " with a bad " + fault.words[0]);
                if (odd)
                    fault.spoil(call.args);
                const ucc_status_t status = call.run(rank);
                if (odd || rank.id == 0 ||
                    !(fault.type & (UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_REDUCE))) {
                    EXPECT_EQ(odd ? fault.status : UCC_ERR_INVALID_PARAM, status);
                }
                go_on_after(rank, status);
                expect_usable(rank);
            }
        rank.meet();
        rank.said();
    });
}

TEST_P(Arguments, OfATaggedCallThatDifferOnOneRankFailThePeersCall)
{
    Job job       = job_of(3);
    job.may_print = true;
    job.run([](Rank &rank) {
        const std::vector<std::function<void(ucc_coll_args_t &)>> spoils = {
            [](ucc_coll_args_t &args) { args.op = UCC_OP_LAST; },
            [](ucc_coll_args_t &args) { args.src.info.count = args.dst.info.count = 1; },
            [](ucc_coll_args_t &args) { args.coll_type = UCC_COLL_TYPE_FANOUT, args.root = 0; },
            [](ucc_coll_args_t &args) { args.src.info.buffer = nullptr; }};
        for (size_t tag = 0; tag < spoils.size(); tag++) {
            Collective call({UCC_COLL_TYPE_ALLREDUCE, 200000}, rank.world);
            rank.doing("tag " + std::to_string(tag));
            call.args.mask |= UCC_COLL_ARGS_FIELD_TAG;
            call.args.tag = tag;
            if (rank.id == 2)
                spoils[tag](call.args);
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, call.run(rank));
            expect_usable(rank);
        }
    });
}

TEST_P(Arguments, ThatOnlyOneRankSeesEndItsRequestAndThePeers)
{
    job_of(3).run([](Rank &rank) {
        Heard heard(rank);
        for (const size_t count : {4, 50000})
            for (const Spoilt &fault : private_faults()) {
                Shape shape = {fault.type, count, UCC_DT_INT32, UCC_OP_SUM, 1};
                shape.seed  = 1;
                Collective call(shape, rank.world);
                rank.doing(shape.text() + " spoilt");
                if (rank.id == 1)
                    fault.spoil(call.args);
                ASSERT_OK(call.start());

                const ucc_status_t status = call.finish(rank);
                if (rank.id == 1) {
                    EXPECT_EQ(fault.status, status);
                    EXPECT_TRUE(mentions(heard.text(), fault.words));
                } else if (status == UCC_OK) { /* It was due nothing from that rank. */
                    EXPECT_TRUE(fault.type & (UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_SCATTERV));
                    EXPECT_TRUE(call.correct());
                } else {
                    EXPECT_TRUE(mentions(heard.text(), {"rank 1"}));
                }
                EXPECT_TRUE(call.in_bounds());
                go_on_after(rank, status);
                expect_usable(rank);
            }
        rank.meet();
        rank.said();
    });
}

/* The receiver expects more pieces than its peer, which ends well, will ever send. */
TEST(Argument, CountsOfATaggedCallThatDifferEndIt)
{
    Job job       = job_on(Route::UCP, 2);
    job.may_print = true;
    job.run([](Rank &rank) {
        std::vector<char> data(4 << 20);
        uint32_t          counts[2] = {0, 100}, starts[2] = {};
        ucc_coll_args_t   args = {UCC_COLL_ARGS_FIELD_TAG, UCC_COLL_TYPE_SCATTERV};
        args.src.info_v        = {data.data(), reinterpret_cast<ucc_count_t *>(counts),
                                  reinterpret_cast<ucc_aint_t *>(starts), UCC_DT_INT8,
                                  UCC_MEMORY_TYPE_HOST};
        args.dst.info = {data.data(), rank.id * data.size(), UCC_DT_INT8, UCC_MEMORY_TYPE_HOST};
        EXPECT_EQ(rank.id ? UCC_ERR_INVALID_PARAM : UCC_OK, rank.call(rank.world, args));
    });
}

TEST(Argument, EveryFaultComesFromInitOnATeamOfOne)
{
    Job(1).run([](Rank &rank) {
        Heard heard(rank);
        for (const Spoilt &fault : private_faults()) {
            Shape shape = {fault.type, 40};
            shape.seed  = 2;
            Collective     call(shape, rank.world);
            ucc_coll_req_h request = nullptr;
            rank.doing(shape.text() + " spoilt");
            fault.spoil(call.args);
            EXPECT_EQ(fault.status, ucc_collective_init(&call.args, &request, rank.world.handle));
            EXPECT_TRUE(mentions(heard.text(), fault.words));
        }
    });
}

TEST(Argument, NullHandlesAndBadActiveSetsAreRefused)
{
    Job(2).run([](Rank &rank) {
        ucc_coll_args_t args    = {0, UCC_COLL_TYPE_BARRIER};
        ucc_coll_req_h  request = nullptr;
        ucc_team_attr_t attr{};

        for (const ucc_status_t status :
             {ucc_collective_init(&args, &request, nullptr),
              ucc_collective_init_and_post(&args, &request, nullptr), ucc_collective_post(nullptr),
              ucc_collective_finalize(nullptr), ucc_team_create_test(nullptr),
              ucc_team_destroy(nullptr), ucc_team_get_attr(nullptr, &attr),
              ucc_team_get_attr(rank.world.handle, nullptr), ucc_context_destroy(nullptr),
              ucc_context_progress(nullptr), ucc_context_get_attr(rank.context, nullptr),
              ucc_team_create_post(&rank.context, 1, nullptr, nullptr),
              ucc_collective_init(nullptr, &request, rank.world.handle),
              ucc_collective_init(&args, nullptr, rank.world.handle)})
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, status);

        using Set = decltype(args.active_set);
        args.mask = UCC_COLL_ARGS_FIELD_ACTIVE_SET;
        for (const Set &set : {Set{0, 1, 3},
                               {0, 0, 2},
                               {0, 1, 0},
                               {0, -1, 2},
                               {1 - rank.id, 1, 1},
                               {0, INT64_MIN, 3}}) {
            args.active_set = set;
            EXPECT_EQ(UCC_ERR_INVALID_PARAM,
                      ucc_collective_init(&args, &request, rank.world.handle))
                << set.start << " " << set.stride << " " << set.size;
        }
        EXPECT_TRUE(mentions(rank.said(), {"active set"}));
        expect_usable(rank);
    });
}

TEST(Argument, ARepeatedRefusalIsPrintedOnceAndCountedInTheSummary)
{
    Job job(2);
    job.env("UCC_SUMMARY", "y").run_bare([](Rank &rank) {
        rank.open();
        Collective call({UCC_COLL_TYPE_ALLREDUCE, 4}, rank.world);
        retype(call.args, UCC_DT_FLOAT32, UCC_OP_BXOR);
        for (unsigned i = 0; i < 123; i++)
            EXPECT_EQ(UCC_ERR_NOT_SUPPORTED, call.start());
        const std::string line = rank.said();
        EXPECT_EQ(1, std::count(line.begin(), line.end(), '\n')) << line;

        for (unsigned i = 0; i < 47; i++)
            check(rank, rank.world, {UCC_COLL_TYPE_BARRIER});
        rank.meet();
        rank.close();
        EXPECT_TRUE(mentions(rank.said(), {"shm", " 47", "refused", " 123"}));
    });
}

TEST_P(Arguments, OfAReduceScatterMustFitBothBuffers)
{
    job_of(3).run([](Rank &rank) {
        std::vector<int32_t> src(9, 1), dst(3, -1);
        uint32_t             counts[] = {3, 3, 3};
        ucc_coll_args_t      args = {.coll_type = UCC_COLL_TYPE_REDUCE_SCATTER, .op = UCC_OP_SUM};
        args.src.info             = {src.data(), 8, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
        args.dst.info             = {dst.data(), 2, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, rank.call(rank.world, args));
        EXPECT_EQ(-1, dst[2]);

        args.dst.info.count = rank.id < 2 ? 3 : 2;
        EXPECT_OK(rank.call(rank.world, args));
        EXPECT_EQ((std::vector<int32_t>{3, 3, rank.id < 2 ? 3 : -1}), dst);

        args.coll_type  = UCC_COLL_TYPE_REDUCE_SCATTERV;
        args.dst.info_v = {dst.data(), reinterpret_cast<ucc_count_t *>(counts), nullptr,
                           UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, rank.call(rank.world, args));
        EXPECT_TRUE(mentions(rank.said(), {"add up to 9", "has 8"}));
    });
}

/* Rank r puts r + p + 1 elements to rank p, and all lie there in falling order of r. */
TEST_P(Arguments, OfAOneSidedAlltoallvArePlacesInThePeersBuffers)
{
    for (const unsigned ranks : {1, 2, 5})
        job_of(ranks).env("UCC_TL_UCP_TUNE", "alltoallv:0-inf:@onesided").run([](Rank &rank) {
            for (const uint32_t scale : {1, 70000}) {
                const uint32_t        room = 2 * rank.size * scale;
                std::vector<uint32_t> counts, sources, places;
                std::vector<int32_t>  src, dst(rank.size * room), due(dst.size(), -1);
                int64_t               work = 0;
                for (uint32_t peer = 0; peer < rank.size; peer++) {
                    counts.push_back((rank.id + peer + 1) * scale);
                    sources.push_back(src.size());
                    places.push_back((rank.size - 1 - rank.id) * room);
                    src.insert(src.end(), counts[peer], 10 * rank.id + peer);
                    std::fill_n(due.begin() + (rank.size - 1 - peer) * room, counts[peer],
                                10 * peer + rank.id);
                }
                ucc_coll_args_t args = {UCC_COLL_ARGS_FIELD_FLAGS |
                                            UCC_COLL_ARGS_FIELD_GLOBAL_WORK_BUFFER,
                                        UCC_COLL_TYPE_ALLTOALLV};
                args.flags = UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS | UCC_COLL_ARGS_FLAG_PERSISTENT;
                args.src.info_v = {src.data(), reinterpret_cast<ucc_count_t *>(counts.data()),
                                   reinterpret_cast<ucc_aint_t *>(sources.data()), UCC_DT_INT32,
                                   UCC_MEMORY_TYPE_HOST};
                args.dst.info_v = {dst.data(), nullptr,
                                   reinterpret_cast<ucc_aint_t *>(places.data()), UCC_DT_INT32,
                                   UCC_MEMORY_TYPE_UNKNOWN};
                args.global_work_buffer = &work;
                ucc_coll_req_h request;
                ASSERT_OK(ucc_collective_init(&args, &request, rank.world.handle));
                for (int post = 0; post < 2; post++) {
                    std::fill(dst.begin(), dst.end(), -1);
                    ASSERT_OK(ucc_collective_post(request));
                    EXPECT_OK(rank.wait(request));
                    EXPECT_TRUE(due == dst);
                }
                EXPECT_OK(ucc_collective_finalize(request));
            }
            check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALLV, 100}); /* It has no work buffer. */
        });
}
