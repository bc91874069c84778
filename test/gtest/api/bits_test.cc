/* An element's result depends only on the ranks' values for it. TUTTI_TEST_ALL_BITS=1 runs every
 * team size and layout, with counts up to 2^24. */
#include "../harness/bits.h"
#include "../harness/routes.h"

namespace
{

using Layout = std::vector<unsigned>;

bool runs_all()
{
    return test_setting("TUTTI_TEST_ALL_BITS", 0);
}

/* So many consecutive ranks on each machine. */
Layout runs_of(const std::vector<unsigned> &ranks)
{
    Layout layout;
    for (unsigned machine = 0; machine < ranks.size(); machine++)
        layout.insert(layout.end(), ranks[machine], machine);
    return layout;
}

/* Counts at and between the powers of two. The long ones, which take the time, get one call each.
 */
void sweep(Job job)
{
    const unsigned top = runs_all() ? 24 : job.ranks > 17 ? 15 : 19;
    job.deadline *= runs_all() ? 20 : 1;
    job.run([&](Rank &rank) {
        Random random(mix(rank.seed, rank.size));
        for (unsigned power = 0; power <= top; power++) {
            const unsigned calls =
                (power > 15 || rank.size > 17 ? 1 : 3) * (runs_all() && power < 20 ? 4 : 1);
            for (unsigned i = 0; i < calls; i++) {
                const size_t count =
                    (size_t{1} << power) +
                    (power < 24 && random.one_in(2) ? random.below(1 << power) : 0);
                check_bits(
                    rank, job.machines,
                    random_bits_call(random, rank.size, count, (size_t{1} << 30) / rank.size));
            }
        }
        rank.meet();
    });
}

Job job_over(const Layout &layout)
{
    Job job(layout.size());
    job.machines = layout;
    return job;
}

class BitsOnMachines : public testing::Test
{
protected:
    void SetUp() override
    {
        if (!can_make_machines())
            GTEST_SKIP() << "making network namespaces takes root";
    }
};

/* Every rank has the same value, which is then the mean too. The largest float16 may lose a last
 * place where its sum leaves a machine. */
void expect_mean_of_equals(Rank &rank)
{
    const std::pair<ucc_datatype_t, uint16_t> values[] = {{UCC_DT_FLOAT16, 0x74e2},
                                                          {UCC_DT_FLOAT16, 0x7bff},
                                                          {TUTTI_DT_FLOAT8_E4M3, 0x7e7e},
                                                          {TUTTI_DT_FLOAT8_E5M2, 0x7b7b}};
    for (const auto &[datatype, bits] : values) {
        for (const size_t words : {8, 64, 100000}) {
            const std::vector<uint16_t> input(words, bits);
            std::vector<uint16_t>       output(words);
            const size_t                count = words * (datatype == UCC_DT_FLOAT16 ? 1 : 2);
            ucc_coll_args_t             args  = {0, UCC_COLL_TYPE_ALLREDUCE};
            args.op                           = UCC_OP_AVG;
            args.src.info = {const_cast<uint16_t *>(input.data()), count, datatype,
                             UCC_MEMORY_TYPE_HOST};
            args.dst.info = {output.data(), count, datatype, UCC_MEMORY_TYPE_HOST};
            ASSERT_OK(rank.call(rank.world, args));
            const bool rounded = bits == 0x7bff && output[0] == bits - 1;
            ASSERT_TRUE(std::vector<uint16_t>(words, bits - rounded) == output)
                << std::hex << bits << " became " << output[0];
        }
    }
}

ucc_status_t add_floats(const ucc_reduce_cb_params_t *params)
{
    for (size_t i = 0; i < params->count; i++)
        static_cast<float *>(params->dst)[i] =
            static_cast<float *>(params->src1)[i] + static_cast<float *>(params->src2)[i];
    return UCC_OK;
}

ucc_datatype_t users_floats(ucc_status_t (*add)(const ucc_reduce_cb_params_t *))
{
    ucc_generic_dt_ops_t ops      = {UCC_GENERIC_DT_OPS_FIELD_FLAGS,
                                     UCC_GENERIC_DT_OPS_FLAG_CONTIG | UCC_GENERIC_DT_OPS_FLAG_REDUCE,
                                     sizeof(float)};
    ucc_datatype_t       datatype = 0;
    ops.reduce                    = {add, nullptr};
    EXPECT_OK(ucc_dt_create_generic(&ops, nullptr, &datatype));
    return datatype;
}

ucc_coll_args_t sum_in_place(std::vector<float> &values, ucc_datatype_t datatype = UCC_DT_FLOAT32)
{
    ucc_coll_args_t args = {UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLREDUCE};
    args.flags           = UCC_COLL_ARGS_FLAG_IN_PLACE;
    args.dst.info        = {values.data(), values.size(), datatype, UCC_MEMORY_TYPE_HOST};
    return args;
}

} // namespace

ROUTED_SUITE(Bits, Route::DEFAULT, Route::UCP);

TEST_P(Bits, AreTheSameForEveryCallOnOneMachine)
{
    for (unsigned ranks = 2; ranks <= 17; ranks++)
        if (runs_all() || ranks == 2 || ranks == 5 || ranks == 9 ||
            (ranks == 17 && GetParam() == Route::DEFAULT))
            sweep(job_of(ranks));
}

TEST(HeavyBits, AreTheSameForEveryCallOn64And128Ranks)
{
    sweep(job_on(Route::SHM, 64));
    for (const unsigned ranks : {128, 150}) /* The last have one more level of groups. */
        if (runs_all())
            sweep(job_on(Route::SHM, ranks));
}

TEST_F(BitsOnMachines, AreTheSameForEveryCall)
{
    for (const Layout &layout :
         {runs_of({2, 2}), runs_of({1, 1, 1, 1, 1}), Layout{0, 1, 2, 1, 1, 3, 0}, runs_of({1, 10})})
        sweep(job_over(layout));
    sweep(job_over(runs_of({3, 1, 2})).env("UCC_CLS", "basic"));
    if (!runs_all())
        return;
    Random random(test_setting("TUTTI_TEST_SEED", 1));
    for (unsigned ranks = 2; ranks <= 17; ranks++) {
        Layout         scattered = random.order(ranks);
        const unsigned machines  = 2 + random.below(ranks - 1);
        for (unsigned &machine : scattered)
            machine = machine < machines ? machine : random.below(machines);
        sweep(job_over(scattered).env("UCC_TLS", ranks % 3 ? "all" : "ucp"));
        sweep(job_over(ranks % 2 ? runs_of(Layout(ranks, 1)) : runs_of({ranks / 2, ranks / 2})));
    }
    for (const Layout &runs :
         {Layout(8, 8), Layout{40, 1, 23}, Layout(4, 32), Layout{70, 9, 17, 2, 30}})
        sweep(job_over(runs_of(runs)));
}

TEST_F(BitsOnMachines, AnAverageOfSmallFloatsIsFinite)
{
    for (const Layout &runs : {Layout{4, 4}, Layout(8, 1), Layout{3, 1, 2}, Layout{5, 3}})
        job_over(runs_of(runs)).run(expect_mean_of_equals);
    job_over(runs_of({3, 1, 2}))
        .env("UCC_TL_UCP_TUNE", "allreduce:[3-3]:@ring")
        .run(expect_mean_of_equals);
}

TEST(BitsOfSmallFloats, AnAverageIsFiniteOnOneMachineAndUnderAnyTune)
{
    Job(16).run(expect_mean_of_equals);
    for (const char *name : {"ring", "dbt", "knomial/2", "sra_knomial/2", "tree/3"})
        job_on(Route::SHM, 7)
            .env("UCC_TL_SHM_TUNE", std::string("allreduce:@") + name)
            .run(expect_mean_of_equals);
}

TEST(BitsOfUsersTypes, AreThoseOfThePredefinedType)
{
    job_on(Route::SHM, 11).run([](Rank &rank) {
        const ucc_datatype_t datatype = users_floats(add_floats);
        for (const size_t count : {20, 300, 5000, 100000}) {
            std::vector<float> ours(count);
            for (size_t i = 0; i < count; i++)
                ours[i] = 1.0F / static_cast<float>(1 + mix(rank.id, i) % 1000);
            std::vector<float> theirs = ours;
            ASSERT_OK(rank.call(rank.world, sum_in_place(ours)));
            ASSERT_OK(rank.call(rank.world, sum_in_place(theirs, datatype)));
            EXPECT_TRUE(ours == theirs) << count;
        }
        ucc_dt_destroy(datatype);
    });
}

TEST_P(Bits, ACallbacksErrorFailsTheCallWhateverItsStatus)
{
    Job job       = job_of(2);
    job.may_print = true;
    job.run([](Rank &rank) {
        static ucc_status_t  answer;
        const ucc_datatype_t datatype = users_floats([](const ucc_reduce_cb_params_t *params) {
            return answer ? answer : add_floats(params);
        });
        for (const ucc_status_t status :
             {UCC_ERR_NOT_FOUND, UCC_ERR_NOT_SUPPORTED, UCC_ERR_INVALID_PARAM, UCC_INPROGRESS}) {
            std::vector<float> values(4, 1);
            answer = rank.id == 1 ? status : UCC_OK;
            EXPECT_EQ(rank.id == 1 ? UCC_ERR_NO_MESSAGE : UCC_OK,
                      rank.call(rank.world, sum_in_place(values, datatype)));
            EXPECT_EQ(rank.id == 1, bool(mentions(rank.said(), {"callback returned status " +
                                                                std::to_string(status)})));
            go_on_after(rank, rank.id == 1 ? UCC_ERR_NO_MESSAGE : UCC_OK);
        }
        ucc_dt_destroy(datatype);
    });
}

TEST(PremultipliedSum, TakesANewFactorForEachPostAndLeavesTheInput)
{
    Job(3).run([](Rank &rank) {
        for (const Team &team : {rank.world, rank.make_team({rank.id})}) {
            const std::vector<int32_t> input(50000, 7);
            std::vector<int32_t>       src  = input, dst(input.size());
            ucc_coll_args_t            args = {UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLREDUCE};
            ucc_coll_req_h             request;
            args.flags    = UCC_COLL_ARGS_FLAG_PERSISTENT;
            args.src.info = {src.data(), src.size(), UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
            args.dst.info = {dst.data(), dst.size(), UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
            ASSERT_OK(ucc_collective_init(&args, &request, team.handle));
            for (const int32_t round : {1, -5}) {
                const int32_t factor = round * static_cast<int32_t>(team.rank + 1);
                ASSERT_OK(tutti_collective_premultiply(request, &factor));
                ASSERT_OK(ucc_collective_post(request));
                ASSERT_OK(rank.wait(request));
                EXPECT_TRUE(std::vector<int32_t>(input.size(),
                                                 7 * round * (team.size == 3 ? 6 : 1)) == dst);
                EXPECT_TRUE(input == src);
            }
            ASSERT_OK(ucc_collective_finalize(request));
            check(rank, team, {UCC_COLL_TYPE_ALLREDUCE, 9}); /* With the same request's memory. */
        }
    });
}

TEST(PremultipliedSum, RefusesWhatIsNoSumAndFindsRanksThatDisagree)
{
    Job job(2);
    job.may_print = true;
    job.run([](Rank &rank) {
        const double factor = 2;
        const struct {
            Shape        shape;
            ucc_status_t status;
            const char  *cause;
        } refusals[] = {{{UCC_COLL_TYPE_ALLREDUCE, 3, UCC_DT_FLOAT64, UCC_OP_MAX},
                         UCC_ERR_INVALID_PARAM,
                         "this allreduce is no sum"},
                        {{UCC_COLL_TYPE_BCAST, 3}, UCC_ERR_INVALID_PARAM, "this bcast is no sum"},
                        {{UCC_COLL_TYPE_ALLREDUCE, 3, UCC_DT_INT128},
                         UCC_ERR_NOT_SUPPORTED,
                         "int128 has no premultiplied sum"}};
        for (const auto &refusal : refusals) {
            Collective call(refusal.shape, rank.world);
            ASSERT_OK(ucc_collective_init(&call.args, &call.request, rank.world.handle));
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_collective_premultiply(call.request, nullptr));
            EXPECT_EQ(refusal.status, tutti_collective_premultiply(call.request, &factor));
            EXPECT_TRUE(mentions(tutti_last_error(), {refusal.cause}));
            ASSERT_OK(call.run(rank));
            EXPECT_TRUE(call.correct());
        }
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_collective_premultiply(nullptr, &factor));

        Collective odd({UCC_COLL_TYPE_ALLREDUCE, 3, UCC_DT_FLOAT64}, rank.world);
        ASSERT_OK(ucc_collective_init(&odd.args, &odd.request, rank.world.handle));
        ASSERT_OK(rank.id ? tutti_collective_premultiply(odd.request, &factor) : UCC_OK);
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, odd.run(rank));
    });
    EXPECT_TRUE(mentions(job.log(0), {"ranks disagree", "float64 premultiplied sum"}));
}
