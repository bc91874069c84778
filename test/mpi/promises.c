/* What MPI promises beside results, on two ranks or more. `promises [NAME]` checks them all, or
 * one, and prints each name. A broken promise is a hang, or a line and MPI_Abort. */
#include <dlfcn.h>
#include <mpi.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define CHECK(holds) \
    ((holds) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), MPI_Abort(WORLD, 1)))
#if MPI_VERSION >= 4 || (defined(OMPI_MAJOR_VERSION) && OMPI_MAJOR_VERSION >= 5)
#define HAS_PERSISTENT
#endif

enum { LARGE = 1 << 19 };

static int rank, size, total; /* `total` is the sum of the ranks. */
static int large[LARGE];

static MPI_Comm served_copy(void)
{
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Barrier(copy);
    return copy;
}

/* Makes one call of the given way, and returns how many requests it has completed. */
static int complete(int way, MPI_Request requests[4], MPI_Status *of_receive)
{
    MPI_Status statuses[4];
    int        indices[4] = {0, 1, 2, 3}, n = 0, flag = true;
    if (way == 0)
        MPI_Waitall(n = 4, requests, statuses);
    else if (way == 1)
        MPI_Testall(n = 4, requests, &flag, statuses);
    else if (way == 2)
        MPI_Waitany(4, requests, indices, statuses), n = 1;
    else if (way == 3)
        MPI_Testany(4, requests, indices, &flag, statuses), n = 1;
    else if (way == 4)
        MPI_Waitsome(4, requests, &n, indices, statuses);
    else
        MPI_Testsome(4, requests, &n, indices, statuses);
    CHECK(n != MPI_UNDEFINED);
    for (int i = 0; flag && i < n; i++) {
        CHECK(indices[i] != MPI_UNDEFINED && requests[indices[i]] == MPI_REQUEST_NULL);
        if (indices[i] == 1)
            *of_receive = statuses[i];
    }
    return flag ? n : 0;
}

static void requests_mix_with_the_mpis(void)
{
    for (int way = 0; way < 6; way++) {
        MPI_Request requests[4];
        MPI_Status  status = {0};
        int         sum, prefix, got, left = (rank + size - 1) % size, index;
        MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD, &requests[0]);
        MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, way, WORLD, &requests[1]);
        MPI_Iscan(&rank, &prefix, 1, MPI_INT, MPI_SUM, WORLD, &requests[2]);
        MPI_Issend(&rank, 1, MPI_INT, (rank + 1) % size, way, WORLD, &requests[3]);
        for (int done = 0; done < 4;)
            done += complete(way, requests, &status);
        CHECK(sum == total && prefix == rank * (rank + 1) / 2 && got == left);
        CHECK(status.MPI_SOURCE == left && status.MPI_TAG == way);
        MPI_Waitany(4, requests, &index, MPI_STATUS_IGNORE);
        CHECK(index == MPI_UNDEFINED);
    }
}

static void a_request_ends_only_once_all_have_come(void)
{
    MPI_Request request;
    MPI_Status  status;
    int         flag = false, index, prefix;
    if (rank != 0)
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Iallreduce(&rank, &prefix, 1, MPI_INT, MPI_SUM, WORLD, &request);
    for (int peer = 1; rank == 0 && peer < size; peer++) {
        CHECK(!MPI_Test(&request, &flag, MPI_STATUS_IGNORE) && !flag);
        CHECK(!MPI_Testall(1, &request, &flag, &status) && !flag);
        CHECK(!MPI_Testany(1, &request, &index, &flag, MPI_STATUS_IGNORE) && !flag);
        CHECK(!MPI_Testsome(1, &request, &flag, &index, &status) && flag == 0);
        MPI_Send(NULL, 0, MPI_INT, peer, 0, WORLD);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    MPI_Iscan(&rank, &prefix, 1, MPI_INT, MPI_SUM, WORLD, &request);
    for (flag = false; !flag;)
        MPI_Request_get_status(request, &flag, MPI_STATUS_IGNORE);
    CHECK(prefix == rank * (rank + 1) / 2);
    prefix = -1;
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(prefix == -1 && request == MPI_REQUEST_NULL);
}

static void a_collective_advances_while_a_rank_blocks_in_the_mpi(void)
{
    MPI_Request request;
    for (int i = 0; i < LARGE; i++)
        large[i] = rank;
    MPI_Iallreduce(MPI_IN_PLACE, large, LARGE, MPI_INT, MPI_SUM, WORLD, &request);
    if (rank == 0)
        MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
    CHECK(large[0] == total && large[LARGE - 1] == total);
}

/* The synchronous send ends only once the receiver's MPI has been polled. */
static void the_mpi_advances_while_a_rank_waits_in_a_collective(void)
{
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 0)
        MPI_Irecv(large, LARGE, MPI_INT, 1, 0, WORLD, &request);
    MPI_Barrier(WORLD);
    if (rank == 1)
        MPI_Ssend(large, LARGE, MPI_INT, 0, 0, WORLD);
    MPI_Barrier(WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void persistent_collectives_start_in_any_order(void)
{
#ifdef HAS_PERSISTENT
    MPI_Request requests[2];
    int         values[2], sums[2];
    for (int i = 0; i < 2; i++)
        MPI_Allreduce_init(&values[i], &sums[i], 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL,
                           &requests[i]);
    for (int round = 1; round < 4; round++) {
        values[0] = round;
        values[1] = 100 * round;
        MPI_Start(&requests[rank % 2]);
        MPI_Startall(1, &requests[1 - rank % 2]);
        MPI_Waitall(2, requests, (MPI_Status[2]){0});
        CHECK(sums[0] == size * round && sums[1] == 100 * size * round);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
#endif
}

static pthread_t    main_thread;
static MPI_Datatype second_of_two;
static int          n_deleted;

static void add_seconds(void *left, void *right, int *count, MPI_Datatype *type)
{
    CHECK(pthread_equal(pthread_self(), main_thread) && *type == second_of_two && *count == 1);
    ((int *)right)[1] += ((int *)left)[1];
}

static int count_deletion(MPI_Datatype type, int key, void *value, void *state)
{
    (void)type, (void)key, (void)value, (void)state;
    n_deleted++;
    return MPI_SUCCESS;
}

static void a_request_outlives_its_type_operation_and_communicator(void)
{
    MPI_Comm     comm = served_copy();
    MPI_Request  request;
    MPI_Datatype type;
    MPI_Op       op;
    int          key, sum[2] = {-1, -1}, mine[2] = {0, rank};

    MPI_Type_create_indexed_block(1, 1, (int[]){1}, MPI_INT, &type);
    MPI_Type_commit(&type);
    MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, count_deletion, &key, NULL);
    MPI_Type_set_attr(second_of_two = type, key, NULL);
    MPI_Op_create(add_seconds, true, &op);
    MPI_Iallreduce(mine, sum, 1, type, op, comm, &request);
    MPI_Type_free(&type);
    MPI_Op_free(&op);
    MPI_Comm_free(&comm);
    CHECK(type == MPI_DATATYPE_NULL && op == MPI_OP_NULL);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(sum[0] == -1 && sum[1] == total && n_deleted == 1);
}

static void a_pairs_padding_is_left_alone(void)
{
    struct {
        double value;
        int    index, other;
    } pair = {rank, rank, 7};
    MPI_Allreduce(MPI_IN_PLACE, &pair, 1, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD);
    CHECK(pair.index == size - 1 && pair.other == 7);
}

static void a_type_may_hold_addresses(void)
{
    MPI_Datatype absolute;
    MPI_Aint     address;
    int          value = rank + 5;
    MPI_Get_address(&value, &address);
    MPI_Type_create_hindexed_block(1, 1, &address, MPI_INT, &absolute);
    MPI_Type_commit(&absolute);
    MPI_Bcast(rank < 2 ? MPI_BOTTOM : &value, 1, rank < 2 ? absolute : MPI_INT, 0, WORLD);
    CHECK(value == 5);
    MPI_Type_free(&absolute);
}

/* MPI forbids it, but the MPIs let it pass. */
static void a_receive_may_have_more_room_than_its_send(void)
{
    MPI_Datatype spread;
    int          counts[size], places[size], got[4 * size];
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spread);
    MPI_Type_commit(&spread);
    for (int i = 0; i < size; i++)
        counts[i] = 2, places[i] = 2 * i;
    memset(got, -1, sizeof(got));
    MPI_Gatherv(&rank, 1, MPI_INT, got, counts, places, spread, 0, WORLD);
    for (int i = 0; rank == 0 && i < 4 * size; i++)
        CHECK(got[i] == (i % 4 ? -1 : i / 4));
    MPI_Type_free(&spread);
}

/* The same goes for this. */
static void blocking_and_nonblocking_calls_may_cross(void)
{
    MPI_Request request;
    int         ones = 1, hundreds = 100;
    if (rank != 0)
        MPI_Allreduce(MPI_IN_PLACE, &ones, 1, MPI_INT, MPI_SUM, WORLD);
    MPI_Iallreduce(MPI_IN_PLACE, &hundreds, 1, MPI_INT, MPI_SUM, WORLD, &request);
    if (rank == 0)
        MPI_Allreduce(MPI_IN_PLACE, &ones, 1, MPI_INT, MPI_SUM, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(ones == size && hundreds == 100 * size);
}

static int n_handled, last_class;

static void count_error(MPI_Comm *comm, int *code, ...)
{
    (void)comm;
    MPI_Error_class(*code, &last_class);
    n_handled++;
}

static void errors_go_to_the_handler(void)
{
    MPI_Comm       comm = served_copy();
    MPI_Errhandler handler;
    MPI_Request    requests[2] = {MPI_REQUEST_NULL};
    MPI_Status     statuses[2];
    int            values[2] = {1, 1};

    MPI_Comm_create_errhandler(count_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Bcast(values, 1, MPI_INT, size, comm);
    CHECK(last_class == MPI_ERR_ROOT);
    MPI_Bcast(values, -1, MPI_INT, 0, comm);
    CHECK(last_class == MPI_ERR_COUNT);
    MPI_Allreduce(MPI_IN_PLACE, values, 1, MPI_FLOAT, MPI_BOR, comm);
    CHECK(last_class == MPI_ERR_OP);
    CHECK(n_handled == 3);

    const int count = rank == 0 ? 2 : 1;
    CHECK(MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, comm) == MPI_ERR_ARG);
    MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, comm, &requests[1]);
    CHECK(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS && n_handled == 5);
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && statuses[1].MPI_ERROR == MPI_ERR_ARG);
    MPI_Comm_free(&comm);
}

typedef struct {
    MPI_Comm comm;
    int      value;
} task_t;

static void *sum_in_a_thread(void *argument)
{
    const task_t *task = argument;
    for (int round = 0, sum; round < 20; round++) {
        MPI_Request request;
        MPI_Allreduce(&task->value, &sum, 1, MPI_INT, MPI_SUM, task->comm);
        MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, task->comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(sum == task->value * size * size);
    }
    return NULL;
}

/* Neighbours start their threads in opposite orders. */
static void threads_make_teams_at_once(void)
{
    task_t    tasks[2] = {{.value = 1}, {.value = 100}};
    pthread_t threads[2];
    MPI_Comm_dup(WORLD, &tasks[0].comm);
    MPI_Comm_dup(WORLD, &tasks[1].comm);
    for (int i = 0; i < 2; i++)
        pthread_create(&threads[i], NULL, sum_in_a_thread, &tasks[(i + rank) % 2]);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
}

enum { WAYS_TO_MAKE = 10 };

/* The last way involves only a group, so its first calls are the MPI's. */
static MPI_Comm make_comm(int way)
{
    const int yes = true, none = 0, no_edges[] = {0, 0, 0, 0, 0, 0, 0, 0};
    MPI_Comm  comm, grid;
    MPI_Group group;
    MPI_Comm_group(WORLD, &group);
    if (way == 0) {
        MPI_Request request;
        MPI_Comm_idup(WORLD, &comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else if (way == 1) {
        MPI_Comm_split(WORLD, rank ? MPI_UNDEFINED : 0, 0, &comm); /* The others count it too. */
        if (rank == 0) {                                           /* But not this. */
            MPI_Comm_group(MPI_COMM_SELF, &group);
            MPI_Comm_create_group(WORLD, group, 0, &comm);
        }
        MPI_Comm_split(WORLD, 0, rank, &comm);
    } else if (way == 2) {
        MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &comm);
    } else if (way == 3) {
        MPI_Comm_create(WORLD, group, &comm);
    } else if (way <= 5) {
        MPI_Cart_create(WORLD, 1, &size, &yes, false, &grid);
        way == 4 ? MPI_Comm_dup(grid, &comm) : MPI_Cart_sub(grid, &yes, &comm);
        MPI_Comm_free(&grid);
    } else if (way == 6) {
        MPI_Graph_create(WORLD, size, no_edges, &none, false, &comm);
    } else if (way == 7) {
        MPI_Dist_graph_create(WORLD, 0, &none, &none, &none, &none, MPI_INFO_NULL, false, &comm);
    } else if (way == 8) {
        MPI_Dist_graph_create_adjacent(WORLD, 0, &none, &none, 0, &none, &none, MPI_INFO_NULL,
                                       false, &comm);
    } else {
        MPI_Comm_create_group(WORLD, group, 0, &comm);
    }
    MPI_Group_free(&group);
    return comm;
}

/* A peer joins the calls only after this rank has gone on, and ends them while this one blocks. */
static void first_nonblocking_calls_do_not_block(void)
{
    for (int way = 0; way < WAYS_TO_MAKE; way++) {
        MPI_Comm    comm = make_comm(way);
        MPI_Request requests[2];
        MPI_Status  statuses[2];
        int         counts[size], places[2][size], got[2][size];
        if (rank == 1)
            MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        for (int call = 0; call < 2; call++) {
            for (int i = 0; i < size; i++)
                counts[i] = 1, places[call][i] = call ? size - 1 - i : i;
            MPI_Iallgatherv(&rank, 1, MPI_INT, got[call], counts, places[call], MPI_INT, comm,
                            &requests[call]);
        }
        if (rank == 0)
            MPI_Sendrecv(NULL, 0, MPI_INT, 1, 0, NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Waitall(2, requests, statuses);
        if (rank == 1)
            MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
        for (int i = 0; i < size; i++)
            CHECK(got[0][i] == i && got[1][i] == size - 1 - i);
        if (way % 2)
            MPI_Barrier(comm);
        MPI_Comm_free(&comm);
    }
}

static void add_pairs(void *left, void *right, int *count, MPI_Datatype *type)
{
    (void)type;
    for (int i = 0; i < 2 * *count; i++)
        ((int *)right)[i] += ((int *)left)[i];
}

static void a_large_scan_and_a_users_operation_take_several_rounds(void)
{
    MPI_Datatype pair;
    MPI_Op       op;
    for (int i = 0; i < LARGE; i++)
        large[i] = i + rank;
    MPI_Scan(MPI_IN_PLACE, large, LARGE - 1, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; i < LARGE; i++)
        CHECK(large[i] == (i < LARGE - 1 ? (rank + 1) * i + rank * (rank + 1) / 2 : i + rank));

    MPI_Type_contiguous(2, MPI_INT, &pair);
    MPI_Type_commit(&pair);
    MPI_Op_create(add_pairs, true, &op);
    for (int i = 0; i < LARGE; i++)
        large[i] = i + rank;
    MPI_Allreduce(MPI_IN_PLACE, large, LARGE / 2, pair, op, WORLD);
    for (int i = 0; i < LARGE; i++)
        CHECK(large[i] == size * i + total);
    MPI_Op_free(&op);
    MPI_Type_free(&pair);
}

static void an_intercommunicator_is_the_mpis(void)
{
    MPI_Comm half, inter;
    int      sum;
    MPI_Comm_split(WORLD, rank == 0, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, rank == 0, 0, &inter);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, inter);
    CHECK(sum == (rank == 0 ? total : 0));
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);
}

/* The launcher has these under every MPI. On MPI_COMM_SELF they go to one that may lack them. */
static void large_counts_work_under_every_mpi(void)
{
    typedef int    allgatherv_fn(const void *, MPI_Count, MPI_Datatype, void *, const MPI_Count *,
                                 const MPI_Aint *, MPI_Datatype, MPI_Comm);
    allgatherv_fn *allgatherv = (allgatherv_fn *)dlsym(RTLD_DEFAULT, "MPI_Allgatherv_c");
    MPI_Count      counts[size];
    MPI_Aint       places[size];
    int            got[size];
    for (int i = 0; i < size; i++)
        counts[i] = 1, places[i] = size - 1 - i;
    allgatherv(&rank, 1, MPI_INT, got, counts, places, MPI_INT, WORLD);
    CHECK(got[0] == size - 1 && got[size - 1] == 0);
    allgatherv(&size, 1, MPI_INT, got, counts, &places[size - 1], MPI_INT, MPI_COMM_SELF);
    CHECK(got[0] == size);
}

#define PROMISE(name)                              \
    if (argc < 2 || strcmp(argv[1], #name) == 0) { \
        name();                                    \
        MPI_Barrier(WORLD);                        \
        if (rank == 0)                             \
            puts(#name), fflush(stdout);           \
    }

int main(int argc, char **argv)
{
    int level;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(level == MPI_THREAD_MULTIPLE && size >= 2);
    total       = size * (size - 1) / 2;
    main_thread = pthread_self();
    PROMISE(requests_mix_with_the_mpis)
    PROMISE(a_request_ends_only_once_all_have_come)
    PROMISE(a_collective_advances_while_a_rank_blocks_in_the_mpi)
    PROMISE(the_mpi_advances_while_a_rank_waits_in_a_collective)
    PROMISE(persistent_collectives_start_in_any_order)
    PROMISE(a_request_outlives_its_type_operation_and_communicator)
    PROMISE(a_pairs_padding_is_left_alone)
    PROMISE(a_type_may_hold_addresses)
    PROMISE(a_receive_may_have_more_room_than_its_send)
    PROMISE(blocking_and_nonblocking_calls_may_cross)
    PROMISE(errors_go_to_the_handler)
    PROMISE(threads_make_teams_at_once)
    PROMISE(first_nonblocking_calls_do_not_block)
    PROMISE(a_large_scan_and_a_users_operation_take_several_rounds)
    PROMISE(an_intercommunicator_is_the_mpis)
    PROMISE(large_counts_work_under_every_mpi)
    return MPI_Finalize();
}
