if HAVE_CUDA
plugin_PROGRAMS += lib/ucc/libucc_tl_nccl.so
lib_ucc_libucc_tl_nccl_so_SOURCES = \
	src/components/tl/nccl/library.c \
	src/components/tl/nccl/library.h \
	src/components/tl/nccl/table.c
lib_ucc_libucc_tl_nccl_so_LDADD   = $(LIBUCC) -ldl
lib_ucc_libucc_tl_nccl_so_LDFLAGS = $(LINK_PLUGIN)

if HAVE_GTEST
gtest_sources  += test/gtest/cluster/tl_nccl_test.cc
check_PROGRAMS += test/gtest/cluster/nccl_double.so
test_gtest_cluster_nccl_double_so_SOURCES = test/gtest/cluster/nccl_double.c
test_gtest_cluster_nccl_double_so_LDADD   = -ldl
# Under a sanitizer, the plugin cannot have the loader bind it to itself.
test_gtest_cluster_nccl_double_so_LDFLAGS = $(LINK_FLAGS) -shared $(SANITIZE:%=-Wl,-Bsymbolic)
EXTRA_test_gtest_gtest_DEPENDENCIES += test/gtest/cluster/nccl_double.so
endif
endif
