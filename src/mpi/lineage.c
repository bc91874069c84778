/* An attribute holds the id. Its copy callback serves every kind of dup. */
#include "mpi/lineage.h"

#include "utils/hash.h"

#include <stdlib.h>

typedef struct {
    uint64_t id, children;
} lineage_t;

static int lineage_key = MPI_KEYVAL_INVALID;

/* Open MPI also copies attributes where only a group takes part, which must not count. */
static _Thread_local bool lineage_in_group;

static lineage_t *lineage_find(MPI_Comm comm)
{
    lineage_t *lineage;
    int        found;
    return lineage_key != MPI_KEYVAL_INVALID &&
                   PMPI_Comm_get_attr(comm, lineage_key, &lineage, &found) == MPI_SUCCESS && found
               ? lineage
               : NULL;
}

uint64_t lineage_id(MPI_Comm comm)
{
    const lineage_t *lineage = lineage_find(comm);
    return lineage ? lineage->id : 0;
}

static lineage_t *lineage_new(lineage_t *parent)
{
    const uint64_t id    = tutti_hash(parent->id, ++parent->children) | 1;
    lineage_t     *child = malloc(sizeof(*child));
    if (child)
        *child = (lineage_t){.id = id};
    return child;
}

static int lineage_copy(MPI_Comm comm, int key, void *state, void *parent, void *child, int *copied)
{
    (void)comm, (void)key, (void)state;
    *copied = !lineage_in_group && (*(lineage_t **)child = lineage_new(parent));
    return *copied || lineage_in_group ? MPI_SUCCESS : MPI_ERR_NO_MEM;
}

static int lineage_delete(MPI_Comm comm, int key, void *lineage, void *state)
{
    (void)comm, (void)key, (void)state;
    free(lineage);
    return MPI_SUCCESS;
}

/* Follows a call that has made `*made`, or has left this rank out. */
static int lineage_note(int code, MPI_Comm comm, const MPI_Comm *made)
{
    lineage_t *parent = code == MPI_SUCCESS ? lineage_find(comm) : NULL;
    if (!parent)
        return code;
    if (*made == MPI_COMM_NULL) {
        parent->children++;
        return code;
    }
    lineage_t *child = lineage_new(parent);
    return child ? PMPI_Comm_set_attr(*made, lineage_key, child)
                 : layer_raise(comm, MPI_ERR_NO_MEM);
}

#define LINEAGE_ENTRY(name, takes, ...)                                          \
    static int entry_##name(MPI_Comm comm, LINEAGE_LIST takes, MPI_Comm *made)   \
    {                                                                            \
        return lineage_note(MPI_OWN(name)(comm, __VA_ARGS__, made), comm, made); \
    }
#define LINEAGE_LIST(...) __VA_ARGS__

// clang-format off
LINEAGE_ENTRY(Comm_create, (MPI_Group group), group)
LINEAGE_ENTRY(Comm_split, (int color, int key), color, key)
LINEAGE_ENTRY(Comm_split_type, (int type, int key, MPI_Info info), type, key, info)
LINEAGE_ENTRY(Cart_create, (int n, const int *sizes, const int *periods, int reorder),
              n, sizes, periods, reorder)
LINEAGE_ENTRY(Cart_sub, (const int *remain), remain)
LINEAGE_ENTRY(Graph_create, (int n, const int *index, const int *edges, int reorder),
              n, index, edges, reorder)
LINEAGE_ENTRY(Dist_graph_create,
              (int n, const int *from, const int *degrees, const int *to, const int *weights,
               MPI_Info info, int reorder),
              n, from, degrees, to, weights, info, reorder)
LINEAGE_ENTRY(Dist_graph_create_adjacent,
              (int n_from, const int *from, const int *from_weights, int n_to, const int *to,
               const int *to_weights, MPI_Info info, int reorder),
              n_from, from, from_weights, n_to, to, to_weights, info, reorder)
// clang-format on

static int entry_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm *made)
{
    lineage_in_group = true;
    const int code   = MPI_OWN(Comm_create_group)(comm, group, tag, made);
    lineage_in_group = false;
    return code;
}

void lineage_attach(void *entries[N_ENTRIES])
{
#define LINEAGE_ATTACH(name) entries[ENTRY_##name] = entry_##name;
    CONSTRUCTOR_ENTRIES(LINEAGE_ATTACH)
}

void lineage_open(void)
{
    PMPI_Comm_create_keyval(lineage_copy, lineage_delete, &lineage_key, NULL);
    lineage_t *world = lineage_new(&(lineage_t){0});
    if (world)
        PMPI_Comm_set_attr(MPI_COMM_WORLD, lineage_key, world);
    else
        layer_raise(MPI_COMM_WORLD, MPI_ERR_NO_MEM);
}

void lineage_close(void)
{
    PMPI_Comm_delete_attr(MPI_COMM_WORLD, lineage_key);
    PMPI_Comm_free_keyval(&lineage_key);
}
