/* Where a rail keeps its share of a reduction, if the caller's buffers have no room for it. For GPU
 * buffers it lies on their GPU, so that the machine's part of the call stays there. */
#ifndef TUTTI_CORE_RAIL_STAGING_H
#define TUTTI_CORE_RAIL_STAGING_H

#include "algorithms/hierarchy_plan.h"

/* It starts out zeroed. Each kind is allocated at its first use, and lasts as long as the team. */
typedef struct tutti_rail_staging {
    void            *host;
    void            *gpu;
    tutti_mem_attr_t gpu_attr;
} tutti_rail_staging_t;

/* Gives TUTTI_STAGING_BUFFERS of TUTTI_RAIL_STAGING_BYTES each, beside `input`. */
ucc_status_t tutti_rail_staging_get(tutti_rail_staging_t *own, const tutti_buffer_t *input,
                                    tutti_staging_t *staging);
void         tutti_rail_staging_free(tutti_rail_staging_t *own);

#endif
