mpidir       = $(libdir)/tutti
mpi_PROGRAMS = lib/tutti/libtutti_preload.so

lib_tutti_libtutti_preload_so_SOURCES = src/mpi/entries.h src/mpi/notice.c src/mpi/notice.h \
	src/mpi/preload.c
lib_tutti_libtutti_preload_so_LDADD   = -ldl
lib_tutti_libtutti_preload_so_LDFLAGS = $(LINK_FLAGS) -shared

mpi_sources = \
	src/mpi/call.h \
	src/mpi/collectives.c src/mpi/collectives.h \
	src/mpi/comm.c src/mpi/comm.h \
	src/mpi/completion.c src/mpi/completion.h \
	src/mpi/fold.c src/mpi/fold.h \
	src/mpi/job.c src/mpi/job.h \
	src/mpi/layer.c src/mpi/layer.h \
	src/mpi/lineage.c src/mpi/lineage.h \
	src/mpi/narrow.c src/mpi/narrow.h \
	src/mpi/progress.c src/mpi/progress.h \
	src/mpi/request.c src/mpi/request.h \
	src/mpi/serve.c src/mpi/serve.h \
	src/mpi/stage.c src/mpi/stage.h \
	src/mpi/summary.c src/mpi/summary.h \
	src/mpi/types.c src/mpi/types.h
# A layer links no MPI. It takes its symbols from the one that the program has loaded.
mpi_link = $(LINK_FLAGS) -shared -Wl,--version-script=$(srcdir)/config/exports.map \
	-Wl,-z,nodelete,--disable-new-dtags -Wl,-rpath,'$$ORIGIN/..'

if HAVE_OPENMPI
mpi_PROGRAMS += lib/tutti/libtutti_mpi_openmpi.so
endif
lib_tutti_libtutti_mpi_openmpi_so_SOURCES  = $(mpi_sources)
lib_tutti_libtutti_mpi_openmpi_so_CPPFLAGS = $(AM_CPPFLAGS) $(OPENMPI_CFLAGS)
lib_tutti_libtutti_mpi_openmpi_so_LDADD    = $(LIBUCC) -ldl
lib_tutti_libtutti_mpi_openmpi_so_LDFLAGS  = $(mpi_link)

if HAVE_MPICH
mpi_PROGRAMS += lib/tutti/libtutti_mpi_mpich.so
endif
lib_tutti_libtutti_mpi_mpich_so_SOURCES  = $(mpi_sources)
lib_tutti_libtutti_mpi_mpich_so_CPPFLAGS = $(AM_CPPFLAGS) $(MPICH_CFLAGS)
lib_tutti_libtutti_mpi_mpich_so_LDADD    = $(LIBUCC) -ldl
lib_tutti_libtutti_mpi_mpich_so_LDFLAGS  = $(mpi_link)

if HAVE_MPI5
mpi_PROGRAMS += lib/tutti/libtutti_mpi_mpi5.so
endif
lib_tutti_libtutti_mpi_mpi5_so_SOURCES  = $(mpi_sources)
lib_tutti_libtutti_mpi_mpi5_so_CPPFLAGS = $(AM_CPPFLAGS) $(MPI5_CFLAGS)
lib_tutti_libtutti_mpi_mpi5_so_LDADD    = $(LIBUCC) -ldl
lib_tutti_libtutti_mpi_mpi5_so_LDFLAGS  = $(mpi_link)
