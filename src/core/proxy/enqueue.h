/* The entries through which a caller's team enqueues proxied calls, as those of tutti_tl_t. */
#ifndef TUTTI_CORE_PROXY_ENQUEUE_H
#define TUTTI_CORE_PROXY_ENQUEUE_H

#include "core/proxy/proxy.h"

ucc_status_t proxy_prepare(void *team, const tutti_stream_call_t *what, void *stream,
                           tutti_advice_t *advice);
ucc_status_t proxy_enqueue(void *team, const tutti_stream_call_t *calls, size_t count, void *stream,
                           bool *captures);

#endif
