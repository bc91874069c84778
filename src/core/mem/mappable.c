/* tutti_mem_alloc cuts its blocks from a few large, sparse memfds, so that many blocks take few
 * descriptors, and a peer maps them all at once. */
#include "core/mem/mappable.h"

#include "utils/files.h"
#include "utils/macros.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define MAPPABLE_CHUNK_BYTES ((size_t)256 << 20)

typedef struct mappable_block {
    struct mappable_block *next; /* In the order of their offsets. */
    size_t                 offset, bytes;
} mappable_block_t;

typedef struct mappable_range {
    LIST_ENTRY(mappable_range) entry;
    char              *base;
    size_t             bytes;
    tutti_file_place_t place; /* Of `base`. Its `fd` is -1 where a fork has made it private. */
    uint64_t           key;   /* 0 for a chunk of our own. */
    mappable_block_t  *blocks;
} mappable_range_t;

static pthread_mutex_t mappable_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, mappable_range) mappable_ranges;
static unsigned mappable_count; /* Read without the lock, so that other memory costs one load. */

static void mappable_take_lock(void)
{
    pthread_mutex_lock(&mappable_lock);
}

static void mappable_give_lock(void)
{
    pthread_mutex_unlock(&mappable_lock);
}

/* What a child writes or frees must not reach its parent. If the kernel refuses a private mapping,
 * the child loses access. */
static void mappable_after_fork(void)
{
    mappable_range_t *range;
    LIST_FOREACH (range, &mappable_ranges, entry) {
        if (range->key || range->place.fd < 0)
            continue;
        if (mmap(range->base, range->bytes, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, range->place.fd, 0) == MAP_FAILED)
            mprotect(range->base, range->bytes, PROT_NONE);
        close(range->place.fd);
        range->place.fd = -1;
    }
    mappable_give_lock();
}

static void mappable_watch_forks(void)
{
    pthread_atfork(mappable_take_lock, mappable_give_lock, mappable_after_fork);
}

static void mappable_enter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, mappable_watch_forks);
    mappable_take_lock();
}

static mappable_range_t *mappable_insert(void *base, size_t bytes, int fd, uint64_t offset)
{
    struct stat       file;
    mappable_range_t *range = fstat(fd, &file) == 0 ? malloc(sizeof(*range)) : NULL;
    if (!range)
        return NULL;
    *range = (mappable_range_t){
        .base = base, .bytes = bytes, .place = {file.st_ino, offset, (uint32_t)file.st_dev, fd}};
    LIST_INSERT_HEAD(&mappable_ranges, range, entry);
    TUTTI_RELEASE(mappable_count, mappable_count + 1);
    return range;
}

static void mappable_erase(mappable_range_t *range)
{
    LIST_REMOVE(range, entry);
    TUTTI_RELEASE(mappable_count, mappable_count - 1);
    if (!range->key)
        munmap(range->base, range->bytes);
    if (range->place.fd >= 0)
        close(range->place.fd);
    free(range);
}

static bool mappable_holds(const mappable_range_t *range, const void *address, size_t bytes)
{
    const size_t offset = (uintptr_t)address - (uintptr_t)range->base;
    return offset < range->bytes && bytes <= range->bytes - offset;
}

static mappable_range_t *mappable_chunk_at(const void *address)
{
    mappable_range_t *range;
    LIST_FOREACH (range, &mappable_ranges, entry) {
        if (!range->key && mappable_holds(range, address, 1))
            break;
    }
    return range;
}

bool tutti_mappable_find(const void *address, size_t bytes, tutti_file_place_t *place)
{
    const mappable_range_t *range;
    if (!TUTTI_ACQUIRE(mappable_count))
        return false;
    *place = (tutti_file_place_t){.fd = -1};
    if (!bytes)
        return true;
    mappable_take_lock();
    LIST_FOREACH (range, &mappable_ranges, entry) {
        if (range->place.fd >= 0 && mappable_holds(range, address, bytes)) {
            *place = range->place;
            place->offset += (size_t)((const char *)address - range->base);
            break;
        }
    }
    mappable_give_lock();
    return range;
}

/* ---- Our own blocks ---- */

static mappable_range_t *mappable_chunk_create(size_t bytes)
{
    const int         fd    = memfd_create("tutti-mappable", MFD_CLOEXEC);
    void             *base  = MAP_FAILED;
    mappable_range_t *chunk = NULL;
    if (fd >= 0 && fchmod(fd, S_IRUSR | S_IWUSR) == 0 && ftruncate(fd, (off_t)bytes) == 0)
        base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base != MAP_FAILED && !(chunk = mappable_insert(base, bytes, fd, 0)))
        munmap(base, bytes);
    if (!chunk && fd >= 0)
        close(fd);
    return chunk;
}

/* Links the block into the chunk's first gap that is large enough. */
static bool mappable_fit(mappable_range_t *chunk, mappable_block_t *block)
{
    block->offset = 0;
    for (mappable_block_t **link = &chunk->blocks;; link = &(*link)->next) {
        if ((*link ? (*link)->offset : chunk->bytes) - block->offset >= block->bytes) {
            block->next = *link;
            *link       = block;
            return true;
        }
        if (!*link)
            return false;
        block->offset = (*link)->offset + (*link)->bytes;
    }
}

/* The hole frees its pages even while peers have the chunk mapped. */
static bool mappable_release(const void *address)
{
    mappable_range_t  *chunk = mappable_chunk_at(address);
    mappable_block_t **link  = chunk ? &chunk->blocks : NULL;
    while (link && *link && chunk->base + (*link)->offset != address)
        link = &(*link)->next;
    if (!link || !*link)
        return false;
    mappable_block_t *block = *link;
    *link                   = block->next;
    madvise(chunk->base + block->offset, block->bytes,
            chunk->place.fd >= 0 ? MADV_REMOVE : MADV_DONTNEED);
    free(block);
    if (!chunk->blocks)
        mappable_erase(chunk);
    return true;
}

ucc_status_t tutti_mem_alloc(size_t bytes, void **address)
{
    struct sysinfo machine;
    if (!address)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "tutti_mem_alloc: `address` is NULL");
    *address = NULL;
    /* The kernel would grant pages until it has to kill a process. */
    if (sysinfo(&machine) == 0 && bytes / machine.mem_unit > machine.totalram + machine.totalswap)
        return tutti_fail(UCC_ERR_NO_MEMORY,
                          "tutti_mem_alloc: %zu bytes are more than this machine has", bytes);
    mappable_block_t *block = malloc(sizeof(*block));
    if (!block)
        return tutti_fail(UCC_ERR_NO_MEMORY, "tutti_mem_alloc: out of memory");
    block->bytes = roundup(MAX(bytes, 1), (size_t)getpagesize());

    mappable_range_t *chunk;
    ucc_status_t      status = UCC_OK;
    mappable_enter();
    LIST_FOREACH (chunk, &mappable_ranges, entry) {
        if (!chunk->key && chunk->place.fd >= 0 && mappable_fit(chunk, block))
            break;
    }
    if (!chunk && (chunk = mappable_chunk_create(MAX(block->bytes, MAPPABLE_CHUNK_BYTES))))
        mappable_fit(chunk, block);
    mappable_give_lock();
    /* Reserving the pages fails now, where touching them would raise SIGBUS later. */
    if (chunk && fallocate(chunk->place.fd, 0, (off_t)block->offset, (off_t)block->bytes) == 0) {
        *address = chunk->base + block->offset;
        return UCC_OK;
    }
    status = tutti_fail(UCC_ERR_NO_MEMORY, "tutti_mem_alloc: cannot reserve %zu bytes: %m", bytes);
    if (chunk)
        tutti_mem_free(chunk->base + block->offset);
    else
        free(block);
    return status;
}

ucc_status_t tutti_mem_free(void *address)
{
    mappable_enter();
    const bool known = !address || mappable_release(address);
    mappable_give_lock();
    return known ? UCC_OK
                 : tutti_fail(UCC_ERR_INVALID_PARAM,
                              "tutti_mem_free: %p is no block from tutti_mem_alloc", address);
}

/* ---- The caller's own shared mappings ---- */

/* A memfd or an unlinked file has no path, but the caller may still hold a descriptor of it. */
static int mappable_open(const char *path, uint64_t inode, uint32_t device)
{
    int  fd          = tutti_file_open(path, inode, device);
    DIR *descriptors = fd < 0 ? opendir("/proc/self/fd") : NULL;
    for (const struct dirent *entry; descriptors && fd < 0 && (entry = readdir(descriptors));) {
        char link[sizeof("/proc/self/fd/") + sizeof(entry->d_name)];
        snprintf(link, sizeof(link), "/proc/self/fd/%s", entry->d_name);
        fd = tutti_file_open(link, inode, device);
    }
    if (descriptors)
        closedir(descriptors);
    return fd;
}

/* Opens the file under the range, or returns -1. The kernel may list one mapping as several. */
static int mappable_open_under(uintptr_t first, size_t bytes, uint64_t *offset)
{
    FILE     *maps = fopen("/proc/self/maps", "re");
    char     *line = NULL;
    size_t    room = 0;
    uintptr_t next = first;
    uint64_t  file = 0;
    dev_t     disk = 0;
    int       fd   = -1;

    while (maps && next - first < bytes && getline(&line, &room, maps) > 0) {
        uintptr_t start, end;
        uint64_t  at, inode;
        unsigned  high, low;
        char      mode[5];
        int       path            = 0;
        line[strcspn(line, "\n")] = '\0';
        /* NOLINTNEXTLINE(cert-err34-c): the kernel writes these numbers. */
        if (sscanf(line, "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNx64 " %x:%x %" SCNu64 " %n", &start,
                   &end, mode, &at, &high, &low, &inode, &path) != 7 ||
            end <= next)
            continue;
        if (start > next || mode[3] != 's')
            break;
        if (next == first) {
            *offset = at + (first - start);
            fd = mappable_open(line + path, file = inode, (uint32_t)(disk = makedev(high, low)));
        } else if (inode != file || makedev(high, low) != disk || at != *offset + (next - first)) {
            break;
        }
        next = end;
    }
    free(line);
    if (maps)
        fclose(maps);
    if (next - first >= bytes || fd < 0)
        return fd;
    close(fd);
    return -1;
}

uint64_t tutti_mappable_add(void *address, size_t bytes)
{
    uint64_t offset = 0, key = 0;
    if (!bytes || getrandom(&key, sizeof(key), 0) != sizeof(key))
        return 0;
    /* A block of our own is mappable only until it is freed, whatever becomes of a handle. */
    mappable_enter();
    const int fd =
        mappable_chunk_at(address) ? -1 : mappable_open_under((uintptr_t)address, bytes, &offset);
    mappable_range_t *range = fd < 0 ? NULL : mappable_insert(address, bytes, fd, offset);
    if (range)
        range->key = key |= 1;
    else if (fd >= 0)
        close(fd);
    mappable_give_lock();
    return range ? key : 0;
}

void tutti_mappable_remove(uint64_t key)
{
    mappable_range_t *range;
    mappable_enter();
    LIST_FOREACH (range, &mappable_ranges, entry) {
        if (key && range->key == key)
            break;
    }
    if (range)
        mappable_erase(range);
    mappable_give_lock();
}
