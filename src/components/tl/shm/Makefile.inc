plugin_PROGRAMS += lib/ucc/libucc_tl_shm.so
lib_ucc_libucc_tl_shm_so_SOURCES = \
	src/components/tl/shm/arena.c \
	src/components/tl/shm/tuner.c \
	src/components/tl/shm/inbox.c \
	src/components/tl/shm/inbox.h \
	src/components/tl/shm/roles.h \
	src/components/tl/shm/shm.c \
	src/components/tl/shm/shm.h \
	src/components/tl/shm/small.c \
	src/components/tl/shm/stream.c \
	src/components/tl/shm/topology.c \
	src/components/tl/shm/topology.h \
	src/components/tl/shm/tree.c
lib_ucc_libucc_tl_shm_so_LDADD   = $(LIBUCC) $(HWLOC_LIBS)
lib_ucc_libucc_tl_shm_so_LDFLAGS = $(LINK_PLUGIN)
