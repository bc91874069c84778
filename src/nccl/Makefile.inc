if HAVE_NCCL
nccl_bootstrap_sources = \
	src/nccl/bootstrap/client.c src/nccl/bootstrap/client.h \
	src/nccl/bootstrap/connection.c src/nccl/bootstrap/connection.h \
	src/nccl/bootstrap/id.c src/nccl/bootstrap/id.h \
	src/nccl/bootstrap/root.c src/nccl/bootstrap/root.h \
	src/utils/text.c
nccl_sources = \
	$(nccl_bootstrap_sources) \
	src/components/mc/cuda/driver.c \
	src/components/mc/cuda/vmm.c \
	src/nccl/calls.c \
	src/nccl/comm.c src/nccl/comm.h \
	src/nccl/context.c src/nccl/context.h \
	src/nccl/create.c \
	src/nccl/device.c src/nccl/device.h \
	src/nccl/error.c src/nccl/error.h \
	src/nccl/group.c src/nccl/group.h \
	src/nccl/interface.h \
	src/nccl/manage.c \
	src/nccl/recovery.c src/nccl/recovery.h \
	src/nccl/refused.c \
	src/nccl/setup.c src/nccl/setup.h
nccl_libs = src/nccl/aliases.ld $(LIBUCC) $(NCCL_LIBS) -ldl -lm
# An RPATH finds no other libucc than ours.
nccl_link = $(LINK_SHARED) -Wl,-z,nodelete,--disable-new-dtags

# The loader gives a program whatever is loaded under the name that it asks for. So this has NCCL's
# soname, in a folder that no search path has. By needing its own link, it is libnccl.so too.
nccldir       = $(libdir)/tutti
nccl_PROGRAMS = lib/tutti/libnccl.so.2
lib_tutti_libnccl_so_2_SOURCES = $(nccl_sources)
lib_tutti_libnccl_so_2_LDADD   = $(nccl_libs) src/nccl/short_name.so
lib_tutti_libnccl_so_2_LDFLAGS = $(nccl_link) -Wl,--no-as-needed,-soname,libnccl.so.2 \
	-Wl,-rpath,'$$ORIGIN:$$ORIGIN/..'
library_links += tutti/libnccl.so:libnccl.so.2

# A filter: the loader takes each of its symbols from the library above. A link would not do, since
# ldconfig would then add one named libnccl.so.2 beside it, which would hide NVIDIA's.
sharedlib_PROGRAMS += lib/libtutti_nccl.so
lib_libtutti_nccl_so_SOURCES = $(nccl_sources)
lib_libtutti_nccl_so_LDADD   = $(nccl_libs)
lib_libtutti_nccl_so_LDFLAGS = $(nccl_link) -Wl,-soname,libtutti_nccl.so -Wl,-rpath,'$$ORIGIN' \
	-Wl,--filter='$$ORIGIN/tutti/libnccl.so.2'

# NCCL has each call as pnccl* too, for profilers.
src/nccl/aliases.ld: $(lib_tutti_libnccl_so_2_OBJECTS)
	$(AM_V_GEN)nm $^ | sed -n 's/.* T \(nccl.*\)/p\1 = \1;/p' >$@
src/nccl/short_name.so: src/nccl/$(am__dirstamp)
	$(AM_V_GEN)$(CC) -shared -nostdlib -Wl,-soname,libnccl.so -x c /dev/null -o $@
CLEANFILES += src/nccl/aliases.ld src/nccl/short_name.so

check_PROGRAMS += test/bootstrap/count_root
test_bootstrap_count_root_SOURCES = test/bootstrap/count_root.c $(nccl_bootstrap_sources)
test_bootstrap_count_root_LDADD   = $(LIBUCC) $(NCCL_LIBS)
test_bootstrap_count_root_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=poll,--wrap=send

if HAVE_GTEST
gtest_sources += \
	test/gtest/nccl/bootstrap_test.cc \
	test/gtest/nccl/calls_test.cc \
	test/gtest/nccl/failures_test.cc \
	test/gtest/nccl/nccl_job.h \
	test/gtest/nccl/results_test.cc \
	test/gtest/nccl/streams_test.cc
gtest_libs += lib/libtutti_nccl.so
endif
endif
