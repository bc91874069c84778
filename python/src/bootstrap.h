/* The allgather through PyTorch's store, by which a group's ranks exchange their addresses. */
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
        prefix_ = c10::str(random(), '.', random(), '/');
        store_->set(c10::str("hello/", rank_), prefix_);
        if (rank_ != 0) {
            store_->wait({prefix_ + "answer"}, timeout_);
            prefix_ = store_->get_to_str(prefix_ + "answer");
        }
        store_->set(c10::str(prefix_, "joined/", rank_), "y");
        if (rank_ == 0)
            answer_all();
    }

    /* Its allgather blocks, which the library allows, since it calls it outside its lock. */
    ucc_team_h post(ucc_context_h context)
    {
        const auto              done   = [](void *) { return UCC_OK; };
        const ucc_team_params_t params = {
            .mask = UCC_TEAM_PARAM_FIELD_OOB,
            .oob  = {allgather, done, done, this, uint32_t(size_), uint32_t(rank_)}};
        ucc_team_h team;
        check(ucc_team_create_post(&context, 1, &params, &team));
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
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
    }

    void exchange(const uint8_t *mine, uint8_t *all, size_t bytes)
    {
        const auto names = keys(c10::str(prefix_, "round", rounds_++, '/'));
        store_->set(names[rank_], std::vector<uint8_t>(mine, mine + bytes));
        store_->wait(names, timeout_);
        for (const std::vector<uint8_t> &block : store_->multiGet(names)) {
            TORCH_CHECK(block.size() == bytes, "a rank's address has another length");
            all = std::copy(block.begin(), block.end(), all);
        }
    }

    static ucc_status_t allgather(void *mine, void *all, size_t bytes, void *self, void **request)
    {
        Bootstrap &bootstrap = *static_cast<Bootstrap *>(*request = self);
        try {
            bootstrap.exchange(static_cast<uint8_t *>(mine), static_cast<uint8_t *>(all), bytes);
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
    unsigned                              rounds_ = 0;

public:
    std::exception_ptr failure; /* Why the allgather has failed. */
};

} // namespace tutti

#endif
