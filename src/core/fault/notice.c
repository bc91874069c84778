/* Writes and passes on the notice of an abort. */
#include "core/fault/notice.h"

#include "core/fault/watchdog.h"

/* Partner: abort_write. */
static const tutti_notice_t *abort_read(ucc_team_h team)
{
    return TUTTI_ACQUIRE(team->notice->by) ? team->notice : NULL;
}

static void abort_write(tutti_notice_t *to, const tutti_notice_t *notice)
{
    if (__atomic_exchange_n(&to->claimed, 1, __ATOMIC_RELAXED))
        return;
    to->done = notice->done;
    snprintf(to->reason, sizeof(to->reason), "%.*s", (int)sizeof(to->reason) - 1, notice->reason);
    TUTTI_RELEASE(to->by, notice->by);
}

const tutti_notice_t *tutti_abort_notice(ucc_team_h team)
{
    const tutti_notice_t *notice  = abort_read(team);
    ucc_team_h            machine = team->subteams[TUTTI_SUBTEAM_MACHINE];
    return notice || !machine ? notice : abort_read(machine);
}

void tutti_abort_hear(ucc_team_h team, const tutti_notice_t *notice)
{
    if (notice->by > team->size || TUTTI_ACQUIRE(team->notice->by))
        return;
    abort_write(team->notice, notice);
    if (team->subteams[TUTTI_SUBTEAM_MACHINE])
        abort_write(team->subteams[TUTTI_SUBTEAM_MACHINE]->notice, notice);
    if (team->notice == &team->own_notice)
        tutti_control_spread_notice(team);
}

ucc_status_t tutti_abort_report(ucc_team_h team)
{
    const tutti_notice_t *notice = team->aborted ? &team->own_notice : tutti_abort_notice(team);
    return tutti_team_error(
        team, UCC_ERR_IO_ERROR, "%s has aborted it: %s",
        tutti_rank_text(team, notice->by - 1, TUTTI_RANK_OF_TEAM | TUTTI_RANK_PROCESS).text,
        notice->reason);
}

void tutti_abort_announce(ucc_team_h team, const char *reason)
{
    tutti_notice_t notice = {.claimed = 1, .by = 1 + team->rank, .done = team->pulse->done};
    snprintf(notice.reason, sizeof(notice.reason), "%.*s", (int)sizeof(notice.reason) - 1, reason);
    if (team->pulses) /* Those who have finished making the team may use it before we do. */
        abort_write((tutti_notice_t *)team->segment.base, &notice);
    tutti_abort_hear(team, &notice);
    team->own_notice = notice;
}

void tutti_abort_begin(ucc_team_h team, const char *reason)
{
    tutti_abort_announce(team, reason);
    team->aborted = true;
    tutti_team_fail(team, tutti_abort_report);
}
