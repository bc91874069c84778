/* The state of UCX's TCP connections, which UCX itself does not tell. */
#ifndef TUTTI_TL_UCP_LINK_H
#define TUTTI_TL_UCP_LINK_H

#include "utils/tcp.h"

#include <ucc/api/tutti_tl.h>

typedef struct ucp_links ucp_links_t;

/* Call it just before the worker is made. NULL if memory runs out. */
ucp_links_t *ucp_links_create(void);
void         ucp_links_destroy(ucp_links_t *links);

/* Finds the worker's listeners, and appends them to our address, which holds UCX's own. Returns
 * the reallocated address, or NULL after it has freed it. */
void *ucp_links_publish(ucp_links_t *links, void *address, size_t *bytes);

const tutti_tcp_address_t *ucp_link_listeners(const tutti_peer_t *peer, uint32_t *count);

/* The TL's entries of these names. */
void         ucp_links_check(void *context, tutti_peer_link_t *first);
bool         ucp_link_reset(void *context, const tutti_peer_link_t *link);
ucc_status_t ucp_link_verify(void *context, tutti_peer_link_t *link);
void         ucp_links_disown(void *context, const tutti_peer_link_t *first);

#endif
