/* Collectives on GPU memory, posted from the host and triggered on a stream. */
#include "../harness/sandbox.h"
#include "gpu_job.h"

#include <csignal>
#include <deque>
#include <set>

namespace
{

constexpr size_t MiB = 1 << 20;

Job traced_job(unsigned ranks)
{
    Job job                                     = gpu_job(ranks);
    job.env("UCC_COLL_TRACE", "info").may_print = true;
    return job;
}

/* Every collective with data, in place and not, and none through the host. */
void expect_all_on_gpu(const Rank &rank, Allocator &memory, size_t bytes)
{
    Random random(rank.seed);
    for (const ucc_coll_type_t type : all_collectives()) {
        for (unsigned i = 0; i < 2 && has_data(type); i++) {
            Shape shape    = random_shape(random, type, rank.size, 0);
            shape.datatype = random.one_in(2) ? UCC_DT_FLOAT32 : UCC_DT_FLOAT16;
            shape.op       = UCC_OP_AVG;
            shape.count    = bytes / 4 / rank.size + random.below(100);
            shape.in_place = i;
            check(rank, rank.world, shape, memory, memory);
            EXPECT_EQ(1U, served_by_gpu(rank)) << shape.text();
        }
    }
}

class CudaTeam : public testing::TestWithParam<unsigned>
{
};
INSTANTIATE_TEST_SUITE_P(, CudaTeam,
                         testing::ValuesIn(on_real_gpu() ? std::vector{1U, 2U, 3U, 8U}
                                                         : std::vector{1U, 3U}),
                         testing::PrintToStringParamName());

TEST_P(CudaTeam, EveryKindOfMemoryPassesTheMatrix)
{
    run_on_gpu(GetParam(), [](Rank &rank) {
        for (const buffer_kind_t kind : gpu_kinds) {
            SCOPED_TRACE(buffer_kinds[kind].name);
            GpuMemory memory(kind);
            matrix_of(memory, memory, on_real_gpu() ? 2 * MiB : 300 << 10)
                .random(rank, rank.world, on_real_gpu() ? 2 : 1);
        }
    });
}

TEST(CudaCollective, EveryReductionIsRightOnEachPath)
{
    Job job = gpu_job(3);
    job.env("UCC_TL_CUDA_STAGE_FROM", "0");
    run_on_gpu(job, [](Rank &rank) {
        for (const buffer_kind_t kind :
             on_real_gpu() ? gpu_kinds : std::vector{BUFFER_CUDA, BUFFER_CUDA_ASYNC}) {
            SCOPED_TRACE(buffer_kinds[kind].name);
            GpuMemory memory(kind);
            matrix_of(memory, memory).reductions(rank, rank.world);
        }
    });
}

TEST(CudaCollective, LargeBuffersOfEveryKindStayOnTheGpu)
{
    Job job = traced_job(2);
    run_on_gpu(job, [](Rank &rank) {
        for (const buffer_kind_t kind :
             on_real_gpu() ? gpu_kinds : std::vector{BUFFER_CUDA, BUFFER_CUDA_STITCHED}) {
            SCOPED_TRACE(buffer_kinds[kind].name);
            GpuMemory memory(kind);
            expect_all_on_gpu(rank, memory, on_real_gpu() ? 5 * MiB : MiB / 4);
        }
    });
}

TEST(CudaCollective, PrivateMemoryTakesManyRoundsThroughLittleScratch)
{
    for (const unsigned ranks : {2, 5}) {
        Job job = traced_job(ranks);
        job.env("UCC_TL_CUDA_STAGE_FROM", "0").env("UCC_TL_CUDA_SCRATCH", "5k");
        job.env(1, "UCC_TL_CUDA_SCRATCH", "4k").env(0, "UCC_MC_CUDA_ALLOCATOR", "vmm");
        run_on_gpu(job, [](Rank &rank) {
            GpuMemory memory(rank.id == 1 ? BUFFER_CUDA_STITCHED_PRIVATE : BUFFER_CUDA_ASYNC);
            expect_all_on_gpu(rank, memory, 40000);
        });
    }
}

TEST(CudaCollective, HalfTypesGiveTheSameBitsOnEveryPath)
{
    Job job = gpu_job(4);
    job.env("UCC_TL_CUDA_STAGE_FROM", "0");
    run_on_gpu(job, [](Rank &rank) {
        /* 256 + 1 + 1 + 0 is 258, but 256 if each step is rounded to bfloat16. */
        const uint16_t inputs[] = {0x4380, 0x3f80, 0x3f80, 0};
        for (const buffer_kind_t kind : {BUFFER_HOST, BUFFER_CUDA, BUFFER_CUDA_ASYNC}) {
            buffer_t        buffer = buffer_alloc(kind, 2);
            ucc_coll_args_t args   = {UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLREDUCE};
            uint16_t        sum;
            args.flags    = UCC_COLL_ARGS_FLAG_IN_PLACE;
            args.dst.info = {buffer.data, 1, UCC_DT_BFLOAT16, UCC_MEMORY_TYPE_UNKNOWN};
            buffer_write(&buffer, 0, &inputs[rank.id], 2);
            ASSERT_OK(rank.call(rank.world, args));
            buffer_read(&buffer, 0, &sum, 2);
            EXPECT_EQ(0x4381, sum) << buffer_kinds[kind].name;
            buffer_free(&buffer);
        }
    });
}

TEST(CudaCollective, RanksAndSidesMayDifferInMemory)
{
    run_on_gpu(3, [](Rank &rank) {
        GpuMemory        plain, pool(BUFFER_CUDA_ASYNC), vmm(BUFFER_CUDA_STITCHED);
        Allocator *const cases[][3][2] = {
            {{&plain, &plain}, {&host_memory, &host_memory}, {&vmm, &vmm}},
            {{&plain, &host_memory}, {&host_memory, &plain}, {&plain, &plain}},
            {{&plain, &vmm}, {&vmm, &plain}, {&plain, &plain}},
            {{&plain, &pool}, {&vmm, &vmm}, {&pool, &plain}},
        };
        for (const auto &sides : cases)
            matrix_of(*sides[rank.id][0], *sides[rank.id][1], MiB).random(rank, rank.world, 1);
    });
}

TEST(CudaCollective, UcxCarriesGpuBuffersWhetherOrNotItKnowsThem)
{
#ifndef HAVE_UCX
    GTEST_SKIP() << "tl/ucp is not built";
#endif
    Job job = gpu_job(2);
    job.env("UCC_TLS", "ucp");
    run_on_gpu(job, [](Rank &rank) {
        for (const buffer_kind_t kind : {BUFFER_CUDA, BUFFER_CUDA_STITCHED}) {
            GpuMemory memory(kind);
            matrix_of(memory, memory, MiB).random(rank, rank.world, 1);
        }
    });
}

TEST(CudaCollective, IsRightAcrossMachines)
{
#ifndef HAVE_UCX
    GTEST_SKIP() << "tl/ucp is not built";
#endif
    ONLY_ON_THE_DOUBLE("serve several machines");
    if (!can_make_machines())
        GTEST_SKIP() << "making network namespaces takes root";
    Job job      = gpu_job(4);
    job.machines = {0, 0, 1, 1};
    run_on_gpu(job, [](Rank &rank) {
        GpuMemory memory(rank.id ? BUFFER_CUDA : BUFFER_CUDA_STITCHED);
        matrix_of(memory, memory, MiB).random(rank, rank.world, 2);
    });
}

TEST(CudaCollective, AVeryLongCopyIsRight)
{
    run_on_gpu(2, [](Rank &rank) {
        const size_t    bytes  = 64 * MiB + 5;
        buffer_t        buffer = buffer_alloc(BUFFER_CUDA_STITCHED, bytes);
        ucc_coll_args_t args   = {0, UCC_COLL_TYPE_BCAST};
        args.src.info          = {buffer.data, bytes, UCC_DT_UINT8, UCC_MEMORY_TYPE_CUDA};
        for (size_t at = 0; at < bytes; at += MiB) {
            const size_t mark = rank.id == 0 ? at : 1;
            buffer_write(&buffer, std::min(at, bytes - sizeof(mark)), &mark, sizeof(mark));
        }
        ASSERT_OK(rank.call(rank.world, args));
        for (size_t at = 0, mark; at < bytes; at += MiB) {
            buffer_read(&buffer, std::min(at, bytes - sizeof(mark)), &mark, sizeof(mark));
            ASSERT_EQ(at, mark);
        }
    });
}

TEST(CudaCollective, ARankWithNothingToSendKeepsNobodyFromTheGpu)
{
    Job job = traced_job(3);
    run_on_gpu(job, [](Rank &rank) {
        GpuMemory memory;
        check(rank, rank.world, small_sum, memory, memory);
        const buffer_t buffer   = buffer_alloc(BUFFER_CUDA, 3);
        uint32_t       counts[] = {1, 1, 0}, displacements[] = {1, 2, 0};
        char           text[] = {static_cast<char>('a' + rank.id), '?', '?', 0};
        buffer_write(&buffer, 0, text, 3);
        ucc_coll_args_t args = {0, UCC_COLL_TYPE_GATHERV};
        args.src.info        = {rank.id < 2 ? buffer.data : nullptr, counts[rank.id], UCC_DT_UINT8,
                         UCC_MEMORY_TYPE_UNKNOWN};
        args.dst.info_v      = {buffer.data, reinterpret_cast<ucc_count_t *>(counts),
                                reinterpret_cast<ucc_aint_t *>(displacements), UCC_DT_UINT8,
                                UCC_MEMORY_TYPE_UNKNOWN};
        ASSERT_OK(rank.call(rank.world, args));
        buffer_read(&buffer, 0, text, 3);
        EXPECT_STREQ(rank.id == 0 ? "ab" : "??", text + 1);
        EXPECT_EQ(2U, served_by_gpu(rank));
    });
}

TEST(CudaCollective, EachGpuDoesItsShare)
{
    ONLY_ON_THE_DOUBLE("have several GPUs");
    Job job = traced_job(4);
    job.env("CUDA_DOUBLE_GPUS", "3");
    run_on_gpu(job, [](Rank &rank) {
        GpuMemory memory;
        expect_all_on_gpu(rank, memory, 30000);
        EXPECT_EQ(rank.id<3, DRIVER(cuda_double_calls)("cuLaunchKernel")> 0);
    });
}

/* However the ranks are scheduled, the worker sees its kernel wait for longer than a switch. */
void run_with_a_switch(Rank &rank, Collective &call)
{
    rank.meet();
    usleep(300); /* Time for a kernel of the caller's. */
    DRIVER(cuda_double_stall)(true);
    ASSERT_OK(call.start());
    for (unsigned look = 0; look < 3; look++) {
        rank.meet();
        usleep(300);
        rank.poll();
    }
    DRIVER(cuda_double_stall)(false);
    ASSERT_OK(call.finish(rank));
}

TEST(CudaCollective, SmallCallsTakeTheHostWhileEachKernelCostsASwitch)
{
    ONLY_ON_THE_DOUBLE("switch on demand");
    for (const bool has_host_path : {true, false}) {
        Job job = traced_job(2);
        job.env("UCC_TL_CUDA_HOST_UP_TO", "64K");
        if (!has_host_path)
            job.env("UCC_TL_SHM_TUNE", "allreduce:0").env("UCC_TL_UCP_TUNE", "allreduce:0");
        run_on_gpu(job, [=](Rank &rank) {
            GpuMemory memory;
            for (const Shape &shape : {small_sum, large_sum}) {
                Collective sum(shape, rank.world, memory, memory);
                for (unsigned i = 0; i < 40; i++)
                    run_with_a_switch(rank, sum);
                EXPECT_TRUE(sum.correct());
                const unsigned direct = served_by_gpu(rank);
                if (has_host_path && shape.count == small_sum.count)
                    EXPECT_TRUE(direct > 1 && direct < 40) << direct;
                else
                    EXPECT_EQ(40, direct);
            }
        });
    }
}

TEST(CudaCollective, RanksMayBeThreadsOfOneProcess)
{
    Job job         = gpu_job(3);
    job.one_process = true;
    job.before      = [load = job.before](unsigned id) {
        load(id);
        ASSERT_STREQ(nullptr, gpu_open(0));
        all_collectives(); /* TSan cannot see the guards of the harness's statics. */
        all_types();
    };
    job.run([](Rank &rank) {
        CUcontext context;
        ASSERT_CUDA(cuDevicePrimaryCtxRetain, &context, 0);
        ASSERT_CUDA(cuCtxSetCurrent, context);
        GpuMemory memory(rank.id ? BUFFER_CUDA : BUFFER_CUDA_STITCHED);
        matrix_of(memory, memory).random(rank, rank.world, 1);
    });
}

TEST(CudaCollective, AnotherThreadMayPostIt)
{
    Job job         = traced_job(2);
    job.thread_mode = UCC_THREAD_MULTIPLE;
    run_on_gpu(job, [](Rank &rank) {
        for (const buffer_kind_t kind : {BUFFER_CUDA_VMM, BUFFER_CUDA_ASYNC, BUFFER_CUDA}) {
            GpuMemory  memory(kind);
            Collective sum(large_sum, rank.world, memory, memory);
            in_threads(1, [&](unsigned) {
                ASSERT_OK(sum.start());
                ASSERT_OK(sum.finish(rank));
            });
            EXPECT_TRUE(sum.correct());
        }
        EXPECT_EQ(3U, served_by_gpu(rank));
    });
}

TEST(CudaCollective, TheFirstUsedByteDecides)
{
    Job job = traced_job(2);
    run_on_gpu(job, [](Rank &rank) {
        GpuMemory memory;
        Shape     shape = {UCC_COLL_TYPE_ALLGATHERV, 500, UCC_DT_UINT8};
        shape.unknown   = true;
        Collective gather(shape, rank.world, memory, memory);
        /* The base is now host memory, and the displacements lead from there to the GPU's. */
        static char on_the_host;
        auto       &dst = gather.args.dst.info_v;
        for (unsigned block = 0; block < rank.size; block++)
            dst.displacements[block] += on_device(dst.buffer) - on_device(&on_the_host);
        dst.buffer = &on_the_host;
        ASSERT_OK(gather.start());
        ASSERT_OK(gather.finish(rank));
        EXPECT_TRUE(gather.correct());
        EXPECT_EQ(1U, served_by_gpu(rank));
    });
}

TEST(CudaCollective, HostMemoryThatIsStatedToBeCudaIsStillRight)
{
    struct Mislabelled : Allocator {
        ucc_memory_type_t mem_type() const override { return UCC_MEMORY_TYPE_CUDA; }
    };
    run_on_gpu(2, [](Rank &rank) {
        Mislabelled memory;
        matrix_of(memory, memory).random(rank, rank.world, 1);
    });
}

TEST(CudaCollective, AnAddressThatComesBackIsANewBuffer)
{
    run_on_gpu(2, [](Rank &rank) {
        for (const buffer_kind_t kind : {BUFFER_CUDA, BUFFER_CUDA_STITCHED}) {
            GpuMemory        memory(kind);
            std::set<void *> addresses;
            for (Shape shape = {UCC_COLL_TYPE_BCAST, MiB / 2}; shape.seed < 4; shape.seed++) {
                Collective bcast(shape, rank.world, memory, memory);
                addresses.insert(bcast.args.src.info.buffer);
                ASSERT_OK(bcast.start());
                ASSERT_OK(bcast.finish(rank));
                EXPECT_TRUE(bcast.correct());
            }
            EXPECT_LT(addresses.size(), 4U) << "no address came back, so this proves nothing";
        }
    });
}

/* On a GPU, small buffers share a block, where each new one overlaps some that were freed. */
TEST(CudaCollective, SmallBuffersThatComeAndGoStayOnTheGpu)
{
    Job job = traced_job(2);
    run_on_gpu(job, [](Rank &rank) {
        GpuMemory memory;
        for (const size_t bytes : {32, 1024, 16384, 131072, 1024})
            expect_all_on_gpu(rank, memory, bytes + 800);
    });
}

/* What this process holds on the double, or what all hold on a GPU in units of 8 MiB. */
size_t memory_in_use(Rank &rank)
{
    rank.meet();
    rank.poll_for(0.1);
    rank.meet();
    if (!on_real_gpu())
        return DRIVER(cuda_double_objects)();
    size_t free = 0, total = 0;
    EXPECT_EQ(CUDA_SUCCESS, DRIVER(cuMemGetInfo)(&free, &total));
    rank.meet();
    return (total - free) / (8 * MiB);
}

TEST(CudaCollective, PeersLetGoOfFreedMemory)
{
    run_on_gpu(2, [](Rank &rank) {
        GpuMemory plain, vmm(BUFFER_CUDA_STITCHED);
        check(rank, rank.world, small_sum, plain, vmm);
        const size_t before = memory_in_use(rank);
        check(rank, rank.world, {UCC_COLL_TYPE_ALLTOALL, on_real_gpu() ? 2 * MiB : 1000}, plain,
              vmm);
        EXPECT_LE(memory_in_use(rank), before + on_real_gpu());
    });
}

TEST(CudaCollective, MoreBuffersThanPeersKeepMapped)
{
    run_on_gpu(2, [](Rank &rank) {
        GpuMemory              memory;
        std::deque<Collective> sums;
        for (unsigned i = 0; i < 2 * 135; i++) {
            if (i < 135)
                sums.emplace_back(Shape{UCC_COLL_TYPE_ALLREDUCE, 4}, rank.world, memory, memory);
            Collective &sum = sums[i % 135];
            sum.refill(i);
            ASSERT_OK(sum.start());
            ASSERT_OK(sum.finish(rank));
            ASSERT_TRUE(sum.correct());
        }
    });
}

TEST(CudaCollective, ARankMayResetItsDevice)
{
    Job job = traced_job(2);
    run_on_gpu(job, [](Rank &rank) {
        buffer_t        buffer = {};
        ucc_coll_args_t args   = {UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLREDUCE};
        args.flags             = UCC_COLL_ARGS_FLAG_IN_PLACE;
        for (int value = 1, sum; value < 4; value++) {
            if (rank.id == 0 && value > 1) {
                CUcontext context;
                ASSERT_CUDA(cuDevicePrimaryCtxReset, 0);
                ASSERT_CUDA(cuDevicePrimaryCtxRetain, &context, 0);
                ASSERT_CUDA(cuCtxSetCurrent, context);
            }
            if (rank.id == 0 || value == 1)
                buffer = buffer_alloc(BUFFER_CUDA, sizeof(value));
            args.dst.info = {buffer.data, 1, UCC_DT_INT32, UCC_MEMORY_TYPE_CUDA};
            ASSERT_CUDA(cuMemcpyAsync, on_device(buffer.data), on_device(&value), 4, nullptr);
            ASSERT_CUDA(cuStreamSynchronize, nullptr);
            ASSERT_OK(rank.call(rank.world, args));
            ASSERT_CUDA(cuMemcpyAsync, on_device(&sum), on_device(buffer.data), 4, nullptr);
            ASSERT_CUDA(cuStreamSynchronize, nullptr);
            EXPECT_EQ(2 * value, sum);
        }
        EXPECT_EQ(3U, served_by_gpu(rank));
    });
}

TEST(CudaCollective, TeamsShareOneScratchBuffer)
{
    run_on_gpu(3, [](Rank &rank) {
        GpuMemory  memory(BUFFER_CUDA_ASYNC);
        const Team other = rank.make_team(rank.everyone());
        for (unsigned round = 0; round < 4; round++) {
            Collective a(large_sum, rank.world, memory, memory);
            Collective b({UCC_COLL_TYPE_ALLGATHER, 60000}, other, memory, memory);
            const bool turned = (round >> rank.id % 2) & 1;
            ASSERT_OK((turned ? b : a).start());
            ASSERT_OK((turned ? a : b).start());
            ASSERT_OK(a.finish(rank));
            ASSERT_OK(b.finish(rank));
            EXPECT_TRUE(a.correct());
            EXPECT_TRUE(b.correct());
        }
    });
}

TEST(CudaCollective, MemoryThatCannotBeMappedIsStagedAndTheLogSaysWhy)
{
    ONLY_ON_THE_DOUBLE("fail on demand");
    Job job = traced_job(2);
    job.env("UCC_LOG_LEVEL", "info");
    run_on_gpu(job, [](Rank &rank) {
        GpuMemory plain, vmm(BUFFER_CUDA_STITCHED), pool(BUFFER_CUDA_ASYNC);
        check(rank, rank.world, small_sum, pool, pool);
        check(rank, rank.world, large_sum, pool, pool);
        const size_t before = memory_in_use(rank);
        for (const std::string step :
             {"cuIpcGetMemHandle", "cuIpcOpenMemHandle", "cuMemRetainAllocationHandle",
              "cuMemExportToShareableHandle", "cuMemAddressReserve",
              "cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess"}) {
            SCOPED_TRACE(step);
            Collective sum(large_sum, rank.world, plain, vmm);
            const auto fail = DRIVER(cuda_double_fail);
            /* Two tries fail and go through the host, one call takes scratch, a third try works. */
            for (unsigned call = 0; call < 4; call++) {
                const bool fails = call < 2 && rank.id == 1;
                if (fails) /* Where it can, it fails on the second piece. */
                    fail(step.c_str(), step[2] == 'M' && step != "cuMemAddressReserve");
                rank.said();
                sum.refill(call);
                ASSERT_OK(sum.start());
                ASSERT_OK(sum.finish(rank));
                EXPECT_TRUE(sum.correct());
                if (fails)
                    EXPECT_TRUE(mentions(rank.said(), {step + " failed"}));
                else
                    EXPECT_EQ(call / 2, served_by_gpu(rank));
            }
        }
        EXPECT_EQ(before, memory_in_use(rank));
    });
}

TEST(CudaCollective, AFailedLaunchFailsEveryRankAndTheTeamGoesOn)
{
    ONLY_ON_THE_DOUBLE("fail on demand");
    Job job = noisy(gpu_job(3));
    run_on_gpu(job, [](Rank &rank) {
        GpuMemory memory(BUFFER_CUDA_ASYNC);
        {
            Collective sum(large_sum, rank.world, memory, memory);
            if (rank.id == 1)
                DRIVER(cuda_double_fail)("cuLaunchKernel", 0);
            ASSERT_OK(sum.start());
            EXPECT_EQ(UCC_ERR_NO_MEMORY, sum.finish(rank));
        }
        check(rank, rank.world, large_sum, memory, memory);
    });
}

TEST(CudaCollective, NothingIsWrittenAfterATimeout)
{
    Job job = noisy(gpu_job(2));
    run_on_gpu(job, [](Rank &rank) {
        GpuMemory  memory;
        Collective sum(small_sum, rank.world, memory, memory);
        warm_up(rank, sum); /* So a late rank could use its buffers. */
        const std::string before = sum.snapshot();
        sum.args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
        sum.args.timeout = rank.id == 0 ? 0.05 : 30;
        for (unsigned turn = 0; turn < 2; turn++) {
            if (turn == rank.id) {
                ASSERT_OK(sum.start());
                EXPECT_EQ(UCC_ERR_TIMED_OUT, sum.finish(rank));
            }
            rank.meet();
        }
        EXPECT_EQ(before, sum.snapshot());
        check(rank, rank.world, small_sum, memory, memory);
    });
}

TEST(CudaCollective, DifferentCountsFailOnEveryRank)
{
    Job job = noisy(gpu_job(2));
    run_on_gpu(job, [](Rank &rank) {
        GpuMemory memory;
        for (const ucc_coll_type_t type : {UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_ALLTOALLV}) {
            Collective wrong({type, 1000U + 500 * rank.id}, rank.world, memory, memory);
            ASSERT_OK(wrong.start());
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, wrong.finish(rank));
            EXPECT_TRUE(wrong.in_bounds());
        }
        check(rank, rank.world, small_sum, memory, memory);
    });
}

} // namespace
