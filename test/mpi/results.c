/* results ROUNDS SEED makes random collectives, and prints a hash of all buffers after each.
 *
 * The lines must be the same under every MPI, with and without Tutti. Ranks describe the same data
 * by different types, and the hash covers the gaps in those. */
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 8, MOST_PAIRS = 9000, INTS = 8 * MOST_RANKS * (MOST_PAIRS + 1) };

static int      rank, size, form;
static uint64_t shared_state, own_state;
static MPI_Comm comm;
static int      out[INTS] __attribute__((aligned(16))), in[INTS] __attribute__((aligned(16)));

static int draw(uint64_t *state, int below)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (int)(*state >> 33) % below;
}
#define SHARED(below) draw(&shared_state, below)
#define OWN(below)    draw(&own_state, below)

#if MPI_VERSION >= 4 || (defined(OMPI_MAJOR_VERSION) && OMPI_MAJOR_VERSION >= 5)
#define PERSIST(Name, Iname, ...) \
    (MPI_##Name##_init(__VA_ARGS__, comm, MPI_INFO_NULL, &request), MPI_Start(&request))
#else
#define PERSIST(Name, Iname, ...) MPI_##Iname(__VA_ARGS__, comm, &request)
#endif

#define RUN(Name, Iname, ...)                         \
    do {                                              \
        MPI_Request request = MPI_REQUEST_NULL;       \
        if (form == 0)                                \
            MPI_##Name(__VA_ARGS__, comm);            \
        else if (form == 1)                           \
            MPI_##Iname(__VA_ARGS__, comm, &request); \
        else                                          \
            PERSIST(Name, Iname, __VA_ARGS__);        \
        finish(&request);                             \
        name = #Name;                                 \
    } while (0)

static void finish(MPI_Request *request)
{
    MPI_Wait(request, MPI_STATUS_IGNORE);
    if (*request != MPI_REQUEST_NULL)
        MPI_Request_free(request);
}

/* ---- Moving pairs of ints ---- */

typedef struct {
    MPI_Datatype type;
    int          count; /* For one pair. */
    int          extent;
} layout_t;

enum { N_LAYOUTS = 5, SPREAD = 3 };
static layout_t layouts[N_LAYOUTS];

static void make_layouts(void)
{
    MPI_Datatype swapped, spread, plain, shifted, padded;
    MPI_Type_contiguous(2, MPI_INT, &plain);
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &swapped); /* It has no gap. */
    MPI_Type_vector(2, 1, 2, MPI_INT, &spread);
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 2}, MPI_INT, &shifted);
    MPI_Type_create_resized(shifted, 0, 4 * sizeof(int), &padded);
    memcpy(layouts,
           (layout_t[]){
               {MPI_INT, 2, 4}, {plain, 1, 8}, {swapped, 1, 8}, {spread, 1, 12}, {padded, 1, 16}},
           sizeof(layouts));
    for (int i = 1; i < N_LAYOUTS; i++)
        MPI_Type_commit(&layouts[i].type);
    MPI_Type_free(&shifted);
}

typedef struct {
    int          counts[MOST_RANKS], places[MOST_RANKS];
    MPI_Datatype types[MOST_RANKS];
} blocks_t;

/* Blocks in reverse order, with gaps. Without a layout each has its own, and places are bytes. */
static void place(blocks_t *blocks, const int *pairs, int most, const layout_t *layout)
{
    for (int i = 0; i < size; i++) {
        const layout_t *own = layout ? layout : &layouts[OWN(N_LAYOUTS)];
        blocks->counts[i]   = pairs[i] * own->count;
        blocks->types[i]    = own->type;
        blocks->places[i]   = (size - 1 - i) * (most + 1) * (layout ? layout->count : 16);
    }
}

static const char *move(int pairs, int root, bool in_place)
{
    const layout_t *from = &layouts[OWN(N_LAYOUTS)], *to = &layouts[OWN(N_LAYOUTS)];
    const int       sent = pairs * from->count, taken = pairs * to->count, which = SHARED(10);
    void           *source                         = in_place ? MPI_IN_PLACE : out;
    int             matrix[MOST_RANKS][MOST_RANKS] = {0}, column[MOST_RANKS] = {0};
    const char     *name;
    blocks_t        s, r;

    for (int i = 0; i < size; i++) {
        for (int j = 0; j < size; j++)
            matrix[i][j] = in_place && j < i ? matrix[j][i] : SHARED(3) ? SHARED(pairs + 1) : 0;
        column[i] = matrix[i][rank];
    }
    place(&s, which < 8 ? matrix[0] : matrix[rank], pairs, which == 9 ? NULL : from);
    place(&r, which < 8 ? matrix[0] : column, pairs, which == 9 ? NULL : to);
    void *const to_root   = rank == root ? source : out;
    void *const from_root = rank == root && in_place ? MPI_IN_PLACE : in;
    if (which == 0)
        RUN(Bcast, Ibcast, in, taken, to->type, root);
    else if (which == 1)
        RUN(Gather, Igather, to_root, sent, from->type, in, taken, to->type, root);
    else if (which == 2)
        RUN(Scatter, Iscatter, out, sent, from->type, from_root, taken, to->type, root);
    else if (which == 3)
        RUN(Allgather, Iallgather, source, sent, from->type, in, taken, to->type);
    else if (which == 4)
        RUN(Alltoall, Ialltoall, source, sent, from->type, in, taken, to->type);
    else if (which == 5)
        RUN(Gatherv, Igatherv, to_root, s.counts[rank], from->type, in, r.counts, r.places,
            to->type, root);
    else if (which == 6)
        RUN(Scatterv, Iscatterv, out, s.counts, s.places, from->type, from_root, r.counts[rank],
            to->type, root);
    else if (which == 7)
        RUN(Allgatherv, Iallgatherv, source, s.counts[rank], from->type, in, r.counts, r.places,
            to->type);
    else if (which == 8)
        RUN(Alltoallv, Ialltoallv, source, s.counts, s.places, from->type, in, r.counts, r.places,
            to->type);
    else
        RUN(Alltoallw, Ialltoallw, source, s.counts, s.places, s.types, in, r.counts, r.places,
            r.types);
    return name;
}

/* ---- Reducing ---- */

/* Pairs are maps x -> a x + b, whose composition does not commute. */
static void compose(void *left, void *right, int *count, MPI_Datatype *type)
{
    const int second = *type == layouts[SPREAD].type ? 2 : 1;
    for (unsigned *l = left, *r = right, n = *count; n; n--, l += second + 1, r += second + 1) {
        r[second] = l[0] * r[second] + l[second];
        r[0] *= l[0];
    }
}

/* The padding of a pair is not the collective's to write. But the MPIs do, so it is 0 throughout.
 */
static void fill_doubles(int *buffer, int count, bool indexed)
{
    for (int i = 0; i < count; i++) {
        int *const element = buffer + i * (indexed ? 4 : 2);
        memcpy(element, &(double){OWN(5) - 2}, sizeof(double));
        if (indexed)
            memcpy(element + 2, (int[]){OWN(100), 0}, 2 * sizeof(int));
    }
}

static const char *reduce(int count, int root, bool in_place, MPI_Op composition, int used)
{
    const struct {
        MPI_Datatype type;
        MPI_Op       op;
    } choices[]         = {{MPI_INT, MPI_SUM},
                           {MPI_UNSIGNED, MPI_MAX},
                           {MPI_SHORT, MPI_MIN},
                           {MPI_BYTE, MPI_BXOR},
                           {MPI_LONG, MPI_LXOR},
                           {MPI_DOUBLE, MPI_SUM},
                           {MPI_DOUBLE_INT, MPI_MAXLOC},
                           {MPI_2INT, MPI_MINLOC},
                           {MPI_2INTEGER, MPI_MAXLOC},
                           {layouts[1].type, composition},
                           {layouts[SPREAD].type, composition}};
    const int    choice = SHARED(sizeof(choices) / sizeof(*choices)), which = SHARED(6);
    MPI_Datatype type   = choices[choice].type;
    MPI_Op       op     = choices[choice].op;
    void        *source = in_place ? MPI_IN_PLACE : out;
    const char  *name;
    int          counts[MOST_RANKS] = {0};
    MPI_Aint     lower, extent;

    if (type == MPI_DOUBLE || type == MPI_DOUBLE_INT) {
        fill_doubles(out, count * size, type == MPI_DOUBLE_INT);
        fill_doubles(in, count * size, type == MPI_DOUBLE_INT);
    }
    for (int i = 0; i < size; i++)
        counts[i] = which == 2 ? SHARED(count + 1) : count;
    if (which == 0)
        RUN(Allreduce, Iallreduce, source, in, count, type, op);
    else if (which == 1)
        RUN(Reduce, Ireduce, rank == root ? source : out, in, count, type, op, root);
    else if (which == 2)
        RUN(Reduce_scatter, Ireduce_scatter, source, in, counts, type, op);
    else if (which == 3)
        RUN(Reduce_scatter_block, Ireduce_scatter_block, source, in, count, type, op);
    else if (which == 4)
        RUN(Scan, Iscan, source, in, count, type, op);
    else
        RUN(Exscan, Iexscan, source, in, count, type, op);

    /* What MPI leaves undefined: the rest of an input in place, and the first rank's exscan. */
    MPI_Type_get_extent(type, &lower, &extent);
    const size_t defined = which == 5 && rank == 0 ? 0 : counts[rank] * extent;
    if (in_place || !defined)
        memset((char *)in + defined, 0, used * sizeof(int) - defined);
    return name;
}

static void run_round(int round, MPI_Op composition)
{
    const int  count = SHARED(8) ? SHARED(2) ? SHARED(4) : SHARED(300) : SHARED(MOST_PAIRS);
    const int  used = 4 * size * (count + 1) + 8, root = SHARED(size);
    const bool in_place = !SHARED(3);
    uint64_t   hash     = rank;

    form = SHARED(3);
    for (int i = 0; i < used; i++) {
        out[i] = OWN(7) ? OWN(1 << 20) : 0;
        in[i]  = OWN(1 << 20);
    }
    const char *name = SHARED(5) < 3 ? move(count, root, in_place)
                                     : reduce(count, root, in_place, composition, used);
    for (int i = 0; i < used; i++)
        hash = (hash ^ (unsigned)in[i] ^ (uint64_t)out[i] << 32) * 0x9e3779b97f4a7c15 >> 1;
    MPI_Allreduce(MPI_IN_PLACE, &hash, 1, MPI_UINT64_T, MPI_BXOR, comm);
    if (rank == 0)
        printf("%d: %s, form %d, count %d%s: %016lx\n", round, name, form, count,
               in_place ? ", in place" : "", hash);
}

int main(int argc, char **argv)
{
    MPI_Comm reversed;
    MPI_Op   composition;
    int      world_rank;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -world_rank, &reversed);
    comm = reversed;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    if (argc != 3 || size > MOST_RANKS)
        MPI_Abort(comm, 2);
    shared_state = strtoul(argv[2], NULL, 10);
    own_state    = shared_state * MOST_RANKS + rank + 1000;
    make_layouts();
    MPI_Op_create(compose, false, &composition);
    for (int round = 0; round < strtol(argv[1], NULL, 10); round++) {
        if (round % 20 == 0) /* Its first call may then be of any form. */
            MPI_Comm_dup(reversed, &comm);
        run_round(round, composition);
    }
    MPI_Barrier(comm);
    for (int i = 1; i < N_LAYOUTS; i++)
        MPI_Type_free(&layouts[i].type);
    return MPI_Finalize();
}
