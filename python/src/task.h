/* Calls on one team that are posted together and end as one, and what they tell their group. */
#ifndef TUTTI_TORCH_TASK_H
#define TUTTI_TORCH_TASK_H

#include "errors.h"

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <list>

namespace tutti
{

/* It may outlive the group. */
class Health
{
public:
    std::atomic<ucc_status_t> status = UCC_OK; /* Of the last call that has failed. */

    /* A call has failed whose result was promised. The first cause stays. */
    void spoil(const std::string &cause)
    {
        const std::lock_guard lock(mutex_);
        if (cause_.empty())
            cause_ = "a call has failed on the GPU after its wait had returned: " + cause;
    }

    /* Throws that cause. If `only_news`, it does so only if nobody has been told. */
    void check(bool only_news = false)
    {
        if (status == UCC_OK)
            return;
        const std::lock_guard lock(mutex_);
        if (!cause_.empty() && !(std::exchange(told_, true) && only_news))
            fail(cause_);
    }

private:
    std::mutex  mutex_;
    std::string cause_;
    bool        told_ = false;
};

/* What a task needs of the work that it serves. Both run in a thread that may block. */
class Owner : public c10d::Work
{
public:
    using c10d::Work::Work;

    /* The task is ready, and nobody waits for it. */
    virtual void settle() noexcept = 0;
    /* It has ended, and nobody waits for it. */
    virtual void conclude() noexcept = 0;
};

/* A task is ready once it has ended, or the GPU can end it by itself. */
struct Task {
    struct Call {
        ucc_coll_req_h              request;
        std::optional<tutti_mark_t> after;
    };

    Task(ucc_team_h team, std::shared_ptr<Health> health) : team(team), health(std::move(health)) {}

    ~Task()
    {
        for (const Call &call : calls)
            ucc_collective_finalize(call.request);
    }

    const ucc_team_h              team;
    const std::shared_ptr<Health> health;
    bool                          paired  = false; /* It holds a send or a receive. */
    std::atomic<size_t>           unended = 0;

    /* From its start on, the rest changes under the engine's mutex. */
    c10::SmallVector<Call, 2> calls;
    ucc_status_t              status = UCC_OK; /* Of the first call that has failed. */
    std::string               cause;
    tutti_mark_t              end   = {};
    std::atomic<bool>         ready = false, ended = false;
    bool                      watched  = false; /* It may become ready before it ends. */
    bool                      wanted   = false; /* Its future waits for that. */
    bool                      promised = false; /* Its result was given out before it ended. */
    unsigned                  drivers  = 0;
    c10::intrusive_ptr<Owner> owner; /* Keeps the tensors, unless a waiter has seen to that. */
    std::list<std::shared_ptr<Task>>::iterator place;
};

} // namespace tutti

#endif
