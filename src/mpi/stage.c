/* Copies between the program's buffers and a stage. */
#include "mpi/stage.h"

#include <limits.h>
#include <stdlib.h>

/* What MPI's vector kernels and users' operations may expect of a buffer. */
#define STAGE_ALIGN _Alignof(max_align_t)

stage_t *stage_new(int n_pieces, size_t bytes)
{
    const size_t head  = roundup(sizeof(stage_t) + n_pieces * sizeof(piece_t), STAGE_ALIGN);
    stage_t     *stage = bytes < PTRDIFF_MAX ? malloc(head + bytes) : NULL;
    if (!stage) {
        tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a packed copy of %zu bytes", bytes);
        return NULL;
    }
    *stage = (stage_t){.memory = (char *)stage + head, .n_pieces = n_pieces};
    return stage;
}

stage_t *stage_new_pairs(piece_t pairs)
{
    stage_t *stage = stage_new(1, pairs.count * (pairs.extent + pairs.size));
    if (stage) {
        stage->pieces[0] = pairs;
        stage->packed    = stage->memory + pairs.count * pairs.extent;
    }
    return stage;
}

static int stage_copy(const stage_t *stage, direction_t direction)
{
    int code = MPI_SUCCESS;
    if (stage->packed) {
        piece_t ours = stage->pieces[0];
        ours.buffer  = stage->memory;
        code         = types_copy(direction == PACK ? stage->pieces : &ours, stage->packed, PACK);
        return code ? code
                    : types_copy(direction == PACK ? &ours : stage->pieces, stage->packed, UNPACK);
    }
    char *at = stage->memory;
    for (const piece_t *piece = stage->pieces; piece < stage->pieces + stage->n_pieces && !code;
         piece++) {
        code = types_copy(piece, at, direction);
        at += piece->count * piece->size;
    }
    return code;
}

int stage_fill(const stage_t *stage)
{
    return stage_copy(stage, PACK);
}

int stage_empty(const stage_t *stage)
{
    return stage_copy(stage, UNPACK);
}

/* right = left op right, for elements that lie as those of `shape` do. */
static int stage_reduce(const piece_t *shape, char *left, char *right, MPI_Op op)
{
    int code = MPI_SUCCESS;
    for (MPI_Count done = 0; done < shape->count && !code; done += INT_MAX) {
        const MPI_Aint at = done * shape->extent;
        code = PMPI_Reduce_local(left + at, right + at, (int)MIN(shape->count - done, INT_MAX),
                                 shape->type, op);
    }
    return code;
}

/* An operation takes elements in their type's layout, so each term is unpacked into one of two
 * buffers in turn. */
static int stage_fold_unpacked(const stage_t *stage, int terms, MPI_Op op)
{
    const piece_t *result = stage->pieces;
    const size_t   bytes  = result->count * result->size;
    const MPI_Aint reach  = (result->count - 1) * result->extent;
    MPI_Aint       lower, span;

    PMPI_Type_get_true_extent(result->type, &lower, &span);
    /* The margins align the elements, and take an operation's writes to a struct's padding. */
    const size_t room   = roundup(span + labs(reach) + labs(result->extent), STAGE_ALIGN);
    stage_t     *copies = stage_new(0, 2 * (room + STAGE_ALIGN));
    if (!copies)
        return MPI_ERR_NO_MEM;
    char *const first  = copies->memory - ((lower + MIN(reach, 0)) & -(MPI_Aint)STAGE_ALIGN);
    piece_t     two[2] = {*result, *result};
    int         code   = MPI_SUCCESS;

    two[0].buffer = first;
    two[1].buffer = first + room + STAGE_ALIGN;
    for (int term = 0; term < terms && !code; term++) {
        code = types_copy(&two[term % 2], stage->memory + term * bytes, UNPACK);
        if (term && !code)
            code = stage_reduce(result, two[1 - term % 2].buffer, two[term % 2].buffer, op);
        if (term && !code)
            code = types_copy(&two[term % 2], stage->memory + term * bytes, PACK);
    }
    free(copies);
    return code;
}

int stage_fold(const stage_t *stage, int terms, MPI_Op op, bool dense)
{
    const piece_t *result = stage->pieces;
    const size_t   bytes  = result->count * result->size;
    int            code   = MPI_SUCCESS;

    if (terms < 2 || !bytes)
        return MPI_SUCCESS;
    if (!dense)
        return stage_fold_unpacked(stage, terms, op);
    for (int term = 1; term < terms && !code; term++)
        code = stage_reduce(result, stage->memory + (term - 1) * bytes,
                            stage->memory + term * bytes, op);
    return code;
}
