/* The MPI functions of the library that `tutti` preloads.
 *
 * It cannot know which MPI a command will load, and each has handles of its own. So it includes no
 * mpi.h: the first call finds the process's MPI and loads the layer that was built for its ABI, and
 * each function is a jump through a table. It has the PMPI_ names too, which Fortran's bindings and
 * profiling tools call. */
#include "mpi/entries.h"
#include "mpi/notice.h"
#include "utils/macros.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each argument of these functions is an integer or a pointer, and none has more than 11. */
#define WORDS                                                                                  \
    uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f, uintptr_t g, \
        uintptr_t h, uintptr_t i, uintptr_t j, uintptr_t k
#define PASS_WORDS a, b, c, d, e, f, g, h, i, j, k
typedef int preload_fn(WORDS);

/* MPI_MAX_LIBRARY_VERSION_STRING is no larger in any ABI. */
#define PRELOAD_VERSION_BYTES 8192

#define PRELOAD_NAME(name) #name,
static const char *const preload_names[N_ENTRIES] = {ALL_ENTRIES(PRELOAD_NAME)};

/* Where each MPI_ name leads, and each PMPI_ name. Until it is bound, that is to its `first_`. */
static preload_fn *preload_plain[N_ENTRIES], *preload_profiled[N_ENTRIES];
static bool        preload_bound[N_ENTRIES];

static void *preload_symbol(void *library, const char *prefix, const char *name)
{
    char full[64];
    snprintf(full, sizeof(full), "%s%s", prefix, name);
    return dlsym(library, full);
}

/* Opens the loaded library that defines `symbol`, though it may be a plugin's and not global. */
static void *preload_open_owner(const char *symbol)
{
    struct link_map *object;
    Dl_info          owner;
    void            *program = dlopen(NULL, RTLD_LAZY);
    void            *address = dlsym(program, symbol);

    dlinfo(program, RTLD_DI_LINKMAP, &object);
    while (!address && (object = object->l_next)) {
        void *library = dlopen(object->l_name, RTLD_LAZY | RTLD_NOLOAD);
        if (library) {
            address = dlsym(library, symbol);
            dlclose(library);
        }
    }
    if (!address || !dladdr(address, &owner))
        return NULL;
    return dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
}

static const char *preload_abi(void *mpi)
{
    static char version[PRELOAD_VERSION_BYTES];
    int (*abi_version)(int *, int *)      = dlsym(mpi, "PMPI_Abi_get_version");
    int (*library_version)(char *, int *) = dlsym(mpi, "PMPI_Get_library_version");
    int major                             = -1, minor, length;

    if (abi_version && abi_version(&major, &minor) == 0 && major > 0)
        return major == 1 ? "mpi5" : NULL;
    if (dlsym(mpi, "ompi_mpi_comm_world"))
        return "openmpi";
    if (library_version && library_version(version, &length) == 0 &&
        (strstr(version, "MPICH") || strstr(version, "Intel(R) MPI")))
        return "mpich";
    return NULL;
}

/* Returns the layer's functions, or NULL once it has said why there are none. */
static void *const *preload_layer(void *mpi, void *const own[N_ENTRIES])
{
    const char *abi = preload_abi(mpi);
    char        path[PATH_MAX];
    Dl_info     self;

    if (!abi) {
        notice_give("this MPI has none of the ABIs of Open MPI, MPICH and the MPI-5 standard");
        return NULL;
    }
    dladdr(preload_names, &self);
    snprintf(path, sizeof(path), "%.*s/libtutti_mpi_%s.so",
             (int)(strrchr(self.dli_fname, '/') - self.dli_fname), self.dli_fname, abi);
    void *layer = dlopen(path, RTLD_NOW);
    if (!layer) {
        notice_give("build Tutti with this MPI's mpicc on PATH: %s", dlerror());
        return NULL;
    }
    notice_suspect("the program uses MPI without MPI_Init, as with sessions");
    return ((entries_attach_fn *)dlsym(layer, ENTRIES_ATTACH))(own);
}

static void preload_bind(void)
{
    static void *own[N_ENTRIES];
    /* A serial program's stand-in for MPI has no profiling interface. */
    void *mpi = preload_open_owner("PMPI_Comm_rank");
    if (!mpi && !(mpi = preload_open_owner("MPI_Comm_rank")))
        return;
    for (int entry = 0; entry < N_ENTRIES; entry++) {
        /* Open MPI 4 has the persistent collectives as an extension. */
        static const char *const prefixes[] = {"PMPI_", "PMPIX_", "MPI_"};
        for (int i = 0; i < 3 && !own[entry]; i++)
            own[entry] = preload_symbol(mpi, prefixes[i], preload_names[entry]);
    }
    void *const *layer = preload_layer(mpi, own);
    for (int entry = 0; entry < N_ENTRIES; entry++) {
        void *target = layer ? layer[entry] : own[entry];
        if (!(preload_bound[entry] = target))
            continue;
        /* A profiling tool that the program links keeps its place. It calls the PMPI_ name. */
        void *tool = preload_symbol(RTLD_NEXT, "MPI_", preload_names[entry]);
        if (!tool || tool == preload_symbol(mpi, "MPI_", preload_names[entry]))
            tool = target;
        TUTTI_RELEASE(preload_profiled[entry], target);
        TUTTI_RELEASE(preload_plain[entry], tool);
    }
}

/* Only a program that has taken one of our names for its MPI's can call a function that is missing.
 * Without us, the loader would have ended it in the same way. */
TUTTI_COLD static int preload_first_call(WORDS, preload_fn **table, entry_t entry)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, preload_bind);
    if (preload_bound[entry])
        return table[entry](PASS_WORDS);
    fprintf(stderr, "tutti: the program calls MPI_%s, which no library of it has\n",
            preload_names[entry]);
    exit(127);
}

#define PRELOAD_JUMP(symbol, table, entry)                          \
    __attribute__((visibility("default"))) preload_fn symbol;       \
    int                                               symbol(WORDS) \
    {                                                               \
        return table[entry](PASS_WORDS);                            \
    }                                                               \
    static int first_##symbol(WORDS)                                \
    {                                                               \
        return preload_first_call(PASS_WORDS, table, entry);        \
    }
#define PRELOAD_ENTRY(name)                               \
    PRELOAD_JUMP(MPI_##name, preload_plain, ENTRY_##name) \
    PRELOAD_JUMP(PMPI_##name, preload_profiled, ENTRY_##name)
ALL_ENTRIES(PRELOAD_ENTRY)

#define PRELOAD_FIRST_PLAIN(name)    first_MPI_##name,
#define PRELOAD_FIRST_PROFILED(name) first_PMPI_##name,
static preload_fn *preload_plain[N_ENTRIES]    = {ALL_ENTRIES(PRELOAD_FIRST_PLAIN)};
static preload_fn *preload_profiled[N_ENTRIES] = {ALL_ENTRIES(PRELOAD_FIRST_PROFILED)};
