/* Hands out pieces of the pool, first fit. */
#include "core/wireup/pool.h"

#include "utils/macros.h"

#include <string.h>

uint32_t tutti_pool_take(tutti_pool_t *pool, size_t bytes, uint32_t holders)
{
    const size_t length = howmany(bytes, TUTTI_POOL_PAGE);
    uint32_t     first  = 0;

    for (uint32_t page = 0; page < first + length;) {
        if (page == TUTTI_POOL_PAGES)
            return TUTTI_POOL_FULL;
        if (TUTTI_ACQUIRE(pool->holders[page]))
            first = page += pool->lengths[page];
        else
            page++;
    }
    memset(pool->pages[first], 0, bytes);
    pool->lengths[first] = (uint8_t)length;
    TUTTI_RELEASE(pool->holders[first], holders);
    return first;
}

void tutti_pool_let_go(tutti_pool_t *pool, uint32_t page)
{
    __atomic_fetch_sub(&pool->holders[page], 1, __ATOMIC_RELEASE);
}
