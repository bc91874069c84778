/* Turns a call's arguments into the library's.
 *
 * Data moves as bytes, so each rank decides alone whether to pack. A reduction's count, type and
 * operation are the same on all ranks, and so is the choice between a kernel and a fold. */
#include "mpi/job.h"

#include <stdlib.h>

/* A fold whose terms from all ranks fit this gathers them in one call. Larger ones go to fold.c. */
#define JOB_FOLD_MOST_BYTES (128 << 10)

/* How many blocks a side has. */
typedef enum {
    SHAPE_ONE,
    SHAPE_EACH,  /* One for each rank, all alike. */
    SHAPE_VARIED /* One for each rank, with its own count and place. */
} shape_t;

static const struct {
    ucc_coll_type_t coll;
    shape_t         send, recv;
} job_shapes[N_KINDS] = {
    [KIND_BARRIER]              = {UCC_COLL_TYPE_BARRIER, SHAPE_ONE, SHAPE_ONE},
    [KIND_BCAST]                = {UCC_COLL_TYPE_BCAST, SHAPE_ONE, SHAPE_ONE},
    [KIND_GATHER]               = {UCC_COLL_TYPE_GATHER, SHAPE_ONE, SHAPE_EACH},
    [KIND_GATHERV]              = {UCC_COLL_TYPE_GATHERV, SHAPE_ONE, SHAPE_VARIED},
    [KIND_SCATTER]              = {UCC_COLL_TYPE_SCATTER, SHAPE_EACH, SHAPE_ONE},
    [KIND_SCATTERV]             = {UCC_COLL_TYPE_SCATTERV, SHAPE_VARIED, SHAPE_ONE},
    [KIND_ALLGATHER]            = {UCC_COLL_TYPE_ALLGATHER, SHAPE_ONE, SHAPE_EACH},
    [KIND_ALLGATHERV]           = {UCC_COLL_TYPE_ALLGATHERV, SHAPE_ONE, SHAPE_VARIED},
    [KIND_ALLTOALL]             = {UCC_COLL_TYPE_ALLTOALL, SHAPE_EACH, SHAPE_EACH},
    [KIND_ALLTOALLV]            = {UCC_COLL_TYPE_ALLTOALLV, SHAPE_VARIED, SHAPE_VARIED},
    [KIND_ALLTOALLW]            = {UCC_COLL_TYPE_ALLTOALLV, SHAPE_VARIED, SHAPE_VARIED},
    [KIND_REDUCE]               = {UCC_COLL_TYPE_REDUCE, SHAPE_ONE, SHAPE_ONE},
    [KIND_ALLREDUCE]            = {UCC_COLL_TYPE_ALLREDUCE, SHAPE_ONE, SHAPE_ONE},
    [KIND_REDUCE_SCATTER]       = {UCC_COLL_TYPE_REDUCE_SCATTERV, SHAPE_VARIED, SHAPE_ONE},
    [KIND_REDUCE_SCATTER_BLOCK] = {UCC_COLL_TYPE_REDUCE_SCATTER, SHAPE_EACH, SHAPE_ONE},
};

/* `info` and `info_v` of the library's arguments have one layout in `src` and in `dst`. */
typedef union {
    ucc_coll_buffer_info_t   info;
    ucc_coll_buffer_info_v_t info_v;
} job_side_t;
#define JOB_SRC(job) ((job_side_t *)&(job)->args.src)
#define JOB_DST(job) ((job_side_t *)&(job)->args.dst)

static void job_set_even(job_side_t *side, void *buffer, uint64_t count, ucc_datatype_t type)
{
    side->info = (ucc_coll_buffer_info_t){buffer, count, type, UCC_MEMORY_TYPE_UNKNOWN};
}

/* `counts` is followed by the displacements. */
static void job_set_varied(const job_t *job, job_side_t *side, void *buffer, uint64_t *counts,
                           ucc_datatype_t type)
{
    side->info_v = (ucc_coll_buffer_info_v_t){buffer, counts, counts + job->comm->size, type,
                                              UCC_MEMORY_TYPE_UNKNOWN};
}

/* Room for a side's counts and displacements, or NULL. */
static uint64_t *job_arrays(job_t *job, const job_side_t *side)
{
    const size_t size = job->comm->size;
    if (!job->comm->arrays && !(job->comm->arrays = malloc(4 * size * sizeof(uint64_t)))) {
        job->failure =
            tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for the counts of %zu ranks", size);
        return NULL;
    }
    return job->comm->arrays + (side == JOB_DST(job) ? 2 * size : 0);
}

/* Returns the stage's memory. */
static char *job_keep(job_t *job, stage_t **place, stage_t *stage)
{
    *place = stage;
    if (!stage)
        job->failure = UCC_ERR_NO_MEMORY;
    return stage ? stage->memory : NULL;
}

static char *job_stage(job_t *job, stage_t **place, piece_t piece, size_t bytes)
{
    stage_t *stage = stage_new(1, bytes);
    if (stage)
        stage->pieces[0] = piece;
    return job_keep(job, place, stage);
}

/* Returns false for arguments that MPI refuses. MPICH takes any type for no elements. */
static inline bool job_read_piece(piece_t *piece, bool *dense)
{
    type_t        room;
    MPI_Count     bytes;
    const type_t *type = piece->count > 0 ? types_find(piece->type, &room) : NULL;
    if (!type)
        return piece->count == 0;
    piece->size   = type->size;
    piece->extent = type->extent;
    *dense &= type->dense || !type->size;
    return !__builtin_mul_overflow(piece->count, piece->size, &bytes) &&
           (piece->buffer != MPI_IN_PLACE || !bytes);
}

/* ---- Moving data ---- */

static bool job_even(job_t *job, const side_t *side, int blocks, job_side_t *to, stage_t **stage)
{
    piece_t piece = {.buffer = side->buffer, .type = side->type};
    bool    dense = true;
    if (__builtin_mul_overflow(side->count, blocks, &piece.count) ||
        !job_read_piece(&piece, &dense))
        return false;
    const size_t bytes = piece.count * piece.size;
    job_set_even(to, dense ? piece.buffer : job_stage(job, stage, piece, bytes), bytes,
                 UCC_DT_UINT8);
    return true;
}

static bool job_read_block(const call_t *call, const side_t *side, int rank, piece_t *piece,
                           bool *dense)
{
    *piece = (piece_t){.buffer = side->buffer,
                       .count  = call_item(call, side->counts, rank),
                       .type   = side->types ? side->types[rank] : side->type};
    if (!job_read_piece(piece, dense))
        return false;
    piece->buffer += call_item(call, side->displacements, rank) * (side->types ? 1 : piece->extent);
    return true;
}

static bool job_varied(job_t *job, const call_t *call, const side_t *side, job_side_t *to,
                       stage_t **stage)
{
    const int size   = job->comm->size;
    uint64_t *counts = job_arrays(job, to), bytes = 0;
    bool      dense = true;
    piece_t   piece;

    if (!side->counts || !side->displacements || (call->kind == KIND_ALLTOALLW && !side->types))
        return false;
    for (int rank = 0; counts && rank < size; rank++) {
        if (!job_read_block(call, side, rank, &piece, &dense))
            return false;
        bytes += counts[rank] = piece.count * piece.size;
        counts[size + rank]   = (uintptr_t)piece.buffer - (uintptr_t)side->buffer;
    }
    char *buffer = dense ? side->buffer : job_keep(job, stage, stage_new(size, bytes));
    for (int rank = 0; *stage && rank < size; rank++) {
        job_read_block(call, side, rank, &(*stage)->pieces[rank], &dense);
        counts[size + rank] = rank ? counts[size + rank - 1] + counts[rank - 1] : 0;
    }
    if (counts)
        job_set_varied(job, to, buffer, counts, UCC_DT_UINT8);
    return true;
}

static inline bool job_side(job_t *job, const call_t *call, const side_t *side, shape_t shape,
                            job_side_t *to, stage_t **stage)
{
    return shape == SHAPE_VARIED
               ? job_varied(job, call, side, to, stage)
               : job_even(job, side, shape == SHAPE_EACH ? job->comm->size : 1, to, stage);
}

static bool job_plan_move(job_t *job, const call_t *call)
{
    const kind_t kind     = call->kind;
    const bool   is_root  = call->root == job->comm->rank;
    const bool   gathers  = kind == KIND_GATHER || kind == KIND_GATHERV;
    const bool   scatters = kind == KIND_SCATTER || kind == KIND_SCATTERV;

    if (kind == KIND_BCAST) {
        const bool valid =
            job_even(job, &call->recv, 1, JOB_SRC(job), is_root ? &job->input : &job->output);
        job->empty = !job->args.src.info.count;
        return valid;
    }
    const bool in_place = (scatters ? call->recv.buffer : call->send.buffer) == MPI_IN_PLACE &&
                          (is_root || !(gathers || scatters));
    const bool sends    = scatters ? is_root : !in_place;
    const bool receives = scatters ? !in_place : is_root || !gathers;
    if (in_place)
        job->args.flags |= UCC_COLL_ARGS_FLAG_IN_PLACE;
    job->prefill = in_place || kind != KIND_ALLTOALL;
    return (!sends ||
            job_side(job, call, &call->send, job_shapes[kind].send, JOB_SRC(job), &job->input)) &&
           (!receives ||
            job_side(job, call, &call->recv, job_shapes[kind].recv, JOB_DST(job), &job->output));
}

/* ---- Reducing ---- */

/* A reduction's input, and this rank's part of its result. */
typedef struct {
    piece_t   in, out;
    bool      receives;
    uint64_t *counts; /* Of a reduce_scatter's blocks, in elements. */
} operands_t;

static bool job_read_operands(job_t *job, const call_t *call, operands_t *operands)
{
    const comm_t *comm = job->comm;
    piece_t      *in = &operands->in, *out = &operands->out;
    bool          dense = true;

    operands->receives = call->kind != KIND_REDUCE || call->root == comm->rank;
    operands->counts   = NULL;
    *out =
        (piece_t){.buffer = call->recv.buffer, .count = call->recv.count, .type = call->recv.type};
    *in = *out;
    if (call->send.buffer != MPI_IN_PLACE || !operands->receives)
        in->buffer = call->send.buffer;
    if (call->kind == KIND_REDUCE_SCATTER_BLOCK &&
        __builtin_mul_overflow(out->count, comm->size, &in->count))
        return false;
    if (call->kind == KIND_REDUCE_SCATTER) {
        if (!call->recv.counts)
            return false;
        uint64_t *counts = operands->counts = job_arrays(job, JOB_DST(job));
        for (int rank = 0; counts && rank < comm->size; rank++) {
            const MPI_Count count     = call_item(call, call->recv.counts, rank);
            counts[rank]              = count;
            counts[comm->size + rank] = in->count;
            if (count < 0 || __builtin_add_overflow(in->count, count, &in->count))
                return false;
        }
        out->count = call_item(call, call->recv.counts, comm->rank);
    }
    if (!job_read_piece(in, &dense))
        return false;
    out->size   = in->size;
    out->extent = in->extent;
    job->empty  = !in->count;
    job->dense  = dense;
    return out->buffer != MPI_IN_PLACE || !operands->receives || !out->count;
}

/* In place, a reduce_scatter's result goes to the buffer's start, and not to the rank's own block
 * as in the library. So the two sides just overlap, which makes the library copy the input. */
static void job_plan_kernel(job_t *job, const call_t *call, const operands_t *operands,
                            const type_t *type)
{
    const piece_t *in = &operands->in, *out = &operands->out;
    void          *src = in->buffer, *dst = out->buffer;

    if (!job->dense) {
        src = job_keep(job, &job->input, stage_new_pairs(*in));
        dst = operands->receives ? job_keep(job, &job->output, stage_new_pairs(*out)) : NULL;
    }
    if (src == dst && operands->receives && call->kind <= KIND_ALLREDUCE)
        job->args.flags |= UCC_COLL_ARGS_FLAG_IN_PLACE;
    job_set_even(JOB_SRC(job), src, in->count, type->kernel);
    if (operands->counts)
        job_set_varied(job, JOB_DST(job), dst, operands->counts, type->kernel);
    else
        job_set_even(JOB_DST(job), dst, out->count, type->kernel);
}

static void job_plan_shares(job_t *job, const call_t *call, const operands_t *operands)
{
    const piece_t *in = &operands->in, *out = &operands->out;
    const size_t   bytes    = in->count * in->size;
    const bool     receives = operands->receives && (call->kind != KIND_EXSCAN || job->comm->rank);

    job->in_shares = true;
    job->elements  = *in;
    job_arrays(job, JOB_SRC(job));
    job_set_even(JOB_SRC(job), job->dense ? in->buffer : job_stage(job, &job->input, *in, bytes),
                 bytes, UCC_DT_UINT8);
    job_set_even(JOB_DST(job),
                 job->dense || !receives ? out->buffer : job_stage(job, &job->output, *out, bytes),
                 bytes, UCC_DT_UINT8);
}

static verdict_t job_plan_fold(job_t *job, const call_t *call, const operands_t *operands)
{
    const piece_t *in = &operands->in, *out = &operands->out;
    const int      size = job->comm->size, rank = job->comm->rank;
    const size_t   sent = in->count * in->size, term = out->count * out->size;
    const bool     scatters =
        call->kind == KIND_REDUCE_SCATTER || call->kind == KIND_REDUCE_SCATTER_BLOCK;

    if (!scatters && term > (size_t)JOB_FOLD_MOST_BYTES / size) {
        if (call->form != FORM_BLOCKING)
            return LEFT_LARGE_FOLD;
        job_plan_shares(job, call, operands);
        return SERVED;
    }
    job->fold  = call->op;
    job->terms = call->kind == KIND_SCAN ? rank + 1 : call->kind == KIND_EXSCAN ? rank : size;
    char *src  = job->dense ? in->buffer : job_stage(job, &job->input, *in, sent);
    char *dst  = operands->receives ? job_stage(job, &job->output, *out, term * size) : NULL;
    if (!operands->counts) {
        job->args.coll_type = scatters                    ? UCC_COLL_TYPE_ALLTOALL
                              : call->kind == KIND_REDUCE ? UCC_COLL_TYPE_GATHER
                                                          : UCC_COLL_TYPE_ALLGATHER;
        job_set_even(JOB_SRC(job), src, sent, UCC_DT_UINT8);
        job_set_even(JOB_DST(job), dst, term * size, UCC_DT_UINT8);
        return SERVED;
    }
    uint64_t *blocks = job_arrays(job, JOB_SRC(job)), *terms = operands->counts;
    for (int i = 0; i < 2 * size; i++) {
        blocks[i] = terms[i] * in->size;
        terms[i]  = i < size ? term : (i - size) * term;
    }
    job->args.coll_type = UCC_COLL_TYPE_ALLTOALLV;
    job_set_varied(job, JOB_SRC(job), src, blocks, UCC_DT_UINT8);
    job_set_varied(job, JOB_DST(job), dst, terms, UCC_DT_UINT8);
    return SERVED;
}

static verdict_t job_plan_reduction(job_t *job, const call_t *call)
{
    const ucc_reduction_op_t op = types_op(call->op);
    type_t                   room;
    const type_t            *type = types_find(call->recv.type, &room);
    operands_t               operands;

    if (!type || op == OP_INVALID || !job_read_operands(job, call, &operands))
        return LEFT_ARGUMENT;
    if (op != OP_USER && !(type->ops & UCC_BIT(op)))
        return LEFT_OPERATION;
    if (op == OP_USER || type->folded || call->kind >= KIND_SCAN)
        return job_plan_fold(job, call, &operands);
    job->args.op = op;
    job_plan_kernel(job, call, &operands, type);
    return SERVED;
}

/* ---- Jobs ---- */

verdict_t job_plan(job_t *job, comm_t *comm, const call_t *call)
{
    job->comm           = comm;
    job->args.mask      = UCC_COLL_ARGS_FIELD_FLAGS;
    job->args.coll_type = job_shapes[call->kind].coll;
    job->args.flags     = UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
    job->args.root      = call->root;
    job->input = job->output = NULL;
    job->prefill = job->empty = job->in_shares = false;
    job->failure                               = UCC_OK;
    job->fold                                  = MPI_OP_NULL;
    if (call->root < 0 || call->root >= comm->size) /* It is 0 in a call that has none. */
        return LEFT_ARGUMENT;
    if (call->kind >= KIND_REDUCE)
        return job_plan_reduction(job, call);
    return call->kind == KIND_BARRIER || job_plan_move(job, call) ? SERVED : LEFT_ARGUMENT;
}

int job_load(const job_t *job)
{
    const int code = job->input ? stage_fill(job->input) : MPI_SUCCESS;
    return !code && job->output && job->prefill ? stage_fill(job->output) : code;
}

int job_store(const job_t *job)
{
    if (!job->output)
        return MPI_SUCCESS;
    if (job->fold == MPI_OP_NULL)
        return stage_empty(job->output);
    const piece_t *result = job->output->pieces;
    const int      code   = stage_fold(job->output, job->terms, job->fold, job->dense);
    return code || !job->terms
               ? code
               : types_copy(result,
                            job->output->memory + (job->terms - 1) * result->count * result->size,
                            UNPACK);
}

static bool job_stage_uses(const stage_t *stage, MPI_Datatype type)
{
    for (int i = 0; stage && i < stage->n_pieces; i++) {
        if (stage->pieces[i].count && stage->pieces[i].type == type)
            return true;
    }
    return false;
}

bool job_uses(const job_t *job, MPI_Datatype type, MPI_Op op)
{
    return (op != MPI_OP_NULL && job->fold == op) || job_stage_uses(job->input, type) ||
           job_stage_uses(job->output, type);
}
