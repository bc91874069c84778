/* One operation as PyTorch sees it: its tensors, their dense stand-ins, and its future.
 *
 * On a GPU its calls follow a mark on the caller's stream. Whoever comes first once they are ready
 * settles the work on a stream: that waits for their end, makes the copies and records an event,
 * for which other streams wait. No stream ever waits for the host, since a kernel's first launch
 * waits for all streams, and keeps our threads from launching meanwhile. */
#ifndef TUTTI_TORCH_WORK_H
#define TUTTI_TORCH_WORK_H

#include "engine.h"
#include "streams.h"

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/Event.h>

namespace tutti
{

using Tensors  = std::vector<at::Tensor>;
using Duration = std::chrono::milliseconds;

class Work final : public Owner
{
public:
    Work(Engine &engine, std::shared_ptr<Task> task, uint64_t number, int rank, c10d::OpType type,
         const char *title, const Tensors &profiled)
        : Owner(rank, type, title, profiled), engine_(engine), task_(std::move(task)),
          number_(number)
    {
    }

    /* ---- Putting it together ---- */

    /* The tensor itself if its elements lie in order as `type`, or else a copy. */
    at::Tensor read(const at::Tensor &tensor, std::optional<at::ScalarType> type = {})
    {
        admit(tensor);
        if (!is_plain(tensor, type))
            return hold(blank(tensor, type).copy_(tensor));
        inputs_.push_back(extent(tensor));
        return hold(tensor);
    }

    /* The same for a result, which is also copied if it overlaps what the call has read so far.
     * `reads` says whether its present values count. */
    at::Tensor write(const at::Tensor &tensor, std::optional<at::ScalarType> type = {},
                     bool reads = false)
    {
        admit(tensor);
        if (is_plain(tensor, type) && !overlaps_input(tensor)) {
            results_.push_back(tensor);
            tensor.mutable_data_ptr(); /* Ends a copy-on-write. */
            return tensor;
        }
        const at::Tensor dense = reads ? blank(tensor, type).copy_(tensor) : blank(tensor, type);
        write_from(tensor, dense);
        return dense;
    }

    /* The library takes the one overlap in which `block` is this rank's own within `whole`. */
    void allow_in_place(const at::Tensor &block, const at::Tensor &whole, int rank)
    {
        if (extent(block).first == extent(whole).first + rank * block.nbytes())
            inputs_.clear();
    }

    void write_from(const at::Tensor &tensor, const at::Tensor &source)
    {
        admit(tensor);
        results_.push_back(tensor);
        then([tensor, source] { tensor.copy_(source); });
    }

    /* A result that the calls leave as it is. */
    void report(const at::Tensor &tensor)
    {
        place_on(tensor.device());
        results_.push_back(tensor);
    }

    const at::Tensor &hold(const at::Tensor &tensor) { return held_.emplace_back(tensor); }

    void then(std::function<void()> step) { steps_.push_back(std::move(step)); }

    void admit(const at::Tensor &tensor)
    {
        TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_quantized() &&
                             !tensor.is_nested(),
                         "this call takes no sparse, quantized or nested tensors");
        place_on(tensor.device());
    }

    void place_on(at::Device device)
    {
        TORCH_CHECK_VALUE(device_.value_or(device) == device, "a call's tensors are on both ",
                          *device_, " and ", device);
        device_ = device;
    }

    void set_timeout(std::optional<Duration> timeout) { timeout_ = timeout; }

    void set_source(int rank) { source_ = rank; }

    void call(ucc_coll_args_t args)
    {
        args.mask |= UCC_COLL_ARGS_FIELD_FLAGS;
        args.flags |= UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
        if (timeout_)
            args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
        args.timeout = std::chrono::duration<double>(timeout_.value_or(kNoTimeout)).count();
        inputs_.clear();
        engine_.add_call(*task_, args);
    }

    /* The calls so far need all that the current stream holds now. */
    void follow_stream()
    {
        if (!is_on_gpu())
            return;
        const c10::Stream  stream = current_stream(*device_);
        const tutti_mark_t mark   = DriverStream(stream).mark();
        for (Task::Call &call : task_->calls)
            call.after = call.after.value_or(mark);
        one_stream_ &= stream_.value_or(stream) == stream;
        stream_ = stream;
    }

    void start(bool async)
    {
        engine_.start(task_, c10::intrusive_ptr<Work>::reclaim_copy(this), !async);
        if (!async)
            wait();
    }

    /* ---- c10d::Work ---- */

    /* As with NCCL, only a wait with a timeout holds the host until the GPU is done. */
    bool wait(Duration timeout = kNoTimeout) override
    {
        const auto deadline =
            timeout == kNoTimeout ? Clock::time_point::max() : Clock::now() + timeout;
        if (!task_->ended && engine_.is_inherited())
            fail("a forked child cannot wait for its parent's work");
        if (!engine_.wait(*task_, timeout != kNoTimeout, deadline))
            fail(c10::str("the wait for ", c10d::opTypeToString(opType_), " has timed out after ",
                          timeout.count(), " ms"));

        const auto stream = is_on_gpu() ? std::optional(current_stream(*device_)) : std::nullopt;
        settle_on(stream);
        Owner::wait(kNoTimeout);
        std::unique_lock lock(mutex_);
        const auto       future = future_;
        lock.unlock();
        if (future) /* Another thread may be about to complete it. */
            future->wait();
        task_->health->check();
        if (event_)
            event_->block(*stream);
        /* The allocator hands memory on in the order of the stream that it was taken on. */
        if (!event_ || (one_stream_ && stream == stream_)) {
            let_go();
            engine_.disown(*task_);
        } else if (task_->ended) { /* So no finisher will wait for the copies. */
            conclude();
        }
        return true;
    }

    bool isCompleted() override
    {
        if (!Owner::isCompleted())
            return false;
        const c10::OptionalDeviceGuard guard(device_);
        return !event_ || event_->query();
    }

    Tensors result() override
    {
        TORCH_CHECK(Owner::isCompleted(), "a work has no result before it has completed");
        return results_;
    }

    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override
    {
        std::unique_lock lock(mutex_);
        if (future_)
            return future_;
        future_ = c10::make_intrusive<c10::ivalue::Future>(
            c10::ListType::ofTensors(),
            is_on_gpu() ? std::vector<at::Device>{*device_} : std::vector<at::Device>{});
        const bool late = settled_;
        lock.unlock();
        if (late)
            complete_future();
        else if (is_on_gpu() && engine_.want(*task_))
            settle();
        return future_;
    }

    int sourceRank() const override { return source_ ? *source_ : Owner::sourceRank(); }

    uint64_t getSequencenumber() const override { return number_; }

private:
    using Extent = std::pair<uintptr_t, uintptr_t>;

    static Extent extent(const at::Tensor &dense)
    {
        const auto start = uintptr_t(dense.const_data_ptr());
        return {start, start + dense.nbytes()};
    }

    bool overlaps_input(const at::Tensor &dense) const
    {
        const Extent output = extent(dense);
        return std::ranges::any_of(inputs_, [&](const Extent &input) {
            return input.first < output.second && output.first < input.second;
        });
    }

    static bool is_plain(const at::Tensor &tensor, std::optional<at::ScalarType> type)
    {
        return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
               type.value_or(tensor.scalar_type()) == tensor.scalar_type();
    }

    static at::Tensor blank(const at::Tensor &like, std::optional<at::ScalarType> type)
    {
        return at::empty(like.sizes(), like.options().dtype(type.value_or(like.scalar_type())));
    }

    bool is_on_gpu() const { return device_ && !device_->is_cpu(); }

    std::optional<c10::Stream> aside() const
    {
        return is_on_gpu() ? std::optional(side_stream(*device_)) : std::nullopt;
    }

    void take_steps(std::optional<c10::Stream> stream)
    {
        const tutti_mark_t end = engine_.promise(*task_);
        if (!end.word && steps_.empty())
            return;
        const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
        const c10::OptionalStreamGuard             guard(stream);
        if (end.word)
            DriverStream(*stream).wait(end);
        for (const std::function<void()> &step : steps_)
            step();
        if (stream)
            event_.emplace(stream->device_type()).record(*stream);
    }

    void complete_future() noexcept
    {
        try {
            if (failure_)
                std::rethrow_exception(failure_);
            const c10::OptionalStreamGuard guard(aside());
            if (event_)
                event_->block(*guard.current_stream());
            future_->markCompleted(c10::IValue(results_));
        } catch (...) {
            future_->setErrorIfNeeded(std::current_exception());
        }
    }

    void settle_on(std::optional<c10::Stream> stream) noexcept
    {
        if (claimed_.exchange(true))
            return;
        try {
            take_steps(stream);
        } catch (...) {
            failure_ = std::current_exception();
        }
        std::unique_lock lock(mutex_);
        const bool       awaited = future_.defined();
        settled_                 = true;
        lock.unlock();
        finish(failure_);
        if (awaited)
            complete_future();
    }

    void let_go()
    {
        std::unique_lock lock(mutex_);
        const auto       steps = std::exchange(steps_, {});
        const auto       held  = std::exchange(held_, {});
        lock.unlock();
    }

    void settle() noexcept override { settle_on(aside()); }

    void conclude() noexcept override
    {
        try {
            settle();
            std::unique_lock lock(mutex_);
            cv_.wait(lock, [&] { return completed_; });
            lock.unlock();
            if (event_)
                event_->synchronize();
        } catch (const c10::Error &) { /* The GPU has failed, which its next use will say. */
        }
        let_go(); /* The GPU is done with them, so the allocator may hand them to any stream. */
    }

    Engine                     &engine_;
    const std::shared_ptr<Task> task_;
    const uint64_t              number_;
    std::optional<Duration>     timeout_;
    c10::SmallVector<Extent, 2> inputs_; /* Of the call that is being put together. */
    std::optional<at::Device>   device_;
    std::optional<c10::Stream>  stream_;
    bool                        one_stream_ = true;
    std::optional<int>          source_;
    Tensors                     results_;

    std::atomic<bool>         claimed_ = false; /* By who settles it, and sets the next two. */
    std::exception_ptr        failure_;
    std::optional<c10::Event> event_;

    bool                                    settled_ = false; /* The rest is under mutex_. */
    c10::intrusive_ptr<c10::ivalue::Future> future_;
    c10::SmallVector<at::Tensor, 2>         held_;
    std::vector<std::function<void()>>      steps_;
};

} // namespace tutti

#endif
