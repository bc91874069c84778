/* Reduces many sources in the order of utils/grouping.h, with a kernel that folds a few. It works
 * on pieces whose partial results stay in the nearest cache. */
#ifndef TUTTI_UTILS_FOLD_H
#define TUTTI_UTILS_FOLD_H

#include "utils/macros.h"
#include "utils/reductions.h"

#include <stdlib.h>

#define FOLD_PIECE_BYTES 4096

/* Whether a fold from left to right would not do. Three terms are one in either grouping. */
static inline bool tutti_fold_needs_cuts(const tutti_reduction_t *reduction, unsigned n,
                                         unsigned flags)
{
    return n > 3 && (n > TUTTI_FOLD_RANKS || (flags & TUTTI_REDUCE_IN_PAIRS)) &&
           tutti_reduction_is_grouped(reduction);
}

/* `count` elements from byte `at` of each source. Only the last step writes to `dst`. */
/* NOLINTNEXTLINE(misc-no-recursion): each level halves `n`. */
static inline ucc_status_t fold_piece(const tutti_reduction_t *reduction, void *dst,
                                      const void *const *srcs, unsigned n, size_t at, size_t count,
                                      unsigned flags)
{
    const void *terms[TUTTI_FOLD_RANKS];
    if (!tutti_fold_needs_cuts(reduction, n, flags)) {
        for (unsigned k = 0; k < n; k++)
            terms[k] = (const char *)srcs[k] + at;
        return reduction->run(reduction, dst, terms, n, count, flags);
    }
    _Alignas(64) char room[2 * FOLD_PIECE_BYTES];
    const size_t      bytes  = MAX(reduction->element_bytes, FOLD_PIECE_BYTES);
    char *const       halves = bytes > FOLD_PIECE_BYTES ? malloc(2 * bytes) : room;
    if (!halves)
        return UCC_ERR_NO_MEMORY;

    const bool     widens = tutti_reduction_widening(reduction) > 1;
    const unsigned middle = tutti_group_middle((tutti_group_t){0, n});
    const unsigned below  = (flags & (TUTTI_REDUCE_FROM_WIDE | TUTTI_REDUCE_IN_PAIRS)) |
                           (widens ? TUTTI_REDUCE_TO_WIDE : 0);
    const unsigned above = (flags & (TUTTI_REDUCE_TO_WIDE | TUTTI_REDUCE_FINAL)) |
                           (widens ? TUTTI_REDUCE_FROM_WIDE : 0);
    terms[0]            = halves;
    terms[1]            = halves + bytes;
    ucc_status_t status = fold_piece(reduction, halves, srcs, middle, at, count, below);
    if (status == UCC_OK)
        status = fold_piece(reduction, halves + bytes, srcs + middle, n - middle, at, count, below);
    if (status == UCC_OK)
        status = reduction->run(reduction, dst, terms, 2, count, above);
    if (halves != room)
        free(halves);
    return status;
}

/* A tutti_reduce_fn. It logs nothing, not even UCC_ERR_NO_MEMORY for a user's very long element. */
static inline ucc_status_t tutti_fold(const tutti_reduction_t *reduction, void *dst,
                                      const void *const *srcs, unsigned n, size_t count,
                                      unsigned flags)
{
    const size_t narrow = reduction->element_bytes;
    const size_t wide   = narrow * tutti_reduction_widening(reduction);
    const size_t from   = flags & TUTTI_REDUCE_FROM_WIDE ? wide : narrow;
    const size_t to     = flags & TUTTI_REDUCE_TO_WIDE ? wide : narrow;
    const size_t step   = MAX(FOLD_PIECE_BYTES / wide, 1);
    ucc_status_t status = UCC_OK;
    for (size_t done = 0; done < count && status == UCC_OK; done += step)
        status = fold_piece(reduction, (char *)dst + done * to, srcs, n, done * from,
                            MIN(count - done, step), flags);
    return status;
}

#endif
