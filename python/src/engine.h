/* The process's one UCC context, and who makes progress on it.
 *
 * A thread that posts or waits is a driver: it makes the progress itself, so a blocking call
 * involves no other thread. While tasks run and nobody drives, the poller does. It never takes the
 * GIL: what follows a task (copies, callbacks, letting go of tensors) is left to the finishers. */
#ifndef TUTTI_TORCH_ENGINE_H
#define TUTTI_TORCH_ENGINE_H

#include "task.h"

#include <pthread.h>

#include <deque>
#include <thread>

namespace tutti
{

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/* Yields for a while after the last move, and then naps for a share of the time waited. A poller
 * that spun instead took twice the CPU time, and made a DDP step on two busy cores 10% longer. */
class Pace
{
public:
    explicit Pace(Clock::duration patience) : patience_(patience) {}

    Clock::duration nap(bool moved)
    {
        if (moved) {
            since_ = {};
            return {};
        }
        const Clock::time_point now = Clock::now();
        if (since_ == Clock::time_point{})
            since_ = now;
        if (now - since_ > patience_)
            return std::min<Clock::duration>((now - since_) / 16, 1ms);
        sched_yield();
        return {};
    }

private:
    Clock::duration   patience_;
    Clock::time_point since_;
};

class Engine
{
    static constexpr Clock::duration DRIVER_PATIENCE = 5ms, POLLER_PATIENCE = 50us;
    /* Between tasks the library still answers peers' questions and gives back freed GPU memory. */
    static constexpr auto IDLE_PERIOD = 200ms;
    /* A future's callback may wait for another future, which then needs another finisher. */
    static constexpr unsigned MOST_FINISHERS = 16;

public:
    /* It is never destroyed, since groups and threads may outlive static objects. The child of a
     * fork has none of its threads, and gets an engine of its own. */
    static Engine &get()
    {
        static std::mutex     mutex;
        const std::lock_guard lock(mutex);
        if (!current) {
            pthread_atfork(nullptr, nullptr, [] { current = nullptr; });
            current = new Engine;
        }
        return *current;
    }

    bool is_inherited() const { return this != current; }

    ucc_team_h open_team(const ucc_oob_coll_t &oob)
    {
        ucc_context_h           context = hold_context();
        const ucc_team_params_t params  = {.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oob};
        ucc_team_h              team    = nullptr;
        ucc_status_t            status  = ucc_team_create_post(&context, 1, &params, &team);
        if (status == UCC_OK)
            while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS)
                ;
        if (status == UCC_OK)
            return team;
        const std::string cause = tutti_last_error();
        release_context(team);
        fail(cause);
    }

    /* Only collectives are waited for, since a send or receive may never be matched. */
    void drain_team(ucc_team_h team)
    {
        drive([&] { return !is_busy(team, [](const Task &task) { return !task.paired; }); });
    }

    void close_team(ucc_team_h team)
    {
        const auto any = [](const Task &) { return true; };
        drive([&] { return !is_busy(team, is_promised); });
        if (is_busy(team, any))
            tutti_team_abort(team, "its process group was destroyed while calls were running");
        drive([&] { return !is_busy(team, any); });
        release_context(team);
    }

    void add_call(Task &task, ucc_coll_args_t &args)
    {
        args.mask |= UCC_COLL_ARGS_FIELD_CB;
        args.cb = {[](void *data, ucc_status_t) { current->count_end(*static_cast<Task *>(data)); },
                   &task};
        task.paired |= (args.mask & UCC_COLL_ARGS_FIELD_ACTIVE_SET) != 0;
        ucc_coll_req_h request;
        posters_++;
        const ucc_status_t status = ucc_collective_init(&args, &request, task.team);
        posters_--;
        check(status);
        task.calls.push_back({request});
    }

    /* Posts the task's calls. If `blocks`, it goes on as wait does, with no deadline. */
    void start(const std::shared_ptr<Task> &task, c10::intrusive_ptr<Owner> owner, bool blocks)
    {
        task->unended = task->calls.size() + 1; /* So it does not end under our hands. */
        task->owner   = std::move(owner);
        {
            const std::lock_guard lock(mutex_);
            task->place = running_.insert(running_.end(), task);
            join(*task);
        }
        posters_++;
        post(*task);
        count_end(*task);
        posters_--;
        const auto ended = attend(*task, task->ready,
                                  blocks ? Clock::time_point::max() : Clock::time_point::min());
        if (ended && !blocks)
            ended->conclude();
    }

    /* Returns whether it is ready, or has ended, by `deadline`. The caller must then settle it. */
    bool wait(Task &task, bool to_the_end, Clock::time_point deadline)
    {
        const std::atomic<bool> &goal = to_the_end ? task.ended : task.ready;
        if (goal)
            return true;
        {
            const std::lock_guard lock(mutex_);
            join(task);
        }
        attend(task, goal, deadline);
        return goal;
    }

    /* Returns whether the task is ready. If not, a finisher will settle it once it is. */
    bool want(Task &task)
    {
        const std::lock_guard lock(mutex_);
        task.wanted = true;
        return task.ready;
    }

    /* For a task that is ready: throws its error, or gives the mark that its result follows. */
    tutti_mark_t promise(Task &task)
    {
        const std::lock_guard lock(mutex_);
        if (task.status != UCC_OK)
            fail(task.cause);
        task.promised = !task.ended;
        return task.promised ? task.end : tutti_mark_t{};
    }

    /* The caller has a reference of its own, so no tensor goes under the lock. */
    void disown(Task &task)
    {
        const std::lock_guard lock(mutex_);
        task.owner.reset();
    }

    /* For Python's exit, after which a thread that asks for the GIL is killed. Drivers go on. */
    static void stop_threads()
    {
        if (!current)
            return;
        current->drive([] { return !current->is_busy(nullptr, is_promised); });
        std::unique_lock lock(current->mutex_);
        current->exiting_ = true;
        current->for_poller_.notify_all();
        current->for_finishers_.notify_all();
        current->for_finishers_.wait_for(lock, 5s, [] { return current->finishers_ == 0; });
    }

private:
    struct Chore {
        c10::intrusive_ptr<Owner> owner;
        void (Owner::*step)() noexcept;
    };

    Engine()
    {
        std::thread(&Engine::poll, this).detach();
        add_finisher();
    }

    /* ---- The context, which lasts as long as any team ---- */

    ucc_context_h hold_context()
    {
        const std::lock_guard lock(advancing_);
        if (!library_) {
            const ucc_lib_params_t params = {.mask        = UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                             .thread_mode = UCC_THREAD_MULTIPLE};
            ucc_lib_config_h       config;
            check(ucc_lib_config_read("TORCH", nullptr, &config));
            const std::shared_ptr<void> owner(config, ucc_lib_config_release);
            check(ucc_init(&params, config, &library_));
            /* Without a goodbye, peers that are still in their last call would see a death. */
            std::atexit([] {
                if (current)
                    current->end_context(std::unique_lock(current->advancing_));
            });
        }
        if (!context_) {
            const ucc_context_params_t params = {};
            ucc_context_config_h       config;
            check(ucc_context_config_read(library_, nullptr, &config));
            const std::shared_ptr<void> owner(config, ucc_context_config_release);
            const char                 *interfaces = getenv("GLOO_SOCKET_IFNAME");
            if (interfaces && interfaces[strspn(interfaces, " \t\r\n")] &&
                !getenv("UCC_TL_UCP_SOCKET_IFNAME") && !getenv("TORCH_UCC_TL_UCP_SOCKET_IFNAME"))
                /* Gloo's names are whole ones. This fails only where there is no tl/ucp. */
                ucc_context_config_modify(config, "tl/ucp", "SOCKET_IFNAME",
                                          c10::str('=', interfaces).c_str());
            check(ucc_context_create(library_, &params, config, &context_));
        }
        teams_++;
        return context_;
    }

    void release_context(ucc_team_h team)
    {
        std::unique_lock lock(advancing_);
        if (team)
            ucc_team_destroy(team);
        if (--teams_ == 0)
            end_context(std::move(lock));
    }

    void end_context(std::unique_lock<std::mutex> /* advancing_ */)
    {
        if (context_)
            ucc_context_destroy(std::exchange(context_, nullptr));
    }

    /* ---- Posting ---- */

    void post(Task &task)
    {
        bool follows = false;
        for (const Task::Call &call : task.calls) {
            const ucc_status_t status =
                call.after ? tutti_collective_post_after(call.request, &*call.after)
                           : ucc_collective_post(call.request);
            follows |= call.after.has_value();
            if (status != UCC_OK) {
                const std::lock_guard lock(mutex_);
                task.status = status;
                task.cause  = tutti_last_error();
                task.unended--;
            }
        }
        if (follows && task.unended > 1) {
            const std::lock_guard lock(mutex_);
            task.watched = true;
            watched_++;
            look_at(task);
        }
    }

    /* The calls end in order, so the last mark stands for all. */
    void look_at(Task &task)
    {
        for (const Task::Call &call : task.calls) {
            tutti_mark_t end;
            if (tutti_collective_end_mark(call.request, &end) != UCC_OK)
                return;
            if (end.word)
                task.end = end;
        }
        task.ready   = true;
        task.watched = false;
        watched_--;
        if (task.wanted)
            add_chore({task.owner, &Owner::settle});
    }

    /* ---- Driving ---- */

    /* Returns whether anything moved. */
    bool advance()
    {
        if (posters_)
            return false;
        const std::unique_lock lock(advancing_, std::try_to_lock);
        if (!lock || !context_)
            return false;
        const bool moved = tutti_context_advance(context_);
        if (watched_) {
            const std::lock_guard tasks_lock(mutex_);
            for (const std::shared_ptr<Task> &task : running_)
                if (task->watched)
                    look_at(*task);
        }
        return moved;
    }

    void drive(c10::function_ref<bool()> done,
               Clock::time_point         deadline = Clock::time_point::max())
    {
        Pace pace(DRIVER_PATIENCE);
        while (!done() && Clock::now() < deadline)
            std::this_thread::sleep_for(pace.nap(advance()));
    }

    /* Peers count on such a task, though its caller has gone on. */
    static bool is_promised(const Task &task) { return task.promised; }

    /* Without a team, it looks at all. */
    bool is_busy(ucc_team_h team, c10::function_ref<bool(const Task &)> counts)
    {
        const std::lock_guard lock(mutex_);
        return std::ranges::any_of(running_, [&](const std::shared_ptr<Task> &task) {
            return (!team || task->team == team) && counts(*task);
        });
    }

    void join(Task &task)
    {
        task.drivers++;
        drivers_++;
    }

    /* If the task has ended, its owner is left to the caller. */
    c10::intrusive_ptr<Owner> attend(Task &task, const std::atomic<bool> &goal,
                                     Clock::time_point deadline)
    {
        drive([&] { return goal.load(); }, deadline);
        std::unique_lock lock(mutex_);
        auto             owner = task.ended ? std::move(task.owner) : nullptr;
        task.drivers--;
        const bool rouse = --drivers_ == 0 && !running_.empty();
        lock.unlock();
        if (rouse)
            for_poller_.notify_one();
        return owner;
    }

    void poll()
    {
        pthread_setname_np(pthread_self(), "tutti-poller");
        Pace             pace(POLLER_PATIENCE);
        std::unique_lock lock(mutex_);
        while (!exiting_) {
            const bool needed = !drivers_ && !running_.empty();
            if (!needed && for_poller_.wait_for(lock, IDLE_PERIOD) == std::cv_status::no_timeout) {
                pace = Pace(POLLER_PATIENCE);
                continue;
            }
            lock.unlock();
            const Clock::duration nap = pace.nap(advance() || !needed);
            lock.lock();
            if (nap.count() && for_poller_.wait_for(lock, nap) == std::cv_status::no_timeout)
                pace = Pace(POLLER_PATIENCE);
        }
    }

    /* ---- Ending ---- */

    void count_end(Task &task)
    {
        if (--task.unended)
            return;
        std::unique_lock lock(mutex_);
        const auto       calls = std::exchange(task.calls, {});
        for (const Task::Call &call : calls)
            if (task.status == UCC_OK &&
                (task.status = ucc_collective_test(call.request)) != UCC_OK)
                task.cause = tutti_request_error(call.request);
        const bool spoiled = task.status != UCC_OK && task.promised;
        watched_ -= std::exchange(task.watched, false);
        lock.unlock();

        for (const Task::Call &call : calls)
            ucc_collective_finalize(call.request);
        if (spoiled) { /* The ranks hear of it in different calls, so they cannot go on in step. */
            task.health->spoil(task.cause);
            tutti_team_abort(task.team, task.cause.c_str());
        }
        if (task.status != UCC_OK)
            task.health->status = task.status;

        const std::shared_ptr<Task> kept = *task.place;
        lock.lock();
        task.ready = task.ended = true;
        running_.erase(task.place);
        if (task.owner && !task.drivers)
            add_chore({std::move(task.owner), &Owner::conclude});
    }

    void add_chore(Chore chore)
    {
        chores_.push_back(std::move(chore));
        if (chores_.size() > idle_finishers_ && finishers_ < MOST_FINISHERS && !exiting_)
            try {
                add_finisher();
            } catch (const std::system_error &) { /* Those that we have will get to it. */
            }
        for_finishers_.notify_one();
    }

    void add_finisher()
    {
        std::thread(&Engine::finish, this).detach();
        finishers_++;
    }

    void finish()
    {
        pthread_setname_np(pthread_self(), "tutti-finisher");
        std::unique_lock lock(mutex_);
        while (!exiting_) {
            if (chores_.empty()) {
                idle_finishers_++;
                for_finishers_.wait(lock);
                idle_finishers_--;
                continue;
            }
            Chore chore = std::move(chores_.front());
            chores_.pop_front();
            lock.unlock();
            (chore.owner.get()->*chore.step)();
            chore.owner.reset();
            lock.lock();
        }
        finishers_--;
        for_finishers_.notify_all();
    }

    static inline Engine *current = nullptr;

    /* Progress stands back for them: locks are not fair, so they could wait out a whole transfer.
     */
    std::atomic<unsigned> posters_ = 0;

    std::mutex    advancing_; /* Guards this block, and is taken before mutex_. */
    ucc_lib_h     library_ = nullptr;
    ucc_context_h context_ = nullptr;
    unsigned      teams_   = 0;

    std::mutex                       mutex_; /* Guards the rest. */
    std::condition_variable          for_poller_, for_finishers_;
    std::list<std::shared_ptr<Task>> running_;
    std::atomic<unsigned>            watched_ = 0; /* Of those. */
    std::deque<Chore>                chores_;
    unsigned                         drivers_ = 0, finishers_ = 0, idle_finishers_ = 0;
    bool                             exiting_ = false;
};

} // namespace tutti

#endif
