/* Finding a team by its number or id, and waking its members. It runs under the context's lock. */
#ifndef TUTTI_CORE_WIREUP_MEMBERS_H
#define TUTTI_CORE_WIREUP_MEMBERS_H

#include "core/objects/team.h"
#include "core/wireup/transport.h"

/* Gives it a number that no other team of the context has. */
ucc_status_t tutti_team_take_number(ucc_team_h team);
void         tutti_team_give_up_number(ucc_team_h team);
/* The team that has this number, or NULL. */
ucc_team_h tutti_team_numbered(ucc_context_h context, uint64_t number);
/* The same by its id, which all members share. */
ucc_team_h tutti_team_find(ucc_context_h context, uint64_t id);

void tutti_team_ring_members(ucc_team_h team);

/* We have done something that members may be waiting for. Partner: tutti_team_sleep_on. */
static inline void tutti_team_ring(ucc_team_h team)
{
    if (TUTTI_UNLIKELY(__atomic_load_n(team->sleepers, __ATOMIC_RELAXED)))
        tutti_team_ring_members(team);
}

static inline void tutti_team_sleep_on(ucc_team_h team, bool asleep)
{
    if (team && team->pulses && team->slept_on != asleep) {
        __atomic_fetch_add(team->sleepers, asleep ? 1 : UINT32_MAX, __ATOMIC_SEQ_CST);
        team->slept_on = asleep;
    }
}

#endif
