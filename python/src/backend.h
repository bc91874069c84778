/* A process group as a team: each of c10d's operations becomes one or more of UCC's calls. */
#ifndef TUTTI_TORCH_BACKEND_H
#define TUTTI_TORCH_BACKEND_H

#include "bootstrap.h"
#include "buffers.h"
#include "handles.h"
#include "recovery.h"
#include "reduction.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace tutti
{

class Backend final : public c10d::Backend
{
    using Handle = c10::intrusive_ptr<c10d::Work>;
    using Lists  = std::vector<Tensors>;
    using Type   = c10d::OpType;

public:
    /* The base class, as one that Python can copy. */
    struct GroupOptions : Options {
        using Options::Options;
    };

    using Pointer = c10::intrusive_ptr<Backend>;

    /* `job_ranks` has each member's rank in the job, or is empty for the whole job. */
    Backend(c10::function_ref<ucc_team_h(ucc_context_h)> post, int rank, int size, Duration timeout,
            const std::string &name, const std::vector<uint64_t> &job_ranks,
            double seconds = INFINITY)
        : c10d::Backend(rank, size), options_(c10::make_intrusive<GroupOptions>("tutti", timeout)),
          job_ranks_(job_ranks.begin(), job_ranks.end())
    {
        for (int member = int(job_ranks_.size()); member < size; member++)
            job_ranks_.push_back(member);
        options_->group_name            = name;
        options_->global_ranks_in_group = job_ranks;
        team_ = std::make_shared<Team>(post, name, job_ranks_.data(), seconds);
        init();
        enlist(team_);
    }

    /* A group that takes no call before it is reconfigured. Its team only keeps the context. */
    static Pointer unconfigured(int rank, int size, Duration timeout, const std::string &name)
    {
        const auto alone = [](ucc_context_h context) {
            const ucc_team_params_t params = {.mask      = UCC_TEAM_PARAM_FIELD_TEAM_SIZE,
                                              .team_size = 1};
            ucc_team_h              team;
            check(ucc_team_create_post(&context, 1, &params, &team));
            return team;
        };
        Pointer made =
            c10::make_intrusive<Backend>(alone, rank, size, timeout, name, std::vector<uint64_t>());
        made->configured_ = false;
        return made;
    }

    static Pointer from_store(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                              Duration timeout, const std::string &name,
                              const std::vector<uint64_t> &job_ranks)
    {
        Bootstrap bootstrap(std::move(store), rank, size, timeout);
        try {
            return c10::make_intrusive<Backend>(
                [&](ucc_context_h context) { return bootstrap.post(context); }, rank, size, timeout,
                name, job_ranks);
        } catch (const c10::DistBackendError &) {
            std::rethrow_exception(bootstrap.failure ? bootstrap.failure
                                                     : std::current_exception());
        }
    }

    /* NULL if the outcome has no team. */
    static Pointer from_outcome(const Outcome &outcome, Duration timeout)
    {
        if (!outcome.team)
            return nullptr;
        return c10::make_intrusive<Backend>([&](ucc_context_h) { return outcome.team; },
                                            outcome.rank, outcome.size, timeout, "",
                                            std::vector<uint64_t>());
    }

    /* For Python's exit. Throws if a result that was given out has failed, unknown to anybody. */
    static void finish_all()
    {
        Futures::stop();
        const std::lock_guard lock(teams_mutex);
        for (const auto &weak : teams)
            if (const auto team = weak.lock();
                team && !team->is_inherited() && team->await(INFINITY, {}))
                team->check_health(false);
    }

    ~Backend() override
    {
        if (!team_->is_inherited())
            team_->close();
    }

    /* ---- The group ---- */

    const std::string getBackendName() const override { return options_->backend; }

    c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }

    void setTimeout(Duration timeout) override { options_->timeout = timeout; }

    /* Each rank counts from 0, so there is nothing to agree on. */
    void setSequenceNumberForGroup() override {}

    uint64_t getSequenceNumberForGroup() override { return works_; }

    c10d::ErrorType getError() override
    {
        const auto team = watched_team();
        team->read_health();
        const ucc_status_t status = *team->status;
        return status == UCC_OK              ? c10d::ErrorType::SUCCESS
               : status == UCC_ERR_TIMED_OUT ? c10d::ErrorType::TIMEOUT
                                             : c10d::ErrorType::COMM_ERROR;
    }

    /* From now on the program keeps NCCL's rules for CUDA tensors, which let all calls on them
     * be enqueued:
     * - If one rank gives a call CUDA tensors, all do.
     * - A receive names its sender and has its send's size. Tags are ignored.
     * - The group's first such collective waits for all its ranks, and a pair's first message for
     *   both. */
    void follow_nccl() { follows_nccl_ = true; }

    void check_health() { team_->check_health(); }

    void abort() override { watched_team()->abort("its process group was aborted"); }

    /* It does not wait for posted sends and receives, which may never be matched. */
    void shutdown() override
    {
        if (team_->is_inherited())
            return;
        team_->await(INFINITY);
        const auto closer = c10::make_scope_exit([&] { team_->close(); });
        team_->check_health(false);
    }

    bool supportsSplitting() const override { return true; }

    c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store> & /* store */,
                                            const std::vector<int>            &ranks,
                                            const c10::intrusive_ptr<Options> &options) override
    {
        return subset(ranks, options->timeout, options->group_name);
    }

    /* Only the members take part, and they need no store. */
    Pointer subset(const std::vector<int> &ranks, Duration timeout, const std::string &name)
    {
        std::vector<uint64_t> job_ranks;
        for (const int rank : ranks)
            job_ranks.push_back(job_ranks_[member(rank)]);
        const auto ours = std::ranges::find(ranks, rank_);
        if (ours == ranks.end())
            return nullptr;
        const auto post = [&](ucc_context_h) {
            return team_->post_subset(std::vector<uint32_t>(ranks.begin(), ranks.end()), 0);
        };
        Pointer made =
            c10::make_intrusive<Backend>(post, int(ours - ranks.begin()), int(ranks.size()),
                                         timeout, name, job_ranks, limit(timeout));
        made->follows_nccl_ = follows_nccl_;
        return made;
    }

    /* ---- Going on after a death ---- */

    bool supportsShrinking() const override { return true; }

    /* PyTorch keeps its own list of the members, which it takes from `excluded`. */
    c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t> &excluded, int flags,
                                             const c10::intrusive_ptr<Options> &options) override
    {
        const std::vector<uint32_t> ranks(excluded.begin(), excluded.end());
        if (flags)
            abort();
        else
            team_->await(INFINITY);
        const Outcome outcome =
            recover(tutti_team_shrink_post, {.excluded   = ranks.data(),
                                             .n_excluded = uint32_t(ranks.size()),
                                             .flags      = TUTTI_RECOVERY_EXCLUDED_HAVE_ENDED});
        Pointer made = from_outcome(outcome, (options ? options : options_)->timeout);
        if (made)
            made->follows_nccl_ = follows_nccl_;
        if (outcome.lost != ranks)
            fail(c10::str("shrink_group was given ranks ", c10::Join(", ", ranks), ", but ranks ",
                          c10::Join(", ", outcome.lost),
                          " are lost: list those, or call tutti_torch.recover()"));
        return made;
    }

    Outcome recover(decltype(tutti_team_shrink_post) post, const tutti_recovery_args_t &args,
                    const std::function<void()> &interrupt = {})
    {
        const auto       context = share_context();
        tutti_recovery_h recovery;
        {
            const auto lock = team_->use();
            check(post(team_->handle, &args, &recovery));
        }
        Outcome outcome = await_recovery(recovery, limit(options_->timeout), interrupt);
        if (!outcome.lost.empty())
            team_->excuse_failures();
        return outcome;
    }

    /* Peers that still wait in a call fail it, and so come to recover too. */
    void give_up()
    {
        team_->abort("it has begun to recover");
        team_->excuse_failures();
    }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
    bool supportsReconfigure() const override
    {
        return true;
    }

    c10d::ReconfigureHandle get_reconfigure_handle() const override
    {
        return Handles::make(std::to_string(getID()));
    }

    /* It blocks, as Gloo's does. If it fails, the group keeps its team. */
    Handle reconfigure(const c10d::ReconfigureOptions &options) override
    {
        auto list = std::visit(
            [](const auto &given) { return std::vector<std::string>(given.begin(), given.end()); },
            options.handles);
        if (!std::holds_alternative<decltype(list)>(options.handles))
            std::ranges::sort(list);
        Handles handles(list, get_reconfigure_handle(), options.uuid);
        auto    team = std::make_shared<Team>(
            [&](ucc_context_h context) { return handles.post(context); }, options_->group_name,
            nullptr, limit(options.timeout.value_or(options_->timeout)));
        enlist(team);
        give_up();
        team_->close();
        const std::lock_guard lock(team_mutex_);
        team_        = team;
        rank_        = handles.rank;
        size_        = handles.size;
        configured_  = true;
        had_barrier_ = false;
        recorded_    = nullptr;
        job_ranks_.resize(size_);
        std::iota(job_ranks_.begin(), job_ranks_.end(), 0);
        options_->global_ranks_in_group.clear();

        auto done = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
        done->markCompleted(Tensors());
        return c10d::Work::create_from_future(done);
    }
#endif

    std::string ticket()
    {
        const auto lock = team_->use();
        void      *bytes;
        size_t     length;
        check(tutti_team_ticket(team_->handle, &bytes, &length));
        const std::shared_ptr<void> owner(bytes, free);
        return {static_cast<char *>(bytes), length};
    }

    static double limit(Duration timeout)
    {
        return timeout != kNoTimeout ? seconds(timeout) : INFINITY;
    }

    /* If true, batch_isend_irecv starts its messages as one work. */
    bool supportsCoalescing() const override
    {
        return follows_nccl_;
    }

    /* Until endCoalescing, operations add their calls to one work, and return none. */
    void startCoalescing() override
    {
        TORCH_CHECK(!batch_, "coalescing has started already");
        batch_ = new_work(team_, Type::COALESCED, "tutti:coalesced", {});
    }

    /* By NCCL's rules all ranks take part in a group's first batch, so that can open the team's
     * streams. After a barrier, or with `device_id`, the rules let ranks stay out of it. */
    Handle endCoalescing() override
    {
        TORCH_CHECK(batch_, "coalescing has not started");
        return std::exchange(batch_, nullptr)->start(true, !had_barrier_ && !getBoundDeviceId());
    }

    /* ---- Reductions ---- */

    Handle allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override
    {
        if (only(tensors).is_sparse())
            return allreduce_sparse(tensors, options);
        return run(Type::ALLREDUCE, "tutti:all_reduce", tensors, options,
                   [&](Work &work) { add_reduce(work, tensors[0], options.reduceOp); });
    }

    Handle allreduce_coalesced(Tensors                               &tensors,
                               const c10d::AllreduceCoalescedOptions &options) override
    {
        return run(Type::ALLREDUCE_COALESCED, "tutti:all_reduce", tensors, options,
                   [&](Work &work) {
                       for (const at::Tensor &tensor : tensors)
                           add_reduce(work, tensor, options.reduceOp);
                   });
    }

    /* It blocks, since the ranks must first learn how many entries each has. */
    Handle allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &options) override
    {
        TORCH_CHECK_VALUE(options.reduceOp.op_ == c10d::ReduceOp::SUM && !batch_,
                          "sparse tensors take only SUM, and no coalescing");
        const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
        const at::Tensor                           ours = only(tensors).coalesce();
        const at::Tensor counts  = concatenate(at::full({1}, ours._nnz(), at::kLong),
                                               at::ones({size_}, at::kLong), options);
        const at::Tensor indices = concatenate(ours._indices().t(), counts, options).t();
        const at::Tensor values  = concatenate(ours._values(), counts, options);
        tensors[0].copy_(
            at::_sparse_coo_tensor_unsafe(indices, values, ours.sizes(), ours.options())
                .coalesce());
        return run(Type::_ALLREDUCE_SPARSE, "tutti:sparse_all_reduce", {}, options,
                   [&](Work &work) { work.report(tensors[0]); });
    }

    Handle reduce(Tensors &tensors, const c10d::ReduceOptions &options) override
    {
        return run(Type::REDUCE, "tutti:reduce", tensors, options, [&](Work &work) {
            add_reduce(work, only(tensors), options.reduceOp, member(options.rootRank));
        });
    }

    Handle reduce_scatter(Tensors &outputs, Lists &inputs,
                          const c10d::ReduceScatterOptions &options) override
    {
        const Tensors &list = one_each(only(inputs), only(outputs));
        match(list[rank_], outputs[0], 1);
        return run(Type::REDUCE_SCATTER, "tutti:reduce_scatter", list, options, [&](Work &work) {
            const Reduction reduction(options.reduceOp, list[0].scalar_type());
            const auto      to       = elements(work.write(outputs[0], reduction.type), 0);
            const auto [flat, views] = flat_like(list, reduction.type);
            std::vector<ucc_count_t> counts;
            for (int rank = 0; rank < size_; rank++) {
                work.admit(list[rank]);
                counts.push_back(views[rank].copy_(list[rank]).numel());
            }
            work.call({.coll_type = UCC_COLL_TYPE_REDUCE_SCATTERV,
                       .src = {elements(work.hold(reduction.scaled(flat)), reduction.datatype)},
                       .dst = {.info_v = {to.buffer, counts.data(), nullptr, reduction.datatype,
                                          to.mem_type}},
                       .op  = reduction.op});
        });
    }

    Handle _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                const c10d::ReduceScatterOptions &options) override
    {
        return run(Type::_REDUCE_SCATTER_BASE, "tutti:reduce_scatter", {input}, options,
                   [&](Work &work) { add_reduce_scatter(work, output, input, options.reduceOp); });
    }

    Handle reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                           const c10d::ReduceScatterOptions &options) override
    {
        return run(Type::COALESCED, "tutti:reduce_scatter", inputs, options, [&](Work &work) {
            for (size_t i = 0; i < pairs(outputs, inputs); i++)
                add_reduce_scatter(work, outputs[i], inputs[i], options.reduceOp);
        });
    }

    /* ---- Moving data ---- */

    Handle broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override
    {
        return run(Type::BROADCAST, "tutti:broadcast", tensors, options, [&](Work &work) {
            const bool root = member(options.rootRank) == rank_;
            if (root)
                work.report(only(tensors));
            work.call({.coll_type = UCC_COLL_TYPE_BCAST,
                       .src  = {bytes(root ? work.read(tensors[0]) : work.write(only(tensors)))},
                       .root = uint64_t(options.rootRank)});
        });
    }

    Handle allgather(Lists &outputs, Tensors &inputs,
                     const c10d::AllgatherOptions &options) override
    {
        return run(Type::ALLGATHER, "tutti:all_gather", inputs, options,
                   [&](Work &work) { add_allgather(work, only(outputs), only(inputs)); });
    }

    /* Here `outputs` has a list for each rank. */
    Handle allgather_coalesced(Lists &outputs, Tensors &inputs,
                               const c10d::AllgatherOptions &options) override
    {
        return run(Type::ALLGATHER_COALESCED, "tutti:all_gather", inputs, options, [&](Work &work) {
            for (size_t i = 0; i < inputs.size(); i++) {
                Tensors column;
                for (const Tensors &row : outputs) {
                    pairs(row, inputs);
                    column.push_back(row[i]);
                }
                add_allgather(work, column, inputs[i]);
            }
        });
    }

    Handle _allgather_base(at::Tensor &output, at::Tensor &input,
                           const c10d::AllgatherOptions &options) override
    {
        return run(Type::_ALLGATHER_BASE, "tutti:all_gather", {input}, options,
                   [&](Work &work) { add_allgather(work, output, input); });
    }

    Handle allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                           const c10d::AllgatherOptions &options) override
    {
        return run(Type::COALESCED, "tutti:all_gather", inputs, options, [&](Work &work) {
            for (size_t i = 0; i < pairs(outputs, inputs); i++)
                add_allgather(work, outputs[i], inputs[i]);
        });
    }

    Handle gather(Lists &outputs, Tensors &inputs, const c10d::GatherOptions &options) override
    {
        return run(Type::GATHER, "tutti:gather", inputs, options, [&](Work &work) {
            const at::Tensor      from = work.read(only(inputs));
            std::optional<Blocks> to;
            if (member(options.rootRank) == rank_)
                to = Blocks::write(work, one_each(only(outputs), only(inputs)));
            work.call({.coll_type = UCC_COLL_TYPE_GATHERV,
                       .src       = {bytes(from)},
                       .dst       = {.info_v = to ? to->info() : ucc_coll_buffer_info_v_t{}},
                       .root      = uint64_t(options.rootRank)});
        });
    }

    /* Overrides in those versions of PyTorch that have it. */
    Handle gather_single(at::Tensor &output, at::Tensor &input, const c10d::GatherOptions &options)
    {
        return run(Type::GATHER, "tutti:gather", {input}, options, [&](Work &work) {
            const bool root = member(options.rootRank) == rank_;
            if (root)
                match(output, input, size_);
            work.call({.coll_type = UCC_COLL_TYPE_GATHER,
                       .src       = {bytes(work.read(input))},
                       .dst       = {root ? bytes(work.write(output)) : ucc_coll_buffer_info_t{}},
                       .root      = uint64_t(options.rootRank)});
        });
    }

    Handle scatter(Tensors &outputs, Lists &inputs, const c10d::ScatterOptions &options) override
    {
        return run(Type::SCATTER, "tutti:scatter", outputs, options, [&](Work &work) {
            std::optional<Blocks> from;
            if (member(options.rootRank) == rank_)
                from = Blocks::read(work, one_each(only(inputs), only(outputs)));
            work.call({.coll_type = UCC_COLL_TYPE_SCATTERV,
                       .src       = {.info_v = from ? from->info() : ucc_coll_buffer_info_v_t{}},
                       .dst       = {bytes(work.write(only(outputs)))},
                       .root      = uint64_t(options.rootRank)});
        });
    }

    Handle alltoall(Tensors &outputs, Tensors &inputs,
                    const c10d::AllToAllOptions &options) override
    {
        return run(Type::ALLTOALL, "tutti:all_to_all", inputs, options, [&](Work &work) {
            one_each(inputs, inputs.at(0));
            Blocks from = Blocks::read(work, inputs);
            add_alltoall(work, Blocks::write(work, one_each(outputs, inputs[0])), std::move(from));
        });
    }

    Handle alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_rows,
                         std::vector<int64_t>        &input_rows,
                         const c10d::AllToAllOptions &options) override
    {
        return run(Type::ALLTOALL_BASE, "tutti:all_to_all", {input}, options, [&](Work &work) {
            const at::Tensor from = work.read(input), to = work.write(output);
            if (!output_rows.empty() || !input_rows.empty())
                return add_alltoall(work, {to, output_rows, size_}, {from, input_rows, size_});
            match(output, input, 1);
            TORCH_CHECK_VALUE(input.dim() > 0 && input.size(0) % size_ == 0, "a tensor of shape ",
                              input.sizes(), " does not split evenly among ", size_, " ranks");
            work.call(
                {.coll_type = UCC_COLL_TYPE_ALLTOALL, .src = {bytes(from)}, .dst = {bytes(to)}});
        });
    }

    /* ---- Barriers and pairs ---- */

    /* With a device of its own or the group's, it also waits for that device's current stream. */
    Handle barrier(const c10d::BarrierOptions &options) override
    {
        return run(Type::BARRIER, "tutti:barrier", {}, options, [&](Work &work) {
            std::optional<at::Device> device = getBoundDeviceId();
            if (const auto type = options.device_ids.empty() ? std::nullopt : at::getAccelerator())
                device.emplace(*type, c10::DeviceIndex(options.device_ids[0]));
            if (device && !batch_)
                work.place_on(*device);
            work.call({.coll_type = UCC_COLL_TYPE_BARRIER});
            had_barrier_ = true;
        });
    }

    /* Any call that times out names the ranks that it waited for. */
    void monitoredBarrier(const c10d::BarrierOptions &options, bool /* wait_all_ranks */) override
    {
        TORCH_CHECK(!batch_, "a monitored barrier cannot be coalesced");
        try {
            barrier(options)->wait();
        } catch (const c10::DistBackendError &error) {
            if (getError() != c10d::ErrorType::TIMEOUT)
                throw;
            C10_THROW_ERROR(DistBackendError,
                            c10::str("Rank ", job_ranks_[rank_],
                                     " timed out in monitoredBarrier: ", error.msg()));
        }
    }

    Handle send(Tensors &tensors, int to, int tag) override
    {
        return transfer(Type::SEND, "tutti:send", tensors, member(to),
                        [&](Work &work, uint32_t peer) {
                            work.report(tensors[0]);
                            work.message(tutti_send_init, bytes(work.read(tensors[0])), peer, tag);
                        });
    }

    Handle recv(Tensors &tensors, int from, int tag) override
    {
        return receive(tensors, member(from), tag);
    }

    Handle recvAnysource(Tensors &tensors, int tag) override
    {
        return receive(tensors, TUTTI_ANY_RANK, tag);
    }

private:
    static void enlist(const std::shared_ptr<Team> &team)
    {
        const std::lock_guard lock(teams_mutex);
        std::erase_if(teams, [](const auto &other) { return other.expired(); });
        teams.push_back(team);
    }

    /* For a watchdog's thread, which may come during a reconfiguration. */
    std::shared_ptr<Team> watched_team()
    {
        const std::lock_guard lock(team_mutex_);
        return team_;
    }

    /* ---- Checks ---- */

    template <typename Item> static const Item &only(const std::vector<Item> &items)
    {
        TORCH_CHECK_VALUE(items.size() == 1, "a process gives one tensor or list, not ",
                          items.size());
        return items[0];
    }

    static size_t pairs(const Tensors &outputs, const Tensors &inputs)
    {
        TORCH_CHECK_VALUE(outputs.size() == inputs.size(), inputs.size(), " inputs have ",
                          outputs.size(), " outputs");
        return inputs.size();
    }

    static void match_types(const at::Tensor &one, const at::Tensor &other)
    {
        TORCH_CHECK_TYPE(one.dtype() == other.dtype(), "a call's tensors are both ", one.dtype(),
                         " and ", other.dtype());
    }

    static void match(const at::Tensor &whole, const at::Tensor &block, int blocks)
    {
        match_types(whole, block);
        TORCH_CHECK_VALUE(whole.numel() == blocks * block.numel(), "a tensor has ", whole.numel(),
                          " elements where ", blocks, " times ", block.numel(), " are due");
    }

    const Tensors &one_each(const Tensors &list, const at::Tensor &like) const
    {
        TORCH_CHECK_VALUE(std::ssize(list) == size_, "a list has ", list.size(), " tensors for ",
                          size_, " ranks");
        for (const at::Tensor &tensor : list)
            match_types(tensor, like);
        return list;
    }

    int member(int64_t rank) const
    {
        TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "a group of ", size_, " has no rank ", rank);
        return int(rank);
    }

    /* ---- Calls ---- */

    /* Without a root it is an allreduce. */
    void add_reduce(Work &work, const at::Tensor &tensor, const c10d::ReduceOp &op,
                    std::optional<int> root = {}) const
    {
        const Reduction reduction(op, tensor.scalar_type());
        ucc_coll_args_t args = {.coll_type = root ? UCC_COLL_TYPE_REDUCE : UCC_COLL_TYPE_ALLREDUCE,
                                .op        = reduction.op,
                                .root      = uint64_t(root.value_or(0))};
        at::Tensor      dense;
        if (root.value_or(rank_) == rank_) {
            dense         = work.write(tensor, reduction.type, true);
            args.dst.info = elements(dense, reduction.datatype);
            args.flags    = reduction.scales() ? 0 : UCC_COLL_ARGS_FLAG_IN_PLACE;
        } else {
            dense = work.read(tensor, reduction.type);
            work.report(tensor);
        }
        args.src.info = elements(work.hold(reduction.scaled(dense)), reduction.datatype);
        work.call(args);
    }

    void add_reduce_scatter(Work &work, const at::Tensor &output, const at::Tensor &input,
                            const c10d::ReduceOp &op) const
    {
        match(input, output, size_);
        const Reduction  reduction(op, input.scalar_type());
        const at::Tensor from = work.hold(reduction.scaled(work.read(input, reduction.type)));
        work.allow_in_place(output, from, rank_);
        work.call({.coll_type = UCC_COLL_TYPE_REDUCE_SCATTER,
                   .src       = {elements(from, reduction.datatype)},
                   .dst       = {elements(work.write(output, reduction.type), reduction.datatype)},
                   .op        = reduction.op});
    }

    void add_allgather(Work &work, const at::Tensor &output, const at::Tensor &input) const
    {
        match(output, input, size_);
        const at::Tensor from = work.read(input);
        work.allow_in_place(from, output, rank_);
        work.call({.coll_type = UCC_COLL_TYPE_ALLGATHER,
                   .src       = {bytes(from)},
                   .dst       = {bytes(work.write(output))}});
    }

    void add_allgather(Work &work, const Tensors &outputs, const at::Tensor &input) const
    {
        match(one_each(outputs, input)[rank_], input, 1);
        const at::Tensor from = work.read(input);
        Blocks           to   = Blocks::write(work, outputs);
        work.call({.coll_type = UCC_COLL_TYPE_ALLGATHERV,
                   .src       = {bytes(from)},
                   .dst       = {.info_v = to.info()}});
    }

    static void add_alltoall(Work &work, Blocks to, Blocks from)
    {
        work.call({.coll_type = UCC_COLL_TYPE_ALLTOALLV,
                   .src       = {.info_v = from.info()},
                   .dst       = {.info_v = to.info()}});
    }

    /* A shorter message leaves the rest of the tensor as it is. */
    Handle receive(Tensors &tensors, uint32_t from, int tag)
    {
        return transfer(Type::RECV, "tutti:recv", tensors, from, [&](Work &work, uint32_t peer) {
            work.message(tutti_recv_init, bytes(work.write(tensors[0], {}, true)), peer, tag);
        });
    }

    /* An enqueued message holds its stream until the peer comes. So, as in NCCL, one that is in no
     * batch or graph runs on its pair's own team and stream, where the lower rank is 0, unless the
     * group is bound to a device. `add_message` gets the peer's rank in the team that is chosen. */
    Handle transfer(Type type, const char *title, const Tensors &tensors, uint32_t peer,
                    c10::function_ref<void(Work &, uint32_t)> add_message)
    {
        const at::Device device = only(tensors).device();
        const bool in_pair = follows_nccl_ && !batch_ && !getBoundDeviceId() && !device.is_cpu() &&
                             peer != TUTTI_ANY_RANK && int(peer) != rank_ &&
                             !DriverStream(current_stream(device)).captures();
        if (in_pair)
            check_usable();
        return run(
            type, title, tensors, c10d::BroadcastOptions{},
            [&](Work &work) {
                add_message(work, in_pair ? int(peer) > rank_ : peer);
                work.name_peer(peer);
            },
            in_pair ? team_->pair(rank_, peer, options_->group_name, job_ranks_,
                                  limit(options_->timeout))
                    : nullptr);
    }

    /* All ranks' tensors, of `rows` rows each, in one. It blocks. */
    at::Tensor concatenate(const at::Tensor &ours, const at::Tensor &rows,
                           c10d::AllreduceOptions options)
    {
        const std::vector<int64_t> splits(rows.const_data_ptr<int64_t>(),
                                          rows.const_data_ptr<int64_t>() + size_);
        std::vector<int64_t>       shape = ours.sizes().vec();
        shape[0]                         = c10::sum_integers(splits);
        at::Tensor all                   = ours.new_empty(shape);
        options.asyncOp                  = false;
        run(Type::ALLGATHER, nullptr, {}, options,
            [&](Work &work) { add_allgather(work, all.split_with_sizes(splits), ours); });
        return all;
    }

    /* ---- Works ---- */

    void check_usable() const
    {
        if (!configured_)
            fail("a group with enable_reconfigure takes no call before it is reconfigured");
        if (!team_->handle || team_->is_inherited())
            fail(team_->handle ? "a forked child cannot use its parent's process group"
                               : "the process group has been destroyed");
    }

    c10::intrusive_ptr<Work> new_work(std::shared_ptr<Team> team, Type type, const char *title,
                                      const Tensors &profiled)
    {
        check_usable();
        if (type != Type::SEND && type != Type::RECV)
            (Futures::nested ? Futures::nested : team_->futures)->await_gpu_callbacks();
        team_->check_health();
        /* PyTorch describes a group only after it has made it. */
        if (!works_ && !pg_desc_.empty() && pg_desc_ != "undefined")
            check(tutti_team_set_name(team_->handle, pg_desc_.c_str(), job_ranks_.data()));
        if (const std::lock_guard lock(team_mutex_); !recorded_)
            recorded_ = std::make_shared<RecordedGroup>(
                RecordedGroup{options_->group_name, pg_desc_, job_ranks_, rank_});
        auto work =
            c10::make_intrusive<Work>(std::move(team), ++works_, rank_, type, title, profiled);
        work->follows_nccl = follows_nccl_;
        return work;
    }

    Handle run(Type type, const char *title, const Tensors &profiled, const auto &options,
               c10::function_ref<void(Work &)> add_calls, const std::shared_ptr<Team> &pair = {})
    {
        c10::intrusive_ptr<Work> work =
            batch_ ? batch_ : new_work(pair ? pair : team_, type, title, profiled);
        work->timeout = options.timeout >= Duration::zero() ? seconds(options.timeout)
                                                            : limit(options_->timeout);
        {
            const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
            work->record(recorded_, title, profiled, add_calls);
        }
        work->follow_stream();
        if (!work->is_captured()) /* It asks after events, which would spoil a capture. */
            team_->reap();
        return batch_ ? nullptr : work->start(options.asyncOp, pair != nullptr);
    }

    static inline std::mutex                       teams_mutex;
    static inline std::vector<std::weak_ptr<Team>> teams;

    const c10::intrusive_ptr<Options> options_;
    std::vector<uint32_t>             job_ranks_;
    std::shared_ptr<Team>             team_;
    std::mutex                        team_mutex_;
    bool                           configured_ = true, follows_nccl_ = false, had_barrier_ = false;
    std::atomic<uint64_t>          works_ = 0;
    c10::intrusive_ptr<Work>       batch_;
    std::shared_ptr<RecordedGroup> recorded_; /* From its first call on. */
};

} // namespace tutti

#endif
