/* A send or a receive on Rank::world, with its buffer. */
#ifndef TEST_HARNESS_TRANSFER_H
#define TEST_HARNESS_TRANSFER_H

#include "job.h"
#include "random.h"

#include <ucc/api/tutti_ext.h>

#include <cmath>
#include <utility>

class Transfer
{
public:
    /* Both post it. A send's bytes follow from `seed`. */
    static Transfer send(const Rank &rank, uint32_t to, uint32_t tag, size_t bytes, uint64_t seed)
    {
        return {rank, tutti_send_init, to, tag, pattern(bytes, seed)};
    }
    static Transfer recv(const Rank &rank, uint32_t from, uint32_t tag, size_t bytes)
    {
        return {rank, tutti_recv_init, from, tag, std::vector<char>(bytes, UNTOUCHED)};
    }

    Transfer(Transfer &&other) noexcept
        : request(std::exchange(other.request, nullptr)), data(std::move(other.data))
    {
    }
    ~Transfer()
    {
        if (request) {
            EXPECT_OK(ucc_collective_finalize(request));
        }
    }

    ucc_status_t finish() const { return tutti_request_wait(request, INFINITY); }

    /* It has received that send, and the rest of its buffer is as it was. */
    testing::AssertionResult holds(uint32_t from, size_t bytes, uint64_t seed) const
    {
        uint32_t          got_from  = 0;
        size_t            got_bytes = 0;
        std::vector<char> due       = pattern(bytes, seed);
        due.resize(data.size(), UNTOUCHED);
        if (tutti_recv_result(request, &got_from, &got_bytes) != UCC_OK || got_from != from ||
            got_bytes != bytes)
            return testing::AssertionFailure() << got_bytes << " bytes came from rank " << got_from;
        return data == due ? testing::AssertionSuccess()
                           : testing::AssertionFailure() << "wrong bytes";
    }

    ucc_coll_req_h request = nullptr;

private:
    static constexpr char UNTOUCHED = 0x5a;

    Transfer(const Rank &rank, decltype(tutti_send_init) init, uint32_t peer, uint32_t tag,
             std::vector<char> bytes)
        : data(std::move(bytes))
    {
        const tutti_transfer_args_t args = {data.data(), data.size(), UCC_MEMORY_TYPE_HOST, peer,
                                            tag};
        EXPECT_OK(init(&args, &request, rank.world.handle));
        EXPECT_OK(ucc_collective_post(request));
    }

    static std::vector<char> pattern(size_t bytes, uint64_t seed)
    {
        std::vector<char> result(bytes, static_cast<char>(seed));
        for (size_t at = 0; at < bytes; at += 1 + at / 256)
            result[at] = static_cast<char>(mix(seed, at));
        return result;
    }

    std::vector<char> data;
};

#endif
