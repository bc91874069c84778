/* The shape of TL SHM's trees. */
#ifndef TUTTI_TL_SHM_TOPOLOGY_H
#define TUTTI_TL_SHM_TOPOLOGY_H

#include <stdint.h>

typedef struct shm_place {
    uint32_t package, cache, rank;
} shm_place_t;

/* Fills `parents`, by rank, and uses up `places`. A parent's rank is below its children's. */
void shm_tree_parents(shm_place_t *places, uint32_t size, uint32_t *parents);

#endif
