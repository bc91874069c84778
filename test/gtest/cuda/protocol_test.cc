/* The kernels' flag protocol without a GPU. Every thread of every block of every rank is a fiber,
 * and a seed picks the next at each flag, packet and barrier. A thread's plain stores to other
 * ranks are held back until a fence in its block, so a missing one gives a wrong result. */
#include "../harness/collective.h"
#include "components/tl/cuda/enqueued/describe.h"
#include "host_machine.h"

#include <ucontext.h>

#include <deque>
#include <list>
#include <random>

namespace
{

using Bytes = std::vector<char>;

struct Block;

struct Fiber {
    ucontext_t context;
    Bytes      stack = Bytes(64 << 10);
    Block     *block;
    unsigned   thread;
    bool       ended = false;
};

struct Block {
    unsigned                                rank, channel, channels;
    std::function<void(protocol::Shared &)> kernel;
    protocol::Shared                        shared;
    unsigned                                arrived = 0, barriers = 0;
    bool                                    votes[2] = {};
    std::list<std::pair<char *, Bytes>>     held;

    void flush()
    {
        for (const auto &[to, bytes] : held)
            memcpy(to, bytes.data(), bytes.size());
        held.clear();
    }
};

/* Ranks with a stream each, and memory that belongs to one of them. */
struct Cluster {
    struct Launch {
        unsigned                                blocks;
        std::function<void(protocol::Shared &)> kernel;
        bool                                    gated = false;
    };
    struct Gpu {
        std::deque<Launch> stream;
        std::list<Block>   blocks;
        std::list<Fiber>   fibers;
        size_t             in = 0, out = 0; /* Bytes on its links. */
    };

    Cluster(unsigned size, unsigned channels, uint64_t seed, bool one_gpu = false)
        : size(size), channels(channels), gpus(size), random(seed)
    {
        team = {.page = reinterpret_cast<uint64_t>(page()), .size = size, .one_gpu = one_gpu};
        for (unsigned rank = 0; rank < size; rank++)
            team.regions[rank] = reinterpret_cast<uint64_t>(allocate(rank, GPU_REGION_BYTES));
        cuda_lay_out(&team, channels);
    }
    Cluster(const Cluster &) = delete;
    ~Cluster()
    {
        for (const auto &[base, range] : memory)
            free(range.block);
    }

    char *allocate(unsigned rank, size_t bytes)
    {
        void *block  = calloc(1, bytes + 256);
        char *base   = static_cast<char *>(block) + 128 - reinterpret_cast<uint64_t>(block) % 128;
        memory[base] = {rank, bytes, block};
        return base;
    }

    gpu_page_t *page() { return reinterpret_cast<gpu_page_t *>(page_words.data()); }
    gpu_team_t  team_of(unsigned rank) const
    {
        gpu_team_t its = team;
        its.rank       = rank;
        return its;
    }

    void run();

    struct Range {
        unsigned rank;
        size_t   bytes;
        void    *block;
    };
    const unsigned          size, channels;
    std::vector<Gpu>        gpus;
    std::mt19937_64         random;
    std::vector<uint64_t>   page_words = std::vector<uint64_t>(512);
    std::map<char *, Range> memory;
    gpu_team_t              team;
    ucontext_t              scheduler;
    Fiber                  *fiber      = nullptr;
    uint64_t                clock      = 0;
    bool                    take_turns = false, unbroken = false;
};

Cluster *cluster;

struct Fibers {
    static constexpr unsigned THREADS = 2, POLLS = 64;

    static Block   &block() { return *cluster->fiber->block; }
    static unsigned thread() { return cluster->fiber->thread; }
    static unsigned channel() { return block().channel; }
    static unsigned channels() { return block().channels; }
    static uint64_t now() { return cluster->clock += 1000000; }
    static void     pause() { swapcontext(&cluster->fiber->context, &cluster->scheduler); }
    static void     fence(bool) { block().flush(); }
    static void     barrier() { any(false); }

    static void step()
    {
        plain = false;
        if (cluster->random() % 16 == 0)
            pause();
        plain = false;
    }

    static bool any(bool ours)
    {
        Block         &all    = block();
        const unsigned number = all.barriers;
        all.votes[number % 2] = (all.arrived && all.votes[number % 2]) || ours;
        if (++all.arrived == THREADS) {
            all.arrived = 0;
            all.barriers++;
        }
        do
            pause();
        while (all.barriers == number);
        return all.votes[number % 2];
    }

    static char *reach(uint64_t address, size_t bytes, bool writes)
    {
        char *const at = reinterpret_cast<char *>(address); // NOLINT(performance-no-int-to-ptr)
        const bool  is_plain = std::exchange(plain, true);
        auto        found    = cluster->memory.upper_bound(at);
        if (found == cluster->memory.begin() || (--found, at >= found->first + found->second.bytes))
            return at;
        EXPECT_LE(at + bytes, found->first + found->second.bytes);
        const unsigned owner = found->second.rank, us = block().rank;
        if (owner == us)
            return at;
        cluster->gpus[writes ? us : owner].out += bytes;
        cluster->gpus[writes ? owner : us].in += bytes;
        return writes && is_plain ? block().held.emplace_back(at, Bytes(bytes)).second.data() : at;
    }

    static inline bool plain = true; /* The next access is no flag's or packet's. */
};

using Machine = HostMachine<Fibers>;

void start_fiber()
{
    Fibers::block().kernel(Fibers::block().shared);
    cluster->fiber->ended = true;
}

void start_kernel(Cluster::Gpu &gpu, unsigned rank)
{
    const Cluster::Launch &launch = gpu.stream.front();
    for (unsigned channel = 0; channel < launch.blocks; channel++) {
        Block &block   = gpu.blocks.emplace_back();
        block.rank     = rank;
        block.channel  = channel;
        block.channels = launch.blocks;
        block.kernel   = launch.kernel;
        memset(&block.shared, 0x5a, sizeof(block.shared));
        for (unsigned thread = 0; thread < Fibers::THREADS; thread++) {
            Fiber &fiber = gpu.fibers.emplace_back();
            fiber.block  = &block;
            fiber.thread = thread;
            getcontext(&fiber.context);
            fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
            fiber.context.uc_link  = &cluster->scheduler;
            makecontext(&fiber.context, start_fiber, 0);
        }
    }
    gpu.stream.pop_front();
}

/* A rank runs for a while, so that it gets as far ahead as the protocol lets it. */
void Cluster::run()
{
    cluster = this;
    for (unsigned turns = 0; std::any_of(gpus.begin(), gpus.end(), [](const Gpu &gpu) {
             return !gpu.stream.empty() || !gpu.fibers.empty();
         });) {
        ASSERT_LT(turns++, 200000U) << "the ranks wait for each other";
        const unsigned rank = random() % size;
        Gpu           &gpu  = gpus[rank];
        for (int steps = 1 << random() % 7; steps > 0 || (unbroken && !gpu.fibers.empty());
             steps--) {
            ASSERT_GT(steps, -1000000) << "a kernel spins";
            if (gpu.fibers.empty()) {
                gpu.blocks.clear();
                if (gpu.stream.empty() || (gpu.stream.front().gated && !page()->ranks[rank].gate))
                    break;
                start_kernel(gpu, rank);
            }
            const auto next = std::next(gpu.fibers.begin(), random() % gpu.fibers.size());
            fiber           = &*next;
            swapcontext(&scheduler, &fiber->context);
            if (fiber->ended)
                gpu.fibers.erase(next);
        }
    }
}

enum Path { MAPPED, UNMAPPED };

/* One collective of int32 on all ranks. Element i of rank r's input is input(r, i). */
struct Call {
    Call(Cluster &on, ucc_coll_type_t type, size_t count, unsigned root, unsigned shift = 0)
        : on(on), type(type), count(count), root(root), salt(uint32_t(on.random()))
    {
        for (unsigned rank = 0; rank < on.size; rank++) {
            const size_t room = 4 * (on.size * count + 4), skew = 4 * (shift * rank % 4);
            const bool   is_root = rank == root;
            const auto   blocks  = [&](unsigned wide, unsigned only_root) {
                return type & only_root && !is_root ? 0 : type & wide ? on.size : 1;
            };
            tutti_call_t call = {.type = type, .rank = rank, .size = on.size, .root = root};
            call.src          = {on.allocate(rank, room) + skew, 4 * count, nullptr,
                                 blocks(WIDE_SRC, UCC_COLL_TYPE_SCATTER)};
            call.dst          = {
                         type == UCC_COLL_TYPE_BCAST ? call.src.base : on.allocate(rank, room) + skew,
                4 * count, nullptr, blocks(WIDE_DST, UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_REDUCE)};
            if (reduces(type))
                call.reduction = cuda_kernel_reduction(TUTTI_ROW_SUM_u32);
            for (size_t i = 0; i < call.src.blocks * count; i++)
                reinterpret_cast<uint32_t *>(call.src.base)[i] = input(rank, i);
            calls.push_back(call);
        }
    }

    uint32_t input(unsigned rank, size_t i) const { return uint32_t(salt * (i + 1) + rank * 77); }

    uint32_t due(unsigned rank, size_t i) const
    {
        const size_t ours = (type & WIDE_SRC ? rank * count : 0) + i % count;
        uint32_t     sum  = 0;
        for (unsigned from = 0; from < on.size; from++)
            sum += input(from, ours);
        return reduces(type) ? sum : input(type & WIDE_DST ? i / count : root, ours);
    }

    void enqueue(unsigned rank, Path path, uint64_t timeout = UINT64_MAX)
    {
        const gpu_team_t team = on.team_of(rank);
        gpu_call_t       call;
        const unsigned   blocks =
            cuda_describe_collective(&call, &team, on.channels, on.take_turns, &calls[rank]);
        call.signature[0] = type;
        call.signature[1] = count;
        call.timeout      = timeout;
        call.mapped       = path != UNMAPPED && !call.small;
        for (unsigned p = 0; p < on.size; p++) {
            call.peer_src[p] = call.send[p].address;
            call.peer_dst[p] = call.recv[p].address;
        }
        const auto launch = [&](gpu_phase_t phase) {
            const bool lean = phase == GPU_WHOLE && cuda_call_is_lean(&call) && on.random() % 4;
            call.phase      = phase;
            on.gpus[rank].stream.push_back(
                {phase == GPU_BEFORE_GATE && !call.small ? 1 : blocks,
                 [call, lean](protocol::Shared &shared) {
                     if (lean)
                         Machine::run_lean(call, shared);
                     else
                         protocol::Collective<Machine>(call, shared).run();
                 },
                 phase == GPU_AFTER_GATE});
        };
        const bool gated = on.take_turns && (call.small || team.one_gpu);
        if (gated)
            launch(GPU_BEFORE_GATE);
        if (gated && !call.small)
            on.gpus[rank].stream.push_back(
                {cuda_worker_blocks(&call, 2) + rank % 2, [team](protocol::Shared &shared) {
                     protocol::Worker<Machine>(team, shared).run();
                 }});
        launch(gated ? GPU_AFTER_GATE : GPU_WHOLE);
    }

    void enqueue(Path path)
    {
        for (unsigned rank = 0; rank < on.size; rank++)
            enqueue(rank, path);
    }

    void expect_result() const
    {
        for (const tutti_call_t &call : calls)
            for (size_t i = 0; i < call.dst.blocks * count; i++)
                ASSERT_EQ(due(call.rank, i), reinterpret_cast<uint32_t *>(call.dst.base)[i])
                    << collective_name(type) << " of " << count << ", rank " << call.rank << " of "
                    << on.size << ", element " << i;
    }

    static constexpr unsigned WIDE_SRC =
        UCC_COLL_TYPE_REDUCE_SCATTER | UCC_COLL_TYPE_SCATTER | UCC_COLL_TYPE_ALLTOALL;
    static constexpr unsigned WIDE_DST =
        UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_ALLTOALL;

    Cluster                  &on;
    const ucc_coll_type_t     type;
    const size_t              count;
    const unsigned            root;
    const uint32_t            salt;
    std::vector<tutti_call_t> calls;
};

const ucc_coll_type_t TYPES[] = {UCC_COLL_TYPE_ALLREDUCE,      UCC_COLL_TYPE_REDUCE,
                                 UCC_COLL_TYPE_REDUCE_SCATTER, UCC_COLL_TYPE_BCAST,
                                 UCC_COLL_TYPE_GATHER,         UCC_COLL_TYPE_ALLGATHER,
                                 UCC_COLL_TYPE_SCATTER,        UCC_COLL_TYPE_ALLTOALL};

/* Small places make for many rounds on little data. */
void shrink(Cluster &on)
{
    on.team.packet_bytes = on.team.fifo_bytes = GPU_GRAIN;
    on.team.slot_bytes                        = 2 * GPU_GRAIN;
}

uint64_t seed(unsigned run)
{
    return test_setting("TUTTI_TEST_SEED", 1) * 1000003 + run;
}

const tutti_stream_fault_t &fault(Cluster &on)
{
    EXPECT_TRUE(on.page()->ranks[0].failed && on.page()->stop);
    return on.page()->ranks[(on.page()->stop - 1) / 2 % GPU_MAX_RANKS].faults[0];
}

TEST(FlagProtocolUnsanitized, CollectivesInARowAreRightUnderAnySchedule)
{
    for (unsigned run = 0; run < 42 && !HasFailure(); run++) {
        SCOPED_TRACE(run);
        Cluster on(2 + run % 7, 1 + run % 3, seed(run), run % 2);
        on.take_turns = run % 5 > 2;
        shrink(on);
        for (unsigned rank = 0; rank < on.size; rank++) /* The rounds' numbers soon wrap. */
            for (unsigned channel = 0; channel < on.channels; channel++)
                reinterpret_cast<gpu_region_t *>(on.team.regions[rank])
                    ->channels[channel]
                    .state = // NOLINT
                    2 * ((uint64_t{1} << 31) - 5);
        std::list<Call> calls;
        for (unsigned k = 0; k < 8; k++) {
            Call          &call     = calls.emplace_back(on, TYPES[on.random() % 8],
                                                         on.random() % (on.random() % 2 ? 100 : 1200),
                                                         on.random() % on.size, on.random() % 4 == 0);
            const unsigned unmapped = on.random() % (2 * on.size); /* A rank, or none. */
            for (unsigned rank = 0; rank < on.size; rank++)
                call.enqueue(rank, rank == unmapped ? UNMAPPED : MAPPED);
        }
        on.run();
        EXPECT_FALSE(on.page()->stop);
        for (const Call &call : calls)
            call.expect_result();
    }
}

/* A rank's kernel runs to its end before another's starts, so a spin would never end. */
TEST(FlagProtocolUnsanitized, RanksThatTakeTurnsNeverSpin)
{
    for (unsigned run = 0; run < 16 && !HasFailure(); run++) {
        SCOPED_TRACE(run);
        Cluster on(2 + run % 7, 2, seed(run), true);
        on.take_turns = on.unbroken = true;
        shrink(on);
        std::list<Call> calls;
        for (const ucc_coll_type_t type : TYPES)
            calls
                .emplace_back(on, type, on.random() % 3 ? 200 + on.random() % 1000 : 9,
                              on.random() % on.size, run % 2)
                .enqueue(MAPPED);
        on.run();
        EXPECT_FALSE(on.page()->stop);
        for (const Call &call : calls)
            call.expect_result();
    }
}

TEST(FlagProtocolUnsanitized, SendsMeetTheirReceivesUnderAnySchedule)
{
    for (unsigned run = 0; run < 30 && !HasFailure(); run++) {
        SCOPED_TRACE(run);
        Cluster on(2 + run % 4, 1, seed(run));
        shrink(on);
        std::vector<std::tuple<char *, char *, size_t>> due;
        for (unsigned group = 0; group < 3; group++) {
            std::vector<gpu_transfers_t> all(on.size);
            for (unsigned k = 0; k < 3 * on.size; k++) {
                const unsigned from = on.random() % on.size, to = on.random() % on.size;
                const size_t   bytes = on.random() % (on.random() % 2 ? 20 : 3000);
                if (all[from].counts[to] == GPU_FIFO_DEPTH)
                    continue;
                char *src = on.allocate(from, bytes + 3) + k % 3, *dst = on.allocate(to, bytes);
                std::generate_n(src, bytes, [&] { return char(on.random()); });
                due.emplace_back(src, dst, bytes);
                gpu_transfer_t transfer = {
                    {uint64_t(dst), bytes}, 0, k, cuda_part_grains(bytes, 1 + bytes % 3)};
                if (from != to)
                    all[to].fifos[GPU_MAX_RANKS + from][all[to].counts[GPU_MAX_RANKS + from]++] =
                        transfer;
                transfer.range.address = uint64_t(src);
                transfer.peer_address  = uint64_t(from == to ? dst : k % 2 ? src : nullptr);
                all[from].fifos[to][all[from].counts[to]++] = transfer;
            }
            for (unsigned rank = 0; rank < on.size; rank++) {
                all[rank].team    = on.team_of(rank);
                all[rank].timeout = UINT64_MAX;
                cuda_list_fifos(&all[rank]);
                on.gpus[rank].stream.push_back({3, [its = all[rank]](protocol::Shared &shared) {
                                                    protocol::Transfers<Machine>(its, shared).run();
                                                }});
            }
        }
        on.run();
        EXPECT_FALSE(on.page()->stop);
        for (const auto &[src, dst, bytes] : due)
            EXPECT_EQ(0, memcmp(src, dst, bytes));
    }
}

TEST(FlagProtocolUnsanitized, RanksThatDisagreeAllEndAndWriteNothing)
{
    for (unsigned run = 0; run < 24 && !HasFailure(); run++) {
        Cluster on(3, 2, seed(run), true);
        on.take_turns = run % 5 > 2;
        shrink(on);
        Call most(on, UCC_COLL_TYPE_ALLREDUCE, run % 2 ? 10 : 1000, 0);
        Call odd(on, TYPES[run % 8], run % 3 ? 11 : 1001, 0), next(on, TYPES[0], 10, 0);
        for (unsigned rank = 0; rank < on.size; rank++)
            (rank == 1 ? odd : most).enqueue(rank, MAPPED);
        next.enqueue(MAPPED);
        on.run();
        const tutti_stream_fault_t &found = fault(on);
        EXPECT_EQ(TUTTI_STREAM_MISMATCH, found.kind);
        EXPECT_EQ(odd.count, (found.rank == 1 ? found.ours : found.theirs)[1]);
        EXPECT_EQ(most.count, (found.rank == 1 ? found.theirs : found.ours)[1]);
        for (const Call *call : {&most, &next})
            for (const tutti_call_t &its : call->calls)
                EXPECT_EQ(Bytes(4 * call->count),
                          Bytes(its.dst.base, its.dst.base + 4 * call->count));
    }
}

TEST(FlagProtocolUnsanitized, ARankThatNeverComesIsNamedAtTheTimeout)
{
    for (const size_t count : {10, 1000}) {
        Cluster on(2, 2, seed(0));
        shrink(on);
        Call(on, UCC_COLL_TYPE_ALLREDUCE, count, 0).enqueue(0, MAPPED, 50000000);
        on.run();
        EXPECT_EQ(TUTTI_STREAM_TIMED_OUT, fault(on).kind);
        EXPECT_EQ(1U, fault(on).peer);
    }
}

/* In one direction, and in blocks of one rank. An allreduce must carry each block both ways. */
double least_blocks(ucc_coll_type_t type, unsigned ranks)
{
    return type == UCC_COLL_TYPE_ALLREDUCE                       ? 2.0 * (ranks - 1) / ranks
           : type & (UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_REDUCE) ? 1
                                                                 : ranks - 1;
}

TEST(FlagProtocolUnsanitized, TheBusiestGpusLinksCarryAtMostATenthMoreThanTheyMust)
{
    EXPECT_EQ(32U, cuda_collective_channels(1, 132));
    for (const unsigned ranks : {2, 4, 8}) {
        for (const ucc_coll_type_t type : TYPES) {
            for (const Path path : {MAPPED, UNMAPPED}) {
                Cluster on(ranks, 2, seed(0));
                Call    call(on, type, type & (Call::WIDE_SRC | Call::WIDE_DST) ? 4000 : 16000, 1);
                call.enqueue(path);
                on.run();
                call.expect_result();
                size_t busiest = 0;
                for (const Cluster::Gpu &gpu : on.gpus)
                    busiest = std::max({busiest, gpu.in, gpu.out});
                const double least = least_blocks(type, ranks) * 4 * double(call.count);
                EXPECT_GE(busiest, least);
                EXPECT_LE(busiest, 1.1 * least) << collective_name(type) << " on " << ranks;
            }
        }
    }
}

} // namespace
