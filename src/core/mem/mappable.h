/* The process's memory that its peers can map: ranges of files that it holds open. */
#ifndef TUTTI_CORE_MAPPABLE_H
#define TUTTI_CORE_MAPPABLE_H

#include <ucc/api/tutti_tl.h>

/* Makes a range of the caller's mappable, if it lies in one shared mapping of a file that we can
 * open. Returns a key for tutti_mappable_remove, or else 0. */
uint64_t tutti_mappable_add(void *address, size_t bytes);
/* A key that is not this process's changes nothing. */
void tutti_mappable_remove(uint64_t key);

#endif
