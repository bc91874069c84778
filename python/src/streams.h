/* Orders PyTorch's streams and the library's calls. */
#ifndef TUTTI_TORCH_STREAMS_H
#define TUTTI_TORCH_STREAMS_H

#include "context.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/version.h>

#define TUTTI_HAS_NATIVE_HANDLE (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR > 10)
#if !TUTTI_HAS_NATIVE_HANDLE
extern "C" __attribute__((weak)) int32_t aoti_torch_get_current_cuda_stream(int32_t, void **);
#endif

namespace tutti
{

inline c10::Stream current_stream(c10::Device device)
{
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/* While it lives, the stream's CUDA context is current, which the default stream needs. */
class DriverStream
{
public:
    explicit DriverStream(c10::Stream stream) : guard_(stream)
    {
#if TUTTI_HAS_NATIVE_HANDLE
        handle_ = stream.native_handle();
#else
        TORCH_CHECK(aoti_torch_get_current_cuda_stream &&
                    !aoti_torch_get_current_cuda_stream(stream.device_index(), &handle_));
#endif
        /* The runtime gives a thread its context only at the first call that needs one. */
        static thread_local c10::DeviceIndex bound = -1;
        if (bound != stream.device_index() && !captures()) {
            stream.query();
            bound = stream.device_index();
        }
    }

    /* The default stream never does. */
    bool captures() const
    {
        int answer = false;
        if (handle_)
            check(tutti_stream_captures(handle_, &answer));
        return answer;
    }

    /* The least that the library advises for any of them. */
    tutti_advice_t advice(c10::ArrayRef<ucc_coll_req_h> requests) const
    {
        tutti_advice_t least = TUTTI_ADVICE_ENQUEUE, each;
        for (ucc_coll_req_h request : requests) {
            tutti_request_prepare(request, handle_, &each);
            least = std::min(least, each);
        }
        return least;
    }

    void open(ucc_team_h team, double seconds) const
    {
        if (const ucc_status_t status = tutti_team_open_streams(team, handle_, seconds);
            status != UCC_ERR_NOT_SUPPORTED)
            check(status);
    }

    void enqueue(c10::ArrayRef<ucc_coll_req_h> requests) const
    {
        check(tutti_requests_enqueue(requests.data(), requests.size(), handle_));
    }

    tutti_mark_t mark() const
    {
        tutti_mark_t mark;
        check(tutti_stream_mark(handle_, &mark));
        return mark;
    }

    void wait(const tutti_mark_t &mark) const
    {
        check(tutti_stream_wait(handle_, &mark));
    }

private:
    const c10::StreamGuard guard_;
    void                  *handle_ = nullptr;
};

} // namespace tutti

#endif
