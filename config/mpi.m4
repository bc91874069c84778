dnl A layer is built for each of MPI's three ABIs whose mpi.h is found. It needs no MPI library.

dnl Sets mpi_flags_ABI from the first compiler wrapper that has that ABI.
AC_DEFUN([TUTTI_MPI_SEARCH], [
AC_ARG_VAR([MPICC], [the mpicc of each MPI to serve, with spaces between. Default: those on PATH])
mpi_wrappers=$MPICC
test -n "$MPICC" || for mpi_folder in $(echo "$PATH" | tr : ' '); do
    for mpi_name in mpicc mpicc.openmpi mpicc.mpich mpicc_abi; do
        test -x "$mpi_folder/$mpi_name" && mpi_wrappers="$mpi_wrappers $mpi_folder/$mpi_name"
    done
done
for mpi_wrapper in $mpi_wrappers; do
    AC_MSG_CHECKING([the ABI of $mpi_wrapper])
    mpi_flags=$("$mpi_wrapper" -show 2>/dev/null | tr -d \" | tr ' ' '\n' |
                sed -n 's/^-I/-isystem /p; /^-DMPI_ABI/p' | tr '\n' ' ')
    mpi_macros=$(echo '#include <mpi.h>' | $CC $mpi_flags -E -dM -x c - 2>/dev/null)
    AS_CASE([$mpi_macros],
            [*"define MPI_ABI_VERSION "*], [mpi_abi=mpi5],
            [*"define OPEN_MPI "*], [mpi_abi=openmpi],
            [*"define MPICH_VERSION "* | *"define I_MPI_VERSION "*], [mpi_abi=mpich],
            [mpi_abi=unknown])
    AC_MSG_RESULT([$mpi_abi])
    AS_IF([test $mpi_abi = unknown && test -n "$MPICC"],
          [AC_MSG_ERROR([MPICC names $mpi_wrapper, whose -show leads to no mpi.h of a known ABI])])
    eval ": \"\${mpi_flags_$mpi_abi:=\$mpi_flags }\""
done
])

dnl TUTTI_MPI_LAYER(abi, NAME, DEBIAN-PACKAGE)
AC_DEFUN([TUTTI_MPI_LAYER], [
AC_REQUIRE([TUTTI_MPI_SEARCH])
TUTTI_OPTIONAL([$1], [$2], [
AC_SUBST(m4_toupper([$1])[_CFLAGS], [$mpi_flags_$1])
AS_IF([test -n "$SANITIZE"], [tutti_missing="an MPI program cannot load a sanitized library"],
      [test -z "$mpi_flags_$1"], [tutti_missing="neither PATH nor MPICC has its $3"])
])
])

AC_DEFUN([TUTTI_MPI], [
TUTTI_MPI_LAYER([openmpi], [layer for Open MPI], [mpicc (Debian: libopenmpi-dev)])
TUTTI_MPI_LAYER([mpich], [layer for MPICH's family], [mpicc (Debian: libmpich-dev)])
TUTTI_MPI_LAYER([mpi5], [layer for MPI 5's ABI], [mpicc_abi])
])
