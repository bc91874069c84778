/* Each bucket is in the order of arrival, so equal keys match in that order. */
#include "core/wireup/match.h"

#include "utils/hash.h"

#include <stdlib.h>
#include <string.h>

#define MATCH_FIRST_BUCKETS 64

static bool match_resize(tutti_match_table_t *table, uint32_t buckets)
{
    const tutti_match_table_t  old   = *table;
    struct tutti_match_bucket *fresh = malloc(buckets * sizeof(*fresh));
    if (!fresh)
        return false;
    table->buckets = fresh;
    table->mask    = buckets - 1;
    for (uint32_t i = 0; i < buckets; i++)
        TAILQ_INIT(&fresh[i]);
    for (uint32_t i = 0; old.buckets && i <= old.mask; i++) {
        for (tutti_match_t *match = TAILQ_FIRST(&old.buckets[i]), *next; match; match = next) {
            next = TAILQ_NEXT(match, entry);
            TAILQ_INSERT_TAIL(&fresh[match->hash & table->mask], match, entry);
        }
    }
    free(old.buckets);
    return true;
}

bool tutti_match_init(tutti_match_table_t *table)
{
    return match_resize(table, MATCH_FIRST_BUCKETS);
}

void tutti_match_free(tutti_match_table_t *table)
{
    free(table->buckets);
}

/* A send's source is left out, so that a receive from any rank finds it. */
uint32_t tutti_match_hash(const tutti_key_t *key)
{
    const uint64_t source = key->kind == TUTTI_KEY_SEND ? 0 : key->source;
    return (uint32_t)tutti_hash(key->seq ^ key->set << 1 ^ (uint64_t)key->part << 60,
                                ((uint64_t)key->team << 44) + (source << 24) + key->tag);
}

tutti_match_t *tutti_match_find(const tutti_match_table_t *table, const tutti_key_t *key,
                                uint32_t hash)
{
    tutti_match_t *match;
    TAILQ_FOREACH (match, &table->buckets[hash & table->mask], entry) {
        const uint32_t source = match->key->source;
        if (match->hash == hash && memcmp(match->key, key, offsetof(tutti_key_t, source)) == 0 &&
            (source == key->source || source == TUTTI_ANY_RANK || key->source == TUTTI_ANY_RANK))
            break;
    }
    return match;
}

void tutti_match_add(tutti_match_table_t *table, tutti_match_t *match, const tutti_key_t *key,
                     uint32_t hash)
{
    if (++table->count > table->mask) /* If that fails, the buckets only grow longer. */
        match_resize(table, 4 * (table->mask + 1));
    match->key  = key;
    match->hash = hash;
    TAILQ_INSERT_TAIL(&table->buckets[hash & table->mask], match, entry);
}

void tutti_match_remove(tutti_match_table_t *table, tutti_match_t *match)
{
    TAILQ_REMOVE(&table->buckets[match->hash & table->mask], match, entry);
    table->count--;
}

tutti_match_t *tutti_match_after(const tutti_match_table_t *table, const tutti_match_t *match)
{
    tutti_match_t *next = match ? TAILQ_NEXT(match, entry) : NULL;
    for (uint32_t i = match ? (match->hash & table->mask) + 1 : 0;
         !next && table->count && i <= table->mask; i++)
        next = TAILQ_FIRST(&table->buckets[i]);
    return next;
}
