/* A ticket does not fit a unique id. So the rank that has made the id passes its ticket to the new
 * ranks through that id's bootstrap, which only its holders can read. */
#include "nccl/recovery.h"

#include "utils/hash.h"

#include <stdlib.h>
#include <string.h>

#define RECOVERY_POLL_SECONDS 0.01 /* Between two looks at an abort. */

/* A rank that is left out makes no call, so shrinks match by their lists. After a failure, ranks
 * may differ in whom they know of, so those with NCCL_SHRINK_ABORT match by their order. */
ucc_status_t recovery_start_shrink(comm_t *parent, const int *excluded, int n_excluded, int flags,
                                   comm_t *child)
{
    tutti_recovery_args_t args = {.excluded   = (const uint32_t *)excluded,
                                  .n_excluded = n_excluded > 0 ? (uint32_t)n_excluded : 0,
                                  .flags      = TUTTI_RECOVERY_EXCLUDED_HAVE_ENDED};

    for (uint32_t i = 0; i < args.n_excluded; i++) {
        if (args.excluded[i] >= parent->size || args.excluded[i] == parent->rank)
            return tutti_fail(ERROR_ARGUMENT,
                              "ncclCommShrink: rank %u of %u cannot leave out rank %d",
                              parent->rank, parent->size, excluded[i]);
        child->job_ranks[excluded[i]] = true;
    }
    for (uint32_t rank = 0; rank < parent->size; rank++) {
        if (!(flags & NCCL_SHRINK_ABORT))
            args.id = tutti_hash(args.id, child->job_ranks[rank]);
        child->job_ranks[rank] = parent->job_ranks[rank];
    }
    child->size = parent->size;
    return tutti_team_shrink_post(parent->team, &args, &child->recovery);
}

ucc_status_t recovery_start_grow(comm_t *parent, comm_t *child)
{
    tutti_recovery_args_t args   = {.id = UINT64_MAX};
    ucc_status_t          status = UCC_OK;

    child->grows                = true;
    child->invitation           = parent->invitation;
    parent->invitation.old_size = 0;
    if (child->invitation.old_size) {
        args.joiners = child->size - parent->size;
        status       = tutti_team_ticket(parent->team, &child->ticket, &child->ticket_bytes);
    }
    return status == UCC_OK ? tutti_team_grow_post(parent->team, &args, &child->recovery) : status;
}

/* The rank that has made the id stops waiting for new ranks once its grow has ended. */
static ucc_status_t recovery_check_grow(comm_t *comm)
{
    tutti_outcome_t outcome = {0};
    if (!comm->recovery || tutti_recovery_wait(comm->recovery, 0, &outcome) == UCC_INPROGRESS)
        return UCC_INPROGRESS;
    if (outcome.team)
        ucc_team_destroy(outcome.team);
    return tutti_fail(UCC_ERR_IO_ERROR, "the grow has ended before the new ranks have come");
}

/* A new rank has nothing to give, but an empty payload would say that it cannot start. */
static ucc_status_t recovery_pass_ticket(comm_t *comm)
{
    const uint32_t old_size = comm->invitation.old_size;
    client_t       client   = {.id        = comm->invitation,
                               .rank      = comm->recovery ? 0 : 1 + comm->rank - old_size,
                               .size      = 1 + comm->size - old_size,
                               .cancelled = &comm->failed};
    const void    *ticket;
    size_t         bytes;
    ucc_status_t   status;

    client_open(&client);
    do
        status = client_exchange(&client, comm->ticket ? comm->ticket : "",
                                 comm->ticket ? comm->ticket_bytes : 1, &ticket, &bytes);
    while (status == UCC_INPROGRESS && (status = recovery_check_grow(comm)) == UCC_INPROGRESS);
    if (status == UCC_OK && !comm->ticket) {
        if ((comm->ticket = malloc(bytes)))
            memcpy(comm->ticket, ticket, comm->ticket_bytes = bytes);
        else
            status = error_no_memory("a ticket");
    }
    client_close(&client);
    return status;
}

static ucc_status_t recovery_adopt(comm_t *comm, const tutti_outcome_t *outcome)
{
    ucc_team_attr_t attr = {.mask = UCC_TEAM_ATTR_FIELD_EP | UCC_TEAM_ATTR_FIELD_SIZE};

    if (outcome->team)
        ucc_team_get_attr(outcome->team, &attr);
    if (comm->grows && (attr.size != comm->size || attr.ep != comm->rank))
        return tutti_fail(outcome->n_failed || outcome->joined ? UCC_ERR_IO_ERROR : ERROR_USAGE,
                          "a communicator of %u cannot be made, since %u ranks have joined and %u "
                          "have failed",
                          comm->size, outcome->joined, outcome->n_failed);
    for (uint32_t rank = 0, gaps = 0; rank < comm->size; rank++) {
        if (gaps < outcome->n_failed && outcome->failed[gaps] == rank)
            gaps++;
        else
            comm->job_ranks[rank - gaps] = comm->job_ranks[rank];
    }
    comm->rank = (uint32_t)attr.ep;
    comm->size = attr.size;
    return UCC_OK;
}

ucc_status_t recovery_finish(comm_t *comm)
{
    tutti_outcome_t outcome = {0};
    ucc_status_t    status  = comm->invitation.old_size ? recovery_pass_ticket(comm) : UCC_OK;

    if (status == UCC_OK && !comm->recovery && (status = context_start(comm->context)) == UCC_OK)
        status = tutti_team_join_post(comm->context->handle, comm->ticket, comm->ticket_bytes,
                                      comm->rank, &comm->recovery);
    while (status >= 0 && (status = tutti_recovery_wait(comm->recovery, RECOVERY_POLL_SECONDS,
                                                        &outcome)) == UCC_INPROGRESS) {
        if (comm->failed)
            status = ERROR_USAGE;
    }
    pthread_mutex_lock(&comm->lock);
    comm->team = outcome.team;
    pthread_mutex_unlock(&comm->lock);
    if (status == UCC_OK)
        status = recovery_adopt(comm, &outcome);
    if (comm->recovery)
        tutti_recovery_finalize(comm->recovery);
    comm->recovery            = NULL;
    comm->invitation.old_size = 0;
    return status == TUTTI_ERR_DROPPED ? UCC_ERR_IO_ERROR : status;
}
