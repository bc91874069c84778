/* What the tests of faults share: ways to die, and what the survivors should see. */
#ifndef TEST_HARNESS_FAULTS_H
#define TEST_HARNESS_FAULTS_H

#include "routes.h"

enum Word { DIED_AT_MICROSECONDS, RELEASED }; /* For Rank::word. */
enum class Death { KILL, CRASH, EXIT };

inline const ucc_coll_args_t BARRIER = {0, UCC_COLL_TYPE_BARRIER};

/* Notes the time of the fault, for expect_noticed_in_time. */
void stamp(const Rank &rank);
/* The same, and lets a crash end the process with no core file. */
void prepare_to_die(const Rank &rank);
void die(const Rank &rank, Death death = Death::KILL);
/* Its child keeps what it has inherited until the word RELEASED is set. */
void die_but_leave_a_child(const Rank &rank);

/* Checks the time within which the library promises to notice a death. */
void expect_noticed_in_time(const Rank &rank, Route route);
/* Checks that this rank has printed the victim's rank, host and pid. */
void expect_named(const Rank &rank, const Job &job, unsigned victim);

/* Repeats a call until it fails, and watches its buffers for a while after that. */
void call_until_failure(Rank &rank, const Shape &shape, Route route);

Members all_but(const Rank &rank, unsigned victim);
void    set_timeout(ucc_coll_args_t &args, double seconds);
/* Stops within the call. Once continued, it ends that and meets the others. */
void stop_within(Rank &rank, Collective &call);
/* Polls until the peer's process is stopped. */
void await_stop(const Rank &rank, unsigned peer);

#endif
