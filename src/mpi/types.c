/* Ranks may describe the same data by different types, so data travels as its packed bytes. Between
 * machines of one kind, MPI packs the bytes as they are. */
#include "mpi/types.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>

#define OPS_SUM     (UCC_BIT(UCC_OP_SUM) | UCC_BIT(UCC_OP_PROD))
#define OPS_REAL    (OPS_SUM | UCC_BIT(UCC_OP_MAX) | UCC_BIT(UCC_OP_MIN))
#define OPS_LOGICAL (UCC_BIT(UCC_OP_LAND) | UCC_BIT(UCC_OP_LOR) | UCC_BIT(UCC_OP_LXOR))
#define OPS_BITS    (UCC_BIT(UCC_OP_BAND) | UCC_BIT(UCC_OP_BOR) | UCC_BIT(UCC_OP_BXOR))
#define OPS_INTEGER (OPS_REAL | OPS_BITS)
#define OPS_LOCATE  (UCC_BIT(UCC_OP_MAXLOC) | UCC_BIT(UCC_OP_MINLOC))

#define TYPES_MOST       80
#define TYPES_LARGE_PART (1 << 30)

/* Fortran's types have the sizes that its compiler gives them, so a family has several kernels. */
typedef enum {
    FAMILY_SIGNED,
    FAMILY_UNSIGNED,
    FAMILY_REAL,
    FAMILY_COMPLEX,
    FAMILY_INTEGER_PAIR,
    FAMILY_REAL_PAIR,
    FAMILY_EXTENDED, /* C's long double, which Fortran's REAL*16 is not. */
    FAMILY_NONE
} family_t;

typedef struct predefined {
    MPI_Datatype handle;
    family_t     family;
    unsigned     ops;
} predefined_t;

const type_t *_Atomic types_table[1 << TYPES_TABLE_BITS];

static predefined_t    types_predefined[TYPES_MOST];
static type_t          types_described[TYPES_MOST];
static size_t          types_count;
static pthread_mutex_t types_lock = PTHREAD_MUTEX_INITIALIZER;
/* From MPI 4 on, only this one takes a type that was made with large counts. */
static int (*types_envelope)(MPI_Datatype, MPI_Count *, MPI_Count *, MPI_Count *, MPI_Count *,
                             int *);

static void types_add(family_t family, unsigned ops, const MPI_Datatype *handles)
{
    for (; *handles; handles++)
        types_predefined[types_count++] = (predefined_t){*handles, family, ops};
}
#define TYPES_ADD(family, ops, ...) types_add(family, ops, (const MPI_Datatype[]){__VA_ARGS__, 0})

void types_open(void)
{
    types_envelope = dlsym(RTLD_DEFAULT, "PMPI_Type_get_envelope_c");
    TYPES_ADD(FAMILY_REAL, OPS_REAL, MPI_DOUBLE, MPI_FLOAT, MPI_REAL, MPI_DOUBLE_PRECISION);
    TYPES_ADD(FAMILY_SIGNED, OPS_INTEGER | OPS_LOGICAL, MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_SHORT,
              MPI_SIGNED_CHAR, MPI_INT8_T, MPI_INT16_T, MPI_INT32_T, MPI_INT64_T);
    TYPES_ADD(FAMILY_UNSIGNED, OPS_INTEGER | OPS_LOGICAL, MPI_UNSIGNED, MPI_UNSIGNED_LONG,
              MPI_UNSIGNED_LONG_LONG, MPI_UNSIGNED_SHORT, MPI_UNSIGNED_CHAR, MPI_UINT8_T,
              MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T);
    TYPES_ADD(FAMILY_SIGNED, OPS_INTEGER, MPI_INTEGER, MPI_AINT, MPI_OFFSET, MPI_COUNT);
    TYPES_ADD(FAMILY_UNSIGNED, OPS_BITS, MPI_BYTE);
    TYPES_ADD(FAMILY_UNSIGNED, OPS_LOGICAL, MPI_C_BOOL, MPI_CXX_BOOL);
    TYPES_ADD(FAMILY_COMPLEX, OPS_SUM, MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX,
              MPI_CXX_FLOAT_COMPLEX, MPI_CXX_DOUBLE_COMPLEX, MPI_COMPLEX, MPI_DOUBLE_COMPLEX);
    TYPES_ADD(FAMILY_EXTENDED, OPS_REAL, MPI_LONG_DOUBLE);
    TYPES_ADD(FAMILY_EXTENDED, OPS_SUM, MPI_C_LONG_DOUBLE_COMPLEX, MPI_CXX_LONG_DOUBLE_COMPLEX);
    TYPES_ADD(FAMILY_EXTENDED, OPS_LOCATE, MPI_LONG_DOUBLE_INT);
    TYPES_ADD(FAMILY_INTEGER_PAIR, OPS_LOCATE, MPI_2INT, MPI_SHORT_INT, MPI_LONG_INT);
    TYPES_ADD(FAMILY_REAL_PAIR, OPS_LOCATE, MPI_FLOAT_INT, MPI_DOUBLE_INT);
    TYPES_ADD(FAMILY_NONE, OPS_LOCATE, MPI_2INTEGER, MPI_2REAL, MPI_2DOUBLE_PRECISION);
    TYPES_ADD(FAMILY_NONE, OPS_LOGICAL, MPI_LOGICAL); /* The compiler chooses what .TRUE. is. */
    TYPES_ADD(FAMILY_NONE, 0, MPI_CHAR, MPI_CHARACTER, MPI_PACKED);
#ifdef MPI_INTEGER8 /* An Open MPI without Fortran has none of these. */
    TYPES_ADD(FAMILY_SIGNED, OPS_INTEGER, MPI_INTEGER1, MPI_INTEGER2, MPI_INTEGER4, MPI_INTEGER8);
    TYPES_ADD(FAMILY_REAL, OPS_REAL, MPI_REAL4, MPI_REAL8);
    TYPES_ADD(FAMILY_COMPLEX, OPS_SUM, MPI_COMPLEX8, MPI_COMPLEX16);
#endif
}

/* Returns whether the library has a kernel for the type. */
static bool types_find_kernel(type_t *type, family_t family)
{
    static const struct {
        family_t       family;
        MPI_Count      size;
        ucc_datatype_t kernel;
    } kernels[] = {
        {FAMILY_SIGNED, 1, UCC_DT_INT8},
        {FAMILY_SIGNED, 2, UCC_DT_INT16},
        {FAMILY_SIGNED, 4, UCC_DT_INT32},
        {FAMILY_SIGNED, 8, UCC_DT_INT64},
        {FAMILY_UNSIGNED, 1, UCC_DT_UINT8},
        {FAMILY_UNSIGNED, 2, UCC_DT_UINT16},
        {FAMILY_UNSIGNED, 4, UCC_DT_UINT32},
        {FAMILY_UNSIGNED, 8, UCC_DT_UINT64},
        {FAMILY_REAL, 4, UCC_DT_FLOAT32},
        {FAMILY_REAL, 8, UCC_DT_FLOAT64},
        {FAMILY_COMPLEX, 8, UCC_DT_FLOAT32_COMPLEX},
        {FAMILY_COMPLEX, 16, UCC_DT_FLOAT64_COMPLEX},
        {FAMILY_INTEGER_PAIR, 2 + sizeof(int), TUTTI_DT_INT16_INDEX},
        {FAMILY_INTEGER_PAIR, 4 + sizeof(int), TUTTI_DT_INT32_INDEX},
        {FAMILY_INTEGER_PAIR, 8 + sizeof(int), TUTTI_DT_INT64_INDEX},
        {FAMILY_REAL_PAIR, 4 + sizeof(int), TUTTI_DT_FLOAT32_INDEX},
        {FAMILY_REAL_PAIR, 8 + sizeof(int), TUTTI_DT_FLOAT64_INDEX},
        {FAMILY_EXTENDED, sizeof(long double), UCC_DT_FLOAT128},
        {FAMILY_EXTENDED, 2 * sizeof(long double), UCC_DT_FLOAT128_COMPLEX},
        {FAMILY_EXTENDED, sizeof(long double) + sizeof(int), TUTTI_DT_FLOAT128_INDEX},
    };
    for (size_t i = 0; i < sizeof(kernels) / sizeof(*kernels); i++) {
        if (kernels[i].family == family && kernels[i].size == type->size) {
            type->kernel = kernels[i].kernel;
            return true;
        }
    }
    return false;
}

/* MPI_UNDEFINED for a type that was made with large counts. */
static int types_combiner(MPI_Datatype handle)
{
    MPI_Count wide[4] = {0};
    int       narrow[3], combiner = MPI_UNDEFINED;
    if (types_envelope)
        types_envelope(handle, &wide[0], &wide[1], &wide[2], &wide[3], &combiner);
    else
        PMPI_Type_get_envelope(handle, &narrow[0], &narrow[1], &narrow[2], &combiner);
    return wide[2] ? MPI_UNDEFINED : combiner;
}

/* A type without gaps may still list its parts out of order, so only plain repetitions count. */
static bool types_in_order(MPI_Datatype handle)
{
    const int    combiner = types_combiner(handle);
    MPI_Datatype inner;
    MPI_Aint     none;
    int          count;

    if (combiner != MPI_COMBINER_CONTIGUOUS && combiner != MPI_COMBINER_DUP)
        return combiner == MPI_COMBINER_NAMED;
    PMPI_Type_get_contents(handle, combiner == MPI_COMBINER_CONTIGUOUS, 0, 1, &count, &none,
                           &inner);
    const int  made     = types_combiner(inner);
    const bool in_order = types_in_order(inner);
    if (made != MPI_COMBINER_NAMED && made != MPI_COMBINER_F90_REAL &&
        made != MPI_COMBINER_F90_COMPLEX && made != MPI_COMBINER_F90_INTEGER)
        MPI_OWN(Type_free)(&inner);
    return in_order;
}

const type_t *types_describe(MPI_Datatype handle, type_t *room)
{
    MPI_Aint lower;
    size_t   row = 0;

    *room = (type_t){.handle = handle};
    if (!handle || handle == MPI_DATATYPE_NULL || PMPI_Type_size_x(handle, &room->size) ||
        PMPI_Type_get_extent(handle, &lower, &room->extent))
        return NULL;
    room->dense = room->size == room->extent && types_in_order(handle);
    while (row < types_count && types_predefined[row].handle != handle)
        row++;
    if (row == types_count)
        return room;

    room->ops    = types_predefined[row].ops;
    room->folded = !types_find_kernel(room, types_predefined[row].family);
    pthread_mutex_lock(&types_lock);
    if (!types_described[row].handle)
        types_described[row] = *room;
    types_table[HANDLE_HASH(handle, TYPES_TABLE_BITS)] = &types_described[row];
    pthread_mutex_unlock(&types_lock);
    return room;
}

ucc_reduction_op_t types_other_op(MPI_Op op)
{
    const MPI_Op ops[] = {
        [UCC_OP_SUM] = MPI_SUM,   [UCC_OP_PROD] = MPI_PROD,     [UCC_OP_MAX] = MPI_MAX,
        [UCC_OP_MIN] = MPI_MIN,   [UCC_OP_LAND] = MPI_LAND,     [UCC_OP_LOR] = MPI_LOR,
        [UCC_OP_LXOR] = MPI_LXOR, [UCC_OP_BAND] = MPI_BAND,     [UCC_OP_BOR] = MPI_BOR,
        [UCC_OP_BXOR] = MPI_BXOR, [UCC_OP_MAXLOC] = MPI_MAXLOC, [UCC_OP_MINLOC] = MPI_MINLOC};
    for (ucc_reduction_op_t known = UCC_OP_SUM; known <= UCC_OP_MINLOC; known++) {
        if (ops[known] == op)
            return known;
    }
    return !op || op == MPI_OP_NULL || op == MPI_REPLACE || op == MPI_NO_OP ? OP_INVALID : OP_USER;
}

/* ---- Packing ---- */

/* MPI_Pack counts bytes in an int, and MPICH 4.0's refuses MPI_BOTTOM. Such an element is sent to
 * this rank itself instead, with a type of as many bytes on the other side. */
static int types_copy_by_message(const piece_t *piece, char *element, char *packed,
                                 direction_t direction)
{
    const MPI_Count rest      = piece->size % TYPES_LARGE_PART;
    const int       lengths[] = {(int)(piece->size / TYPES_LARGE_PART), (int)rest};
    const MPI_Aint  places[]  = {0, piece->size - rest};
    MPI_Datatype    parts[]   = {MPI_DATATYPE_NULL, MPI_BYTE}, bytes;

    PMPI_Type_contiguous(TYPES_LARGE_PART, MPI_BYTE, &parts[0]);
    PMPI_Type_create_struct(2, lengths, places, parts, &bytes);
    PMPI_Type_commit(&bytes);
    void *const        buffers[] = {[PACK] = element, [UNPACK] = packed};
    const MPI_Datatype types[]   = {[PACK] = piece->type, [UNPACK] = bytes};
    pthread_mutex_lock(&types_lock);
    const int code =
        PMPI_Sendrecv(buffers[direction], 1, types[direction], layer.rank, 1, buffers[!direction],
                      1, types[!direction], layer.rank, 1, layer.world, MPI_STATUS_IGNORE);
    pthread_mutex_unlock(&types_lock);
    MPI_OWN(Type_free)(&bytes);
    MPI_OWN(Type_free)(&parts[0]);
    return code;
}

int types_copy(const piece_t *piece, char *packed, direction_t direction)
{
    int code = MPI_SUCCESS;
    for (MPI_Count done = 0, count; done < piece->count && piece->size && !code; done += count) {
        char *const elements = piece->buffer + done * piece->extent;
        char *const bytes    = packed + done * piece->size;
        int         position = 0;

        const bool packs = piece->size <= INT_MAX && elements != MPI_BOTTOM;
        count            = packs ? MIN(piece->count - done, INT_MAX / piece->size) : 1;
        if (!packs)
            code = types_copy_by_message(piece, elements, bytes, direction);
        else if (direction == PACK)
            code = PMPI_Pack(elements, (int)count, piece->type, bytes, (int)(count * piece->size),
                             &position, layer.world);
        else
            code = PMPI_Unpack(bytes, (int)(count * piece->size), &position, elements, (int)count,
                               piece->type, layer.world);
    }
    return code;
}
