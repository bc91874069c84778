#include "components/tl/ucp/host.h"

#include "utils/loader.h"

#include <ucc/api/tutti_mc.h>
#include <ucs/config/global_opts.h>
#include <uct/api/uct.h>

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static pthread_mutex_t host_lock = PTHREAD_MUTEX_INITIALIZER; /* Guards what follows. */
static enum { HOST_NO_MODULES, HOST_ALL_BUT_CUDA, HOST_ALL_MODULES } host_loaded;

static bool host_runs_cuda(void)
{
    const tutti_mc_t *cuda = tutti_mc_for(UCC_MEMORY_TYPE_CUDA);
    return cuda && !(cuda->dormant && cuda->dormant());
}

/* UCX's module "cuda" calls cuInit as it loads, and "gda" links it. */
static void host_load_all_but_cuda(void)
{
    uct_component_h *components;
    unsigned         count;
    if (ucs_global_opts_set_value("MODULES", "^cuda,gda") != UCS_OK)
        return;
    if (uct_query_components(&components, &count) == UCS_OK) /* The first query loads them. */
        uct_release_component_list(components);
    ucs_global_opts_set_value("MODULES", "all");
}

/* UCX looks for modules only once. This one adds its transports to UCX's list as it loads. */
static void host_load_cuda(void)
{
    Dl_info uct;
    char    path[PATH_MAX];
    if (!dladdr((const void *)uct_query_components, &uct) || !strrchr(uct.dli_fname, '/'))
        return;
    snprintf(path, sizeof(path), "%.*s/ucx/libuct_cuda.so.0",
             (int)(strrchr(uct.dli_fname, '/') - uct.dli_fname), uct.dli_fname);
    if (!dlopen(path, RTLD_LAZY))
        tutti_log(TUTTI_LOG_DEBUG, "UCX stays without CUDA: %s", dlerror());
}

/* A UCX that the program has loaded is its own to set up. */
void host_load_modules(void)
{
    pthread_mutex_lock(&host_lock);
    if (host_loaded == HOST_NO_MODULES && !host_runs_cuda() && !getenv("UCX_MODULES") &&
        tutti_loaded_since(&host_lock, (const void *)uct_query_components)) {
        host_load_all_but_cuda();
        host_loaded = HOST_ALL_BUT_CUDA;
    } else if (host_loaded != HOST_ALL_BUT_CUDA) {
        host_loaded = HOST_ALL_MODULES;
    } else if (host_runs_cuda()) {
        host_load_cuda();
        host_loaded = HOST_ALL_MODULES;
    }
    pthread_mutex_unlock(&host_lock);
}

void host_block_signals(sigset_t *old)
{
    static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS};
    sigset_t         blocked;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof(faults) / sizeof(*faults); i++)
        sigdelset(&blocked, faults[i]); /* Blocked, they would bypass the program's handlers. */
    pthread_sigmask(SIG_BLOCK, &blocked, old);
}
