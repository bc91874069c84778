/* A UCC library, context and team of all ranks, and blocking calls on them. */
#ifndef SESSION_H
#define SESSION_H

#include <stdbool.h>
#include <ucc/api/ucc.h>

typedef struct {
    int           rank, size;
    bool          yields; /* more ranks than cores */
    ucc_lib_h     lib;
    ucc_context_h context;
    ucc_team_h    team;
    ucc_ee_h      engine; /* made by the first triggered post */
} session_t;

/* Ends the program, naming `what`, unless the status is UCC_OK. */
void session_require(const char *what, ucc_status_t status);

/* `tune`, unless null, replaces the TUNE settings of the TLs that run algorithms. */
session_t session_open(ucc_oob_coll_t oob, bool yields, const char *tune);
void      session_close(session_t *session);

/* Further teams of all ranks, made as Open MPI makes them. */
ucc_team_h session_team_create(const session_t *session);
void       session_team_destroy(const session_t *session, ucc_team_h team);

ucc_status_t session_wait(const session_t *session, ucc_coll_req_h request);

/* Posts a request and waits for it. A triggered post goes on gpu_stream(), which is awaited too. */
ucc_status_t session_complete(session_t *session, ucc_coll_req_h request, bool triggered);

/* Init, post, wait and finalize. */
ucc_status_t session_run(session_t *session, ucc_coll_args_t *args, bool triggered);

/* An allreduce in place, of the program's own figures. */
void session_combine(session_t *session, double *values, size_t count, ucc_reduction_op_t op);

#endif
