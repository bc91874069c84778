# One make builds everything, and each directory's Makefile.inc adds its part.
#
# The build tree is laid out as the installed one: bin/, lib/ and lib/ucc/. Shared objects are
# linked as programs with -shared, since libtool has nothing to add on Linux. A source is compiled
# once for all targets that list it, unless a target has CPPFLAGS or CFLAGS of its own.

WARNINGS = -Wall -Wextra -Wformat=2 -Wundef $(WERROR)

AM_CPPFLAGS = -D_GNU_SOURCE -I$(srcdir)/src $(INIH_CFLAGS) $(JANSSON_CFLAGS) $(UCX_CFLAGS) \
	$(HWLOC_CFLAGS) $(PMIX_CFLAGS) $(VERBS_CFLAGS) $(CUDA_CFLAGS) $(NCCL_CFLAGS) $(GTEST_CFLAGS)
AM_CFLAGS = -std=gnu11 -pthread -fPIC -fvisibility=hidden -fno-semantic-interposition -fno-plt \
	$(WARNINGS) -Wshadow -Wmissing-prototypes -Wstrict-prototypes $(SANITIZE)
# The tests' own code is not instrumented, so that one set of objects serves every sanitizer.
AM_CXXFLAGS = -std=gnu++17 -pthread $(WARNINGS) -Wno-missing-field-initializers

LINK_FLAGS  = -Wl,--as-needed,--enable-new-dtags $(SANITIZE)
LINK_SHARED = $(LINK_FLAGS) -shared -Wl,--version-script=$(srcdir)/config/exports.map \
	-Wl,-Bsymbolic-functions $(NO_UNDEFINED)
LINK_PLUGIN = $(LINK_SHARED) -Wl,-rpath,'$$ORIGIN/..'
# An RPATH, unlike a RUNPATH, wins over an LD_LIBRARY_PATH in which mpirun has put UCC.
LINK_TOOL   = $(LINK_FLAGS) -Wl,--disable-new-dtags -Wl,-rpath,'$$ORIGIN/$(BIN_TO_LIB):$$ORIGIN/../lib'
# For programs that stay in the build tree.
AM_LDFLAGS  = $(LINK_FLAGS) -Wl,-rpath,'$(abs_builddir)/lib'
LIBUCC      = lib/libucc.so.1

sharedlibdir = $(libdir)
plugindir    = $(libdir)/ucc
apidir       = $(includedir)/ucc/api
pkgconfigdir = $(libdir)/pkgconfig
cmakedir     = $(libdir)/cmake/ucc

# The lists that the directories add to.
libucc_sources  =
libucc_libs     =
library_links   = libucc.so:libucc.so.1
gtest_sources   =
gtest_libs      =
plugin_PROGRAMS =
bin_PROGRAMS    =
check_PROGRAMS  =
EXTRA_PROGRAMS  =
BUILT_SOURCES   =
EXTRA_DIST      = .ci .clang-format .clang-tidy CHANGELOG.md LICENSE MANIFEST.in autogen.sh conda \
	config/exports.map config/ucc.pc.in config/ucc-config.cmake.in docs examples pyproject.toml \
	python scripts setup.py test/.clang-tidy test/bootstrap test/conftest.py test/docs test/fuzz \
	test/mcast/guest test/mcast/test_multicast.py test/mpi test/package test/plans/plot.py \
	test/plans/test_machines.py test/recovery test/requirements.txt test/shm/test_counts.py test/tally.py \
	test/test_tally.py test/tools test/torch
CLEANFILES      = compile_flags.txt $(link_names:%=lib/%) $(pkgconfig_DATA) $(cmake_DATA)

sharedlib_PROGRAMS      = lib/libucc.so.1
lib_libucc_so_1_SOURCES = $(libucc_sources)
lib_libucc_so_1_LDADD   = $(libucc_libs) -ldl -lm
lib_libucc_so_1_LDFLAGS = $(LINK_SHARED) -Wl,-soname,libucc.so.1 -Wl,-z,nodelete

api_HEADERS = \
	src/ucc/api/tutti_ext.h \
	src/ucc/api/tutti_mc.h \
	src/ucc/api/tutti_plugin.h \
	src/ucc/api/tutti_tl.h \
	src/ucc/api/ucc.h \
	src/ucc/api/ucc_def.h \
	src/ucc/api/ucc_status.h \
	src/ucc/api/ucc_version.h

pkgconfig_DATA  = lib/pkgconfig/ucc.pc
cmake_DATA      = lib/cmake/ucc/ucc-config.cmake
dist_cmake_DATA = config/ucc-config-version.cmake

lib/pkgconfig/ucc.pc: config/ucc.pc.in
lib/cmake/ucc/ucc-config.cmake: config/ucc-config.cmake.in
$(pkgconfig_DATA) $(cmake_DATA): config.status
	$(AM_V_GEN)./config.status -q --file=$@:config/$(@F).in

# `all` starts a make of its own, which must not link beside this one.
tests: $(BUILT_SOURCES)
	$(MAKE) $(AM_MAKEFLAGS) all-am $(check_PROGRAMS)
.PHONY: tests

# Unlike scripts/test, these install nothing. GTEST_FILTER picks among the tests.
check-local: tests
if HAVE_GTEST
	test/gtest/gtest --gtest_brief=1
else
	@echo "No test was run: configure found no GoogleTest"
endif

installcheck-local:
	'$(DESTDIR)$(bindir)/ucc_perftest' --ranks 2 -n 10 -w 0

dist-hook:
	chmod -R u+w '$(distdir)'
	find '$(distdir)' \( -name __pycache__ -o -name '*.egg-info' \) -prune -exec rm -r {} +

# For clang-tidy and clangd.
compile_flags.txt: Makefile $(BUILT_SOURCES)
	@printf '%s\n' $(DEFS) -I. $(AM_CPPFLAGS) $(CPPFLAGS) >$@

# Each of library_links is NAME:TARGET.
link_names = $(foreach link,$(library_links),$(firstword $(subst :, ,$(link))))
make_links = for link in $(library_links); do name='$(1)'/$${link%:*}; \
	$(MKDIR_P) "$${name%/*}" && ln -sf "$$(echo $$link | cut -d: -f2)" "$$name" || exit; done

all-local:
	@$(call make_links,lib)

install-data-hook:
	$(call make_links,$(DESTDIR)$(libdir))

uninstall-hook:
	rm -f $(link_names:%='$(DESTDIR)$(libdir)/%')

include src/utils/Makefile.inc
include src/core/Makefile.inc
include src/algorithms/Makefile.inc
include src/components/mc/cpu/Makefile.inc
include src/components/mc/cuda/Makefile.inc
include src/components/tl/self/Makefile.inc
include src/components/tl/shm/Makefile.inc
include src/components/tl/ucp/Makefile.inc
include src/components/tl/cuda/Makefile.inc
include src/components/tl/mlx5/Makefile.inc
include src/components/tl/nccl/Makefile.inc
include src/nccl/Makefile.inc
include src/mpi/Makefile.inc
include tools/Makefile.inc
include bench/Makefile.inc
include test/gtest/Makefile.inc
