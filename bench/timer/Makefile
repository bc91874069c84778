# Builds the timers for bench/compare, from the folder that is to hold them:
#   make -f SOURCE/bench/timer/Makefile OMPI=PREFIX MPICH=PREFIX [IMPI=PREFIX] [CUDA=INCLUDE_DIR]

TOP   := $(abspath $(dir $(lastword $(MAKEFILE_LIST)))../..)
CUDA  ?= $(patsubst %/cuda.h,%,$(wildcard /usr/local/cuda/include/cuda.h))
FLAGS := -std=gnu11 -O2 -g -Wall -Wextra -D_GNU_SOURCE -MMD -MP -I$(TOP)/tools -idirafter $(TOP)/src \
	$(if $(CUDA),-isystem $(CUDA))
LOOP  := timer.o board.o buffer.o call.o pattern.o tool.o $(if $(CUDA),gpu.o,gpu_absent.o)

vpath %.c $(TOP)/bench/timer $(TOP)/tools/common

all: layer waiting timer-floor timer-ucc timer-ompi timer-mpich $(if $(IMPI),timer-impi)

# No rpath: the library path picks the contender. One binary times both Tutti and UCC.
timer-ucc: $(LOOP) ucc.o session.o
	$(CC) -o $@ $^ $(OMPI)/lib/libucc.so.1 -Wl,--allow-shlib-undefined -lm
waiting: $(filter-out timer.o,$(LOOP)) waiting.o session.o
	$(CC) -o $@ $^ $(OMPI)/lib/libucc.so.1 -Wl,--allow-shlib-undefined -lm
layer: layer.o tool.o
	$(CC) -o $@ $^ $(OMPI)/lib/libmpi.so -Wl,--allow-shlib-undefined,--export-dynamic,-rpath,$(OMPI)/lib
timer-floor: $(LOOP) floor.o
	$(CC) -o $@ $^ -lm
timer-ompi: $(LOOP) ompi.o
	$(CC) -o $@ $^ $(OMPI)/lib/libmpi.so -Wl,--allow-shlib-undefined,--export-dynamic -lm
timer-mpich: $(LOOP) mpich.o
	$(CC) -o $@ $^ $(MPICH)/lib/libmpi.so -Wl,--allow-shlib-undefined,--export-dynamic -lm
timer-impi: $(LOOP) impi.o
	$(CC) -o $@ $^ $(IMPI)/lib/libmpi.so.12 -Wl,--allow-shlib-undefined,--export-dynamic -lm

# It is built against NVIDIA's NCCL, under NCCL=PREFIX.
timer-streams: streams.c
	$(CC) $(FLAGS) -isystem $(NCCL)/include -o $@ $< $(NCCL)/lib/libnccl.so.2 \
		-L$(CUDA)/../lib64/stubs -lcuda -Wl,--allow-shlib-undefined,-z,lazy
bare/libnccl.so.2: $(TOP)/bench/timer/bare.cu
	mkdir -p bare
	$(CUDA)/../bin/nvcc -O2 -arch=compute_75 -shared -Xcompiler -fPIC -I$(NCCL)/include -o $@ $< \
		-L$(CUDA)/../lib64/stubs -lcuda

# These take TUTTI=PREFIX too.
survivors: survivor-tutti survivor-ompi
survivor-tutti: survivor.o board.o session.o tool.o $(filter gpu%,$(LOOP))
	$(CC) -o $@ $^ $(TUTTI)/lib/libucc.so.1 -Wl,--allow-shlib-undefined -lm
survivor-ompi: survivor.c tool.o
	$(CC) $(FLAGS) -DSURVIVOR_MPI -isystem $(OMPI)/include -o $@ $< tool.o $(OMPI)/lib/libmpi.so \
		-Wl,--allow-shlib-undefined -lm

floor.o: FLAGS += -O3 -march=native
ompi.o: mpi.c
	$(CC) $(FLAGS) -isystem $(OMPI)/include -c -o $@ $<
mpich.o: mpi.c
	$(CC) $(FLAGS) -isystem $(MPICH)/include -isystem $(OMPI)/include -c -o $@ $<
impi.o: mpi.c
	$(CC) $(FLAGS) -isystem $(IMPI)/include -isystem $(OMPI)/include -c -o $@ $<
%.o: %.c
	$(CC) $(FLAGS) -isystem $(OMPI)/include -c -o $@ $<

-include $(wildcard *.d)
