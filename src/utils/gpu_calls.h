/* What the host and the GPU share for enqueued calls, in which the ranks' kernels meet by
 * themselves: tl/cuda describes a call, and mc/cuda/protocol/ runs it.
 *
 * Each rank has one region of GPU memory for a team, which its peers map and write to. A channel is
 * one block of a kernel, with its part of each region. It only ever meets the peers' same channel.
 * All counters lie in the regions and the kernels advance them, so a launch can be replayed. */
#ifndef TUTTI_UTILS_GPU_CALLS_H
#define TUTTI_UTILS_GPU_CALLS_H

#include "utils/reductions.h"

#include <ucc/api/tutti_tl.h>

#define GPU_MAX_RANKS    TUTTI_STREAM_RANKS
#define GPU_MAX_CHANNELS 64U
#define GPU_THREADS      512U
#define GPU_GRAIN        256U  /* Ranges are cut at its multiples. */
#define GPU_STAGE_BYTES  4096U /* Of a block's shared memory, for each rank. */

/* The lean kernel has one more warp, and these sums. */
#define GPU_LEAN_THREADS (GPU_THREADS + 32)
#define GPU_LEAN_SUMS(X) X(SUM_f32) X(SUM_bf16) X(SUM_f16) X(SUM_u32)

/* The parts of a region, in their order. */
#define GPU_STATE_AREA   (256U << 10)  /* A gpu_region_t. */
#define GPU_PACKET_AREA  (1024U << 10) /* Small calls. */
#define GPU_SLOT_AREA    (1792U << 10) /* Larger ones, whose buffers the peers have not mapped. */
#define GPU_FIFO_AREA    (1024U << 10) /* Sends. */
#define GPU_REGION_BYTES (GPU_STATE_AREA + GPU_PACKET_AREA + GPU_SLOT_AREA + GPU_FIFO_AREA)

/* ---- In a region ---- */

/* Only 8 bytes are sure to arrive together, so each half carries the number of its round. */
typedef struct __attribute__((aligned(16))) gpu_packet {
    uint32_t low, low_round, high, high_round;
} gpu_packet_t;

/* What a rank tells each peer in a call's first round. */
typedef enum {
    GPU_HEADER_WHAT, /* This and the next are the call's signature. */
    GPU_HEADER_BYTES,
    GPU_HEADER_CHECK,
    GPU_HEADER_SENT, /* The bytes that it has for this peer. */
    GPU_HEADER_FACTOR,
    /* A small call's header ends here. */
    GPU_HEADER_MOST, /* Its call's `most`, perhaps plus GPU_UNMAPPED. */
    GPU_HEADER_SRC,  /* Its send and receive ranges for this peer, at the peer's addresses. */
    GPU_HEADER_DST,
    GPU_HEADER_WORDS
} gpu_header_word_t;

#define GPU_UNMAPPED (1ULL << 63)

/* What announces one piece of a send. */
typedef enum {
    GPU_NOTE_BYTES,
    GPU_NOTE_TAG,
    GPU_NOTE_ADDRESS, /* Where the receiver reads the whole send, or 0 if the piece is in the FIFO.
                       */
    GPU_NOTE_WORDS
} gpu_note_word_t;

typedef struct __attribute__((aligned(128))) gpu_channel {
    uint64_t state; /* Twice the rounds so far, plus 1 while a kernel runs or after one failed. */
    uint64_t sent[GPU_MAX_RANKS], taken[GPU_MAX_RANKS]; /* Pieces of sends, by peer. */

    /* Peers write the rest, each at its own rank. Rounds and pieces alternate between two places.
     */
    uint64_t     freed[GPU_MAX_RANKS]; /* Our pieces that it has taken. */
    gpu_packet_t notes[GPU_MAX_RANKS][2][GPU_NOTE_WORDS];
    gpu_packet_t headers[GPU_MAX_RANKS][2][GPU_HEADER_WORDS];
} gpu_channel_t;

/* ---- In host memory that the team shares, so that it needs no call of the driver ---- */

typedef struct gpu_page_rank {
    uint64_t waits[GPU_MAX_RANKS]; /* Nanoseconds, which change while we wait for that peer. */
    uint64_t gate;                 /* Where ranks take turns: the stream waits for 1. */
    uint64_t arrived, passed; /* The last rounds in which it has come to its gate, and gone on. */
    uint64_t timeout;         /* Of that call. */
    uint64_t ended;           /* The ticket of its last kernel that has ended. */
    uint64_t failed;          /* One of its kernels has given up. */
    tutti_stream_fault_t faults[2]; /* From its kernels, and from its host. */
} gpu_page_rank_t;

typedef struct gpu_page {
    uint64_t        stop; /* Ends every spin. It is 1 + 2 * rank + the index of a fault there. */
    gpu_page_rank_t ranks[];
} gpu_page_t;

/* ---- The kernels' parameters ---- */

typedef enum { GPU_COLLECTIVE, GPU_TRANSFERS, GPU_AGENT, GPU_LONE_JOB } gpu_kind_t;

/* Every parameter starts with this. */
typedef struct gpu_team {
    uint64_t regions[GPU_MAX_RANKS], page;
    uint64_t ticket; /* Numbers the launches outside graphs. The launcher sets it. */
    uint32_t rank, size;
    /* What a channel has room for from one peer, in each of its two places. */
    uint32_t packet_bytes, slot_bytes, fifo_bytes;
    uint8_t  thread_bits; /* In a small call, a block has 2 to this power threads for each rank. */
    uint8_t  kind;
    bool     one_gpu;
    bool     wary; /* The kernel reads the page's `stop` before it touches a buffer. */
} gpu_team_t;

typedef struct gpu_range {
    uint64_t address, bytes;
} gpu_range_t;

enum { GPU_ROW_COPY = TUTTI_ROWS, GPU_ROW_SCALED /* Plus a tutti_scale_row_t. */ };

/* Ranks take turns where their processes share a GPU without MPS, so that their kernels cannot run
 * side by side. A call is then launched twice: before its stream waits at the gate, and after. A
 * large one gets a third launch just before the gate, in which the last rank works for all. */
typedef enum { GPU_WHOLE, GPU_BEFORE_GATE, GPU_WORK, GPU_AFTER_GATE } gpu_phase_t;

/* Every collective is one of two patterns.
 *
 * In a move, `send[p]` goes to rank p, and `recv[p]` comes from it.
 *
 * Otherwise each rank has a share of the result. `send[p]` is our input to the share of rank p, and
 * `recv[p]` is where that share's result goes here. A range that is not used has no bytes. */
typedef struct gpu_call {
    gpu_team_t  team;
    uint64_t    signature[2], check;
    uint64_t    timeout; /* In nanoseconds. */
    uint64_t    factor;
    uint64_t    share;   /* The bytes of our share. */
    uint64_t    most;    /* The bytes of the longest range that this rank knows of. */
    uint32_t    part;    /* Of a small call: what each channel takes of a range. */
    uint32_t    divisor; /* For AVG. */
    uint16_t    row;
    uint8_t     element_bytes;
    uint8_t     phase;
    uint8_t     from, to; /* Bits, by rank: who has input to our share, and which peers get it. */
    bool        moves;    /* The first pattern. */
    bool        same;     /* All of `send` are one range. */
    bool        forwards; /* Some rank's share goes to others. */
    bool        small;    /* All data fits the packets of one round. */
    bool        one_slot; /* It fits the slots of one round, so it goes with the header too. */
    bool        room;     /* A peer may send less than `recv` has. */
    bool        mapped;   /* Each peer reaches our ranges for it, at `peer_src` and `peer_dst`. */
    gpu_range_t send[GPU_MAX_RANKS], recv[GPU_MAX_RANKS];
    uint64_t    peer_src[GPU_MAX_RANKS], peer_dst[GPU_MAX_RANKS];
} gpu_call_t;

/* The start of a region. A read of host memory takes a microsecond, and the GPU makes them one at a
 * time. So one thread looks at the page on behalf of all. */
typedef struct gpu_region {
    uint64_t stopped;      /* The page's `stop` is set. A peer that gives up writes this too. */
    uint64_t blocks_ended; /* Of the kernel with a ticket. */
    uint64_t reported;     /* Some thread has claimed the rank's fault record. */
    uint64_t looked_at[GPU_MAX_RANKS]; /* By the peer that was awaited. */

    /* Where ranks take turns. */
    uint64_t   last_round;   /* Rank 0's: that of the last call whose last rank has been found. */
    uint64_t   works;        /* We came last to this large call, so our worker kernel does it, */
    uint64_t   workers_done; /* in blocks that count themselves here. */
    uint64_t   served;       /* Some rank's worker has done our call. */
    uint64_t   call_round;
    gpu_call_t call; /* Our large call of that round. */

    gpu_channel_t channels[GPU_MAX_CHANNELS];
} gpu_region_t;

/* A FIFO is one direction between two ranks: sends to rank p have FIFO p, and receives come after.
 */
#define GPU_FIFOS      (2 * GPU_MAX_RANKS)
#define GPU_FIFO_DEPTH 4U /* The transfers that one launch takes for each. */

typedef struct gpu_transfer {
    gpu_range_t range;
    /* Of a send: its address at the receiver, or 0. If that is this rank, the receive's address. */
    uint64_t peer_address;
    uint32_t tag;
    uint32_t grains; /* What each channel takes, in units of GPU_GRAIN. */
} gpu_transfer_t;

typedef struct gpu_transfers {
    gpu_team_t     team;
    uint64_t       timeout;
    bool           large; /* Some transfer may be read from its sender's buffer. */
    uint8_t        n_used, used[GPU_FIFOS]; /* The FIFOs that have any. */
    uint8_t        counts[GPU_FIFOS];
    gpu_transfer_t fifos[GPU_FIFOS][GPU_FIFO_DEPTH];
} gpu_transfers_t;

#endif
