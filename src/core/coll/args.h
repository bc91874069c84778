/* Turns a caller's arguments into a checked call. */
#ifndef TUTTI_CORE_ARGS_H
#define TUTTI_CORE_ARGS_H

#include <ucc/api/tutti_tl.h>

#define TUTTI_COLLS_EMPTY (UCC_COLL_TYPE_BARRIER | UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_FANOUT)
#define TUTTI_COLLS_REDUCING                                                         \
    (UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_REDUCE_SCATTER | \
     UCC_COLL_TYPE_REDUCE_SCATTERV)
#define TUTTI_COLLS_ROOTED                                                                     \
    (UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_FANOUT | UCC_COLL_TYPE_GATHER | \
     UCC_COLL_TYPE_GATHERV | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_SCATTER |                    \
     UCC_COLL_TYPE_SCATTERV)
/* No rank knows all the counts, or not every rank does. */
#define TUTTI_COLLS_PRIVATE_COUNTS \
    (UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_GATHERV | UCC_COLL_TYPE_SCATTERV)

/* Under Open MPI, a rank may send itself less than it has room for. */
#define TUTTI_COLLS_WITH_ROOM                                                          \
    (TUTTI_COLLS_PRIVATE_COUNTS | UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLGATHERV | \
     UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_SCATTER)

#define TUTTI_FIELDS_TAGGED (UCC_COLL_ARGS_FIELD_TAG | UCC_COLL_ARGS_FIELD_ACTIVE_SET)

struct tutti_request;

static inline bool tutti_coll_valid(ucc_coll_type_t type)
{
    return type && !(type & (type - 1)) && type <= UCC_COLL_TYPE_SCATTERV;
}

/* Fills the request's call and signature. It returns an error that every rank with the same
 * arguments would see. One that this rank alone can see goes to request->fault instead, since a
 * client that falls back on one rank would hang. Either way the cause has been logged. */
ucc_status_t tutti_args_read(struct tutti_request *request, const ucc_coll_args_t *args);

/* The request's room for the spans of one side of its call. NULL, with a line, if it has none. */
tutti_span_t *tutti_args_spans(struct tutti_request *request, const tutti_buffer_t *side);

/* The same as tutti_args_read in fewer steps, for a call without tag or set. It takes the commonest
 * collectives on host memory, with predefined types and no timeout or error, and else returns
 * false. */
bool tutti_args_read_fast(struct tutti_request *request, const ucc_coll_args_t *args);

#endif
