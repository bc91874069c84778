/* The addresses of a team's members, in a few bytes each. Neighbours' addresses differ in little
 * more than their ids and ports, so each entry holds only what differs from the one before it. A
 * member becomes a peer, with its whole address, when this rank first needs it.
 *
 * Entry 0 is our own, and the following ranks come next. All of it runs under the context's lock.
 */
#ifndef TUTTI_CORE_WIREUP_DIRECTORY_H
#define TUTTI_CORE_WIREUP_DIRECTORY_H

#include "core/wireup/proc.h"

/* What is known of an entry without decoding it. */
typedef struct tutti_contact {
    uint64_t id, machine;
    size_t   end; /* Of its difference. */
} tutti_contact_t;

typedef struct tutti_directory {
    LIST_ENTRY(tutti_directory) entry;
    ucc_context_h     context;
    unsigned          users;
    uint32_t          size, count; /* Its entries in the end, and so far. The others' ids are 0. */
    uint8_t          *differences;
    tutti_address_t **landmarks;   /* Whole copies of some entries, from which decoding starts. */
    tutti_address_t  *decoded;     /* The address of entry `at`, and then zeroes, */
    uint32_t          at, longest; /* in which only the first `longest` bytes were ever written. */
    tutti_proc_t     *nobody;      /* A lost peer, which stands in where memory runs out. */
    tutti_contact_t   contacts[];
} tutti_directory_t;

/* It starts with our entry and one user. NULL if memory runs out. */
tutti_directory_t *tutti_directory_new(ucc_context_h context, uint32_t size);
void               tutti_directory_release(tutti_directory_t *directory);

/* Add takes one address. Extend takes what tutti_directory_excerpt has given on the rank of our
 * last entry. Members become peers at once if they are local, or if their transports or settings
 * differ from ours. So the others are known to be like us. */
ucc_status_t tutti_directory_add(tutti_directory_t *directory, const void *address, size_t bytes);
ucc_status_t tutti_directory_extend(tutti_directory_t *directory, const void *excerpt,
                                    size_t bytes);

/* The `count` entries after our own. */
const void *tutti_directory_excerpt(const tutti_directory_t *directory, uint32_t count,
                                    size_t *bytes);

/* Finds or adds the entry's peer. NULL if the entry has yet to come. */
tutti_proc_t *tutti_directory_proc(tutti_directory_t *directory, uint32_t entry);

/* As tutti_proc_find, but it also adds a peer that only a directory lists. */
tutti_proc_t *tutti_directories_find(ucc_context_h context, uint64_t id);

#endif
