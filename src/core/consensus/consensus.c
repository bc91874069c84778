#include "core/consensus/consensus.h"

#include "utils/macros.h"

#include <stdlib.h>
#include <string.h>

/* A joiner that keeps failing is refused after fewer rounds, so it does not fail the grow. */
#define CONSENSUS_MOST_FRUITLESS 6

typedef enum {
    CONSENSUS_WAITING,  /* For our vote and our children's. */
    CONSENSUS_GATHERED, /* The parent has them, and we wait for a proposal. */
    CONSENSUS_PROPOSED, /* We have accepted it, and wait for our children. */
    CONSENSUS_ACCEPTED, /* So has our whole subtree. */
    CONSENSUS_DONE,
    CONSENSUS_RESIGNED
} consensus_phase_t;

/* The sets `failed` and `ended` follow it, then the last decision, and then this round's motion. */
typedef struct {
    uint32_t from, size, round, n_failed;
    uint32_t decision_bytes, motion_bytes;
    uint16_t phase, asks, spoiled, unused;
    uint64_t sets[];
} consensus_message_t;

static size_t consensus_set_bytes(uint32_t size)
{
    return tutti_set_words(size) * sizeof(uint64_t);
}

static bool consensus_is_open(const tutti_consensus_t *consensus)
{
    return consensus->result == TUTTI_CONSENSUS_OPEN;
}

/* ---- Messages ---- */

static const tutti_motion_t *consensus_decision_of(const consensus_message_t *message)
{
    return (const tutti_motion_t *)(message->sets + 2 * tutti_set_words(message->size));
}

static const tutti_motion_t *consensus_motion_of(const consensus_message_t *message)
{
    return (const tutti_motion_t *)((const char *)consensus_decision_of(message) +
                                    message->decision_bytes);
}

static consensus_message_t *consensus_pack(const tutti_consensus_t *consensus, size_t *bytes)
{
    const bool            resigned = consensus->phase == CONSENSUS_RESIGNED;
    const tutti_motion_t *decision = resigned ? NULL : consensus->decision;
    const tutti_motion_t *motion =
        consensus->phase == CONSENSUS_GATHERED ? consensus->gathered
        : consensus->phase == CONSENSUS_PROPOSED || consensus->phase == CONSENSUS_ACCEPTED
            ? consensus->accepted
            : NULL;
    const consensus_message_t head = {.from           = consensus->rank,
                                      .size           = resigned ? 0 : consensus->size,
                                      .round          = consensus->round,
                                      .n_failed       = consensus->n_failed,
                                      .decision_bytes = decision ? decision->bytes : 0,
                                      .motion_bytes   = motion ? motion->bytes : 0,
                                      .phase          = (uint16_t)consensus->phase,
                                      .spoiled        = consensus->spoiled};
    const size_t              sets = 2 * consensus_set_bytes(head.size);

    *bytes                       = sizeof(head) + sets + head.decision_bytes + head.motion_bytes;
    consensus_message_t *message = malloc(*bytes);
    if (!message)
        return NULL;
    *message = head;
    char *at = mempcpy(message->sets, consensus->failed, sets);
    if (decision)
        at = mempcpy(at, decision, decision->bytes);
    if (motion)
        memcpy(at, motion, motion->bytes);
    return message;
}

/* What is not sent for want of memory is as good as lost. */
static void consensus_tell(const tutti_consensus_t *consensus, const uint32_t *ranks,
                           unsigned count, bool asks)
{
    size_t               bytes;
    consensus_message_t *message = count ? consensus_pack(consensus, &bytes) : NULL;
    if (!message)
        return;
    message->asks = asks;
    for (unsigned i = 0; i < count; i++)
        consensus->send(consensus->owner, ranks[i], message, bytes);
    free(message);
}

static void consensus_tell_parent(const tutti_consensus_t *consensus)
{
    consensus_tell(consensus, consensus->neighbours + consensus->n_children,
                   consensus->n_neighbours - consensus->n_children, false);
}

void *tutti_consensus_last_word(const tutti_consensus_t *consensus, size_t *bytes)
{
    return consensus_pack(consensus, bytes);
}

void tutti_consensus_send_refusal(uint32_t rank, uint32_t to, tutti_consensus_send_fn send,
                                  void *owner)
{
    const consensus_message_t refusal = {.from = rank, .phase = CONSENSUS_RESIGNED};
    send(owner, to, &refusal, sizeof(refusal));
}

static bool consensus_holds(const tutti_motion_t *motion, uint32_t bytes, uint32_t size, bool due)
{
    return due ? bytes >= sizeof(*motion) + consensus_set_bytes(size) &&
                     bytes % sizeof(uint64_t) == 0 && motion->bytes == bytes
               : !bytes;
}

bool tutti_consensus_envelope(const void *data, size_t bytes, uint32_t to,
                              tutti_consensus_envelope_t *envelope)
{
    const consensus_message_t *message = data;
    if (bytes < sizeof(*message))
        return false;
    *envelope = (tutti_consensus_envelope_t){.from = message->from};
    if (message->phase == CONSENSUS_RESIGNED)
        return true;
    if (to >= message->size ||
        bytes != sizeof(*message) + 2 * consensus_set_bytes(message->size) +
                     message->decision_bytes + message->motion_bytes ||
        !consensus_holds(consensus_decision_of(message), message->decision_bytes, message->size,
                         message->round) ||
        !consensus_holds(consensus_motion_of(message), message->motion_bytes, message->size,
                         message->phase > CONSENSUS_WAITING && message->phase < CONSENSUS_DONE))
        return false;
    envelope->asks  = message->asks;
    envelope->drops = message->round && tutti_set_has(consensus_decision_of(message)->failed, to);
    return true;
}

/* ---- Views ---- */

/* The rank that has this place among those that have not failed. */
static uint32_t consensus_survivor(const tutti_consensus_t *consensus, uint64_t place)
{
    size_t word = 0;
    for (; place >= (unsigned)__builtin_popcountll(~consensus->failed[word]); word++)
        place -= (unsigned)__builtin_popcountll(~consensus->failed[word]);
    uint64_t left = ~consensus->failed[word];
    while (place--)
        left &= left - 1;
    return (uint32_t)(word * 64 + (unsigned)__builtin_ctzll(left));
}

static void consensus_enter_view(tutti_consensus_t *consensus)
{
    const uint32_t rank  = consensus->rank;
    uint64_t       place = rank;

    for (size_t word = 0; word <= rank / 64; word++) {
        const uint64_t before = word < rank / 64 ? UINT64_MAX : (UINT64_C(1) << rank % 64) - 1;
        place -= (unsigned)__builtin_popcountll(consensus->failed[word] & before);
    }
    consensus->n_neighbours = 0;
    for (uint64_t child = place * TUTTI_CONSENSUS_RADIX + 1;
         child < consensus->size - consensus->n_failed &&
         consensus->n_neighbours < TUTTI_CONSENSUS_RADIX;
         child++)
        consensus->neighbours[consensus->n_neighbours++] = consensus_survivor(consensus, child);
    consensus->n_children = consensus->n_neighbours;
    if (place)
        consensus->neighbours[consensus->n_neighbours++] =
            consensus_survivor(consensus, (place - 1) / TUTTI_CONSENSUS_RADIX);

    free(consensus->gathered);
    consensus->gathered = NULL;
    consensus->phase    = CONSENSUS_WAITING;
    consensus->heard    = 0;
    consensus->news     = true;
    consensus->spoiled |= consensus->round && consensus->n_failed > consensus->decision->n_failed;
}

static void consensus_merge_view(tutti_consensus_t *consensus, const consensus_message_t *message)
{
    const size_t   words  = tutti_set_words(consensus->size);
    const uint32_t before = consensus->n_failed;
    for (size_t word = 0; word < words; word++) {
        const uint64_t fresh = message->sets[word] & ~consensus->failed[word];
        consensus->n_failed += fresh ? (unsigned)__builtin_popcountll(fresh) : 0;
        consensus->failed[word] |= fresh;
        consensus->ended[word] |= message->sets[words + word];
    }
    if (consensus->n_failed != before)
        consensus_enter_view(consensus);
}

void tutti_consensus_suspect(tutti_consensus_t *consensus, uint32_t rank, bool ended)
{
    if (!consensus_is_open(consensus) || rank == consensus->rank)
        return;
    consensus->ended[rank / 64] |= (uint64_t)ended << rank % 64;
    if (tutti_set_has(consensus->failed, rank))
        return;
    consensus->failed[rank / 64] |= UINT64_C(1) << rank % 64;
    consensus->n_failed++;
    consensus_enter_view(consensus);
}

/* A majority of those that have not ended would not do: ranks may end after they have decided. */
static bool consensus_has_quorum(const tutti_consensus_t *consensus)
{
    return consensus->any_size || 2 * (uint64_t)consensus->n_failed < consensus->size ||
           memcmp(consensus->failed, consensus->ended, consensus_set_bytes(consensus->size)) == 0;
}

/* ---- Ends ---- */

void tutti_consensus_resign(tutti_consensus_t *consensus, tutti_consensus_result_t result)
{
    if (!consensus_is_open(consensus))
        return;
    consensus->result = result;
    consensus->phase  = CONSENSUS_RESIGNED;
    for (unsigned i = 0; i < consensus->n_neighbours; i++)
        tutti_consensus_send_refusal(consensus->rank, consensus->neighbours[i], consensus->send,
                                     consensus->owner);
}

/* Without memory it resigns. */
static bool consensus_resize(tutti_consensus_t *consensus, tutti_motion_t **motion, size_t bytes)
{
    tutti_motion_t *resized = bytes <= UINT32_MAX ? realloc(*motion, bytes) : NULL;
    if (resized)
        *motion = resized;
    else
        tutti_consensus_resign(consensus, TUTTI_CONSENSUS_NO_MEMORY);
    return resized != NULL;
}

static bool consensus_copy(tutti_consensus_t *consensus, tutti_motion_t **to,
                           const tutti_motion_t *from)
{
    if (!consensus_resize(consensus, to, from->bytes))
        return false;
    memcpy(*to, from, from->bytes);
    return true;
}

static tutti_consensus_result_t consensus_judge(tutti_consensus_t    *consensus,
                                                const tutti_motion_t *decision)
{
    const bool steady = consensus->round && decision->n_failed == consensus->decision->n_failed;
    size_t     attached;

    tutti_motion_attachments(decision, consensus->size, &attached);
    consensus->fruitless = steady ? consensus->fruitless + 1 : 0;
    if ((decision->goals & TUTTI_CONSENSUS_AGREE) && decision->goals != TUTTI_CONSENSUS_AGREE)
        return TUTTI_CONSENSUS_GOALS_DIFFER;
    if (steady && decision->made)
        return TUTTI_CONSENSUS_COMMITTED;
    if (decision->goals == TUTTI_CONSENSUS_AGREE ||
        (decision->goals == TUTTI_CONSENSUS_GROW && !decision->n_failed && !attached))
        return TUTTI_CONSENSUS_AGREED;
    return consensus->fruitless < CONSENSUS_MOST_FRUITLESS ? TUTTI_CONSENSUS_OPEN
                                                           : TUTTI_CONSENSUS_CANNOT_MAKE;
}

/* Ends the round with the motion in `accepted`. */
static void consensus_decide(tutti_consensus_t *consensus)
{
    const tutti_motion_t          *decision = consensus->accepted;
    const tutti_consensus_result_t result   = consensus_judge(consensus, decision);

    free(consensus->decision);
    free(consensus->mine);
    consensus->decision = consensus->accepted;
    consensus->accepted = consensus->mine = NULL;
    consensus->spoiled                    = false;
    consensus->round++;
    consensus_enter_view(consensus);
    if ((consensus->result = result) == TUTTI_CONSENSUS_OPEN)
        return;
    consensus->phase = CONSENSUS_DONE;
    consensus_tell(consensus, consensus->neighbours, consensus->n_neighbours, false);
    if (consensus->n_children < consensus->n_neighbours)
        return;
    for (uint32_t rank = 0; rank < consensus->size; rank++) { /* One may be merely stopped. */
        if (tutti_set_has(decision->failed, rank))
            consensus_tell(consensus, &rank, 1, false);
    }
}

/* ---- A round ---- */

/* Votes add up, but an accepted proposal replaces them: it may have been decided. Two ranks of one
 * view never hold different ones, since each took part in the view of the other's. */
static bool consensus_gather(tutti_consensus_t *consensus, const tutti_motion_t *motion)
{
    if (!consensus->gathered || motion->proposed)
        return consensus_copy(consensus, &consensus->gathered, motion);
    if (consensus->gathered->proposed)
        return true;

    size_t      bytes;
    const char *attachments = tutti_motion_attachments(motion, consensus->size, &bytes);
    if (!consensus_resize(consensus, &consensus->gathered, consensus->gathered->bytes + bytes))
        return false;
    tutti_motion_t *sum = consensus->gathered;
    memcpy((char *)sum + sum->bytes, attachments, bytes);
    sum->bytes += (uint32_t)bytes;
    sum->goals |= motion->goals;
    sum->made &= motion->made;
    sum->vote.bits &= motion->vote.bits;
    sum->vote.least     = MIN(sum->vote.least, motion->vote.least);
    sum->vote.last_call = MIN(sum->vote.last_call, motion->vote.last_call);
    return true;
}

static void consensus_accept(tutti_consensus_t *consensus, const tutti_motion_t *proposal)
{
    if (!consensus_copy(consensus, &consensus->accepted, proposal))
        return;
    consensus->phase = CONSENSUS_PROPOSED;
    consensus->heard = 0;
    consensus_tell(consensus, consensus->neighbours, consensus->n_children, false);
}

static void consensus_propose(tutti_consensus_t *consensus)
{
    tutti_motion_t *proposal = consensus->gathered;
    if (!proposal->proposed) {
        memcpy(proposal->failed, consensus->failed, consensus_set_bytes(consensus->size));
        proposal->n_failed = consensus->n_failed;
        proposal->proposed = true;
    }
    consensus_accept(consensus, proposal);
}

void tutti_consensus_spoil(tutti_consensus_t *consensus)
{
    consensus->news |= !consensus->spoiled;
    consensus->spoiled = true;
}

void tutti_consensus_vote(tutti_consensus_t *consensus, bool made, const void *attachment,
                          size_t bytes)
{
    const size_t head = sizeof(tutti_motion_t) + consensus_set_bytes(consensus->size);
    if (!consensus_is_open(consensus) ||
        !consensus_resize(consensus, &consensus->mine, head + bytes))
        return;
    memset(consensus->mine, 0, head);
    *consensus->mine = (tutti_motion_t){.bytes = (uint32_t)(head + bytes),
                                        .goals = (uint16_t)consensus->goal,
                                        .made  = made,
                                        .vote  = consensus->vote};
    if (bytes)
        memcpy((char *)consensus->mine + head, attachment, bytes);
    if (consensus->round && !made)
        tutti_consensus_spoil(consensus);
}

static bool consensus_has_heard_all(const tutti_consensus_t *consensus)
{
    return consensus->heard == (1U << consensus->n_children) - 1;
}

uint32_t tutti_consensus_awaited(const tutti_consensus_t *consensus)
{
    if (consensus->phase == CONSENSUS_GATHERED || consensus->phase == CONSENSUS_ACCEPTED)
        return consensus->neighbours[consensus->n_children];
    return consensus_has_heard_all(consensus)
               ? consensus->rank
               : consensus->neighbours[__builtin_ctz(~consensus->heard)];
}

void tutti_consensus_advance(tutti_consensus_t *consensus)
{
    const bool root = consensus->n_children == consensus->n_neighbours;

    if (!consensus_has_quorum(consensus))
        tutti_consensus_resign(consensus, TUTTI_CONSENSUS_MINORITY);
    if (consensus->phase == CONSENSUS_WAITING && consensus->mine &&
        consensus_has_heard_all(consensus) &&
        consensus_gather(consensus, consensus->accepted ? consensus->accepted : consensus->mine)) {
        consensus->phase = CONSENSUS_GATHERED;
        if (root)
            consensus_propose(consensus);
        else if (!consensus->news)
            consensus_tell_parent(consensus);
    }
    if (consensus->phase == CONSENSUS_PROPOSED && consensus_has_heard_all(consensus)) {
        consensus->phase = CONSENSUS_ACCEPTED;
        if (root)
            consensus_decide(consensus);
        else
            consensus_tell_parent(consensus);
    }
    if (consensus->news)
        tutti_consensus_repeat(consensus);
}

void tutti_consensus_repeat(tutti_consensus_t *consensus)
{
    consensus->news = false;
    if (consensus_is_open(consensus))
        consensus_tell(consensus, consensus->neighbours, consensus->n_neighbours, true);
}

/* Takes a message of our own round and view. Returns whether its sender waits for what we have. */
static bool consensus_hear(tutti_consensus_t *consensus, const consensus_message_t *message)
{
    unsigned which = 0;
    while (which < consensus->n_neighbours && consensus->neighbours[which] != message->from)
        which++;
    if (which == consensus->n_neighbours)
        return false;
    if (which == consensus->n_children) {
        if (consensus->phase == CONSENSUS_GATHERED && message->phase >= CONSENSUS_PROPOSED)
            consensus_accept(consensus, consensus_motion_of(message));
        return consensus->phase == CONSENSUS_GATHERED || consensus->phase == CONSENSUS_ACCEPTED;
    }
    if (consensus->heard >> which & 1)
        return false;
    if ((consensus->phase == CONSENSUS_WAITING && message->phase == CONSENSUS_GATHERED &&
         consensus_gather(consensus, consensus_motion_of(message))) ||
        (consensus->phase == CONSENSUS_PROPOSED && message->phase == CONSENSUS_ACCEPTED))
        consensus->heard |= 1U << which;
    return consensus->phase == CONSENSUS_PROPOSED && message->phase < CONSENSUS_PROPOSED;
}

/* Returns whether the sender is behind us. */
static bool consensus_follow(tutti_consensus_t *consensus, const consensus_message_t *message)
{
    /* Its word could undo what we have decided without it. */
    if (tutti_set_has(consensus->failed, message->from) || message->round < consensus->round)
        return true;
    if (message->phase == CONSENSUS_DONE && message->round == consensus->round + 1) {
        if (consensus_copy(consensus, &consensus->accepted, consensus_decision_of(message)))
            consensus_decide(consensus);
        return false;
    }
    /* To count the sender as failed in turn could split the team. */
    if (tutti_set_has(message->sets, consensus->rank) || message->round > consensus->round + 1) {
        tutti_consensus_resign(consensus, TUTTI_CONSENSUS_DROPPED);
        return true;
    }
    consensus_merge_view(consensus, message);
    if (message->round > consensus->round &&
        consensus_copy(consensus, &consensus->accepted, consensus_decision_of(message)))
        consensus_decide(consensus);
    if (!consensus_is_open(consensus))
        return false;
    if (message->spoiled)
        tutti_consensus_spoil(consensus);
    return message->n_failed < consensus->n_failed || consensus_hear(consensus, message) ||
           consensus->spoiled != message->spoiled;
}

void tutti_consensus_receive(tutti_consensus_t *consensus, const void *data, size_t bytes)
{
    const consensus_message_t *message = data;
    tutti_consensus_envelope_t envelope;

    if (!tutti_consensus_envelope(data, bytes, consensus->rank, &envelope) ||
        message->from >= consensus->size)
        return;
    if (message->phase == CONSENSUS_RESIGNED) {
        tutti_consensus_suspect(consensus, message->from, false);
        return;
    }
    if (envelope.drops)
        tutti_consensus_resign(consensus, TUTTI_CONSENSUS_DROPPED);
    if (message->size == consensus->size &&
        (!consensus_is_open(consensus) || consensus_follow(consensus, message)) && message->asks) {
        /* A view without a quorum must not spread: the others may well have one. */
        if (!consensus_has_quorum(consensus))
            tutti_consensus_resign(consensus, TUTTI_CONSENSUS_MINORITY);
        consensus_tell(consensus, &message->from, 1, false);
    }
}

bool tutti_consensus_open(tutti_consensus_t *consensus)
{
    if (!(consensus->failed = calloc(2, consensus_set_bytes(consensus->size))))
        return false;
    consensus->ended = consensus->failed + tutti_set_words(consensus->size);
    consensus_enter_view(consensus);
    return true;
}

void tutti_consensus_close(tutti_consensus_t *consensus)
{
    free(consensus->failed);
    free(consensus->decision);
    free(consensus->mine);
    free(consensus->gathered);
    free(consensus->accepted);
}
