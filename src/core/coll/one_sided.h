/* UCC's one-sided alltoallv, which a TUNE selects. There, a rank's destination displacements are
 * places in its peers' buffers, and its destination counts are not read.
 *
 * Such a call runs as two plans. The first, an alltoall, tells each rank where its blocks go and
 * how long they are. The second is then an ordinary alltoallv. */
#ifndef TUTTI_CORE_ONE_SIDED_H
#define TUTTI_CORE_ONE_SIDED_H

#include "core/coll/select.h"

typedef struct tutti_one_sided {
    tutti_route_t     route;    /* The team's, without its direct TLs. */
    tutti_call_t      exchange; /* The first plan's call. */
    bool              exchanging;
    ucc_memory_type_t dst_type; /* As the caller gave it. */
    tutti_span_t spans[]; /* For each rank, the block that we put there; then each one's for us. */
} tutti_one_sided_t;

struct tutti_request;

/* Whether UCC would run this alltoallv one-sided. */
bool tutti_one_sided_wanted(ucc_team_h team, const ucc_coll_args_t *args);

/* The request's `dst` holds the blocks that it puts. This moves them to the first plan. */
ucc_status_t tutti_one_sided_create(struct tutti_request *request);

/* Returns the first plan's call. */
const tutti_call_t *tutti_one_sided_begin(struct tutti_request *request);

/* After the first plan: lays out `dst`, and checks it. */
ucc_status_t tutti_one_sided_place(struct tutti_request *request);

#endif
