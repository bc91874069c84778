/* What is particular to Open MPI's coll/ucc and scoll/ucc.
 *
 * They take any error as a reason to use Open MPI's own collectives, on that rank alone, and they
 * drop the error of a nonblocking call. So only a refusal that every rank gives may reach them. */
#ifndef TUTTI_CORE_OPEN_MPI_H
#define TUTTI_CORE_OPEN_MPI_H

#include "core/config/client.h"

struct tutti_request;

/* Whether the team has processes of another job, as after MPI_Comm_spawn. Its map then gives their
 * ranks in that job, as if they were ours. All members get the same answer. */
bool tutti_open_mpi_spans_jobs(const ucc_team_params_t *params);

/* Whether the team has been refused by all its members alike. Open MPI is then told that it has
 * been made, and falls back at each call. If it heard of the failure, these ranks would stop using
 * us and polling us on every communicator, while the others went on. */
bool tutti_open_mpi_is_hollow(ucc_team_h team);

/* scoll/ucc gives a broadcast's root as its PE number, where UCC's API wants its rank in the team.
 */
bool     tutti_open_mpi_is_shmem(ucc_context_h context);
uint64_t tutti_open_mpi_root(ucc_team_h team, uint64_t pe);

/* Whether the client is Open MPI or our own layer on MPI, whose calls are adapted. */
bool tutti_under_mpi(ucc_context_h context);

/* MPI forbids a receive count above the send count, and buffers that overlap, but Open MPI's own
 * collectives and UCC's mostly let them pass. This turns such a call into a strict one. */
ucc_status_t tutti_open_mpi_adapt(struct tutti_request *request);

#endif
