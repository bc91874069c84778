#include "core/wireup/descriptors.h"

#include "core/wireup/members.h"

#include <dirent.h>
#include <errno.h>
#include <sys/resource.h>

/* For a context's own sockets, segments and UCX workers. */
#define DESCRIPTORS_OF_CONTEXT 128

static pthread_mutex_t descriptors_lock = PTHREAD_MUTEX_INITIALIZER;
static size_t          descriptors_reserved; /* By all contexts. */

static rlim_t descriptors_open(const struct rlimit *limit)
{
    DIR   *directory = opendir("/proc/self/fd");
    rlim_t entries   = 0;
    if (!directory)
        return errno == EMFILE ? limit->rlim_cur : 0;
    while (readdir(directory))
        entries++;
    closedir(directory);
    return entries - 3; /* ".", ".." and the directory's own. */
}

/* What the transports that have yet to connect to the peer will take for that. */
static size_t descriptors_to_connect(const tutti_proc_t *proc)
{
    size_t count = 0;
    for (unsigned i = 0; i < proc->context->n_transports && proc != proc->context->self; i++) {
        const tutti_tl_attr_t *attr = &proc->context->transports[i].attr;
        if (proc->views[i].entry && !proc->views[i].peer.state)
            count += proc->local ? attr->near_descriptors : attr->far_descriptors;
    }
    return count;
}

/* The same for a remote member that is no peer yet. */
static size_t descriptors_to_reach(ucc_context_h context)
{
    size_t count = 0;
    for (unsigned i = 0; i < context->n_transports; i++)
        count += context->transports[i].attr.far_descriptors;
    return count;
}

void tutti_descriptors_reserve(ucc_context_h context)
{
    size_t                   wanted = DESCRIPTORS_OF_CONTEXT;
    const tutti_proc_t      *proc;
    const tutti_directory_t *directory;
    struct rlimit            limit;

    LIST_FOREACH (directory, &context->directories, entry)
        wanted =
            MAX(wanted, DESCRIPTORS_OF_CONTEXT + directory->size * descriptors_to_reach(context));
    for (proc = SLIST_FIRST(&context->remote); proc; proc = SLIST_NEXT(proc, entry))
        wanted += descriptors_to_connect(proc);
    for (proc = SLIST_FIRST(&context->local); proc; proc = SLIST_NEXT(proc, entry))
        wanted += descriptors_to_connect(proc) + !proc->met; /* Its greeting brings one. */
    if (wanted <= context->descriptors)
        return;

    pthread_mutex_lock(&descriptors_lock);
    descriptors_reserved += wanted - context->descriptors;
    context->descriptors = wanted;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        const rlim_t needed = MIN(descriptors_open(&limit) + descriptors_reserved, limit.rlim_max);
        if (needed > limit.rlim_cur &&
            setrlimit(RLIMIT_NOFILE, &(struct rlimit){needed, limit.rlim_max}) == 0)
            tutti_log(TUTTI_LOG_INFO, "raised the limit on open files from %lu to %lu",
                      limit.rlim_cur, needed);
    }
    pthread_mutex_unlock(&descriptors_lock);
}

void tutti_descriptors_release(ucc_context_h context)
{
    pthread_mutex_lock(&descriptors_lock);
    descriptors_reserved -= context->descriptors;
    pthread_mutex_unlock(&descriptors_lock);
}

ucc_status_t tutti_descriptors_check(ucc_team_h team)
{
    struct rlimit limit;
    rlim_t        needed = 0;
    for (uint32_t rank = 0; rank < team->size; rank++)
        needed += team->members[rank].proc ? descriptors_to_connect(team->members[rank].proc)
                                           : descriptors_to_reach(team->context);
    if (!needed || getrlimit(RLIMIT_NOFILE, &limit) < 0 ||
        (needed += descriptors_open(&limit)) <= limit.rlim_cur)
        return UCC_OK;
    return tutti_fail(UCC_ERR_NO_RESOURCE,
                      "a team of %u may need %lu open files, but their limit is %lu "
                      "(RLIMIT_NOFILE): raise ulimit -n",
                      team->size, needed, limit.rlim_cur);
}
