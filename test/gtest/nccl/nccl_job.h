/* Jobs on our NCCL library, as a program sees it that is compiled against NCCL's own header. */
#ifndef TEST_NCCL_JOB_H
#define TEST_NCCL_JOB_H

#include "../cuda/gpu_job.h"
#include "../harness/sandbox.h"

#include <nccl.h>

#include <cstring>
#include <numeric>

#define ASSERT_NCCL(call) ASSERT_EQ(ncclSuccess, call) << ncclGetLastError(nullptr)
#define EXPECT_REFUSAL(result, call, ...) \
    EXPECT_EQ(result, call);              \
    EXPECT_TRUE(mentions(ncclGetLastError(nullptr), {__VA_ARGS__}))

using Ints = std::vector<int>;

/* In ints: a message of this size is far too large to be buffered. */
constexpr size_t LARGE = 128 << 10;

enum class Mode { Host, Gpu };

inline Mode mode;

inline CUstream stream()
{
    return mode == Mode::Host ? nullptr : own_stream();
}

inline void synchronize()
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
inline Ints ramp(size_t count, int first, unsigned blocks = 1, int step = 0)
{
    Ints values(count * blocks);
    for (size_t b = 0; b < blocks; b++)
        std::iota(&values[b * count], &values[b * count] + count, first + b * step);
    return values;
}

inline Ints times(int factor, Ints values)
{
    for (int &value : values)
        value *= factor;
    return values;
}

inline ncclUniqueId shared_id(Rank &rank, unsigned maker = 0)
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

inline ncclResult_t settle(ncclComm_t comm)
{
    ncclResult_t state = ncclInProgress;
    while (ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress)
        usleep(200);
    return state;
}

/* A failure comes from the call itself or, where that returns at once, from the communicator. */
inline ncclResult_t outcome(ncclResult_t result, ncclComm_t comm)
{
    synchronize();
    return result == ncclSuccess ? settle(comm) : result;
}

inline void expect_member(ncclComm_t comm, int rank, int size)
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

inline ncclConfig_t nonblocking()
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking     = 0;
    return config;
}

inline Job nccl_job(unsigned ranks, Mode chosen)
{
    mode    = chosen;
    Job job = mode == Mode::Host ? Job(ranks) : gpu_job(ranks);
    job.env("NCCL_SOCKET_IFNAME", "lo");
    return job;
}

inline void run_bare(Job job, const Job::Body &body)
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

inline void run(const Job &job, const Body &body)
{
    run_bare(job, [&](Rank &rank) {
        ncclComm_t comm;
        const int  me = static_cast<int>(rank.id);
        ASSERT_NCCL(ncclCommInitRank(&comm, rank.size, shared_id(rank), me));
        body(rank, comm, me);
        ASSERT_NCCL(ncclCommDestroy(comm));
    });
}

/* Each rank sends each, itself too, a large, a small and a large message, and sums in between. */
inline void check_messages(ncclComm_t comm, int me, int size)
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

/* Peers then have the array mapped, so that later calls on it can go ahead of their stream. */
inline void warm_up(ncclComm_t comm, const Array<> &data)
{
    ASSERT_NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream()));
    synchronize();
}

class CudaNccl : public testing::TestWithParam<Mode>
{
protected:
    static Job job(unsigned ranks)
    {
        return nccl_job(ranks, GetParam()).env("CUDA_DOUBLE_MPS", "1");
    }
};

#endif
