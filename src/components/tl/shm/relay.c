/* Large reductions, bcasts and allgathers on large teams.
 *
 * The data is cut into chunks, and each passes through the same stages. A stage cuts the team into
 * the groups of utils/grouping.h at one depth. For each chunk one rank of each group acts, and the
 * ranks take turns. It reduces or copies the chunk from the rings of the stage before into a ring
 * of its own window. An allreduce on 128 ranks has these stages:
 *
 *   groups    128       16        2         1         2        16       128
 *             input  -> reduce -> reduce -> reduce -> relay -> relay -> output
 *
 * So a step moves a whole chunk and reads the flags of a few ranks, at any team size, and a chunk
 * passes between the team's halves once in each direction. A reduce or reduce_scatter ends at the
 * chunk's home rank after the last reduction. A bcast or allgather starts there, and only relays.
 */
#include "components/tl/shm/roles.h"
#include "components/tl/shm/shm.h"
#include "utils/reductions.h"

#include <stdlib.h>

/* A reduction needs room for a chunk for each rank of a group, and for wide partial results. */
#define RELAY_REDUCE_CHUNK ((size_t)8 << 10)
#define RELAY_COPY_CHUNK   ((size_t)16 << 10)
#define RELAY_MOST_SLOTS   16
#define RELAY_JOINS        3 /* The cuts that one stage undoes: eight groups join. */
#define RELAY_MOST_PEERS   (TUTTI_FOLD_RANKS + 1)
#define RELAY_TURN         64 /* As STREAM_TURN. */

/* In place of a depth: each rank acts alone, or only the chunk's home does. */
enum { RELAY_EACH = UINT8_MAX, RELAY_HOME = UINT8_MAX - 1 };

/* A slot's `verdict`: whether all ranks below it have a window, and then whether all ranks do. */
enum { RELAY_READY, RELAY_STRANDED, RELAY_GO, RELAY_PASS };

typedef struct relay_chunk {
    uint32_t number;
    uint32_t block;         /* Of the side that has one for each rank. */
    size_t   offset, bytes; /* Within it. No bytes past the last chunk. */
} relay_chunk_t;

typedef struct relay_stage {
    uint8_t       depth;
    uint32_t      index; /* Of our group, */
    tutti_group_t group; /* and its ranks. */
    unsigned      flags; /* Of its reduction. */
    uint32_t      slots; /* Its ring, which lies alike in every window. */
    size_t        at, slot_bytes;
    relay_chunk_t next; /* The next one for which we act. */
    uint32_t      seen; /* The ranks that we have waited for, of that step's. */
    struct {
        uint32_t after, block; /* The last chunk in each slot: its number plus 1, and its block. */
    } held[RELAY_MOST_SLOTS];
} relay_stage_t;

struct shm_relay {
    unsigned      count, reducing; /* Stages 1 to `reducing` reduce. */
    size_t        chunk_bytes, window_bytes;
    relay_stage_t stages[SHM_RELAY_STAGES];
};

shm_relay_t *shm_relays_create(void)
{
    return malloc(SHM_STREAM_SLOTS * sizeof(shm_relay_t));
}

static shm_relay_t *relay_of(const shm_call_t *state)
{
    return &state->team->relays[state->slot - SHM_SMALL_SLOTS];
}

/* ---- Who acts ---- */

static const tutti_buffer_t *relay_blocks(const tutti_call_t *call)
{
    return call->dst.blocks > call->src.blocks ? &call->dst : &call->src;
}

static uint32_t relay_home(const tutti_call_t *call, uint32_t block)
{
    return relay_blocks(call)->blocks > 1 ? block : call->root;
}

/* The last reduction is made in the half of the team that the chunk's home is in. */
static uint32_t relay_actor(const tutti_call_t *call, unsigned depth, tutti_group_t group,
                            relay_chunk_t chunk)
{
    if (depth == RELAY_HOME)
        return relay_home(call, chunk.block);
    if (depth == 0 && call->type != UCC_COLL_TYPE_ALLREDUCE)
        group = tutti_group_at(call->size, 1,
                               relay_home(call, chunk.block) >= tutti_group_middle(group));
    return group.first + chunk.number % (group.end - group.first);
}

/* The ranks that act for a chunk in `other`, a stage next to `stage`, and whose groups overlap
 * ours.
 */
static uint32_t relay_peers(const tutti_call_t *call, const relay_stage_t *stage,
                            const relay_stage_t *other, relay_chunk_t chunk,
                            uint32_t peers[RELAY_MOST_PEERS])
{
    const unsigned depth = stage->depth == RELAY_HOME ? 0 : stage->depth;
    uint32_t       count = 0;
    if (other->depth == RELAY_EACH) {
        for (uint32_t rank = stage->group.first; rank < stage->group.end; rank++)
            peers[count++] = rank;
    } else if (other->depth == RELAY_HOME || other->depth < depth) {
        peers[count++] = relay_actor(call, other->depth, other->group, chunk);
    } else {
        for (const unsigned cuts = other->depth - depth; count < 1U << cuts; count++)
            peers[count] = relay_actor(
                call, other->depth,
                tutti_group_at(call->size, other->depth, stage->index << cuts | count), chunk);
    }
    return count;
}

/* Moves a stage on to the first chunk, from its `next` on, for which we act. */
static void relay_seek(const shm_relay_t *relay, const tutti_call_t *call, relay_stage_t *stage)
{
    const tutti_buffer_t *blocks = relay_blocks(call);
    for (relay_chunk_t *chunk = &stage->next; chunk->block < blocks->blocks;) {
        const size_t bytes = tutti_block_bytes(blocks, chunk->block);
        if (chunk->offset >= bytes) {
            *chunk = (relay_chunk_t){.number = chunk->number, .block = chunk->block + 1};
        } else if (relay_actor(call, stage->depth, stage->group, *chunk) == call->rank) {
            chunk->bytes = MIN(bytes - chunk->offset, relay->chunk_bytes);
            return;
        } else {
            chunk->number++;
            chunk->offset += relay->chunk_bytes;
        }
    }
}

/* ---- Steps ---- */

/* An actor's turns lie a group's length apart, and take its slots in turn. */
static uint32_t relay_slot(const tutti_call_t *call, const relay_stage_t *stage, uint32_t number)
{
    const uint32_t apart = stage->depth >= RELAY_HOME ? 1 : call->size >> stage->depth;
    return number / apart % stage->slots;
}

static char *relay_ring(const shm_call_t *state, const tutti_call_t *call, uint32_t rank,
                        const relay_stage_t *stage, uint32_t number)
{
    const shm_team_t *team  = state->team;
    const char       *arena = rank == team->rank ? team->context->arena : team->arenas[rank];
    return (char *)arena + shm_slot(state, rank)->place + stage->at +
           relay_slot(call, stage, number) * stage->slot_bytes;
}

/* Whether the step's sources have written its chunk, and the readers of its slot are done there. */
static bool relay_may_step(const shm_call_t *state, const tutti_call_t *call, unsigned k,
                           const uint32_t *sources, uint32_t n_sources)
{
    relay_stage_t *stage = &relay_of(state)->stages[k];
    for (; stage->seen < n_sources; stage->seen++) {
        if (TUTTI_ACQUIRE(shm_slot(state, sources[stage->seen])->relay.done[k - 1]) <=
            stage->next.number)
            return false;
    }
    if (!stage->slots)
        return true;
    const uint32_t slot     = relay_slot(call, stage, stage->next.number),
                   after    = stage->held[slot].after;
    const relay_chunk_t old = {.number = after - 1, .block = stage->held[slot].block};
    uint32_t            readers[RELAY_MOST_PEERS];
    const uint32_t      n_readers = after ? relay_peers(call, stage, stage + 1, old, readers) : 0;
    for (; stage->seen < n_sources + n_readers; stage->seen++) {
        if (TUTTI_ACQUIRE(shm_slot(state, readers[stage->seen - n_sources])->relay.done[k + 1]) <
            after)
            return false;
    }
    stage->held[slot].after = stage->next.number + 1;
    stage->held[slot].block = stage->next.block;
    return true;
}

static ucc_status_t relay_output(const shm_team_t *team, const tutti_call_t *call,
                                 relay_chunk_t chunk, const void *from)
{
    char *const  to = tutti_block_at(&call->dst, shm_part(&call->dst, chunk.block)) + chunk.offset;
    const size_t output = call->dst.blocks > 1 ? call->bytes : call->dst.block_bytes;
    if (!call->reduction.run && call->in_place && relay_home(call, chunk.block) == call->rank)
        return UCC_OK;
    if (tutti_call_is_uncached(call, output))
        return team->context->host->copy(to, from, chunk.bytes, TUTTI_COPY_STREAM);
    return shm_copy_out(team, to, call->dst.mem_type, from, chunk.bytes);
}

/* Takes stage `k` one chunk further, or answers UCC_INPROGRESS. */
static ucc_status_t relay_step(shm_call_t *state, const tutti_call_t *call, unsigned k)
{
    shm_team_t         *team  = state->team;
    shm_relay_t        *relay = relay_of(state);
    relay_stage_t      *stage = &relay->stages[k];
    const relay_chunk_t chunk = stage->next;
    uint32_t            sources[RELAY_MOST_PEERS];
    const uint32_t      n = k ? relay_peers(call, stage, stage - 1, chunk, sources) : 0;
    if (!relay_may_step(state, call, k, sources, n))
        return UCC_INPROGRESS;

    for (uint32_t i = 0; i < n; i++)
        team->inputs[i] = relay_ring(state, call, sources[i], stage - 1, chunk.number);
    char *const to = stage->slots ? relay_ring(state, call, team->rank, stage, chunk.number) : NULL;
    ucc_status_t status;
    if (k == 0)
        status = shm_put_input(team, call, to,
                               tutti_block_at(&call->src, shm_part(&call->src, chunk.block)) +
                                   chunk.offset,
                               chunk.bytes, false);
    else if (k <= relay->reducing)
        status = call->reduction.run(&call->reduction, to, team->inputs, n,
                                     chunk.bytes / call->reduction.element_bytes, stage->flags);
    else if (to)
        status = shm_put(team, to, team->inputs[0], UCC_MEMORY_TYPE_HOST, chunk.bytes, false);
    else
        status = relay_output(team, call, chunk, team->inputs[0]);
    if (status != UCC_OK)
        return status;

    TUTTI_RELEASE(shm_slot(state, team->rank)->relay.done[k], chunk.number + 1);
    stage->seen = 0;
    stage->next = (relay_chunk_t){chunk.number + 1, chunk.block, chunk.offset + chunk.bytes, 0};
    relay_seek(relay, call, stage);
    return UCC_OK;
}

/* Later stages go first, as their steps free the rings of others. */
static ucc_status_t relay_run(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    const shm_relay_t *relay = relay_of(state);
    for (unsigned turn = 0; turn < RELAY_TURN; turn++) {
        bool stepped = false, waiting = false;
        for (unsigned k = relay->count; k-- > 0;) {
            if (!relay->stages[k].next.bytes)
                continue;
            const ucc_status_t status = relay_step(state, call, k);
            if (status < 0)
                return status;
            stepped |= status == UCC_OK;
            waiting |= relay->stages[k].next.bytes != 0;
        }
        *moved |= stepped;
        if (!waiting)
            return UCC_OK;
        if (!stepped || shm_shares_turns(state->team))
            break;
    }
    return UCC_INPROGRESS;
}

/* ---- Starting. Along the team's tree, all learn whether all have come, each with a window ---- */

static ucc_status_t relay_hear_parent(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    shm_team_t *team    = state->team;
    shm_slot_t *slot    = shm_slot(state, team->rank);
    uint32_t    verdict = slot->relay.verdict == RELAY_READY ? RELAY_GO : RELAY_PASS;
    if (team->by_rank.parent != SHM_NOBODY) {
        const shm_slot_t  *above  = shm_slot(state, team->by_rank.parent);
        const ucc_status_t status = shm_arrived(above, call);
        if (status != UCC_OK)
            return status;
        if ((verdict = TUTTI_ACQUIRE(above->relay.verdict)) < RELAY_GO)
            return UCC_INPROGRESS;
    }
    TUTTI_RELEASE(slot->relay.verdict, verdict);
    *moved = true;
    shm_all_arrived(team, call);
    return verdict == RELAY_GO ? shm_enter(state, relay_run, call, moved) : TUTTI_PASS;
}

static ucc_status_t relay_hear_children(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    const shm_tree_t *tree = &state->team->by_rank;
    shm_slot_t       *slot = shm_slot(state, state->team->rank);
    for (; state->cursor < tree->n_children; state->cursor++) {
        const shm_slot_t  *child  = shm_slot(state, tree->children[state->cursor]);
        const ucc_status_t status = shm_arrived(child, call);
        if (status != UCC_OK)
            return status;
        if (child->relay.verdict == RELAY_STRANDED)
            slot->relay.verdict = RELAY_STRANDED;
    }
    shm_publish(state, call, SHM_EVERYONE);
    *moved = true;
    return shm_enter(state, relay_hear_parent, call, moved);
}

static ucc_status_t relay_open(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    const size_t wanted = relay_of(state)->window_bytes;
    shm_slot_t  *slot   = shm_slot(state, state->team->rank);
    size_t       bytes  = wanted;
    if (!shm_may_open(state, call) || !shm_lease_take(state, call, &bytes, &slot->place))
        return UCC_INPROGRESS;
    state->opening = false;
    memset(&slot->relay, 0, sizeof(slot->relay));
    slot->relay.verdict = bytes == wanted ? RELAY_READY : RELAY_STRANDED;
    return shm_enter(state, relay_hear_children, call, moved);
}

static void relay_add_stage(shm_relay_t *relay, const tutti_call_t *call, unsigned depth)
{
    relay_stage_t *stage = &relay->stages[relay->count++];
    *stage = (relay_stage_t){.depth = (uint8_t)depth, .group = {call->rank, call->rank + 1}};
    if (depth < RELAY_HOME) {
        stage->index = tutti_group_index(call->size, depth, call->rank);
        stage->group = tutti_group_at(call->size, depth, stage->index);
    }
    relay_seek(relay, call, stage);
}

/* The two halves always have a stage, so that only one rank of each reads from the other. */
static void relay_list_stages(shm_relay_t *relay, const tutti_call_t *call)
{
    unsigned depths[SHM_RELAY_STAGES], levels = 1;
    for (depths[0] = tutti_group_depth(call->size, TUTTI_FOLD_RANKS); depths[levels - 1] > 1;
         levels++)
        depths[levels] = MAX(depths[levels - 1], RELAY_JOINS + 1) - RELAY_JOINS;
    depths[levels] = 0;

    const bool spreads = !call->reduction.run || call->type == UCC_COLL_TYPE_ALLREDUCE;
    relay->count       = 0;
    relay->reducing    = call->reduction.run ? levels + 1 : 0;
    relay_add_stage(relay, call, call->reduction.run ? RELAY_EACH : RELAY_HOME);
    for (unsigned level = 0; level < relay->reducing; level++)
        relay_add_stage(relay, call, depths[level]);
    for (unsigned level = levels; spreads && level-- > 0;)
        relay_add_stage(relay, call, depths[level]);
    relay_add_stage(relay, call, spreads ? RELAY_EACH : RELAY_HOME);
}

/* A rank's turns come seldom, except in the smallest groups. The input's ring takes what is left.
 */
static void relay_lay_out(shm_relay_t *relay, const tutti_call_t *call)
{
    const unsigned widening = call->reduction.run ? tutti_reduction_widening(&call->reduction) : 1;
    const size_t   chunk    = roundup(MIN(relay->chunk_bytes, call->bytes), SHM_LINE);
    size_t         at       = 0;
    for (unsigned k = relay->count - 1; k-- > 0;) {
        relay_stage_t *stage   = &relay->stages[k];
        const bool     partial = k > 0 && k < relay->reducing;
        stage->at              = at;
        stage->slot_bytes      = chunk * (partial ? widening : 1);
        stage->slots = k == 0 ? (uint32_t)MIN((SHM_WINDOW_BYTES - at) / chunk, RELAY_MOST_SLOTS)
                       : call->size >> stage->depth <= TUTTI_FOLD_RANKS ? 2
                                                                        : 1;
        stage->flags = (k > 1 ? TUTTI_REDUCE_IN_PAIRS : 0) |
                       (k > 1 && widening > 1 ? TUTTI_REDUCE_FROM_WIDE : 0) |
                       (!partial       ? TUTTI_REDUCE_FINAL
                        : widening > 1 ? TUTTI_REDUCE_TO_WIDE
                                       : 0);
        at += stage->slots * stage->slot_bytes;
    }
    relay->window_bytes = at;
}

ucc_status_t shm_relay_start(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    shm_relay_t *relay = relay_of(state);
    relay->chunk_bytes = call->reduction.run
                             ? roundup(RELAY_REDUCE_CHUNK, call->reduction.element_bytes)
                             : RELAY_COPY_CHUNK;
    relay_list_stages(relay, call);
    relay_lay_out(relay, call);
    state->opening = true;
    return shm_enter(state, relay_open, call, moved);
}
