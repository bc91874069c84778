/* One rank of a job that loses a rank: survivor LOG VICTIM BOARD RANK RANKS
 *
 * All repeat an allreduce until the victim kills itself. The others shrink their team, or with
 * SURVIVOR_MPI their communicator, and sum once more. LOG gets the time of both. MPI ignores the
 * last three arguments. */
#include "common/tool.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { SURVIVOR_HEALTHY_CALLS = 200 };

#ifdef SURVIVOR_MPI
#include <mpi.h>

#include <mpi-ext.h>

static MPI_Comm comm;

static void survivor_open(char **arguments, int *rank, int *size)
{
    (void)arguments;
    MPI_Init(NULL, NULL);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm, rank);
    MPI_Comm_size(comm, size);
}

/* Returns the sum of ones, or 0. */
static int survivor_count(void)
{
    int count = 1;
    return MPI_Allreduce(MPI_IN_PLACE, &count, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS ? count
                                                                                         : 0;
}

static void survivor_shrink(void)
{
    MPIX_Comm_revoke(comm);
    if (MPIX_Comm_shrink(comm, &comm) != MPI_SUCCESS)
        tool_die("MPIX_Comm_shrink failed");
}

static void survivor_close(void)
{
    MPI_Finalize();
}
#else
#include "common/board.h"
#include "common/session.h"

#include <ucc/api/tutti_ext.h>

#include <math.h>

static board_t   board;
static session_t session;

static void survivor_open(char **arguments, int *rank, int *size)
{
    *size   = (int)tool_parse_number("ranks", arguments[2], 2, BOARD_MAX_RANKS);
    *rank   = (int)tool_parse_number("rank", arguments[1], 0, *size - 1);
    board   = board_join(arguments[0], *rank, *size);
    session = session_open(board_oob(&board), board.crowded, NULL);
}

static int survivor_count(void)
{
    int32_t         count = 1;
    ucc_coll_args_t sum   = {.coll_type = UCC_COLL_TYPE_ALLREDUCE, .op = UCC_OP_SUM};
    sum.src.info          = sum.dst.info =
        (ucc_coll_buffer_info_t){&count, 1, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
    return session_run(&session, &sum, false) == UCC_OK ? count : 0;
}

static void survivor_shrink(void)
{
    tutti_recovery_h shrink;
    tutti_outcome_t  outcome;
    session_require("posting a shrink", tutti_team_shrink_post(session.team, NULL, &shrink));
    session_require("shrinking", tutti_recovery_wait(shrink, INFINITY, &outcome));
    tutti_recovery_finalize(shrink);
    session_team_destroy(&session, session.team);
    session.team = outcome.team;
}

static void survivor_close(void)
{
    session_close(&session);
}
#endif

static void survivor_note(FILE *log, const char *event)
{
    fprintf(log, "%s %.6f\n", event, tool_now());
    fflush(log);
}

int main(int argc, char **argv)
{
    FILE *log = argc == 6 ? fopen(argv[1], "a") : NULL;
    int   rank, size, count;
    if (!log)
        tool_die("usage: survivor LOG VICTIM BOARD RANK RANKS");
    survivor_open(argv + 3, &rank, &size);
    const int victim = (int)tool_parse_number("victim", argv[2], 0, size - 1);

    for (int call = 0; (count = survivor_count()) != size - 1; call++) {
        if (rank == victim && call == SURVIVOR_HEALTHY_CALLS) {
            survivor_note(log, "killed");
            raise(SIGKILL);
        }
        if (count != size)
            survivor_shrink();
    }
    survivor_note(log, "summed");
    survivor_count(); /* Nobody's exit takes a core from those that have yet to sum. */
    survivor_close();
    return fclose(log);
}
