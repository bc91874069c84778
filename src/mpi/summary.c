/* Adds up all ranks' counts, and prints them. */
#include "mpi/summary.h"

#include "utils/launcher.h"

#include <inttypes.h>

summary_t summary;

static const char *const summary_kinds[N_KINDS] = {
    "barrier",   "bcast",     "gather",     "gatherv",        "scatter",
    "scatterv",  "allgather", "allgatherv", "alltoall",       "alltoallv",
    "alltoallw", "reduce",    "allreduce",  "reduce_scatter", "reduce_scatter_block",
    "scan",      "exscan"};

static const char *const summary_reasons[N_VERDICTS] = {
    [LEFT_CLOSED]      = "the call came before MPI_Init",
    [LEFT_ONE_RANK]    = "the communicator has one rank",
    [LEFT_INTERCOMM]   = "it is an intercommunicator",
    [LEFT_OTHER_JOB]   = "the communicator has ranks of another job",
    [LEFT_FOREIGN_GPU] = "the MPI may take GPU memory that this Tutti cannot (see --host-only)",
    [LEFT_NO_TEAM]     = "no team could be made for the communicator",
    [LEFT_TEAM_NOT_YET] =
        "the communicator stems from a group or a merge, and has had only nonblocking collectives",
    [LEFT_NO_TAG]       = "the communicator has had 65,536 persistent collectives",
    [LEFT_NO_TRANSPORT] = "the settings leave no transport for the call",
    [LEFT_OPERATION]    = "the standard does not define the operation for the type, or it is rare",
    [LEFT_LARGE_FOLD] =
        "a request's scan or user's operation has over 128 KiB on all ranks together",
    [LEFT_ARGUMENT] = "an argument is invalid",
};

void summary_open(void)
{
    summary.wanted = tutti_launcher_wants_summary();
}

static uint64_t summary_calls(verdict_t verdict)
{
    uint64_t calls = 0;
    for (kind_t kind = 0; kind < N_KINDS; kind++)
        calls += summary.rows[verdict][kind].calls;
    return calls;
}

static void summary_print_table(uint64_t served, uint64_t all)
{
    fprintf(stderr, "tutti: served %" PRIu64 " of the %" PRIu64 " collective calls of %d ranks\n",
            served, all, layer.size);
    for (verdict_t verdict = SERVED; verdict < N_VERDICTS; verdict++) {
        if (verdict != SERVED && summary_calls(verdict))
            fprintf(stderr, "tutti: left to the MPI, since %s:\n", summary_reasons[verdict]);
        for (kind_t kind = 0; kind < N_KINDS; kind++) {
            const uint64_t calls = summary.rows[verdict][kind].calls;
            if (calls)
                fprintf(stderr, "tutti:   %-20s %12" PRIu64 " calls %12.6f s a rank\n",
                        summary_kinds[kind], calls,
                        1e-9 * (double)summary.rows[verdict][kind].nanoseconds / layer.size);
        }
    }
}

void summary_report(void)
{
    verdict_t commonest = LEFT_CLOSED;
    uint64_t  all       = 0;

    MPI_OWN(Allreduce)
    (MPI_IN_PLACE, (void *)summary.rows, 2 * N_VERDICTS * N_KINDS, MPI_UINT64_T, MPI_SUM,
     layer.world);
    if (layer.rank != 0)
        return;
    for (verdict_t verdict = SERVED; verdict < N_VERDICTS; verdict++) {
        all += summary_calls(verdict);
        if (summary_calls(verdict) > summary_calls(commonest))
            commonest = verdict;
    }
    if (summary.wanted && all)
        summary_print_table(summary_calls(SERVED), all);
    else if (!summary_calls(SERVED))
        fprintf(stderr, TUTTI_NOTHING_SERVED "%s\n",
                all ? summary_reasons[commonest] : "the program called no collective");
}
