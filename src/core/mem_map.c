/* Memory maps. A handle describes its range, in bytes that may be copied to another process and
 * imported there. While the exported one lives, a range in a shared mapping is mappable. */
#include "core/mem/mappable.h"

#include <stdlib.h>

#define MEM_MAP_MAGIC 0x70616d6974747574ULL /* "tuttimap" */

typedef struct {
    uint64_t      magic;
    ucc_mem_map_t range;
    uintptr_t     original; /* The exported handle's address, which tells a copy from it. */
    uint64_t      key;      /* From tutti_mappable_add. */
} mem_map_handle_t;

static ucc_status_t mem_map_export(const ucc_mem_map_params_t *params, size_t *memh_size,
                                   ucc_mem_map_mem_h *memh)
{
    if (!params || !params->segments || !memh_size)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_mem_map: an export needs params and a size");
    if (params->n_segments != 1)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_mem_map: a handle holds one segment, not %lu",
                          params->n_segments);
    if (!params->segments->address && params->segments->len)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_mem_map: the segment's address is NULL");
    mem_map_handle_t *handle = malloc(sizeof(*handle));
    if (!handle)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a memory handle");
    *handle =
        (mem_map_handle_t){MEM_MAP_MAGIC, *params->segments, (uintptr_t)handle,
                           tutti_mappable_add(params->segments->address, params->segments->len)};
    *memh      = handle;
    *memh_size = sizeof(*handle);
    return UCC_OK;
}

static ucc_status_t mem_map_check(const char *caller, const ucc_mem_map_mem_h *memh)
{
    if (memh && *memh && ((const mem_map_handle_t *)*memh)->magic == MEM_MAP_MAGIC)
        return UCC_OK;
    tutti_fail(UCC_ERR_INVALID_PARAM, "%s: this is no exported memory handle", caller);
    return UCC_ERR_INVALID_PARAM;
}

ucc_status_t ucc_mem_map(ucc_context_h context, ucc_mem_map_mode_t mode,
                         const ucc_mem_map_params_t *params, size_t *memh_size,
                         ucc_mem_map_mem_h *memh)
{
    if (!context || !memh)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_mem_map: an argument is NULL");
    switch (mode) {
    case UCC_MEM_MAP_MODE_EXPORT:
        return mem_map_export(params, memh_size, memh);
    case UCC_MEM_MAP_MODE_IMPORT:
    case UCC_MEM_MAP_MODE_IMPORT_OFFLOAD:
    case UCC_MEM_MAP_MODE_EXPORT_OFFLOAD: /* It passes on a handle that the host exported. */
        if (memh_size)
            *memh_size = sizeof(mem_map_handle_t);
        return mem_map_check("ucc_mem_map", memh);
    default:
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_mem_map: there is no mode %d", (int)mode);
    }
}

/* An imported handle is a copy that the caller made with malloc. As in UCC, we free that too. */
ucc_status_t ucc_mem_unmap(ucc_mem_map_mem_h *memh)
{
    const ucc_status_t status = mem_map_check("ucc_mem_unmap", memh);
    if (status == UCC_OK) {
        const mem_map_handle_t *handle = *memh;
        if (handle->original == (uintptr_t)handle)
            tutti_mappable_remove(handle->key);
        free(*memh);
        *memh = NULL;
    }
    return status;
}
