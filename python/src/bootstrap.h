/* Gives each of a group's ranks the next one's address, through PyTorch's store. */
#ifndef TUTTI_TORCH_BOOTSTRAP_H
#define TUTTI_TORCH_BOOTSTRAP_H

#include "context.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <random>
#include <thread>

namespace tutti
{

class Bootstrap
{
public:
    /* Returns once all ranks have come. A store outlives its groups, also across torchrun's
     * restarts, so it may hold an earlier group's keys under the same names. Each rank therefore
     * draws a name, and takes the prefix for all further keys only from an answer to that. */
    Bootstrap(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
              std::chrono::milliseconds timeout)
        : store_(std::move(store)), rank_(rank), size_(size), timeout_(timeout)
    {
        std::random_device random;
        prefix_ = c10::str(uint64_t(random()) << 32 | random() | 1, '/');
        store_->set(c10::str("hello/", rank_), prefix_);
        if (rank_ != 0) {
            store_->wait({prefix_ + "answer"}, timeout_);
            prefix_ = store_->get_to_str(prefix_ + "answer");
        }
        store_->set(c10::str(prefix_, "joined/", rank_), "y");
        if (rank_ == 0)
            answer_all();
    }

    /* Its exchange blocks, which the library allows, since it calls it outside its lock. */
    ucc_team_h post(ucc_context_h context)
    {
        const tutti_ring_t ring = {exchange, this, uint32_t(rank_), uint32_t(size_),
                                   std::stoull(prefix_)};
        ucc_team_h         team;
        check(tutti_team_ring_post(context, &ring, &team));
        return team;
    }

private:
    std::vector<std::string> keys(const std::string &stem) const
    {
        std::vector<std::string> all;
        for (int rank = 0; rank < size_; rank++)
            all.push_back(stem + std::to_string(rank));
        return all;
    }

    void answer_all()
    {
        const auto start  = std::chrono::steady_clock::now();
        const auto hellos = keys("hello/"), joined = keys(prefix_ + "joined/");
        std::vector<std::vector<uint8_t>> answered(size_);

        store_->wait(hellos, timeout_);
        while (!store_->check(joined)) {
            const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
            if (timeout_ != c10d::Store::kNoTimeout && waited > timeout_)
                fail(c10::str("not all of the group's ", size_, " ranks have come after ",
                              timeout_.count(), " ms"));
            const auto names = store_->multiGet(hellos);
            for (int rank = 1; rank < size_; rank++)
                if (names[rank] != answered[rank])
                    store_->set(std::string(names[rank].begin(), names[rank].end()) + "answer",
                                prefix_);
            answered = names;
            /* Each look costs the store a key for each rank. */
            std::this_thread::sleep_for(std::chrono::microseconds(1000 + 50 * size_));
        }
    }

    static ucc_status_t exchange(void *self, const void *ours, size_t bytes, const void **next,
                                 size_t *next_bytes)
    {
        Bootstrap  &bootstrap = *static_cast<Bootstrap *>(self);
        const auto  stem      = bootstrap.prefix_ + "address/";
        const auto  name      = stem + std::to_string((bootstrap.rank_ + 1) % bootstrap.size_);
        const auto *first     = static_cast<const uint8_t *>(ours);
        try {
            bootstrap.store_->set(stem + std::to_string(bootstrap.rank_),
                                  std::vector<uint8_t>(first, first + bytes));
            bootstrap.store_->wait({name}, bootstrap.timeout_);
            bootstrap.next_ = bootstrap.store_->get(name);
            *next           = bootstrap.next_.data();
            *next_bytes     = bootstrap.next_.size();
            return UCC_OK;
        } catch (...) {
            bootstrap.failure = std::current_exception();
            return UCC_ERR_IO_ERROR;
        }
    }

    const c10::intrusive_ptr<c10d::Store> store_;
    const int                             rank_, size_;
    const std::chrono::milliseconds       timeout_;
    std::string                           prefix_;
    std::vector<uint8_t>                  next_;

public:
    std::exception_ptr failure; /* Why the exchange has failed. */
};

} // namespace tutti

#endif
