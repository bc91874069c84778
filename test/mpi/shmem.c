/* Checks the 5 collectives that Open MPI's OpenSHMEM hands to UCC, and marks each call on stderr so
 * that `run` can match it with the library's trace. */
#include <shmem.h>

#include <stdbool.h>
#include <stdio.h>

#define MOST_COUNT 20001
#define UNTOUCHED  (-1)

/* An active set. */
typedef struct set {
    int start, log_stride, size, rank;
} set_t;

static long  sync_words[SHMEM_SYNC_SIZE];
static void *work;
static long *src, *dst;

/* The arrays may be used again only once every PE has left the call before. */
#define CALL(set, name, call, ...)                                                  \
    do {                                                                            \
        shmem_barrier((set)->start, (set)->log_stride, (set)->size, barrier_words); \
        fprintf(stderr, "offered %s " #call " pes=%d\n", name, (set)->size);        \
        call(__VA_ARGS__);                                                          \
        fputs("returned\n", stderr);                                                \
    } while (0)

#define SET(set) (set)->start, (set)->log_stride, (set)->size

static long barrier_words[SHMEM_BARRIER_SYNC_SIZE];

static void expect(bool right, const char *what, int element)
{
    if (right)
        return;
    fprintf(stderr, "wrong: %s at element %d on PE %d\n", what, element, shmem_my_pe());
    shmem_global_exit(1);
}

static long datum(int from, int to, int i)
{
    return from * 10000019L + to * 100003L + i;
}

static void check_movement(const set_t *set, int count)
{
    const int root = set->size - 1;
    for (int i = 0; i < count * set->size; i++) {
        src[i] = datum(set->rank, i / count, i % count);
        dst[i] = UNTOUCHED;
    }
    CALL(set, "bcast", shmem_broadcast64, dst, src, count, root, SET(set), sync_words);
    for (int i = 0; i < count; i++)
        expect(dst[i] == (set->rank == root ? UNTOUCHED : datum(root, 0, i)), "broadcast", i);

    CALL(set, "allgather", shmem_fcollect64, dst, src, count, SET(set), sync_words);
    for (int i = 0; i < count * set->size; i++)
        expect(dst[i] == datum(i / count, 0, i % count), "fcollect", i);

    CALL(set, "alltoall", shmem_alltoall64, dst, src, count, SET(set), sync_words);
    for (int i = 0; i < count * set->size; i++)
        expect(dst[i] == datum(i / count, set->rank, i % count), "alltoall", i);
}

/* Rank r gives 1 + (r + i) % 3. `fold` makes the next `a` from `a` and `b`. */
#define CHECK_REDUCTION(type, call, to, fold)                                     \
    do {                                                                          \
        type *in = (type *)src, *out = (type *)(to);                              \
        for (int i = 0; i < count; i++)                                           \
            in[i] = (type)(1 + (set->rank + i) % 3);                              \
        CALL(set, "allreduce", call, out, in, count, SET(set), work, sync_words); \
        for (int i = 0; i < count; i++) {                                         \
            type a = (type)(1 + i % 3);                                           \
            for (int rank = 1; rank < set->size; rank++) {                        \
                const type b = (type)(1 + (rank + i) % 3);                        \
                a            = (fold);                                            \
            }                                                                     \
            expect(out[i] == a, #call, i);                                        \
        }                                                                         \
    } while (0)

static void check_reductions(const set_t *set, int count)
{
    CHECK_REDUCTION(long, shmem_long_sum_to_all, dst, a + b);
    CHECK_REDUCTION(int, shmem_int_sum_to_all, src, a + b);
    CHECK_REDUCTION(short, shmem_short_max_to_all, dst, a > b ? a : b);
    CHECK_REDUCTION(float, shmem_float_min_to_all, dst, a < b ? a : b);
    CHECK_REDUCTION(double, shmem_double_prod_to_all, dst, a *b);
    CHECK_REDUCTION(int, shmem_int_and_to_all, dst, a &b);
    CHECK_REDUCTION(int, shmem_int_or_to_all, dst, a | b);
    CHECK_REDUCTION(long, shmem_long_xor_to_all, dst, a ^ b);
}

/* A put that comes before a barrier is seen after it. */
static void check_barrier(const set_t *set)
{
    static int mailbox;
    const int  next = set->start + ((set->rank + 1) % set->size << set->log_stride);
    shmem_int_p(&mailbox, set->size, next);
    fprintf(stderr, "offered barrier pes=%d\n", set->size);
    shmem_barrier(SET(set), sync_words);
    fputs("returned\n", stderr);
    expect(mailbox == set->size, "barrier", 0);
}

int main(void)
{
    shmem_init();
    const int    pe = shmem_my_pe(), pes = shmem_n_pes();
    const size_t bytes = (size_t)pes * MOST_COUNT * sizeof(long);
    /* All PEs, and then every second one, ending with the last. */
    const set_t sets[] = {{0, 0, pes, pe}, {(pes - 1) % 2, 1, (pes + 1) / 2, pe / 2}};

    for (int i = 0; i < SHMEM_SYNC_SIZE; i++)
        sync_words[i] = barrier_words[i % SHMEM_BARRIER_SYNC_SIZE] = SHMEM_SYNC_VALUE;
    src  = shmem_malloc(bytes);
    dst  = shmem_malloc(bytes);
    work = shmem_malloc(bytes);
    for (const set_t *set = sets; set < sets + 2; set++) {
        if (set->size > 1 && pe == set->start + (set->rank << set->log_stride)) {
            check_barrier(set);
            for (int count = 1; count <= MOST_COUNT; count += MOST_COUNT - 1) {
                check_movement(set, count);
                check_reductions(set, count);
            }
        }
        shmem_barrier_all();
    }
    shmem_finalize();
    fputs("finished\n", stderr);
    return 0;
}
