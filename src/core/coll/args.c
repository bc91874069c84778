/* Reads ucc_coll_args_t: which fields count on which rank, and whether they make sense. */
#include "core/coll/args.h"

#include "core/coll/one_sided.h"
#include "core/coll/open_mpi.h"
#include "core/coll/request.h"
#include "core/mem/buffers.h"
#include "core/mem/datatype.h"
#include "utils/hash.h"

#include <stdlib.h>

#define ARGS_KNOWN_FIELDS TUTTI_BITS_UP_TO(UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH)
/* The bits from the first hint on are hints too, which never change a result. */
#define ARGS_KNOWN_FLAGS                                    \
    (TUTTI_BITS_UP_TO(UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL) | \
     ~((uint64_t)UCC_COLL_ARGS_HINT_OPTIMIZE_OVERLAP_CPU - 1))

typedef struct {
    tutti_request_t *request;
    tutti_call_t    *call;
    uint64_t         flags;
    ucc_status_t     refusal;
    bool             open_mpi;
    bool             fast; /* It gives up in silence on all that is not plain, as if refusing. */
} args_reader_t;

static TUTTI_INLINE bool args_give_up(args_reader_t *reader)
{
    if (reader->fast)
        reader->refusal = UCC_ERR_NOT_SUPPORTED;
    return reader->fast;
}

#define ARGS_FAIL(reader, status, format, ...)                         \
    ((status) = args_give_up(reader) || (status)                       \
                    ? (status)                                         \
                    : tutti_fail(UCC_ERR_INVALID_PARAM, "%s: " format, \
                                 tutti_coll_name((reader)->call->type), __VA_ARGS__))
#define ARGS_REFUSE(reader, ...) ARGS_FAIL(reader, (reader)->refusal, __VA_ARGS__)
/* For errors that other ranks cannot see. */
#define ARGS_FAULT(reader, ...) ARGS_FAIL(reader, (reader)->request->fault, __VA_ARGS__)

/* Swaps a buffer of `count` elements that pack for their image. Returns an element's bytes. */
TUTTI_COLD static size_t args_pack(args_reader_t *reader, tutti_buffer_t *buffer,
                                   ucc_datatype_t datatype, uint64_t count, size_t *bytes)
{
    tutti_request_t *request = reader->request;
    tutti_image_t    image   = {.user = buffer->base, .count = count, .datatype = datatype};
    ucc_status_t     status  = UCC_OK;

    if (!tutti_datatype_packs(datatype))
        ARGS_REFUSE(reader, "%#lx is no datatype", datatype);
    else if (count && !image.user)
        ARGS_FAULT(reader, "a buffer of %lu elements is NULL", count);
    else if (count &&
             (status = tutti_datatype_packed_bytes(datatype, image.user, count, &image.bytes)) ==
                 UCC_OK &&
             !(buffer->base = tutti_packing_add(&request->packing, image)))
        status = UCC_ERR_NO_MEMORY;
    if (status != UCC_OK)
        request->fault = status;
    buffer->mem_type = UCC_MEMORY_TYPE_HOST;
    *bytes           = image.bytes;
    return count ? image.bytes / count : 0;
}

/* A buffer of `count` elements, in equal blocks. */
static TUTTI_INLINE void args_even(args_reader_t *reader, tutti_buffer_t *buffer,
                                   const ucc_coll_buffer_info_t *info, uint64_t count,
                                   uint32_t blocks)
{
    const size_t element = reader->fast ? tutti_predefined_bytes(info->datatype)
                                        : tutti_datatype_bytes(info->datatype);
    size_t       bytes   = 0;

    *buffer = (tutti_buffer_t){.base = info->buffer, .blocks = blocks, .mem_type = info->mem_type};
    if (TUTTI_UNLIKELY(!element)) {
        args_reader_t copy   = *reader; /* Or the reader could not stay in registers. */
        size_t        packed = 0;
        if (args_give_up(reader))
            return;
        args_pack(&copy, buffer, info->datatype, count, &packed);
        reader->refusal = copy.refusal;
        bytes           = packed;
    } else if (TUTTI_UNLIKELY(__builtin_mul_overflow(count, element, &bytes) ||
                              bytes > PTRDIFF_MAX)) {
        ARGS_REFUSE(reader, "the size of %lu elements of %zu bytes overflows", count, element);
        bytes = 0;
    }
    buffer->block_bytes = blocks == 1 ? bytes : bytes / blocks;
    if (TUTTI_UNLIKELY(buffer->block_bytes * blocks != bytes))
        ARGS_REFUSE(reader, "a count of %lu does not divide among %u ranks", count, blocks);
}

static TUTTI_INLINE void args_whole(args_reader_t *reader, tutti_buffer_t *buffer,
                                    const ucc_coll_buffer_info_t *info, uint32_t blocks)
{
    args_even(reader, buffer, info, info->count, blocks);
}

tutti_span_t *tutti_args_spans(tutti_request_t *request, const tutti_buffer_t *side)
{
    const size_t size = request->team->size;
    if (!request->spans && !(request->spans = malloc(2 * size * sizeof(tutti_span_t)))) {
        request->fault =
            tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for the counts of %zu ranks", size);
        return NULL;
    }
    return request->spans + (side == &request->call.dst ? size : 0);
}

/* UCC's 32-bit displacements are unsigned, but Open MPI passes its signed ones as they are. They
 * can only be meant as unsigned if the counts are that large too. */
static ptrdiff_t args_displacement(const args_reader_t *reader, const ucc_aint_t *array, uint32_t i,
                                   uint64_t total)
{
    if (reader->flags & UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT)
        return (ptrdiff_t)array[i];
    return total > INT32_MAX ? (ptrdiff_t)((const uint32_t *)array)[i]
                             : ((const int32_t *)array)[i];
}

/* Turns spans of elements into spans of bytes, and returns their sum. */
static size_t args_scale(args_reader_t *reader, tutti_span_t *spans, size_t element)
{
    size_t sum = 0;
    for (tutti_span_t *span = spans; span < spans + reader->call->size; span++) {
        ptrdiff_t end;
        if (__builtin_mul_overflow(span->bytes, element, &span->bytes) ||
            __builtin_mul_overflow(span->offset, element, &span->offset) ||
            __builtin_add_overflow(span->offset, span->bytes, &end) ||
            __builtin_add_overflow(sum, span->bytes, &sum) || sum > PTRDIFF_MAX) {
            ARGS_FAULT(reader, "the count or displacement of rank %td overflows", span - spans);
            *span = (tutti_span_t){0, 0};
            sum   = 0;
        }
    }
    return sum;
}

/* A block for each rank, with its own count. Without `displaced` they lie back to back. Returns the
 * bytes of all. */
static size_t args_varied(args_reader_t *reader, tutti_buffer_t *buffer,
                          const ucc_coll_buffer_info_v_t *info, bool displaced)
{
    const uint32_t size  = reader->call->size;
    tutti_span_t  *spans = tutti_args_spans(reader->request, buffer);
    uint64_t       total = 0, reach = 0;

    *buffer = (tutti_buffer_t){.base = info->buffer, .blocks = size, .mem_type = info->mem_type};
    const uint64_t contiguous = buffer == &reader->call->dst ? UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER
                                                             : UCC_COLL_ARGS_FLAG_CONTIG_SRC_BUFFER;
    if (!info->displacements && (reader->flags & contiguous)) /* Some of UCC's never read them. */
        displaced = false;
    if (!info->counts || (displaced && !info->displacements))
        ARGS_FAULT(reader, "the %s are NULL", info->counts ? "displacements" : "counts");
    if (!spans || !info->counts || (displaced && !info->displacements) || reader->request->fault)
        return 0;
    for (uint32_t i = 0; i < size; i++) {
        spans[i].offset = (ptrdiff_t)total;
        spans[i].bytes  = reader->flags & UCC_COLL_ARGS_FLAG_COUNT_64BIT
                              ? info->counts[i]
                              : ((const uint32_t *)info->counts)[i];
        total += spans[i].bytes;
    }
    size_t element = tutti_datatype_bytes(info->datatype), bytes = 0;
    for (uint32_t i = 0; i < size; i++) {
        if (displaced)
            spans[i].offset =
                spans[i].bytes ? args_displacement(reader, info->displacements, i, total) : 0;
        if (!element && spans[i].offset < 0)
            ARGS_FAULT(reader, "rank %u's displacement is negative, in a type that packs", i);
        reach = MAX(reach, (uint64_t)spans[i].offset + spans[i].bytes);
    }
    if (!element && !reader->request->fault)
        element = args_pack(reader, buffer, info->datatype, reach, &bytes);
    if (element * reach != bytes && bytes)
        ARGS_FAULT(reader, "%lu elements pack to %zu bytes, so they differ in size", reach, bytes);
    buffer->spans = spans;
    return args_scale(reader, spans, element);
}

static TUTTI_INLINE tutti_buffer_t args_own_block(const tutti_call_t   *call,
                                                  const tutti_buffer_t *all)
{
    return (tutti_buffer_t){.base        = tutti_block_at(all, call->rank),
                            .block_bytes = tutti_block_bytes(all, call->rank),
                            .blocks      = 1,
                            .mem_type    = all->mem_type};
}

static TUTTI_INLINE void args_match(args_reader_t *reader, size_t src_bytes, size_t dst_bytes)
{
    if (TUTTI_UNLIKELY(src_bytes != dst_bytes) && !(reader->open_mpi && src_bytes < dst_bytes &&
                                                    (reader->call->type & TUTTI_COLLS_WITH_ROOM)))
        ARGS_FAULT(reader,
                   "this rank's block has %zu bytes in the source, but %zu in the destination",
                   src_bytes, dst_bytes);
}

/* The side of a gather or a scatter that holds this rank's block alone. */
static TUTTI_INLINE void args_single(args_reader_t *reader, tutti_buffer_t *one,
                                     const ucc_coll_buffer_info_t *info, const tutti_buffer_t *all)
{
    tutti_call_t *call = reader->call;
    if (call->in_place) {
        *one = args_own_block(call, all);
        return;
    }
    args_whole(reader, one, info, 1);
    if (all->blocks)
        args_match(reader, tutti_block_bytes(&call->src, one == &call->src ? 0 : call->rank),
                   tutti_block_bytes(&call->dst, one == &call->dst ? 0 : call->rank));
}

/* As in UCC, the first ranks take one more element each where the count does not divide. */
TUTTI_COLD static void args_uneven_scatter(args_reader_t reader, const ucc_coll_buffer_info_t *info)
{
    tutti_call_t  *call  = reader.call;
    tutti_span_t  *spans = tutti_args_spans(reader.request, &call->src);
    const uint64_t each = info->count / call->size, rest = info->count % call->size;

    call->src = (tutti_buffer_t){info->buffer, 0, spans, call->size, info->mem_type};
    if (!spans)
        return;
    for (uint32_t i = 0; i < call->size; i++)
        spans[i] = (tutti_span_t){(ptrdiff_t)(i * each + MIN(i, rest)), each + (i < rest)};
    call->bytes = args_scale(&reader, spans, call->reduction.element_bytes);
    call->type  = UCC_COLL_TYPE_REDUCE_SCATTERV;
}

static TUTTI_INLINE void args_reduce_scatter(args_reader_t *reader, const ucc_coll_args_t *args,
                                             bool varied)
{
    tutti_call_t                 *call  = reader->call;
    const ucc_coll_buffer_info_t *whole = call->in_place ? &args->dst.info : &args->src.info;

    if (varied) {
        call->bytes = args_varied(reader, &call->src, &args->dst.info_v, false);
        if (!call->in_place) {
            call->src.base     = args->src.info.buffer;
            call->src.mem_type = args->src.info.mem_type;
        }
    } else if (whole->count % call->size) {
        if (args_give_up(reader))
            return;
        args_uneven_scatter(*reader, whole);
    } else {
        args_whole(reader, &call->src, whole, call->size);
        call->bytes = call->src.block_bytes * call->size;
    }
    call->dst = args_own_block(call, &call->src);
    if (call->in_place)
        return;
    call->dst.base       = varied ? args->dst.info_v.buffer : args->dst.info.buffer;
    call->dst.mem_type   = varied ? args->dst.info_v.mem_type : args->dst.info.mem_type;
    const size_t element = call->reduction.element_bytes;
    if (!varied && TUTTI_UNLIKELY(args->dst.info.count * element < call->dst.block_bytes))
        ARGS_FAULT(reader,
                   "this rank's block has %zu bytes in the source, but %zu in the destination",
                   call->dst.block_bytes, args->dst.info.count * element);
    /* UCC never reads this count, so a client may leave it at 0. */
    if (varied && args->src.info.count && args->src.info.count < call->bytes / element)
        ARGS_FAULT(reader, "the counts add up to %zu, but the source has %lu elements",
                   call->bytes / element, args->src.info.count);
}

/* Reads the blocks that this rank puts: their lengths are the source's, their places the peers'. */
TUTTI_COLD static void args_one_sided(args_reader_t *reader, const ucc_coll_args_t *args)
{
    tutti_request_t         *request = reader->request;
    tutti_call_t            *call    = reader->call;
    ucc_coll_buffer_info_v_t places  = args->dst.info_v;

    if (!tutti_datatype_bytes(args->src.info_v.datatype) ||
        !tutti_datatype_bytes(places.datatype)) {
        ARGS_REFUSE(reader, "%s takes only contiguous types", "@onesided");
        return;
    }
    places.counts = args->src.info_v.counts;
    args_varied(reader, &call->src, &args->src.info_v, true);
    args_varied(reader, &call->dst, &places, true);
    if (request->fault)
        return;
    for (uint32_t rank = 0; rank < call->size; rank++)
        tutti_args_spans(request, &call->dst)[rank].bytes = call->src.spans[rank].bytes;
    request->fault = tutti_one_sided_create(request);
}

static TUTTI_INLINE void args_reduction(args_reader_t *reader, const ucc_coll_args_t *args,
                                        bool receives)
{
    tutti_call_t        *call     = reader->call;
    const ucc_datatype_t datatype = call->type == UCC_COLL_TYPE_REDUCE_SCATTERV
                                        ? args->dst.info_v.datatype
                                    : receives ? args->dst.info.datatype
                                               : args->src.info.datatype;

    if (!tutti_reduction_recall(&call->reduction, datatype, args->op, call->size) &&
        !args_give_up(reader))
        reader->refusal = tutti_reduction_resolve(&call->reduction);
    if (TUTTI_UNLIKELY(!call->in_place && args->src.info.datatype != datatype && !reader->refusal))
        ARGS_FAULT(reader, "the source is %s, but the destination is %s",
                   tutti_datatype_name(tutti_datatype_code(args->src.info.datatype)),
                   tutti_datatype_name(tutti_datatype_code(datatype)));
}

/* `receives` is false away from the root of a rooted call, where the root's side is ignored. */
static TUTTI_INLINE void args_buffers(args_reader_t *reader, const ucc_coll_args_t *args,
                                      ucc_coll_type_t type, bool receives)
{
    tutti_call_t *call = reader->call;
    switch (type) {
    case UCC_COLL_TYPE_BCAST:
        args_whole(reader, &call->src, &args->src.info, 1);
        call->dst      = call->src;
        call->in_place = true;
        call->bytes    = call->src.block_bytes;
        break;
    case UCC_COLL_TYPE_ALLREDUCE:
    case UCC_COLL_TYPE_REDUCE:
        if (receives)
            args_whole(reader, &call->dst, &args->dst.info, 1);
        if (call->in_place)
            call->src = call->dst;
        else
            args_whole(reader, &call->src, &args->src.info, 1);
        if (receives)
            args_match(reader, call->src.block_bytes, call->dst.block_bytes);
        call->bytes = receives ? call->dst.block_bytes : call->src.block_bytes;
        break;
    case UCC_COLL_TYPE_ALLGATHER:
    case UCC_COLL_TYPE_GATHER:
        if (receives)
            args_whole(reader, &call->dst, &args->dst.info, call->size);
        args_single(reader, &call->src, &args->src.info, &call->dst);
        call->bytes = (receives ? call->dst.block_bytes : call->src.block_bytes) * call->size;
        break;
    case UCC_COLL_TYPE_ALLGATHERV:
    case UCC_COLL_TYPE_GATHERV:
        if (receives)
            call->bytes = args_varied(reader, &call->dst, &args->dst.info_v, true);
        args_single(reader, &call->src, &args->src.info, &call->dst);
        break;
    case UCC_COLL_TYPE_SCATTER:
        if (receives)
            args_whole(reader, &call->src, &args->src.info, call->size);
        args_single(reader, &call->dst, &args->dst.info, &call->src);
        call->bytes = (receives ? call->src.block_bytes : call->dst.block_bytes) * call->size;
        break;
    case UCC_COLL_TYPE_SCATTERV:
        if (receives)
            args_varied(reader, &call->src, &args->src.info_v, true);
        args_single(reader, &call->dst, &args->dst.info, &call->src);
        break;
    case UCC_COLL_TYPE_ALLTOALL:
        args_whole(reader, &call->dst, &args->dst.info, call->size);
        if (call->in_place)
            call->src = call->dst;
        else
            args_whole(reader, &call->src, &args->src.info, call->size);
        args_match(reader, call->src.block_bytes, call->dst.block_bytes);
        call->bytes = call->dst.block_bytes * call->size;
        break;
    case UCC_COLL_TYPE_ALLTOALLV:
        if (TUTTI_UNLIKELY(tutti_one_sided_wanted(reader->request->team, args))) {
            args_one_sided(reader, args);
            break;
        }
        args_varied(reader, &call->dst, &args->dst.info_v, true);
        if (call->in_place)
            call->src = call->dst;
        else
            args_varied(reader, &call->src, &args->src.info_v, true);
        args_match(reader, tutti_block_bytes(&call->src, call->rank),
                   tutti_block_bytes(&call->dst, call->rank));
        break;
    case UCC_COLL_TYPE_REDUCE_SCATTER:
    case UCC_COLL_TYPE_REDUCE_SCATTERV:
        args_reduce_scatter(reader, args, type == UCC_COLL_TYPE_REDUCE_SCATTERV);
        break;
    default:
        break;
    }
}

/* The rank within the active set of a team's rank, or TUTTI_NO_RANK. */
static uint32_t args_set_rank(const tutti_request_t *request, uint64_t member)
{
    const int64_t distance = (int64_t)(member - request->set.start);
    const int64_t rank     = distance / request->set.stride;
    return distance % request->set.stride || rank < 0 || rank >= request->call.size
               ? TUTTI_NO_RANK
               : (uint32_t)rank;
}

TUTTI_COLD static void args_tagged(args_reader_t *reader, const ucc_coll_args_t *args)
{
    tutti_request_t *request = reader->request;
    tutti_call_t    *call    = reader->call;

    if (!(args->mask & UCC_COLL_ARGS_FIELD_ACTIVE_SET))
        return;
    const uint64_t start = args->active_set.start, size = args->active_set.size;
    const int64_t  stride = size == 1 ? 1 : args->active_set.stride, members = call->size;
    if (!size || size > call->size || start >= call->size || !stride || stride > members ||
        stride < -members || start + (size - 1) * (uint64_t)stride >= call->size) {
        ARGS_REFUSE(reader,
                    "the active set (start %lu, stride %ld, size %lu) leaves the team of %u", start,
                    args->active_set.stride, size, call->size);
        return;
    }
    request->set = (tutti_rank_set_t){(uint32_t)start, (int32_t)stride};
    call->size   = (uint32_t)size;
    if ((call->rank = args_set_rank(request, call->rank)) == TUTTI_NO_RANK)
        ARGS_REFUSE(reader, "rank %u is not in the active set", request->team->rank);
}

static TUTTI_INLINE void args_root(args_reader_t *reader, uint64_t root)
{
    tutti_call_t *call = reader->call;
    if (TUTTI_UNLIKELY(reader->request->team->roots_are_endpoints))
        root = tutti_open_mpi_root(reader->request->team, root);
    if (TUTTI_UNLIKELY(root >= reader->request->team->size))
        ARGS_REFUSE(reader, "root %lu is out of range in a team of %u", root,
                    reader->request->team->size);
    else if (reader->fast || !reader->request->tagged)
        call->root = (uint32_t)root;
    else if ((call->root = args_set_rank(reader->request, root)) == TUTTI_NO_RANK)
        ARGS_REFUSE(reader, "root %lu is not in the active set", root);
}

/* A difference in the collective, type or operation alone always shows in the check's low bits. */
static TUTTI_INLINE void args_sign(tutti_request_t *request, ucc_coll_type_t type, bool predefined)
{
    tutti_call_t     *call      = &request->call;
    tutti_signature_t signature = {.bytes = call->bytes,
                                   .root  = call->root,
                                   .coll  = (uint8_t)__builtin_ctz(type),
                                   .valid = true};

    if (type & TUTTI_COLLS_REDUCING) {
        signature.datatype = (uint8_t)(predefined ? TUTTI_DATATYPE_CODE(call->reduction.datatype)
                                                  : tutti_datatype_code(call->reduction.datatype));
        signature.op       = (uint8_t)call->reduction.op;
    }
    if (type == UCC_COLL_TYPE_ALLTOALLV) /* A one-sided call must match no ordinary one. */
        signature.op = request->one_sided != NULL;
    uint64_t hash = tutti_hash(call->bytes, call->root);
    if (TUTTI_UNLIKELY(type & (UCC_COLL_TYPE_ALLGATHERV | UCC_COLL_TYPE_REDUCE_SCATTERV))) {
        const tutti_buffer_t *all = type & TUTTI_COLLS_REDUCING ? &call->src : &call->dst;
        for (uint32_t i = 0; i < all->blocks; i++)
            hash = tutti_hash(hash, tutti_block_bytes(all, i));
    }
    request->signature = signature;
    request->check     = (uint32_t)hash ^ signature.datatype ^
                     (uint32_t)signature.op << TUTTI_CHECK_OP_SHIFT ^ (uint32_t)signature.coll << 9;
}

static TUTTI_INLINE ucc_status_t args_read(tutti_request_t *request,
                                           const ucc_coll_args_t *restrict args,
                                           ucc_coll_type_t type, bool fast)
{
    tutti_call_t *call   = &request->call;
    args_reader_t reader = {.request  = request,
                            .call     = call,
                            .flags    = args->mask & UCC_COLL_ARGS_FIELD_FLAGS ? args->flags : 0,
                            .open_mpi = !fast && tutti_under_mpi(request->team->context),
                            .fast     = fast};

    if (fast && ((args->mask & ~ARGS_KNOWN_FIELDS) |
                 (reader.flags & (UCC_COLL_ARGS_FLAG_TIMEOUT | ~ARGS_KNOWN_FLAGS))))
        return UCC_ERR_NOT_SUPPORTED;
    if (!fast &&
        (tutti_mask_check("ucc_collective_init: mask", args->mask, ARGS_KNOWN_FIELDS) != UCC_OK ||
         tutti_mask_check("ucc_collective_init: flags", reader.flags, ARGS_KNOWN_FLAGS) != UCC_OK))
        return UCC_ERR_NOT_SUPPORTED;
    call->dst_is_room = false;
    request->tagged   = !fast && (args->mask & TUTTI_FIELDS_TAGGED);
    call->type        = type;
    call->root        = 0;
    call->bytes       = 0;
    call->src = call->dst = (tutti_buffer_t){0};
    call->reduction       = (tutti_reduction_t){.element_bytes = 1};
    if (TUTTI_UNLIKELY(reader.flags & UCC_COLL_ARGS_FLAG_TIMEOUT)) {
        if (!((request->timeout = args->timeout) >= 0))
            ARGS_FAULT(&reader, "a timeout of %g s makes no sense", args->timeout);
    }
    if (!fast && request->tagged)
        args_tagged(&reader, args);
    if ((type & TUTTI_COLLS_ROOTED) && !reader.refusal)
        args_root(&reader, args->root);

    const bool receives = !(type & TUTTI_COLLS_ROOTED) || call->rank == call->root;
    call->in_place      = receives && (reader.flags & UCC_COLL_ARGS_FLAG_IN_PLACE);
    if ((type & TUTTI_COLLS_REDUCING) && !reader.refusal)
        args_reduction(&reader, args, receives);
    if (!reader.refusal)
        args_buffers(&reader, args, type, receives);
    if (TUTTI_UNLIKELY(reader.refusal))
        return reader.refusal;
    if (reader.open_mpi && !request->fault && !request->packing)
        request->fault = tutti_open_mpi_adapt(request);
    if (!fast && (call->type & TUTTI_COLLS_PRIVATE_COUNTS))
        call->bytes = 0;
    if ((fast || !request->fault) && !(type & TUTTI_COLLS_EMPTY) && !tutti_buffers_plain(call)) {
        if (args_give_up(&reader))
            return reader.refusal;
        request->fault = tutti_buffers_check(call);
    }
    /* A gather or a scatter keeps its name, though it may run as the call with counts. */
    args_sign(request, fast || (type & TUTTI_COLLS_ROOTED) ? type : call->type, fast);
    return UCC_OK;
}

#define ARGS_CASE(name)        \
    case UCC_COLL_TYPE_##name: \
        return args_read(request, args, UCC_COLL_TYPE_##name, true) == UCC_OK

/* The compiler makes a copy of the reader for each of these, in which the rest falls away. */
bool tutti_args_read_fast(tutti_request_t *request, const ucc_coll_args_t *args)
{
    switch (args->coll_type) {
        ARGS_CASE(ALLGATHER);
        ARGS_CASE(ALLREDUCE);
        ARGS_CASE(ALLTOALL);
        ARGS_CASE(BARRIER);
        ARGS_CASE(BCAST);
        ARGS_CASE(REDUCE_SCATTER);
    default:
        return false;
    }
}

ucc_status_t tutti_args_read(tutti_request_t *request, const ucc_coll_args_t *args)
{
    if (!tutti_coll_valid(args->coll_type))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%#x is no collective", (unsigned)args->coll_type);
    return args_read(request, args, args->coll_type, false);
}
