if HAVE_CUDA
plugin_PROGRAMS += lib/ucc/libucc_tl_cuda.so
lib_ucc_libucc_tl_cuda_so_SOURCES = \
	src/components/tl/cuda/call.c \
	src/components/tl/cuda/direct.c \
	src/components/tl/cuda/elect.c \
	src/components/tl/cuda/flow.c \
	src/components/tl/cuda/flow.h \
	src/components/tl/cuda/handover.c \
	src/components/tl/cuda/lane.c \
	src/components/tl/cuda/ranges.c \
	src/components/tl/cuda/record.c \
	src/components/tl/cuda/staged.c \
	src/components/tl/cuda/team.c \
	src/components/tl/cuda/team.h
lib_ucc_libucc_tl_cuda_so_LDADD   = $(LIBUCC) -lm
lib_ucc_libucc_tl_cuda_so_LDFLAGS = $(LINK_PLUGIN)
endif
