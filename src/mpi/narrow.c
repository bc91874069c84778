/* Makes int copies of a call's arrays.
 *
 * The MPI may read a copy until the call's request is freed, which we do not see. But the program
 * must keep its own array as it is for just as long. So each address of an array has one copy,
 * which is kept, and filled again by each call. */
#include "mpi/narrow.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

typedef struct copy {
    uintptr_t key[2]; /* The original's address and length. */
    int       items[];
} copy_t;

static void           *narrow_copies;
static pthread_mutex_t narrow_lock = PTHREAD_MUTEX_INITIALIZER;

static int narrow_compare(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(copy_t));
}

static copy_t *narrow_find_copy(const void *array, int length)
{
    copy_t *fresh = calloc(1, sizeof(copy_t) + length * sizeof(int));
    if (!fresh)
        return NULL;
    *fresh = (copy_t){{(uintptr_t)array, length}};
    pthread_mutex_lock(&narrow_lock);
    copy_t *const *node = tsearch(fresh, &narrow_copies, narrow_compare);
    copy_t        *copy = node ? *node : NULL;
    pthread_mutex_unlock(&narrow_lock);
    if (copy != fresh)
        free(fresh);
    return copy;
}

static int narrow_array(const void **array, int length)
{
    const MPI_Count *items = *array;
    if (!items)
        return MPI_SUCCESS;
    copy_t *copy = narrow_find_copy(items, length);
    if (!copy)
        return MPI_ERR_NO_MEM;
    for (int i = 0; i < length; i++) {
        if ((copy->items[i] = (int)items[i]) != items[i])
            return MPI_ERR_COUNT;
    }
    *array = copy->items;
    return MPI_SUCCESS;
}

/* `length` is 0 for a side that this rank's call ignores. */
static int narrow_side(side_t *side, int length)
{
    if (!length || side->buffer == MPI_IN_PLACE)
        return MPI_SUCCESS;
    if ((int)side->count != side->count)
        return MPI_ERR_COUNT;
    const int code = narrow_array(&side->counts, length);
    return code ? code : narrow_array(&side->displacements, length);
}

int narrow_call(call_t *call)
{
    const kind_t kind  = call->kind;
    int          inter = 0, rank = 0, length = 0;

    call->wide = false;
    if (!call->comm || call->comm == MPI_COMM_NULL) /* The MPI refuses it before it reads more. */
        return MPI_SUCCESS;
    PMPI_Comm_test_inter(call->comm, &inter);
    PMPI_Comm_rank(call->comm, &rank);
    if (inter && kind != KIND_REDUCE_SCATTER)
        PMPI_Comm_remote_size(call->comm, &length);
    else
        PMPI_Comm_size(call->comm, &length);

    const int at_root  = call->root == (inter ? MPI_ROOT : rank) ? length : 0;
    const int sent     = kind == KIND_SCATTER || kind == KIND_SCATTERV ? at_root : length;
    const int received = kind == KIND_GATHER || kind == KIND_GATHERV ? at_root : length;
    const int code     = narrow_side(&call->send, sent);
    return layer_raise(call->comm, code ? code : narrow_side(&call->recv, received));
}
