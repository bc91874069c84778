/* Predefined and users' datatypes: their sizes and names, their reductions, and packing. */
#include "core/mem/datatype.h"

#include "utils/fold.h"

#include <ucc/api/tutti_ext.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { CODE_INVALID = 30, CODE_USER = 31 };

/* The stack room for a user's reduction whose result must not overwrite a source yet. */
#define DETOUR_BYTES 4096

struct ucc_dt_generic {
    size_t               bytes; /* 0 where it packs. */
    void                *context;
    ucc_generic_dt_ops_t ops; /* Its `flags` is 0 where the caller's mask left them out. */
};

#define CODE TUTTI_DATATYPE_CODE
#define PAIR_BYTES(type) \
    sizeof(struct {      \
        type value;      \
        int  index;      \
    })

const tutti_predefined_t tutti_predefined[TUTTI_DATATYPE_CODES] = {
    [CODE(UCC_DT_INT8)]             = {1, "int8"},
    [CODE(UCC_DT_INT16)]            = {2, "int16"},
    [CODE(UCC_DT_INT32)]            = {4, "int32"},
    [CODE(UCC_DT_INT64)]            = {8, "int64"},
    [CODE(UCC_DT_INT128)]           = {16, "int128"},
    [CODE(UCC_DT_UINT8)]            = {1, "uint8"},
    [CODE(UCC_DT_UINT16)]           = {2, "uint16"},
    [CODE(UCC_DT_UINT32)]           = {4, "uint32"},
    [CODE(UCC_DT_UINT64)]           = {8, "uint64"},
    [CODE(UCC_DT_UINT128)]          = {16, "uint128"},
    [CODE(UCC_DT_FLOAT16)]          = {2, "float16"},
    [CODE(UCC_DT_FLOAT32)]          = {4, "float32"},
    [CODE(UCC_DT_FLOAT64)]          = {8, "float64"},
    [CODE(UCC_DT_BFLOAT16)]         = {2, "bfloat16"},
    [CODE(UCC_DT_FLOAT128)]         = {sizeof(long double), "float128"},
    [CODE(UCC_DT_FLOAT32_COMPLEX)]  = {8, "float32_complex"},
    [CODE(UCC_DT_FLOAT64_COMPLEX)]  = {16, "float64_complex"},
    [CODE(UCC_DT_FLOAT128_COMPLEX)] = {2 * sizeof(long double), "float128_complex"},
    [CODE(TUTTI_DT_FLOAT8_E4M3)]    = {1, "float8_e4m3"},
    [CODE(TUTTI_DT_FLOAT8_E5M2)]    = {1, "float8_e5m2"},
    [CODE(TUTTI_DT_FLOAT32_INDEX)]  = {PAIR_BYTES(float), "float32_index"},
    [CODE(TUTTI_DT_FLOAT64_INDEX)]  = {PAIR_BYTES(double), "float64_index"},
    [CODE(TUTTI_DT_FLOAT128_INDEX)] = {PAIR_BYTES(long double), "float128_index"},
    [CODE(TUTTI_DT_INT16_INDEX)]    = {PAIR_BYTES(int16_t), "int16_index"},
    [CODE(TUTTI_DT_INT32_INDEX)]    = {PAIR_BYTES(int32_t), "int32_index"},
    [CODE(TUTTI_DT_INT64_INDEX)]    = {PAIR_BYTES(int64_t), "int64_index"},
    [CODE_USER]                     = {0, "user-defined"},
};

static const char *const op_names[UCC_OP_LAST] = {
    [UCC_OP_SUM] = "sum",   [UCC_OP_PROD] = "prod",     [UCC_OP_MAX] = "max",
    [UCC_OP_MIN] = "min",   [UCC_OP_LAND] = "land",     [UCC_OP_LOR] = "lor",
    [UCC_OP_LXOR] = "lxor", [UCC_OP_BAND] = "band",     [UCC_OP_BOR] = "bor",
    [UCC_OP_BXOR] = "bxor", [UCC_OP_MAXLOC] = "maxloc", [UCC_OP_MINLOC] = "minloc",
    [UCC_OP_AVG] = "avg",
};

tutti_reduce_fn tutti_kernels[TUTTI_DATATYPE_CODES][UCC_OP_LAST];

/* NULL for any other handle. */
static ucc_dt_generic_t *user_type(ucc_datatype_t datatype)
{
    if ((datatype & UCC_DATATYPE_CLASS_MASK) != UCC_DATATYPE_GENERIC ||
        CODE(datatype) < TUTTI_DATATYPE_CODES)
        return NULL;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the API's handle is a tagged pointer. */
    return (ucc_dt_generic_t *)(uintptr_t)(datatype - UCC_DATATYPE_GENERIC);
}

size_t tutti_datatype_bytes(ucc_datatype_t datatype)
{
    if (tutti_predefined_bytes(datatype))
        return tutti_predefined[CODE(datatype)].bytes;
    const ucc_dt_generic_t *type = user_type(datatype);
    return type ? type->bytes : 0;
}

bool tutti_datatype_packs(ucc_datatype_t datatype)
{
    const ucc_dt_generic_t *type = user_type(datatype);
    return type && type->bytes == 0;
}

unsigned tutti_datatype_code(ucc_datatype_t datatype)
{
    if (tutti_predefined_bytes(datatype))
        return (unsigned)CODE(datatype);
    return user_type(datatype) ? CODE_USER : CODE_INVALID;
}

const char *tutti_datatype_name(unsigned code)
{
    return code < TUTTI_DATATYPE_CODES && tutti_predefined[code].name ? tutti_predefined[code].name
                                                                      : "invalid";
}

const char *tutti_op_name(ucc_reduction_op_t op)
{
    if ((unsigned)op == TUTTI_OP_PREMULTIPLIED)
        return "premultiplied sum";
    return (unsigned)op < UCC_OP_LAST ? op_names[op] : "invalid";
}

/* ---- Users' types ---- */

static const char *missing_callback(const ucc_generic_dt_ops_t *ops, uint64_t flags)
{
    if ((flags & UCC_GENERIC_DT_OPS_FLAG_REDUCE) && !ops->reduce.cb)
        return "reduce.cb, which the flag REDUCE promises";
    if (flags & UCC_GENERIC_DT_OPS_FLAG_CONTIG)
        return NULL;
    if (!ops->start_pack || !ops->packed_size || !ops->pack)
        return "start_pack, packed_size or pack, which a type without the flag CONTIG needs";
    if (!ops->start_unpack || !ops->unpack || !ops->finish)
        return "start_unpack, unpack or finish, which a type without the flag CONTIG needs";
    return NULL;
}

TUTTI_EXPORT ucc_status_t ucc_dt_create_generic(const ucc_generic_dt_ops_t *ops, void *context,
                                                ucc_datatype_t *datatype_p)
{
    if (!ops || !datatype_p)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_dt_create_generic: %s is NULL",
                          ops ? "datatype_p" : "ops");
    const uint64_t flags   = (ops->mask & UCC_GENERIC_DT_OPS_FIELD_FLAGS) ? ops->flags : 0;
    const char    *missing = missing_callback(ops, flags);
    if (missing)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_dt_create_generic: ops lacks %s", missing);

    ucc_dt_generic_t *type = malloc(sizeof(*type));
    if (!type)
        return tutti_fail(UCC_ERR_NO_MEMORY, "cannot allocate a datatype");
    type->bytes     = (flags & UCC_GENERIC_DT_OPS_FLAG_CONTIG) ? ops->contig_size : 0;
    type->context   = context;
    type->ops       = *ops;
    type->ops.flags = flags;
    *datatype_p     = (uintptr_t)type + UCC_DATATYPE_GENERIC;
    return UCC_OK;
}

TUTTI_EXPORT void ucc_dt_destroy(ucc_datatype_t datatype)
{
    free(user_type(datatype));
}

/* Folds `count` elements from byte `at` of each source into `result`, two operands a call. */
static ucc_status_t user_fold(ucc_dt_generic_t *type, void *result, const void *const *srcs,
                              unsigned n, size_t at, size_t count)
{
    for (unsigned k = 1; k < n; k++) {
        const ucc_reduce_cb_params_t params = {.src1      = k == 1 ? (char *)srcs[0] + at : result,
                                               .src2      = (char *)srcs[k] + at,
                                               .dst       = result,
                                               .n_vectors = 1,
                                               .count     = count,
                                               .dt        = type,
                                               .cb_ctx    = type->ops.reduce.cb_ctx};
        const ucc_status_t           status = type->ops.reduce.cb(&params);
        /* Its own status could read as a TL's decline, a timeout or a disagreement. */
        if (status != UCC_OK)
            return tutti_fail(UCC_ERR_NO_MESSAGE, "a datatype's reduce callback returned status %d",
                              status);
    }
    return UCC_OK;
}

/* For a `dst` that is a source other than the first: the fold would overwrite it too early. */
static ucc_status_t user_fold_by_detour(ucc_dt_generic_t *type, char *dst, const void *const *srcs,
                                        unsigned n, size_t count)
{
    _Alignas(64) char room[DETOUR_BYTES];
    const bool        fits   = type->bytes <= sizeof(room);
    const size_t      step   = fits ? sizeof(room) / type->bytes : 1;
    char             *detour = fits ? room : malloc(type->bytes);
    if (!detour)
        return tutti_fail(UCC_ERR_NO_MEMORY, "cannot allocate an element of %zu bytes",
                          type->bytes);

    ucc_status_t status = UCC_OK;
    for (size_t done = 0; done < count && status == UCC_OK; done += step) {
        const size_t now = count - done < step ? count - done : step;
        if ((status = user_fold(type, detour, srcs, n, done * type->bytes, now)) == UCC_OK)
            memcpy(dst + done * type->bytes, detour, now * type->bytes);
    }
    if (!fits)
        free(detour);
    return status;
}

static ucc_status_t user_reduce(const tutti_reduction_t *reduction, void *dst,
                                const void *const *srcs, unsigned n, size_t count, unsigned flags)
{
    if (count == 0)
        return UCC_OK;
    if (tutti_fold_needs_cuts(reduction, n, flags)) {
        const ucc_status_t status = tutti_fold(reduction, dst, srcs, n, count, flags);
        return status != UCC_ERR_NO_MEMORY
                   ? status
                   : tutti_fail(status, "cannot allocate an element of %zu bytes",
                                reduction->element_bytes);
    }
    if (n == 1) {
        memmove(dst, srcs[0], count * reduction->element_bytes);
        return UCC_OK;
    }
    ucc_dt_generic_t *type = user_type(reduction->datatype);
    for (unsigned k = 1; k < n; k++)
        if (srcs[k] == dst)
            return user_fold_by_detour(type, dst, srcs, n, count);
    return user_fold(type, dst, srcs, n, 0, count);
}

/* ---- Reductions ---- */

/* As in UCC, the callback is the operation, whatever `op` says. */
static ucc_status_t user_reduction_init(tutti_reduction_t *reduction, const ucc_dt_generic_t *type)
{
    if (!(type->ops.flags & UCC_GENERIC_DT_OPS_FLAG_REDUCE))
        return tutti_fail(UCC_ERR_NOT_SUPPORTED,
                          "cannot reduce a user-defined datatype that has no reduce callback");
    if (type->bytes == 0)
        return tutti_fail(UCC_ERR_NOT_SUPPORTED, "cannot reduce a user-defined datatype that is %s",
                          (type->ops.flags & UCC_GENERIC_DT_OPS_FLAG_CONTIG) ? "empty"
                                                                             : "not contiguous");
    reduction->run           = user_reduce;
    reduction->element_bytes = type->bytes;
    return UCC_OK;
}

ucc_status_t tutti_reduction_resolve(tutti_reduction_t *reduction)
{
    const ucc_datatype_t     datatype = reduction->datatype;
    const ucc_reduction_op_t op       = reduction->op;
    const ucc_dt_generic_t  *type     = user_type(datatype);
    if (type)
        return user_reduction_init(reduction, type);
    if (!tutti_predefined_bytes(datatype))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "0x%" PRIx64 " is not a datatype", datatype);
    if ((unsigned)op >= UCC_OP_LAST)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%d is not a reduction operation", (int)op);

    const tutti_mc_t *host = tutti_mc_for(UCC_MEMORY_TYPE_HOST);
    if (!host || !host->reduce_find)
        return tutti_fail(UCC_ERR_NOT_SUPPORTED,
                          "cannot reduce without the component mc/cpu; ucc_info says why it is "
                          "missing");
    if (!(reduction->run = host->reduce_find(datatype, op)))
        return tutti_fail(UCC_ERR_NOT_SUPPORTED, "the datatype %s has no operation %s",
                          tutti_predefined[CODE(datatype)].name, op_names[op]);
    reduction->element_bytes = tutti_predefined[CODE(datatype)].bytes;
    __atomic_store_n(&tutti_kernels[CODE(datatype)][op], reduction->run, __ATOMIC_RELAXED);
    return UCC_OK;
}

/* ---- Packing ---- */

ucc_status_t tutti_datatype_packed_bytes(ucc_datatype_t datatype, const void *buffer, size_t count,
                                         size_t *bytes)
{
    const ucc_dt_generic_t *type = user_type(datatype);
    *bytes                       = 0;
    if (count == 0 || (type->ops.flags & UCC_GENERIC_DT_OPS_FLAG_CONTIG))
        return UCC_OK; /* The only contiguous type that comes here is an empty one. */
    void *state = type->ops.start_pack(type->context, buffer, count);
    *bytes      = type->ops.packed_size(state);
    type->ops.finish(state);
    return UCC_OK;
}

ucc_status_t tutti_datatype_pack(ucc_datatype_t datatype, const void *buffer, size_t count,
                                 size_t offset, void *packed, size_t bytes)
{
    if (bytes == 0)
        return UCC_OK;
    const ucc_dt_generic_t *type   = user_type(datatype);
    void                   *state  = type->ops.start_pack(type->context, buffer, count);
    ucc_status_t            status = UCC_OK;
    for (size_t done = 0; done < bytes && status == UCC_OK;) {
        const size_t got =
            type->ops.pack(state, offset + done, (char *)packed + done, bytes - done);
        if (got == 0 || got > bytes - done)
            status = tutti_fail(UCC_ERR_INVALID_PARAM,
                                "a datatype's pack callback gave %zu bytes at offset %zu, where 1 "
                                "to %zu were due",
                                got, offset + done, bytes - done);
        done += got;
    }
    type->ops.finish(state);
    return status;
}

ucc_status_t tutti_datatype_unpack(ucc_datatype_t datatype, void *buffer, size_t count,
                                   size_t offset, const void *packed, size_t bytes)
{
    if (bytes == 0)
        return UCC_OK;
    const ucc_dt_generic_t *type   = user_type(datatype);
    void                   *state  = type->ops.start_unpack(type->context, buffer, count);
    const ucc_status_t      status = type->ops.unpack(state, offset, packed, bytes);
    type->ops.finish(state);
    if (status != UCC_OK)
        return tutti_fail(status < 0 ? status : UCC_ERR_NO_MESSAGE,
                          "a datatype's unpack callback returned status %d at offset %zu", status,
                          offset);
    return UCC_OK;
}
