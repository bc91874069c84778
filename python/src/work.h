/* One operation as PyTorch sees it: its tensors, their dense stand-ins, and its future.
 *
 * On a GPU its calls are enqueued, where the library advises that: on the caller's stream, or if it
 * is asynchronous on the team's. It is settled there at once: its copies follow, and an event, for
 * which other streams wait.
 *
 * Otherwise they are posted after a mark on the caller's stream. Whoever comes first once they are
 * ready settles the work on a stream. No stream ever waits for the host, since a kernel's first
 * launch waits for all streams, and keeps the library from launching meanwhile. */
#ifndef TUTTI_TORCH_WORK_H
#define TUTTI_TORCH_WORK_H

#include "recorder.h"
#include "streams.h"
#include "team.h"

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/Event.h>

namespace tutti
{

using Tensors  = std::vector<at::Tensor>;
using Duration = std::chrono::milliseconds;
using Clock    = std::chrono::steady_clock;

inline double seconds(std::chrono::duration<double> time)
{
    return time.count();
}

class Work final : public Operation
{
public:
    Work(std::shared_ptr<Team> team, uint64_t number, int rank, c10d::OpType type,
         const char *title, const Tensors &profiled)
        : Operation(rank, type, title, profiled), team_(std::move(team)), number_(number)
    {
    }

    ~Work() override { team_->finalize(requests_); }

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
        copies_.emplace_back(tensor, source);
    }

    /* A result that the calls leave as it is. */
    void report(const at::Tensor &tensor)
    {
        place_on(tensor.device());
        results_.push_back(tensor);
    }

    const at::Tensor &hold(const at::Tensor &tensor) { return held_.emplace_back(tensor); }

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

    void call(ucc_coll_args_t args)
    {
        args.mask |= UCC_COLL_ARGS_FIELD_FLAGS;
        args.flags |= UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT |
                      (std::isinf(timeout) ? 0 : UCC_COLL_ARGS_FLAG_TIMEOUT);
        args.timeout = timeout;
        has_barrier_ |= args.coll_type == UCC_COLL_TYPE_BARRIER;
        add(ucc_collective_init, &args);
    }

    void message(decltype(tutti_send_init) init, const ucc_coll_buffer_info_t &bytes, uint32_t peer,
                 int tag)
    {
        const bool as_nccl = follows_nccl && is_on_gpu();
        TORCH_CHECK_VALUE(!as_nccl || peer != TUTTI_ANY_RANK,
                          "as with NCCL, a CUDA tensor's receive must name its sender");
        const tutti_transfer_args_t args = {.buffer   = bytes.buffer,
                                            .bytes    = bytes.count,
                                            .mem_type = bytes.mem_type,
                                            .rank     = peer,
                                            .tag      = as_nccl ? 0 : uint32_t(tag),
                                            .exact    = as_nccl,
                                            .timeout  = as_nccl ? timeout : 0};
        is_message_                      = true;
        add(init, &args);
    }

    /* For the recorder and sourceRank: `peer` is a rank of the group, not of a pair's team. */
    void name_peer(uint32_t peer) { peer_ = peer == TUTTI_ANY_RANK ? -1 : int(peer); }

    /* Has the flight recorder show what `add_calls` adds. */
    void record(const std::shared_ptr<RecordedGroup> &group, const char *title,
                const Tensors &inputs, c10::function_ref<void(Work &)> add_calls)
    {
        const size_t before = results_.size();
        peer_.reset();
        add_calls(*this);
        if (title && Recorder::instance().is_on())
            records_.push_back(
                Recorder::instance().add({group, title, Record::shapes(inputs),
                                          Record::shapes(c10::ArrayRef(results_).slice(before)),
                                          timeout, is_on_gpu(), peer_}));
    }

    /* The calls so far need all that the current stream holds now. */
    void follow_stream()
    {
        if (!is_on_gpu())
            return;
        const c10::Stream stream = current_stream(*device_);
        captured_                = DriverStream(stream).captures();
        if (stream_.value_or(stream) != stream && !captured_) {
            if (follows_nccl) { /* It must be enqueued, so its last stream waits for the others. */
                c10::Event event(stream.device_type());
                event.record(*stream_);
                event.block(stream);
            } else {
                mark();
            }
            one_stream_ = false;
        }
        stream_   = stream;
        followed_ = requests_.size();
    }

    /* `all_come` says that every rank of the team makes this call. */
    c10::intrusive_ptr<Work> start(bool async, bool all_come)
    {
        if (follows_nccl && stream_ && (all_come || !is_message_))
            team_->open_streams(*stream_, timeout);
        if (captured_)
            return capture();
        if (!enqueue(async)) {
            mark();
            for (size_t i = 0; i < requests_.size(); i++)
                check(i < marks_.size() ? tutti_collective_post_after(requests_[i], &marks_[i])
                                        : ucc_collective_post(requests_[i]));
        }
        auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
        team_->keep({is_message_, number_}, self);
        if (!async)
            wait();
        return self;
    }

    bool is_captured() const { return captured_; }

    bool follows_nccl = false; /* See Backend::follow_nccl. */
    /* In seconds, from the call. A message by Gloo's rules counts it from its wait instead. */
    double timeout = INFINITY;

    /* ---- c10d::Work ---- */

    /* As with NCCL, only a wait with a limit holds the host until the GPU is done. */
    bool wait(Duration limit = kNoTimeout) override
    {
        if (captured_)
            return follow_capture();
        if (team_->is_inherited() && !c10d::Work::isCompleted())
            fail("a forked child cannot wait for its parent's work");
        if (limit == kNoTimeout)
            await_ready(INFINITY, Clock::now());
        else if (!await(seconds(limit), true))
            fail(c10::str("the wait for ", c10d::opTypeToString(opType_), " has timed out after ",
                          limit.count(), " ms"));

        const auto stream = is_on_gpu() ? std::optional(current_stream(*device_)) : std::nullopt;
        settle(stream);
        if (event_)
            event_->block(*stream);
        /* The allocator hands memory on in the order of the stream that it was taken on. */
        if (!event_ || (one_stream_ && stream == stream_))
            let_go();
        if (!Futures::nested && has_future_ &&
            !Futures::exiting) /* Its thread may be about to complete it. */
            getFuture()->wait();
        c10d::Work::wait(kNoTimeout);
        team_->check_health();
        if (has_barrier_) /* That makes the copies of the calls that it has waited for. */
            team_->reap();
        return true;
    }

    bool isCompleted() override
    {
        if (captured_)
            return c10d::Work::isCompleted();
        if (!await(0, true))
            return false;
        settle(side_stream());
        if (!event_has_come())
            return false;
        let_go(); /* The GPU is done with them, so the allocator may hand them to any stream. */
        return true;
    }

    Tensors result() override
    {
        TORCH_CHECK(c10d::Work::isCompleted() || isCompleted(),
                    "a work has no result before it has completed");
        return results_;
    }

    /* Messages match in no order, so each one's future is on its own. */
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override
    {
        std::unique_lock lock(mutex_);
        if (has_future_.exchange(true))
            return future_;
        future_ = c10::make_intrusive<c10::ivalue::Future>(
            c10::ListType::ofTensors(),
            is_on_gpu() ? std::vector<at::Device>{*device_} : std::vector<at::Device>{});
        const bool alone = (completed_ && !enqueued_) || is_message_;
        lock.unlock();
        if (captured_) {
            follow_capture();
            future_->markCompleted(c10::IValue(results_));
            return future_;
        }
        const auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
        (alone             ? std::make_shared<Futures>()
         : Futures::nested ? Futures::nested
                           : team_->futures)
            ->add(number_, {[self, since = Clock::now()](double most) {
                                return self->await_ready(most, since);
                            },
                            [self] { self->complete_future(); }, is_on_gpu()});
        return future_;
    }

    int sourceRank() const override
    {
        uint32_t rank;
        if (follows_nccl && is_on_gpu() && peer_)
            return *peer_;
        check(tutti_recv_result(requests_.empty() ? nullptr : requests_.back(), &rank, nullptr));
        return int(rank);
    }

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

    /* For work that must not queue behind the caller's later kernels. */
    std::optional<c10::Stream> side_stream() const
    {
        if (!is_on_gpu())
            return {};
        return c10::impl::VirtualGuardImpl(device_->type()).getStreamFromGlobalPool(*device_, true);
    }

    void add(auto init, auto *args)
    {
        ucc_coll_req_h request;
        inputs_.clear();
        check(init(args, &request, team_->handle));
        requests_.push_back(request);
    }

    /* A collective follows the team's enqueued ones too, since they may share a tensor. */
    void mark()
    {
        if (marks_.size() < followed_)
            marks_.resize(
                followed_,
                DriverStream(is_message_ ? *stream_ : team_->async_stream_after(*stream_, false))
                    .mark());
    }

    /* Returns false if the work is to be posted. A barrier always is, since it holds the host. So
     * is a message by Gloo's rules, whose receiver may not know its size, and matches it by tag. */
    bool enqueue(bool async)
    {
        const bool as_nccl = follows_nccl && team_->has_open_streams();
        if (!stream_ || has_barrier_ || (!as_nccl && (is_message_ || !one_stream_)))
            return false;
        /* Ranks that take turns on a GPU save a switch by a post, unless a kernel makes it anyway.
         */
        if (const tutti_advice_t advice = DriverStream(*stream_).advice(requests_);
            advice == TUTTI_ADVICE_POST ||
            (advice == TUTTI_ADVICE_IN_LINE && (async || stream_->query())))
            return false;
        const c10::Stream  stream = async ? team_->async_stream_after(*stream_, true) : *stream_;
        const DriverStream driver(stream);
        driver.enqueue(requests_);
        settle_enqueued(stream, async);
        return true;
    }

    /* `stream` is the current one. */
    void settle_enqueued(c10::Stream stream, bool async)
    {
        const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
        for (const auto &[tensor, source] : copies_)
            tensor.copy_(source);
        if (async)
            event_.emplace(stream.device_type()).record(stream);
        enqueued_ = true;
        end(nullptr);
    }

    bool event_has_come() const
    try {
        const c10::OptionalDeviceGuard guard(device_);
        return !event_ || event_->query();
    } catch (const c10::Error &) { /* The GPU has failed, which its next use will say. */
        return true;
    }

    /* Messages that were started together must run together, as one may wait for another. So they
     * are held until their thread waits for a captured work, or captures a collective. */
    c10::intrusive_ptr<Work> capture()
    {
        auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
        team_->watch_replays();
        if (!uncaptured_.empty() &&
            (!is_message_ || uncaptured_[0]->team_ != team_ || uncaptured_[0]->stream_ != stream_))
            enqueue_held();
        uncaptured_.push_back(self);
        if (!is_message_)
            enqueue_held();
        return self;
    }

    static void enqueue_held()
    {
        const auto                  works = std::exchange(uncaptured_, {});
        std::vector<ucc_coll_req_h> requests;
        if (works.empty())
            return;
        const c10::Stream  stream = *works[0]->stream_;
        const DriverStream driver(stream);
        if (!driver.captures())
            fail("a send or receive was not waited for within its CUDA graph capture, so that "
                 "graph lacks it");
        for (const auto &work : works)
            requests.insert(requests.end(), work->requests_.begin(), work->requests_.end());
        driver.enqueue(requests);
        for (const auto &work : works) {
            work->settle_enqueued(stream, true);
            work->copies_.clear();
            work->held_.clear();
        }
    }

    bool follow_capture()
    {
        enqueue_held();
        if (!event_)
            fail("a captured send or receive must be waited for by the thread that started it");
        if (const c10::Stream stream = current_stream(*device_);
            stream != stream_ && DriverStream(stream).captures())
            event_->block(stream);
        return true;
    }

    /* As with Gloo, a barrier also waits for the collectives before it. */
    bool await(double most, bool to_the_end) override
    {
        tutti_mark_t end;
        for (const auto since = Clock::now(); enqueued_ && to_the_end && !event_has_come();) {
            if (team_->late_status() < 0) /* Its stream may never come to it. */
                break;
            if (seconds(Clock::now() - since) >= most)
                return false;
            std::this_thread::sleep_for(50us);
        }
        for (ucc_coll_req_h request : requests_)
            if (const auto lock = team_->use();
                (to_the_end ? tutti_request_wait(request, most)
                            : tutti_request_wait_end_mark(request, most, &end)) == UCC_INPROGRESS)
                return false;
        return !has_barrier_ || team_->await(most, {false, number_}, false);
    }

    /* Cancels messages that somebody has waited for `since` too long ago. */
    bool await_ready(double most, Clock::time_point since)
    {
        const double left = is_message_ ? timeout - seconds(Clock::now() - since) : INFINITY;
        if (left < most && !await(std::max(left, 0.0), false))
            for (ucc_coll_req_h request : requests_)
                tutti_request_cancel(request,
                                     c10::str("has timed out after ", timeout, " s").c_str());
        return await(most, false);
    }

    void take_steps(std::optional<c10::Stream> stream)
    {
        const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
        const c10::OptionalStreamGuard             guard(stream);
        bool                                       promised = false;
        for (ucc_coll_req_h request : requests_) {
            tutti_mark_t end;
            if (tutti_collective_end_mark(request, &end) != UCC_OK) {
                *team_->status = ucc_collective_test(request);
                fail(tutti_request_error(request));
            }
            if (end.word) {
                check(tutti_request_detach(request));
                promised = true;
                DriverStream(*stream).wait(end);
            }
        }
        for (const auto &[tensor, source] : copies_)
            tensor.copy_(source);
        if (stream && (promised || !copies_.empty()))
            event_.emplace(stream->device_type()).record(*stream);
    }

    void end(const std::exception_ptr &failure)
    {
        Recorder::instance().end(records_, bool(failure));
        finish(failure);
    }

    /* For a work that is ready. */
    void settle(std::optional<c10::Stream> stream)
    {
        const std::lock_guard lock(settling_);
        try {
            if (!c10d::Work::isCompleted()) {
                take_steps(stream);
                end(nullptr);
            }
        } catch (...) {
            end(std::current_exception());
        }
    }

    void complete_future() noexcept
    {
        try {
            const c10::OptionalStreamGuard guard(side_stream());
            settle(guard.current_stream());
            c10d::Work::wait(kNoTimeout);
            if (event_)
                event_->block(*guard.current_stream());
            else
                let_go();
            future_->markCompleted(c10::IValue(results_));
        } catch (...) {
            future_->setErrorIfNeeded(std::current_exception());
        }
    }

    /* The caller has a reference to this work. A tensor's end may take the GIL, so none is locked.
     */
    void let_go()
    {
        std::unique_lock lock(mutex_);
        const auto       copies = std::exchange(copies_, {});
        const auto       held   = std::exchange(held_, {});
        lock.unlock();
        team_->keep({is_message_, number_}, nullptr);
    }

    const std::shared_ptr<Team>         team_;
    const uint64_t                      number_;
    c10::SmallVector<ucc_coll_req_h, 2> requests_;
    c10::SmallVector<tutti_mark_t, 2>   marks_;        /* That the first requests follow. */
    size_t                              followed_ = 0; /* Those that follow some stream. */
    c10::SmallVector<Extent, 2>         inputs_;       /* Of the call that is being put together. */
    std::optional<at::Device>           device_;
    std::optional<c10::Stream>          stream_;
    bool                          one_stream_ = true, has_barrier_ = false, is_message_ = false;
    bool                          captured_ = false, enqueued_ = false;
    Tensors                       results_;
    c10::SmallVector<uint64_t, 1> records_; /* Their ids. */
    std::optional<int>            peer_;    /* Of the call that is being put together. */

    static inline thread_local std::vector<c10::intrusive_ptr<Work>> uncaptured_;

    std::mutex                settling_; /* Whoever settles the work sets the next. */
    std::optional<c10::Event> event_;

    std::atomic<bool>                       has_future_ = false; /* The rest is under mutex_. */
    c10::intrusive_ptr<c10::ivalue::Future> future_;
    c10::SmallVector<at::Tensor, 2>         held_;
    std::vector<std::pair<at::Tensor, at::Tensor>> copies_; /* To the first, from the second. */
};

} // namespace tutti

#endif
