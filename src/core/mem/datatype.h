/* What the core knows of a datatype: its size, its name, its reductions and how to pack it. */
#ifndef TUTTI_CORE_DATATYPE_H
#define TUTTI_CORE_DATATYPE_H

#include <ucc/api/tutti_mc.h>

#define TUTTI_DATATYPE_CODES          32
#define TUTTI_DATATYPE_CODE(datatype) ((datatype) >> UCC_DATATYPE_SHIFT)

/* What a call's signature has for the operation of a premultiplied sum. */
#define TUTTI_OP_PREMULTIPLIED (UCC_OP_LAST + 1)
/* Where a call's check has its operation: above the datatype's code. */
#define TUTTI_CHECK_OP_SHIFT 5

typedef struct tutti_predefined {
    size_t      bytes;
    const char *name;
} tutti_predefined_t;

#pragma GCC visibility          push(hidden)
extern const tutti_predefined_t tutti_predefined[TUTTI_DATATYPE_CODES];
/* Filled on first use. Threads that race store the same pointer to code, so no order is needed. */
extern tutti_reduce_fn tutti_kernels[TUTTI_DATATYPE_CODES][UCC_OP_LAST];
#pragma GCC visibility pop

/* 0 for any other type. */
static inline size_t tutti_predefined_bytes(ucc_datatype_t datatype)
{
    return datatype & ~UCC_PREDEFINED_DT(TUTTI_DATATYPE_CODES - 1)
               ? 0
               : tutti_predefined[TUTTI_DATATYPE_CODE(datatype)].bytes;
}

/* Bytes in an element of a predefined or contiguous type; 0 where it must be packed or is invalid.
 */
size_t tutti_datatype_bytes(ucc_datatype_t datatype);

/* Whether it is a user's type with pack and unpack calls, and not contiguous. */
bool tutti_datatype_packs(ucc_datatype_t datatype);

/* A number below 32 that is equal on all ranks: one for each predefined type, one for users' types.
 */
unsigned    tutti_datatype_code(ucc_datatype_t datatype);
const char *tutti_datatype_name(unsigned code);
const char *tutti_op_name(ucc_reduction_op_t op);

/* Fills in a reduction that has been used before. If it returns false, resolve must follow. */
static inline bool tutti_reduction_recall(tutti_reduction_t *reduction, ucc_datatype_t datatype,
                                          ucc_reduction_op_t op, uint32_t ranks)
{
    const size_t          bytes = tutti_predefined_bytes(datatype);
    const tutti_reduce_fn run =
        bytes && (unsigned)op < UCC_OP_LAST
            ? __atomic_load_n(&tutti_kernels[TUTTI_DATATYPE_CODE(datatype)][op], __ATOMIC_RELAXED)
            : NULL;
    const tutti_reduction_t known = {run, datatype, bytes, op, ranks};
    *reduction                    = known;
    return run != NULL;
}

/* Logs the cause where the type lacks the operation (UCC_ERR_NOT_SUPPORTED) or either is invalid.
 */
ucc_status_t tutti_reduction_resolve(tutti_reduction_t *reduction);

/* These three are for types that pack. */
ucc_status_t tutti_datatype_packed_bytes(ucc_datatype_t datatype, const void *buffer, size_t count,
                                         size_t *bytes);
/* They move `bytes` from `offset` on, in the packed form of `count` elements. */
ucc_status_t tutti_datatype_pack(ucc_datatype_t datatype, const void *buffer, size_t count,
                                 size_t offset, void *packed, size_t bytes);
ucc_status_t tutti_datatype_unpack(ucc_datatype_t datatype, void *buffer, size_t count,
                                   size_t offset, const void *packed, size_t bytes);

#endif
