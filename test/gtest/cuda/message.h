/* A send or a receive on Rank::world, with a buffer of any kind of memory. */
#ifndef TEST_CUDA_MESSAGE_H
#define TEST_CUDA_MESSAGE_H

#include "gpu_job.h"

#include <ucc/api/tutti_ext.h>

#include <cmath>

class Message
{
public:
    using Bytes = std::vector<char>;

    static Bytes noise(size_t bytes, uint64_t seed)
    {
        Bytes result(bytes);
        for (size_t at = 0; at < bytes; at += 8) {
            const uint64_t word = mix(seed, at);
            memcpy(&result[at], &word, std::min(sizeof(word), bytes - at));
        }
        return result;
    }

    /* Its buffer starts as noise(bytes, seed). Unless `stated`, the library must find its kind. */
    Message(const Rank &rank, decltype(tutti_send_init) init, uint32_t peer, size_t bytes,
            uint64_t seed, buffer_kind_t kind = BUFFER_CUDA, bool stated = true)
        : buffer(buffer_alloc(kind, bytes))
    {
        const tutti_transfer_args_t args = {
            buffer.data, bytes, stated ? buffer_kinds[kind].type : UCC_MEMORY_TYPE_UNKNOWN, peer,
            7};
        buffer_write(&buffer, 0, noise(bytes, seed).data(), bytes);
        gpu_wait();
        EXPECT_OK(init(&args, &request, rank.world.handle));
    }
    Message(const Message &) = delete;
    ~Message()
    {
        EXPECT_OK(ucc_collective_finalize(request));
        buffer_free(&buffer);
    }

    void post() const { ASSERT_OK(ucc_collective_post(request)); }
    void post_after_the_stream() const
    {
        tutti_mark_t mark;
        ASSERT_OK(tutti_stream_mark(own_stream(), &mark));
        ASSERT_OK(tutti_collective_post_after(request, &mark));
    }
    ucc_status_t wait(double seconds = INFINITY) const
    {
        return tutti_request_wait(request, seconds);
    }
    Bytes read() const
    {
        Bytes bytes(buffer.bytes);
        buffer_read(&buffer, 0, bytes.data(), bytes.size());
        return bytes;
    }

    buffer_t       buffer;
    ucc_coll_req_h request = nullptr;
};

#endif
