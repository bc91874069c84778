/* What Tutti offers that UCC's API lacks. */
#ifndef TUTTI_EXT_H
#define TUTTI_EXT_H

#include <ucc/api/ucc.h>

BEGIN_C_DECLS
#pragma GCC visibility push(default)

/* Grows with each addition to this header. Nothing in it changes or goes away. */
#define TUTTI_EXT_VERSION 5

/* The library's own TUTTI_EXT_VERSION. UCC lacks the symbol, so dlsym tells the two apart. */
unsigned tutti_ext_version(void);

/* Pairs for UCC_OP_MAXLOC and UCC_OP_MINLOC, laid out as MPI's: struct { T value; int index; }. */
#define TUTTI_DT_FLOAT32_INDEX  UCC_PREDEFINED_DT(24)
#define TUTTI_DT_FLOAT64_INDEX  UCC_PREDEFINED_DT(25)
#define TUTTI_DT_FLOAT128_INDEX UCC_PREDEFINED_DT(26)
#define TUTTI_DT_INT16_INDEX    UCC_PREDEFINED_DT(27)
#define TUTTI_DT_INT32_INDEX    UCC_PREDEFINED_DT(28)
#define TUTTI_DT_INT64_INDEX    UCC_PREDEFINED_DT(29)

/* What ucc_info --json prints: the build, each component and why it is not usable, the algorithms
 * and the context's memory types. Without a context it gives what is known since the first
 * ucc_lib_config_read. The caller frees `*json`. */
ucc_status_t tutti_describe(ucc_context_h context, char **json);

/* What ucc_info --explain --json prints: the cost model's candidates for a call whose larger buffer
 * has `bytes`, with `ranks` spread evenly over `machines`. The caller frees `*json`. */
ucc_status_t tutti_explain(const char *collective, size_t bytes, uint32_t ranks, uint32_t machines,
                           char **json);

/* ---- Version 2 ---- */

/* Ends this rank's running and later calls on the team with UCC_ERR_IO_ERROR, or its creation.
 * Peers' calls that wait for this rank fail too, with a line that has the rank and `reason` (up to
 * 239 bytes, or NULL). It is local, and in UCC_THREAD_MULTIPLE any thread may call it.
 *
 * After UCC_OK, triggered calls' streams are released, nothing touches a call's buffers, and the
 * team can be destroyed. UCC_INPROGRESS means that after a second a GPU, or UCX's shared memory,
 * still holds some buffer: progress then ends that call, and so does repeating this one. */
ucc_status_t tutti_team_abort(ucc_team_h team, const char *reason);

/* As ucc_context_progress, but it never yields the core. Returns whether any call moved, so that a
 * progress thread knows when it may sleep. */
int tutti_context_advance(ucc_context_h context);

/* The line that says why a request has failed, whether or not it was printed, or "" if it has not
 * failed. It is valid until the request is finalized or posted again. */
const char *tutti_request_error(ucc_coll_req_h request);

/* The same for the function that has just returned an error in this thread. As with errno, it is
 * valid until the thread's next call into the library, and means nothing after a success. */
const char *tutti_last_error(void);

/* ---- Version 3: calls in a CUDA stream's order, for which no stream waits on the host ---- */

/* A point in a stream's work. It is a plain value that any thread may use, for as long as its CUDA
 * context lives. One that is all zero has been reached. */
typedef struct tutti_mark {
    const uint64_t *word;
    uint64_t        value;
    void           *owner;
} tutti_mark_t;

/* These three take a library that is open. The default stream is that of the thread's CUDA context.
 * Under graph capture, the first two answer UCC_ERR_NOT_SUPPORTED. */

/* Marks the end of the work that the stream has now. */
ucc_status_t tutti_stream_mark(void *stream, tutti_mark_t *mark);
/* What the stream gets from now on runs after the mark. */
ucc_status_t tutti_stream_wait(void *stream, const tutti_mark_t *mark);
/* UCC_OK once it is reached, UCC_INPROGRESS until then, or an error if a kernel has failed. */
ucc_status_t tutti_mark_test(const tutti_mark_t *mark);

/* As ucc_collective_post, but the call touches no buffer before the mark is reached. */
ucc_status_t tutti_collective_post_after(ucc_coll_req_h request, const tutti_mark_t *after);

/* As ucc_collective_test, but it answers UCC_OK as soon as the GPU can finish the call by itself,
 * and gives the mark of its end. That mark is also reached if the call then fails, which only the
 * request tells: so progress it to its end, and keep its buffers until then. */
ucc_status_t tutti_collective_end_mark(ucc_coll_req_h request, tutti_mark_t *mark);

/* ---- Version 4 ---- */

/* Has this rank's errors, warnings and trace call the team `name` (its first 95 bytes), and its
 * rank r `job_ranks[r]`. Either may be NULL, and both are copied. It is local, and may be called at
 * any time after ucc_team_create_post, but after ucc_team_create_from_parent only once it is made.
 */
ucc_status_t tutti_team_set_name(ucc_team_h team, const char *name, const uint32_t *job_ranks);

/* As tutti_explain, but under the context's settings: UCC_TLS, UCC_CLS and the TUNE ones. */
ucc_status_t tutti_explain_in(ucc_context_h context, const char *collective, size_t bytes,
                              uint32_t ranks, uint32_t machines, char **json);

/* The 8-bit floats of the Open Compute Project. E4M3 has no infinity: what exceeds 448 becomes 448.
 */
#define TUTTI_DT_FLOAT8_E4M3 UCC_PREDEFINED_DT(22)
#define TUTTI_DT_FLOAT8_E5M2 UCC_PREDEFINED_DT(23)

/* Makes a request's UCC_OP_SUM a premultiplied one: each element of this rank's input counts times
 * `*factor`, rounded to the datatype. The factor lies in host memory and is read now. It is a value
 * of the datatype, but real for a complex one, and a float for floats below 32 bits. Every rank
 * calls this after init and before post, each with a factor of its own, and may repeat it between
 * posts. Pairs, users' types and those of 128 bits get UCC_ERR_NOT_SUPPORTED. */
ucc_status_t tutti_collective_premultiply(ucc_coll_req_h request, const void *factor);

/* Host memory that the machine's other ranks can map, in whole pages. A collective whose buffers
 * lie in it on all ranks reads them in place. It serves every context, needs none, and is local. A
 * forked child's writes are its own, but it sees its parent's until it has written to that page. */
ucc_status_t tutti_mem_alloc(size_t bytes, void **address);
ucc_status_t tutti_mem_free(void *address); /* It may be NULL. */

/* ---- Sends, receives and waiting, also of version 4 ---- */

#define TUTTI_ANY_RANK UINT32_MAX

typedef struct tutti_transfer_args {
    void             *buffer;
    size_t            bytes; /* A receive may have more than its send. */
    ucc_memory_type_t mem_type;
    uint32_t rank; /* The other side, which may be this rank. A receive takes TUTTI_ANY_RANK. */
    uint32_t tag;
    ucc_coll_callback_t cb;    /* Optional. */
    int                 exact; /* If set, a receive fails unless its send has just as many bytes. */
    double              timeout; /* As a collective's, or 0 for none. */
} tutti_transfer_args_t;

/* These make requests that are posted, tested and finalized as a collective's are. Sends from one
 * rank with one tag meet their receives in the order of their posts. A send may wait for its
 * receive. Once it has ended well it is delivered, even if its process then exits. */
ucc_status_t tutti_send_init(const tutti_transfer_args_t *args, ucc_coll_req_h *request,
                             ucc_team_h team);
ucc_status_t tutti_recv_init(const tutti_transfer_args_t *args, ucc_coll_req_h *request,
                             ucc_team_h team);

/* The sender and the length of a receive that has ended well. Either pointer may be NULL. */
ucc_status_t tutti_recv_result(ucc_coll_req_h request, uint32_t *rank, size_t *bytes);

/* Progresses the context until the request has ended or `seconds` have passed, which may be
 * INFINITY. It spins briefly and then sleeps. Returns what ucc_collective_test would, so a request
 * that answers UCC_INPROGRESS stays open. Its callback must not finalize it. */
ucc_status_t tutti_request_wait(ucc_coll_req_h request, double seconds);

/* Gives a context in UCC_THREAD_MULTIPLE its progress thread, which lasts until the context is
 * destroyed. It runs callbacks, sleeps when it has nothing to do, and stands aside while another
 * thread is in tutti_request_wait. It takes up a call that has a callback or waits for a stream at
 * once, and any other within a millisecond. */
ucc_status_t tutti_context_start_thread(ucc_context_h context);

/* Has an open request end with UCC_ERR_TIMED_OUT, as soon as nothing touches its buffers. Its line
 * names the awaited ranks and has `reason`, which may be NULL. A receive that has not met its send
 * takes nothing with it, and one that has may still end well. */
ucc_status_t tutti_request_cancel(ucc_coll_req_h request, const char *reason);

/* ---- Version 4: for clients that go on before a call has ended ---- */

/* As tutti_request_wait, but it waits only until tutti_collective_end_mark gives `*mark`. */
ucc_status_t tutti_request_wait_end_mark(ucc_coll_req_h request, double seconds,
                                         tutti_mark_t *mark);

/* Makes the team answer for a posted request that has no callback. It may then be finalized at any
 * time, and is not posted again. If it fails, the team is aborted, and tutti_team_wait says why. */
ucc_status_t tutti_request_detach(ucc_coll_req_h request);

/* Waits as tutti_request_wait does, until the team has been made and its detached requests have
 * ended. Returns the error of its creation or of the first of them, for tutti_last_error. */
ucc_status_t tutti_team_wait(ucc_team_h team, double seconds);

/* If the process exits with the context open, calls that are on the GPU get 4 s to end, the others
 * are aborted, and peers see no death. Later exit handlers may still destroy it and its teams. It
 * takes a context with a progress thread. */
ucc_status_t tutti_context_close_at_exit(ucc_context_h context);

/* ---- Version 4: calls that the GPU drives, and that CUDA graphs can hold ---- */

typedef enum tutti_advice {
    TUTTI_ADVICE_POST,    /* A post after a mark is better. */
    TUTTI_ADVICE_IN_LINE, /* Enqueue it, but have no other stream wait for it with an event. */
    TUTTI_ADVICE_ENQUEUE  /* Always the answer under capture. */
} tutti_advice_t;

/* Finds out whether a request can be enqueued on a stream, and whether it should. The first time,
 * that starts to set the team up in the stream's CUDA context. It never waits.
 *
 *   UCC_OK                 It can.
 *   UCC_INPROGRESS         Not yet. Ask again, or post it.
 *   UCC_ERR_NOT_SUPPORTED  It has to be posted. Nothing is printed, and tutti_last_error says why.
 */
ucc_status_t tutti_request_prepare(ucc_coll_req_h request, void *stream, tutti_advice_t *advice);

/* Puts requests of one team on a stream, which may be capturing, and returns. It waits only until
 * they are prepared. Collectives run in their order, and then all sends and receives at once.
 *
 * Outside graphs, a rank may post a collective that its peers enqueue, but see
 * tutti_team_open_streams. A send and its receive are both enqueued, or neither. Such a receive
 * names its sender, and has the size and the tag of that rank's next enqueued send. Between
 * machines, a short send's stream goes on before it has arrived, so call tutti_team_wait before you
 * exit.
 *
 * The requests stay as they were, and may be finalized or enqueued again. If a call or a replay
 * fails, its stream goes on, all later ones of the team fail too, and tutti_team_wait says why.
 * That also waits for those that are in no graph. */
ucc_status_t tutti_requests_enqueue(const ucc_coll_req_h *requests, size_t count, void *stream);

/* Whether a stream is being captured into a CUDA graph. */
ucc_status_t tutti_stream_captures(void *stream, int *captures);

/* ---- Version 5: going on after a death ---- */

/* The others go on without this rank, or may do so, since it is cut off from the majority. */
#define TUTTI_ERR_DROPPED UCC_ERR_NOT_FOUND

enum tutti_recovery_flags {
    /* A minority goes on too, so a split network may give two teams. */
    TUTTI_RECOVERY_ANY_SIZE = 1 << 0,
    /* The majority rule takes the excluded ranks for ended. */
    TUTTI_RECOVERY_EXCLUDED_HAVE_ENDED = 1 << 1
};

/* Ranks may differ in all but `id` and TUTTI_RECOVERY_ANY_SIZE. NULL stands for all zeroes. */
typedef struct tutti_recovery_args {
    uint64_t        value, bits; /* The outcome has the least value, and the AND of the bits. */
    const uint32_t *excluded;    /* Ranks that count as failed, though they may be alive. */
    uint32_t        n_excluded;
    /* Of a grow. This rank first waits, for up to UCC_SETUP_TIMEOUT, until so many have come with
     * its ticket, and admits no more. With 0 it admits those that are there. */
    uint32_t joiners;
    uint32_t flags;
    uint64_t id; /* A team's agreements, shrinks and grows match by this, and then by order. */
} tutti_recovery_args_t;

/* It is equal on all survivors, which are the ranks that it does not list. */
typedef struct tutti_outcome {
    const uint32_t *failed;   /* Ascending ranks of the old team, until tutti_recovery_finalize. */
    uint32_t        n_failed; /* A joiner is told none. */
    uint32_t        joined;
    uint64_t        value, bits;
    /* Every ordered call up to this one, counted from 1, had ended well on every survivor. */
    uint64_t last_call;
    /* The survivors in their order, then the joiners in that of their keys. The caller destroys it.
     * It is NULL after an agreement, and after grows that find no failed rank and no joiner. */
    ucc_team_h team;
} tutti_outcome_t;

typedef struct tutti_recovery *tutti_recovery_h;

/* The members that this rank knows to have ended or has given up. `ranks` has room for all. */
ucc_status_t tutti_team_failed_ranks(ucc_team_h team, uint32_t *ranks, uint32_t *count);

/* Every member that lives makes one of these, on a team that works, has failed or has been aborted.
 * They finish whoever dies meanwhile, and leave the team as it is: it may be destroyed at any time.
 * A grow is a shrink that also admits the processes that wait with this rank's ticket. So some
 * ranks may shrink while others grow, but an agreement meets only agreements. */
ucc_status_t tutti_team_agree_post(ucc_team_h team, const tutti_recovery_args_t *args,
                                   tutti_recovery_h *recovery);
ucc_status_t tutti_team_shrink_post(ucc_team_h team, const tutti_recovery_args_t *args,
                                    tutti_recovery_h *recovery);
ucc_status_t tutti_team_grow_post(ucc_team_h team, const tutti_recovery_args_t *args,
                                  tutti_recovery_h *recovery);

/* This rank's address and a secret, with which any number of processes may join. It is valid while
 * this rank has the team, or one that shrinks and grows have made of it. The caller frees it. */
ucc_status_t tutti_team_ticket(ucc_team_h team, void **ticket, size_t *bytes);
/* Asks to be admitted by the team's next grow. The context needs no out-of-band allgather. */
ucc_status_t tutti_team_join_post(ucc_context_h context, const void *ticket, size_t bytes,
                                  uint64_t key, tutti_recovery_h *recovery);

/* Progresses the context until the recovery has ended or `seconds` have passed, which may be 0 or
 * INFINITY. Returns UCC_INPROGRESS, an error for tutti_last_error, or UCC_OK with the outcome. */
ucc_status_t tutti_recovery_wait(tutti_recovery_h recovery, double seconds,
                                 tutti_outcome_t *outcome);
/* If it is still open, this rank withdraws, and the others go on without it. */
ucc_status_t tutti_recovery_finalize(tutti_recovery_h recovery);

/* As ucc_team_create_post, for some of a team's ranks in this order, among them the caller's. Only
 * they take part. It also serves members that have joined, which have no context endpoint. */
ucc_status_t tutti_team_subset_post(ucc_team_h parent, const uint32_t *ranks, uint32_t size,
                                    uint64_t id, ucc_team_h *team);

/* ---- Version 5: teams of many ranks ---- */

/* An allgather gives every address to every rank. In a ring, each needs only the next one's. */
typedef struct tutti_ring {
    /* Passes `ours` on to the rank before, and gives that of the rank after, which for the last is
     * rank 0. It must stay until ucc_team_create_test returns. That alone calls this, until it
     * returns other than UCC_INPROGRESS or UCC_SETUP_TIMEOUT has passed. It may block. */
    ucc_status_t (*exchange)(void *arg, const void *ours, size_t bytes, const void **next,
                             size_t *next_bytes);
    void    *arg;
    uint32_t rank, size;
    uint64_t id; /* Equal on all ranks, not 0, and new to each of their contexts. */
} tutti_ring_t;

/* As ucc_team_create_post. The context needs no allgather. A rank receives and keeps a few bytes
 * for each member, and the whole addresses only of those that it talks to. */
ucc_status_t tutti_team_ring_post(ucc_context_h context, const tutti_ring_t *ring,
                                  ucc_team_h *team);

/* ---- Also version 5: enqueued calls between machines ---- */

/* Sets the team up for enqueued calls, in the stream's CUDA context, and waits for up to `seconds`
 * for that. Every rank calls it, also one without a GPU, in the same place among the team's
 * collectives. If one cannot, all get UCC_ERR_NOT_SUPPORTED, with nothing printed.
 *
 * On a team that spans machines or has more than 8 ranks, all ranks enqueue a collective or none
 * does. With this call the ranks promise that, so tutti_request_prepare advises it from then on.
 * Without it, the first tutti_requests_enqueue sets such a team up, and waits for all its ranks. */
ucc_status_t tutti_team_open_streams(ucc_team_h team, void *stream, double seconds);

#pragma GCC visibility pop
END_C_DECLS

#endif
