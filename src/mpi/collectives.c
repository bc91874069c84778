/* Each function reads its arguments into a call_t. If we do not serve that, it goes to the MPI's
 * own function of the same form. */
#include "mpi/collectives.h"

#include "mpi/narrow.h"
#include "mpi/serve.h"
#include "mpi/summary.h"

typedef int leave_fn(const call_t *call, void *own);

/* `entry` is that of the call's blocking form with int counts. ENTRIES_OF lists the other forms
 * after it. */
static int collectives_leave(call_t *call, entry_t entry, leave_fn *leave)
{
    const entry_t narrow = entry + call->form, wide = narrow + (ENTRY_Bcast_c - ENTRY_Bcast);
    if (call->wide && !layer.own[wide]) {
        const int code = narrow_call(call);
        if (code != MPI_SUCCESS)
            return code;
    }
    void *own = layer.own[call->wide ? wide : narrow];
    return own ? leave(call, own) : layer_raise(call->comm, MPI_ERR_UNSUPPORTED_OPERATION);
}

/* `tried` is what the fast path has made of the call. */
TUTTI_NOINLINE static int collectives_run(call_t *call, ucc_status_t tried, entry_t entry,
                                          leave_fn *leave)
{
    const double    start = summary_clock();
    int             code;
    const verdict_t verdict =
        tried < 0 ? serve_failure(call, tried, &code) : serve_call(call, &code);
    if (verdict != SERVED)
        code = collectives_leave(call, entry, leave);
    summary_count(call->kind, verdict, start);
    return code;
}

/* For each shape: TAKES has its parameters before the communicator, with Count and Place as the
 * types of counts and displacements. MAKES has the call_t's sides, operation and root, and GIVES
 * turns those back into arguments. Every field is given, since clearing the struct takes longer
 * than the rest. */

// clang-format off
#define SIDE(buffer, count, type) {buffer, count, type, NULL, NULL, NULL}
#define NO_SIDE                   SIDE(NULL, 0, 0)

#define BCAST_TAKES(Count, Place) void *buffer, Count count, MPI_Datatype type, int root,
#define BCAST_MAKES               NO_SIDE, SIDE(buffer, count, type), 0, root
#define BCAST_GIVES               EVEN(recv), call->root,

#define EVEN_TAKES(side, Count) void *side, Count side##_count, MPI_Datatype side##_type
#define EVEN_MAKES(side)        SIDE(side, side##_count, side##_type)
#define EVEN(side)              call->side.buffer, call->side.count, call->side.type

#define VARIED_TAKES(side, Count, Place) \
    void *side, const Count *side##_counts, const Place *side##_places, MPI_Datatype side##_type
#define VARIED_MAKES(side) {side, 0, side##_type, side##_counts, side##_places, NULL}
#define VARIED(side) \
    call->side.buffer, call->side.counts, call->side.displacements, call->side.type

#define TYPED_TAKES(side, Count, Place)                                 \
    void *side, const Count *side##_counts, const Place *side##_places, \
        const MPI_Datatype *side##_types
#define TYPED_MAKES(side) {side, 0, 0, side##_counts, side##_places, side##_types}
#define TYPED(side) \
    call->side.buffer, call->side.counts, call->side.displacements, call->side.types

#define BARRIER_TAKES(Count, Place)
#define BARRIER_MAKES NO_SIDE, NO_SIDE, 0, 0
#define BARRIER_GIVES

#define ALL_TAKES(Count, Place) EVEN_TAKES(send, Count), EVEN_TAKES(recv, Count),
#define ALL_MAKES               EVEN_MAKES(send), EVEN_MAKES(recv), 0, 0
#define ALL_GIVES               EVEN(send), EVEN(recv),

#define ROOTED_TAKES(Count, Place) ALL_TAKES(Count, Place) int root,
#define ROOTED_MAKES               EVEN_MAKES(send), EVEN_MAKES(recv), 0, root
#define ROOTED_GIVES               ALL_GIVES call->root,

#define ALLGATHERV_TAKES(Count, Place) EVEN_TAKES(send, Count), VARIED_TAKES(recv, Count, Place),
#define ALLGATHERV_MAKES               EVEN_MAKES(send), VARIED_MAKES(recv), 0, 0
#define ALLGATHERV_GIVES               EVEN(send), VARIED(recv),

#define GATHERV_TAKES(Count, Place) ALLGATHERV_TAKES(Count, Place) int root,
#define GATHERV_MAKES               EVEN_MAKES(send), VARIED_MAKES(recv), 0, root
#define GATHERV_GIVES               ALLGATHERV_GIVES call->root,

#define SCATTERV_TAKES(Count, Place) \
    VARIED_TAKES(send, Count, Place), EVEN_TAKES(recv, Count), int root,
#define SCATTERV_MAKES VARIED_MAKES(send), EVEN_MAKES(recv), 0, root
#define SCATTERV_GIVES VARIED(send), EVEN(recv), call->root,

#define ALLTOALLV_TAKES(Count, Place) \
    VARIED_TAKES(send, Count, Place), VARIED_TAKES(recv, Count, Place),
#define ALLTOALLV_MAKES VARIED_MAKES(send), VARIED_MAKES(recv), 0, 0
#define ALLTOALLV_GIVES VARIED(send), VARIED(recv),

#define ALLTOALLW_TAKES(Count, Place) \
    TYPED_TAKES(send, Count, Place), TYPED_TAKES(recv, Count, Place),
#define ALLTOALLW_MAKES TYPED_MAKES(send), TYPED_MAKES(recv), 0, 0
#define ALLTOALLW_GIVES TYPED(send), TYPED(recv),

#define REDUCING_TAKES(Count, Place) void *send, EVEN_TAKES(recv, Count), MPI_Op op,
#define REDUCING_MAKES               SIDE(send, 0, 0), EVEN_MAKES(recv), op, 0
#define REDUCING_GIVES               call->send.buffer, EVEN(recv), call->op,

#define REDUCE_TAKES(Count, Place) REDUCING_TAKES(Count, Place) int root,
#define REDUCE_MAKES               SIDE(send, 0, 0), EVEN_MAKES(recv), op, root
#define REDUCE_GIVES               REDUCING_GIVES call->root,

#define SPLITTING_TAKES(Count, Place) \
    void *send, void *recv, const Count *counts, MPI_Datatype type, MPI_Op op,
#define SPLITTING_MAKES SIDE(send, 0, 0), {recv, 0, type, counts, NULL, NULL}, op, 0
#define SPLITTING_GIVES \
    call->send.buffer, call->recv.buffer, call->recv.counts, call->recv.type, call->op,
// clang-format on

/* A collective's three forms, for one width of counts. */
#define FORMS(Name, Iname, suffix, KIND, SHAPE, Count, Place)                                    \
    static int entry_##Name##suffix(SHAPE##_TAKES(Count, Place) MPI_Comm comm)                   \
    {                                                                                            \
        const ucc_status_t tried = serve_fast(CALL(KIND, SHAPE, Count, FORM_BLOCKING, 0, NULL)); \
        if (tried == UCC_OK)                                                                     \
            return MPI_SUCCESS;                                                                  \
        return collectives_run(CALL(KIND, SHAPE, Count, FORM_BLOCKING, 0, NULL), tried,          \
                               ENTRY_##Name, leave_##Name);                                      \
    }                                                                                            \
    static int entry_##Iname##suffix(SHAPE##_TAKES(Count, Place) MPI_Comm comm,                  \
                                     MPI_Request                         *request)               \
    {                                                                                            \
        return collectives_run(CALL(KIND, SHAPE, Count, FORM_NONBLOCKING, 0, request),           \
                               SERVE_NOT_TRIED, ENTRY_##Name, leave_##Name);                     \
    }                                                                                            \
    static int entry_##Name##_init##suffix(SHAPE##_TAKES(Count, Place) MPI_Comm comm,            \
                                           MPI_Info info, MPI_Request *request)                  \
    {                                                                                            \
        return collectives_run(CALL(KIND, SHAPE, Count, FORM_PERSISTENT, info, request),         \
                               SERVE_NOT_TRIED, ENTRY_##Name, leave_##Name);                     \
    }

#define CALL(KIND, SHAPE, Count, FORM, info, request) \
    (&(call_t){KIND, FORM, sizeof(Count) > sizeof(int), SHAPE##_MAKES, comm, info, request})

/* Calls `own`, which has the parameters of our function of the same form. */
#define LEAVE(Name, Iname, suffix, SHAPE)                                                         \
    (call->form == FORM_BLOCKING                                                                  \
         ? ((__typeof__(entry_##Name##suffix) *)own)(SHAPE##_GIVES call->comm)                    \
     : call->form == FORM_NONBLOCKING                                                             \
         ? ((__typeof__(entry_##Iname##suffix) *)own)(SHAPE##_GIVES call->comm, call->request)    \
         : ((__typeof__(entry_##Name##_init##suffix) *)own)(SHAPE##_GIVES call->comm, call->info, \
                                                            call->request))

#define COLLECTIVE(Name, Iname, KIND, SHAPE)                                             \
    static leave_fn leave_##Name;                                                        \
    FORMS(Name, Iname, , KIND, SHAPE, int, int)                                          \
    FORMS(Name, Iname, _c, KIND, SHAPE, MPI_Count, MPI_Aint)                             \
    static int leave_##Name(const call_t *call, void *own)                               \
    {                                                                                    \
        return call->wide ? LEAVE(Name, Iname, _c, SHAPE) : LEAVE(Name, Iname, , SHAPE); \
    }

static leave_fn leave_Barrier;
FORMS(Barrier, Ibarrier, , KIND_BARRIER, BARRIER, int, int)
static int leave_Barrier(const call_t *call, void *own)
{
    return LEAVE(Barrier, Ibarrier, , BARRIER);
}

COLLECTIVE(Bcast, Ibcast, KIND_BCAST, BCAST)
COLLECTIVE(Gather, Igather, KIND_GATHER, ROOTED)
COLLECTIVE(Gatherv, Igatherv, KIND_GATHERV, GATHERV)
COLLECTIVE(Scatter, Iscatter, KIND_SCATTER, ROOTED)
COLLECTIVE(Scatterv, Iscatterv, KIND_SCATTERV, SCATTERV)
COLLECTIVE(Allgather, Iallgather, KIND_ALLGATHER, ALL)
COLLECTIVE(Allgatherv, Iallgatherv, KIND_ALLGATHERV, ALLGATHERV)
COLLECTIVE(Alltoall, Ialltoall, KIND_ALLTOALL, ALL)
COLLECTIVE(Alltoallv, Ialltoallv, KIND_ALLTOALLV, ALLTOALLV)
COLLECTIVE(Alltoallw, Ialltoallw, KIND_ALLTOALLW, ALLTOALLW)
COLLECTIVE(Reduce, Ireduce, KIND_REDUCE, REDUCE)
COLLECTIVE(Allreduce, Iallreduce, KIND_ALLREDUCE, REDUCING)
COLLECTIVE(Reduce_scatter, Ireduce_scatter, KIND_REDUCE_SCATTER, SPLITTING)
COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, KIND_REDUCE_SCATTER_BLOCK, REDUCING)
COLLECTIVE(Scan, Iscan, KIND_SCAN, REDUCING)
COLLECTIVE(Exscan, Iexscan, KIND_EXSCAN, REDUCING)

void collectives_attach(void *entries[N_ENTRIES])
{
#define COLLECTIVES_ATTACH(name) entries[ENTRY_##name] = entry_##name;
    COLLECTIVE_ENTRIES(COLLECTIVES_ATTACH)
}
