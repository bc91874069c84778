/* Alltoalls and scatters on large teams, where a ring for each reader would be too short.
 *
 * A writer sends all its blocks as one stream through one ring, and a table at the head of its
 * window says where each starts. In round d, the ranks whose numbers add up to d exchange blocks,
 * so both ends want the same block next, and an alltoall works in place. Short blocks all fit the
 * ring at once. */
#include "components/tl/shm/roles.h"
#include "components/tl/shm/shm.h"

#define PAIRWISE_STEP ((size_t)32 << 10)
#define PAIRWISE_TURN 64 /* As STREAM_TURN. */
/* A reader's `taken` is its round, and below it how much it has of that round's block. */
#define PAIRWISE_ROUND_SHIFT 48

typedef struct pairwise_entry {
    size_t start, bytes;
} pairwise_entry_t;

static shm_pairwise_t *pairwise_of(const shm_call_t *state)
{
    return &state->team->pairwise[state->slot - SHM_SMALL_SLOTS];
}

static uint32_t pairwise_reader(const tutti_call_t *call, uint32_t round)
{
    return call->type & SHM_FROM_ROOT ? round : (round + call->size - call->rank) % call->size;
}

static uint32_t pairwise_writer(const tutti_call_t *call, uint32_t round)
{
    return call->type & SHM_FROM_ROOT ? call->root : pairwise_reader(call, round);
}

static size_t pairwise_table_bytes(const tutti_call_t *call)
{
    return roundup(call->size * sizeof(pairwise_entry_t), SHM_LINE);
}

static pairwise_entry_t *pairwise_table(const shm_call_t *state, uint32_t rank)
{
    const shm_team_t *team  = state->team;
    const char       *arena = rank == team->rank ? team->context->arena : team->arenas[rank];
    return (pairwise_entry_t *)(arena + shm_slot(state, rank)->place);
}

static char *pairwise_ring(const shm_call_t *state, const tutti_call_t *call, uint32_t rank,
                           size_t position)
{
    return (char *)pairwise_table(state, rank) + pairwise_table_bytes(call) +
           position % shm_slot(state, rank)->ring_bytes;
}

/* ---- Writing ---- */

/* UCC_OK once our stream has been read up to `position`. */
static ucc_status_t pairwise_freed(const shm_call_t *state, const tutti_call_t *call,
                                   size_t position)
{
    shm_pairwise_t *self = pairwise_of(state);
    for (;; self->freed_round++) {
        const uint32_t         reader = pairwise_reader(call, self->freed_round);
        const pairwise_entry_t block  = pairwise_table(state, call->rank)[reader];
        if (block.start >= position)
            return UCC_OK;
        if (!block.bytes)
            continue;
        const shm_slot_t  *slot   = shm_slot(state, reader);
        const ucc_status_t status = shm_arrived(slot, call);
        if (status != UCC_OK)
            return status;
        const uint64_t wanted = MIN(position - block.start, block.bytes);
        if (TUTTI_ACQUIRE(slot->taken) <
            ((uint64_t)self->freed_round << PAIRWISE_ROUND_SHIFT | wanted))
            return UCC_INPROGRESS;
        if (wanted < block.bytes)
            return UCC_OK;
    }
}

static ucc_status_t pairwise_put(shm_call_t *state, const tutti_call_t *call)
{
    shm_pairwise_t *self = pairwise_of(state);
    shm_slot_t     *slot = shm_slot(state, call->rank);
    const size_t    end  = MIN(self->put + PAIRWISE_STEP, self->send_bytes);
    ucc_status_t    status =
        end > slot->ring_bytes ? pairwise_freed(state, call, end - slot->ring_bytes) : UCC_OK;
    for (; status == UCC_OK && self->put_round < call->size; self->put_round++) {
        const uint32_t         reader = pairwise_reader(call, self->put_round);
        const pairwise_entry_t block  = pairwise_table(state, call->rank)[reader];
        const size_t from = MAX(block.start, self->put), to = MIN(block.start + block.bytes, end);
        if (from < to)
            status = shm_put(state->team, pairwise_ring(state, call, call->rank, from),
                             tutti_block_at(&call->src, reader) + (from - block.start),
                             call->src.mem_type, to - from, false);
        if (block.start + block.bytes > end)
            break;
    }
    if (status == UCC_OK)
        TUTTI_RELEASE(slot->put, self->put = end);
    return status;
}

/* ---- Reading ---- */

/* How many of `bytes` from `position` on lie before `end`. */
static size_t pairwise_before(size_t position, size_t bytes, size_t end)
{
    return end > position ? MIN(bytes, end - position) : 0;
}

static ucc_status_t pairwise_take(shm_call_t *state, const tutti_call_t *call)
{
    shm_pairwise_t        *self     = pairwise_of(state);
    const uint32_t         writer   = pairwise_writer(call, self->take_round);
    const bool             own      = writer == call->rank;
    const pairwise_entry_t block    = own ? (pairwise_entry_t){0, shm_own_bytes(call)}
                                          : pairwise_table(state, writer)[call->rank];
    const size_t           position = block.start + self->taken;
    size_t bytes = MIN(block.bytes - self->taken, PAIRWISE_STEP - position % PAIRWISE_STEP);
    if (bytes) {
        if (!own)
            bytes = pairwise_before(position, bytes, TUTTI_ACQUIRE(shm_slot(state, writer)->put));
        if (call->in_place && self->put < self->send_bytes) /* It lands on what we send. */
            bytes = pairwise_before(pairwise_table(state, call->rank)[writer].start + self->taken,
                                    bytes, self->put);
        if (!bytes)
            return UCC_INPROGRESS;
        char *const to   = tutti_block_at(&call->dst, shm_part(&call->dst, writer)) + self->taken;
        const char *from = own ? tutti_block_at(&call->src, writer) + self->taken
                               : pairwise_ring(state, call, writer, position);
        const ucc_status_t status =
            self->uncached ? state->team->context->host->copy(to, from, bytes, TUTTI_COPY_STREAM)
                           : shm_copy(state->team, to, call->dst.mem_type, from,
                                      own ? call->src.mem_type : UCC_MEMORY_TYPE_HOST, bytes);
        if (status != UCC_OK)
            return status;
    }
    if ((self->taken += bytes) == block.bytes) {
        self->take_round++;
        self->taken = 0;
    }
    TUTTI_RELEASE(shm_slot(state, call->rank)->taken,
                  (uint64_t)self->take_round << PAIRWISE_ROUND_SHIFT | self->taken);
    return UCC_OK;
}

/* ---- Stages ---- */

static ucc_status_t pairwise_run(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    const shm_pairwise_t *self = pairwise_of(state);
    for (unsigned turn = 0; turn < PAIRWISE_TURN; turn++) {
        const ucc_status_t put =
            self->put < self->send_bytes ? pairwise_put(state, call) : UCC_INPROGRESS;
        if (put < 0)
            return put;
        const ucc_status_t took =
            self->take_round < self->end_round ? pairwise_take(state, call) : UCC_INPROGRESS;
        if (took < 0)
            return took;
        const bool stepped = put == UCC_OK || took == UCC_OK;
        *moved |= stepped;
        if (self->put == self->send_bytes && self->take_round == self->end_round)
            return UCC_OK;
        if (!stepped || shm_shares_turns(state->team))
            break;
    }
    return UCC_INPROGRESS;
}

/* Before it writes any output, a rank sees that each of its writers has a window. */
static ucc_status_t pairwise_meet(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    const shm_pairwise_t *self = pairwise_of(state);
    for (; self->take_round + state->cursor < self->end_round; state->cursor++) {
        const uint32_t writer = pairwise_writer(call, self->take_round + state->cursor);
        if (writer == call->rank)
            continue;
        const ucc_status_t status = shm_arrived(shm_slot(state, writer), call);
        if (status != UCC_OK)
            return status;
        if (shm_slot(state, writer)->place == SHM_NO_WINDOW)
            return TUTTI_PASS;
        const size_t sent = pairwise_table(state, writer)[call->rank].bytes;
        if (shm_check_count(state->team, call, writer, sent) != UCC_OK)
            return UCC_ERR_INVALID_PARAM;
    }
    if (!(call->type & SHM_FROM_ROOT))
        shm_all_arrived(state->team, call);
    /* The caller may have a small call to post, so only a call that fits the ring goes on now. */
    state->stage = pairwise_run;
    *moved       = true;
    return self->send_bytes > SHM_WINDOW_BYTES ? UCC_INPROGRESS : pairwise_run(state, call, moved);
}

/* Returns the stream's length. Each block starts a cache line, unless it is shorter than one. */
static size_t pairwise_lay_out(const tutti_call_t *call, pairwise_entry_t *table)
{
    size_t at = 0;
    for (uint32_t round = 0; round < call->size; round++) {
        const uint32_t reader = pairwise_reader(call, round);
        const size_t   bytes  = reader == call->rank ? 0 : tutti_block_bytes(&call->src, reader);
        if (bytes >= SHM_LINE)
            at = roundup(at, SHM_LINE);
        if (table)
            table[reader] = (pairwise_entry_t){at, bytes};
        at += bytes;
    }
    return at;
}

/* Returns false to be tried again. No step wraps round the ring. */
static bool pairwise_place(shm_call_t *state, const tutti_call_t *call, shm_slot_t *slot)
{
    const size_t table = pairwise_table_bytes(call), whole = pairwise_of(state)->send_bytes;
    size_t       bytes = MIN(table + whole, SHM_WINDOW_BYTES);
    if (!shm_lease_take(state, call, &bytes, &slot->place))
        return false;
    if (bytes < table + MIN(whole, PAIRWISE_STEP)) {
        slot->place = SHM_NO_WINDOW;
        return true;
    }
    slot->ring_bytes =
        bytes == table + whole ? whole : (bytes - table) / PAIRWISE_STEP * PAIRWISE_STEP;
    pairwise_lay_out(call, pairwise_table(state, call->rank));
    return true;
}

static ucc_status_t pairwise_open(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    const shm_pairwise_t *self   = pairwise_of(state);
    shm_slot_t           *slot   = shm_slot(state, call->rank);
    const bool            writes = shm_sends(call);
    if (!shm_may_open(state, call) || (writes && !pairwise_place(state, call, slot)))
        return UCC_INPROGRESS;
    state->opening = false;
    slot->put = slot->taken     = 0;
    const bool         stranded = writes && slot->place == SHM_NO_WINDOW;
    const ucc_status_t status = self->send_bytes && !stranded ? pairwise_put(state, call) : UCC_OK;
    if (status != UCC_OK)
        return status;
    shm_publish(state, call, writes ? SHM_EVERYONE : call->root);
    *moved = true;
    return stranded ? TUTTI_PASS : shm_enter(state, pairwise_meet, call, moved);
}

ucc_status_t shm_pairwise_start(shm_call_t *state, const tutti_call_t *call, bool *moved)
{
    const bool rooted = call->type & SHM_FROM_ROOT;
    size_t     output = 0;
    for (uint32_t block = 0; block < call->dst.blocks; block++)
        output += tutti_block_bytes(&call->dst, block);
    *pairwise_of(state) =
        (shm_pairwise_t){.take_round = rooted ? call->rank : 0,
                         .end_round  = rooted ? call->rank + 1 : call->size,
                         .send_bytes = shm_sends(call) ? pairwise_lay_out(call, NULL) : 0,
                         .uncached   = tutti_call_is_uncached(call, output) &&
                                     call->src.mem_type == UCC_MEMORY_TYPE_HOST};
    state->opening = true;
    return shm_enter(state, pairwise_open, call, moved);
}
