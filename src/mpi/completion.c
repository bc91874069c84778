/* Each call gives its whole array to the MPI, which passes over our handles, and then adds ours to
 * the answer. While none of ours is active, it is the MPI's own call. Otherwise a wait is a loop
 * of tests, so that both sides are polled.
 *
 * Each test has a twin that completes nothing, MPI_Request_get_status*. `peek` selects that one. */
#include "mpi/completion.h"

#include "mpi/progress.h"
#include "mpi/request.h"

#define OWN_ALL(peek)                                                                              \
    ((__typeof__(PMPI_Testall) *)completion_own(peek, ENTRY_Testall, ENTRY_Request_get_status_all, \
                                                completion_peek_all))
#define OWN_ANY(peek)                                                                              \
    ((__typeof__(PMPI_Testany) *)completion_own(peek, ENTRY_Testany, ENTRY_Request_get_status_any, \
                                                completion_peek_any))
#define OWN_SOME(peek)                            \
    ((__typeof__(PMPI_Testsome) *)completion_own( \
        peek, ENTRY_Testsome, ENTRY_Request_get_status_some, completion_peek_some))

static bool completion_is_ours(void)
{
    return atomic_load_explicit(&progress.active, memory_order_relaxed);
}

static MPI_Status *completion_status(MPI_Status statuses[], int i)
{
    return statuses == MPI_STATUSES_IGNORE ? MPI_STATUS_IGNORE : &statuses[i];
}

/* ---- Stand-ins for an MPI before 4.1 ----
 * A program that looks for these finds our names, and calls them. They cannot tell a persistent
 * request that is inactive from one that has ended. */

static int completion_peek_some(int count, MPI_Request handles[], int *n_ended, int indices[],
                                MPI_Status statuses[])
{
    int code = MPI_SUCCESS;
    *n_ended = MPI_UNDEFINED;
    for (int i = 0, n = 0, ended; i < count && !code; i++) {
        if (handles[i] == MPI_REQUEST_NULL || request_is_ours(handles[i]))
            continue;
        code = MPI_OWN(Request_get_status)(handles[i], &ended, completion_status(statuses, n));
        if (!code && ended)
            indices[n++] = i;
        *n_ended = n;
    }
    return code;
}

static int completion_peek_any(int count, MPI_Request handles[], int *index, int *flag,
                               MPI_Status *status)
{
    bool active = false;
    for (*index = 0; *index < count; ++*index) {
        if (handles[*index] == MPI_REQUEST_NULL || request_is_ours(handles[*index]))
            continue;
        const int code = MPI_OWN(Request_get_status)(handles[*index], flag, status);
        if (code || *flag)
            return code;
        active = true;
    }
    *index = MPI_UNDEFINED;
    if (active)
        return MPI_SUCCESS;
    if (status != MPI_STATUS_IGNORE)
        status->MPI_ERROR = MPI_SUCCESS;
    return MPI_OWN(Request_get_status)(MPI_REQUEST_NULL, flag, status);
}

static int completion_peek_all(int count, MPI_Request handles[], int *flag, MPI_Status statuses[])
{
    int code = MPI_SUCCESS;
    *flag    = true;
    for (int i = 0; i < count && *flag && !code; i++)
        code = MPI_OWN(Request_get_status)(handles[i], flag, completion_status(statuses, i));
    return code;
}

static void *completion_own(bool peek, entry_t test, entry_t twin, void *stand_in)
{
    return !peek ? layer.own[test] : layer.own[twin] ? layer.own[twin] : stand_in;
}

/* ---- Ours among an array ---- */

typedef struct {
    int running, ended;
    int first_ended;
} census_t;

/* Polls once, and counts our requests. The MPI does not poll for an array that it finds inactive.
 */
static census_t completion_poll(int count, const MPI_Request handles[])
{
    census_t census = {0};
    progress_poll();
    for (int i = 0; handles && i < count; i++) {
        const request_t *request = request_find_active(handles[i]);
        if (request && !request_has_ended(request))
            census.running++;
        else if (request && !census.ended++)
            census.first_ended = i;
    }
    if (census.running && !census.ended)
        progress_poll_mpi();
    return census;
}

static int completion_one(request_t *request, MPI_Request *handle, MPI_Status *status)
{
    MPI_Comm  comm = MPI_COMM_NULL;
    const int code = request_conclude(request, handle, status, &comm);
    return layer_raise(comm, code);
}

/* What a call on many requests will return. Its statuses have errors only if that is one. */
typedef struct {
    int         code;
    MPI_Status *statuses;
    bool        ours_failed;
    MPI_Comm    comm;
} outcome_t;

static bool completion_is_in_status(int code)
{
    return layer_error_class(code) == MPI_ERR_IN_STATUS;
}

/* Notes the code of the request whose status is at `place`, of the `filled` so far. */
static void completion_note(outcome_t *outcome, int place, int filled, int code)
{
    const bool has_statuses = outcome->statuses != MPI_STATUSES_IGNORE;
    if (code != MPI_SUCCESS && outcome->code == MPI_SUCCESS) {
        outcome->code        = MPI_ERR_IN_STATUS;
        outcome->ours_failed = true;
        for (int i = 0; has_statuses && i < filled; i++)
            outcome->statuses[i].MPI_ERROR = MPI_SUCCESS;
    }
    if (outcome->code != MPI_SUCCESS && has_statuses)
        outcome->statuses[place].MPI_ERROR = code;
}

static int completion_return(const outcome_t *outcome)
{
    return outcome->ours_failed ? layer_raise(outcome->comm, outcome->code) : outcome->code;
}

/* Follows the MPI's call on the same array, which has returned `code`, and ended its requests
 * unless one has failed. */
static int completion_add_all(int code, int count, MPI_Request handles[], MPI_Status statuses[],
                              bool peek)
{
    outcome_t outcome = {code, statuses, false, MPI_COMM_NULL};
    if (code != MPI_SUCCESS && !completion_is_in_status(code))
        return code;
    for (int i = 0; i < count; i++) {
        request_t *request = request_find_active(handles[i]);
        if (!request)
            continue;
        if (code != MPI_SUCCESS && !request_has_ended(request)) {
            completion_note(&outcome, i, count, MPI_ERR_PENDING);
            continue;
        }
        request_wait(request);
        completion_note(&outcome, i, count,
                        request_conclude(request, peek ? NULL : &handles[i],
                                         completion_status(statuses, i), &outcome.comm));
    }
    return completion_return(&outcome);
}

/* ---- Tests ---- */

static int completion_test(MPI_Request *handle, int *flag, MPI_Status *status, bool peek)
{
    request_t *request = NULL;
    if (completion_is_ours() && handle && flag) {
        *flag   = completion_poll(1, handle).ended;
        request = request_find_active(*handle);
    }
    if (request)
        return *flag ? completion_one(request, peek ? NULL : handle, status) : MPI_SUCCESS;
    return peek ? MPI_OWN(Request_get_status)(*handle, flag, status)
                : MPI_OWN(Test)(handle, flag, status);
}

static int completion_test_all(int count, MPI_Request handles[], int *flag, MPI_Status statuses[],
                               bool peek)
{
    if (!completion_is_ours() || !flag)
        return OWN_ALL(peek)(count, handles, flag, statuses);
    const census_t census = completion_poll(count, handles);
    if (census.running) {
        if (census.ended)
            progress_poll_mpi();
        *flag = false;
        return MPI_SUCCESS;
    }
    const int code = OWN_ALL(peek)(count, handles, flag, statuses);
    return code || *flag ? completion_add_all(code, count, handles, statuses, peek) : code;
}

static int completion_test_any(int count, MPI_Request handles[], int *index, int *flag,
                               MPI_Status *status, bool peek)
{
    const census_t census =
        completion_is_ours() && index && flag ? completion_poll(count, handles) : (census_t){0};
    if (census.ended) {
        MPI_Request *handle = &handles[census.first_ended];
        *index              = census.first_ended;
        *flag               = true;
        return completion_one(request_find_active(*handle), peek ? NULL : handle, status);
    }
    const int code = OWN_ANY(peek)(count, handles, index, flag, status);
    if (census.running && code == MPI_SUCCESS && *index == MPI_UNDEFINED)
        *flag = false;
    return code;
}

static int completion_test_some(int count, MPI_Request handles[], int *n_ended, int indices[],
                                MPI_Status statuses[], bool peek)
{
    const census_t census  = completion_is_ours() ? completion_poll(count, handles) : (census_t){0};
    const int      code    = OWN_SOME(peek)(count, handles, n_ended, indices, statuses);
    outcome_t      outcome = {code, statuses, false, MPI_COMM_NULL};

    if (!(census.running + census.ended) || (code && !completion_is_in_status(code)))
        return code;
    if (*n_ended == MPI_UNDEFINED)
        *n_ended = 0;
    for (int i = census.first_ended; census.ended && i < count; i++) {
        request_t *request = request_find_active(handles[i]);
        if (!request || !request_has_ended(request))
            continue;
        const int place = (*n_ended)++;
        indices[place]  = i;
        completion_note(&outcome, place, place,
                        request_conclude(request, peek ? NULL : &handles[i],
                                         completion_status(statuses, place), &outcome.comm));
    }
    return completion_return(&outcome);
}

static int entry_Test(MPI_Request *handle, int *flag, MPI_Status *status)
{
    return completion_test(handle, flag, status, false);
}

static int entry_Request_get_status(MPI_Request handle, int *flag, MPI_Status *status)
{
    return completion_test(&handle, flag, status, true);
}

static int entry_Testall(int count, MPI_Request handles[], int *flag, MPI_Status statuses[])
{
    return completion_test_all(count, handles, flag, statuses, false);
}

static int entry_Request_get_status_all(int count, MPI_Request handles[], int *flag,
                                        MPI_Status statuses[])
{
    return completion_test_all(count, handles, flag, statuses, true);
}

static int entry_Testany(int count, MPI_Request handles[], int *index, int *flag,
                         MPI_Status *status)
{
    return completion_test_any(count, handles, index, flag, status, false);
}

static int entry_Request_get_status_any(int count, MPI_Request handles[], int *index, int *flag,
                                        MPI_Status *status)
{
    return completion_test_any(count, handles, index, flag, status, true);
}

static int entry_Testsome(int count, MPI_Request handles[], int *n_ended, int indices[],
                          MPI_Status statuses[])
{
    return completion_test_some(count, handles, n_ended, indices, statuses, false);
}

static int entry_Request_get_status_some(int count, MPI_Request handles[], int *n_ended,
                                         int indices[], MPI_Status statuses[])
{
    return completion_test_some(count, handles, n_ended, indices, statuses, true);
}

/* ---- Waits ---- */

static int entry_Wait(MPI_Request *handle, MPI_Status *status)
{
    request_t *request = completion_is_ours() && handle ? request_find_active(*handle) : NULL;
    if (request) {
        request_wait(request);
        return completion_one(request, handle, status);
    }
    for (int ended; completion_is_ours(); progress_poll()) {
        const int code = MPI_OWN(Test)(handle, &ended, status);
        if (code != MPI_SUCCESS || ended)
            return code;
    }
    return MPI_OWN(Wait)(handle, status);
}

static int entry_Waitall(int count, MPI_Request handles[], MPI_Status statuses[])
{
    for (int ended; completion_is_ours(); progress_poll()) {
        const int code = MPI_OWN(Testall)(count, handles, &ended, statuses);
        if (code != MPI_SUCCESS || ended)
            return completion_add_all(code, count, handles, statuses, false);
    }
    return MPI_OWN(Waitall)(count, handles, statuses);
}

static int entry_Waitany(int count, MPI_Request handles[], int *index, MPI_Status *status)
{
    for (int ended = false; completion_is_ours();) {
        const int code = entry_Testany(count, handles, index, &ended, status);
        if (code != MPI_SUCCESS || ended)
            return code;
    }
    return MPI_OWN(Waitany)(count, handles, index, status);
}

static int entry_Waitsome(int count, MPI_Request handles[], int *n_ended, int indices[],
                          MPI_Status statuses[])
{
    while (completion_is_ours()) {
        const int code = entry_Testsome(count, handles, n_ended, indices, statuses);
        if (code != MPI_SUCCESS || *n_ended != 0)
            return code;
    }
    return MPI_OWN(Waitsome)(count, handles, n_ended, indices, statuses);
}

void completion_attach(void *entries[N_ENTRIES])
{
#define COMPLETION_ATTACH(name) entries[ENTRY_##name] = entry_##name;
    COMPLETION_ENTRIES(COMPLETION_ATTACH)
}
