# rattler-build build -r conda -c conda-forge
package:
  name: tutti
  version: 0.1.0

source:
  path: ..

build:
  number: 0
  script:
    file: build.sh
    env:
      CUDA_ARCHS: ${{ env.get("CUDA_ARCHS", default="") }}
  dynamic_linking:
    rpaths: [lib, libexec/tutti/lib]

requirements:
  build:
    - gcc_linux-64 14.*
    - gxx_linux-64 14.*
    - sysroot_linux-64 2.34.*
    - cuda-nvcc 12.*
    - autoconf
    - automake
    - make
    - pkgconf
    # The layers need each MPI's header and no library, and one environment holds only one MPI.
    - mpich 5.*
  host:
    - openmpi 5.*
    - jansson
    - libhwloc
    - libpmix
    - libsodium
    - rdma-core
    - ucx
  ignore_run_exports:
    from_package: [cuda-nvcc, gxx_linux-64, mpich, openmpi]

tests:
  - script:
      - tutti --summary bash -c true 2>&1 | grep 'nothing was served'
      - $PREFIX/libexec/tutti/bin/ucc_perftest --ranks 2 -n 10 -w 0
  - requirements:
      run: [openmpi 5.*, mpi4py]
    script:
      - >-
        mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,sm -n 2
        tutti --summary python -c 'from mpi4py import MPI; MPI.COMM_WORLD.Barrier()' 2>&1 |
        grep 'served 2 of the 2'

about:
  summary: Collective communication for MPI, PyTorch and NCCL programs, and a drop-in for UCC
  license: BSD-3-Clause
  license_file: [LICENSE, inih.copyright]
