/* Execution engines' way to calls that the GPU drives. TUTTI_PASS leaves a call to the host. */
#ifndef TUTTI_CORE_ENQUEUE_H
#define TUTTI_CORE_ENQUEUE_H

#include "core/coll/request.h"

/* Starts the team's set-up now, since loading kernels waits for all streams. It answers as
 * tutti_request_prepare does. */
ucc_status_t tutti_enqueue_open(ucc_team_h team, void *stream, double timeout);

/* If the engine's stream is capturing, the call goes into the graph and its request ends at once.
 */
ucc_status_t tutti_enqueue_captured(ucc_coll_req_h handle, ucc_ee_h engine);

/* Under the context's lock. After UCC_OK the request must be posted, which follows its kernel. */
ucc_status_t tutti_enqueue_triggered(tutti_request_t *request, ucc_ee_h engine);

#endif
