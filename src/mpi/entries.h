/* The MPI functions that pass through Tutti, and how the preloaded library hands them to a layer.
 */
#ifndef TUTTI_MPI_ENTRIES_H
#define TUTTI_MPI_ENTRIES_H

/* A collective's blocking, nonblocking and persistent forms, and those with large counts. */
#define ENTRIES_OF(X, Name, Iname) \
    X(Name) X(Iname) X(Name##_init) X(Name##_c) X(Iname##_c) X(Name##_init_c)

// clang-format off
#define COLLECTIVE_ENTRIES(X)                                  \
    X(Barrier) X(Ibarrier) X(Barrier_init)                     \
    ENTRIES_OF(X, Bcast, Ibcast)                               \
    ENTRIES_OF(X, Gather, Igather)                             \
    ENTRIES_OF(X, Gatherv, Igatherv)                           \
    ENTRIES_OF(X, Scatter, Iscatter)                           \
    ENTRIES_OF(X, Scatterv, Iscatterv)                         \
    ENTRIES_OF(X, Allgather, Iallgather)                       \
    ENTRIES_OF(X, Allgatherv, Iallgatherv)                     \
    ENTRIES_OF(X, Alltoall, Ialltoall)                         \
    ENTRIES_OF(X, Alltoallv, Ialltoallv)                       \
    ENTRIES_OF(X, Alltoallw, Ialltoallw)                       \
    ENTRIES_OF(X, Reduce, Ireduce)                             \
    ENTRIES_OF(X, Allreduce, Iallreduce)                       \
    ENTRIES_OF(X, Reduce_scatter, Ireduce_scatter)             \
    ENTRIES_OF(X, Reduce_scatter_block, Ireduce_scatter_block) \
    ENTRIES_OF(X, Scan, Iscan)                                 \
    ENTRIES_OF(X, Exscan, Iexscan)

#define COMPLETION_ENTRIES(X)                                                 \
    X(Wait) X(Waitall) X(Waitany) X(Waitsome)                                 \
    X(Test) X(Testall) X(Testany) X(Testsome)                                 \
    X(Request_get_status) X(Request_get_status_all) X(Request_get_status_any) \
    X(Request_get_status_some)

#define CONSTRUCTOR_ENTRIES(X)                                                    \
    X(Comm_create) X(Comm_split) X(Comm_split_type) X(Cart_create) X(Cart_sub)    \
    X(Graph_create) X(Dist_graph_create) X(Dist_graph_create_adjacent)         \
    X(Comm_create_group)

#define ALL_ENTRIES(X)                                                        \
    COLLECTIVE_ENTRIES(X) COMPLETION_ENTRIES(X) CONSTRUCTOR_ENTRIES(X)        \
    X(Init) X(Init_thread)                                                    \
    X(Start) X(Startall) X(Request_free) X(Type_free) X(Op_free)
// clang-format on

#define ENTRY_NUMBER(name) ENTRY_##name,
typedef enum { ALL_ENTRIES(ENTRY_NUMBER) N_ENTRIES } entry_t;

/* A layer's one export. It gets the MPI's own functions, with NULL for those that this MPI lacks,
 * and returns its replacements. */
typedef void *const *entries_attach_fn(void *const own[N_ENTRIES]);
#define ENTRIES_ATTACH "tutti_mpi_attach"

#endif
