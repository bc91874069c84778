/* Makes, starts and frees our requests, and keeps alive the types and operations that they need. */
#include "mpi/request.h"

#include "mpi/progress.h"

#include <stdlib.h>
#include <sys/queue.h>

#define REQUEST_TABLE_BITS 12

typedef enum {
    REQUEST_SPARE,
    REQUEST_INACTIVE,
    REQUEST_EARLY, /* Its team is being made. */
    REQUEST_RUNNING,
    REQUEST_DELIVERED
} request_state_t;

struct request {
    MPI_Request             handle;
    request_t              *next_in_table;
    _Atomic request_state_t state;
    bool                    persistent;
    int                     code; /* Once it is delivered. */
    job_t                   job;
    LIST_ENTRY(request) entry; /* Among the spares, or the borrowers. */
    TAILQ_ENTRY(request) early_entry;
    uint64_t *arrays; /* An early one keeps its counts here, until the library has read them. */
};

/* A type or an operation that the program has freed while a request needs it. */
typedef struct deferred {
    MPI_Datatype     type;
    MPI_Op           op;
    struct deferred *next;
} deferred_t;

/* Read without the lock: a request keeps its handle and its place until MPI_Finalize. */
static request_t *_Atomic request_table[1 << REQUEST_TABLE_BITS];
static MPI_Status         request_empty_status;
/* These are under the lock. A borrower is a request with a stage, which names a type. */
static LIST_HEAD(, request) request_spares, request_borrowers;
static deferred_t *request_deferred;
static TAILQ_HEAD(, request) request_early = TAILQ_HEAD_INITIALIZER(request_early);

static request_t *request_find(MPI_Request handle)
{
    request_t *request = request_table[HANDLE_HASH(handle, REQUEST_TABLE_BITS)];
    while (request && request->handle != handle)
        request = request->next_in_table;
    return request;
}

bool request_is_ours(MPI_Request handle)
{
    return request_find(handle);
}

request_t *request_find_active(MPI_Request handle)
{
    request_t *request = request_find(handle);
    return request && request->state >= REQUEST_EARLY ? request : NULL;
}

static void request_set_state(request_t *request, request_state_t state)
{
    atomic_store_explicit(&request->state, state, memory_order_release);
}

/* ---- Types and operations ---- */

static bool request_borrows(const request_t *request)
{
    return request->job.input || request->job.output;
}

static bool request_is_needed(const deferred_t *object)
{
    const request_t *request;
    LIST_FOREACH (request, &request_borrowers, entry) {
        if (job_uses(&request->job, object->type, object->op))
            return true;
    }
    return false;
}

static int request_free_object(deferred_t *object)
{
    return object->op == MPI_OP_NULL ? MPI_OWN(Type_free)(&object->type)
                                     : MPI_OWN(Op_free)(&object->op);
}

/* Frees the object, now or once no request needs it. Either way it sets the handle to null. */
static int request_free_or_defer(deferred_t *object)
{
    progress_lock();
    const bool  needed = request_is_needed(object);
    deferred_t *copy   = needed ? malloc(sizeof(*copy)) : NULL;
    if (copy) {
        *copy            = (deferred_t){object->type, object->op, request_deferred};
        request_deferred = copy;
    }
    progress_unlock();
    if (!needed)
        return request_free_object(object);
    *object = (deferred_t){.type = MPI_DATATYPE_NULL, .op = MPI_OP_NULL};
    return MPI_SUCCESS;
}

static void request_free_unneeded(void)
{
    for (;;) {
        deferred_t **link = &request_deferred;
        progress_lock();
        while (*link && request_is_needed(*link))
            link = &(*link)->next;
        deferred_t *object = *link;
        if (object)
            *link = object->next;
        progress_unlock();
        if (!object)
            return;
        request_free_object(object);
        free(object);
    }
}

static int entry_Type_free(MPI_Datatype *type)
{
    if (!type || types_recall(*type))
        return MPI_OWN(Type_free)(type);
    deferred_t object = {.type = *type, .op = MPI_OP_NULL};
    const int  code   = request_free_or_defer(&object);
    *type             = object.type;
    return code;
}

static int entry_Op_free(MPI_Op *op)
{
    if (!op || types_op(*op) != OP_USER)
        return MPI_OWN(Op_free)(op);
    deferred_t object = {.type = MPI_DATATYPE_NULL, .op = *op};
    const int  code   = request_free_or_defer(&object);
    *op               = object.op;
    return code;
}

/* ---- A request's life ---- */

static int request_new_handle(MPI_Request *handle)
{
    return PMPI_Recv_init(NULL, 0, MPI_BYTE, layer.rank, 0, layer.world, handle);
}

/* Adds a spare. The caller holds the lock, which is let go meanwhile. */
static bool request_add_spare(void)
{
    progress_unlock();
    request_t *request = calloc(1, sizeof(*request));
    const bool made    = request && request_new_handle(&request->handle) == MPI_SUCCESS;
    progress_lock();
    if (!made) {
        free(request);
        return false;
    }
    request_t *_Atomic *place = &request_table[HANDLE_HASH(request->handle, REQUEST_TABLE_BITS)];
    request->next_in_table    = *place;
    *place                    = request;
    LIST_INSERT_HEAD(&request_spares, request, entry);
    return true;
}

/* Posts it, or ends it with `status` if that is an error. A post fails only on a team that is gone.
 * The caller holds the lock, here and in the next three functions. */
static void request_post(request_t *request, ucc_status_t status)
{
    request->code =
        layer_error(status == UCC_OK ? ucc_collective_post(request->job.request) : status);
    request_set_state(request, request->code ? REQUEST_DELIVERED : REQUEST_RUNNING);
}

static void request_count_active(void)
{
    atomic_store_explicit(&progress.lively, true, memory_order_relaxed);
    progress.active++;
}

static ucc_status_t request_init(job_t *job)
{
    return ucc_collective_init(&job->args, &job->request, job->comm->teams[TEAM_REQUESTS]);
}

/* Posts the early requests whose teams have been made. A test advances the library, so all tests
 * come first. Otherwise a team could be made between two of its requests, and reorder them. */
static void request_catch_up(void)
{
    request_t *request, *next;
    TAILQ_FOREACH (request, &request_early, early_entry) {
        comm_t *comm = request->job.comm;
        if (comm->made == UCC_INPROGRESS)
            comm->made = ucc_team_create_test(comm->teams[TEAM_REQUESTS]);
    }
    for (request = TAILQ_FIRST(&request_early); request; request = next) {
        comm_t *comm = request->job.comm;
        next         = TAILQ_NEXT(request, early_entry);
        if (comm->made == UCC_INPROGRESS)
            continue;
        TAILQ_REMOVE(&request_early, request, early_entry);
        const ucc_status_t status = comm->made == UCC_OK ? request_init(&request->job) : comm->made;
        free(request->arrays);
        if (status != UCC_OK) /* It is too late to leave it to the MPI, and peers must not wait. */
            tutti_team_abort(comm->teams[TEAM_REQUESTS], "it cannot prepare a call");
        request_post(request, status);
    }
    progress.catch_up = TAILQ_EMPTY(&request_early) ? NULL : request_catch_up;
}

ucc_status_t request_create(const job_t *job, const call_t *call)
{
    comm_t      *comm   = job->comm;
    ucc_status_t status = UCC_OK;
    progress_lock();
    if (LIST_EMPTY(&request_spares) && !request_add_spare())
        status = tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for an MPI request");
    request_t *request = LIST_FIRST(&request_spares);
    const bool early   = !comm->ready && comm->made != UCC_OK;
    if (status == UCC_OK) {
        request->job         = *job;
        request->job.request = NULL;
        status               = early ? UCC_OK : request_init(&request->job);
    }
    if (status != UCC_OK) {
        progress_unlock();
        return status;
    }
    LIST_REMOVE(request, entry);
    if (request_borrows(request))
        LIST_INSERT_HEAD(&request_borrowers, request, entry);
    comm->users++;
    *call->request      = request->handle;
    request->persistent = call->form == FORM_PERSISTENT;
    if (request->persistent) {
        request_set_state(request, REQUEST_INACTIVE);
    } else if (early) {
        request->arrays = comm->arrays;
        comm->arrays    = NULL;
        TAILQ_INSERT_TAIL(&request_early, request, early_entry);
        request_set_state(request, REQUEST_EARLY);
        progress.catch_up = request_catch_up;
    } else {
        request_post(request, UCC_OK);
    }
    if (!request->persistent)
        request_count_active();
    progress_unlock();
    return UCC_OK;
}

static void request_release(request_t *request)
{
    const bool borrowed = request_borrows(request);
    progress_lock();
    if (request->job.request)
        ucc_collective_finalize(request->job.request);
    comm_release(request->job.comm);
    if (borrowed)
        LIST_REMOVE(request, entry);
    job_free(&request->job);
    request_set_state(request, REQUEST_SPARE);
    LIST_INSERT_HEAD(&request_spares, request, entry);
    progress_unlock();
    if (borrowed)
        request_free_unneeded();
}

bool request_has_ended(const request_t *request)
{
    const request_state_t state = request->state;
    return state == REQUEST_DELIVERED ||
           (state != REQUEST_EARLY && ucc_collective_test(request->job.request) != UCC_INPROGRESS);
}

void request_wait(request_t *request)
{
    for (; request->state == REQUEST_EARLY; progress_poll_mpi())
        progress_poll();
    if (request_has_ended(request))
        return;
    progress_lock();
    progress_wait(request->job.request);
    progress_unlock();
}

int request_conclude(request_t *request, MPI_Request *handle, MPI_Status *status, MPI_Comm *comm)
{
    if (request->state == REQUEST_RUNNING) {
        const ucc_status_t end = ucc_collective_test(request->job.request);
        request->code          = end == UCC_OK ? job_store(&request->job) : layer_error(end);
        request_set_state(request, REQUEST_DELIVERED);
    }
    const int code = request->code;
    if (code != MPI_SUCCESS)
        *comm = request->job.comm->handle;
    if (status != MPI_STATUS_IGNORE) {
        const int error   = status->MPI_ERROR;
        *status           = request_empty_status;
        status->MPI_ERROR = error;
    }
    if (!handle)
        return code;
    progress.active--;
    if (request->persistent) {
        request_set_state(request, REQUEST_INACTIVE);
    } else {
        *handle = MPI_REQUEST_NULL;
        request_release(request);
    }
    return code;
}

static int entry_Start(MPI_Request *handle)
{
    request_t *request = handle ? request_find(*handle) : NULL;
    if (!request)
        return MPI_OWN(Start)(handle);
    if (request->state != REQUEST_INACTIVE)
        return layer_raise(MPI_COMM_NULL, MPI_ERR_REQUEST);
    const int code = job_load(&request->job);
    if (code != MPI_SUCCESS) {
        comm_abort(request->job.comm, "its MPI cannot pack its buffer");
        return layer_raise(request->job.comm->handle, code);
    }
    progress_lock();
    request_post(request, UCC_OK);
    request_count_active();
    progress_unlock();
    return MPI_SUCCESS;
}

static int entry_Startall(int count, MPI_Request handles[])
{
    int code = MPI_SUCCESS, first = 0;
    while (handles && first < count && !request_find(handles[first]))
        first++;
    if (!handles || first >= count)
        return MPI_OWN(Startall)(count, handles);
    for (int i = 0; i < count && code == MPI_SUCCESS; i++)
        code = entry_Start(&handles[i]);
    return code;
}

/* MPI forbids it for a collective that is active, but lets it pass for one that has ended. */
static int entry_Request_free(MPI_Request *handle)
{
    request_t *request = handle ? request_find(*handle) : NULL;
    MPI_Comm   comm    = MPI_COMM_NULL;
    int        code    = MPI_SUCCESS;

    if (!request)
        return MPI_OWN(Request_free)(handle);
    if (request->state == REQUEST_SPARE || !request_has_ended(request))
        return layer_raise(MPI_COMM_NULL, MPI_ERR_REQUEST);
    if (request->state != REQUEST_INACTIVE)
        code = request_conclude(request, handle, MPI_STATUS_IGNORE, &comm);
    if (*handle != MPI_REQUEST_NULL)
        request_release(request);
    *handle = MPI_REQUEST_NULL;
    return layer_raise(comm, code);
}

void request_attach(void *entries[N_ENTRIES])
{
    entries[ENTRY_Start]        = entry_Start;
    entries[ENTRY_Startall]     = entry_Startall;
    entries[ENTRY_Request_free] = entry_Request_free;
    entries[ENTRY_Type_free]    = entry_Type_free;
    entries[ENTRY_Op_free]      = entry_Op_free;
}

void request_open(void)
{
    MPI_Request none = MPI_REQUEST_NULL;
    MPI_OWN(Wait)(&none, &request_empty_status);
}

/* The requests that the program has not freed keep their memory. */
void request_close(void)
{
    progress.active = 0;
    for (request_t *request; (request = LIST_FIRST(&request_spares));) {
        LIST_REMOVE(request, entry);
        MPI_Request handle = request->handle;
        request->handle    = 0;
        MPI_OWN(Request_free)(&handle);
    }
}
