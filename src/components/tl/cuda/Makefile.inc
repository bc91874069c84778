if HAVE_CUDA
plugin_PROGRAMS += lib/ucc/libucc_tl_cuda.so
lib_ucc_libucc_tl_cuda_so_SOURCES = \
	src/components/tl/cuda/ahead.c \
	src/components/tl/cuda/ahead.h \
	src/components/tl/cuda/call.c \
	src/components/tl/cuda/call.h \
	src/components/tl/cuda/device.c \
	src/components/tl/cuda/device.h \
	src/components/tl/cuda/direct.c \
	src/components/tl/cuda/direct.h \
	src/components/tl/cuda/elect.c \
	src/components/tl/cuda/elect.h \
	src/components/tl/cuda/enqueued/connect.c \
	src/components/tl/cuda/enqueued/describe.c \
	src/components/tl/cuda/enqueued/describe.h \
	src/components/tl/cuda/enqueued/enqueue.c \
	src/components/tl/cuda/enqueued/group.h \
	src/components/tl/cuda/enqueued/ledger.c \
	src/components/tl/cuda/enqueued/monitor.c \
	src/components/tl/cuda/enqueued/registry.c \
	src/components/tl/cuda/exchange.c \
	src/components/tl/cuda/exchange.h \
	src/components/tl/cuda/flow.c \
	src/components/tl/cuda/flow.h \
	src/components/tl/cuda/ranges.c \
	src/components/tl/cuda/ranges.h \
	src/components/tl/cuda/record.c \
	src/components/tl/cuda/record.h \
	src/components/tl/cuda/staged.c \
	src/components/tl/cuda/staged.h \
	src/components/tl/cuda/step.c \
	src/components/tl/cuda/step.h \
	src/components/tl/cuda/table.c \
	src/components/tl/cuda/team.h
lib_ucc_libucc_tl_cuda_so_LDADD   = $(LIBUCC) -lm
lib_ucc_libucc_tl_cuda_so_LDFLAGS = $(LINK_PLUGIN)
endif
