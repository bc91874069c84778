/* What waiting costs:
 *
 *   waiting sleep        rank 1 waits in tutti_request_wait for a late rank 0: how soon it wakes,
 *                        and its CPU time over 10 s
 *   waiting poll RANKS   the ranks compute in turn, while the others poll in a barrier: the time
 *                        over that of the work alone. Run it on few cores, or under a quota */
#include "common/board.h"
#include "common/session.h"
#include "common/tool.h"

#include <ucc/api/tutti_ext.h>

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { WAITING_ROUNDS = 200, WAITING_LONG_SECONDS = 10 };
#define WAITING_WORK_SECONDS 0.01

static double waiting_cpu_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Rank 0 comes late, and sends the time of its post. Returns the time since then. */
static double waiting_for_late_root(const session_t *session, useconds_t delay)
{
    __typeof__(tutti_request_wait) *wait;
    double                          posted = 0;
    ucc_coll_req_h                  request;
    ucc_coll_args_t                 args = {.coll_type = UCC_COLL_TYPE_BCAST,
                                            .src.info = {&posted, 1, UCC_DT_FLOAT64, UCC_MEMORY_TYPE_HOST}};
    if (!(*(void **)&wait = dlsym(RTLD_DEFAULT, "tutti_request_wait")))
        tool_die("this library has no wait that sleeps");
    session_require("init", ucc_collective_init(&args, &request, session->team));
    if (session->rank == 0) {
        usleep(delay);
        posted = tool_now();
    }
    session_require("post", ucc_collective_post(request));
    session_require("wait", wait(request, INFINITY));
    const double since = tool_now() - posted;
    ucc_collective_finalize(request);
    return since;
}

static void waiting_sleep(const session_t *session)
{
    double wakes[WAITING_ROUNDS];
    for (int round = 0; round < WAITING_ROUNDS; round++)
        wakes[round] = waiting_for_late_root(session, 10000);
    const double before = waiting_cpu_seconds();
    waiting_for_late_root(session, WAITING_LONG_SECONDS * 1000000);
    if (session->rank == 1)
        printf("wakes in %.0f us (the median), and takes %.2f%% of a core\n",
               1e6 * tool_median(wakes, WAITING_ROUNDS),
               100 * (waiting_cpu_seconds() - before) / WAITING_LONG_SECONDS);
}

static void waiting_poll(session_t *session)
{
    ucc_coll_args_t barrier = {.coll_type = UCC_COLL_TYPE_BARRIER};
    session_require("barrier", session_run(session, &barrier, false));
    const double start = tool_now();
    for (int round = 0; round < WAITING_ROUNDS; round++) {
        const double end = waiting_cpu_seconds() + WAITING_WORK_SECONDS;
        while (round % session->size == session->rank && waiting_cpu_seconds() < end)
            continue;
        session_require("barrier", session_run(session, &barrier, false));
    }
    if (session->rank == 0)
        printf("takes %.2f times as long as the work\n",
               (tool_now() - start) / (WAITING_ROUNDS * WAITING_WORK_SECONDS));
}

int main(int argc, char **argv)
{
    const bool sleeps = argc == 2 && !strcmp(argv[1], "sleep");
    if (!sleeps && (argc != 3 || strcmp(argv[1], "poll") != 0))
        tool_die("usage: waiting sleep | waiting poll RANKS");
    board_t board =
        board_fork(sleeps ? 2 : (int)tool_parse_number("ranks", argv[2], 2, BOARD_MAX_RANKS));
    session_t session = session_open(board_oob(&board), false, NULL);
    if (sleeps)
        waiting_sleep(&session);
    else
        waiting_poll(&session);
    session_close(&session);
    return 0;
}
