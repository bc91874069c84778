/* Shared memory without a name, on memfds. */
#include "core/wireup/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

ucc_status_t tutti_segment_create(tutti_segment_t *segment, size_t bytes, int *fd)
{
    ucc_status_t status;
    if ((*fd = memfd_create("tutti", MFD_CLOEXEC)) < 0)
        return tutti_unusable("cannot create shared memory: %m");
    /* Reserving the pages fails now, where touching them would raise SIGBUS later. */
    if (fchmod(*fd, S_IRUSR | S_IWUSR) < 0 || fallocate(*fd, 0, 0, (off_t)bytes) < 0)
        status = tutti_unusable("cannot reserve %zu shared bytes: %m", bytes);
    else
        status = tutti_segment_map(segment, bytes, *fd);
    if (status != UCC_OK) {
        close(*fd);
        *fd = -1;
    }
    return status;
}

ucc_status_t tutti_segment_map(tutti_segment_t *segment, size_t bytes, int fd)
{
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return tutti_unusable("cannot map %zu shared bytes: %m", bytes);
    *segment = (tutti_segment_t){base, bytes};
    return UCC_OK;
}

void tutti_segment_unmap(tutti_segment_t *segment)
{
    if (segment->base)
        munmap(segment->base, segment->bytes);
    segment->base = NULL;
}
