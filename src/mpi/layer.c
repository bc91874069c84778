/* Opens the layer in MPI_Init, and closes it in MPI_Finalize. */
#include "mpi/layer.h"

#include "mpi/collectives.h"
#include "mpi/comm.h"
#include "mpi/completion.h"
#include "mpi/lineage.h"
#include "mpi/progress.h"
#include "mpi/request.h"
#include "mpi/summary.h"
#include "mpi/types.h"
#include "utils/launcher.h"

#include <ucc/api/tutti_mc.h>

#include <link.h>
#include <sched.h>

/* MPI_Init ends at about the same time on all ranks. */
#define LAYER_PATIENCE_SECONDS 20

layer_t          layer;
static ucc_lib_h layer_lib;

int layer_raise(MPI_Comm comm, int code)
{
    if (code != MPI_SUCCESS)
        PMPI_Comm_call_errhandler(comm == MPI_COMM_NULL ? MPI_COMM_WORLD : comm, code);
    return code;
}

int layer_error_class(int code)
{
    if (code != MPI_SUCCESS)
        PMPI_Error_class(code, &code);
    return code;
}

int layer_error(ucc_status_t status)
{
    switch (status) {
    case UCC_OK:
        return MPI_SUCCESS;
    case UCC_ERR_INVALID_PARAM:
        return MPI_ERR_ARG;
    case UCC_ERR_NO_MEMORY:
        return MPI_ERR_NO_MEM;
    default:
        return MPI_ERR_OTHER;
    }
}

/* ---- The context ---- */

static ucc_status_t layer_allgather(void *mine, void *all, size_t bytes, void *info, void **request)
{
    *request = info;
    return MPI_OWN(Allgather)(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, layer.world)
               ? UCC_ERR_IO_ERROR
               : UCC_OK;
}

static ucc_status_t layer_allgather_ended(void *request)
{
    (void)request;
    return UCC_OK;
}

static bool layer_all(bool mine)
{
    int all = mine;
    return !MPI_OWN(Allreduce)(MPI_IN_PLACE, &all, 1, MPI_INT, MPI_LAND, layer.world) && all;
}

/* progress.c has the one lock, so the library needs none. */
static ucc_context_config_h layer_configure(void)
{
    const ucc_lib_params_t params = {.mask        = UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCC_THREAD_SINGLE};
    ucc_lib_config_h       lib_config;
    ucc_context_config_h   config;

    if (ucc_lib_config_read("MPI", NULL, &lib_config) != UCC_OK)
        return NULL;
    const ucc_status_t status = ucc_init(&params, lib_config, &layer_lib);
    ucc_lib_config_release(lib_config);
    return status == UCC_OK && ucc_context_config_read(layer_lib, NULL, &config) == UCC_OK ? config
                                                                                           : NULL;
}

/* An MPI that takes GPU memory has loaded that GPU's runtime by now. The library would take memory
 * of a kind that it does not know for the host's. */
static int layer_find_foreign_gpu(struct dl_phdr_info *library, size_t size, void *unused)
{
    const char *name = library->dlpi_name;
    (void)size, (void)unused;
    return strstr(name, "/libamdhip64.") || strstr(name, "/libhsa-runtime64.") ||
           strstr(name, "/libze_loader.") ||
           (strstr(name, "/libcuda.") && !tutti_mc_for(UCC_MEMORY_TYPE_CUDA));
}

static void layer_disconnect(void)
{
    progress_stop();
    if (layer_lib)
        ucc_finalize(layer_lib);
    layer_lib     = NULL;
    layer.context = NULL;
}

static void layer_connect(void)
{
    const ucc_context_params_t params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB,
                                         .oob  = {layer_allgather, layer_allgather_ended,
                                                  layer_allgather_ended, &layer, layer.size,
                                                  layer.rank}};
    ucc_context_config_h       config = layer_configure();

    layer.foreign_gpu = !layer_all(!config || getenv(TUTTI_HOST_ONLY_VARIABLE) ||
                                   !dl_iterate_phdr(layer_find_foreign_gpu, NULL));
    const bool connected =
        !layer.foreign_gpu && layer_all(config) &&
        layer_all(ucc_context_create(layer_lib, &params, config, &layer.context) == UCC_OK &&
                  progress_start());
    if (config)
        ucc_context_config_release(config);
    if (!connected)
        layer_disconnect();
}

/* ---- MPI_Init and MPI_Finalize ---- */

/* A rank that runs without us never joins our calls. Nothing can be done for such a job, but to say
 * why it hangs. */
static void layer_meet(void)
{
    const double deadline = tutti_now() + LAYER_PATIENCE_SECONDS;
    MPI_Request  request;
    int          met = 0;

    MPI_OWN(Ibarrier)(MPI_COMM_WORLD, &request);
    while (MPI_OWN(Test)(&request, &met, MPI_STATUS_IGNORE) == MPI_SUCCESS && !met &&
           tutti_now() < deadline)
        sched_yield();
    if (!met)
        tutti_log(TUTTI_LOG_WARN,
                  "MPI_Init has waited %d s for other ranks: does each of them run under tutti?",
                  LAYER_PATIENCE_SECONDS);
    MPI_OWN(Wait)(&request, MPI_STATUS_IGNORE);
}

/* MPI_Finalize first deletes the attributes of MPI_COMM_SELF, and ours last, as it is the oldest.
 * So the program's own callbacks may still call collectives. */
static int layer_close(MPI_Comm comm, int key, void *value, void *state)
{
    (void)comm, (void)key, (void)value, (void)state;
    summary_report(); /* It waits for all ranks, so that none leaves while a peer needs it. */
    layer.open = false;
    comm_close();
    lineage_close();
    request_close();
    layer_disconnect();
    return PMPI_Comm_free(&layer.world);
}

/* An error in these MPI calls ends the job, since the program has had no chance to set a handler.
 */
static void layer_open(void)
{
    int key;
    tutti_launcher_note();
    layer_meet();
    PMPI_Comm_dup(MPI_COMM_WORLD, &layer.world);
    PMPI_Comm_set_errhandler(layer.world, MPI_ERRORS_RETURN);
    PMPI_Comm_rank(layer.world, &layer.rank);
    PMPI_Comm_size(layer.world, &layer.size);
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, layer_close, &key, NULL);
    PMPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    PMPI_Comm_free_keyval(&key);
    summary_open();
    types_open();
    request_open();
    if (layer.size > 1)
        layer_connect();
    layer.open = true;
    lineage_open();
    comm_open();
}

static int entry_Init(int *argc, char ***argv)
{
    const int code = MPI_OWN(Init)(argc, argv);
    if (code == MPI_SUCCESS && !layer.open)
        layer_open();
    return code;
}

static int entry_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    const int code = MPI_OWN(Init_thread)(argc, argv, required, provided);
    if (code == MPI_SUCCESS && !layer.open)
        layer_open();
    return code;
}

TUTTI_EXPORT entries_attach_fn tutti_mpi_attach;

void *const *tutti_mpi_attach(void *const own[N_ENTRIES])
{
    static void *entries[N_ENTRIES] = {
        [ENTRY_Init] = entry_Init, [ENTRY_Init_thread] = entry_Init_thread};
    layer.own = own;
    collectives_attach(entries);
    lineage_attach(entries);
    request_attach(entries);
    completion_attach(entries);
    return entries;
}
