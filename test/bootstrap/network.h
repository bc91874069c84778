/* tl/count: a network between the contexts of one thread, which counts what passes. */
#ifndef TUTTI_TEST_BOOTSTRAP_NETWORK_H
#define TUTTI_TEST_BOOTSTRAP_NETWORK_H

#include <ucc/api/tutti_tl.h>

#include <sys/queue.h>

/* As long as UCX's with TCP and shared memory. */
#define NETWORK_ADDRESS_WORDS 64

/* A context's state. */
typedef struct network_port {
    ucc_context_h core;
    STAILQ_HEAD(, network_packet) inbox;
    size_t    sent, received; /* Bytes, with their headers. */
    unsigned  messages, connections;
    unsigned  queued, due; /* Packets in the inbox, and how many of them may arrive for now. */
    uintptr_t address[NETWORK_ADDRESS_WORDS];
} network_port_t;

#endif
