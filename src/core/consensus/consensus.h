/* The protocol behind agree, shrink and grow, as one rank's state machine. It reads no clock and
 * knows no transport, so test/recovery/simulation.c runs this very code.
 *
 * A view is the set of ranks that count as failed. It only grows, and every message carries it. The
 * other ranks form a tree, and run Paxos on it, with views for ballots: votes go up, the
 * proposal down, its acceptance up, and the decision down. A rank whose view grows starts over, and
 * brings along what it has accepted. A rank goes on only while its view leaves a majority, or lacks
 * only ranks that have ended. So any two views that decide share a rank, unless one has no
 * survivor.
 *
 * An agreement is one such round. In a shrink or a grow, the ranks then make the team that the
 * decision describes, and the next round decides whether all have made it or describes another.
 *
 * A message is its sender's whole state. Any may be lost, repeated or overtaken. */
#ifndef TUTTI_CORE_CONSENSUS_H
#define TUTTI_CORE_CONSENSUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TUTTI_CONSENSUS_RADIX      4
#define TUTTI_CONSENSUS_NEIGHBOURS (TUTTI_CONSENSUS_RADIX + 1)

/* Some ranks may shrink while others grow: a call that fails on some has ended well on others. */
typedef enum {
    TUTTI_CONSENSUS_AGREE  = 1 << 0,
    TUTTI_CONSENSUS_SHRINK = 1 << 1,
    TUTTI_CONSENSUS_GROW   = 1 << 2 /* It makes no team if nobody has failed or wants to join. */
} tutti_consensus_goal_t;

typedef enum {
    TUTTI_CONSENSUS_OPEN,
    /* These follow from a decision, so they are equal on all ranks that have one. */
    TUTTI_CONSENSUS_AGREED,
    TUTTI_CONSENSUS_COMMITTED,    /* All have made the team of the round before. */
    TUTTI_CONSENSUS_CANNOT_MAKE,  /* Teams keep failing, though no rank does. */
    TUTTI_CONSENSUS_GOALS_DIFFER, /* Only some ranks want a team. */
    /* With these a rank resigns, and the others go on without it. */
    TUTTI_CONSENSUS_DROPPED,
    TUTTI_CONSENSUS_MINORITY,
    TUTTI_CONSENSUS_NO_MEMORY,
    TUTTI_CONSENSUS_WITHDRAWN
} tutti_consensus_result_t;

typedef struct tutti_vote {
    uint64_t bits;             /* Votes combine by AND, */
    uint64_t least, last_call; /* and by their minimum. */
} tutti_vote_t;

/* The votes of a subtree, a proposal or a decision. */
typedef struct tutti_motion {
    uint32_t     bytes; /* With all that follows. */
    uint32_t     proposed;
    uint32_t     n_failed; /* Once proposed. */
    uint16_t     goals, made;
    tutti_vote_t vote;
    uint64_t     failed[]; /* A set of ranks. The voters' attachments follow it, back to back. */
} tutti_motion_t;

typedef void (*tutti_consensus_send_fn)(void *owner, uint32_t to, const void *message,
                                        size_t bytes);

typedef struct tutti_consensus {
    /* The owner sets these, and zeroes the rest. */
    uint32_t                rank, size;
    tutti_consensus_goal_t  goal;
    bool                    any_size; /* A minority goes on too. */
    tutti_vote_t            vote;
    tutti_consensus_send_fn send;
    void                   *owner;

    /* It may read these. */
    tutti_consensus_result_t result;
    uint32_t                 round;
    tutti_motion_t          *decision; /* Of the round before. */
    tutti_motion_t          *mine;     /* NULL until it has voted in this round. */
    bool                     spoiled;  /* The team of `decision` will not be made everywhere. */
    uint64_t                *failed, *ended;
    uint32_t                 n_failed;
    uint32_t                 neighbours[TUTTI_CONSENSUS_NEIGHBOURS]; /* Children, then parent. */
    unsigned                 n_neighbours;

    unsigned        n_children;
    unsigned        phase, heard; /* The children that have answered in this phase, as a mask. */
    unsigned        fruitless; /* Rounds in a row that have neither made a team nor lost a rank. */
    bool            news;      /* The neighbours have yet to hear of our round or view. */
    tutti_motion_t *gathered, *accepted;
} tutti_consensus_t;

static inline size_t tutti_set_words(uint32_t size)
{
    return (size + (size_t)63) / 64;
}

static inline bool tutti_set_has(const uint64_t *set, uint32_t rank)
{
    return set[rank / 64] >> rank % 64 & 1;
}

static inline const char *tutti_motion_attachments(const tutti_motion_t *motion, uint32_t size,
                                                   size_t *bytes)
{
    const char *first = (const char *)(motion->failed + tutti_set_words(size));
    *bytes            = (size_t)((const char *)motion + motion->bytes - first);
    return first;
}

/* False if memory runs out. */
bool tutti_consensus_open(tutti_consensus_t *consensus);
void tutti_consensus_close(tutti_consensus_t *consensus);

/* Counts a rank as failed. The owner must do so for each neighbour that will never answer. */
void tutti_consensus_suspect(tutti_consensus_t *consensus, uint32_t rank, bool ended);

/* Once in each round. From the second on, `made` says whether this rank has made the team of
 * `decision`, which it need not wait for once that is spoiled. `bytes` is a multiple of 8. */
void tutti_consensus_vote(tutti_consensus_t *consensus, bool made, const void *attachment,
                          size_t bytes);

/* Says, before this rank's vote, that the team will not be made. */
void tutti_consensus_spoil(tutti_consensus_t *consensus);

/* `message` is aligned as by malloc. */
void tutti_consensus_receive(tutti_consensus_t *consensus, const void *message, size_t bytes);

/* Acts on all that the calls above have brought. */
void tutti_consensus_advance(tutti_consensus_t *consensus);

/* Asks the neighbours again. The owner does so now and then, until there is a result. */
void tutti_consensus_repeat(tutti_consensus_t *consensus);

/* A neighbour that it waits for, or else this rank. */
uint32_t tutti_consensus_awaited(const tutti_consensus_t *consensus);

void tutti_consensus_resign(tutti_consensus_t *consensus, tutti_consensus_result_t result);

/* ---- For ranks that run no machine for a message, since theirs has ended or not yet begun ---- */

/* What a machine with a result answers, or NULL without memory. The caller frees it. */
void *tutti_consensus_last_word(const tutti_consensus_t *consensus, size_t *bytes);
/* Says that `rank` takes no part. */
void tutti_consensus_send_refusal(uint32_t rank, uint32_t to, tutti_consensus_send_fn send,
                                  void *owner);

typedef struct tutti_consensus_envelope {
    uint32_t from;
    bool     asks;  /* The sender wants an answer. */
    bool     drops; /* It has a decision that leaves out the receiver. */
} tutti_consensus_envelope_t;

/* False if the message is malformed. */
bool tutti_consensus_envelope(const void *message, size_t bytes, uint32_t to,
                              tutti_consensus_envelope_t *envelope);

#endif
