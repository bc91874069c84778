/* One rank's view of its job: the library's objects, and ways to reach the others without them. */
#ifndef TEST_HARNESS_RANK_H
#define TEST_HARNESS_RANK_H

#include "board.h"

#include <ucc/api/ucc.h>

#include <functional>
#include <string>
#include <vector>

class Network;
struct Group;

using Members = std::vector<unsigned>; /* Ranks of the job, in the order of a team's ranks. */

struct Team {
    ucc_team_h handle = nullptr;
    unsigned   rank = 0, size = 0;
};

/* Seconds on a clock that all ranks share. */
double now();

/* Runs body(0) to body(count - 1), each in a thread, and joins them. */
void in_threads(unsigned count, const std::function<void(unsigned)> &body);

class Rank
{
public:
    Rank(unsigned id, unsigned size, uint64_t seed, ucc_thread_mode_t thread_mode, Board &board,
         const Network *network);
    Rank(const Rank &) = delete;
    ~Rank();

    /* ---- The library. Calls without a status end the rank if they fail. ---- */

    /* Each of these first makes what is missing before it. */
    ucc_status_t open_lib();
    ucc_status_t read_config();
    ucc_status_t open_context(bool with_oob = true);
    ucc_status_t try_open(bool with_oob = true); /* Makes `world`. */
    void         open();
    /* Destroys the teams that are left, the context and the library. */
    void close();

    Members everyone() const;
    /* An out-of-band allgather among `members`, who must all ask for it. */
    ucc_oob_coll_t oob(const Members &members);
    /* Parameters for a team that is made by its own allgather, or by an endpoint map. */
    ucc_team_params_t by_oob(const Members &members);
    ucc_team_params_t by_map(const Members &members);
    ucc_status_t      post_team(const ucc_team_params_t &params, Team *team);
    ucc_status_t      wait_team(Team *team); /* Fills in its rank and size. */
    ucc_status_t      try_team(const ucc_team_params_t &params, Team *team); /* Both. */
    Team              make_team(const ucc_team_params_t &params);
    Team              make_team(const Members &members) { return make_team(by_map(members)); }
    Team make_team(std::initializer_list<unsigned> members) { return make_team(by_map(members)); }
    ucc_status_t destroy_team(Team &team);

    /* Progresses the context, if there is one, and yields the core. */
    void         poll() const;
    void         poll_for(double seconds) const;
    ucc_status_t wait(ucc_coll_req_h request) const;
    /* Init, post, wait and finalize. Returns the first status that is not UCC_OK. */
    ucc_status_t call(const Team &team, ucc_coll_args_t args) const;

    /* ---- The job ---- */

    /* Waits until every rank has come here too, or has ended. */
    void meet(bool progress = true);
    /* Every rank's value. */
    std::vector<uint64_t> gather(uint64_t value);
    /* 64 numbers that all ranks share, at first zero. */
    std::atomic<int64_t> &word(unsigned index) const { return board.words[index]; }
    pid_t                 pid(unsigned rank) const;
    bool                  gone(unsigned rank) const { return board.seats[rank].gone; }

    /* What this process has printed since the last call, which then no longer fails the job. */
    std::string said() const;
    /* Shown with this rank's failures, and if it hangs or crashes. */
    void doing(const std::string &what) const;
    /* Exits at once, as a program does that never finalizes. */
    [[noreturn]] void vanish() const;
    /* Of a job that has machines. */
    const Network &net() const { return *network; }

    const unsigned       id, size;
    const uint64_t       seed; /* Equal on all ranks. */
    ucc_lib_h            lib     = nullptr;
    ucc_context_config_h config  = nullptr; /* Until open_context has used it. */
    ucc_context_h        context = nullptr;
    Team                 world;

private:
    Group &group(const Members &members);

    const ucc_thread_mode_t thread_mode;
    Board                  &board;
    const Network          *network;
    std::vector<Group *>    groups;
    std::vector<ucc_team_h> teams;
    ucc_oob_coll_t          own_oob;
};

#endif
