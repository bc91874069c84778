#!/bin/bash
# conda-forge's Open MPI brings UCC, whose files have our names. So the tree gets a folder of its
# own, and only the launcher and ucc_trace go on PATH.
set -euo pipefail
tree=libexec/tutti

# conda-forge has no inih, so Debian's libinih-dev is linked in.
mkdir inih
cp /usr/include/ini.h "/usr/lib/$(uname -m)-linux-gnu/libinih.a" inih
cp /usr/share/doc/libinih-dev/copyright inih.copyright

./autogen.sh
./configure --prefix="$PREFIX/$tree" --without-man --without-gtest \
    --with-{ucx,cuda,nccl,verbs,hwloc,pmix,openmpi,mpich,mpi5} \
    INIH_CFLAGS="-I$PWD/inih" INIH_LIBS="$PWD/inih/libinih.a" \
    MPICC="$PREFIX/bin/mpicc $BUILD_PREFIX/bin/mpicc $BUILD_PREFIX/bin/mpicc_abi"
make -j"$CPU_COUNT" ${CUDA_ARCHS:+CUDA_ARCHS="$CUDA_ARCHS"} install
ln -s "../$tree/bin/tutti" "../$tree/bin/ucc_trace" "$PREFIX/bin"
