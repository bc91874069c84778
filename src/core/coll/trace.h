/* What a user can ask to be told about calls: a line for each, a timeline, and a summary. */
#ifndef TUTTI_CORE_TRACE_H
#define TUTTI_CORE_TRACE_H

#include "core/coll/request.h"

/* Leaves context->trace NULL unless a setting asks for one of the three. */
ucc_status_t tutti_trace_open(ucc_context_h context);
void         tutti_trace_close(ucc_context_h context);

void tutti_trace_post(tutti_request_t *request);
/* After each poll that has not ended the request. */
void tutti_trace_wait(tutti_request_t *request, bool moved);
void tutti_trace_call(const tutti_request_t *request, ucc_status_t status);
/* Counts a call of which the host sees no end. */
void tutti_trace_enqueued(const tutti_request_t *request);

#endif
