libucc_sources += \
	src/utils/elements.h \
	src/utils/files.h \
	src/utils/fold.h \
	src/utils/gpu_agent.h \
	src/utils/gpu_calls.h \
	src/utils/grouping.h \
	src/utils/hash.h \
	src/utils/launcher.h \
	src/utils/loader.h \
	src/utils/macros.h \
	src/utils/log.c \
	src/utils/log.h \
	src/utils/names.c \
	src/utils/names.h \
	src/utils/reductions.h \
	src/utils/tcp.c \
	src/utils/tcp.h \
	src/utils/text.c \
	src/utils/threads.h \
	src/utils/text.h
