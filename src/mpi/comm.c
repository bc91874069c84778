/* Finds a communicator's comm_t, which an attribute holds, and makes its teams. */
#include "mpi/comm.h"

#include "mpi/lineage.h"
#include "mpi/progress.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

comm_t *_Atomic comm_cache[1 << COMM_CACHE_BITS];

static int     comm_key;
static comm_t *comm_spares;

void comm_release(comm_t *comm)
{
    if (--comm->users)
        return;
    for (int i = 0; i < N_TEAMS; i++) {
        if (comm->teams[i])
            ucc_team_destroy(comm->teams[i]);
    }
    free(comm->arrays);
    comm->next_spare = comm_spares;
    comm_spares      = comm;
}

void comm_abort(comm_t *comm, const char *reason)
{
    progress_lock();
    for (int i = 0; i < N_TEAMS; i++) {
        if (comm->teams[i])
            tutti_team_abort(comm->teams[i], reason);
    }
    progress_unlock();
}

static int comm_forget(MPI_Comm handle, int key, void *value, void *state)
{
    comm_t *comm = value;
    (void)handle, (void)key, (void)state;
    progress_lock();
    comm->verdict = LEFT_ARGUMENT;
    comm->ready   = false;
    comm->handle  = MPI_COMM_NULL;
    comm_release(comm);
    progress_unlock();
    return MPI_SUCCESS;
}

static comm_t *comm_new(MPI_Comm handle)
{
    progress_lock();
    comm_t *comm = comm_spares;
    if (comm)
        comm_spares = comm->next_spare;
    progress_unlock();
    if (!comm && !(comm = malloc(sizeof(*comm))))
        return NULL;

    int inter;
    PMPI_Comm_test_inter(handle, &inter);
    PMPI_Comm_rank(handle, &comm->rank);
    PMPI_Comm_size(handle, &comm->size);
    comm->teams[TEAM_BLOCKING] = comm->teams[TEAM_REQUESTS] = NULL;
    comm->arrays                                            = NULL;
    comm->tags                                              = 0;
    comm->made                                              = UCC_INPROGRESS;
    comm->ready                                             = false;
    comm->users                                             = 1;
    comm->verdict = inter ? LEFT_INTERCOMM : comm->size == 1 ? LEFT_ONE_RANK : SERVED;
    comm->handle  = handle;
    PMPI_Comm_set_attr(handle, comm_key, comm);
    return comm;
}

/* We can neither join our peers' call, nor leave it to the MPI alone. */
static void comm_give_up(MPI_Comm handle)
{
    tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a communicator");
    PMPI_Abort(handle, MPI_ERR_NO_MEM);
}

comm_t *comm_look_up(MPI_Comm handle)
{
    static comm_t closed = {.verdict = LEFT_CLOSED}, invalid = {.verdict = LEFT_ARGUMENT};
    comm_t       *comm;
    int           found;

    if (!layer.open)
        return &closed;
    if (!handle || handle == MPI_COMM_NULL || PMPI_Comm_get_attr(handle, comm_key, &comm, &found))
        return &invalid;
    if (!found && !(comm = comm_new(handle))) {
        comm_give_up(handle);
        return &invalid;
    }
    comm_cache[HANDLE_HASH(handle, COMM_CACHE_BITS)] = comm;
    return comm;
}

/* Fills in each member's rank in MPI_COMM_WORLD. Returns false if one has none. `ranks` has room
 * for twice the members. */
static bool comm_find_members(const comm_t *comm, int *ranks)
{
    int      *own = ranks + comm->size;
    MPI_Group members, world;
    bool      found = true;

    for (int rank = 0; rank < comm->size; rank++)
        own[rank] = rank;
    PMPI_Comm_group(comm->handle, &members);
    PMPI_Comm_group(layer.world, &world);
    PMPI_Group_translate_ranks(members, comm->size, own, world, ranks);
    PMPI_Group_free(&members);
    PMPI_Group_free(&world);
    for (int rank = 0; rank < comm->size; rank++)
        found &= ranks[rank] != MPI_UNDEFINED;
    return found;
}

/* The largest of all ranks' values, or -1 if one of them has none to give. */
static int64_t comm_agree(const comm_t *comm, int64_t value)
{
    int64_t   values[] = {value, value < 0};
    const int code =
        MPI_OWN(Allreduce)(MPI_IN_PLACE, values, 2, MPI_INT64_T, MPI_MAX, comm->handle);
    return code != MPI_SUCCESS || values[1] ? -1 : values[0];
}

static ucc_status_t comm_post_team(const comm_t *comm, int *ranks, uint64_t id, ucc_team_h *team)
{
    const ucc_team_params_t params = {
        .mask   = UCC_TEAM_PARAM_FIELD_EP_MAP | UCC_TEAM_PARAM_FIELD_ID,
        .ep_map = {UCC_EP_MAP_ARRAY, comm->size, .array = {ranks, sizeof(*ranks)}},
        .id     = id};
    char name[MPI_MAX_OBJECT_NAME];
    int  length;

    PMPI_Comm_get_name(comm->handle, name, &length);
    progress_lock();
    const ucc_status_t status = ucc_team_create_post(&layer.context, 1, &params, team);
    if (status == UCC_OK)
        tutti_team_set_name(*team, length ? name : NULL, (const uint32_t *)ranks);
    progress_unlock();
    return status;
}

/* A nonblocking call may have started it. */
static ucc_status_t comm_create_team(const comm_t *comm, int *ranks, uint64_t id, ucc_team_h *team)
{
    ucc_status_t status = *team ? UCC_OK : comm_post_team(comm, ranks, id, team);
    for (bool open = status == UCC_OK; open; open = status == UCC_INPROGRESS) {
        progress_poll_mpi();
        progress_lock();
        status = ucc_team_create_test(*team);
        progress_catch_up();
        progress_unlock();
    }
    return status;
}

verdict_t comm_start_team(comm_t *comm)
{
    if (comm->teams[TEAM_REQUESTS])
        return SERVED;
    const uint64_t id = lineage_id(comm->handle);
    if (!id)
        return LEFT_TEAM_NOT_YET;
    const verdict_t of_world = comm_find(MPI_COMM_WORLD)->verdict;
    if (of_world != SERVED)
        return of_world;

    int *ranks = malloc(2 * sizeof(int) * comm->size);
    if (!ranks || !comm_find_members(comm, ranks) ||
        comm_post_team(comm, ranks, id, &comm->teams[TEAM_REQUESTS]) != UCC_OK)
        comm_give_up(comm->handle);
    free(ranks);
    return SERVED;
}

void comm_make_teams(comm_t *comm)
{
    int *ranks = malloc(2 * sizeof(int) * comm->size);

    /* A spawned job's ranks may run without us, so nothing is asked of them. */
    if (ranks && !comm_find_members(comm, ranks)) {
        comm->verdict = LEFT_OTHER_JOB;
    } else if (!layer.context) {
        comm->verdict = layer.foreign_gpu ? LEFT_FOREIGN_GPU : LEFT_NO_TEAM;
    } else {
        /* Threads may make teams of the same members at once. The id tells those apart. */
        const int64_t id =
            comm_agree(comm, ranks ? (int64_t)layer.rank << 32 | syscall(SYS_gettid) : -1);
        bool           made      = id >= 0;
        const uint64_t inherited = lineage_id(comm->handle);
        for (int i = 0; i < N_TEAMS && made; i++) {
            const uint64_t its = i == TEAM_REQUESTS && inherited ? inherited : (uint64_t)id;
            made = comm_agree(comm, comm_create_team(comm, ranks, its, &comm->teams[i])) == 0;
        }
        if (!made)
            comm->verdict = LEFT_NO_TEAM;
    }
    comm->ready = comm->verdict == SERVED;
    free(ranks);
}

/* The world's teams are made at once, since its first collective may be one that must not block. */
void comm_open(void)
{
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, comm_forget, &comm_key, NULL);
    comm_t *world = comm_find(MPI_COMM_WORLD);
    if (world->verdict == SERVED)
        comm_make_teams(world);
}

void comm_close(void)
{
    for (int i = 0; i < 1 << COMM_CACHE_BITS; i++)
        comm_cache[i] = NULL;
    PMPI_Comm_delete_attr(MPI_COMM_WORLD, comm_key);
    PMPI_Comm_free_keyval(&comm_key);
}
