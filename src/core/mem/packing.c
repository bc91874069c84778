/* Packs a call's input blocks, and unpacks its output blocks. */
#include "core/mem/packing.h"

#include "core/mem/buffers.h"
#include "core/mem/datatype.h"

#include <stdlib.h>
#include <string.h>

char *tutti_packing_add(tutti_packing_t **packing, tutti_image_t image)
{
    if ((!*packing && !(*packing = calloc(1, sizeof(**packing)))) ||
        !(image.packed = calloc(1, image.bytes + 1))) {
        tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for %zu packed bytes", image.bytes);
        return NULL;
    }
    (*packing)->images[(*packing)->n_images++] = image;
    return image.packed;
}

ucc_status_t tutti_packing_add_copy(tutti_packing_t **packing, const tutti_buffer_t *original,
                                    tutti_buffer_t *input, bool to_scratch)
{
    const tutti_span_t extent = tutti_buffer_extent(original);
    if (extent.bytes && (uintptr_t)original->base + (uintptr_t)extent.offset < TUTTI_NULL_PAGE)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "a source buffer of %zu bytes is NULL",
                          extent.bytes);
    if ((!*packing && !(*packing = calloc(1, sizeof(**packing)))) ||
        (to_scratch && !((*packing)->scratch = malloc(extent.bytes))))
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a copy of %zu bytes", extent.bytes);
    (*packing)->original = *original;
    if (to_scratch) {
        input->base     = (*packing)->scratch - extent.offset;
        input->mem_type = UCC_MEMORY_TYPE_HOST;
    }
    return UCC_OK;
}

static ucc_status_t packing_copy(const tutti_buffer_t *original, const tutti_buffer_t *input)
{
    ucc_status_t status = UCC_OK;
    for (uint32_t block = 0; block < original->blocks && status == UCC_OK; block++) {
        char *const  to = tutti_block_at(input, block), *from = tutti_block_at(original, block);
        const size_t bytes     = tutti_block_bytes(original, block);
        ucc_memory_type_t type = original->mem_type;
        if (!bytes || to == from || (status = tutti_memory_classify(from, bytes, &type)) != UCC_OK)
            continue;
        if (type == UCC_MEMORY_TYPE_HOST && input->mem_type == UCC_MEMORY_TYPE_HOST)
            memmove(to, from, bytes);
        else
            status = tutti_mem_copy(to, input->mem_type, from, type, bytes);
    }
    return status;
}

void tutti_packing_free(tutti_packing_t *packing)
{
    free(packing->scratch);
    for (unsigned i = 0; i < packing->n_images; i++)
        free(packing->images[i].packed);
    free(packing);
}

/* Blocks that follow each other go in one piece, since a user's call may not split an element. */
static ucc_status_t packing_move(const tutti_image_t *image, const tutti_buffer_t *buffer,
                                 bool pack)
{
    ucc_status_t status = UCC_OK;
    for (uint32_t block = 0; block < buffer->blocks && status == UCC_OK;) {
        char  *at    = tutti_block_at(buffer, block);
        size_t bytes = 0;
        while (block < buffer->blocks && tutti_block_at(buffer, block) == at + bytes)
            bytes += tutti_block_bytes(buffer, block++);
        const size_t offset = (uintptr_t)at - (uintptr_t)image->packed;
        if (!bytes || offset >= image->bytes)
            continue;
        status = pack ? tutti_datatype_pack(image->datatype, image->user, image->count, offset, at,
                                            bytes)
                      : tutti_datatype_unpack(image->datatype, image->user, image->count, offset,
                                              at, bytes);
    }
    return status;
}

static ucc_status_t packing_side(const tutti_packing_t *packing, const tutti_call_t *call,
                                 bool pack)
{
    ucc_status_t status = UCC_OK;
    if (call->type == UCC_COLL_TYPE_BCAST && pack != (call->rank == call->root))
        return UCC_OK;
    for (unsigned i = 0; i < packing->n_images && status == UCC_OK; i++)
        status = packing_move(&packing->images[i], pack ? &call->src : &call->dst, pack);
    return status;
}

ucc_status_t tutti_packing_pack(const tutti_packing_t *packing, const tutti_call_t *call)
{
    const ucc_status_t status = packing_copy(&packing->original, &call->src);
    return status == UCC_OK ? packing_side(packing, call, true) : status;
}

ucc_status_t tutti_packing_unpack(const tutti_packing_t *packing, const tutti_call_t *call)
{
    return packing_side(packing, call, false);
}
