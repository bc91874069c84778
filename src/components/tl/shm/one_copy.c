/* Two copies through a window win where the ranks overlap them, and where a core reads its
 * neighbour's cache faster than memory. A Skylake server's core does not. There one copy wins in
 * the long calls that keep every core busy. */
#include "components/tl/shm/one_copy.h"

#include "components/tl/shm/views.h"

#include <errno.h>
#include <sys/uio.h>

#define ONE_COPY_BYTES ((size_t)1 << 20)

bool shm_one_copy_is_wanted(shm_one_copy_t setting)
{
#ifdef __x86_64__
    if (setting == SHM_ONE_COPY_AUTO)
        return __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake");
#endif
    return setting == SHM_ONE_COPY_ALWAYS;
}

bool shm_one_copy_read(const shm_team_t *team, uint32_t rank, uint64_t address, size_t bytes,
                       void *to)
{
    const struct iovec ours = {to, bytes};
    const struct iovec its  = {(void *)address, bytes}; // NOLINT(performance-no-int-to-ptr)
    errno                   = EFAULT;                   /* Where only a part is mapped. */
    return process_vm_readv(team->blocks[rank].pid, &ours, 1, &its, 1, 0) == (ssize_t)bytes;
}

/* The kernel asks for the right to trace the peer, which Yama or a container may deny, and a
 * process may give up at any time. So in each call every rank tries the next one, and also its own
 * input, which may be a device's memory. That costs 1% of the shortest such call. */
bool shm_one_copy_suits(shm_team_t *team, const tutti_call_t *call)
{
    const uint32_t next = (team->rank + 1) % team->size;
    char           byte;
    if (!team->one_copy || !(call->type & (UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLTOALL)) ||
        call->bytes < ONE_COPY_BYTES || call->size >= SHM_LARGE_RANKS ||
        call->src.mem_type != UCC_MEMORY_TYPE_HOST || call->dst.mem_type != UCC_MEMORY_TYPE_HOST ||
        !shm_views_work(team))
        return false;
    team->one_copy = shm_one_copy_read(team, next, team->blocks[next].address, 1, &byte);
    return team->one_copy &&
           shm_one_copy_read(team, team->rank, (uintptr_t)call->src.base, 1, &byte);
}
