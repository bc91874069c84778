/* The memory that a job's ranks share with each other and with the test's process. */
#ifndef TEST_HARNESS_BOARD_H
#define TEST_HARNESS_BOARD_H

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

struct Seat {
    std::atomic<pid_t>    pid;
    std::atomic<bool>     gone;     /* Its process has ended. */
    std::atomic<bool>     finished; /* It ran to its end, or left by Rank::vanish. */
    std::atomic<uint64_t> meetings;
    size_t                log_taken;
    char                  doing[256];
    /* Its parts of allgathers, one after another. The length is stored after the bytes. */
    std::atomic<size_t> journal_bytes;
    char                journal[4 << 20];
};

struct Board {
    static constexpr unsigned MAX_RANKS = 160;

    std::atomic<int64_t> words[64];
    Seat                 seats[MAX_RANKS];
};

#endif
