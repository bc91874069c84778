/* NCCL programs get the right results from collectives, messages and new communicators. */
#if __has_include(<nccl.h>)
#include "nccl_job.h"

namespace
{

std::string mode_name(const testing::TestParamInfo<Mode> &info)
{
    return info.param == Mode::Host ? "Host" : "Gpu";
}

INSTANTIATE_TEST_SUITE_P(, CudaNccl, testing::Values(Mode::Host, Mode::Gpu), mode_name);

void check_collectives(ncclComm_t comm, int me, size_t n, bool in_place)
{
    const Ints junk(3 * n, -1);
    const auto call = [&](const Ints &input, size_t src_at, size_t dst_at, const Ints &due,
                          const std::function<ncclResult_t(int *, int *)> &collective) {
        Ints first = junk;
        std::copy(input.begin(), input.end(), &first[src_at]);
        const Array<> src(first), other(junk), &dst = in_place ? src : other;
        ASSERT_NCCL(collective(src + src_at, dst + dst_at));
        const Ints result = dst.read();
        EXPECT_TRUE(std::equal(due.begin(), due.end(), &result[dst_at]));
        EXPECT_TRUE(in_place || src.read() == first);
    };
    const Ints own = times(me + 1, ramp(n, 0)), none;
    call(own, 0, 0, times(6, ramp(n, 0)),
         [&](int *s, int *d) { return ncclAllReduce(s, d, n, ncclInt, ncclSum, comm, stream()); });
    call(own, 0, 0, me == 1 ? times(3, ramp(n, 0)) : none, [&](int *s, int *d) {
        return ncclReduce(s, me == 1 ? d : nullptr, n, ncclInt, ncclMax, 1, comm, stream());
    });
    call(times(me + 1, ramp(3 * n, 0)), 0, me * n, times(2, ramp(n, me * n)), [&](int *s, int *d) {
        return ncclReduceScatter(s, d, n, ncclInt, ncclAvg, comm, stream());
    });
    call(ramp(n, me), 0, 0, ramp(n, 2), [&](int *s, int *d) {
        return ncclBroadcast(me == 2 ? s : nullptr, d, n, ncclInt, 2, comm, stream());
    });
    call(ramp(n, me), me * n, 0, ramp(n, 0, 3, 1),
         [&](int *s, int *d) { return ncclAllGather(s, d, n, ncclInt, comm, stream()); });
#if NCCL_VERSION_CODE >= 22800
    call(ramp(n, 10 * me, 3, 1), 0, 0, ramp(n, me, 3, 10),
         [&](int *s, int *d) { return ncclAlltoAll(s, d, n, ncclInt, comm, stream()); });
    call(ramp(n, me), me * n, 0, me == 1 ? ramp(n, 0, 3, 1) : none, [&](int *s, int *d) {
        return ncclGather(s, me == 1 ? d : nullptr, n, ncclInt, 1, comm, stream());
    });
    call(ramp(n, me, 3, 10), 0, me * n, ramp(n, 2 + 10 * me), [&](int *s, int *d) {
        return ncclScatter(me == 2 ? s : nullptr, d, n, ncclInt, 2, comm, stream());
    });
#endif
}

TEST_P(CudaNccl, EachCollectiveIsRightInPlaceAndNot)
{
    run(job(3), [](Rank &, ncclComm_t comm, int me) {
        for (const bool in_place : {false, true})
            check_collectives(comm, me, in_place ? 5 : 20001, in_place);
        check_collectives(comm, me, 1, false);
        ASSERT_NCCL(ncclAllReduce(nullptr, nullptr, 0, ncclInt, ncclSum, comm, stream()));
        ASSERT_NCCL(ncclCommFinalize(comm));
    });
}

/* Rank 0 gives `a` and rank 1 gives `b`. */
template <typename T>
void check_pair(ncclComm_t comm, int me, ncclDataType_t type, ncclRedOp_t op, T a, T b, T due)
{
    const Array<T> data(std::vector<T>{me ? b : a, me ? b : a, 7});
    ASSERT_NCCL(ncclAllReduce(data, data, 2, type, op, comm, stream()));
    EXPECT_EQ((std::vector<T>{due, due, 7}), data.read()) << "type " << type << ", op " << op;
}

TEST_P(CudaNccl, TypesAndOperationsHaveTheHeadersNumbers)
{
    run(job(2), [](Rank &, ncclComm_t comm, int me) {
        check_pair<int8_t>(comm, me, ncclInt8, ncclMin, -1, 2, -1);
        check_pair<uint8_t>(comm, me, ncclUint8, ncclMin, 255, 2, 2);
        check_pair<int32_t>(comm, me, ncclInt32, ncclMax, -1, 2, 2);
        check_pair<uint32_t>(comm, me, ncclUint32, ncclMax, ~0U, 2, ~0U);
        check_pair<int64_t>(comm, me, ncclInt64, ncclAvg, -(1L << 40), 0, -(1L << 39));
        check_pair<uint64_t>(comm, me, ncclUint64, ncclMax, ~0UL, 2, ~0UL);
        check_pair<uint16_t>(comm, me, ncclFloat16, ncclSum, 0x3c00, 0x4000, 0x4200); /* 1 + 2 */
        check_pair<uint16_t>(comm, me, ncclBfloat16, ncclSum, 0x3f80, 0x4000, 0x4040);
        check_pair<uint8_t>(comm, me, ncclFloat8e4m3, ncclSum, 0x38, 0x40, 0x44);
        check_pair<uint8_t>(comm, me, ncclFloat8e5m2, ncclSum, 0x3c, 0x40, 0x42);
        check_pair<float>(comm, me, ncclFloat32, ncclProd, 1.5, 3, 4.5);
        check_pair<double>(comm, me, ncclFloat64, ncclAvg, 1, 2, 1.5);
    });
}

TEST_P(CudaNccl, EachRankPremultipliesByItsOwnScalar)
{
    run(job(2), [](Rank &, ncclComm_t comm, int me) {
        int         factor = me ? 10 : 3;
        const Array late(Ints{0}), src(ramp(2002, 1)), all(Ints(1001)), part(Ints(1001));
        const Array next(Ints{factor + 1});
        ncclRedOp_t now, then, half;
        ASSERT_NCCL(
            ncclRedOpCreatePreMulSum(&now, &factor, ncclInt, ncclScalarHostImmediate, comm));
        ASSERT_NCCL(ncclRedOpCreatePreMulSum(&then, late, ncclInt, ncclScalarDevice, comm));
        factor = 0;
        mode == Mode::Host ? void(late[0] = next[0]) : gpu_copy(late, next, sizeof(int));

        ncclGroupStart();
        ASSERT_NCCL(ncclAllReduce(src, all, 1001, ncclInt, now, comm, stream()));
        ASSERT_NCCL(ncclReduceScatter(src, part, 1001, ncclInt, then, comm, stream()));
        ASSERT_NCCL(ncclRedOpDestroy(now, comm));
        ASSERT_NCCL(ncclGroupEnd());
        EXPECT_EQ(times(13, ramp(1001, 1)), all.read());
        EXPECT_EQ(times(15, ramp(1001, 1 + 1001 * me)), part.read());
        EXPECT_EQ(ramp(2002, 1), src.read());

        uint16_t quarter = 0x3e80;
        ASSERT_NCCL(
            ncclRedOpCreatePreMulSum(&half, &quarter, ncclBfloat16, ncclScalarHostImmediate, comm));
        check_pair<uint16_t>(comm, me, ncclBfloat16, half, 0x3f80, 0x4040,
                             0x3f80); /* (1 + 3) / 4 */
    });
}

TEST_P(CudaNccl, AGroupsMessagesRunTogetherAndInOrder)
{
    run(job(3), [](Rank &, ncclComm_t comm, int me) {
        check_messages(comm, me, 3);
        check_messages(comm, me, 3);
    });
}

TEST_P(CudaNccl, OneThreadDrivesSeveralRanksOnOneStream)
{
    run_bare(job(1), [](Rank &rank) {
        const int          devices[3] = {0, 0, 0};
        ncclComm_t         comms[3], twins[3], reversed[3];
        const ncclUniqueId id = shared_id(rank);
        ASSERT_NCCL(ncclCommInitAll(comms, 3, devices));
        ncclGroupStart();
        for (int r = 0; r < 3; r++) {
            ASSERT_NCCL(ncclCommInitRank(&twins[r], 3, id, r));
            ASSERT_NCCL(ncclCommSplit(comms[r], 0, -r, &reversed[r], nullptr));
        }
        ASSERT_NCCL(ncclGroupEnd());

        const Array out(ramp(3 * LARGE, 0)), in(Ints(3 * LARGE)), all(Ints(9));
        ncclGroupStart();
        for (int r = 0; r < 3; r++) {
            ASSERT_NCCL(ncclRecv(in + r * LARGE, LARGE, ncclInt, (r + 2) % 3, twins[r], stream()));
            ASSERT_NCCL(ncclSend(out + r * LARGE, LARGE, ncclInt, (r + 1) % 3, twins[r], stream()));
            ASSERT_NCCL(ncclAllGather(out + r, all + 3 * r, 1, ncclInt, reversed[r], stream()));
        }
        ASSERT_NCCL(ncclGroupEnd());
        Ints due = ramp(3 * LARGE, 0);
        std::rotate(due.begin(), due.end() - LARGE, due.end());
        EXPECT_TRUE(due == in.read());
        EXPECT_EQ((Ints{2, 1, 0, 2, 1, 0, 2, 1, 0}), all.read());
        for (ncclComm_t *family : {comms, twins, reversed})
            for (int r = 0; r < 3; r++)
                ASSERT_NCCL(ncclCommDestroy(family[r]));
    });
}

TEST_P(CudaNccl, SplitsOrderByKeyAndOutliveTheirParent)
{
    run(job(4), [](Rank &, ncclComm_t &comm, int me) {
        ncclConfig_t config = nonblocking();
        ncclComm_t   half, three;
        ASSERT_NCCL(ncclCommSplit(comm, me % 2, -me, &half, nullptr));
        const ncclResult_t result =
            ncclCommSplit(comm, me ? 5 : NCCL_SPLIT_NOCOLOR, 0, &three, &config);
        ASSERT_NCCL(result == ncclInProgress ? settle(three) : result);
        ASSERT_NCCL(ncclCommAbort(std::exchange(comm, half)));
        expect_member(half, me < 2, 2);
        check_messages(half, me < 2, 2);
        if (me)
            expect_member(three, me - 1, 3);
        EXPECT_EQ(me == 0, three == nullptr);
        ASSERT_NCCL(ncclCommDestroy(three));
    });
}

/* Rank 1 is left out of the first shrink, and still agrees on the later ones. */
TEST_P(CudaNccl, ShrinksToTheSameRanksAndTheirSplitsStayApart)
{
    run(job(3), [](Rank &, ncclComm_t comm, int me) {
        ncclComm_t   other  = nullptr, twins[2], splits[2];
        ncclConfig_t config = nonblocking();
        int          second = 1, third = 2;
        if (me != second) {
            ASSERT_NCCL(ncclCommShrink(comm, &second, 1, &other, nullptr, 0));
        }
        ASSERT_NCCL(ncclCommDestroy(other));
        if (me == third)
            return;
        for (ncclComm_t &twin : twins)
            ASSERT_NCCL(ncclCommShrink(comm, &third, 1, &twin, nullptr, 0));
        ncclGroupStart();
        for (const int i : {me, 1 - me})
            ASSERT_NCCL(ncclCommSplit(twins[i], 0, 0, &splits[i], &config));
        ncclGroupEnd();
        for (ncclComm_t *pair : {twins, splits}) {
            const Array first(ramp(LARGE, me ? 0 : 1)), last(ramp(LARGE, me ? 0 : 2));
            ncclGroupStart();
            for (const int i : {me, 1 - me})
                ASSERT_NCCL(me ? ncclRecv(i ? last : first, LARGE, ncclInt, 0, pair[i], stream())
                               : ncclSend(i ? last : first, LARGE, ncclInt, 1, pair[i], stream()));
            ncclGroupEnd();
            for (const int i : {0, 1})
                ASSERT_NCCL(settle(pair[i]));
            EXPECT_TRUE(first.read() == ramp(LARGE, 1) && last.read() == ramp(LARGE, 2));
            for (const int i : {0, 1})
                ASSERT_NCCL(ncclCommDestroy(pair[i]));
        }
    });
}

TEST_P(CudaNccl, RunsAcrossMachines)
{
    if (!can_make_machines())
        GTEST_SKIP() << "making network namespaces takes root";
    if (GetParam() != Mode::Host)
        ONLY_ON_THE_DOUBLE("serve several machines");
    Job two      = job(3).env("NCCL_SOCKET_IFNAME", "");
    two.machines = {0, 1, 1};
    run(two, [](Rank &, ncclComm_t comm, int me) {
        check_collectives(comm, me, 1001, false);
        check_messages(comm, me, 3);
    });
}

} // namespace
#else
#include <gtest/gtest.h>

TEST(CudaNccl, All)
{
    GTEST_SKIP() << "NCCL's header is not installed with the CUDA toolkit";
}
#endif
