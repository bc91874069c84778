include tools/info/Makefile.inc
include tools/launcher/Makefile.inc
include tools/perftest/Makefile.inc
include tools/trace/Makefile.inc

if HAVE_MAN
man1_MANS   = man/tutti.1 man/ucc_info.1 man/ucc_perftest.1 man/ucc_trace.1
CLEANFILES += $(man1_MANS)

man/tutti.1: bin/tutti
man/ucc_info.1: bin/ucc_info
man/ucc_perftest.1: bin/ucc_perftest
man/ucc_trace.1: tools/trace/ucc_trace

# The page's NAME is the first sentence after the usage. Python spells that word in lower case.
$(man1_MANS):
	@$(MKDIR_P) $(@D)
	$(AM_V_GEN)export COLUMNS=200 && $(HELP2MAN) --no-info --output=$@ --source='$(PACKAGE_STRING)' \
		--version-string=$(PACKAGE_VERSION) --help-option='--help | sed s/^usage/Usage/' \
		--name="$$($^ --help | sed -n '/^Usage/d; /^[A-Z]/ { s/\..*//; s/./\l&/p; q; }')" $^
endif
