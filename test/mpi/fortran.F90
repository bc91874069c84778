! Prints "right" if collectives work through the binding that -DF08, -DMODULE or neither selects.
program fortran
#if defined(F08)
    use mpi_f08
    implicit none
    type(MPI_Request) :: requests(2)
#elif defined(MODULE)
    use mpi
    implicit none
    integer :: requests(2)
#else
    implicit none
    include 'mpif.h'
    integer :: requests(2)
#endif
    integer :: rank, ranks, error
    integer, asynchronous :: total(1), mine(1)
    double precision :: largest(2)
    logical, asynchronous :: everywhere(1), here(1)

    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
    largest = [dble(rank), dble(10 * rank)]
    mine = rank
    here = rank /= 1
    call MPI_Allreduce(MPI_IN_PLACE, largest, 1, MPI_2DOUBLE_PRECISION, MPI_MAXLOC, &
                       MPI_COMM_WORLD, error)
    call MPI_Iallreduce(mine, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, requests(1), error)
    call MPI_Iscan(here, everywhere, 1, MPI_LOGICAL, MPI_LAND, MPI_COMM_WORLD, requests(2), error)
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, error)
    if (nint(largest(2)) /= 10 * (ranks - 1) .or. total(1) /= ranks * (ranks - 1) / 2) stop 1
    if (everywhere(1) .neqv. rank == 0) stop 1
    call MPI_Barrier(MPI_COMM_WORLD, error)
    if (rank == 0) print '(a)', 'right'
    call MPI_Finalize(error)
end program
