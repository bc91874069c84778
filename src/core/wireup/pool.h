/* Room for small teams' segments within a context's own, which its local peers have mapped
 * already. A team that fits is made without a system call. */
#ifndef TUTTI_CORE_POOL_H
#define TUTTI_CORE_POOL_H

#include <stddef.h>
#include <stdint.h>

#define TUTTI_POOL_PAGE  2048
#define TUTTI_POOL_PAGES 32
#define TUTTI_POOL_FULL  UINT32_MAX

typedef struct tutti_pool {
    /* By a piece's first page: how many members still hold it. Each lets go with release order. */
    uint32_t holders[TUTTI_POOL_PAGES];
    uint8_t  lengths[TUTTI_POOL_PAGES];
    _Alignas(128) char pages[TUTTI_POOL_PAGES][TUTTI_POOL_PAGE];
} tutti_pool_t;

/* For the pool's owner. Returns the first page of a zeroed piece, or TUTTI_POOL_FULL. */
uint32_t tutti_pool_take(tutti_pool_t *pool, size_t bytes, uint32_t holders);

/* For each holder, after its last access. */
void tutti_pool_let_go(tutti_pool_t *pool, uint32_t page);

#endif
