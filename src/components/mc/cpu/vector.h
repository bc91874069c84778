/* The loop of every vector kernel, made once for each row of the table of reductions.
 *
 * One pass takes a cache line of each source in turn, folds it in registers, and stores a line. The
 * bytes before the destination's first whole line and after its last go through the same operations
 * as partial vectors.
 *
 * The file that includes this defines the functions declared here, and before that:
 *   VEC_BYTES     a vector's size
 *   VEC_TARGET    the attribute that enables the instruction set
 *   VEC_REGISTER  the assembler's constraint for a vector register */
#ifndef TUTTI_MC_CPU_VECTOR_H
#define TUTTI_MC_CPU_VECTOR_H

#include "components/mc/cpu/kernels.h"
#include "utils/fold.h"

#define VEC_FN     static inline VEC_TARGET
#define VEC_CALLED static VEC_TARGET __attribute__((noinline))
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define VEC_INLINE VEC_CALLED /* One loop for all rows compiles several times as fast. */
#else
#define VEC_INLINE VEC_FN __attribute__((always_inline))
#endif

#include "components/mc/cpu/lanes.h"

/* These two touch 1 to VEC_BYTES bytes and no others. The rest of a loaded vector is zero. */
static VEC_TARGET vec_t vec_load_part(const char *at, size_t bytes);
static VEC_TARGET void  vec_store_part(char *at, vec_t x, size_t bytes);
/* A store to an aligned address that bypasses the cache, and what orders it before later stores. */
VEC_FN void vec_stream(char *at, vec_t x);
VEC_FN void vec_stream_fence(void);
/* The fastest copy through the cache. */
VEC_FN void vec_copy_cached(char *dst, const char *src, size_t bytes);

#define LINE_BYTES             64
#define LINE_VECTORS           (LINE_BYTES / VEC_BYTES)
#define FOR_UNROLLED(v, count) _Pragma("GCC unroll 4") for (size_t v = 0; (v) < (count); (v)++)

/* From this size on, aligning the stores saves more than the partial lines cost (on Zen 5). */
#define ALIGN_BYTES 1024
/* Below this size the hint to stream is ignored, since the fence alone takes 200 ns. */
#define STREAM_BYTES 4096
/* Prefetching this far gains 10 to 20% on data that a core of another die has written (Zen 5), and
 * 512 bytes nothing. It stops at the range's end, past which that core may still be writing. */
#define AHEAD_BYTES 2048
/* From this length on, a reduction is faster with the processor's own prefetching alone (Zen 4). */
#define LONG_RUN_BYTES (128 << 10)

/* Constant in each kernel, so that the compiler inlines its functions. */
typedef struct vec_row {
    const vec_format_t *format;
    vec_t (*combine)(vec_t a, vec_t b);
    vec_t (*finish)(vec_t sum, vec_divisor_t divisor);
} vec_row_t;

typedef struct vec_accumulator {
    vec_t parts[VEC_MOST_PARTS];
} vec_accumulator_t;

VEC_FN vec_t vec_load(const char *at)
{
    vec_t x;
    memcpy(&x, at, sizeof(x));
    __asm__("" : "+" VEC_REGISTER(x)); /* Or GCC loads it again for each use. */
    return x;
}

VEC_FN void vec_store(char *at, vec_t x)
{
    memcpy(at, &x, sizeof(x));
}

/* GCC leaves this out after a call that takes a vector, which costs 60 ns. */
VEC_INLINE void vec_leave(void)
{
#if VEC_BYTES == 32
    _mm256_zeroupper();
#endif
}

VEC_INLINE vec_accumulator_t vec_begin(const vec_row_t *row, vec_t x)
{
    vec_accumulator_t sum = {{x}};
    if (row->format->widen)
        FOR_UNROLLED (p, row->format->parts)
            sum.parts[p] = row->format->widen(x, p);
    return sum;
}

VEC_INLINE vec_accumulator_t vec_combine(const vec_row_t *row, vec_accumulator_t sum,
                                         vec_accumulator_t next)
{
    FOR_UNROLLED (p, row->format->parts)
        sum.parts[p] = row->combine(sum.parts[p], next.parts[p]);
    return sum;
}

VEC_INLINE vec_accumulator_t vec_fold(const vec_row_t *row, vec_accumulator_t sum, vec_t x)
{
    return vec_combine(row, sum, vec_begin(row, x));
}

VEC_INLINE vec_t vec_finish(const vec_row_t *row, vec_t x, vec_divisor_t divisor)
{
    return row->finish && divisor.ranks > 1 ? row->finish(x, divisor) : x;
}

/* Its NaNs may still differ. */
VEC_INLINE vec_t vec_round(const vec_row_t *row, vec_accumulator_t sum, vec_divisor_t divisor)
{
    FOR_UNROLLED (p, row->format->parts)
        sum.parts[p] = vec_finish(row, sum.parts[p], divisor);
    return row->format->narrow ? row->format->narrow(sum.parts) : sum.parts[0];
}

VEC_INLINE vec_t vec_end(const vec_row_t *row, vec_accumulator_t sum, vec_divisor_t divisor)
{
    const vec_t x = vec_round(row, sum, divisor);
    return row->format->one_nan ? row->format->one_nan(x) : x;
}

/* Bytes [at, end) of each range: less than a line. */
VEC_INLINE ucc_status_t vec_reduce_part(const vec_row_t *row, char *dst, const char *const *srcs,
                                        unsigned n, size_t at, size_t end, uint32_t ranks)
{
    const vec_divisor_t divisor = vec_divisor(ranks);
    do {
        const size_t      bytes = LINE_VECTORS == 1 || end - at < VEC_BYTES ? end - at : VEC_BYTES;
        vec_accumulator_t sum   = vec_begin(row, vec_load_part(srcs[0] + at, bytes));
        for (unsigned k = 1; k < n; k++)
            sum = vec_fold(row, sum, vec_load_part(srcs[k] + at, bytes));
        vec_store_part(dst + at, vec_end(row, sum, divisor), bytes);
        at += bytes;
    } while (at < end);
    vec_leave();
    return UCC_OK;
}

VEC_INLINE void vec_mend_nans(const vec_row_t *row, char *dst, size_t at, size_t end, vec_t nans)
{
    uint64_t any = 0;
    FOR_UNROLLED (i, VEC_BYTES / sizeof(uint64_t))
        any |= ((u64_v)nans)[i];
    for (; TUTTI_UNLIKELY(any) && at < end; at += VEC_BYTES)
        vec_store(dst + at, row->format->one_nan(vec_load(dst + at)));
}

/* Bytes [at, end) of each range: whole lines. Only AVG comes here with one source. Where it can,
 * the loop only notes NaNs, which makes a sum from a peer's cache a fifth faster on Zen 1. */
VEC_INLINE void vec_reduce_lines(const vec_row_t *row, char *dst, const char *const *srcs,
                                 unsigned n, size_t at, size_t end, uint32_t ranks, bool stream)
{
    const vec_divisor_t divisor = vec_divisor(ranks);
    const bool          alone   = row->finish && n == 1;
    const char         *first = srcs[0], *second = srcs[alone ? 0 : 1];
    const size_t        ahead_end = end + LINE_BYTES < LONG_RUN_BYTES ? end : 0;
    const size_t        start     = at;
    vec_t               nans      = {0};
    for (; at < end; at += LINE_BYTES) {
        vec_accumulator_t sums[LINE_VECTORS];
        vec_t             results[LINE_VECTORS];
        if (at + AHEAD_BYTES < ahead_end) {
            __builtin_prefetch(first + at + AHEAD_BYTES);
            __builtin_prefetch(second + at + AHEAD_BYTES);
        }
        FOR_UNROLLED (v, LINE_VECTORS) {
            sums[v] = vec_begin(row, vec_load(first + at + v * VEC_BYTES));
            if (!alone)
                sums[v] = vec_fold(row, sums[v], vec_load(second + at + v * VEC_BYTES));
        }
        for (unsigned k = 2; __builtin_expect(k < n, 0); k++)
            FOR_UNROLLED (v, LINE_VECTORS)
                sums[v] = vec_fold(row, sums[v], vec_load(srcs[k] + at + v * VEC_BYTES));
        FOR_UNROLLED (v, LINE_VECTORS)
            results[v] = row->format->unordered ? vec_round(row, sums[v], divisor)
                                                : vec_end(row, sums[v], divisor);
        if (row->format->unordered)
            nans |= row->format->unordered(results[0], results[LINE_VECTORS - 1]);
        if (__builtin_expect(stream, 0))
            FOR_UNROLLED (v, LINE_VECTORS)
                vec_stream(dst + at + v * VEC_BYTES, results[v]);
        else
            FOR_UNROLLED (v, LINE_VECTORS)
                vec_store(dst + at + v * VEC_BYTES, results[v]);
    }
    if (stream)
        vec_stream_fence();
    if (row->format->unordered)
        vec_mend_nans(row, dst, start, end, nans);
}

/* ---- Partial results in float32, and premultiplied inputs ---- */

VEC_INLINE vec_t vec_load_some(const char *at, size_t bytes)
{
    if (bytes >= VEC_BYTES)
        return vec_load(at);
    return vec_load_part(at, bytes);
}

VEC_INLINE void vec_store_some(char *at, vec_t x, size_t bytes)
{
    if (bytes >= VEC_BYTES)
        vec_store(at, x);
    else
        vec_store_part(at, x, bytes);
}

/* One vector's elements of a source. `at` and `bytes` count as if it were not wide. */
VEC_INLINE vec_accumulator_t vec_load_term(const vec_row_t *row, const char *src, size_t at,
                                           size_t bytes, bool wide)
{
    const size_t      parts = row->format->parts;
    vec_accumulator_t term  = {0};
    if (!wide)
        return vec_begin(row, vec_load_some(src + at, bytes));
    FOR_UNROLLED (p, parts)
        if (p * VEC_BYTES < bytes * parts)
            term.parts[p] =
                vec_load_some(src + at * parts + p * VEC_BYTES, bytes * parts - p * VEC_BYTES);
    return term;
}

/* In memory, wide elements lie in their own order, whatever the instruction set. */
VEC_INLINE void vec_reduce_wide_step(const vec_row_t *row, char *dst, const char *const *srcs,
                                     unsigned n, size_t at, size_t bytes, vec_divisor_t divisor,
                                     unsigned flags)
{
    const size_t parts = row->format->parts, pairs = row->format->unzips ? parts / 2 : 0;
    const bool   from_wide = flags & TUTTI_REDUCE_FROM_WIDE, to_wide = flags & TUTTI_REDUCE_TO_WIDE;
    vec_accumulator_t sum = vec_load_term(row, srcs[0], at, bytes, from_wide);
    for (unsigned k = 1; k < n; k++)
        sum = vec_combine(row, sum, vec_load_term(row, srcs[k], at, bytes, from_wide));
    FOR_UNROLLED (pair, pairs) {
        if (!from_wide)
            vec_zip32(&sum.parts[2 * pair], &sum.parts[2 * pair + 1]);
        else if (!to_wide)
            vec_unzip32(&sum.parts[2 * pair], &sum.parts[2 * pair + 1]);
    }
    if (!to_wide) {
        vec_store_some(dst + at, vec_end(row, sum, divisor), bytes);
        return;
    }
    FOR_UNROLLED (p, parts)
        if (p * VEC_BYTES < bytes * parts)
            vec_store_some(dst + at * parts + p * VEC_BYTES, vec_finish(row, sum.parts[p], divisor),
                           bytes * parts - p * VEC_BYTES);
}

VEC_INLINE ucc_status_t vec_reduce_wide(const vec_row_t *row, char *dst, const char *const *srcs,
                                        unsigned n, size_t bytes, uint32_t ranks, unsigned flags)
{
    const vec_divisor_t divisor = vec_divisor(ranks);
    size_t              at      = 0;
    for (; at + VEC_BYTES <= bytes; at += VEC_BYTES)
        vec_reduce_wide_step(row, dst, srcs, n, at, VEC_BYTES, divisor, flags);
    if (at < bytes)
        vec_reduce_wide_step(row, dst, srcs, n, at, bytes - at, divisor, flags);
    vec_leave();
    return UCC_OK;
}

/* `row` multiplies, and its accumulators have `factor_bytes`. */
VEC_INLINE void vec_scale(const vec_row_t *row, size_t factor_bytes, char *dst, const char *src,
                          size_t bytes, uint64_t factor)
{
    vec_accumulator_t factors;
    for (size_t filled = factor_bytes; filled < sizeof(factor); filled *= 2)
        factor |= factor << 8 * filled;
    FOR_UNROLLED (p, VEC_MOST_PARTS)
        factors.parts[p] = (vec_t){0} + factor;
    for (size_t at = 0; at < bytes; at += VEC_BYTES) {
        const vec_accumulator_t x = vec_begin(row, vec_load_some(src + at, bytes - at));
        vec_store_some(dst + at, vec_end(row, vec_combine(row, x, factors), vec_divisor(1)),
                       bytes - at);
    }
    vec_leave();
}

/* ---- Copies ---- */

/* The copy has read all before `at`. It stays a line behind, since its loads need not be aligned.
 */
VEC_INLINE void vec_hand_back(const char *src, size_t at, unsigned flags)
{
    if ((flags & TUTTI_COPY_HAND_BACK) && at >= LINE_BYTES)
        ((volatile char *)src)[at - LINE_BYTES] = 0;
}

VEC_CALLED void vec_copy_streaming(char *dst, const char *src, size_t bytes, unsigned flags)
{
    const size_t head = -(uintptr_t)dst % LINE_BYTES, tail = bytes - (bytes - head) % LINE_BYTES;
    memcpy(dst, src, head);
    for (size_t at = head; at < tail; at += LINE_BYTES) {
        FOR_UNROLLED (v, LINE_VECTORS)
            vec_stream(dst + at + v * VEC_BYTES, vec_load(src + at + v * VEC_BYTES));
        vec_hand_back(src, at, flags);
    }
    memcpy(dst + tail, src + tail, bytes - tail);
    vec_stream_fence();
}

VEC_FN void vec_copy_line(char *dst, const char *src)
{
    FOR_UNROLLED (v, LINE_VECTORS)
        vec_store(dst + v * VEC_BYTES, vec_load(src + v * VEC_BYTES));
}

/* glibc copies by a string move, which on Zen 3 takes five times as long where the target lies a
 * few bytes ahead of the source within a page, as malloc's buffers often do. */
VEC_INLINE void vec_copy_lines(char *dst, const char *src, size_t bytes, unsigned flags)
{
    if (bytes < 4 * LINE_BYTES) {
        memcpy(dst, src, bytes);
        return;
    }
    const size_t last = bytes - LINE_BYTES;
    vec_copy_line(dst, src);
    for (size_t at = LINE_BYTES - (uintptr_t)dst % LINE_BYTES; at < last; at += LINE_BYTES) {
        if (at + AHEAD_BYTES / 2 < bytes) {
            __builtin_prefetch(src + at + AHEAD_BYTES / 2);
            TUTTI_PREFETCH_WRITE(dst + at + AHEAD_BYTES / 2);
        }
        vec_copy_line(dst + at, src + at);
        vec_hand_back(src, at, flags);
    }
    vec_copy_line(dst + last, src + last);
}

/* On a Skylake Xeon, whose core the others share, 32 MiB take a fifth less through the cache. */
VEC_FN bool vec_streaming_pays(void)
{
#ifdef __x86_64__
    return !__builtin_cpu_is("skylake-avx512") && !__builtin_cpu_is("cascadelake") &&
           !__builtin_cpu_is("cooperlake");
#else
    return true;
#endif
}

VEC_CALLED ucc_status_t vec_copy(void *dst, const void *src, size_t bytes, unsigned flags)
{
    if (bytes == 0 || dst == src)
        return UCC_OK;
    if ((flags & TUTTI_COPY_STREAM) && bytes >= STREAM_BYTES && vec_streaming_pays())
        vec_copy_streaming(dst, src, bytes, flags);
    else if (flags & TUTTI_COPY_HAND_BACK)
        vec_copy_lines(dst, src, bytes, TUTTI_COPY_HAND_BACK);
    else
        vec_copy_cached(dst, src, bytes);
    return UCC_OK;
}

/* ---- The kernels ---- */

typedef ucc_status_t (*vec_part_fn)(char *dst, const char *const *srcs, unsigned n, size_t at,
                                    size_t end, uint32_t ranks);
typedef ucc_status_t (*vec_wide_fn)(char *dst, const char *const *srcs, unsigned n, size_t bytes,
                                    uint32_t ranks, unsigned flags);

/* Out of line, so that no kernel has its large stack frame. */
VEC_CALLED ucc_status_t vec_fold_with_cuts(const tutti_reduction_t *reduction, void *dst,
                                           const void *const *srcs, unsigned n, size_t count,
                                           unsigned flags)
{
    return tutti_fold(reduction, dst, srcs, n, count, flags);
}

VEC_INLINE ucc_status_t vec_reduce(const vec_row_t *row, vec_part_fn part, vec_wide_fn wide,
                                   size_t element_bytes, const tutti_reduction_t *reduction,
                                   char *dst, const char *const *srcs, unsigned n, size_t count,
                                   unsigned flags)
{
    const size_t   bytes = count * reduction->element_bytes;
    const uint32_t ranks = row->finish ? tutti_reduction_divisor(reduction, flags) : 1;
    if (TUTTI_UNLIKELY(tutti_fold_needs_cuts(reduction, n, flags)))
        return vec_fold_with_cuts(reduction, dst, (const void *const *)srcs, n, count, flags);
    if (row->format->widen && (flags & (TUTTI_REDUCE_FROM_WIDE | TUTTI_REDUCE_TO_WIDE)))
        return wide(dst, srcs, n, bytes, ranks, flags);
    if (n == 1 && ranks == 1)
        return vec_copy(dst, srcs[0], bytes, (flags & TUTTI_REDUCE_STREAM) ? TUTTI_COPY_STREAM : 0);
    if (bytes < LINE_BYTES)
        return bytes ? part(dst, srcs, n, 0, bytes, ranks) : UCC_OK;

    const bool   align  = bytes >= ALIGN_BYTES && (uintptr_t)dst % element_bytes == 0;
    const size_t head   = align ? -(uintptr_t)dst % LINE_BYTES : 0;
    const size_t tail   = bytes - (bytes - head) % LINE_BYTES;
    const bool   stream = align && (flags & TUTTI_REDUCE_STREAM) && bytes >= STREAM_BYTES;
    if (head)
        part(dst, srcs, n, 0, head, ranks);
    if (n == 2 && !stream) /* The commonest case gets a loop without the others' branches. */
        vec_reduce_lines(row, dst, srcs, 2, head, tail, ranks, false);
    else
        vec_reduce_lines(row, dst, srcs, n, head, tail, ranks, stream);
    return tail < bytes ? part(dst, srcs, n, tail, bytes, ranks) : UCC_OK;
}

#define VEC_KERNEL(OP, element, combine, finish, datatypes)                                       \
    static const vec_row_t  OP##_##element##_row = {&vec_##element, vec_##combine, vec_##finish}; \
    VEC_CALLED ucc_status_t OP##_##element##_part(char *dst, const char *const *srcs, unsigned n, \
                                                  size_t at, size_t end, uint32_t ranks)          \
    {                                                                                             \
        return vec_reduce_part(&OP##_##element##_row, dst, srcs, n, at, end, ranks);              \
    }                                                                                             \
    VEC_CALLED ucc_status_t OP##_##element##_wide(char *dst, const char *const *srcs, unsigned n, \
                                                  size_t bytes, uint32_t ranks, unsigned flags)   \
    {                                                                                             \
        return vec_reduce_wide(&OP##_##element##_row, dst, srcs, n, bytes, ranks, flags);         \
    }                                                                                             \
    VEC_CALLED ucc_status_t OP##_##element(const tutti_reduction_t *reduction, void *dst,         \
                                           const void *const *srcs, unsigned n, size_t count,     \
                                           unsigned flags)                                        \
    {                                                                                             \
        return vec_reduce(&OP##_##element##_row, OP##_##element##_part, OP##_##element##_wide,    \
                          element##_BYTES, reduction, dst, (const char *const *)srcs, n, count,   \
                          flags);                                                                 \
    }
TUTTI_VECTOR_REDUCTIONS(VEC_KERNEL)

#define VEC_SCALE(element, wide, datatypes)                                                    \
    VEC_CALLED void scale_##element(void *dst, const void *src, size_t bytes, uint64_t factor) \
    {                                                                                          \
        vec_scale(&PROD_##element##_row, wide##_BYTES, dst, src, bytes, factor);               \
    }
TUTTI_SCALES(VEC_SCALE)

#define VEC_ENTRY(OP, element, combine, finish, datatypes) OP##_##element,
#define VEC_SCALE_ENTRY(element, wide, datatypes)          scale_##element,
#define VEC_KERNELS(usable_fn)                                                                 \
    {                                                                                          \
        .usable = (usable_fn), .copy = vec_copy, .rows = {TUTTI_VECTOR_REDUCTIONS(VEC_ENTRY)}, \
        .scales = {TUTTI_SCALES(VEC_SCALE_ENTRY)},                                             \
    }

#endif
