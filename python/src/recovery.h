/* A shrink, a grow or a join, run to its end. */
#ifndef TUTTI_TORCH_RECOVERY_H
#define TUTTI_TORCH_RECOVERY_H

#include "context.h"

#include <c10/util/ScopeExit.h>

#include <chrono>
#include <functional>
#include <vector>

namespace tutti
{

struct Dropped : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct Outcome {
    ucc_team_h            team; /* The caller's, or NULL if the members are the same. */
    int                   rank = 0, size = 0;
    std::vector<uint32_t> lost;
    uint32_t              joined;
    uint64_t              step;
};

/* `interrupt` is called now and then, and may throw. */
inline Outcome await_recovery(tutti_recovery_h recovery, double seconds,
                              const std::function<void()> &interrupt)
{
    constexpr double slice     = 0.1;
    const auto       finalizer = c10::make_scope_exit([&] { tutti_recovery_finalize(recovery); });
    tutti_outcome_t  got;
    ucc_status_t     status;

    for (double left = seconds;
         (status = tutti_recovery_wait(recovery, std::min(left, slice), &got)) == UCC_INPROGRESS;) {
        if ((left -= slice) <= 0)
            fail(c10::str("the group's ranks have not all come after ", seconds,
                          " s, so this one has withdrawn"));
        if (interrupt)
            interrupt();
    }
    if (status == TUTTI_ERR_DROPPED)
        throw Dropped(c10::str("Tutti: ", tutti_last_error()));
    check(status);

    ucc_team_attr_t attr = {.mask = UCC_TEAM_ATTR_FIELD_EP | UCC_TEAM_ATTR_FIELD_SIZE};
    if (got.team)
        check(ucc_team_get_attr(got.team, &attr));
    return {got.team,   int(attr.ep), int(attr.size), {got.failed, got.failed + got.n_failed},
            got.joined, got.value};
}

} // namespace tutti

#endif
