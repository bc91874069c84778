/* A stage holds a copy of one side of a call, for a type whose elements the library cannot take as
 * they lie. It is filled and emptied in the caller's thread, since that takes MPI. */
#ifndef TUTTI_MPI_STAGE_H
#define TUTTI_MPI_STAGE_H

#include "mpi/types.h"

typedef struct stage {
    char *memory;
    /* Set for a pair type with padding, which `memory` then holds unpacked. The library would write
     * to the padding, where a program may keep something else. */
    char   *packed;
    int     n_pieces;
    piece_t pieces[]; /* They lie back to back in `memory`. */
} stage_t;

/* Returns NULL if memory runs out. The caller fills in the pieces, and ends it with free(). */
stage_t *stage_new(int n_pieces, size_t bytes);

/* A stage for elements of a pair type, in their own layout. */
stage_t *stage_new_pairs(piece_t pairs);

/* These return MPI's code. */
int stage_fill(const stage_t *stage);
int stage_empty(const stage_t *stage);

/* For a stage that holds `terms` packed values of its one piece. Each becomes the reduction of
 * those up to it, from left to right. */
int stage_fold(const stage_t *stage, int terms, MPI_Op op, bool dense);

#endif
