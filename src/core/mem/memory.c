/* Routes queries and copies to the memory component that serves a type. */
#include "core/mem/memory.h"

uint64_t tutti_memory_types;

static const tutti_mc_t *memory_components[UCC_MEMORY_TYPE_LAST];

void tutti_memory_register(const tutti_mc_t *mc)
{
    for (int type = 0; type < UCC_MEMORY_TYPE_LAST; type++) {
        if ((mc->mem_types & UCC_BIT(type)) && !memory_components[type]) {
            memory_components[type] = mc;
            tutti_memory_types |= UCC_BIT(type);
        }
    }
}

const tutti_mc_t *tutti_mc_for(ucc_memory_type_t type)
{
    return (unsigned)type < UCC_MEMORY_TYPE_LAST ? memory_components[type] : NULL;
}

const char *tutti_memory_type_name(ucc_memory_type_t type)
{
    static const char *const names[] = {"host", "cuda", "cuda_managed", "rocm", "rocm_managed"};
    return (unsigned)type < UCC_MEMORY_TYPE_LAST ? names[type] : "unknown";
}

bool tutti_memory_dormant(void)
{
    for (int type = UCC_MEMORY_TYPE_HOST + 1; type < UCC_MEMORY_TYPE_LAST; type++) {
        const tutti_mc_t *mc = memory_components[type];
        if (mc && mc != memory_components[type - 1] && !(mc->dormant && mc->dormant()))
            return false;
    }
    return true;
}

ucc_status_t tutti_mem_query(const void *address, size_t bytes, tutti_mem_attr_t *attr)
{
    const tutti_mc_t *asked = NULL;
    for (int type = UCC_MEMORY_TYPE_HOST + 1; type < UCC_MEMORY_TYPE_LAST; type++) {
        const tutti_mc_t *mc = memory_components[type];
        if (!mc || mc == asked || !mc->query)
            continue;
        asked                     = mc;
        const ucc_status_t status = mc->query(address, bytes, attr);
        if (status != UCC_ERR_NOT_FOUND)
            return status;
    }
    *attr = (tutti_mem_attr_t){
        .type = UCC_MEMORY_TYPE_HOST, .device = -1, .base = (void *)address, .bytes = bytes};
    return UCC_OK;
}

ucc_status_t tutti_memory_classify(const void *address, size_t bytes, ucc_memory_type_t *type)
{
    if (*type == UCC_MEMORY_TYPE_UNKNOWN) {
        tutti_mem_attr_t   attr;
        const ucc_status_t status = tutti_mem_query(address, bytes, &attr);
        if (status == UCC_OK)
            *type = attr.type;
        else if (status == UCC_ERR_INVALID_PARAM)
            tutti_fail(status,
                       "a buffer of %zu bytes is part GPU memory, and part host memory or none",
                       bytes);
        return status;
    }
    if (!tutti_mc_for(*type))
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "no usable component serves memory type %d (%s); ucc_info says why",
                          (int)*type, tutti_memory_type_name(*type));
    return UCC_OK;
}

ucc_status_t tutti_mem_copy(void *dst, ucc_memory_type_t dst_type, const void *src,
                            ucc_memory_type_t src_type, size_t bytes)
{
    const ucc_memory_type_t type = dst_type == UCC_MEMORY_TYPE_HOST ? src_type : dst_type;
    const tutti_mc_t       *mc   = tutti_mc_for(type);
    if (!mc)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "no usable component copies %s memory",
                          tutti_memory_type_name(type));
    return bytes ? mc->copy(dst, src, bytes, 0) : UCC_OK;
}
