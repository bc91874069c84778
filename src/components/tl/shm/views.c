/* A reader opens a peer's descriptor under /proc, so the owner has nothing to send or to remember.
 * That takes one pid namespace and the kernel's leave to inspect the peer, which Yama does not
 * restrict. Each member tries it on the next. If that works all round the ring, all have the same
 * rights. */
#include "components/tl/shm/views.h"

#include "utils/files.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define VIEWS_SWEEP_SECONDS 1.0
#define VIEWS_PATH_BYTES    40

typedef struct shm_view {
    struct shm_view   *next;
    tutti_file_place_t file;
    char              *base;
    size_t             bytes;
} shm_view_t;

/* 0 if we may not inspect that process. */
static uint64_t views_pid_namespace(const char *path)
{
    struct stat link;
    return stat(path, &link) == 0 ? link.st_ino : 0;
}

void shm_views_post(shm_team_t *team)
{
    shm_context_t *context = team->context;
    shm_block_t   *block   = &team->blocks[team->rank];
    if (!context->pid) {
        char self[16]  = "";
        context->pid   = getpid();
        const bool own = readlink("/proc/self", self, sizeof(self) - 1) > 0 &&
                         strtol(self, NULL, 10) == context->pid; /* Else /proc is another's. */
        context->pid_namespace = own ? views_pid_namespace("/proc/self/ns/pid") : 0;
    }
    block->pid           = context->pid;
    block->pid_namespace = context->pid_namespace;
    block->address       = (uintptr_t)block;
}

void shm_views_probe(shm_team_t *team)
{
    shm_context_t     *context = team->context;
    shm_block_t       *block   = &team->blocks[team->rank];
    const shm_block_t *next    = &team->blocks[(team->rank + 1) % team->size];
    char               path[VIEWS_PATH_BYTES];
    if (block->reach != SHM_REACH_UNKNOWN)
        return;
    bool works = block->pid_namespace && next->pid_namespace == block->pid_namespace;
    if (works && context->reached_pid != next->pid) {
        snprintf(path, sizeof(path), "/proc/%d/ns/pid", next->pid);
        works                = views_pid_namespace(path) == block->pid_namespace;
        context->reached_pid = works ? next->pid : 0;
    }
    __atomic_store_n(&block->reach, works ? SHM_REACH_WORKS : SHM_REACH_FAILS, __ATOMIC_RELAXED);
}

bool shm_views_work(shm_team_t *team)
{
    for (; team->reached < team->size; team->reached++) {
        const shm_reach_t reach =
            __atomic_load_n(&team->blocks[team->reached].reach, __ATOMIC_RELAXED);
        if (reach == SHM_REACH_WORKS)
            continue;
        if (reach == SHM_REACH_FAILS && !team->told_reach) {
            tutti_log(TUTTI_LOG_INFO,
                      "mappable buffers are copied: rank %u cannot see the next rank under /proc",
                      team->reached);
            team->told_reach = true;
        }
        return false;
    }
    return true;
}

static const char *views_path(const shm_team_t *team, uint32_t rank, int fd,
                              char path[VIEWS_PATH_BYTES])
{
    snprintf(path, VIEWS_PATH_BYTES, "/proc/%d/fd/%d", team->blocks[rank].pid, fd);
    return path;
}

static void views_drop(shm_view_t **link)
{
    shm_view_t *view = *link;
    *link            = view->next;
    munmap(view->base, view->bytes);
    free(view);
}

static void views_drop_closed(shm_team_t *team, uint32_t rank)
{
    for (shm_view_t **link = &team->views[rank]; *link;) {
        const tutti_file_place_t *place = &(*link)->file;
        char                      path[VIEWS_PATH_BYTES];
        struct stat               file;
        if (stat(views_path(team, rank, place->fd, path), &file) == 0 &&
            tutti_file_is(&file, place->inode, place->device))
            link = &(*link)->next;
        else
            views_drop(link);
    }
}

/* It maps the whole file. One that has grown since is mapped once more. */
static shm_view_t *views_add(shm_team_t *team, uint32_t rank, const tutti_file_place_t *place)
{
    char        path[VIEWS_PATH_BYTES];
    struct stat file;
    if (!team->views) {
        if (!(team->views = calloc(team->size, sizeof(shm_view_t *))))
            return NULL;
        LIST_INSERT_HEAD(&team->context->viewers, team, viewer_entry);
    }
    views_drop_closed(team, rank);
    errno = ENOENT;
    const int fd =
        tutti_file_open(views_path(team, rank, place->fd, path), place->inode, place->device);
    shm_view_t *view = fd >= 0 && fstat(fd, &file) == 0 ? malloc(sizeof(*view)) : NULL;
    if (view) {
        *view = (shm_view_t){team->views[rank], *place,
                             mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_SHARED, fd, 0),
                             (size_t)file.st_size};
        if (view->base != MAP_FAILED) {
            madvise(view->base, view->bytes, MADV_DONTFORK);
            madvise(view->base, view->bytes, MADV_DONTDUMP);
            team->views[rank] = view;
        } else {
            free(view);
            view = NULL;
        }
    }
    if (fd >= 0)
        close(fd);
    return view;
}

static bool views_cover(const shm_view_t *view, const tutti_file_place_t *place, uint64_t at,
                        size_t bytes)
{
    return view->file.inode == place->inode && view->file.device == place->device &&
           at <= view->bytes && bytes <= view->bytes - at;
}

ucc_status_t shm_view(shm_team_t *team, uint32_t rank, const tutti_file_place_t *place,
                      uint64_t offset, size_t bytes, const char **address)
{
    const uint64_t    at   = place->offset + offset;
    const shm_view_t *view = team->views ? team->views[rank] : NULL;
    while (view && !views_cover(view, place, at, bytes))
        view = view->next;
    if (TUTTI_UNLIKELY(!view)) {
        ucc_team_h core = team->params->team;
        /* A descriptor is gone once its owner has died or given the call up, as the core finds. */
        if (!(view = views_add(team, rank, place)))
            return errno == ENOENT || errno == ESRCH ||
                           !tutti_peer_alive(tutti_team_peer(team->params, rank))
                       ? UCC_INPROGRESS
                       : tutti_team_error(core, UCC_ERR_NO_RESOURCE,
                                          "cannot map rank %u's buffer: %s",
                                          tutti_job_rank(core, rank), strerror(errno));
        if (!views_cover(view, place, at, bytes))
            return tutti_team_error(core, UCC_ERR_INVALID_PARAM,
                                    "rank %u's buffer reaches past the end of its file",
                                    tutti_job_rank(core, rank));
    }
    *address = view->base + at;
    return UCC_OK;
}

void shm_views_sweep(shm_context_t *context)
{
    shm_team_t  *team;
    const double now = tutti_now();
    if (now < context->sweep_at)
        return;
    context->sweep_at = now + VIEWS_SWEEP_SECONDS;
    LIST_FOREACH (team, &context->viewers, viewer_entry) {
        for (uint32_t rank = 0; rank < team->size; rank++)
            views_drop_closed(team, rank);
    }
}

void shm_views_free(shm_team_t *team)
{
    if (!team->views)
        return;
    for (uint32_t rank = 0; rank < team->size; rank++) {
        while (team->views[rank])
            views_drop(&team->views[rank]);
    }
    LIST_REMOVE(team, viewer_entry);
    free(team->views);
}
