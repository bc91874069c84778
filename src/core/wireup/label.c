/* Keeps the client's names for a team and its ranks, and puts them into lines. */
#include "core/wireup/label.h"

#include "core/wireup/members.h"

#include <ucc/api/tutti_ext.h>

#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* A name that is too long is cut between two characters of UTF-8. */
static void label_copy_name(tutti_label_t *label, const char *name)
{
    size_t bytes = strnlen(name, sizeof(label->name) - 1);
    while (bytes && ((unsigned char)name[bytes] & 0xc0) == 0x80)
        bytes--;
    memcpy(label->name, name, bytes);
}

ucc_status_t tutti_team_set_name(ucc_team_h team, const char *name, const uint32_t *job_ranks)
{
    if (!team || !team->context || team->destroyed)
        return tutti_team_refuse(team, __func__);

    tutti_context_lock(team->context);
    tutti_label_t *label = calloc(1, sizeof(*label) + team->size * sizeof(*label->job_ranks));
    if (label) {
        label_copy_name(label, name ? name : "");
        for (uint32_t rank = 0; rank < team->size; rank++)
            label->job_ranks[rank] = job_ranks ? job_ranks[rank] : rank;
        free(team->label);
        team->label = label;
    }
    tutti_context_unlock(team->context);
    return label ? UCC_OK : tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a team's name");
}

uint32_t tutti_job_rank(ucc_team_h team, uint32_t rank)
{
    if (team->parent && rank < team->size)
        return tutti_job_rank(team->parent, (uint32_t)team->eps[rank]);
    return team->label && rank < team->size ? team->label->job_ranks[rank] : rank;
}

static bool label_renumbers(ucc_team_h team)
{
    for (uint32_t rank = 0; team->label && rank < team->size; rank++)
        if (team->label->job_ranks[rank] != rank)
            return true;
    return false;
}

tutti_rank_text_t tutti_rank_text(ucc_team_h team, uint32_t rank, unsigned details)
{
    tutti_rank_text_t made;
    int               length = sprintf(made.text, "rank %u", tutti_job_rank(team, rank));
    if ((details & TUTTI_RANK_OF_SIZE) && !label_renumbers(team))
        length += sprintf(made.text + length, " of %u", team->size);
    if (details & TUTTI_RANK_OF_TEAM)
        length += sprintf(made.text + length, " of a team of %u", team->size);
    if (details & TUTTI_RANK_PROCESS)
        sprintf(made.text + length, " (host %.63s, pid %d)", tutti_team_address(team, rank)->host,
                tutti_team_address(team, rank)->pid);
    return made;
}

TUTTI_PRINTF(3, 0)
static void label_format(ucc_team_h team, char line[PIPE_BUF], const char *format, va_list args)
{
    team = team->parent ? team->parent : team;
    const int length =
        team->label && *team->label->name ? sprintf(line, "group \"%s\": ", team->label->name) : 0;
    vsnprintf(line + length, PIPE_BUF - (size_t)length, format, args);
}

ucc_status_t tutti_team_error(ucc_team_h team, ucc_status_t status, const char *format, ...)
{
    char    line[PIPE_BUF];
    va_list args;
    va_start(args, format);
    label_format(team, line, format, args);
    va_end(args);
    return tutti_fail(status, "%s", line);
}

void tutti_team_warn(ucc_team_h team, const char *format, ...)
{
    char    line[PIPE_BUF];
    va_list args;
    va_start(args, format);
    label_format(team, line, format, args);
    va_end(args);
    tutti_log(TUTTI_LOG_WARN, "%s", line);
}
