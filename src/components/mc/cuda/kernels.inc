cuda_protocol = \
	src/components/mc/cuda/protocol/agent.h \
	src/components/mc/cuda/protocol/block.h \
	src/components/mc/cuda/protocol/channel.h \
	src/components/mc/cuda/protocol/collective.h \
	src/components/mc/cuda/protocol/jobs.h \
	src/components/mc/cuda/protocol/lean.h \
	src/components/mc/cuda/protocol/mover.h \
	src/components/mc/cuda/protocol/rounds.h \
	src/components/mc/cuda/protocol/transfers.h \
	src/components/mc/cuda/protocol/tree.h \
	src/components/mc/cuda/protocol/worker.h

if HAVE_CUDA
cuda_kernel_sources = src/components/mc/cuda/kernels.c src/components/mc/cuda/kernels.h
cuda_fatbin         = src/components/mc/cuda/kernels.fatbin
cuda_enqueued_fatbin = src/components/mc/cuda/enqueued.fatbin
cuda_arithmetic = src/components/mc/cuda/sums.h src/components/mc/cuda/protocol/rows.h \
	src/utils/elements.h src/utils/grouping.h \
	src/utils/reductions.h

# A cubin runs on every later chip of its generation, so this is the first of each, from 7.0 on.
# `make CUDA_ARCHS=90` is quicker. The PTX, for the first in the list, serves all other chips.
CUDA_ARCHS = $(shell $(NVCC) --list-gpu-code | sort -V | \
	awk -F_ '$$2 >= 70 && !seen[int($$2 / 10)]++ { print $$2 }')
cuda_ptx = compute_$(firstword $(CUDA_ARCHS))

cuda_nvcc = $(NVCC) -std=c++17 -I$(srcdir)/src --fmad=false -Wno-deprecated-gpu-targets \
	-arch=$(cuda_ptx) -code=$(cuda_ptx) $(CUDA_ARCHS:%=-code=sm_%) -Xfatbin -compress-all -fatbin

$(cuda_fatbin): src/components/mc/cuda/kernels.cu src/components/mc/cuda/kernels.h \
		$(cuda_arithmetic)
	@$(MKDIR_P) $(@D)
	$(AM_V_GEN)$(cuda_nvcc) -o $@ $(srcdir)/src/components/mc/cuda/kernels.cu

$(cuda_enqueued_fatbin): src/components/mc/cuda/enqueued.cu $(cuda_protocol) \
		src/utils/gpu_agent.h src/utils/gpu_calls.h $(cuda_arithmetic)
	@$(MKDIR_P) $(@D)
	$(AM_V_GEN)$(cuda_nvcc) -o $@ $(srcdir)/src/components/mc/cuda/enqueued.cu

src/components/mc/cuda/kernels.$(OBJEXT): $(cuda_fatbin)
src/components/mc/cuda/launcher.$(OBJEXT): $(cuda_enqueued_fatbin)
CLEANFILES += $(cuda_fatbin) $(cuda_enqueued_fatbin)

cuda_emulate_sources = test/gtest/cuda/emulate.c test/gtest/cuda/emulate.h \
	src/components/mc/cpu/portable.c $(cuda_kernel_sources)

cuda_stubs = $(dir $(realpath $(NVCC)))../lib64/stubs

EXTRA_PROGRAMS            += bench/cuda_kernels
bench_cuda_kernels_SOURCES = bench/cuda_kernels.c $(cuda_emulate_sources)
bench_cuda_kernels_LDADD   = -L$(cuda_stubs) -lcuda
endif
EXTRA_DIST += src/components/mc/cuda/enqueued.cu src/components/mc/cuda/kernels.cu \
	$(cuda_protocol) $(cuda_arithmetic)
