shm_sources = \
	src/components/tl/shm/arena.c \
	src/components/tl/shm/tuner.c \
	src/components/tl/shm/inbox.c \
	src/components/tl/shm/inbox.h \
	src/components/tl/shm/mapped.c \
	src/components/tl/shm/one_copy.c \
	src/components/tl/shm/one_copy.h \
	src/components/tl/shm/pairwise.c \
	src/components/tl/shm/relay.c \
	src/components/tl/shm/roles.h \
	src/components/tl/shm/shm.c \
	src/components/tl/shm/shm.h \
	src/components/tl/shm/small.c \
	src/components/tl/shm/stream.c \
	src/components/tl/shm/topology.c \
	src/components/tl/shm/topology.h \
	src/components/tl/shm/tree.c \
	src/components/tl/shm/views.c \
	src/components/tl/shm/views.h

plugin_PROGRAMS += lib/ucc/libucc_tl_shm.so
lib_ucc_libucc_tl_shm_so_SOURCES = $(shm_sources)
lib_ucc_libucc_tl_shm_so_LDADD   = $(LIBUCC) $(HWLOC_LIBS)
lib_ucc_libucc_tl_shm_so_LDFLAGS = $(LINK_PLUGIN)

if HAVE_HWLOC
check_PROGRAMS         += test/shm/count
test_shm_count_SOURCES  = test/shm/count.c test/shm/counted.h $(shm_sources) src/utils/names.c \
	src/utils/text.c
test_shm_count_CPPFLAGS = $(AM_CPPFLAGS) -include $(srcdir)/test/shm/counted.h
test_shm_count_LDADD    = $(LIBUCC) $(HWLOC_LIBS)
endif
