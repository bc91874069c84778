include src/components/mc/cuda/kernels.inc

gtest_sources += test/gtest/engine_test.cc

if HAVE_CUDA
plugin_PROGRAMS += lib/ucc/libucc_mc_cuda.so
lib_ucc_libucc_mc_cuda_so_SOURCES = \
	src/components/mc/cuda/alloc.c \
	src/components/mc/cuda/context.c \
	src/components/mc/cuda/context.h \
	src/components/mc/cuda/copy.c \
	src/components/mc/cuda/cuda.c \
	src/components/mc/cuda/driver.c \
	src/components/mc/cuda/driver.h \
	src/components/mc/cuda/gate.c \
	src/components/mc/cuda/gpu.h \
	src/components/mc/cuda/imports.c \
	src/components/mc/cuda/launcher.c \
	src/components/mc/cuda/launcher.h \
	src/components/mc/cuda/mark.c \
	src/components/mc/cuda/memory.h \
	src/components/mc/cuda/query.c \
	src/components/mc/cuda/query.h \
	src/components/mc/cuda/queue.c \
	src/components/mc/cuda/share.c \
	src/components/mc/cuda/staging.c \
	src/components/mc/cuda/vmm.c \
	src/components/mc/cuda/vmm.h \
	$(cuda_kernel_sources)
lib_ucc_libucc_mc_cuda_so_LDADD   = $(LIBUCC) -ldl
lib_ucc_libucc_mc_cuda_so_LDFLAGS = $(LINK_PLUGIN)

if HAVE_GTEST
gtest_libs    += -ldl
gtest_sources += test/gtest/cuda/ahead_test.cc test/gtest/cuda/collective_test.cc test/gtest/cuda/gpu_job.h \
	test/gtest/cuda/bits_test.cc test/gtest/cuda/exhaustion_test.cc \
	test/gtest/cuda/memory_test.cc test/gtest/cuda/stream_transfer_test.cc \
	test/gtest/cuda/message.h test/gtest/cuda/triggered_test.cc \
	test/gtest/cuda/transfer_test.cc tools/common/buffer.c tools/common/gpu.c tools/common/tool.c
gtest_sources += test/gtest/cuda/enqueued_test.cc test/gtest/cuda/graph.h \
	test/gtest/cuda/enqueue.h test/gtest/cuda/proxied_test.cc \
	test/gtest/cuda/protocol_test.cc \
	src/components/tl/cuda/enqueued/describe.c test/gtest/cuda/emulate.c $(cuda_kernel_sources)
EXTRA_test_gtest_gtest_DEPENDENCIES = test/gtest/cuda/libcuda.so.1

check_PROGRAMS += test/gtest/cuda/libcuda.so.1
test_gtest_cuda_libcuda_so_1_SOURCES = test/gtest/cuda/double.cc test/gtest/cuda/double.h \
	test/gtest/cuda/host_machine.h \
	$(cuda_emulate_sources)
# GCC 12's LeakSanitizer can crash on thread-local data that is allocated late.
test_gtest_cuda_libcuda_so_1_CXXFLAGS = $(AM_CXXFLAGS) -fPIC -ftls-model=initial-exec
test_gtest_cuda_libcuda_so_1_LDFLAGS = -shared -Wl,-soname,libcuda.so.1
endif
endif
