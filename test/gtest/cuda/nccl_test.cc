/* libtutti_nccl.so, as a program sees it that is compiled against NCCL's own header. */
#include "gpu_job.h"

#if !__has_include(<nccl.h>)
TEST(CudaNccl, All)
{
    GTEST_SKIP() << "NCCL's header is not installed with the CUDA toolkit";
}
#else
#include "../harness/sandbox.h"

#include <nccl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/resource.h>

#include <csignal>
#include <cstring>
#include <numeric>
#include <thread>

namespace
{

#define ASSERT_NCCL(call) ASSERT_EQ(ncclSuccess, call) << ncclGetLastError(nullptr)
#define EXPECT_REFUSAL(result, call, ...) \
    EXPECT_EQ(result, call);              \
    EXPECT_TRUE(mentions(ncclGetLastError(nullptr), {__VA_ARGS__}))

using Ints = std::vector<int>;

/* In ints: from this size on, a message takes a team of two. */
constexpr size_t LARGE = 128 << 10;

enum class Mode { Host, Gpu };

Mode mode;

CUstream stream()
{
    return mode == Mode::Host ? nullptr : own_stream();
}

void synchronize()
{
    if (mode != Mode::Host)
        gpu_wait();
}

template <typename T = int> class Array
{
public:
    explicit Array(const std::vector<T> &values)
        : buffer(buffer_alloc(mode == Mode::Host ? BUFFER_HOST : BUFFER_CUDA,
                              values.size() * sizeof(T)))
    {
        buffer_write(&buffer, 0, values.data(), buffer.bytes);
    }
    Array(const Array &) = delete;
    ~Array() { buffer_free(&buffer); }

    operator T *() const { return reinterpret_cast<T *>(buffer.data); }

    std::vector<T> read() const
    {
        std::vector<T> values(buffer.bytes / sizeof(T));
        synchronize();
        buffer_read(&buffer, 0, values.data(), buffer.bytes);
        return values;
    }

private:
    buffer_t buffer;
};

/* `blocks` runs of `count` rising numbers. Run b starts at first + b * step. */
Ints ramp(size_t count, int first, unsigned blocks = 1, int step = 0)
{
    Ints values(count * blocks);
    for (size_t b = 0; b < blocks; b++)
        std::iota(&values[b * count], &values[b * count] + count, first + b * step);
    return values;
}

Ints times(int factor, Ints values)
{
    for (int &value : values)
        value *= factor;
    return values;
}

ncclUniqueId shared_id(Rank &rank, unsigned maker = 0)
{
    ncclUniqueId id = {};
    uint64_t     words[sizeof(id) / 8];
    if (rank.id == maker) {
        EXPECT_EQ(ncclSuccess, ncclGetUniqueId(&id));
    }
    memcpy(words, &id, sizeof(id));
    for (uint64_t &word : words)
        word = rank.gather(word)[maker];
    memcpy(&id, words, sizeof(id));
    return id;
}

ncclResult_t settle(ncclComm_t comm)
{
    ncclResult_t state = ncclInProgress;
    while (ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress)
        usleep(200);
    return state;
}

/* A failure comes from the call itself or, where that returns at once, from the communicator. */
ncclResult_t outcome(ncclResult_t result, ncclComm_t comm)
{
    synchronize();
    return result == ncclSuccess ? settle(comm) : result;
}

void expect_member(ncclComm_t comm, int rank, int size)
{
    int answer = -1;
    ASSERT_NCCL(ncclCommUserRank(comm, &answer));
    EXPECT_EQ(rank, answer);
    ASSERT_NCCL(ncclCommCount(comm, &answer));
    EXPECT_EQ(size, answer);
    const Array        mine(Ints{rank}), all(Ints(size, -1));
    const ncclResult_t result = ncclAllGather(mine, all, 1, ncclInt, comm, stream());
    ASSERT_NCCL(result == ncclInProgress ? settle(comm) : result);
    EXPECT_EQ(ramp(size, 0), all.read());
}

ncclConfig_t nonblocking()
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking     = 0;
    return config;
}

Job nccl_job(unsigned ranks, Mode chosen)
{
    mode    = chosen;
    Job job = mode == Mode::Host ? Job(ranks) : gpu_job(ranks);
    job.env("NCCL_SOCKET_IFNAME", "lo");
    return job;
}

void run_bare(Job job, const Job::Body &body)
{
    job.run_bare([&](Rank &rank) {
        if (mode != Mode::Host) {
            ASSERT_STREQ(nullptr, gpu_open(static_cast<int>(rank.id)));
        }
        body(rank);
    });
}

/* The body may end the communicator itself, and then leaves NULL. */
using Body = std::function<void(Rank &, ncclComm_t &, int me)>;

void run(const Job &job, const Body &body)
{
    run_bare(job, [&](Rank &rank) {
        ncclComm_t comm;
        const int  me = static_cast<int>(rank.id);
        ASSERT_NCCL(ncclCommInitRank(&comm, rank.size, shared_id(rank), me));
        body(rank, comm, me);
        ASSERT_NCCL(ncclCommDestroy(comm));
    });
}

class CudaNccl : public testing::TestWithParam<Mode>
{
protected:
    static Job job(unsigned ranks) { return nccl_job(ranks, GetParam()); }
};

std::string mode_name(const testing::TestParamInfo<Mode> &info)
{
    return info.param == Mode::Host ? "Host" : "Gpu";
}

INSTANTIATE_TEST_SUITE_P(, CudaNccl, testing::Values(Mode::Host, Mode::Gpu), mode_name);

/* ---- Results ---- */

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

/* Each rank sends each, itself too, a large, a small and a large message, and sums in between. */
void check_messages(ncclComm_t comm, int me, int size)
{
    const size_t counts[] = {LARGE, 3, LARGE + 1}, each = 2 * LARGE + 4;
    const Array  out(ramp(each, 10 * me, size, 1)), in(Ints(each * size)), sum(Ints{1});
    ncclGroupStart();
    for (int peer = 0; peer < size; peer++) {
        size_t at = peer * each;
        for (const size_t count : counts)
            ASSERT_NCCL(
                ncclRecv(in + std::exchange(at, at + count), count, ncclInt, peer, comm, stream()));
    }
    ASSERT_NCCL(ncclAllReduce(sum, sum, 1, ncclInt, ncclSum, comm, stream()));
    for (int peer = 0; peer < size; peer++) {
        size_t at = peer * each;
        ncclGroupStart();
        for (const size_t count : counts)
            ASSERT_NCCL(ncclSend(out + std::exchange(at, at + count), count, ncclInt, peer, comm,
                                 stream()));
        ASSERT_NCCL(ncclGroupEnd());
    }
    ASSERT_NCCL(ncclGroupEnd());
    EXPECT_TRUE(ramp(each, me, size, 10) == in.read());
    EXPECT_EQ(Ints{size}, sum.read());
}

TEST_P(CudaNccl, AGroupsMessagesRunTogetherAndInOrder)
{
    run(job(3).env("UCC_COLL_TRACE", "info"), [](Rank &rank, ncclComm_t &comm, int me) {
        check_messages(comm, me, 3);
        check_messages(comm, me, 3);
        ASSERT_NCCL(ncclCommDestroy(std::exchange(comm, nullptr)));
        EXPECT_EQ(mode == Mode::Host ? 0 : 2 * (8 + 1), served_by_gpu(rank));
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

/* ---- Streams ---- */

/* Peers then have the array mapped, so that later calls on it can go ahead of their stream. */
void warm_up(ncclComm_t comm, const Array<> &data)
{
    ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
    synchronize();
}

/* With held streams, the load would wait for the calls, and they for the load. */
TEST(CudaNcclStreams, CallsReturnBeforeTheirStreamGetsThereAndAKernelMayBeLoadedThen)
{
    run(nccl_job(2, Mode::Gpu), [](Rank &, ncclComm_t comm, int me) {
        const Array input(Ints{20 + me}), data(Ints{0}), output(Ints{0});
        buffer_t    scratch = buffer_alloc(BUFFER_CUDA, 4);
        gpu_copy(output, data, sizeof(int));
        warm_up(comm, data);

        const Obstacle kernel;
        gpu_copy(data, input, sizeof(int));
        for (int i = 0; i < 5; i++) {
            ncclGroupStart();
            ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
            ASSERT_NCCL(ncclBcast(data, 1, ncclInt, i % 2, comm, stream()));
            ASSERT_NCCL(ncclGroupEnd());
            ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
        }
        gpu_copy(output, data, sizeof(int));
        ASSERT_NCCL(settle(comm));
        std::thread timer = kernel.end_after(me ? 50000 : 0);
        gpu_rewrite(&scratch);
        timer.join();
        EXPECT_EQ(Ints{41 << 9}, output.read());
        buffer_free(&scratch);
    });
}

TEST(CudaNcclStreams, AGroupOnTwoStreamsFollowsBoth)
{
    run(nccl_job(2, Mode::Gpu), [](Rank &, ncclComm_t comm, int me) {
        CUstream other;
        ASSERT_CUDA(cuStreamCreate, &other, CU_STREAM_NON_BLOCKING);
        const Array input(Ints{20 + me}), data(Ints{0}), beside(Ints{1}), own(Ints{0});
        const Array apart(Ints{1});
        gpu_copy(own, data, sizeof(int));
        warm_up(comm, data);

        const Obstacle kernel;
        std::thread    timer = kernel.end_after(me ? 50000 : 0);
        gpu_copy(data, input, sizeof(int));
        gpu_copy(own, input, sizeof(int));
        ncclGroupStart();
        ASSERT_NCCL(ncclAllReduce(apart, apart, 1, ncclInt, ncclSum, comm, other));
        ASSERT_NCCL(ncclSend(beside, 1, ncclInt, me, comm, other));
        ASSERT_NCCL(ncclRecv(own, 1, ncclInt, me, comm, stream()));
        ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
        ASSERT_NCCL(ncclGroupEnd());
        timer.join();
        EXPECT_EQ(Ints{41}, data.read());
        EXPECT_EQ(Ints{1}, own.read());
        EXPECT_EQ(Ints{2}, apart.read());
    });
}

TEST(CudaNcclStreams, GraphCaptureIsRefusedAndTheCommunicatorStays)
{
    run(noisy(nccl_job(1, Mode::Gpu)), [](Rank &, ncclComm_t comm, int) {
        void   *data;
        CUgraph graph;
        ASSERT_NCCL(ncclMemAlloc(&data, 4));
        expect_member(comm, 0, 1);
        ASSERT_CUDA(cuStreamBeginCapture, stream(), CU_STREAM_CAPTURE_MODE_GLOBAL);
        EXPECT_REFUSAL(ncclInvalidUsage, ncclBcast(data, 1, ncclInt, 0, comm, stream()),
                       "graph capture");
        ASSERT_CUDA(cuStreamEndCapture, stream(), &graph);
        expect_member(comm, 0, 1);
        ASSERT_NCCL(ncclMemFree(data));
    });
}

TEST(CudaNcclStreams, EachRankOfAThreadWorksOnItsOwnGpu)
{
    ONLY_ON_THE_DOUBLE("be sure of two GPUs");
    run_bare(noisy(nccl_job(1, Mode::Gpu).env("CUDA_DOUBLE_GPUS", "2")), [](Rank &) {
        ncclComm_t comms[3];
        EXPECT_REFUSAL(ncclInvalidArgument, ncclCommInitAll(comms, 3, nullptr), "no GPU 2");
        ASSERT_NCCL(ncclCommInitAll(comms, 2, nullptr));
        const Array first(Ints{1, 2});
        gpu_open(1);
        const Array second(Ints{10, 20});
        ncclGroupStart();
        for (int r = 0, device; r < 2; r++) {
            const Array<> &data = r ? second : first;
            ASSERT_NCCL(ncclCommCuDevice(comms[r], &device));
            EXPECT_EQ(r, device);
            ASSERT_NCCL(ncclAllReduce(data, data, 2, ncclInt, ncclSum, comms[r], nullptr));
        }
        ASSERT_NCCL(ncclGroupEnd());
        EXPECT_EQ((Ints{11, 22}), first.read());
        EXPECT_EQ((Ints{11, 22}), second.read());
        ASSERT_NCCL(ncclCommDestroy(comms[0]));
        ASSERT_NCCL(ncclCommDestroy(comms[1]));
    });
}

/* ---- Failures ---- */

TEST_P(CudaNccl, SurvivorsOfADeathGetItsRankAndShrink)
{
    Job three   = noisy(job(3));
    three.dying = {1};
    run(three, [](Rank &rank, ncclComm_t &comm, int me) {
        const Array data(Ints{1});
        int         dead = 1;
        ncclComm_t  rest;
        rank.meet();
        if (me == dead)
            raise(SIGKILL);
        EXPECT_REFUSAL(
            ncclRemoteError,
            outcome(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()), comm),
            "ncclAllReduce", "rank 1");
        EXPECT_EQ(ncclRemoteError, ncclBcast(data, 1, ncclInt, 0, comm, stream()));
        ASSERT_NCCL(ncclCommShrink(comm, &dead, 1, &rest, nullptr, NCCL_SHRINK_ABORT));
        ASSERT_NCCL(ncclCommAbort(std::exchange(comm, rest)));
        expect_member(rest, me / 2, 2);
    });
}

TEST_P(CudaNccl, AnAbortFreesTheRankAndFailsThoseThatWaitForIt)
{
    run(noisy(job(3)), [](Rank &rank, ncclComm_t &comm, int me) {
        const Array data{Ints(LARGE)};
        expect_member(comm, me, 3);
        if (me == 0) { /* It waits for rank 2, which never sends. */
            std::thread watchdog([&] {
                while (!rank.word(0))
                    usleep(100);
                usleep(50000);
                ASSERT_NCCL(ncclCommAbort(comm));
            });
            ncclGroupStart();
            ASSERT_NCCL(ncclRecv(data, LARGE, ncclInt, 2, comm, stream()));
            rank.word(0) = 1;
            EXPECT_EQ(ncclInvalidUsage, ncclGroupEnd());
            synchronize();
            watchdog.join();
            comm = nullptr;
        } else if (me == 1) {
            EXPECT_REFUSAL(ncclRemoteError,
                           outcome(ncclRecv(data, 1, ncclInt, 0, comm, stream()), comm),
                           "ncclRecv from rank 0 to rank 1");
        }
        rank.meet();
    });
}

TEST_P(CudaNccl, RanksThatDisagreeFailInsteadOfHanging)
{
    run(noisy(job(2)), [](Rank &rank, ncclComm_t comm, int me) {
        const Array data{Ints(LARGE + 1)};
        for (const size_t other : {size_t{0}, size_t{2}, LARGE + 1}) {
            ncclComm_t pair;
            ASSERT_NCCL(ncclCommSplit(comm, 0, 0, &pair, nullptr));
            const ncclResult_t result =
                outcome(!other ? ncclAllReduce(data, data, 1 + me, ncclInt, ncclSum, pair, stream())
                        : me   ? ncclRecv(data, other, ncclInt, 0, pair, stream())
                               : ncclSend(data, LARGE, ncclInt, 1, pair, stream()),
                        pair);
            EXPECT_TRUE(result == ncclInvalidUsage || result == ncclRemoteError) << other;
            rank.meet();
            ASSERT_NCCL(ncclCommDestroy(pair));
        }
        expect_member(comm, me, 2);
    });
}

TEST(CudaNcclStreams, AnAbortFailsAPeersQueuedCallWhichDestroyThenReports)
{
    run(noisy(nccl_job(2, Mode::Gpu)), [](Rank &rank, ncclComm_t &comm, int me) {
        const Array data(Ints{1});
        warm_up(comm, data);
        const Obstacle kernel;
        for (int i = 0; i < 3; i++)
            ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
        rank.meet();
        /* An abort frees GPU memory, and so waits for its own streams. */
        std::thread timer([&] {
            while (me == 1 && !rank.word(0))
                usleep(100);
            kernel.end();
        });
        if (me == 1) {
            ASSERT_NCCL(ncclCommAbort(std::exchange(comm, nullptr)));
        }
        synchronize();
        rank.word(0) = 1;
        timer.join();
        EXPECT_EQ(me ? ncclSuccess : ncclRemoteError,
                  ncclCommDestroy(std::exchange(comm, nullptr)));
        EXPECT_EQ(Ints{2}, data.read());
    });
}

TEST(CudaNcclStreams, AProcessMayExitAsSoonAsItsCallHasReturned)
{
    run(nccl_job(2, Mode::Gpu), [](Rank &rank, ncclComm_t &comm, int me) {
        static const Array<> &data = *new Array(Ints{1});
        warm_up(comm, data);
        const Obstacle kernel;
        ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
        rank.meet();
        usleep(me ? 200000 : 0);
        kernel.end();
        if (me == 1) {
            EXPECT_EQ(Ints{4}, data.read());
        } else {
            static ncclComm_t volatile kept;
            kept = std::exchange(comm, kept); /* For the leak check. */
        }
    });
}

TEST(CudaNcclStreams, AProcessMayExitWhileACallWaitsForAPeer)
{
    run(noisy(nccl_job(2, Mode::Gpu)), [](Rank &rank, ncclComm_t &comm, int me) {
        static ncclComm_t     eager; /* These two stay for the leak check. */
        static const Array<> &data   = *new Array(Ints{1});
        ncclConfig_t          config = nonblocking();
        const ncclResult_t    result = ncclCommSplit(comm, 0, me, &eager, &config);
        ASSERT_NCCL(result == ncclInProgress ? settle(eager) : result);
        rank.meet();
        if (me == 0) {
            EXPECT_EQ(ncclInProgress, ncclRecv(data, 1, ncclInt, 1, eager, stream()));
            return;
        }
        while (!rank.gone(0))
            usleep(1000);
        ncclRecv(data, 1, ncclInt, 0, eager, stream());
        EXPECT_REFUSAL(ncclRemoteError, settle(eager), "rank 0");
        /* Its abort or its goodbye may come first. Had its call stayed open, neither would. */
        EXPECT_FALSE(mentions(ncclGetLastError(nullptr), {"has died"}));
        ASSERT_NCCL(ncclCommAbort(eager));
    });
}

TEST(CudaNcclCalls, ABadArgumentIsNamedAndHasNoEffect)
{
    run(noisy(nccl_job(2, Mode::Host)), [](Rank &, ncclComm_t comm, int me) {
        int          x = 0;
        ncclComm_t   made;
        ncclRedOp_t  op;
        ncclConfig_t blank = {};
        const auto   bad   = ncclInvalidArgument;
        EXPECT_REFUSAL(bad, ncclBcast(&x, 1, ncclInt, 2, comm, nullptr), "no rank 2");
        EXPECT_REFUSAL(bad, ncclSend(&x, 1, ncclInt, -1, comm, nullptr), "no rank -1");
        EXPECT_REFUSAL(bad, ncclBcast(nullptr, 1, ncclInt, 0, comm, nullptr), "NULL");
        EXPECT_REFUSAL(bad, ncclBcast(&x, 1, ncclInt, 0, nullptr, nullptr), "NULL");
        EXPECT_REFUSAL(bad, ncclBcast(&x, 1, ncclNumTypes, 0, comm, nullptr), "no datatype");
        EXPECT_REFUSAL(bad, ncclBcast(&x, ~0UL, ncclInt, 0, comm, nullptr), "overflows");
        EXPECT_REFUSAL(bad, ncclAllReduce(&x, &x, 1, ncclInt, ncclNumOps, comm, nullptr),
                       "no operation");
        EXPECT_REFUSAL(bad, ncclAllReduce(&x, &x, 1, ncclFloat8e4m3, ncclSum, comm, nullptr),
                       "8-bit");
        ASSERT_NCCL(ncclRedOpCreatePreMulSum(&op, &x, ncclFloat, ncclScalarHostImmediate, comm));
        EXPECT_REFUSAL(bad, ncclAllReduce(&x, &x, 1, ncclInt, op, comm, nullptr),
                       "another datatype");
        EXPECT_REFUSAL(bad, ncclCommInitRank(&made, 1, {}, 0), "ncclGetUniqueId");
        EXPECT_REFUSAL(bad, ncclCommSplit(comm, 0, 0, &made, &blank), "NCCL_CONFIG_INITIALIZER");
        EXPECT_REFUSAL(bad, ncclCommShrink(comm, &me, 1, &made, nullptr, 0), "leave out");
        EXPECT_EQ(nullptr, made);
        EXPECT_REFUSAL(ncclInvalidUsage, ncclSend(&x, 1, ncclInt, me, comm, nullptr), "itself");
        EXPECT_REFUSAL(ncclInvalidUsage, ncclGroupEnd(), "no group");

        ncclGroupStart();
        ASSERT_NCCL(ncclRecv(&x, 1, ncclInt, !me, comm, nullptr));
        EXPECT_EQ(bad, ncclSend(&x, 1, ncclInt, 2, comm, nullptr));
        EXPECT_EQ(bad, ncclGroupEnd());
        expect_member(comm, me, 2);
    });
}

TEST(CudaNcclCalls, WithoutBlockingTheProgramPollsOrAborts)
{
    run_bare(noisy(nccl_job(2, Mode::Host)), [](Rank &rank) {
        const int          me = static_cast<int>(rank.id);
        const ncclUniqueId id = shared_id(rank), unused = shared_id(rank);
        ncclConfig_t       config = nonblocking();
        ncclComm_t         comm, lonely;
        int                x = 0;
        if (me == 0) {
            EXPECT_EQ(ncclInProgress, ncclCommInitRankConfig(&comm, 2, id, 0, &config));
            EXPECT_EQ(ncclInProgress, ncclCommInitRankConfig(&lonely, 2, unused, 0, &config));
            usleep(20000);
            ASSERT_NCCL(ncclCommAbort(lonely));
        }
        rank.meet();
        if (me == 1)
            ncclCommInitRankConfig(&comm, 2, id, 1, &config);
        ASSERT_NCCL(settle(comm));
        expect_member(comm, me, 2);

        EXPECT_EQ(ncclInProgress, ncclRecv(&x, 1, ncclInt, !me, comm, nullptr));
        rank.meet();
#if NCCL_VERSION_CODE >= 22807
        ncclCommRevoke(comm, 0);
        ASSERT_NCCL(settle(comm));
        EXPECT_REFUSAL(ncclInvalidUsage, ncclBcast(&x, 1, ncclInt, 0, comm, nullptr), "revoked");
#endif
        ASSERT_NCCL(ncclCommAbort(comm));
    });
}

/* The header may be older than these calls. */
TEST(CudaNcclCalls, ThoseOfLaterVersionsRunOrAreRefusedByName)
{
    run(noisy(nccl_job(2, Mode::Host)), [](Rank &, ncclComm_t comm, int me) {
        const auto reduce =
            reinterpret_cast<ncclResult_t (*)(int *, int *, size_t, ncclDataType_t, ncclRedOp_t,
                                              int, ncclComm_t, void *, const size_t *)>(
                dlsym(RTLD_DEFAULT, "ncclReduceConfig"));
        const auto resume =
            reinterpret_cast<ncclResult_t (*)(ncclComm_t)>(dlsym(RTLD_DEFAULT, "ncclCommResume"));
        size_t config[9] = {sizeof(config)};
        int    x         = 2 + me;
        ASSERT_NCCL(reduce(&x, &x, 1, ncclInt, ncclProd, 1, comm, nullptr, config));
        EXPECT_EQ(me ? 6 : 2, x);
        config[8] = 1;
        EXPECT_REFUSAL(ncclInvalidUsage,
                       reduce(&x, &x, 1, ncclInt, ncclSum, 1, comm, nullptr, config),
                       "launchCompletionEvent");
        EXPECT_REFUSAL(ncclInvalidUsage, resume(comm), "ncclCommResume");
    });
}

size_t threads()
{
    return list_directory("/proc/self/task").size();
}

TEST(CudaNcclCalls, AnIdleCommunicatorSleepsAndADestroyedOneLeavesNothing)
{
    run(nccl_job(2, Mode::Host), [](Rank &rank, ncclComm_t comm, int me) {
        rusage before, after;
        expect_member(comm, me, 2);
        usleep(50000);
        getrusage(RUSAGE_SELF, &before);
        usleep(200000);
        getrusage(RUSAGE_SELF, &after);
        EXPECT_LT(after.ru_nvcsw + after.ru_nivcsw - before.ru_nvcsw - before.ru_nivcsw, 200);
        const auto micros = [](const rusage &use) {
            return (use.ru_utime.tv_sec + use.ru_stime.tv_sec) * 1000000 + use.ru_utime.tv_usec +
                   use.ru_stime.tv_usec;
        };
        EXPECT_LT(micros(after) - micros(before), 50000);

        const size_t had_threads = threads(), had_descriptors = open_descriptors();
        ncclUniqueId ids[] = {shared_id(rank, 1), shared_id(rank, 0), shared_id(rank, 1)};
        ncclComm_t   second;
        ASSERT_NCCL(ncclCommInitRankScalable(&second, 2, me, 3, ids, nullptr));
        check_messages(second, me, 2);
        ASSERT_NCCL(ncclCommDestroy(second));
        rank.doing("waiting for threads and descriptors to go");
        while (threads() > had_threads || open_descriptors() > had_descriptors)
            usleep(1000);
    });
}

/* ---- The rendezvous. Only these tests know what is in an id. ---- */

struct Id {
    char        magic[8];
    sockaddr_in address;
    char        room_for_ipv6[12];
    char        secret[32];
    char        rest[60];

    explicit Id(const ncclUniqueId &id) { memcpy(static_cast<void *>(this), &id, sizeof(id)); }
    operator ncclUniqueId() const
    {
        ncclUniqueId id;
        memcpy(&id, this, sizeof(id));
        return id;
    }

    int dial(const std::string &words = "") const
    {
        EXPECT_EQ(htonl(INADDR_LOOPBACK), address.sin_addr.s_addr);
        const int fd = socket(AF_INET, SOCK_STREAM, 0);
        EXPECT_EQ(0, connect(fd, reinterpret_cast<const sockaddr *>(&address), sizeof(address)));
        send(fd, words.data(), words.size(), MSG_NOSIGNAL);
        return fd;
    }

    /* From now on the id leads to a socket of the test's own. */
    int divert()
    {
        socklen_t length = sizeof(address);
        const int fd     = socket(AF_INET, SOCK_STREAM, 0);
        address.sin_port = 0;
        EXPECT_EQ(0, bind(fd, reinterpret_cast<sockaddr *>(&address), length) || listen(fd, 1) ||
                         getsockname(fd, reinterpret_cast<sockaddr *>(&address), &length));
        return fd;
    }
};

void expect_hang_up(int fd)
{
    for (char bytes[256]; recv(fd, bytes, sizeof(bytes), 0) > 0;)
        ;
    close(fd);
}

void join_and_leave(const ncclUniqueId &id, int rank, int size)
{
    ncclComm_t comm;
    ASSERT_NCCL(ncclCommInitRank(&comm, size, id, rank));
    expect_member(comm, rank, size);
    ASSERT_NCCL(ncclCommDestroy(comm));
}

TEST(CudaNcclRendezvous, StrangersNeitherGetInNorStallIt)
{
    run_bare(noisy(nccl_job(2, Mode::Host)), [](Rank &rank) {
        const Id id(shared_id(rank));
        Id       guess = id;
        if (rank.id == 1) {
            ncclComm_t comm;
            for (int i = 0; i < 300; i++) /* Silent ones, and ones that stop half-way. */
                id.dial(std::string(i % 3 * 20, 'x'));
            expect_hang_up(id.dial(std::string(4096, '\xff')));
            guess.secret[31] ^= 1;
            EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 2, guess, 1), "another id");
        }
        join_and_leave(id, static_cast<int>(rank.id), 2);
    });
}

TEST(CudaNcclRendezvous, TheWireShowsNoSecretAndItsReplayIsRefused)
{
    run_bare(nccl_job(1, Mode::Host), [](Rank &rank) {
        const Id    id(shared_id(rank));
        Id          relayed  = id;
        const int   listener = relayed.divert();
        std::string heard[2];
        std::thread relay([&] {
            close(accept(listener, nullptr, nullptr)); /* A guest that is pushed out dials again. */
            pollfd ends[2] = {{accept(listener, nullptr, nullptr), POLLIN}, {id.dial(), POLLIN}};
            for (bool replayed = false; poll(ends, 2, -1) > 0;) {
                const int     from = !ends[0].revents;
                char          bytes[4096];
                const ssize_t got = recv(ends[from].fd, bytes, sizeof(bytes), 0);
                if (got <= 0)
                    break;
                heard[from].append(bytes, got);
                /* Were it admitted, the rank itself would then come twice. */
                if (heard[0].size() > 100 && !std::exchange(replayed, true))
                    expect_hang_up(id.dial(heard[0]));
                send(ends[!from].fd, bytes, got, MSG_NOSIGNAL);
            }
            close(ends[1].fd);
        });
        join_and_leave(relayed, 0, 1);
        relay.join();
        for (const std::string &bytes : heard) {
            EXPECT_LT(1024U, bytes.size());
            EXPECT_EQ(std::string::npos, bytes.find(std::string(id.secret, 8)));
            EXPECT_EQ(std::string::npos,
                      bytes.find(std::string(8, '\0'))); /* An address has many. */
        }
    });
}

/* An allgather that times out keeps its buffer, which the leak check would report. */
TEST(CudaNcclRendezvous, ASilentListenerAndAnAbsentRankEndAtTheDeadlineUnsanitized)
{
    Job job = noisy(nccl_job(2, Mode::Host).env(0, "UCC_SETUP_TIMEOUT", "0.3"));
    run_bare(job, [](Rank &rank) {
        Id         id(shared_id(rank));
        ncclComm_t comm;
        if (rank.id == 1) {
            EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 3, id, 1), "cannot meet");
        } else {
            EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 3, id, 0), "UCC_SETUP_TIMEOUT");
            id.divert();
            EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 3, id, 0), "UCC_SETUP_TIMEOUT");
        }
        EXPECT_EQ(nullptr, comm);
        rank.meet();
    });
}

TEST(CudaNcclRendezvous, AMistakeFailsAllThatHaveCome)
{
    run_bare(noisy(nccl_job(2, Mode::Host)), [](Rank &rank) {
        const int    me = static_cast<int>(rank.id);
        ncclComm_t   comm;
        ncclUniqueId id = shared_id(rank);
        EXPECT_REFUSAL(ncclInvalidUsage, ncclCommInitRank(&comm, 2, id, 1),
                       "rank 1 has come twice");
        id = shared_id(rank);
        EXPECT_REFUSAL(ncclInvalidUsage, ncclCommInitRank(&comm, 2 + me, id, me), "another counts");

        id = shared_id(rank);
        if (me == 1) {
            ncclConfig_t blank = {};
            EXPECT_EQ(ncclInvalidArgument, ncclCommInitRankConfig(&comm, 2, id, 1, &blank));
        } else {
            EXPECT_REFUSAL(ncclRemoteError, ncclCommInitRank(&comm, 2, id, 0), "cannot meet");
        }
        rank.meet();
        setenv("NCCL_SOCKET_IFNAME", "=l", 1);
        EXPECT_REFUSAL(ncclInvalidUsage, ncclGetUniqueId(&id), "NCCL_SOCKET_IFNAME");
    });
}

} // namespace
#endif
