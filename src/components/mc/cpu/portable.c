/* Every row of the table of reductions in plain C, an element at a time. */
#include "components/mc/cpu/kernels.h"
#include "utils/elements.h"
#include "utils/fold.h"

static bool portable_usable(void)
{
    return true;
}

static ucc_status_t portable_copy(void *dst, const void *src, size_t bytes, unsigned flags)
{
    (void)flags;
    if (bytes && dst != src)
        memcpy(dst, src, bytes);
    return UCC_OK;
}

/* A wide element is the accumulator as it is. */
#define PORTABLE_KERNEL(OP, element, combine, finish, datatypes)                          \
    static inline element##_t OP##_##element##_load(const char *src, size_t i, bool wide) \
    {                                                                                     \
        element##_t x;                                                                    \
        if (!wide)                                                                        \
            return load_##element(src + i * element##_BYTES);                             \
        memcpy(&x, src + i * sizeof(x), sizeof(x));                                       \
        return x;                                                                         \
    }                                                                                     \
    static ucc_status_t OP##_##element(const tutti_reduction_t *reduction, void *dst,     \
                                       const void *const *srcs, unsigned n, size_t count, \
                                       unsigned flags)                                    \
    {                                                                                     \
        const size_t   bytes     = count * reduction->element_bytes;                      \
        const uint32_t divisor   = tutti_reduction_divisor(reduction, flags);             \
        const bool     widens    = sizeof(element##_t) > element##_BYTES;                 \
        const bool     from_wide = widens && (flags & TUTTI_REDUCE_FROM_WIDE);            \
        const bool     to_wide   = widens && (flags & TUTTI_REDUCE_TO_WIDE);              \
        if (tutti_fold_needs_cuts(reduction, n, flags))                                   \
            return tutti_fold(reduction, dst, srcs, n, count, flags);                     \
        if (n == 1 && divisor == 1 && !from_wide && !to_wide)                             \
            return portable_copy(dst, srcs[0], bytes, 0);                                 \
        for (size_t i = 0; i < bytes / element##_BYTES; i++) {                            \
            element##_t x = OP##_##element##_load(srcs[0], i, from_wide);                 \
            for (unsigned k = 1; k < n; k++)                                              \
                x = combine(x, OP##_##element##_load(srcs[k], i, from_wide));             \
            if (divisor != 1)                                                             \
                x = finish(x, divisor);                                                   \
            if (to_wide)                                                                  \
                memcpy((char *)dst + i * sizeof(x), &x, sizeof(x));                       \
            else                                                                          \
                store_##element((char *)dst + i * element##_BYTES, x);                    \
        }                                                                                 \
        return UCC_OK;                                                                    \
    }
TUTTI_REDUCTIONS(PORTABLE_KERNEL)

#define PORTABLE_SCALE(element, wide, datatypes)                                           \
    static void scale_##element(void *dst, const void *src, size_t bytes, uint64_t factor) \
    {                                                                                      \
        const wide##_t by = load_##wide((const char *)&factor);                            \
        for (size_t at = 0; at < bytes; at += element##_BYTES)                             \
            store_##element((char *)dst + at,                                              \
                            prod_##wide(load_##element((const char *)src + at), by));      \
    }
TUTTI_SCALES(PORTABLE_SCALE)

#define PORTABLE_ENTRY(OP, element, combine, finish, datatypes) OP##_##element,
#define PORTABLE_SCALE_ENTRY(element, wide, datatypes)          scale_##element,
const cpu_kernels_t cpu_portable = {
    .usable = portable_usable,
    .copy   = portable_copy,
    .rows   = {TUTTI_REDUCTIONS(PORTABLE_ENTRY)},
    .scales = {TUTTI_SCALES(PORTABLE_SCALE_ENTRY)},
};
