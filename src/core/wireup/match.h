/* A hash table of things that wait under a message's key: receives, early messages or sequences. */
#ifndef TUTTI_CORE_MATCH_H
#define TUTTI_CORE_MATCH_H

#include <ucc/api/tutti_ext.h>
#include <ucc/api/tutti_tl.h>

#include <sys/queue.h>

typedef struct tutti_key tutti_key_t;

/* A key's kind says what its other fields hold. Those not named are 0.
 *
 *              team, source   seq           tag             set              part
 *   ordered    yes            the call's                                     the pipeline slot
 *   tagged     yes            the call's    the caller's    the active set
 *   send       yes                          the caller's
 *   receipt                   the send's
 *   service    yes                          the TL's key    the TL
 *   set-up                    the attempt                   the sender's id  the step
 *   control
 */
typedef enum {
    TUTTI_KEY_ORDERED,
    TUTTI_KEY_TAGGED,
    TUTTI_KEY_SEND,
    TUTTI_KEY_RECEIPT,
    TUTTI_KEY_SERVICE,
    TUTTI_KEY_SETUP,
    TUTTI_KEY_CONTROL
} tutti_key_kind_t;

typedef struct __attribute__((may_alias)) tutti_match {
    TAILQ_ENTRY(tutti_match) entry;
    const tutti_key_t *key;
    uint32_t           hash;
} tutti_match_t;

typedef struct tutti_match_table {
    TAILQ_HEAD(tutti_match_bucket, tutti_match) * buckets;
    uint32_t mask; /* The number of buckets, a power of two, less 1. */
    size_t   count;
} tutti_match_table_t;

bool tutti_match_init(tutti_match_table_t *table);
void tutti_match_free(tutti_match_table_t *table);

uint32_t tutti_match_hash(const tutti_key_t *key);

/* The oldest that fits `key`, or NULL. A source of TUTTI_ANY_RANK, on either side, fits all. */
tutti_match_t *tutti_match_find(const tutti_match_table_t *table, const tutti_key_t *key,
                                uint32_t hash);
/* `key` stays valid until the removal. */
void tutti_match_add(tutti_match_table_t *table, tutti_match_t *match, const tutti_key_t *key,
                     uint32_t hash);
void tutti_match_remove(tutti_match_table_t *table, tutti_match_t *match);

/* Walks the table. NULL stands before the first and after the last. */
tutti_match_t *tutti_match_after(const tutti_match_table_t *table, const tutti_match_t *match);

#endif
