/* Suites that run again with the library's progress thread. */
#ifndef TEST_HARNESS_THREADS_H
#define TEST_HARNESS_THREADS_H

#include <gtest/gtest.h>

/* Runs a ROUTED_SUITE once more, as ProgressThread/Suite. Its jobs are then in UCC_THREAD_MULTIPLE,
 * each context has its thread, and Rank::wait leaves all the polling to that. */
#define AGAIN_WITH_PROGRESS_THREAD(Suite, ...)                                    \
    INSTANTIATE_TEST_SUITE_P(ProgressThread, Suite, testing::Values(__VA_ARGS__), \
                             testing::PrintToStringParamName())

/* Whether the running test is one of those. */
bool with_progress_thread();

#endif
