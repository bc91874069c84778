/* Completes futures in the order of their calls.
 *
 * That runs their callbacks, which take the GIL and may wait for other calls. So the library's
 * thread cannot do it, and each future that is not ready when it is asked for gets a thread. */
#ifndef TUTTI_TORCH_FUTURES_H
#define TUTTI_TORCH_FUTURES_H

#include "context.h"

#include <condition_variable>
#include <map>
#include <thread>

namespace tutti
{

using namespace std::chrono_literals;

class Futures : public std::enable_shared_from_this<Futures>
{
    /* A callback that takes longer may be waiting for a later future, which then overtakes it. */
    static constexpr auto PATIENCE = 5s;

public:
    struct Pending {
        std::function<bool(double seconds)> await;
        std::function<void()>               complete;
        bool                                on_gpu;
    };

    /* Set within a callback. Futures that it asks for go here, so that it can wait for them. */
    static inline thread_local std::shared_ptr<Futures> nested;

    /* Python kills a thread that asks for the GIL after its exit has begun. */
    static inline std::atomic<bool> exiting = false;

    static void stop()
    {
        exiting = true;
        for (auto waited = 0ms; threads && !forks && waited < PATIENCE; waited++)
            std::this_thread::sleep_for(1ms);
    }

    void add(uint64_t number, Pending future)
    {
        std::unique_lock lock(mutex_);
        if (exiting || (pending_.empty() && !running_ && future.await(0))) {
            lock.unlock();
            future.await(INFINITY);
            return future.complete();
        }
        if (pending_.empty())
            start_thread();
        on_gpu_ += future.on_gpu;
        pending_.emplace(number, std::move(future));
    }

    /* With NCCL, a GPU future's callback has run before its caller's next call, and programs count
     * on that to start their calls in one order on all ranks. */
    void await_gpu_callbacks()
    {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return !on_gpu_ || exiting; });
        const std::shared_ptr<Futures> inner = inner_;
        lock.unlock();
        if (inner)
            inner->await_gpu_callbacks();
    }

private:
    void start_thread()
    {
        threads++;
        std::thread([self = shared_from_this()]() mutable {
            std::exchange(self, nullptr)->complete_first();
            nested = nullptr;
            threads--;
        }).detach();
    }

    void complete_first()
    {
        std::unique_lock lock(mutex_);
        for (bool ready = false; !ready;) {
            const auto first = pending_.begin();
            lock.unlock();
            ready = first->second.await(0.1);
            lock.lock();
            if (exiting)
                return;
            if (ready && !changed_.wait_for(lock, PATIENCE, [&] { return !running_; }))
                TORCH_WARN_ONCE("a future's callback has run for 5 s, so later ones overtake it");
            ready &= first == pending_.begin();
        }
        const auto first = pending_.extract(pending_.begin());
        running_         = &first;
        nested           = inner_ ? inner_ : inner_ = std::make_shared<Futures>();
        if (!pending_.empty())
            start_thread();
        lock.unlock();
        first.mapped().complete();
        lock.lock();
        running_ = running_ == &first ? nullptr : running_;
        on_gpu_ -= first.mapped().on_gpu;
        changed_.notify_all();
        lock.unlock(); /* Letting go of a tensor may take the GIL. */
    }

    static inline std::atomic<unsigned> threads = 0;

    std::mutex                       mutex_; /* Guards the rest. */
    std::condition_variable          changed_;
    std::multimap<uint64_t, Pending> pending_;           /* One thread waits for the first. */
    const void                      *running_ = nullptr; /* The last that was begun, if it runs. */
    unsigned                         on_gpu_  = 0;       /* Of those pending or running. */
    std::shared_ptr<Futures>         inner_;
};

} // namespace tutti

#endif
