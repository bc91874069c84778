/* How lines name a team and its ranks: as the client does, once it has called tutti_team_set_name.
 */
#ifndef TUTTI_CORE_LABEL_H
#define TUTTI_CORE_LABEL_H

#include <ucc/api/tutti_tl.h>

#define TUTTI_LABEL_NAME_BYTES 96

typedef struct tutti_label {
    char     name[TUTTI_LABEL_NAME_BYTES]; /* May be empty. */
    uint32_t job_ranks[];
} tutti_label_t;

/* It is a value, so `tutti_rank_text(...).text` lasts until the end of the caller's statement. */
typedef struct tutti_rank_text {
    char text[160];
} tutti_rank_text_t;

typedef enum {
    TUTTI_RANK_OF_SIZE = 1 << 0, /* "rank 3 of 4", unless the ranks are a larger job's. */
    TUTTI_RANK_OF_TEAM = 1 << 1, /* "rank 3 of a team of 4" */
    TUTTI_RANK_PROCESS = 1 << 2  /* "rank 3 (host a, pid 7)" */
} tutti_rank_detail_t;

/* The calls below are made under the context's lock. */

tutti_rank_text_t tutti_rank_text(ucc_team_h team, uint32_t rank, unsigned details);

/* As tutti_team_error, but a warning. */

void tutti_team_warn(ucc_team_h team, const char *format, ...) TUTTI_PRINTF(2, 3);

#endif
