/* What programs get away with under plain Open MPI, and what they must not get away with in
 * silence. The argument names the case. Rank 0 prints "right" if every rank has its due. */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_RANKS 8
#define UNTOUCHED (-1)

/* Calls NAME, or its nonblocking form INAME. */
#define CALL(name, iname, ...)                            \
    do {                                                  \
        MPI_Request request;                              \
        if (blocking) {                                   \
            name(__VA_ARGS__, MPI_COMM_WORLD);            \
        } else {                                          \
            iname(__VA_ARGS__, MPI_COMM_WORLD, &request); \
            MPI_Wait(&request, MPI_STATUS_IGNORE);        \
        }                                                 \
    } while (0)

static int  rank, size, wrong;
static bool blocking;
static int *src, *dst;

static int value(int from, int to, int index)
{
    return (index * MAX_RANKS + from) * MAX_RANKS + to;
}

static void prepare(int stride, bool personal)
{
    for (int i = 0; i < stride * size; i++) {
        src[i] = value(rank, personal ? i / stride : 0, i % stride);
        dst[i] = UNTOUCHED;
    }
}

static void expect(const char *name, const int *block, int from, int to, int sent, int room)
{
    for (int i = 0; i < room; i++) {
        if (block[i] != (i < sent ? value(from, to, i) : UNTOUCHED)) {
            printf("%s of %d into %d: rank %d has %d at %d from rank %d\n", name, sent, room, rank,
                   block[i], i, from);
            wrong = 1;
            return;
        }
    }
}

static void expect_all(const char *name, int to, const int *sent, int room)
{
    for (int from = 0; from < size; from++)
        expect(name, dst + (ptrdiff_t)from * room, from, to, sent[from], room);
}

/* Odd ranks, and the last, send `few` where there is `room`. */
static void send_less(int few, int room)
{
    int       sent[MAX_RANKS], mine[MAX_RANKS], rooms[MAX_RANKS], places[MAX_RANKS];
    const int root = size - 1;
    for (int i = 0; i < size; i++) {
        sent[i]   = i % 2 || i == root ? few : room;
        mine[i]   = rank % 2 || rank == root ? few : room;
        rooms[i]  = room;
        places[i] = i * room;
    }
    prepare(room, false);
    CALL(MPI_Gatherv, MPI_Igatherv, src, sent[rank], MPI_INT, dst, rooms, places, MPI_INT, root);
    if (rank == root)
        expect_all("gatherv", 0, sent, room);
    prepare(room, true);
    CALL(MPI_Scatterv, MPI_Iscatterv, src, sent, places, MPI_INT, dst, room, MPI_INT, root);
    expect("scatterv", dst, root, rank, sent[rank], room);
    prepare(room, true);
    rooms[rank] = mine[rank]; /* Open MPI checks that much. */
    CALL(MPI_Alltoallv, MPI_Ialltoallv, src, mine, places, MPI_INT, dst, rooms, places, MPI_INT);
    rooms[rank] = room;
    expect_all("alltoallv", rank, sent, room);
    prepare(room, false);
    CALL(MPI_Allgatherv, MPI_Iallgatherv, src, sent[rank], MPI_INT, dst, rooms, places, MPI_INT);
    expect_all("allgatherv", 0, sent, room);
    if (!few) /* Open MPI then skips the other calls, on that rank alone. */
        return;
    prepare(room, false);
    CALL(MPI_Allgather, MPI_Iallgather, src, sent[rank], MPI_INT, dst, room, MPI_INT);
    expect_all("allgather", 0, sent, room);
    if (size > 4)
        return;
    prepare(room, false);
    CALL(MPI_Gather, MPI_Igather, src, sent[rank], MPI_INT, dst, room, MPI_INT, root);
    if (rank == root)
        expect_all("gather", 0, sent, room);
    prepare(room, false);
    prepare(few, true);
    CALL(MPI_Scatter, MPI_Iscatter, src, few, MPI_INT, dst, room, MPI_INT, root);
    expect("scatter", dst, root, rank, few, room);
}

/* The input lies at the start of the output, or the other way round. */
static void overlap(int count)
{
    int sent[MAX_RANKS];
    for (int i = 0; i < size; i++)
        sent[i] = count;
    prepare(count, false);
    memcpy(dst, src, count * sizeof(int));
    CALL(MPI_Allgather, MPI_Iallgather, dst, count, MPI_INT, dst, count, MPI_INT);
    expect_all("allgather onto its input", 0, sent, count);
    prepare(count, true);
    CALL(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, src, src, count, MPI_INT, MPI_MAX);
    expect("reduce_scatter onto its input", src, size - 1, rank, count, count);
}

static void forgivable(void)
{
    /* Blocks of one slot, of one cell and of several fragments, and some that end with a fragment.
     */
    static const int counts[][2] = {{4, 8},           {0, 3},          {5, 100},
                                    {100, 5000},      {3, 700000},     {131072, 700000},
                                    {262144, 524288}, {699999, 700000}};
    for (int nonblocking = 0; nonblocking < 2; nonblocking++) {
        blocking = !nonblocking;
        for (size_t i = 0; i < sizeof(counts) / sizeof(*counts); i++)
            send_less(counts[i][0], counts[i][1]);
        overlap(3);
        overlap(50000);
    }
}

/* Rank 1 sends more than the root has room for. */
static void send_more(void)
{
    int rooms[MAX_RANKS], places[MAX_RANKS];
    for (int i = 0; i < size; i++)
        rooms[i] = 4, places[i] = 4 * i;
    CALL(MPI_Gatherv, MPI_Igatherv, src, rank == 1 ? 8 : 4, MPI_INT, dst, rooms, places, MPI_INT,
         0);
}

/* Only the last rank joins two children, so the others must go on without noticing. */
static void merge(char *program, MPI_Comm parent)
{
    MPI_Comm    both = parent, merged;
    MPI_Request request;
    int         one = 1, sum = 0;
    if (parent == MPI_COMM_NULL && rank == size - 1)
        MPI_Comm_spawn(program, (char *[]){"merge", NULL}, 2, MPI_INFO_NULL, 0, MPI_COMM_SELF,
                       &both, MPI_ERRCODES_IGNORE);
    if (both != MPI_COMM_NULL) {
        MPI_Intercomm_merge(both, parent != MPI_COMM_NULL, &merged);
        MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, merged);
        wrong |= sum != 3;
        MPI_Comm_free(&merged);
        MPI_Comm_disconnect(&both);
    }
    MPI_Comm_dup(MPI_COMM_WORLD, &merged);
    MPI_Iallreduce(&one, &sum, 1, MPI_INT, MPI_SUM, merged, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    wrong |= sum != size;
    MPI_Comm_free(&merged);
}

int main(int argc, char **argv)
{
    MPI_Comm parent;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&parent);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    src      = calloc((size_t)size * 700000, sizeof(int));
    dst      = calloc((size_t)size * 700000, sizeof(int));
    blocking = argc > 2;
    if (strcmp(argv[1], "forgivable") == 0)
        forgivable();
    else if (strcmp(argv[1], "more") == 0)
        send_more();
    else if (strcmp(argv[1], "null") == 0)
        CALL(MPI_Allreduce, MPI_Iallreduce, rank == 1 ? NULL : src, dst, 4, MPI_INT, MPI_SUM);
    else if (strcmp(argv[1], "skew") == 0)
        CALL(MPI_Allreduce, MPI_Iallreduce, src, dst, 4 + rank, MPI_INT, MPI_SUM);
    else if (strcmp(argv[1], "merge") == 0)
        merge(argv[0], parent);
    else
        overlap(3);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0 && parent == MPI_COMM_NULL && !wrong)
        puts("right");
    free(src);
    free(dst);
    MPI_Finalize();
    return wrong;
}
