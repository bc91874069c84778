/* MPI's datatypes and operations in the library's terms, and packing. */
#ifndef TUTTI_MPI_TYPES_H
#define TUTTI_MPI_TYPES_H

#include "mpi/comm.h"

#define TYPES_TABLE_BITS 9

/* A user's operation, and one that is no reduction. */
#define OP_USER    UCC_OP_LAST
#define OP_INVALID ((ucc_reduction_op_t)(UCC_OP_LAST + 1))

typedef struct type {
    MPI_Datatype   handle;
    MPI_Count      size; /* The bytes of an element's data. */
    MPI_Aint       extent;
    bool           dense;  /* Elements lie in memory just as they pack. */
    bool           folded; /* The library has no kernel for `ops`. */
    unsigned       ops;    /* Bits of the operations that MPI defines for it. */
    ucc_datatype_t kernel;
} type_t;

/* Predefined types, each from its first use on. A derived type's handle may come back as another
 * type, so those are described anew each time. */
extern const type_t *_Atomic types_table[1 << TYPES_TABLE_BITS];

const type_t *types_describe(MPI_Datatype handle, type_t *room);

/* NULL unless it is in the table. */
static inline const type_t *types_recall(MPI_Datatype handle)
{
    const type_t *type = atomic_load_explicit(&types_table[HANDLE_HASH(handle, TYPES_TABLE_BITS)],
                                              memory_order_acquire);
    return TUTTI_LIKELY(type && type->handle == handle) ? type : NULL;
}

/* NULL if the handle is no type. The result may lie in `room`. */
static inline const type_t *types_find(MPI_Datatype handle, type_t *room)
{
    const type_t *type = types_recall(handle);
    return type ? type : types_describe(handle, room);
}

ucc_reduction_op_t types_other_op(MPI_Op op);

static inline ucc_reduction_op_t types_op(MPI_Op op)
{
    return op == MPI_SUM ? UCC_OP_SUM : types_other_op(op);
}

/* Elements in the program's memory. */
typedef struct piece {
    char        *buffer;
    MPI_Count    count;
    MPI_Datatype type;
    MPI_Count    size;
    MPI_Aint     extent;
} piece_t;

typedef enum { PACK, UNPACK } direction_t;

/* Copies between a piece and its packed form, of any length. Returns MPI's code. */
int types_copy(const piece_t *piece, char *packed, direction_t direction);

void types_open(void);

#endif
