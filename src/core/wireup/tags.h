/* The layout of a message's tag.
 *
 *   bits   63-62    61-40     39-0
 *   ordered call    channel   lane (2), sequence number (18), check (16)
 *   tagged call     channel   caller's tag (16), active set, sequence number and check (24)
 *   service         channel   TL (20), key (16)
 *   set-up          a hash of the exchange and its sender; all ones for the control plane
 *
 * A tagged call's 24 bits are 0, no set or either direction of a pair (2), its number (7) and a
 * check (14). For a larger set they are 1, a hash of the set (10), the number (5) and a check (8).
 *
 * Each context gives each of its teams a range of channels, and a sender takes the one at its own
 * rank. So no id has to be unique across the job. A receive does not match on the check: a message
 * of a call that differs arrives, and is then found out. */
#ifndef TUTTI_CORE_TAGS_H
#define TUTTI_CORE_TAGS_H

#include <stdint.h>

#define TUTTI_TAG_ORDERED (0ULL << 62)
#define TUTTI_TAG_TAGGED  (1ULL << 62)
#define TUTTI_TAG_SERVICE (2ULL << 62)
#define TUTTI_TAG_SETUP   (3ULL << 62)
#define TUTTI_TAG_KIND    (3ULL << 62)
#define TUTTI_TAG_CONTROL UINT64_MAX

#define TUTTI_CHANNELS           (1U << 22)
#define TUTTI_TAG_CHANNEL(value) ((uint64_t)(value) << 40)
#define TUTTI_TAG_LANE(lane)     ((uint64_t)(lane) << 34)
#define TUTTI_TAG_SEQ_PERIOD     (1U << 18)
#define TUTTI_TAG_SEQ(seq)       ((uint64_t)((seq) % TUTTI_TAG_SEQ_PERIOD) << 16)
/* A failed call's late messages are dropped this often, well before its number comes again. */
#define TUTTI_SWEEP_PERIOD      (TUTTI_TAG_SEQ_PERIOD / 4)
#define TUTTI_TAG_CALLERS(tag)  ((uint64_t)(tag) << 24)
#define TUTTI_TAG_ORDERED_CHECK 0xffffULL

#endif
