# A fused multiply-add rounds once where the other kernels round twice.
AM_CFLAGS += -ffp-contract=off

cpu_kernel_sources = \
	src/components/mc/cpu/avx2.c \
	src/components/mc/cpu/avx512.c \
	src/components/mc/cpu/kernels.c \
	src/components/mc/cpu/kernels.h \
	src/components/mc/cpu/lanes.h \
	src/components/mc/cpu/neon.c \
	src/components/mc/cpu/portable.c \
	src/components/mc/cpu/vector.h \
	src/components/mc/cpu/words.h \
	src/utils/elements.h \
	src/utils/fold.h \
	src/utils/grouping.h \
	src/utils/reductions.h

plugin_PROGRAMS += lib/ucc/libucc_mc_cpu.so
lib_ucc_libucc_mc_cpu_so_SOURCES = src/components/mc/cpu/cpu.c $(cpu_kernel_sources)
lib_ucc_libucc_mc_cpu_so_LDADD   = $(LIBUCC)
lib_ucc_libucc_mc_cpu_so_LDFLAGS = $(LINK_PLUGIN)

gtest_sources += test/gtest/datatype_test.cc test/gtest/kernels_test.cc src/core/mem/datatype.c \
	$(cpu_kernel_sources)

EXTRA_PROGRAMS        += bench/kernels
bench_kernels_SOURCES  = bench/kernels.c $(cpu_kernel_sources)
