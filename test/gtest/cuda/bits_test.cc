/* GPU buffers get the bits that host buffers get. */
#include "../harness/bits.h"
#include "gpu_job.h"

/* Mapped buffers take one launch, and those from a pool are staged. Ten ranks are cut in two. */
TEST(CudaBits, AreTheHostsOnEachPath)
{
    for (const unsigned ranks : {3, 10}) {
        Job job = gpu_job(ranks);
        job.env("UCC_TL_CUDA_STAGE_FROM", "0").env("UCC_COLL_TRACE", "info");
        run_on_gpu(job, [](Rank &rank) {
            Random random(rank.seed);
            for (const buffer_kind_t kind : {BUFFER_CUDA, BUFFER_CUDA_ASYNC}) {
                GpuMemory memory(kind);
                for (unsigned round = 0; round < 36; round++) {
                    BitsCall call = random_bits_call(
                        random, rank.size, rank.size * (1 + random.below(1 << round % 12)));
                    call.tagged = round % 9 == 0;
                    call.odd_ranks &= call.tagged;
                    check_bits(rank, {}, call, memory);
                    const unsigned served = served_by_gpu(rank);
                    if (call.type != UCC_COLL_TYPE_REDUCE_SCATTERV) {
                        EXPECT_EQ(!call.tagged, served) << call.text();
                    }
                }
            }
            rank.meet();
        });
    }
}
