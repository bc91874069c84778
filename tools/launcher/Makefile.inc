bin_PROGRAMS += bin/tutti
bin_tutti_SOURCES = tools/launcher/main.c
bin_tutti_LDFLAGS = $(LINK_FLAGS)
