/* The figures of the network between a team's machines, on which its members agree. */
#ifndef TUTTI_CORE_FABRIC_H
#define TUTTI_CORE_FABRIC_H

#include "core/objects/team.h"

/* What this rank says in its set-up record. Once it has talked to a remote member, the transport
 * may know better than before. */
tutti_tl_network_t tutti_fabric_report(ucc_team_h team);

/* Sets team->fabric and team->severable from all members' records, and team->layout. */
void tutti_fabric_agree(ucc_team_h team);
void tutti_fabric_log(ucc_team_h team);

/* What a team of contexts like this one would start from. */
tutti_fabric_t tutti_fabric_of_context(const struct ucc_context *context);

#endif
