/* Runs the real code of core/consensus for every rank of a team, under seeded schedules.
 *
 *   simulation SCHEDULES [FIRST_SEED [MOST_RANKS]]
 *
 * Between any two steps, and within a rank's sends, ranks may die and the network may split or
 * heal. Ranks start late or withdraw, messages are lost, repeated and overtaken, and a team's
 * creation fails or hangs. A rank learns of a fault only from its neighbours, or by chance. */
#include "core/consensus/consensus.h"

#include "utils/hash.h"
#include "utils/macros.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_RANKS  1024
#define MOST_ROUNDS 256
/* Times that every waiting rank may repeat itself, once faults have stopped. */
#define MOST_TIMEOUTS 2000

typedef struct {
    tutti_consensus_t machine;
    bool              started, dead, judged;
    unsigned          side;   /* Of a split. */
    uint32_t          making; /* The round whose team it has begun to make. */
    uint32_t          made;   /* The round whose team it has. */
    unsigned          depth;  /* The longest chain of messages that has reached it. */
} rank_t;

typedef struct {
    uint32_t from, to;
    unsigned depth;
    size_t   bytes;
    void    *data;
} packet_t;

typedef enum { CALM, DEATHS, SPLITS, EVERYTHING, KINDS } kind_t;

static struct {
    uint64_t               seed, state;
    uint32_t               size;
    kind_t                 kind;
    tutti_consensus_goal_t goal;
    unsigned               faults; /* That may still happen. */
    unsigned               rarity; /* One step in so many has one. */
    uint32_t               cut[2]; /* Two ranks that cannot reach each other, or equal numbers. */
    rank_t                 ranks[MOST_RANKS];
    unsigned               makers[MOST_ROUNDS];
    packet_t              *packets;
    size_t                 n_packets, room;
    const rank_t          *witness; /* A rank that has an answer. */
} world;

static struct {
    uint64_t steps, deaths, splits, returns, results[TUTTI_CONSENSUS_WITHDRAWN + 1];
    unsigned largest, deepest;
} total;

#define REQUIRE(condition)                                                                \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            printf("seed %" PRIu64 ", %u ranks: line %d: %s does not hold\n", world.seed, \
                   world.size, __LINE__, #condition);                                     \
            exit(EXIT_FAILURE);                                                           \
        }                                                                                 \
    } while (0)

static uint32_t draw(size_t below)
{
    return (uint32_t)(tutti_hash(world.seed, ++world.state) % below);
}

static bool chance(unsigned one_in)
{
    return !draw(one_in);
}

static bool reaches(uint32_t from, uint32_t to)
{
    return world.ranks[from].side == world.ranks[to].side &&
           !(MIN(from, to) == world.cut[0] && MAX(from, to) == world.cut[1]);
}

static bool is_open(const rank_t *rank)
{
    return !rank->dead && rank->machine.result == TUTTI_CONSENSUS_OPEN;
}

static tutti_vote_t vote_of(uint32_t rank)
{
    return (tutti_vote_t){~(UINT64_C(1) << tutti_hash(world.seed, rank) % 64),
                          tutti_hash(~world.seed, rank), tutti_hash(rank, world.seed)};
}

/* Some ranks of a grow shrink instead. */
static tutti_consensus_goal_t goal_of(uint32_t rank)
{
    return world.goal == TUTTI_CONSENSUS_GROW && tutti_hash(rank, ~world.seed) % world.size == 1
               ? TUTTI_CONSENSUS_SHRINK
               : world.goal;
}

/* Some have a joiner. */
static bool sponsors(uint32_t rank)
{
    return goal_of(rank) == TUTTI_CONSENSUS_GROW && tutti_hash(world.seed, ~rank) % world.size < 2;
}

/* ---- What must hold ---- */

/* An answer holds the votes of exactly the ranks that it does not count as failed. */
static void check_answer(const tutti_consensus_t *machine)
{
    const tutti_motion_t *decision = machine->decision;
    tutti_vote_t          due      = {UINT64_MAX, UINT64_MAX, UINT64_MAX};
    uint64_t              joiners  = 0;
    uint32_t              failed = 0, alive_and_failed = 0;
    size_t                bytes;

    for (uint32_t rank = 0; rank < world.size; rank++) {
        if (tutti_set_has(decision->failed, rank)) {
            failed++;
            alive_and_failed += !world.ranks[rank].dead;
            continue;
        }
        due.bits &= vote_of(rank).bits;
        due.least     = MIN(due.least, vote_of(rank).least);
        due.last_call = MIN(due.last_call, vote_of(rank).last_call);
        joiners += sponsors(rank) ? tutti_hash(0, rank) : 0;
        REQUIRE(world.ranks[rank].started);
        REQUIRE(machine->result != TUTTI_CONSENSUS_COMMITTED ||
                world.ranks[rank].made == machine->round - 1);
    }
    const uint64_t *attached = (const void *)tutti_motion_attachments(decision, world.size, &bytes);
    for (size_t i = 0; i < bytes / sizeof(*attached); i++)
        joiners -= tutti_hash(0, attached[i]);
    REQUIRE(!joiners && memcmp(&due, &decision->vote, sizeof(due)) == 0);
    REQUIRE(failed == decision->n_failed && machine->result != TUTTI_CONSENSUS_GOALS_DIFFER);
    REQUIRE(2 * failed < world.size || !alive_and_failed);
    REQUIRE(world.kind > DEATHS || !alive_and_failed);
}

static bool same_answer(const tutti_consensus_t *a, const tutti_consensus_t *b)
{
    return a->result == b->result && a->round == b->round &&
           a->decision->bytes == b->decision->bytes &&
           memcmp(a->decision, b->decision, a->decision->bytes) == 0;
}

/* All answers are equal, also those of ranks that have died since. But where every rank of one side
 * of a split has ended, nobody is left to tell the other side what it had decided. */
static void judge(rank_t *rank)
{
    const tutti_consensus_t *machine = &rank->machine;
    if (rank->judged || rank->dead || machine->result == TUTTI_CONSENSUS_OPEN)
        return;
    rank->judged = true;
    total.results[machine->result]++;
    if (machine->result >= TUTTI_CONSENSUS_DROPPED) {
        REQUIRE(world.kind > DEATHS);
        return;
    }
    REQUIRE(!tutti_set_has(machine->decision->failed, machine->rank));
    if (world.witness && same_answer(machine, &world.witness->machine))
        return;
    for (uint32_t other = 0; world.witness && other < world.size; other++)
        REQUIRE(world.kind > DEATHS &&
                (world.ranks[other].dead || tutti_set_has(world.witness->machine.failed, other)));
    check_answer(machine);
    world.witness = rank;
}

/* ---- Faults ---- */

static void kill_rank(rank_t *rank)
{
    total.deaths += !rank->dead;
    rank->dead = true;
}

static void heal(void)
{
    total.returns++;
    world.cut[0] = world.cut[1] = 0;
    for (uint32_t rank = 0; rank < world.size; rank++)
        world.ranks[rank].side = 0;
}

static void split(void)
{
    const uint32_t one = draw(world.size), other = draw(world.size), shape = draw(4);
    total.splits++;
    if (shape == 0) {
        world.cut[0] = MIN(one, other);
        world.cut[1] = MAX(one, other);
    }
    for (uint32_t rank = 0; shape && rank < world.size; rank++)
        world.ranks[rank].side = shape == 1 ? rank == one : shape == 2 ? rank < one : draw(2);
}

static bool fault_is_due(void)
{
    if (!world.faults || !chance(world.rarity))
        return false;
    world.faults--;
    return true;
}

/* The root matters most, so the first living rank dies more often. So do rows of ranks. */
static void strike(void)
{
    uint32_t rank = chance(3) ? 0 : draw(world.size);
    while (rank + 1 < world.size && world.ranks[rank].dead)
        rank++;
    if (world.kind == SPLITS || (world.kind == EVERYTHING && chance(2))) {
        chance(3) ? heal() : split();
    } else if (world.kind == EVERYTHING && world.ranks[rank].started && chance(6)) {
        tutti_consensus_resign(&world.ranks[rank].machine, TUTTI_CONSENSUS_WITHDRAWN);
    } else {
        for (uint32_t row = chance(4) ? 1 + draw(world.size) : 1; row && rank < world.size; row--)
            kill_rank(&world.ranks[rank++]);
    }
}

/* ---- Ranks ---- */

static void send_packet(void *owner, uint32_t to, const void *message, size_t bytes)
{
    rank_t *sender = owner;
    REQUIRE(to < world.size && to != sender->machine.rank);
    if ((world.kind == DEATHS || world.kind == EVERYTHING) && fault_is_due())
        kill_rank(sender);
    if (sender->dead || world.ranks[to].dead)
        return;
    for (unsigned copies = world.faults && chance(16) ? draw(3) : 1; copies; copies--) {
        if (world.n_packets == world.room)
            world.packets = reallocarray(world.packets, world.room = 2 * world.room + 64,
                                         sizeof(*world.packets));
        void *data = malloc(bytes);
        REQUIRE(world.packets && data);
        world.packets[world.n_packets++] = (packet_t){sender->machine.rank, to, sender->depth + 1,
                                                      bytes, memcpy(data, message, bytes)};
    }
}

/* A creation needs all members to have begun it, and may hang otherwise. */
static bool vote(rank_t *rank, bool patient)
{
    tutti_consensus_t *machine = &rank->machine;
    const uint64_t     joiner  = machine->rank;
    bool               made    = false;

    if (machine->mine || machine->result != TUTTI_CONSENSUS_OPEN)
        return false;
    REQUIRE(machine->round < MOST_ROUNDS);
    if (machine->round && !machine->spoiled) {
        world.makers[machine->round] += rank->making != machine->round;
        rank->making = machine->round;
        if (world.makers[machine->round] < world.size - machine->decision->n_failed ||
            (!patient && chance(2)))
            return false;
        made = !fault_is_due();
    }
    if (made)
        rank->made = machine->round;
    tutti_consensus_vote(machine, made, &joiner, sponsors(machine->rank) ? sizeof(joiner) : 0);
    return true;
}

static void advance(rank_t *rank, bool patient)
{
    do
        tutti_consensus_advance(&rank->machine);
    while (vote(rank, patient));
    judge(rank);
}

static void look_at(rank_t *rank, uint32_t other)
{
    const bool near = reaches(rank->machine.rank, other);
    if (!near || world.ranks[other].dead)
        tutti_consensus_suspect(&rank->machine, other, near);
}

/* As the library does, a rank that has had to give a neighbour up looks at everybody. */
static void look_around(rank_t *rank)
{
    const tutti_consensus_t before = rank->machine;
    for (unsigned i = 0; i < before.n_neighbours; i++)
        look_at(rank, before.neighbours[i]);
    if (rank->machine.n_failed != before.n_failed && (world.size > 32 || chance(2))) {
        for (uint32_t other = 0; other < world.size; other++)
            look_at(rank, other);
    }
}

static void start(rank_t *rank)
{
    rank->started = true;
    if (chance(2))
        look_at(rank, draw(world.size));
    advance(rank, false);
}

static void deliver(void)
{
    /* In a calm schedule messages arrive by depth, so that counts the steps of the protocol. */
    size_t which = draw(world.n_packets);
    if (world.kind == CALM) {
        which = 0;
        for (size_t i = 1; i < world.n_packets; i++)
            which = world.packets[i].depth < world.packets[which].depth ? i : which;
    }
    const packet_t packet = world.packets[which];
    rank_t        *rank   = &world.ranks[packet.to];

    world.packets[which] = world.packets[--world.n_packets];
    if (!rank->dead && rank->started && reaches(packet.from, packet.to)) {
        rank->depth = MAX(rank->depth, packet.depth);
        tutti_consensus_receive(&rank->machine, packet.data, packet.bytes);
        if (world.kind == CALM || !chance(4))
            advance(rank, world.kind == CALM);
    }
    free(packet.data);
}

static void step(void)
{
    rank_t *rank = &world.ranks[draw(world.size)];
    total.steps++;
    if (fault_is_due())
        strike();
    if (world.kind == CALM || !chance(4) || rank->dead) {
        deliver();
    } else if (!rank->started) {
        start(rank);
    } else {
        if (chance(2))
            look_around(rank);
        advance(rank, false);
        if (world.faults && chance(16))
            tutti_consensus_repeat(&rank->machine);
    }
}

/* No message is under way. Returns whether any rank still waits. */
static bool time_out(bool repeats)
{
    bool waiting = false;
    for (rank_t *rank = world.ranks; rank < world.ranks + world.size; rank++) {
        if (is_open(rank) && !rank->started)
            start(rank);
        if (is_open(rank))
            look_around(rank);
        if (!rank->dead)
            advance(rank, true);
        if (is_open(rank) && repeats)
            tutti_consensus_repeat(&rank->machine);
        waiting |= is_open(rank);
    }
    return waiting;
}

/* ---- Schedules ---- */

static void create_world(uint64_t seed, uint32_t most)
{
    world.seed   = seed;
    world.state  = 0;
    world.size   = 1 + draw(chance(200) ? MOST_RANKS : chance(10) ? 80 : 10);
    world.size   = MIN(seed % 1001 == 1000 ? MOST_RANKS : world.size, most);
    world.kind   = chance(20) ? CALM : DEATHS + draw(KINDS - DEATHS);
    world.goal   = 1 << draw(3);
    world.faults = world.kind == CALM ? 0 : 1 + draw(8);
    world.rarity = 2 + draw((size_t)world.size * 16);
    world.cut[0] = world.cut[1] = 0;
    world.witness               = NULL;
    total.largest               = MAX(total.largest, world.size);
    memset(world.makers, 0, sizeof(world.makers));
    for (uint32_t i = 0; i < world.size; i++) {
        rank_t *rank = &world.ranks[i];
        *rank        = (rank_t){.machine = {.rank  = i,
                                            .size  = world.size,
                                            .goal  = goal_of(i),
                                            .vote  = vote_of(i),
                                            .send  = send_packet,
                                            .owner = rank}};
        REQUIRE(tutti_consensus_open(&rank->machine));
    }
}

/* Each of a round's four waves crosses the tree once, and a shrink has two rounds. */
static void check_steps(void)
{
    unsigned height = 0;
    for (uint32_t place = world.size - 1; place; place = (place - 1) / TUTTI_CONSENSUS_RADIX)
        height++;
    for (const rank_t *rank = world.ranks; rank < world.ranks + world.size; rank++) {
        REQUIRE(rank->machine.round <= 2 && rank->depth <= rank->machine.round * (4 * height + 2));
        total.deepest = MAX(total.deepest, rank->depth);
    }
}

static void run_schedule(uint64_t seed, uint32_t most)
{
    create_world(seed, most);
    for (uint32_t rank = 0; rank < world.size; rank++) {
        if (world.kind == CALM || !chance(3))
            start(&world.ranks[rank]);
    }
    for (unsigned timeouts = 0; world.n_packets || time_out(world.kind != CALM); timeouts++) {
        REQUIRE(timeouts < MOST_TIMEOUTS);
        while (world.n_packets)
            step();
    }
    if (world.kind == CALM)
        check_steps();
    for (rank_t *rank = world.ranks; rank < world.ranks + world.size; rank++)
        tutti_consensus_close(&rank->machine);
    while (world.n_packets)
        free(world.packets[--world.n_packets].data);
}

int main(int argc, char **argv)
{
    const uint64_t count = argc > 1 ? strtoull(argv[1], NULL, 0) : 0;
    const uint64_t first = argc > 2 ? strtoull(argv[2], NULL, 0) : 0;
    const uint64_t most  = argc > 3 ? strtoull(argv[3], NULL, 0) : MOST_RANKS;
    if (!count || !most || most > MOST_RANKS) {
        fprintf(stderr, "usage: simulation SCHEDULES [FIRST_SEED [MOST_RANKS]]\n");
        return 2;
    }
    for (uint64_t seed = first; seed < first + count; seed++)
        run_schedule(seed, (uint32_t)most);
    free(world.packets);
    printf("{\"schedules\": %" PRIu64 ", \"largest\": %u, \"steps\": %" PRIu64
           ", \"deaths\": %" PRIu64 ", \"splits\": %" PRIu64 ", \"returns\": %" PRIu64
           ", \"agreed\": %" PRIu64 ", \"committed\": %" PRIu64 ", \"dropped\": %" PRIu64
           ", \"minority\": %" PRIu64 ", \"deepest\": %u}\n",
           count, total.largest, total.steps, total.deaths, total.splits, total.returns,
           total.results[TUTTI_CONSENSUS_AGREED], total.results[TUTTI_CONSENSUS_COMMITTED],
           total.results[TUTTI_CONSENSUS_DROPPED], total.results[TUTTI_CONSENSUS_MINORITY],
           total.deepest);
    return 0;
}
