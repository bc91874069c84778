/* Keeps a context's numbered teams in a tree. */
#include "core/wireup/members.h"

#include "utils/hash.h"

#include <search.h>

void tutti_team_ring_members(ucc_team_h team)
{
    for (uint32_t rank = 0; rank < team->size; rank++)
        tutti_doorbell_ring(team->members[rank].proc);
}

ucc_team_h tutti_team_numbered(ucc_context_h context, uint64_t number)
{
    uint64_t *const *found = tfind(&number, &context->numbered_teams, tutti_compare_ids);
    return found ? TUTTI_OWNER(*found, struct ucc_team, number) : NULL;
}

ucc_team_h tutti_team_find(ucc_context_h context, uint64_t id)
{
    ucc_team_h team;
    TAILQ_FOREACH (team, &context->teams, entry) {
        if (team->id == id)
            break;
    }
    return team;
}

/* Numbers come round again only after 2^32 teams, so a late message meets no new team. */
ucc_status_t tutti_team_take_number(ucc_team_h team)
{
    ucc_context_h context = team->context;
    do
        team->number = ++context->last_number;
    while (!team->number || tutti_team_numbered(context, team->number));
    if (tsearch(&team->number, &context->numbered_teams, tutti_compare_ids))
        return UCC_OK;
    team->number = 0;
    return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a team of %u", team->size);
}

void tutti_team_give_up_number(ucc_team_h team)
{
    if (team->number)
        tdelete(&team->number, &team->context->numbered_teams, tutti_compare_ids);
    tutti_messages_mark_stale(team->context);
}
